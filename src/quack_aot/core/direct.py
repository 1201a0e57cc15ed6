"""The direct kernels, which multiply without tensor cores: what each thread takes."""

from typing import NamedTuple

THREADS = 256


class DirectTile(NamedTuple):
    """A thread's share of the result."""

    tokens: int
    """Rows of the operand that has fewer."""
    rows: int
    """Of the other operand, the weight."""
    depth: int
    """The elements of each that it loads at once."""
    blocks_per_sm: int
    wide: str = ""
    """`k` or `rows`: it loads the weight by aligned vectors of 8 elements along that dimension."""

    def kernel(self, dtype: str) -> str:
        return f"direct_{self.tokens}x{self.rows}x{self.depth}{self.wide}_{dtype}"


DOT = DirectTile(tokens=1, rows=1, depth=8, blocks_per_sm=6)
VECTOR = DirectTile(tokens=1, rows=4, depth=4, blocks_per_sm=4)
MATRIX = DirectTile(tokens=4, rows=4, depth=4, blocks_per_sm=2)
TILES: tuple[DirectTile, ...] = (
    DOT,
    VECTOR,
    MATRIX,
    DirectTile(1, 4, 8, 2),
    DirectTile(1, 8, 4, 2),
)
TILES += (DirectTile(4, 4, 2, 3), DirectTile(4, 8, 2, 2), DirectTile(8, 4, 2, 2))
TILES += (DirectTile(1, 4, 8, 4, "k"), DirectTile(1, 8, 4, 4, "rows"))
TILES += (DirectTile(4, 4, 8, 2, "k"), DirectTile(4, 8, 4, 2, "rows"))
