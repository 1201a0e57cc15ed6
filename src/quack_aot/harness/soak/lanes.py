"""The streams, threads and graphs in which a round's calls are made."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from ..timer import shared_track

Job = Callable[[], None]
GATE_CYCLES = 10_000_000
"""Every stream first waits this long, so that launches pile up and then run side by side."""


class Lane(NamedTuple):
    name: str
    stream: int
    """0 is the default one."""
    has_thread: bool = False


LANES = (
    Lane("in a graph", 0),
    Lane("on the default stream", 0),
    Lane("on stream 1", 1),
    Lane("on stream 2", 2),
    Lane("in a thread, on the default stream", 0, True),
    Lane("in a thread, on stream 1", 1, True),
    Lane("in a thread, on stream 3", 3, True),
)
GRAPH = LANES[0]


class Lanes:
    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self.threads, self.track = threads, shared_track()
        self.streams = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(3))]

    def run(self, jobs: dict[Lane, list[Job]]) -> None:
        """Each lane's jobs in order, and the lanes at once. It returns when the GPU is done."""
        graph, default = None, self.streams[0]
        if captured := jobs.get(GRAPH):  # first, as no other thread may allocate meanwhile
            with torch.cuda.stream(self.track.stream):
                graph = self.track.capture(lambda i: captured[i](), len(captured))
        torch.cuda._sleep(GATE_CYCLES)
        for stream in (*self.streams[1:], self.track.stream):
            stream.wait_stream(default)
        if graph:
            with torch.cuda.stream(self.track.stream):
                graph.replay()
        eager = [x for x in jobs if x != GRAPH]
        started = [self.threads.submit(self._work, x, jobs[x]) for x in eager if x.has_thread]
        for lane in eager:
            if not lane.has_thread:
                self._work(lane, jobs[lane])
        for future in started:
            future.result()
        torch.cuda.synchronize()

    def _work(self, lane: Lane, jobs: Sequence[Job]) -> None:
        with torch.cuda.stream(self.streams[lane.stream]):
            for job in jobs:
                job()
