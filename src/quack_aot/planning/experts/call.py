"""A call of a routing op, as its planner sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...core.rounding import ceil_div
from ...core.routing import ELEMENT_TYPES, MAX_CHOICES
from ...core.rows import UNIT
from ...packs.pack import Kernel
from ..heads.layout import WARP, Placed, has_vectors
from ..launch import Launch
from ..tensors import type_name


@dataclass
class RoutingCall:
    kernels: Mapping[str, Kernel]
    tensors: Mapping[str, Placed]
    """The inputs that are present, and the results."""
    launches: list[Launch] = field(default_factory=list)
    scratch_bytes: int = 0

    def kernel(self, name: str) -> Kernel:
        return self.kernels[f"routing_{name}"]

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensors[name].layout.shape

    def has_units(self, *names: str) -> bool:
        """Whether the rows of those of these that are present are whole, aligned units."""
        layouts = (self.tensors[name].layout for name in names if name in self.tensors)
        return all(has_vectors(x) and x.shape[-1] % UNIT == 0 for x in layouts)

    def launch(
        self, kernel: Kernel, blocks: int, values: Mapping[str, Any], smem_bytes: int = 0
    ) -> None:
        """The kernel also gets its tensors as `TypedArgs`. A vector is a column."""
        tensors = {}
        for name in kernel.metadata["tensors"]:
            address = row = col = element_type = 0
            if x := self.tensors.get(name):
                row, col, *_ = (y * x.layout.dtype.itemsize for y in (*x.layout.strides, 0))
                address, element_type = x.address, ELEMENT_TYPES.index(type_name(x.layout.dtype))
            tensors[name] = address
            tensors |= {f"{name}_row": row, f"{name}_col": col, f"{name}_type": element_type}
        if blocks:
            self.launches.append(Launch(kernel.name, blocks, 1, {**tensors, **values}, smem_bytes))


def blocks_for(warps: int, kernel: Kernel) -> int:
    return ceil_div(checked_count(warps), kernel.threads // WARP)


def checked_count(count: int) -> int:
    """Of things that a kernel counts in 32 bits."""
    if count > MAX_CHOICES:
        raise ValueError(f"the call has {count} rows, or parts of rows; the most is {MAX_CHOICES}")
    return count
