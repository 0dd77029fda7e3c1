"""A checkpoint's tokenizer and chat template: prompts to token ids, and token ids to bytes."""

import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import tokenizers

from culet.config.vocabulary import spell
from culet.errors import InvalidRequestError
from culet.text.conversation import Conversation, tidy_messages
from culet.text.markers import MARKERS, OPEN_THOUGHT, THINK
from culet.text.template import ChatTemplate, read_given_template
from culet.text.tokenizer_files import load_backend, named_tokens_of, read_template_source
from culet.text.tools import declare_tools

_SLICE_CHARS = 1 << 16
_SLACK_TOKENS = 64  # More than a slice can gain by being cut in the middle of a word or a mark.
_BULK_CHARS = 1 << 22  # Several times the longest context's.
_CHARS_PER_TOKEN = 6  # More than usual text has.
_REMEMBERED_TOKENS = 1 << 14  # A few MiB. All of Gemma's would take 30, and creep up to that for as long as it serves.


class Tokenizer:
    """Safe to share between threads. Encoding releases the GIL."""

    def __init__(
        self,
        path: Path,
        template: str | os.PathLike[str] | None = None,
        template_defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """From a model's folder or GGUF file. `template` is Jinja source or a file of it, in place of the model's."""
        self._backend, settings = load_backend(path)
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        added_bytes = {token_id: token.content.encode() for token_id, token in added.items()}
        is_byte_level = self._backend.decoder is not None and self._backend.decoder.decode(["aĠb"]) == "a b"
        self._spell = lru_cache(_REMEMBERED_TOKENS)(partial(_spell_id, self._backend, added_bytes, is_byte_level))

        # Special tokens are matched here and never by the backend, which cannot tell who wrote one.
        self._backend.encode_special_tokens = True
        self._special_ids_by_text: dict[str, int] = {added[token_id].content: token_id for token_id in self.special_ids}
        longest_first = sorted(self._special_ids_by_text, key=len, reverse=True)
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        # Of Unicode's noncharacters, none of which begins a special token.
        self._quote_mark = f"\ufdd0{''.join(chr(0xFDD4 + secrets.randbelow(28)) for _ in range(10))}\ufdd1"
        self._first_chars = {text[0] for text in longest_first}
        self._end_mark = f"\ufdd2{secrets.randbits(48)}\ufdd3"
        # Empty unless the model writes thoughts and calls as Gemma 4 does.
        has_markers = self._special_ids_by_text.keys() >= set(MARKERS)
        self.markers_by_id = {self._special_ids_by_text[marker]: marker for marker in MARKERS if has_markers}

        named_tokens = named_tokens_of(settings)
        source = read_template_source(path, settings)
        chosen = source if template is None else read_given_template(template)
        self._template = None if chosen is None else ChatTemplate(chosen, named_tokens)
        self._template_defaults = dict(template_defaults or {})
        self._bos_id = self._find_bos_id(named_tokens.get("bos_token"), source or "")

    def encode_prompt(self, text: str, adds_bos: bool = True, max_tokens: int | None = None) -> list[int]:
        """A raw prompt, whose author may spell out special tokens. It starts with one BOS if the model uses one."""
        return self._encode(text, "prompt", max_tokens, adds_bos)

    def encode_chat(self, conversation: Conversation, max_tokens: int | None = None) -> list[int]:
        """Only the template can write special tokens: those in the messages and tools stay text."""
        if self._template is None:
            raise InvalidRequestError("This model has no chat template; send it a plain prompt instead.", "messages")
        messages = tidy_messages(conversation.messages, self._template.reads_parts)
        tools = declare_tools(conversation.tools)
        if not self.markers_by_id and (tools or any("tool_calls" in message for message in messages)):
            param = "tools" if tools else "messages"
            raise InvalidRequestError(f"Only Gemma 4 models can use tools; leave them out of {param}.", param)
        try:
            variables = {**self._template_defaults, **conversation.template_variables}
            # Quoting can multiply a text's size. The template may drop some text, but not that much.
            if max_tokens and sum(map(len, texts := list(_texts_in((messages, variables))))) > _BULK_CHARS:
                self._check_length("".join(texts), "messages", max_tokens)
            messages, tools, variables = self._quote((messages, tools, variables))
        except RecursionError:
            raise InvalidRequestError("messages or chat_template_kwargs is nested too deeply.", "messages") from None
        if not conversation.continue_final_message:
            text = self._template.render(messages, tools, conversation.add_generation_prompt, variables)
            return self._encode(text, "messages", max_tokens)
        # The prompt is cut at a mark, which also keeps the template from trimming the spaces before it.
        if isinstance(content := messages[-1]["content"], str):
            messages[-1]["content"] += self._end_mark
        elif all(part["type"] == "text" for part in content):
            messages[-1]["content"] = "".join(part["text"] for part in content) + self._end_mark
        text, found, _ = self._template.render(messages, tools, False, variables).partition(self._end_mark)
        if not found or messages[-1]["role"] == "tool" or "tool_calls" in messages[-1]:
            raise InvalidRequestError("continue_final_message needs a last message of text.", "continue_final_message")
        return self._encode(text, "messages", max_tokens)

    def invites_thought(self, token_ids: Sequence[int]) -> bool:
        return self._special_ids_by_text.get(THINK) in token_ids

    def ends_in_thought(self, token_ids: Sequence[int]) -> bool:
        last_special_id = next((each for each in reversed(token_ids) if each in self.special_ids), -1)
        return self.markers_by_id.get(last_special_id) == OPEN_THOUGHT

    def decode(self, token_ids: Iterable[int]) -> str:
        """With special tokens spelled out."""
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to the UTF-8 text. Nothing, for the rows that pad a model's vocabulary."""
        return self._spell(token_id)

    def token_text(self, token_id: int) -> str:
        """A token on its own, for display. Part of a character reads as U+FFFD."""
        return self.token_bytes(token_id).decode(errors="replace")

    def _encode(self, text: str, param: str, max_tokens: int | None = None, adds_bos: bool = True) -> list[int]:
        """A text far beyond `max_tokens` is refused early. One just beyond is the caller's to refuse, by its count."""
        if max_tokens and len(text) > max(_CHARS_PER_TOKEN * max_tokens, _SLICE_CHARS):
            self._check_length(text, param, max_tokens)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(f"{param} must be valid Unicode, without lone surrogates.", param) from None
        pieces = self._special_pattern.split(text)  # Plain text at even indices, special tokens between.
        plain = [piece.replace(self._quote_mark, "") for piece in pieces[::2]]
        first, *rest = self._backend.encode_batch_fast(plain, add_special_tokens=False)
        token_ids: list[int] = first.ids
        for special, encoding in zip(pieces[1::2], rest, strict=True):
            token_ids.append(self._special_ids_by_text[special])
            token_ids += encoding.ids
        if adds_bos and self._bos_id is not None and token_ids[:1] != [self._bos_id]:
            token_ids.insert(0, self._bos_id)
        return token_ids

    def _check_length(self, text: str, param: str, max_tokens: int) -> None:
        """Tokenises no more of a text than could fit, and judges its whole length from that."""
        num_tokens = 0
        for num_slices, start in enumerate(range(0, len(text), _SLICE_CHARS), start=1):
            num_tokens += len(self._encode(text[start : start + _SLICE_CHARS], param, adds_bos=False))
            if num_tokens > max_tokens + num_slices * _SLACK_TOKENS:
                estimate = num_tokens * len(text) // min(start + _SLICE_CHARS, len(text))
                raise InvalidRequestError(
                    f"prompt is too long: {estimate} tokens > {max_tokens} maximum, judging by its start; shorten it.",
                    "prompt",
                )

    def _quote(self, value: Any) -> Any:
        """Marks every character that could begin a special token, so none forms however the template joins strings."""
        if isinstance(value, str):
            for char in self._first_chars:  # `translate` would hold the GIL a hundred times as long.
                value = value.replace(char, char + self._quote_mark)
            return value
        if isinstance(value, Mapping):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._quote(item) for item in value]
        return value

    def _find_bos_id(self, bos_token: str | None, template_source: str) -> int | None:
        # Naming a BOS does not mean using one (SmolLM2), and Gemma's tuned tokenizers leave it to the template.
        if bos_token is None:
            return None
        bos_id: int | None = self._backend.token_to_id(bos_token)
        is_used = "bos_token" in template_source or self._backend.encode("").ids[:1] == [bos_id]
        return bos_id if is_used else None


def _spell_id(backend: tokenizers.Tokenizer, added: Mapping[int, bytes], is_byte_level: bool, token_id: int) -> bytes:
    return added[token_id] if token_id in added else spell(backend.id_to_token(token_id) or "", is_byte_level)


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _texts_in(item)
