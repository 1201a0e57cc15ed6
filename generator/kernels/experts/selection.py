"""A warp's choice of the k greatest of a row, one after another.

A value becomes a key: an integer in the same order. The keys lie in shared memory, and those of
column c belong to lane c % 32. In each round the lanes compare the best of their own, and the
winner strikes its key out. Warp barriers surround every read of another lane's keys.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32

from ...spaces.routing import RoutingGeometry, TopKArgs
from ..common import ptx
from ..common.floats import instruction
from ..common.flow import Registers, either, least, loop, select, when
from .lanes import WARP, lane_index, reduced
from .matrix import Matrix
from .scores import batches, lanes_places, scores_by, sigmoid

GREATEST, ABSENT = 2**31 - 1, -(2**31)
"""The key of any NaN, and one that is less than that of -inf."""


def mirrored(bits: Int32) -> Int32:
    """Reverses the order of the negative floats. It is its own inverse."""
    return bits ^ (bits >> 31 & GREATEST)


def key_of(x: Float32) -> Int32:
    signless = instruction("add.rn", x, 0.0)  # -0 ties with 0
    return select(x == x, mirrored(signless.bitcast(Int32)), GREATEST)


def greater(x: Int32, y: Int32) -> Int32:
    return select(x > y, x, y)


class Best(NamedTuple):
    key: Int32
    col: Int32

    def or_later(self, other: "Best") -> "Best":
        wins = other.key > self.key
        return Best(select(wins, other.key, self.key), select(wins, other.col, self.col))

    def of_warp(self) -> "Best":
        key = reduced("max", self.key)
        return Best(key, reduced("min", select(self.key == key, self.col, GREATEST)))


class Selection:
    def __init__(self, g: RoutingGeometry, args: TopKArgs, warp: Int32) -> None:
        self.g, self.args, self.lane = g, args, lane_index()
        self.keys = ptx.shared_base() + warp * args.warp_bytes

    def key_at(self, owner: Int32, place: Any) -> Int32:
        """The address of a lane's key."""
        return self.keys + owner * self.args.lane_bytes + 4 * place

    def key_of_column(self, col: Int32) -> Int32:
        return self.key_at(col & WARP - 1, col >> 5)

    def choice_at(self, j: Int32) -> Int32:
        return self.keys + WARP * self.args.lane_bytes + 4 * j

    def load(self, token: Int32) -> None:
        for first in batches(self.g, self.args):
            keys = self.load_batch(token, first)
            for i in range(0, len(keys), 4):
                ptx.store(
                    "st.shared.b32", self.key_at(self.lane, (first >> 5) + i), keys[i : i + 4]
                )

    def load_batch(self, token: Int32, first: Int32) -> list[Int32]:
        logits, bias = Matrix(self.args, "logits"), Matrix(self.args, "bias")
        places = lanes_places(self.g, self.args, token, first)
        held = logits.load(places)

        def corrected_sigmoids() -> list[Float32]:
            own = [x._replace(row=x.col, col=0, wanted=x.wanted & bias.is_present) for x in places]
            terms = zip(bias.floats(bias.load(own)), logits.floats(held), strict=True)
            return [sigmoid(logit) + correction for correction, logit in terms]

        is_sigmoid, kinds = scores_by(self.args, "sigmoid"), [Float32] * len(places)
        values = either(is_sigmoid, corrected_sigmoids, lambda: logits.floats(held), kinds)
        return [select(x.wanted, key_of(y), ABSENT) for x, y in zip(places, values, strict=True)]

    def keep_best_groups(self) -> None:
        """The other groups' keys become that of -inf. A team of lanes takes each group."""
        args, group = self.args, self.lane >> self.args.group_lanes_log2
        lanes, start = Int32(1) << args.group_lanes_log2, group * args.group_size
        span = start + (self.lane & lanes - 1), least(start + args.group_size, args.experts), lanes
        top_two = Registers(ABSENT, ABSENT, kind=Int32)

        def offer(key: Int32) -> None:
            first, second = top_two.get()
            top_two.set(greater(first, key), greater(second, least(first, key)))

        cute.arch.sync_warp()
        for col in loop(*span):
            offer(*ptx.load("ld.shared.b32", self.key_of_column(col), Int32))
        for level in loop(0, args.group_lanes_log2, 1):
            for key in [cute.arch.shuffle_sync_bfly(x, Int32(1) << level) for x in top_two.get()]:
                offer(key)
        first, second = (mirrored(x).bitcast(Float32) for x in top_two.get())
        own, rank = key_of(first + second), Registers(0, kind=Int32)
        for other in loop(0, args.groups, 1):
            key = cute.arch.shuffle_sync(own, other << args.group_lanes_log2)
            rank.add(Int32((key > own) | ((key == own) & (other < group))))
        with when(rank.get()[0] >= args.top_groups):
            for col in loop(*span):
                ptx.store("st.shared.b32", self.key_of_column(col), [key_of(Float32(-math.inf))])
        cute.arch.sync_warp()

    def best_of(self, owner: Int32, places: Iterable[Any]) -> Best:
        """Among four of a lane's keys at each of `places`, which rise."""
        held = Registers(ABSENT, 0, kind=Int32)
        for place in places:
            best = Best(*held.get())
            for i, key in enumerate(ptx.load("ld.shared.b32", self.key_at(owner, place), Int32, 4)):
                best = best.or_later(Best(key, Int32(place + i)))
            held.set(*best)
        key, place = held.get()
        return Best(key, place * WARP + owner)

    def take(self, j: Int32, own: Best) -> Int32:
        """Makes the best of all lanes' choice j, and returns its column."""
        col = own.of_warp().col
        ptx.store(
            "st.shared.b32", self.key_at(self.lane, col >> 5), [Int32(ABSENT)], own.col == col
        )
        ptx.store("st.shared.b32", self.choice_at(j), [col], own.col == col)
        return col

    def choose(self) -> None:
        """In a narrow row a lane finds its next best alone. In a wide one the warp helps it."""
        args, lane = self.args, self.lane
        if self.g.is_narrow:
            for j in loop(0, args.k, 1):
                self.take(j, self.best_of(lane, range(0, self.g.batch, 4)))
        else:
            own = Registers(*self.best_of(lane, loop(0, args.lane_keys, 4)), kind=Int32)
            for j in loop(0, args.k, 1):
                winner = self.take(j, Best(*own.get())) & WARP - 1
                cute.arch.sync_warp()
                best = self.best_of(winner, loop(4 * lane, args.lane_keys, 4 * WARP)).of_warp()
                own.set(*(select(lane == winner, *x) for x in zip(best, own.get(), strict=True)))
                cute.arch.sync_warp()
        cute.arch.sync_warp()

    def chosen(self, j: Int32) -> Int32:
        return ptx.load("ld.shared.b32", self.choice_at(j), Int32, when=j < self.args.k)[0]
