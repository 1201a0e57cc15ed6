"""New sizes are planned by replaying traces. Each plan must be the one that the planner makes."""

import contextlib
import random

import pytest
import torch
from support import packs
from support.forms import FORMS
from support.operands import Operands
from support.resized import SERIES, altered, draw_series, plan_without_memory, with_gradient
from support.row_ops import OPS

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


def call_once(name):
    make = Operands("cpu")
    if name in FORMS:
        FORMS[name].run(FORMS[name].arguments(make, 40, 48, 64))
    elif name in OPS:
        with_gradient(OPS[name].ours, *OPS[name].tensors(make, make.normal(40, 64)))
    else:
        with_gradient(rmsnorm, empty(40, 3, 64), empty(3, 64))


@pytest.mark.parametrize("name", [*FORMS, *OPS, "norm of heads"])
def test_no_altered_call_gets_past_the_guards(monkeypatch, planned, failures, name):
    """Many of these calls are wrong, and no replay may take one that the planner refuses."""
    plan_without_memory(monkeypatch)
    calls, real, rng = [], launch.new_plan, random.Random(0)
    monkeypatch.setattr(launch, "new_plan", lambda *call: calls.append(call) or real(*call))
    call_once(name)

    def outcome(plan, *call):
        try:
            return contents(plan(*call))
        except (TypeError, ValueError) as error:
            return str(error)

    replays = 0
    for op, described, options, any_order, in_group in calls:
        for other in [described] * 3 + [altered(rng, described) for _ in range(300)]:
            call = op, other, options, any_order
            expected, before = outcome(launch.run_planner, *call), len(planned)
            assert outcome(real, *call, in_group) == expected, call
            replays += len(planned) == before
    assert replays > 20 and not failures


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


@pytest.mark.parametrize(("right", "wrong"), [(2, 2.0), (1, True)])
def test_a_trace_holds_only_for_its_options_types(right, wrong):
    for rows in range(17, 24):
        gemm(empty(rows, 256), empty(256, 8), split_k=right)
    with pytest.raises(ValueError, match="split_k must be a positive int"):
        gemm(empty(24, 256), empty(256, 8), split_k=wrong)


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
