"""Reads a checkpoint's tokenizer, its settings and its chat template, from a folder or a GGUF file."""

import codecs
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from culet.config.fields import Fields
from culet.errors import CheckpointError, ConfigError, CuletError
from culet.text.gguf_vocabulary import read_vocabulary


def load_backend(path: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The backend and its settings."""
    file = path if path.is_file() else path / "tokenizer.json"
    try:
        if file == path:
            backend, settings = read_vocabulary(file)
        else:
            backend = tokenizers.Tokenizer.from_buffer(file.read_bytes().removeprefix(codecs.BOM_UTF8))
            settings = _read_settings(path / "tokenizer_config.json")
        # Some exports keep the settings of a calibration or a training run, which would cut prompts short or vary them.
        backend.no_truncation()
        backend.no_padding()
        if isinstance(backend.model, tokenizers.models.BPE):
            backend.model.dropout = None
            # Each thread would keep the first 10,000 words that it meets, for good. To Gemma all the text between two
            # special tokens is one word, so that is 30 MiB a thread of prompts that seldom come again.
            backend.model._resize_cache(0)
        backend.decode(backend.encode("a \U0010ffff").ids)  # Some faults show only in use.
    except (CuletError, KeyboardInterrupt):
        raise
    except BaseException as error:  # The library raises a bare `Exception`, or a panic, which is not even that.
        raise CheckpointError(f"Cannot read the tokenizer {file}: {error}") from error
    return backend, settings


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return Fields.read(path).values if path.exists() else {}
    except ConfigError as error:
        raise CheckpointError(str(error)) from error


def named_tokens_of(settings: Mapping[str, Any]) -> dict[str, str]:
    spellings = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in spellings.items() if isinstance(text, str)}


def read_template_source(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise CheckpointError(f"Cannot read {path}: {error}") from error
    source = settings.get("chat_template")
    if isinstance(source, list):
        source = next(
            (it.get("template") for it in source if isinstance(it, dict) and it.get("name") == "default"), None
        )
    return source if isinstance(source, str) else None
