"""New sizes are planned by replaying traces. Each plan must be the one that the planner makes."""

import contextlib
import random

import pytest
import torch
from support import packs
from support.resized import SERIES, draw_series, plan_without_memory

from quack_aot import batch_invariant, gemm, gemm_act, linear_func, rmsnorm
from quack_aot.core.tracing import Trace
from quack_aot.runtime import launch, traces
from quack_aot.runtime.device import use_pack

pytestmark = pytest.mark.usefixtures("stand_in")


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def contents(prepared):
    """`steps` has each launch's kernel, its grid and every byte of its parameters."""
    layouts = [(name, layout) for name, _, layout in prepared.allocators]
    claim = prepared.claim and (prepared.claim.func, prepared.claim.args)
    named = prepared.copies, prepared.slot_names, repr(prepared.slots), repr(prepared.problems)
    return prepared.steps, layouts, claim, named


@pytest.fixture
def planned(monkeypatch):
    """The op of each run of the planner, be it on sizes or on symbols."""
    ops, real = [], launch.run_planner
    monkeypatch.setattr(launch, "run_planner", lambda op, *x: ops.append(op) or real(op, *x))
    return ops


@pytest.fixture
def failures(monkeypatch):
    """Traces that raised, or that their own call cannot reach. The library would only be slow."""
    errors, real, real_note = [], Trace.record, traces.TraceTree.note_miss

    def note_miss(tree, place, function, argument):
        before = tree.code
        real_note(tree, place, function, argument)
        if tree.code != before and type(tree.replay(argument)) is int:
            errors.append(argument)

    def record(*arguments):
        try:
            return real(*arguments)
        except Exception as error:
            errors.append(error)
            raise

    monkeypatch.setattr(Trace, "record", record)
    monkeypatch.setattr(traces.TraceTree, "note_miss", note_miss)
    return errors


@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in (1, 2, 3))])
@pytest.mark.parametrize("series", SERIES)
def test_a_replayed_plan_is_the_planners(monkeypatch, planned, failures, series, seed):
    plan_without_memory(monkeypatch)
    real, replayed = launch.new_plan, []

    def compared(*call):
        before, prepared = len(planned), real(*call)
        replayed.append(len(planned) == before)
        assert contents(prepared) == contents(launch.run_planner(*call[:-1])), call
        return prepared

    monkeypatch.setattr(launch, "new_plan", compared)
    rng = random.Random(seed)
    for _ in range(24):
        with batch_invariant() if rng.random() < 0.15 else contextlib.nullcontext():
            for call in draw_series(rng, series, 40):
                call()
    assert not failures
    assert sum(replayed) > len(replayed) / 3 > 200


@pytest.mark.parametrize(
    "call",
    [
        lambda x, weight: gemm(x, weight.T),
        lambda x, weight: gemm(weight[None, :1], x.T[None]),
        lambda x, weight: linear_func(x[None], weight, weight[0]),
        lambda x, weight: gemm_act(x, weight.T, activation="swiglu"),
        lambda x, weight: rmsnorm(x, weight[0]),
    ],
)
def test_few_of_many_sizes_run_the_planner(monkeypatch, planned, call):
    plan_without_memory(monkeypatch)
    x, weight = empty(1000, 1024), empty(1024, 1024)
    for rows in range(1, len(x)):
        call(x[:rows], weight)
    assert 0 < len(planned) < len(x) / 8


def test_a_replayed_plan_computes_the_product(emulated, planned):
    a, b = (torch.randint(-2, 3, x).bfloat16() for x in ((48, 64), (64, 48)))
    for size in range(33, 48):
        planned.clear()
        assert torch.equal(gemm(a[:size], b[:, :size]), a[:size] @ b[:, :size])
    assert not planned


def warm_up():
    for rows in range(17, 24):
        gemm(empty(rows, 16), empty(16, 8))


def test_an_error_names_the_calls_own_sizes():
    warm_up()
    with pytest.raises(ValueError, match=r"A has shape \(24, 16\) and B \(8, 8\)"):
        gemm(empty(24, 16), empty(8, 8))


def test_a_new_size_is_announced_though_a_trace_holds(monkeypatch, capsys):
    warm_up()
    monkeypatch.setenv("QUACK_PRINT_AUTOTUNING", "1")
    gemm(empty(24, 16), empty(16, 8))
    assert "24x8x16" in capsys.readouterr().err


def test_a_trace_holds_only_for_its_gpu(driver, stand_in):
    warm_up()
    stand_in.ordinal = 1
    gemm(empty(24, 16), empty(16, 8))
    assert driver.launches[-1].context == driver.launches[0].context + 1


def test_another_pack_gets_no_old_trace(planned):
    warm_up()
    planned.clear()
    use_pack(0, packs.shipped().folder)
    gemm(empty(24, 16), empty(16, 8))
    assert planned


def test_a_full_tree_takes_no_more_traces(monkeypatch):
    monkeypatch.setattr(traces, "MAX_INSTRUCTIONS", 100)
    tree = traces.TraceTree()
    for size in range(1000):
        tree.note_miss(size // 2, lambda x: (list(range(x)),), size)
    assert 100 <= len(tree.code) // traces._INSTRUCTION.size < 110
