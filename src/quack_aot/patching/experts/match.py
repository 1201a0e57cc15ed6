"""Which of our activations an experts module of `transformers` computes, if any.

A name proves nothing, so the module's own gate and its own loop run on a tiny twin. With
`experts_implementation="quack_aot"` a module's first call may come inside `torch.compile`, which
can hand on only constants. So the twin is built from the module's functions and plain attributes.
"""

import functools
import inspect
import math
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.activations import GATED, PLAIN, activate, takes_limit
from ...nn.children import has_hooks
from ...ops.experts.layer_definition import define
from ...ops.experts.layer_spec import ExpertOptions
from ...ops.routing import constant
from ..probing import apart_from_caller, is_same, names_in
from ..trace import UnsupportedPattern

HOME = "transformers.integrations.moe"
FLAGS = "has_gate", "has_bias", "is_transposed"
"""How a module says that it holds its weights."""
SCALARS = bool, int, float, str, type(None)
TOKENS, HIDDEN, WIDTH, EXPERTS, CHOICES = 5, 8, 16, 3, 2

Attributes = tuple[tuple[str, Any], ...]


class Gate(NamedTuple):
    """As `experts_func` takes them."""

    activation: str | None
    limit: float | None
    concat_layout: bool


def is_experts(module: nn.Module) -> bool:
    """Whether transformers made it to follow `experts_implementation`."""
    return all(name in vars(module) for name in FLAGS) and hasattr(module, "_apply_gate")


def gate_of(module: Any) -> Gate | str:
    """Or why it is none of ours. It is quick enough for every call."""
    kind, own = type(module), module.__dict__
    activation, settings = module._modules.get("act_fn"), ()
    if activation is not None:
        if has_hooks(activation) or "forward" in activation.__dict__ or activation._parameters:
            return "its activation has a hook, a parameter or a forward of its own"
        settings = attributes(activation, names_read(type(activation).forward))
    if "_apply_gate" in own:
        return "the instance has a gate of its own"
    found = establish(
        kind.forward,
        kind._apply_gate,
        attributes(module, (*FLAGS, *names_read(kind.forward, kind._apply_gate))),
        own.get("act_fn") if activation is None else type(activation),
        settings,
    )
    return found if isinstance(found, str) else Gate(*found)


def attributes(module: Any, names: tuple[str, ...]) -> Any:
    """Those of these that are plain values. `hex` makes dynamo take a float for a constant."""
    own, found = module.__dict__, []
    for name in names:
        if name in own and isinstance(value := own[name], SCALARS):
            found.append((name, float.fromhex(value.hex()) if isinstance(value, float) else value))
    return tuple(found)


@constant
def names_read(*functions: Any) -> tuple[str, ...]:
    return names_in(*functions)


@constant
def establish(*description: Any) -> Any:
    return probed(*description)


@functools.lru_cache(maxsize=1024)
def probed(
    forward: Any, apply_gate: Any, own: Attributes, activation: Any, settings: Attributes
) -> tuple[Any, ...] | str:
    """`activation` is a function, or the class of a module that has these `settings`."""
    try:
        with apart_from_caller():
            loop = own_loop(forward)
            twin = SimpleNamespace(**dict(own), act_fn=activation)
            twin._apply_gate = MethodType(apply_gate, twin)
            if isinstance(activation, type):
                twin.act_fn = activation()
                vars(twin.act_fn).update(settings)
            gate = find_gate(twin)
            check_loop(loop, twin, gate)
    except UnsupportedPattern as reason:
        return str(reason)
    except Exception as error:  # another library's code ran, without all that it may expect
        return f"it needs more than its weights and its gate: {type(error).__name__}: {error}"
    return tuple(gate)


def own_loop(forward: Any) -> Any:
    """What runs with `experts_implementation="eager"`."""
    interface = sys.modules[HOME].ALL_EXPERTS_FUNCTIONS
    loop = inspect.unwrap(forward)
    while isinstance(forward, FunctionType) and forward is not loop:
        if any(x.cell_contents is interface for x in forward.__closure__ or ()):
            return loop
        forward = forward.__wrapped__  # type: ignore[attr-defined]
    raise UnsupportedPattern("its forward is not transformers' own for 16-bit experts")


def candidates(twin: Any) -> Iterator[Gate]:
    """Any number that the module holds may be its limit."""
    numbers = [float(x) for x in vars(twin).values() if type(x) in (int, float) and x > 0]
    for name in GATED if twin.has_gate else PLAIN:
        for limit in (None, *numbers) if takes_limit(name) else (None,):
            for concat_layout in (True, False) if twin.has_gate else (False,):
                yield Gate(name, limit, concat_layout)


def find_gate(twin: Any) -> Gate:
    """The values go far beyond any clamp."""
    sizes = torch.logspace(-3, 6, 48, dtype=torch.float64)
    values = torch.cat((-sizes, sizes))
    x = torch.cartesian_prod(values, values).reshape(-1, 4)
    theirs = (twin._apply_gate if twin.has_gate else twin.act_fn)(x.clone())
    for gate in candidates(twin):
        inputs, scale = [x], torch.ones(())
        if twin.has_gate:
            inputs = list(x.chunk(2, 1) if gate.concat_layout else (x[:, ::2], x[:, 1::2]))
            scale = 1 + inputs[1].abs()
        ours = activate(gate.activation, inputs, gate.limit or math.inf)
        if ((ours - theirs).abs() <= 1e-6 * (ours.abs() + scale)).all():
            return gate
    raise UnsupportedPattern("no kernel has its activation, with its constants and its clamps")


def parameter_names(module: Any) -> dict[str, str]:
    """By the names that `experts_func` has for them."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    names = {"weight1": first, "weight2": "down_proj"}
    if module.has_bias:
        names.update({"bias1": f"{first}_bias", "bias2": "down_proj_bias"})
    return names


def check_loop(loop: Any, twin: Any, gate: Gate) -> None:
    """The whole loop must compute what we do, with the same gradients."""
    twin.num_experts, preact = EXPERTS, WIDTH * (2 if twin.has_gate else 1)
    shapes = {"weight1": [preact, HIDDEN], "weight2": [HIDDEN, WIDTH]}
    shapes |= {"bias1": [preact], "bias2": [HIDDEN]}

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float32, requires_grad=True)

    tensors = {"x": random(TOKENS, HIDDEN), "top_k_weights": random(TOKENS, CHOICES)}
    for name, theirs in parameter_names(twin).items():
        x = tensors[name] = random(EXPERTS, *shapes[name])
        setattr(twin, theirs, x.mT if twin.is_transposed and x.ndim == 3 else x)
    index = torch.randint(EXPERTS, (TOKENS, CHOICES))
    results = (
        define(tensors | {"top_k_index": index}, ExpertOptions(**gate._asdict())),
        loop(twin, tensors["x"], index, tensors["top_k_weights"]),
    )
    gradient = random(TOKENS, HIDDEN)
    found = [(y, *torch.autograd.grad(y, list(tensors.values()), gradient)) for y in results]
    if not all(is_same(x.detach(), y.detach()) for x, y in zip(*found, strict=True)):
        raise UnsupportedPattern("on a tiny twin, its loop differs from our experts")
