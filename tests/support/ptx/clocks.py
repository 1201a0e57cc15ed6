"""What each warp knows to have happened, in a kernel whose warps have roles.

A warp has a vector clock. For every warp of its cluster that holds three times, up to which:

    whole   all that the other warp did is visible
    over    its reads are over, which a relaxed barrier shows too
    part    all is visible that it did as one, or in the lanes that have since released

for every mbarrier of the cluster, how many phases are complete; and for every block, the time up to
which its `tcgen05` MMAs are. What a lane acquires, its whole warp is taken to know.
"""

import numpy as np

MBARRIERS = 64
"""In a block, at most."""
TOGETHER, SEVERAL = 32, 33
"""In place of a lane: the warp as one, as in `ldmatrix`; and more than one lane, each alone."""


class Clocks:
    """Stands in for `memory.Order`. Warps and threads are numbered through the batch."""

    def __init__(self, blocks, threads, cluster):
        self.now, self.threads, self.cluster = 1, threads, cluster
        self.warps = warps = threads // 32 * cluster
        self.over, self.part, self.phases = warps, 2 * warps, 3 * warps
        self.summed = self.phases + MBARRIERS * cluster
        shape = 2, blocks * threads // 32, self.summed + cluster
        self.known, self.fenced = np.zeros(shape, "i4")
        # When each thread last passed a cluster barrier, released, and ran each special fence.
        times = np.zeros((4, blocks * threads), "i4")
        self.done, self.released, self.proxy_fenced, self.init_fenced = times

    def stamp(self, times, threads):
        times[threads] = self.now
        self.now += 1

    def sync(self, warps):
        for first in (0, self.over):
            self.known[warps, first + warps % self.warps] = self.now
        self.now += 1

    def offer(self, threads, relaxed=False, groups=None):
        """The warps of `threads`, and for each the clock that an arrival of theirs passes on.

        `groups` numbers the threads that arrive together, if that is not all of a warp's.
        """
        groups = threads >> 5 if groups is None else groups
        _, firsts, lanes = np.unique(groups, return_index=True, return_counts=True)
        warps = threads[firsts] >> 5
        clocks, rows, own = self.known[warps], np.arange(len(warps)), warps % self.warps
        clocks[rows, self.part + own] = self.now
        for first in (0, self.over):
            clocks[rows[lanes == 32], first + own[lanes == 32]] = self.now
        if relaxed:
            for data in (slice(self.over), slice(self.part, self.phases)):
                clocks[:, data] = self.fenced[warps, data]
        self.stamp(self.released, threads[:0] if relaxed else threads)
        return warps, clocks

    def release(self, threads):
        """A fence, whose clock later relaxed arrivals pass on."""
        warps, clocks = self.offer(threads)
        self.fenced[warps] = clocks

    def acquire(self, warps, clocks):
        self.known[warps] = np.maximum(self.known[warps], clocks)

    def follows(self, threads, warps, lanes, times, first=0):
        """Whether `threads` come after what lanes of `warps` did. For reads, `first` is `over`."""
        own, column, others = threads >> 5, warps % self.warps, 32 * warps + lanes % 32
        alone, together = lanes < 32, lanes == TOGETHER
        ordered = (self.known[own, first + column] >= times) | alone & (others == threads)
        signalled = self.known[own, self.part + column] >= times
        covered = together | alone & (self.released[others] >= times)
        return ordered | together & (own == warps) | signalled & covered
