"""Checking a block-scaled checkpoint by its config and its files' headers, before any is loaded."""

import importlib
import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ...ops.packed.formats import BLOCK_FP8
from .convert import FP8_SCHEME

DATA_TYPE, SCALE_TYPES = "F8_E4M3", ("F32", "BF16", "F16", "F8_E8M0")
"""As safetensors names them."""


class Stored(NamedTuple):
    """A tensor of a checkpoint."""

    key: str
    file: str
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.key} in {self.file}"


def check_scheme(scheme: Any, source: str) -> None:
    """`scheme` is a `quantization_config`. A field that it lacks has its usual value."""
    if scheme is None:
        raise ValueError(
            f"{source} has no quantization_config; load it with transformers, and then call "
            "quantize or patch"
        )
    if not isinstance(scheme, dict):
        raise ValueError(f"the quantization_config of {source} is {scheme!r}, and no object")
    wanted = FP8_SCHEME | {"expert_dtype": "fp8"}
    for field, found in (wanted | {"quant_method": None} | scheme).items():
        value = found.lower() if isinstance(found, str) else found
        if field in wanted and (list(value) if type(value) is tuple else value) != wanted[field]:
            raise ValueError(
                f"{source} is quantised with {field}={found!r}, which this release does not run; "
                f"it must be {wanted[field]!r}"
            )


def read_headers(files: Iterable[Any]) -> dict[str, Stored]:
    safetensors, found = importlib.import_module("safetensors"), {}
    for path in map(Path, files):
        try:
            with safetensors.safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118  (it is no dict)
                    part = file.get_slice(key)
                    found[key] = Stored(key, path.name, part.get_dtype(), tuple(part.get_shape()))
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is no whole safetensors file: {error}") from None
    return found


def check_pair(name: str, weight: Stored | None, scale: Stored | None) -> None:
    """A weight that is packed, or that has a scale."""
    if weight is None:
        raise ValueError(f"the checkpoint lacks {name}, the weight of {scale}")
    if weight.dtype != DATA_TYPE:
        raise ValueError(f"{weight} has dtype {weight.dtype}; it must be {DATA_TYPE}")
    if scale is None:
        raise ValueError(f"the checkpoint lacks {name}_scale_inv, the scale of {weight}")
    if len(weight.shape) not in (2, 3):
        raise ValueError(f"{weight} has shape {weight.shape}; a packed weight is a matrix")
    if scale.dtype not in SCALE_TYPES:
        raise ValueError(f"{scale} has dtype {scale.dtype}; it must be {' or '.join(SCALE_TYPES)}")
    if scale.shape != (shape := BLOCK_FP8.scale_shapes(weight.shape)[0]):
        raise ValueError(
            f"{scale} has shape {scale.shape}; for a weight of shape {weight.shape} it must be "
            f"{shape}, one for each block of 128x128"
        )


def check_parts(name: str, shape: tuple[int, ...], parts: list[Stored]) -> None:
    """A weight of the model's is stored whole, or as equal matrices that lie one under another."""
    if not parts:
        raise ValueError(f"the checkpoint lacks {name}")
    usual = Counter(x.shape for x in parts).most_common(1)[0][0]
    for part in parts:
        if part.shape != usual or usual[-1] != shape[-1] or (len(parts) == 1 and usual != shape):
            raise ValueError(f"{part} has shape {part.shape}, which does not fit {name}, {shape}")
    if len(parts) * math.prod(usual) != math.prod(shape):
        raise ValueError(
            f"{name} has shape {shape}, but the checkpoint has {len(parts)} parts of it, each of "
            f"shape {usual}"
        )
