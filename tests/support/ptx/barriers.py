"""The warp's, the block's and the cluster's barriers, in a kernel whose warps have roles.

They count arrivals, so different warps may come to them at different instructions.
"""

import functools
from types import SimpleNamespace

import numpy as np

from . import arithmetic
from .instructions import gated
from .memory import Violation, require
from .operands import literal, pick
from .parse import Unsupported

RULES = []
rule = functools.partial(arithmetic.rule, rules=RULES)
AWAY, ARRIVED, FREE = range(3)


class Barriers:
    """All the named barriers of a batch, or all its cluster barriers. A warp waits at only one."""

    def __init__(self, order):
        self.order, self.open, self.clocks = order, {}, np.zeros_like(order.known)
        self.states, self.votes = np.zeros((2, len(order.known)), "i1")

    def arrive(self, threads, keys, counts, *, relaxed=False, waits=True, votes=None):
        """`threads` are whole warps; `keys`, `counts` and `votes` have an element for each warp."""
        require(self.states[threads >> 5] == AWAY, threads, "second arrival, no wait")
        warps, clocks = self.order.offer(threads, relaxed)
        self.states[warps] = ARRIVED if waits else AWAY
        for i, (warp, key, count) in enumerate(zip(warps, keys.tolist(), counts, strict=True)):
            new = SimpleNamespace(count=count, left=count, waiters=[], clock=0, vote=False)
            x = self.open.setdefault(key, new)
            if count != x.count or count % 32:
                raise Violation(32 * int(warp), f"a barrier for {x.count} threads, and for {count}")
            x.left, x.clock = x.left - 32, np.maximum(x.clock, clocks[i])
            x.vote |= votes is not None and votes[i]
            x.waiters += [warp] * waits
            if not x.left:
                del self.open[key]
                self.clocks[x.waiters], self.votes[x.waiters] = x.clock, x.vote
                self.states[x.waiters] = FREE

    def in_state(self, m, mask, state):
        return m.narrow(mask, (self.states == state).repeat(32))

    def leave(self, threads):
        warps = threads[::32] >> 5
        self.order.acquire(warps, self.clocks[warps])
        self.states[warps] = AWAY


@rule(r"bar\.warp\.sync")
def warp_barrier(c, operands):
    if literal(operands[0]) % 2**32 != 0xFFFFFFFF:
        raise Unsupported("a barrier for part of a warp")
    return gated(lambda m, mask: m.order.sync(m.active(mask)[::32] >> 5))


@rule(r"(?:bar|barrier)(?:\.cta)?\.(sync|arrive|red\.or)(?:\.aligned)?(?:\.pred)?")
def named_barrier(c, operands, name):
    write = vote = None
    if name == "red.or":
        result, *operands, given = operands
        write, vote = c.target(result, "pred"), c.source(given, "pred")
    number, count = (c.source(x, "u32") for x in [*operands, "%ntid.x"][:2])

    def arrive(m, mask):
        threads = m.active(mask)
        numbers, counts = (pick(x(m), threads)[::32].astype("i8") for x in (number, count))
        require(numbers < 16, threads[::32], "a barrier's number is over 15")
        keys = threads[::32] // m.order.threads * 16 + numbers
        votes = vote and pick(vote(m), threads).reshape(-1, 32).any(axis=1)
        m.named.arrive(threads, keys, counts, waits=name != "arrive", votes=votes)

    def passes(m, mask):
        if (new := m.named.in_state(m, mask, AWAY)) is not None:
            arrive(m, new)
        return m.named.in_state(m, mask, FREE)

    def step(m, mask):
        m.named.leave(m.active(mask))
        if write:
            write(m, mask, m.named.votes.astype(bool).repeat(32))

    return gated(arrive) if name == "arrive" else gated(step, passes=passes)


@rule(r"barrier\.cluster\.arrive(?:\.release|(\.relaxed))?(?:\.aligned)?")
def cluster_arrive(c, operands, relaxed):
    def step(m, mask):
        threads, size = m.active(mask), 32 * m.order.warps
        keys = threads[::32] // size
        m.clusters.arrive(threads, keys, [size] * len(keys), relaxed=bool(relaxed))

    return gated(step)


@rule(r"barrier\.cluster\.wait(?:\.acquire)?(?:\.aligned)?")
def cluster_wait(c, operands):
    def step(m, mask):
        m.clusters.leave(m.active(mask))
        m.order.stamp(m.order.done, mask)

    return gated(step, passes=lambda m, mask: m.clusters.in_state(m, mask, FREE))


@rule(r"fence\.proxy\.async(?:\.shared::(?:cta|cluster))?")
@rule(r"fence\.proxy\.async::generic\.acquire\.sync_restrict::shared::cluster\.cluster")
def proxy_fence(c, operands):
    return lambda m, mask: m.order.stamp(m.order.proxy_fenced, mask)
