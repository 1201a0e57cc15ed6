"""The tensors that `explain` supposes, as layouts with no memory."""

import torch

from ..core.epilogue import Kind
from ..core.problem import SCALE_BLOCK, GemmProblem
from ..core.rounding import ceil_div
from ..planning.tensors import Layout, dense_strides
from .packed.formats import WeightFormat


def arguments_of(problem: GemmProblem, dtype: torch.dtype, fp8: str | None) -> dict[str, Layout]:
    """Dense tensors that make the problem."""

    def tensor(shape: tuple[int, ...], kind: torch.dtype, order: str = "n") -> Layout:
        strides = dense_strides(shape)
        if order == "t":
            strides = (*strides[:-2], 1, shape[-2])
        return Layout(shape, strides, kind, torch.device("meta"), 0)

    m, n, k, batch, variant = problem.m, problem.n, problem.k, problem.batch, problem.variant
    of_a, of_b = (batch,) * (not variant.varlen), (batch,) * (variant.varlen != "k")
    operands = torch.float8_e4m3fn if variant.is_scaled else dtype
    found = {
        "A": tensor((*of_a, m, k), operands, variant.layout[0]),
        "B": tensor((*of_b, k, n), operands, variant.layout[1]),
    }
    for x in variant.fusion.inputs:
        if x.absent is None:
            found[x.name] = tensor(
                x.shape((*of_a, m, n)), dtype if x.kind is Kind.TILE else torch.float32
            )
    if variant.varlen:
        found[f"cu_seqlens_{variant.varlen}"] = tensor((batch + 1,), torch.int32)
    if problem.form_options["gather"]:
        found["A_idx"] = tensor((m if variant.varlen == "m" else k,), torch.int32)
    if variant.is_scaled:
        if variant.fusion.gated_weight:
            n //= 2
            found["B"] = found["B_up"] = tensor((*of_b, k, n), operands, variant.layout[1])
        blocks = ceil_div(k, SCALE_BLOCK), ceil_div(n, SCALE_BLOCK)
        depth, width = {"blocks": blocks, "lines": (blocks[0], n)}.get(fp8 or "", (1, n))
        found["scale_a"] = tensor((*of_a, m, depth), torch.float32)
        found["scale_b"] = tensor((*of_b, depth, width), torch.float32)
        found |= {"scale_up": found["scale_b"]} if "B_up" in found else {}
    return found


def dense(shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
    return Layout.dense(shape, dtype, torch.device("meta"))


def packed_layouts(
    kind: WeightFormat, shape: tuple[int, ...], dtype: torch.dtype
) -> tuple[Layout, Layout]:
    """The data and the scales that `pack_weight` makes by default of a weight in `dtype`."""
    data = dense((*shape[:-1], shape[-1] // kind.per_element), kind.dtype)
    if kind.per_element == 1:
        return data, dense(kind.scale_shapes(shape)[0], kind.scale_dtypes[0])
    groups = ceil_div(shape[-1], kind.group_sizes[0])
    scale_dtype = dtype if dtype in kind.scale_dtypes else kind.scale_dtypes[0]
    return data, dense((*shape[:-1], groups), scale_dtype)
