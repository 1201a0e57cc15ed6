"""`experts_func`: its results and gradients, bad routing, its launches and its errors."""

import math

import pytest
import torch
from support import cards, layers, packs
from support.experts_layer import FEW, MANY, assert_same, check, exact_operands, operands, outcome
from support.layers import leaf
from support.operands import Operands, assert_exact

from quack_aot import UnsupportedDeviceError, batch_invariant, experts_func, trace_kernel
from quack_aot.core.archs import arch_of
from quack_aot.ops.experts.layer_spec import Sizes
from quack_aot.packs.pack import shipped_packs
from quack_aot.runtime import chain, launch
from quack_aot.testing import tensors as case_tensors
from quack_aot.testing.cases import is_right
from quack_aot.testing.experts_case import ExpertsCase
from quack_aot.testing.views import View

pytestmark = packs.on_hopper
real = layers.real
BIASES = ("bias1", "bias2")
EVERY = ("x", "top_k_weights", "weight1", "weight2", *BIASES)
on_both_paths = pytest.mark.parametrize("tokens", [MANY, FEW])
WAYS = {
    "plain": ((), {}),
    "biases and plus": ((*BIASES, "plus"), {}),
    "halves": (BIASES, {"concat_layout": True}),
    "gpt-oss": (BIASES, {"activation": "swiglu_oai", "limit": 0.7}),
    "up apart": (("weight_up", "bias_up", *BIASES), {"activation": "geglu"}),
    "only up's bias": (("weight_up", "bias_up"), {}),
    "ungated": (BIASES, {"activation": "relu_sq"}),
    "no activation": ((), {"activation": None}),
    "quick_gelu": (BIASES, {"activation": "quick_gelu"}),
    "recomputed": (BIASES, {"recompute": True, "concat_layout": True}),
}


@on_both_paths
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_every_option(real, way, dtype, tokens):
    optional, options = WAYS[way]
    tensors = operands(real, tokens, optional, options.get("activation", "swiglu"), dtype)
    if "limit" in options:  # the gradient jumps there, so the pre-activation must not be rounded
        for name, step in (("x", 1), ("weight1", 1 / 8), ("bias1", 1 / 8)):
            tensors[name].data.div_(step).round_().mul_(step)
    found = check(tensors, **options)
    with torch.no_grad():
        assert torch.equal(experts_func(**tensors, **options), found["out"])


@on_both_paths
@pytest.mark.parametrize("way", ["biases and plus", "up apart", "quick_gelu", "recomputed"])
def test_the_joined_plans(emulated, way, tokens):
    optional, options = WAYS[way]
    sizes = {"hidden": 16, "width": 8, "experts": 3, "top_k": 1 + (tokens == FEW)}
    activation = options.get("activation", "swiglu")
    check(operands(Operands("cpu"), tokens, optional, activation, **sizes), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("wanted", [(), EVERY], ids=["forward", "backward"])
@pytest.mark.parametrize(("order", "concat_layout"), [("n", True), ("t", False), ("t", True)])
@pytest.mark.parametrize(
    "sizes",
    [
        Sizes(2000, 8, 64, 512, 256),
        Sizes(300, 2, 8, 1024, 1536),
        Sizes(777, 3, 7, 203, 77),
        Sizes(16, 8, 32, 1024, 768),
        Sizes(33, 4, 32, 720, 360),
    ],
    ids=str,
)
def test_larger_layers_are_exact(sizes, order, concat_layout, wanted):
    chosen = range(-2, sizes.experts + 2)
    options = {"optional": (*BIASES, "plus"), "order": order, "chosen": chosen, "wanted": wanted}
    assert is_right(ExpertsCase("bf16", sizes, concat_layout=concat_layout, **options))


@pytest.mark.parametrize("wanted", [(), EVERY], ids=["forward", "backward"])
@pytest.mark.parametrize("tokens", [4, 200])
def test_the_soaks_case_is_exact_where_gradients_lend_memory_and_where_not(
    monkeypatch, tokens, wanted
):
    monkeypatch.setattr(case_tensors, "DEVICE", "cpu")
    assert is_right(
        ExpertsCase("bf16", Sizes(tokens, 3, 4, 40, 23), optional=BIASES, wanted=wanted)
    )


@on_both_paths
@pytest.mark.parametrize(
    "view", [View("t"), View("b"), View(padding=8), View(step=2, offset=1)], ids=str
)
def test_any_strides_and_a_gradient_in_its_weights_order(real, view, tokens):
    tensors = operands(real, tokens, (*BIASES, "plus"))
    for name, x in tensors.items():
        moved = real.ints(*x.shape, dtype=x.dtype if x.requires_grad else torch.float32, view=view)
        moved = moved._base.to(x.dtype).as_strided(x.shape, moved.stride(), moved.storage_offset())
        tensors[name] = moved.copy_(x.detach()).requires_grad_(x.requires_grad)
    found = check(tensors)
    for name in ("weight1", "weight2"):
        assert found[name].stride() == tuple(View(view.order).strides(found[name].shape))


@pytest.mark.parametrize("way", ["halves", "up apart"])
def test_transposed_halves_are_not_copied_and_change_no_bit(make, way):
    optional, options = WAYS[way]
    tensors = operands(make, 20, optional, hidden=64, width=8, experts=3)
    tensors["top_k_index"][::3, 0] = -1
    for name in tensors.keys() & ("weight1", "weight_up"):
        tensors[name] = leaf(tensors[name].detach().mT.contiguous().mT)
    with trace_kernel("") as launches:
        out = experts_func(**tensors, **options)
    assert not [x for x in launches if x.kernel.startswith("repack")]
    in_rows = {name: x.contiguous() for name, x in tensors.items()}
    assert out.equal(experts_func(**in_rows, **options))
    check(tensors, **options)


def test_one_weight_for_all_experts_and_the_gradient_of_a_sum(real):
    tensors = operands(real)
    tensors["weight2"] = leaf(tensors["weight2"][:1].expand(5, -1, -1))
    check(tensors)
    out = experts_func(**tensors)
    (found,) = torch.autograd.grad(out.sum(), tensors["x"], retain_graph=True)
    assert torch.equal(found, torch.autograd.grad(out, tensors["x"], torch.ones_like(out))[0])


@pytest.mark.parametrize(("tokens", "index"), [((4, 10), (4, 10)), ((2, 3), (6,)), ((), ())])
def test_leading_dimensions(real, tokens, index):
    tensors = operands(real, math.prod(tokens), ("plus",))
    flat = outcome(tensors)
    for name in ("x", "plus", "top_k_weights", "top_k_index"):
        x, shape = tensors[name], index if name.startswith("top_k") else tokens
        tensors[name] = x.detach().view(*shape, -1).requires_grad_(x.requires_grad)
    assert_same({name: x.view_as(flat[name]) for name, x in outcome(tensors).items()}, flat)
    out = experts_func(**tensors)
    assert out.shape == tensors["x"].shape and not out._is_view()
    out.mul_(2).sum().backward()


@on_both_paths
def test_the_other_types(real, tokens):
    tensors = operands(real, tokens, (*BIASES, "plus"))
    tensors |= {name: leaf(tensors[name].float()) for name in ("top_k_weights", "plus", *BIASES)}
    tensors["top_k_index"] = tensors["top_k_index"].int()
    assert check(tensors)["out"].dtype == torch.float32


@pytest.mark.parametrize("trained", [*EVERY, "plus"])
def test_one_gradient_alone_is_what_it_is_among_all(real, trained):
    tensors = operands(real, optional=(*BIASES, "plus"))
    whole = outcome(tensors)
    alone = outcome({name: x if name == trained else x.detach() for name, x in tensors.items()})
    assert_same(alone, {name: whole[name] for name in ("out", trained)})


ROUTINGS = {
    "all on one": lambda index: torch.full_like(index, 3),
    "twice": lambda index: index[:, :1].expand_as(index),
    "half are -1": lambda index: index.where(index % 2 == 1, -1),
    "too large": lambda index: index.where(index < 2, index + 2**32 - 2),
    "just too large": lambda index: index + 3,
    "none in range": lambda index: -1 - index,
}


@on_both_paths
@pytest.mark.parametrize("routing", ROUTINGS)
def test_bad_routing(real, routing, tokens, monkeypatch):
    tensors = exact_operands(real, tokens, monkeypatch)
    index = tensors["top_k_index"] = ROUTINGS[routing](tensors["top_k_index"])
    is_outside = (index < 0) | (index >= 5)
    tensors["top_k_weights"].data[is_outside] = math.nan
    found = check(tensors, same=assert_exact, activation="reglu")
    idle = [x for x in range(5) if x not in index]
    assert not found["top_k_weights"][is_outside].any()
    assert not any(found[name][idle].any() for name in ("weight1", "weight2", *BIASES))


@pytest.mark.parametrize("recompute", [False, True])
def test_no_tokens(make, recompute):
    tensors = operands(make, 0, (*BIASES, "plus"))
    found = outcome(tensors, recompute=recompute)
    assert found["out"].shape == (0, 32)
    assert all(x.shape == tensors[name].shape for name, x in found.items() if name != "out")
    assert not any(x.any() for x in found.values())


@on_both_paths
def test_a_nan_token_touches_only_its_own_results_and_experts(real, tokens):
    tensors = operands(real, tokens, BIASES)
    tensors["top_k_index"][1] = torch.tensor([1, 3])
    clean = outcome(tensors)
    tensors["x"].data[1] = math.nan
    found, others = outcome(tensors), [x for x in range(tokens) if x != 1]
    for name in ("out", "x", "top_k_weights"):
        assert torch.equal(found[name][others], clean[name][others])
        assert found[name][1].isnan().all()
    for name in ("weight1", "weight2", *BIASES):
        assert torch.equal(found[name][::2], clean[name][::2])


@on_both_paths
def test_recomputing_changes_no_bit(real, tokens):
    tensors = operands(real, tokens, BIASES, hidden=256, width=64)
    assert_same(outcome(tensors, recompute=True), outcome(tensors))


@pytest.mark.parametrize("recompute", [False, True])
def test_what_is_saved(real, recompute):
    tensors, saved = operands(real, optional=("plus",)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        experts_func(**tensors, recompute=recompute)
    inputs = {x.data_ptr() for name, x in tensors.items() if name != "plus"}
    shapes = [tuple(x.shape) for x in saved if x.data_ptr() not in inputs]
    assert shapes == ([] if recompute else [(6,), (80,), (80,), (40, 2), (80, 32)])


def test_a_row_alone_has_its_bits_inside_batch_invariant(real):
    tensors = operands(real, 300 if real.device == "cuda" else 9, BIASES, hidden=512, width=128)
    by_token = {name: tensors[name][:2] for name in ("x", "top_k_index", "top_k_weights")}
    with batch_invariant():
        assert torch.equal(experts_func(**tensors | by_token), experts_func(**tensors)[:2])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [500, FEW])
def test_a_captured_step_follows_the_routing(tokens):
    tensors, graph = operands(Operands("cuda"), tokens, BIASES), torch.cuda.CUDAGraph()
    index, grad = tensors["top_k_index"], torch.randn_like(tensors["x"])

    def step():
        leaves = {name: leaf(tensors[name]) for name in EVERY}
        out = experts_func(top_k_index=index, **leaves)
        return [out.detach(), *torch.autograd.grad(out, list(leaves.values()), grad)]

    with torch.cuda.graph(graph):
        captured = step()
    for routed in [change(index).clone() for change in (*ROUTINGS.values(), torch.clone)]:
        index.copy_(routed)
        graph.replay()
        assert all(map(torch.equal, captured, step()))


@pytest.mark.gpu
def test_nothing_waits_for_the_gpu():
    tensors = operands(Operands("cuda"), optional=BIASES)
    torch.cuda.set_sync_debug_mode("error")
    try:
        experts_func(**tensors).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def count_gemms(launches):
    return sum("_nt_" in x.kernel or "_nn_" in x.kernel or "_tn_" in x.kernel for x in launches)


@pytest.mark.parametrize(
    ("trained", "gemms"),
    [(EVERY, 4), (("x",), 2), (("weight2",), 2), (("top_k_weights",), 1), (("bias2",), 0)],
)
def test_a_pass_is_one_native_call_and_a_frozen_tensor_gets_no_gemm(
    stand_in, monkeypatch, trained, gemms
):
    calls, fire = [], launch.launch
    monkeypatch.setattr(launch, "launch", lambda *given: calls.append(1) or fire(*given))
    tensors = operands(Operands("cpu"), optional=BIASES)
    with trace_kernel("forward") as forward:
        out = experts_func(**{y: x if y in trained else x.detach() for y, x in tensors.items()})
    with trace_kernel("backward") as backward:
        out.backward(out.detach())
    assert (len(calls), count_gemms(forward), count_gemms(backward)) == (2, 2, gemms)
    assert not [x.kernel for x in (*forward, *backward) if x.kernel.startswith("repack")]


@pytest.mark.parametrize("trains", [False, True])
def test_few_tokens_take_the_kernels_of_decoding(stand_in, trains):
    with trace_kernel("few") as launches, torch.set_grad_enabled(trains):
        experts_func(**operands(Operands("cpu"), FEW))
    assert sum(x.kernel.startswith("decode") for x in launches) == 2
    assert trains or len(launches) == 2


def test_the_backward_pass_keeps_its_rows_in_the_unwritten_gradients(stand_in, monkeypatch):
    sizes, place = [], chain.place_buffers
    monkeypatch.setattr(chain, "place_buffers", lambda x: sizes.append(place(x)) or sizes[-1])
    outcome(operands(Operands("cpu"), 512, hidden=512, width=128, experts=8))
    activations_bytes = 1024 * 128 * 2
    assert activations_bytes < sizes[-1][1] < 1.2 * activations_bytes


def test_a_card_without_grouped_kernels_is_named(stand_in, driver, monkeypatch, tmp_path):
    driver.cards[0] = cards.CARDS["a100"]
    pack = cards.paper_pack(tmp_path, arch_of(driver.cards[0].capability))
    monkeypatch.setitem(shipped_packs(), pack.arch, pack.folder)
    driver.know(pack.kernels.values())
    for tokens in (MANY, FEW):
        with pytest.raises(UnsupportedDeviceError, match=r"A100.*no kernels for groups"):
            experts_func(**operands(Operands("cpu"), tokens))
    with pytest.raises(UnsupportedDeviceError, match=r"A100.*no kernels for fp8"):
        experts_func(**operands(Operands("cpu")), fp8=True)
    assert not driver.launches


def zeros(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


WRONG = [
    ({"x": None}, "x must be a tensor"),
    ({"weight2": [1.0]}, "weight2 must be a tensor, got list"),
    ({"top_k_index": None}, "top_k_index must be a tensor"),
    ({"bias2": 1.0}, "bias2 must be a tensor"),
    ({"x": zeros(MANY, 32, dtype=torch.float32)}, "x has dtype torch.float32.*autocast"),
    ({"x": zeros()}, r"x has shape \(\)"),
    ({"x": zeros(MANY, 24)}, r"weight1 has shape \(5, 32, 32\).*\(experts, 2 \* width, 24\)"),
    ({"top_k_index": zeros(MANY, 2)}, "top_k_index has dtype torch.bfloat16"),
    ({"top_k_index": zeros(39, 2, dtype=torch.int64)}, r"top_k_index has shape \(39, 2\)"),
    ({"top_k_index": zeros(MANY, 0, dtype=torch.int64)}, "top_k at least 1"),
    ({"top_k_weights": zeros(MANY, 3)}, r"top_k_weights has shape \(40, 3\).*\(40, 2\)"),
    ({"weight1": zeros(32, 32)}, r"weight1 has shape \(32, 32\)"),
    ({"weight1": zeros(5, 31, 32)}, r"weight1 has shape \(5, 31, 32\)"),
    ({"weight1": zeros(0, 32, 32)}, "not empty"),
    ({"weight2": zeros(5, 16, 32)}, r"weight2 has shape \(5, 16, 32\).*\(5, 32, 16\)"),
    ({"weight2": zeros(5, 32, 16, dtype=torch.float16)}, "weight2 has dtype torch.float16"),
    ({"weight2": zeros(5, 32, 16, device="meta")}, "weight2 is on meta"),
    ({"bias1": zeros(32)}, r"bias1 has shape \(32,\).*\(5, 32\)"),
    ({"plus": zeros(1, 32)}, r"plus has shape \(1, 32\)"),
    ({"bias_up": zeros(5, 32)}, "bias_up is given without weight_up"),
    ({"weight_up": zeros(5, 32, 32), "bias_up": zeros(5)}, r"bias_up has shape \(5,\)"),
    ({"weight_up": zeros(5, 32, 32), "concat_layout": True}, "but weight_up is given"),
    ({"activation": "swish"}, "activation is 'swish'"),
    ({"activation": ["relu"]}, r"activation is \['relu'\]"),
    ({"activation": "relu", "concat_layout": True}, "need a gated activation"),
    ({"limit": 7.0}, "swiglu has no clamp"),
]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(("changes", "message"), WRONG, ids=[x for _, x in WRONG])
def test_a_wrong_argument_is_named(changes, message, trains):
    with torch.set_grad_enabled(trains), pytest.raises((TypeError, ValueError), match=message):
        experts_func(**operands(Operands("cpu")) | changes)


def test_a_wrong_argument_is_named_before_any_launch(stand_in, driver):
    for changes, message in WRONG:
        with pytest.raises((TypeError, ValueError), match=message):
            experts_func(**operands(Operands("cpu")) | changes)
    assert not driver.launches


def test_a_meta_tensor_gives_shapes():
    tensors = operands(Operands("cpu"), optional=BIASES)
    tensors = {y: x.detach().to("meta").requires_grad_(x.requires_grad) for y, x in tensors.items()}
    experts_func(**tensors).sum().backward()
    assert all(x.grad.shape == x.shape for x in tensors.values() if x.requires_grad)
