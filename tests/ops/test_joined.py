"""GEMMs over operands in several tensors, each run as a chain."""

import pytest
import torch
from support import packs
from support.operands import Operands, assert_exact
from torch.nn import functional as F

from quack_aot import GemmConfig, batch_invariant, gemm_gated, trace_kernel
from quack_aot.core.activations import GATED
from quack_aot.core.joined import WIDE_GATED
from quack_aot.core.problem import GemmProblem
from quack_aot.dispatch.dispatcher import Dispatcher
from quack_aot.dispatch.joined import Extent, choose_joined
from quack_aot.ops.gemm import joined
from quack_aot.ops.gemm.joined import Product
from quack_aot.packs.pack import Pack, write_pack
from quack_aot.runtime import collectives
from quack_aot.runtime.chain import Chain, Steps
from quack_aot.runtime.launch import run
from quack_aot.workloads.shapes import read_shapes


def in_chain(function, *arguments, **options):
    """`function(steps, *arguments, **options)`, as one plan."""
    leaves, tree = torch.utils._pytree.tree_flatten((arguments, options))
    tensors = {f"x{i}": x for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)}

    def body(steps, given, _):
        own = [given.get(f"x{i}", x) for i, x in enumerate(leaves)]
        arguments, options = torch.utils._pytree.tree_unflatten(own, tree)
        results = function(steps, *arguments, **options)
        results = results if isinstance(results, tuple) else (results,)
        return {f"y{i}": x for i, x in enumerate(results) if x is not None}

    results = run(Chain(body), tensors, ())
    return (results.get("y0"), results["y1"]) if "y1" in results else results["y0"]


def products_of(make, m, n, depths, layout="nt"):
    return [Product(*make.pair(m, n, k, layout)) for k in depths]


def gated_products(make, m, n, depths):
    products = products_of(make, m, n, depths)
    return [x._replace(b_up=make.ints(n, len(x.b)).T) for x in products]


def total(products, weight="b"):
    return sum(x.a.double() @ getattr(x, weight).double() for x in products)


def check_side_by_side(make, m, widths, k, rank=0, addends=False):
    a, n = make.ints(m, k), sum(widths)
    weights = [make.ints(x, k).T for x in widths]
    expected, options = a.double() @ torch.cat(weights, 1).double(), {}
    if rank:
        (options["extra"],) = extras = products_of(make, m, n, [rank])
        expected += total(extras)
    if addends:
        options.update(bias=make.ints(n), C=make.ints(m, n))
        expected += options["bias"] + options["C"]
    found = in_chain(joined.side_by_side, a, weights, **options)
    assert found.dtype == a.dtype and found.is_contiguous()
    assert_exact(found, expected)


def check_summed(make, m, n, depths, layout, addends=False, out_dtype=None):
    products, options = products_of(make, m, n, depths, layout), {}
    expected = total(products)
    if addends:
        options.update(bias=make.ints(n), C=make.ints(m, n, dtype=torch.float32))
        expected += options["bias"] + options["C"]
    found = in_chain(joined.summed, products, out_dtype=out_dtype, **options)
    assert found.dtype == (out_dtype or torch.bfloat16)
    assert_exact(found, expected)


def check_gated(make, m, n, depths, has_bias=False):
    products = gated_products(make, m, n, depths)
    bias = make.ints(2 * n) if has_bias else None
    gate, up = total(products), total(products, "b_up")
    if has_bias:
        gate, up = gate + bias[:n], up + bias[n:]
    preact, result = in_chain(joined.gated, products, "reglu", bias=bias, store_preact=True)
    assert_exact(preact, torch.stack((gate, up), -1).flatten(1))
    assert_exact(result, F.relu(gate) * up)
    nothing, alone = in_chain(joined.gated, products, "reglu", bias=bias, store_preact=False)
    assert nothing is None and torch.equal(alone, result)


def check_gated_gradient(make, m, n, depths):
    products, preact = (
        products_of(make, m, n, depths, "nn"),
        make.ints(m, 2 * n),
    )
    gate, up, grad = preact[:, ::2].double(), preact[:, 1::2].double(), total(products)
    found, result = in_chain(joined.gated_gradient, products, preact, "reglu")
    assert_exact(found, torch.cat((grad * up * (gate > 0), grad * F.relu(gate)), 1))
    assert_exact(result, F.relu(gate) * up)


@pytest.mark.parametrize("m", [0, 1, 37])
@pytest.mark.parametrize("widths", [(72,), (256, 128, 128), (40, 3, 21)], ids=str)
@pytest.mark.parametrize(("rank", "addends"), [(0, False), (0, True), (12, True)])
def test_weights_side_by_side(make, m, widths, rank, addends):
    check_side_by_side(make, m, widths, 136, rank, addends)


@pytest.mark.parametrize("layout", ["nt", "nn"])
@pytest.mark.parametrize("depths", [(72,), (200, 4), (64, 0, 33, 136)], ids=str)
@pytest.mark.parametrize(("addends", "out_dtype"), [(False, None), (True, torch.float32)])
def test_summed_products(make, layout, depths, addends, out_dtype):
    check_summed(make, 37, 88, depths, layout, addends, out_dtype)


def test_a_sum_is_rounded_once(make):
    ones = torch.ones(8, 8, dtype=torch.bfloat16, device=make.device)
    eye = torch.eye(8, dtype=torch.bfloat16, device=make.device)
    products = [Product(x * ones, eye.clone()) for x in (-256, 1, 256)]
    assert_exact(in_chain(joined.summed, products), ones)


@pytest.mark.parametrize("depths", [(72,), (136, 12)], ids=str)
@pytest.mark.parametrize("has_bias", [False, True])
def test_gated_sum(make, depths, has_bias):
    check_gated(make, 37, 88, depths, has_bias)


@packs.on_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("activation", list(GATED))
def test_storing_by_tma_gives_the_ordinary_kernels_bits(activation):
    make, config = Operands("cuda"), GemmConfig.parse(WIDE_GATED)
    x, gate, up = make.normal(2100, 520), make.normal(2312, 520).T, make.normal(2312, 520).T
    found = in_chain(
        joined.gated, [Product(x, gate, up)], activation, store_preact=True, config=config
    )
    expected = gemm_gated(x, gate, B_up=up, activation=activation, config=config)
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("depths", [(72,), (136, 12), (3, 8)], ids=str)
def test_gradient_of_a_gated_sum(make, depths):
    check_gated_gradient(make, 37, 88, depths)


def test_wrong_pieces_are_named(make):
    first, second = products_of(make, 8, 16, (24, 8))
    wrong = {
        "there are 5 products": [first] * 5,
        r"a has shape \(8, 24\) and b \(8, 16\)": [first, Product(first.a, second.b)],
        r"a product has shape \(7, 16\)": [first, Product(second.a[1:], second.b)],
        "a has dtype torch.float16": [first, Product(second.a.half(), second.b.half())],
        "b_up under a gated activation": [first, second._replace(b_up=second.b)],
    }
    for message, products in wrong.items():
        with pytest.raises((TypeError, ValueError), match=message):
            in_chain(joined.summed, products)
    with pytest.raises(ValueError, match=r"bias has shape \(40,\); it must be \(32,\)"):
        in_chain(joined.side_by_side, first.a, [first.b, first.b], bias=make.ints(40))


def test_steps_outside_a_chain(make):
    products = products_of(make, 37, 88, (200, 16))
    found = joined.summed(Steps(products[0].a.device, False), products)
    assert_exact(found, total(products))


@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_pieces_in_any_layout_are_one_sum_inside_batch_invariant(make, layout):
    products = products_of(make, 37, 88, (72,), layout)
    products += [*products_of(make, 37, 88, (24,), "tn"), *products_of(make, 37, 88, (1,), "tt")]
    with batch_invariant():
        assert_exact(in_chain(joined.summed, products), total(products))


@packs.on_hopper
class TestChoice:
    """On an H100, with launches that are recorded and not run."""

    @staticmethod
    def matrix(rows, cols):
        return torch.empty(rows, cols, dtype=torch.bfloat16)

    def qkv(self, m, widths=(2048, 1024, 1024), k=2048, rank=0, **options):
        weights = [self.matrix(x, k).T for x in widths]
        if rank:
            options["extra"] = Product(self.matrix(m, rank), self.matrix(sum(widths), rank).T)
        return self.kernels(joined.side_by_side, self.matrix(m, k), weights, **options)

    def with_lora(self, m, n=4096, k=2048, has_up=False):
        def weight(depth):
            return self.matrix(n, depth).T

        return [
            Product(self.matrix(m, x), weight(x), weight(x) if has_up else None) for x in (k, 16)
        ]

    @staticmethod
    def kernels(function, *arguments, **options):
        with trace_kernel("joined") as launches:
            in_chain(function, *arguments, **options)
        return [x.kernel for x in launches if not x.kernel.startswith(("clear", "reduce"))]

    @staticmethod
    def is_joined(kernels):
        return len(kernels) == 1 and kernels[0].startswith("joined_")

    @pytest.mark.parametrize("m", [512, 8192])
    def test_training_takes_one_kernel_and_no_copy(self, stand_in, m):
        assert self.is_joined(self.qkv(m)) and self.is_joined(self.qkv(m, rank=48))
        assert self.is_joined(self.qkv(m, (896, 128, 128), 896))
        assert self.is_joined(self.kernels(joined.summed, self.with_lora(m)))
        gated = self.with_lora(m, has_up=True)
        assert self.is_joined(self.kernels(joined.gated, gated, "swiglu", store_preact=True))
        back = [Product(self.matrix(m, k), self.matrix(k, 4096)) for k in (2048, 16)]
        assert self.is_joined(self.kernels(joined.summed, back))
        preact = self.matrix(m, 8192)
        assert self.is_joined(self.kernels(joined.gated_gradient, back, preact, "swiglu"))

    def test_decoding_and_widths_off_the_tiles_take_a_gemm_for_each_weight(self, stand_in):
        for kernels in self.qkv(1), self.qkv(8192, (576, 192, 192), 576):
            assert len(kernels) == 3 and all(x.startswith("gemm_") for x in kernels)

    @pytest.mark.parametrize("m", [1, 8, 100, 1000, 9000])
    def test_batch_invariant_sums_all_of_k_in_one_kernel(self, driver, stand_in, m):
        with batch_invariant():
            assert self.is_joined(self.qkv(m, rank=16))
            assert self.is_joined(self.kernels(joined.summed, self.with_lora(m)))
        assert {x.params["parts"] for x in driver.launches} == {1}

    @pytest.mark.parametrize("m", [1, 48, 64, 256, 1024])
    def test_storing_the_preactivation_changes_no_kernel(self, driver, stand_in, m):
        found, products = [], self.with_lora(m, 6144, has_up=True)
        for store_preact in (True, False):
            driver.launches.clear()
            in_chain(joined.gated, products, "swiglu", store_preact=store_preact)
            found.append([(x.kernel.name, x.params.get("parts")) for x in driver.launches])
        assert found[0] == found[1]

    @pytest.mark.parametrize("store_preact", [True, False])
    @pytest.mark.parametrize("pieces", [1, 2])
    def test_a_heavy_gated_gemm_stores_by_tma(self, driver, stand_in, store_preact, pieces):
        products = self.with_lora(8192, 6144, has_up=True)[:pieces]
        (kernel,) = self.kernels(joined.gated, products, "swiglu", store_preact=store_preact)
        assert kernel.startswith("joined_") and driver.launches[-1].params["by_tma"]

    @pytest.mark.parametrize("is_pinned", [False, True])
    def test_only_a_users_pin_takes_a_heavy_gated_gemm_from_that_kernel(self, tmp_path, is_pinned):
        whole = GemmProblem.parse("gemm_gated_bf16_nt_8192x12288x2048_general")
        pins = {str(whole._replace(m=0)): [(8192, 8192, str(packs.PINGPONG))]} if is_pinned else {}
        write_pack(tmp_path, packs.ARCH, [], [packs.h100_table(pins=pins)])
        dispatcher = Dispatcher(packs.shipped(), packs.h100(), [Pack(tmp_path)])
        choice = choose_joined(dispatcher, whole, (Extent(0, whole.n, 0, whole.k),), False)
        assert (choice and str(choice.config.compiled())) == (None if is_pinned else WIDE_GATED)

    def test_a_light_gated_gemm_takes_an_ordinary_kernel(self, stand_in):
        products = self.with_lora(512, 6144, has_up=True)[:1]
        (kernel,) = self.kernels(joined.gated, products, "swiglu", store_preact=True)
        assert kernel.startswith("gemm_")

    def test_a_distributed_job_gets_the_dynamic_scheduler(self, driver, stand_in, monkeypatch):
        self.qkv(4096)
        assert not driver.launches[-1].params["ticket"]
        group = type("Group", (), {"size": lambda self: 2})()
        monkeypatch.setattr(collectives.C10D._world, "default_pg", group)
        assert self.is_joined(self.qkv(4096)) and driver.launches[-1].params["ticket"]

    def test_the_whole_problem_is_recorded_and_printed(
        self, stand_in, tmp_path, monkeypatch, capsys
    ):
        monkeypatch.setenv("QUACK_AOT_RECORD", str(record := tmp_path / "record.txt"))
        monkeypatch.setenv("QUACK_PRINT_AUTOTUNING", "1")
        self.qkv(4096, rank=16)
        (problem,) = read_shapes(record)
        (line,) = capsys.readouterr().err.splitlines()
        assert problem == GemmProblem(4096, 4096, 2048 + 16)
        assert f"{problem}: persistent_" in line and "joined from 4 pieces" in line

    def test_a_config_that_cannot_run_is_refused(self, stand_in):
        with pytest.raises(ValueError, match="start at the columns 896, 1024, off the tiles"):
            self.qkv(64, (896, 128, 128), config=packs.COOPERATIVE)
        with pytest.raises(ValueError, match="has no joined kernel for gemm_bf16_nt"):
            self.qkv(64, config=packs.baked("split")[0])
        with batch_invariant(), pytest.raises(ValueError, match="splits K"):
            self.qkv(64, config=GemmConfig(cluster_m=2, split_k=2))
