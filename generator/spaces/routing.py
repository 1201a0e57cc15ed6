"""The routing kernels of a mixture of experts: their arguments and their specs.

`args.py` has the conventions, but these kernels take all their tensors' types at launch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from quack_aot.core.routing import NARROW_WIDTHS
from quack_aot.core.rows import UNIT

from .args import F32, I32, I64, Args, Ptr
from .spec import KernelSpec

SMEM_BYTES = 96 * 1024
"""Every card has so much. A launch asks only for what it needs."""
GROUP_SUM_LANES = 8
"""A block of `group_sums` takes only 128 bytes of a row, so one large group still fills a GPU."""


class TypedArgs(Args):
    """A matrix, under its name. A vector is a column."""

    address: Ptr
    row: I64
    col: I64
    type: I32  # a place in `ELEMENT_TYPES`


class OrderArgs(Args):
    counts: Ptr  # int32 (blocks, experts + 1), if there are several blocks
    per_k: I64
    k: I32
    choices: I32
    experts: I32
    bucket_bits: I32
    blocks: I32
    warps: I32  # those of a block that have a run of choices
    run: I32  # its length
    places: I32  # otherwise the launch only writes `counts`


class SumChoicesArgs(Args):
    per_pieces: I64
    pieces: I32  # so many warps share a token's columns
    token_count: I32
    k: I32
    y_rows: I32
    width: I32


class ChoiceGradientArgs(Args):
    per_k: I64
    k: I32
    choices: I32
    row_count: I32
    experts: I32
    width: I32  # or 0 with no bias
    wide: I32  # the rows of `dout` and `bias` are whole, aligned units


class GroupSumArgs(Args):
    per_pieces: I64
    pieces: I32  # so many blocks share a group's columns
    row_count: I32
    y_rows: I32
    width: I32


class ScoreArgs(Args):
    token_count: I32
    experts: I32
    k: I32
    scoring: I32  # a place in `SCORINGS`
    renormalise: I32
    scale: F32


class TopKArgs(ScoreArgs):
    warps: I32  # those of a block that have a token
    warp_bytes: I32  # the shared memory of each: its lanes' keys, then its choices
    lane_bytes: I32
    lane_keys: I32
    groups: I32  # 1 if all may be chosen from
    top_groups: I32
    group_size: I32
    group_lanes_log2: I32  # the lanes that share a group


@dataclass(frozen=True)
class RoutingGeometry:
    threads: int = 256
    batch: int = 8
    """How many rows, choices or logits a thread loads at once."""
    units: int = 1
    """How many units it takes of each such row."""
    unit: int = UNIT
    """The elements of a unit."""
    lanes: int = 32
    """The threads that share a piece of a row."""
    is_narrow: bool = False
    """One batch holds all of a token's logits."""


def specs(arch: str) -> Iterator[KernelSpec]:
    def spec(
        name: str,
        source: str,
        tensors: str,
        args: tuple[type[Args], ...],
        g: RoutingGeometry,
        blocks_per_sm: int,
        smem_bytes: int = 0,
        **metadata: Any,
    ) -> KernelSpec:
        module, function = source.split(".")
        params = [x for tensor in tensors.split() for x in TypedArgs.params(tensor)]
        if smem_bytes == SMEM_BYTES:
            metadata["sized_at_launch"] = True
        return KernelSpec(
            name=f"routing_{name}",
            arch=arch,
            module=f"experts.{module}",
            function=function,
            geometry=g,
            params=(*params, *(x for record in args for x in record.params())),
            threads=g.threads,
            smem_bytes=smem_bytes,
            blocks_per_sm=blocks_per_sm,
            metadata={"tensors": tensors.split(), "piece": g.lanes * g.units * g.unit, **metadata},
        )

    g, tensors = RoutingGeometry(threads=512, batch=4), "index weights offsets tokens scales rows"
    yield spec("order", "order.kernel", tensors, (OrderArgs,), g, 1, SMEM_BYTES)

    forms = {"wide": RoutingGeometry(batch=4, units=2), "general": RoutingGeometry(unit=1)}
    for form, g in forms.items():
        name, tensors = f"sum_choices_{form}", "y rows weights plus out"
        yield spec(name, "sums.sum_choices", tensors, (SumChoicesArgs,), g, 3)

    name, tensors = "choice_gradients", "row_sums rows dout bias index out"
    yield spec(name, f"sums.{name}", tensors, (ChoiceGradientArgs,), RoutingGeometry(), 4)

    for form, unit in {"wide": UNIT, "general": 1}.items():
        g = RoutingGeometry(unit=unit, lanes=GROUP_SUM_LANES)
        name, tensors, size = f"group_sums_{form}", "y offsets tokens scales out", 4 * g.unit
        yield spec(name, "sums.group_sums", tensors, (GroupSumArgs,), g, 3, size * g.threads)

    widths = {str(x): RoutingGeometry(128, x // 32, is_narrow=True) for x in NARROW_WIDTHS}
    for width, g in (widths | {"any": RoutingGeometry(128, 16)}).items():
        name, tensors, args = f"topk_{width}", "logits bias out index", (ScoreArgs, TopKArgs)
        blocks_per_sm = 10 if g.is_narrow else 5
        yield spec(name, "topk.forward", tensors, args, g, blocks_per_sm, SMEM_BYTES, batch=g.batch)

    g, tensors = RoutingGeometry(128, 4), "d_weights index logits out"
    yield spec("topk_backward", "topk.backward", tensors, (ScoreArgs,), g, 10)
