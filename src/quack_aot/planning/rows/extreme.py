"""The launches for rows that are too short or too long for the tuned kernels."""

from typing import Any

from ...core.extreme_rows import (
    COLUMNS,
    LONG_ROWS,
    SHORT_ROWS,
    THREADS,
    columns_kernel,
    short_kernel,
)
from ...core.gpu import Gpu
from ...core.rounding import ceil_div
from ...core.rows import UNIT, RowProblem
from ...core.tracing import minimum
from ..launch import Launch

SHORT_WIDTH = 64
"""A team's 16 lanes or more leave a ragged row that is shorter than this mostly idle."""
BLOCKS_AN_SM = 12
"""Column sums are cut into parts until there are so many blocks: some waves."""
ROWS_A_PART = 32
PLANES = {"x_plane": 0, "dy_plane": 0}


def is_short(problem: RowProblem) -> bool:
    """It depends only on the width, as a row's bits may inside `batch_invariant()`."""
    is_idle = problem.n <= UNIT or (problem.n < SHORT_WIDTH and problem.n % UNIT > 0)
    return is_idle and problem.variant.traits.forward == "softmax"


def short_launch(problem: RowProblem, values: dict[str, Any]) -> Launch:
    lanes_log2 = (ceil_div(problem.n, COLUMNS) - 1).bit_length()
    name = short_kernel(problem.variant.traits.backward, problem.variant.dtype)
    blocks = ceil_div(problem.rows, SHORT_ROWS * (THREADS >> lanes_log2))
    return Launch(name, blocks, 1, values | {**PLANES, "lanes_log2": lanes_log2})


def columns_launch(gpu: Gpu, problem: RowProblem, values: dict[str, Any]) -> Launch:
    """Its values are those of `sum_columns` too."""
    blocks = ceil_div(problem.n, COLUMNS * THREADS)
    wanted = ceil_div(BLOCKS_AN_SM * gpu.sms, blocks)
    parts = minimum(wanted, ceil_div(problem.rows, max(LONG_ROWS, ROWS_A_PART)))
    own = {
        "parts": parts,
        "column_blocks": blocks,
        "sums": problem.column_sums,
        "sums_pitch": UNIT * ceil_div(problem.n, UNIT),
        "first_phase": 0,
        "phase_step": 0,
        "centred": problem.variant.traits.forward == "layernorm",
    }
    name = columns_kernel(problem.variant.dtype)
    return Launch(name, blocks * parts, 1, values | (PLANES | own))
