"""`demo`, `info` and `explain`: commands that work with or without a GPU."""

import contextlib
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .. import __version__
from ..core.errors import PackError, QuackError
from ..core.problem import GemmProblem
from ..core.settings import pack_folders
from ..packs.layers import packs_in
from ..packs.pack import Pack, shipped_packs
from ..packs.table import Table
from . import options
from .bench import run_shapes

if TYPE_CHECKING:
    from ..runtime.device import Device

DEMO = (
    ("large", GemmProblem.dense(4096, 4096, 4096)),
    ("mid", GemmProblem.dense(384, 1536, 4096)),
    ("decode", GemmProblem.dense(1, 4096, 4096)),
    ("deep", GemmProblem.dense(64, 128, 2048)),
    ("ragged", GemmProblem.dense(4096, 50257, 768)),
)


def demo() -> None:
    """Run a few GEMMs, check them, and time them beside cuBLAS."""
    import torch

    from ..ops.explain import explain

    if torch.cuda.is_available():
        run_shapes(DEMO)
        return
    print("PyTorch sees no GPU, so nothing is run or timed. An H100 would get these kernels:\n")
    margin, width = map(options.column_width, zip(*DEMO, strict=True))
    for regime, problem in DEMO:
        config = explain(problem.m, problem.n, problem.k, gpu="h100").config
        print(f"{regime:<{margin}}{problem!s:<{width}}{config}")


def info(
    kernels: Annotated[bool, typer.Option("--kernels", help="List every kernel.")] = False,
) -> None:
    """Show the packs, first to last, with their tables, and what each GPU gets of them."""
    import torch

    from ..runtime.device import get_device
    from ..runtime.takeover import verdict

    print(f"quack_aot {__version__}, torch {torch.__version__}")
    ahead = [pack for folder in pack_folders() for pack in packs_in(folder)]
    for pack in ahead:
        pack.read_all()
        show_pack(pack, "QUACK_AOT_PACKS", kernels)
    for folder in shipped_packs().values():
        show_pack(Pack(folder), "shipped", kernels)
    if not torch.cuda.is_available():
        print("PyTorch sees no GPU.")
    for ordinal in range(torch.cuda.device_count()):
        try:
            show_device(get_device(ordinal), ahead)
        except QuackError as error:
            print(f"GPU {ordinal} cannot be used: {error}")
        with contextlib.suppress(PackError):  # that was said above
            print(f"  patch: {verdict(ordinal).reason or 'takes over at every size'}")


def show_pack(pack: Pack, origin: str, kernels: bool) -> None:
    tables = [pack.table(slug) for slug in pack.gpus]
    passed = {
        name: [table.gpu.slug for table in tables if table.has_verified(kernel)]
        for name, kernel in pack.kernels.items()
    }
    counts = f"{len(passed)} kernels, {sum(map(bool, passed.values()))} verified on a GPU"
    print(f"{pack.arch}: {counts}, in {pack.folder} ({origin})")
    for op in pack.outdated:
        print(f"  its {op} kernels are left out: this release no longer launches them")
    for table in tables:
        print(f"  table of {table.gpu.name} ({table.source}): {contents(table)}")
    for name, cards in passed.items() if kernels else ():
        print(f"  {name}: {'verified on ' + ', '.join(cards) if cards else 'unverified'}")


def contents(table: Table) -> str:
    notes = [f"{len(table.kernels)} kernels, {sum(map(len, table.pins.values()))} pins"]
    notes += [f"{len(table.speedups)} timings beside PyTorch"] if table.speedups else []
    notes += [f"tuned for {table.objective}"] if table.objective != "time" else []
    notes += [f"{len(winners)} keys of {name}" for name, winners in table.functions.items()]
    return "; ".join(notes + [f"{op} estimated, not timed" for op in table.estimated])


def show_device(device: "Device", ahead: list[Pack]) -> None:
    *layers, shipped = device.dispatcher.layers
    nearest = shipped.table.gpu.name if shipped.table else "none"
    uses = "has its own table" if shipped.own else f"has no table, and uses the nearest: {nearest}"
    card = f"GPU {device.ordinal}, {device.gpu.name} with {device.gpu.sms} SMs"
    if shipped.table and shipped.table.source != "measured":
        uses += ", which is estimated; `quack-aot tune` measures one"
    if opt_in := [x for x in device.pack.kernels.values() if x.is_opt_in]:
        used = f"{sum(map(device.dispatcher.may_choose, opt_in))} of {len(opt_in)} opt-in kernels"
        print(f"{card}, uses {used}: those that `quack-aot verify` or `tune` has passed on it")
    if not ahead:
        print(f"{card}, {uses}")
        return
    print(f"{card}, in this order:")
    own = {layer.pack.folder: layer.own for layer in layers}
    for pack in ahead:
        if pack.folder not in own:
            print(f"  {pack.folder}: skipped, as it is for {pack.arch}")
        elif own[pack.folder]:
            print(f"  {pack.folder}: has its own table")
        else:
            print(f"  {pack.folder}: has no table, and gives only kernels for config=")
    print(f"  {shipped.pack.folder}: {uses}")


def explain(
    m: options.M = None,
    n: options.N = None,
    k: options.K = None,
    batch: options.Batch = 1,
    layout: options.LayoutOption = None,
    dtype: options.Dtype = options.Dtype["bf16"],
    epilogue: options.EpilogueOption = None,
    grouped: options.Grouped = False,
    gather: options.Gather = False,
    fp8: options.Fp8Option = None,
    weights: Annotated[str | None, typer.Option(help="Packed weights: fp8, int4 or mxfp4.")] = None,
    split_k: Annotated[int | None, typer.Option(min=1, help="Force this many parts of K.")] = None,
    op: Annotated[options.RowKind | None, typer.Option(help="An op on M rows of N.")] = None,
    top_k: Annotated[
        int | None,
        typer.Option(
            min=1, help="A layer of --batch experts of width N, so many for each of M tokens of K."
        ),
    ] = None,
    gpu: options.GpuName = None,
) -> None:
    """Show which kernel a GEMM, an op on rows or a layer of experts gets, and why."""
    from ..ops.explain import explain
    from ..testing.tensors import TORCH_DTYPES

    if op and (not (m and n) or k or layout or epilogue or split_k or top_k or batch > 1):
        raise ValueError("the shape of an --op is just --M and --N")
    shape: Any = (m, n) if op else options.sizes(m, n, k)
    if gpu is None:
        options.require_gpu("explain without --gpu")
    kind: Any = {"dtype": TORCH_DTYPES[dtype.value], "epilogue": epilogue and epilogue.value}
    kind.update(op=op.value if op else "experts" if top_k else "gemm", top_k=top_k)
    kind.update(grouped=grouped, gather=gather, fp8=fp8 and fp8.value, weights=weights)
    order = options.layout_for(layout, epilogue)
    print(explain(*shape, batch=batch, layout=order, split_k=split_k, gpu=gpu, **kind))
