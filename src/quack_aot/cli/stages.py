"""The generator's stages, and `verify`, which runs in its workers."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..core.archs import ARCHS, DEFAULT_ARCH
from ..core.errors import QuackError
from ..core.gpu import Gpu
from ..core.pack import Pack
from ..core.progress import console
from ..generator.stages.folders import Folders
from ..generator.stages.turns import gpu_turn, gpu_uuid, local_ordinal
from . import options

if TYPE_CHECKING:
    from ..runtime.device import Device

BUILD, TABLES = Path("build"), Path("tables")
Build = Annotated[Path, typer.Option(help="The folder of cubins and candidates.")]
Tables = Annotated[Path, typer.Option(help="The folder of timings and tables.")]
Cold = Annotated[bool, typer.Option("--cold", help="Ignore cached cubins and timings.")]


def present_device(what: str) -> "Device":
    from ..runtime.device import get_device

    options.require_gpu(what)
    return get_device(local_ordinal())


def whole_turn() -> AbstractContextManager[None]:
    """No tuner runs a race on the GPU meanwhile."""
    say_once = functools.cache(lambda: console.print("waiting for a tuner that has the GPU"))
    return gpu_turn(gpu_uuid(local_ordinal()), say_once)


def target_gpu(folders: Folders, name: str | None, stage: str) -> Gpu:
    if name:
        return folders.find_gpu(name)
    gpu = present_device(f"{stage} without --gpu").gpu
    return next((x for x in folders.gpus() if x.slug == gpu.slug), gpu)


def space(arch: str = DEFAULT_ARCH, build: Build = BUILD) -> None:
    """List every kernel, and prune those that the hardware cannot hold."""
    from ..generator.stages.space import enumerate_space

    if arch not in ARCHS:
        raise ValueError(f"--arch is {arch!r}; it takes {', '.join(ARCHS)}")
    enumerate_space(Folders(build, TABLES), arch)


def prune(
    gpu: options.GpuName = None,
    problems: Annotated[int, typer.Option(min=1, help="Problems to draw for each op.")] = 500,
    top_k: Annotated[float, typer.Option(help="Candidates a problem: a count or a share.")] = 40,
    seed: Annotated[int, typer.Option(min=0, help="Use a new one for each round.")] = 0,
    kernels: Annotated[int | None, typer.Option(min=1, help="About how many to compile.")] = None,
    baked: Annotated[bool, typer.Option("--baked", help="Only kernels of the tables.")] = False,
    only: Annotated[str, typer.Option(help="Only problems whose names match, as *gated*.")] = "*",
    build: Build = BUILD,
    tables: Tables = TABLES,
) -> None:
    """Draw problems, and keep each one's best candidates under the cost model."""
    from ..generator.stages.prune import prune

    folders = Folders(build, tables)
    prune(folders, target_gpu(folders, gpu, "prune"), problems, top_k, seed, kernels, baked, only)


def compile_(
    cold: Cold = False,
    twins: Annotated[bool, typer.Option("--twins", help="Also their fp16 twins.")] = False,
    build: Build = BUILD,
) -> None:
    """Compile the candidates into a pack."""
    from ..generator.stages.compile import compile_candidates

    compile_candidates(Folders(build, TABLES), cold, twins)


def measure(
    seconds: Annotated[float | None, typer.Option(min=0, help="Stop after this long.")] = None,
    long: Annotated[bool, typer.Option("--long", help="Slower races, which count more.")] = False,
    cold: Cold = False,
    build: Build = BUILD,
    tables: Tables = TABLES,
) -> None:
    """Check and time the candidates on GPU 0."""
    from ..generator.stages.measure import measure

    gpu = present_device("measure").gpu
    with whole_turn():
        faults = measure(Folders(build, tables), gpu, cold, seconds, long)
    if faults:
        raise QuackError(f"{len(faults)} kernels were wrong, hung or faulted; the rest were timed")


def select(
    gpu: options.GpuName = None,
    kernels: Annotated[int | None, typer.Option(min=1, help="The most kernels of an op.")] = None,
    op: Annotated[
        list[str] | None, typer.Option(help="Only this op: gemm, rows, grouped or scaled.")
    ] = None,
    shared: Annotated[bool, typer.Option("--shared", help="Only kernels of other tables.")] = False,
    estimate: Annotated[
        bool, typer.Option("--estimate", help="With no timings: from gpu.json and other cards.")
    ] = False,
    build: Build = BUILD,
    tables: Tables = TABLES,
) -> None:
    """Fit the cost model to the timings, choose the kernels to ship, and write the table."""
    from ..generator.stages.select import select

    folders = Folders(build, tables)
    select(folders, target_gpu(folders, gpu, "select"), kernels, shared, op or (), estimate)


def bake(cold: Cold = False, build: Build = BUILD, tables: Tables = TABLES) -> None:
    """Compile the tables' kernels into BUILD/packs, as building the wheel does."""
    from ..generator.stages.bake import bake

    bake(tables, Folders(build, tables).cubins, build / "packs", cold)


def verify(
    pack: Annotated[
        Path | None, typer.Option(help="A pack's folder. Default: the shipped.")
    ] = None,
    record: Annotated[
        Path | None, typer.Option(help="A folder of tables in which to record what passed.")
    ] = None,
    out: Annotated[
        Path, typer.Option(help="The pack that will say which opt-in kernels passed.")
    ] = Path("tuned"),
) -> None:
    """Run every baked kernel on its tile edges, on GPU 0."""
    from ..generator.stages import verify
    from ..generator.tuner.output import how_to_use, old_pack

    device = present_device("verify")
    opened = Pack(pack) if pack else device.pack
    count = len(verify.runnable(opened, device.gpu))
    if opts_in := any(x.is_opt_in for x in opened.kernels.values()):
        old_pack(out, opened.arch)  # a folder that is in the way is refused before the long run
    with whole_turn():
        faults = verify.verify(opened, device.gpu)
    for name, fault in faults.items():
        print(f"{name}: {fault}")
    if record:
        verify.record(Folders(BUILD, record), device.gpu, opened, faults)
    if opts_in:
        print(how_to_use(verify.opt_in(out, device.gpu, opened, faults)))
    if faults:
        raise QuackError(f"{len(faults)} of {count} kernels failed")
    print(f"all {count} kernels passed on {device.gpu.name}")


STAGES: dict[str, Callable[..., None]] = {
    "space": space,
    "prune": prune,
    "compile": compile_,
    "measure": measure,
    "select": select,
    "bake": bake,
}
