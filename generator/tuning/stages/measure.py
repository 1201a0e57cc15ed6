"""Measure: check, then time, each problem's candidates on the GPU. It needs no compiler."""

import contextlib
import time

from quack_aot.core.errors import QuackError
from quack_aot.core.gpu import Gpu
from quack_aot.core.progress import console, track
from quack_aot.core.settings import force_cache_update
from quack_aot.packs.pack import Pack

from ...toolchain.pool import Work
from ..runner.folders import Folders
from ..runner.gpu_work import SHORT, GpuRequest, run_request, stands_for
from ..runner.kernel_cache import KernelCache
from ..runner.store import ResultsStore
from ..runner.timings import current, faults, standings
from ..runner.workers import STEP_LIMIT_S, LocalWorker, run_and_store
from .hunt import Hunt

ANCHORS = 3
"""So many of a problem's leaders run beside its new candidates, to put them all on one scale."""
LISTED = 10
"""A hunt names so many of its worst problems."""


def measure(
    folders: Folders,
    gpu: Gpu,
    cold: bool = False,
    seconds: float | None = None,
    effort: str = SHORT,
    work: Work = run_request,
    limit_s: float = STEP_LIMIT_S,
) -> dict[str, str]:
    """Add the missing measurements to the timings, for at most `seconds`. Returns the faults."""
    start, kernel_cache = time.monotonic(), KernelCache([Pack(folders.candidate_pack)], None)
    folders.note_gpu(gpu)
    store = ResultsStore(folders, gpu, kernel_cache, cold or force_cache_update())
    requests = missing_requests(folders, store, effort)
    with contextlib.closing(LocalWorker(work, None, limit_s)) as worker:
        for done, request in enumerate(track(requests, "measure"), 1):
            run_whole(worker, request, store)
            if seconds is not None and time.monotonic() - start > seconds:
                left = len(requests) - done
                console.print(f"time is up, with {left} problems left; a rerun resumes")
                break
    return sealed(store)


def hunt(
    folders: Folders,
    gpu: Gpu,
    pack: Pack,
    seconds: float,
    seed: int = 0,
    effort: str = SHORT,
    work: Work = run_request,
) -> dict[str, str]:
    """As `measure`, with the kernels of a baked pack, on the problems that `Hunt` chooses."""
    until = time.monotonic() + seconds
    folders.note_gpu(gpu)
    store = ResultsStore(folders, gpu, KernelCache([pack], None), cold=False)
    hunter = Hunt(store, pack, gpu, seed, effort)
    with contextlib.closing(LocalWorker(work, None)) as worker:
        for request in hunter.requests(until):
            run_whole(worker, request, store)
    for problem in hunter.losers()[:LISTED]:
        console.print(f"  {problem}: {hunter.speeds[problem]:.2f}")
    return sealed(store)


def run_whole(worker: LocalWorker, request: GpuRequest, store: ResultsStore) -> None:
    while not run_and_store(worker, request, store, lambda: None):
        if reason := store.skipped.get(request.problem):
            raise QuackError(f"measuring {request.problem} failed: {reason}")


def sealed(store: ResultsStore) -> dict[str, str]:
    """End a stage's timings, and return their faults."""
    store.timings.seal()
    found = faults(current(store.timings.read()))
    for kernel, fault in found.items():
        console.print(f"{kernel}: {fault}")
    return found


def missing_requests(folders: Folders, store: ResultsStore, effort: str) -> list[GpuRequest]:
    """For each problem, the candidates that have no result for today's cubin, and its anchors.

    A short measurement does not stand for a long one, nor a long one for a sustained one.
    """
    requests = []
    for problem, candidates in folders.load("prune")["candidates"].items():
        hashes, earlier = store.sound(problem, candidates), store.by_problem[problem]
        known = {x.candidate for y in earlier if stands_for(y, effort) for x in y.entries()}
        if new := [x for x in hashes if x not in known]:
            anchors = [x for x in standings(earlier) if x in hashes][:ANCHORS]
            entered = {x: hashes[x] for x in (*anchors, *new)}
            requests.append(GpuRequest(folders.candidate_pack, problem, entered, effort=effort))
    return requests
