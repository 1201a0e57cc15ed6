"""Cross-entropy of each row of logits, and its gradient. `team` says how threads share the work.

    forward    loss = w * (log(sum(exp(x))) - x[target])
    backward   out = w * grad / divisor * (softmax(x) - one_hot(target))

w is the target's class weight, or 1; 0 if the target is ignored; NaN if it is no class. The divisor
of a mean is the sum of w, which `sum_losses` saves. The forward pass saves each row's max(x),
sum(exp(x - max(x))), loss and w. Each pass reads the row once, and `out` may be x.
"""

import math
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from quack_aot.core.rows import CLASSES_STATISTICS, UNIT

from ..common import ptx
from . import units
from .floats import exp, log, reciprocal
from .flow import either, select
from .softmax import top_and_total
from .team import Row, Team


@cute.kernel
def kernel(args: Any, g: Constexpr) -> None:
    {"cross_entropy": forward, "cross_entropy_backward": backward}[g.kind](g, args)


def target_of(row: Row, wanted: Any) -> Int64:
    """Row 0's where it is not `wanted`."""
    address = ptx.offset(row.team.args.target, select(wanted, row.index, 0), 8)
    return ptx.load("ld.global.b64", address, Int64)[0]


def load_bits(address: Int64, fp32: Any, wanted: Any) -> Int32:
    return ptx.load_either(address, Int32(wanted & (fp32 != 0)), Int32(wanted & (fp32 == 0)))


def forward(g: Any, args: Any) -> None:
    team = Team(g, args, ["x"])
    args = team.args
    for row in team.rows():
        target = target_of(row, row.exists)
        ignored, is_class = target == args.ignore_index, (target >= 0) & (target < Int64(args.n))
        (start,), read = team.source(row.index).addresses, row.leads & is_class
        logit = load_bits(start + target * args.x_col, args.x_fp32, read)
        place = args.weight + (target << Int64(1 + args.weight_fp32))
        weight = load_bits(place, args.weight_fp32, read & (args.weight != 0))

        top, total = top_and_total(row, last=True)

        logit = ptx.either_value(g.dtype, Int32(args.x_fp32), logit)
        weight = select(args.weight != 0, ptx.either_value(g.dtype, args.weight_fp32, weight), 1.0)
        weight = select(ignored, Float32(0), select(is_class, weight, math.nan))
        loss = select(ignored, Float32(0), weight * ((top - logit) + log(total)))
        row.save_statistics(top, total, loss, weight)
        place = ptx.offset(args.loss, row.index, 4)
        ptx.store("st.global.f32", place, [loss], row.leads & (args.loss != 0))
    team.exchange.close()


def backward(g: Any, args: Any) -> None:
    """The blocks of a team exchange nothing, so they are launched as no cluster."""
    team = Team(g, args, ["x"])
    args = team.args
    for row in team.rows():
        target = Int32(target_of(row, row.exists))
        top, total, _, weight = row.load_statistics(CLASSES_STATISTICS)
        place = args.grad + Int64(row.index) * args.grad_row
        (grad,) = ptx.load("ld.global.f32", place, Float32, when=row.exists)
        place = ptx.offset(args.statistics, args.rows, 4 * CLASSES_STATISTICS)
        (divisor,) = ptx.load("ld.global.f32", place, Float32, when=args.mean != 0)
        scale = weight * select(args.mean != 0, grad * reciprocal(divisor), grad)
        per_total = reciprocal(total)
        for unit in row.sweep(last=True):
            odds = [exp(x - top) * per_total for x in unit.read("x")]
            # An ignored row may hold anything, NaN too.
            unit.write("out", gradient(odds, target - unit.col, scale, weight != 0))


def gradient(odds: list[Float32], target: Int32, scale: Float32, counts: Any) -> list[Float32]:
    def with_care() -> list[Float32]:
        errors = (select(ptx.pin(target) == i, x - 1.0, x) for i, x in enumerate(odds))
        return [select(counts, x * scale, 0.0) for x in errors]

    usual = counts & ((target < 0) | (target >= UNIT))
    return either(usual, lambda: [x * scale for x in odds], with_care, units.FLOATS)
