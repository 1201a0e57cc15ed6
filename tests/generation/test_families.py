"""Every family's decode steps, on each kind of cache, against the unpatched model and fp32."""

import itertools

import pytest
import torch
from support import packs
from support.generation import (
    BY_LAYER,
    FAMILIES,
    WHOLE,
    assert_steps_alike,
    compare,
    left_padding,
    next_ids,
    prefilled,
    sides,
)


def cases():
    """Every family runs two ways by default, and the one with both kinds of layer runs all."""
    for family, kind, by_layer in itertools.product(
        FAMILIES, ("dynamic", "static", "whole"), (False, True)
    ):
        is_quick = family == "qwen2" or (kind, by_layer) in (("whole", False), ("static", True))
        yield pytest.param(family, kind, by_layer, marks=[] if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("family", "kind", "by_layer"), list(cases()))
def test_steps_agree_with_the_unpatched_model(family, kind, by_layer, make, calls):
    compare(family, make.device, kind, calls, kind != "whole", by_layer)


@packs.on_hopper
@pytest.mark.parametrize("by_layer", [False, True], ids=["whole", "by_layer"])
def test_flash_attention_is_told_its_window_and_masks_only_padding(by_layer, make, calls):
    """Its package is not needed, as no step calls it."""
    model, original, _ = sides("qwen2", make.device)
    if by_layer:
        model.model.norm.register_forward_hook(lambda *_: None)
    model.config._attn_implementation_internal = "flash_attention_2"
    cache, ids = prefilled(original, "whole", length=9), next_ids(model)
    mask = left_padding(ids.expand(2, 10), (0, 7))
    assert_steps_alike(model, original, cache, ids, attention_mask=mask)
    assert calls.take() == (BY_LAYER if by_layer else WHOLE)


def test_a_softcap_that_the_attention_function_ignores_is_ignored(make, calls):
    try:
        compare("gemma2", make.device, "dynamic", calls, False, attention="sdpa")
    except ValueError as refusal:
        pytest.skip(f"this release of transformers refuses it: {refusal}")


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16])
def test_a_mask_of_the_callers_own(dtype, make, calls):
    model, original, _ = sides("llama", make.device)
    mask = torch.tensor([[1, 0, 0, 1, 1], [0, 1, 0, 1, 0]], device=make.device)[:, None, None]
    mask = mask.to(dtype) if dtype == torch.bool else 3 * mask.to(dtype)
    assert_steps_alike(model, original, prefilled(original), next_ids(model), attention_mask=mask)
    assert calls.take() == BY_LAYER
