"""Compiles every kernel that a step can need, and records the steps as CUDA graphs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from culet.executor.runner import Runner
from culet.executor.shapes import Shape
from culet.kernels.runtime.gpu import Gpu


@dataclass(frozen=True, slots=True)
class Graphs:
    """A step is two graphs, so that the host can hand over something that depends on the last step between them."""

    forward: dict[Shape, torch.cuda.CUDAGraph] = field(default_factory=dict)
    # By the count of output rows, and by whether the head is screened.
    sample: dict[tuple[int, bool], torch.cuda.CUDAGraph] = field(default_factory=dict)


def prepare_steps(gpu: Gpu, runner: Runner, shapes: list[Shape], record: bool) -> Graphs:
    """After this no step waits for a compiler: a shape without a graph uses the same builds as the largest with one."""
    forwards = {shape: functools.partial(runner.forward, shape) for shape in shapes}
    heads = [(shape.outputs, screened) for shape in shapes for screened in (False, runner.can_screen(shape.outputs))]
    samplers = {key: functools.partial(runner.sample, *key) for key in heads}
    torch.cuda.synchronize()
    # Graphs cannot be recorded on the default stream, and the rehearsal sets the libraries up on this one.
    with torch.cuda.stream(torch.cuda.Stream()):
        with gpu.rehearsal():
            for launch in (*forwards.values(), *samplers.values()):
                launch()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        if not record:
            return Graphs()
        pool = torch.cuda.graph_pool_handle()  # Steps run one after another, so their scratch can overlap.

        def recorded(launch: Callable[[], None]) -> torch.cuda.CUDAGraph:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            launch()
            graph.capture_end()
            return graph

        return Graphs(
            {shape: recorded(launch) for shape, launch in forwards.items()},
            {key: recorded(launch) for key, launch in samplers.items()},
        )
