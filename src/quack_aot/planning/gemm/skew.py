"""A GEMM whose A has unaligned rows, as a batch of the classes of rows that are aligned alike."""

from ...core.problem import Variant
from ...core.skew import UNIT, can_skew, row_classes
from ...core.tracing import opaque
from ...dispatch.dispatcher import Dispatcher
from .call import GemmCall, Matrix, Request
from .operands import Operand

MAX_PITCH_BYTES = 2**28
"""So that a row of each class stays within a tensor map's coordinates."""


def count_classes(
    dispatcher: Dispatcher, call: GemmCall, request: Request, a: Operand, b: Operand
) -> int:
    """1 unless A can be read in place, for which B's rows must lie along N.

    To turn B takes a copy, which pays if B is small beside A, or needs one anyway.
    """
    if a.addressable or call.batch != 1 or call.is_fused or call.groups or call.scales:
        return 1
    has_rows = a.k_major and a.step_bytes == 2 and 0 < 2 * call.k <= a.pitch_bytes < MAX_PITCH_BYTES
    if not (has_rows and call.a.aligned and can_skew(dispatcher.gpu.arch)) or request.invariant:
        return 1
    if b.k_major:
        is_baked = not request.config or dispatcher.find(Variant(call.dtype, "nn"), request.config)
        if not is_baked or (b.addressable and 4 * call.n > call.m):
            return 1
    return opaque(row_classes, call.m, a.pitch_bytes // 2)


def in_classes(call: GemmCall, a: Operand, classes: int) -> tuple[GemmCall, Operand]:
    """One tensor map serves all the classes: its row is one row of each."""
    rows, pitch = call.m // classes, a.pitch_bytes // 2

    def dealt(x: Matrix) -> Matrix:
        return x._replace(batch=x.row, row=classes * x.row)

    tensors = {param: x if param == "bias" else dealt(x) for param, x in call.tensors.items()}
    batched = call._replace(
        m=rows, k=call.k + UNIT - UNIT // classes, batch=classes, tensors=tensors
    )
    return batched, a._replace(
        inner=(classes - 1) * pitch + call.k,
        outer=rows,
        pitch_bytes=classes * a.pitch_bytes,
        addressable=True,
        skew=(pitch, call.k),
    )
