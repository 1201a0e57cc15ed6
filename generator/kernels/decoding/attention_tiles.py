"""One warp's attention over its tiles of 16 keys, with a running softmax.

Tile 0 ends just before the new token, and the others count back from it. So neither padding on the
left nor the cache's capacity moves a key to another tile or warp. A hidden key is never read.

Keys and values come by 16-byte loads straight into the fragments of `mma.sync`. The scores are
q @ keys.T. As they lie, they are the narrow operand of values.T @ weights.T, which so takes only 8
columns for 8 queries. With lane = 4 * quad + i, a lane holds:

    of the keys       keys `quad` and `quad + 8`; 8 elements from 8i, of every 32
    of the scores     query `quad` of every 8; keys 2i, 2i + 1, 2i + 8 and 2i + 9
    of the values     the same four keys; 8 elements from 8 * quad, of every 64
    of the sums       queries 2i and 2i + 1 of every 8; the same elements
"""

import math
from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from quack_aot.core.attention import TILE_KEYS
from quack_aot.core.rows import UNIT

from ...spaces.attention import AttentionArgs, AttentionGeometry
from ..common import floats, ptx
from ..common.flow import Registers, least, loop, select, when
from ..experts.decode_product import HIGH_HALVES, LOW_HALVES, STREAM, halves
from ..experts.lanes import ballot
from ..gemm.warp_mma.fragments import mma
from .attention_heads import FIRST_QUERY, place, summed
from .attention_job import Job, Span, bias_of, is_visible, load_mask, scores_of
from .attention_terms import Term, write_term
from .elements import Element, packed

OCTET = 8
"""The queries of one MMA's narrow side."""
KEY_PANEL, VALUE_PANEL = 32, 64
"""The elements of a key, and of a value, that one load of a warp covers."""
SCORED_KEYS = (0, 1, 8, 9)


def quad() -> Int32:
    return cute.arch.lane_idx() >> 2


def in_quad() -> Int32:
    return cute.arch.lane_idx() & 3


class Walk:
    """A warp's way through its tiles. The next one's loads start as soon as registers are free."""

    def __init__(self, g: AttentionGeometry, args: AttentionArgs, job: Job, span: Span) -> None:
        """It starts the first tile's loads."""
        self.g, self.args, self.job, self.span = g, args, job, span
        self.octets, self.stride = g.tile.queries // OCTET, TILE_KEYS * job.tile_step
        self.first_end = span.end - TILE_KEYS * job.first_tile
        words = [0] * (g.tile.head_dim // 4)
        self.keys, self.values = (Registers(*words, kind=Int32) for _ in range(2))
        self.bias, self.next_mask = Registers(0), Registers(0, 0, kind=Int32)
        with when(self.first_end > span.start):
            slot = self.first_end - TILE_KEYS
            self.start_keys(slot, self.load_mask(slot))
            self.start_values(slot)
        self.sums = [Registers(*words) for _ in range(self.octets)]
        self.greatest = Registers(*[floats.LOWEST] * self.octets)
        self.totals = Registers(*[0] * self.octets)

    def load_mask(self, slot: Int32) -> Element:
        """Lanes l and l + 16 take key l of the tile."""
        return load_mask(self.args, self.job, slot + (cute.arch.lane_idx() & TILE_KEYS - 1))

    def start_keys(self, slot: Int32, mask: Element) -> None:
        """It also finds that tile's bias, and starts to load the mask of the tile after."""
        own = slot + (cute.arch.lane_idx() & TILE_KEYS - 1)
        bias = bias_of(self.g.dtype, self.args, self.job, own, mask)
        self.bias.set(select(own >= self.span.start, bias, -math.inf))
        self.next_mask.set(*self.load_mask(slot - self.stride))
        rows = [quad(), quad() + 8]
        self.keys.set(*self.load(self.job.keys, slot, rows, UNIT * in_quad(), KEY_PANEL))

    def start_values(self, slot: Int32) -> None:
        rows = [2 * in_quad() + x for x in SCORED_KEYS]
        self.values.set(*self.load(self.job.values, slot, rows, UNIT * quad(), VALUE_PANEL))

    def load(
        self, base: Int64, slot: Int32, rows: list[Int32], column: Int32, panel: int
    ) -> list[Int32]:
        """As [panel][row][word]. What is hidden, or past the head's end, is zeros."""
        start, words = ptx.offset(base, column, 2), []
        visible = ballot(is_visible(*self.bias.get()))
        addresses = [ptx.offset(start, slot + x, 2 * self.args.head_dim) for x in rows]
        for first in range(0, self.g.tile.head_dim, panel):
            for row, address in zip(rows, addresses, strict=True):
                wanted = (visible >> row & 1 != 0) & (column + first < self.args.head_dim)
                words += ptx.load(STREAM, address + 2 * first, Int32, 4, wanted)
        return words

    def run(self) -> None:
        for minus_end in loop(-self.first_end, -self.span.start, self.stride):
            next_end = -minus_end - self.stride
            next_slot, has_next = next_end - TILE_KEYS, next_end > self.span.start
            (bias,), products = self.bias.get(), self.multiply_keys()
            with when(has_next):
                self.start_keys(next_slot, Element(*self.next_mask.get()))
            biases = [cute.arch.shuffle_sync(bias, 2 * in_quad() + x) for x in SCORED_KEYS]
            self.add_values(self.weights_of(scores_of(self.args, products, biases * self.octets)))
            with when(has_next):
                self.start_values(next_slot)

    def multiply_keys(self) -> list[Float32]:
        """As [octet][key]. A query past the last repeats it, and nothing uses those scores."""
        g, keys, last = self.g, self.keys.get(), self.job.queries - 1
        heads = [FIRST_QUERY + least(quad() + OCTET * x, last) for x in range(self.octets)]
        sums = [[Float32(0)] * 4] * 2
        for panel in range(g.tile.head_dim // KEY_PANEL):
            places = (place(g, x, UNIT * in_quad() + KEY_PANEL * panel) for x in heads)
            # The compiler would move plain loads out of the loop, and has no registers for them.
            units = [ptx.load("ld.volatile.shared.b32", x, Int32, 4) for x in places]
            upper, lower = units[0], units[1] if self.octets > 1 else [Int32(0)] * 4
            for i in 0, 2:
                for row in range(2):
                    first = 8 * panel + 4 * row + i
                    queries = upper[i], lower[i], upper[i + 1], lower[i + 1]
                    sums[row] = mma(g.dtype, [*queries, *keys[first : first + 2]], sums[row])
        return [x for octet in range(self.octets) for row in sums for x in row[2 * octet :][:2]]

    def weights_of(self, scores: Sequence[Float32]) -> list[list[Int32]]:
        """For each octet. What has been summed so far is scaled to the new greatest score."""
        greatest, totals, weights = self.greatest.get(), self.totals.get(), []
        for octet, sums in enumerate(self.sums):
            own, before = scores[4 * octet : 4 * octet + 4], greatest[octet]
            top = floats.fold([before, *own], floats.maximum)
            for distance in 1, 2:
                top = floats.maximum(top, cute.arch.shuffle_sync_bfly(top, distance))
            decay, exponentials = floats.exp(before - top), [floats.exp(x - top) for x in own]
            greatest[octet], totals[octet] = top, totals[octet] * decay + floats.fold(exponentials)
            decays = [cute.arch.shuffle_sync(decay, 8 * in_quad() + 4 * i) for i in range(2)]
            sums.set(*(x * decays[i % 2] for i, x in enumerate(sums.get())))
            weights.append(packed(self.g.dtype, exponentials))
        self.greatest.set(*greatest)
        self.totals.set(*totals)
        return weights

    def add_values(self, weights: list[list[Int32]]) -> None:
        """An octet's sums are [panel][element][query]."""
        values, sums = self.values.get(), [x.get() for x in self.sums]
        for panel in range(self.g.tile.head_dim // VALUE_PANEL):
            for word in range(4):
                rows = values[16 * panel + word :: 4][:4]
                pairs = (rows[0], rows[1]), (rows[2], rows[3])
                operand = [halves(*pair, x) for pair in pairs for x in (LOW_HALVES, HIGH_HALVES)]
                own = slice(16 * panel + 4 * word, 16 * panel + 4 * word + 4)
                for octet in range(self.octets):
                    fragments = [*operand, *weights[octet]]
                    sums[octet][own] = mma(self.g.dtype, fragments, sums[octet][own])
        for registers, found in zip(self.sums, sums, strict=True):
            registers.set(*found)

    def write_terms(self, first: Int32, query_pitch: int) -> None:
        """To shared memory, where the first query's lies at `first`."""
        width = self.g.tile.head_dim
        for octet, sums in enumerate(x.get() for x in self.sums):
            statistics = self.greatest.get()[octet], summed(self.totals.get()[octet], 4)
            for i in range(2):
                in_octet = 2 * in_quad() + i
                greatest, total = (cute.arch.shuffle_sync(x, 4 * in_octet) for x in statistics)
                with when((query := OCTET * octet + in_octet) < self.job.queries):
                    for panel in range(width // VALUE_PANEL):
                        term = Term(greatest, total, sums[16 * panel + i :: 2][:UNIT])
                        column = VALUE_PANEL * panel + UNIT * quad()
                        write_term("shared", first + query * query_pitch, width, column, term)
