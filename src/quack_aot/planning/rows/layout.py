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


def levels_of(tensors: Sequence[Layout]) -> list[Level]:
    """The tensors' leading dimensions, merged where all allow it, the innermost first."""
    levels: list[Level] = []
    for dim in reversed(range(len(tensors[0].shape) - 1)):
        size, strides = tensors[0].shape[dim], tuple([x.strides[dim] for x in tensors])
        if levels and strides == tuple(x * levels[-1].size for x in levels[-1].strides):
            levels[-1] = levels[-1]._replace(size=levels[-1].size * size)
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


def place_rows(layouts: Mapping[str, Layout], by_address: bool) -> dict[str, Any]:
    """With `by_address`, units are cut where `out`, or else x, is aligned; without, at column 0."""
    names = [x for x in (*INPUTS, *OUTPUTS) if x in layouts]
    n, levels = layouts["x"].shape[-1], levels_of([layouts[x] for x in names])
    by_address = by_address and n > 0  # a row of nothing must have no unit
    absent = Level(1, (0,) * len(names))
    inner, outer = (*levels, absent, absent)[:MAX_LEVELS]
    anchor = "out" if "out" in layouts else "x"
    pitch = inner.strides[names.index(anchor)]
    first_phase = by_address * layouts[anchor].misalignment // layouts[anchor].dtype.itemsize
    phase_step = by_address * pitch % UNIT
    values = {
        **NO_ROWS,
        "rows": math.prod(layouts["x"].shape[:-1]),
        "n": n,
        "inner": inner.size,
        "per_inner": fast_divisor(max(1, inner.size)),
        "nested": int(outer.size > 1),
        "pitch": pitch,
        "first_phase": first_phase,
        "phase_step": phase_step,
        "period_log2": (UNIT // math.gcd(phase_step, UNIT)).bit_length() - 1,
    }
    for name, row, block in zip(names, inner.strides, outer.strides, strict=True):
        x, size = layouts[name], layouts[name].dtype.itemsize
        col = x.strides[-1] if n > 1 else 1
        skews = (
            x.misalignment - first_phase * size,
            (row - phase_step) * size,
            (block - inner.size * phase_step) * size * (outer.size > 1),
        )
        values[f"{name}_wide"] = int(col == 1 and math.gcd(*skews) % 16 == 0)
        values.update(zip(STRIDES[name], (block * size, row * size, col * size), strict=True))
    values["out_wide"] &= values["second_wide"]
    return values
