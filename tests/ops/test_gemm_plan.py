"""Any legal call's plan is one that the driver accepts and the kernels can index."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from support import packs
from support.operands import View

from quack_aot import SplitKMode, explain
from quack_aot._launcher import launch
from quack_aot.dispatch.dispatcher import Dispatcher
from quack_aot.ops.gemm.plain import GEMM
from quack_aot.planning.gemm.call import Request
from quack_aot.planning.gemm.normalise import normalise
from quack_aot.planning.gemm.plan import plan_gemm
from quack_aot.planning.gemm.split import MAX_SPLIT_SCRATCH_BYTES
from quack_aot.planning.launch import SCRATCH
from quack_aot.planning.tensors import Layout
from quack_aot.runtime.device import get_device

sizes = st.one_of(
    st.integers(1, 300),
    st.integers(1, 2048).map(lambda x: 8 * x),
    st.sampled_from([1, 769, 50257, 2**16, 2**20 + 1, 2**24, 2**31 - 2**12]),
)
views = st.builds(
    View,
    order=st.sampled_from("ntb"),
    step=st.sampled_from([1, 1, 1, 2]),
    pitch_multiple=st.sampled_from([1, 8, 2**30]),
    offset=st.sampled_from([0, 0, 0, 1]),
    **dict.fromkeys(("padding", "skew", "spare_lines"), st.just(0)),
)
MAX_BYTES = 2**42


@st.composite
def calls(draw):
    m, n, k = draw(st.tuples(sizes, sizes, sizes))
    batch = draw(st.sampled_from([(), (), (1,), (3,), (65536,)]))
    dtype = draw(st.sampled_from([torch.bfloat16, torch.float16]))
    shapes = {"A": (*batch, m, k), "B": (*batch, k, n), "out": (*batch, m, n)}
    shapes |= {"C": shapes["out"]} if draw(st.booleans()) else {}
    shapes |= {"bias": (n,)} if draw(st.booleans()) else {}
    layouts = {}
    for name, shape in shapes.items():
        view = draw(views)
        kind = dtype if name in "AB" else draw(st.sampled_from([dtype, torch.float32]))
        strides = view.strides(shape)
        if name != "out" and draw(st.integers(0, 3)) == 3:
            strides[draw(st.integers(0, len(shape) - 1))] = 0
        assume(max(x * y for x, y in zip(shape, strides, strict=True)) < MAX_BYTES // 4)
        place = torch.device("cuda", 0), view.offset * kind.itemsize
        layouts[name] = Layout(shape, tuple(strides), kind, *place)
    return layouts


def draw_request(draw, problem):
    config = draw(st.none() | st.sampled_from(packs.baked(None, problem.dtype, problem.layout)))
    split_k = draw(st.none() | st.integers(1, 40) | st.just(2**31 - 1))
    if config:
        group = draw(st.none() | st.integers(1, 2**40))
        config = replace(config, split_tail=draw(st.booleans()), raster_group=group)
        config = replace(config, separate_sum=draw(st.booleans()))
        split_k = None if config.family == "gemv" else split_k
    return Request(config, split_k, draw(st.sampled_from(SplitKMode)), draw(st.booleans()))


def scratch_regions(plan, kernels):
    """(offset, bytes) of each piece of scratch that the plan's kernels write."""
    for x in plan.launches:
        v, metadata = x.values, kernels[x.kernel].metadata
        if x.kernel == "repack":
            for name in "ab":
                yield v[f"{name}_to"], 2 * v[f"{name}_pitch"] * v[f"{name}_all_rows"]
        elif x.kernel.startswith("reduce"):
            yield v["partials"], 16 * v["units"] * v["parts"]
        elif x.kernel.startswith("gemm"):
            if v.get("ticket"):
                yield v["ticket"], 4
            if v.get("counters"):
                config = plan.choice.config
                tiles = v["tiles"] - v.get("whole_tiles", 0)
                yield v["counters"], 4 * tiles * x.cluster * metadata["consumer_warps"]
                copies = 1 if v["atomic"] else v["parts"] // v["cluster_k"]
                yield v["partials"], 4 * tiles * config.span[0] * config.span[1] * copies


def check_scratch(plan, kernels):
    regions = sorted((at - SCRATCH, size) for at, size in scratch_regions(plan, kernels) if size)
    for (at, size), (following, _) in itertools.pairwise([*regions, (plan.scratch_bytes, 0)]):
        assert at >= 0 and at % 16 == 0 and at + size <= following
    copies = [x.values for x in plan.launches if x.kernel == "repack"]
    copied = sum(2 * v[f"{x}_pitch"] * v[f"{x}_all_rows"] for v in copies for x in "ab")
    assert plan.scratch_bytes - copied <= MAX_SPLIT_SCRATCH_BYTES + 2048  # padding

    cleared = sum(16 * x.values["units"] for x in plan.launches if x.kernel == "clear")
    assert cleared <= plan.scratch_bytes
    (v,) = (x.values for x in plan.launches if x.kernel.startswith(("gemm", "direct")))
    for start in (v.get("ticket"), v.get("counters"), v.get("atomic") and v["partials"]):
        assert not start or start - SCRATCH + dict(regions)[start - SCRATCH] <= cleared


@settings(max_examples=600, suppress_health_check=list(HealthCheck))
@given(calls(), st.data())
def test_any_plan_launches(driver, layouts, data):
    device = get_device(0)
    checked = GEMM.op.check(layouts, {})
    call = normalise(checked)
    try:
        as_posed = call._replace(tensors={})  # a call with a config keeps its bias as that
        problem = plan_gemm(device.dispatcher, as_posed, Request()).problem
        request = draw_request(data.draw, problem)
        plan = plan_gemm(device.dispatcher, call, request)
    except ValueError:
        assume(call.batch * max(call.m * call.n, call.k * max(call.m, call.n)) < 2**31)
        raise

    addresses = [
        (i + 1) * MAX_BYTES + (layouts[name].misalignment if name in layouts else 0)
        for i, name in enumerate(["scratch", *checked.signature.slots])
    ]
    driver.launches.clear()
    assert launch(device.bind(plan.launches), 0, tuple(addresses)) == 0, driver.refusals[-1]
    for planned, record in zip(plan.launches, driver.launches, strict=True):
        for name, kind in (param.split(":") for param in record.kernel.params.split()):
            if kind in ("i32", "i64"):
                assert record.params[name] == planned.values[name] >= 0, name
    assert plan.parts >= 1
    assert not plan.choice or plan.parts <= (request.split_k or plan.choice.config.split_k)
    check_scratch(plan, device.pack.kernels)


def launches(*shape, **options):
    found = explain(*shape, gpu="h100", config=packs.COOPERATIVE, **options).launches
    return [name.split("_")[0] for name in found]


def test_only_the_launches_that_are_needed():
    assert launches(512, 512, 512) == launches(512, 511, 512) == ["gemm"]
    assert launches(512, 512, 511, layout="tn") == ["gemm"]
    assert launches(512, 512, 511) == ["repack", "gemm"]
    assert launches(512, 512, 512, dynamic_scheduler=True) == ["clear", "gemm"]
    assert launches(512, 512, 512, split_k=2) == ["clear", "gemm"]
    separate = {"split_k": 2, "split_k_mode": SplitKMode.SEPARATE}
    assert launches(512, 512, 512, **separate) == ["gemm", "reduce"]
    assert launches(512, 512, 64, **separate) == ["gemm"]
    assert (launches(512, 512, 0), launches(0, 512, 512)) == (["reduce"], [])


@pytest.mark.parametrize("epilogue", [None, "gated"])
def test_a_huge_gemm_shares_its_loads_and_keeps_its_blocks_together(epilogue):
    plan = explain(16384, 106496, 16384, epilogue=epilogue, split_k=1, gpu="h100")
    assert plan.config.cluster_m * plan.config.cluster_n > 1 and plan.launches[0] == "clear"
    assert len(explain(4096, 4096, 4096, epilogue=epilogue, split_k=1, gpu="h100").launches) == 1


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_no_huge_gemm_takes_a_kernel_for_few_tiles(layout):
    for m, n, k in itertools.product((6144, 20_000, 65_536), (7168, 50_000), (2048, 9216, 65_536)):
        assert explain(m, n, k, layout=layout, gpu="h100").config.suits_heavy


@pytest.mark.parametrize(("k", "on_h100", "on_h200"), [(2048, 3, 3), (3072, 3, 4), (8192, 3, 5)])
def test_faster_memory_starts_the_next_kernel_sooner_after_a_long_call(k, on_h100, on_h200):
    """A step counts for about 2 MiB."""
    place, pack = (torch.bfloat16, torch.device("cuda", 0), 0), packs.shipped()
    layouts = {
        "A": Layout((256, k), (k, 1), *place),
        "B": Layout((k, 8192), (1, k), *place),
    }
    call, request = normalise(GEMM.op.check(layouts, {})), Request(packs.PINGPONG)
    for card, steps in (("h100-80gb-hbm3", on_h100), ("h200", on_h200)):
        (launched,) = plan_gemm(Dispatcher(pack, pack.gpus[card]), call, request).launches
        assert launched.values["lead_steps"] == steps


def test_a_grid_that_no_gpu_can_launch_is_refused():
    with pytest.raises(ValueError, match="blocks"):
        explain(2**30, 2**30, 8, gpu="h100")
