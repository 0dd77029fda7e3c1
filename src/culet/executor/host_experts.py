"""Keeps some of each layer's experts in pinned host memory, and the most used ones on the GPU.

`kernels/moe/offload.py` describes the slots. Steps count the experts that they need, and the host reads those counts
without waiting. Between steps it swaps experts with copies in the steps' own stream, so none ever sees half a swap.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from culet.errors import ConfigError
from culet.executor.device import Device, whole_pages
from culet.executor.pending import Span
from culet.kernels.moe.experts import MAX_EXPERTS, Experts
from culet.kernels.moe.offload import Offloaded
from culet.kernels.quant.packed import Packed
from culet.plan.host_limits import can_spare

_PERIOD_STEPS = 16  # Between rounds of swaps. A round has at most as many as there are layers.
_HALF_LIFE_STEPS = 128  # Of a use's weight.
_DECAY = 0.5 ** (_PERIOD_STEPS / _HALF_LIFE_STEPS)
_OTHER_PINNED_BYTES = 200 * 10**6  # For the loader's buffer, and the steps' inputs and results.
_SWAP_COPIES = 2  # One each way.
_LEAST_DEVIATIONS = 1.5  # Of the counts' noise, between two experts that are swapped. Even routing then swaps few.


class _Layer(NamedTuple):
    offloaded: Offloaded
    resident: tuple[Tensor, Tensor]  # Gate and up, and down, as [resident slots, bytes].
    host: Tensor  # `offloaded.host` as a CPU tensor, which the copy engines take.
    slots: NDArray[np.int32]  # As `offloaded.slots` will be once the queued swaps have run.


class HostExperts:
    def __init__(self, count: int, num_layers: int, device: Device) -> None:
        """`count` of each layer's experts go to the host. Call `take` for each layer, and then `end_loading`."""
        self._count, self._device = count, device
        self._layers: list[_Layer] = []
        self._uses = torch.zeros(num_layers, MAX_EXPERTS + 1, dtype=torch.int32, device=device.torch_device)
        self._read_uses = torch.zeros(self._uses.shape, dtype=torch.int32, device="cpu", pin_memory=device.is_cuda)
        self._counted_uses = np.zeros(self._uses.shape, np.int32)  # What the next two have taken in.
        self._heat = np.zeros((num_layers, MAX_EXPERTS))  # Uses, decayed.
        self._fetched_bytes = self._swapped_bytes = self._num_steps = 0
        self.saved_bytes = 0  # Of the GPU's memory.
        self.bus_bytes_per_s = 0.0

    def take(self, experts: Experts) -> None:
        """Moves a layer's last experts to the host as soon as it is loaded, so the GPU never holds two whole layers."""
        self._split(experts)
        torch.cuda.empty_cache()  # Or later tensors would be carved from the whole matrices' blocks, and hold them.

    def end_loading(self) -> None:
        """Allocates the staging area, whose size the layers' formats decide, and times the bus."""
        if not self._layers:
            return
        largest = max((layer.host for layer in self._layers), key=torch.numel).view(-1)
        self._staging = torch.zeros_like(largest, device=self._uses.device)
        self.saved_bytes -= largest.nbytes
        for layer in self._layers:
            layer.offloaded.staging = self._staging[: layer.host.numel()].view_as(layer.host)
        for _ in range(4):  # An idle link takes a moment to reach its full speed.
            span = Span(self._uses.device, timed=True)
            self._staging.copy_(largest, non_blocking=True)
            span.end()
            span.wait()
            self.bus_bytes_per_s = max(self.bus_bytes_per_s, largest.nbytes / max(span.duration_s(), 1e-9))

    def read_uses(self) -> None:
        """Call after a step's forward pass. The counts only grow, so the host may read them while they arrive."""
        self._read_uses.copy_(self._uses, non_blocking=True)

    def end_step(self) -> None:
        """Now and then, queues swaps behind the step."""
        self._num_steps += 1
        if self._num_steps % _PERIOD_STEPS or not self._layers:
            return
        self._count_uses()
        is_resident = np.stack([layer.slots < layer.offloaded.num_resident for layer in self._layers])
        for index, hot, cold in choose_swaps(self._heat[:, : is_resident.shape[1]], is_resident):
            self._swap(self._layers[index], hot, cold)
        self._heat *= _DECAY

    def stats(self) -> dict[str, int | float]:
        """They include every step that has been collected."""
        self._count_uses()
        return {
            "expert_copied_bytes": self._fetched_bytes + self._swapped_bytes,
            "expert_swapped_bytes": self._swapped_bytes,
            "host_expert_bytes": sum(layer.host.nbytes for layer in self._layers),
            "bus_bytes_per_second": self.bus_bytes_per_s,
        }

    def _split(self, experts: Experts) -> None:
        gate_up, down, held = experts.gate_up, experts.down, experts.num_held
        assert isinstance(gate_up, Packed) and isinstance(down, Packed)
        num_resident = max(held - self._count, 1)  # Under expert parallelism, a rank may hold fewer than the plan's.
        if num_resident == held:
            return
        by_expert = [matrix.values.view(held, -1) for matrix in (gate_up, down)]
        sizes = [matrix.shape[1] for matrix in by_expert]
        host = whole_pages((held - num_resident) * sum(sizes)).view(-1, sum(sizes))
        if not can_spare(host.nbytes) or (pinned := self._device.pinned_view(host)) is None:
            raise ConfigError(
                f"The system pinned {self.saved_bytes / 1e9:.2f} GB of host memory for experts, and can spare no more. "
                "Free some, or lower --cpu-offload-gb or --max-model-len."
            )
        for slot, row in enumerate(host, start=num_resident):
            for part, matrix in zip(torch.split(row, sizes), by_expert, strict=True):
                part.copy_(matrix[slot])
        kept_gate_up, kept_down = (matrix[:num_resident].clone() for matrix in by_expert)
        experts.gate_up = replace(gate_up, values=kept_gate_up.view(-1, gate_up.values.shape[1]))
        experts.down = replace(down, values=kept_down.view(-1, down.values.shape[1]))
        slots, no_staging = torch.arange(held, dtype=torch.int32, device=self._uses.device), kept_down.new_empty(0)
        experts.offloaded = Offloaded(pinned, no_staging, slots, self._uses[len(self._layers)], sizes[0])
        self._layers.append(_Layer(experts.offloaded, (kept_gate_up, kept_down), host, np.arange(held, dtype=np.int32)))
        self.saved_bytes += host.nbytes

    def _count_uses(self) -> None:
        uses = self._read_uses.numpy().copy()
        new_uses, self._counted_uses = uses - self._counted_uses, uses  # Right across a wrap too.
        self._heat += new_uses[:, :MAX_EXPERTS]
        copies = zip(new_uses[:, MAX_EXPERTS].tolist(), self._layers, strict=False)
        self._fetched_bytes += sum(count * layer.host.shape[1] for count, layer in copies)

    def _swap(self, layer: _Layer, hot: int, cold: int) -> None:
        """Through the staging area, which holds nothing between steps."""
        host_slot, gpu_slot = int(layer.slots[hot]), int(layer.slots[cold])
        on_host = layer.host[host_slot - layer.offloaded.num_resident]
        on_gpu = [each[gpu_slot] for each in layer.resident]
        staged, sizes = self._staging[: len(on_host)].copy_(on_host, non_blocking=True), list(map(len, on_gpu))
        parts = on_gpu, torch.split(on_host, sizes), torch.split(staged, sizes)
        for gpu_part, host_part, staged_part in zip(*parts, strict=True):
            host_part.copy_(gpu_part, non_blocking=True)
            gpu_part.copy_(staged_part)
        for expert, slot in (hot, gpu_slot), (cold, host_slot):
            layer.slots[expert] = slot
            layer.offloaded.slots[expert].fill_(slot)
        self._swapped_bytes += _SWAP_COPIES * len(on_host)


def choose_swaps(heat: NDArray[np.float64], is_resident: NDArray[np.bool_]) -> list[tuple[int, int, int]]:
    """The layer, the host's expert and the GPU's of the swaps that gain most. Both arrays are [layers, experts].

    A layer's hottest on the host is paired with its coldest on the GPU, the next with the next, and so on.
    """
    num_resident = int(is_resident[0].sum())
    num_pairs = min(num_resident, heat.shape[1] - num_resident)
    hot = np.where(is_resident, math.inf, -heat).argsort(kind="stable")[:, :num_pairs]
    cold = np.where(is_resident, heat, math.inf).argsort(kind="stable")[:, :num_pairs]
    hot_uses, cold_uses = np.take_along_axis(heat, hot, 1), np.take_along_axis(heat, cold, 1)
    gains = hot_uses - cold_uses - _SWAP_COPIES - _LEAST_DEVIATIONS * np.sqrt(hot_uses + cold_uses)
    best = zip(*np.unravel_index((-gains).argsort(axis=None)[: len(heat)], gains.shape), strict=True)
    return [(int(at[0]), int(hot[at]), int(cold[at])) for at in best if gains[at] > 0]


def pinnable_part(num_bytes: int, device: Device) -> int:
    """The whole, or its half, quarter and so on. Only a trial tells how much Windows will pin."""
    while device.pinned_view(whole_pages(num_bytes + _OTHER_PINNED_BYTES)) is None:
        if (num_bytes := num_bytes // 2) < _OTHER_PINNED_BYTES:
            return 0
    return num_bytes
