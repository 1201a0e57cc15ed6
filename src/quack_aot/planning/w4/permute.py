"""The launch that puts the columns of an unpacked weight in order."""

import math
from collections.abc import Mapping

from ...core.gpu import Gpu
from ...core.rounding import ceil_div
from ..launch import Launch, fast_divisor
from ..tensors import Layout
from .weights import outer_strides, stack_values


def plan_permute(gpu: Gpu, layouts: Mapping[str, Layout], slots: Mapping[str, int]) -> Launch:
    values, order = layouts["out"], layouts["order"]
    *experts, rows, k = values.shape
    pairs = ceil_div(rows, 2)
    if k > (most := gpu.block_smem_bytes // 4):
        raise ValueError(f"a weight with permuted groups has {k} inputs; {gpu.name} takes {most}")
    own = {
        **stack_values("out", values, len(experts) + 1, slots["out"]),
        "order": slots["order"],
        "order_expert": sum(outer_strides(order, len(experts))),
        "rows": rows,
        "pairs": pairs,
        "per_pairs": fast_divisor(pairs),
        "k": k,
    }
    return Launch("permute_columns", math.prod(experts) * pairs, 1, own, 4 * k)
