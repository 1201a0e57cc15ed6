"""A PTX interpreter that runs a kernel on host memory, and faults where a GPU might go wrong.

It is stricter than the ISA: every thread of a mask, block or cluster must meet at the same
`shfl.sync` or barrier instruction, and none may have exited. It does not see races in global
memory, the error of `.approx` instructions, or the multiplies and adds that ptxas may fuse.
"""

from .machine import Program
from .memory import Fault
from .parse import Unsupported

__all__ = ["Fault", "Program", "Unsupported"]
