"""Scaled operands: from a call's tensors to the parameters in `generator/spaces/gemm_args.py`."""

from collections.abc import Mapping
from typing import Any

from ...core.formats import Form, OperandFormat
from ...core.rounding import ceil_div
from ...packs.pack import Kernel
from ..launch import MAX_BLOCKS, Launch
from ..tensors import Layout, type_name
from .call import BlockScale, GemmCall, Scales
from .operands import Scratch

E8M0 = "torch.float8_e8m0fnu"
SCALE_TYPES = "fp32", "bf16", E8M0


def scales_of(form: Form, layouts: Mapping[str, Layout], slots: Mapping[str, int]) -> Scales:
    """Raises for a wrong scale."""

    def of(name: str, operand: str, k_dim: int, stored: OperandFormat) -> BlockScale:
        found = scale_of(name, layouts[name], tuple(layouts[operand].shape), k_dim, stored)
        return found._replace(address=slots.get(name, 0))

    a, b = of("scale_a", "A", -1, form.a), of("scale_b", "B", -2, form.b)
    types = type_name(layouts["A"].dtype), type_name(layouts["B"].dtype)
    return Scales(a, b, types, of("scale_up", "B_up", -2, form.b) if "B_up" in layouts else None)


def scale_of(
    name: str, x: Layout, operand: tuple[int, ...], k_dim: int, stored: OperandFormat
) -> BlockScale:
    """The scale without its address. Its kind follows from its shape. `k_dim` is negative."""
    if (dtype := type_name(x.dtype)) not in SCALE_TYPES:
        allowed = f"torch.float32, torch.bfloat16 or {E8M0}"
        raise TypeError(f"{name} has dtype {x.dtype}; it must be {allowed}")
    block = stored.scale_block or 1
    coarse = block.bit_length() - 1
    if all(size == 1 for size in x.shape):
        return BlockScale(0, shift=coarse, dtype=dtype)
    steps = zip(x.shape, x.strides, strict=True)
    dims = [(size, x.dtype.itemsize * stride * (size > 1)) for size, stride in steps]
    rows, k = operand[-3 - k_dim], operand[k_dim]
    # Only a scale for each row may lack K's dimension. Otherwise one that lacks the batch's instead
    # would be misread whenever its first size happened to be the batch.
    if len(dims) == len(operand) - 1 and x.shape[-1] == rows:
        dims.insert(len(operand) + k_dim, (1, 0))
    row_blocks, k_blocks = ceil_div(rows, block), ceil_div(k, block)
    if len(dims) == len(operand):
        (count, pitch), (depth, along) = dims[-3 - k_dim], dims[k_dim]
        entries, batch = dims[0] if len(dims) == 3 else (1, 0)
        if count in (1, rows, row_blocks) and depth in (1, k_blocks) and entries in (1, operand[0]):
            shift = 0 if count == rows else coarse
            return BlockScale(0, batch, pitch, along, shift, dtype, (entries, count, depth))
    kinds = (rows, 1), (rows, k_blocks), (row_blocks, k_blocks)
    each, lines, blocks = ((*operand[:-2], *(x if k_dim == -1 else x[::-1])) for x in kinds)
    raise ValueError(
        f"{name} has shape {tuple(x.shape)}; it must be one element, {each}, {lines} for blocks "
        f"of 1x{block}, or {blocks} for {block}x{block}"
    )


def widened(
    kernels: Mapping[str, Kernel], scales: Scales, scratch: Scratch
) -> tuple[Scales, list[Launch]]:
    """The scales in fp32, as the GEMMs read them, and the launches that convert any others."""
    launches = []
    for name in ("a", "b", "up"):
        if (x := getattr(scales, name)) is None or x.dtype == "fp32":
            continue
        entries, rows, depth = x.counts
        if (count := entries * rows * depth) > MAX_BLOCKS:
            raise ValueError(f"scale_{name} has {count} elements; over {MAX_BLOCKS} must be fp32")
        kernel, target = kernels["widen_scales"], scratch.take(4 * count)
        values = {"source": x.address, "batch": x.batch, "row": x.row, "k": x.k, "target": target}
        values |= {"rows": rows, "depth": depth, "count": count, "e8m0": x.dtype == E8M0}
        launches += [Launch(kernel.name, ceil_div(count, kernel.threads), 1, values)] * bool(count)
        strides = 4 * rows * depth * bool(x.batch), 4 * bool(x.row), 4 * rows * bool(x.k)
        scales = scales._replace(**{name: BlockScale(target, *strides, x.shift)})  # type: ignore[arg-type]
    return scales, launches


def scale_values(call: GemmCall, swap_ab: bool) -> dict[str, Any]:
    """`call.k` counts 16-bit words."""
    scales, stored = call.scales, call.form.a
    assert scales is not None and stored.scale_block
    order = slice(None, None, -1 if swap_ab else 1)
    values: dict[str, Any] = {
        "types": call.form.type_pairs.index(scales.types[order]),
        "by_blocks": scales.by_blocks,
        "last_block": ceil_div(stored.per_word * call.k, stored.scale_block) - 1,
    }
    weights = [(x, call.n // len(scales.weights)) for x in scales.weights]
    operands = [(scales.a, call.m), *weights]
    for name, (x, rows) in zip(("a_scale", "b_scale", "up_scale"), operands[order], strict=False):
        values |= {name: x.address, f"{name}_last": rows - 1}
        values |= {f"{name}_{field}": getattr(x, field) for field in ("batch", "row", "k", "shift")}
    return values
