"""A decoder layer's launches for one new token a sequence. `spec.py` names the tensors.

    1 norm, Q, K, V    2 attention    3 output, residual    4 norm, gate, up    5 down, residual

With experts, 4 is the norm with the router's GEMM, and 5 the router's choice and the experts. A
family that normalises the last branch takes one launch more for that.
"""

from typing import Any

import torch
from torch import Tensor

from ...core.attention import AttentionOptions
from ...core.quantize import BLOCK
from ...ops.decoding.attention import SCALARS, attend, can_attend
from ...ops.decoding.linear import Branch, Norm, Projected, linear, normalise
from ...ops.experts import layer_steps, router
from ...ops.experts.layer_spec import ExpertsPass
from ...ops.routing import no_autocast
from ...planning.decoding.scales import depth_of
from ...runtime.chain import Steps
from ...runtime.launch import Arguments
from ..blocks.spec import GATE_UP, QKV
from .calls import OptionalChain
from .spec import ExpertsSpec, LayerOptions

OPTIONAL_FOR_EXPERTS = "bias1", "bias2", "weight1_scale", "weight2_scale"


def as_rows(x: Tensor) -> Tensor:
    return x[:, 0] if x.dim() == 3 else x


class Layer:
    def __init__(self, steps: Steps, tensors: Arguments, options: LayerOptions) -> None:
        self.steps, self.tensors, self.spec = steps, tensors, options.spec
        self.advanced = tensors.get("length") if options.advances else None
        spec, head_norm = options.spec, options.spec.norm("q_norm")
        self.attention = AttentionOptions(
            spec.scale, options.window, spec.softcap, half_tables=spec.half_tables
        )
        if head_norm:
            self.attention = self.attention._replace(
                eps=head_norm.eps,
                weight_offset=head_norm.weight_offset,
                norm_over_heads=not spec.norms_each_head,
            )

    def fits(self) -> bool:
        tensors, spec, h = self.tensors, self.spec, as_rows(self.tensors["h"])
        rotated = tensors["cos"].shape[-1] * (1 + spec.half_tables)
        if tensors["keys"].shape[-1] != spec.head_dim or h.shape[1:] != self.hidden_shape():
            return False
        if rotated != spec.head_dim and not spec.rotates_part:
            return False
        if any(self.scales(x) is None for x in (QKV, GATE_UP)):
            return False
        qkv = self.steps.empty((len(h), sum(map(len, self.weights(*QKV)))), h.dtype)
        heads = (qkv.shape[1] - depth_of(tensors["o.weight"])) // (2 * spec.head_dim)
        return tensors["keys"].shape[1] == heads and can_attend(
            self.steps, self.attention_tensors(qkv), self.attention
        )

    def hidden_shape(self) -> tuple[int, ...]:
        return tuple(self.tensors["o.weight"].shape[:1])

    def result(self) -> Tensor:
        steps, h = self.steps, as_rows(self.tensors["h"])
        qkv = self.linear(h, QKV, norm=self.norm("input_norm")).out
        attended = attend(steps, self.attention_tensors(qkv), self.attention)
        norm = self.norm("attention_norm")
        out = self.linear(
            attended,
            ("o",),
            residual=None if norm else h,
            advance=self.advanced,
        ).out
        h, branch = (h, Branch(out, norm)) if norm else (out, None)
        experts = self.spec.experts
        return self.mlp(h, branch) if experts is None else self.experts(h, branch, experts)

    def mlp(self, h: Tensor, branch: Branch | None) -> Tensor:
        inner = self.linear(
            h,
            GATE_UP,
            norm=self.norm("mlp_norm"),
            branch=branch,
            activation=self.spec.activation,
        )
        norm = self.norm("down_norm")
        residual = None if norm else inner.hidden
        out = self.linear(inner.out, ("down",), residual=residual).out
        return normalise(self.steps, inner.hidden, branch=Branch(out, norm)).hidden if norm else out

    def experts(self, h: Tensor, branch: Branch | None, spec: ExpertsSpec) -> Tensor:
        steps, tensors = self.steps, self.tensors
        logits = self.linear(
            h,
            ("router",),
            norm=self.norm("mlp_norm"),
            branch=branch,
            out_fp32=spec.fp32_logits,
            store_normed=True,
        )
        dtype = torch.float32 if spec.fp32_weights else h.dtype
        weights, index = router.FORWARD.step(
            steps, (logits.out, None), dtype, torch.int64, *spec.routing
        )
        given: Arguments = {"x": logits.normed, "top_k_index": index, "top_k_weights": weights}
        for name in "weight1", "weight2":
            given[name] = tensors[name].mT if spec.is_transposed else tensors[name]
        given |= {name: tensors[name] for name in OPTIONAL_FOR_EXPERTS if name in tensors}
        given["plus"] = logits.hidden
        return layer_steps.chained(steps, given, ExpertsPass(spec.options, tuple(given)))["out"]

    def attention_tensors(self, qkv: Tensor) -> Arguments:
        tensors = self.tensors
        tables = {name: as_rows(tensors[name]) for name in ("cos", "sin")}
        norms = {f"{x}_weight": tensors.get(f"{x}_norm.weight") for x in "qk"}
        return {**tensors, **tables, **norms, "qkv": qkv}

    def linear(self, x: Tensor, layers: tuple[str, ...], **options: Any) -> Projected:
        options |= {"biases": self.parameters("bias", layers), "scales": self.scales(layers)}
        return linear(self.steps, x, self.weights(*layers), **options)

    def scales(self, layers: tuple[str, ...]) -> list[Tensor] | None:
        """One for each weight, or none. None if some lack one, or a block has gates and ups."""
        joint = self.tensors.get("gate_up.scale") if "gate_up" in layers else None
        if joint is not None and len(joint) != (rows := len(self.tensors["gate_up.weight"])):
            return None if len(joint) * BLOCK != rows or len(joint) % 2 else [*joint.chunk(2)]
        found = self.parameters("scale", layers)
        scales = [x for x in found if x is not None]
        return scales if len(scales) in (0, len(found)) else None

    def weights(self, *layers: str) -> list[Any]:
        return self.parameters("weight", layers)

    def parameters(self, kind: str, layers: tuple[str, ...]) -> list[Tensor | None]:
        """Of those of the layers that are present. A joint gate and up gives its two halves."""
        found: list[Tensor | None] = []
        for layer in (name for name in layers if f"{name}.weight" in self.tensors):
            x, parts = self.tensors.get(f"{layer}.{kind}"), 1 + (layer == "gate_up")
            found += [None] * parts if x is None else x.chunk(parts)
        return found

    def norm(self, name: str) -> Norm | None:
        if (spec := self.spec.norm(name)) is None:
            return None
        return Norm(self.tensors[f"{name}.weight"], spec.eps, spec.weight_offset)


def chained(steps: Steps, tensors: Arguments, options: LayerOptions) -> dict[str, Tensor]:
    with no_autocast():
        return {"out": Layer(steps, tensors, options).result().view(tensors["h"].shape)}


LAYER = OptionalChain(chained, SCALARS, lambda *call: Layer(*call).fits())
