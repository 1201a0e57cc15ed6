"""A GEMM whose A has unaligned rows, as a batch of the classes of rows that are aligned alike."""

from ..core.dispatch import Dispatcher
from ..core.problem import Group
from ..core.skew import UNIT, can_skew, row_classes
from .gemm_call import Call, Matrix, Request
from .gemm_operands import Operand

MAX_PITCH_BYTES = 2**28
"""So that a row of each class stays within a tensor map's coordinates."""


def count_classes(
    dispatcher: Dispatcher, call: Call, request: Request, a: Operand, b: Operand
) -> int:
    """1 unless A can be read in place, for which B's rows must lie along N.

    To turn B takes a copy, which pays if B is small beside A, or needs one anyway.
    """
    if a.addressable or call.batch != 1 or call.fused or call.groups or call.scales:
        return 1
    has_rows = a.k_major and a.step_bytes == 2 and 0 < 2 * call.k <= a.pitch_bytes < MAX_PITCH_BYTES
    if not (has_rows and call.a.aligned and can_skew(dispatcher.gpu.arch)) or request.invariant:
        return 1
    if b.k_major:
        is_baked = not request.config or dispatcher.find(Group(call.dtype, "nn"), request.config)
        if not is_baked or (b.addressable and 4 * call.n > call.m):
            return 1
    return row_classes(call.m, a.pitch_bytes // 2)


def in_classes(call: Call, a: Operand, classes: int) -> tuple[Call, Operand]:
    """One tensor map serves all the classes: its row is one row of each."""
    rows, pitch = call.m // classes, a.pitch_bytes // 2

    def dealt(x: Matrix) -> Matrix:
        return x._replace(batch=x.row, row=classes * x.row)

    sizes = {"m": rows, "k": call.k + UNIT - UNIT // classes, "batch": classes}
    return call._replace(out=dealt(call.out), c=dealt(call.c), **sizes), a._replace(  # type: ignore[arg-type]
        inner=(classes - 1) * pitch + call.k,
        outer=rows,
        pitch_bytes=classes * a.pitch_bytes,
        addressable=True,
        skew=(pitch, call.k),
    )
