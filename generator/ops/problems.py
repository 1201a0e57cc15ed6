"""What the tuner asks about one problem, of whichever op."""

from collections.abc import Callable

from quack_aot.core.config import parse_config
from quack_aot.core.dispatch import Dispatcher, is_heavy
from quack_aot.core.gpu import Gpu
from quack_aot.core.problem import EPILOGUES, GemmProblem, Group
from quack_aot.core.row_dispatch import RowDispatcher
from quack_aot.core.rows import UNIT, RowProblem
from quack_aot.core.shapes import Problem, nearest_timed, operand_bytes
from quack_aot.core.skew import can_skew, row_classes

from .cards import peak

LAUNCH_US = 2.0


def parse(name: str) -> Problem:
    return (RowProblem if name.startswith("rows") else GemmProblem).parse(name)


def dispatched(problem: Problem) -> str:
    """Its name in dispatch. A fused GEMM is repacked into the one layout that is baked."""
    if isinstance(problem, GemmProblem) and problem.epilogue:
        problem = problem._replace(layout=EPILOGUES[problem.epilogue])
    return str(problem)


def turned(name: str, arch: str) -> str:
    """Where an odd K lets A be read in place, B is repacked along N."""
    if isinstance(x := parse(name), RowProblem) or x.group != Group(x.dtype, "nt") or x.batch > 1:
        return name
    return str(x._replace(layout="nn")) if can_skew(arch) and row_classes(x.m, x.k) > 1 else name


def timed_as(name: str) -> str:
    """The nearest problem that a trial can make, and that runs the same kernels or their twins."""
    if isinstance(problem := parse(name), GemmProblem):
        return name
    whole = problem.group.form == "odd" and problem.n % UNIT == 0  # a weight is misaligned
    return str(nearest_timed(problem._replace(n=problem.n + whole)))


def floor_us(name: str, gpu: Gpu) -> float:
    """About the least time that the card's memory and tensor cores allow."""
    x = parse(name)
    flops = x.narrow_flops if isinstance(x, GemmProblem) else 0
    moving_us = operand_bytes(x) / (1e3 * max(1, gpu.memory_gbps))
    return LAUNCH_US + max(moving_us, flops / (peak(gpu) * gpu.sms))


class Chooser:
    """What dispatch runs."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._gemms, self._rows = dispatcher, RowDispatcher(dispatcher)

    def __call__(self, name: str) -> str:
        x = parse(name)
        return str(
            self._rows.choose(x) if isinstance(x, RowProblem) else self._gemms.choose(x).config
        )


def is_choosy(name: str) -> bool:
    return not isinstance(x := parse(name), RowProblem) and is_heavy(x)


def suitable(name: str) -> Callable[[str], bool]:
    """Which options a short race may choose for a problem; see `is_heavy`."""
    if not is_choosy(name):
        return lambda option: True
    return lambda option: (x := parse_config(option)).suits_heavy or x.family in ("warp", "warpcp")
