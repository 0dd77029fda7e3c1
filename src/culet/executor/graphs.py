"""Compiles every kernel that a step can need, and records the steps as CUDA graphs."""

from collections.abc import Callable, Hashable

import torch

from culet.executor.runner import Logits, Runner
from culet.executor.shapes import Shape
from culet.kernels.runtime.gpu import Gpu

_Launch = tuple[Callable[..., None], tuple[Hashable, ...]]  # A method of the runner, and its arguments.


class Graphs:
    """Each part of a step is a graph of its own, so that the host can hand something over between two of them."""

    def __init__(self) -> None:
        self._recorded: dict[_Launch, torch.cuda.CUDAGraph] = {}

    def __len__(self) -> int:
        return len(self._recorded)

    def run(self, part: Callable[..., None], *arguments: Hashable) -> None:
        """Replays the call's graph, or makes the call if it has none."""
        graph = self._recorded.get((part, arguments))
        part(*arguments) if graph is None else graph.replay()

    def prepare(self, gpu: Gpu, runner: Runner, shapes: list[Shape], record: bool) -> None:
        """After this no step waits for a compiler: a shape without a graph uses the builds of the largest with one."""
        launches = launches_of(runner, shapes)
        torch.cuda.synchronize()
        # Graphs cannot be recorded on the default stream, and the rehearsal sets the libraries up on this one.
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            with gpu.rehearsal():
                # Penalties get no graphs, which would hold memory for their copy of the logits at all times.
                runner.sample(1, Logits.PENALISED)
                for part, arguments in launches:
                    part(*arguments)
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            pool = torch.cuda.graph_pool_handle()  # Steps run one after another, so their scratch can overlap.
            for part, arguments in launches if record else ():
                graph = self._recorded[part, arguments] = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                part(*arguments)
                graph.capture_end()


def launches_of(runner: Runner, shapes: list[Shape]) -> list[_Launch]:
    """The calls that steps of these shapes make, each once."""
    launches: list[_Launch] = [(runner.forward, (shape,)) for shape in shapes]
    for shape in shapes:
        if shape.drafts:
            launches.append((runner.draft, (shape.tokens // (1 + shape.drafts), shape.drafts)))
        if rows := shape.outputs:
            launches += [(runner.sample, (rows, wanted)) for wanted in (Logits.WHOLE, runner.cheapest_logits(rows))]
    return list(dict.fromkeys(launches))
