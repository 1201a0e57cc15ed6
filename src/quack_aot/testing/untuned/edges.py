"""An untuned kernel's edge cases, by its name."""

from collections.abc import Callable, Sequence

from ...core.untuned import untuned_family
from . import (
    attention,
    decode,
    direct,
    extreme_rows,
    head_norm,
    joined,
    linear,
    loss,
    masked_add,
    permute,
    prologue,
    qkv,
    quantize,
    rotary,
    routing,
    topk,
    unpack,
)
from .case import UntunedCase


def heads_edges(kernel: str) -> Sequence[UntunedCase]:
    kind, form, dtype = kernel.removeprefix("heads_").rsplit("_", 2)
    wide, backward = form == "wide", kind.endswith("_backward")
    if kind == "rotary":
        return [*rotary.edge_cases(dtype, wide), *qkv.cases_without_norm(dtype, wide)]
    if kind.removesuffix("_backward") == "norm_rotary":
        return qkv.edge_cases(dtype, wide, backward)
    return head_norm.edge_cases(dtype, wide, backward)


def routing_edges(kernel: str) -> Sequence[UntunedCase]:
    kind, _, form = kernel.removeprefix("routing_").rpartition("_")
    if kind == "topk":
        return topk.edge_cases(form)
    if kind == "sum_choices":
        return routing.sum_choices_cases(form)
    if kind == "group_sums":
        return routing.group_sums_cases(form)
    return routing.order_cases() if form == "order" else routing.choice_gradient_cases()


EDGES: dict[str | None, Callable[[str], Sequence[UntunedCase]]] = {
    "decode": decode.edge_cases,
    "joined": joined.edge_cases,
    "heads": heads_edges,
    "linear": linear.edge_cases,
    "loss": loss.edge_cases,
    "masked_add": masked_add.edge_cases,
    "routing": routing_edges,
    "attention": attention.edge_cases,
    "prologue": prologue.edge_cases,
    "quantize": quantize.edge_cases,
    "unpack": unpack.edge_cases,
    "permute": permute.edge_cases,
    "direct": direct.edge_cases,
    "short": extreme_rows.short_cases,
    "columns": extreme_rows.columns_cases,
}


def untuned_edges(kernel: str) -> Sequence[UntunedCase]:
    """Each launches that kernel, on any card.

    The first is small and reaches all the kernel's barriers, as a sanitizer may get no further.
    """
    return EDGES[untuned_family(kernel)](kernel)
