"""FP8 elements as 16-bit ones, which hold each of them exactly."""

from cutlass import Int32

from . import ptx


def as_fp16(kind: str, word: Int32) -> list[Int32]:
    """Four elements as two pairs."""
    convert = f"cvt.rn.f16x2.{kind}x2"
    text = (
        "{ .reg .b16 low, high; mov.b32 {low, high}, $2;"
        f" {convert} $0, low; {convert} $1, high; }}"
    )
    return ptx.asm(text, word, out=[Int32] * 2, pure=True)


def widened(dtype: str, word: Int32) -> list[Int32]:
    """Four e4m3 elements as two pairs of `dtype`. A bf16 is the upper half of its float."""
    pairs = as_fp16("e4m3", word)
    if dtype == "fp16":
        return pairs
    floats = ([x.bitcast(Int32) for x in ptx.unpack("fp16", pair)] for pair in pairs)
    return [ptx.asm("prmt.b32 $0, $1, $2, 0x7632;", *x, out=[Int32], pure=True)[0] for x in floats]
