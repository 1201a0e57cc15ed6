"""Offsets and gathers, as the parameters in `generator/spaces/gemm_args.py`."""

from collections.abc import Mapping
from typing import Any

from ...packs.pack import Kernel
from ..launch import tensor_map
from ..tensors import Layout
from .call import GemmCall, Groups, Indices
from .operands import Operand

GROUPING = ("cu_seqlens_m", "cu_seqlens_k", "A_idx")
"""The arguments, any of which makes a GEMM a grouped one."""


def offsets_name(layouts: Mapping[str, Layout]) -> str:
    return "cu_seqlens_k" if "cu_seqlens_k" in layouts else "cu_seqlens_m"


def count_groups(layouts: Mapping[str, Layout]) -> int:
    """A gather with no offsets is one group."""
    offsets = layouts.get(offsets_name(layouts))
    return offsets.shape[0] - 1 if offsets else 1


def groups_of(
    layouts: Mapping[str, Layout], slots: Mapping[str, int], blank_row_bytes: Mapping[str, int]
) -> Groups:
    def indices(name: str) -> Indices:
        if (x := layouts.get(name)) is None:
            return Indices()
        return Indices(slots[name], x.strides[0] * x.dtype.itemsize, x.dtype.itemsize == 8)

    along_k = "cu_seqlens_k" in layouts
    return Groups(
        varlen="k" if along_k else "m",
        offsets=indices(offsets_name(layouts)),
        gather=indices("A_idx"),
        source_rows=layouts["A"].shape[along_k],
        blank_row_bytes=blank_row_bytes,
    )


def index_values(name: str, x: Indices) -> dict[str, Any]:
    return {name: x.address, f"{name}_step": x.step_bytes, f"{name}_wide": x.wide}


def gathers(kernel: Kernel, call: GemmCall) -> bool:
    """Whether the kernel loads A row by row."""
    return bool(call.groups and call.groups.gather.address) or "always_gathers" in kernel.metadata


def group_values(
    kernel: Kernel, call: GemmCall, a: Operand, b: Operand, loads: dict[str, Any]
) -> dict[str, Any]:
    """`loads` has the operands' maps as a plain GEMM takes them."""
    groups = call.groups
    assert groups is not None
    values: dict[str, Any] = {
        **index_values("offsets", groups.offsets),
        **index_values("index", groups.gather),
        "group_count": call.batch,
        "total": call.m if groups.varlen == "m" else call.k,
        "source": a.address,
        "source_row": a.pitch_bytes,
        "source_rows": groups.source_rows,
        "source_cols": a.inner,
    }
    for name in ("out", "post"):
        values[f"{name}_blank"] = groups.blank_row_bytes.get(name, 0)
    for name, x in (("a", a), ("b", b)) if groups.varlen == "k" else ():
        box, strides = kernel.metadata[f"{name}_box"], (x.pitch_bytes,) * 2
        values[name] = tensor_map(x.address, (x.inner, x.outer, x.outer), strides, box, 2 * box[0])
        values[f"{name}_batched"] = True
    if groups.gather.address and (box := kernel.metadata.get("gather_box")):
        values["a"] = tensor_map(a.address, (a.inner, a.outer, 0), (a.pitch_bytes, 0), box, 128)
    elif gathers(kernel, call):  # the map is fetched, though never used
        values["a"] = (loads | values)["b"]
    return values
