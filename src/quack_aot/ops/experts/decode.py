"""A layer of experts on a few tokens, as a chain's step: two kernels, and no sort before them.

They read only the chosen experts' weights, each once. `layer_spec.py` has the formula, and the
layer has checked the tensors: x and `plus` are (T, H), and the routing is (T, k).

An FP8 or 4-bit weight has its scales under its name with `_scale`. Nothing else is then quantised.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.decode import ACTIVATIONS
from ...planning.decoding.scales import depth_of
from ...planning.experts import decode as planner
from ...planning.launch import float_bits, slots_for
from ...planning.tensors import Layout
from ...runtime.chain import Steps
from ...runtime.launch import Arguments, Prepared, allocators, device_at
from ..gemm.definition import Activation, interleaved
from ..quantize.definition import weight_values
from .layer_spec import INPUTS, ORDER, WEIGHTS, ExpertOptions

NAMES = *INPUTS, *planner.SCALES.values()


def is_decoding(steps: Steps, tensors: Mapping[str, Tensor]) -> bool:
    """Whether `decode_experts` should serve a call. It asks only the tensors' layouts.

    Inside `batch_invariant()` it never does, as the number of tokens would then decide the bits.
    """
    if steps.invariant or (device := device_at(steps.place, "x")) is None:
        return False
    if any(name + ORDER in tensors for name in WEIGHTS):
        return False
    layouts = {name: steps.layout(tensors[name]) for name in NAMES if name in tensors}
    copies_weights = set(planner.needing_copies(layouts)) & set(WEIGHTS)
    return planner.fits(device.dispatcher, layouts) and not copies_weights


def decode_experts(
    steps: Steps, tensors: Mapping[str, Tensor], options: ExpertOptions, store_preact: bool = False
) -> dict[str, Tensor]:
    """`out`, and if asked `preact`, which changes no bit of `out`.

    That has gate and up interleaved, and a row for each choice where `order_by_expert` puts it.
    Rows in no group are not written.
    """
    inputs = {name: tensors[name] for name in NAMES if name in tensors}
    found = steps.run(DECODE, inputs, DecodeOptions(options, store_preact))
    return {name: found[name] for name in ("out", "preact") if name in found}


class DecodeOptions(NamedTuple):
    layer: ExpertOptions
    store_preact: bool = False


class Decode:
    scalars: tuple[str, ...] = ()

    def prepare(
        self, layouts: dict[str, Layout], options: DecodeOptions, invariant: bool
    ) -> Prepared:
        x, layer, width = layouts["x"], options.layer, depth_of(layouts["weight2"])
        choices = math.prod(layouts["top_k_index"].shape)
        results = {"out": Layout.dense(x.shape, layouts.get("plus", x).dtype, x.device)}
        if options.store_preact:
            shape = choices, width * (1 + layer.is_gated)
            results["preact"] = Layout.dense(shape, x.dtype, x.device)
        prepared = Prepared(allocators=allocators(results))
        if (device := device_at(x.device, "x")) is None:
            prepared.definition = functools.partial(define, layer)
            return prepared
        if not planner.can_run(device.dispatcher, layouts):
            found = f"{choices} choices among weights of {tuple(layouts['weight2'].shape)}"
            raise ValueError(f"{device.gpu.name} has no decode kernel for {found}")
        if copies := planner.needing_copies(layouts):
            return Prepared(copies=copies)
        slots = slots_for(layouts | results)
        call = planner.DecodeCall(device.dispatcher, layouts | results, slots)
        epilogue = {
            "activation": ACTIVATIONS.index(layer.activation),
            "alpha": float_bits(layer.alpha),
            "limit": float_bits(layer.limit or math.inf),
        }
        up = planner.up_launch(call, layer.concat_layout, epilogue)
        scratch_bytes = choices * width * x.dtype.itemsize
        prepared.bind(device, [up, planner.down_launch(call)], scratch_bytes, slots)
        return prepared


DECODE = Decode()


def define(options: ExpertOptions, arguments: Arguments) -> None:
    """In fp32, but for the activation's results, which are rounded as the kernels round them."""
    x, index, weight2 = arguments["x"], arguments["top_k_index"], arguments["weight2"]
    if x.is_meta:
        return
    total, start = torch.zeros_like(x, dtype=torch.float32), 0
    for expert in index[(index >= 0) & (index < len(weight2))].unique().tolist():
        tokens, places = torch.where(index == expert)
        preact = preact_of(x[tokens], arguments, expert, options)
        if "preact" in arguments:
            arguments["preact"][start : start + len(tokens)] = preact
        start += len(tokens)
        postact = Activation(options.activation, options.limit)(preact).to(x.dtype)
        y = postact.float() @ matrix_of(arguments, "weight2", expert).T
        if "bias2" in arguments:
            y += arguments["bias2"][expert]
        scales = arguments["top_k_weights"][tokens, places, None]
        total.index_put_((tokens,), scales * y, accumulate=True)
    arguments["out"].copy_(total + arguments.get("plus", 0))


def matrix_of(tensors: Arguments, name: str, expert: int) -> Tensor:
    scale = tensors.get(planner.SCALES[name])
    return weight_values(
        tensors[name][expert], None if scale is None else scale[expert % len(scale)]
    )


def preact_of(x: Tensor, tensors: Arguments, expert: int, options: ExpertOptions) -> Tensor:
    names = (name for name in ("weight1", "weight_up") if name in tensors)
    products = [x.float() @ matrix_of(tensors, name, expert).T for name in names]
    preact = options.alpha * interleaved(products, options.concat_layout)
    if "bias1" in tensors:
        halves = options.concat_layout or "weight_up" in tensors
        preact += interleaved([tensors["bias1"][expert]], halves)
    return preact
