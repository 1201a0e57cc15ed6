"""What `explain` returns for any op, and the dispatcher that it asks."""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch

from ..core.config import GemmConfig
from ..core.errors import UnsupportedDeviceError
from ..core.problem import GemmProblem
from ..core.rows import RowConfig, RowProblem
from ..core.settings import pack_folders
from ..dispatch.dispatcher import Dispatcher
from ..packs.layers import open_packs, packs_in
from ..packs.pack import Pack, shipped_packs
from ..runtime.device import get_device

RUNNERS_UP = 4


@dataclass(frozen=True)
class Explanation:
    problem: GemmProblem | RowProblem
    gpu: str
    table: str
    """The GPU that the table is for."""
    config: GemmConfig | RowConfig | None
    """None when the result is empty, K is 0, or no tuned kernel runs."""
    reason: str
    predicted_us: float | None
    """The cost model's estimate for the op's main kernel, without any repacking."""
    runners_up: list[tuple[GemmConfig | RowConfig, float]]
    launches: list[str]
    split_k: int
    scratch_bytes: int
    pack: Path | None = None
    """The one whose table made the choice, or that holds a forced kernel."""
    objective: str = "time"
    """That of the cost model. Unless it is time, the predictions are scores scaled to times."""
    estimated: bool = False
    """The cost model has never seen this op timed on its table's GPU."""

    def __str__(self) -> str:
        borrowed = "" if self.table == self.gpu else f", with the table of {self.table}"
        lines = [f"{self.problem} on {self.gpu}{borrowed}"]
        rows = {
            "config": f"{self.config or 'none'} ({self.reason})",
            "pack": self.pack or "none",
            "predicted": "unknown" if self.predicted_us is None else f"{self.predicted_us:.1f} us",
            "launches": ", ".join(self.launches) or "none",
            "parts of K": self.split_k,
            "scratch": f"{self.scratch_bytes} bytes",
        }
        if self.estimated:
            rows["table"] = "estimated, not measured on this card; `quack-aot tune` measures one"
        if self.objective != "time":
            rows["objective"] = f"{self.objective}: predictions are its scores, scaled to times"
        if isinstance(self.problem, RowProblem):
            del rows["parts of K"]
        lines += [f"  {name:<11}{value}" for name, value in rows.items()]
        lines += [f"  {'runner-up':<11}{x} ({time_us:.1f} us)" for x, time_us in self.runners_up]
        return "\n".join(lines)


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 0:
            raise ValueError(f"{name} must be an int of 0 or more, got {size!r}")


def table_name(dispatcher: Dispatcher, folder: Path | None) -> str:
    """The GPU of that pack's table, or else of the last layer's."""
    tables = (x.table for x in dispatcher.layers if x.table and x.pack.folder == folder)
    table = next(tables, dispatcher.table)
    return table.gpu.name if table else "none"


def dispatcher_for(gpu: str | None) -> Dispatcher:
    if gpu is not None:
        return _named_dispatcher(gpu, pack_folders())
    if not torch.cuda.is_available():
        raise UnsupportedDeviceError('no CUDA GPU is visible; name one, as in gpu="h100"')
    return get_device(torch.cuda.current_device()).dispatcher


@functools.cache
def _named_dispatcher(name: str, folders: tuple[Path, ...]) -> Dispatcher:
    """For the first card of that name in any layer."""
    shipped = {arch: Pack(folder) for arch, folder in shipped_packs().items()}
    packs = [*(pack for folder in folders for pack in packs_in(folder)), *shipped.values()]
    known = {gpu.slug: gpu for pack in packs for gpu in pack.gpus.values() if gpu.arch in shipped}
    for gpu in known.values():
        if gpu.is_named(name):
            return Dispatcher(shipped[gpu.arch], gpu, open_packs(folders, gpu.arch))
    raise ValueError(f"gpu is {name!r}; there are tables for {', '.join(known) or 'none'}")
