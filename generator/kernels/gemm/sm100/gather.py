"""`fused` for the gather op, whose epilogues may reduce rows."""

import cutlass.cute as cute
from cutlass import Constexpr

from ....spaces.gemm_args import PersistentGemmArgs
from ...common import ptx
from .. import persistent
from ..epilogue import grouped_store
from ..mainloop.pipeline import Map
from . import tcgen05


@cute.kernel
def tmem_kernel(up: Map, a: Map, b: Map, args: PersistentGemmArgs, g: Constexpr) -> None:
    ptx.keep(up, *args)
    persistent.run(g, (a, b, up), (), args, tcgen05.ENGINE, grouped_store.hooks(g))
