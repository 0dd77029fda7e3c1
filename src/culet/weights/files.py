"""A checkpoint's tensors, mapped from its safetensors files and named as the text model names them."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from culet.errors import CheckpointError
from culet.weights.shards import shard_names

_HEAD = "lm_head."
_MULTIMODAL_PREFIX = "model.language_model."
_TEXT_PREFIX = "model."


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        files = [_open(folder / name) for name in shard_names(folder)]
        self._holders = {name: file for file in files for name in file.offset_keys()}
        multimodal = any(name.startswith(_MULTIMODAL_PREFIX) for name in self._holders)
        self._prefix = _MULTIMODAL_PREFIX if multimodal else _TEXT_PREFIX

    def __contains__(self, name: str) -> bool:
        return self.stored_name(name) in self._holders

    def names(self) -> list[str]:
        """Those of the text model. The towers have layers of the same names, under other prefixes."""
        return [name.removeprefix(self._prefix) for name in self._holders if name.startswith((self._prefix, _HEAD))]

    def stored_name(self, name: str) -> str:
        return name if name.startswith(_HEAD) else self._prefix + name

    def map(self, name: str) -> Tensor:
        """A view of the file, which is read only as the view is."""
        stored = self.stored_name(name)
        if stored not in self._holders:
            raise CheckpointError(f"The checkpoint in {self._folder} has no tensor {stored}.")
        try:
            tensor: Tensor = self._holders[stored].get_tensor(stored)
        except SafetensorError as error:
            raise CheckpointError(f"Cannot read the tensor {stored} in {self._folder}: {error}.") from error
        return tensor


def _open(file: Path) -> safe_open:
    try:
        return safe_open(file, framework="pt")
    except SafetensorError as error:
        raise CheckpointError(f"{file} is cut short or damaged ({error}); download it again.") from error
    except OSError as error:
        raise CheckpointError(f"Cannot read {file}: {error}.") from error
