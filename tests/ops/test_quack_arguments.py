"""A call that spells out QuACK 0.6.5's defaults means what one without them does."""

import enum

import pytest
import torch
from support.operands import Operands

import quack_aot
from quack_aot import MLP, GemmConfig, SplitKMode


class RoundingMode(enum.IntEnum):
    RN, RS = 0, 1


SHARED = {"cu_seqlens_m": None, "A_idx": None, "tuned": True, "split_k": 1}
SHARED |= {"split_k_mode": SplitKMode.SERIAL, "dynamic_scheduler": False}
PLAIN = SHARED | {"cu_seqlens_k": None, "batch_idx_permute": None, "concat_layout": None}
ROUNDING = {"rounding_mode": RoundingMode.RN, "sr_seed": 0}
CALLS = {
    "gemm": (
        "xx",
        PLAIN
        | ROUNDING
        | {"out_quant_dim": -1, "out_transposed": False, "out_per_tensor_scale": None},
    ),
    "gemm_tuned": ("xxx", ROUNDING | {"C": None, "beta": 1.0, "add_to_output": False, "SFA": None}),
    "gemm_add": ("xxx", PLAIN),
    "gemm_add_inplace": ("xxx", PLAIN),
    "gemm_act": ("xx", SHARED | {"config": None, "concat_layout": None}),
    "gemm_dact": ("xxx", SHARED | {"colvec_scale": None, "colvec_reduce": False}),
    "layernorm": ("x", {"return_rstd": False, "return_mean": False}),
    "cross_entropy": ("xt", {"lse_partial": None}),
    "chunked_linear_cross_entropy": ("xxt", {"tuned": True, "use_scaled_exp": None}),
}


def call(name, *more, **options):
    make = Operands("cpu")
    tensors = [make.ints(8, 8) if x == "x" else torch.arange(8) for x in CALLS[name][0]]
    return getattr(quack_aot, name)(*tensors, *more, **options)


@pytest.mark.parametrize("name", CALLS)
def test_the_defaults_are_accepted(name):
    torch.testing.assert_close(call(name, **CALLS[name][1]), call(name), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("gemm", "rounding_mode", RoundingMode.RS),
        ("gemm", "sr_seed", torch.zeros(1)),
        ("gemm", "colvec_reduce", False),
        ("gemm_tuned", "beta", 0.5),
        ("gemm_dact", "sr_seed", 1),
        ("layernorm", "return_rstd", True),
        ("chunked_linear_cross_entropy", "use_scaled_exp", True),
    ],
)
def test_another_value_is_refused_by_name(name, argument, value):
    with pytest.raises(TypeError, match=argument):
        call(name, **{argument: value})


def test_cross_entropy_takes_its_options_in_quacks_order():
    weight, options = torch.arange(8.0), {"ignore_index": 3, "reduction": "sum"}
    expected = call("cross_entropy", weight=weight, **options)
    assert call("cross_entropy", None, weight, 3, "sum") == expected


def test_a_configs_fields_are_accepted_only_at_their_defaults():
    fields = {
        "num_warps": None,
        "max_swizzle_size": 8,
        "device_capacity": 9,
        "use_tma_gather": False,
    }
    assert GemmConfig(**fields) == GemmConfig()
    for name in fields:
        with pytest.raises(TypeError, match=name):
            GemmConfig(**{name: 10})


def test_gelu_erf_is_our_gelu():
    x = Operands("cpu").normal(8, 8)

    def results(name):
        torch.manual_seed(0)
        return (
            *call("gemm_act", activation=name),
            *call("gemm_dact", name),
            quack_aot.mlp_func(x, x, x, name),
            MLP(8, activation=name, dtype=x.dtype)(x),
        )

    assert all(map(torch.equal, results("gelu_erf"), results("gelu")))


def test_a_row_major_weight_in_halves_is_halved_along_n():
    """QuACK halves its K, which is not how a model stores gate and up."""
    a, b = Operands("cpu").pair(8, 16, 8, "nn")
    gate, up = (a.float() @ b.float()).chunk(2, 1)
    post = quack_aot.gemm_act(a, b, activation="reglu", concat_layout=("B",))[1]
    assert torch.equal(post, (gate.relu() * up).bfloat16())
