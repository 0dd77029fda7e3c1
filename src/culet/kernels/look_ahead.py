"""Which of a later product's weights a product of few rows brings into L2, while small kernels leave DRAM idle."""

from dataclasses import dataclass

from culet.kernels.layouts import Stack, Unfused
from culet.kernels.runtime.gpu import Argument, Target

_RUNS_PER_SM = 32
_LINE_BYTES = 128


@dataclass(frozen=True, slots=True)
class LookAhead:
    """Runs that are spread evenly over the weights, so that every block of their product gains alike.

    They start at the same places whatever the count of weights, so a larger look-ahead takes in a smaller one.
    """

    stack: Stack
    weights_per_sm: int = 50_000  # More would hold up the loads of the small kernels.

    def arguments(self, target: Target) -> dict[str, Argument]:
        matrix = self.stack.parts[0] if isinstance(self.stack, Unfused) else self.stack
        runs = _RUNS_PER_SM * target.num_sms
        stride = matrix.values.nbytes // runs // _LINE_BYTES * _LINE_BYTES
        wanted = self.weights_per_sm * min(matrix.format.code.bits, 8) // 8 // _RUNS_PER_SM
        run_bytes = min(stride, -(-wanted // _LINE_BYTES) * _LINE_BYTES)
        if not run_bytes:
            return {}
        return {"ahead": matrix.values, "ahead_runs": runs, "ahead_bytes": run_bytes, "ahead_stride": stride}
