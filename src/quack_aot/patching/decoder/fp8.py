"""`patch(model, fp8=True)`: which decoder layers multiply in FP8, and saying when one cannot."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ...core.errors import UnsupportedDeviceError
from ...ops.experts.layer_fp8 import LEAST_ROWS
from ...ops.routing import constant
from ...runtime.takeover import card_name
from .. import cards
from ..recipe import FP8, RECIPE
from ..wrappers import own_class
from .families import family_of

UNFUSED_CALL = (
    "fp8=True, but a decoder layer ran in 16 bits or more, as this call of it cannot be fused. "
    "The usual causes are a hook on one of its children, fp32 weights without autocast, and "
    "tensor parallelism; docs/training.md lists them all"
)


def is_fp8(layer: Any) -> bool:
    """Dynamo guards on an attribute, but not on whether a module's `__dict__` has a key."""
    return getattr(layer, FP8, False)


def check_cards(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        for x in module.parameters() if family_of(own_class(module)) else ():
            check_card(x)


def check_card(x: Tensor) -> None:
    if (gpu := cards.gpu_of(x)) is not None and not cards.fuses_layers(x):
        raise UnsupportedDeviceError(
            f"{card_name(gpu)} cannot run fp8=True: FP8 decoder layers have kernels only for "
            "Hopper GPUs whose table was measured. Call patch(model) without that option"
        )


def choose_fp8(modules: Iterable[nn.Module], swapped: Iterable[nn.Module], fp8: bool) -> None:
    """`swapped` are those of the modules that this call of `patch` swapped."""
    for module in modules:
        vars(module).pop(FP8, None)
    layers = [x for x in swapped if vars(x)[RECIPE].kind == "decoder"]
    for layer in layers if fp8 else ():
        for module in layer, *experts_in(layer):
            vars(module)[FP8] = True
    if fp8 and not layers:
        warnings.warn(
            "fp8=True changes nothing here: it needs decoder layers of transformers that can be "
            "fused, and the report says why any was skipped",
            stacklevel=3,
        )


def experts_in(layer: nn.Module) -> list[nn.Module]:
    """Those that are swapped, and not packed."""
    return [x for x in layer.modules() if RECIPE in vars(x) and vars(x)[RECIPE].kind == "experts"]


def describe_fp8(module: Any) -> str:
    """What the report adds to the line of a decoder layer, or of its experts."""
    if not is_fp8(module):
        return ""
    if (recipe := vars(module)[RECIPE]).kind == "experts":
        return f", partly in FP8 from {LEAST_ROWS} rows an expert, and in 16 bits with fewer"
    ours = recipe.whole
    others = ["its attention's input layers"] * ours.family.keeps_attention(module.self_attn)
    others += ["its router and some of its experts' GEMMs"] * (ours.sparse is not None)
    return " in FP8" + f", but for {' and '.join(others)}" * bool(others)


def note_unfused_call(layer: Any, args: tuple[Any, ...]) -> None:
    """The layer is about to run its original forward, which must not drop FP8 in silence."""
    if is_fp8(layer):
        if args and isinstance(args[0], Tensor):
            check_card(args[0])
        warn_of_unfused_call()


@constant
def warn_of_unfused_call() -> bool:
    """Dynamo runs it while it traces."""
    warnings.warn(UNFUSED_CALL, stacklevel=2)
    return True
