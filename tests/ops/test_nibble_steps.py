"""The steps on 4-bit weights, beside a GEMM on their values. Integers make the sums exact."""

import pytest
import torch
from support import packs

from quack_aot import batch_invariant, explain, trace_kernel
from quack_aot.core.activations import GATED, activate
from quack_aot.core.nibbles import ORDER
from quack_aot.ops.gemm import nibble_op
from quack_aot.ops.gemm import nibble_steps as w4
from quack_aot.ops.gemm.grouped_steps import ActivationSpec
from quack_aot.ops.gemm.nibble_definition import codes_of, dequantized, packed_codes
from quack_aot.ops.gemm.scaled_steps import Scaled
from quack_aot.runtime.chain import Chain, Steps
from quack_aot.runtime.launch import run
from quack_aot.testing import tensors
from quack_aot.testing.views import View
from quack_aot.testing.w4_weights import Quantization

INT4, MXFP4 = Quantization(), Quantization("mxfp4")
ZERO_POINTS = Quantization(group_size=32, zero_points=True, scale_dtype="fp16", padded=True)


@pytest.fixture(params=["chosen", "unpacked"])
def way(request, make, monkeypatch):
    monkeypatch.setattr(tensors, "DEVICE", make.device)
    torch.manual_seed(0)
    if request.param == "unpacked":
        monkeypatch.setattr(nibble_op, "should_unpack", lambda *_: True)
    return request.param


def chained(function, weights, **given):
    """`function(steps, weights, **given)` as one plan. It returns its results by name."""

    def step(steps, own, options):
        found = [Scaled(own.pop(f"data{i}"), own.pop(f"scale{i}")) for i in range(len(weights))]
        return function(steps, found, **own)

    given |= {f"{name}{i}": x for i, y in enumerate(weights) for name, x in y._asdict().items()}
    return run(Chain(lambda steps, own, options: step(steps, dict(own), options)), given, None)


def product_step(steps, weights, x):
    return {"out": w4.product(steps, x, weights)}


def values(weights):
    return torch.cat([dequantized(x) for x in weights], -2).double()


def test_the_layout_is_as_the_kernels_are_told():
    codes = torch.randint(16, (2, 3, 96), dtype=torch.uint8)
    data = packed_codes(codes)
    nibbles = torch.stack([data & 15, data >> 4], -1).view(-1, 32)
    assert torch.equal(nibbles, codes.view(-1, 32)[:, ORDER]) and torch.equal(codes_of(data), codes)


@pytest.mark.parametrize("kinds", [[MXFP4], [ZERO_POINTS] * 3, [INT4, ZERO_POINTS]])
def test_weights_side_by_side(make, way, kinds):
    weights = [x.weight((n, 160)) for x, n in zip(kinds, (37, 8, 130), strict=False)]
    whole = values(weights)
    x, bias = make.ints(9, 160, view=View(offset=1)), make.ints(37, dtype=torch.float32)
    c = make.ints(9, len(whole))

    def step(steps, own, x, bias, c):
        biases = [bias, None, None][: len(own)]
        return {"out": w4.product(steps, x, own, biases=biases, C=c, dtype=torch.float32)}

    expected = x.double() @ whole.T + c
    expected[:, :37] += bias
    assert torch.equal(chained(step, weights, x=x, bias=bias, c=c)["out"], expected.float())


@pytest.mark.parametrize("in_groups", [False, packs.hopper_case(True)])
@pytest.mark.parametrize("order", ["apart", "halves", "interleaved", "ungated"])
def test_activated(make, way, order, in_groups):
    name, experts = "relu" if order == "ungated" else "reglu", (3,) * in_groups
    weights = [INT4.weight((*experts, n, 96)) for n in ((24, 24) if order == "apart" else (48,))]
    given = {"x": make.ints(7, 96), "bias": make.ints(*experts, 48)}
    if in_groups:
        for key, x in ("offsets", [0, 3, 3, 5]), ("index", [6, 0, 2, 2, 1]):
            given[key] = torch.tensor(x, dtype=torch.int32, device=make.device)
        owners = [0, 0, 0, 2, 2]
        rows = given["x"][given["index"]].double()
        sums = torch.einsum("rk,rnk->rn", rows, values(weights)[owners]) + given["bias"][owners]
    else:
        given["C"] = make.ints(7, 48)
        sums = given["x"].double() @ values(weights).T + given["bias"] + given["C"]
    if order in ("apart", "halves"):
        sums = torch.stack(sums.chunk(2, 1), 2).flatten(1)

    def step(steps, own, x, **others):
        activation = ActivationSpec(name, None, ("B", "bias") * (order == "halves"))
        others |= {"weight_up": own[1] if order == "apart" else None, "store_preact": True}
        return w4.activated(steps, x, own[0], activation, **others)._asdict()

    found = chained(step, weights, **given)
    result = activate(name, [sums[:, ::2], sums[:, 1::2]] if name in GATED else [sums])
    assert torch.equal(found["preact"], sums.bfloat16())
    assert torch.equal(found["postact"], result.bfloat16())


@pytest.mark.parametrize("way", ["chosen"], indirect=True)
@pytest.mark.parametrize(("m", "n"), [(0, 8), (3, 0)])
def test_nothing_to_multiply(make, way, m, n):
    assert chained(product_step, [INT4.weight((n, 64))], x=make.ints(m, 64))["out"].shape == (m, n)


@pytest.mark.gpu
@pytest.mark.parametrize("make", ["cuda"], indirect=True)
@pytest.mark.parametrize("way", ["chosen"], indirect=True)
def test_a_rows_bits_do_not_depend_on_the_others(make, way):
    weights, x = [ZERO_POINTS.weight((1000, 2880))], make.normal(5000, 2880)
    with batch_invariant():
        whole, *parts = (chained(product_step, weights, x=x[:m])["out"] for m in (5000, 1, 40, 300))
    assert all(torch.equal(part, whole[: len(part)]) for part in parts)


@packs.on_hopper
@pytest.mark.parametrize("make", ["emulated"], indirect=True)
@pytest.mark.parametrize("way", ["chosen"], indirect=True)
def test_explain_names_the_launch(make, way):
    with trace_kernel("step") as launches:
        chained(product_step, [INT4.weight((256, 2048))], x=make.ints(20, 2048))
    found = explain(20, 256, 2048, weights="int4", gpu="h100")
    assert [(y.kernel, y.cluster) for y in launches] == [(*found.launches, found.split_k)]


@packs.on_hopper
def test_only_very_many_rows_are_unpacked_and_never_inside_batch_invariant():
    def first_launch(m):
        return explain(m, 4096, 4096, weights="mxfp4", gpu="h100").launches[0]

    assert first_launch(200).startswith("w4_") and first_launch(65_536) == "unpack_mxfp4_bf16"
    with batch_invariant():
        assert first_launch(65_536).startswith("w4_")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"weights": "int3"}, "weights must be one of"),
        ({"weights": "int4", "layout": "nn"}, "layout is 'nn', but int4 takes only"),
        ({"weights": "int4", "batch": 2}, "a batch as groups"),
    ],
)
def test_explain_refuses(options, said):
    with pytest.raises(ValueError, match=said):
        explain(1, 64, 64, gpu="h100", **options)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda x, y: (x[:, :32], y), r"a weight has shape \(8, 64\); it must be \(8, 32\)"),
        (lambda x, y: (x.float(), y), "it must be a matrix in bf16 or fp16"),
        (lambda x, y: (x, y._replace(scale=y.scale.float())), "scales are torch.float32"),
        (lambda x, y: (x, y._replace(scale=y.scale.repeat(1, 3))), "are not those of an int4"),
        (lambda x, y: (x, y._replace(data=y.data[:, :8])), "with K a multiple of 32"),
    ],
)
def test_a_bad_operand_is_named(monkeypatch, change, said):
    monkeypatch.setattr(tensors, "DEVICE", "cpu")
    x, weight = change(torch.ones(2, 64, dtype=torch.bfloat16), INT4.weight((8, 64)))
    with pytest.raises((TypeError, ValueError), match=said):
        w4.product(Steps(x.device, False), x, [weight])
