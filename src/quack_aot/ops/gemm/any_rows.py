"""Checking and normalising a GEMM once, for any number of A's rows.

The commonest new call is a known one on another number of tokens. If no other tensor has those
rows, neither step tells one M above 1 from another. So both run on 2 rows, and are kept.
"""

import functools
from typing import Any

from ...core.epilogue import Epilogue
from ...core.formats import DENSE, Form
from ...planning.gemm.call import MAX_SIZE, GemmCall
from ...planning.gemm.normalise import CheckedGemm, normalise
from ...planning.tensors import Layout
from .checks import Layouts, Options, check_call

ALLOWED = frozenset(("A", "B", "B_up", "bias", "alpha", "beta"))
"""A, and the tensors that all its rows share."""


def check_and_normalise(
    epilogue: Epilogue, form: Form, layouts: Layouts, options: Options, scalars: tuple[str, ...]
) -> tuple[CheckedGemm, GemmCall]:
    """As `check_call`, and then `normalise`."""
    a = layouts["A"]
    is_plain = form is DENSE and layouts.keys() <= ALLOWED
    if is_plain and len(a.shape) == len(layouts["B"].shape) == 2 and 1 < a.shape[0] <= MAX_SIZE:
        tensors = {**layouts, "A": with_rows(a, 2)}.items()
        if known := on_two_rows(epilogue, scalars, tuple(options.items()), *tensors):
            (checked, call), m = known, a.shape[0]
            allocated = {name: with_rows(x, m) for name, x in checked.allocated.items()}
            resized = CheckedGemm((m, call.n), layouts, allocated, checked.signature)
            return resized, GemmCall(m, *call[1:])
    checked = check_call(epilogue, form, layouts, options, scalars)
    return checked, normalise(checked, may_transpose=options.get("config") is None)


@functools.lru_cache(maxsize=1024)
def on_two_rows(
    epilogue: Epilogue,
    scalars: tuple[str, ...],
    option_items: tuple[tuple[str, Any], ...],
    *tensors: tuple[str, Layout],
) -> tuple[CheckedGemm, GemmCall] | None:
    """None for a wrong call, whose error must name its own sizes."""
    try:
        checked = check_call(epilogue, DENSE, dict(tensors), dict(option_items), scalars)
    except (TypeError, ValueError):
        return None
    return checked, normalise(checked)


def with_rows(x: Layout, rows: int) -> Layout:
    shape, strides, dtype, device, misalignment = x
    _, *others = shape
    return Layout((rows, *others), strides, dtype, device, misalignment)
