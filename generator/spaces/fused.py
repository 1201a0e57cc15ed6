"""Hopper's kernels with a fused epilogue: the plain families' geometry, with other parameters."""

from dataclasses import replace

from quack_aot.core.activations import GATED, PLAIN
from quack_aot.core.config import GemmConfig

from . import sm90
from .recipe import Pruned, Recipe, params
from .signatures import FUSED, OUTPUT


def facts(epilogue: str) -> dict[str, list[str | None]]:
    """An activation's number is its place in this list."""
    return {"activations": list(GATED if epilogue.endswith("gated") else PLAIN)}


def takes(config: GemmConfig) -> bool:
    return config.family == "split" or (config.family == "persistent" and not config.swap_ab)


def recipe(name: str, dtype: str, layout: str, config: GemmConfig, epilogue: str) -> Recipe:
    if not takes(config):
        raise Pruned("fused: the epilogue needs a split kernel, or a persistent one not swapped")
    base = sm90.recipe(name, dtype, layout, config, epilogue)
    rest = tuple(x for x in base.params if x not in OUTPUT and x[1] != "map")
    # `up` is the up weight's map, where the weight's own is the gate's.
    signature = params(map="up a b") + FUSED + rest + params(i32="up_batched")
    own = {k: v for k, v in base.facts.items() if not k.startswith("d_")} | facts(epilogue)
    return replace(base, module=f"sm90.fused_{config.family}", params=signature, facts=own)
