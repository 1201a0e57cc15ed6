"""What callers do with a cache between steps."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
from support import packs
from support.decoders import LAYERS, tokens, transformers
from support.generation import (
    PROMPT,
    WHOLE,
    assert_steps_alike,
    contents,
    feed,
    left_padding,
    new_cache,
    next_ids,
    patched,
    prefilled,
    sides,
    step,
    with_cache,
)

from quack_aot.patching.generation import caches
from quack_aot.runtime import launch

pytestmark = packs.on_hopper


def address(cache):
    return cache.layers[0].keys.untyped_storage().data_ptr()


def started(model, **options):
    """A cache whose layers hold views of our buffers."""
    step(model, cache := prefilled(model, **options), next_ids(model))
    return cache


def shallow_copy(cache):
    other = copy.copy(cache)
    other.layers = [copy.copy(x) for x in cache.layers]
    return other


def test_a_growing_sequence_needs_no_copy_and_no_plan(make, calls):
    model = patched("qwen2", make.device)
    ids, cache = tokens(make.device, (2, 8)), new_cache(model)
    mask = left_padding(ids, (0, 2))
    feed(model, cache, ids[:, : PROMPT + 1], mask[:, : PROMPT + 1])
    before = address(cache), launch.prepare.cache_info().misses
    for end in range(PROMPT + 2, 9):
        inputs = {
            "attention_mask": mask[:, :end].clone(),
            "position_ids": ids[:, :end].clone()[:, -1:],
        }
        step(model, cache, ids[:, :end].clone()[:, -1:], **inputs)
    assert (address(cache), launch.prepare.cache_info().misses) == before
    assert calls.take(4) == WHOLE


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_full_buffer_is_replaced(family, make, calls, monkeypatch):
    monkeypatch.setattr(caches, "capacity_for", lambda held: held + 2)
    model, original, _ = sides(family, make.device)
    cache, buffers = prefilled(original), []
    for seed in range(5):
        assert_steps_alike(model, original, cache, next_ids(model, seed=seed))
        buffers.append(cache.layers[0].keys.untyped_storage())
    assert len({x.data_ptr() for x in buffers}) == 3 and calls.take(5) == WHOLE


def test_capacities_are_few_and_waste_little():
    capacities = [caches.capacity_for(held) for held in range(1 << 17)]
    assert all(32 < x - held <= max(288, held / 7) for held, x in enumerate(capacities))
    assert len(set(capacities)) < 100


COPIES = {
    "shallow": shallow_copy,
    "deep": copy.deepcopy,
    "pickled": lambda cache: pickle.loads(pickle.dumps(cache)),
}


@pytest.mark.parametrize("how", COPIES)
def test_two_continuations_of_one_cache_stay_apart(how, make, calls):
    model, original, _ = sides("qwen2", make.device)
    first = started(model)
    second = COPIES[how](first)
    assert_steps_alike(model, original, second, next_ids(model, seed=2))
    held = contents(second)
    assert_steps_alike(model, original, first, next_ids(model, seed=3))
    assert contents(second).equal(held) and not contents(first).equal(held)
    assert calls.take(3) == WHOLE


def halve_values(cache, order):
    for layer in cache.layers:
        layer.values = layer.values / 2


def halve_behind_the_tensor(cache, order):
    for layer in cache.layers:
        layer.keys.data = layer.keys.data / 2


EDITS = {
    "crop": lambda cache, order: cache.crop(-2),
    "reorder": lambda cache, order: cache.reorder_cache(order),
    "select": lambda cache, order: cache.batch_select_indices(order[:1]),
    "repeat": lambda cache, order: cache.batch_repeat_interleave(2),
    "new values": halve_values,
    "new data": halve_behind_the_tensor,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_cache_goes_on_and_overwrites_nothing(edit, make, calls):
    model, original, _ = sides("llama", make.device)
    cache = started(model)
    earlier = [x.keys[:] for x in cache.layers]
    held = torch.stack(earlier)
    EDITS[edit](cache, torch.tensor([1, 0], device=make.device))
    assert_steps_alike(model, original, cache, next_ids(model, len(cache.layers[0].keys), 2))
    assert torch.stack(earlier).equal(held) and calls.take(2) == WHOLE


def test_a_window_that_records_its_past_can_be_cropped(make, calls):
    model, original, _ = sides("mistral", make.device)
    ours, theirs = prefilled(original, length=6), prefilled(original, length=6)
    for runner, cache in (model, ours), (original, theirs):
        cache.activate_past_recording()
        step(runner, cache, next_ids(model))
        assert cache.layers[0].keys.shape[2] == 5
        cache.crop(-1)
    assert contents(ours).equal(contents(theirs))
    assert_steps_alike(model, original, ours, next_ids(model, seed=2))
    assert calls.take(2) == WHOLE


def test_a_cache_moves_between_inference_mode_and_gradients(make, calls):
    model, original, _ = sides("llama", make.device)
    with torch.inference_mode():
        cache = started(model)
    assert_steps_alike(model, original, cache, next_ids(model, seed=2))
    assert calls.take(2) == WHOLE
    with torch.enable_grad():
        step.__wrapped__(model, cache, next_ids(model)).logits.sum().backward()
    assert not calls.take() and all(x.grad is not None for x in model.parameters())
    step(model, cache, next_ids(model))
    assert calls.take() == WHOLE and not cache.layers[0].keys.requires_grad


def test_a_trained_prefix_of_a_frozen_model_gets_its_gradient(make, calls):
    model = patched("llama", make.device).requires_grad_(False)
    prefix = (cache := prefilled(model)).layers[1].values.requires_grad_()
    model(next_ids(model), **with_cache(model, cache)).logits.sum().backward()
    assert prefix.grad.any() and calls.take()["layer"] == LAYERS - 1


@pytest.mark.parametrize("length", [6, 7, 2**40, -1])
def test_a_position_outside_a_static_cache_writes_nothing(length, make, calls):
    model = patched("llama", make.device)
    cache = prefilled(model, "static", capacity=6)
    memory = torch.full((LAYERS, 2, 4, *cache.layers[0].keys.shape[1:]), 3.0).to(contents(cache))
    for layer, (keys, values) in zip(cache.layers, memory, strict=True):
        layer.keys, layer.values = keys[1:3].copy_(layer.keys), values[1:3].copy_(layer.values)
        layer.cumulative_length.fill_(length)
    before = memory.clone()
    step(model, cache, next_ids(model))
    assert memory.equal(before) and calls.take() == WHOLE


def test_buffers_are_freed_with_their_views():
    model = patched()
    cache = started(model)
    gc.collect()
    count, buffer = len(caches.rooms), weakref.ref(cache.layers[0].keys._base)
    cache.reorder_cache(torch.tensor([1, 0]))
    assert buffer() is None and len(caches.rooms) == count - LAYERS


def test_a_pickled_cache_holds_no_stale_memory(monkeypatch):
    model, new_empty = patched(), torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *x, **y: new_empty(*x, **y).fill_(7))
    for layer in pickle.loads(pickle.dumps(started(model))).layers:
        for view in layer.keys, layer.values:
            whole = view.new_zeros(0).set_(view.untyped_storage())
            assert whole.numel() > view.numel() >= whole.count_nonzero()


class OwnLayer(transformers.DynamicLayer):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys, 2 * values, *args, **kwargs)


def test_a_cache_that_updates_otherwise_is_called(make, calls, monkeypatch):
    model, original, _ = sides("llama", make.device)
    step(
        original,
        cache := transformers.Cache(layer_class_to_replicate=OwnLayer),
        tokens(make.device),
    )
    assert_steps_alike(model, original, cache, next_ids(model))

    cache, update = prefilled(original), transformers.DynamicLayer.update
    doubling = functools.wraps(update)(lambda x, k, v, *_, **__: update(x, k, 2 * v))
    monkeypatch.setattr(transformers.DynamicLayer, "update", doubling)
    assert_steps_alike(model, original, cache, next_ids(model))
    assert "layer" not in calls.take()


def test_an_empty_cache_and_one_of_another_batch_are_left_to_the_model(make, calls):
    model, original, _ = sides("llama", make.device)
    assert_steps_alike(model, original, cache := new_cache(model), next_ids(model))
    held = contents(cache)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        step(model, cache, next_ids(model, 3))
    assert "layer" not in calls.take() and contents(cache).equal(held)
