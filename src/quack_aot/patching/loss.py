"""The loss of a `transformers` language model, on our kernels.

The model's own forward runs. It finds our function as its `loss_function`, and with `logits=False`
a head that puts its work off until the loss is taken.
"""

import functools
import inspect
import sys
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..nn.children import forward_only_multiplies, has_global_hooks, is_plain, weight_and_bias
from ..ops.rows.cross_entropy import cross_entropy
from .cards import fuses_layers
from .deferred import DeferredLogits
from .forwards import FLOATS, gemm_dtype, needs_pytorchs_ops
from .generation.model import decode_model
from .probing import apart_from_caller, is_same, names_in
from .recipe import RECIPE, Binding, Recipe, still_holds
from .trace import UnsupportedPattern
from .wrappers import WithChild, only_runs_forward, own_class, reaches_class_forward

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


@dataclass(frozen=True)
class LanguageModel:
    theirs: Any
    """The loss function that ours stands for."""
    head: str | None
    """The child that computes the logits, if the forward is seen to call it."""

    def run(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None for a call that the original forward must take as it is."""
        if self.head is None:
            return None
        if kwargs.get("labels") is None:
            return decode_model(model, self.head, args, kwargs)
        if not getattr(model, NO_LOGITS, False):  # the compiler would not guard a test with `in`
            return None
        if model.loss_function is not causal_lm_loss:
            return None
        view = WithChild(model, self.head, DeferringHead(model._modules[self.head]))
        return own_class(model).forward(view, *args, **kwargs)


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


def can_leave_out_logits(model: Any) -> bool:
    recipe = vars(model).get(RECIPE)
    if recipe is None or recipe.kind != "loss" or recipe.whole.head is None:
        return False
    return reaches_class_forward(model) and RECIPE in vars(model._modules[recipe.whole.head])


def loss_property(original: Any) -> property:
    """For the patched class. A loss that the user sets, before or after, stays theirs."""
    own = original.loss_function

    def get(model: Any) -> Any:
        function, recipe = own.fget(model), model.__dict__.get(RECIPE)
        is_known = recipe is not None and function is recipe.whole.theirs
        return causal_lm_loss if is_known and still_holds(model, recipe) else function

    return property(get, own.fset)


def has_loss(kind: Any) -> bool:
    """Whether it is a transformers model whose forward calls its `loss_function`."""
    is_property = isinstance(inspect.getattr_static(kind, "loss_function", None), property)
    return is_property and HOME in sys.modules and "loss_function" in names_in(kind.forward)


def find_language_model(model: Any) -> Recipe:
    home = sys.modules[HOME]
    theirs = home.ForCausalLMLoss
    chosen = home.LOSS_MAPPING.get(getattr(model, "loss_type", None), theirs)
    if vars(model).get("_loss_function", chosen) is not theirs:
        raise UnsupportedPattern("its loss is not that of a causal language model")
    names = (home, "fixed_cross_entropy"), (nn.functional, "cross_entropy")
    bindings = tuple(Binding(owner, name, getattr(owner, name, None)) for owner, name in names)
    if not is_as_known(theirs, bindings):
        raise UnsupportedPattern("on tiny tensors, its loss differs from the cross-entropy")
    called, output = names_in(own_class(model).forward), model.get_output_embeddings()
    if "super" in called:  # which would refuse a `WithChild` as `self`
        called = ()
    head = next(
        (name for name, x in model._modules.items() if x is output and name in called), None
    )
    return Recipe("loss", None, bindings, whole=LanguageModel(theirs, head))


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
