"""The kernels of the w4 op on their edge cases: interpreted, emulated and on a GPU."""

import pytest
import torch
from support import interpreted, packs

from quack_aot.core.problem import parse_kernel_name
from quack_aot.generator.spaces.ops import w4
from quack_aot.generator.spaces.spec import Pruned
from quack_aot.testing import tensors
from quack_aot.testing.cases import edge_cases, first_fault, first_wrong, is_right

pytestmark = packs.on_hopper
KERNELS = [x for x in packs.shipped().kernels if x.startswith("w4_")]
NARROWEST = {
    str(parse_kernel_name(x)[0]): x
    for x in sorted(KERNELS, key=lambda name: parse_kernel_name(name)[1].span, reverse=True)
}
"""Of each variant."""
QUICK = [NARROWEST.get(x) for x in ("w4_int4_bf16_nt", "w4_mxfp4_grouped_fp16_nt")]
SMALL = 400_000


@pytest.fixture
def on_cpu(emulated, monkeypatch):
    monkeypatch.setattr(tensors, "DEVICE", "cpu")
    interpreted.let_cases_write(monkeypatch)
    torch.manual_seed(0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_on_a_gpu(name):
    assert first_fault(name) is None


@pytest.mark.parametrize("name", NARROWEST.values())
def test_each_variant_in_the_interpreter(on_cpu, name):
    with interpreted.gemms():
        assert is_right(edge_cases(name)[0])


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in KERNELS]
)
def test_the_small_cases_in_the_interpreter(on_cpu, name):
    with interpreted.gemms():
        assert first_wrong(x for x in edge_cases(name) if x.work <= SMALL) is None


@pytest.mark.parametrize("name", QUICK)
def test_each_case_launches_its_kernel_and_fails_if_that_writes_nothing(on_cpu, driver, name):
    assert first_fault(name) is None
    launched = []
    driver.on_launch = lambda x: launched.append(x.kernel.name)
    for case in edge_cases(name):
        launched.clear()
        assert is_right(case) is False and launched == [name], case


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        ("persistent_128x16x256_c1x1_s4_swap", "family"),
        ("split_128x16x256_c2x1_s4_swap", "family"),
        ("split_128x16x64_c1x1_s4_swap", "tile"),
        ("split_128x16x256_c1x1_s1_swap", "stages"),
        ("split_128x256x256_c1x1_s4_swap", "shared memory"),
        ("split_192x224x128_c1x1_s2_swap", "registers"),
    ],
)
def test_a_config_that_cannot_be_built_says_why(config, limit):
    with pytest.raises(Pruned, match=f"^{limit}: "):
        w4.spec(f"w4_int4_bf16_nt_{config}", packs.ARCH)
