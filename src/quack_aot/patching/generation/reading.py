"""Reading a decoder layer's modules into what its decode step takes."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ...nn.blocks.spec import NormSpec
from ...nn.decoding.spec import ExpertsSpec, LayerSpec
from ...ops.experts.layer_spec import SCALE, ExpertOptions
from ...ops.gemm import quick_gelu
from ...ops.packed.formats import BY_DTYPE
from ...ops.routing import autocast_dtype
from ..cards import takes_all
from ..decoder.lora import is_lora
from ..decoder.sparse import ROUTER
from ..experts.match import gate_of, parameter_names
from ..experts.router import CORRECTION
from ..packed.match import frozen_parts
from ..recipe import PACKED, RECIPE, still_holds
from ..wrappers import only_runs_forward
from .memo import NOTHING, Found, Sources, recall, remember
from .probes import APPLIES_SOFTCAP, UNKNOWN, meaning_of

if TYPE_CHECKING:
    from ..decoder.layer import DecoderLayer, Halves

BY_MASK = "sdpa", "eager"
FLASH = "flash_attention_2", "flash_attention_3"
FLASH_HOME = "transformers.integrations.flash_attention"
INNER_OUTPUTS = "output_attentions", "output_router_logits"
INPUTS = "h", "cos", "sin"


class Reading(NamedTuple):
    spec: LayerSpec
    cache_index: int
    implementation: str
    window: int | None
    """That which it tells its attention function of."""
    asked: tuple[str, ...]
    """Those of `INNER_OUTPUTS` that the config turns on."""


def setting_of(h: Tensor) -> Hashable:
    """What a reading depends on, beside the modules."""
    return h.dtype, h.device, autocast_dtype(h), takes_all(h) or len(h)


def remembered(ours: "DecoderLayer", layer: Any, h: Tensor) -> Found:
    """As `read`."""
    setting = setting_of(h)
    if found := recall(layer, setting):
        return found
    return remember(layer, setting, sources_of(ours, layer), read(ours, layer, h))


def sources_of(ours: "DecoderLayer", layer: Any) -> Sources:
    registry, attention = ours.home.ALL_ATTENTION_FUNCTIONS, layer._modules["self_attn"]
    tables = [registry._global_mapping, registry._local_mapping]
    tables += [vars(attention.config)] if hasattr(attention, "config") else []
    names = (ours.home, "eager_attention_forward"), (torch.nn.functional, "linear")
    return Sources(tables, [*names, (torch.nn.Linear, "forward")])


def read(ours: "DecoderLayer", layer: Any, h: Tensor) -> Found:
    """A `Reading` and the weights. Of h, only the batch, the dtype and the device count."""
    family, attention = ours.family, layer._modules["self_attn"]
    head_dim = getattr(attention, "head_dim", 0)
    table = h.new_empty(1, 1, head_dim // (1 + family.holds_half_angles))
    rotation = {"position_embeddings": (table, table)}
    halves = ours.read_if_ours(layer, h.new_empty(h.shape[0], 1, 1), rotation, ROUTER)
    if halves is None or halves.first is None or halves.first.dtype != h.dtype:
        return NOTHING
    # An adapter can be switched on by a change that a memo does not see.
    if any([is_lora(x) for x in layer.modules()]):
        return NOTHING
    if (attention.training and attention.attention_dropout) or not is_number(attention.scaling):
        return NOTHING
    both = {**halves.first.tensors, **halves.second.tensors}
    tensors = {name: x for name, x in both.items() if name not in INPUTS}
    experts = None if ours.sparse is None else read_experts(ours, layer, halves, tensors)
    if (ours.sparse is None) != (experts is None):
        return NOTHING
    matrices = [x for name, x in tensors.items() if x.ndim > 1 and not name.endswith("scale")]
    if any([x.dtype != h.dtype and x.dtype not in BY_DTYPE for x in matrices]):
        return NOTHING

    options, implementation = (
        family.attention_options(attention),
        attention.config._attn_implementation,
    )
    if (sinks := options.get("s_aux")) is not None:
        tensors["sinks"] = sinks
    meaning = meaning_in(ours.home, implementation, options)
    if meaning == UNKNOWN or (
        sinks is not None and sinks is not attention._parameters.get("sinks")
    ):
        return NOTHING
    norms = *halves.first.norms, *halves.second.norms
    spec = LayerSpec(
        norms=tuple([NormSpec(x.name, fixed(x.eps), fixed(x.weight_offset)) for x in norms]),
        activation=ours.mlp.activation if ours.mlp else "",
        experts=experts,
        head_dim=head_dim,
        scale=fixed(attention.scaling),
        softcap=fixed(options.get("softcap")) if meaning == APPLIES_SOFTCAP else None,
        norms_each_head=family.norms_each_head,
        rotates_part=family.rotates_part,
        half_tables=family.holds_half_angles,
    )
    window = options.get("sliding_window")
    asked = asked_by(attention.config, INNER_OUTPUTS)
    return Found(Reading(spec, attention.layer_idx, implementation, window, asked), [tensors])


def asked_by(config: Any, options: tuple[str, ...]) -> tuple[str, ...]:
    return tuple([name for name in options if getattr(config, name, None)])


def meaning_in(home: Any, implementation: Any, options: dict[str, Any]) -> str:
    """Flash attention cannot be tried on the CPU, so it must be the function of transformers."""
    if implementation not in BY_MASK and implementation not in FLASH:
        return UNKNOWN
    registry, has_sinks = home.ALL_ATTENTION_FUNCTIONS, options.get("s_aux") is not None
    function = registry.get_interface(implementation, home.eager_attention_forward)
    if implementation in BY_MASK:
        return meaning_of(function, options.get("softcap") is not None, has_sinks)
    return APPLIES_SOFTCAP if function.__module__ == FLASH_HOME and not has_sinks else UNKNOWN


def read_experts(
    ours: "DecoderLayer", layer: Any, halves: "Halves", tensors: dict[str, Tensor]
) -> ExpertsSpec | None:
    """It adds their weights to `tensors`."""
    assert ours.sparse is not None
    block, parts = layer._modules["mlp"]._modules, halves.second
    if halves.level != ROUTER or ours.mlp is not None:
        return None
    router, experts = block[ours.sparse.layout.router], block["experts"]
    if RECIPE not in experts.__dict__ or not only_runs_forward(experts, parts.device):
        return None
    recipe = experts.__dict__[RECIPE]
    gate = recipe.whole.gate if recipe.kind == PACKED else gate_of(experts)
    if isinstance(gate, str) or gate.activation == quick_gelu.NAME or hasattr(router, CORRECTION):
        return None
    for name, theirs in parameter_names(experts).items():
        if recipe.kind == PACKED and name.startswith("weight"):
            packed = frozen_parts(experts, theirs, parts.device)
            if packed is None or not still_holds(experts, recipe):
                return None
            tensors[name], tensors[name + SCALE] = packed
            continue
        tensors[name] = experts._parameters.get(theirs)
        if not parts.add_tensor(name, tensors[name], 2 + name.startswith("weight"), False):
            return None
    known = router.__dict__[RECIPE].whole
    types = known.read(router, parts.tensors["h"])
    return ExpertsSpec(
        known.routing._replace(scale=fixed(known.routing.scale)),
        ExpertOptions(gate.activation, fixed(gate.limit), gate.concat_layout),
        is_transposed=experts.is_transposed,
        fp32_logits=types.logits == torch.float32,
        fp32_weights=types.weights == torch.float32,
    )


def is_number(x: Any) -> bool:
    """A tensor may change with no change that a memo sees."""
    return isinstance(x, (int, float))


def fixed(x: Any) -> Any:
    """`hex` makes dynamo take a float for a constant."""
    return float.fromhex(x.hex()) if isinstance(x, float) else x
