"""The launches that order choices by expert."""

from ...core.rounding import ceil_div
from ...core.routing import ORDER_RESERVED_BYTES
from ..heads.layout import WARP
from ..launch import SCRATCH, fast_divisor
from .call import RoutingCall

ONE_BLOCK_CHOICES = 2048
"""Up to so many, one block in one launch is quicker than several in two."""
BLOCK_CHOICES = 1024
MOST_BLOCKS = 128
MOST_COUNTS = 2**18
"""Each block reads the counts of all blocks, so with many experts there are fewer blocks."""


def plan_order(call: RoutingCall, experts: int) -> None:
    kernel, (tokens, k) = call.kernel("order"), call.shape("index")
    choices, buckets, reserved = tokens * k, experts + 1, ORDER_RESERVED_BYTES
    blocks = min(ceil_div(choices, BLOCK_CHOICES), MOST_BLOCKS, MOST_COUNTS // buckets)
    blocks = blocks if choices > ONE_BLOCK_CHOICES else 1
    warps = min(kernel.threads // WARP, (kernel.smem_bytes - reserved) // (4 * buckets))
    run = WARP * max(1, ceil_div(choices, blocks * warps * WARP))
    blocks = max(1, ceil_div(choices, run * warps))
    values = {
        "counts": SCRATCH if blocks > 1 else 0,
        "per_k": fast_divisor(max(k, 1)),
        "k": k,
        "choices": choices,
        "experts": experts,
        "bucket_bits": experts.bit_length(),
        "blocks": blocks,
        "warps": warps,
        "run": run,
    }
    call.scratch_bytes = 4 * blocks * buckets * (blocks > 1)
    for places in (False, True) if blocks > 1 else (True,):
        call.launch(kernel, blocks, values | {"places": places}, reserved + 4 * warps * buckets)
