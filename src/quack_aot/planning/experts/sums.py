"""The launches of the sums over a token's choices, and over an expert's rows."""

from typing import Any

from ...core.rounding import ceil_div
from ...core.rows import UNIT
from ..heads.layout import WARP
from ..launch import fast_divisor
from .call import RoutingCall, blocks_for, checked_count

FEW_CHOICES = 4
"""With no more, a thread takes two units, to keep as many loads in flight."""
STREAMS = True
GROUP_LANES_LOG2 = 3
"""A block of `group_sums` takes only 128 bytes of a row, so one large group still fills a GPU."""


def is_wide(call: RoutingCall, *others: str) -> bool:
    return call.has_units("y", *others) and not call.tensors["y"].is_fp32


def plan_sum_choices(call: RoutingCall, _: Any) -> None:
    (tokens, k), (y_rows, width) = call.shape("rows"), call.shape("y")
    form = "general" if not is_wide(call, "plus") else "few" if k <= FEW_CHOICES else "wide"
    kernel = call.kernel(f"sum_choices_{form}")
    pieces = ceil_div(width, WARP * kernel.metadata["columns"])
    values = {
        "per_pieces": fast_divisor(max(pieces, 1)),
        "pieces": pieces,
        "token_count": tokens,
        "k": k,
        "y_rows": checked_count(y_rows),
        "width": checked_count(width),
        "streams": STREAMS,
    }
    call.launch(kernel, blocks_for(tokens * pieces, kernel), values)


def plan_choice_gradients(call: RoutingCall, _: Any) -> None:
    kernel, (tokens, k) = call.kernel("choice_gradients"), call.shape("rows")
    choices = checked_count(tokens * k)
    experts, width = call.shape("bias") if "bias" in call.tensors else (0, 0)
    values = {
        "per_k": fast_divisor(max(k, 1)),
        "k": k,
        "choices": choices,
        "row_count": checked_count(call.shape("row_sums")[0]),
        "experts": checked_count(experts),
        "width": checked_count(width),
        "wide": call.has_units("dout", "bias"),
    }
    call.launch(kernel, blocks_for(choices if width else ceil_div(choices, WARP), kernel), values)


def plan_group_sums(call: RoutingCall, _: Any) -> None:
    (experts, width), y_rows, wide = call.shape("out"), call.shape("y")[0], is_wide(call)
    pieces = ceil_div(checked_count(width), (UNIT if wide else 1) << GROUP_LANES_LOG2)
    values = {
        "per_pieces": fast_divisor(max(pieces, 1)),
        "pieces": pieces,
        "lanes_log2": GROUP_LANES_LOG2,
        "row_count": checked_count(call.shape("tokens")[0] if "tokens" in call.tensors else y_rows),
        "y_rows": checked_count(y_rows),
        "width": width,
    }
    kernel = call.kernel(f"group_sums_{'wide' if wide else 'general'}")
    call.launch(kernel, checked_count(experts * pieces), values)
