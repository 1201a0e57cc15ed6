"""The list of ops. Packs, dispatch, the tuner and the checks all read it.

An op is a set of kernels that share a cost model. Its variants differ in what is compiled in.
"""

from typing import NamedTuple

from .messages import quoted
from .problem import GEMM_VARIANTS, GemmProblem, Variant
from .rows import ROW_VARIANTS, RowProblem, RowVariant

AnyVariant = Variant | RowVariant
Problem = GemmProblem | RowProblem


class Op(NamedTuple):
    name: str
    """It starts the names of its kernels and problems."""
    revision: int
    """Raise it when the planner or the cost model can no longer serve the kernels or tables of
    older packs. Those packs then leave the op to the next layer; see docs/formats.md."""
    variants: tuple[AnyVariant, ...]
    problem_type: type[GemmProblem] | type[RowProblem]
    families: tuple[str, ...] = ()
    """If not all architectures have it: the families of GEMM kernels that do."""


def gemm_op(name: str, revision: int, families: tuple[str, ...] = ()) -> Op:
    return Op(
        name, revision, tuple(x for x in GEMM_VARIANTS if x.op == name), GemmProblem, families
    )


OPS = {
    op.name: op
    for op in (
        gemm_op("gemm", 1),
        Op("rows", 1, ROW_VARIANTS, RowProblem),
        gemm_op("grouped", 1, ("persistent", "tmem")),
        gemm_op("scaled", 1, ("persistent",)),
        gemm_op("gather", 1, ("persistent", "tmem")),
        gemm_op("fp8", 1, ("persistent",)),
        gemm_op("w4", 1, ("split",)),
    )
}


def op_named(name: str) -> Op:
    """That of a kernel, a variant or a problem."""
    if (op := OPS.get(name.partition("_")[0])) is None:
        raise ValueError(f"{quoted(name)} belongs to no op; there are {', '.join(OPS)}")
    return op


def parse_problem(name: str) -> Problem:
    return op_named(name).problem_type.parse(name)
