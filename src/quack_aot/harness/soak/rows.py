"""Random cases of the ops on rows, forward and backward."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...core.rows import UNIT, RowGroup
from ...ops.rows.run import run
from ..gemm import TORCH_DTYPES
from ..row_case import RowCase, within
from ..views import DENSE
from .case import ALLOCATING, Case, Output
from .draws import Draw, spelt

SHAPES = {(64, 2048): 55, (4096, 256): 15, (16, 65_536): 15, (512, 8192): 14, (24, 300_000): 1}
"""The most rows and columns, with the percent of cases."""
NARROWEST = 16
"""An error is judged against the largest result in its row, and a shorter row's may all cancel."""


def draw_rows(draw: Draw, kernel: str) -> Case:
    """A case of this kernel's op, type and form. The table chooses among those that can run it."""
    group = RowGroup.split(kernel)[0]
    ((most_rows, widest),) = draw.choices(list(SHAPES), list(SHAPES.values()))
    rows, n, dtype = draw.size(most_rows), draw.size(widest, NARROWEST), TORCH_DTYPES[group.dtype]
    n = {"aligned": n // UNIT * UNIT, "odd": n | 1}.get(group.form, n)
    is_general, outer = group.form == "general", draw.randint(2, 3)
    shape = (outer, -(-rows // outer), n) if draw.chance(0.3) else (rows, n)

    def make(shape: Sequence[int], name: str) -> Tensor:
        kind = draw.dtype(dtype) if is_general or len(shape) == 1 else dtype
        return draw.room(shape, kind, None if is_general else DENSE).normal_()

    case = RowCase.make(group.kind, shape, make, residual=is_general and draw.chance(0.5))
    op, inputs, options = case.call()
    results, values = op.results(*inputs, *options), list(case.expected())
    outputs, places = [], []
    for i, (name, result) in enumerate(zip(op.outputs, results, strict=True)):
        if result is None:
            continue
        places.append(i)
        if values:
            outputs.append(Output(name, values.pop(0), result[1], DENSE, within))
        else:  # what cross-entropy saves: its loss is summed from that, so it need only be written
            blank = case.x.new_zeros(tuple(result[0]))
            outputs.append(Output(name, blank, result[1], DENSE, lambda x, _: x.isfinite()))

    def call(turn: int) -> list[Tensor]:
        into: list[Any] = [None] * len(results)
        for i, output in zip(places, outputs, strict=True):
            into[i] = output.each[turn]
        found = run(op, inputs, options, None, None if turn == ALLOCATING else into)
        return [x for x in found if x is not None]

    def spell(turn: int) -> str:
        return f"{group.kind}({spelt(dict(zip(op.inputs, inputs, strict=True)))})"

    return Case("rows", call, spell, outputs)
