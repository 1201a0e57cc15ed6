"""The one report of racecheck that is known to be false.

A warp frees a stage by `bar.warp.sync`, and then one lane's arrival at a barrier. PTX orders every
lane's reads before that arrival, but racecheck counts only the one lane's. So it reports the next
write to the stage, even in a textbook ring of plain stores. In our kernels it finds this only
for FP8's scales, which `cp.async` writes and plain loads read.

The interpreter follows such a release, and is the check on those scales.
"""

from collections.abc import Callable

from .races import OFFSET, Code, opcode
from .verdict import SYMBOL

FAMILY = "fp8"
OPCODES = {"LDGSTS", "LDS"}


def is_false_race(message: str, code_of: Callable[[str], Code]) -> bool:
    """Whether a report of that family sets only `cp.async` against plain reads."""
    if "Race reported" not in message or not (kernel := SYMBOL.search(message)):
        return False
    code, places = code_of(kernel[1]), (OFFSET.search(x) for x in message.splitlines())
    return {opcode(code, int(x[1], 16)).partition(".")[0] for x in places if x} == OPCODES
