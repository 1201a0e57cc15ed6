"""Barriers in shared memory, which count arrivals and bytes.

`try_wait` returns only when it succeeds, as if it were in a loop.
"""

import collections
import functools

import numpy as np

from . import arithmetic
from .arithmetic import TYPES
from .clocks import MBARRIERS
from .instructions import gated
from .memory import PENDING, RANK_SHIFT, Violation, require
from .operands import GARBAGE, constant, pick

RULES = []
rule = functools.partial(arithmetic.rule, rules=RULES)
LOCAL, SPACE = r"\.shared(?:::cta)?", r"\.shared(?:::cta|(::cluster))?"
SCOPE, LIMIT = r"(?:\.(?:cta|cluster))?", 1 << 20


class Mbarrier:
    def __init__(self, place, column, count, thread, time):
        self.place, self.column, self.count, self.origin = place, column, count, (thread, time)
        self.phase, self.pending, self.bytes = 0, count, 0
        self.gathered = self.completed = 0
        """The clocks of all arrivals so far, and of those in complete phases."""
        self.awaited = 0
        """How many phases its block must see before it exits, as signals may be on their way."""
        self.users = set()


class Mbarriers:
    """Those of a batch, by their places in its shared memory."""

    def __init__(self, shared):
        self.shared, self.order, self.at = shared, shared.order, {}
        self.in_block = collections.defaultdict(list)
        self.phases = np.full(len(shared.bytes) // 8, -1, "i4")

    def initialise(self, thread, place, count):
        order, block, words = self.order, place // self.shared.pitch, place // 4 + np.arange(2)
        if not 0 < count < LIMIT or len(self.in_block[block]) == MBARRIERS:
            raise Violation(thread, f"an mbarrier with a count of {count}, or too many of them")
        self.shared.overwrite(np.full(2, thread), words)
        self.shared.written[words] = PENDING
        column = order.phases + block % order.cluster * MBARRIERS + len(self.in_block[block])
        self.at[place] = barrier = Mbarrier(place, column, count, thread, order.now)
        self.in_block[block].append(barrier)
        self.phases[place // 8] = 0

    def find(self, thread, place):
        """The mbarrier at `place`, whose initialisation must be visible to `thread`."""
        if (barrier := self.at.get(place)) is None:
            raise Violation(thread, "use of an mbarrier that is not initialised")
        if thread not in barrier.users:
            order, (maker, time) = self.order, barrier.origin
            first = order.over if order.init_fenced[maker] >= time else 0
            if not order.follows(*np.array([thread, maker >> 5, maker & 31, time]), first):
                raise Violation(thread, "race: use of an mbarrier that may not be initialised")
            barrier.users.add(thread)
        return barrier

    def signal(self, thread, barrier, arrivals=0, size=0, clock=0, late=False):
        """`size` is bytes to expect, or if negative, that have come. `late` is asynchronous."""
        if late or barrier.place // self.shared.pitch != thread // self.order.threads:
            barrier.awaited = barrier.phase + 1
        barrier.pending, barrier.bytes = barrier.pending - arrivals, barrier.bytes + size
        if barrier.pending < 0 or abs(barrier.bytes) >= LIMIT:
            raise Violation(thread, "more arrivals or bytes than an mbarrier's phase can take")
        barrier.gathered = np.maximum(barrier.gathered, clock)
        if not (barrier.pending or barrier.bytes):
            barrier.phase, barrier.pending = barrier.phase + 1, barrier.count
            self.phases[barrier.place // 8], barrier.completed = barrier.phase, barrier.gathered

    def deliver(self, thread, place, data, barrier_place, group=1):
        """An asynchronous write, counted by an mbarrier in the same `group` of blocks."""
        if place // (group * self.shared.pitch) != barrier_place // (group * self.shared.pitch):
            raise Violation(thread, "the data and its mbarrier are in different blocks")
        barrier = self.find(thread, barrier_place)
        self.shared.deliver(thread, place, data, barrier)
        self.signal(thread, barrier, size=-len(data), late=True)

    def observe(self, thread, place):
        barrier, known = self.find(thread, place), self.order.known[thread >> 5]
        if known[barrier.column] < barrier.phase - 1:
            raise Violation(thread, "race: this wait could have passed two phases earlier")
        np.maximum(known, barrier.completed, out=known)
        known[barrier.column] = barrier.phase

    def leave(self):
        for block in [x for x in self.in_block if self.shared.exited[x]]:
            known = self.shared.known_to(block)
            if any(known[x.column] < x.awaited for x in self.in_block.pop(block)):
                problem = "exit while a copy or another block may yet signal an mbarrier here"
                raise Violation(block * self.order.threads, problem)


def places_of(c, operand, remote=False, size=8):
    """`places(machine, threads)`"""
    addresses = c.address(operand, "shared")
    return lambda m, threads: m.shared.place(threads, addresses(m, threads), size, bool(remote))


def in_block(address, rank):
    return address & (1 << RANK_SHIFT) - 1 | rank + 1 << RANK_SHIFT


def receivers_of(thread, mask):
    """The ranks of a multicast."""
    if not mask:
        raise Violation(thread, "a multicast to no block")
    return [rank for rank in range(16) if mask >> rank & 1]


def by_warp(threads, places):
    """For each warp and place, the index of the first of its threads; and each thread's group."""
    return np.unique(threads >> 5 << 32 | places, return_index=True, return_inverse=True)[1:]


@rule(rf"mbarrier\.init{LOCAL}\.b64")
def initialise(c, operands):
    places, count = places_of(c, operands[0]), c.source(operands[1], "u32")

    def step(m, mask):
        threads = m.active(mask)
        for x in np.stack([threads, places(m, threads), pick(count(m), threads)], 1).tolist():
            m.mbarriers.initialise(*x)

    return step


@rule(r"fence\.mbarrier_init\.release\.cluster")
def publish(c, operands):
    return lambda m, mask: m.order.stamp(m.order.init_fenced, mask)


@rule(rf"mbarrier\.(arrive|arrive\.expect_tx)(?:\.release|(\.relaxed))?{SCOPE}{SPACE}\.b64")
@rule(rf"mbarrier\.(expect_tx)(\.relaxed)?{SCOPE}{SPACE}\.b64")
def arrive(c, operands, name, relaxed, remote):
    state, address, amount = ["_", *operands] if name == "expect_tx" else [*operands, "1"][:3]
    write, garbage = c.target(state, "b64"), constant(GARBAGE, "b64")
    places, amounts = places_of(c, address, remote), c.source(amount, "u32")

    def step(m, mask):
        threads = m.active(mask)
        at, given = places(m, threads), pick(amounts(m), threads)
        firsts, groups = by_warp(threads, at)
        totals, lanes = np.bincount(groups, given).astype(int), np.bincount(groups)
        counts = {"arrive": (totals, 0 * lanes), "expect_tx": (0 * lanes, totals)}
        table = np.stack([threads[firsts], at[firsts], *counts.get(name, (lanes, totals))], axis=1)
        clocks = m.order.offer(threads, bool(relaxed), groups)[1] * (name != "expect_tx")
        for (thread, place, *signal), clock in zip(table.tolist(), clocks, strict=True):
            m.mbarriers.signal(thread, m.mbarriers.find(thread, place), *signal, clock)
        write(m, mask, garbage)

    return step


@rule(rf"cp\.async\.mbarrier\.arrive\.noinc{LOCAL}\.b64")
def arrive_after_copies(c, operands):
    """As if the copies landed at once: what follows them in the same thread is not checked."""
    arrival = arrive(c, ["_", *operands], "arrive", None, None)

    def step(m, mask):
        m.shared.groups += mask
        m.shared.finish_copies(mask, 0)
        arrival(m, mask)

    return step


@rule(rf"mbarrier\.try_wait\.parity(?:\.acquire)?{SCOPE}{LOCAL}\.b64")
def wait(c, operands):
    write, places = c.target(operands[0], "pred"), places_of(c, operands[1])
    parity = c.source(operands[2], "u32")

    def passes(m, mask):
        threads, ready = m.active(mask), np.zeros_like(mask)
        phases, parities = m.mbarriers.phases[places(m, threads) // 8], pick(parity(m), threads)
        require(phases >= 0, threads, "use of an mbarrier that is not initialised")
        require(parities < 2, threads, "a parity that is neither 0 nor 1")
        ready[threads] = phases & 1 != parities
        return m.normal(ready)

    def step(m, mask):
        threads = m.active(mask)
        at = places(m, threads)
        for first in by_warp(threads, at)[0]:
            m.mbarriers.observe(int(threads[first]), int(at[first]))
        write(m, mask, np.ones(1, bool))

    return gated(step, 1, passes)


@rule(r"st\.async(?:\.weak)?\.shared::cluster\.mbarrier::complete_tx::bytes(?:\.v([24]))?\.(\w32)")
def send(c, operands, count, kind):
    reads = c.vector(operands[1], count, kind, c.source)
    targets = places_of(c, operands[0], True, len(reads) * TYPES[kind].itemsize)
    barriers = places_of(c, operands[2], True)

    def step(m, mask):
        threads = m.active(mask)
        data = np.stack([pick(read(m), threads) for read in reads], axis=1).view("u1")
        places = targets(m, threads).tolist(), data, barriers(m, threads).tolist()
        for x in zip(threads.tolist(), *places, strict=True):
            m.mbarriers.deliver(*x)

    return step
