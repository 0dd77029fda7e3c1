"""Counts what a model loads."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from culet.kernels.layouts import Fp8, Matrix
from culet.weights.source import WeightSource

_FORMAT_NAMES = {torch.bfloat16: "bf16", torch.float32: "float32", torch.float8_e4m3fn: "fp8"}


class TalliedWeights:
    """A `WeightSource` that passes another's weights through."""

    def __init__(self, source: WeightSource) -> None:
        self._source = source
        self._matrix_weights: Counter[str] = Counter()
        self.num_bytes = 0

    @property
    def main_format(self) -> str:
        """The format that most of the linear layers' weights are in."""
        return self._matrix_weights.most_common(1)[0][0]

    def vector(self, module: str, width: int) -> Tensor:
        return self._counted(self._source.vector(module, width))

    def scalar(self, name: str) -> float:
        return self._source.scalar(name)

    def table(self, module: str, rows: int, width: int) -> Tensor:
        return self._counted(self._source.table(module, rows, width))

    def matrix(self, parts: Mapping[str, int], inputs: int) -> Matrix:
        matrix = self._source.matrix(parts, inputs)
        self._matrix_weights[_FORMAT_NAMES[matrix.values.dtype]] += self._counted(matrix.values).numel()
        if isinstance(matrix, Fp8):
            self._counted(matrix.scales)
        return matrix

    def _counted(self, tensor: Tensor) -> Tensor:
        self.num_bytes += tensor.nbytes
        return tensor
