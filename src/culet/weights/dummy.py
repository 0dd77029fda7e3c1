"""Random weights at a model's real shapes, scaled so that its activations stay finite and differ between tokens."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from culet.config.model import ModelConfig
from culet.kernels.layouts import Dense, Fp8, Matrix
from culet.weights.selection import Selection
from culet.weights.stack import empty_stack, quantize_into

# Attention averages, so it adds much the same vector to every token, and layer by layer all tokens come to look alike.
# Long embeddings hold that off in Gemma, which normalises what attention adds; a weak output projection does in Llama.
_EMBEDDING_LENGTH = 4.0
_ATTENTION_GAIN = 0.25


class DummyWeights:
    """A weight depends on the seed, its name and the type of device, and not on the order of asking."""

    def __init__(
        self, model: ModelConfig, seed: int, quantize: Selection, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._model = model
        self._seed = seed
        self._quantize = quantize
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator(device)

    def vector(self, module: str, width: int) -> Tensor:
        weight = self._empty(width).uniform_(0.9, 1.1, generator=self._seeded(module))
        if module.endswith(".k_norm"):
            weight *= width**-0.5  # Gemma does not scale its scores; this gives them a deviation near 1.
        if module == "norm" and self._model.tied_head:
            weight[::2] *= -1  # The stream still holds the input's embedding, which the head would pick every time.
        return weight

    def scalar(self, name: str) -> float:
        return 0.95 + 0.1 * self._hash(name) / 2**32

    def table(self, module: str, rows: int, width: int) -> Matrix:
        per_layer = module == "embed_tokens_per_layer"
        deviation = self._model.per_layer_width**-0.5 if per_layer else _EMBEDDING_LENGTH * width**-0.5
        return Dense(self._empty(rows, width).normal_(std=deviation, generator=self._seeded(module)))

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        return self.stack({module: outputs}, inputs)

    def stack(self, parts: Mapping[str, int], inputs: int) -> Matrix:
        stack, views = empty_stack(parts, inputs, set(filter(self._quantize, parts)), self._device, self._dtype)
        for module, view in views.items():
            values = self._empty(parts[module], inputs) if isinstance(view, Fp8) else view.values
            gain = _ATTENTION_GAIN if module.endswith(".o_proj") else 1.0
            values.normal_(std=gain * inputs**-0.5, generator=self._seeded(module))
            if isinstance(view, Fp8):
                quantize_into(view, values)
        return stack

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def _seeded(self, name: str) -> torch.Generator:
        return self._generator.manual_seed(self._hash(name))

    def _hash(self, name: str) -> int:
        return zlib.crc32(f"{self._seed} {name}".encode())
