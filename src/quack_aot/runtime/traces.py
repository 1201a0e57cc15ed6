"""The traces of one op's planner, as a tree that plans new sizes without running Python's code."""

import contextlib
import functools
import struct
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from .._launcher import new_memory, replay
from ..core.tracing import Constants, Instruction, Trace, Untraceable

MAX_INSTRUCTIONS = 2**16
"""About a hundred paths. The planner itself serves any others."""
MAX_TREES = 128

_INSTRUCTION = struct.Struct("4q")
"""As in `csrc/replay.h`. The last field is where to go if it fails, or 0."""
_REFUSALS = Untraceable, TypeError, ValueError, LookupError, AttributeError, struct.error
"""How code that works on a value may refuse its symbol. A signal's `TimeoutError` is not one."""


class TraceTree:
    """Traces share their instructions up to the first guard in which they differ.

    `replay(argument)` gives the function's result, or else an int: the place at which the argument
    left the tree.
    """

    def __init__(self) -> None:
        self._constants, self._memory = Constants(), new_memory()
        self._take(b"")
        self._misses: Counter[int] = Counter()
        self._growing = threading.Lock()

    def _take(self, code: bytes) -> None:
        self.code = code
        self.replay = functools.partial(replay, code, self._constants.objects, self._memory)

    def note_miss(self, place: int, function: Callable[[Any], Any], argument: Any) -> None:
        """Trace a call that left the tree, if another did at that place.

        A trace takes as long as some twenty plans, so a path that is taken once gets none. After a
        failure, the next try waits for twice as many misses.

        A miss during another trace is dropped: a signal's handler would wait for that one for ever.
        """
        if self._growing.locked():
            return
        with self._growing:
            self._misses[place] += 1
            has_room = len(self.code) < MAX_INSTRUCTIONS * _INSTRUCTION.size
            if has_room and (misses := self._misses[place]) > 1 and misses.bit_count() == 1:
                with contextlib.suppress(*_REFUSALS):
                    trace = Trace(self._constants).record(function, argument)
                    self._take(grafted(self.code, trace))


@functools.lru_cache(maxsize=MAX_TREES, typed=True)
def tree_of(*call: Hashable) -> TraceTree:
    """For an op and all else that its plans depend on, beside its tensors.

    Types count, as a planner that takes an option of 2 may refuse 2.0.
    """
    return TraceTree()


def grafted(code: bytes, trace: list[Instruction]) -> bytes:
    """The tree with one more trace. It is a copy, as other threads may be running the old one."""
    tree, place, shared = bytearray(code), 0, 0
    while code and shared < len(trace):
        offset = place * _INSTRUCTION.size
        opcode, a, b, otherwise = _INSTRUCTION.unpack_from(code, offset)
        if (opcode, a, b) == trace[shared]:
            place, shared = place + 1, shared + 1
        elif otherwise:
            place = otherwise
        else:
            _INSTRUCTION.pack_into(tree, offset, opcode, a, b, len(code) // _INSTRUCTION.size)
            break
    return b"".join([tree, *(_INSTRUCTION.pack(*x, 0) for x in trace[shared:])])
