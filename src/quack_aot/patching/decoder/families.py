"""How each family's decoder layer is put together. `twin.py` checks that it really is."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Sparse(NamedTuple):
    """The block that stands in an MLP's place. It has a child called `experts`."""

    router: str = "gate"
    shared: str | None = None
    """The MLP that every token goes through."""
    noise: str | None = None
    """The attribute that says how much noise it multiplies its input by in training."""
    returns_pair: bool = False


class Family(NamedTuple):
    """Each mapping goes from a name of `nn/blocks/spec.py` to the child that plays the part."""

    norms: Mapping[str, str]
    """The layer's own children."""
    attention_options: Callable[[Any], dict[str, Any]] = lambda attention: {}
    """What it passes to the attention function, beside `dropout` and `scaling`."""
    qkv: Mapping[str, str] = {"q": "q_proj", "k": "k_proj", "v": "v_proj"}
    gate_up: Mapping[str, str] = {"gate": "gate_proj", "up": "up_proj"}
    activation: str = "act_fn"
    qk_norms: tuple[str, ...] = ()
    norms_each_head: bool = False
    rotates_part: bool = False
    """`cos` may be narrower than a head."""
    dropouts: tuple[str, ...] = ()
    """The children that act on each branch before its residual is added."""
    holds_half_angles: bool = False
    """`cos` has each angle once, and so is half as wide as a head."""
    keeps_attention: Callable[[Any], bool] = lambda attention: False
    """Whether the attention must run its own forward, up to its output layer."""
    sparse: Sparse | None = None
    """For those of its layers that have experts."""
    heads_fill_hidden: bool = False
    """It runs only if all the heads together are as wide as the residual stream."""


def window_of_config(attention: Any) -> dict[str, Any]:
    return {"sliding_window": getattr(attention.config, "sliding_window", None)}


def own_window(attention: Any) -> dict[str, Any]:
    return {"sliding_window": attention.sliding_window}


def window_and_softcap(attention: Any) -> dict[str, Any]:
    return {"sliding_window": attention.sliding_window, "softcap": attention.attn_logit_softcapping}


def window_and_sinks(attention: Any) -> dict[str, Any]:
    return {"sliding_window": attention.sliding_window, "s_aux": attention.sinks}


def clips_qkv(attention: Any) -> bool:
    return attention.config.clip_qkv is not None


QK_NORMS = "q_norm", "k_norm"
BEFORE = {"input_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
AFTER = {"attention_norm": "post_attention_layernorm", "down_norm": "post_feedforward_layernorm"}
AROUND = {**BEFORE, **AFTER, "mlp_norm": "pre_feedforward_layernorm"}

FAMILIES = {
    "llama.LlamaDecoderLayer": Family(BEFORE),
    "mistral.MistralDecoderLayer": Family(BEFORE, window_of_config),
    "qwen2.Qwen2DecoderLayer": Family(BEFORE, own_window),
    "qwen3.Qwen3DecoderLayer": Family(BEFORE, own_window, qk_norms=QK_NORMS, norms_each_head=True),
    "gemma2.Gemma2DecoderLayer": Family(AROUND, window_and_softcap),
    "gemma3.Gemma3DecoderLayer": Family(
        AROUND, own_window, qk_norms=QK_NORMS, norms_each_head=True
    ),
    "olmo2.Olmo2DecoderLayer": Family(AFTER, qk_norms=QK_NORMS),
    "phi3.Phi3DecoderLayer": Family(
        BEFORE,
        window_of_config,
        qkv={"qkv": "qkv_proj"},
        gate_up={"gate_up": "gate_up_proj"},
        activation="activation_fn",
        rotates_part=True,
        dropouts=("resid_attn_dropout", "resid_mlp_dropout"),
    ),
    "qwen3_moe.Qwen3MoeDecoderLayer": Family(
        BEFORE, own_window, qk_norms=QK_NORMS, norms_each_head=True, sparse=Sparse()
    ),
    "mixtral.MixtralDecoderLayer": Family(
        BEFORE, window_of_config, sparse=Sparse(noise="jitter_noise")
    ),
    "olmoe.OlmoeDecoderLayer": Family(
        BEFORE,
        window_of_config,
        qk_norms=QK_NORMS,
        keeps_attention=clips_qkv,
        sparse=Sparse(),
        heads_fill_hidden=True,
    ),
    "gpt_oss.GptOssDecoderLayer": Family(
        BEFORE, window_and_sinks, holds_half_angles=True, sparse=Sparse("router", returns_pair=True)
    ),
    "deepseek_v3.DeepseekV3DecoderLayer": Family(
        BEFORE, keeps_attention=lambda attention: True, sparse=Sparse(shared="shared_experts")
    ),
}


def family_of(kind: type) -> Family | None:
    home = kind.__module__.removeprefix("transformers.models.").partition(".")[0]
    return FAMILIES.get(f"{home}.{kind.__name__}")
