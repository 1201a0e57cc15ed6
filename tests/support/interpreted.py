"""Launches, run by interpreting the PTX that their baked cubins came from.

The row kernels always run so. The GEMMs and their support kernels do within `gemms()`.

A launch may read only the tensors of its call, and write only the results and the scratch.
"""

import contextlib
import functools
import gzip
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from quack_aot.core.archs import DEFAULT_ARCH
from quack_aot.core.files import digest
from quack_aot.testing.untuned.case import OpCall

from .ptx import Program

PREFIXES = (
    "rows_",
    "sum_",
    "loss_",
    "heads_",
    "masked_",
    "decode_",
    "routing_",
    "linear_",
    "attention_",
    "prologue_",
    "quantize_",
    "unpack_",
    "permute_",
    "short_",
    "columns_",
)
KEPT = Path(__file__).parents[2] / "build/cubins/ptx"
"""Where a build in this checkout left the PTX. That of a wheel from elsewhere is traced again."""


class CallMemory(threading.local):
    """The (start, end) addresses of the tensors of the call in hand."""

    def __init__(self) -> None:
        self.forget()
        self.errors = None
        """Within `gemms()`, what the interpreter has raised."""

    def forget(self) -> None:
        self.inputs, self.results, self.launched = [], [], False


memory = CallMemory()


@contextlib.contextmanager
def gemms():
    """Within this, the `emulated` fixture interprets every launch of this thread.

    A `Fault` cannot cross the driver's C, so it is raised here in place of the launch's error.
    """
    outer, errors = memory.errors, []
    memory.forget()
    memory.errors = errors
    try:
        yield
    finally:
        memory.errors = outer
        if errors:
            raise errors[0] from None


def is_wanted(kernel) -> bool:
    return memory.errors is not None or kernel.name.startswith(PREFIXES)


def extent(x) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize * bool(x.numel())


def let_cases_write(monkeypatch) -> None:
    """The cases of untuned kernels bring their own results, which a call would else allocate."""

    def make(call, **arguments):
        memory.forget()
        memory.results += [extent(arguments[x]) for x in call.results if x in arguments]
        return real(call, **arguments)

    real = OpCall.make
    monkeypatch.setattr(OpCall, "make", make)


def traced(name: str) -> tuple[str, bytes]:
    from quack_aot.generator.kernels.trace import trace  # noqa: PLC0415
    from quack_aot.generator.spaces.ops import OPS, specs_with_support  # noqa: PLC0415

    specs = specs_with_support([name] if name.partition("_")[0] in OPS else [], DEFAULT_ARCH)
    return trace(next(x for x in specs if x.name == name))


@functools.cache
def tracer() -> ProcessPoolExecutor:
    """The DSL stays out of this process, where it would find the fake driver."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def ptx_of(name: str, cubin_sha256: str) -> str:
    if (kept := KEPT / f"{cubin_sha256}.ptx.gz").exists():
        return gzip.decompress(kept.read_bytes()).decode()
    ptx, cubin = tracer().submit(traced, name).result()
    assert digest(cubin) == cubin_sha256, f"{name} has changed since it was baked: install again"
    return ptx


@functools.lru_cache(128)
def program(name: str, cubin_sha256: str) -> Program:
    return Program(ptx_of(name, cubin_sha256))


def interpret(launch) -> None:
    kernel, readable, memory.launched = launch.kernel, memory.inputs, True
    if kernel.name.startswith(PREFIXES) or "_warpcp_" in kernel.name:  # they load whole vectors
        readable = [(start & -16, end + 15 & -16) for start, end in readable if start < end]
    outputs = [launch.params.get(name) for name in ("out", "post", "advance", "keys", "values")]
    if kernel.name.startswith("quantize_"):  # all their outputs are arguments
        written = "out_", "postact_", "total", "statistics"
        outputs += [x for name, x in launch.params.items() if name.startswith(written)]
    if kernel.name.startswith("w4_"):
        outputs += [x for name, x in launch.params.items() if name.endswith("_out")]
    writable = memory.results + [x for x in memory.inputs if x[0] in outputs]
    grid = launch.blocks, kernel.threads, launch.cluster, launch.smem_bytes
    params = list(launch.params.values())
    try:
        program(kernel.name, kernel.cubin_sha256).launch(*grid, params, readable, writable)
    except Exception as error:
        if memory.errors is not None:
            memory.errors.append(error)
        raise
