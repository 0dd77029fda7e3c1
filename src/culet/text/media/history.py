"""Turns a conversation's files into what the model can read: text, images, or a placeholder that says why not.

Clients send the whole history with every turn, so a 400 for one file in it would end the conversation for good. A
file is refused only where its sender can still take it back: in the user's last message, in a conversation without
tools. Agents, which declare tools, keep even a message that was refused.
"""

import asyncio
import hashlib
import itertools
import json
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from culet.errors import InvalidRequestError
from culet.text.conversation import Conversation
from culet.text.media.attachments import Attachment, Field, is_media, read_part
from culet.text.media.loader import MediaLoader, check_media_tokens
from culet.text.media.options import MediaOptions
from culet.text.media.pdf import MAX_PAGES, Pdf, is_pdf, read_pdf
from culet.text.tokenizer import Tokenizer

MAX_DOCUMENTS = 64  # In one conversation. The newest are read.

_MAX_CHARS_PER_TOKEN = 8
_PAGE_LABEL_TOKENS = 8
_CACHE_BYTES = 64 << 20
_CACHE_ENTRY_BYTES = 1024
_LOADS_AT_ONCE = 4
_PARTS_AT_ONCE = 256  # Are sorted on the event loop before other requests get a turn.


@dataclass(frozen=True, slots=True)
class Document:
    """A part of a message: a PDF or a text file, by its URL."""

    url: str
    name: str | None
    where: str  # The field to blame.

    @staticmethod
    def heading(name: str | None) -> str:
        return f"[Document: {name}]" if name else "[Document]"


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A part of a message: a file that is known to be of no use without opening it."""

    fault: str  # In words that follow the file's name.
    where: str


@dataclass(frozen=True, slots=True)
class _CountedPdf:
    pdf: Pdf
    page_tokens: list[int]
    num_bytes: int


def has_media(prompt: object) -> bool:
    """Whether it is a conversation that must go through `HistoryReader.read` before it is encoded."""
    messages = prompt.messages if isinstance(prompt, Conversation) else ()
    parts = (part for message in messages for part in _parts(message))
    return any(isinstance(part, Document | Unreadable) or is_media(part) for part in parts)


def placeholder(what: str, fault: str) -> str:
    return f"[Not shown: {what} {fault}.]"


class HistoryReader:
    def __init__(self, loader: MediaLoader, tokenizer: Tokenizer, max_model_len: int) -> None:
        self._loader = loader
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._pdfs: OrderedDict[tuple[object, ...], _CountedPdf] = OrderedDict()  # Least recently used first.

    async def read(self, conversation: Conversation, cache_key: object = None) -> Conversation:
        """Leaves only text, and media that either have loaded or are to be refused if they do not.

        Only callers with the same `cache_key` share PDFs that have been read, since speed would give them away.
        """
        messages, last = list(conversation.messages), len(conversation.messages) - 1
        optional: list[tuple[list[Any], int, Attachment]] = []  # Each with its place in its message.
        counts, num_seen = Counter[str](), itertools.count(1)
        for index in reversed(range(len(messages))):
            if not (given := _parts(message := messages[index])):
                continue
            is_required = index == last and message.get("role") == "user" and not conversation.tools
            parts: list[Any] = []
            for place, part in enumerate(given):
                if next(num_seen) % _PARTS_AT_ONCE == 0:
                    await asyncio.sleep(0)
                if isinstance(part, Document | Unreadable):
                    counts["document"] += isinstance(part, Document)
                    if counts["document"] > MAX_DOCUMENTS and isinstance(part, Document):
                        part = Unreadable(f"is beyond the {MAX_DOCUMENTS} that a conversation may hold", part.where)
                    parts += await self._read_file(part, conversation, is_required, cache_key)
                elif is_media(part):
                    attachment = read_part(part, f"messages[{index}].content[{place}]")
                    parts.append({**part, "field": Field(attachment.where)} if is_required else attachment)
                    counts[attachment.modality] += is_required
                else:
                    parts.append(part)
            optional += [(parts, at, part) for at, part in enumerate(parts) if isinstance(part, Attachment)][::-1]
            messages[index] = {**message, "content": parts}
        await self._load(optional, counts, conversation.media_options)
        return replace(conversation, messages=messages)

    async def _load(
        self, optional: list[tuple[list[Any], int, Attachment]], counts: Counter[str], options: MediaOptions
    ) -> None:
        """Replaces each attachment with a part. Past the server's limit on their number, the oldest are left out."""
        waiting, num_tokens = iter(optional), 0

        async def work() -> None:
            nonlocal num_tokens
            for parts, place, attachment in waiting:
                modality, where = attachment.modality, attachment.where
                counts[modality] += 1
                try:
                    if 0 < (limit := self._loader.limit(modality)) < counts[modality]:
                        raise _refusal(where, f"is beyond the {limit} that --limit-mm-per-prompt allows")
                    ((loaded,),) = await self._loader.load([[attachment.with_defaults(options)]], self._max_model_len)
                except InvalidRequestError as error:
                    parts[place] = placeholder(f"this {modality}", _fault(error, where))
                    await asyncio.sleep(0)  # A refusal may come without any wait, and there may be thousands.
                    continue
                parts[place] = {"type": modality, modality: loaded, "field": Field(where)}
                num_tokens += loaded.num_tokens
                check_media_tokens(num_tokens, self._max_model_len)

        workers = [asyncio.create_task(work()) for _ in range(min(_LOADS_AT_ONCE, len(optional)))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    async def _read_file(
        self, file: Document | Unreadable, conversation: Conversation, is_required: bool, cache_key: object
    ) -> list[str | Attachment]:
        name = f"the file {file.name[:200]}" if isinstance(file, Document) and file.name else "this file"
        try:
            if isinstance(file, Unreadable):
                raise _refusal(file.where, file.fault)
            data = await self._loader.load_file(file.url, file.where)
            heading = file.heading(file.name)
            if not is_pdf(data):
                return [heading, await asyncio.to_thread(_decode_text, data, file.where)]
            return [heading, *await self._read_pages(data, file.where, conversation, is_required, cache_key)]
        except InvalidRequestError as error:
            if is_required:
                raise
            return [placeholder(name, _fault(error, file.where))]

    async def _read_pages(
        self, data: bytes, where: str, conversation: Conversation, is_required: bool, cache_key: object
    ) -> list[str | Attachment]:
        """As many as leave room for the rest of the conversation, which for an agent is long."""
        image_tokens, page_pixels = self._loader.image_size(conversation.media_options.image_budget)
        counted = await self._cached_pdf(data, page_pixels, cache_key)
        if (pdf := counted.pdf).fault:
            raise _refusal(where, pdf.fault)
        max_tokens = self._max_model_len // 2 if conversation.tools else self._max_model_len * 7 // 8
        num_read = num_tokens = 0
        while num_read < len(pdf.pages) and num_tokens + counted.page_tokens[num_read] <= max_tokens:
            num_tokens += counted.page_tokens[num_read]
            num_read += 1
        limit = f"{MAX_PAGES} pages" if num_read == MAX_PAGES else f"{max_tokens} tokens"
        excess = f"is longer than the {limit} that one PDF may take"
        if num_read < pdf.num_pages and is_required:
            raise _refusal(where, excess)

        # Images take what the text leaves of half the context. The pages with the least text need them most.
        drawn = sorted((at for at in range(num_read) if pdf.pages[at].jpeg), key=counted.page_tokens.__getitem__)
        room = max(0, self._max_model_len // 2 - num_tokens) // max(image_tokens, 1)
        shown = drawn[: min(room, self._loader.limit("image"))]
        parts: list[str | Attachment] = []
        for index, page in enumerate(pdf.pages[:num_read]):
            parts.append(f"[Page {index + 1}]\n{page.text}")
            if index in shown:
                parts.append(Attachment("image", page.jpeg, where))
            elif not page.text:
                parts.append(placeholder("this page", "has no text, and its image cannot be given to the model"))
        if num_read < pdf.num_pages:
            parts.append(placeholder(f"pages {num_read + 1} to {pdf.num_pages}, as this file", excess))
        return parts

    async def _cached_pdf(self, data: bytes, page_pixels: int, cache_key: object) -> _CountedPdf:
        key = (await asyncio.to_thread(lambda: hashlib.sha256(data).digest()), page_pixels, cache_key)
        if (counted := self._pdfs.pop(key, None)) is None:
            pdf = await read_pdf(data, _MAX_CHARS_PER_TOKEN * self._max_model_len, page_pixels)
            counted = await asyncio.to_thread(self._count, pdf)
        self._pdfs[key] = counted
        while sum(each.num_bytes for each in self._pdfs.values()) > _CACHE_BYTES:
            self._pdfs.popitem(last=False)
        return counted

    def _count(self, pdf: Pdf) -> _CountedPdf:
        tokens = [len(self._tokenizer.encode_prompt(page.text, False)) + _PAGE_LABEL_TOKENS for page in pdf.pages]
        num_bytes = sum(4 * len(page.text) + len(page.jpeg or b"") for page in pdf.pages)
        return _CountedPdf(pdf, tokens, num_bytes + _CACHE_ENTRY_BYTES * (1 + len(pdf.pages)))


def _decode_text(data: bytes, where: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # UTF-8, 16 or 32, with or without a byte order mark.
    except UnicodeDecodeError:
        raise _refusal(where, "is neither a PDF nor Unicode text") from None


def _parts(message: object) -> list[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list) else []


def _refusal(where: str, fault: str) -> InvalidRequestError:
    return InvalidRequestError(f"{where} {fault}.", where)


def _fault(error: InvalidRequestError, where: str) -> str:
    """What a refusal says of the file at `where`. One that blames something else is raised again."""
    if error.param != where:
        raise error
    return str(error).removeprefix(f"{where} ").removesuffix(".")
