"""The launches of the sums over a token's choices, and over an expert's rows."""

from typing import Any

from ...core.rounding import ceil_div
from ...packs.pack import Kernel
from ..heads.layout import WARP
from ..launch import fast_divisor
from .call import RoutingCall, blocks_for, checked_count


def form(call: RoutingCall, *others: str) -> str:
    return "wide" if call.has_units("y", *others) and not call.tensors["y"].is_fp32 else "general"


def shared_columns(kernel: Kernel, width: int, y_rows: int) -> dict[str, int]:
    """The arguments of a kernel that cuts the rows of y into pieces."""
    pieces = ceil_div(checked_count(width), kernel.metadata["piece"])
    sizes = {"width": width, "y_rows": checked_count(y_rows)}
    return {"pieces": pieces, "per_pieces": fast_divisor(max(pieces, 1)), **sizes}


def plan_sum_choices(call: RoutingCall, _: Any) -> None:
    (tokens, k), (y_rows, width) = call.shape("rows"), call.shape("y")
    kernel = call.kernel(f"sum_choices_{form(call, 'plus')}")
    values = shared_columns(kernel, width, y_rows) | {"token_count": tokens, "k": k}
    call.launch(kernel, blocks_for(tokens * values["pieces"], kernel), values)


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
    kernel, (y_rows, width) = call.kernel(f"group_sums_{form(call)}"), call.shape("y")
    rows = call.shape("tokens")[0] if "tokens" in call.tensors else y_rows
    values = shared_columns(kernel, width, y_rows) | {"row_count": checked_count(rows)}
    groups = call.shape("out")[0]
    if "offsets" not in call.tensors:
        out, groups = call.tensors["out"], 1
        row = out._replace(layout=out.layout._replace(shape=(1, width), strides=(width, 1)))
        call.tensors = {**call.tensors, "out": row}
    call.launch(kernel, checked_count(groups * values["pieces"]), values)
