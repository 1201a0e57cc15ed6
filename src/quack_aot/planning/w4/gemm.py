"""The launch of a GEMM on 4-bit weights. `generator/spaces/w4.py` defines each parameter."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...core.config import GemmConfig
from ...core.gpu import Gpu
from ...core.nibbles import MAX_WEIGHTS
from ...core.problem import GemmProblem
from ...core.rounding import ceil_div
from ...dispatch.dispatcher import Choice
from ..launch import UNUSED_MAP, Launch, fast_divisor, float_bits, tensor_map
from ..tensors import Layout, type_name
from .weights import NibbleWeight, outer_strides, stack_values

PREFETCH_BYTES = 3 * 2**20
"""Of the weights, drawn into the L2 while the previous kernel ends."""
LEAD_BYTES, LEAD_SHARE = 7 * 2**20, 1 / 3
"""The most that is left to load when the next kernel starts. Sooner, its blocks fall unevenly."""


class W4Options(NamedTuple):
    activation: str | None = None
    """A gated one, of the first weight's product and the second's."""
    limit: float | None = None
    config: GemmConfig | None = None


class W4Call(NamedTuple):
    """Its tensors are `x`, any `offsets`, and under an activation `post`. Weight i is `data<i>` and
    `scale<i>`, and may have a `bias<i>`, a `c<i>` and an `out<i>`, of its own columns. Those
    of the last two kinds are parts of one matrix each."""

    layouts: Mapping[str, Layout]
    options: W4Options

    @property
    def weights(self) -> list[NibbleWeight]:
        found = (i for i in range(MAX_WEIGHTS) if f"data{i}" in self.layouts)
        return [NibbleWeight(self.layouts[f"data{i}"], self.layouts[f"scale{i}"]) for i in found]

    @property
    def problem(self) -> GemmProblem:
        weights, x = self.weights, self.layouts["x"]
        *experts, _, k = weights[0].shape
        n, form = sum(y.shape[-2] for y in weights), f"w4_{weights[0].format}"
        form += "_grouped" * bool(experts)
        return GemmProblem(x.shape[0], n, k, math.prod(experts), type_name(x.dtype), form=form)


def parts_of(gpu: Gpu, config: GemmConfig, k: int) -> int:
    """K is cut as the config asks, within its length and one cluster."""
    most = min(config.split_k, ceil_div(k, config.tile_k or 1))
    return max(x for x in gpu.cluster_sizes if x <= max(1, most))


def plan_w4(gpu: Gpu, choice: Choice, call: W4Call, slots: Mapping[str, int]) -> Launch:
    kernel, config, problem, weights = choice.kernel, choice.config, call.problem, call.weights
    m, k, rows, tokens, depth = problem.m, problem.k, config.tile_m, config.tile_n, config.tile_k
    counts = [ceil_div(x.shape[-2], rows) for x in weights]
    *starts, weight_tiles = itertools.accumulate(counts, initial=0)
    if call.options.activation:
        starts, weight_tiles = [], ceil_div(weights[0].shape[-2], rows // 2)
    token_tiles = ceil_div(m, tokens)
    if problem.variant.varlen:  # the most that any offsets make
        token_tiles = min(m, (m + problem.batch * (tokens - 1)) // tokens)
    steps, parts = ceil_div(k, depth), parts_of(gpu, config, k)
    resident = gpu.resident(gpu.occupancy(kernel.blocks_per_sm, kernel.smem_bytes), parts)
    step_bytes = min(weight_tiles, resident) * parts * rows * depth // 2

    # Boxes that lie mostly out of bounds are slow. The rows left stale reach no output.
    panel, height, (pitch,) = kernel.metadata["panel"], min(m, tokens), pitches(call.layouts["x"])
    values: dict[str, Any] = {
        "x": tensor_map(slots["x"], (k, m, 1), (pitch, pitch), (panel, height), 2 * panel),
        "m": m,
        "weight_tiles": weight_tiles,
        "per_weight_tiles": fast_divisor(weight_tiles),
        "parts": parts,
        "part_steps": steps // parts,
        "longer_parts": steps % parts,
        "groups": weights[0].scale.shape[len(weights[0].shape) - 1],
        **weights[0].groups._asdict(),
        "stage_bytes": depth * (2 * height + rows // 2),
        "prefetch_steps": round(PREFETCH_BYTES / step_bytes),
        "lead_steps": round(min(LEAD_BYTES / step_bytes, LEAD_SHARE * steps / parts)),
        "offsets": slots.get("offsets", 0),
        "experts": problem.batch,
        "activation": kernel.metadata["activations"].index(call.options.activation),
        "limit": float_bits(float("inf") if call.options.limit is None else call.options.limit),
        "post": slots.get("post", 0),
        **matrix_values("post", call.layouts.get("post")),
        **matrix_values("c", call.layouts.get("c0")),
        **matrix_values("out", call.layouts.get("out0")),
    }
    for i in range(MAX_WEIGHTS):
        first_tile = starts[i] if i < len(starts) else weight_tiles
        values |= weight_values(call, config, slots, i) | {f"weight{i}_first_tile": first_tile}
    return Launch(kernel.name, token_tiles * weight_tiles * parts, parts, values)


def pitches(x: Layout) -> list[int]:
    """In bytes, of all but the last dimension. A tensor map takes none of 0."""
    return [
        stride or x.shape[-1] * x.dtype.itemsize for stride in outer_strides(x, len(x.shape) - 1)
    ]


def matrix_values(name: str, x: Layout | None) -> dict[str, int]:
    size, (row, col) = (x.dtype.itemsize, x.strides) if x else (0, (0, 0))
    return {f"{name}_row": row * size, f"{name}_col": col * size, f"{name}_fp32": size == 4}


def weight_values(
    call: W4Call, config: GemmConfig, slots: Mapping[str, int], number: int
) -> dict[str, Any]:
    """Those of an absent weight are zeros."""
    data, scale, bias = (call.layouts.get(f"{x}{number}") for x in ("data", "scale", "bias"))
    name, outer = f"weight{number}", len(data.shape) - 1 if data else 0
    values: dict[str, Any] = {name: UNUSED_MAP, f"{name}_rows": 0}
    if data:
        *experts, rows, size = data.shape
        assert config.tile_k is not None
        box, strides = (config.tile_k // 4, config.tile_m // 2), pitches(data)
        sizes = size // 2, rows, experts[0] if experts else 1
        source = slots[f"data{number}"], sizes, (strides[-1], strides[0])
        values = {name: tensor_map(*source, box, 2 * box[0]), f"{name}_rows": rows}
    values |= stack_values(f"{name}_scale", scale, outer, slots.get(f"scale{number}", 0))
    values |= stack_values(f"{name}_bias", bias, outer, slots.get(f"bias{number}", 0))
    values[f"{name}_bias_fp32"] = bool(bias and bias.dtype.itemsize == 4)
    for x in "c", "out":
        values[f"{name}_{x}"] = slots.get(f"{x}{number}", 0)
        values |= matrix_values(f"{name}_{x}", call.layouts.get(f"{x}{number}"))
    return values
