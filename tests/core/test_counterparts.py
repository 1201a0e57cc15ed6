"""A result's bits do not depend on what a call stores for its backward pass."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from support import cards, packs
from support.packs import PINGPONG

from quack_aot import explain, gemm_act, rmsnorm
from quack_aot.core.problem import DTYPES, GemmProblem
from quack_aot.core.rows import RowProblem
from quack_aot.dispatch.dispatcher import Dispatcher
from quack_aot.generator.spaces.ops.sampling import size_between
from quack_aot.packs.pack import Pack
from quack_aot.packs.table import Table
from quack_aot.workloads.shapes import read_shapes

PLAIN = GemmProblem(100, 4096, 1024, epilogue="gated")
GENERAL = PLAIN._replace(plain_store=False)
HALVES, THIRDS = (replace(PINGPONG, split_k=x) for x in (2, 3))
IN_ORDER = packs.baked(packs.SPLIT, epilogue="gated")[:2]


def order(config):
    return "in order" if config.sums_in_order else config


def fused_problems(table, count):
    """Random ones, and those at the ends of the table's pins."""
    rng = random.Random(0)
    for _ in range(count):
        m, n, k = (size_between(rng, 1, x) for x in (32768, 2048, 2048))
        kind = rng.choice(DTYPES), "nt", True, rng.choice(("act", "gated"))
        yield GemmProblem(m, 16 * n, 8 * k, rng.choice((1, 1, 1, 3)), *kind)
    for key, pins in table.pins.items():
        if "_act_" in key or "_gated_" in key:
            sizes = (m for low, high, _ in pins for m in (low, high, high + 1))
            yield from (GemmProblem.parse(key)._replace(m=m, plain_store=True) for m in sizes)


@pytest.mark.parametrize("card", ["h100", "h200", "a100", "4090", "5090", "b200", "verified b200"])
def test_both_problems_sum_k_in_one_order(card, tmp_path):
    gpu = cards.FOLDERS.find_gpu(card.split()[-1])
    pack = packs.shipped() if gpu.arch == "sm_90a" else cards.paper_pack(tmp_path, gpu.arch)
    dispatcher = Dispatcher(pack, gpu)
    if "verified" in card:
        dispatcher.table.verified.update({x: y.short_hash for x, y in pack.kernels.items()})
    seen = set()
    for problem, split_k in itertools.product(fused_problems(dispatcher.table, 400), (None, 1, 3)):
        plain, general = (
            dispatcher.choose(problem._replace(plain_store=x), None, split_k).config
            for x in (True, False)
        )
        assert order(plain) == order(general), (problem, split_k)
        assert split_k in (None, plain.split_k)
        seen.add((split_k, plain.sums_in_order))
    assert {(None, True), (None, False)} <= seen


def layered(folder, *layers):
    """Each layer is a dict of problems, with the config to pin."""
    ahead = []
    for i, layer in enumerate(layers):
        pins = {str(x._replace(m=0)): [(x.m, x.m, str(y))] for x, y in layer.items()}
        ahead.append(Pack(packs.user_pack(folder / str(i), Table(packs.h100(), {}, pins))))
    return Dispatcher(packs.shipped(), packs.h100(), ahead)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([{PLAIN: HALVES}], [HALVES, HALVES]),
        ([{GENERAL: THIRDS}], [THIRDS, THIRDS]),
        ([{PLAIN: HALVES, GENERAL: THIRDS}], [HALVES, HALVES]),
        ([{GENERAL: THIRDS}, {PLAIN: HALVES}], [THIRDS, THIRDS]),
        ([{PLAIN: HALVES}, {GENERAL: THIRDS}], [HALVES, HALVES]),
        ([dict(zip((PLAIN, GENERAL), IN_ORDER, strict=True))], IN_ORDER),
    ],
)
def test_the_earlier_pin_leads_and_then_the_plain_one(tmp_path, layers, expected):
    dispatcher = layered(tmp_path, *layers)
    assert [dispatcher.choose(x).config for x in (PLAIN, GENERAL)] == expected


def test_beside_a_leader_that_sums_in_order_the_other_takes_its_own_best(tmp_path):
    dispatcher = layered(tmp_path, {PLAIN: PINGPONG, GENERAL: THIRDS})
    best, _ = dispatcher.ranking(GENERAL, invariant=True)[0]
    assert dispatcher.choose(GENERAL).config == best.config != PINGPONG


def test_the_plain_problem_is_priced_once():
    dispatcher = Dispatcher(packs.shipped(), packs.h100())
    assert dispatcher.choose(PLAIN).reason == "cost model"
    assert dispatcher.cheapest.cache_info()[:2] == (0, 1)


def test_explain_names_the_pin_that_it_follows(tmp_path, monkeypatch):
    layered(tmp_path, {GENERAL: THIRDS})
    monkeypatch.setenv("QUACK_AOT_PACKS", str(tmp_path / "0"))
    found = explain(*PLAIN[:3], epilogue="gated", gpu="h100")
    assert (found.config, found.split_k) == (THIRDS, 3)
    assert found.reason == "pinned for M of 100 to 100, for the call with its pre-activation"


@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
@pytest.mark.parametrize("rows", [(8,), (16,), (48,), (2048,), (3, 5)])
@pytest.mark.parametrize(("n", "k"), [(28672, 4096), (1024, 8192), (1030, 2048)])
def test_launches_cut_k_alike(driver, stand_in, activation, rows, n, k):
    def summing(store_preact):
        driver.launches.clear()
        gemm_act(x, weight.T, activation=activation, store_preact=store_preact)
        (main,) = (x for x in driver.launches if x.kernel.name.startswith("gemm"))
        cuts = "parts", "cluster_k", "part_steps", "whole_tiles", "raster_group", "along_m", "m"
        return main.params["parts"] == 1 or (main.kernel.name, *map(main.params.get, cuts))

    x, weight = (torch.empty(*size, k, dtype=torch.bfloat16) for size in (rows, (n,)))
    assert summing(False) == summing(True)


@pytest.mark.parametrize(
    ("dtype", "residual_dtype", "sum_dtype", "traffic"),
    [
        (torch.bfloat16, torch.bfloat16, None, "r4_w4"),
        (torch.bfloat16, torch.bfloat16, torch.float32, "r4_w4"),
        (torch.bfloat16, torch.float32, None, "r6_w6"),
        (torch.float32, torch.float32, torch.float16, "r8_w8"),
    ],
)
def test_a_norm_is_one_problem_whether_or_not_it_stores_the_sum(
    driver, stand_in, tmp_path, monkeypatch, dtype, residual_dtype, sum_dtype, traffic
):
    monkeypatch.setenv("QUACK_AOT_RECORD", str(record := tmp_path / "record"))
    shapes = list(itertools.product((1, 16, 96, 700), (64, 1001, 4096, 8192)))
    for shape in shapes:
        x, residual = (torch.empty(shape, dtype=x) for x in (dtype, residual_dtype))
        for needs_gradient in (False, True):
            rmsnorm(x.requires_grad_(needs_gradient), residual=residual, residual_dtype=sum_dtype)
        without, stored = driver.launches[-2:]
        assert not without.params["second"] and stored.params["second"]
        assert ("fp16" in stored.kernel.name) == (sum_dtype == torch.float16)
        assert stored.kernel.name.replace("fp16", "bf16") == without.kernel.name
        for name in ("lanes_log2", "span", "kept_span", "first_phase", "phase_step"):
            assert without.params[name] == stored.params[name]
    names = [f"rows_rmsnorm_bf16_general_{m}x{n}_{traffic}_s0" for m, n in shapes]
    assert list(map(str, read_shapes(record))) == names
    assert (str(RowProblem.general("rmsnorm", 1, 64)) in names) == (traffic == "r4_w4")
