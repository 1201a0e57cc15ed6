"""The rules by which `transformers` stacks the experts of a checkpoint, and parts them to save one.

They know only of weights. A scale goes the way of its weight.
"""

from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    PrefixChange,
    SplitModulelist,
    WeightConverter,
    WeightRenaming,
)

from ...nn.packed_modules import SCALE, packed_names

END = r"(?!\w)"
"""Of a name, in a pattern."""


class Stack(MergeModulelist):
    @property
    def reverse_op(self) -> Any:
        return Unstack(self.dim)


class Unstack(SplitModulelist):
    """Its base drops every dimension of size 1 in some releases, and a scale may have one."""

    def convert(self, input_dict: dict[str, Any], *others: Any, **options: Any) -> Any:
        whole = next(iter(input_dict.values()))
        shape = (whole[0] if isinstance(whole, list) else whole).select(self.dim, 0).shape
        parts = super().convert(input_dict, *others, **options)
        return {name: x.reshape(shape) for name, x in parts.items()}


def with_scales(rules: list[Any]) -> list[Any]:
    """Each rule that merges or renames weights is held to those, with a twin for their scales."""
    found = []
    for rule in rules:
        sources, targets = rule._original_source_patterns, rule._original_target_patterns
        is_usual = isinstance(rule, WeightConverter) or type(rule) is WeightRenaming
        if not (is_usual and all(x.endswith(".weight") for x in sources)):
            found.append(rule)
            continue
        operations = getattr(rule, "operations", ())
        operations = [Stack(x.dim) if type(x) is MergeModulelist else x for x in operations]
        for end in END, SCALE + END:
            patterns = [[x + end for x in side] for side in (sources, targets)]
            twin = WeightConverter(*patterns, operations) if operations else type(rule)(*patterns)
            twin.scope_prefix, twin.base_model_prefix = rule.scope_prefix, rule.base_model_prefix
            found.append(twin)
    return found


def save_with_scales(model: Any) -> None:
    """A model keeps the rules that loaded it. One that was not loaded is saved by the defaults."""
    if (rules := getattr(model, "_weight_conversions", None)) is None:
        defaults = get_model_conversion_mapping(model, add_legacy=False)
        rules = [x for x in defaults if not isinstance(x, PrefixChange)]
    packed = [f"{name}.{x}" for name, module in model.named_modules() for x in packed_names(module)]
    model._weight_conversions = with_scales([x for x in rules if not rearranges(x, packed)])


def rearranges(rule: Any, names: list[str]) -> bool:
    """Whether it would join or reorder one of these weights under another name, as into one QKV.

    Packed weights could not be loaded from that form, so they are saved as the model has them.
    """
    if not isinstance(rule, WeightConverter) or isinstance(rule.operations[0], MergeModulelist):
        return False
    saving = rule.reverse_transform()
    return any(saving.rename_source_key(name)[0] != name for name in names)
