"""Which kernels of a pack are sanitized: of each family, a few that have all its traits."""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from quack_aot.core.archs import STAND_INS
from quack_aot.core.joined import PREFIX as JOINED
from quack_aot.core.ops import OPS
from quack_aot.core.problem import parse_kernel_name
from quack_aot.core.rows import RowConfig, RowProblem, RowVariant
from quack_aot.core.untuned import untuned_family
from quack_aot.packs.pack import Pack

SUPPORT = "support"


class Member(NamedTuple):
    family: str
    size: int
    """A smaller kernel has smaller edge cases."""
    traits: set[Hashable]
    """What changes its code."""


def member(kernel: str) -> Member:
    if kernel.startswith(JOINED):
        return member(kernel.removeprefix(JOINED))._replace(family="joined")
    op = OPS.get(kernel.partition("_")[0])
    if op is None:
        return Member(untuned_family(kernel) or SUPPORT, 0, {kernel.replace("fp16", "bf16")})
    if op.problem_type is RowProblem:
        row, rest = RowVariant.split(kernel)
        config = RowConfig.parse(rest)
        family = "rows-backward" if row.kind.endswith("backward") else "rows"
        row_traits: set[Hashable] = {(row.kind, config.fits), row.dtype, (row.form, config.fits)}
        return Member(family, config.threads, row_traits)
    variant, x = parse_kernel_name(kernel)
    if variant.has_4bit_weight:
        family = variant.op
    elif variant.is_scaled:
        family = variant.operands.b.title.lower()
    elif variant.varlen:
        family = variant.op
    elif variant.epilogue and x.family in ("persistent", "split"):
        family = "fused"
    elif x.family == "persistent":
        family = "pingpong" if x.pingpong else "cooperative"
    else:
        family = str(x.family)
    code = x.family, x.pingpong, x.swap_ab, x.cluster_m, x.cluster_n, x.cluster_m * x.cluster_n
    tile, store = (x.tile_m > 64, x.tile_n >= 256), (variant.epilogue, x.is_persistent)
    traits = variant.form, variant.varlen, variant.dtype, variant.layout, store, *tile, *code
    return Member(family, math.prod(x.span), set(enumerate(traits)))


def covering(kernels: Iterable[str]) -> list[str]:
    """Takes the kernel with most new traits, the smallest of equals, until there are none."""
    members, chosen = {name: member(name) for name in kernels}, []
    while left := {name: x for name, x in members.items() if x.traits}:
        chosen.append(min(left, key=lambda x: (-len(left[x].traits), left[x].size, x)))
        seen = left[chosen[-1]].traits
        members = {name: x._replace(traits=x.traits - seen) for name, x in left.items()}
    return chosen


def families(pack: Pack) -> dict[str, list[str]]:
    """Of a stand-in's pack, only the families that Hopper's own lacks."""
    found: dict[str, list[str]] = {}
    for name in sorted(pack.kernels):
        found.setdefault(member(name).family, []).append(name)
    wanted = ("warp", "warpcp") if pack.arch in STAND_INS else found
    return {family: covering(x) for family, x in found.items() if family in wanted}
