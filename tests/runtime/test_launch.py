"""What reaches the driver from a call, through the real cold path and the native launcher."""

import gc
import struct
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from support import packs
from support.fake_driver import GREEN, OUT_OF_RESOURCES, PRIMARY, TensorMap, require

from quack_aot import DriverError, SplitKMode, gemm, gemm_add, topk
from quack_aot._launcher import launch
from quack_aot.core.tracing import opaque
from quack_aot.planning.launch import MAX_ARGUMENTS, Launch, slot
from quack_aot.runtime.device import get_device
from quack_aot.runtime.launch import MAX_PLANS, Prepared, Traceable, look_up, prepare

pytestmark = pytest.mark.usefixtures("stand_in")


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def call(m=256, **options):
    return gemm(empty(m, 64), empty(512, 64).T, config=packs.COOPERATIVE, **options)


def test_parameters_arrive_in_the_manifests_order(driver, stand_in):
    a, b, c, bias = empty(300, 72), empty(520, 72), empty(300, 1040)[:, ::2], empty(520)
    stand_in.streams[0] = 0x7F00_1234_5678
    out = gemm_add(a, b.T, c, bias=bias, alpha=0.5, beta=-3, config=packs.COOPERATIVE)

    (record,) = driver.launches
    assert (record.stream, record.context, record.cluster) == (0x7F00_1234_5678, PRIMARY, 2)
    assert record.blocks == 2 * 2 * 3 and record.overlaps_previous
    metadata = record.kernel.metadata
    expected = {
        "a": TensorMap(a.data_ptr(), (72, 300, 1), (144, 144), tuple(metadata["a_box"]), 128),
        "b": TensorMap(b.data_ptr(), (72, 520, 1), (144, 144), tuple(metadata["b_box"]), 128),
        **{"out": out.data_ptr(), "out_row": 1040, "out_col": 2, "m": 300, "n": 520},
        **{"c": c.data_ptr(), "c_row": 2080, "c_col": 4, "bias": bias.data_ptr()},
        **{"alpha": 0.5, "beta": -3.0, "alpha_at": 0, "beta_at": 0},
    }
    assert {name: record.params[name] for name in expected} == expected


def test_a_repeated_call_has_its_own_addresses_scale_and_stream(driver, stand_in):
    calls = [(empty(256, 64), empty(512, 64), empty(256, 512), 1.0 + i, 16 * i) for i in range(3)]
    for a, b, out, alpha, stand_in.streams[0] in calls:
        gemm(a, b.T, out, alpha=alpha, config=packs.COOPERATIVE)

    assert prepare.cache_info().misses == 1
    for (a, b, out, alpha, stream), record in zip(calls, driver.launches, strict=True):
        maps = [record.params[name].address for name in "abd"]
        assert maps == [a.data_ptr(), b.data_ptr(), out.data_ptr()]
        assert (record.params["alpha"], record.stream) == (alpha, stream)


def test_a_tensor_scale_is_passed_by_address(driver):
    alpha, beta = torch.ones(2)
    gemm_add(empty(8, 64), empty(64, 8), empty(8, 8), alpha=alpha, beta=beta)
    params = driver.launches[-1].params
    assert (params["alpha_at"], params["beta_at"]) == (alpha.data_ptr(), beta.data_ptr())


def test_a_plans_launches_share_scratch_and_stream(driver, stand_in):
    stand_in.streams[0] = 64
    options = {"split_k": 2, "split_k_mode": SplitKMode.SEPARATE, "dynamic_scheduler": True}
    gemm(empty(256, 129), empty(256, 129).T, config=packs.COOPERATIVE, **options)

    clear, repack, product, reduce = (record.params for record in driver.launches)
    assert {record.stream for record in driver.launches} == {64}
    assert clear["start"] == product["ticket"] != 0
    assert (repack["a_to"], repack["b_to"]) == (product["a"].address, product["b"].address)
    assert product["out"] == reduce["partials"] and product["alpha"] == 1.0


def test_in_a_graph_a_kernel_starts_early_only_after_one_of_ours(driver, stand_in):
    stand_in.streams[0], driver.captures[64] = 64, 1
    call()
    call()
    driver.last_node.value += 1  # another library's kernel
    call(dynamic_scheduler=True)
    driver.captures[64] = 2
    call()
    del driver.captures[64]
    call()

    assert [x.overlaps_previous for x in driver.launches] == [0, 1, 0, 1, 0, 1]
    products = [x for x in driver.launches if x.kernel.name != "clear"]
    assert all(bool(x.params["prefetch_steps"]) == x.overlaps_previous for x in products)


@pytest.mark.parametrize(("version", "early"), [(12_000, False), (12_020, False), (12_030, True)])
def test_in_a_graph_a_kernel_starts_early_only_from_cuda_12_3(driver, stand_in, version, early):
    driver.version, stand_in.streams[0], driver.captures[64] = version, 64, 1
    call(dynamic_scheduler=True)
    call(dynamic_scheduler=True)
    del driver.captures[64]
    call(dynamic_scheduler=True)

    assert [x.overlaps_previous for x in driver.launches] == [False, *[early] * 3, True, True]
    products = driver.launches[1::2]
    assert [bool(x.params["prefetch_steps"]) for x in products] == [early, early, True]
    assert [x.cluster for x in driver.launches] == [1, 2] * 3


def test_a_kernel_is_loaded_by_the_first_call_that_runs_it(driver):
    get_device(0)
    assert not [kernel for kernel in driver.loaded if kernel.name.startswith("gemm")]
    before = len(driver.loaded)
    call(m=256)
    call(m=512)
    assert driver.loaded[before:] == [driver.launches[0].kernel]


@pytest.mark.parametrize(
    ("current", "ordinal", "used"),
    [
        ([], 0, PRIMARY),
        ([PRIMARY], 0, PRIMARY),
        ([PRIMARY], 1, PRIMARY + 1),
        ([GREEN], 0, GREEN),
        ([GREEN], 1, PRIMARY + 1),
    ],
    ids=["none", "own", "another GPU's", "green", "another GPU's green"],
)
def test_launches_in_a_context_of_the_datas_gpu(driver, stand_in, current, ordinal, used):
    driver.contexts[:] = current
    stand_in.ordinal, stand_in.streams = ordinal, {0: 16, 1: 32}
    call()
    assert [(x.context, x.stream) for x in driver.launches] == [(used, 16 + 16 * ordinal)]
    assert driver.contexts == current
    assert driver.retained == [ordinal]


def test_one_shape_on_two_gpus_has_two_plans(driver, stand_in):
    for stand_in.ordinal in (0, 1, 0):
        call()
    assert [record.context - PRIMARY for record in driver.launches] == [0, 1, 0]


def test_eight_threads_with_no_context_make_the_first_call_at_once(driver):
    barrier = threading.Barrier(8)

    def first_call(i):
        barrier.wait()
        return call(alpha=float(i)), driver.contexts

    with ThreadPoolExecutor(8) as pool:
        outs, contexts = zip(*pool.map(first_call, range(8)), strict=True)
    launched = {record.params["alpha"]: record.params["out"] for record in driver.launches}
    assert launched == {i: out.data_ptr() for i, out in enumerate(outs)}
    assert driver.retained == [0] and not any(contexts)
    assert driver.loaded.count(driver.launches[0].kernel) == 1


def test_a_failed_launch_raises_and_ends_its_plan(driver):
    driver.on_launch = lambda record: require(False, "busy", OUT_OF_RESOURCES)
    with pytest.raises(DriverError, match="CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        call(dynamic_scheduler=True)
    assert len(driver.refusals) == 1 and not driver.contexts

    driver.on_launch = driver.launches.append
    call(dynamic_scheduler=True)
    assert len(driver.launches) == 2


def test_a_stride_that_overflows_a_parameter_is_named(driver):
    row = empty(64).as_strided((1, 64), (2**62, 1))
    with pytest.raises(ValueError, match=rf"has shape \(1, 64\) and strides \({2**62}, 1\).*2\^63"):
        topk(row, 2)
    assert not driver.launches


def test_a_replayed_plan_names_such_a_stride_too():
    class Packing(Traceable):
        scalars = ()

        def prepare(self, layouts, options, invariant):
            return Prepared(steps=opaque(struct.pack, "i", layouts["x"].strides[0]))

    def plan(stride):
        return look_up(op, {"small": empty(8), "x": empty(1).as_strided((1,), (stride,))}, ())

    op = Packing()
    assert [plan(x).steps for x in range(4)] == [struct.pack("i", x) for x in range(4)]
    with pytest.raises(ValueError, match=rf"^x has shape \(1,\) and strides \({2**62},\)") as error:
        plan(2**62)
    assert "run_planner" not in "".join(traceback.format_tb(error.value.__cause__.__traceback__))


def test_plans_are_bounded_and_keep_no_tensor(driver):
    driver.on_launch = lambda record: None
    rows, b = empty(MAX_PLANS + 100, 8), empty(8, 8)
    for m in range(1, len(rows) + 1):
        gemm(rows[:m], b)
    assert prepare.cache_info().currsize == MAX_PLANS

    used = [empty(8, 9), empty(9, 8), empty(8, 8), empty(8, 8), empty(8), torch.ones(1)]
    gemm_add(*used, config=replace(packs.COOPERATIVE, split_k=2))
    alive = [weakref.ref(x) for x in (*used, rows, b)]
    del used, rows, b
    gc.collect()
    assert all(x() is None for x in alive)


def test_the_choice_is_printed_once_when_asked_for(monkeypatch, capsys):
    call(m=8)
    monkeypatch.setenv("QUACK_PRINT_AUTOTUNING", "1")
    call(m=16)
    call(m=16)
    (line,) = capsys.readouterr().err.splitlines()
    assert "16x512x64" in line and "128x256x64_c2x1" in line


def test_the_launcher_refuses_what_is_not_a_whole_plan(driver):
    plan = get_device(0).bind([Launch("clear", 1, 1, {"start": slot(1) + 32, "units": 1})])
    assert launch(plan, 0, (4096,)) == 0
    assert driver.launches.pop().params == {"start": 4096 + 32, "units": 1}

    assert launch(plan, 0, (8192,) * (1 + MAX_ARGUMENTS)) == 0  # the scratch's slot too
    assert driver.launches.pop().params["start"] == 8192 + 32

    assert launch(plan[:-8], 0, (4096,)) != 0
    with pytest.raises(ValueError, match="not a plan"):
        launch(plan[:8], 0, ())
    for arguments in (
        (plan,),
        ("plan", 0, ()),
        (plan, None, ()),
        (plan, 0, 4096),
        (plan, 0, ("x",)),
        (plan, 0, tuple(range(MAX_ARGUMENTS + 2))),
    ):
        with pytest.raises(TypeError):
            launch(*arguments)
    assert not driver.launches
