"""Attention over some of a head's keys, and how such terms are summed.

In memory a term is a head's fp32 sums, then its greatest score, and the total of its weights.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64

from quack_aot.core.attention import MAX_TERMS, TERM_UNIT

from ...spaces.attention import ResultArgs
from ..common import floats, ptx
from ..common.flow import least, select, when
from .elements import packed


class Term(NamedTuple):
    """A key's weight is exp(score - greatest)."""

    greatest: Float32
    total: Float32
    sums: Sequence[Float32]
    """Of the weights times the values, for a thread's elements."""


def merged(terms: Sequence[Term]) -> Term:
    """In the order given."""
    greatest = floats.fold([Float32(floats.LOWEST), *(x.greatest for x in terms)], floats.maximum)
    scales = [floats.exp(x.greatest - greatest) for x in terms]

    def weighted(values: Sequence[Float32]) -> Float32:
        return floats.fold([x * scale for x, scale in zip(values, scales, strict=True)])

    sums = [weighted(x) for x in zip(*(term.sums for term in terms), strict=True)]
    return Term(greatest, weighted([x.total for x in terms]), sums)


def stores(address: Any, width: Any, column: Int32, term: Term) -> Iterator[tuple[Any, Any, Any]]:
    """Where, what and whether. The thread with the first column also has the statistics."""
    for i in range(0, len(term.sums), TERM_UNIT):
        yield address + 4 * (column + i), term.sums[i : i + TERM_UNIT], True
    yield address + 4 * width, [term.greatest, term.total], column == 0


def write_term(space: str, address: Any, width: Any, column: Int32, term: Term) -> None:
    for place, values, wanted in stores(address, width, column, term):
        ptx.store(f"st.{space}.f32", place, values, wanted)


def send_term(address: Int32, width: int, column: Int32, term: Term, barrier: Int32) -> None:
    """To a block of the cluster, whose mbarrier counts the bytes."""
    for place, values, wanted in stores(address, width, column, term):
        vector = ", ".join(f"${2 + i}" for i in range(len(values)))
        opcode = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v{len(values)}.f32"
        with when(wanted):
            ptx.asm(f"{opcode} [$0], {{{vector}}}, [$1];", place, barrier, *values)


def read_terms(space: str, first: Any, width: Any, column: Int32, count: Any) -> list[Term]:
    """`count` neighbours. Past a count that is not a constant, the last repeats with no weight."""
    opcode, terms, is_constant = f"ld.{space}.f32", [], isinstance(count, int)
    for i in range(count if is_constant else MAX_TERMS):
        address = first + (i if is_constant else least(count - 1, i)) * (4 * width + 16)
        greatest, total = ptx.load(opcode, address + 4 * width, Float32, 2)
        sums = ptx.load(opcode, address + 4 * column, Float32, TERM_UNIT)
        terms.append(Term(select(count > i, greatest, float("-inf")), total, sums))
    return terms


def partial_at(args: ResultArgs, row: Int32, part: Any) -> Int64:
    return ptx.offset(args.partials, row * args.parts + part, 4 * args.head_dim + 16)


def write_result(dtype: str, args: ResultArgs, row: Int32, column: Int32, term: Term) -> None:
    """A head that saw no key gets zeros."""
    scale = select(term.total == 0, Float32(0), floats.reciprocal(term.total))
    address = ptx.offset(args.out, row * args.head_dim + column, 2)
    ptx.store("st.global.b32", address, packed(dtype, [scale * x for x in term.sums]))
