"""Running a pass over a half: as one native call, or for a tracer as one operator."""

import functools
import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ...ops.checkpointing import Product, counts_as, matrix_product
from ...ops.flops import add_formula
from ...ops.memory import materialised
from ...ops.packed.formats import shape_of
from ...ops.registration import Operator
from ...ops.routing import direct, no_autocast
from ...runtime.chain import Chain, Steps
from ...runtime.launch import Arguments, run
from . import after_attention, before_attention
from .context import GRADIENT, Context
from .kernels import Kernels, ShapesOnly
from .spec import BACKWARD, END, GATE_UP, QKV, START, Pass

AS_ROWS = frozenset(
    ("h", "attended", *(GRADIENT + x for x in ("residual", "out", "middle", "normed", "logits")))
)
"""These must be contiguous."""

pass_from_text = functools.lru_cache(maxsize=1024)(Pass.from_text)


def build(kernels: Kernels, call: Pass, tensors: Arguments) -> dict[str, Tensor]:
    context = Context(kernels, call, tensors)
    half = before_attention if call.half.is_first else after_attention
    steps = {BACKWARD: half.backward, END: after_attention.end}
    steps.get(call.kind, half.forward)(context)
    return context.results


def chained(steps: Steps, tensors: Arguments, call: Pass) -> dict[str, Tensor]:
    with no_autocast():
        return build(Kernels(steps, getattr(torch, call.half.dtype)), call, tensors)


CHAIN = Chain(chained)


def named(call: Pass, tensors: Sequence[Tensor]) -> Arguments:
    arguments = dict(zip(call.names, tensors, strict=True))
    for name in AS_ROWS.intersection(arguments):
        arguments[name] = arguments[name].contiguous()
    return arguments


def launch(call: Pass, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    results = run(CHAIN, named(call, tensors), call)
    for name in call.names:
        del results[name]
    results.pop("scratch", None)
    return results


def shapes(call: Pass, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return build(ShapesOnly(getattr(torch, call.half.dtype)), call, named(call, tensors))


def run_pass(call: Pass, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """Its outputs and what it saves, or its gradients, by name. It records no gradient."""
    if direct(*tensors):
        return launch(call, tensors)
    if only_sets_default_device():  # which says nothing to a pass, whose inputs have a device
        with torch._C.DisableTorchFunction():
            return run_pass(call, tensors)
    if call.kind == END:
        return {"out": END_OPERATOR(list(tensors), call.to_text())}
    return dict(zip(shapes(call, tensors), OPERATOR(list(tensors), call.to_text()), strict=True))


def only_sets_default_device() -> bool:
    if not torch._C._is_torch_function_mode_enabled():
        return False
    return all(type(mode) is DeviceContext for mode in _get_current_function_mode_stack())


def real(tensors: list[Tensor], text: str) -> list[Tensor]:
    call = pass_from_text(text)
    tensors = [materialised(name, x, False) for name, x in zip(call.names, tensors, strict=True)]
    return list(launch(call, tensors).values())


def fake(tensors: list[Tensor], text: str) -> list[Tensor]:
    results = shapes(pass_from_text(text), tensors).values()
    return [tensors[0].new_empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in results]


def products(given: dict[str, Any]) -> list[Product]:
    """Those of the half's linear layers, as PyTorch would run them."""
    tensors = dict(zip(pass_from_text(given["call"]).names, given["tensors"], strict=True))
    rows = tuple(tensors["h"].shape[:-1])
    return [
        matrix_product(
            (*rows, shape_of(x)[1]), tuple(shape_of(x))[::-1], x.dtype, f"{layer}.bias" in tensors
        )
        for layer in (*QKV, "o", "router", *GATE_UP, "down")
        if (x := tensors.get(f"{layer}.weight")) is not None
    ]


def own_products(given: dict[str, Any]) -> list[Product]:
    """Of those, the ones that this part of a forward pass computes."""
    call, every = pass_from_text(given["call"]), products(given)
    last = len(every) - (not call.half.norm("down_norm"))
    return {START: every[:last], END: every[last:]}.get(call.kind, every)


def count_flops(given: dict[str, Any]) -> int:
    """Without the adapters. A backward pass counts as if every gradient were wanted."""
    passes = 2 if pass_from_text(given["call"]).kind == BACKWARD else 1
    depths: Any = ((x.result, x.arguments[-1][0]) for x in own_products(given))
    return passes * sum(2 * math.prod(result) * depth for result, depth in depths)


def declare(schema: str, returned: Callable[[list[Tensor]], Any]) -> Operator:
    operator = Operator(schema)
    operator.implement("CompositeExplicitAutograd", lambda *arguments: returned(real(*arguments)))
    operator.implement("Meta", lambda *arguments: returned(fake(*arguments)))
    counts_as(operator, own_products)
    add_formula(operator.overload, count_flops)
    return operator


OPERATOR = declare("half_layer_pass(Tensor[] tensors, str call) -> Tensor[]", list)
END_OPERATOR = declare("half_layer_end(Tensor[] tensors, str call) -> Tensor", itemgetter(0))
"""Between two checkpoints the compiler keeps an operator's result only if it has no other. It would
otherwise recompute all the layers at once."""
