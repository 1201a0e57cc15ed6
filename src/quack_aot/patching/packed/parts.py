"""The matrices in which a 4-bit checkpoint stores a weight of a model, and their tensors' keys.

A layer of experts is mostly stored as a linear layer for each expert's gate, up and down. Names are
those between the two kinds of rules of `transformers`: after its renamings, before its merges.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from transformers.core_model_loading import MergeModulelist, WeightConverter

from ...ops.packed.layouts import Layout

WEIGHT = ".weight"
USUAL_LAYERS = {"gate_up_proj": ("gate_proj", "up_proj")}
"""Any other stack holds layers of its own name."""


class Part(NamedTuple):
    name: str
    """The key that it would have in 16 bits."""
    expert: tuple[int, ...] = ()
    """Its index in a stack, unless it is the whole weight."""
    rows: slice = slice(None)

    def of(self, x: Any) -> Any:
        """Its share of the weight, or of the weight's data or scale."""
        return x[self.expert][self.rows]


def key_of(name: str, tensor: str) -> str:
    """As `up_proj.qweight` is for `up_proj.weight`, and `down_proj_blocks` for `down_proj`."""
    return f"{name.removesuffix(WEIGHT)}.{tensor}" if name.endswith(WEIGHT) else f"{name}_{tensor}"


def name_of(key: str, layout: Layout) -> str | None:
    """The inverse of `key_of`. None if the key is none of the layout's."""
    for tensor in layout.names:
        if key.endswith(("_" if layout.is_blocked else ".") + tensor):
            return key[: -len(tensor) - 1] + WEIGHT * (not layout.is_blocked)
    return None


class Splitter:
    def __init__(self, rules: list[Any], layout: Layout) -> None:
        self.is_stacked = layout.is_blocked
        self.partings = [
            rule.reverse_transform()
            for rule in rules
            if isinstance(rule, WeightConverter) and isinstance(rule.operations[0], MergeModulelist)
        ]

    def parts(self, name: str, shape: tuple[int, ...], is_interleaved: bool) -> list[Part]:
        """`is_interleaved` is said of gate and up."""
        if len(shape) == 2 or self.is_stacked:
            return [Part(name)]
        layers, found = list(self.layers(name)), []
        count, width = len(layers), shape[1] // len(layers)
        for place, layer in enumerate(layers):
            block = slice(place * width, (place + 1) * width)
            rows = slice(place, None, count) if is_interleaved else block
            found += [Part(layer.replace("*", str(i)), (i,), rows) for i in range(shape[0])]
        return found

    def layers(self, name: str) -> Iterator[str]:
        """Their names, with a star for the expert."""
        for rule in self.partings:
            first, matched = rule.rename_source_key(name)
            if matched is not None and first.endswith(WEIGHT):
                return (first.replace(rule.target_patterns[0], x) for x in rule.target_patterns)
        module, _, own = name.rpartition(".")
        return (f"{module}.*.{layer}{WEIGHT}" for layer in USUAL_LAYERS.get(own, (own,)))
