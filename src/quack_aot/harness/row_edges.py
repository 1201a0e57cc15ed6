"""One row kernel on the edges of its teams, its slots and its grid."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.config import MAX_CLUSTER_BLOCKS
from ..core.rows import UNIT, RowConfig, RowGroup
from ..ops.rows.plan import UnfitError
from . import edges
from .gemm import TORCH_DTYPES
from .row_case import RowCase, is_close

VARIANTS = {
    "aligned": ("plain", "wide weights"),
    "odd": ("plain", "wide weights", "shifted weights"),
    "general": ("wide", "strided", "shifted", "nested"),
}
"""How the operands lie. A wide tensor is fp32. Each variant needs its form."""


FAR = 3
NUDGE, NUDGES = 1e-6, 12
"""Several of fp32's roundings, as a share of a value; and how often to try that."""


class Edge(NamedTuple):
    rows: int
    n: int
    config: RowConfig


def cases(config: RowConfig, unit: int) -> Iterator[Edge]:
    """Widths are a multiple of `unit`, or with a unit of 1, of no whole unit."""
    threads, widest = config.threads, MAX_CLUSTER_BLOCKS * config.threads
    for lanes, rows, more in (
        (4, threads // 2 + 2, 1),
        (32, 70, -1),
        (64, 38, 1),
        (threads, 4, -1),
    ):
        yield Edge(rows, 2 * UNIT * lanes + more * unit, config._replace(lanes=lanes, turns=2))
    yield Edge(6, 3 * unit, config._replace(lanes=32))
    # More units than a thread holds the weights of.
    yield Edge(18, 9 * UNIT * 16 - 2 * unit, config._replace(lanes=16, turns=2))
    two, one = (0, 0) if config.fits else (2, 1)
    yield Edge(18, 5 * UNIT * 32 + 2 * unit, config._replace(lanes=32, turns=3, kept=two))
    yield Edge(10, UNIT * threads + 4 * unit, config._replace(lanes=2 * threads, turns=4))
    yield Edge(4, UNIT * widest + 4 * unit, config._replace(lanes=widest, turns=2, kept=one))
    if not config.fits:  # too long for shared memory, and so are a norm's column sums
        yield Edge(4, 2**17 + 4 * unit, config._replace(turns=2))
    # So many blocks that several threads share each column of a weight's gradient.
    yield Edge(20, 4 * UNIT + unit, config._replace(lanes=threads, turns=1))


def operand(shape: Sequence[int], name: str, dtype: torch.dtype, variant: str) -> Tensor:
    """Normal numbers, with NaN all around. One row of x is far from zero."""
    shared = len(shape) == 1
    wide = (variant == "wide" and name != "dy") or (variant == "wide weights" and shared)
    shifted = variant == ("shifted weights" if shared else "shifted")
    step = 2 if variant == "strided" and not shared else 1
    padded = [*shape[:-1], shape[-1] * step]
    if variant == "nested" and not shared:
        padded[1] += UNIT
    first, size = 2 * UNIT + 3 * shifted, math.prod(padded)
    dtype = torch.float32 if wide or (shifted and name == "bias") else dtype
    buffer = torch.full((size + 4 * UNIT,), math.nan, dtype=dtype, device=edges.DEVICE)
    view = buffer[first : first + size].view(padded)[..., ::step]
    values = view[tuple(map(slice, shape))].normal_()
    if name == "x":
        values[0, 1] += FAR
    return values


def case_of(group: RowGroup, edge: Edge, variant: str) -> RowCase:
    def make(shape: Sequence[int], name: str) -> Tensor:
        return operand(shape, name, TORCH_DTYPES[group.dtype], variant)

    shape = 2, edge.rows // 2, edge.n
    while True:
        case = RowCase.make(group.kind, shape, make, residual=group.form == "general")
        if edge.n >= UNIT or not is_ill_conditioned(case):
            return case


def is_ill_conditioned(case: RowCase) -> bool:
    """Whether nudging the inputs moves the true results past the tolerance.

    In a short row, all of a gradient's terms may cancel. No fp32 code is sure to pass then.
    """

    def nudged(x: Tensor | None) -> Any:
        return None if x is None else x * (1 + NUDGE * torch.randn_like(x, dtype=torch.float64))

    expected = case.expected()
    near = (case._replace(x=nudged(case.x), dy=nudged(case.dy)).expected() for _ in range(NUDGES))
    return not all(is_close(x, y) for found in near for x, y in zip(found, expected, strict=True))


def is_right(group: RowGroup, edge: Edge, variant: str) -> bool | None:
    """None if the kernel cannot take it."""
    case = case_of(group, edge, variant)
    try:
        return case.is_right(edge.config, case.expected())
    except UnfitError:
        return None


def first_fault(group: RowGroup, config: RowConfig) -> str | None:
    """The first case that a row kernel gets wrong, if any."""
    unit, variants = UNIT if group.form == "aligned" else 1, itertools.cycle(VARIANTS[group.form])
    for edge, variant in zip(cases(config, unit), variants, strict=False):
        if is_right(group, edge, variant) is False:
            return f"wrong on {edge.rows} rows of {edge.n}, {variant}, as {edge.config}"
    return None
