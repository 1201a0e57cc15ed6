"""Which way some layers of a half multiply."""

from .context import Context
from .fp8_training import Fp8Training
from .projection import Projection


def projection_of(context: Context, layers: tuple[str, ...]) -> Projection:
    if context.half.fp8 and layers != ("router",):
        return Fp8Training(context, layers)
    return Projection(context, layers)
