"""A call on new sizes reuses parts of older plans. It must launch what it would without them."""

import random

import pytest
import torch
from support.resized import SERIES, draw_series, launch_at_fixed_addresses

from quack_aot import gemm, rmsnorm
from quack_aot.ops.gemm import any_rows, checks
from quack_aot.planning.gemm import kernel_launch
from quack_aot.planning.rows import plan as row_plan
from quack_aot.runtime.device import get_device
from quack_aot.runtime.launch import prepare

pytestmark = pytest.mark.usefixtures("stand_in")

SHARED_PARTS = (
    any_rows.on_two_rows,
    checks.check_signature,
    kernel_launch.plan_grid,
    row_plan.set_up,
    row_plan.plan_block,
)


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def forget():
    for cache in (prepare, get_device(0).dispatcher.cheapest, *SHARED_PARTS):
        cache.cache_clear()


def outcome(driver, call):
    driver.launches.clear()
    results = call()
    results = [x for x in (results if isinstance(results, tuple) else [results]) if x is not None]
    return [*driver.launches], [(x.shape, x.stride(), x.dtype) for x in results]


@pytest.mark.parametrize("series", SERIES)
def test_a_call_launches_the_same_whatever_came_before(driver, monkeypatch, series):
    launch_at_fixed_addresses(monkeypatch)
    rng = random.Random(0)
    calls = [call for _ in range(30) for call in draw_series(rng, series, 8)]
    found = [outcome(driver, call) for call in calls]
    assert sum(bool(launches) for launches, _ in found) > len(calls) / 2

    monkeypatch.setattr(any_rows, "on_two_rows", lambda *_: None)
    for call, after_others in zip(calls, found, strict=True):
        forget()
        assert outcome(driver, call) == after_others


def test_new_rows_reuse_what_does_not_depend_on_them():
    forget()
    x, weight = empty(1024, 512), empty(512, 512)
    for rows in range(1017, 1025):
        rmsnorm(gemm(x[:rows], weight.T), weight[0])
    assert prepare.cache_info().misses == 16
    assert [cache.cache_info().misses for cache in SHARED_PARTS] == [1] * len(SHARED_PARTS)
    assert all(cache.cache_info().maxsize for cache in SHARED_PARTS)


def test_an_error_names_the_calls_own_rows():
    with pytest.raises(ValueError, match=r"A has shape \(24, 16\) and B \(8, 8\)"):
        gemm(empty(24, 16), empty(8, 8))
