"""The gradients of the GEMMs: that of the sums, and from it, two more GEMMs.

`RECOMPUTED` serves any epilogue. The others save what spares them its third GEMM.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core.epilogue import Epilogue, Kind
from ...planning.gemm.groups import GROUPING
from ...runtime.launch import Arguments
from ..routing import needs_gradient
from .checks import Options, epilogue_for, is_wanted
from .definition import Activation, evaluate, interleaved
from .halves import to_halves
from .products import Grouping, Like, Products, products_of
from .schema import Schema

Gradients = dict[str, Any]
OPERANDS = ("A", "B", "B_up")


@dataclass(kw_only=True)
class Backward:
    """What a backward pass knows. Inputs and outputs go by their names."""

    epilogue: Epilogue
    options: Options
    saved: Arguments
    """The scalars, and the tensors that the `Gradient` asked for."""
    likes: dict[str, Like]
    needs: set[str]
    """The inputs whose gradients are wanted."""
    grads: Gradients
    """Of the outputs that have one."""
    products: Products

    @property
    def concat_layout(self) -> Sequence[str]:
        return self.options.get("concat_layout", ())

    @property
    def activation(self) -> Activation:
        return Activation(self.options.get("activation"), self.options.get("limit"))

    def ordered(self, name: str, grad: Tensor) -> Tensor:
        """A gradient with interleaved columns, in the order of the input's."""
        return to_halves(grad, -1) if name in self.concat_layout else grad


@dataclass(frozen=True)
class Gradient:
    saves: Callable[[Arguments], Sequence[str]]
    """From a call's inputs: the names of the inputs and outputs that `compute` reads."""
    compute: Callable[[Backward], Gradients]


def record(gradient: Gradient, schema: Schema, forward: Callable[..., Any], *values: Any) -> Any:
    """Add a call of an allocating operator to autograd's graph."""
    arguments, options = schema.decode(values)
    for name in schema.op.scalars:
        if isinstance(arguments[name], Tensor) and needs_gradient(arguments[name]):
            raise ValueError(f"{name} requires a gradient, which is not computed: detach it")
    saves, outputs = gradient.saves(arguments), schema.op.outputs
    unwanted = [x for x in outputs if not is_wanted(x, options)]
    forced = {x.store_option: True for x in unwanted if x.name in saves}
    stored = [forced.get(name, x) for name, x in zip(schema.types, values, strict=True)]
    call = RecordedCall(gradient, schema, forward, arguments, options | forced, saves)
    results = GemmFunction.apply(call, *stored)
    if not unwanted:
        return results
    pairs = zip(outputs, results, strict=True)
    return tuple(arguments["A"].new_empty(0) if x in unwanted else y for x, y in pairs)


@dataclass
class RecordedCall:
    gradient: Gradient
    schema: Schema
    forward: Callable[..., Any]
    arguments: Arguments
    options: Options
    saves: Sequence[str]


class GemmFunction(torch.autograd.Function):
    """After the call's record, it takes the operator's own arguments."""

    @staticmethod
    def forward(ctx: Any, call: RecordedCall, *values: Any) -> Any:
        op, results = call.schema.op, call.forward(*values)
        names = [x.name for x in op.outputs]
        known = call.arguments | dict(
            zip(names, results if len(names) > 1 else [results], strict=True)
        )
        tensors = {name: known.get(name) for name in (*call.saves, *GROUPING)}
        ctx.floats = {}
        for name in op.scalars:
            if isinstance(known[name], Tensor):
                tensors[name] = known[name].clone()  # it may be updated before the backward pass
            else:
                ctx.floats[name] = known[name]
        ctx.save_for_backward(*tensors.values())
        ctx.set_materialize_grads(False)
        ctx.saved_names, ctx.output_names = list(tensors), names
        ctx.likes = {
            name: Like.of(x) for name, x in call.arguments.items() if isinstance(x, Tensor)
        }
        ctx.gradient, ctx.schema, ctx.options = call.gradient, call.schema, call.options
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True)) | ctx.floats
        names, grouping = ctx.schema.types, Grouping(*(saved[x] for x in GROUPING))
        backward = Backward(
            epilogue=epilogue_for(ctx.schema.op.epilogues, ctx.options),
            options=ctx.options,
            saved=saved,
            likes=ctx.likes,
            needs={x for x, needed in zip(names, ctx.needs_input_grad[1:], strict=True) if needed},
            grads={x: y for x, y in zip(ctx.output_names, grads, strict=True) if y is not None},
            products=products_of(grouping, ctx.likes["A"].dtype),
        )
        found = ctx.gradient.compute(backward) if backward.grads else {}
        return None, *[found.get(name) for name in names]


def through_sums(backward: Backward, d_sums: Tensor, alpha: Any = 1.0) -> Gradients:
    """The operands' gradients, from that of alpha times the sums."""
    needs, likes, saved, grads = backward.needs, backward.likes, backward.saved, Gradients()
    if needs.isdisjoint(OPERANDS):
        return grads
    products, has_up = backward.products.scaled(alpha), "B_up" in likes
    operand = products.operand(d_sums)
    if has_up:
        parts = dict(zip(("B", "B_up"), to_halves(operand, -1).tensor_split(2, -1), strict=True))
    else:
        parts = {"B": backward.ordered("B", operand)}
    if "A" in needs:
        shares = [products.for_a(likes["A"], x, saved[name], has_up) for name, x in parts.items()]
        grads["A"] = (shares[0] + shares[1]).to(likes["A"].dtype) if has_up else shares[0]
    for name, part in parts.items():
        if name in needs:
            grads[name] = products.for_b(likes[name], saved["A"], part)
    return grads


def through_affine(backward: Backward, grad: Tensor, beta: Any = None) -> Gradients:
    """From the gradient of alpha * sums + bias + C, or with a `beta`, + beta * C."""
    grads, products = through_sums(backward, grad, backward.saved["alpha"]), backward.products
    if "C" in backward.needs:
        factor = beta.reshape(()) if isinstance(beta, Tensor) else beta
        d_c = grad if beta is None else grad.float() * factor
        grads["C"] = products.for_c(backward.likes["C"], backward.ordered("C", d_c))
    if "bias" in backward.needs:
        d_bias = backward.ordered("bias", products.for_bias(grad))
        grads["bias"] = backward.likes["bias"].summed(d_bias)
    return grads


def variable(x: Tensor, create_graph: bool) -> Tensor:
    """x in fp32, as a node of its own to differentiate by. Gradients must be enabled."""
    if create_graph and x.requires_grad:
        return x.float().view_as(x)
    return x.detach().float().requires_grad_()


def through_activation(backward: Backward) -> Gradients:
    d_pre, d_post = backward.grads.get("preact_out"), backward.grads.get("postact_out")
    if d_post is not None:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            pre = variable(backward.saved["preact_out"], create_graph)
            post = backward.activation(pre)
        (through,) = torch.autograd.grad(post, pre, d_post.float(), create_graph=create_graph)
        d_pre = through if d_pre is None else through + d_pre
    assert d_pre is not None
    return through_affine(backward, d_pre)


def by_recomputing(backward: Backward) -> Gradients:
    """The sums are multiplied again, in fp32, and autograd differentiates the definition."""
    epilogue, saved, products = backward.epilogue, backward.saved, backward.products
    create_graph, concat = torch.is_grad_enabled(), backward.concat_layout
    weights = [saved[name] for name in ("B", "B_up") if name in backward.likes]
    parts = [products.multiply(saved["A"], x, True, products.grouping) for x in weights]
    sums = interleaved(parts, "B" in concat)
    inputs = [x for x in epilogue.inputs if x.name in backward.needs]
    with torch.enable_grad():
        leaves = {x.name: variable(saved[x.name], create_graph) for x in inputs}
        # `Activation.backward` stays in the graph only if its input is in it.
        leaves |= {
            x.name: variable(saved[x.name], False)
            for x in epilogue.inputs
            if x.absent is None and x.name not in leaves
        }
        sums = variable(sums, create_graph)
        results = evaluate(epilogue, sums, saved | leaves, backward.activation, concat)
    names = [x.name for x in epilogue.outputs]
    d_sums, *others = torch.autograd.grad(
        [results[names.index(name)] for name in backward.grads],
        [sums, *(leaves[x.name] for x in inputs)],
        [x.float() for x in backward.grads.values()],
        create_graph=create_graph,
        materialize_grads=True,
    )
    grads = through_sums(backward, d_sums)
    for x, grad in zip(inputs, others, strict=True):
        like = backward.likes[x.name]
        has_rows = x.kind in (Kind.TILE, Kind.COLUMN_VECTOR)
        grads[x.name] = products.for_c(like, grad) if has_rows else grad.to(like.dtype)
    return grads


def refuse(backward: Backward) -> Gradients:
    raise NotImplementedError("gemm_scaled has no gradient: how to quantise it is the caller's")


def needed_operands(arguments: Arguments) -> list[str]:
    return [x for x, other in (("A", "B"), ("B", "A")) if arguments[other].requires_grad]


def every_tensor(arguments: Arguments) -> list[str]:
    return [name for name, x in arguments.items() if isinstance(x, Tensor)]


RECOMPUTED = Gradient(every_tensor, by_recomputing)
AFFINE = Gradient(needed_operands, lambda x: through_affine(x, x.grads["out"], x.saved["beta"]))
FROM_PREACT = Gradient(lambda _: (*OPERANDS, "preact_out"), through_activation)
REFUSED = Gradient(lambda _: (), refuse)
"""Inference may pass a parameter with gradients on, so only a backward pass is refused."""
