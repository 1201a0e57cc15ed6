"""Sizes, strides and addresses of the kinds that have broken other kernel libraries."""

import random

import pytest
import torch
from support import packs
from support.operands import Operands, View, assert_exact, check, exact
from support.packs import each_way

from quack_aot import SplitKMode, gemm, gemm_add
from quack_aot._launcher import describe
from quack_aot.ops.arguments import DTYPE_NAMES
from quack_aot.ops.gemm.plain import GEMM
from quack_aot.planning.gemm.call import Request
from quack_aot.planning.gemm.normalise import normalise
from quack_aot.planning.gemm.plan import plan_gemm
from quack_aot.runtime.launch import MAX_PLANS, read_description
from quack_aot.testing.cases import first_fault

PADDED = View(pitch_multiple=16)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", packs.gemm_kernels())
def test_tile_edges(kernel):
    assert first_fault(kernel) is None


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(16, 1024), (16, 1023), (1024, 16), (1023, 16)])
def test_over_two_billion_elements(n, k):
    # The rows repeat with an odd period, so an index that wraps lands on other values.
    make, period = Operands("cuda"), 4099
    (a, b), repeats = make.pair(period, n, k), 2**31 // (period * max(n, k)) + 2
    expected, tall = exact(a, b).bfloat16(), a.repeat(repeats, 1)
    out = torch.empty(repeats, period, n, dtype=a.dtype, device=a.device)
    for config in (None, packs.COOPERATIVE, *packs.baked(packs.SPLIT)[:1]):
        gemm(tall, b, out.fill_(torch.nan).view(-1, n), config=config)
        assert (out == expected).all(), config


@pytest.mark.gpu
@each_way
@pytest.mark.parametrize("offset", [0, 1])
def test_a_row_stride_of_a_billion(way, offset):
    make = Operands("cuda")
    buffer = torch.empty(2**31 + 1024, dtype=torch.bfloat16, device=make.device)
    a, b, c, out = (buffer.as_strided((3, 128), (2**30, 1), offset + 256 * i) for i in range(4))
    for x in (a, b, c):
        x.copy_(make.ints(3, 128))
    check(a, b.T, **way)
    square = make.ints(128, 128).T
    assert_exact(gemm_add(a, square, c, out.fill_(torch.nan), **way), exact(a, square, c))


def test_a_batch_of_65536(make):
    check(*make.pair(16, 16, 8, batch=(65536,)))


@pytest.mark.gpu
@each_way
def test_a_batch_of_65536_in_each_family(way):
    check(*Operands("cuda").pair(16, 16, 8, batch=(65536,)), **way)


@each_way
def test_each_argument_in_turn_off_alignment(make, way):
    for shifted in (None, "a", "b", "C", "out", "bias", "alpha"):
        at = {shifted: View(offset=1)}.get
        a, b = (
            make.ints(*x, view=at(name, View())) for name, x in (("a", (40, 256)), ("b", (72, 256)))
        )
        check(
            a,
            b.T,
            make.ints(40, 72, view=at("C", View())),
            out=make.out(40, 72, view=at("out", View())),
            bias=make.ints(72, view=at("bias", View())),
            alpha=make.ints(1, dtype=torch.float32, view=at("alpha", View())).fill_(2),
            **way,
        )


@pytest.mark.parametrize("n", [1, 7, 769, 50257])
@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_odd_n(make, n, layout):
    for m in (1, 17, 136):
        check(*make.pair(m, n, 24, layout), bias=make.ints(n), out=make.out(m, n))


@each_way
def test_every_second_column(make, way):
    view = View(step=2)
    a, b, c = (make.ints(*x, view=view) for x in ((40, 200), (72, 200), (40, 72)))
    check(a, b.T, c, bias=make.ints(72, view=view), out=make.out(40, 72, view=view), **way)


def test_strides_of_zero(make):
    a, b = make.pair(40, 72, 56, batch=(2,))
    c, bias = make.ints(2, 40, 72), make.ints(2, 72)
    for index in ((0,), (slice(None), slice(1)), (..., slice(1))):
        x, y, z, w = (t[index].expand(t.shape) for t in (a, b, c, bias))
        check(x, b, z, bias=bias)
        check(a, y, c, bias=w)
        check(x, y)


def test_slices_and_strides_of_single_rows(make):
    check(make.ints(2, 5, 24)[:, :3, :8], make.ints(8, 16))
    check(make.ints(2, 5, 24)[:, 1:4, 8:16], make.ints(2, 8, 16))
    row = make.ints(64).as_strided((1, 64), (7, 1))
    check(row, make.ints(64, 40))
    check(make.ints(40, 64), row.T)
    check(row.T, row)
    check(make.ints(200).as_strided((17, 64), (8, 1)), make.ints(64, 40))


@each_way
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_ragged_store_leaves_the_rest_of_the_row(make, way, dtype):
    check(*make.pair(2, 9, 8), out=make.out(2, 9, dtype=dtype, view=PADDED), **way)


def test_a_column_major_output(make):
    for layout, bias in (("nt", None), ("nn", None), ("nt", make.ints(72))):
        out = make.out(40, 72, view=View("t"))
        check(*make.pair(40, 72, 56, layout), make.ints(40, 72), out=out, bias=bias)


@pytest.mark.parametrize("shape", [(2, 0, 8, 8), (2, 8, 0, 8), (0, 8, 8, 8), (2, 8, 9, 0)], ids=str)
def test_empty_sizes(make, shape):
    batch, m, n, k = shape
    a, b = make.pair(m, n, k, batch=(batch,))
    check(a, b)
    check(a, make.ints(k, n), split_k=4, config=packs.COOPERATIVE)
    terms = {"bias": make.ints(batch, n), "beta": make.scalar(-2)}
    check(a, b, make.ints(batch, m, n), out=make.out(batch, m, n, view=PADDED), **terms)


@each_way
@pytest.mark.parametrize("n", [72, 37])
def test_c_is_not_read_when_beta_is_zero(make, way, n):
    a, b = make.pair(40, n, 256)
    for beta in (0.0, -0.0, 0, make.scalar(0)):
        check(a, b, make.out(40, n), beta=beta, **way)
        out = make.out(40, n, dtype=torch.float32)
        check(a, b, out, out=out, beta=beta, **way)


def test_the_order_of_calls_changes_nothing(make):
    for n in (128, 256, 128):
        check(*make.pair(64, n, 64))
    memory = make.ints(2, 64 * 64)
    for dtype, rows in ((torch.bfloat16, 64), (torch.bfloat16, 32), (torch.float16, 32)):
        a, b = memory.view(dtype).copy_(make.ints(2, 64 * 64)).view(2, rows, -1)
        check(a, b.T)
        check(a.T, b)


@pytest.mark.gpu
def test_more_shapes_than_plans_hold_no_gpu_memory():
    a, b = Operands("cuda").pair(MAX_PLANS + 500, 8, 9)
    before = torch.cuda.memory_allocated()
    for m in range(1, len(a)):
        gemm(a[:m], b)
    assert torch.cuda.memory_allocated() <= before
    check(a[:1], b)


def random_call(make, rng):
    def size(largest):
        near_a_tile = 2 ** rng.randint(3, largest.bit_length() - 1) + rng.randint(-1, 1)
        any_size = rng.randint(1, largest)
        return rng.choice([rng.randint(1, 9), near_a_tile, any_size, *[any_size // 8 * 8 + 8] * 3])

    def view():
        step, offset = rng.choice([(1, 0)] * 5 + [(1, 1), (1, 8), (2, 0), (3, 5)])
        return View(rng.choice("nnttb"), step, rng.choice([1, 8, 8, 24]), offset)

    def maybe(shape):
        return rng.choice([shape, shape, ()])

    m, n, k, batch = size(400), size(400), size(1500), rng.choice([(), (), (1,), (2,), (5,)])
    dtype = rng.choice(list(DTYPE_NAMES))
    types, a_batch = [dtype, dtype, torch.float32], maybe(batch)
    call = {
        "a": make.ints(*a_batch, m, k, dtype=dtype, view=view()),
        "b": make.ints(*(maybe(batch) if a_batch else batch), k, n, dtype=dtype, view=view()),
        "out": make.out(*batch, m, n, dtype=rng.choice(types), view=view()),
        "alpha": rng.choice([1.0, -0.5, make.scalar(2)]),
    }
    if rng.random() < 0.4:
        call["bias"] = make.ints(*maybe(batch), n, dtype=rng.choice(types), view=view())
    if rng.random() < 0.4:
        call["C"] = make.ints(*batch, m, n, dtype=rng.choice(types), view=view())
        call["beta"] = rng.choice([1.0, 0.0, -2.0, make.scalar(3)])
    return call


def random_options(call, rng):
    """Any kernel that is baked for the layout in which the call will run."""
    names = {"a": "A", "b": "B", "out": "out", "C": "C", "bias": "bias"}
    described = describe({names[x]: call[x] for x in names if x in call})
    layouts, _ = read_description(described)
    normal = normalise(GEMM.op.check(layouts, {}), may_transpose=False)._replace(tensors={})
    problem = plan_gemm(packs.h100_dispatcher(), normal, Request()).problem
    config = rng.choice([None, rng.choice(packs.baked(None, problem.dtype, problem.layout))])
    can_split = config is None or config.family != "gemv"
    return {
        "config": config,
        "split_k": rng.choice([None, None, 2, rng.randint(1, 24)]) if can_split else None,
        "split_k_mode": rng.choice(list(SplitKMode)),
        "dynamic_scheduler": rng.random() < 0.3,
    }


@pytest.mark.parametrize("seed", range(10))
def test_random_shapes_and_views(make, seed):
    rng = random.Random(seed)
    for _ in range(30):
        call = random_call(make, rng)
        options = random_options(call, rng)
        tensors = describe(call)
        print(tensors, options)  # a failure's report ends with the call that failed
        check(**call, **options)
