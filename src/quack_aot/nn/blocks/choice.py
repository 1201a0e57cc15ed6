"""Which way some layers of a half multiply."""

from ...ops.packed.formats import BLOCK_FP8, format_of
from .context import Context
from .fp8_training import Fp8Training
from .packed import FrozenFp8, FrozenNibbles, Unpacking
from .projection import Projection
from .spec import GATE_UP

MLP = *GATE_UP, "down"
"""These agree on the order of the pre-activation's columns, and so are chosen for together."""


def projection_of(context: Context, layers: tuple[str, ...]) -> Projection:
    group, tensors = MLP if layers[0] in MLP else layers, context.tensors
    weights = {x: tensors[f"{x}.weight"] for x in group if f"{x}.weight" in tensors}
    kinds = {format_of(y) if f"{x}.scale" in tensors else None for x, y in weights.items()}
    if len(kinds) > 1 or any(f"{x}.order" in tensors for x in weights):
        return Unpacking(context, layers)
    if any(kinds):
        return (FrozenFp8 if BLOCK_FP8 in kinds else FrozenNibbles)(context, layers)
    if context.half.fp8 and layers != ("router",):
        return Fp8Training(context, layers)
    return Projection(context, layers)
