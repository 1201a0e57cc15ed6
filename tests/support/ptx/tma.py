"""Copies of a box of a 3-D tensor of 16-bit elements, between global and shared memory.

A tensor map is any object with `address`, `sizes`, `strides_bytes`, `box` (its first two sides)
and `swizzle_bytes`. A 2-D one, which only a gather takes, has a last size of 0.
"""

import functools
import re

import numpy as np

from . import arithmetic
from .mbarriers import in_block, receivers_of
from .memory import Violation, require
from .operands import literal, pick
from .parse import Unsupported

RULES = []
rule = functools.partial(arithmetic.rule, rules=RULES)
TENSOR, HINT = r"cp\.async\.bulk\.tensor\.3d", r"(?:\.L2::cache_hint)?"


def swizzled(offsets, span):
    """Where bytes go under a swizzle of `span` bytes, which follows their addresses' bits."""
    return offsets ^ offsets >> 3 & max(span - 16, 0)


class Groups:
    """Reads in flight, which each of their owners commits in groups and waits for."""

    def __init__(self, shared, lane_of):
        self.shared, self.lane_of, self.loans = shared, lane_of, {}

    def add(self, thread, loan):
        self.loans.setdefault(thread, [[]])[-1].append(loan)

    def owners(self, mask):
        return [(thread, groups) for thread, groups in self.loans.items() if mask[thread]]

    def commit(self, mask):
        for _, groups in self.owners(mask):
            groups.append([])

    def wait(self, mask, newest):
        for thread, groups in self.owners(mask):
            while len(groups) > newest + 1:
                for loan in groups.pop(0):
                    self.shared.give_back(loan, self.lane_of(thread))

    def leave(self, mask):
        for thread, groups in self.owners(mask):
            if any(groups):
                raise Violation(thread, "exit with an asynchronous read in flight")


class Box:
    """One thread's copy."""

    def __init__(self, m, thread, map_address, *corner, rank=3):
        self.thread, self.corner, self.map = thread, corner, m.maps.get(map_address)
        self.threads = np.array([thread])
        require(m.waited[self.threads], self.threads, "global access before griddepcontrol.wait")
        if self.map is None:
            raise Violation(thread, "not a tensor map that was encoded")
        if bool(self.map.sizes[2]) != (rank == 3) or (rank == 2 and self.map.box[1] != 1):
            raise Violation(thread, "a tensor map of the wrong rank, or a gather's of a taller box")
        self.width, self.height = self.map.box
        self.size = 2 * self.width * self.height
        if self.map.swizzle_bytes not in (0, 2 * self.width):
            raise Unsupported("a box that is narrower than its swizzle")
        if corner[0] % 8:
            raise Violation(thread, "a box that does not start at a multiple of 16 bytes")

    def inside(self, m, use):
        """The slices of the box that are in bounds, and a view of that part of the tensor."""
        (x, y, z), (cols, rows, batch) = self.corner, self.map.sizes
        pitch, step = self.map.strides_bytes
        left, top = max(x, 0), max(y, 0)
        width, height = min(x + self.width, cols) - left, min(y + self.height, rows) - top
        if min(width, height) <= 0 or not 0 <= z < max(batch, 1):
            return (slice(0), slice(0)), np.zeros((0, 0), "u2")
        start = self.map.address + z * step + top * pitch + 2 * left
        part = slice(top - y, top - y + height), slice(left - x, left - x + width)
        return part, m.memory.rows(self.thread, start, height, pitch, 2 * width, use).view("u2")

    def place(self, m, address, remote=False):
        return int(m.shared.place(self.threads, np.array([address]), self.size, remote, 128)[0])

    def permuted(self, data, address):
        """From the box's order to shared memory's, or back."""
        offsets = address + np.arange(0, self.size, 16)
        index = swizzled(offsets, self.map.swizzle_bytes) - address >> 4
        return data.reshape(-1).view("V16")[index].view("u1")


def boxes_of(c, operand):
    """`boxes(machine, threads)`"""
    if not (match := re.fullmatch(r"\[([^,]+),(\{.*\})\]", operand)):
        raise Unsupported(f"the tensor operand {operand}")
    reads = [c.source(match[1], "s64"), *c.vector(match[2], 3, "s32", c.source)]

    def boxes(m, threads):
        values = np.stack([threads, *(pick(read(m), threads) for read in reads)], axis=1)
        return [Box(m, *x) for x in values.tolist()]

    return boxes


@rule(
    rf"{TENSOR}\.shared::(cta|cluster)\.global(?:\.tile)?\.mbarrier::complete_tx::bytes"
    rf"(\.multicast::cluster)?(?:\.cta_group::([12]))?{HINT}"
)
def load(c, operands, space, multicast, group):
    """With `cta_group::2`, a multicast signals the same one block of each pair that it reaches."""
    targets, boxes = c.address(operands[0], "shared"), boxes_of(c, operands[1])
    barriers, remote = c.address(operands[2], "shared"), space == "cluster"
    receivers, group = c.source(operands[3] if multicast else "0", "u16"), int(group or 1)

    def counter_of(m, box, barrier):
        return int(m.shared.place(box.threads, np.array([barrier]), 8, remote)[0])

    def copies(m, box, target, barrier, mask):
        if not multicast:
            return [(target, barrier)]
        odd = counter_of(m, box, barrier) // m.shared.pitch % group
        ranks = receivers_of(box.thread, mask)
        return [(in_block(target, x), in_block(barrier, x - x % group + odd)) for x in ranks]

    def step(m, mask):
        threads = m.active(mask)
        pairs, ranks = np.stack([targets(m, threads), barriers(m, threads)], 1), receivers(m)
        for box, pair, own in zip(boxes(m, threads), pairs, pick(ranks, threads), strict=True):
            part, source = box.inside(m, "readable")
            data = np.zeros((box.height, box.width), "u2")
            data[part] = source
            for target, barrier in copies(m, box, *pair, int(own)):
                place, counter = box.place(m, target, remote), counter_of(m, box, barrier)
                m.mbarriers.deliver(box.thread, place, box.permuted(data, target), counter, group)

    return step


@rule(
    r"cp\.async\.bulk\.tensor\.2d\.shared::cluster\.global\.tile::gather4"
    r"\.mbarrier::complete_tx::bytes(?:\.cta_group::([12]))?"
)
def gather(c, operands, group):
    """Four rows, each as a box of its own, one after another."""
    targets, barriers = (c.address(operands[i], "shared") for i in (0, 2))
    source, corner = re.fullmatch(r"\[([^,]+),(\{.*\})\]", operands[1]).groups()
    reads = [c.source(source, "s64"), *c.vector(corner, 5, "s32", c.source)]

    def step(m, mask):
        threads = m.active(mask)
        counters = m.shared.place(threads, barriers(m, threads), 8, True)
        table = [threads, targets(m, threads), counters, *(pick(x(m), threads) for x in reads)]
        for thread, target, counter, tensor, col, *rows in np.stack(table, 1).tolist():
            for i, box in enumerate(Box(m, thread, tensor, col, x, 0, rank=2) for x in rows):
                (part, found), data = box.inside(m, "readable"), np.zeros((1, box.width), "u2")
                data[part], at = found, target + i * box.size
                place, line = box.place(m, at, True), box.permuted(data, at)
                m.mbarriers.deliver(thread, place, line, counter, int(group or 1))

    return step


@rule(rf"{TENSOR}\.global\.shared::cta(?:\.tile)?\.bulk_group{HINT}")
def store(c, operands):
    boxes, sources = boxes_of(c, operands[0]), c.address(operands[1], "shared")

    def step(m, mask):
        threads = m.active(mask)
        for box, source in zip(boxes(m, threads), sources(m, threads), strict=True):
            if min(box.corner) < 0:
                raise Violation(box.thread, "a store of a box at negative coordinates")
            place, (part, target) = box.place(m, source), box.inside(m, "writable")
            words = np.arange(place // 4, (place + box.size) // 4)
            m.stores.add(box.thread, m.shared.borrow(box.threads, words))
            data = box.permuted(m.shared.bytes[place : place + box.size], source)
            target[...] = data.view("u2").reshape(box.height, box.width)[part]

    return step


@rule(r"cp\.async\.bulk\.commit_group")
def commit(c, operands):
    return lambda m, mask: m.stores.commit(mask)


@rule(r"cp\.async\.bulk\.wait_group(?:\.read)?")
def wait(c, operands):
    newest = literal(operands[0])
    return lambda m, mask: m.stores.wait(mask, newest)
