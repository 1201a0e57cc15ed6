"""From floats to their scale and to FP8. `ops/quantize/definition.py` takes the same steps."""

from typing import Any

from cutlass import Float32, Int32

from quack_aot.core.quantize import LARGEST, LEAST_SCALE

from ..common import ptx
from ..common.floats import instruction, maximum
from ..common.flow import either, select
from .units import Floats


def finite(values: Floats) -> Floats:
    """With NaN for inf, which is 0 * x + x."""
    return [instruction("fma.rn", x, 0.0, x) for x in values]


def magnitudes(values: Floats) -> Floats:
    """`maximum` passes over their NaNs."""
    return [instruction("abs", x) for x in finite(values)]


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


def as_fp16(kind: str, word: Int32) -> list[Int32]:
    """Four FP8 elements as two pairs, exactly."""
    convert = f"cvt.rn.f16x2.{kind}x2"
    text = (
        "{ .reg .b16 low, high; mov.b32 {low, high}, $2;"
        f" {convert} $0, low; {convert} $1, high; }}"
    )
    return ptx.asm(text, word, out=[Int32] * 2, pure=True)
