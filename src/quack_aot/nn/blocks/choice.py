"""Which way some layers of a half multiply."""

from .context import Context
from .fp8_training import Fp8Training
from .packed import FrozenFp8, Unpacking
from .projection import Projection
from .spec import GATE_UP

MLP = *GATE_UP, "down"
"""These agree on the order of the pre-activation's columns, and so are chosen for together."""


def projection_of(context: Context, layers: tuple[str, ...]) -> Projection:
    group = MLP if layers[0] in MLP else layers
    is_packed = [f"{x}.scale" in context.tensors for x in group if f"{x}.weight" in context.tensors]
    if any(is_packed):
        return (FrozenFp8 if all(is_packed) else Unpacking)(context, layers)
    if context.half.fp8 and layers != ("router",):
        return Fp8Training(context, layers)
    return Projection(context, layers)
