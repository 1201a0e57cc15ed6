"""A 4-bit weight as the planners see it. `core/nibbles.py` has its layout."""

from collections.abc import Mapping
from typing import NamedTuple

from ...core.nibbles import GROUP_SIZES, UNIT, group_shift, group_size
from ..tensors import Layout, type_name

BYTES = ("torch.uint8", "torch.int8")


class Groups(NamedTuple):
    """How a kernel reads a weight's scales. The fields are its parameters."""

    group_shift: int
    scales_bf16: bool
    has_zero_points: bool


class NibbleWeight(NamedTuple):
    data: Layout
    scale: Layout

    @property
    def format(self) -> str:
        """A key of `NIBBLE_FORMATS`."""
        return "mxfp4" if type_name(self.scale.dtype) == "torch.uint8" else "int4"

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], 2 * self.data.shape[-1]

    @property
    def groups(self) -> Groups:
        dims, scale = len(self.data.shape), self.scale
        shift = group_shift(self.shape[-1], scale.shape[dims - 1])
        return Groups(shift, type_name(scale.dtype) == "bf16", len(scale.shape) > dims)

    def check(self) -> None:
        data, scale, dims = self.data, self.scale, len(self.data.shape)
        if type_name(data.dtype) not in BYTES or dims not in (2, 3) or self.shape[-1] % UNIT:
            raise ValueError(
                f"a 4-bit weight's data is {tuple(data.shape)} in {data.dtype}; it must be bytes, "
                f"of (N, K / 2) or (E, N, K / 2), with K a multiple of {UNIT}"
            )
        if type_name(scale.dtype) not in ("bf16", "fp16", "torch.uint8"):
            raise TypeError(f"a 4-bit weight's scales are {scale.dtype}, not bf16, fp16 or uint8")
        is_int4, k = self.format == "int4", self.shape[-1]
        ends = ((), (2,)) if is_int4 else ((),)
        fits = len(scale.shape) >= dims and scale.shape[: dims - 1] == data.shape[:-1]
        if fits and scale.shape[dims:] in ends:
            size = group_size(k, scale.shape[dims - 1])
            if not k or size in ((*GROUP_SIZES, k) if is_int4 else (UNIT,)):
                return
        raise ValueError(
            f"scales of shape {tuple(scale.shape)} are not those of an {self.format} weight of "
            f"shape {self.shape}"
        )

    def unreadable(self) -> list[str]:
        """Those of its fields that a kernel needs a contiguous copy of."""
        dims = len(self.data.shape)
        scale_bytes = self.scale.dtype.itemsize * (1 + self.groups.has_zero_points)
        sizes = {"data": (self.data, 16), "scale": (self.scale, scale_bytes)}
        return [name for name, (x, size) in sizes.items() if not has_rows(x, dims - 1, size)]


def has_rows(x: Layout, outer: int, alignment: int) -> bool:
    """Whether all after the `outer` dimensions is contiguous, and starts at so many bytes."""
    row = x._replace(shape=x.shape[outer:], strides=x.strides[outer:])
    starts = x.misalignment, *outer_strides(x, outer)
    repeats = any(size > 1 and not stride for size, stride in zip(x.shape, x.strides, strict=True))
    return 0 in x.shape or (row.is_dense and not repeats and not any(y % alignment for y in starts))


def outer_strides(x: Layout, outer: int) -> list[int]:
    """In bytes, and 0 where there is only one."""
    pairs = zip(x.shape[:outer], x.strides, strict=False)
    return [stride * x.dtype.itemsize * (size > 1) for size, stride in pairs]


def stack_values(name: str, x: Layout | None, outer: int, address: int) -> Mapping[str, int]:
    """The parameters of a `StackArgs`."""
    expert, row = [0, 0, *(outer_strides(x, outer) if x else ())][-2:]
    return {name: address, f"{name}_row": row, f"{name}_expert": expert}
