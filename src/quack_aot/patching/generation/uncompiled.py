"""Keeping `generate` from compiling a model whose whole steps are fused.

With a static cache it would compile the model, which takes long and gives slower steps. It would
also build 4-D masks for the compiler, and a whole step takes only the 2-D one.
"""

import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from ...planning.decoding.attention import head_obstacle
from ...planning.decoding.prologue import TABLES
from ..recipe import RECIPE, still_holds
from ..wrappers import reaches_class_forward
from . import caches
from .layer import may_decode
from .model_reading import STATES, embedding_weight, remembered
from .reading import INNER_OUTPUTS

COMPILES, MASKS = "_valid_auto_compile_criteria", "create_masks_for_generate"
MASKS_HOME = "transformers.masking_utils"

uncompiled: weakref.WeakSet[Any] = weakref.WeakSet()
"""The static caches on which `generate` last chose not to compile."""


def generation_methods(original: Any) -> dict[str, Any]:
    """For the patched class. A caller who gives a `compile_config` still gets the compiler."""
    if not hasattr(original, COMPILES) or hasattr(original, MASKS):
        return {}

    def compiles(model: Any, model_kwargs: dict[str, Any], generation_config: Any) -> bool:
        if caches.is_known(cache := cache_in(model_kwargs)) and cache.is_compileable:
            if generation_config.compile_config is None and takes_steps(model, model_kwargs):
                uncompiled.add(cache)
                return False
            uncompiled.discard(cache)
        return getattr(original, COMPILES)(model, model_kwargs, generation_config)

    return {COMPILES: compiles, MASKS: staticmethod(create_masks)}


def create_masks(*args: Any, **kwargs: Any) -> Any:
    """Given a 2-D mask, the model's forward builds what a step needs."""
    if not args and cache_in(kwargs) in uncompiled:
        return kwargs["attention_mask"]
    return getattr(sys.modules[MASKS_HOME], MASKS)(*args, **kwargs)


def cache_in(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("cache", kwargs.get("past_key_values"))


def takes_steps(model: Any, inputs: dict[str, Any]) -> bool:
    """Whether `decode_model` would take this call's steps. A compiled model wants 4-D masks."""
    recipe, weight = vars(model).get(RECIPE), embedding_weight(model)
    if recipe is None or recipe.whole.head is None or not still_holds(model, recipe):
        return False
    if weight is None or model._compiled_call_impl or not reaches_class_forward(model):
        return False
    if any(inputs.get(name) for name in (STATES, *INNER_OUTPUTS)):
        return False
    by_sequence = map(inputs.get, ("attention_mask", "position_ids"))
    batch = max((len(x) for x in by_sequence if isinstance(x, Tensor)), default=1)
    ids = weight.new_empty((batch, 1), dtype=torch.int64)
    if not may_decode(ids) or (found := remembered(model, recipe.whole.head, ids)).value is None:
        return False
    pairs = len(found.groups[0][TABLES[0].inv_freq])
    return not head_obstacle(found.value.layers[0].spec.head_dim, pairs)
