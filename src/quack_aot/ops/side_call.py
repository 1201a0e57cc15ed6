"""Checking the tensors of a `Side`, and putting them in the form that the planner takes."""

from typing import NamedTuple

import torch

from ..core.problem import FP8_PAIRS, SCALE_BLOCK
from ..core.rounding import ceil_div
from ..runtime.plan import slot
from ..runtime.tensors import Layout
from .side import Side

FP8_NAMES = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
INDEXES = Side._fields[:3]
SLOTS = {name: slot(i) for i, name in enumerate(Side._fields, 11)}
"""The launcher takes them after those of `gemm_call`."""

Shape = tuple[int, ...]


class Indices(NamedTuple):
    address: int = 0
    step_bytes: int = 0
    wide: bool = False


class Groups(NamedTuple):
    """What groups add to a `Call`, whose batch counts them, and whose M or K is their total."""

    cut: str
    offsets: Indices
    gather: Indices
    source_rows: int
    """Of A before it is gathered, along the cut."""
    blanks: tuple[tuple[str, int], ...]
    """Those of `out` and `post` that the op allocates, each with the bytes of a row."""


class Scale(NamedTuple):
    """Row r of the operand takes row `r >> shift`. Strides are in bytes."""

    address: int
    batch: int = 0
    row: int = 0
    k: int = 0
    shift: int = 0


class Scales(NamedTuple):
    """What FP8 adds to a `Call`, whose dtype is then that of a 16-bit output."""

    a: Scale
    b: Scale
    types: tuple[str, str]


def has_groups(tensors: dict[str, Layout]) -> bool:
    return not tensors.keys().isdisjoint(INDEXES)


def offsets_name(tensors: dict[str, Layout]) -> str:
    return "cu_seqlens_k" if "cu_seqlens_k" in tensors else "cu_seqlens_m"


def count_groups(tensors: dict[str, Layout]) -> int:
    offsets = tensors.get(offsets_name(tensors))
    return offsets.shape[0] - 1 if offsets else 1


def gathered_shapes(tensors: dict[str, Layout]) -> tuple[Shape, Shape]:
    """Raise for wrong offsets or indices. Returns A's and B's shapes, as a plain GEMM has them."""
    a, b, name = tuple(tensors["A"].shape), tuple(tensors["B"].shape), offsets_name(tensors)
    if "cu_seqlens_m" in tensors and "cu_seqlens_k" in tensors:
        raise ValueError("cu_seqlens_m and cu_seqlens_k are both given; groups cut one dimension")
    for own, x in ((x, tensors[x]) for x in INDEXES if x in tensors):
        if x.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{own} has dtype {x.dtype}; it must be torch.int32 or torch.int64")
        if len(x.shape) != 1 or (own == name and not x.shape[0]):
            wanted = "an offset for each group, and one more" if own == name else "1 dimension"
            raise ValueError(f"{own} has shape {tuple(x.shape)}; it must have {wanted}")
    cause, along_k = name if name in tensors else "A_idx", name == "cu_seqlens_k"
    if len(a) != 2 or (len(b) != 2 and cause != "cu_seqlens_m"):
        own, shape = ("A", a) if len(a) != 2 else ("B", b)
        raise ValueError(f"{own} has shape {shape}; with {cause} it must have 2 dimensions")
    if len(b) == 3 and b[0] != (count := count_groups(tensors)):
        raise ValueError(
            f"B has {b[0]} matrices, so {name} needs {b[0] + 1} offsets, not {count + 1}"
        )
    if index := tensors.get("A_idx"):
        a = (a[0], *index.shape) if along_k else (*index.shape, a[1])
    return ((count_groups(tensors), *a), b) if along_k else (a, b[-2:] if len(b) == 3 else b)


def groups_of(tensors: dict[str, Layout], **allocated: Layout | None) -> Groups | None:
    def indices(name: str) -> Indices:
        if (x := tensors.get(name)) is None:
            return Indices()
        return Indices(SLOTS[name], x.strides[0] * x.dtype.itemsize, x.dtype == torch.int64)

    if not has_groups(tensors):
        return None
    name = offsets_name(tensors)
    rows = tensors["A"].shape[name == "cu_seqlens_k"]
    blanks = tuple((own, x.shape[-1] * x.dtype.itemsize) for own, x in allocated.items() if x)
    return Groups(name[-1], indices(name), indices("A_idx"), rows, blanks)


def fp8_types(tensors: dict[str, Layout]) -> tuple[str, str]:
    for name in "AB":
        if (dtype := tensors[name].dtype) not in FP8_NAMES:
            raise TypeError(
                f"{name} has dtype {dtype}; it must be {' or '.join(map(str, FP8_NAMES))}"
            )
    a, b = (FP8_NAMES[tensors[name].dtype] for name in "AB")
    if f"{a}.{b}" not in FP8_PAIRS:
        raise TypeError(f"A and B both have dtype {dtype}; one must be torch.float8_e4m3fn")
    return a, b


def scale_of(name: str, x: Layout, operand: Shape, k_dim: int) -> Scale:
    """Its kind follows from its shape. `k_dim` is negative."""
    if x.dtype != torch.float32:
        raise TypeError(f"{name} has dtype {x.dtype}; it must be torch.float32")
    coarse = SCALE_BLOCK.bit_length() - 1
    if set(x.shape) <= {1}:
        return Scale(SLOTS[name], shift=coarse)
    dims = [
        (size, 4 * stride * (size > 1)) for size, stride in zip(x.shape, x.strides, strict=True)
    ]
    if len(dims) == len(operand) - 1:
        dims.insert(len(operand) + k_dim, (1, 0))
    rows, k = operand[-3 - k_dim], operand[k_dim]
    row_blocks, k_blocks = ceil_div(rows, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK)
    if len(dims) == len(operand):
        (count, pitch), (depth, along) = dims[-3 - k_dim], dims[k_dim]
        entries, batch = dims[0] if len(dims) == 3 else (1, 0)
        if count in (1, rows, row_blocks) and depth in (1, k_blocks) and entries in (1, operand[0]):
            return Scale(SLOTS[name], batch, pitch, along, 0 if count == rows else coarse)
    kinds = (rows, 1), (rows, k_blocks), (row_blocks, k_blocks)
    each, lines, blocks = ((*operand[:-2], *(x if k_dim == -1 else x[::-1])) for x in kinds)
    raise ValueError(
        f"{name} has shape {tuple(x.shape)}; it must be one element, {each}, {lines} for blocks "
        f"of 1x{SCALE_BLOCK}, or {blocks} for {SCALE_BLOCK}x{SCALE_BLOCK}"
    )


def scales_of(tensors: dict[str, Layout]) -> Scales | None:
    """Raises for a wrong scale."""
    if "scale_a" not in tensors:
        return None
    a = scale_of("scale_a", tensors["scale_a"], tuple(tensors["A"].shape), -1)
    b = scale_of("scale_b", tensors["scale_b"], tuple(tensors["B"].shape), -2)
    return Scales(a, b, fp8_types(tensors))
