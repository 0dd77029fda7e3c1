"""Weights from safetensors."""

from torch import Tensor

from culet.config.model import ModelConfig
from culet.weights.dialects import read_part
from culet.weights.files import FLOATS, TensorFiles
from culet.weights.progress import LoadingBar
from culet.weights.stack import Part
from culet.weights.upload import Uploader


class CheckpointReader:
    def __init__(self, files: TensorFiles, model: ModelConfig, group_sizes: set[int], uploader: Uploader) -> None:
        self._files = files
        self._group_sizes = group_sizes
        self._uploader = uploader
        self._bar = LoadingBar(_module_bytes(files, model))

    def vector(self, module: str, width: int) -> Tensor:
        self._bar.mark_read(module)
        return self._files.expect(f"{module}.weight", FLOATS, (width,))

    def scalar(self, name: str) -> float:
        return float(self._files.expect(name, FLOATS, (1,), ()))

    def part(self, module: str, outputs: int, inputs: int) -> Part:
        self._bar.mark_read(module)
        return read_part(self._files, module, (outputs, inputs), self._group_sizes, self._uploader.send)


def _module_bytes(files: TensorFiles, model: ModelConfig) -> dict[str, int]:
    """Files may carry a copy of a tied head, and keys and values for layers that borrow them."""
    unused = ["lm_head."] if model.tied_head else []
    for index, layer in enumerate(model.layers):
        if not layer.owns_kv:
            unused += [f"layers.{index}.self_attn.k_", f"layers.{index}.self_attn.v_"]
    return {
        name.rpartition(".")[0]: files.map(name).nbytes
        for name in files.names()
        if name.endswith((".weight", ".weight_packed")) and not name.startswith(tuple(unused))
    }
