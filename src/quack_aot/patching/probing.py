"""Running another library's code on tiny tensors, to see what it computes."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import _disable_current_modes

from ..ops.routing import no_autocast
from ..ops.saved import saving_through_hooks

TOLERANCE = 1e-4
"""Of a result's norm. The two sides differ only in the order of their fp32 operations."""


@contextlib.contextmanager
def apart_from_caller() -> Iterator[None]:
    """On the CPU with gradients, under none of the caller's modes, with its own random state."""
    unhooked = saved_tensors_hooks(Tensor.detach, lambda x: x)  # a checkpoint counts what is saved
    with (
        unhooked if saving_through_hooks() else contextlib.nullcontext(),
        _disable_current_modes(),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        no_autocast(),
        torch.device("cpu"),
    ):
        torch.default_generator.manual_seed(0)
        yield


def is_same(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape:
        return False
    return bool((ours - theirs).norm() <= TOLERANCE * theirs.norm())


@functools.lru_cache(maxsize=1024)
def names_in(*functions: Any) -> tuple[str, ...]:
    """The attributes and the globals that their code names."""
    codes = (getattr(inspect.unwrap(x), "__code__", None) for x in functions)
    return tuple(dict.fromkeys(name for code in codes if code for name in code.co_names))
