"""A stable counting sort of the tokens' choices by expert.

Each expert is a bucket, and a last bucket takes every index that is out of range. A warp has a run
of neighbouring choices, and a counter for each bucket in shared memory.

1. Each warp counts its run.
2. The counts become the warp's first row in each bucket: after all earlier buckets, and after the
   earlier runs' choices of this one.
3. Each warp counts its run again, from there, which gives each choice its row.

Several blocks take two launches. The first ends after step 1, and leaves each block's counts in
global memory for the second's step 2.

A block barrier follows the clearing of the counters and step 1, and two more each turn of step 2.
Within a sweep, warp barriers part the reads of a counter from its writes.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from quack_aot.core.routing import ORDER_RESERVED_BYTES

from ...spaces.routing import OrderArgs, RoutingGeometry
from ..common import ptx
from ..common.flow import Registers, either, least, loop, select, when
from ..common.target import start_next, wait_for_previous
from .lanes import WARP, ballot, count_bits, lane_index, reduced, running_sum
from .matrix import Matrix, Place, is_below

COUNTS_AT_ONCE = 32


@cute.kernel
def kernel(args: OrderArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    Sort(g, args).run()


class Sort:
    def __init__(self, g: RoutingGeometry, args: OrderArgs) -> None:
        self.g, self.args, self.buckets = g, args, args.experts + 1
        self.block, self.thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
        self.warp = ptx.warp_index()

    def run(self) -> None:
        for word in loop(self.thread, self.args.warps * self.buckets, self.g.threads):
            ptx.store("st.shared.b32", self.counter(0, word), [Int32(0)])
        cute.arch.sync_threads()
        wait_for_previous()
        start_next()
        self.sweep(places=False)
        cute.arch.sync_threads()
        either(self.args.places != 0, self.place, self.publish_counts)

    def counter(self, warp: Any, bucket: Int32) -> Int32:
        return ptx.shared_base() + ORDER_RESERVED_BYTES + 4 * (warp * self.buckets + bucket)

    def block_count(self, block: Int32, bucket: Int32) -> Int64:
        return ptx.offset(self.args.counts, block * self.buckets + bucket, 4)

    def warps_counts(self, bucket: Int32) -> list[Int32]:
        return [
            ptx.load("ld.shared.b32", self.counter(i, bucket), Int32, when=self.has(i, bucket))[0]
            for i in range(self.g.threads // WARP)
        ]

    def has(self, warp: int, bucket: Int32) -> Any:
        return (self.args.warps > warp) & (bucket < self.buckets)

    def publish_counts(self) -> None:
        for bucket in loop(self.thread, self.buckets, self.g.threads):
            count = sum(self.warps_counts(bucket))
            ptx.store("st.global.b32", self.block_count(self.block, bucket), [count])

    def place(self) -> None:
        earlier_turns = Registers(0, kind=Int32)
        for first in loop(0, self.buckets, self.g.threads):
            self.find_first_rows(first + self.thread, earlier_turns)
        self.sweep(places=True)

    def find_first_rows(self, bucket: Int32, earlier_turns: Registers) -> None:
        """One turn of step 2, with a bucket for each thread."""
        counts, lane, is_bucket = self.warps_counts(bucket), lane_index(), bucket < self.buckets
        total, earlier_blocks = either(
            (self.args.blocks > 1) & is_bucket,
            lambda: self.sum_blocks(bucket),
            lambda: [sum(counts), 0],
            [Int32, Int32],
        )
        through, totals = running_sum(total), ptx.shared_base()
        ptx.store("st.shared.b32", totals + 4 * self.warp, [through], lane == WARP - 1)
        cute.arch.sync_threads()
        (of_warp,) = ptx.load("ld.shared.b32", totals + 4 * lane, Int32, when=lane < len(counts))
        earlier_warps = reduced("add", select(lane < self.warp, of_warp, 0))
        start = earlier_turns.get()[0] + earlier_warps + through - total
        earlier_turns.add(reduced("add", of_warp))
        offset = Place(bucket, 0, is_bucket & (self.block == 0))
        Matrix(self.args, "offsets").write_word(offset, start)
        row = start + earlier_blocks
        for i, count in enumerate(counts):
            ptx.store("st.shared.b32", self.counter(i, bucket), [row], self.has(i, bucket))
            row += count
        cute.arch.sync_threads()

    def sum_blocks(self, bucket: Int32) -> list[Int32]:
        """A bucket's count in all blocks, and in those before this one."""
        sums = Registers(0, 0, kind=Int32)
        for first in loop(0, self.args.blocks, COUNTS_AT_ONCE):
            blocks = [first + i for i in range(COUNTS_AT_ONCE)]
            loads = ((self.block_count(x, bucket), x < self.args.blocks) for x in blocks)
            counts = [ptx.load("ld.global.b32", at, Int32, when=exists)[0] for at, exists in loads]
            for block, count in zip(blocks, counts, strict=True):
                sums.add(count, select(block < self.block, count, 0))
        return sums.get()

    def sweep(self, places: bool) -> None:
        args, batch = self.args, self.g.batch
        with when(self.warp < args.warps):
            start = (self.block * args.warps + self.warp) * args.run
            end = least(start + args.run, args.choices)
            for first in loop(start, end, WARP * batch):
                numbers = [first + WARP * i + lane_index() for i in range(batch)]
                choices = [Place(*ptx.divide(x, args.k, args.per_k), x < end) for x in numbers]
                self.take(choices, places)

    def take(self, choices: list[Place], places: bool) -> None:
        args, weights = self.args, Matrix(self.args, "weights")
        held = weights.load(choices) if places else []
        experts = Matrix(args, "index").read_integers(choices, may_be_int64=True)
        buckets = [select(is_below(x, args.experts), x, args.experts) for x in experts]
        rows = list(map(self.count, buckets, choices, self.peers(buckets, choices)))
        if places:
            for choice, bucket, row, weight in zip(
                choices, buckets, rows, weights.floats(held), strict=True
            ):
                is_valid, own = bucket < args.experts, Place(row, 0, choice.wanted)
                Matrix(args, "rows").write_word(choice, select(is_valid, row, -1))
                Matrix(args, "tokens").write_word(own, select(is_valid, choice.row, -1))
                Matrix(args, "scales").write_word(own, select(is_valid, weight.bitcast(Int32), 0))

    def peers(self, buckets: list[Int32], choices: list[Place]) -> list[Int32]:
        """For each of a lane's choices, a bit for every lane whose choice has the same bucket."""
        peers = Registers(*(ballot(x.wanted) for x in choices), kind=Int32)
        for bit in loop(0, self.args.bucket_bits, 1):
            flags = [bucket & (Int32(1) << bit) != 0 for bucket in buckets]
            agreeing = [ballot(x) ^ select(x, Int32(0), -1) for x in flags]
            peers.set(*(x & y for x, y in zip(peers.get(), agreeing, strict=True)))
        return peers.get()

    def count(self, bucket: Int32, choice: Place, peers: Int32) -> Int32:
        """Adds a choice of each lane to the counters. Returns the count before this lane's."""
        counter = self.counter(self.warp, bucket)
        rank = count_bits(peers & (Int32(1) << lane_index()) - 1)
        (before,) = ptx.load("ld.shared.b32", counter, Int32)
        cute.arch.sync_warp()
        after = before + count_bits(peers)
        ptx.store("st.shared.b32", counter, [after], choice.wanted & (rank == 0))
        cute.arch.sync_warp()
        return before + rank
