"""From floats to their scale and to FP8. `ops/quantize/definition.py` takes the same steps."""

from typing import Any

from cutlass import Float32, Int32

from quack_aot.core.quantize import LARGEST, LEAST_SCALE
from quack_aot.core.rows import UNIT

from ...spaces.quantize import QuantizeGeometry
from ..common import ptx
from ..common.floats import fold, instruction, maximum
from ..common.flow import Registers, either, select
from . import units
from .units import Floats


def on_pairs(g: QuantizeGeometry, opcode: str, *words: Int32) -> Int32:
    kind = {"bf16": "bf16x2", "fp16": "f16x2"}[g.dtype]
    operands = ", ".join(f"${i}" for i in range(len(words) + 1))
    return ptx.asm(f"{opcode}.{kind} {operands};", *words, out=[Int32], pure=True)[0]


def finite_pairs(g: QuantizeGeometry, slot: Int32) -> list[Int32]:
    return [on_pairs(g, "fma.rn", x, Int32(0), x) for x in units.read_words(slot)]


def read_finite(g: QuantizeGeometry, slot: Int32, fp32: Int32, second: Any) -> Floats:
    """A slot's values with NaN for inf, which is 0 * x + x."""
    if g.is_wide:
        return units.widened(g, finite_pairs(g, slot))
    return [instruction("fma.rn", x, 0.0, x) for x in units.read(g, slot, fp32, second)]


class Maxima:
    """The greatest finite magnitude of each of a unit's 8 places, over the units so far.

    `max` passes over NaN. The quick branch works on pairs.
    """

    def __init__(self, g: QuantizeGeometry) -> None:
        self.g = g
        self.held = Registers(*[0] * 4, kind=Int32) if g.is_wide else Registers(*[0] * UNIT)

    def join(self, x: Any, y: Any) -> Any:
        return on_pairs(self.g, "max", x, y) if self.g.is_wide else maximum(x, y)

    def add(self, slot: Int32, fp32: Int32, second: Any) -> Float32:
        """Returns the unit's own greatest."""
        if self.g.is_wide:
            sizes = [on_pairs(self.g, "abs", x) for x in finite_pairs(self.g, slot)]
        else:
            sizes = [instruction("abs", x) for x in read_finite(self.g, slot, fp32, second)]
        self.held.set(*map(self.join, self.held.get(), sizes))
        return fold([Float32(0), *self.floats([fold(sizes, self.join)])], maximum)

    def floats(self, held: list[Any]) -> Floats:
        return units.widened(self.g, held) if self.g.is_wide else held

    def by_place(self) -> Floats:
        return self.floats(self.held.get())

    def greatest(self) -> Float32:
        return fold(self.floats([fold(self.held.get(), self.join)]), maximum)


def scale_of(greatest: Float32, e5m2: Int32) -> Float32:
    largest = select(e5m2 != 0, Float32(LARGEST["e5m2"]), LARGEST["e4m3"])
    return maximum(instruction("div.rn", greatest, largest), LEAST_SCALE)


def factor_of(scale: Float32) -> Float32:
    return instruction("rcp.rn", scale)


def encoded(values: Floats, e5m2: Any) -> list[Int32]:
    """A word for each four values, which are scaled already."""

    def words(kind: str) -> list[Int32]:
        convert = f"cvt.rn.satfinite.{kind}x2.f32"
        text = (
            f"{{ .reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3;"
            " mov.b32 $0, {low, high}; }"
        )
        fours = (values[i : i + 4] for i in range(0, len(values), 4))
        return [ptx.asm(text, *x, out=[Int32], pure=True)[0] for x in fours]

    kinds = [Int32] * (len(values) // 4)
    return either(e5m2 != 0, lambda: words("e5m2"), lambda: words("e4m3"), kinds)
