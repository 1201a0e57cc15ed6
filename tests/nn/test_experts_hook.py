"""Single experts modules and routers of `transformers`: what is matched, and what is left."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from support import packs
from support.decoders import (
    LAYERS,
    assert_gradients_as_accurate,
    assert_identical,
    step,
    tokens,
    transformers,
)
from support.patching import DEVICES, assert_as_accurate, traces_transformers
from support.sparse_models import EXPERTS, FAMILIES, WITH_AUXILIARY_LOSS, build, experts_of, routers
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers.integrations import finegrained_fp8, moe

from quack_aot import patch

OURS = {"experts_implementation": "quack_aot"}
REGISTERED = """
assert "quack_aot" in transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS
assert "quack_aot" in transformers.integrations.finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS
assert sys.modules["torch"].ops.quack_aot.gemm
"""


@pytest.mark.parametrize(
    "imports",
    [
        "import sys, quack_aot\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)\n"
        "import transformers.integrations.finegrained_fp8",
        "import sys, transformers.integrations.finegrained_fp8, quack_aot",
    ],
)
def test_importing_registers_it_in_either_order(imports):
    subprocess.run([sys.executable, "-c", imports + REGISTERED], check=True)


@packs.on_hopper
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_hook_alone(family, autocast, device, served):
    original = build(family, device, torch.float32 if autocast else torch.bfloat16)
    model, exact = copy.deepcopy(original), copy.deepcopy(original).float()
    model.set_experts_implementation("quack_aot")
    found = [step(x, autocast=autocast, **WITH_AUXILIARY_LOSS) for x in (model, original)]
    assert_gradients_as_accurate(*found, step(exact, **WITH_AUXILIARY_LOSS))
    assert len(served) == LAYERS


def test_loading_saving_copying_and_generating(tmp_path, served):
    model = build(**OURS)
    model.save_pretrained(tmp_path)
    assert "quack_aot" not in (tmp_path / "config.json").read_text()
    automatic, expected = transformers.AutoModelForCausalLM, model(tokens()).logits
    loaded = automatic.from_pretrained(tmp_path, **OURS)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_identical(other(tokens()).logits, expected)
    loaded.generate(tokens(), max_new_tokens=2, do_sample=False)
    automatic.from_config(automatic.from_pretrained(tmp_path).config, **OURS)(tokens())
    assert len(served) == 6 * LAYERS


def experts(family="qwen3_moe", **options):
    return experts_of(build(family, num_hidden_layers=1, **options))[0]


def inputs(choices=EXPERTS):
    generator = torch.Generator().manual_seed(0)
    x, weights = (torch.randn(9, n, generator=generator).bfloat16() for n in (64, 2))
    return 3 * x, torch.randint(choices, (9, 2), generator=generator), weights


def in_fp32(module, x, index, weights):
    module = copy.deepcopy(module).float()
    module.config._experts_implementation = "eager"
    return module(x.float(), index, weights.float())


@traces_transformers
def test_a_first_call_inside_the_compiler_reads_each_modules_limit():
    torch._dynamo.reset()
    for limit in 0.3, 1.1:
        module, original = experts("gpt_oss", **OURS), experts("gpt_oss")
        module.limit = original.limit = limit
        graphs = []

        def backend(graph, _, graphs=graphs):
            graphs.append(graph.code)
            return graph

        ours = torch.compile(module, backend=backend, fullgraph=True)(*inputs())
        assert_as_accurate(ours, original(*inputs()), in_fp32(original, *inputs()))
        assert "quack_aot.experts" in graphs[0]


def test_a_first_call_under_a_checkpoint(served):
    module, (x, *routing) = experts("gpt_oss", **OURS), inputs()
    module.limit = 0.4375  # which no other test has had checked
    out = checkpoint(module, x.requires_grad_(), *routing, use_reentrant=False)
    found = [torch.autograd.grad(y.sum(), x) for y in (out, module(x, *routing))]
    assert_identical(*found)
    assert served


def test_choices_on_other_ranks_add_nothing(served):
    module, (x, index, weights) = experts(**OURS), inputs(3 * EXPERTS)
    here = x, index % EXPERTS, weights * (index < EXPERTS)
    assert_as_accurate(module(x, index, weights), experts()(*here), in_fp32(module, *here))
    assert served


def with_gate(module, gate):
    module.__class__ = type("Changed", (type(module),), {"_apply_gate": gate})


def clamped(self, gate_up):
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate.clamp(max=2000.0)) * up


def up_first(self, gate_up):
    up, gate = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def hooked(module):
    module.act_fn.register_forward_hook(lambda _, __, y: 2 * y)


UNMATCHED = {
    "another clamp": ("qwen3_moe", lambda x: with_gate(x, clamped), "no kernel has its"),
    "up first": ("qwen3_moe", lambda x: with_gate(x, up_first), "no kernel has its"),
    "erf": ("qwen3_moe", lambda x: setattr(x, "act_fn", nn.GELU()), "no kernel has its"),
    "alpha": ("gpt_oss", lambda x: setattr(x, "alpha", 1.7), "no kernel has its"),
    "hook": ("qwen3_moe", hooked, "its activation has a hook"),
}


@pytest.mark.parametrize("case", UNMATCHED)
def test_what_is_not_matched_runs_as_before_and_is_reported(case, served):
    family, change, reason = UNMATCHED[case]
    modules = [experts(family, experts_implementation=x) for x in ("quack_aot", None, None)]
    assert patch(modules[2]).swapped
    for module in modules:
        change(module)
    expected = modules[1](*inputs())
    with pytest.warns(UserWarning, match=reason):
        assert_identical(modules[0](*inputs()), expected)
    assert_identical(modules[2](*inputs()), expected)
    assert reason in patch(modules[1]).skipped[""] and not served


def test_an_activation_is_known_by_what_it_does(served):
    module, original = experts(), experts()
    module.act_fn = original.act_fn = nn.GELU(approximate="tanh")
    assert patch(module).swapped == {"": "geglu experts"}
    assert_as_accurate(module(*inputs()), original(*inputs()), in_fp32(original, *inputs()))
    assert served


def test_a_loop_that_does_more_is_not_matched():
    loop = type(experts()).forward.__wrapped__

    class Scaled(type(experts())):
        def forward(self, x, index, weights):
            return 1.01 * loop(self, x, index, weights)

    config = experts().config
    assert "is not transformers' own" in patch(Scaled(config)).skipped[""]
    assert "its loop differs" in patch(moe.use_experts_implementation(Scaled)(config)).skipped[""]


def test_fp32_experts_run_as_before(served):
    module, original = experts(**OURS).float(), experts(experts_implementation=None).float()
    x, index, weights = inputs()
    with pytest.warns(UserWarning, match="does not multiply in bf16 or fp16"):
        assert_identical(*(y(x.float(), index, weights.float()) for y in (module, original)))
    assert "only under autocast" in patch(original).swapped[""] and not served


def test_quantised_experts_are_reported():
    module = experts()
    module.down_proj = nn.Parameter(module.down_proj.to(torch.float8_e4m3fn), requires_grad=False)
    assert patch(module).skipped == {"": "its down_proj is torch.float8_e4m3fn"}


def test_fp8_experts_run_their_own_default(monkeypatch):
    registry = finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS
    for name in "auto", "grouped_mm":  # the real ones need a GPU, and kernels from the hub
        monkeypatch.setitem(registry._local_mapping, name, lambda module, x, *_: 2 * x)
    kind = type("FP8Experts", (finegrained_fp8.FP8Experts,), {})
    kind = moe.use_experts_implementation(kind, experts_interface=registry)
    module = kind(config=experts(**OURS).config, block_size=(16, 16))
    assert "is not transformers' own for 16-bit" in patch(module).skipped[""]
    with pytest.warns(UserWarning, match="its weights are FP8"):
        assert_identical(module(*inputs()), 2 * inputs()[0])


@traces_transformers
def test_what_is_left_to_transformers_compiles():
    module, default = experts(**OURS), experts(experts_implementation=None)
    module.act_fn = default.act_fn = nn.GELU()
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    assert_identical(compiled(*inputs()), default(*inputs()))


def test_offloaded_experts_are_served_once_their_weights_have_come(served):
    accelerate = pytest.importorskip("accelerate")
    module = experts()
    patch(module)
    expected = module(*inputs())
    accelerate.cpu_offload(module, torch.device("cpu"))
    assert module.down_proj.is_meta
    assert_identical(module(*inputs()), expected)
    assert len(served) == 2


def router_of(family, **options):
    """Each token picks out a column of the weight, so its logits are exact and have no tie."""
    router = routers(build(family, num_hidden_layers=1, **options))[0]
    with torch.no_grad():
        router.weight.copy_((torch.rand(64, 64).argsort(0)[:EXPERTS] - 32) / 16)
        getattr(router, "bias", torch.zeros(())).fill_(0.5)
        getattr(router, "e_score_correction_bias", torch.zeros(())).uniform_(-0.3, 0.3)
    return router


@packs.on_hopper
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "options"),
    [*((x, {}) for x in FAMILIES), ("deepseek_v3", {"norm_topk_prob": False, "topk_group": 1})],
)
def test_a_router_returns_what_its_original_does(family, options, device):
    original = router_of(family, **options).to(device)
    router, exact, found = copy.deepcopy(original), copy.deepcopy(original).float(), []
    assert "router" in patch(router).swapped[""]
    gradient = torch.randn(64, EXPERTS, device=device)
    for module in router, original, exact:
        x = torch.eye(64, dtype=module.weight.dtype, device=device, requires_grad=True)
        logits, weights, index = module(x)
        assert ("Route" in weights.grad_fn.name()) == (module is router)
        spread = weights.new_zeros(64, EXPERTS).scatter(1, index, weights)
        slopes = torch.autograd.grad(spread, (x, module.weight), gradient.bfloat16().to(spread))
        found.append({"logits": logits, "chosen": spread != 0, "spread": spread, "slopes": slopes})
    ours, theirs, exact = found
    for name in "logits", "chosen":
        assert_identical(ours[name], theirs[name])
    torch.testing.assert_close(ours["spread"], exact["spread"].to(theirs["spread"].dtype))
    for sides in zip(*(x["slopes"] for x in found), strict=True):
        assert_as_accurate(*sides)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_router_treats_leading_dimensions_as_its_original_does(family):
    router, x = router_of(family), torch.eye(64).bfloat16().view(4, 16, 64)
    expected = router(x)
    patch(router)
    found = router(x)
    assert [y.shape for y in found] == [y.shape for y in expected]
    assert ("Route" in found[1].grad_fn.name()) == (family != "gpt_oss")


def test_a_router_follows_a_change_of_its_attributes():
    router, x = router_of("qwen3_moe"), torch.eye(64).bfloat16()
    patch(router)
    router.top_k = 3
    assert router(x)[2].shape == (64, 3)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda logits, weights, index: (logits, weights.detach(), index), "no kernel has its way"),
        (lambda logits, weights, index: (logits, weights.sqrt(), index), "no kernel has its way"),
        (lambda logits, weights, index: (logits.clamp(max=90), weights, index), "GEMM's logits"),
        (lambda logits, weights, index: (weights, index), "GEMM's logits"),
    ],
)
def test_a_router_that_does_something_else_is_reported(change, reason):
    router = router_of("mixtral")
    forward = type(router).forward
    members = {"forward": lambda self, x: change(*forward(self, x))}
    router.__class__ = type("Changed", (type(router),), members)
    assert reason in patch(router).skipped[""]
