"""The row kernels' launches, run by interpreting the PTX that their baked cubins came from.

A launch may read only the tensors of its call, and write only the results and the scratch.
"""

import functools
import gzip
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from quack_aot.core.files import digest
from quack_aot.core.gpu import DEFAULT_ARCH

from .ptx import Program

PREFIXES = ("rows_", "sum_")
KEPT = Path(__file__).parents[2] / "build/cubins/ptx"
"""Where a build in this checkout left the PTX. That of a wheel from elsewhere is traced again."""


class CallMemory(threading.local):
    """The (start, end) addresses of the tensors of the call in hand."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.inputs, self.results, self.launched = [], [], False


memory = CallMemory()


def extent(x) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize * bool(x.numel())


def traced(name: str) -> tuple[str, bytes]:
    from quack_aot.generator.kernels.trace import trace  # noqa: PLC0415
    from quack_aot.generator.ops import recipes_with_support  # noqa: PLC0415

    recipes = recipes_with_support([name] if name.startswith("rows_") else [], DEFAULT_ARCH)
    return trace(next(x for x in recipes if x.name == name))


@functools.cache
def tracer() -> ProcessPoolExecutor:
    """The DSL stays out of this process, where it would find the fake driver."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@functools.cache
def program(name: str, cubin_sha256: str) -> Program:
    if (kept := KEPT / f"{cubin_sha256}.ptx.gz").exists():
        return Program(gzip.decompress(kept.read_bytes()).decode())
    ptx, cubin = tracer().submit(traced, name).result()
    assert digest(cubin) == cubin_sha256, f"{name} has changed since it was baked: install again"
    return Program(ptx)


def interpret(launch) -> None:
    kernel, out, memory.launched = launch.kernel, launch.params.get("out"), True
    vectors = [(start & -16, end + 15 & -16) for start, end in memory.inputs if start < end]
    writable = memory.results + [x for x in memory.inputs if x[0] == out]
    grid = launch.blocks, kernel.threads, launch.cluster, launch.smem_bytes
    params = list(launch.params.values())
    program(kernel.name, kernel.cubin_sha256).launch(*grid, params, vectors, writable)
