"""Verify: run every kernel of a pack on its tile edges. A hang or a fault costs only its kernel."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from quack_aot.core.errors import QuackError
from quack_aot.core.gpu import Gpu
from quack_aot.core.pack import Pack
from quack_aot.core.progress import track

from ..ops import op_of
from ..pool import Failure, Work, run_tasks
from ..spaces import support
from .folders import Folders
from .measure import open_device

KERNEL_LIMIT_S = 60


def check_kernel(task: tuple[Path, str], report: Callable[[Any], None]) -> str | None:
    pack, name = task
    open_device(pack)
    return op_of(name).first_fault(name)


def verify(
    pack: Pack, work: Work = check_kernel, limit_s: float = KERNEL_LIMIT_S
) -> dict[str, str]:
    """What went wrong, by kernel. The support kernels run as part of the others' cases."""
    helpers = support.recipes(pack.arch)
    tasks = [(pack.folder, name) for name in pack.kernels if name not in helpers]
    found = {}
    for (_, name), result in track(run_tasks(work, tasks, 1, limit_s), "verify", len(tasks)):
        if result is not None:
            found[name] = result.reason if isinstance(result, Failure) else result
    return found


def record(folders: Folders, gpu: Gpu, pack: Pack, found: dict[str, str]) -> None:
    """Write the hashes of the cubins that passed into the GPU's table."""
    if (table := folders.table(gpu)) is None:
        raise QuackError(f"{folders.tables} has no table for {gpu.name}")
    passed = {name: x.short_hash for name, x in pack.kernels.items() if name not in found}
    folders.save_table(replace(table, verified=passed))
