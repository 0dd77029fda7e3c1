"""A checkpoint's tokenizer and chat template: prompts to token ids, and token ids to bytes."""

import os
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from culet.checkpoint.vocabulary import spell
from culet.errors import PROMPT_TOO_LONG, InvalidRequestError
from culet.request import pack_ids
from culet.text.conversation import Conversation
from culet.text.interrupts import poll
from culet.text.markers import MARKERS, OPEN_THOUGHT, THINK
from culet.text.prompt import BREAK, PromptWriter, unquote
from culet.text.template import ChatTemplate
from culet.text.token_cache import EncodeRuns
from culet.text.tokenizer_files import Backend, load_backend, named_tokens_of, read_given_template, read_template_source

# The library needs some 80 bytes for each character that it works on, so it is given a long text in pieces.
_WINDOW_CHARS = 1 << 16  # Of one run of plain text.
_MAX_WINDOW_CHARS = 1 << 20
_BATCH_CHARS = 1 << 18  # Of shorter runs, which it encodes in parallel.
_BATCH_RUNS = 1 << 12
_OVERLAP_TOKENS = 64  # Of one window with the next.
_MAX_CHARS = 1 << 23  # More than the longest context holds, even of Gemma's longest token.
_REMEMBERED_TOKENS = 1 << 14  # A few MiB. All of Gemma's would take 30, and creep up to that for as long as it serves.

_Piece = tuple[Sequence[int], int]


class Tokenizer:
    """Safe to share between threads. Encoding releases the GIL."""

    def __init__(
        self,
        path: Path,
        template: str | os.PathLike[str] | None = None,
        template_defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """From a model's folder or GGUF file. `template` is Jinja source or a file of it, in place of the model's."""
        self.backend, settings = load_backend(path)
        added = self.backend.added_tokens
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        added_bytes = {token_id: token.content.encode() for token_id, token in added.items()}
        self._spell = lru_cache(_REMEMBERED_TOKENS)(partial(_spell_id, self.backend, added_bytes))

        # Special tokens are matched here and never by the backend, which cannot tell who wrote one.
        self._special_ids_by_text: dict[str, int] = {added[token_id].content: token_id for token_id in self.special_ids}
        longest_first = sorted(self._special_ids_by_text, key=len, reverse=True)
        self._special_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._max_special_chars = max(map(len, longest_first), default=0)
        # Empty unless the model writes thoughts and calls as Gemma 4 does.
        has_markers = self._special_ids_by_text.keys() >= set(MARKERS)
        self.markers_by_id = {self._special_ids_by_text[marker]: marker for marker in MARKERS if has_markers}

        self.settings, named_tokens = settings, named_tokens_of(settings)
        source = read_template_source(path, settings)
        given = None if template is None else read_given_template(template)
        chosen = source if given is None else given
        self._writer = None
        if chosen is not None:
            self._writer = PromptWriter(ChatTemplate(chosen, named_tokens), longest_first, is_gemma=has_markers)
        self.named_tokens, self.template_source = named_tokens, chosen
        self._template_defaults = dict(template_defaults or {})
        self._bos_id = self._find_bos_id(named_tokens.get("bos_token"), source or "")

    def encode_prompt(self, text: str, adds_bos: bool = True, max_tokens: int | None = None) -> list[int]:
        """A raw prompt, whose author may spell out special tokens. It starts with one BOS if the model uses one."""
        return self.encode_packed(text, adds_bos, max_tokens).tolist()

    def encode_chat(self, conversation: Conversation, max_tokens: int | None = None) -> list[int]:
        """Only the template can write special tokens: those in the messages and tools stay text."""
        return self.encode_packed(conversation, True, max_tokens).tolist()

    def encode_packed(
        self, prompt: str | Conversation, adds_bos: bool, max_tokens: int | None, encode_runs: EncodeRuns | None = None
    ) -> "array[int]":
        """Either of those two. `encode_runs` stands in for `backend.encode`, as a cache of it does."""
        if isinstance(prompt, str):
            token_ids = self._encode(prompt, "prompt", max_tokens, encode_runs)
        else:
            check_length = partial(self._encode, param="messages", max_tokens=max_tokens) if max_tokens else None
            text = self._require_writer().write(prompt, self._template_defaults, check_length)
            token_ids = self._encode(text, "messages", max_tokens, encode_runs, is_quoted=True)
        if adds_bos and self._bos_id is not None and self._bos_id not in token_ids[:1]:
            token_ids.insert(0, self._bos_id)
        return token_ids

    def render_chat(self, conversation: Conversation) -> str:
        """As plain text, in which a special token that a message spells out looks like one of the template's."""
        return unquote(self._require_writer().write(conversation, self._template_defaults, None))

    def invites_thought(self, token_ids: Sequence[int]) -> bool:
        think_id = self._special_ids_by_text.get(THINK)
        if (
            think_id is not None
            and isinstance(token_ids, array)
            and pack_ids([think_id]).tobytes() not in token_ids.tobytes()
        ):
            return False  # Searching the bytes is far quicker, but can also match across two ids.
        return think_id in token_ids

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

    def _require_writer(self) -> PromptWriter:
        if self._writer is None:
            raise InvalidRequestError("This model has no chat template; send it a plain prompt instead.", "messages")
        return self._writer

    def _encode(
        self,
        text: str,
        param: str,
        max_tokens: int | None,
        encode_runs: EncodeRuns | None = None,
        is_quoted: bool = False,
    ) -> "array[int]":
        """A text far beyond `max_tokens` is refused early. One just beyond is the caller's to refuse, by its count."""
        token_ids = pack_ids()
        num_chars = len(text) - (text.count(BREAK) if is_quoted else 0)
        try:
            for new_ids, num_read in self._encode_in_pieces(text, is_quoted, encode_runs or self.backend.encode):
                poll()
                token_ids.extend(new_ids)
                if max_tokens and _WINDOW_CHARS // 2 < num_read < len(text):
                    estimate = len(token_ids) * len(text) // num_read
                    _check_length(len(token_ids), estimate, num_chars, max_tokens)
        except UnicodeEncodeError:
            raise InvalidRequestError(f"{param} must be valid Unicode, without lone surrogates.", param) from None
        return token_ids

    def _encode_in_pieces(self, text: str, is_quoted: bool, encode_runs: EncodeRuns) -> Iterator[_Piece]:
        """Yields more tokens, and how far into `text` they reach."""
        batch: list[tuple[str, list[int]]] = []
        batch_start = 0
        for start, end, special in self._split(text):
            plain = unquote(text[start:end]) if is_quoted else text[start:end]
            if len(plain) > _WINDOW_CHARS:
                yield _encode_batch(batch, encode_runs), start
                for token_ids, num_read in self._encode_in_windows(plain, encode_runs):
                    yield token_ids, start + (end - start) * num_read // len(plain)
                batch, batch_start, plain = [], end, ""
            batch.append((plain, [self._special_ids_by_text[special]] if special else []))
            if end - batch_start > _BATCH_CHARS or len(batch) >= _BATCH_RUNS:
                yield _encode_batch(batch, encode_runs), end + len(special)
                batch, batch_start = [], end
        yield _encode_batch(batch, encode_runs), len(text)

    def _split(self, text: str) -> Iterator[tuple[int, int, str]]:
        """The bounds of each run of plain text, and the special token after it. The last run has none."""
        start = at = 0
        while at < len(text):
            poll()
            limit = at + _WINDOW_CHARS  # A search holds the GIL.
            found = self._special_pattern.search(text, at, limit + self._max_special_chars)
            if found and found.start() < limit:
                yield start, found.start(), found[0]
                start = at = found.end()
            else:
                at = limit
        yield start, len(text), ""

    def _encode_in_windows(self, text: str, encode_runs: EncodeRuns) -> Iterator[_Piece]:
        """Each window starts at a token near the end of the last, and is trusted only if both agree on what follows.

        Where they do not, the cut has changed the tokens, and the last window is doubled instead.
        """

        def encode(start: int, size: int) -> Sequence[int]:
            poll()
            return encode_runs([text[start : start + size]])[0]

        start, size = 0, _WINDOW_CHARS
        window = encode(start, size)
        while start + size < len(text):
            token_ids = window
            for cut, offset in self._cuts(text[start : start + size], token_ids):
                following = encode(start + offset, _WINDOW_CHARS)
                if following[: _OVERLAP_TOKENS // 2] == token_ids[cut : cut + _OVERLAP_TOKENS // 2]:
                    start, size, window = start + offset, _WINDOW_CHARS, following
                    yield token_ids[:cut], start
                    break
            else:
                if (size := size * 2) > _MAX_WINDOW_CHARS:
                    reason = f"{size // 2} characters in a row cannot be tokenised in pieces"
                    raise InvalidRequestError(f"{PROMPT_TOO_LONG}: {reason}; shorten it.", "prompt")
                window = encode(start, size)
        yield window, len(text)

    def _cuts(self, text: str, token_ids: Sequence[int]) -> Iterator[tuple[int, int]]:
        """A few tokens near the end that begin a character, each with that character's index."""
        last = len(token_ids) - _OVERLAP_TOKENS
        for index in range(last, max(last - 4, 0), -1):
            tail = b"".join(map(self.token_bytes, token_ids[index:])).decode(errors="surrogateescape")
            # Gemma's tokens spell a text's "▁" as a space.
            if 0 < len(tail) < len(text) and text[-len(tail) :].replace("▁", " ") == tail.replace("▁", " "):
                yield index, len(text) - len(tail)

    def _find_bos_id(self, bos_token: str | None, template_source: str) -> int | None:
        # Naming a BOS does not mean using one (SmolLM2), and Gemma's tuned tokenizers leave it to the template.
        if bos_token is None:
            return None
        bos_id: int | None = self.backend.library.token_to_id(bos_token)
        is_used = "bos_token" in template_source or self.backend.encode([""], True)[0][:1] == [bos_id]
        return bos_id if is_used else None


def _encode_batch(batch: list[tuple[str, list[int]]], encode_runs: EncodeRuns) -> Sequence[int]:
    token_ids = pack_ids()
    for plain_ids, (_, special_ids) in zip(encode_runs([plain for plain, _ in batch]), batch, strict=True):
        token_ids.extend(plain_ids)
        token_ids.extend(special_ids)
    return token_ids


def _spell_id(backend: Backend, added: Mapping[int, bytes], token_id: int) -> bytes:
    if token_id in added:
        return added[token_id]
    return spell(backend.library.id_to_token(token_id) or "", backend.is_byte_level)


def _check_length(num_tokens: int, estimate: int, num_chars: int, max_tokens: int) -> None:
    """Of a text whose start has `num_tokens`, and whose whole may have `estimate`."""
    is_hopeless = num_chars > _MAX_CHARS
    if estimate > 2 * max_tokens and (num_tokens > max_tokens or is_hopeless):
        excess = f"{estimate} tokens > {max_tokens} maximum, judging by its start"
    elif is_hopeless:
        excess = f"{num_chars} characters > {_MAX_CHARS} maximum"
    else:
        return
    raise InvalidRequestError(f"{PROMPT_TOO_LONG}: {excess}; shorten it.", "prompt")
