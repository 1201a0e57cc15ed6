"""From a checked call's tensors to a `GemmCall`, in the cheapest equivalent form."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...core.epilogue import Epilogue, Kind, Output, Slot
from ...core.formats import Form
from ..tensors import Layout
from .call import ABSENT, MAX_SIZE, GemmCall, Matrix, Scalar
from .groups import count_groups, groups_of
from .scales import scales_of


class Signature(NamedTuple):
    """What follows from a call's options and its tensors' names and dtypes, whatever the sizes."""

    epilogue: Epilogue
    form: Form
    dtype: str
    given: Sequence[Slot]
    """The epilogue's tensors that the caller passes."""
    allocated: Sequence[tuple[Output, Any]]
    """The outputs that the caller wants and did not pass, with their dtypes."""
    scalars: Mapping[str, Scalar]
    """Those that each call passes, as a float or as a tensor, by their `Slot.param`."""
    slots: Mapping[str, int]
    """The launcher's, for all of those."""
    activation: str | None
    limit: float | None
    concat_layout: Sequence[str]


class CheckedGemm(NamedTuple):
    """A call that has passed its checks. Tensors go by the names of the function's arguments."""

    shape: tuple[int, ...]
    """Of the sums: (M, N) or (L, M, N)."""
    given: Mapping[str, Layout]
    allocated: Mapping[str, Layout]
    signature: Signature


def normalise(checked: CheckedGemm, may_transpose: bool = True) -> GemmCall:
    """`may_transpose` allows another layout, for which a caller's config may not be baked."""
    signature, layouts = checked.signature, {**checked.given, **checked.allocated}
    epilogue, form, slots = signature.epilogue, signature.form, signature.slots
    batch, m, n = (1, *checked.shape)[-3:]
    b, b_up = matrix(slots["B"], layouts["B"]).transposed(), ABSENT
    if "B_up" in layouts:
        b_up = matrix(slots["B_up"], layouts["B_up"]).transposed()
    elif epilogue.gated_weight:
        b, b_up = gate_and_up(b, n // 2, "B" in signature.concat_layout)

    tensors, halves = {}, []
    for x in epilogue.slots:
        if x.name in layouts and x.param not in signature.scalars:
            tensors[x.param] = matrix(slots[x.name], layouts[x.name], x.kind)
            if x.halves in signature.concat_layout:
                halves.append(x.param)
    call = GemmCall(
        m=m,
        n=n,
        k=layouts["B"].shape[-2],
        batch=count_groups(layouts) if form.grouped else batch,
        dtype=signature.dtype,
        a=matrix(slots["A"], layouts["A"]),
        b=b,
        tensors=tensors,
        scalars=signature.scalars,
        epilogue=epilogue,
        form=form,
        b_up=b_up,
        activation=signature.activation,
        limit=signature.limit or math.inf,
        halves=halves,
        groups=groups_of(layouts, slots, blank_row_bytes(checked)) if form.grouped else None,
        scales=scales_of(form, layouts, slots) if form.is_scaled else None,
    )
    if call.groups or call.scales:
        return call
    call = stack_rows(call) if batch > 1 else call
    return transpose_for_output(call) if may_transpose and not call.is_fused else call


def blank_row_bytes(checked: CheckedGemm) -> dict[str, int]:
    return {
        x.param: checked.allocated[x.name].shape[-1] * dtype.itemsize
        for x, dtype in checked.signature.allocated
    }


def matrix(address: int, x: Layout, kind: Kind = Kind.TILE) -> Matrix:
    """A vector is a matrix with a stride of 0 along the dimension that it lacks."""
    size, shape, strides = x.dtype.itemsize, x.shape, x.strides
    outer = size * strides[0] if len(shape) == 3 and shape[0] > 1 else 0
    middle = size * strides[-2] if len(shape) > 1 and shape[-2] > 1 else 0
    inner = size * strides[-1] if shape[-1] > 1 else 0
    if kind is Kind.TILE:
        return Matrix(address, outer, middle, inner, size == 4, not x.misalignment)
    row, col = (0, inner) if kind is Kind.ROW_VECTOR else (inner, 0)
    return Matrix(address, middle, row, col, size == 4, not x.misalignment)


def gate_and_up(b: Matrix, rows: int, concatenated: bool) -> tuple[Matrix, Matrix]:
    """One weight as two, of `rows` rows each."""
    offset, pitch = (rows * b.row, b.row) if concatenated else (b.row, 2 * b.row)
    gate = b._replace(row=pitch if rows > 1 else 0)
    return gate, gate._replace(address=b.address + offset, aligned=b.aligned and offset % 16 == 0)


def stack_rows(call: GemmCall) -> GemmCall:
    """A batch that shares B as one tall matrix, if its strides allow, so that B is read once."""
    if call.b.batch:
        return call
    along_n = [x.param for x in call.epilogue.slots if x.kind is Kind.ROW_VECTOR]
    tall = {param: x for param, x in call.tensors.items() if param not in along_n}
    is_shared = not any(x.batch for x in (*call.weights, *map(call.tensor, along_n)))
    is_even = call.m == 1 or all(x.batch == call.m * x.row for x in (call.a, *tall.values()))
    if not (is_shared and is_even and call.a.batch and call.m * call.batch <= MAX_SIZE):
        return call

    def stacked(x: Matrix) -> Matrix:
        return x._replace(batch=0, row=x.batch // call.m)

    tensors = {**call.tensors, **{param: stacked(x) for param, x in tall.items()}}
    return call._replace(m=call.m * call.batch, batch=1, a=stacked(call.a), tensors=tensors)


def transpose_for_output(call: GemmCall) -> GemmCall:
    """A column-major output is the row-major output of the transposed product."""
    transposes = call.tensor("out").is_column_major and "bias" not in call.tensors
    return call.transposed() if transposes else call
