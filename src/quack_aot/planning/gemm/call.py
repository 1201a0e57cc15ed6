"""A GEMM as the planner takes it: sizes, and where each matrix lies."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...core.config import GemmConfig, SplitKMode
from ...core.direct import DirectTile
from ...core.epilogue import Epilogue
from ...core.epilogues import LINEAR
from ...core.formats import DENSE, Form

MAX_SIZE = 2**31 - 2**12
"""TMA's coordinates are 32-bit, and a tile may reach past the edge."""


class Request(NamedTuple):
    """The caller's say in how a GEMM runs."""

    config: GemmConfig | None = None
    split_k: int | None = None
    split_k_mode: SplitKMode = SplitKMode.SERIAL
    dynamic_scheduler: bool = False
    invariant: bool = False
    """The call is made inside `batch_invariant()`."""
    use_fast_accum: bool = False
    """An FP8 GEMM may sum all of K in the tensor cores' accumulator, which drops low bits."""
    direct: DirectTile | None = None
    """Forces a direct kernel on a plain GEMM that it can read, as those kernels' cases do."""


class Matrix(NamedTuple):
    """A batch of matrices. Strides are in bytes; that of a dimension of one element is 0."""

    address: int
    batch: int
    row: int
    col: int
    fp32: bool = False
    aligned: bool = True

    def transposed(self) -> "Matrix":
        return Matrix(self.address, self.batch, self.col, self.row, self.fp32, self.aligned)

    @property
    def is_column_major(self) -> bool:
        return self.row == (4 if self.fp32 else 2) and self.col != 0


ABSENT = Matrix(0, 0, 0, 0)


class Scalar(NamedTuple):
    slot: int
    on_device: bool
    """The slot has the value's address, and not the value."""


class Indices(NamedTuple):
    address: int = 0
    step_bytes: int = 0
    wide: bool = False
    """They are int64, and not int32."""


class Groups(NamedTuple):
    """What offsets or a gather add. The call's batch counts the groups."""

    varlen: str
    """The dimension that the groups share out: `m` or `k`. The call has its total."""
    offsets: Indices
    gather: Indices
    source_rows: int
    """A's size in that dimension before it is gathered."""
    blank_row_bytes: Mapping[str, int]
    """For each output that the op allocates: rows in no group must be zeroed there."""


class BlockScale(NamedTuple):
    """An operand's scales. Row r of the operand takes row `r >> shift`. Strides are in bytes."""

    address: int
    batch: int = 0
    row: int = 0
    k: int = 0
    shift: int = 0
    dtype: str = "fp32"
    counts: tuple[int, int, int] = (1, 1, 1)
    """Along the batch, the rows and K."""


class Scales(NamedTuple):
    a: BlockScale
    b: BlockScale
    types: tuple[str, str]
    """Of A's elements and of B's."""
    up: BlockScale | None = None

    @property
    def weights(self) -> list[BlockScale]:
        return [self.b, self.up] if self.up else [self.b]

    @property
    def by_blocks(self) -> bool:
        """Whether a scale changes along K."""
        return any(x.k for x in (self.a, *self.weights))


class GemmCall(NamedTuple):
    """The epilogue of a @ b.T. Both operands have K as their columns."""

    m: int
    n: int
    k: int
    batch: int
    dtype: str
    """The 16-bit type: that of the operands, or if they are scaled, of the output."""
    a: Matrix
    b: Matrix
    tensors: Mapping[str, Matrix]
    """Those of the epilogue that are present, each under its `Slot.param`."""
    scalars: Mapping[str, Scalar] = {}
    """Likewise."""
    epilogue: Epilogue = LINEAR
    form: Form = DENSE
    b_up: Matrix = ABSENT
    """With it, `b` is the gate's weight, and each has half of N."""
    activation: str | None = None
    limit: float = math.inf
    halves: Sequence[str] = ()
    """The tensors that hold [gate; up], and not interleaved columns."""
    groups: Groups | None = None
    scales: Scales | None = None
    layout: str | None = None
    """That of a fused call's kernels, if it may not be the epilogue's own."""

    def tensor(self, param: str) -> Matrix:
        return self.tensors.get(param, ABSENT)

    @property
    def is_fused(self) -> bool:
        return self.epilogue is not LINEAR

    @property
    def fused_layout(self) -> str:
        return self.layout or self.epilogue.layout

    def transposed(self) -> "GemmCall":
        """b @ a.T, whose result is the transpose of this one's. It must have no vectors."""
        tensors = {param: x.transposed() for param, x in self.tensors.items()}
        return self._replace(m=self.n, n=self.m, a=self.b, b=self.a, tensors=tensors)

    @property
    def varlen(self) -> str | None:
        return self.groups.varlen if self.groups else None

    @property
    def weights(self) -> list[Matrix]:
        return [self.b, self.b_up] if self.b_up.address else [self.b]
