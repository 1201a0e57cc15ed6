"""The launch before a step's first layer, and the one after its last."""

from torch import Tensor

from ...ops.decoding.linear import Norm, linear
from ...ops.decoding.prologue import PrologueOptions, begin_step, can_begin_step
from ...ops.routing import no_autocast
from ...runtime.chain import Steps
from ...runtime.launch import Arguments
from ..blocks.spec import NormSpec
from .calls import OptionalChain


def with_vectors(tensors: Arguments) -> Arguments:
    """`ids` and `position_ids` come as (batch, 1)."""
    return tensors | {x: tensors[x][:, 0] for x in ("ids", "position_ids") if x in tensors}


def begin(steps: Steps, tensors: Arguments, options: PrologueOptions) -> dict[str, Tensor]:
    """The embedding's rows, and the rotary tables. See `ops/decoding/prologue.py`."""
    return begin_step(steps, with_vectors(tensors), options)


def can_begin(steps: Steps, tensors: Arguments, options: PrologueOptions) -> bool:
    return can_begin_step(steps, with_vectors(tensors), options)


def head(steps: Steps, tensors: Arguments, norm: NormSpec) -> dict[str, Tensor]:
    """From h of (batch, hidden): its norm and the logits, each as (batch, 1, ...)."""
    with no_autocast():
        found = linear(
            steps,
            tensors["h"],
            [tensors["head.weight"]],
            biases=[tensors.get("head.bias")],
            norm=Norm(tensors[f"{norm.name}.weight"], norm.eps, norm.weight_offset),
            store_normed=True,
        )
    assert found.normed is not None
    return {"normed": found.normed[:, None], "logits": found.out[:, None]}


PROLOGUE = OptionalChain(begin, ("position",), can_begin)
HEAD = OptionalChain(head)
