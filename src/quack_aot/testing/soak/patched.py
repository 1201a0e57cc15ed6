"""Random cases of patched modules: single layers, and whole decoder layers."""

from typing import Any

from ...core.nibbles import UNIT
from ...core.problem import DTYPES
from ...core.quantize import BLOCK
from ...core.rounding import ceil_div
from ...ops.packed.formats import FORMATS
from ...patching.decoder.families import FAMILIES
from ...patching.generation.layer import MAX_SEQUENCES
from ..patched.case import NARROWEST, Packing, PatchedCase
from ..patched.decoders import DecodingCase, Heads, Lora, TrainingCase, has_peft
from ..patched.layers import ACTIVATIONS, GATES, LinearCase, MlpCase, NormCase
from .draws import Draw

LAYER_KINDS = "linear", "mlp", "norm"
FREEZABLE = "input", "weight", "bias", "norm", "q_proj", "v_proj", "o_proj", "gate", "up", "down"
RANKS = 16, 20, 32, 64
"""As with `NARROWEST`: all of a smaller adapter's few sums on one token may cancel."""


def draw_packing(draw: Draw) -> Packing | None:
    if not draw.chance(0.3):
        return None
    kind = draw.choice(list(FORMATS.values()))
    if len(kind.group_sizes) == 1:
        return Packing(kind.name)
    return Packing(
        kind.name, draw.choice(kind.group_sizes), kind.has_zero_points and draw.chance(0.5)
    )


def draw_features(draw: Draw, most: int, packing: Packing | None = None) -> int:
    """Mostly aligned, as a model's are."""
    multiple = max(FORMATS[packing.format].multiple if packing else 1, draw.choice((1, 8, UNIT)))
    return multiple * ceil_div(draw.size(most, NARROWEST), multiple)


def draw_pass(draw: Draw, packing: Packing | None) -> dict[str, Any]:
    """The fields that every case with a backward pass has."""
    batch, tokens = draw.randint(1, 3), draw.size(4096 if draw.chance(0.1) else 512)
    frozen = tuple(x for x in FREEZABLE if draw.chance(0.25)) if draw.chance(0.5) else ()
    # A reentrant checkpoint gives no gradient at all unless its input needs one.
    kinds = ["non-reentrant", *["reentrant"] * ("input" not in frozen)]
    return {
        "dtype": draw.choice(DTYPES),
        "shape": (batch, ceil_div(tokens, batch), draw_features(draw, 1024, packing)),
        "autocast": not packing and draw.chance(0.2),
        "frozen": frozen,
        "checkpointing": draw.choice(kinds) if draw.chance(0.3) else None,
        "packing": packing,
    }


def draw_layer(draw: Draw, kind: str) -> PatchedCase:
    if kind == "norm":
        fields = draw_pass(draw, None)
        fields["autocast"] = False  # which would leave it in fp32
        return NormCase(**fields, centred=draw.chance(0.5), affine=draw.chance(0.8))
    fields = draw_pass(draw, packing := draw_packing(draw))
    fields["bias"] = draw.chance(0.5)
    if kind == "linear":
        return LinearCase(**fields, outputs=draw_features(draw, 2048))
    gated, width = draw.chance(0.6), draw_features(draw, 2048, packing)
    activation = draw.choice(list(GATES if gated else ACTIVATIONS))
    return MlpCase(**fields, width=width, gated=gated, activation=activation)


def draw_decoder(draw: Draw, family: str, packing: Packing | None) -> dict[str, Any]:
    """The fields of a `DecoderCase`."""
    keys, group = draw.size(min(4, draw.largest // 16)), draw.size(min(8, draw.largest // 16))
    width = draw.choice([x for x in (64, 96, 128, 256) if x <= max(draw.largest, NARROWEST)])
    rotated = width // 2 if FAMILIES[family].rotates_part and draw.chance(0.5) else width
    return {
        "family": family,
        "heads": Heads(keys * group, keys, width, rotated),
        "width": draw_features(draw, 2048, packing),
        "bias": draw.chance(0.3),
    }


def draw_lora(draw: Draw, family: str, dtype: str) -> Lora:
    record = FAMILIES[family]
    layers = [*record.qkv.values(), "o_proj", *record.gate_up.values(), "down_proj"]
    targets = layers if draw.chance(0.5) else draw.sample(layers, draw.randint(1, 3))
    return Lora(draw.choice(RANKS), tuple(targets), fp32=dtype == "bf16" and draw.chance(0.5))


def draw_training(draw: Draw, family: str) -> PatchedCase:
    fields = draw_pass(draw, packing := draw_packing(draw)) | draw_decoder(draw, family, packing)
    fp8, lora = not packing and draw.chance(0.2), draw_lora(draw, family, fields["dtype"])
    if not (draw.chance(0.35) and has_peft()):
        return TrainingCase(**fields, fp8=fp8)
    fields["frozen"] += ("base_layer",) * draw.chance(0.8)
    return TrainingCase(**fields, fp8=fp8, lora=lora)


def draw_decoding(draw: Draw, family: str) -> PatchedCase:
    packing, sequences = draw_packing(draw), draw.size(MAX_SEQUENCES)
    fields = draw_decoder(draw, family, packing)
    if packing == Packing("fp8") and "gate_up" in FAMILIES[family].gate_up:
        # The decode kernels refuse a weight in which gate and up share a block of scales.
        fields["width"] = BLOCK * ceil_div(fields["width"], BLOCK)
    return DecodingCase(
        **fields,
        dtype=draw.choice(DTYPES),
        shape=(sequences, 1, draw_features(draw, 2048, packing)),
        packing=packing,
        context=draw.size(2048 // sequences),
    )
