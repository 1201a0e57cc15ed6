"""The installed pack, and copies of it to change or damage."""

import functools
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from quack_aot.core.archs import ARCHS, DEFAULT_ARCH
from quack_aot.core.config import GemmConfig, SplitKMode
from quack_aot.core.epilogues import EPILOGUES, GATHER_ONLY
from quack_aot.core.gpu import Gpu
from quack_aot.core.problem import parse_kernel_name
from quack_aot.dispatch.dispatcher import Dispatcher
from quack_aot.packs.pack import Pack, shipped_packs, write_pack
from quack_aot.packs.table import Table
from quack_aot.runtime.device import arch_for

if "TESTED_ARCH" not in os.environ:  # a test's own processes inherit it, and need not open the GPU
    os.environ["TESTED_ARCH"] = (torch.cuda.is_available() and arch_for(0)) or DEFAULT_ARCH
ARCH = os.environ["TESTED_ARCH"]
"""That of GPU 0. Where it is not Hopper's, only the tests marked `gpu` are meant to run."""
IS_HOPPER = ARCH == DEFAULT_ARCH
SPLIT = next(x for x in ("split", "warp", "warpcp") if x in ARCHS[ARCH].families)
"""The family whose blocks take one tile's share of K."""
COOPERATIVE = GemmConfig(cluster_m=2)
PINGPONG = GemmConfig.parse("persistent_128x128x64_c2x1_s6_pingpong")
"""These two are baked for every dtype and layout, whatever the tables choose."""
if not IS_HOPPER:
    COOPERATIVE = PINGPONG = GemmConfig.parse(f"{SPLIT}_128x128x64_c1x1_s3")
on_hopper = pytest.mark.skipif(not IS_HOPPER, reason="it names Hopper's own kernels")
DENSE_EPILOGUES = [name for name, x in EPILOGUES.items() if x not in GATHER_ONLY]
"""Those that have dense kernels of their own."""
RELEASED = Path(__file__).parents[1] / "fixtures" / "dfc304d"
"""Files as that release wrote them. Never write them again."""


def hopper_case(*values):
    """One case of a parametrized test whose other cases run on any card."""
    return pytest.param(*values, marks=on_hopper)


def if_fused(counts):
    """What a test expects to count of fused layers or steps. Other cards must run none."""
    if IS_HOPPER:
        return counts
    return (0,) * len(counts) if isinstance(counts, tuple) else type(counts)()


@functools.cache
def shipped() -> Pack:
    return Pack(shipped_packs()[ARCH])


def h100() -> Gpu:
    """Or with another architecture's pack, the card that has least shared memory."""
    cards = sorted(shipped().gpus.values(), key=lambda gpu: gpu.sm_smem_bytes)
    return next((gpu for gpu in cards if gpu.is_named("h100")), cards[0])


def h100_table(**changes) -> Table:
    return replace(shipped().table(h100().slug), **changes)


@functools.cache
def h100_dispatcher() -> Dispatcher:
    return Dispatcher(shipped(), h100())


def gemm_kernels() -> list[str]:
    kernels = shipped().kernels.values()
    return [x.name for x in kernels if x.name.startswith("gemm_") and h100().holds(x)]


def side_kernels() -> list[str]:
    """Those that take groups or FP8."""
    return [
        x for x in shipped().kernels if x.startswith(("grouped_", "scaled_", "gather_", "fp8_"))
    ]


def baked(family=None, dtype="bf16", layout="nt", epilogue=None) -> list[GemmConfig]:
    parsed, wanted = map(parse_kernel_name, gemm_kernels()), (dtype, layout, epilogue, "gemm")
    return [x for group, x in parsed if group == wanted and family in (None, x.family)]


def copy_pack(folder: Path) -> Path:
    return Path(shutil.copytree(shipped().folder, folder / "pack", copy_function=shutil.copyfile))


def pack_with(folder: Path, *tables: Table) -> Pack:
    """The installed kernels, with these tables."""
    pack = shipped()
    write_pack(folder, pack.arch, [(x, pack.fatbin(x.name)) for x in pack.kernels.values()], tables)
    return Pack(folder)


def user_pack(folder: Path, *tables: Table, arch=DEFAULT_ARCH) -> Path:
    """Only the installed kernels that these tables name."""
    pack, names = shipped(), sorted({"clear"}.union(*(x.named_kernels() for x in tables)))
    write_pack(folder, arch, [(pack.kernels[x], pack.fatbin(x)) for x in names], tables)
    return folder


def ways() -> dict[str, dict]:
    """Options for bf16 `nt` operands that reach each family of kernels and each kind of scratch."""
    found = {
        "default": {},
        "cooperative": {"config": COOPERATIVE},
        "pingpong": {"config": PINGPONG},
        "dynamic": {"config": PINGPONG, "dynamic_scheduler": True},
        "serial": {"config": COOPERATIVE, "split_k": 3},
        "separate": {"config": PINGPONG, "split_k": 2, "split_k_mode": SplitKMode.SEPARATE},
    }
    for config in baked("tmem")[-1:]:
        found["tmem"] = {"config": config}
        found["tmem dynamic"] = {"config": config, "dynamic_scheduler": True}
    for config in baked("gemv")[:1]:
        found["gemv"] = {"config": config}
    for config in baked(SPLIT)[:1]:
        for name, parts in (("split", 1), ("cluster", 4), ("clusters", 16)):
            found[name] = {"config": config, "split_k": parts}
        found["pairs"] = {"config": replace(config, split_k=6, cluster_k=2, separate_sum=True)}
    return found


each_way = pytest.mark.parametrize("way", ways().values(), ids=ways())
