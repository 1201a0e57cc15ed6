"""Half a decoder layer as one autograd node."""

import functools
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...core.files import digest
from ...ops.registration import composite
from ...ops.routing import constant, needs_gradient, no_autocast
from ...ops.saved import (
    blame_module,
    is_batched,
    may_be_recomputed,
    saved_tensors,
    watch_first_saved,
)
from .context import GRADIENT, UNSAVED
from .definition import Tensors, define
from .passes import run_pass
from .spec import BACKWARD, END, FORWARD, START, AdapterSpec, Half, NormSpec, Pass


def half_layer(half: Half, tensors: Tensors, label: str = "") -> Sequence[Tensor]:
    """The half's outputs. `h` must be the first tensor, and `label` names the layer in errors.

    If h needs a gradient, the first half returns h too, for the second to take. The gradient of the
    residual connection then comes back to this node, and is added by its last kernel.
    """
    if is_dynamo_compiling():
        return through_operator(half, tensors)
    return run_half(half, tuple(tensors), tuple(tensors.values()), label)


def run_half(
    half: Half, names: tuple[str, ...], tensors: Sequence[Tensor], label: str = ""
) -> Sequence[Tensor]:
    if not needs_gradient(*tensors):
        results = run_pass(Pass(half, names), tensors)
        return [results[name] for name in half.outputs]
    ends_layer = not (half.is_first or half.feeds_experts)
    started: Tensors | None = {} if ends_layer and may_be_recomputed() else None
    outputs = HalfFunction.apply(half, names, started, *tensors)
    if label:
        blame_module(outputs[0], label)
    if started is None:
        return outputs
    ending = Pass(half, (*names, *started), kind=END)
    return [EndFunction.apply(outputs[0], ending, (*tensors, *started.values()))]


def through_operator(half: Half, tensors: Tensors) -> list[Tensor]:
    """Dynamo does not look into an operator. It may hold a float as a symbol, which has no text."""
    numbers = [y for x in half.norms for y in (x.eps, x.weight_offset)]
    numbers += [y for x in half.adapters for y in (x.scaling, x.dropout)]
    outputs = (FP8_OPERATOR if half.fp8 else OPERATOR)(
        list(tensors.values()),
        source_hash(),
        " ".join(list(tensors)),
        " ".join([x.name for x in half.norms]),
        " ".join([f"{x.name}:{x.layer}" for x in half.adapters]),
        numbers,
        half.is_first,
        half.dtype,
        half.head_dim,
        half.kv_heads,
        half.norms_each_head,
        half.activation,
        half.feeds_experts,
        half.logits_dtype,
    )
    return list(outputs)


@constant
def source_hash() -> str:
    """It keeps the compiler's cache on disk from serving the passes of another release."""
    return digest(b"".join(x.read_bytes() for x in sorted(Path(__file__).parent.glob("*.py"))))


def from_operator(
    tensors: list[Tensor],
    source: str,
    names: str,
    norms: str,
    adapters: str,
    numbers: list[float],
    is_first: bool,
    dtype: str,
    *other_fields: Any,
    fp8: bool = False,
) -> list[Tensor]:
    number = iter(numbers).__next__
    norm_specs = tuple(NormSpec(name, number(), number()) for name in norms.split())
    named = (x.partition(":") for x in adapters.split())
    adapter_specs = tuple(AdapterSpec(name, layer, number(), number()) for name, _, layer in named)
    half = Half(is_first, dtype, norm_specs, adapter_specs, *other_fields)._replace(fp8=fp8)
    return list(run_half(half, tuple(names.split()), tensors))


SIGNATURE = (
    "(Tensor[] tensors, str source, str names, str norms, str adapters, float[] numbers, "
    "bool is_first, str dtype, int head_dim, int kv_heads, bool norms_each_head, str activation, "
    "bool feeds_experts, str logits_dtype) -> Tensor[]"
)
OPERATOR = composite(f"half_layer{SIGNATURE}", from_operator)
FP8_OPERATOR = composite(f"half_layer_fp8{SIGNATURE}", functools.partial(from_operator, fp8=True))


class HalfFunction(torch.autograd.Function):
    """Given a dict as `started`, it puts there what `EndFunction` needs, and returns no values."""

    @staticmethod
    def forward(
        ctx: Any, half: Half, names: tuple[str, ...], started: Tensors | None, *tensors: Tensor
    ) -> Any:
        wanted = tuple(compress(names, ctx.needs_input_grad[3:]))
        call = Pass(half, names, wanted, FORWARD if started is None else START)
        results = run_pass(call, tensors)
        if started is None:
            outputs = {name: results.pop(name) for name in half.outputs}
            results |= {name: x for name, x in outputs.items() if call.reads_again(name)}
        else:
            started.update(results)
            results = {name: x for name, x in results.items() if not name.startswith(UNSAVED)}
            outputs = {"out": tensors[0].new_empty(()).expand(tensors[0].shape)}
        if half.is_first and "h" in call.wanted:
            outputs["residual"] = tensors[0]
        ctx.save_for_backward(*tensors, *results.values())
        watch_first_saved(ctx, tensors[0])
        ctx.call = call
        ctx.backward_names = *names, *results, *[GRADIENT + name for name in outputs]
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        call, saved = ctx.call, saved_tensors(ctx)
        inputs = dict(zip(call.names, saved, strict=False))
        if torch.is_grad_enabled() or is_batched(grads):
            found = gradients_by_definition(call, inputs, grads)
        else:
            backward = Pass(call.half, ctx.backward_names, call.wanted, BACKWARD)
            found = unstacked(run_pass(backward, (*saved, *grads)), inputs)
        assert len(found) == len(call.wanted)
        return None, None, None, *map(found.get, call.names)


class EndFunction(torch.autograd.Function):
    """A half's last step, most often its `down` GEMM. `HalfFunction` computes its gradient.

    A checkpoint stops recomputing once it has all that was saved, and so never repeats this.
    """

    @staticmethod
    def forward(ctx: Any, unwritten: Tensor, call: Pass, tensors: tuple[Tensor, ...]) -> Tensor:
        return run_pass(call, tensors)["out"]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None


def unstacked(results: Tensors, inputs: Tensors) -> Tensors:
    """Each input's gradient, by the input's name. See `GRADIENT`."""
    gradients: Tensors = {}
    for key, x in results.items():
        names = key.split()[1:]
        parts = x.split_with_sizes([inputs[y].shape[0] for y in names]) if names[1:] else [x]
        gradients.update(zip(names, parts, strict=True))
    return gradients


def gradients_by_definition(call: Pass, inputs: Tensors, grads: Sequence[Tensor]) -> Tensors:
    """For a second derivative, or a batch of gradients."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), no_autocast():
        # One input may be computed from another, and that path is not this node's to count.
        apart = {name: inputs[name].view_as(inputs[name]) for name in call.wanted}
        outputs = *define(call.half, inputs | apart), apart.get("h", inputs["h"])
        pairs = [(x, dx) for x, dx in zip(outputs, grads, strict=False) if x.requires_grad]
        found = torch.autograd.grad(
            [x for x, _ in pairs],
            list(apart.values()),
            [dx for _, dx in pairs],
            create_graph=create_graph,
        )
    return dict(zip(apart, found, strict=True))
