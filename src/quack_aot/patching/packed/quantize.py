"""`quantize`: packing a model's weights in place."""

import functools
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ...core.archs import ARCHS
from ...core.errors import UnsupportedDeviceError
from ...nn.moe import MoE
from ...nn.packed_adapters import (
    ADAPTED,
    TRAINED_COPIES,
    WRAPPED,
    adapted_layer,
    has_packed_weights,
    is_pefts,
    needs_values,
    prepare_adapter,
)
from ...nn.packed_modules import packed_names
from ...ops.packed.formats import WeightFormat, format_named
from ...ops.packed.weight import FLOATS, pack_weight
from ...runtime.launch import device_at
from ..loss import NO_LOGITS
from ..patch import check_model, matching, patch
from ..recipe import FP8
from ..report import PatchReport
from ..trace import UnsupportedPattern
from ..wrappers import is_sharded_class, own_class
from .convert import Conversion, conversion_of, outermost_models
from .readers import READ_BY_PARENT, is_read_by_parent

FUSED_PARENTS = nn.TransformerEncoderLayer, nn.MultiheadAttention
"""They pass their children's weights to fused ops of PyTorch's."""
ROUTERS = "gate", "router"
"""Their names, beside experts."""
PART_OF_A_MODEL = (
    "quantize was given a part of a model of transformers, whose save_pretrained will then write "
    "files that load wrongly or not at all. Give it the whole model, and skip= the rest"
)


def quantize(
    model: nn.Module,
    format: str,
    *,
    skip: str | Iterable[str] = (),
    group_size: int | None = None,
    zero_points: bool = False,
) -> PatchReport:
    """Pack and freeze the weights of a model's linear layers and experts, and `patch` it.

    The embedding, the head, routers, adapters and tied weights stay as they are. Each weight's
    16 bits are freed as it is packed, so this cannot be undone.

    Args:
        format, group_size, zero_points: As for `pack_weight`.
        skip: Patterns of module names, as for `patch`. Those modules keep their weights.
    """
    check_model(model)
    kind = format_named(format)
    size = kind.group_size(group_size, zero_points)
    pack = functools.partial(pack_weight, format=format, group_size=size, zero_points=zero_points)
    pretrained = list(outermost_models(model))
    kept = matching(model, skip).union(kept_modules(model), *map(kept_by_transformers, pretrained))
    conversions = conversions_in(model, kept, kind)
    if conversions and is_part(model, pretrained):
        warnings.warn(PART_OF_A_MODEL, stacklevel=2)
    try:
        for module, conversion in conversions.items():
            conversion.apply(module, pack)
    finally:  # if memory ran out, some are packed all the same
        for inner in filter(has_packed_weights, pretrained):
            from .saving import prepare_saving  # noqa: PLC0415  (it imports transformers)

            prepare_saving(inner)
    for module in model.modules():
        prepare_adapter(module, ADAPTED, module._modules.get(ADAPTED))
    chosen = {name for x in model.modules() for name in (NO_LOGITS, FP8) if name in vars(x)}
    return patch(model, logits=NO_LOGITS not in chosen, fp8=FP8 in chosen)


def conversions_in(
    model: nn.Module, kept: set[nn.Module], kind: WeightFormat
) -> dict[nn.Module, Conversion]:
    """It warns once for each reason why layers cannot be packed."""
    conversions, left = {}, defaultdict(list)
    adapters = (x for x in model.modules() if ADAPTED in x._modules)
    read_by_adapters = {adapted_layer(x) for x in adapters if needs_values(x, kind.dtype)}
    for name, module in model.named_modules():
        if module in kept or packed_names(module):
            continue
        try:
            if conversion := conversion_of(module, kind):
                if is_read_by_parent(model, name):
                    raise UnsupportedPattern(READ_BY_PARENT)
                if module in read_by_adapters:
                    raise UnsupportedPattern("its adapter needs its weight as plain values")
                check_weights(name, module, conversion, kind)
                conversions[module] = conversion
            elif looks_packable(name, module):
                raise UnsupportedPattern(f"a {own_class(module).__name__} cannot be packed")
        except UnsupportedPattern as reason:
            left[str(reason)].append(name)
    for why, (first, *others) in left.items():
        more = f", and {len(others)} more" * bool(others)
        warnings.warn(f"quantize leaves {first} as it is{more}: {why}", stacklevel=3)
    return conversions


def is_part(model: nn.Module, pretrained: list[Any]) -> bool:
    """Of a model of `transformers`. One with no head is, unless `from_pretrained` returned it."""
    if pretrained:
        headless = (x for x in pretrained if x.base_model is x and not x.can_generate())
        return any("_weight_conversions" not in vars(x) for x in headless)
    return any(own_class(x).__module__.startswith("transformers.models") for x in model.modules())


def looks_packable(name: str, module: nn.Module) -> bool:
    """Whether a user would take it for a linear layer, or for experts."""
    is_linear = isinstance(module, nn.Linear) or own_class(module).__name__ == "Conv1D"
    return is_linear or (name.endswith("experts") and bool(module._parameters))


def kept_modules(model: nn.Module) -> Iterator[nn.Module]:
    uses = Counter(id(x) for module in model.modules() for x in module._parameters.values())
    for module in model.modules():
        children: Any = module._modules
        if any(x is not None and uses[id(x)] > 1 for x in module._parameters.values()):
            yield module
        if ADAPTED in children or is_pefts(module):
            wrapped = [children[name] for name in WRAPPED if name in children]
            yield from set(module.modules()).difference(*(x.modules() for x in wrapped))
        if TRAINED_COPIES in children:
            yield from module.modules()
        for router in filter(None, map(children.get, ROUTERS)) if "experts" in children else ():
            yield from router.modules()
        if "experts" in children or isinstance(module, (MoE, *FUSED_PARENTS)):
            for child in module.children():  # beside experts, a linear layer is a router
                own = child._modules.get(ADAPTED, child)
                yield from [own] if isinstance(own, nn.Linear) else []


def kept_by_transformers(model: Any) -> Iterator[nn.Module]:
    """The heads, and what the model wants in fp32."""
    yield from set(model.modules()) - set(model.base_model.modules())
    if (head := model.get_output_embeddings()) is not None:
        yield from head.modules()
    wide = {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
    yield from (x for name, x in model.named_modules() if wide.intersection(name.split(".")))


def check_weights(name: str, module: nn.Module, conversion: Conversion, kind: WeightFormat) -> None:
    for own in conversion.weights:
        weight, label = module._parameters.get(own), f"{name}.{own}".lstrip(".")
        if type(weight) is not nn.Parameter or is_sharded_class(type(module)):
            raise TypeError(f"{label} is sharded or computed; quantize takes plain parameters")
        if weight.dtype not in FLOATS:
            raise TypeError(f"{label} has dtype {weight.dtype}; it must be bf16, fp16 or fp32")
        if weight.is_meta:
            raise ValueError(f"{label} has no values: it is on the meta device, or offloaded")
        try:
            kind.check_inputs(f"its {own}", conversion.matrices(module, own).shape[-1])
        except ValueError as error:
            raise UnsupportedPattern(str(error)) from None
        kind.check_device(weight.device)
        if not isinstance(module, nn.Linear):
            check_runs_experts(label, weight)


def check_runs_experts(label: str, weight: Tensor) -> None:
    """Packed experts have no other way to run, and their 16 bits would be gone."""
    device = device_at(weight.device, label)
    if device is not None and "grouped" not in ARCHS[device.gpu.arch].ops:
        raise UnsupportedDeviceError(
            f"the {device.gpu.name} has no kernels for groups, so it could not run {label} once "
            "that is packed. Name the experts in skip=, or quantize on the CPU for another card"
        )
