"""Tiny mixtures of experts of `transformers`, whose routers choose alike in every precision."""

import torch

from quack_aot.patching.experts import forward

from . import decoders
from .decoders import VOCABULARY

EXPERTS, TOP_K = 8, 2
SHARED = {"num_experts_per_tok": TOP_K, "router_aux_loss_coef": 0.5}
FAMILIES = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": EXPERTS, "sliding_window": 5},
    "olmoe": {"num_experts": EXPERTS, "head_dim": 16},
    # With fewer heads, chance would decide whose gradient of their sinks is the nearer.
    "gpt_oss": {"num_local_experts": EXPERTS, "sliding_window": 5, "num_attention_heads": 16},
    "deepseek_v3": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": 32,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 0,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 16,
        "head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 32,
    },
}
WITH_AUXILIARY_LOSS = {"output_router_logits": True}


def build(family="qwen3_moe", device="cpu", dtype=torch.bfloat16, **options):
    """Its experts run their own loop.

    The first columns of the residual stream say which experts a token is for, by a wide margin, and
    no layer writes to them. So rounding never changes a choice.
    """
    options = {"experts_implementation": "eager"} | SHARED | FAMILIES[family] | options
    model = decoders.build(family, dtype=torch.float32, **options)
    is_chosen = torch.rand(VOCABULARY, EXPERTS).argsort(1) < TOP_K
    with torch.no_grad():
        code = (0.15 + 0.15 * torch.rand(VOCABULARY, EXPERTS)) * (2 * is_chosen - 1)
        model.model.embed_tokens.weight[:VOCABULARY, :EXPERTS] = code
        for name, x in model.named_parameters():
            if name.endswith("_proj_bias"):
                x.normal_(std=0.2)
            if "experts.down_proj" in name and x.ndim == 3 and family != "gpt_oss":
                x[:, :EXPERTS] = 0
            elif "down_proj" in name or "o_proj" in name:
                (x if name.endswith("weight") else x.movedim(-1, 0))[:EXPERTS] = 0
            elif "post_attention_layernorm" in name:
                x[:EXPERTS] = 1
        for router in routers(model):
            router.weight *= 0.02
            router.weight[torch.randperm(EXPERTS), torch.arange(EXPERTS)] = 2.0
            for name in "bias", "e_score_correction_bias":
                getattr(router, name, torch.zeros(())).uniform_(-0.02, 0.02)
        for module in experts_of(model) if family == "gpt_oss" else ():
            # The clamp's slope jumps, so each unit is far inside it or far beyond it.
            bias, module.limit = module.gate_up_proj_bias, 4.0
            bias += 8 * torch.randn_like(bias).sign() * (torch.rand_like(bias) < 0.1)
            module.down_proj *= 0.3
    return model.to(device, dtype)


def routers(model):
    return [x for name, x in model.named_modules() if name.endswith(("mlp.gate", "mlp.router"))]


def experts_of(model):
    return [x for name, x in model.named_modules() if name.endswith("mlp.experts")]


def count_experts(monkeypatch):
    """For each call that `experts_func` serves from now on: whether it added the residual."""
    calls, function = [], forward.experts_func

    def counted(*args, plus, **kwargs):
        out = function(*args, plus=plus, **kwargs)
        calls.append(plus is not None)
        return out

    monkeypatch.setattr(forward, "experts_func", counted)
    return calls
