"""Prompts from a data set: ShareGPT's JSON, JSON Lines, or plain text with one on each line."""

import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from culet.errors import ConfigError

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".xlsx", ".parquet", ".arrow"}
_OPENS_A_RECORD = re.compile(r'\s*(\[\s*)?\{\s*"')
_NOT_BLANK = re.compile(r"\S")

_TURN_LISTS = ("conversations", "conversation", "messages")
_PROMPT_KEYS = ("prompt", "instruction", "question", "text")
_HUMANS = ("human", "user")


def read_prompts(path: Path, most: int) -> list[str]:
    """The first `most` prompts that are not blank, in the file's order."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _TABLE_SUFFIXES:
        raise ConfigError(f"{path} is a table; export its prompts as JSON Lines, or as text with one on each line.")
    text = _read_text(path)
    if suffix in _JSON_SUFFIXES or _OPENS_A_RECORD.match(text):
        found = (_prompt_of(record, f"Record {number} of {path}") for number, record in _records(text, path))
    else:
        found = (line for line in re.split(r"\r\n?|\n", text))  # Other line breaks, such as U+2028, belong to prompts.
    if prompts := list(itertools.islice(filter(str.strip, found), most)):
        return prompts
    raise ConfigError(f"{path} holds no prompts: each line, prompt or human turn is blank or missing.")


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        text = data.decode(json.detect_encoding(data))  # Windows tools write UTF-16, and byte-order marks.
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"Cannot read the data set {path}: {error}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"Line {line} of {path} is not {error.encoding.upper()}; save the file as UTF-8.") from error
    if text.startswith("version https://git-lfs"):
        raise ConfigError(f"{path} is only a Git LFS pointer; fetch the file with `git lfs pull`.")
    return text


def _records(text: str, path: Path) -> Iterator[tuple[int, object]]:
    """The numbered items of one array, or values that follow one another, each on any number of lines."""
    decoder, numbers, end = json.JSONDecoder(), itertools.count(1), 0
    while start := _NOT_BLANK.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path} is not valid JSON or JSON Lines: {error}.") from error
        for record in value if isinstance(value, list) and not _is_turns(value) else [value]:
            yield next(numbers), record


def _is_turns(value: list[object]) -> bool:
    return bool(value) and isinstance(value[0], dict) and not value[0].keys().isdisjoint({"from", "role"})


def _prompt_of(record: object, where: str) -> str:
    if isinstance(record, dict):
        keys = [key for key in (*_TURN_LISTS, *_PROMPT_KEYS) if key in record]
        if not keys:
            raise ConfigError(f"{where} has none of the keys {', '.join((*_TURN_LISTS, *_PROMPT_KEYS))}.")
        record = next((record[key] for key in keys if record[key]), "")
    if isinstance(record, str):
        return record
    if isinstance(record, list) and all(isinstance(turn, dict) for turn in record):
        asked = (turn for turn in record if str(turn.get("from", turn.get("role"))).strip().lower() in _HUMANS)
        return next(filter(str.strip, (_text_of(turn.get("value", turn.get("content"))) for turn in asked)), "")
    raise ConfigError(f"{where} is neither a text nor a conversation.")


def _text_of(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(_text_of(part.get("text")) for part in content if isinstance(part, dict) and "text" in part)
    return content if isinstance(content, str) else ""
