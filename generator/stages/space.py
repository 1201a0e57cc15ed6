"""Space: list every kernel, and for those that the hardware cannot hold, why."""

from collections import Counter

from quack_aot.core.progress import console, track

from ..ops import OPS, op_of
from ..spaces.recipe import Pruned
from .folders import Folders


def enumerate_space(folders: Folders, arch: str) -> None:
    reasons: dict[str, str | None] = {}
    for name in track([x for op in OPS.values() for x in op.kernels(arch)], "space"):
        try:
            op_of(name).recipe(name, arch)
            reasons[name] = None
        except Pruned as reason:
            reasons[name] = str(reason)
    folders.save("space", reasons)
    limits = Counter(reason.partition(":")[0] for reason in reasons.values() if reason)
    console.print(f"{len(reasons)} kernels for {arch}; {len(reasons) - limits.total()} fit")
    for limit, count in limits.most_common():
        console.print(f"  {count} pruned by {limit}")
