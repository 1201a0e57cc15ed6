"""Cluster launch control: a running cluster cancels one that has not started.

Nothing promises which one it gets, or that it gets one while some are left. So it gets the last,
and after `GRANTS` a refusal; the clusters that are left then start.
"""

import collections
import functools

import numpy as np

from . import arithmetic
from .instructions import compute
from .mbarriers import places_of
from .memory import Violation, require
from .operands import GARBAGE, pick
from .parse import elements

RULES = []
rule = functools.partial(arithmetic.rule, rules=RULES)
CANCEL, QUERY = (rf"clusterlaunchcontrol\.{x}_cancel" for x in ("try", "query"))
RESIDENT, GRANTS = 2, 3
"""The clusters that run at once in a kernel that may cancel, and how many a block may."""
REFUSED, GRANTED = 0x5EF05ED, 0x65A27ED
"""The second word of an answer. The fourth is the cancelled cluster's first block."""


class Requests:
    """Those of a batch."""

    def __init__(self, mbarriers):
        self.mbarriers, self.grants, self.refusals = mbarriers, collections.Counter(), {}

    def ask(self, unstarted, thread, place, barrier_place):
        shared, order = self.mbarriers.shared, self.mbarriers.order
        block, barrier = thread // order.threads, self.mbarriers.find(thread, barrier_place)
        column, phase = self.refusals.get(block, (0, np.inf))
        if shared.known_to(block)[column] > phase:
            raise Violation(thread, "a request for work after a refusal")
        if shared.reads[place // 4 : place // 4 + 4].max() >> 6 > order.proxy_fenced[thread]:
            raise Violation(thread, "an answer overwrites a read with no fence.proxy.async")
        answer = np.full(2, GARBAGE, "u8").view("u4")
        if unstarted and self.grants[block] < GRANTS:
            answer[1::2] = GRANTED, unstarted.pop()
            self.grants[block] += 1
        else:
            answer[1] = REFUSED
            self.refusals.setdefault(block, (barrier.column, barrier.phase))
        self.mbarriers.deliver(thread, place, answer.view("u1"), barrier_place)


@rule(rf"{CANCEL}\.async\.shared::cta\.mbarrier::complete_tx::bytes\.b128")
def cancel(c, operands):
    answers, barriers = places_of(c, operands[0], size=16), places_of(c, operands[1])

    def step(m, mask):
        threads = m.active(mask)
        for x in np.stack([threads, answers(m, threads), barriers(m, threads)], axis=1).tolist():
            m.requests.ask(m.unstarted, *x)

    return step


@rule(r"mov\.b128")
def pack(c, operands):
    def function(*halves):
        return np.stack(np.broadcast_arrays(*halves), axis=1).view("c16").ravel()

    return compute(c, [operands[0], *elements(operands[1])], function, "b128", ["b64"] * 2)


@rule(rf"{QUERY}\.(?:is_canceled\.(pred)|get_first_ctaid::x\.b32)\.b128")
def query(c, operands, pred):
    write, read = c.target(operands[0], pred or "b32"), c.source(operands[1], "b128")

    def step(m, mask):
        threads, (_, states, _, blocks) = m.active(mask), read(m).view("u4").reshape(-1, 4).T
        allowed = np.isin(pick(states, threads), [GRANTED, REFUSED] if pred else [GRANTED])
        require(allowed, threads, "a query of what is no answer, or for the block of a refusal")
        write(m, mask, states == GRANTED if pred else blocks.copy())

    return step
