"""The classes that `patch` gives to modules.

Each call checks that what `patch` established still holds, and that our kernels take its tensors.
If not, the module's original forward runs. `torch.compile` traces these checks.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import _are_functorch_transforms_active
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as all_modules

from ..ops.rows.norm import Formula, norm
from .linear import Linear, linear_func
from .mlp import mlp_func
from .patch_trace import comparable

HALVES = (torch.bfloat16, torch.float16)
FLOATS: tuple[torch.dtype, ...] = (*HALVES, torch.float32)
PLAIN = (nn.Parameter, Tensor, FakeTensor, FunctionalTensor)
RECIPE = "_quack_aot_recipe"


def supported(x: Any, *parameters: Any) -> bool:
    """Whether these are dense, plain tensors that PyTorch would multiply in 16 bits."""
    if type(x) not in PLAIN or x.is_nested or x.layout != torch.strided:
        return False
    device = "cuda" if x.is_cuda else x.device.type
    if device not in ("cuda", "cpu"):
        return False
    if torch.is_autocast_enabled(device):
        dtype, accepted = torch.get_autocast_dtype(device), FLOATS
    else:
        dtype, accepted = x.dtype, (x.dtype,)
    for p in parameters:
        if p is not None and (
            type(p) not in PLAIN or p.dtype not in accepted or p.layout != torch.strided
        ):
            return False
    return dtype in HALVES and x.dtype in accepted


def weight_and_bias(layer: Any) -> tuple[Any, Any]:
    """`nn.Module.__getattr__` would cost more than all the checks of a call."""
    own = layer._parameters
    if "weight" in own and "bias" in own:
        return own["weight"], own["bias"]
    return layer.weight, layer.bias


def has_hooks(module: Any) -> bool:
    forward = len(module._forward_hooks) + len(module._forward_pre_hooks)
    return forward + len(module._backward_hooks) + len(module._backward_pre_hooks) > 0


class PatchedLinear(Linear):
    """An `nn.Linear` that was swapped. Unlike `Linear`, it still takes all that it took before."""

    __init__ = nn.Linear.__init__
    fuse_grad_accum = False

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        if supported(input, weight, bias):
            return linear_func(input, weight, bias, self.fuse_grad_accum)
        return nn.functional.linear(input, weight, bias)


class Watch(NamedTuple):
    """What a fused forward assumes of one child, or with no name of the module itself."""

    name: str
    kind: type
    methods: tuple[str, ...]
    values: tuple[tuple[str, Any], ...]


class NormPlan(NamedTuple):
    formula: Formula
    dtype: torch.dtype
    keeps_order: bool
    """The original result's dimensions lie in memory as the input's do."""


class Norm(NamedTuple):
    weight: str | None
    bias: str | None
    width: int | None
    plans: dict[tuple[Any, ...], NormPlan]
    """By `Setting`, as a plain tuple. With no parameters, their dtype is taken as the input's."""


class Recipe(NamedTuple):
    activation: str | None
    layers: tuple[str, ...]
    """(down, gate, up) or (down, gate_up). Empty for a transposed linear layer or a norm."""
    keyword: str | None
    """The name of the forward's input."""
    watches: tuple[Watch, ...]
    norm: Norm | None = None


def unchanged(module: Any, watches: tuple[Watch, ...]) -> bool:
    for name, kind, methods, values in watches:
        owner = module._modules.get(name) if name else module
        if name and (type(owner) is not kind or has_hooks(owner)):
            return False
        for method in methods:
            if method in owner.__dict__:
                return False
        for key, value in values:
            if comparable(getattr(owner, key, None)) != value:
                return False
    return True


def run_transposed(module: Any, x: Any) -> Tensor | None:
    weight, bias = weight_and_bias(module)
    return linear_func(x, weight.T, bias) if supported(x, weight, bias) else None


def run_mlp(module: Any, recipe: Recipe, x: Any) -> Tensor | None:
    if (
        all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    ):
        return None
    children, names = module._modules, recipe.layers
    concat = len(names) == 2
    w2, b2 = weight_and_bias(children[names[0]])
    w1, b1 = weight_and_bias(children[names[1]])
    w_up, b_up = (None, None) if concat else weight_and_bias(children[names[2]])
    if not supported(x, w1, b1, w2, b2, w_up, b_up):
        return None
    return mlp_func(
        x, w1, w2, recipe.activation, b1, b2, concat_layout=concat, weight_up=w_up, bias_up=b_up
    )


def fits(parameter: Any, x: Tensor) -> bool:
    return (
        type(parameter) in PLAIN
        and parameter.layout == torch.strided
        and parameter.shape == (x.shape[-1],)
        and parameter.device == x.device
    )


def memory_order(strides: tuple[int, ...]) -> list[int]:
    """The dimensions, outermost first. `torch.compile` cannot trace `sorted` on dynamic sizes."""
    order: list[int] = []
    for dim, stride in enumerate(strides):
        order.insert(len([other for other in order if strides[other] >= stride]), dim)
    return order


def run_norm(module: Any, recipe: Norm, x: Any) -> Tensor | None:
    if type(x) not in PLAIN or x.is_nested or x.layout != torch.strided or not x.ndim:
        return None
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return None
    weight_name, bias_name, width, plans = recipe
    weight = bias = None
    cuda, dtype = x.is_cuda, x.dtype
    if not (cuda or x.is_cpu) or (width is not None and x.shape[-1] != width):
        return None
    if weight_name:
        if not fits(weight := module._parameters.get(weight_name), x):
            return None
        dtype = weight.dtype
    if bias_name:
        bias = module._parameters.get(bias_name)
        if not fits(bias, x) or (weight_name and bias.dtype != dtype):
            return None
        dtype = bias.dtype
    plan = plans.get((cuda, torch.is_autocast_enabled("cuda"), x.dtype, dtype))
    if plan is None:
        return None
    formula, out_dtype, keeps_order = plan
    if not x.is_contiguous():
        strides = x.stride()
        if strides[-1] != 1 or any([stride == 0 for stride in strides]):
            return None
        # A caller may `view` the result, so it must lie in memory as the original's does.
        order, dims = memory_order(strides), list(range(x.ndim))
        if keeps_order and order != dims:
            out = norm(x.permute(order), weight, bias, None, formula, out_dtype)[0]
            return out.movedim(dims, order)
    return norm(x, weight, bias, None, formula, out_dtype)[0]


@functools.cache
def patched_class(original: Any) -> Any:
    """A subclass of the same name: wrapping policies and saved configs go by class names."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        recipe, result = self._quack_aot_recipe, None
        if len(args) + len(kwargs) == 1 and unchanged(self, recipe.watches):
            x = args[0] if args else kwargs.get(recipe.keyword)
            if recipe.norm is not None:
                result = run_norm(self, recipe.norm, x)
            else:
                result = run_mlp(self, recipe, x) if recipe.layers else run_transposed(self, x)
        return original.forward(self, *args, **kwargs) if result is None else result

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return blank, (original,), self.__getstate__()

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        self.__class__ = original  # nothing has been established about a new instance
        original.__init__(self, *args, **kwargs)

    members = {
        "__init__": functools.wraps(original.__init__)(initialise),
        "forward": functools.wraps(original.forward)(forward),
        "__reduce_ex__": reduce,
        "__module__": original.__module__,
        "_quack_aot_original": original,
    }
    return type(original)(original.__name__, (original,), members)


def blank(original: type) -> Any:
    return object.__new__(patched_class(original))


def swap(module: Any, recipe: Recipe) -> None:
    module.__class__ = patched_class(module.__class__)
    vars(module)[RECIPE] = recipe


def restore(module: Any) -> None:
    if type(module) is PatchedLinear:
        module.__class__ = nn.Linear
    elif "_quack_aot_original" in vars(type(module)):
        module.__class__ = module._quack_aot_original
        vars(module).pop(RECIPE, None)
