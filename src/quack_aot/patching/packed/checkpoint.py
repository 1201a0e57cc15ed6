"""A checkpoint's files, and the checks of FP8 weights by their headers, before any is loaded."""

import importlib
import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.packed.formats import BLOCK_FP8

DATA_TYPE, SCALE_TYPES = "F8_E4M3", ("F32", "BF16", "F16", "F8_E8M0")
"""As safetensors names them."""
DTYPES = {
    **{"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    "U8": torch.uint8,
}


class Stored(NamedTuple):
    """A tensor of a checkpoint."""

    key: str
    file: str
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.key} in {self.file}"

    def on_meta(self) -> Tensor:
        if self.dtype not in DTYPES:
            raise ValueError(f"{self} has dtype {self.dtype}, which no 4-bit format uses")
        return torch.empty(self.shape, dtype=DTYPES[self.dtype], device="meta")


class Checkpoint:
    """Its files stay open, and mapped, for as long as it lives."""

    def __init__(self, source: str, files: Iterable[Any]) -> None:
        safetensors = importlib.import_module("safetensors")
        self.source, self.files = source, {}
        self.tensors: dict[str, Stored] = {}
        for path in map(Path, files):
            try:
                file = self.files[path.name] = safetensors.safe_open(path, "pt")
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is no whole safetensors file: {error}") from None
            for key in file.keys():  # noqa: SIM118  (it is no dict)
                part = file.get_slice(key)
                self.tensors[key] = Stored(
                    key, path.name, part.get_dtype(), tuple(part.get_shape())
                )

    def read(self, stored: Stored) -> Tensor:
        return self.files[stored.file].get_tensor(stored.key)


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
