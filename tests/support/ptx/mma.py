"""A warp's matrix instructions.

They work on 8 x 8 matrices of 16-bit elements, one to a register, of which lane l holds row l // 4
and the two columns from 2 * (l % 4). Accumulators lie alike, but take a register an element.
"""

import functools

import numpy as np

from . import arithmetic
from .instructions import gated
from .operands import pick, spread

RULES = []
rule = functools.partial(arithmetic.rule, rules=RULES)
MATRICES = r"\.sync\.aligned(?=.*\.m8n8)(?=.*\.x([124]))(?:\.m8n8|\.x[124]|(\.trans))+"
MATRICES += r"\.shared(?:::cta)?\.b16"


_EXPONENT, _FRACTION = np.divmod(np.arange(127), 8)
_MAGNITUDES = (np.minimum(_EXPONENT, 1) + _FRACTION / 8) * 2.0 ** (np.maximum(_EXPONENT, 1) - 7)
E4M3 = np.array([*_MAGNITUDES, np.nan, *-_MAGNITUDES, np.nan], "f4")


def floats(bits, kind):
    """From 16-bit words, each of which holds two FP8 elements."""
    if kind in ("e4m3", "e5m2"):
        pairs = np.ascontiguousarray(bits).view("u1")
        return E4M3[pairs] if kind == "e4m3" else floats(pairs.astype("u2") << 8, "f16")
    return bits.view("f2").astype("f4") if kind == "f16" else (bits.astype("u4") << 16).view("f4")


def matrices(m, reads, threads):
    """As (warp, register, row, column)."""
    words = np.stack([pick(read(m), threads).reshape(-1, 32) for read in reads], axis=1)
    return words.view("u2").reshape(-1, len(reads), 8, 8)


def accumulators(product):
    """From (warp, 16, N) to a row for each register and a column for each thread."""
    tiles = product.reshape(len(product), 2, 8, -1, 4, 2)
    return tiles.transpose(3, 1, 5, 0, 2, 4).reshape(-1, 32 * len(product))


def row_owners(threads, count):
    """The lanes that give the addresses of the rows."""
    return threads.reshape(-1, 32)[:, : 8 * int(count)].ravel()


@rule(rf"ldmatrix{MATRICES}")
def load(c, operands, count, transposed):
    writes = c.vector(operands[0], count, "b32", c.target)
    addresses = c.address(operands[1], "shared")

    def step(m, mask):
        threads = m.active(mask)
        owners = row_owners(threads, count)
        rows = m.shared.load(owners, addresses(m, owners), 16, together=True)
        loaded = rows.view("u2").reshape(-1, len(writes), 8, 8)
        loaded = loaded.transpose((1, 0, 3, 2) if transposed else (1, 0, 2, 3))
        words = np.ascontiguousarray(loaded).view("u4").reshape(len(writes), -1)
        spread(m, mask, writes, words)

    return gated(step)


@rule(rf"stmatrix{MATRICES}")
def store(c, operands, count, transposed):
    addresses = c.address(operands[0], "shared")
    reads = c.vector(operands[1], count, "b32", c.source)

    def step(m, mask):
        threads = m.active(mask)
        owners, given = row_owners(threads, count), matrices(m, reads, threads)
        rows = np.ascontiguousarray(given.swapaxes(2, 3) if transposed else given)
        m.shared.store(owners, addresses(m, owners), rows.view("u1").reshape(-1, 16))

    return gated(step)


@rule(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.\1\.f32")
def multiply(c, operands, kind):
    writes = c.vector(operands[0], 4, "f32", c.target)
    factors = c.vector(operands[1], 4, "b32", c.source) + c.vector(operands[2], 2, "b32", c.source)
    addends = c.vector(operands[3], 4, "f32", c.source)

    def step(m, mask):
        threads = m.active(mask)
        both = floats(matrices(m, factors, threads), kind)
        a = both[:, :4].reshape(-1, 2, 16, 8).swapaxes(1, 2).reshape(-1, 16, 16)
        b = both[:, 4:].swapaxes(2, 3).reshape(-1, 16, 8)
        sums = np.stack([pick(read(m), threads) for read in addends])
        spread(m, mask, writes, accumulators(a @ b) + sums)

    return gated(step)
