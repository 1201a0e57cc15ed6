"""The launches that choose each token's experts, and that give its logits their gradient."""

from typing import Any

from ...core.rounding import ceil_div
from ...core.routing import NARROW_WIDTHS, SCORINGS, Routing
from ..heads.layout import WARP
from ..launch import float_bits
from .call import RoutingCall, blocks_for, checked_count


def formula(tokens: int, experts: int, routing: Routing) -> dict[str, Any]:
    """The kernels' `ScoreArgs`."""
    return {
        "token_count": checked_count(tokens),
        "experts": experts,
        "k": routing.top_k,
        "scoring": SCORINGS.index(routing.scoring),
        "renormalise": bool(routing.renormalise),
        "scale": float_bits(routing.scale),
    }


def plan_route(call: RoutingCall, _dtype: Any, _index_dtype: Any, *fields: Any) -> None:
    routing, (tokens, experts) = Routing(*fields), call.shape("logits")
    kernel = call.kernel(f"topk_{next((x for x in NARROW_WIDTHS if experts <= x), 'any')}")
    batch_keys = kernel.metadata["batch"]
    lane_keys = batch_keys * ceil_div(experts, WARP * batch_keys)
    lane_bytes = (
        4 * lane_keys | 16
    )  # an odd number of vectors, so that lanes' loads miss each other
    warp_bytes = WARP * lane_bytes + 16 * ceil_div(routing.top_k, 4)
    warps = min(kernel.threads // WARP, kernel.smem_bytes // warp_bytes)
    is_limited = routing.top_groups < routing.groups
    groups = routing.groups if is_limited else 1
    values = formula(tokens, experts, routing) | {
        "warps": warps,
        "warp_bytes": warp_bytes,
        "lane_bytes": lane_bytes,
        "lane_keys": lane_keys,
        "groups": groups,
        "top_groups": routing.top_groups if is_limited else 1,
        "group_size": experts // groups,
        "group_lanes_log2": (WARP // groups).bit_length() - 1,
    }
    call.launch(kernel, ceil_div(tokens, warps), values, warps * warp_bytes)


def plan_route_backward(
    call: RoutingCall, _: Any, experts: int, scoring: str, renormalise: bool, scale: float
) -> None:
    kernel, (tokens, k) = call.kernel("topk_backward"), call.shape("index")
    values = formula(tokens, experts, Routing(k, scoring, renormalise, scale=scale))
    call.launch(kernel, blocks_for(tokens, kernel), values)
