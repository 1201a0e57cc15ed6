"""Guarding the tensors that a backward pass saved against changes in place.

Autograd raises if such a tensor has changed. But it does not look at one that was saved through
hooks, as checkpointing and offloading save them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor

CHANGED = "modified by an inplace operation"
VIEW_CHANGED = "has been modified inplace"
"""How autograd says it of a view that a node returned beside other results."""


def saving_through_hooks() -> bool:
    if top_hooks := getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None):
        return top_hooks(True) is not None
    try:  # before torch 2.8
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def may_be_recomputed() -> bool:
    """By a checkpoint, or in a graph that is being traced."""
    return saving_through_hooks() or _len_torch_dispatch_stack() > 0


def is_batched(grads: Sequence[Tensor]) -> bool:
    """As by `is_grads_batched`, or `vmap` over a backward pass."""
    return torch._C._are_functorch_transforms_active() or any(map(is_legacy_batchedtensor, grads))


def watch_first_saved(ctx: Any, x: Tensor) -> None:
    """Make `saved_tensors` notice a change to x, the first saved tensor, through hooks too."""
    if type(x) is Tensor and saving_through_hooks():
        witness = x.detach()
        witness.data = x.new_empty(0)  # it still counts x's versions, and holds no memory
        ctx.watched = witness, x._version


def blame_module(out: Tensor, name: str) -> None:
    """Name the patched module that made `out`, for the errors of its backward pass."""
    node: Any = out.grad_fn
    while node is not None and not hasattr(
        type(node), "saved_tensors"
    ):  # it only changed the shape
        node = node.next_functions[0][0] if node.next_functions else None
    if node is not None:
        node.patched_module = name


def saved_tensors(ctx: Any) -> tuple[Any, ...]:
    """`ctx.saved_tensors`. If one has changed, the error names a patched module and the remedy."""
    try:
        saved = ctx.saved_tensors
        if hasattr(ctx, "watched"):
            witness, version = ctx.watched
            # A hook that made a copy has kept the old values.
            if witness._version != version and saved[0]._version > version:
                raise RuntimeError(f"an input that the backward pass needs has been {CHANGED}")
    except RuntimeError as error:
        is_change = CHANGED in str(error) or VIEW_CHANGED in str(error)
        if is_change and hasattr(ctx, "if_changed"):
            raise RuntimeError(ctx.if_changed) from error
        if not is_change or not hasattr(ctx, "patched_module"):
            raise
        name = ctx.patched_module
        raise RuntimeError(
            f"the patched module {name!r} saved its input and its weights for the backward pass, "
            f"where the original may save copies, and one has since been {CHANGED}. Write "
            f"`h = h + f(h)` for `h += f(h)`, or leave it out: patch(model, skip=[{name!r}])"
        ) from error
    return saved


def is_last_to_read(node: Any, x: Tensor) -> bool:
    """Whether `node`, which is being recorded, will be the last of its backward pass to read x.

    Autograd runs the newest nodes first, so it is if no other was recorded since x was computed.
    Another might read x unchecked: a checkpointed function may have it in its closure. A leaf has
    no such moment, and autograd's own check must do.
    """
    base = x if x._base is None else x._base
    maker, number = x.grad_fn, node._sequence_nr() - 1
    while maker is not None and not hasattr(maker, "variable"):
        if maker._sequence_nr() != number:
            return False
        if maker is base.grad_fn or not maker.next_functions:
            break
        maker, number = maker.next_functions[0][0], number - 1  # x is a view of what this made
    return True
