"""Weights from safetensors. Each module's format is told from its tensors, since configs are not reliable on it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from culet.config.model import ModelConfig
from culet.errors import CheckpointError
from culet.kernels.layouts import Dense, Fp8, Matrix
from culet.weights.files import TensorFiles
from culet.weights.progress import LoadingBar
from culet.weights.selection import Selection
from culet.weights.stack import empty_stack, quantize_into
from culet.weights.upload import Uploader

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_OTHER_FORMATS = ("weight_packed", "qweight", "weight_scale_2", "weight_scale_inv")  # Tensors that give one away.
_SUPPORTED = "Culet loads bfloat16, float16, float32 and per-channel FP8 weights"


class CheckpointWeights:
    def __init__(
        self, files: TensorFiles, model: ModelConfig, quantize: Selection, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._files = files
        self._quantize = quantize
        self._device = device
        self._dtype = dtype
        self._uploader = Uploader(device)
        self._bar = LoadingBar({name: files.map(name).nbytes for name in _weights_in_use(files, model)})

    def vector(self, module: str, width: int) -> Tensor:
        return self._load(module, (width,), self._dtype)

    def scalar(self, name: str) -> float:
        return float(self._map(name, _FLOATS, (1,), ()))

    def table(self, module: str, rows: int, width: int) -> Matrix:
        return Dense(self._load(module, (rows, width), self._dtype))

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        return self.stack({module: outputs}, inputs)

    def stack(self, parts: Mapping[str, int], inputs: int) -> Matrix:
        stored_fp8 = {module for module in parts if self._is_fp8(module)}
        fp8_parts = stored_fp8 | set(filter(self._quantize, parts))
        stack, views = empty_stack(parts, inputs, fp8_parts, self._device, self._dtype)
        for module, view in views.items():
            if not isinstance(view, Fp8):
                self._fill(view.values, f"{module}.weight", _FLOATS)
            elif module in stored_fp8:
                self._fill(view.values, f"{module}.weight", (torch.float8_e4m3fn,))
                self._uploader.copy(view.scales, self._row_scales(module, parts[module]))
            else:
                # In the file's own dtype, so that the values are rounded only once.
                stored_dtype = self._files.map(f"{module}.weight").dtype
                quantize_into(view, self._load(module, (parts[module], inputs), stored_dtype))
        return stack

    def _is_fp8(self, module: str) -> bool:
        for suffix in _OTHER_FORMATS:
            if (name := f"{module}.{suffix}") in self._files:
                raise CheckpointError(f"{self._files.stored_name(name)} belongs to another quantisation; {_SUPPORTED}.")
        return self._files.map(f"{module}.weight").dtype == torch.float8_e4m3fn

    def _row_scales(self, module: str, outputs: int) -> Tensor:
        name = f"{module}.weight_scale"
        if (count := self._files.map(name).numel()) != outputs:
            raise CheckpointError(
                f"{self._files.stored_name(name)} has {count} scales for {outputs} rows; {_SUPPORTED}."
            )
        return self._map(name, _FLOATS, (outputs, 1), (outputs,))

    def _load(self, module: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._fill(torch.empty(shape, dtype=dtype, device=self._device), f"{module}.weight", _FLOATS)

    def _fill(self, target: Tensor, name: str, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        self._uploader.copy(target, self._map(name, dtypes, tuple(target.shape)))
        self._bar.mark_read(name)
        return target

    def _map(self, name: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> Tensor:
        tensor, stored = self._files.map(name), self._files.stored_name(name)
        if tensor.dtype not in dtypes:
            raise CheckpointError(f"{stored} is {str(tensor.dtype).removeprefix('torch.')}; {_SUPPORTED}.")
        if tensor.shape not in shapes:
            raise CheckpointError(
                f"{stored} has shape {list(tensor.shape)}, but config.json implies {list(shapes[0])}."
            )
        return tensor


def _weights_in_use(files: TensorFiles, model: ModelConfig) -> list[str]:
    """Files may carry a copy of a tied head, and keys and values for layers that borrow them."""
    unused = ["lm_head."] if model.tied_head else []
    for index, layer in enumerate(model.layers):
        if not layer.owns_kv:
            unused += [f"layers.{index}.self_attn.k_", f"layers.{index}.self_attn.v_"]
    return [name for name in files.names() if name.endswith(".weight") and not name.startswith(tuple(unused))]
