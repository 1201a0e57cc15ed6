"""A call of an op that quantises, and its tensors as the kernels take them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...core.errors import UnsupportedDeviceError
from ...core.quantize import BLOCK, quantize_kernel
from ...core.rounding import ceil_div
from ...core.rows import MAX_SIZE, UNIT
from ...dispatch.dispatcher import Dispatcher
from ..launch import MAX_BLOCKS, Launch, fast_divisor
from ..tensors import Layout, type_name


class TileOptions(NamedTuple):
    scaling: str
    activation: str | None = None
    limit: float | None = None
    interleaved: bool = False
    postact_scaling: str | None = None
    """By default, `scaling`. Both kinds must take the same number of passes."""

    def scaling_of(self, name: str) -> str:
        return (name.startswith("postact") and self.postact_scaling) or self.scaling


class NormOptions(NamedTuple):
    scaling: str
    dtype: Any
    eps: float
    weight_offset: float


class Strided(NamedTuple):
    """A batch of matrices, with strides in bytes. Along a size of 1 the stride is 0."""

    address: int = 0
    entries: int = 0
    rows: int = 0
    columns: int = 0
    batch: int = 0
    row: int = 0
    col: int = 0
    element_bytes: int = 0
    type: str = ""
    misalignment: int = 0

    @classmethod
    def of(cls, x: Layout, address: int) -> "Strided":
        """A tensor with no elements has no address."""
        shape, size = (1, 1, *x.shape)[-3:], x.dtype.itemsize
        steps = zip(shape, (0, 0, *x.strides)[-3:], strict=True)
        batch, row, col = (size * stride * (count > 1) for count, stride in steps)
        entries, rows, columns = shape
        place = address * all(shape), entries, rows, columns, batch, row, col
        return cls(*place, size, type_name(x.dtype), x.misalignment)

    @property
    def is_wide(self) -> bool:
        starts = self.misalignment | self.batch | self.row
        return self.col == self.element_bytes > 0 and starts % min(16, UNIT * self.col) == 0

    @property
    def is_column_major(self) -> bool:
        return self.row == self.element_bytes and self.col > self.element_bytes

    def transposed(self) -> "Strided":
        return self._replace(rows=self.columns, columns=self.rows, row=self.col, col=self.row)

    def moved(self, offset_bytes: int) -> "Strided":
        address = self.address and self.address + offset_bytes
        return self._replace(address=address, misalignment=(self.misalignment + offset_bytes) % 16)

    def values(self, name: str) -> dict[str, Any]:
        """Its `StridedArgs`."""
        own = {x: getattr(self, x) for x in ("batch", "row", "col", "columns")}
        own |= {"fp32": self.element_bytes == 4, "wide": self.is_wide}
        return {name: self.address, **{f"{name}_{x}": y for x, y in own.items()}}


class Target(NamedTuple):
    """An FP8 copy."""

    data: Strided
    scale: Strided
    maxima: Strided = Strided()
    """As the scales, but in the scratch."""

    def values(self, name: str, one_scale: bool) -> dict[str, Any]:
        """Its `StridedArgs` and `TargetArgs`. With `one_scale`, a block of rows shares it."""
        own = {
            "e5m2": self.data.type == "e5m2",
            "scale": self.scale.address,
            "scale_batch": self.scale.batch,
            "scale_row": 0 if one_scale else self.scale.row,
            "scale_down": self.scale.row if one_scale else 0,
            "scale_along": self.scale.col,
            "maxima": self.maxima.address,
            "maxima_batch": self.maxima.batch,
            "maxima_row": self.maxima.row,
        }
        return self.data.values(name) | {f"{name}_{x}": y for x, y in own.items()}


@dataclass
class QuantizeCall:
    dispatcher: Dispatcher
    tensors: Mapping[str, Strided]
    launches: list[Launch] = field(default_factory=list)
    scratch_bytes: int = 0

    def __post_init__(self) -> None:
        if quantize_kernel("tiles", "bf16") not in self.dispatcher.pack.kernels:
            card = self.dispatcher.gpu.name
            raise UnsupportedDeviceError(f"{card} has no FP8 kernels: they are for Hopper")
        for name, x in self.tensors.items():
            if max(x.rows, x.columns) > MAX_SIZE:
                found = f"{name} has {x.rows} rows of {x.columns} elements"
                raise ValueError(f"{found}; each ends at {MAX_SIZE}")

    def __getitem__(self, name: str) -> Strided:
        return self.tensors.get(name, Strided())

    def target(self, name: str) -> Target:
        return Target(self[name], self[f"{name}_scale"])

    def launch(
        self, kind: str, dtype: str, blocks: int, values: dict[str, Any], smem_bytes: int = 0
    ) -> None:
        """`dtype` may be fp32, which either kernel of a kind reads."""
        if blocks > MAX_BLOCKS:
            raise ValueError(f"the call needs {blocks} blocks of threads; the most is {MAX_BLOCKS}")
        kernel = quantize_kernel(kind, "fp16" if dtype == "fp16" else "bf16")
        if blocks:
            self.launches.append(Launch(kernel, blocks, 1, values, smem_bytes))


def are_wide(*matrices: Strided) -> bool:
    """Whether a kernel's quick branch takes all of these that are present."""
    present = (x for x in matrices if x.address)
    return all(x.is_wide and x.element_bytes < 4 and x.columns % UNIT == 0 for x in present)


def grid_values(entries: int, rows: int, columns: int) -> dict[str, int]:
    """The `GridArgs`, and the number of tiles. An empty matrix gets one, as it may have scales."""
    down, across = (max(1, ceil_div(x, BLOCK)) for x in (rows, columns))
    return {
        "per_tiles_across": fast_divisor(across),
        "per_tiles_down": fast_divisor(down),
        "tiles_across": across,
        "tiles_down": down,
        "rows": rows * (entries > 0),
        "columns": columns * (entries > 0),
        "tiles": max(1, entries) * down * across,
    }
