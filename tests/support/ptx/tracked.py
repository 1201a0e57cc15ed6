"""Shared memory for a kernel whose warps have roles, checked against `Clocks`.

An asynchronous operation moves its data when it is issued, and only its bookkeeping is late. A
write belongs to a phase of an mbarrier (`deliver`), which a later access must know to be complete.
A read is in flight from `borrow` until `give_back`, or from `multiply` until a commit.

`words` are indices of 4-byte words in the batch's memory, and `users` are the threads that access
them, in any shape that broadcasts.
"""

import itertools

import numpy as np

from .clocks import SEVERAL, TOGETHER
from .memory import PENDING, SHARED_BASE, Shared, Violation, as_rows, cells, require

STALE = 0xFFAD
"""What memory holds at first: a NaN in every float format."""
IN_FLIGHT = 1 << 24
"""Later than any time."""


class Tracked(Shared):
    def __init__(self, blocks, size, order):
        super().__init__(blocks, size, order)
        self.bytes.view("u2")[:] = STALE
        # The column of a clock that `written` is compared with: a warp's, or an mbarrier's.
        self.column, self.afar = np.zeros_like(self.written), np.zeros(len(self.written), bool)
        # The last read of a word by each warp of its block, as time << 6 | lane.
        self.reads = np.zeros((len(self.written), order.threads // 32), "i4")
        self.multiplied = np.zeros_like(self.written)  # when a tcgen05 MMA last read it
        self.visits = np.zeros((blocks, order.warps), "i4")
        self.gone, self.loans = np.zeros(blocks * order.threads, bool), itertools.count(IN_FLIGHT)

    def check(self, holds, users, words, problem):
        if not holds.all():
            user, word = (np.broadcast_to(x, holds.shape)[~holds][0] for x in (users, words))
            raise Violation(int(user), f"{problem} at {SHARED_BASE + 4 * word % self.pitch:#x}")

    def follow_writes(self, users, words, verb):
        order, times, columns = self.order, self.written[words], self.column[words]
        if (seen := order.known[users >> 5, columns] >= times).all():
            return
        problem = f"{verb} with a cp.async pending, or of an mbarrier"
        self.check(times != PENDING, users, words, problem)
        problem = f"race: {verb} before the wait for an asynchronous write"
        self.check(seen | (columns < order.phases), users, words, problem)
        writers = self.writer[words]
        seen |= order.follows(users, writers >> 5, writers & 31, times)
        self.check(seen, users, words, f"race: {verb} after another thread's write")

    def follow_reads(self, users, words, stamps):
        """`users` and `words` are flat, and `stamps` has a row of `reads` for each."""
        order, (rows, warps) = self.order, stamps.nonzero()
        users, words, stamps = users[rows], words[rows], stamps[rows, warps]
        problem = "race: write with an asynchronous read in flight"
        self.check(stamps >> 6 < IN_FLIGHT, users, words, problem)
        warps = warps + 4 * words // self.pitch * self.reads.shape[1]
        past = order.follows(users, warps, stamps & 63, stamps >> 6, order.over)
        self.check(past, users, words, "race: write after another thread's read")

    def overwrite(self, users, words):
        """Checks a write of flat `words`, and forgets the reads before it."""
        self.follow_writes(users, words, "write")
        self.follow_reads(users, words, self.reads[words])
        self.follow_visitors(users, words)
        self.follow_multiplies(users, words, self.multiplied[words])
        self.reads[words] = 0

    def follow_multiplies(self, users, words, times):
        if times.any():
            order, problem = self.order, "race: write before an MMA is seen to be complete"
            known = order.known[users >> 5, order.summed + 4 * words // self.pitch % order.cluster]
            self.check(known >= times, users, words, problem)

    def follow_visitors(self, users, words):
        if (afar := self.afar[words]).any():
            order, users, words = self.order, np.broadcast_to(users, afar.shape)[afar], words[afar]
            known = order.known[users >> 5, order.over : order.part]
            past = (known >= self.visits[4 * words // self.pitch]).all(axis=1)
            self.check(past, users, words, "race: write after another block's read")
            self.afar[words] = False

    def visit(self, blocks, threads):
        self.visits[blocks, (threads >> 5) % self.order.warps] = self.order.now

    def load(self, threads, addresses, size, remote=False, together=False):
        """`together` is for a matrix, which may have rows that nothing wrote."""
        index, access = self.locate(threads, addresses, size, remote)
        order, users, words = self.order, access.users.ravel(), access.each()
        self.follow_writes(users, words, "read")
        if not together:
            problem = "read of shared memory that nothing wrote"
            self.check(self.written[words] > 0, users, words, problem)
        if remote:
            near = 4 * words // self.pitch == users // order.threads
            self.afar[words[~near]] = True
            users, words = users[near], words[near]
        reads, warps = self.reads.ravel(), users >> 5
        places = words * self.reads.shape[1] + warps % self.reads.shape[1]
        before, lanes = reads[places], TOGETHER if together else users & 31
        past = before >> 6 <= order.known[warps, order.over + warps % order.warps]
        alone = past | (before & 63 == lanes) | (before & 63 == TOGETHER)
        stamps = order.now << 6 | np.where(alone, lanes, SEVERAL)
        reads[places] = stamps = np.where(before >> 6 < IN_FLIGHT, stamps, before)
        reads[places[reads[places] != stamps]] = order.now << 6 | SEVERAL
        return as_rows(cells(self.bytes, size)[index], "u1")

    def store(self, threads, addresses, data, remote=False):
        size = data.shape[1]
        index, access = self.locate(threads, addresses, size, remote)
        users, words = access.users.ravel(), access.each()
        self.overwrite(users, words)
        self.writer[words], self.column[words] = users, (users >> 5) % self.order.warps
        self.check(self.writer[words] == users, users, words, "race: two threads write at once")
        self.written[words] = self.order.now
        cells(self.bytes, size)[index] = cells(data, size)[:, 0]
        return access

    def date(self, words, time):
        words.put(self.written, time)

    def deliver(self, thread, place, data, barrier):
        """Writes the bytes of `data` from `place` on, as part of an mbarrier's current phase."""
        users, span = np.array([thread]), slice(place // 4, (place + len(data)) // 4)
        words = np.arange(span.start, span.stop)
        self.follow_writes(users, words, "write")
        self.follow_reads(users, words[:1], self.reads[span].max(axis=0, keepdims=True))
        self.follow_visitors(users, words)
        self.follow_multiplies(users, words[:1], self.multiplied[span].max(keepdims=True))
        self.reads[span], self.bytes[place : place + len(data)] = 0, data
        self.column[span], self.written[span] = barrier.column, barrier.phase + 1

    def read_by_proxy(self, users, words):
        order, times = self.order, self.written[words]
        self.follow_writes(users, words, "read")
        if not (delivered := self.column[words] >= order.phases).all():
            fenced = np.maximum(order.proxy_fenced[self.writer[words]], order.proxy_fenced[users])
            problem = "asynchronous read of a write with no fence.proxy.async"
            self.check(delivered | (fenced >= times), users, words, problem)

    def multiply(self, users, words):
        self.read_by_proxy(users, words)
        self.multiplied[words] = self.order.now

    def borrow(self, users, words):
        """Starts a read through the async proxy, and gives what `give_back` takes."""
        self.read_by_proxy(users, words)
        places = (words * self.reads.shape[1] + (users >> 5) % self.reads.shape[1]).ravel()
        self.reads.ravel()[places] = stamp = next(self.loans) << 6 | SEVERAL
        return places, stamp

    def give_back(self, loan, lane=TOGETHER):
        """Ends a read, as if `lane` of the warps that borrowed had made it now."""
        (places, stamp), reads = loan, self.reads.ravel()
        reads[places[reads[places] == stamp]] = self.order.now << 6 | lane

    def leave(self, mask):
        """A block's memory lasts until its last thread leaves."""
        order = self.order
        for words, _ in self.copies:
            require(~mask[words.threads], words.threads, "exit with a cp.async pending")
        self.gone |= mask
        blocks = np.flatnonzero(self.gone.reshape(-1, order.threads).all(axis=1) & ~self.exited)
        known = self.known_to(blocks)[:, order.over : order.part]
        problem = "exit while another block may access this one"
        require(known >= self.visits[blocks], blocks * order.threads, problem)
        self.exited[blocks] = True

    def known_to(self, blocks):
        """What some warp of each block knows."""
        known = self.order.known
        return known.reshape(len(self.exited), -1, known.shape[1])[blocks].max(axis=-2)
