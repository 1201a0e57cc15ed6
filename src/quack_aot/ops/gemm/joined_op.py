"""`JoinedOp`: one launch of a kernel whose operands lie in several tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...core.joined import K_TILE
from ...core.rounding import ceil_div
from ...core.settings import print_autotuning
from ...dispatch.joined import Extent
from ...planning.gemm.joined import JoinedCall, Piece, choose, plan_joined
from ...planning.gemm.normalise import CheckedGemm, matrix, normalise
from ...planning.tensors import Layout
from ...runtime.chain import Steps
from ...runtime.launch import Arguments, Prepared, allocators, announce, device_at
from .checks import Options, request_of
from .op import GemmOp, options_in, run_step


def piece_name(operand: str, piece: int) -> str:
    """That of a piece's `A`, `B` or `B_up` among a call's arguments."""
    return f"{operand}{piece or ''}"


class JoinedOp:
    """It takes a `GemmOp`'s arguments, and further pieces whose shapes the caller has checked.

    A piece with an A of its own is added to all of the result. One without shares the first's, and
    its columns follow those of the piece before it.
    """

    def __init__(self, ordinary: GemmOp) -> None:
        self.ordinary = ordinary

    @property
    def scalars(self) -> Sequence[str]:
        return self.ordinary.scalars

    def try_run(self, steps: Steps, arguments: Arguments, **options: Any) -> Arguments | None:
        """The results; or None, with nothing run, if the call is one for separate GEMMs."""
        layouts = {name: steps.layout(x) for name, x in arguments.items() if isinstance(x, Tensor)}
        device = device_at(steps.place, "A")
        if device is None or any(0 in x.shape for x in layouts.values()):
            return None
        _, call = self.check(layouts, options)
        if choose(device.dispatcher, call, request_of(options, steps.invariant)) is None:
            return None
        return run_step(steps, self, arguments, **options)

    def prepare(self, layouts: dict[str, Layout], key: Any, invariant: bool) -> Prepared:
        options, device = options_in(key), device_at(layouts["A"].device, "A")
        (checked, call), request = self.check(layouts, options), request_of(options, invariant)
        choice = device and choose(device.dispatcher, call, request)
        assert device and choice, "`try_run` has seen to that"
        plan = plan_joined(device.dispatcher, call, request, choice)
        if print_autotuning():
            pieces = f"joined from {len(call.pieces)} pieces"
            announce(plan.problem, f"{choice.config} ({choice.reason}; {pieces})")
        prepared = Prepared(allocators=allocators(checked.allocated), problems=(plan.problem,))
        prepared.bind(device, plan.launches, plan.scratch_bytes, checked.signature.slots)
        return prepared

    def check(self, layouts: dict[str, Layout], options: Options) -> tuple[CheckedGemm, JoinedCall]:
        """The epilogue's tensors are checked as if the first B had all the columns."""
        extents, weights = extents_of(layouts), [x for x in ("B", "B_up") if x in layouts]
        columns = sum(x.columns for x in extents if not x.first_k) // len(weights)
        widened = layouts["B"]._replace(shape=(extents[0].k, columns))
        checked = self.ordinary.check(layouts | {"B": widened}, options)
        slots = checked.signature.slots
        matrices = {name: matrix(slots[name], x) for name, x in layouts.items()}
        pieces = [
            Piece(
                matrices.get(piece_name("A", i), matrices["A"]),
                [matrices[piece_name(x, i)].transposed() for x in weights],
                extent,
            )
            for i, extent in enumerate(extents)
        ]
        k = extents[-1].first_k + 8 * ceil_div(extents[-1].k, 8)  # as an aligned GEMM's would be
        return checked, JoinedCall(normalise(checked, may_transpose=False)._replace(k=k), pieces)


def extents_of(layouts: dict[str, Layout]) -> list[Extent]:
    extents: list[Extent] = []
    while b := layouts.get(piece_name("B", len(extents))):
        (k, columns), first_column, first_k = b.shape, 0, 0
        if extents and piece_name("A", len(extents)) in layouts:
            first_k = K_TILE * ceil_div(extents[-1].first_k + extents[-1].k, K_TILE)
        elif extents:
            first_column = extents[-1].first_column + extents[-1].columns
        extents.append(Extent(first_column, columns * (1 + ("B_up" in layouts)), first_k, k))
    return extents
