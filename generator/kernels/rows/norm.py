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

import math
import operator
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Float32

from quack_aot.core.rows import NORM_STATISTICS

from .column_sums import ColumnSums
from .floats import fold, instruction, rsqrt
from .flow import Registers, either, select, when
from .pieces import Piece
from .team import Row, Team

Floats = list[Float32]


@cute.kernel
def kernel(args: Any, g: Constexpr) -> None:
    passes = {False: forward, True: backward}
    passes[g.kind.endswith("backward")](g, args, g.kind.startswith("layernorm"))


def plus_addend(piece: Piece, values: Floats) -> Floats:
    return either(
        piece.team.args.addend != 0,
        lambda: list(map(operator.add, values, piece.read("addend"))),
        lambda: values,
        [Float32] * len(values),
    )


def weights(piece: Piece, scale: Float32 | None = None) -> Floats:
    """w, or w * scale, in at most one instruction each."""
    args, values = piece.team.args, piece.shared("weight")
    offset = select(args.weight != 0, Float32(args.weight_offset), 0.0)
    if scale is not None:
        return [instruction("fma.rn", w, scale, offset * scale) for w in values]
    return values if ("weight_offset", 0) in piece.g.assumed else [w + offset for w in values]


def write_second(piece: Piece, values: Floats) -> None:
    either(piece.team.args.second != 0, lambda: piece.write("second", values), lambda: None)


def forward(g: Any, args: Any, centred: bool) -> None:
    team = Team(g, args, ["x", "addend"])
    args = team.args
    for row in team.rows():
        rough, rest, variance = moments(row) if centred else (0.0, 0.0, mean_square(row))
        rstd = rsqrt(variance + args.eps)
        row.save_statistics(Float32(rough + rest), rstd)
        for piece in row.sweep(last=True, weighted=True):
            values = plus_addend(piece, piece.read("x"))
            write_second(piece, values)
            if centred:
                values = [instruction("fma.rn", x - rough, rstd, -rest * rstd) for x in values]
            values = list(map(operator.mul, values, weights(piece, None if centred else rstd)))
            if "bias" in g.weights:
                values = list(map(operator.add, values, piece.shared("bias")))
            piece.write("out", values)
    team.exchange.close()


def means(row: Row, sums: Registers) -> Floats:
    return [x * row.team.args.per_n for x in row.team.exchange.join(sums.get())]


def mean_square(row: Row) -> Float32:
    sums = Registers(0.0)
    for piece in row.sweep():
        sums.add(fold([x * x for x in plus_addend(piece, piece.read("x"))]))
    return means(row, sums)[0]


def moments(row: Row) -> Floats:
    """The mean, as a rough part and what that misses; and the variance.

    The mean square less the squared mean loses at most a bit where the mean is under a standard
    deviation. A row farther from zero takes one more sweep, of its deviations from that mean.
    """

    def about(centre: Any) -> tuple[Float32, Float32]:
        sums = Registers(0.0, 0.0)
        for piece in row.sweep():
            values = piece.read("x") if centre is None else [x - centre for x in piece.read("x")]
            sums.add(fold(values), fold([x * x for x in values]))
        mean, square = means(row, sums)
        return mean, instruction("max.NaN", square - mean * mean, 0.0)

    rough, variance = about(None)
    far, result = ~((rough * rough <= variance) & (variance < math.inf)), Registers(0.0, variance)
    with when(row.team.exchange.any(far)):
        result.set(*(select(far, x, y) for x, y in zip(about(rough), result.get(), strict=True)))
    return [rough, *result.get()]


def backward(g: Any, args: Any, centred: bool) -> None:
    team = Team(g, args, ["x", "dy", "addend"])
    column_sums = ColumnSums(team)
    for row in team.rows():
        backward_row(row, column_sums, centred)
    column_sums.finish()
    team.exchange.close()


def backward_row(row: Row, column_sums: ColumnSums, centred: bool) -> None:
    mean, rstd = row.load_statistics(NORM_STATISTICS)

    def read(piece: Piece) -> tuple[Floats, Floats, Floats]:
        """h, dy, and g * rstd."""
        h, dy = [(x - mean if centred else x) * rstd for x in piece.read("x")], piece.read("dy")
        return h, dy, list(map(operator.mul, dy, weights(piece, rstd)))

    sums = Registers(0.0, 0.0) if centred else Registers(0.0)
    for piece in row.sweep(weighted=True):
        h, _, g = read(piece)
        sums.add(fold(list(map(operator.mul, g, h))), *([fold(g)] if centred else []))
    slope, *mean_g = means(row, sums)

    for piece in row.sweep(last=True, weighted=True):
        h, dy, g = read(piece)
        g = [x - mean_g[0] for x in g] if centred else g
        dx = plus_addend(piece, [x - y * slope for x, y in zip(g, h, strict=True)])
        piece.write("out", dx)
        write_second(piece, dx)
        column_sums.add(piece, h, dy)
