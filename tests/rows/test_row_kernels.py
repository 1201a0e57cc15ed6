"""Each baked row kernel on the edges of its teams, its slots and its grid."""

import random
import re

import pytest
import torch
from support import packs
from support.layers import leaf, wide
from support.operands import View
from support.row_ops import OPS, assert_rounded

from quack_aot.core.rows import KINDS, RowConfig, RowVariant
from quack_aot.dispatch.dispatcher import Choice, Dispatcher
from quack_aot.dispatch.row_cost import RowCandidate, RowWork, shape_of
from quack_aot.generator.spaces.ops.rows import required
from quack_aot.generator.spaces.rows import launches
from quack_aot.runtime.device import use_pack
from quack_aot.runtime.launch import forget_plans
from quack_aot.testing import cases, edges, row_case, tensors
from quack_aot.testing.checks import is_close

KERNELS = [name for name in packs.shipped().kernels if name.startswith("rows_")]
SLOW = pytest.mark.slow


def first_of(kind, dtype, form, fits):
    own = (x for x in KERNELS if x.startswith(RowVariant(kind, dtype, form).kernel("")))
    return next(x for x in own if x.endswith("_fits") == fits)


FORMS = ("fp16", "aligned", True), ("bf16", "odd", True), ("bf16", "general", False)
SAMPLE = [first_of(kind, *x) for kind in KINDS for x in FORMS]


def first_fault(name):
    torch.manual_seed(0)
    return cases.first_fault(name)


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(tensors, "DEVICE", "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_on_the_gpu(name):
    assert first_fault(name) is None


@pytest.mark.parametrize(
    "name", [x if x in SAMPLE else pytest.param(x, marks=SLOW) for x in KERNELS]
)
def test_interpreted(emulated, on_cpu, name):
    assert first_fault(name) is None


def test_a_gradient_that_cancels_is_not_a_fault(on_cpu, monkeypatch):
    def failures_of_pytorch():
        torch.manual_seed(0)
        group, count = RowVariant("layernorm_backward", "bf16", "general"), 0
        for _ in range(100):
            case = edges.row_case(group, edges.RowEdge(6, 3, None), 0).operands()
            leaves = case.leaves()
            found = case.gradients(case.forward(*leaves), leaves)
            count += not all(map(is_close, found, case.expected()))
        return count

    assert failures_of_pytorch() == 0
    monkeypatch.setattr(row_case, "is_ill_conditioned", lambda case: False)
    assert failures_of_pytorch() > 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_candidate_is_checked_with_no_table(emulated, on_cpu, tmp_path, kind):
    use_pack(0, packs.pack_with(tmp_path).folder)
    group = RowVariant(kind, "bf16", "odd")
    case = edges.row_case(group, edges.RowEdge(4, 77, None), 0).operands()
    option = RowVariant.split(required(str(group))[0])[1]
    assert case.is_right(RowConfig.parse(option), case.expected())


@pytest.mark.parametrize("name", [first_of(x, "bf16", "odd", False) for x in KINDS])
def test_a_kernel_that_writes_nothing_is_found(stand_in, driver, on_cpu, name):
    assert re.match(r"wrong on \d+ rows of 65, plain", first_fault(name))
    assert name in {x.kernel.name for x in driver.launches}


@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=SLOW) for x in range(1, 30))])
def test_random_layouts_under_any_config(make, monkeypatch, request, seed):
    """Whatever a retune picks must suit whatever lies in memory."""
    rng = random.Random(seed)
    request.addfinalizer(forget_plans)

    def choose(_, problem, invariant):
        own = (RowVariant.split(x) for x in KERNELS)
        kernel = rng.choice([RowConfig.parse(x) for group, x in own if group == problem.variant])
        gpu, work = packs.h100(), RowWork.of(problem)
        shapes = {x: shape_of(work, RowCandidate.of(x, gpu)) for x in launches(kernel)}
        legal = [x for x, shape in shapes.items() if int(shape.blocks) in gpu.cluster_sizes]
        config = rng.choice([x for x in legal if shapes[x].fits or not kernel.fits])
        return Choice(None, config, "drawn", None)

    monkeypatch.setattr(Dispatcher, "choose", choose)

    def operand(*shape):
        order, step = rng.choice("nnnnnb"), rng.choice((1, 1, 1, 1, 2))
        view = View(order, step, rng.choice((1, 1, 3, 8)), rng.choice((0, 0, 1, 4, 6)))
        return make.normal(*shape, dtype=rng.choice(dtypes), view=view)

    for _ in range(20):
        op, n = rng.choice(list(OPS.values())), rng.randint(9, 2 ** rng.randint(4, 12))
        dtypes = rng.choice(([torch.bfloat16], [torch.bfloat16, torch.float32]))
        x = operand(rng.randint(1, 3), rng.randint(1, 9), n)
        tensors = [leaf(y) for y in (x, *(operand(n) for _ in range(op.shared)))]
        out, wide_tensors = op.ours(*tensors), [wide(y) for y in tensors]
        expected, dy = op.plain(*wide_tensors), operand(*out.shape).to(out.dtype)
        assert_rounded(out, expected)
        found = torch.autograd.grad(out, tensors, dy)
        for pair in zip(found, torch.autograd.grad(expected, wide_tensors, dy), strict=True):
            op.same(*pair)
