"""A 4-bit weight's values, computed in fp32 and rounded once to 16 bits. It has no barriers.

A warp takes a span of one row. The four lanes of a quad load the same unit, and each decodes one
pair of every word. Those are 8 neighbouring elements, so a warp stores 512 contiguous bytes.
"""

import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from quack_aot.core.nibbles import UNIT, UNIT_BYTES

from ...spaces.unpack import THREADS, WARP_SPAN, StackArgs, UnpackArgs, UnpackGeometry
from ..common import nibbles, ptx
from ..common.target import start_next, wait_for_previous
from .formats import READERS


@cute.kernel
def kernel(args: UnpackArgs, g: Constexpr) -> None:
    unpack(g, args)


def unpack(g: UnpackGeometry, args: UnpackArgs) -> None:
    reader, lane = READERS[g.format](args, "fp16"), cute.arch.lane_idx()
    warp = cute.arch.block_idx()[0] * (THREADS // 32) + ptx.warp_index()
    line, span = ptx.divide(warp, args.spans, args.per_spans)
    expert, row = ptx.divide(line, args.rows, args.per_rows)
    data, scale, out = (
        x.address + Int64(expert) * x.expert + Int64(row) * x.row
        for x in (StackArgs.of(args, name) for name in ("data", "scale", "out"))
    )
    first = span * (WARP_SPAN // UNIT) + (lane >> 2)
    units = [first + x for x in range(0, WARP_SPAN // UNIT, 8)]
    are_inside = [(warp < args.warps) & (x * UNIT < args.k) for x in units]
    wait_for_previous()
    start_next()

    loaded = [
        (
            ptx.load("ld.global.b32", ptx.offset(data, unit, UNIT_BYTES), Int32, 4, is_inside),
            reader.load(
                ptx.offset(scale, unit >> reader.group_shift, reader.scale_bytes), is_inside
            ),
        )
        for unit, is_inside in zip(units, are_inside, strict=True)
    ]
    for unit, is_inside, (words, bits) in zip(units, are_inside, loaded, strict=True):
        factor, factors = (
            reader.scale(bits),
            [nibbles.twice("fp16", x) for x in reader.factors(bits)],
        )
        pairs = (reader.unscaled(x >> 4 * (lane & 3), factors)[0] for x in words)
        values = [ptx.pack(g.dtype, *(y * factor for y in ptx.unpack("fp16", x))) for x in pairs]
        ptx.store("st.global.b32", ptx.offset(out, 4 * unit + (lane & 3), 16), values, is_inside)
