"""What the tuner asks about one problem, of whichever op."""

import functools
from collections.abc import Callable

from quack_aot.core.config import parse_config
from quack_aot.core.gpu import Gpu
from quack_aot.core.ops import Problem, parse_problem
from quack_aot.core.problem import GemmProblem, Variant
from quack_aot.core.rows import UNIT, RowProblem
from quack_aot.core.skew import can_skew, row_classes
from quack_aot.dispatch.counterparts import counterpart
from quack_aot.dispatch.dispatcher import Dispatcher, is_heavy
from quack_aot.planning.gemm.fp8 import by_size
from quack_aot.workloads.shapes import nearest_timed, operand_bytes

from .cards import peak
from .gemm_shapes import in_benchmark
from .rows import BENCHMARK_SIZES

LAUNCH_US = 2.0
LARGE_FLOPS = 5e10


def dispatched(problem: Problem) -> str:
    """A problem's name in dispatch. A fused GEMM is repacked into a layout that is baked."""
    if isinstance(problem, GemmProblem) and problem.epilogue and not problem.variant.has_kernels:
        problem = problem._replace(layout=problem.variant.fusion.layout)
    return str(by_size(problem) if isinstance(problem, GemmProblem) else problem)


def turned(name: str, arch: str) -> str:
    """The problem that the planner makes of it: with an odd K, it may repack B along N."""
    if (
        isinstance(x := parse_problem(name), RowProblem)
        or x.variant != Variant(x.dtype, "nt")
        or x.batch > 1
    ):
        return name
    return str(x._replace(layout="nn")) if can_skew(arch) and row_classes(x.m, x.k) > 1 else name


def timed_as(name: str) -> str:
    """The nearest problem that a trial can make, and that runs the same kernels or their twins."""
    if isinstance(problem := parse_problem(name), GemmProblem):
        return name
    whole = problem.variant.form == "odd" and problem.n % UNIT == 0  # a weight is misaligned
    return str(nearest_timed(problem._replace(n=problem.n + whole)))


def pin_place(name: str) -> tuple[str, int]:
    """A problem's key among the pins, and its first size, which pins range over."""
    return resized(name, 0), parse_problem(name)[0]


def resized(name: str, size: int) -> str:
    """The problem with another M, or number of rows."""
    x = parse_problem(name)
    return str(x._replace(rows=size) if isinstance(x, RowProblem) else x._replace(m=size))


def floor_us(name: str, gpu: Gpu) -> float:
    """About the least time that the card's memory and tensor cores allow."""
    x = parse_problem(name)
    flops = x.flops_in_16_bits if isinstance(x, GemmProblem) else 0
    moving_us = operand_bytes(x) / (1e3 * max(1, gpu.memory_gbps))
    return LAUNCH_US + max(moving_us, flops / (peak(gpu) * gpu.sms))


class Chooser:
    """From a problem's name to the candidate that dispatch runs."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def __call__(self, name: str) -> str:
        return str(self._dispatcher.choose(parse_problem(name)).config)


def counterpart_of(name: str) -> str | None:
    """The problem that must sum K in the same order, if any; see `dispatch.counterparts`."""
    other = None if isinstance(x := parse_problem(name), RowProblem) else counterpart(x)
    return None if other is None else str(other)


def leader_of(name: str) -> str | None:
    """The plain counterpart of a general problem. With no pins, it sets the order of both sums."""
    is_general = isinstance(x := parse_problem(name), GemmProblem) and not x.plain_store
    return counterpart_of(name) if is_general else None


def is_choosy(name: str) -> bool:
    """Whether dispatch keeps the problem to candidates for which `suits_heavy` holds."""
    return not isinstance(x := parse_problem(name), RowProblem) and is_heavy(x)


def suits_heavy(candidate: str) -> bool:
    return (x := parse_config(candidate)).suits_heavy or x.family in ("warp", "warpcp")


def suitable(name: str) -> Callable[[str], bool]:
    """Which candidates a short measurement may choose for a problem; see `is_heavy`."""
    return suits_heavy if is_choosy(name) else lambda candidate: True


@functools.lru_cache(maxsize=2**16)
def is_benchmarked(name: str) -> bool:
    """Whether speed is reported on a problem of its sizes, which keeps it out of shipped fits."""
    x = parse_problem(name)
    return (x.rows, x.n) in BENCHMARK_SIZES if isinstance(x, RowProblem) else in_benchmark(x)


def regime_of(name: str) -> str:
    """The kind of problem that it counts as in a report."""
    if isinstance(x := parse_problem(name), RowProblem):
        return x.variant.form
    if x.epilogue:
        return "fused"
    if x.m <= 64:
        return "decode"
    if x.k >= 8 * max(x.m, x.n):
        return "deep"
    return "large" if x.flops_in_16_bits >= LARGE_FLOPS else "mid"
