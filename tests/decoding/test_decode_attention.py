"""Attention of one new token a sequence. `test_untuned_kernels` runs its kernels' edge cases."""

import math

import pytest
import torch
from support import packs
from support.operands import Operands
from torch.nn.functional import scaled_dot_product_attention

from quack_aot import batch_invariant
from quack_aot.core.attention import HEAD_TILES, MAX_TERMS
from quack_aot.ops.decoding.attention import (
    ATTENTION,
    SCALARS,
    AttentionOptions,
    attend,
    can_attend,
    mask_arguments,
    takes_mask,
)
from quack_aot.ops.decoding.linear import linear
from quack_aot.planning.decoding.attention import KeySplit, key_split
from quack_aot.runtime import launch
from quack_aot.runtime.chain import Chain, Steps
from quack_aot.testing import tensors
from quack_aot.testing.cases import edge_cases, first_wrong
from quack_aot.testing.views import View

if packs.ARCH != "sm_90a":
    pytest.skip("only Hopper has these kernels", allow_module_level=True)
OPTIONS = AttentionOptions(scale=0.125)
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
on_kernels = pytest.mark.parametrize("make", ["emulated", CUDA], indirect=True)
ATTEND = Chain(lambda steps, x, options: {"out": attend(steps, x, options)}, SCALARS)


def inputs(make, batch=2, capacity=40, heads=6, kv_heads=2, head_dim=64):
    cache = batch, kv_heads, capacity, head_dim
    qkv = make.normal(batch, (heads + 2 * kv_heads) * head_dim)
    return {"qkv": qkv, "keys": make.normal(*cache), "values": make.normal(*cache)}


def attended(given, position, mask=None, options=OPTIONS):
    arguments = given | mask_arguments(mask) | {"position": float(position)}
    return launch.run(ATTEND, arguments, options)["out"]


def assert_near_pytorch(found, given, position, mask=None):
    """The cache has the new token by now."""
    keys, values = (given[x][:, :, : position + 1].float() for x in ("keys", "values"))
    q = given["qkv"][:, : found.shape[1]].float().unflatten(1, (-1, 1, keys.shape[3]))
    mask = None if mask is None else mask[:, None, None].bool()
    expected = scaled_dot_product_attention(q, keys, values, mask, scale=0.125, enable_gqa=True)
    assert (found - expected.flatten(1)).abs().max() < 2**-7 * expected.abs().max()


def test_the_definition_passes_the_kernels_cases(monkeypatch):
    monkeypatch.setattr(tensors, "DEVICE", "cpu")
    torch.manual_seed(0)
    assert first_wrong(edge_cases("attention_d64_q16_bf16")) is None


def test_a_sequence_and_its_mask_grow_with_no_new_plan(make):
    given, plans = inputs(make), set()
    for position in range(14, 19):
        mask = torch.ones(2, position + 1, dtype=torch.int64, device=make.device)
        mask[1, :5] = 0
        assert_near_pytorch(attended(given, position, mask), given, position, mask)
        plans.add(launch.prepare.cache_info().misses)
    assert len(plans) == 1


@on_kernels
@pytest.mark.parametrize("heads", [2, 20])
def test_a_sequences_bits_depend_on_no_other_nor_on_the_padding_they_cause(make, heads):
    """Sums of values that cancel show any change in the order of the sums."""
    alone = inputs(make, 1, 601, heads, 1)
    alone["keys"][:, :, 300:600] = alone["keys"][:, :, :300]
    alone["values"][:, :, 300:600] = -alone["values"][:, :, :300].mul_(2**14)
    together = inputs(make, 3, 4200, heads, 1)
    mask = torch.ones(3, 638, dtype=torch.bool, device=make.device)
    together["qkv"][1], mask[1, :37] = alone["qkv"][0], False
    for name in "keys", "values":
        together[name][1].fill_(math.nan)[:, 37:638] = alone[name][0]
    with batch_invariant():
        found = attended(alone, 600)
        assert found.isfinite().all() and torch.equal(found[0], attended(together, 637, mask)[1])


@pytest.mark.parametrize("name", ["qkv", "keys", "values"])
def test_a_nan_that_is_seen_reaches_only_its_own_heads(make, name):
    given = inputs(make)
    given[name][(0, 0) if name == "qkv" else (0, 0, 3)] = math.nan
    spoilt = attended(given, 20).isnan().view(2, 6, 64).all(-1)
    assert spoilt[0].tolist() == [True, *[name != "qkv"] * 2, False, False, False]
    assert not spoilt[1].any()


def test_scores_beyond_the_range_of_exp(make):
    given = inputs(make, capacity=300)
    given["qkv"][:, :384] *= 200
    assert_near_pytorch(attended(given, 290), given, 290)


@pytest.mark.parametrize("make", ["emulated"], indirect=True)
def test_heads_of_a_cache_may_lie_over_32_bits_apart(make):
    given = inputs(make, 1)
    far = torch.empty_strided((1, 2, 40, 64), (0, 2**31 + 64, 64, 1), dtype=torch.bfloat16)
    given["keys"] = far.copy_(given["keys"])
    assert_near_pytorch(attended(given, 30), given, 30)


def projected(steps, x, _):
    out = attend(steps, x, OPTIONS)
    return {"out": out, "y": linear(steps, out, [x["weight"]], advance=x["length"]).out}


@pytest.mark.parametrize("make", [CUDA], indirect=True)
def test_a_graph_follows_the_length_and_stops_writing_at_the_end(make):
    given, chain = inputs(make), Chain(projected)
    given |= {"weight": make.normal(64, 384), "length": torch.tensor(0, device="cuda")}
    launch.run(chain, dict(given), None)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = launch.run(chain, dict(given), None)["out"]
    given["length"].fill_(36)
    for position in range(36, 40):
        given["qkv"].normal_(generator=make.generator)
        graph.replay()
        assert_near_pytorch(out, given, position)
    before = given["keys"]._base.clone()
    for _ in range(3):
        graph.replay()
    torch.testing.assert_close(given["keys"]._base, before, rtol=0, atol=0, equal_nan=True)
    assert given["length"] == 43 and out.isfinite().all()


@pytest.mark.parametrize("tile", HEAD_TILES)
def test_a_split_of_over_two_fits_the_card_at_once(tile):
    gpu, kernel = packs.h100(), packs.shipped().kernels[tile.kernel("bf16")]
    for jobs in range(1, 300):
        for keys in 0, 100, 576, 32768:
            split = key_split(gpu, kernel, jobs, keys, invariant=False)
            assert min(split) >= 1 and max(split) <= MAX_TERMS
            assert tile.smem_bytes(tile.queries, split.cluster) <= kernel.smem_bytes
            assert split in (KeySplit(1), KeySplit(2)) or jobs * split.parts <= gpu.resident(
                2, split.cluster
            )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda make: {"qkv": make.normal(2, 576)}, "576 columns are not q, k and v"),
        (lambda make: {"values": make.normal(2, 2, 39, 64)}, "values must have shape"),
        (lambda make: {"keys": make.normal(2, 2, 40, 64).float()}, "keys cannot be torch.float32"),
        (lambda make: {"cos": make.normal(1, 64)}, "cos and sin must come together"),
        (lambda make: dict.fromkeys(("cos", "sin"), make.normal(3, 64)), "each of 2 sequences"),
        (lambda make: dict.fromkeys(("cos", "sin"), make.normal(1, 128)), "fits heads of 64"),
        (lambda make: {"sinks": make.normal(2)}, r"sinks must have shape \(6,\)"),
        (lambda make: {"length": torch.ones(2, dtype=torch.int64)}, "length cannot be"),
    ],
)
def test_a_wrong_call_is_refused(change, message):
    make, steps = Operands("cpu"), Steps(torch.device("cpu"), invariant=False)
    given = inputs(make) | change(make)
    assert not can_attend(steps, given, OPTIONS)
    with pytest.raises(ValueError, match=message):
        attend(steps, given, OPTIONS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda make: inputs(make, head_dim=20), "multiple of 8 up to 256, got 20"),
        (lambda make: inputs(make, head_dim=512), "up to 256, got 512"),
        (lambda make: dict.fromkeys(("cos", "sin"), make.normal(1, 24)), "pairs .* got 12"),
        (lambda make: {"qkv": make.normal(2, 640, view=View(offset=1))}, "qkv must have contig"),
        (lambda make: {"keys": make.normal(2, 40, 2, 64).transpose(1, 2)}, "a head's keys"),
    ],
)
def test_what_the_kernels_cannot_take_is_refused(stand_in, change, message):
    make, steps = Operands("cpu"), Steps(torch.device("cuda", 0), invariant=False)
    assert can_attend(steps, inputs(make), OPTIONS)
    given = inputs(make) | change(make)
    assert not can_attend(steps, given, OPTIONS)
    with pytest.raises(ValueError, match=message):
        launch.run(ATTENTION, given | dict.fromkeys(SCALARS, 0.0), OPTIONS)


def test_the_forms_of_a_mask(make):
    given = inputs(make)
    shown = torch.arange(42, device=make.device).view(21, 2).T % 3 != 0
    added = make.normal(2, 1, 1, 21).zero_().masked_fill_(~shown[:, None, None], -math.inf)
    expected = attended(given, 20, shown)
    assert_near_pytorch(expected, given, 20, shown)
    for mask in shown.float(), shown[:, None, None], added:
        assert torch.equal(attended(given, 20, mask), expected)
    for shape in (3, 21), (2, 6, 1, 21), (2, 1, 2, 21), (2, 1, 21):
        assert not takes_mask(torch.ones(shape), 2)
