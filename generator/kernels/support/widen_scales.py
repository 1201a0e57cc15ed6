"""Scales in bf16 or e8m0, with any strides, to fp32, with the rows innermost."""

import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from ...spaces.gemm_args import WidenScalesArgs
from ...spaces.support import SupportGeometry
from ..common import ptx
from ..common.flow import select
from ..common.target import start_next, wait_for_previous

LEAST_E8M0, NAN = 0x0040_0000, 0x7FC0_0000
"""In fp32, the bits of e8m0's 0, which is 2^-127, and of its 255."""


@cute.kernel
def kernel(args: WidenScalesArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    run(g, args)


def run(g: SupportGeometry, args: WidenScalesArgs) -> None:
    place = cute.arch.block_idx()[0] * g.threads + cute.arch.thread_idx()[0]
    line, row = ptx.divide(place, args.rows)
    entry, block = ptx.divide(line, args.depth)
    source = args.source + Int64(entry) * args.batch + Int64(row) * args.row + Int64(block) * args.k
    exists = place < args.count
    start_next()
    wait_for_previous()

    (half,) = ptx.load("ld.global.u16", source, Int32, when=exists & (args.e8m0 == 0))
    (byte,) = ptx.load("ld.global.u8", source, Int32, when=exists & (args.e8m0 != 0))
    power = select(byte == 0, Int32(LEAST_E8M0), select(byte == 255, Int32(NAN), byte << 23))
    bits = select(args.e8m0 != 0, power, half << 16)
    ptx.store("st.global.b32", ptx.offset(args.target, place, 4), [bits], exists)
