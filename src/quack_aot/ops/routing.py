"""Whether a call needs the dispatcher, which costs as much as the rest of the call."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    DispatchKey,
    DispatchKeySet,
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from .._launcher import route_tensors
from .memory import lacks_memory

AUTOCAST_KEYS = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastCUDA)
NO_GUARD = contextlib.nullcontext()
R = TypeVar("R")

autocasting = torch._C._is_any_autocast_enabled

DIRECT, RECORDED, DISPATCHED = range(3)
"""As in `csrc/launcher.c`."""


def route(arguments: tuple[Any, ...]) -> int:
    """How a call reaches the kernels.

    It is `DISPATCHED` if a tracer, a mode or a tensor subclass must see it, or if a tensor's memory
    does not hold its values. Otherwise it is `RECORDED` if it needs a gradient, and else `DIRECT`.
    """
    if (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    ):
        return DISPATCHED
    return route_tensors(arguments, is_grad_enabled(), Tensor, Parameter, lacks_memory)


def direct(*arguments: Any) -> bool:
    """Whether a call may go straight to the kernels."""
    return route(arguments) == DIRECT


def bare_apply(function: Any) -> Callable[..., Any]:
    """A `Function`'s `apply`, for a call that is `RECORDED`.

    It skips the wrapper in Python that older releases of PyTorch have for `torch.func`.
    """
    return super(torch.autograd.Function, function).apply


def needs_gradient(*tensors: Tensor | None) -> bool:
    if is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return False


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype to which autocast takes an operand on x's device, or None if it is off."""
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else None
    return torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None


def cast(x: Any, dtype: torch.dtype, addend: bool = False) -> Any:
    """x as autocast passes it. An addend, such as a bias, may stay in fp32."""
    if x is None or x.dtype == dtype or (addend and x.dtype == torch.float32):
        return x
    return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x


def no_autocast() -> Any:
    """A context manager, and far cheaper than `torch.autocast(enabled=False)`."""
    return torch._C._ExcludeDispatchKeyGuard(AUTOCAST_KEYS) if autocasting() else NO_GUARD


def constant(function: Callable[..., R]) -> Callable[..., R]:
    """As `torch.compiler.assume_constant_result`, which would import dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
