"""`demo`, `info` and `explain`: commands that work with or without a GPU."""

from typing import Annotated, Any

import typer

from .. import __version__
from ..core.errors import QuackError
from ..core.pack import Pack, shipped_packs
from ..core.problem import GemmProblem
from . import options
from .bench import run_suite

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

    from ..harness.bench import Conditions
    from ..ops.explain import explain

    if torch.cuda.is_available():
        run_suite(DEMO, Conditions())
        return
    print("PyTorch sees no GPU, so nothing is run or timed. An H100 would get these kernels:\n")
    for regime, problem in DEMO:
        print(f"{regime:<7}{problem!s:<38}{explain(*problem[:3], gpu='h100').config}")


def info(
    kernels: Annotated[bool, typer.Option("--kernels", help="List every kernel.")] = False,
) -> None:
    """Show the baked kernels and tables, and which table each GPU gets."""
    import torch

    from ..runtime.device import get_device

    print(f"quack_aot {__version__}, torch {torch.__version__}")
    for arch, folder in shipped_packs().items():
        pack = Pack(folder)
        tables = [pack.table(slug) for slug in pack.gpus]
        passed = {
            name: [table.gpu.slug for table in tables if table.has_verified(kernel)]
            for name, kernel in pack.kernels.items()
        }
        verified = sum(map(bool, passed.values()))
        print(f"{arch}: {len(passed)} kernels, {verified} verified on a GPU, in {folder}")
        for table in tables:
            contents = f"{len(table.kernels)} kernels, {len(table.pins)} pins"
            contents += "".join(f"; {op} estimated, not timed" for op in table.estimated)
            print(f"  table of {table.gpu.name} ({table.source}): {contents}")
        for name, cards in passed.items() if kernels else ():
            print(f"  {name}: {'verified on ' + ', '.join(cards) if cards else 'unverified'}")
    if not torch.cuda.is_available():
        print("PyTorch sees no GPU.")
    for ordinal in range(torch.cuda.device_count()):
        try:
            device = get_device(ordinal)
        except QuackError as error:
            print(f"GPU {ordinal} cannot be used: {error}")
            continue
        used, own = device.dispatcher.table, device.dispatcher.own_table
        nearest = used.gpu.name if used else "none"
        uses = "has its own table" if own else f"has no table, and uses the nearest: {nearest}"
        print(f"GPU {ordinal}, {device.gpu.name} with {device.gpu.sms} SMs, {uses}")


def explain(
    m: options.M = None,
    n: options.N = None,
    k: options.K = None,
    batch: options.Batch = 1,
    layout: options.LayoutOption = None,
    dtype: options.Dtype = options.Dtype["bf16"],
    epilogue: options.EpilogueOption = None,
    split_k: Annotated[int | None, typer.Option(min=1, help="Force this many parts of K.")] = None,
    gpu: options.GpuName = None,
) -> None:
    """Show which kernel a GEMM gets, why, and the runners-up."""
    from ..harness.gemm import TORCH_DTYPES
    from ..ops.explain import explain

    shape = options.sizes(m, n, k)
    if gpu is None:
        options.require_gpu("explain without --gpu")
    kind: Any = {"dtype": TORCH_DTYPES[dtype.value], "epilogue": epilogue and epilogue.value}
    order = options.layout_for(layout, epilogue)
    print(explain(*shape, batch=batch, layout=order, split_k=split_k, gpu=gpu, **kind))
