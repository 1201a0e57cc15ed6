"""Where PyTorch chooses what to recompute, our operators count as the GEMMs that they replace.

A selective checkpointing policy says which ops' results are saved. Most name `aten.mm`, which our
operators never run. So the policy is also asked about each product that PyTorch would have
computed, in order, and the operator's results are saved if any of those would be. The compiler's
partitioner is told that the operator is as costly as `aten.mm`.

    counts_as(OPERATOR, lambda given: [linear_product(given["x"], given["weight"])])
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..core.imports import after_import
from .registration import LIBRARY, Operator

aten = torch.ops.aten
MODES = ("_CachingTorchDispatchMode", "_CachedTorchDispatchMode")
"""Of the forward pass and of its recomputation. In older releases of torch, both ask the policy."""

Shape = tuple[Any, ...]


class Product(NamedTuple):
    """A call of one of PyTorch's GEMMs. For a shape, the policy is shown a meta tensor."""

    op: Any
    arguments: tuple[Tensor | Shape, ...]
    result: Shape
    dtype: torch.dtype


Products = Callable[[dict[str, Any]], Sequence[Product]]
PRODUCTS: dict[Any, Products] = {}
"""By operator."""


def counts_as(operator: Operator, products: Products) -> None:
    """Declare what PyTorch would run in place of an operator, which must write to no argument.

    `products` takes the operator's arguments by name. It may read their shapes, but must run no op
    on them, not even a view: a tracer or an outer checkpoint would record that.
    """
    if operator.overload._schema.is_mutable:
        raise ValueError(f"{operator.overload} writes to an argument, so it cannot be skipped")
    PRODUCTS[operator.overload] = products
    after_import("torch.utils.checkpoint", functools.partial(register, operator.overload))


def matrix_product(
    a: Tensor | Shape, b: Tensor | Shape, dtype: torch.dtype, has_bias: bool = False
) -> Product:
    """a @ b, as `torch.matmul` runs it; or with a bias, as `F.linear` does."""
    (*rows, k), (*batch, _, n) = (x.shape if isinstance(x, Tensor) else x for x in (a, b))
    if batch:
        op = aten.baddbmm if has_bias else aten.bmm
        shape = *batch, rows[-1]
    else:
        op = aten.addmm if has_bias else aten.mm
        shape = (math.prod(rows),)
    operands = a if len(rows) == len(shape) else (*shape, k), b
    return Product(op.default, ((n,), *operands) if has_bias else operands, (*shape, n), dtype)


def linear_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Product:
    """`F.linear(x, weight, bias)`."""
    return matrix_product(x, tuple(weight.shape)[::-1], x.dtype, bias is not None)


def register(overload: Any, checkpoint: ModuleType) -> None:
    for name in MODES:
        if mode := getattr(checkpoint, name, None):
            torch.library.register_torch_dispatch(overload, mode, dispatch, lib=LIBRARY)


def dispatch(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """The mode does all the saving, as for any op. Only its policy's answer changes."""
    if hasattr(mode, "policy_fn") and not isinstance(mode.policy_fn, TranslatingPolicy):
        mode.policy_fn = TranslatingPolicy(mode.policy_fn)
    return mode.__torch_dispatch__(op, types, args, kwargs)


class TranslatingPolicy:
    """A user's policy, for one pass over one checkpointed region."""

    def __init__(self, policy: Callable[..., Any]) -> None:
        self.policy = policy
        self.named: set[Any] = set()
        """Our operators for which the policy has a rule of its own, which then holds."""

    def __call__(self, context: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = self.policy(context, op, *args, **kwargs)
        if op not in PRODUCTS or op in self.named:
            return own
        # A policy's answer for an op that nobody names is its default, which may be to save.
        if own != self.policy(context, aten.hann_window.default, *args, **kwargs):
            self.named.add(op)
            return own
        given = dict(zip((x.name for x in op._schema.arguments), args, strict=False))
        # Every product is asked about, as the policy may be counting them.
        answers = [self.answer_for(context, x) for x in PRODUCTS[op](given)] or [own]
        return next(filter(saves, answers), answers[0])

    def answer_for(self, context: Any, product: Product) -> Any:
        with _disable_current_modes():
            *arguments, result = (
                x if isinstance(x, Tensor) else torch.empty(x, dtype=product.dtype, device="meta")
                for x in (*product.arguments, product.result)
            )
        if getattr(context, "op_output", None) is not None:
            context = copy.copy(context)
            context.op_output = result
        return self.policy(context, product.op, *arguments)


def saves(answer: Any) -> bool:
    """A policy answers with a bool or a `CheckpointPolicy`."""
    return answer is True or getattr(answer, "name", "").endswith(("_SAVE", "_OFFLOAD"))


def mark_as_costly(partitioners: ModuleType) -> None:
    """Under an `activation_memory_budget`, the partitioner takes any op off its list to be free.

    It would then recompute every GEMM of ours. It has no way to register one, and makes the list
    anew for each graph.
    """
    if not (original := getattr(partitioners, "get_default_op_list", None)):
        return

    @functools.wraps(original)
    def with_ours() -> Any:
        lists = original()
        lists.compute_intensive_ops.update(x.overloadpacket for x in PRODUCTS)
        return lists

    vars(partitioners)["get_default_op_list"] = with_ours


after_import("torch._functorch.partitioners", mark_as_costly)
