"""Ordering choices by expert and the sums over their rows, as one chain, against plain loops."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.operands import assert_exact, slow_copy

from quack_aot import topk, trace_kernel
from quack_aot.core.routing import MAX_EXPERTS
from quack_aot.ops.experts.order import order_by_expert
from quack_aot.ops.experts.sums import choice_gradients, group_sums, sum_choices
from quack_aot.planning.experts.order import ONE_BLOCK_CHOICES
from quack_aot.runtime.chain import Chain, Steps
from quack_aot.runtime.launch import run
from quack_aot.testing.views import View

STRAY = [-1, -(2**31), 2**31, 2**32, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63)]
on_a_gpu = pytest.mark.parametrize(
    "make", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def every_step(steps, given, experts):
    index, weights, dout = given["index"], given["weights"], given["dout"]
    order, fp32 = order_by_expert(steps, index, weights, experts), torch.float32
    return order._asdict() | {
        "out": sum_choices(steps, given["y"], order.rows, weights, dout, fp32),
        "d_weights": choice_gradients(
            steps, order.scales, order.rows, fp32, dout, given["bias"], index
        ),
        "d_bias": group_sums(steps, dout, order.offsets, order.tokens, order.scales, fp32),
    }


EVERY_STEP = Chain(every_step)


def operands(make, index, experts, width):
    """The weights of stray choices, and the rows of y that are in no group, are NaN."""
    is_valid, y = (index >= 0) & (index < experts), make.ints(index.numel(), width)
    y[int(is_valid.sum()) :] = math.nan
    weights = make.ints(*index.shape).masked_fill_(~is_valid, math.nan)
    others = {"dout": make.ints(len(index), width), "bias": make.ints(experts, width)}
    return {"index": index, "weights": weights, "y": y, **others}


def by_loops(given, experts):
    index, (_, k) = given["index"].tolist(), given["index"].shape
    weights, y, dout, bias = (given[x].cpu().float() for x in ("weights", "y", "dout", "bias"))
    tokens, scales, offsets = torch.full((len(y),), -1), torch.zeros(len(y)), [0]
    rows, d_weights = torch.full(weights.shape, -1), torch.zeros(weights.shape)
    out, d_bias, row = dout.clone(), torch.zeros(bias.shape), 0
    for e in range(experts):
        for t, j in ((t, j) for t in range(len(index)) for j in range(k) if index[t][j] == e):
            rows[t, j], tokens[row], scales[row] = row, t, weights[t, j]
            out[t] += weights[t, j] * y[row]
            d_weights[t, j] = weights[t, j] + dout[t] @ bias[e]
            d_bias[e] += weights[t, j] * dout[t]
            row += 1
        offsets.append(row)
    order = {"offsets": torch.tensor(offsets), "tokens": tokens, "scales": scales, "rows": rows}
    return order | {"out": out, "d_weights": d_weights, "d_bias": d_bias}


def check(found, given, experts):
    for name, expected in by_loops(given, experts).items():
        assert_exact(found[name].cpu(), expected)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    tokens=st.integers(0, 40),
    k=st.integers(0, 9),
    experts=st.integers(0, 9),
    width=st.sampled_from([0, 1, 8, 21, 72]),
    pool=st.lists(st.integers(0, 9) | st.sampled_from(STRAY), min_size=1, max_size=8),
)
def test_any_routing(make, tokens, k, experts, width, pool):
    picks = torch.randint(len(pool), (k, tokens), generator=torch.Generator().manual_seed(k))
    tensors = operands(make, torch.tensor(pool)[picks].to(make.device).T, experts, width)
    check(run(EVERY_STEP, dict(tensors), experts), tensors, experts)


def test_two_launches_within_a_chain_and_a_broadcast_routing(make):
    index = torch.tensor([2, 7, 0, 2], dtype=torch.int32, device=make.device)
    tensors = operands(make, index.expand(ONE_BLOCK_CHOICES // 4 + 1, 4), 3, 8)
    check(run(EVERY_STEP, dict(tensors), 3), tensors, 3)


@pytest.mark.parametrize(("choices", "launches"), [(0, 1), (ONE_BLOCK_CHOICES, 1), (10**6, 2)])
def test_few_choices_take_one_launch(stand_in, choices, launches):
    index, steps = torch.empty(choices, 1, dtype=torch.int32), Steps(torch.device("cpu"), False)
    with trace_kernel("test") as made:
        order_by_expert(steps, index, index.view(torch.float32), 128)
    assert len(made) == launches


def test_alignment_changes_no_bits(make):
    index = torch.randint(3, (40, 3), generator=torch.Generator().manual_seed(0)).to(make.device)
    shapes = {"weights": (40, 3), "y": (120, 272), "dout": (40, 272), "bias": (3, 272)}
    aligned = {name: make.normal(*shape) for name, shape in shapes.items()}
    shifted = {x: make.out(*y.shape, view=View(offset=1)).copy_(y) for x, y in aligned.items()}
    first, second = (run(EVERY_STEP, {"index": index, **x}, 3) for x in (aligned, shifted))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_offsets_that_lie_outside_the_rows_are_clamped(make):
    y, steps = make.ints(6, 8), Steps(torch.device(make.device), False)
    offsets = torch.tensor([-5, 2, 2**31 - 1, 2**31 - 1], dtype=torch.int32, device=y.device)
    expected = torch.stack([x.sum(0) for x in y.split([2, 4, 0])])
    assert_exact(group_sums(steps, y, offsets, None, None, torch.float32), expected)


@on_a_gpu
def test_a_replayed_graph_follows_the_new_routing(make):
    old, new = (operands(make, make.ints(700, 7).long() * step, 5, 40) for step in (1, -2))
    run(EVERY_STEP, dict(old), 5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = run(EVERY_STEP, dict(old), 5)
    for name, x in old.items():
        x.copy_(new[name])
    graph.replay()
    check(found, new, 5)


@on_a_gpu
def test_each_kernel_waits_for_the_one_before(make):
    steps, late = Steps(torch.device("cuda", 0), False), make.out(64, 64)
    rows = torch.arange(64, dtype=torch.int32, device="cuda").view(-1, 1)
    readers = (
        lambda: topk(late, 4)[0],
        lambda: torch.ops.quack_aot.route_backward(
            late[:, :1], rows, None, late.dtype, 64, "none", False, 1.0
        ),
        lambda: order_by_expert(steps, rows, late[:, :1], 64).scales,
        lambda: sum_choices(steps, late, rows, None, None, late.dtype),
        lambda: choice_gradients(steps, late[0], rows, late.dtype),
        lambda: group_sums(steps, late, rows[::9, 0], None, None, late.dtype),
    )
    copy, values = slow_copy(make, late)
    for read in readers:
        late.copy_(values)
        expected = read()
        late.fill_(math.nan)
        copy()
        assert_exact(read(), expected)


@on_a_gpu
@pytest.mark.parametrize("experts", [8, 1024])
def test_millions_of_choices(make, experts):
    index = torch.randint(-1, experts, (500_001, 8), generator=make.generator, device="cuda")
    weights = make.normal(*index.shape)
    order = order_by_expert(Steps(index.device, False), index, weights, experts)
    ordered, choices = index.flatten().sort(stable=True)
    choices, count = choices[ordered >= 0], int(order.offsets[-1])
    assert_exact(order.offsets.diff(), ordered[ordered >= 0].bincount())
    assert_exact(order.tokens[:count], choices // 8)
    assert_exact(order.scales[:count], weights.flatten()[choices])
    assert_exact(order.rows.flatten()[choices], torch.arange(count, device="cuda"))
    assert (order.tokens[count:] == -1).all() and (order.rows[index < 0] == -1).all()


INDEX, Y = torch.zeros(4, 2, dtype=torch.int32), torch.zeros(8, 16)
HUGE = torch.empty(2**28, 5, dtype=torch.int32, device="meta")
WRONG = [
    (order_by_expert, (INDEX.float(), INDEX.float(), 3), "top_k_index is torch.float32"),
    (order_by_expert, (INDEX, Y, 3), r"top_k_weights has shape \(8, 16\); it must be \(4, 2\)"),
    (order_by_expert, (INDEX, INDEX.float(), MAX_EXPERTS + 1), "8193 experts; the most is 8192"),
    (order_by_expert, (HUGE, HUGE.float(), 3), "the most is 1073741824"),
    (sum_choices, (Y, INDEX.long(), None, None, Y.dtype), "rows is torch.int64"),
    (sum_choices, (Y, INDEX, None, Y, Y.dtype), r"plus has shape .*\(4, 16\)"),
    (sum_choices, (Y, INDEX, None, None, torch.float64), "dtype is torch.float64"),
    (choice_gradients, (Y[0], INDEX, Y.dtype, None, Y), "bias2 needs dout and top_k_index"),
    (group_sums, (Y, INDEX[0], None, Y[0], Y.dtype), r"scales has shape \(16,\); it must be \(8\)"),
    (group_sums, (Y, INDEX[0, :0], None, None, Y.dtype), "offsets is empty"),
]


@pytest.mark.parametrize(("step", "arguments", "message"), WRONG)
def test_a_wrong_call_is_named(step, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        step(Steps(arguments[0].device, False), *arguments)
