"""`joined`'s gated GEMM, for consumers that share a tile. `gated_store` is its epilogue."""

import cutlass.cute as cute
from cutlass import Constexpr

from ....spaces.joined import GatedGemmArgs
from ...common import ptx
from .. import persistent
from ..epilogue import gated_store, late_store
from ..mainloop.pieces import loading
from ..mainloop.pipeline import Map
from . import wgmma


@cute.kernel
def gated_kernel(
    preact: Map,
    postact: Map,
    a0: Map,
    b0: Map,
    up0: Map,
    a1: Map,
    b1: Map,
    up1: Map,
    args: GatedGemmArgs,
    g: Constexpr,
) -> None:
    ptx.keep(preact, postact, *args)
    pieces = (a0, b0, up0), (a1, b1, up1)
    targets = gated_store.Targets(preact, postact, late_store.nothing_held(g))
    engine = loading(wgmma.ENGINE, pieces, args)
    persistent.run(g, pieces[0], targets, args, engine, gated_store.HOOKS)
