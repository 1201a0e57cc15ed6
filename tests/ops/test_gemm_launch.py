from dataclasses import replace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support import packs
from support.operands import Operands

from quack_aot import GemmConfig, explain, gemm
from quack_aot.planning.gemm.kernel_launch import goes_by_rows, raster
from quack_aot.planning.launch import fast_divisor

LARGEST = 2**31 - 1


@given(st.integers(1, LARGEST), st.integers(0, LARGEST))
@example(1, LARGEST)
@example(LARGEST, LARGEST)
@example(2**30 + 1, LARGEST)
def test_an_inverse_divides_exactly(divisor, x):
    shift, factor = divmod(fast_divisor(divisor), 2**32)
    for dividend in (x, x - x % divisor, max(0, x - x % divisor - 1)):
        assert dividend * factor >> shift == dividend // divisor


@pytest.mark.parametrize(
    ("config", "rows", "cols", "along_m"),
    [
        ("128x128_c1x1", 8, 16, True),
        ("128x128_c1x1", 16, 8, False),
        ("128x128_c2x2", 4, 7, True),
        ("128x128_c2x1", 4, 16, False),
        ("128x128_c1x2", 16, 4, True),
        ("128x128_c4x1", 1, 30, False),
        ("128x128_c2x1", 2, 33, True),
        ("128x128_c2x1+rm", 4, 16, True),
    ],
)
def test_bands_cross_the_clusters_or_else_the_longer_side(config, rows, cols, along_m):
    assert raster(GemmConfig.parse(config), rows, cols, 132)[0] is along_m


@pytest.mark.parametrize("config", ["128x256x64_c2x1", "256x128x64_c1x2_swap"])
@pytest.mark.parametrize(
    "m, n, k, by_rows",
    [
        (8192, 8192, 128, True),
        (8192, 8192, 320, False),
        (2048, 8192, 128, False),
        (8192, 65536, 128, False),
    ],
)
def test_a_large_output_of_a_short_k_is_written_row_after_row(config, m, n, k, by_rows):
    config = GemmConfig.parse(config)
    tiles = m // config.span[0], n // config.span[1]
    rows, cols = reversed(tiles) if config.swap_ab else tiles
    assert goes_by_rows(config, rows, cols, k // 64) is by_rows
    assert not goes_by_rows(replace(config, raster_order="m"), rows, cols, k // 64)


@packs.on_hopper
@pytest.mark.parametrize(
    ("m", "n", "k", "is_dynamic"),
    [
        (16384, 2056, 256, True),
        (16384, 2048, 256, False),
        (16384, 2056, 1032, False),
        (8192, 2056, 256, False),
    ],
)
def test_tiles_that_share_a_large_outputs_lines_are_dynamic(stand_in, driver, m, n, k, is_dynamic):
    a, b = (torch.empty(x, dtype=torch.bfloat16) for x in ((m, k), (k, n)))
    gemm(a, b)
    assert bool(driver.launches[-1].params["ticket"]) is is_dynamic
    gemm(a, b, config=explain(m, n, k, layout="nn", gpu="h100").config)
    assert not driver.launches[-1].params["ticket"]


@pytest.mark.gpu
def test_they_give_the_exact_product():
    make = Operands("cuda")
    a, b = make.ints(3, 5500, 72), make.ints(3, 72, 2056)
    assert torch.equal(gemm(a, b), (a.float() @ b.float()).to(a.dtype))
