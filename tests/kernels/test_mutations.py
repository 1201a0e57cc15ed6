"""Kernels with a wrong bound, a wrong stride or no barrier, on the cases of `quack-aot verify`.

`test_interpreted` breaks the GEMMs' barriers.
"""

import re

import pytest
import torch
from support import interpreted, packs
from support.gemm_cases import ADDED, PARALLEL, RAGGED, SEPARATE, fault_in, smallest
from support.operands import Operands, View, check
from support.ptx import Fault, Program

from quack_aot.testing import tensors
from quack_aot.testing.cases import edge_cases, first_wrong

if packs.ARCH != "sm_90a":
    pytest.skip("it names Hopper's own kernels", allow_module_level=True)
SPLIT = smallest(r"gemm_bf16_nt_split_.*_c1x1_s\d+_swap")
PERSISTENT = smallest(r"gemm_bf16_tn_persistent_.*_c1x1_s\d+")
GEMV = smallest(r"gemm_bf16_nt_gemv_.*")


def row_kernel(kind):
    own = (x for x in packs.shipped().kernels if x.startswith(f"rows_{kind}_bf16_odd_"))
    return min(x for x in own if not x.endswith("_fits"))


SOFTMAX, NORM, LOSS = map(row_kernel, ("softmax", "layernorm_backward", "cross_entropy"))
ORDER, TOPK, GROUP_SUMS = "routing_order", "routing_topk_any", "routing_group_sums_wide"
UP, DOWN, LINEAR = "decode_up_nt_bf16", "decode_down_nn_bf16", "linear_16_bf16"


@pytest.fixture(autouse=True)
def on_cpu(emulated, monkeypatch):
    monkeypatch.setattr(tensors, "DEVICE", "cpu")


def gemm_case(name, place):
    return lambda: fault_in(name, [place])


def row_case(name):
    """Teams of part of a warp, a warp, two warps and a block; then many blocks."""

    def first_fault():
        every = edge_cases(name)
        torch.manual_seed(0)
        with interpreted.gemms():
            return first_wrong([*every[:4], every[-1]])

    return first_fault


def untuned_case(name):
    def first_fault():
        torch.manual_seed(0)
        with pytest.MonkeyPatch.context() as patch, interpreted.gemms():
            interpreted.let_cases_write(patch)
            return first_wrong(edge_cases(name)[:1])

    return first_fault


def unaligned_gemm():
    make = Operands("cpu")
    with interpreted.gemms():
        try:
            check(make.ints(5, 27, view=View(offset=1)), make.ints(16, 32)[:, :27].T)
        except AssertionError:
            return "wrong on an operand that is repacked"


CHECKS = {
    SPLIT: gemm_case(SPLIT, RAGGED),
    PERSISTENT: gemm_case(PERSISTENT, ADDED),
    GEMV: gemm_case(GEMV, RAGGED),
    **{x: row_case(x) for x in (SOFTMAX, NORM)},
    "sum_columns_bf16": row_case(NORM),
    "sum_losses": row_case(LOSS),
    "reduce_bf16": gemm_case(SPLIT, SEPARATE),
    "clear": gemm_case(SPLIT, PARALLEL),
    "repack": unaligned_gemm,
    **{x: untuned_case(x) for x in (ORDER, TOPK, GROUP_SUMS, UP, DOWN, LINEAR)},
}
"""What looks at each kernel."""


def off(parameter, by):
    """The kernel adds something to a parameter as it loads it."""

    def mutate(kernel, text):
        place = [x.partition(":")[0] for x in kernel.params.split()].index(parameter)
        load = rf"ld\.param\.[bsu](32|64)\s+(%\w+), \[\w+_param_{place}\];"
        return re.subn(load, rf"\g<0> add.s\1 \2, \2, {by};", text)

    return mutate


def without(instruction):
    return lambda _, text: re.subn(rf"{re.escape(instruction)}[^;]*;", "", text)


WRONG, STRAY = "^wrong on", "outside the"
"""What the harness says, as it would on a GPU; and what the interpreter says first."""
MUTATIONS = {
    "split: a column too many": (SPLIT, off("n", 1), STRAY),
    "split: a row too few": (SPLIT, off("m", -1), WRONG),
    "split: the output's stride": (SPLIT, off("out_row", -16), WRONG),
    "persistent: a step of K too few": (PERSISTENT, off("steps", -1), WRONG),
    "persistent: a tile too few": (PERSISTENT, off("work", -1), WRONG),
    "persistent: C's stride": (PERSISTENT, off("c_row", -16), WRONG),
    "gemv: K too short": (GEMV, off("k", -8), WRONG),
    "gemv: the weight's stride": (GEMV, off("a_row", -16), WRONG),
    "gemv: no barrier": (GEMV, without("bar.sync"), "race"),
    "decode up: a tile too few": (UP, off("tiles", -1), WRONG),
    "decode up: no barrier": (UP, without("bar.sync"), "race|nothing wrote"),
    "decode down: K too short": (DOWN, off("k", -8), WRONG),
    "decode down: no cluster barrier": (DOWN, without("barrier.cluster"), "race|nothing wrote"),
    "linear: K too short": (LINEAR, off("k", -8), WRONG),
    "linear: no barrier": (LINEAR, without("bar.sync"), "race|nothing wrote"),
    "linear: no wait for its loads": (LINEAR, without("cp.async.wait_group"), "cp.async pending"),
    "softmax: a column too few": (SOFTMAX, off("n", -1), WRONG),
    "softmax: a row too many": (SOFTMAX, off("rows", 1), STRAY),
    "softmax: the input's stride": (SOFTMAX, off("x_row", -16), WRONG),
    "softmax: no barrier": (SOFTMAX, without("bar.sync"), "race"),
    "softmax: no wait for its loads": (SOFTMAX, without("cp.async.wait_all"), "cp.async pending"),
    "softmax: an early start": (SOFTMAX, without("griddepcontrol.wait"), "griddepcontrol"),
    "norm: a row too few": (NORM, off("rows", -1), WRONG),
    "norm: the gradient's stride": (NORM, off("dy_row", -16), WRONG),
    "norm: no barrier": (NORM, without("bar.sync"), "race"),
    "sum_columns: a part too few": ("sum_columns_bf16", off("parts", -1), WRONG),
    "sum_columns: the parts' stride": ("sum_columns_bf16", off("sums_pitch", -16), WRONG),
    "sum_columns: no barrier": ("sum_columns_bf16", without("bar.sync"), "race"),
    "sum_losses: a row too few": ("sum_losses", off("rows", -1), WRONG),
    "sum_losses: no barrier": ("sum_losses", without("bar.sync"), "race"),
    "reduce: a part too few": ("reduce_bf16", off("parts", -1), WRONG),
    "reduce: the output's stride": ("reduce_bf16", off("out_row", -16), WRONG),
    "reduce: an early start": ("reduce_bf16", without("griddepcontrol.wait"), "griddepcontrol"),
    "clear: it starts a unit late": ("clear", off("start", 16), f"{WRONG}|{STRAY}"),
    "repack: a column too few": ("repack", off("a_cols", -1), WRONG),
    "repack: the source's stride": ("repack", off("a_row", -2), WRONG),
    "order: a bit of the bucket too few": (ORDER, off("bucket_bits", -1), f"{WRONG}|race|{STRAY}"),
    "order: no block barrier": (ORDER, without("bar.sync"), "race"),
    "order: no warp barrier": (ORDER, without("bar.warp.sync"), "race"),
    "topk: a group too many": (TOPK, off("top_groups", 1), WRONG),
    "topk: no warp barrier": (TOPK, without("bar.warp.sync"), "race"),
    "group_sums: no barrier": (GROUP_SUMS, without("bar.sync"), "race"),
}


@pytest.mark.parametrize("name", CHECKS)
def test_the_check_runs_the_sound_kernel_and_passes(driver, name):
    assert CHECKS[name]() is None
    assert name in {x.name for x in driver.loaded}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_broken_kernel_is_noticed(monkeypatch, mutation):
    name, mutate, complaint = MUTATIONS[mutation]
    kernel, sound = packs.shipped().kernels[name], interpreted.program
    text, count = mutate(kernel, interpreted.ptx_of(name, kernel.cubin_sha256))
    assert count
    broken = Program(text)
    monkeypatch.setattr(interpreted, "program", lambda *x: broken if x[0] == name else sound(*x))
    try:
        said = CHECKS[name]()
    except Fault as fault:
        said = str(fault)
    assert re.search(complaint, said or "it passed")
