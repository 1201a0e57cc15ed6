"""The launch of a decode step's prologue. Tensors go by the op's names."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...core.rounding import ceil_div
from ...core.rows import UNIT
from ...dispatch.dispatcher import Dispatcher
from ..heads.layout import MAX_INDEX, divisor_values, has_vectors
from ..launch import Launch, float_bits
from ..rows.plan import dtype_of
from ..tensors import Layout

Layouts = Mapping[str, Layout]


class TableNames(NamedTuple):
    inv_freq: str
    cos: str
    sin: str


TABLES = TableNames("inv_freq", "cos", "sin"), TableNames("inv_freq2", "cos2", "sin2")


def obstacle(dispatcher: Dispatcher, layouts: Layouts) -> str | None:
    """Why the kernel cannot take a valid call, if it cannot."""
    if "prologue_bf16" not in dispatcher.pack.kernels:
        return f"{dispatcher.gpu.name} has no kernel for a decode step's prologue"
    if (x := layouts.get("embedding")) and (x.shape[1] % UNIT or not has_vectors(x)):
        return "embedding must have contiguous rows of whole, aligned units of 16 bytes"
    return None


def launches(
    dispatcher: Dispatcher, layouts: Layouts, slots: Mapping[str, int], scales: Sequence[float]
) -> list[Launch]:
    """`layouts` has the results too. `scales` are the embedding's, and then each table's."""

    def size(name: str, dimension: int = 0) -> int:
        return layouts[name].shape[dimension] if name in layouts else 0

    def tensor_values(param: str, name: str) -> dict[str, int]:
        x = layouts.get(name)
        element = x.dtype.itemsize if x else 0
        step = element * x.strides[0] if x and x.shape else 0
        return {param: slots.get(name, 0), f"{param}_bytes": element, f"{param}_step": step}

    values: dict[str, Any] = {"position": slots["position"], "vocabulary": size("embedding")}
    for name in "ids", "position_ids", "length", "embedding":
        values |= tensor_values(name, name)
    values["out"] = slots.get("hidden", 0)
    values |= divisor_values("units", size("hidden", 1) // UNIT)
    values["embedding_scale"] = float_bits(scales[0])
    counts = {"row_threads": size("hidden") * size("hidden", 1) // UNIT}
    for prefix, table, scaling in zip(("first", "second"), TABLES, (*scales[1:], 1), strict=False):
        for field, name in table._asdict().items():
            values |= tensor_values(f"{prefix}_{field}", name)
        values |= divisor_values("pairs", size(table.inv_freq), f"{prefix}_")
        values[f"{prefix}_repeats"] = size(table.cos, 1) > size(table.inv_freq)
        values[f"{prefix}_scaling"] = float_bits(scaling)
        counts[f"{prefix}_threads"] = size(table.cos) * size(table.inv_freq)
    if (threads := sum(counts.values())) > MAX_INDEX:
        raise ValueError(f"{max(size('ids'), size('position_ids'))} tokens are too many for a call")
    floats = (x for x in layouts.values() if x.dtype.is_floating_point)
    kernel = dispatcher.pack.kernels[f"prologue_{dtype_of(floats)}"]
    blocks = ceil_div(threads, kernel.threads)
    return [Launch(kernel.name, blocks, 1, values | counts)] if blocks else []
