"""The generator's stages, and `verify`, which runs in its workers."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from quack_aot.generator.tuning.runner.folders import Folders
from quack_aot.generator.tuning.runner.turns import gpu_turn, gpu_uuid, local_ordinal

from ..core.archs import ARCHS, DEFAULT_ARCH
from ..core.errors import QuackError
from ..core.gpu import Gpu
from ..core.ops import OPS
from ..core.progress import console
from ..packs.pack import Pack
from . import options

if TYPE_CHECKING:
    from ..runtime.device import Device

FITS = 3
BUILD, TABLES = Path("build"), Path("tables")
Build = Annotated[Path, typer.Option(help="The folder of cubins and candidates.")]
Tables = Annotated[Path, typer.Option(help="The folder of timings and tables.")]
Cold = Annotated[bool, typer.Option("--cold", help="Ignore cached cubins and timings.")]


def present_device(what: str) -> "Device":
    from ..runtime.device import get_device

    options.require_gpu(what)
    return get_device(local_ordinal())


def whole_turn() -> AbstractContextManager[None]:
    """No tuner runs a measurement on the GPU meanwhile."""
    say_once = functools.cache(lambda: console.print("waiting for a tuner that has the GPU"))
    return gpu_turn(gpu_uuid(local_ordinal()), say_once)


def target_gpu(folders: Folders, name: str | None, stage: str) -> Gpu:
    if name:
        return folders.find_gpu(name)
    gpu = present_device(f"{stage} without --gpu").gpu
    return next((x for x in folders.gpus() if x.slug == gpu.slug), gpu)


def space(arch: str = DEFAULT_ARCH, build: Build = BUILD) -> None:
    """List every kernel, and prune those that the hardware cannot hold."""
    from quack_aot.generator.tuning.stages.space import enumerate_space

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
    anywhere: Annotated[
        bool, typer.Option("--anywhere", help="Draw plain GEMMs of every size, layout and batch.")
    ] = False,
    build: Build = BUILD,
    tables: Tables = TABLES,
) -> None:
    """Draw problems, and keep each one's best candidates under the cost model."""
    from quack_aot.generator.tuning.stages.prune import prune

    folders = Folders(build, tables)
    card = target_gpu(folders, gpu, "prune")
    prune(folders, card, problems, top_k, seed, kernels, baked, only, anywhere)


def compile_(
    cold: Cold = False,
    twins: Annotated[bool, typer.Option("--twins", help="Also their fp16 twins.")] = False,
    build: Build = BUILD,
) -> None:
    """Compile the candidates into a pack."""
    from quack_aot.generator.tuning.stages.compile import compile_candidates

    compile_candidates(Folders(build, TABLES), cold, twins)


def measure(
    seconds: Annotated[float | None, typer.Option(min=0, help="Stop after this long.")] = None,
    long: Annotated[
        bool, typer.Option("--long", help="Slower measurements, which count more.")
    ] = False,
    sustained: Annotated[
        bool, typer.Option("--sustained", help="As --long, at the power limit. For large GEMMs.")
    ] = False,
    hunt: Annotated[
        bool, typer.Option("--hunt", help="Seek GEMMs on which the installed table does badly.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, help="That of a hunt.")] = 0,
    cold: Cold = False,
    build: Build = BUILD,
    tables: Tables = TABLES,
) -> None:
    """Check and time the candidates on GPU 0."""
    from quack_aot.generator.tuning.runner.gpu_work import LONG, SHORT, SUSTAINED
    from quack_aot.generator.tuning.stages import measure

    effort = SUSTAINED if sustained else LONG if long else SHORT
    if (hunt and (not seconds or cold)) or (seed and not hunt):
        raise ValueError("--hunt needs --seconds, and takes --seed but not --cold")
    device, folders = present_device("measure"), Folders(build, tables)
    with whole_turn():
        if hunt and seconds:
            faults = measure.hunt(folders, device.gpu, device.pack, seconds, seed, effort)
        else:
            faults = measure.measure(folders, device.gpu, cold, seconds, effort)
    if faults:
        raise QuackError(f"{len(faults)} kernels were wrong, hung or faulted; the rest were timed")


def select(
    gpu: options.GpuName = None,
    kernels: Annotated[
        int | None, typer.Option(min=1, help="The most kernels of an op, unless it requires more.")
    ] = None,
    op: Annotated[list[str] | None, typer.Option(help=f"Only this op: {', '.join(OPS)}.")] = None,
    shared: Annotated[bool, typer.Option("--shared", help="Only kernels of other tables.")] = False,
    estimate: Annotated[
        bool, typer.Option("--estimate", help="With no timings: from gpu.json and other cards.")
    ] = False,
    baked: Annotated[
        bool, typer.Option("--baked", help="Only kernels of this and other tables.")
    ] = False,
    candidates: Annotated[
        Path | None, typer.Option(help="With --baked: a pack whose kernels may be chosen too.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31, help="That of the first fit.")] = 0,
    fits: Annotated[
        int, typer.Option(min=1, help="Seeds to try; held-out timings pick one.")
    ] = FITS,
    speedups: Annotated[
        bool, typer.Option(help="Record PyTorch's time over ours, which `patch` follows.")
    ] = True,
    check: Annotated[
        bool, typer.Option("--check", help="Rebuild the table from its record, and only compare.")
    ] = False,
    build: Build = BUILD,
    tables: Tables = TABLES,
) -> None:
    """Fit the cost model to the timings, choose the kernels to ship, and write the table."""
    from quack_aot.generator.tuning.stages.check import check as check_table
    from quack_aot.generator.tuning.stages.select import select

    if check and (kernels or shared or estimate or baked or seed or fits != FITS or not speedups):
        raise ValueError("--check takes its flags from the table: give only --gpu and --op")
    if candidates and not baked:
        raise ValueError("--candidates needs --baked. Without, any timed kernel may be chosen")
    folders = Folders(build, tables)
    card = target_gpu(folders, gpu, "select")
    if check:
        check_table(folders, card, tuple(op or ()))
        print(f"the table of {card.name} is what its record gives")
    else:
        seeds, offered = range(seed, seed + fits), Pack(candidates).kernels if candidates else ()
        select(folders, card, kernels, shared, op or (), estimate, baked, seeds, speedups, offered)


def bake(cold: Cold = False, build: Build = BUILD, tables: Tables = TABLES) -> None:
    """Compile the tables' kernels into BUILD/packs, as building the wheel does."""
    from quack_aot.generator.toolchain.bake import bake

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
    from quack_aot.generator.tuning.runner.output import how_to_use, old_pack
    from quack_aot.generator.tuning.stages import verify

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
