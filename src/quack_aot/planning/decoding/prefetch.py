"""Which bytes of its weights a decode GEMM draws into the L2 while the previous kernel runs."""

from collections.abc import Sequence

from ...core.gpu import Gpu
from ...core.linear import MAX_ROW_WARPS, MAX_WEIGHTS, WARP_ROWS
from ...core.rounding import ceil_div
from ..heads.layout import Placed

LINE_BYTES = 128


def prefetch_values(gpu: Gpu, weights: Sequence[Placed], size_bytes: int) -> dict[str, int]:
    """The kernel's `PrefetchArgs`: the start of as many rows as its first tiles can have."""
    all_rows = sum(x.layout.shape[0] for x in weights)
    rows = min(all_rows, gpu.sms * MAX_ROW_WARPS * WARP_ROWS)
    wanted = min(size_bytes, gpu.l2_bytes // 2) // max(1, rows) // LINE_BYTES * LINE_BYTES
    widths = (x.layout.shape[1] * x.layout.dtype.itemsize for x in weights)
    values = {"bytes": min([wanted, *widths])}
    for i in range(MAX_WEIGHTS):
        values |= {f"weight{i}": 0, f"pitch{i}": 0, f"rows{i}": 0}
    for i, x in enumerate(weights if values["bytes"] else ()):
        values[f"weight{i}"] = x.address
        values[f"pitch{i}"] = x.layout.strides[0] * x.layout.dtype.itemsize
        values[f"rows{i}"] = ceil_div(x.layout.shape[0] * rows, all_rows)
    return {f"own_{name}": value for name, value in values.items()}
