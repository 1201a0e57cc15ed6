"""A `Request` as the integers that an operator's schema can hold, and back."""

import dataclasses
import functools
from typing import Any

from ...core.config import FAMILIES, GemmConfig, SplitKMode
from ...planning.gemm.call import Request

FIELDS = tuple(field.name for field in dataclasses.fields(GemmConfig))
CHOICES: dict[str, tuple[Any, ...]] = {
    "family": (None, *FAMILIES),
    "raster_order": (None, "m", "n"),
    **{field.name: (False, True) for field in dataclasses.fields(GemmConfig) if field.type is bool},
}
DYNAMIC, FAST_ACCUM = 1, 2
"""The bits of the third integer."""


def encode_request(request: Request) -> list[int]:
    """Integers, not the config's spelling: dynamo may have made its fields symbolic."""
    config, mode = request.config, request.split_k_mode
    flags = DYNAMIC * bool(request.dynamic_scheduler) + FAST_ACCUM * request.use_fast_accum
    if config is None and request.split_k is None and mode is SplitKMode.SERIAL and not flags:
        return []
    mode_number = mode.value if isinstance(mode, SplitKMode) else mode
    numbers = [request.split_k or 0, mode_number, flags]
    for name in () if config is None else FIELDS:
        value = getattr(config, name)
        numbers.append(CHOICES[name].index(value) if name in CHOICES else value or 0)
    return numbers


@functools.lru_cache(maxsize=256)
def decode_request(*numbers: int) -> Request:
    if not numbers:
        return Request()
    split_k, mode, flags, *values = numbers
    config = None
    if values:
        pairs = zip(FIELDS, values, strict=True)
        fields: Any = {
            name: CHOICES[name][x] if name in CHOICES else x or None for name, x in pairs
        }
        config = GemmConfig(**fields)
    dynamic, fast = bool(flags & DYNAMIC), bool(flags & FAST_ACCUM)
    return Request(config, split_k or None, SplitKMode(mode), dynamic, use_fast_accum=fast)
