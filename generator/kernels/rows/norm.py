"""RMSNorm and LayerNorm over each row, and their gradients. `team` says how threads share the work.

    forward    second = s = x + addend
               h = (s - mean) * rstd, where the mean is 0 in RMSNorm
               out = h * w + bias, where w = weight + weight_offset
    backward   x is the forward pass's s, and addend the gradient of that
               g = dy * w
               out = second = (g - mean(g) - h * mean(g * h)) * rstd + addend
               the column sums are of dy * h, and of dy

RMSNorm has no mean(g). Of weight, bias, addend and second, any may be absent.
"""

import operator
from collections.abc import Callable
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Float32

from quack_aot.core.rows import NORM_STATISTICS

from ..common import ptx
from .column_sums import ColumnSums
from .floats import fold, instruction, rsqrt
from .flow import Registers, either, when
from .team import Row, Team, Unit
from .units import FLOATS

Floats = list[Float32]


@cute.kernel
def kernel(args: Any, g: Constexpr) -> None:
    passes = {False: forward, True: backward}
    passes[g.kind.endswith("backward")](g, args, g.kind.startswith("layernorm"))


def joined(values: Floats, pointer: Any, others: Callable[[], Floats], join: Any) -> Floats:
    """The values, joined to those of a tensor unless it is absent."""
    return either(pointer != 0, lambda: list(map(join, values, others())), lambda: values, FLOATS)


def plus_addend(unit: Unit, values: Floats) -> Floats:
    return joined(values, unit.team.args.addend, lambda: unit.read("addend"), operator.add)


def times_weight(unit: Unit, values: Floats) -> Floats:
    args = unit.team.args
    return joined(
        values, args.weight, lambda: unit.load("weight"), lambda x, w: x * (w + args.weight_offset)
    )


def plus_bias(unit: Unit, values: Floats) -> Floats:
    return joined(values, unit.team.args.bias, lambda: unit.load("bias"), operator.add)


def write_second(unit: Unit, values: Floats) -> None:
    either(unit.team.args.second != 0, lambda: unit.write("second", values), lambda: None)


def forward(g: Any, args: Any, centred: bool) -> None:
    team = Team(g, args, ["x", "addend"])
    args = team.args
    prefetch_weights(team)
    for row in team.rows():
        rough, rest, variance = moments(row) if centred else (0.0, 0.0, mean_square(row))
        rstd = rsqrt(variance + args.eps)
        row.save_statistics(Float32(rough + rest), rstd)
        for unit in row.sweep(last=True):
            values = plus_addend(unit, unit.read("x"))
            write_second(unit, values)
            values = [((x - rough) - rest if centred else x) * rstd for x in values]
            unit.write("out", plus_bias(unit, times_weight(unit, values)))
    team.exchange.close()


def prefetch_weights(team: Team) -> None:
    """With few rows, waiting for the weights only after the sum would double the time."""
    with when(team.args.warm != 0):
        for col in team.columns():
            for name in ("weight", "bias"):
                with when((team[name] != 0) & (col >= 0)):
                    address = ptx.offset(team[name], col, 2 << team[f"{name}_fp32"])
                    ptx.asm("prefetch.global.L2 [$0];", address)


def means(row: Row, sums: Registers) -> Floats:
    return [x * row.team.args.per_n for x in row.team.exchange.join(sums.get())]


def mean_square(row: Row) -> Float32:
    sums = Registers(0.0)
    for unit in row.sweep():
        sums.add(fold([x * x for x in unit.masked(plus_addend(unit, unit.read("x")))]))
    return means(row, sums)[0]


def moments(row: Row) -> tuple[Float32, Float32, Float32]:
    """The mean, as a rough part and what that misses; and the variance, stable far from zero."""
    sums = Registers(0.0)
    for unit in row.sweep():
        sums.add(fold(unit.masked(unit.read("x"))))
    (rough,) = means(row, sums)
    sums = Registers(0.0, 0.0)
    for unit in row.sweep():
        deviations = unit.masked([x - rough for x in unit.read("x")])
        sums.add(fold(deviations), fold([x * x for x in deviations]))
    rest, square = means(row, sums)
    return rough, rest, instruction("max.NaN", square - rest * rest, 0.0)


def backward(g: Any, args: Any, centred: bool) -> None:
    team = Team(g, args, ["x", "dy", "addend"])
    prefetch_weights(team)
    column_sums = ColumnSums(team)
    for row in team.rows():
        backward_row(row, column_sums, centred)
    column_sums.finish()
    team.exchange.close()


def backward_row(row: Row, column_sums: ColumnSums, centred: bool) -> None:
    mean, rstd = row.load_statistics(NORM_STATISTICS)

    def normalised(unit: Unit) -> Floats:
        return [(x - mean if centred else x) * rstd for x in unit.read("x")]

    sums = Registers(0.0, 0.0) if centred else Registers(0.0)
    for unit in row.sweep():
        h, g = unit.masked(normalised(unit)), unit.masked(times_weight(unit, unit.read("dy")))
        sums.add(fold(list(map(operator.mul, g, h))), *([fold(g)] if centred else []))
    slope, *mean_g = means(row, sums)

    for unit in row.sweep(last=True):
        h, dy = normalised(unit), unit.read("dy")
        g = [x - mean_g[0] if centred else x for x in times_weight(unit, dy)]
        dx = plus_addend(unit, [(x - y * slope) * rstd for x, y in zip(g, h, strict=True)])
        unit.write("out", dx)
        write_second(unit, dx)
        column_sums.add(unit, list(map(operator.mul, dy, h)), dy)
