"""The loss of a `transformers` language model, on our kernels.

The model's own forward runs. It finds our function as its `loss_function`, and with `logits=False`
a head that puts its work off until the loss is taken.
"""

import functools
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..nn.children import forward_only_multiplies, has_global_hooks, is_plain, weight_and_bias
from ..ops.rows.cross_entropy import cross_entropy
from .cards import fuses_layers
from .deferred import DeferredLogits
from .forwards import FLOATS, gemm_dtype, needs_pytorchs_ops
from .probing import apart_from_caller, is_same
from .recipe import Binding
from .wrappers import only_runs_forward

HOME = "transformers.loss.loss_utils"
NO_LOGITS = "_quack_aot_no_logits"
"""The attribute of a model that was patched with `logits=False`."""
KEEPS_LOGITS = (
    "the logits are computed despite logits=False, because calling the model's head does more than "
    "multiply by its weight: it has a hook or an adapter, or is sharded on its own"
)
CHANGED_LOGITS = (
    "the loss of a patched model saved the logits themselves, not a copy, and they have since been "
    "changed in place. Write `logits = logits / t` for `logits /= t`, or change a clone"
)


def causal_lm_loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """As transformers' `ForCausalLMLoss`, which takes any call that our kernels do not."""
    options = num_items_in_batch, ignore_index, shift_labels
    if isinstance(logits, DeferredLogits):
        return reduced(logits.cross_entropy, labels, *options)
    if takes(logits, vocab_size, labels if shift_labels is None else shift_labels):
        return reduced(
            functools.partial(of_logits, explained_cross_entropy, logits), labels, *options
        )
    return sys.modules[HOME].ForCausalLMLoss(logits, labels, vocab_size, *options, **kwargs)


def takes(logits: Any, vocab_size: int, labels: Any) -> bool:
    if not (is_plain(logits) and is_plain(labels)) or needs_pytorchs_ops():
        return False
    return (
        logits.dtype in FLOATS
        and (logits.is_cuda or logits.is_cpu)
        and labels.dtype == torch.int64
        and logits.shape[-1] == vocab_size
        and logits.numel() == labels.numel() * vocab_size
        and fuses_layers(logits)
    )


def explained_cross_entropy(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    loss = cross_entropy(logits, target, **options)
    if loss.requires_grad and not is_dynamo_compiling():
        loss.grad_fn.if_changed = CHANGED_LOGITS  # type: ignore[union-attr]
    return loss


def of_logits(function: Any, logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    return function(logits, target.to(logits.device).reshape(logits.shape[:-1]), **options)


def reduced(
    loss_of: Any, labels: Tensor, count: Any, ignore_index: int, shifted: Tensor | None
) -> Tensor:
    """Each token is to predict the next. With a `count` of tokens, the sum is divided by that."""
    if shifted is None:
        shifted = nn.functional.pad(labels, (-1, 1), value=ignore_index)
    loss = loss_of(shifted, ignore_index=ignore_index, reduction="mean" if count is None else "sum")
    if count is None:
        return loss
    return loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


class DeferringHead:
    def __init__(self, head: Any) -> None:
        self._head = head

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def __call__(self, hidden: Tensor) -> Any:
        head = self._head
        if not (only_multiplies(head) and is_plain(hidden)) or needs_pytorchs_ops():
            if not is_dynamo_compiling():
                warnings.warn(KEEPS_LOGITS, stacklevel=2)
            return head(hidden)
        weight, bias = weight_and_bias(head)
        if gemm_dtype(hidden, weight, bias) is None or not fuses_layers(weight):
            return head(hidden)
        return DeferredLogits((hidden.to(weight.device), weight, bias))


def only_multiplies(head: Any) -> bool:
    """A head that was put in later, as by `resize_token_embeddings`, has not been swapped."""
    if not forward_only_multiplies(head) or has_global_hooks():
        return False
    return only_runs_forward(head, head._parameters["weight"].device)


@functools.cache
def is_as_known(theirs: Any, bindings: tuple[Binding, ...]) -> bool:
    def by_definition(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
        losses = -logits.log_softmax(-1).gather(-1, target.clamp(min=0)[..., None])[..., 0]
        return getattr(losses[target != ignore_index], reduction)()

    with apart_from_caller():
        logits, (labels, shifted) = torch.randn(2, 9, 5).float(), torch.randint(5, (2, 2, 9))
        loss_of = functools.partial(of_logits, by_definition, logits)
        for count, ignored, given in (None, -100, None), (7, 3, None), (None, 1, shifted):
            options = {"num_items_in_batch": count, "ignore_index": ignored, "shift_labels": given}
            try:
                found = theirs(logits, labels, 5, **options)
            except (RuntimeError, TypeError, ValueError):  # another library's, for GPUs only
                return False
            if not is_same(reduced(loss_of, labels, count, ignored, given), found):
                return False
    return True
