"""Global and shared memory, which check every access.

Accesses take the threads' numbers in ascending order, and an address for each. Data has a row of
bytes for each thread.
"""

from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .arithmetic import flush

SHARED_BASE = 1024
"""The address of dynamic shared memory, as on a GPU."""
RANK_SHIFT = 24
"""From this bit up, an address made by `mapa` holds its block's rank plus one."""
PENDING = np.iinfo("i4").max
"""When a word is written, until its `cp.async` is waited for."""


class Fault(AssertionError):
    """The kernel did something undefined, or would hang."""


class Violation(Exception):
    """A thread and what it did wrong. The machine adds the instruction, to make a `Fault`."""


def require(holds, threads, problem, addresses=None):
    """`holds` has an element or a row for each of `threads`."""
    if not holds.all():
        first = np.argwhere(~holds)[0, 0]
        where = "" if addresses is None else f" at {addresses[first]:#x}"
        raise Violation(int(threads[first]), problem + where)


def cells(array, size):
    """`array` in opaque elements of `size` bytes, which numpy moves whole."""
    return array.view(f"V{size}")


def as_rows(array, dtype):
    return array.view(dtype).reshape(len(array), -1)


class Ranges:
    def __init__(self, ranges):
        merged = [[-1, -1]]
        for start, end in sorted(ranges):
            if start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        self.starts, self.ends = np.array(merged).T.copy()

    def hold(self, addresses, size):
        ends = self.ends[self.starts.searchsorted(addresses, "right") - 1]
        return (addresses >= 0) & (addresses <= ends - size)


class Global:
    """This process's own memory."""

    def __init__(self, readable, writable):
        readable = [*readable, *writable]
        self.ranges = {"readable": Ranges(readable), "writable": Ranges(writable)}
        self.base = max(min((start for start, _ in readable), default=0) & -32, 32)
        size = max([self.base, *(end for _, end in readable)]) - self.base + 32 & -32
        layout = {"data": (self.base, False), "shape": (size,), "typestr": "|u1", "version": 3}
        self.bytes = np.asarray(SimpleNamespace(__array_interface__=layout))

    def locate(self, threads, addresses, size, use, used=None):
        """`used` is how many bytes the access touches, if not `size`."""
        require(addresses & size - 1 == 0, threads, "misaligned global access", addresses)
        inside = self.ranges[use].hold(addresses, size if used is None else used)
        require(inside, threads, f"global access outside the {use} ranges", addresses)
        return (addresses - self.base) // size

    def load(self, threads, addresses, size):
        index = self.locate(threads, addresses, size, "readable")
        return as_rows(cells(self.bytes, size)[index], "u1")

    def load_first(self, threads, addresses, size, counts):
        """The first `counts` of `size` bytes, and then zeros."""
        require(counts <= size, threads, "a source size over the copy's size")
        data, some = np.zeros((len(threads), size), "u1"), counts > 0
        if some.any():
            counts = counts[some].astype("i8")
            index = self.locate(threads[some], addresses[some], size, "readable", counts)
            whole = as_rows(cells(self.bytes, size)[index], "u1")
            data[some] = whole * (np.arange(size) < counts[:, None])
        return data

    def rows(self, thread, start, count, pitch, size, use):
        """A view of `count` rows of `size` bytes."""
        self.locate(np.full(count, thread), start + pitch * np.arange(count), 1, use, size)
        return as_strided(self.bytes[start - self.base :], (count, size), (pitch, 1))

    def store(self, threads, addresses, data):
        size = data.shape[1]
        index = self.locate(threads, addresses, size, "writable")
        cells(self.bytes, size)[index] = cells(data, size)[:, 0]

    def add(self, threads, addresses, values, join=np.add):
        """Atomically. In global memory that flushes subnormal floats."""
        count, memory = values.shape[1], self.bytes.view(values.dtype)
        index = self.locate(threads, addresses, count * values.itemsize, "writable")
        index = (count * index[:, None] + np.arange(count)).ravel()
        settle = flush if values.dtype.kind == "f" else np.asarray
        # Not in place: `memory` spans the process's heap, and numpy would copy all of it.
        index, places = np.unique(index, return_inverse=True)
        sums = settle(memory[index])
        join.at(sums, places, settle(values.ravel()))
        memory[index] = settle(sums)


class Order:
    """Which accesses the barriers have ordered. Time moves on at each barrier and fence."""

    def __init__(self, blocks, threads, cluster):
        self.now, self.threads, self.cluster = 1, threads, cluster
        # Times for each thread. All that a thread did up to `met`, its block has seen. What it did
        # up to `done` is over for its cluster, but only its writes up to `published` are visible.
        times = np.zeros((6, blocks * threads), "i4")
        self.met, self.done, self.published, self.released, self.arrived, self.offered = times

    def stamp(self, times, threads):
        times[threads] = self.now
        self.now += 1

    def release(self, threads):
        """This also covers the writes of other threads that a block barrier has shown to these."""
        blocks = np.unique(threads // self.threads)
        released, met = (x.reshape(-1, self.threads) for x in (self.released, self.met))
        released[blocks] = np.maximum(released[blocks], met[blocks])
        self.stamp(self.released, threads)

    def arrive(self, threads):
        require(self.arrived[threads] == self.done[threads], threads, "second arrival, no wait")
        self.offered[threads] = self.released[threads]
        self.stamp(self.arrived, threads)

    def wait(self, threads):
        require(self.arrived[threads] > self.done[threads], threads, "deadlock: wait, no arrival")
        self.done[threads], self.published[threads] = self.arrived[threads], self.offered[threads]

    def precedes(self, others, times, threads, horizon):
        """Whether what `others` did at `times` comes before what `threads` do now."""
        if (own := others == threads).all():
            return own
        near = others // self.threads == threads // self.threads
        return own | near & (times <= self.met.take(others)) | (times <= horizon.take(others))


class Shared:
    """The shared memory of some whole clusters, with a history of each 4-byte word."""

    def __init__(self, blocks, size, order):
        self.size, self.pitch, self.order = size, size + 32 & -32, order
        self.bytes = np.zeros(blocks * self.pitch, "u1")
        # The last write; then the last use, and the lowest and highest thread among the uses that
        # nothing orders before it. A time of 0 is never.
        history = np.zeros((5, blocks * self.pitch // 4), "i4")
        self.writer, self.written, self.used, self.lowest, self.highest = history
        self.visited, self.exited = np.zeros(blocks, "i4"), np.zeros(blocks, bool)
        self.copies, self.groups = [], np.zeros(blocks * order.threads, "i4")

    def place(self, threads, addresses, size, remote, alignment=None):
        """The offsets in `bytes`."""
        order, offsets = self.order, addresses - SHARED_BASE
        blocks = own = threads // order.threads
        if remote:
            rank, offsets = (addresses >> RANK_SHIFT) - 1, offsets & (1 << RANK_SHIFT) - 1
            require(rank < order.cluster, threads, "rank outside the cluster", addresses)
            blocks = np.where(rank < 0, own, own - own % order.cluster + rank)
            started = (blocks == own) | (order.done[threads] > 0)
            require(started, threads, "access to a block that may not have started", addresses)
            there = (blocks == own) | ~self.exited[blocks]
            require(there, threads, "access to a block that may have exited", addresses)
        inside = (offsets >= 0) & (offsets <= self.size - size)
        require(inside, threads, "shared access out of range", addresses)
        aligned = offsets & (alignment or size) - 1 == 0
        require(aligned, threads, "misaligned shared access", addresses)
        return blocks * self.pitch + offsets

    def locate(self, threads, addresses, size, remote):
        places = self.place(threads, addresses, size, remote)
        if remote:
            blocks = places // self.pitch
            far = blocks != threads // self.order.threads
            self.visit(blocks[far], threads[far])
        return places // size, Words(places, size, threads)

    def visit(self, blocks, threads):
        self.visited[blocks] = self.order.now

    def after_write(self, words, threads, addresses, verb):
        """Checks an access against the last write, and gives that write's time."""
        written, order = words.get(self.written), self.order
        require(written != PENDING, threads, f"{verb} with a cp.async pending", addresses)
        ordered = order.precedes(words.get(self.writer), written, words.users, order.published)
        require(ordered, threads, f"race: {verb} after another thread's write", addresses)
        return written

    def earlier_uses(self, words):
        """The lowest and highest earlier users, and whether barriers put them all in the past."""
        used, order = words.get(self.used), self.order
        low, high = words.get(self.lowest), words.get(self.highest)
        past = order.precedes(low, used, words.users, order.done)
        return low, high, past & order.precedes(high, used, words.users, order.done)

    def load(self, threads, addresses, size, remote=False):
        index, words = self.locate(threads, addresses, size, remote)
        written = self.after_write(words, threads, addresses, "read")
        require(written > 0, threads, "read of shared memory that nothing wrote", addresses)
        low, high, past = self.earlier_uses(words)
        if not ((low == words.users) & (high == words.users)).all():
            words.put(self.lowest, np.where(past, len(self.groups), low))
            words.put(self.highest, np.where(past, 0, high))
            np.minimum.at(self.lowest, words.each(), words.users.ravel())
            np.maximum.at(self.highest, words.each(), words.users.ravel())
        words.put(self.used, self.order.now)
        return as_rows(cells(self.bytes, size)[index], "u1")

    def store(self, threads, addresses, data, remote=False):
        size = data.shape[1]
        index, words = self.locate(threads, addresses, size, remote)
        self.after_write(words, threads, addresses, "write")
        past = self.earlier_uses(words)[2]
        require(past, threads, "race: write after another thread's read", addresses)
        for users in (self.writer, self.lowest, self.highest):
            words.put(users, words.users)
        alone = words.get(self.writer) == words.users
        require(alone, threads, "race: two threads write at once", addresses)
        self.date(words, self.order.now)
        cells(self.bytes, size)[index] = cells(data, size)[:, 0]
        return words

    def date(self, words, time):
        words.put(self.written, time)
        words.put(self.used, time)

    def start_copy(self, threads, addresses, data):
        words = self.store(threads, addresses, data)
        words.put(self.written, PENDING)
        self.copies.append((words, self.groups[threads]))

    def finish_copies(self, mask, newest):
        """Completes the copies of the threads in `mask`, but for their `newest` groups."""
        copies, self.copies = self.copies, []
        for words, groups in copies:
            done = mask[words.threads] & (groups < self.groups[words.threads] - newest)
            self.date(words if done.all() else words.only(done), self.order.now)
            if not done.all():
                self.copies.append((words.only(~done), groups[~done]))

    def leave(self, mask):
        for words, _ in self.copies:
            require(~mask[words.threads], words.threads, "exit with a cp.async pending")
        threads = np.flatnonzero(mask)
        blocks = threads // self.order.threads
        unwatched = self.visited[blocks] <= self.order.done[threads]
        require(unwatched, threads, "exit while another block may access this one")
        self.exited[blocks] = True


class Words:
    """The words of one access, a row for each thread, in any array of a word's history."""

    def __init__(self, places, size, threads):
        self.places, self.size, self.threads = places, max(size, 4), threads
        self.index = places // self.size
        self.users = threads.astype("i4").repeat(self.size // 4).reshape(-1, self.size // 4)

    def only(self, chosen):
        return Words(self.places[chosen], self.size, self.threads[chosen])

    def each(self):
        return (self.places[:, None] // 4 + np.arange(self.size // 4)).ravel()

    def get(self, history):
        return history.reshape(-1, self.size // 4).take(self.index, axis=0)

    def put(self, history, values):
        values = np.full(self.users.shape, values, "i4")
        cells(history, self.size).put(self.index, cells(values, self.size))
