"""How a GEMM's operands are stored, and the forms of GEMM that pair those formats."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

WORD_BITS = 16
"""Kernels load every operand as words of this size, whatever its elements."""


@dataclass(frozen=True, kw_only=True, eq=False)
class OperandFormat:
    title: str
    """What messages call it."""
    bits: int
    """Of an element."""
    types: Mapping[str, str]
    """The types that an element may have: our short name for each, and PyTorch's."""
    scale_block: int | None = None
    """If it has fp32 scales: the elements of K, or the rows, that can share one of a block."""
    decode: Callable[[Any, Any], Any]
    """The definition: fp32 values, from the elements and a scale for each of them, or None."""

    @property
    def per_word(self) -> int:
        return WORD_BITS // self.bits


HALF = OperandFormat(
    title="16-bit",
    bits=16,
    types={"bf16": "bfloat16", "fp16": "float16"},
    decode=lambda x, scale: x.float(),
)
FP8 = OperandFormat(
    title="FP8",
    bits=8,
    types={"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"},
    scale_block=128,
    decode=lambda x, scale: x.float() * scale,
)


def int4_values(codes: Any, scale: Any) -> Any:
    """A scale may have one dimension more than the codes, for itself and its zero point."""
    if scale.dim() == codes.dim():
        return (codes.float() - 8) * scale.float()
    return (codes.float() - scale[..., 1].float()) * scale[..., 0].float()


def mxfp4_values(codes: Any, scale: Any) -> Any:
    """A code is a sign and one of eight sizes, and a scale a power of two, in e8m0."""
    sizes = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
    values = codes.new_empty(0).float().new_tensor([*sizes, *(-x for x in sizes)])
    powers = values.new_tensor([*(2.0 ** (x - 127) for x in range(255)), math.inf])
    return values[codes.int()] * powers[scale.int()]


INT4 = OperandFormat(title="int4", bits=4, types={"int4": "int8"}, decode=int4_values)
MXFP4 = OperandFormat(title="MXFP4", bits=4, types={"mxfp4": "uint8"}, decode=mxfp4_values)
NIBBLE_FORMATS = {"int4": INT4, "mxfp4": MXFP4}
"""Weights only. `nibbles.py` has their layout."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Form:
    """What a GEMM's kernels multiply."""

    name: str
    """It starts the names of its kernels and problems."""
    op: str
    """Its entry in `ops.OPS`."""
    a: OperandFormat = HALF
    b: OperandFormat = HALF
    type_pairs: tuple[tuple[str, str], ...] = ()
    """A's and B's types, of which a launch passes the place in this list. With none, both have the
    type that is compiled in; otherwise that is only the output's."""
    grouped: bool = False
    """Offsets cut the operands into groups: along K in the layout `tn`, and otherwise along M."""
    layouts: tuple[str, ...] = ("nt", "nn", "tn", "tt")
    """A's order, then B's: `n` is row-major and `t` a transposed view. `F.linear` is `nt`."""
    fuses: bool = True
    """Whether it has kernels with fused epilogues."""

    @property
    def is_scaled(self) -> bool:
        return bool(self.a.scale_block or self.b.scale_block)


FP8_PAIRS = (("e4m3", "e4m3"), ("e4m3", "e5m2"), ("e5m2", "e4m3"))
_FP8: Any = {"a": FP8, "b": FP8, "type_pairs": FP8_PAIRS, "layouts": ("nt",), "fuses": False}

DENSE = Form(name="gemm", op="gemm")
GROUPED = Form(name="grouped", op="grouped", grouped=True, layouts=("nt", "nn", "tn"))
SCALED = Form(name="scaled", op="scaled", **_FP8)
SCALED_GROUPED = Form(name="scaled_grouped", op="scaled", grouped=True, **_FP8)
GATHER = Form(name="gather", op="gather", grouped=True, layouts=("tn",))
"""Groups whose kernels are made to gather A, as a layer of experts does."""
GATHER_TRANSPOSED = Form(
    name="gather_transposed", op="gather", grouped=True, layouts=("tn",), fuses=False
)
"""Its result is column-major. So in the transposed product, it is B that is gathered."""
FP8_FAST = Form(name="fp8_fast", op="fp8", **_FP8)
"""Scales that do not change along K, all of which the tensor cores sum in their own accumulator."""
FP8_BLOCKS = replace(SCALED, name="fp8_blocks", op="fp8", type_pairs=FP8_PAIRS[:1])
"""Every 128 rows of the weight share their scales."""
FP8_BLOCKS_GROUPED = replace(FP8_BLOCKS, name="fp8_blocks_grouped", grouped=True)
FP8_LINES = replace(FP8_BLOCKS, name="fp8_lines")
"""Each row of B has scales of its own, as in a weight's gradient."""
W4_FORMS = tuple(
    Form(name=f"w4_{name}{end}", op="w4", b=x, grouped=bool(end), layouts=("nt",), fuses=False)
    for name, x in NIBBLE_FORMATS.items()
    for end in ("", "_grouped")
)
"""Their kernels take a gated activation as an argument."""
FORMS = {
    x.name: x
    for x in (
        *(DENSE, GROUPED, SCALED, SCALED_GROUPED, GATHER, GATHER_TRANSPOSED),
        *(FP8_FAST, FP8_BLOCKS, FP8_BLOCKS_GROUPED, FP8_LINES, *W4_FORMS),
    )
}


def form_of(a: OperandFormat, b: OperandFormat, grouped: bool) -> Form:
    return next(x for x in FORMS.values() if (x.a, x.b, x.grouped) == (a, b, grouped))
