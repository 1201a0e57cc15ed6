"""A warpgroup's asynchronous MMA, with its second operand in shared memory, or both.

Its reads are in flight until `wait_group`, but its accumulators are ready at once.
"""

import functools

import numpy as np

from . import arithmetic
from .instructions import gated
from .memory import SHARED_BASE, Violation, require
from .mma import accumulators, floats, matrices
from .operands import literal, pick
from .parse import Unsupported
from .tma import swizzled

RULES = []
rule = functools.partial(arithmetic.rule, rules=RULES)


@functools.lru_cache(1024)
def operand_layout(descriptor, span, rows, k_major):
    """The byte offsets in shared memory of `rows` x 16 elements, and the words that they fill.

    `span` is the swizzle's, which architectures encode differently.
    """
    start, leading, stride = (16 * (descriptor >> x & 0x3FFF) for x in (0, 16, 32))
    if not span or descriptor >> 49 & 7:
        raise Unsupported("a matrix descriptor with no swizzle, or with a base offset")
    row, k = np.ogrid[:rows, :16]
    if k_major:
        addresses = row // 8 * stride + row % 8 * span + 2 * k
    else:
        addresses = 2 * row // span * leading + 2 * row % span + k // 8 * stride + k % 8 * span
    offsets = swizzled(start + addresses, span) - SHARED_BASE
    return offsets, (offsets[:, ::2] if k_major else offsets[::2]).ravel() // 4


def operand(m, thread, descriptor, rows, k_major):
    """The elements' bits, and their words in the batch's memory."""
    offsets, words = operand_layout(descriptor, (0, 128, 64, 32)[descriptor >> 62], rows, k_major)
    if not 0 <= words.min() <= words.max() < m.shared.size // 4:
        raise Violation(thread, "shared access out of range")
    start = thread // m.order.threads * m.shared.pitch
    return m.shared.bytes[start:].view("u2")[offsets >> 1], words + start // 4


@rule(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?f16)\.(\2)")
@rule(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k32\.f32\.(e4m3|e5m2)\.(e4m3|e5m2)")
def multiply(c, operands, n, kind, other):
    n, (sums, *given), flags = int(n), operands[:4], list(map(literal, operands[4:]))
    flags += [0, 0] * kind.startswith("e")  # FP8 is always K-major
    fragments = c.vector(given[0], 4, "b32", c.source) if len(flags) == 3 else []
    if fragments:  # they have no descriptor, and cannot be transposed
        given[0], flags[2:2] = "0", [0]
    reads, writes = (c.vector(sums, n // 2, "f32", x) for x in (c.source, c.target))
    controls = list(map(c.source, given, ["u64", "u64", "pred"]))

    def step(m, mask):
        threads = m.active(mask).reshape(-1, 128)
        values = np.stack([pick(x(m), threads.ravel()).reshape(-1, 128) for x in controls], axis=2)
        require(values == values[:, :1], threads[:, 0], "a warpgroup's operands differ")
        totals = np.empty((len(reads), len(mask)), "f4")
        for total, read in zip(totals, reads, strict=True):
            total[:] = read(m)
        for first, (left, right, adds) in zip(threads[:, 0].tolist(), values[:, 0], strict=True):
            b, b_words = operand(m, first, int(right), n, not flags[3])
            warps = np.arange(first, first + 128, 32)[:, None]
            if fragments:
                held = matrices(m, fragments, np.arange(first, first + 128))
                a = held.reshape(4, 2, 16, 8).swapaxes(1, 2).reshape(64, 16)
            else:
                a, a_words = operand(m, first, int(left), 64, not flags[2])
                m.multiplies.add(first, m.shared.borrow(warps, a_words.reshape(4, -1)))
            m.multiplies.add(first, m.shared.borrow(warps, b_words))
            product = flags[0] * flags[1] * floats(a, kind) @ floats(b, other).T
            own = totals[:, first : first + 128]
            own[:] = accumulators(product.reshape(4, 16, n)) + (own if adds else 0)
        for write, total in zip(writes, totals, strict=True):
            write(m, m.everyone, total)

    return gated(step, 128)


@rule(r"wgmma\.commit_group\.sync\.aligned")
def commit(c, operands):
    return gated(lambda m, mask: m.multiplies.commit(mask), 128)


@rule(r"wgmma\.wait_group\.sync\.aligned")
def wait(c, operands):
    newest = literal(operands[0])
    return gated(lambda m, mask: m.multiplies.wait(mask, newest), 128)


@rule(r"wgmma\.fence\.sync\.aligned|setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32")
def converge(c, operands):
    return gated(lambda m, mask: None, 128)
