"""The launch that writes a 4-bit weight's values in 16 bits."""

import math
from collections.abc import Mapping
from typing import Any

from ...core.rounding import ceil_div
from ...packs.pack import Pack
from ..launch import Launch, fast_divisor
from ..tensors import Layout, type_name
from .weights import NibbleWeight, stack_values


def plan_unpack(pack: Pack, layouts: Mapping[str, Layout], slots: Mapping[str, int]) -> Launch:
    weight = NibbleWeight(layouts["data"], layouts["scale"])
    kernel = pack.kernels[f"unpack_{weight.format}_{type_name(layouts['out'].dtype)}"]
    *outer, k = weight.shape
    spans = ceil_div(k, kernel.metadata["span"])
    warps = math.prod(outer) * spans
    values: dict[str, Any] = {"k": k, "warps": warps, **weight.groups._asdict()}
    for name, count in ("rows", outer[-1]), ("spans", spans):
        values |= {name: count, f"per_{name}": fast_divisor(count)}
    for name, x in layouts.items():
        values |= stack_values(name, x, len(outer), slots[name])
    return Launch(kernel.name, ceil_div(warps, kernel.threads // 32), 1, values)
