"""Planning a GEMM whose operands lie in several tensors.

It is planned as one ordinary GEMM, in which each piece's K is padded to whole k-tiles. The launch
then gets the pieces' parameters, which `generator/spaces/joined.py` defines.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ...core.joined import K_TILE, most_pieces, operand_names, piece_param
from ...core.problem import GemmProblem
from ...core.rounding import ceil_div
from ...dispatch.dispatcher import Choice, Dispatcher
from ...dispatch.joined import Extent, choose_joined, force_joined
from ..launch import UNUSED_MAP
from .call import GemmCall, Matrix, Request
from .epilogue import Values, epilogue_values
from .kernel_launch import operand_map
from .operands import Operand, Scratch, orient, repack
from .plan import GemmPlan, plan_product, problem_of

NEVER = 2**31 - 1
"""The first k-tile of a piece that is absent."""


class Piece(NamedTuple):
    """Its operands have K as their columns, as those of a `GemmCall` do."""

    a: Matrix
    weights: Sequence[Matrix]
    """B; or the gate's weight and up's, each with half of the columns."""
    extent: Extent


class JoinedCall(NamedTuple):
    whole: GemmCall
    """Its own operands are not read."""
    pieces: Sequence[Piece]
    """First those that lie side by side at the start of K, and then those that follow along it."""

    def operands(self) -> list[list[Operand]]:
        """Each piece's A and weights. One that lies otherwise than the kernel's will be copied."""
        whole, first = self.whole, self.pieces[0]
        k_major = whole.epilogue.layout == "nt"
        if not whole.is_fused:
            k_major = orient(first.weights[0], first.extent.columns, first.extent.k).k_major
        return [
            [
                orient(x.a, whole.m, x.extent.k, True),
                *(
                    orient(weight, x.extent.columns // len(x.weights), x.extent.k, k_major)
                    for weight in x.weights
                ),
            ]
            for x in self.pieces
        ]

    def problem(self) -> GemmProblem:
        return problem_of(self.whole, self.operands()[0], epilogue_values(self.whole))


def choose(dispatcher: Dispatcher, call: JoinedCall, request: Request) -> Choice | None:
    """None if the call is better made as separate GEMMs."""
    extents = tuple(x.extent for x in call.pieces)
    if request.config:
        choice = force_joined(dispatcher, call.problem(), extents, request.config)
        if request.invariant and not choice.config.sums_in_order:
            raise ValueError(f"config {choice.config} splits K, which batch_invariant() forbids")
        return choice
    return choose_joined(dispatcher, call.problem(), extents, request.invariant)


def plan_joined(
    dispatcher: Dispatcher, call: JoinedCall, request: Request, choice: Choice
) -> GemmPlan:
    whole, problem, scratch, given = call.whole, call.problem(), Scratch(), call.operands()
    distinct = list(dict.fromkeys(x for own in given for x in own))
    readable, copies = repack(dispatcher.pack.kernels["repack"], distinct, 1, False, scratch)
    operands = [[readable[distinct.index(x)] for x in own] for own in given]

    # A box is shortened for an operand of few rows, and all pieces must fill a stage alike. So
    # weights that lie side by side count as one of all their rows.
    a, *weights = operands[0]
    rows = whole.n // len(weights)
    spanning = [a, *(x._replace(outer=rows) if x.k_major else x for x in weights)]
    values = epilogue_values(whole)
    launches, parts = plan_product(dispatcher, choice, whole, request, spanning, values, scratch)

    names, pieces = operand_names(problem.variant), Values()
    for i in range(most_pieces(problem.variant)):
        own = dict.fromkeys(names, UNUSED_MAP) | place_values(None)
        if i < len(operands):
            extent = call.pieces[i].extent
            maps = piece_maps(choice, operands[i], extent.columns == whole.n)
            own = dict(zip(names, maps, strict=True)) | place_values(extent)
        pieces |= {piece_param(i, field): value for field, value in own.items()}
    for launch in launches:
        if launch.kernel == choice.kernel.name:
            launch.values.update(pieces)
    return GemmPlan(problem, choice, copies + launches, scratch.size_bytes, parts)


def piece_maps(choice: Choice, operands: list[Operand], spans_n: bool) -> list[bytes]:
    config, metadata, (a, *weights) = choice.config, choice.kernel.metadata, operands
    maps = [operand_map(a, 1, metadata["a_box"], config.tile_m)]
    maps += [operand_map(x, 1, metadata["b_box"], config.tile_n * spans_n) for x in weights]
    return [tensor_map for tensor_map, _ in maps]


def place_values(extent: Extent | None) -> Values:
    if extent is None:
        return {"first_k_tile": NEVER, "end_k_tile": NEVER, "first_row": 0}
    return {
        "first_k_tile": extent.first_k // K_TILE,
        "end_k_tile": ceil_div(extent.first_k + extent.k, K_TILE),
        "first_row": extent.first_column,
    }
