"""Building a `GemmCase`: its operands, and its guarded outputs with what they must hold."""

import math
from typing import Any

import torch
from torch import Tensor

from ..core.formats import OperandFormat
from ..core.rounding import ceil_div
from . import tensors
from .checks import BuiltCase, GuardedOutput
from .gemm_case import GemmCase, GroupSpec, ScalarSpec, ScaleSpec
from .gemm_reference import expected_outputs
from .tensors import Fill, TensorSpec, converted

OVERSHOOT = 2
"""How far out of range a gather's indices go."""


def offsets_of(groups: GroupSpec) -> Tensor:
    spec = groups.offsets_spec
    spread = [x for x in groups.offsets for _ in range(spec.step)]
    return torch.tensor(spread, dtype=spec.dtype, device=tensors.DEVICE)[:: spec.step]


def scale_for(x: Tensor, k_dim: int, stored: OperandFormat, spec: ScaleSpec) -> Tensor:
    shape, block, row_dim = list(x.shape), stored.scale_block or 1, -3 - k_dim
    shape[k_dim] = 1 if spec.kind == "rows" else ceil_div(shape[k_dim], block)
    shape[row_dim] = ceil_div(shape[row_dim], block if spec.kind == "blocks" else 1)
    powers = TensorSpec(spec.view, fp32=True, fill=Fill.POWERS_OF_TWO)
    return converted(powers.make(() if spec.kind == "one" else shape, ""), spec.dtype)


def grouping(case: GemmCase, groups: GroupSpec, a: Tensor, b: Tensor) -> dict[str, Tensor]:
    """The offsets and any indices. What lies outside the groups in A and B becomes NaN."""
    along_k = case.variant.varlen == "k"
    total = case.k if along_k else case.m
    found = {f"cu_seqlens_{case.variant.varlen}": offsets_of(groups)}
    divided = [b] if along_k else []
    if spec := groups.gather:
        index = torch.empty(total * spec.step, dtype=spec.dtype, device=tensors.DEVICE)
        found["A_idx"] = index.random_(-OVERSHOOT, groups.source_rows + OVERSHOOT)[:: spec.step]
    else:
        divided.append(a.mT if along_k else a)
    for x in divided:
        x[: groups.offsets[0]] = x[groups.offsets[-1] :] = math.nan
    return found


def inputs_for(case: GemmCase) -> dict[str, Any]:
    """The function's arguments, but for the outputs and the options."""
    dtype, form, found = case.variant.dtype, case.variant.operands, case.settings
    a = case.a.make(case.a_shape, dtype)
    if case.b_up == "apart":
        b, found["B_up"] = (case.b.make((*case.b_shape[:-1], case.n // 2), dtype) for _ in range(2))
    else:
        b = case.b.make(case.b_shape, dtype)
    if case.b_up == "sliced":
        b, found["B_up"] = b[..., ::2], b[..., 1::2]
    if case.groups:
        found |= grouping(case, case.groups, a, b)
    if case.types:
        type_a, type_b = case.types
        a = converted(a, getattr(torch, form.a.types[type_a]))
        b = converted(b, getattr(torch, form.b.types[type_b]))
        found |= {"B_up": converted(found["B_up"], b.dtype)} if case.b_up else {}
    if case.scale_a:
        found["scale_a"] = scale_for(a, -1, form.a, case.scale_a)
    if case.scale_b:
        for name in ("scale_b", "scale_up")[: 2 if case.b_up else 1]:
            found[name] = scale_for(b, -2, form.b, case.scale_b)
    for name, spec in case.inputs.items():
        if not isinstance(spec, ScalarSpec):
            found[name] = spec.make(case.shape_of(case.variant.fusion.slot(name), spec), dtype)
        elif spec.on_device:
            found[name] = TensorSpec(spec.on_device, fp32=True).make((1,), dtype).fill_(spec.value)
        else:
            found[name] = spec.value
    return {"A": a, "B": b, **found}


def build_gemm(case: GemmCase, copies: int = 1) -> BuiltCase:
    inputs = inputs_for(case)
    expected = expected_outputs(case, inputs)
    outputs, returned, dtype_options, in_place = [], [], {}, {}
    for slot in case.variant.fusion.outputs:
        if (spec := case.outputs.get(slot.name)) is None:
            continue
        dtype = spec.dtype(case.variant.dtype)
        outputs.append(
            output := GuardedOutput(slot.name, expected[slot.name], dtype, spec.view, copies)
        )
        if slot.flag or not slot.optional:
            returned.append(output)
        if slot.dtype_option:
            dtype_options[slot.dtype_option] = dtype
        if slot.in_place and slot.name == case.in_place:
            in_place[slot.in_place] = output
            output.copies.copy_(inputs[slot.in_place])
    return BuiltCase(
        name=case.function.__name__,
        function=case.function,
        inputs=inputs,
        outputs=outputs,
        returned=returned,
        dtype_options=dtype_options,
        in_place=in_place,
        options=case.options,
    )
