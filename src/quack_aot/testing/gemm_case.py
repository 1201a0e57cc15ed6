"""The description of one GEMM call. Its tensors' names and shapes follow from the records."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from .. import gemm, gemm_add
from ..core.epilogue import Input, Kind, Slot
from ..core.epilogues import BETA, C
from ..core.formats import FP8_FAST, FP8_LINES, GATHER_TRANSPOSED, SCALED
from ..core.problem import Variant
from .functions import function_for
from .tensors import TensorSpec
from .views import DENSE, View

Shape = tuple[int, ...]
SCALE_KINDS = ("one", "rows", "blocks", "lines")
"""A scale for the whole tensor; for each row; for each square block; for each block of a row."""
NARROW_SCALES = tuple(
    getattr(torch, x) for x in ("bfloat16", "float8_e8m0fnu") if hasattr(torch, x)
)


class ScalarSpec(NamedTuple):
    value: float
    on_device: View | None = None
    """How it lies, if it is passed as a tensor."""


class IndexSpec(NamedTuple):
    dtype: torch.dtype = torch.int32
    step: int = 1


class GroupSpec(NamedTuple):
    offsets: tuple[int, ...]
    """Along the varlen dimension. What lies before the first or after the last holds NaN."""
    offsets_spec: IndexSpec = IndexSpec()
    gather: IndexSpec | None = None
    """A few of its indices are out of range."""
    source_rows: int = 0
    """With a gather, A's size along the varlen dimension."""

    @property
    def number(self) -> int:
        return len(self.offsets) - 1


class ScaleSpec(NamedTuple):
    kind: str
    """One of `SCALE_KINDS`."""
    view: View = DENSE
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True, kw_only=True)
class GemmCase:
    variant: Variant
    m: int
    n: int
    """Of A @ B: a gate's columns and up's both count."""
    k: int
    batch: Shape = ()
    groups: GroupSpec | None = None
    a: TensorSpec = field(default_factory=TensorSpec)
    b: TensorSpec = field(default_factory=TensorSpec)
    types: tuple[str, str] | None = None
    """One of the form's `type_pairs`, if it has any."""
    scale_a: ScaleSpec | None = None
    scale_b: ScaleSpec | None = None
    inputs: Mapping[str, TensorSpec | ScalarSpec]
    """Those of the epilogue's that are passed, by name."""
    outputs: Mapping[str, TensorSpec]
    in_place: str | None = None
    """The output that overwrites its input."""
    activation: str | None = None
    limit: float | None = None
    concat_layout: tuple[str, ...] = ()
    b_up: Literal["apart", "sliced"] | None = None
    """Pass a gated weight as two tensors: each with its own buffer, or as B's alternate columns."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The arguments that force a kernel or a split."""

    @property
    def has_blanks(self) -> bool:
        """Whether some rows of the result are in no group."""
        if self.groups is None or self.variant.varlen != "m":
            return False
        return self.groups.offsets[0] > 0 or self.groups.offsets[-1] < self.m

    def entries(self, varlen: str) -> Shape:
        """The leading size of a tensor that has an entry for each group along this dimension."""
        return (
            (self.groups.number,) if self.groups and self.variant.varlen == varlen else self.batch
        )

    @property
    def a_shape(self) -> Shape:
        sizes = {"m": self.m, "k": self.k}
        if self.groups and self.groups.gather:
            sizes[str(self.variant.varlen)] = self.groups.source_rows
        return *(() if self.a.shared else self.batch), sizes["m"], sizes["k"]

    @property
    def b_shape(self) -> Shape:
        return *(() if self.b.shared else self.entries("m")), self.k, self.n

    def shape_of(self, slot: Slot, spec: TensorSpec) -> Shape:
        columns = int(self.n * slot.width)
        if slot.kind is Kind.ROW_VECTOR:
            entries = (self.groups.number,) if self.groups else self.batch
            return *(() if spec.shared else entries), columns
        rows = *self.entries("k"), self.m
        return rows if slot.kind is Kind.COLUMN_VECTOR else (*rows, columns)

    @property
    def function(self) -> Callable[..., Any]:
        function = function_for(self.variant)
        adds = C.name in self.inputs or BETA.name in self.inputs
        return gemm if function is gemm_add and not adds else function

    @property
    def settings(self) -> dict[str, Any]:
        """The function's arguments that are neither tensors nor scalars of the epilogue."""
        epilogue = self.variant.fusion
        found: dict[str, Any] = {x.flag: x.name in self.outputs for x in epilogue.outputs if x.flag}
        if epilogue.activations:
            found |= {"activation": self.activation, "limit": self.limit}
        if self.concat_layout:
            found["concat_layout"] = self.concat_layout
        if BETA.name in self.inputs and C.name not in self.inputs:
            found[C.name] = None
        return found

    def __str__(self) -> str:
        sizes = f"{self.m} x {self.n} x {self.k}"
        if self.groups:
            sizes += f" in {self.groups.number} groups{', gathered' * bool(self.groups.gather)}"
        elif self.batch:
            sizes = f"{self.batch[0]} of {sizes}"
        return f"{sizes}, as {self.options.get('config')}"


def inputs_of(variant: Variant) -> list[Input]:
    """Those that the variant's kernels take. Those of `gemm_scaled` are only a bias."""
    if variant.operands is GATHER_TRANSPOSED:
        return [x for x in variant.fusion.inputs if x.kind is not Kind.ROW_VECTOR]
    return [
        x for x in variant.fusion.inputs if x.kind is Kind.ROW_VECTOR or variant.op != SCALED.op
    ]


def scale_kinds(variant: Variant) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those that the variant's kernels take for A, and for B."""
    if variant.operands is FP8_FAST:
        return ("one", "rows"), ("one", "rows")
    of_b = ("one", "rows", "lines") if variant.operands is FP8_LINES else ("one", "blocks")
    return (SCALE_KINDS, of_b) if variant.is_special_fp8 else (SCALE_KINDS, SCALE_KINDS)


def output_order(variant: Variant) -> str:
    """That of the tiles of a call which runs the variant's kernels."""
    return "t" if variant.operands is GATHER_TRANSPOSED else "n"
