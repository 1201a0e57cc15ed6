"""Establishing that a decoder layer is what its family's record says.

Model code changes with each release of transformers, so a name proves nothing. A twin of the layer,
with its classes and its config but tiny sizes, runs once as written and once as we would run it, in
fp32 on the CPU. Results, gradients, and all that the cache and the attention are given must agree.
"""

import contextlib
import copy
import dataclasses
import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from ...core.activations import activate
from ...nn.blocks.definition import define
from ..experts.router import find_router, is_router
from ..match import find_linear
from ..norm_match import find_norm
from ..probing import apart_from_caller, is_same
from ..recipe import RECIPE, Binding, Recipe
from ..trace import UnsupportedPattern
from ..wrappers import own_class
from .families import Family
from .layer import Calls, DecoderLayer, Mlp
from .sparse import BLOCK, HALVES, ROUTER, SparseBlock

BATCH, LENGTH, HEAD_DIM = 2, 3, 32
SIZES = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "moe_intermediate_size": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": HEAD_DIM,
}
ACTIVATIONS = "swiglu", "geglu", "reglu", "glu"
ROTARY_FUNCTIONS = "apply_rotary_pos_emb", "rotate_half", "_apply_rotary_emb"
ATTENTION = "quack_aot_twin"
"""The twin's attention implementation, which is registered only while it runs."""
READ_BY_US = "self", "hidden_states", "attention_mask", "position_embeddings", "kwargs"
DIFFERS = "on a tiny twin, its forward differs from its family's"

known: dict[Any, Recipe | str] = {}
"""What each check found, or why it failed."""


def find_decoder_layer(layer: Any, family: Family) -> Recipe:
    try:
        attention, mlp, sparse, activation = layer.self_attn, layer.mlp, None, None
        if family.sparse and "experts" in mlp._modules:
            sparse = SparseBlock(family.sparse, own_class(mlp))
            mlp = mlp.get_submodule(family.sparse.shared) if family.sparse.shared else None
        modules = [layer, attention, layer.mlp]
        if mlp is not None:
            modules += [mlp, activation := mlp.get_submodule(family.activation)]
        home, config = sys.modules[own_class(attention).__module__], attention.config
        names = [(kind, "forward") for kind in dict.fromkeys(map(own_class, modules))]
        names += [(home, name) for name in ROTARY_FUNCTIONS if hasattr(home, name)]
        bindings = tuple(Binding(owner, name, getattr(owner, name)) for owner, name in names)
        layer_type = (getattr(config, "layer_types", None) or {attention.layer_idx: None})[
            attention.layer_idx
        ]
    except (AttributeError, LookupError) as error:
        raise UnsupportedPattern(f"it is not built as its family's layers are: {error}") from error
    settings = {name: x for name, x in vars(config).items() if name not in SIZES}  # the twin's own
    key = bindings, repr(settings), layer_type, repr(activation and vars(activation))
    if key not in known:
        try:
            with apart_from_caller():
                dense = None
                if activation is not None:
                    dense = Mlp(own_class(mlp), type(activation), activation_of(activation))
                calls = calls_of(own_class(layer))
                ours = DecoderLayer(family, home, own_class(attention), dense, sparse, calls)
                known[key] = Recipe("decoder", None, bindings, whole=checked(ours, layer))
        except UnsupportedPattern as reason:
            known[key] = str(reason)
        except Exception as error:  # another library's code ran, on sizes that it may not expect
            known[key] = f"its tiny twin does not run: {type(error).__name__}: {error}"
    if isinstance(found := known[key], str):
        raise UnsupportedPattern(found)
    return found


def activation_of(module: nn.Module) -> str:
    """The gated activation that does this to its gate."""
    sizes = torch.logspace(-3, 4, 64, dtype=torch.float64)
    gate = torch.cat((-sizes, sizes))
    if next(module.parameters(), None) is None:
        theirs = module.forward(gate.clone())
        for name in ACTIVATIONS:
            if torch.allclose(activate(name, [gate, 1.0]), theirs, rtol=1e-7, atol=1e-7):
                return name
    raise UnsupportedPattern(f"its activation, {type(module).__name__}, has no gated kernel")


def calls_of(kind: Any) -> Calls:
    """From the layer's signature. Whether the cache takes `kwargs` is found by trying."""
    parameters = inspect.signature(kind.forward).parameters
    cache = "cache" if "cache" in parameters else "past_key_values"
    defaults = {
        name: x.default for name, x in parameters.items() if name not in (*READ_BY_US, cache)
    }
    return Calls(cache, defaults, cache_takes_kwargs=False)


def checked(ours: DecoderLayer, layer: Any) -> DecoderLayer:
    twin, witness = tiny_twin(layer, ours), Witness()
    hidden = twin.self_attn.config.hidden_size
    h = torch.randn(BATCH, LENGTH, hidden, dtype=torch.float32, requires_grad=True)
    width = HEAD_DIM // 2 if ours.family.rotates_part or ours.family.holds_half_angles else HEAD_DIM
    width = getattr(twin.self_attn, "qk_rope_head_dim", width)
    kwargs = {
        "position_embeddings": tuple(torch.randn(2, BATCH, LENGTH, width, dtype=torch.float32)),
        "attention_mask": torch.randn(BATCH, 1, LENGTH, LENGTH, dtype=torch.float32),
        "any_other_keyword": "is passed on",
        ours.calls.cache: witness,
    }
    ours.home.ALL_ATTENTION_FUNCTIONS[ATTENTION] = witness.attend
    try:
        for training in True, False:
            theirs = witness.account(twin.train(training), h, twin(h, **kwargs))
            ours = dataclasses.replace(
                ours, calls=ours.calls._replace(cache_takes_kwargs=witness.cache_took_kwargs)
            )
            for most in (HALVES, BLOCK, ROUTER) if ours.sparse else (HALVES,):
                halves = ours.read(twin, h, kwargs, torch.float32, most)
                if halves is None or halves.level < min(most, BLOCK):
                    raise UnsupportedPattern("its parts are not those of its family")
                found = witness.account(twin, h, ours.forward(twin, halves, kwargs, define))
                if not agree(found, theirs):
                    raise UnsupportedPattern(DIFFERS)
    finally:
        del ours.home.ALL_ATTENTION_FUNCTIONS[ATTENTION]
    return ours


def tiny_twin(layer: Any, ours: DecoderLayer) -> Any:
    config = copy.deepcopy(layer.self_attn.config)
    for name, size in SIZES.items():
        setattr(config, name, size)
    if ours.family.heads_fill_hidden:
        config.hidden_size = config.num_attention_heads * HEAD_DIM
    config._attn_implementation, config._experts_implementation = ATTENTION, "eager"
    twin = own_class(layer)(config, layer.self_attn.layer_idx).to_empty(device="cpu").float()
    twin.self_attn.attention_dropout = 0.25  # which the witness only notes
    for name in ours.family.dropouts:  # a layer is fused only while they do nothing
        twin.get_submodule(name).p = 0.0
    if ours.sparse and ours.sparse.layout.noise:
        setattr(twin.mlp, ours.sparse.layout.noise, 0.0)
    for x in *twin.parameters(), *twin.buffers():
        x.detach().normal_(std=x.shape[-1] ** -0.5 if x.ndim > 1 else 1.0)
    for module in twin.modules():
        if isinstance(module, nn.Linear):
            vars(module)[RECIPE] = find_linear(module)
        elif is_router(module):
            with contextlib.suppress(UnsupportedPattern):  # it is then called as a module
                vars(module)[RECIPE] = find_router(module)
        elif "weight" in module._parameters:
            vars(module)[RECIPE] = find_norm(module)
    return twin


class Witness:
    """The twin's cache and attention. Both note what they are given, and use every tensor."""

    def __init__(self) -> None:
        self.seen: list[Any] = []
        self.cache_took_kwargs = False

    def update(
        self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self.seen.append([key, value, list(args), copy.copy(kwargs)])
        self.cache_took_kwargs = "kwargs" in kwargs
        return 2 * key, value + 1

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **kwargs: Any
    ) -> tuple[Tensor, None]:
        self.seen.append([getattr(module, "_module", module), query, key, value, mask, kwargs])
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        weights = (query @ key.mT / HEAD_DIM + mask).softmax(-1)
        return (weights @ value).transpose(1, 2), None

    def account(self, twin: nn.Module, h: Tensor, out: Any) -> list[Any]:
        """All that a run showed."""
        seen, self.seen = self.seen, []
        inputs = h, *twin.parameters()
        gradients = torch.autograd.grad(out, inputs, h.detach().cos(), allow_unused=True)
        return [seen, out, list(gradients)]


def agree(ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, dict):
        return ours.keys() == theirs.keys() and all(
            agree(x, theirs[name]) for name, x in ours.items()
        )
    if isinstance(ours, list):
        return len(ours) == len(theirs) and all(map(agree, ours, theirs))
    return (
        is_same(ours.detach(), theirs.detach())
        if isinstance(ours, Tensor)
        else bool(ours == theirs)
    )
