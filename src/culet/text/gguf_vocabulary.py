"""Rebuilds a tokenizer from a GGUF file, which has the tokens and merges but only a name for how text is split."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from culet.config.fields import Fields
from culet.config.gguf_config import LLAMA3_SPLITTERS
from culet.config.gguf_file import GgufFile
from culet.config.vocabulary import GGUF_WHOLE_TYPES, is_special_in_gguf

_LLAMA3_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
    r"[^\r\n\p{L}\p{N}]?\p{L}+",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def read_vocabulary(path: Path) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and the settings that its tokenizer_config.json would hold."""
    file = GgufFile.read(path)
    fields = file.fields
    is_gemma = fields.choice("tokenizer.ggml.model", ("gemma4", "gpt2")) == "gemma4"
    splitter = None if is_gemma else fields.choice("tokenizer.ggml.pre", ("smollm", *LLAMA3_SPLITTERS))
    tokens = file.strings("tokenizer.ggml.tokens")
    merges = [merge.partition(" ")[::2] for merge in file.strings("tokenizer.ggml.merges")]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    model = models.BPE(vocabulary, merges, byte_fallback=is_gemma, ignore_merges=splitter in LLAMA3_SPLITTERS)
    tokenizer = Tokenizer(model)
    if splitter is None:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
    else:
        tokenizer.pre_tokenizer, tokenizer.decoder = _byte_level(splitter), decoders.ByteLevel()
    tokenizer.add_tokens(_added_tokens(fields, tokens, is_gemma))

    settings: dict[str, Any] = {
        name: tokens[token_id]
        for name, kind in _NAMED_TOKENS.items()
        for token_id in fields.token_ids(f"tokenizer.ggml.{kind}_token_id")
        if token_id < len(tokens)
    }
    if (bos := settings.get("bos_token")) and fields.flag("tokenizer.ggml.add_bos_token", splitter != "smollm"):
        tokenizer.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=[(bos, vocabulary[bos])])
    return tokenizer, settings | {"chat_template": fields.values.get("tokenizer.chat_template")}


def _byte_level(splitter: str) -> pre_tokenizers.PreTokenizer:
    if splitter == "smollm":
        digits = pre_tokenizers.Digits(individual_digits=True)
        return pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    pieces = pre_tokenizers.Split(Regex("|".join(_LLAMA3_PIECES)), "isolated")
    return pre_tokenizers.Sequence([pieces, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _added_tokens(fields: Fields, tokens: list[str], is_gemma: bool) -> list[AddedToken]:
    types = fields.token_ids("tokenizer.ggml.token_type")
    if len(types) != len(tokens):
        fields.refuse("tokenizer.ggml.token_type", f"it must give a type for each of {len(tokens)} tokens")
    return [
        AddedToken(token, special=is_special_in_gguf(token, kind, is_gemma), normalized=False)
        for token, kind in zip(tokens, types, strict=True)
        if kind in GGUF_WHOLE_TYPES
    ]
