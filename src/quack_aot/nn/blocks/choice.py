"""Which way some layers of a half multiply."""

from .context import Context
from .projection import Projection


def projection_of(context: Context, layers: tuple[str, ...]) -> Projection:
    return Projection(context, layers)
