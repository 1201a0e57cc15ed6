"""How DTensor may share each operator's work out. Importing this module registers the rules.

A rule lists the splits that one dimension of a mesh may take. DTensor combines them over the mesh,
and redistributes the inputs to the cheapest. A split names the placement of each tensor that is not
replicated; replicating them all is always allowed.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
from torch.distributed.tensor.experimental import register_sharding

from ..core.epilogue import Kind
from ..core.epilogues import LINEAR
from .experts import router
from .gemm.activated import ACT, COLVEC_DACT, DACT
from .gemm.checks import epilogue_for
from .gemm.normed import NORM_ACT, RMS
from .gemm.op import GemmOp
from .gemm.plain import GEMM
from .rows import norm, softmax

Given = dict[str, Any]
"""A call's arguments by name. A tensor is a `DTensorSpec`."""
Split = dict[str, Placement]
Outputs = dict[str, bool]
"""Their names in order, and whether each is wanted. One that is not is empty, and replicated."""


def register(
    overload: Any, splits: Callable[[Given], Iterator[Split]], outputs: Callable[[Given], Outputs]
) -> None:
    def rule(*arguments: Any) -> list[tuple[list[Placement], list[Placement]]]:
        given = dict(zip((x.name for x in overload._schema.arguments), arguments, strict=False))
        tensors = [name for name, x in given.items() if isinstance(x, DTensorSpec)]
        wanted = outputs(given)
        return [
            (
                [split.get(name, Replicate()) if wanted[name] else Replicate() for name in wanted],
                [split.get(name, Replicate()) for name in tensors],
            )
            for split in ({}, *splits(given))
        ]

    register_sharding(overload)(rule)
    # DTensor keeps each answer, with its dtypes, by default under only the arguments from the
    # first int on. Ours depend on all of them.
    known = DTensor._op_dispatcher.sharding_propagator.op_to_schema_info
    known[overload] = RuntimeSchemaInfo(static_argnum=0, needs_pytree=True)


def gemm_outputs(op: GemmOp, given: Given) -> Outputs:
    return {x.name: not x.optional or given[x.store_option] for x in op.outputs}


def gemm_splits(op: GemmOp, given: Given) -> Iterator[Split]:
    """Along M, N, K and the batch. Each follows from the kinds of the epilogue's tensors."""
    epilogue = epilogue_for(op.epilogues, {"activation": given.get("activation")})
    A, B = given["A"], given["B"]
    rank = max(A.ndim, B.ndim)
    kinds = {x.name: x.kind for x in epilogue.slots if x.kind is not Kind.SCALAR}
    ranks = {x.name: rank - (x.kind is not Kind.TILE) for x in epilogue.outputs}
    ranks |= {name: x.ndim for name, x in given.items() if isinstance(x, DTensorSpec)}

    def along(**from_end: int) -> Split:
        return {name: Shard(ranks[name] - x) for name, x in from_end.items() if name in ranks}

    def of_kind(kind: Kind, from_end: int) -> dict[str, int]:
        return {name: from_end for name in kinds if kinds[name] is kind}

    yield along(A=2, **of_kind(Kind.TILE, 2), **of_kind(Kind.COLUMN_VECTOR, 1))
    # Where the tiles' widths differ, only even shares keep each gate with its up.
    columns = B.shape[-1] // (2 if epilogue.gated_weight and given.get("B_up") is None else 1)
    is_even = all(x.width == 1 for x in epilogue.slots) or columns % A.mesh.size() == 0
    if is_even and not (epilogue.reductions or given.get("concat_layout")):
        yield along(B=1, B_up=1, **of_kind(Kind.TILE, 1), **of_kind(Kind.ROW_VECTOR, 1))
    if epilogue is LINEAR:  # DTensor divides a replicated addend among the ranks
        yield along(A=1, B=2) | dict.fromkeys(kinds, Partial())
    if rank == 3:
        vectors = of_kind(Kind.ROW_VECTOR, 2) | of_kind(Kind.COLUMN_VECTOR, 2)
        batched = {"A": 3, "B": 3, "B_up": 3, **of_kind(Kind.TILE, 3), **vectors}
        yield {name: Shard(0) for name, x in batched.items() if ranks.get(name) == x}


def row_splits(rows: tuple[str, ...], sums: tuple[str, ...], given: Given) -> Iterator[Split]:
    """Along each dimension that neither the op nor its weight spans. `sums` are over the rows."""
    weight = given.get("weight")
    for dim in range(given[rows[0]].ndim - (1 if weight is None else weight.ndim)):
        yield {**dict.fromkeys(rows, Shard(dim)), **dict.fromkeys(sums, Partial())}


def norm_outputs(given: Given) -> Outputs:
    return {"out": True, "s": given["sum_dtype"] is not None, "statistics": given["saves"]}


def norm_gradients(given: Given) -> Outputs:
    names = "dx", "d_residual", "d_weight", "d_bias"
    return {name: given[f"{name}_dtype"] is not None for name in names}


def register_rows(
    operator: Any,
    rows: tuple[str, ...],
    sums: tuple[str, ...] = (),
    outputs: Callable[[Given], Outputs] = lambda _: {"out": True},
) -> None:
    register(operator.overload, functools.partial(row_splits, rows, sums), outputs)


for op in (x.op for x in (GEMM, ACT, DACT, COLVEC_DACT, RMS, NORM_ACT)):
    register(
        getattr(torch.ops.quack_aot, op.name).default,
        functools.partial(gemm_splits, op),
        functools.partial(gemm_outputs, op),
    )
register_rows(norm.OPERATOR, ("x", "residual", "out", "s", "statistics"), (), norm_outputs)
register_rows(
    norm.BACKWARD_OPERATOR,
    ("s", "dy", "d_sum", "statistics", "dx", "d_residual"),
    ("d_weight", "d_bias"),
    norm_gradients,
)
register_rows(
    router.OPERATOR, ("logits", "out", "index"), (), lambda _: {"out": True, "index": True}
)
register_rows(router.BACKWARD_OPERATOR, ("d_weights", "index", "logits", "out"))
register_rows(softmax.OPERATOR, ("x", "out"))
register_rows(softmax.BACKWARD_OPERATOR, ("y", "dy", "out"))
