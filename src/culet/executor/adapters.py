"""LoRA adapters on their way from files to the device, and the fixed slots in which graphs find them there."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from culet.config.engine import EngineConfig
from culet.config.shard import Shard
from culet.errors import CheckpointError
from culet.kernels.batch import SLOT
from culet.kernels.lora.spec import NO_ADAPTER, Lora
from culet.model.adapters import HEAD, TABLES, TOWERS, Matrices, Reach, Targets
from culet.model.step import StepAdapters
from culet.request import Adapter
from culet.scheduler.step import StepPlan
from culet.weights.adapter import Table, open_adapter
from culet.weights.loader import open_weights
from culet.weights.stack import Part

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")


class AdapterReader:
    """It touches no device, so any thread may call it."""

    def __init__(self, config: EngineConfig, path: Path, shard: Shard, dtype: torch.dtype) -> None:
        """`path` has the model's weights."""
        self._config, self._path, self._shard = config, path, shard
        self._targets = [Targets(replace(shard, rank=rank), config, dtype) for rank in range(shard.size)]

    def read(self, adapter: Adapter) -> list[Matrices]:
        """For each rank. Raises unless every tensor is applied or does nothing."""
        arranged = []
        with open_adapter(adapter) as tensors:
            for module, table in self._tables():
                tensors.check_copy(module, table)
                tensors.factor_rows(module, table)
            names = tensors.unread.copy()
            for targets in self._targets:
                tensors.unread |= names
                arranged.append(targets.arrange(tensors))
        if left := sorted(tensors.unread):
            more = f", nor {len(left) - 1} more of its tensors" if len(left) > 1 else ""
            raise CheckpointError(
                f"Culet cannot apply {left[0][:200]!r}{more}. It takes the two factors of a plain LoRA on a module "
                "that this model has; merge any other adapter into its base model."
            )
        if not any(arranged):
            logger.warning(
                "The adapter in %r changes nothing: every B that this model would use is zero.", adapter.path
            )
        return arranged

    def _tables(self) -> Iterator[tuple[str, Table]]:
        for module in HEAD, *TABLES:
            if target := self._targets[0].by_name.get(module):
                stored = TABLES[0] if module == HEAD and self._shard.whole.tied_head else module
                shape = (target.outputs, target.inputs) if module == HEAD else (target.inputs, target.outputs)
                yield module, Table(stored, *shape, module == HEAD, functools.partial(self._open, stored, *shape))

    def _open(self, module: str, outputs: int, inputs: int) -> Part | None:
        if self._config.load_format == "dummy":
            return None
        weights = open_weights(self._config, self._path, _CPU, torch.float32, Shard(self._shard.whole))
        return weights.stored(module, outputs, inputs)


class AdapterBank:
    """Whatever changes it is queued behind the steps in flight, which may still read the old values."""

    def __init__(self, targets: Targets, num_slots: int, device: torch.device) -> None:
        self._weights = targets.allocate(num_slots, device)
        self._num_slots, self._device = num_slots, device
        self._reach_of = {name: targets.by_name[name].reach for name in self._weights}
        self._by_reach = {
            reach: {name: each for name, each in self._weights.items() if Reach.NONE < self._reach_of[name] <= reach}
            for reach in Reach
        }
        self._held: list[set[str]] = [set() for _ in range(num_slots)]  # The targets of each slot's adapter.
        self._reaches = [Reach.NONE] * num_slots
        self._adapters: dict[int, int] = {}  # From a sequence's slot to its adapter's, if it has one.
        self._trial: Reach | None = None

    def serve(self, max_num_seqs: int) -> None:
        """Call once, before any step."""
        # A sequence's entry is one past its slot, since padding has the slot -1.
        self._table = torch.full((1 + max_num_seqs,), NO_ADAPTER, dtype=torch.int32, device=self._device)

    def place(self, slot: int, matrices: Matrices) -> None:
        for name in self._held[slot] - matrices.keys():
            for own in self._in_slot(name, slot):
                own.zero_()
        for name, factors in matrices.items():
            for own, given in zip(self._in_slot(name, slot), factors, strict=True):
                own.copy_(given, non_blocking=True)
        if self._device.type == "cuda":  # Once for all the copies, after which the caller may free `matrices`.
            torch.cuda.current_stream(self._device).synchronize()
        self._held[slot] = set(matrices)
        self._reaches[slot] = max(map(self._reach_of.__getitem__, matrices), default=Reach.NONE)

    def admit(self, plan: StepPlan) -> None:
        for admission in plan.admissions if self._trial is None else ():
            slot, adapter = admission.slot, admission.adapter_slot
            if self._adapters.pop(slot, None) != adapter:
                self._table[1 + slot].fill_(NO_ADAPTER if adapter is None else adapter)
            if adapter is not None:
                self._adapters[slot] = adapter

    def reach(self, plan: StepPlan) -> Reach:
        if self._trial is not None:
            return self._trial
        used = self._used_by([*plan.decodes, *(chunk.slot for chunk in plan.chunks)])
        return max(map(self._reaches.__getitem__, used), default=Reach.NONE)

    def adapts_head(self, slots: Iterable[int]) -> bool:
        return self._trial == Reach.ALL or any(HEAD in self._held[adapter] for adapter in self._used_by(slots))

    def tower_slot(self, slot: int) -> int | None:
        """That of the sequence's adapter, if this changes a tower."""
        adapted = (each for each in self._used_by([slot]) if any(name.startswith(TOWERS) for name in self._held[each]))
        return next(adapted, None)

    def tower_updates(self, slot: int) -> dict[str, tuple[Tensor, Tensor]]:
        towers = ((name, each) for name, each in self._weights.items() if name.startswith(TOWERS))
        return {name: (each.a[slot], each.b[slot]) for name, each in towers}

    def of_rows(self, rows: Tensor) -> Tensor:
        return self._table.index_select(0, rows[:, SLOT] + 1)

    def for_step(self, reach: int, of_rows: Tensor, mixed_rows: int) -> StepAdapters:
        return StepAdapters(self._by_reach[Reach(reach)], of_rows, mixed_rows)

    def for_head(self, of_rows: Tensor) -> Lora:
        return Lora(self._weights[HEAD], of_rows, len(of_rows), is_settled=False)

    @contextlib.contextmanager
    def trial(self, reach: Reach) -> Iterator[None]:
        """For the self-check, before any adapter is placed: every step has this reach, and a mix of random adapters."""
        generator = torch.Generator(self._device).manual_seed(0)
        for name, each in self._by_reach[reach].items():
            each.a.normal_(std=1 if name in TABLES else each.a.shape[2] ** -0.5, generator=generator)
            each.b.normal_(std=0.5 * each.rank**-0.5, generator=generator)
        self._table[1:] = (torch.arange(len(self._table) - 1, device=self._device) + 1) % (self._num_slots + 1) - 1
        self._trial = reach
        try:
            yield
        finally:
            self._trial = None
            self._table.fill_(NO_ADAPTER)
            for each in self._weights.values():
                each.a.zero_()
                each.b.zero_()

    def _used_by(self, slots: Iterable[int]) -> set[int]:
        return {self._adapters[slot] for slot in self._adapters.keys() & slots}

    def _in_slot(self, name: str, slot: int) -> tuple[Tensor, Tensor]:
        weights = self._weights[name]
        return weights.a.chunk(self._num_slots)[slot], weights.b.chunk(self._num_slots)[slot]
