"""Compares operations with their twins while a model runs, and hands those that differ over to the twins.

An operation takes a GPU, or None for its twin. Marking it `checked` is all that it needs, provided that it rounds only
about once and gives no choice among near ties.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from culet.kernels.layouts import Fp8
from culet.kernels.runtime.gpu import Gpu

_Operation = TypeVar("_Operation", bound=Callable[..., Any])
Replay = Callable[[Callable[[], Any]], Any]  # Makes a call, through a graph if the device has them.

# A fault gives errors as large as the values. Rounding gives at most one step of FP8, an eighth, and that rarely.
_VALUE_TOLERANCE = 0.2  # Of the largest value in its row.
_TENSOR_TOLERANCE = 0.08  # Of a whole tensor's length.
_WATCHED_BYTES = 32 << 20  # Of each argument. The check's few sequences lie at the start of the cache.


class CheckedGpu:
    """A `Gpu` on which the operations in `failed` run as their twins."""

    def __init__(self, gpu: Gpu, identity: str) -> None:
        self.target, self.rehearsal, self.launch = gpu.target, gpu.rehearsal, gpu.launch
        self.identity = identity  # The GPU and toolchain, for which a verdict holds.
        self.failed: dict[str, str] = {}  # Each with what was wrong.
        self.compared: set[tuple[Hashable, ...]] = set()
        self._gpu = gpu
        self._replay: Replay | None = None

    @contextlib.contextmanager
    def checking(self, replay: Replay) -> Iterator[None]:
        """Inside, the first call with each set of shapes is compared. Rows of padding would count as faults."""
        self._replay = replay
        try:
            yield
        finally:
            self._replay = None

    def run(self, operation: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        name = operation.__name__
        if name in self.failed:
            return operation(None, *arguments, **options)
        if self._replay is None:
            return operation(self, *arguments, **options)
        leaves = list(_leaves((*arguments, *options.values())))
        signature = name, *map(_form, leaves)
        if signature in self.compared:
            return operation(self._gpu, *arguments, **options)
        self.compared.add(signature)
        tensors = [_head(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.numel()]
        result, fault = _compare(lambda gpu: operation(gpu, *arguments, **options), self._gpu, tensors, self._replay)
        if fault:
            self.failed[name] = fault
        return result


def checked(operation: _Operation) -> _Operation:
    @functools.wraps(operation)
    def dispatch(gpu: Gpu | None, *arguments: Any, **options: Any) -> Any:
        if isinstance(gpu, CheckedGpu):
            return gpu.run(operation, arguments, options)
        return operation(gpu, *arguments, **options)

    return cast(_Operation, dispatch)


def has_failed(gpu: Gpu, operation: Callable[..., Any]) -> bool:
    return isinstance(gpu, CheckedGpu) and operation.__name__ in gpu.failed


def _compare(
    call: Callable[[Gpu | None], Any], gpu: Gpu, tensors: list[Tensor], replay: Replay
) -> tuple[Any, str | None]:
    """The result and what was wrong with the kernels', if anything. Then the twin's result and writes stand."""
    before = [tensor.clone() for tensor in tensors]
    expected = call(None)
    # What the twin leaves alone may be the kernels' scratch, or memory that nobody has set.
    written = [(now, old, now.clone()) for now, old in zip(tensors, before, strict=True) if _differs(now, old).any()]
    # The first run sets up modules and libraries, which a graph cannot.
    for run in (lambda: call(gpu), lambda: replay(lambda: call(gpu))):
        for now, old, _ in written:
            now.copy_(old)
        actual = run()  # type: ignore[no-untyped-call]
    faults = [_fault(*pair) for pair in zip(_results(actual), _results(expected), strict=True)]
    faults += [_fault(now, new, _differs(new, old)) for now, old, new in written]
    if not any(faults):
        return actual, None
    for now, _, new in written:
        now.copy_(new)
    return expected, next(filter(None, faults))


def _fault(actual: Tensor, expected: Tensor, counts: Tensor | None = None) -> str | None:
    """Where `counts` is given, only its integers are compared, or the rows of floats that it touches."""
    counts = torch.ones_like(expected, dtype=torch.bool) if counts is None else counts
    if not expected.is_floating_point():
        wrong = int(((actual != expected) & counts).sum())
        return f"{wrong} of its integers differ from the twin's" if wrong else None
    actual, expected = actual.float().sum_to_size(expected.shape), expected.float()  # A product may leave partial sums.
    # A screened head may rule out any token but the best, and weights that are not finite are no fault of a kernel.
    ruled_out = actual.isneginf() & (expected < expected.amax(dim=-1, keepdim=True))
    is_number = ~(expected.isnan() | expected.isposinf()).any(dim=-1, keepdim=True)
    counts = counts.any(dim=-1, keepdim=True) & is_number & ~ruled_out & ~expected.isneginf()
    errors, sizes = (actual - expected).abs().where(counts, 0), expected.abs().where(counts, 0)
    values_agree = (errors <= _VALUE_TOLERANCE * sizes.amax(dim=-1, keepdim=True)).all()
    if values_agree and errors.norm() <= _TENSOR_TOLERANCE * sizes.norm():
        return None
    return f"it is off by {float(errors.norm() / sizes.norm()):.1%} of the twin's result"


def _leaves(value: Any, whole: tuple[type, ...] = ()) -> Iterator[Any]:
    if dataclasses.is_dataclass(value) and not isinstance(value, whole):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    if isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item, whole)
    else:
        yield value


def _results(value: Any) -> list[Tensor]:
    leaves = (leaf.widen(torch.float32) if isinstance(leaf, Fp8) else leaf for leaf in _leaves(value, (Fp8,)))
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _form(leaf: Any) -> Hashable:
    """What can choose a build. Floats cannot, and they differ from layer to layer."""
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else float if isinstance(leaf, float) else repr(leaf)


def _head(tensor: Tensor) -> Tensor:
    tensor = torch.atleast_1d(tensor)  # type: ignore[no-untyped-call]
    return tensor[: max(1, _WATCHED_BYTES // tensor[0].nbytes)]


def _differs(one: Tensor, other: Tensor) -> Tensor:
    """By their bits, since NaN differs from itself."""
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[one.element_size()]
    return one.view(bits) != other.view(bits)
