"""What a user asked of the tuner, and what one run of it works with."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from quack_aot.core.errors import QuackError
from quack_aot.core.files import holding_folder, locked, remove_old_drafts
from quack_aot.core.gpu import Gpu
from quack_aot.core.settings import pack_folders
from quack_aot.dispatch.dispatcher import Dispatcher
from quack_aot.packs.layers import open_packs
from quack_aot.packs.pack import Pack, shipped_packs
from quack_aot.packs.table import Table
from quack_aot.workloads.workload import Workload

from ...spaces.ops import named_ops
from ...spaces.ops.problems import Chooser, turned
from ...toolchain.pool import Work
from ..runner.folders import Folders
from ..runner.gpu_work import CHECK, check_of, run_request
from ..runner.kernel_cache import KernelCache
from ..runner.output import old_pack
from ..runner.store import ResultsStore
from ..runner.turns import try_lock
from ..runner.worker_pool import WorkerPool
from ..runner.workers import STEP_LIMIT_S, GpuWorker
from .budget import Budget


@dataclass(frozen=True)
class TuneJob:
    """The command's options; its help describes them."""

    folders: Folders
    out: Path | None
    """With None, the table goes to `folders.tables`."""
    shapes: Sequence[str] = ()
    ops: Sequence[str] = ()
    objective: str = "time"
    cold: bool = False
    from_nothing: bool = False
    candidates: Path | None = None
    max_problems: int | None = None
    seed: int | None = None
    workload: Workload | None = None
    """The calls of `shapes`, by their names."""


class Machine(NamedTuple):
    gpu: Gpu
    uuid: str
    has_compiler: bool
    run_request: Work = run_request
    compile: Work | None = None
    limit_s: float = STEP_LIMIT_S


@contextlib.contextmanager
def scratch_folder(cache: Path) -> Iterator[Path]:
    """A run's own folder. It is locked in use, so that a later run can remove a stale one."""
    runs = cache / "tune" / "runs"
    with locked(runs / "lock"):
        for old in runs.glob("run-*"):
            with contextlib.suppress(OSError), contextlib.ExitStack() as end:
                end.callback(os.close, handle := os.open(old, os.O_RDONLY))
                if try_lock(handle):
                    shutil.rmtree(old, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(prefix="run-", dir=runs))
        try_lock(handle := os.open(folder, os.O_RDONLY))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(handle)


class Session:
    """Making one checks the job, and measures nothing."""

    def __init__(
        self,
        job: TuneJob,
        machine: Machine,
        budget: Budget,
        workers: Sequence[GpuWorker],
        scratch: Path,
    ) -> None:
        workload = job.workload or Workload(dict.fromkeys(job.shapes, 1), is_counted=False)
        self.workload = workload.renamed(lambda x: turned(x, machine.gpu.arch))
        self.job = replace(job, shapes=[*self.workload.calls])
        self.budget, self.scratch = budget, scratch
        self.activity, folders, arch = "starting", job.folders, machine.gpu.arch
        self.base = shipped = Pack(shipped_packs()[arch])
        self.ahead = packs_ahead(job.out, arch) if job.out else []
        offered = [Pack(job.candidates)] if job.candidates else []
        cubins = folders.cubins if machine.has_compiler else None
        self.kernel_cache = KernelCache(
            [shipped, *offered, *self.ahead], cubins, job.cold, machine.compile
        )
        if not job.out and (table := folders.table(machine.gpu)):
            self.base = self.draft("before", table)
        self.before = Dispatcher(self.base, machine.gpu, self.ahead)
        self.gpu, self.old_choice = self.before.gpu, Chooser(self.before)
        check_destination(job, self.gpu, self.ahead)
        for folder in (folders.cubins, folders.timings(self.gpu).folder):
            remove_old_drafts(folder)

        self.hidden: set[str] = set()
        """Kernels that only an earlier tuning chose, until this one asks for them."""
        if job.from_nothing and (offered or cubins):
            ops = named_ops(arch=arch).values()
            required = {x for op in ops for y in op.VARIANTS for x in op.required(y, arch)}
            self.hidden = set(self.kernel_cache.kernels).difference(
                required, *(x.kernels for x in offered)
            )
        self.store = ResultsStore(folders, self.gpu, self.kernel_cache, job.cold)
        self.hidden -= {
            x.kernel for measurement in self.store.measurements for x in measurement.entries()
        }
        self.pool = WorkerPool(workers, self.store, scratch)

    def draft(self, name: str, table: Table) -> Pack:
        """A pack of one table, for dispatch to choose from."""
        self.kernel_cache.fetch(names := table.named_kernels(), self.budget.end)
        if missing := sorted(names - set(self.kernel_cache.kernels)):
            raise QuackError(f"{missing[0]} is in the table, and not baked: run `pip install .`")
        return Pack(self.kernel_cache.write(self.scratch / name, names, [table]))

    def is_ready(self, kernel: str) -> bool:
        hindered = kernel in self.hidden or kernel in self.store.faults
        return kernel in self.kernel_cache.kernels and not hindered

    def may_compile(self, kernel: str) -> bool:
        hindered = kernel in self.kernel_cache.failed or kernel in self.store.faults
        return self.kernel_cache.cubins is not None and not hindered and not self.is_ready(kernel)

    def fetch(self, kernels: Sequence[str], until: float) -> None:
        self.kernel_cache.fetch(kernels, until)
        self.hidden.difference_update(kernels)

    def has_passed(self, kernel: str) -> bool:
        """Whether this very cubin got its edge cases right on this model of GPU."""
        if kernel not in self.kernel_cache.kernels or kernel in self.store.faults:
            return False
        known = any(
            x.has_verified(self.kernel_cache.kernels[kernel]) for x in self.before.own_tables
        )
        return known or bool(self.store.find(CHECK, *check_of(kernel)))

    def start_checks(self, kernels: Iterable[str]) -> None:
        """Queue the checks of those that have not passed, ahead of all other requests."""
        unchecked = [x for x in dict.fromkeys(kernels) if not self.has_passed(x)]
        self.pool.submit(CHECK, map(check_of, unchecked), first=True)

    def check(self, kernels: Iterable[str], until: float) -> None:
        if time.monotonic() < until:
            self.start_checks(kernels)
        self.pool.wait(until)
        self.pool.cancel()


def check_destination(job: TuneJob, gpu: Gpu, ahead: Sequence[Pack]) -> None:
    cards = [(job.folders.timings(gpu).folder, x) for x in job.folders.gpus()]
    if job.out:
        old = next((x for x in ahead if x.folder == job.out / gpu.arch), None)
        cards += [(job.out, x) for x in (old.gpus.values() if old else ())]
        table = old.table(gpu.slug) if old and gpu.slug in old.gpus else None
    else:
        table = job.folders.table(gpu)
    for folder, card in cards:
        if card.slug == gpu.slug and card.sms != gpu.sms:
            raise QuackError(
                f"{folder} is for an {card.name} with {card.sms} SMs, and this one has "
                f"{gpu.sms}: use another folder"
            )
    if table and table.objective != job.objective and (table.named_kernels() or table.functions):
        raise ValueError(
            f"the table in {job.out or job.folders.tables} was tuned for {table.objective}; "
            f"one for {job.objective} needs another --out"
        )
    job.folders.note_gpu(gpu)


def packs_ahead(out: Path, arch: str) -> list[Pack]:
    """The layers, with `out` first. QUACK_AOT_PACKS may name it before it exists."""
    own = out.resolve(), (out / arch).resolve()
    others = open_packs([x for x in pack_folders() if x.resolve() not in own], arch)
    with holding_folder(out / arch):  # which also shows that it can be written
        return [*filter(None, [old_pack(out, arch)]), *others]
