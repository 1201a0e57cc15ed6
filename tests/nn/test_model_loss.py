"""The loss of a patched language model, with its logits and with `logits=False`."""

import contextlib

import pytest
import torch
from support import packs
from support.decoders import (
    VOCABULARY,
    assert_gradients_as_accurate,
    assert_identical,
    build,
    sides,
    step,
    tokens,
    transformers,
)
from support.patching import DEVICES, assert_as_accurate, traces_transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from quack_aot import patch, unpatch

with_and_without_logits = pytest.mark.parametrize("logits", [True, False])
MODELS = {
    "llama": {},
    "gemma2": {},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "phi": {},  # its head has a bias
    "cohere": {"logit_scale": 0.7},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "dropout": 0.0, "init_std": 0.08},
    "granite": {"logits_scaling": 3.0},
}


class Seen(TorchDispatchMode):
    """The operators that ran, and the types of the tensors as large as the logits."""

    def __init__(self, size):
        super().__init__()
        self.size, self.names, self.dtypes = size, set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.names.add(str(func))
        self.dtypes |= {
            x.dtype for x in tree_leaves(result) if torch.is_tensor(x) and x.numel() == self.size
        }
        return result


def losses(model, **inputs):
    device = model.device
    return torch.stack([model(x, labels=x, **inputs).loss for x in tokens(device, (8, 2, 12))])


@with_and_without_logits
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", MODELS)
def test_the_loss_and_its_gradients(family, device, logits):
    models = sides(build(family, device, **MODELS[family]), logits=logits)
    assert_as_accurate(*map(losses, models))
    assert_gradients_as_accurate(*map(step, models))
    x = tokens(device)
    assert torch.is_tensor(models[0](x, labels=x).logits) == (logits or not packs.IS_HOPPER)


@with_and_without_logits
def test_no_fp32_copy_of_the_logits_is_made(logits):
    model, original, _ = sides(build(), logits=logits)
    with Seen(24 * VOCABULARY) as theirs:
        step(original)
    with Seen(24 * VOCABULARY) as ours:
        step(model)
    assert torch.float32 in theirs.dtypes
    assert ours.dtypes == ({torch.bfloat16} if logits else set())
    assert any(
        x.startswith("quack_aot") and ("cross_entropy" in x or "loss" in x) for x in ours.names
    )


@with_and_without_logits
@pytest.mark.parametrize(
    "inputs",
    [
        {"num_items_in_batch": 100},
        {"num_items_in_batch": torch.tensor(7), "labels": tokens().where(tokens() > 20, -100)},
        {"shift_labels": tokens(seed=3)},
        {"shift_labels": tokens(seed=3).flatten(), "ignore_index": int(tokens(seed=3)[0, 0])},
        {"logits_to_keep": 5, "labels": tokens()[:, -5:]},
    ],
    ids="+".join,
)
def test_the_losses_arguments(inputs, logits):
    models = sides(build(), logits=logits)
    assert_gradients_as_accurate(*(step(x, **inputs) for x in models))
    ours, _, exact = (
        x(**{"input_ids": tokens(), "labels": tokens()} | inputs).loss for x in models
    )
    assert ours.dtype == torch.float32 and ours.item() == pytest.approx(exact.item(), rel=0.01)


def test_by_default_the_logits_can_be_read_and_trained_on_beside_the_loss():
    def both(model):
        out = model(tokens(), labels=tokens())
        kept = out.logits.detach().clone()
        (out.loss + out.logits.float().square().mean()).backward()
        assert_identical(out.logits, kept)
        return {name: x.grad for name, x in model.named_parameters()}

    assert_gradients_as_accurate(*map(both, sides(build("gemma2"))))


READS = [
    lambda x: x.argmax(-1),
    lambda x: x.shape,
    lambda x: x[..., :-1, :],
    lambda x: x.float(),
    lambda x: x / 2,
    lambda x: x + 1,
    lambda x: torch.softmax(x, -1),
    torch.tanh,
    len,
    list,
]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_reading_logits_that_were_left_out_names_the_option(family):
    model = sides(build(family), logits=False)[0]
    for out in (
        model(tokens(), labels=tokens())["logits"],
        model(tokens(), labels=tokens(), return_dict=False)[1],
    ):
        for read in READS:
            with pytest.raises(RuntimeError, match="logits=False"):
                read(out)


def test_without_labels_or_after_patching_again_they_are_back():
    model, original, exact = sides(build(), logits=False)
    assert "with no logits" in patch(model, logits=False).swapped[""]
    assert_as_accurate(*(x(tokens()).logits for x in (model, original, exact)))
    assert patch(model).swapped[""] == "cross-entropy loss"
    assert_identical(model(tokens(), labels=tokens()).logits, model(tokens()).logits)
    unpatch(model)
    assert model.loss_function is original.loss_function


def test_a_hook_on_the_head_is_called():
    models = sides(build(), logits=False)
    for model in models:
        model.lm_head.register_forward_hook(lambda _, __, out: out.flip(-1))
    with pytest.warns(UserWarning, match="computed despite logits=False"):
        assert_gradients_as_accurate(*map(step, models))


def test_a_head_that_is_resized_later_has_no_logits_either():
    model = sides(build("qwen3"), logits=False)[0]
    model.resize_token_embeddings(VOCABULARY + 5, mean_resizing=False)
    assert not torch.is_tensor(model(tokens(), labels=tokens()).logits)


def test_a_forward_that_reads_its_heads_weight_or_calls_super():
    class Reading(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, **_):
            logits = self.lm_head(self.model(input_ids)[0].to(self.lm_head.weight.dtype))
            return self.loss_function(logits, labels, logits.shape[-1]), logits

    class Calling(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, **_):
            logits = self.lm_head(
                super().forward(input_ids, output_hidden_states=True).hidden_states[-1]
            )
            return self.loss_function(logits, labels, VOCABULARY), logits

    for kind in Reading, Calling:
        model = build()
        model.__class__, expected = kind, model(tokens(), labels=tokens()).loss
        with pytest.warns(match="changes nothing") if kind is Calling else contextlib.nullcontext():
            patch(model, logits=False)
        loss, logits = model(tokens(), labels=tokens())
        assert loss.item() == pytest.approx(expected.item(), rel=0.01)
        assert torch.is_tensor(logits) == (kind is Calling)


@pytest.mark.parametrize("hooked", [False, True])
def test_changing_the_logits_in_place_is_an_error_that_gives_the_remedy(hooked):
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
    with hooks if hooked else contextlib.nullcontext():
        out = sides(build())[0](tokens(), labels=tokens())
    out.logits.div_(2)
    with pytest.raises(RuntimeError, match="or change a clone"):
        out.loss.backward()


@with_and_without_logits
def test_the_users_own_loss_stays(logits):
    model = sides(build(), logits=logits)[0]
    model.loss_function = lambda logits, **_: logits.sum()
    out = model(tokens(), labels=tokens())
    assert out.loss == out.logits.sum()
    assert "not that of a causal" in patch(build_with(model.loss_function)).skipped[""]


def build_with(loss_function):
    model = build()
    model.loss_function = loss_function
    return model


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_loss_that_a_library_changes_is_followed(when, monkeypatch):
    model, home = build(), transformers.loss.loss_utils
    usual, function = model(tokens(), labels=tokens()).loss, home.fixed_cross_entropy
    if when == "after":
        patch(model)
    monkeypatch.setattr(home, "fixed_cross_entropy", lambda *x, **y: 2 * function(*x, **y))
    if when == "before":
        assert "differs" in patch(model).skipped[""]
    assert model(tokens(), labels=tokens()).loss.item() == pytest.approx(2 * usual.item(), rel=0.01)


def test_the_option_is_checked():
    with pytest.warns(UserWarning, match="logits=False changes nothing"):
        patch(build().model, logits=False)
    with pytest.warns(UserWarning, match="logits=False changes nothing"):
        patch(build(), logits=False, skip="lm_head")
    with pytest.raises(TypeError, match="logits must be True or False"):
        patch(build(), logits="no")


@traces_transformers
def test_the_loss_compiles():
    models = sides(build())
    torch.compiler.reset()
    models[0].loss_function = torch.compile(
        models[0].loss_function, fullgraph=True, backend="aot_eager"
    )
    assert_gradients_as_accurate(*map(step, models))


@traces_transformers
@pytest.mark.parametrize("first", [True, False])
def test_a_compiled_model_follows_the_latest_patch(first):
    model = sides(build(), logits=first)[0]
    torch.compiler.reset()
    has_logits = torch.compile(
        lambda x: torch.is_tensor(model(x, labels=x).logits), backend="eager"
    )
    assert has_logits(tokens()) == first
    patch(model, logits=not first)
    assert has_logits(tokens()) != first
