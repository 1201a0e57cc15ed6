"""A PTX interpreter that runs a kernel on host memory, and faults where a GPU might go wrong.

It is stricter than the ISA: a warp's threads must meet at the same `shfl.sync` or barrier
instruction, as must a block's or a cluster's unless the warps have roles (see `machine`), and none
that a barrier counts may have exited. It does not see races in global memory, the scopes of fences
and arrivals, a use of WGMMA's accumulators before the wait, the error of `.approx` instructions and
of the tensor cores' sums, or the multiplies and adds that ptxas may fuse. Nor does it count the
registers of `setmaxnreg`, or share an SM's tensor memory between blocks.
"""

from .machine import Program
from .memory import Fault
from .parse import Unsupported

__all__ = ["Fault", "Program", "Unsupported"]
