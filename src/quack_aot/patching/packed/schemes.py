"""A checkpoint's `quantization_config`: which ones run, and how their weights are laid out."""

from dataclasses import dataclass
from typing import Any

from ...core.nibbles import UNIT
from ...core.quantize import BLOCK
from ...ops.packed import layouts
from ...ops.packed.formats import GROUPED_INT4
from ...ops.packed.layouts import Layout
from ...ops.packed.rounding import BY_CHANNEL

FP8_SCHEME = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [BLOCK, BLOCK],
}
"""As Qwen3 and DeepSeek publish it."""
COMPRESSED_FORMATS = {
    "pack-quantized": layouts.COMPRESSED_INT4,
    "mxfp4-pack-quantized": layouts.COMPRESSED_MXFP4,
}


@dataclass(frozen=True)
class Scheme:
    """Of a checkpoint in 4 bits."""

    layout: Layout
    group_sizes: tuple[int, ...]
    """Those that its config names."""
    required: tuple[str, ...] = ()
    """The tensors that its config promises for each weight, besides the data and the scale."""


class Fields:
    """An object within a config. A field that it lacks, or that is null, has its usual value."""

    def __init__(self, values: Any, source: str, path: str = "") -> None:
        if not isinstance(values, dict):
            name = path.removesuffix(".") or "quantization_config"
            raise ValueError(f"the {name} of {source} is {values!r}, and no object")
        self.values, self.source, self.path = values, source, path

    def one_of(self, name: str, *allowed: Any, is_required: bool = False) -> Any:
        """The first that is allowed is the usual one."""
        found = self.values.get(name)
        if found is None and not is_required:
            return allowed[0]
        value = found.lower() if isinstance(found, str) else found
        if (value := list(value) if type(value) is tuple else value) not in allowed:
            raise ValueError(
                f"{self.source} is quantised with {self.path}{name}={found!r}, which this release "
                f"does not run; it must be {' or '.join(map(repr, allowed))}"
            )
        return allowed[allowed.index(value)]

    def inner(self, name: str) -> "Fields":
        return Fields(self.values.get(name) or {}, self.source, f"{self.path}{name}.")

    def entries(self) -> list["Fields"]:
        return [self.inner(name) for name in self.values]


def read_scheme(config: Any, source: str) -> Scheme | None:
    """None for FP8, whose tensors are held as they are stored."""
    if config is None:
        raise ValueError(
            f"{source} has no quantization_config; load it with transformers, and then call "
            "quantize or patch"
        )
    fields = Fields(config, source)
    return READERS[fields.one_of("quant_method", *READERS, is_required=True)](fields)


def fp8(fields: Fields) -> None:
    for name, value in (FP8_SCHEME | {"expert_dtype": "fp8"}).items():
        fields.one_of(name, value, is_required=name in fields.values)


def gptq(fields: Fields) -> Scheme:
    """`dynamic` gives some layers other settings. Those after "-:" are not quantised."""
    sizes, dynamic = [], fields.inner("dynamic")
    for own in fields, *(dynamic.inner(x) for x in dynamic.values if not x.startswith("-:")):
        own.one_of("bits", 4)
        if own is fields or "group_size" in own.values:
            sizes.append(own.one_of("group_size", *GROUPED_INT4.group_sizes))
    fields.one_of("pack_dtype", "int32")
    fields.one_of("is_marlin_format", False)
    for name in "rotation", "adapter":
        fields.one_of(name, None)
    versions = [fields.one_of(x, "gptq", "gptq_v2") for x in ("checkpoint_format", "format")]
    writer = str(fields.inner("meta").values.get("quantizer"))
    first = layouts.GPTQ_BY_GPTQMODEL if "gptqmodel" in writer else layouts.GPTQ
    is_permuted = fields.one_of("desc_act", False, True) and BY_CHANNEL not in sizes
    required = "qzeros", *["g_idx"] * is_permuted
    return Scheme(layouts.GPTQ_V2 if "gptq_v2" in versions else first, tuple(sizes), required)


def awq(fields: Fields) -> Scheme:
    for name in "bits", "w_bit":
        fields.one_of(name, 4)
    for name in "version", "format", "checkpoint_format":
        fields.one_of(name, "gemm")
    name = "q_group_size" if "q_group_size" in fields.values else "group_size"
    return Scheme(layouts.AWQ, (fields.one_of(name, *GROUPED_INT4.group_sizes),), ("qzeros",))


def compressed_tensors(fields: Fields) -> Scheme:
    name = fields.one_of("format", *COMPRESSED_FORMATS, is_required=True)
    layout, sizes, wanted = COMPRESSED_FORMATS[name], [], []
    fields.one_of("transform_config", None, {})
    fields.inner("sparsity_config").one_of("format", "dense")
    for group in fields.inner("config_groups").entries():
        group.one_of("format", name)
        for activations in "input_activations", "output_activations":
            group.one_of(activations, None)
        weights, is_int4 = group.inner("weights"), layout.format is GROUPED_INT4
        weights.one_of("num_bits", 4, is_required=True)
        weights.one_of("type", "int" if is_int4 else "float")
        wanted.append(
            {
                "weight_zero_point": not weights.one_of("symmetric", True, *[False] * is_int4),
                "weight_g_idx": weights.values.get("actorder") in (True, "group", "dynamic"),
            }
        )
        if weights.one_of("strategy", "group", *["channel"] * is_int4) == "channel":
            sizes.append(BY_CHANNEL)
        else:
            sizes.append(weights.one_of("group_size", *layout.format.group_sizes))
    if not sizes:
        raise ValueError(f"the quantization_config of {fields.source} has no config_groups")
    return Scheme(layout, tuple(sizes), tuple(x for x in wanted[0] if all(y[x] for y in wanted)))


READERS = {
    "fp8": fp8,
    "gptq": gptq,
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "mxfp4": lambda fields: Scheme(layouts.GPT_OSS, (UNIT,)),
}
