"""When graphs are recorded, with a stand-in for CUDA's."""

import contextlib

import torch

from culet.executor.graphs import Graphs


def test_a_graph_is_recorded_once_by_its_first_step_or_while_idle(monkeypatch):
    events = []

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            self.first = len(events)

        def capture_end(self):
            self.size = events.pop(self.first)
            events.append(f"record {self.size}")

        def replay(self):
            events.append(f"replay {self.size}")

    for name in ("Stream", "synchronize", "empty_cache", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)

    def step(size):
        events.append(size)

    graphs = Graphs()
    with graphs.own_stream():
        graphs.expect([(step, (size,)) for size in (64, 16, 4, 1)])
    for size in (4, 4, 999):
        graphs.run(step, size)
    while not graphs.are_recorded:
        graphs.record_next()
    graphs.run(step, 1)
    assert events == ["record 64", "record 4", "replay 4", "replay 4", 999, "record 16", "record 1", "replay 1"]
