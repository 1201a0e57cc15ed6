"""A call's options in the types that an operator's schema can hold, and back."""

import dataclasses
import functools
from numbers import Real
from typing import Any

from torch import Tensor

from ..core.config import FAMILIES, GemmConfig, SplitKMode
from .gemm_call import Request, check_request, check_types

FIELDS = tuple(field.name for field in dataclasses.fields(GemmConfig))
CHOICES: dict[str, tuple[Any, ...]] = {
    "family": (None, *FAMILIES),
    "raster_order": (None, "m", "n"),
    **{field.name: (False, True) for field in dataclasses.fields(GemmConfig) if field.type is bool},
}
DEFAULT_REQUEST = None, None, SplitKMode.SERIAL, False


def encode_scale(name: str, x: Any) -> tuple[Tensor | None, float]:
    if isinstance(x, Tensor):
        return x, 1.0
    if not isinstance(x, (float, int, Real)):
        check_types(**{name: x})
    return None, float(x)


def encode_request(request: tuple[Any, ...]) -> list[int]:
    """Integers, not the config's spelling: dynamo may have made its fields symbolic."""
    config, split_k, mode, dynamic = request
    if config is None and split_k is None and mode is SplitKMode.SERIAL and not dynamic:
        return []
    check_request(Request(config, split_k, mode, dynamic, False))
    numbers = [split_k or 0, mode.value if isinstance(mode, SplitKMode) else mode, int(dynamic)]
    for name in () if config is None else FIELDS:
        value = getattr(config, name)
        numbers.append(CHOICES[name].index(value) if name in CHOICES else value or 0)
    return numbers


@functools.lru_cache(maxsize=256)
def decode_request(*numbers: int) -> tuple[Any, ...]:
    if not numbers:
        return DEFAULT_REQUEST
    split_k, mode, dynamic, *values = numbers
    config = None
    if values:
        pairs = zip(FIELDS, values, strict=True)
        fields: Any = {
            name: CHOICES[name][x] if name in CHOICES else x or None for name, x in pairs
        }
        config = GemmConfig(**fields)
    return config, split_k or None, SplitKMode(mode), bool(dynamic)


def decode_names(joined: str) -> tuple[str, ...]:
    return tuple(joined.split(",")) if joined else ()
