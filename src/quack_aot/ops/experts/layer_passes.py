"""Running a pass over a layer of experts: as one native call, or for a tracer as one operator."""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ...runtime.chain import Chain
from ...runtime.launch import run
from ..checkpointing import Product, aten, counts_as
from ..flops import add_formula
from ..memory import materialised
from ..packed.formats import shape_of
from ..registration import Operator
from ..routing import direct
from .layer_checks import check_layer
from .layer_spec import (
    BACKWARD,
    BY_TOKEN,
    END,
    FORWARD,
    GRADIENT,
    INNER,
    START,
    WEIGHTS,
    ExpertsPass,
    Sizes,
)
from .layer_steps import chained, gradient_like

Tensors = dict[str, Tensor]
CHAIN = Chain(chained)

pass_from_text = functools.lru_cache(maxsize=1024)(ExpertsPass.from_text)


def run_pass(call: ExpertsPass, tensors: Tensors) -> Tensors:
    """Its `results`, by name. It records no gradient."""
    if direct(*tensors.values()):
        return launch(call, tensors)
    if call.kind == END:
        return {"out": END_OPERATOR(list(tensors.values()), call.to_text())}
    return dict(zip(call.results, OPERATOR(list(tensors.values()), call.to_text()), strict=True))


def launch(call: ExpertsPass, tensors: Tensors) -> Tensors:
    if not tensors["top_k_index"].numel():
        return {name: x.zero_() for name, x in unwritten(call, tensors).items()}
    arguments = {name: x.contiguous() if name in BY_TOKEN else x for name, x in tensors.items()}
    results = run(CHAIN, arguments, call)
    return {name: results[name] for name in call.results}


def unwritten(call: ExpertsPass, tensors: Tensors) -> Tensors:
    """Tensors like a pass's results. Sizes may be symbolic."""
    check_layer(tensors, call.options)
    x, sizes = tensors["x"], Sizes.of(tensors)
    if call.kind == BACKWARD:

        def empty(shape: Any, dtype: torch.dtype) -> Tensor:
            return x.new_empty(shape, dtype=dtype)

        return {y: gradient_like(empty, call, tensors, y[len(GRADIENT) :]) for y in call.results}
    likes = {
        "out": (x.shape, tensors.get("plus", x).dtype),
        "offsets": ((sizes.experts + 1,), torch.int32),
        "tokens": ((sizes.rows,), torch.int32),
        "scales": ((sizes.rows,), torch.float32),
        "rows": ((sizes.tokens, sizes.top_k), torch.int32),
        "preact": ((sizes.rows, sizes.width * (1 + call.options.is_gated)), x.dtype),
        "postact": ((sizes.rows, sizes.width), x.dtype),
    }
    likes |= {"d_preact": likes["preact"], "scaled_postact": likes["postact"]}
    weights = tensors["top_k_weights"]
    likes[GRADIENT + "top_k_weights"] = weights.shape, weights.dtype
    return {name: x.new_empty(likes[name][0], dtype=likes[name][1]) for name in call.results}


def named(given: dict[str, Any]) -> tuple[ExpertsPass, Tensors]:
    """From an operator's arguments."""
    call = pass_from_text(given["call"])
    return call, dict(zip(call.names, given["tensors"], strict=True))


def products(given: dict[str, Any]) -> list[Product]:
    """The grouped GEMMs that PyTorch would run for a forward pass, or for this part of one."""
    call, tensors = named(given)
    sizes, found = Sizes.of(tensors), []
    op = getattr(aten, "_grouped_mm", aten.mm).default  # an older torch runs `mm` for each expert
    first, second = ["weight1", "weight_up"], ["weight2"]
    for name in {START: first, END: second, FORWARD: first + second}.get(call.kind, []):
        if name in tensors:
            experts, n, k = shape_of(tensors[name])
            arguments = (sizes.rows, k), (experts, k, n), (experts,)
            found.append(Product(op, arguments, (sizes.rows, n), tensors["x"].dtype))
    return found


def count_flops(given: dict[str, Any]) -> int:
    """As if every index were in range: the indices are on the device."""
    call, tensors = named(given)
    sizes, first = Sizes.of(tensors), 1 + call.options.is_gated
    units = {START: first, END: 1, FORWARD: first + 1, INNER: 1}.get(call.kind, 0)
    if call.kind == BACKWARD:
        units += call.needs_inner_gradient * (1 + first * call.options.recompute)
        units += first * ("x" in call.wanted)
        units += sum(
            first if x == "weight1" and "weight_up" not in tensors else 1
            for x in WEIGHTS
            if x in call.wanted
        )
    return 2 * sizes.rows * sizes.hidden * sizes.width * units


def declare(schema: str, returned: Callable[[list[Tensor]], Any]) -> Operator:
    def real(tensors: list[Tensor], text: str) -> Any:
        call, given = named({"tensors": tensors, "call": text})
        given = {name: materialised(name, x, False) for name, x in given.items()}
        return returned(list(launch(call, given).values()))

    def fake(tensors: list[Tensor], text: str) -> Any:
        return returned(list(unwritten(*named({"tensors": tensors, "call": text})).values()))

    operator = Operator(schema)
    operator.implement("CompositeExplicitAutograd", real)
    operator.implement("Meta", fake)
    counts_as(operator, products)
    add_formula(operator.overload, count_flops)
    return operator


OPERATOR = declare("experts_pass(Tensor[] tensors, str call) -> Tensor[]", list)
END_OPERATOR = declare("experts_end(Tensor[] tensors, str call) -> Tensor", itemgetter(0))
"""Between two checkpoints, the compiler keeps an operator's result only if it has no other."""
