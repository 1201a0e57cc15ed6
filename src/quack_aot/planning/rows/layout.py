"""Where a call's rows lie in memory, as the kernels' parameters."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...core.rows import INPUTS, OUTPUTS, UNIT
from ..launch import fast_divisor
from ..tensors import Layout

MAX_LEVELS = 2
STRIDES = {x: (f"{x}_outer", f"{x}_row", f"{x}_col") for x in INPUTS + OUTPUTS}
"""The parameters that hold each tensor's."""
NO_ROWS = {y: 0 for x in STRIDES.values() for y in x} | {f"{x}_wide": 1 for x in STRIDES}
"""Those of tensors that a call lacks."""


class Level(NamedTuple):
    """Leading dimensions that step through every tensor as one."""

    size: int
    strides: tuple[int, ...]


class Pattern(NamedTuple):
    """How a call's tensors lie. It is the same for any number of evenly spaced rows."""

    n: int
    tensors: tuple[tuple[str, Any, int], ...]
    """The name, the dtype and the misalignment of each."""
    row_strides: tuple[int, ...]
    outer_strides: tuple[int, ...]
    col_strides: tuple[int, ...]
    """Those three are in elements, for the tensors that have rows, in the order of `STRIDES`."""
    nested_rows: int | None
    """If there are two levels, the size of the inner one."""


def levels_of(tensors: Sequence[Layout]) -> list[Level]:
    """The tensors' leading dimensions, merged where all allow it, the innermost first."""
    levels: list[Level] = []
    for dim in reversed(range(len(tensors[0].shape) - 1)):
        size, strides = tensors[0].shape[dim], tuple([x.strides[dim] for x in tensors])
        if levels and strides == tuple([x * levels[-1].size for x in levels[-1].strides]):
            levels[-1] = Level(levels[-1].size * size, levels[-1].strides)
        elif size != 1:
            levels.append(Level(size, strides))
    return levels


def needing_copies(layouts: Mapping[str, Layout]) -> list[str]:
    """The tensors that the kernels cannot address. Only inputs with rows may have strides."""
    streamed = [x for name, x in layouts.items() if name in INPUTS]
    has_few = len(streamed[0].shape) <= MAX_LEVELS + 1 or len(levels_of(streamed)) <= MAX_LEVELS
    strided = STRIDES if has_few else ()
    return [
        name
        for name, x in layouts.items()
        if not (name in strided or x.is_dense) or (name == "statistics" and x.misalignment)
    ]


def pattern_of(layouts: Mapping[str, Layout]) -> tuple[Pattern, dict[str, int]]:
    """And the parameters that count the rows."""
    streamed = [layouts[x] for x in STRIDES if x in layouts]
    *leading, n = layouts["x"].shape
    absent = Level(1, (0,) * len(streamed))
    inner, outer = (*levels_of(streamed), absent, absent)[:MAX_LEVELS]
    tensors = tuple([(name, x.dtype, x.misalignment) for name, x in layouts.items()])
    cols = tuple([x.strides[-1] for x in streamed])
    nested_rows = inner.size if outer.size > 1 else None
    counts = {
        "rows": math.prod(leading),
        "inner": inner.size,
        "per_inner": fast_divisor(inner.size or 1),
    }
    return Pattern(n, tensors, inner.strides, outer.strides, cols, nested_rows), counts


def place_rows(pattern: Pattern, by_address: bool) -> dict[str, Any]:
    """With `by_address`, units are cut where `out`, or else x, is aligned; without, at column 0."""
    sizes = {name: dtype.itemsize for name, dtype, _ in pattern.tensors}
    misalignments = {name: x for name, _, x in pattern.tensors}
    names, n, nested_rows = [x for x in STRIDES if x in sizes], pattern.n, pattern.nested_rows
    by_address = by_address and n > 0  # a row of nothing must have no unit
    anchor = "out" if "out" in sizes else "x"
    pitch = pattern.row_strides[names.index(anchor)]
    first_phase = by_address * misalignments[anchor] // sizes[anchor]
    phase_step = by_address * pitch % UNIT
    values = {
        **NO_ROWS,
        "n": n,
        "nested": int(nested_rows is not None),
        "pitch": pitch,
        "first_phase": first_phase,
        "phase_step": phase_step,
        "period_log2": (UNIT // math.gcd(phase_step, UNIT)).bit_length() - 1,
    }
    strides = pattern.outer_strides, pattern.row_strides, pattern.col_strides
    for name, block, row, col in zip(names, *strides, strict=True):
        size, col = sizes[name], col if n > 1 else 1
        skews = (
            misalignments[name] - first_phase * size,
            (row - phase_step) * size,
            0 if nested_rows is None else (block - nested_rows * phase_step) * size,
        )
        values[f"{name}_wide"] = int(col == 1 and math.gcd(*skews) % 16 == 0)
        values.update(zip(STRIDES[name], (block * size, row * size, col * size), strict=True))
    values["out_wide"] &= values["second_wide"]
    return values
