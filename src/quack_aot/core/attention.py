"""What the kernels and the planner agree on about attention of one new token a sequence."""

from typing import NamedTuple

TILE_KEYS = 16
"""A warp takes so many keys at once."""
MAX_TERMS = 8
"""The most warps of a block, blocks of a cluster, and parts of a head's keys."""
TERM_UNIT = 4
"""The elements of a head that one thread sums over those."""
MAX_HOST_INTEGER = 2**24
"""An integer that changes from call to call reaches a kernel as fp32, which is exact up to here."""
FAR = 2**30
"""A position beyond any cache, which leaves room for arithmetic in 32 bits."""
HIDING_BIAS = -65504.0
"""An additive mask hides a key with this or less. It is fp16's least."""


class AttentionOptions(NamedTuple):
    scale: float
    window: int | None = None
    """A token sees so many slots, its own among them."""
    softcap: float | None = None
    eps: float = 1e-6
    weight_offset: float = 0.0
    norm_over_heads: bool = False
    """q and k are each normed as one row, and their weights are as wide."""
    clip: float | None = None
    """The limit on the sizes of q, k and v, after the norms."""
    half_tables: bool = False
    """cos and sin have a column for each pair, not for each element."""


class HeadTile(NamedTuple):
    """What a block's registers hold: the query heads of one KV head, or some of them."""

    head_dim: int
    queries: int
    warps: int

    def kernel(self, dtype: str) -> str:
        return f"attention_d{self.head_dim}_q{self.queries}_{dtype}"

    @property
    def head_pitch(self) -> int:
        """In bytes of shared memory. With the gap, two heads' loads use different banks."""
        return 2 * self.head_dim + 64

    @property
    def term_pitch(self) -> int:
        """A term is a head's fp32 sums, then its greatest score and the sum of its weights."""
        return 4 * self.head_dim + 16

    @property
    def squares_start(self) -> int:
        """Shared memory holds the new token's heads, and then each warp's two sums of squares."""
        return (self.queries + 2) * self.head_pitch

    @property
    def barrier_start(self) -> int:
        return self.squares_start + 8 * MAX_TERMS

    @property
    def terms_start(self) -> int:
        return self.barrier_start + 16

    def smem_bytes(self, queries: int, cluster: int) -> int:
        """A query has a term for each warp; an owned one, also for the token and each block."""
        terms = queries * self.warps + -(-queries // cluster) * (cluster + 1)
        return self.terms_start + terms * self.term_pitch


HEAD_TILES = HeadTile(64, 16, 8), HeadTile(128, 8, 8), HeadTile(128, 16, 4), HeadTile(256, 8, 4)
