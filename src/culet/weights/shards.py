"""Which safetensors files make up a checkpoint."""

from pathlib import Path, PurePosixPath

from culet.config.fields import Fields
from culet.errors import CheckpointError, ConfigError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def shard_names(folder: Path) -> list[str]:
    """The files that hold the tensors, relative to `folder`. Those that an index lists may not be there yet."""
    if (folder / SINGLE_FILE).is_file():
        return [SINGLE_FILE]
    index = folder / INDEX_FILE
    if not index.is_file():
        raise CheckpointError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}; to run on random weights, pass --load-format dummy."
        )
    try:
        names = list(Fields.read(index).section("weight_map").values.values())
    except ConfigError as error:
        raise CheckpointError(str(error)) from error
    if not names:
        raise CheckpointError(f"{index} has no weight_map.")
    for name in names:
        if not isinstance(name, str) or not _stays_inside(name):
            raise CheckpointError(f"{index} lists {name!r}, which is not a safetensors file inside its folder.")
    return sorted(set(names))


def _stays_inside(name: str) -> bool:
    # Judged by the name and not by where it resolves: the hub's cache is made of links that lead out of the folder.
    path = PurePosixPath(name)
    return path.suffix == ".safetensors" and not path.is_absolute() and ".." not in path.parts
