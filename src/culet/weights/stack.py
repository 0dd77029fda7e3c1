"""Fused matrices, allocated once and filled a few rows at a time, so that no weight is held twice."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from culet.kernels.quant.layouts import Dense, Fp8, Matrix, Rows, fill_rows
from culet.kernels.quant.packed import STRIP_ROWS, Format, Packed, Quantized
from culet.weights.formats import DENSE, FP8

_PIECE_WEIGHTS = 1 << 24  # Converting a piece takes a few float32 copies of it.


@dataclass(frozen=True, slots=True)
class Part:
    """One module's matrix, checked but not yet read."""

    format: Format
    outputs: int
    read: Callable[[slice], Rows]  # Those rows on the device. `Dense` ones may be of any float dtype.
    stored_inputs: int = 0  # If reading a row takes in more columns than it gives.
    order: tuple[int, ...] = ()  # As in `Packed`, if the format is reordered.

    def rows(self, own: range) -> "Part":
        def read(rows: slice) -> Rows:
            return self.read(slice(own.start + rows.start, own.start + rows.stop))

        return replace(self, outputs=len(own), read=read)

    def read_dense(self, rows: slice) -> torch.Tensor:
        piece = self.read(rows)
        assert isinstance(piece, Dense)
        return piece.values


def fuse(parts: Sequence[Part], inputs: int, device: torch.device, dtype: torch.dtype) -> Matrix:
    """Reads parts of one format and order into one matrix."""
    inputs = len(parts[0].order) or inputs
    form = replace(parts[0].format, quantizes_inputs=all(part.format.quantizes_inputs for part in parts))
    matrix = _lasting_matrix(form, sum(part.outputs for part in parts), inputs, device, dtype)
    num_rows, offset = piece_rows(parts[0].stored_inputs or inputs), 0
    pieces = (
        part.read(slice(start, min(start + num_rows, part.outputs)))
        for part in parts
        for start in range(0, part.outputs, num_rows)
    )
    for piece in _in_whole_strips(pieces, num_rows):
        fill_rows(matrix, offset, piece)
        offset += piece.shape[0]
    if isinstance(matrix, Packed) and form.is_reordered:
        return replace(matrix, order=torch.tensor(parts[0].order, dtype=torch.int32, device=device))
    return matrix


def _lasting_matrix(form: Format, outputs: int, inputs: int, device: torch.device, dtype: torch.dtype) -> Matrix:
    """Keeps packed weights out of the blocks that converting their pieces has left in torch's cache.

    The rest of a block that holds a matrix is never given back, which came to 1.2 GB of 31B's 19. Torch caches
    blocks by stream, so a stream that allocates nothing else has none to offer.
    """
    if device.type != "cuda" or form in (DENSE, FP8):
        return empty_matrix(form, outputs, inputs, device, dtype)
    with torch.cuda.stream(stream := _weights_stream(device)):
        matrix = Packed.empty(form, outputs, inputs, device)
    torch.cuda.current_stream(device).wait_stream(stream)  # For torch's other allocator, which is stream-ordered.
    # In the end of the values' block, the scales would hold it after experts have moved to the host.
    return replace(matrix, scales=torch.empty_like(matrix.scales))


@functools.cache
def _weights_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _in_whole_strips(pieces: Iterable[Rows], num_rows: int) -> Iterator[Rows]:
    """Joins quantized pieces, since packing each expert by itself would leave the GPU waiting for Python."""
    held: list[Quantized] = []
    for piece in pieces:
        if not isinstance(piece, Quantized):
            yield piece
            continue
        held.append(piece)
        if (count := sum(each.shape[0] for each in held)) >= max(num_rows, STRIP_ROWS):
            joined, whole = Quantized.cat(held), count // STRIP_ROWS * STRIP_ROWS
            held = [joined.rows(slice(whole, None))] if whole < count else []
            yield joined.rows(slice(whole))
    if held:
        yield Quantized.cat(held)


def piece_rows(inputs: int) -> int:
    rows = max(_PIECE_WEIGHTS // inputs, 1)
    return rows // STRIP_ROWS * STRIP_ROWS or rows


def join_small(parts: Sequence[Part], inputs: int) -> list[Part]:
    """The same dense rows in fewer parts. Converting each expert by itself would leave the GPU waiting for Python."""

    def joined(group: Sequence[Part]) -> Part:
        def read(rows: slice) -> Dense:
            return Dense(torch.cat([part.read_dense(slice(0, part.outputs)) for part in group])[rows])

        return group[0] if len(group) == 1 else Part(DENSE, sum(part.outputs for part in group), read)

    count = max(_PIECE_WEIGHTS // (inputs * max(part.outputs for part in parts)), 1)
    return [joined(parts[first : first + count]) for first in range(0, len(parts), count)]


def empty_matrix(form: Format, outputs: int, inputs: int, device: torch.device, dtype: torch.dtype) -> Matrix:
    if form == DENSE:
        return Dense(torch.empty(outputs, inputs, dtype=dtype, device=device))
    if form == FP8:
        scales = torch.empty(outputs, dtype=torch.float32, device=device)
        values = torch.empty(outputs, inputs, dtype=torch.float8_e4m3fn, device=device)
        return Fp8(values, scales, form.quantizes_inputs)
    return Packed.empty(form, outputs, inputs, device)
