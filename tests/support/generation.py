"""Tiny models whose decode steps are fused, and how the tests drive and watch them."""

import collections
import copy
import inspect

import torch

from quack_aot import patch
from quack_aot.nn.decoding import calls
from quack_aot.runtime.inspection import trace_kernel

from . import decoders, sparse_models
from .decoders import LAYERS, tokens, transformers
from .packs import if_fused
from .patching import error

SPARSE = [x for x in sparse_models.FAMILIES if x != "deepseek_v3"]
FAMILIES = [*decoders.FAMILIES, *SPARSE]
HEADS = {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
"""The smallest that the attention kernel takes."""
PROMPT = 4
WHOLE, BY_LAYER = if_fused({"prologue": 1, "layer": LAYERS, "head": 1}), if_fused({"layer": LAYERS})
"""The native calls of a step."""


def build(family="llama", device="cpu", **options):
    sizes = HEADS | {"hidden_size": 128} if family == "olmoe" else HEADS
    sizes = sizes | {"attention": "eager"} if family == "gemma2" else sizes  # for its softcap
    maker = sparse_models if family in sparse_models.FAMILIES else decoders
    return maker.build(family, device, **sizes | options).eval()


def sides(family="llama", device="cpu", **options):
    """(patched, unpatched, unpatched in fp32)"""
    return decoders.sides(build(family, device, **options))


def patched(family="llama", device="cpu", **options):
    patch(model := build(family, device, **options))
    return model


def new_cache(model, kind="dynamic", capacity=12):
    """A `whole` one keeps all its keys, though the model has a window."""
    if kind == "static":
        return transformers.StaticCache(model.config, max_cache_len=capacity)
    return transformers.DynamicCache(config=None if kind == "whole" else model.config)


def with_cache(model, cache):
    """As a keyword, whose name differs between releases."""
    parameters = inspect.signature(transformers.LlamaForCausalLM.forward).parameters
    return {"cache" if "cache" in parameters else "past_key_values": cache}


@torch.no_grad()
def step(model, cache, ids, **inputs):
    return model(input_ids=ids, **with_cache(model, cache), **inputs)


def prefilled(model, kind="dynamic", batch=2, length=PROMPT, **options):
    cache = new_cache(model, kind, **options)
    step(model, cache, tokens(model.device, (batch, length)))
    return cache


def next_ids(model, batch=2, seed=1):
    return tokens(model.device, (batch, 1), seed)


def left_padding(ids, counts):
    """The mask of rows that start with so many pads."""
    starts = torch.tensor(counts, device=ids.device)[:, None]
    return (torch.arange(ids.shape[1], device=ids.device) >= starts).long()


def feed(model, cache, ids, mask=None, prompt=PROMPT, prefill=None):
    """The logits of each token after the prompt, with the inputs that `generate` would give."""
    logits = []
    for end in range(prompt, ids.shape[1] + 1):
        start, inputs = (end - 1) * (end > prompt), {}
        if mask is not None:
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, start:end]
            inputs = {"attention_mask": mask[:, :end].clone(), "position_ids": positions}
        runner = prefill if prefill and not start else model
        logits.append(step(runner, cache, ids[:, start:end], **inputs).logits)
    return torch.cat(logits[1:], 1)


def contents(cache):
    return torch.cat([x.flatten() for layer in cache.layers for x in (layer.keys, layer.values)])


def counters(cache):
    names = "cumulative_length", "cumulative_length_int"
    return [(x.keys.shape, *(int(getattr(x, y, -1)) for y in names)) for x in cache.layers]


def assert_as_accurate(ours, theirs, exact):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert error(ours, exact) <= 1.5 * error(theirs, exact) < 0.1 * exact.norm()


def assert_steps_alike(model, original, cache, ids, **inputs):
    """One step of each, the original's on a copy of the cache."""
    expected = step(original, copy.deepcopy(cache), ids, **inputs).logits
    found = step(model, cache, ids, **inputs).logits
    assert error(found, expected) < 0.04 * expected.float().norm()
    return found


class Calls:
    """The decode path's native calls from now on."""

    def __init__(self, monkeypatch):
        self.counts, self.kernels, run = collections.Counter(), [], calls.Call.run

        def counted(call, into=None, **alike):
            given = call.arguments
            kind = "layer" if "keys" in given else "head" if "h" in given else "prologue"
            self.counts[kind] += 1
            with trace_kernel("") as launches:
                results = run(call, into, **alike)
            assert bool(launches) == bool(call.plan.steps)
            assert launches or not any(getattr(x, "is_cuda", 0) for x in given.values())
            self.kernels += [x.kernel for x in launches]
            return results

        monkeypatch.setattr(calls.Call, "run", counted)

    def take(self, steps=1):
        """How many of each kind there were in each of so many steps."""
        counts = {name: count / steps for name, count in self.counts.items()}
        self.counts.clear()
        return counts


def compare(family, device, kind, calls, padded, by_layer=False, steps=4, **options):
    """Four steps fill a window of 5, and go past it."""
    models = sides(family, device, **options)
    if by_layer:
        models[0].model.norm.register_forward_hook(lambda *_: None)
    ids = tokens(device, (2, PROMPT + steps))
    mask = left_padding(ids, (0, 2)) if padded else None
    caches = [new_cache(x, kind) for x in models]
    prefills = models[1], None, None
    logits = [
        feed(x, y, ids, mask, prefill=z) for x, y, z in zip(models, caches, prefills, strict=True)
    ]
    assert calls.take(steps) == (BY_LAYER if by_layer else WHOLE)
    assert_as_accurate(*logits)
    assert counters(caches[0]) == counters(caches[1])
    if not padded:  # what a pad's keys hold differs between dtypes
        assert_as_accurate(*map(contents, caches))
