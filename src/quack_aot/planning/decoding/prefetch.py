"""Which bytes of the next step's weights a decode kernel draws into the L2."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from ...core.gpu import Gpu
from ...core.linear import MAX_ROW_WARPS, MAX_WEIGHTS, WARP_ROWS
from ...core.rounding import ceil_div
from ..heads.layout import Placed, has_vectors
from ..tensors import Layout

PREFETCHED = tuple(f"prefetch{i}" for i in range(MAX_WEIGHTS))
"""The names under which an op takes those weights."""
PREFETCH_BYTES = 6 << 20
"""About what memory delivers between one kernel's last load and the next one's first."""
LINE_BYTES = 128

Weight = TypeVar("Weight")


def prefetch_arguments(weights: Sequence[Weight]) -> dict[str, Weight]:
    if len(weights) > MAX_WEIGHTS:
        raise ValueError(f"prefetch has {len(weights)} tensors; the most is {MAX_WEIGHTS}")
    return dict(zip(PREFETCHED, weights, strict=False))


def prefetch_values(
    prefix: str,
    gpu: Gpu,
    layouts: Mapping[str, Layout],
    slots: Mapping[str, int],
    size_bytes: int = PREFETCH_BYTES,
    names: Sequence[str] = PREFETCHED,
) -> dict[str, int]:
    """A kernel's `PrefetchArgs`. Only matrices with contiguous, aligned rows are prefetched."""
    given = (Placed(layouts[name], slots[name]) for name in names if name in layouts)
    weights = [x for x in given if is_streamed(x.layout)]
    all_rows = sum(x.layout.shape[0] for x in weights)
    rows = min(all_rows, gpu.sms * MAX_ROW_WARPS * WARP_ROWS)
    wanted = min(size_bytes, gpu.l2_bytes // 2) // max(1, rows) // LINE_BYTES * LINE_BYTES
    widths = (x.layout.shape[1] * x.layout.dtype.itemsize // 16 * 16 for x in weights)
    values = {"bytes": min([wanted, *widths])}
    for i in range(MAX_WEIGHTS):
        values |= {f"weight{i}": 0, f"pitch{i}": 0, f"rows{i}": 0}
    for i, x in enumerate(weights if values["bytes"] else ()):
        values[f"weight{i}"] = x.address
        values[f"pitch{i}"] = x.layout.strides[0] * x.layout.dtype.itemsize
        values[f"rows{i}"] = ceil_div(x.layout.shape[0] * rows, all_rows)
    return {f"{prefix}_{name}": value for name, value in values.items()}


def is_streamed(x: Layout) -> bool:
    return len(x.shape) == 2 and all(x.shape) and has_vectors(x)
