"""Which tensors of a checkpoint `transformers` loads into which parameter."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from transformers import conversion_mapping
from transformers import core_model_loading as loading

from ...nn.packed_modules import SCALE
from .checkpoint import Checkpoint
from .stacking import with_scales


class Renamer:
    """The rules of a model that has not been converted yet."""

    def __init__(self, model: Any, key_mapping: dict[str, str] | None) -> None:
        self.rules = conversion_mapping.get_model_conversion_mapping(model, key_mapping)
        self.state, self.prefix = model.state_dict(), model.base_model_prefix
        self.renamings = [x for x in self.rules if isinstance(x, loading.WeightRenaming)]
        converters = (x for x in self.rules if isinstance(x, loading.WeightConverter))
        self.converters = with_scales(list(converters))

    def renamed(self, key: str) -> str:
        name = loading.rename_source_key(key, self.renamings, [], self.prefix, self.state)[0]
        return key if name not in self.state and key in self.state else name

    def is_converted(self, name: str) -> bool:
        return loading.rename_source_key(name, [], self.converters)[1] is not None

    def sources(self, keys: Iterable[str]) -> dict[str, set[str]]:
        """For each of the model's parameters, the keys that go into it, less any `SCALE`."""
        sources = defaultdict(set)
        rules = {pattern: rule for rule in self.converters for pattern in rule.source_patterns}
        for key in {x if x in self.state else x.removesuffix(SCALE) for x in keys}:
            name, pattern = loading.rename_source_key(
                key, self.renamings, self.converters, self.prefix, self.state
            )
            targets = rules[pattern].target_patterns if pattern else [name]
            for own in (name.replace(targets[0], x) for x in targets):
                sources[key if own not in self.state and key in self.state else own].add(key)
        return sources

    def check_unpacked(self, model: Any, checkpoint: Checkpoint, packed: set[str]) -> None:
        """Every other parameter is there, and so has its shape if it is loaded as it is."""
        sources, ties = self.sources(checkpoint.tensors), model.all_tied_weights_keys
        present = {ties.get(name, name) for name, keys in sources.items() if keys} | packed
        optional = model._keys_to_ignore_on_load_missing or ()
        for name, x in self.state.items():
            if ties.get(name, name) not in present and not any(
                re.search(y, name) for y in optional
            ):
                raise ValueError(f"{checkpoint.source} lacks {name}")
            for key in () if name in packed else sources[name]:
                stored = checkpoint.tensors.get(key)
                if stored is None or self.is_converted(self.renamed(key)):
                    continue
                if stored.shape != x.shape:
                    raise ValueError(
                        f"{stored} has shape {stored.shape}; it must be {tuple(x.shape)}"
                    )
                if x.is_floating_point() and not stored.dtype.startswith(("F", "BF")):
                    raise ValueError(f"{stored} has dtype {stored.dtype}; it must be a float")


def check_untied(model: Any, name: str, packed: Any) -> None:
    """`packed` is a tensor that the checkpoint has for the parameter of this name."""
    if name in {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}:
        raise ValueError(f"{packed} is packed, but the config ties {name} to another")
