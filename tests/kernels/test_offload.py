"""Experts in host memory give the bits that they give on the GPU, and each crosses the bus once when it is needed."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from culet.executor.device import Device
from culet.executor.host_experts import HostExperts
from culet.kernels.batch import PADDING, SLOT
from culet.kernels.fused.residual import Residual
from culet.kernels.moe.experts import MAX_EXPERTS, route_reference, run_experts
from culet.kernels.moe.offload import Offloaded
from culet.kernels.runtime.check import CheckedGpu
from culet.model.gemma4 import feed_forward, load_layer
from culet.model.step import Step
from tests.kernels.checks import PACKED_FORMATS, real_gpu
from tests.kernels.emulator import LaggingGpu
from tests.kernels.test_experts import make_experts, make_step
from tests.kernels.test_targets import MODELS, TARGETS, ShapesOnly


def offloaded(experts, count):
    """A copy with that many on the host, in shuffled slots."""
    moved, host = replace(experts), HostExperts(count, 1, Device(experts.scales.device, torch.bfloat16, "", None))
    host.take(moved)
    host.end_loading()
    (layer,) = host._layers
    for hot, cold in zip(range(experts.num_held - 1, experts.num_held - count, -2), range(count), strict=False):
        host._swap(layer, hot, cold)
    return moved


def check(gpu, experts, moved, step, real_rows=None):
    offload, (_, _, scores) = moved.offloaded, step
    offload.staging.fill_(0xFF), offload.uses.zero_()
    actual = run_experts(gpu, *step, moved)[:, :real_rows]
    assert actual.equal(run_experts(gpu, *step, experts)[:, :real_rows])
    chosen = route_reference(scores[:real_rows], experts)[0].unique() - experts.first_held
    needed = chosen[(chosen >= 0) & (chosen < experts.num_held)]
    assert offload.uses[:MAX_EXPERTS].nonzero()[:, 0].equal(needed) and offload.uses[:MAX_EXPERTS].max() == 1
    wanted = {slot - offload.num_resident for slot in offload.slots[needed].tolist() if slot >= offload.num_resident}
    staged = (offload.staging != 0xFF).any(dim=1).nonzero()[:, 0].tolist()
    is_in_place = len(scores) == 1 and experts.holds_all and gpu.target.has_bulk_copies
    assert set(staged) == (set() if is_in_place else wanted) and offload.uses[MAX_EXPERTS] == len(wanted)
    return len(wanted)


@pytest.mark.parametrize(("layout", "tokens"), [("q5_0", 4), ("q5_k", 9)])
def test_only_the_routed_experts_are_copied(gpu, layout, tokens):
    experts = make_experts(layout, 5, 2, 272, 48)
    moved, (rows, _, scores) = offloaded(experts, 3), (step := make_step(experts, tokens))
    on_host = moved.offloaded.slots >= 2
    assert check(gpu, experts, moved, step) > 1
    assert run_experts(None, *step, moved).equal(run_experts(None, *step, experts))
    rows[-1, SLOT] = PADDING
    scores[:-1, on_host], scores[-1, on_host] = -50, 50
    assert check(gpu, experts, moved, step, tokens - 1) == 0


def test_the_self_check_finds_a_copy_that_is_left_out(gpu, monkeypatch):
    experts = make_experts("q5_k", 5, 2, 272, 48)
    moved, step = offloaded(experts, 3), make_step(experts, 9)
    for is_faulty in False, True:
        moved.offloaded.staging.zero_()
        with (checked := CheckedGpu(gpu, "")).checking({}):
            run_experts(checked, *step, moved)
        assert bool(checked.failed) == is_faulty
        assert any(kernel.name == "fetch_experts" and count for kernel, count in checked.builds.items()) != is_faulty
        monkeypatch.setattr(Offloaded, "fetch", lambda *_, **__: None)


@pytest.mark.parametrize("layout", ["q4_k", "nvfp4"])
def test_every_kernel_that_reads_experts_looks_up_their_slots(layout):
    """One that did not would read past the resident experts. The layer picks its kernels as it does in service."""
    layer = load_layer(config := MODELS["26B-A4B"], ShapesOnly(layout), 0)
    experts, readers = layer.mixture.experts, []
    staging = experts.down.values.view(128, -1)[:48]
    experts.offloaded = Offloaded(staging, staging, experts.counts, experts.counts, 0)

    def launch(kernel, *_, weight=None, **arguments):
        if weight is experts.gate_up.values or weight is experts.down.values:
            readers.append(("OFFLOADED", 1) in kernel.constants and "slots" in arguments)

    for target, tokens in itertools.product(TARGETS[1:], (1, 8, 2048)):
        rows, hidden = experts.counts.new_empty(tokens, 4), experts.scales.new_empty(tokens, config.hidden_size)
        feed_forward(SimpleNamespace(target=target, launch=launch), Step(rows, (), ()), layer, Residual(hidden, 1e-6))
    assert readers == [True] * 18


def test_a_rank_copies_only_the_experts_that_it_holds(gpu):
    whole = make_experts("q5_k", 5, 2, 272, 48)
    experts = replace(make_experts("q5_k", 3, 2, 272, 48), scales=whole.scales, first_held=2)
    assert check(gpu, experts, offloaded(experts, 2), make_step(whole, 9)) == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the emulator can hold results back")
@pytest.mark.parametrize("tokens", [1, 2], ids=["in place", "staged"])
def test_no_staged_weight_counts_before_the_wait(gpu, tokens):
    """The GEMVs stream their weights before they wait, and so before the copy is known to have ended."""
    experts = make_experts("q5_k", 6, 2, 2304, 96)
    moved, (_, _, scores) = offloaded(experts, 3), (step := make_step(experts, tokens))
    scores[:] = torch.where(moved.offloaded.slots % 5 == 0, 9, 0)  # One on each side.
    assert check(LaggingGpu(num_sms=1), experts, moved, step) == 1


@pytest.mark.parametrize("layout", [*PACKED_FORMATS, "bf16", "fp8"])
def test_every_format_survives_moving_and_swapping(layout):
    experts = make_experts(layout, 6, 2, 272, 48)
    moved = offloaded(experts, 4)
    assert moved.offloaded.host.shape[1] % 16 == moved.offloaded.gate_up_bytes % 16 == 0
    for index in range(6):
        for ours, theirs in zip(moved.weights_of(index), experts.weights_of(index), strict=True):
            assert ours.dequantize(torch.float32).equal(theirs.dequantize(torch.float32))


@real_gpu
@pytest.mark.parametrize("layout", [*PACKED_FORMATS, "bf16", "fp8"])
def test_real_sizes(gpu, layout):
    experts = make_experts(layout, 128, 8, 2816, 704)
    moved = offloaded(experts, 48)
    for tokens in (1, 2, 4, 16, 128, 640, 3000):
        check(gpu, experts, moved, make_step(experts, tokens))
