"""A router of `transformers` as a GEMM and `route`.

It must take the tokens and return their logits, weights and experts. Its attributes suggest what it
may compute, and a twin with random weights shows which of those it does.
"""

import copy
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...nn.children import is_plain
from ...nn.linear import linear_func
from ...ops.experts.router import Routing, check_routing, route
from ...ops.gemm.plain import gemm
from ...ops.routing import autocast_dtype
from ..cards import fuses_layers
from ..forwards import FLOATS, HALVES, needs_pytorchs_ops
from ..match import check_plain
from ..probing import apart_from_caller, is_same, names_in
from ..recipe import Binding, Recipe, Watch
from ..trace import UnsupportedPattern
from .match import SCALARS

CORRECTION = "e_score_correction_bias"
TOKENS = 48
FP32 = torch.float32


class Setting(NamedTuple):
    x: torch.dtype
    weight: torch.dtype
    autocast: torch.dtype | None


class Types(NamedTuple):
    """Those that the original has in some `Setting`."""

    operands: torch.dtype
    """Of its GEMM. It is a 16-bit type too if an fp32 GEMM is given only such values."""
    logits: torch.dtype
    weights: torch.dtype


@dataclass(frozen=True)
class Router:
    routing: Routing
    types: dict[tuple[Any, ...], Types]
    """By `Setting`, as a plain tuple."""
    flattens: bool
    """It takes leading dimensions as one of tokens."""

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None for a call that the original forward must take."""
        if len(args) != 1 or kwargs or not is_plain(x := args[0]) or x.is_nested or x.ndim < 2:
            return None
        if x.ndim > 2 and not self.flattens:
            return None
        if x.dtype == FP32 and autocast_dtype(x) is None:
            return None
        if needs_pytorchs_ops() or not fuses_layers(x) or not (types := self.read(module, x)):
            return None
        weight, bias = module._parameters["weight"], module._parameters.get("bias")
        rows = x.flatten(0, -2)
        try:
            if types.operands == FP32:  # rounding its weight would change its choices
                logits = F.linear(rows.float(), weight.float(), bias)
            elif types.logits == FP32:
                logits = gemm(rows, weight.T, bias=bias, out_dtype=FP32)
            else:
                logits = linear_func(rows, weight, bias)
            return self.outputs(module, logits, types)
        except (TypeError, ValueError):  # our ops refuse a call before they launch
            return None

    def read(self, module: Any, x: Tensor) -> Types | None:
        """None unless its tensors are plain ones on x's device, of types that were checked."""
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
        if not is_plain(weight) or not (x.is_cuda or x.is_cpu):
            return None
        for y in weight, bias, getattr(module, CORRECTION, None):
            if y is not None and not (is_plain(y) and y.device == x.device and y.dtype in FLOATS):
                return None
        if bias is not None and bias.dtype != weight.dtype:
            return None
        return self.types.get((x.dtype, weight.dtype, autocast_dtype(x)))

    def outputs(self, module: Any, logits: Tensor, types: Types) -> tuple[Tensor, Tensor, Tensor]:
        correction = getattr(module, CORRECTION, None)
        weights, index = route(logits, self.routing, correction, dtype=types.weights)
        return logits, weights, index


known: dict[Any, Router | str] = {}
"""What each check found, or why it failed."""


def is_router(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.ndim == 2 and type(vars(module).get("top_k")) is int


def find_router(module: Any) -> Recipe:
    kind, own = type(module), vars(module)
    check_plain("weight", module.weight)
    named = {name: getattr(kind, name, None) for name in ("forward", *names_in(kind.forward))}
    methods = {
        name: x
        for name, x in named.items()
        if inspect.isfunction(x) and x is not getattr(nn.Module, name, None)
    }
    values = tuple((name, own[name]) for name in names_in(*methods.values()) if name in own)
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    if module._modules or tensors.keys() - {"weight", "bias", CORRECTION}:
        raise UnsupportedPattern("it holds more than a weight and its biases")
    if len(inspect.signature(kind.forward).parameters) != 2:
        raise UnsupportedPattern("its forward takes more than the tokens")
    if any(name == "training" or not isinstance(x, SCALARS) for name, x in values):
        raise UnsupportedPattern("its forward depends on more than its tensors and its constants")
    key = *methods.values(), values, tuple((name, x.shape) for name, x in tensors.items())
    if key not in known:
        try:
            with apart_from_caller():
                routing = find_routing(module, dict(values))
                known[key] = Router(routing, dict(find_types(module)), flattens(module))
        except UnsupportedPattern as reason:
            known[key] = str(reason)
        except Exception as error:  # another library's code ran, on inputs that it may not expect
            known[key] = f"its twin does not run: {type(error).__name__}: {error}"
    if isinstance(found := known[key], str):
        raise UnsupportedPattern(found)
    bindings = tuple(Binding(kind, name, x) for name, x in methods.items())
    return Recipe("router", None, bindings, (Watch("", kind, (), values),), whole=found)


def twin_of(module: Any, dtype: torch.dtype) -> Any:
    """Its logits are about as large as its input."""
    twin, hidden = copy.copy(module), module.weight.shape[1]
    for table in "_parameters", "_buffers":
        own = vars(twin)[table] = dict(getattr(module, table))
        for name in (name for name, x in own.items() if x is not None):
            x = torch.randn(own[name].shape, dtype=FP32) * (
                hidden**-0.5 if name == "weight" else 0.3
            )
            own[name] = x if name == CORRECTION else x.to(dtype).requires_grad_()
    return twin


def candidates(module: Any, values: dict[str, Any]) -> Iterator[Routing]:
    """Any float that its forward reads may be its scale."""
    scales = 1.0, *(x for x in values.values() if isinstance(x, float))
    groups = values.get("num_group") or 1, values.get("topk_group") or 1
    for scoring, renormalise, scale, (count, chosen) in itertools.product(
        ("softmax", "sigmoid"), (True, False), scales, (groups, (1, 1))
    ):
        routing = Routing(module.top_k, scoring, renormalise, count, chosen, scale)
        try:
            check_routing(routing, module.weight.shape[0], hasattr(module, CORRECTION))
        except ValueError:
            continue
        yield routing


def find_routing(module: Any, values: dict[str, Any]) -> Routing:
    """Results and gradients must agree in fp32. The order of a token's choices does not count."""
    twin = twin_of(module, FP32)
    weight, bias, forward = twin.weight, twin._parameters.get("bias"), type(module).forward
    x = (torch.randn(TOKENS, weight.shape[1], dtype=FP32) * 1.5).requires_grad_()
    gradient = torch.randn(TOKENS, weight.shape[0], dtype=FP32)

    def account(logits: Tensor, weights: Tensor, index: Tensor) -> list[Tensor]:
        spread = torch.zeros_like(logits).scatter(1, index, weights)
        d_x, d_weight = torch.autograd.grad((spread + logits / 100), (x, weight), gradient)
        return [logits.detach(), spread.detach(), d_x, d_weight, index.sort(1).values.float()]

    theirs = forward(twin, x)
    shapes = gradient.shape, (TOKENS, module.top_k), (TOKENS, module.top_k)
    if (
        not isinstance(theirs, tuple)
        or tuple(y.shape for y in theirs) != shapes
        or theirs[2].dtype != torch.int64
        or not is_same(F.linear(1e4 * x, weight, bias).detach(), forward(twin, 1e4 * x)[0].detach())
    ):
        raise UnsupportedPattern("it does not return its GEMM's logits, then weights and experts")
    expected = account(*theirs)
    for routing in candidates(module, values):
        logits = F.linear(x, weight, bias)
        found = account(logits, *route(logits, routing, getattr(twin, CORRECTION, None)))
        if all(map(is_same, found, expected)):
            return routing
    raise UnsupportedPattern("no kernel has its way of scoring and choosing experts")


def flattens(module: Any) -> bool:
    twin, forward = twin_of(module, FP32), type(module).forward
    x = torch.randn(2, 3, module.weight.shape[1], dtype=FP32)
    try:
        return all(map(torch.equal, forward(twin, x), forward(twin, x.flatten(0, 1))))
    except (RuntimeError, ValueError):
        return False


def settings() -> Iterator[Setting]:
    yield Setting(FP32, FP32, None)  # only a decoder layer's twin runs this one
    for half in HALVES:
        for weight in half, FP32:
            yield from (Setting(half, weight, None), Setting(half, weight, half))
            yield Setting(FP32, weight, half)


def find_types(module: Any) -> Iterator[tuple[tuple[Any, ...], Types]]:
    twins = {dtype: twin_of(module, dtype) for dtype in FLOATS}
    for setting in settings():
        x, half = torch.randn(2, module.weight.shape[1], dtype=setting.x), setting.autocast
        try:
            with torch.no_grad(), torch.autocast("cpu", half, enabled=half is not None):
                logits, weights, _ = type(module).forward(twins[setting.weight], x)
        except RuntimeError:  # the original refuses this mix
            continue
        rounded = half or setting.x
        if setting.x == setting.weight == rounded or logits.equal(logits.to(rounded).to(logits)):
            yield tuple(setting), Types(rounded, logits.dtype, weights.dtype)
        elif half is None:
            yield tuple(setting), Types(FP32, logits.dtype, weights.dtype)
