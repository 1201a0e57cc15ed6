"""Any legal call's plan is one that the driver accepts and that the kernels can index."""

from dataclasses import replace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support import packs
from support.operands import Operands
from support.row_ops import each_op

from quack_aot import PackError, batch_invariant, rmsnorm, softmax
from quack_aot.core.rows import (
    EXCHANGE_BYTES,
    KINDS,
    LOOSE_LANES,
    MAX_SIZE,
    UNIT,
    RowConfig,
    RowProblem,
)
from quack_aot.dispatch.dispatcher import Dispatcher
from quack_aot.generator.spaces.rows import launches
from quack_aot.planning.rows.plan import RowCall, plan_rows
from quack_aot.planning.tensors import Layout

DISPATCHER = packs.h100_dispatcher()
CONFIGS = list(launches(RowConfig(256, 4)))
sizes = st.integers(0, 30).flatmap(lambda bits: st.integers(1, min(2**bits, MAX_SIZE)))


def call_of(kind, rows, n, dtype, config):
    def layout(*shape):
        return Layout(shape, (n, 1)[2 - len(shape) :], dtype, None, 0)

    inputs, outputs, sums = KINDS[kind].inputs, KINDS[kind].outputs, KINDS[kind].column_sums
    layouts = {x: layout(rows, n) for x in ("x", "dy")[:inputs] + ("out",)[:outputs]}
    layouts |= {x: layout(n) for x in ("d_weight", "d_bias")[:sums]} | {"loss": layout()}
    return RowCall(kind, layouts, {}, config, False)


@given(
    st.sampled_from(list(KINDS)),
    sizes,
    sizes,
    st.sampled_from([torch.bfloat16, torch.float32]),
    st.none() | st.sampled_from(CONFIGS),
)
@example("softmax", MAX_SIZE, 7, torch.float16, RowConfig(256, 4, 2048, 1))
@example("layernorm_backward", MAX_SIZE, MAX_SIZE, torch.float32, None)
@example("layernorm_backward", 3, MAX_SIZE - 1, torch.float32, RowConfig(256, 2, 4))
def test_a_plan_is_within_the_limits(kind, rows, n, dtype, config):
    config = config and config._replace(blocks_per_sm=2 if "norm" in kind else 4)
    plan = plan_rows(DISPATCHER, call_of(kind, rows, n, dtype, config))
    for launch in plan.launches:
        kernel = packs.shipped().kernels[launch.kernel]
        assert 0 < launch.blocks < 2**31 and launch.blocks % launch.cluster == 0
        assert launch.cluster <= 8 and launch.smem_bytes <= packs.h100().block_smem_bytes
        integers = (x.removesuffix(":i32") for x in kernel.params.split() if x.endswith(":i32"))
        assert all(0 <= launch.values.get(x, 0) < 2**31 for x in integers)
    if plan.config is None:
        return
    (first,) = (x for x in plan.launches if x.kernel.startswith("rows_"))
    v = first.values
    slots = v["kept_span"] // (UNIT << v["lanes_log2"])
    assert first.smem_bytes >= EXCHANGE_BYTES + slots * v["slot_bytes"] and slots > 0
    assert v["span"] >= n - n % UNIT and v["span"] + v["kept_span"] < 2**31
    assert v["row_step"] % (1 << v["period_log2"]) == 0 and rows + v["row_step"] + 2**11 < 2**31
    assert n % UNIT == 0 or 1 << v["lanes_log2"] >= LOOSE_LANES
    assert v["sums_at"] or not v["sums"] or 1 << v["lanes_log2"] >= plan.config.threads


@given(st.sampled_from(list(KINDS)), sizes, sizes, st.sampled_from(CONFIGS))
def test_names_are_read_back(kind, rows, n, config):
    problem = RowProblem.general(kind, rows, n, "fp16")
    assert (RowProblem.parse(str(problem)), RowConfig.parse(str(config))) == (problem, config)


def test_a_team_grows_from_part_of_a_warp_to_a_cluster():
    def team(rows, n):
        config = DISPATCHER.choose(RowProblem.plain("softmax", rows, n)).config
        return config.lanes or config.threads, config.threads

    assert team(2**20, 64)[0] < 32
    lanes, threads = team(4096, 16_384)
    assert 32 < lanes <= 2 * threads
    lanes, threads = team(1, 262_144)
    assert lanes > threads


def test_a_pin_holds_for_its_rows_alone(tmp_path):
    problem, pinned = RowProblem.plain("softmax", 100, 4096), RowConfig(256, 4, 4, 4)
    pins = {str(problem._replace(rows=0)): [(97, 100, str(pinned))]}
    pack = packs.pack_with(tmp_path, packs.h100_table(pins=pins))
    own = Dispatcher(pack, packs.h100())
    chosen = [own.choose(problem._replace(rows=x)).config == pinned for x in (96, 97, 100, 101)]
    assert chosen == [False, True, True, False]
    other = Dispatcher(pack, replace(packs.h100(), name="NVIDIA H800"))
    assert other.choose(problem).config != pinned


def test_a_table_with_no_row_kernel_is_named(tmp_path):
    kernels = {k: x for k, x in packs.h100_table().kernels.items() if k.startswith("gemm")}
    pack = packs.pack_with(tmp_path, packs.h100_table(kernels=kernels))
    with pytest.raises(PackError, match="has no table for rows_softmax_bf16_odd"):
        (Dispatcher(pack, packs.h100())).choose(RowProblem.plain("softmax", 1, 7))


@pytest.mark.parametrize(("n", "form"), [(4096, "aligned"), (50_257, "odd")])
@each_op
def test_contiguous_rows_get_wide_loads_and_no_copy(stand_in, driver, op, n, form):
    make = Operands("cpu")
    tensors = op.tensors(make, make.normal(9, n))
    out = op.ours(*tensors)
    torch.autograd.grad(out, tensors, torch.ones_like(out))
    forward, backward = (x for x in driver.launches if x.kernel.name.startswith("rows_"))
    assert forward.params["x"] == tensors[0].data_ptr()
    assert f"_{form}_" in forward.kernel.name and f"_{form}_" in backward.kernel.name


@pytest.mark.parametrize("n", [1024, 4096, 8192])
def test_under_batch_invariant_training_sums_in_the_order_of_inference(stand_in, driver, n):
    x, residual = torch.empty(2, 16, n, dtype=torch.bfloat16)
    with batch_invariant():
        rmsnorm(x, residual=residual)
        rmsnorm(x.requires_grad_(), residual=residual)
    inferred, trained = driver.launches
    assert trained.params["second"] and not inferred.params["second"]
    assert trained.kernel == inferred.kernel
    assert trained.params["lanes_log2"] == inferred.params["lanes_log2"]


def test_every_shipped_pin_can_run():
    for gpu in packs.shipped().gpus.values():
        own = Dispatcher(packs.shipped(), gpu)
        for key, pins in own.table.pins.items():
            for low, high, _ in pins if key.startswith("rows_") else ():
                for problem in (RowProblem.parse(key)._replace(rows=x) for x in (low, high)):
                    choice = own.choose(problem)
                    assert choice.reason.startswith("pinned")
                    assert own.predict_us(problem, choice) > 0


def test_a_call_runs_on_its_tensors_gpu_and_stream(stand_in, driver, monkeypatch, capsys):
    monkeypatch.setenv("QUACK_PRINT_AUTOTUNING", "1")
    stand_in.ordinal, stand_in.streams[1] = 1, 0x77
    softmax(torch.empty(3, 32, dtype=torch.half))
    (launch,) = driver.launches
    assert (launch.context % 16, launch.stream) == (1, 0x77)
    assert "rows_softmax_fp16_aligned_3x32" in capsys.readouterr().err
