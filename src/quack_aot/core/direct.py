"""The direct kernels, which multiply without tensor cores: what each thread takes."""

from typing import NamedTuple

THREADS = 256
ROWS = 4
"""Of the weight, which is the operand with more of them."""
FEW_TOKENS = 4


class DirectTile(NamedTuple):
    """A thread's share of the result."""

    tokens: int
    """Rows of the other operand."""
    by_vectors: bool
    """It loads the weight by aligned vectors along K, and not by single elements."""

    @property
    def depth(self) -> int:
        """The elements of each row that it loads at once."""
        return 8 if self.by_vectors else 4

    @property
    def blocks_per_sm(self) -> int:
        return 4 if self.tokens == 1 else 2

    def kernel(self, dtype: str) -> str:
        return f"direct_{self.tokens}x{ROWS}x{self.depth}_{dtype}"


TILES = [DirectTile(x, by_vectors) for x in (1, FEW_TOKENS) for by_vectors in (False, True)]
