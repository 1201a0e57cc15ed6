"""The joined GEMM kernels on their edge cases: emulated, interpreted and broken."""

from dataclasses import replace

import pytest
from support import interpreted, packs

from quack_aot.core.joined import PREFIX
from quack_aot.generator.spaces import joined, support
from quack_aot.generator.tuning.runner.kernel_cache import KernelCache
from quack_aot.generator.tuning.stages import verify
from quack_aot.packs.pack import Pack
from quack_aot.testing import tensors
from quack_aot.testing.cases import edge_cases, first_fault, is_right

if packs.ARCH != "sm_90a":
    pytest.skip("it names Hopper's own kernels", allow_module_level=True)
KERNELS = [x.name for x in joined.specs(packs.ARCH)]
SAMPLE = [
    "joined_gemm_bf16_nt_persistent_192x128x64_c1x2_s5_pingpong",
    "joined_gemm_fp16_nn_persistent_128x256x64_c2x1_s4",
    "joined_gemm_gated_bf16_nt_persistent_128x192x64_c2x1_s5_pingpong",
    "joined_gemm_gated_fp16_nt_persistent_128x256x64_c2x1_s4",
    "joined_gemm_dgated_fp16_nn_persistent_128x128x64_c2x2_s6_pingpong",
]
each_kernel = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in SAMPLE else pytest.mark.slow) for x in KERNELS]
)


@pytest.fixture
def small_card(emulated, driver, monkeypatch):
    """With few SMs, a persistent block gets several tiles of a small problem."""
    driver.cards[:] = [x._replace(gpcs=(4,)) for x in driver.cards]
    monkeypatch.setattr(tensors, "DEVICE", "cpu")
    interpreted.let_cases_write(monkeypatch)


@each_kernel
def test_emulated(small_card, driver, name):
    assert first_fault(name) is None
    assert {x.name for x in driver.loaded} == {name, "clear", "repack"}


@each_kernel
def test_interpreted(small_card, name):
    *small, large = edge_cases(name)
    # Each block takes several tiles, so its runs of k-tiles start all round the pipeline.
    tile = large.config.tile_n
    widths = (7 * tile,) if large.variant.epilogue else (5 * tile, 3 * tile, 2 * tile)
    lapping = replace(large, m=9, widths=widths)
    for case in (*small, lapping):
        with interpreted.gemms():
            assert is_right(case), case


@pytest.mark.parametrize("param", ["piece1_first_row", "piece3_first_k_tile", "piece2_end_k_tile"])
def test_the_cases_catch_a_piece_that_is_out_of_place(small_card, driver, param):
    def misplace(launch):
        if launch.params.get(param, 0) in range(1, 2**30):
            launch.params[param] += 1 if "end" in param else -1
        interpreted.interpret(launch)

    driver.on_launch, right = misplace, []
    for case in edge_cases(SAMPLE[0])[6:9]:
        with interpreted.gemms():
            right.append(is_right(case))
    assert not all(right)


def test_only_hopper_has_them_and_its_tables_price_them():
    assert not any(x.startswith(PREFIX) for x in support.specs("sm_120f-on-90"))
    for slug in packs.shipped().gpus:
        assert {x.removeprefix(PREFIX) for x in KERNELS} <= set(packs.shipped().table(slug).kernels)


def test_verify_leaves_out_one_whose_ordinary_kernel_the_pack_lacks(tmp_path):
    ordinary = SAMPLE[0].removeprefix(PREFIX)
    pack = Pack(KernelCache([packs.shipped()], None).write(tmp_path, [ordinary]))
    assert set(KERNELS) <= set(pack.kernels)
    assert set(KERNELS) & set(verify.passed(pack, packs.h100(), {})) == {SAMPLE[0]}


def test_the_tuner_takes_a_pack_without_them(tmp_path):
    older = Pack(packs.RELEASED / "pack" / packs.ARCH)
    written = Pack(KernelCache([older], None).write(tmp_path, []))
    assert "clear" in written.kernels and not set(KERNELS) & set(written.kernels)
