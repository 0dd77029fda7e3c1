"""Experts that live in pinned host memory, and cross the bus in each step that needs them.

Each of a layer's experts has a slot. The first `num_resident` slots are the rows of its packed matrices on the GPU.
The others are rows of host memory, with an expert's gate and up and then its down. fetch_experts.cu copies those that
a step routes to into the same rows of a staging area, which all layers share, and the GEMMs read them there, unless
`stages_experts` has them read in place. Routing goes by the experts' own numbers, and row scales stay on the GPU in
that order, so no result depends on the slots.
"""

from dataclasses import dataclass

from torch import Tensor

from culet.kernels.runtime.gpu import Argument, Gpu, Kernel, Target

_FETCH_THREADS = 128  # Few enough to fit in an SM beside a block of the GEMV that follows.


def stages_experts(tokens: int, target: Target) -> bool:
    """One token needs each weight once. So its GEMVs read host memory in place, if bulk copies can fill the bus."""
    return tokens > 1 or not target.has_bulk_copies


@dataclass(slots=True)
class Offloaded:
    """The part of one layer's experts that is in host memory."""

    host: Tensor  # [slots past the resident ones, bytes] uint8, as kernels address it.
    staging: Tensor  # Of the same shape, on the GPU.
    slots: Tensor  # [experts] int32
    uses: Tensor  # [MAX_EXPERTS + 1] int32: the steps that needed each expert, and then the count of copies.
    gate_up_bytes: int  # Of one expert.

    @property
    def num_resident(self) -> int:
        return len(self.slots) - len(self.host)

    def arguments(self, is_down: bool = False, is_staged: bool = True) -> dict[str, Argument]:
        """For offload.cuh."""
        return {
            "slots": self.slots,
            "staging": (self.staging if is_staged else self.host)[0, self.gate_up_bytes * is_down :],
            "resident": self.num_resident,
            "slot_bytes": self.host.shape[1],
        }

    def fetch(self, gpu: Gpu, num_experts: int, num_chosen: int, is_staged: bool = True, **routing: Argument) -> None:
        """Stages the experts whose lists have `counts`, or else those that the `scores` of a few `rows` choose.

        Where they are read in place, it only counts them.
        """
        sizes = {"EXPERTS": num_experts, "CHOSEN": num_chosen}
        kernel = Kernel.of("fetch_experts", _FETCH_THREADS, LISTED="counts" in routing, **sizes)
        arguments = self.arguments() | ({} if is_staged else {"slot_bytes": 0})
        gpu.launch(kernel, (gpu.target.num_sms,), host=self.host, uses=self.uses, **arguments, **routing)
