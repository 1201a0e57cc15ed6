"""Which kernels of a pack are sanitized: of each family, a few that have all its traits."""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ...core.archs import STAND_INS
from ...core.pack import Pack
from ...core.problem import FORMS, parse_kernel_name
from ...core.rows import RowConfig, RowGroup

SUPPORT = "support"


class Member(NamedTuple):
    family: str
    size: int
    """A smaller kernel has smaller edge cases."""
    traits: set[Hashable]
    """What changes its code."""


def member(kernel: str) -> Member:
    if kernel.startswith("rows_"):
        (kind, dtype, form), rest = RowGroup.split(kernel)
        row = RowConfig.parse(rest)
        family = "rows-backward" if kind.endswith("backward") else "rows"
        return Member(family, row.threads, {(kind, row.fits), dtype, (form, row.fits)})
    if not kernel.startswith(FORMS):
        return Member(SUPPORT, 0, {kernel.replace("fp16", "bf16")})
    group, x = parse_kernel_name(kernel)
    if group.form != "gemm":
        family = "fp8" if group.is_scaled else "grouped"
    elif group.epilogue and x.family in ("persistent", "split"):
        family = "fused"
    elif x.family == "persistent":
        family = "pingpong" if x.pingpong else "cooperative"
    else:
        family = str(x.family)
    code = x.family, x.pingpong, x.swap_ab, x.cluster_m, x.cluster_n, x.cluster_m * x.cluster_n
    tile, store = (x.tile_m > 64, x.tile_n >= 256), (group.epilogue, x.is_persistent)
    traits = group.form, group.cut, group.dtype, group.layout, store, *tile, *code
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
