"""Filling a model from a 4-bit checkpoint. All is checked first, on the meta device and the CPU.

A weight is then made once, at its full size, and its parts are repacked into it one at a time.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...nn.packed_modules import ORDER, SCALE, packed_weight
from ...ops.packed import repacking
from ...ops.packed.rounding import MIDDLE
from ...ops.packed.weight import PackedWeight
from ..trace import UnsupportedPattern
from .checkpoint import Checkpoint, Stored
from .convert import Conversion, conversion_of, is_interleaved, is_router
from .parts import Part, Splitter, key_of, name_of
from .readers import is_read_by_parent
from .schemes import Scheme
from .sources import Renamer, check_untied


@dataclass(frozen=True)
class StoredPart:
    part: Part
    tensors: dict[str, Stored]
    """By their names in the layout."""
    order: Tensor | None


@dataclass(frozen=True)
class Plan:
    """For one weight of the model."""

    name: str
    module: nn.Module
    own: str
    """Its name in the module."""
    shape: tuple[int, ...]
    parts: list[StoredPart]

    @property
    def has_order(self) -> bool:
        return any(x.order is not None for x in self.parts)


class Reader:
    def __init__(self, model: Any, checkpoint: Checkpoint, scheme: Scheme, names: Renamer) -> None:
        self.checkpoint, self.scheme, self.layout = checkpoint, scheme, scheme.layout
        self.splitter, self.prefix = Splitter(names.rules, scheme.layout), model.base_model_prefix
        stored = {name_of(key, scheme.layout) for key in checkpoint.tensors}
        self.stored = {names.renamed(name): name for name in stored if name}
        self.has_zeros = False
        """Whether any zero point is not 8. Weights that share a GEMM keep or drop them alike."""
        self.plans: list[Plan] = []
        conversions = {}
        for name, module in model.named_modules():
            if plans := self.plans_for(model, name, module, names):
                self.plans += plans
                if not (is_router(model, name) or is_read_by_parent(model, name)):
                    conversions[module] = self.conversion(module, plans), plans
        if not self.plans:
            raise ValueError(
                f"{checkpoint.source} has no {self.layout.data} for any weight of the model, "
                "though its quantization_config says that it has"
            )
        self.check_strays(names)
        for module, (conversion, plans) in conversions.items():
            conversion.hold(module, {x.own: self.unfilled(x, "meta") for x in plans})

    def check_strays(self, names: Renamer) -> None:
        """AWQ gives some activations `scales`, without which the model computes something else."""
        layout, tensors = self.layout, self.checkpoint.tensors
        for name in self.stored.values():
            key = key_of(name, layout.scale)
            is_stray = key in tensors and key_of(name, layout.data) not in tensors
            if is_stray and names.renamed(key) not in names.state:
                raise ValueError(f"{tensors[key]} belongs to no packed weight, and cannot be run")

    @property
    def keeps_all_packed(self) -> bool:
        return all(x.own + SCALE in x.module._parameters for x in self.plans)

    def targets(self) -> set[str]:
        """The parameters that `fill` gives values to."""
        ends = "", SCALE, ORDER
        return {x.name + end for x in self.plans for end in ends}

    def source_of(self, part: Part) -> str | None:
        """A checkpoint may be that of the base model, or be loaded into it."""
        names = part.name, part.name.removeprefix(f"{self.prefix}."), f"{self.prefix}.{part.name}"
        return next((self.stored[x] for x in names if x in self.stored), None)

    def plans_for(self, model: Any, name: str, module: Any, names: Renamer) -> list[Plan]:
        plans = []
        for own, weight in module._parameters.items():
            if weight is None or weight.ndim not in (2, 3) or own.endswith("bias"):
                continue
            whole = f"{name}.{own}".lstrip(".")
            shape = tuple(Conversion.matrices(module, own).shape)
            parts = self.splitter.parts(whole, shape, is_interleaved(module))
            if not any(map(self.source_of, parts)):
                continue
            like = torch.empty(shape, device="meta")
            found = [self.checked(x, tuple(x.of(like).shape)) for x in parts]
            first = found[0].tensors[self.layout.data]
            check_untied(model, whole, first)
            if len(shape) == 2 and names.is_converted(whole):
                raise ValueError(f"{first} is packed, but transformers rearranges {whole}")
            self.check_alike(found)
            plans.append(Plan(whole, module, own, shape, found))
        return plans

    def checked(self, part: Part, shape: tuple[int, ...]) -> StoredPart:
        layout, checkpoint, source = self.layout, self.checkpoint, self.source_of(part) or part.name
        keys = {name: key_of(source, name) for name in layout.names}
        tensors = {
            x: checkpoint.tensors[key] for x, key in keys.items() if key in checkpoint.tensors
        }
        for name in layout.data, layout.scale, *self.scheme.required:
            if name not in tensors:
                beside = f", which belongs with {next(iter(tensors.values()))}" if tensors else ""
                raise ValueError(f"{checkpoint.source} lacks {keys[name]}{beside}")
        empty = {name: x.on_meta() for name, x in tensors.items()}
        try:
            repacking.check_tensors(layout, empty, tensors, shape, self.scheme.group_sizes)
        except TypeError as error:
            raise ValueError(str(error)) from None
        if layout.zeros in tensors and not self.has_zeros:
            zeros = repacking.zero_points(layout, checkpoint.read(tensors[layout.zeros]), shape[-2])
            self.has_zeros = not layout.stores_defaults or bool((zeros != MIDDLE).any())
        if layout.groups not in tensors:
            return StoredPart(part, tensors, None)
        groups, count = tensors[layout.groups], repacking.group_count(layout, empty)
        return StoredPart(part, tensors, repacking.order_of(checkpoint.read(groups), count, groups))

    def check_alike(self, parts: list[StoredPart]) -> None:
        """A stack has one kind of scale, and each expert's gate and up have one order."""
        layout, first = self.layout, parts[0]
        scale, experts = first.tensors[layout.scale], {x.part.expert: x for x in parts}
        for stored in parts:
            own, twin = stored.tensors[layout.scale], experts[stored.part.expert]
            has_zeros = {layout.zeros in x.tensors for x in (first, stored)}
            if (own.dtype, own.shape) != (scale.dtype, scale.shape) or len(has_zeros) > 1:
                raise ValueError(
                    f"{own} differs from {scale} in its dtype, its shape or its zero points; the "
                    "experts of a layer must be quantised alike"
                )
            orders = [None if x.order is None else x.order.tolist() for x in (stored, twin)]
            if orders[0] != orders[1]:
                raise ValueError(
                    f"{stored.tensors[layout.data]} and {twin.tensors[layout.data]} differ in "
                    f"their {layout.groups}; an expert's gate and up must share it"
                )

    def conversion(self, module: nn.Module, plans: list[Plan]) -> Conversion:
        first = plans[0].parts[0].tensors[self.layout.data]
        try:
            conversion = conversion_of(module, self.layout.format)
            if conversion is None or {x.own for x in plans} - set(conversion.weights):
                raise UnsupportedPattern("it is no weight of a linear layer or of experts")
            for own in set(conversion.weights) - {x.own for x in plans}:
                raise UnsupportedPattern(f"the {own} of its experts is missing, or is not packed")
        except UnsupportedPattern as reason:
            raise ValueError(f"{first} is in 4 bits, which cannot be run: {reason}") from None
        return conversion

    def unfilled(self, plan: Plan, device: Any) -> PackedWeight:
        layout, (*rows, inputs) = self.layout, plan.shape
        tensors = {name: x.on_meta() for name, x in plan.parts[0].tensors.items()}
        pair = [2] * (self.has_zeros and layout.zeros in tensors)
        data = torch.empty(*rows, inputs // 2, dtype=layout.format.dtype, device=device)
        scale = data.new_empty(
            (*rows, repacking.group_count(layout, tensors), *pair),
            dtype=repacking.scale_dtype(tensors[layout.scale].dtype),
        )
        order = data.new_empty((*rows[:-1], inputs), dtype=torch.int32) if plan.has_order else None
        return PackedWeight(data, scale, order)

    @torch.no_grad()
    def fill(self) -> None:
        """The parameters have their memory by now."""
        for plan in self.plans:
            held: Any = plan.module._parameters
            if plan.own + SCALE in held:
                self.fill_weight(plan, packed_weight(plan.module, plan.own))
            else:
                weight = self.unfilled(plan, held[plan.own].device)
                self.fill_weight(plan, weight)
                held[plan.own].copy_(weight.dequantize(torch.float32))
            for name in held.keys() & {plan.own, plan.own + SCALE, plan.own + ORDER}:
                held[name]._is_hf_initialized = True

    def fill_weight(self, plan: Plan, weight: PackedWeight) -> None:
        layout, device = self.layout, weight.device
        layout.format.check_device(device)
        if weight.order is not None:
            weight.order.copy_(torch.arange(plan.shape[-1], device=device))
        for stored in plan.parts:
            part, order = stored.part, None
            wanted = stored.tensors.keys() & {layout.data, layout.scale, layout.zeros}
            tensors = {x: self.checkpoint.read(stored.tensors[x]).to(device) for x in wanted}
            if weight.order is not None and stored.order is not None:
                order = weight.order[part.expert].copy_(stored.order)
            repacking.repack_data(layout, tensors[layout.data], order, part.of(weight.data))
            repacking.repack_scale(layout, tensors, part.of(weight.scale))
