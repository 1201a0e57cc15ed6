"""What a GEMM case must give: PyTorch's product in float64, and the epilogue's definition."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..core.activations import GATED
from ..core.epilogue import Epilogue, Kind
from ..core.epilogues import BETA, colvec_dact
from ..core.formats import HALF, OperandFormat
from ..ops.gemm.definition import Activation, evaluate
from .checks import SUM_ERROR, Expected
from .gemm_case import GemmCase

FUNCTION_ERROR = 4e-6
"""Of an activation in fp32, for each unit of its inputs' sizes."""
CHUNK_ELEMENTS = 2**27


@dataclass(frozen=True)
class InexactActivation(Activation):
    """An activation that notes the error which a kernel may make in each of its results."""

    slacks: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def slack(self, x: Tensor) -> Tensor:
        size = 1 + x.abs()
        return FUNCTION_ERROR * (size[..., ::2] * size[..., 1::2] if self.name in GATED else size)

    def __call__(self, x: Tensor) -> Tensor:
        # Detached to make it another object: with no activation, the result would be x itself.
        result = Activation(self.name, self.limit)(x).detach()
        self.slacks.append((result, self.slack(x)))
        return result

    def backward(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        dx, result = Activation(self.name, self.limit).backward(x, grad)
        slack = self.slack(x)
        wider = slack * (1 + grad.abs())
        wider = interleaved(wider, wider) if self.name in GATED else wider
        self.slacks.extend([(dx, wider), (result, slack)])
        return dx, result


@dataclass(frozen=True)
class ActivationError(InexactActivation):
    """Backward, it gives those errors in place of the results."""

    def backward(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        return self.slack(x), self.slack(x)


def interleaved(gate: Tensor, up: Tensor) -> Tensor:
    return torch.stack((gate, up), -1).flatten(-2)


def as_halves(x: Tensor) -> Tensor:
    return torch.cat((x[..., ::2], x[..., 1::2]), -1)


def decoded(x: Tensor, scale: Tensor | None, stored: OperandFormat) -> Tensor:
    if stored is HALF:
        return x
    scale = None if scale is None else scale.float()
    if scale is not None and scale.dim() and stored.scale_block:
        for dim in (-2, -1):
            if scale.shape[dim] not in (1, x.shape[dim]):
                scale = scale.repeat_interleave(stored.scale_block, dim)
                scale = scale.narrow(dim, 0, x.shape[dim])
    return stored.decode(x, scale)


def gathered(x: Tensor, index: Tensor) -> Tensor:
    """The rows x[index], with zeros for an index that is out of range."""
    inside = (index >= 0) & (index < len(x))
    return torch.where(inside[:, None], x.index_select(0, index * inside), 0)


def exact_product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """a @ b in float64, rounded once. For a smaller type it goes in chunks, to save memory."""
    wide = b.double()
    if dtype == torch.float64:
        return a.double() @ wide
    if not a.numel():
        return (a.double() @ wide).to(dtype)
    largest = max(a.numel(), a[..., 0].numel() * b.shape[-1])
    rows = max(1, CHUNK_ELEMENTS * a.shape[-2] // largest)
    return torch.cat([(part.double() @ wide).to(dtype) for part in a.split(rows, -2)], -2)


def sums_of(case: GemmCase, given: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
    """A @ B, with NaN for a row in no group."""
    form, along_k = case.variant.operands, case.variant.varlen == "k"
    a = decoded(given["A"], given.get("scale_a"), form.a)
    b = decoded(given["B"], given.get("scale_b"), form.b)
    if case.b_up:
        b = interleaved(b, decoded(given["B_up"], given.get("scale_up"), form.b))
    if case.groups is None:
        return exact_product(a, b, dtype)
    if case.groups.gather:
        a = gathered(a.mT, given["A_idx"]).mT if along_k else gathered(a, given["A_idx"])
    sums = a.new_full((*case.entries("k"), case.m, case.n), math.nan, dtype=dtype)
    for group, (start, end) in enumerate(itertools.pairwise(case.groups.offsets)):
        if along_k:
            sums[group] = exact_product(a[:, start:end], b[start:end], dtype)
        elif start < end:
            sums[start:end] = exact_product(a[start:end], b[group] if b.dim() == 3 else b, dtype)
    return sums


def as_defined(case: GemmCase, given: Mapping[str, Any]) -> tuple[Epilogue, dict[str, Any]]:
    """The epilogue and its inputs for `evaluate`, which knows neither halves nor groups."""
    epilogue, values = case.variant.fusion, dict(given)
    for slot in epilogue.inputs:
        if not isinstance(x := values.get(slot.name), Tensor):
            continue
        if slot.halves in case.concat_layout:
            x = values[slot.name] = interleaved(*x.tensor_split(2, -1))
        if slot.kind is Kind.ROW_VECTOR and x.dim() == 2 and case.variant.varlen == "m":
            # A vector for each group becomes a tile, in which each row has its group's.
            starts = given["cu_seqlens_m"][1:-1]
            values[slot.name] = x[(torch.arange(case.m, device=x.device)[:, None] >= starts).sum(1)]
            slots = (replace(y, kind=Kind.TILE) if y is slot else y for y in epilogue.inputs)
            epilogue = replace(epilogue, inputs=tuple(slots))
    return epilogue, values


def expected_outputs(
    case: GemmCase,
    given: Mapping[str, Any],
    dtype: torch.dtype = torch.float64,
    exact_activation: bool = False,
) -> dict[str, Expected]:
    """By name, for these arguments. Only an activation's results and reductions have slack."""
    epilogue, sums = case.variant.fusion, sums_of(case, given, dtype)
    if case.variant.epilogue is None and case.inputs.keys() <= {BETA.name}:  # it scales no C
        return {epilogue.sums_output: Expected(sums, None, case.has_blanks)}
    if "B" in case.concat_layout:
        sums = interleaved(*sums.tensor_split(2, -1))
    epilogue, values = as_defined(case, given)
    inexact = InexactActivation(case.activation, case.limit)
    activation = Activation(case.activation, case.limit) if exact_activation else inexact
    results, found = evaluate(epilogue, sums, values, activation), {}
    errors: list[Tensor | None] = [None] * len(results)
    if epilogue.function is colvec_dact:  # its factors multiply the activation's error
        sizes = {x.name: values[x.name].abs() for x in epilogue.inputs if x.name in case.inputs}
        errors = [*evaluate(epilogue, sums.abs(), sizes, ActivationError(case.activation))]
    for output, value, error in zip(epilogue.outputs, results, errors, strict=True):
        if output.name not in case.outputs:
            continue
        slack = next((slack for x, slack in inexact.slacks if x is value), None)
        if output.kind is Kind.COLUMN_VECTOR:
            slack = SUM_ERROR * value.abs() if error is None else error
        elif slack is None and not exact_activation:
            slack = error
        if case.groups and case.has_blanks:
            value[: case.groups.offsets[0]] = value[case.groups.offsets[-1] :] = math.nan
        if output.halves in case.concat_layout:
            value, slack = as_halves(value), None if slack is None else as_halves(slack)
        found[output.name] = Expected(value, slack, case.has_blanks)
    return found
