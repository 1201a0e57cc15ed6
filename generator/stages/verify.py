"""Verify: run every kernel of a pack on its tile edges. A hang or a fault costs only its kernel."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from quack_aot.core.errors import QuackError
from quack_aot.core.gpu import Gpu
from quack_aot.core.pack import Pack
from quack_aot.core.progress import track
from quack_aot.core.table import Table

from ..ops import op_of
from ..pool import Failure, Work, run_tasks
from ..spaces import support
from ..tuner.output import update_pack
from ..tuner.stock import Stock
from .folders import Folders
from .measure import open_device

KERNEL_LIMIT_S = 60


def check_kernel(task: tuple[Path, str], report: Callable[[Any], None]) -> str | None:
    pack, name = task
    open_device(pack)
    report(name)
    return op_of(name).first_fault(name)


def runnable(pack: Pack, gpu: Gpu) -> list[str]:
    return [name for name, kernel in pack.kernels.items() if gpu.holds(kernel)]


def verify(
    pack: Pack, gpu: Gpu, work: Work = check_kernel, limit_s: float = KERNEL_LIMIT_S
) -> dict[str, str]:
    """What went wrong, by kernel. The support kernels run as part of the others' cases."""
    helpers = support.recipes(pack.arch)
    tasks = [(pack.folder, name) for name in runnable(pack, gpu) if name not in helpers]
    found = {}
    for (_, name), result in track(run_tasks(work, tasks, 1, limit_s), "verify", len(tasks)):
        if result is not None:
            found[name] = result.reason if isinstance(result, Failure) else result
    return found


def passed(pack: Pack, gpu: Gpu, found: dict[str, str]) -> dict[str, str]:
    return {x: pack.kernels[x].short_hash for x in runnable(pack, gpu) if x not in found}


def record(folders: Folders, gpu: Gpu, pack: Pack, found: dict[str, str]) -> None:
    """Write the hashes of the cubins that passed into the GPU's table."""
    if (table := folders.table(gpu)) is None:
        raise QuackError(f"{folders.tables} has no table for {gpu.name}")
    folders.save_table(replace(table, verified=passed(pack, gpu, found)))


def opt_in(out: Path, gpu: Gpu, pack: Pack, found: dict[str, str]) -> Path:
    """Say in a user's pack which opt-in kernels passed. One that failed loses its place there."""
    good = {x: y for x, y in passed(pack, gpu, found).items() if pack.kernels[x].is_opt_in}

    def change(old: Table) -> Table:
        kept = {x: y for x, y in old.verified.items() if x not in found}
        return replace(old, verified=kept | good)

    return update_pack(out, gpu, Stock([pack], None), change)
