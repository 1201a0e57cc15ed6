"""The edge cases of a decode step's prologue."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from ...ops.decoding.prologue import PROLOGUE, PrologueOptions
from ...planning.decoding.prologue import TABLES
from ...runtime.launch import Arguments
from .. import tensors
from ..checks import Expected
from ..tensors import converted
from .case import PADDED, STRIDED, OpCall, Result, UntunedCase, normal

VOCABULARY = 11
SCALINGS = (1.0, 1.25)
TABLE_ERROR = 4e-7
"""A few of fp32's last bits, for values near 1."""


@dataclass(frozen=True)
class PrologueCase(UntunedCase):
    dtype: str
    batch: int
    hidden: int
    pairs: tuple[int, ...]
    """Of each table."""
    positions: str = "position_ids"
    """Or `length`, or `position`."""
    last_position: int = 4000
    index_dtype: torch.dtype = torch.int64
    scale: float = 1.0
    fp32_tables: bool = False
    fp32_frequencies: bool = True
    half_tables: bool = False

    @property
    def work(self) -> int:
        return self.batch * (self.hidden + sum(self.pairs))

    def integers(self, end: int) -> Tensor:
        return converted(normal((self.batch,), self.dtype, STRIDED), self.index_dtype).random_(end)

    def call(self) -> OpCall:
        dtype = tensors.TORCH_DTYPES[self.dtype]
        table_dtype = torch.float32 if self.fp32_tables else dtype
        inputs: Arguments = {"position": 0.0}
        results, positions = {}, self.integers(self.last_position)
        if self.hidden:
            ids = inputs["ids"] = self.integers(VOCABULARY)
            table = inputs["embedding"] = normal((VOCABULARY, self.hidden), self.dtype, PADDED)
            rows = table[ids].double() * table.new_tensor(self.scale).double()
            results["hidden"] = Result(Expected(rows), dtype)
        if self.positions == "position_ids":
            inputs["position_ids"] = positions
        else:
            positions = positions[:1].fill_(self.last_position)
            is_device = self.positions == "length"
            inputs[self.positions] = positions[0] if is_device else float(self.last_position)
        for names, pairs, scaling in zip(TABLES, self.pairs, SCALINGS, strict=False):
            inv_freq = normal((pairs,), self.dtype, STRIDED, self.fp32_frequencies).uniform_()
            inputs[names.inv_freq] = inv_freq
            angles = (positions.float()[:, None] * inv_freq.float()).double()
            angles = angles.repeat(1, 2 - self.half_tables)
            for name, x in (names.cos, angles.cos()), (names.sin, angles.sin()):
                results[name] = Result(
                    Expected(scaling * x, x.new_tensor(TABLE_ERROR)), table_dtype
                )
        options = PrologueOptions(self.scale, SCALINGS, table_dtype, self.half_tables)
        return OpCall(PROLOGUE, inputs, options, results, True)


def edge_cases(kernel: str) -> list[PrologueCase]:
    case = functools.partial(PrologueCase, kernel.removeprefix("prologue_"))
    return [
        case(3, 136, (64, 20), scale=33.94),
        case(1, 8, (1,), "length", fp32_frequencies=False),
        case(2, 2056, (32,), "position", half_tables=True),
        case(3, 8, (5, 70), "length", 131071, torch.int32, fp32_tables=True),
        case(64, 0, (48,), last_position=2**23, fp32_tables=True, fp32_frequencies=False),
        case(3, 24, (), index_dtype=torch.int32),
    ]
