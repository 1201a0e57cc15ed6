"""Each baked row kernel on the edges of its teams, its slots and its grid."""

import pytest
import torch
from support import packs

from quack_aot.core.rows import RowConfig, RowGroup
from quack_aot.harness import edges, row_edges

KERNELS = [name for name in packs.shipped().kernels if name.startswith("rows_")]
SAMPLE = "bf16_aligned_t256_b4", "bf16_general_t256_b4", "bf16_odd_t256_b4", "fp16_aligned_t1024_b1"


def first_fault(name):
    torch.manual_seed(0)
    group, config = RowGroup.split(name)
    return row_edges.first_fault(group, RowConfig.parse(config))


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(edges, "DEVICE", "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_on_the_gpu(name):
    assert first_fault(name) is None


@pytest.mark.parametrize(
    "name", [x if x.endswith(SAMPLE) else pytest.param(x, marks=pytest.mark.slow) for x in KERNELS]
)
def test_interpreted(emulated, on_cpu, name):
    assert first_fault(name) is None


@pytest.mark.parametrize("name", [x for x in KERNELS if x.endswith("bf16_odd_t256_b4")])
def test_a_kernel_that_writes_nothing_is_found(stand_in, driver, on_cpu, name):
    assert first_fault(name).startswith("wrong on 130 rows of 65")
    assert name in {x.kernel.name for x in driver.launches}
