"""Identifies a model by its content, so that a batch does not resume on other files of the same name."""

import hashlib
import logging
from pathlib import Path

from culet.checkpoint.adapter import settle_adapters
from culet.checkpoint.filenames import METADATA_FILES, existing_path
from culet.checkpoint.hub import fetch_metadata, fetch_tokenizer, is_local
from culet.config.engine import EngineConfig
from culet.errors import CheckpointError

logger = logging.getLogger(__name__)

_SAMPLE_BYTES, _NUM_SAMPLES = 64 << 10, 256  # Hashing all the weights would take as long as loading them.


def model_identity(config: EngineConfig) -> list[object]:
    """Of the weights, tokenizer, sampling defaults and adapters. Takes a pinned config."""
    config, adapters = settle_adapters(config)
    metadata = fetch_metadata(config)
    if not is_local(config):
        logger.info("The batch runs, and resumes, on --revision %s of %s.", config.revision, config.model)
    tokenizer, defaults = fetch_tokenizer(config, metadata), existing_path(config.generation_config)
    return [
        _digest(metadata) if is_local(config) else config.revision,
        config.tokenizer_revision or (tokenizer != metadata and _digest(tokenizer)),
        defaults and _digest(defaults / "generation_config.json"),
        [adapter.digest for adapter in adapters.all],
    ]


def _digest(path: Path) -> str:
    """Of a file, or of the checkpoint in a folder. Files over 16 MiB are sampled evenly."""
    digest = hashlib.sha256()
    files = [*(path / name for name in METADATA_FILES), *sorted(path.glob("*.safetensors"))]
    try:
        for each in filter(Path.is_file, files if path.is_dir() else [path]):
            size = each.stat().st_size
            digest.update(size.to_bytes(8))
            with each.open("rb") as file:
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _NUM_SAMPLES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error}.") from error
    return digest.hexdigest()
