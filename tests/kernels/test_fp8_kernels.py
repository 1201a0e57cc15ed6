"""The PTX of the fp8 op's kernels, interpreted on their edge cases."""

import re
from dataclasses import replace

import pytest
from support import interpreted, packs
from support.gemm_cases import fault_in
from support.ptx import Fault, Program

from quack_aot.core.problem import parse_kernel_name
from quack_aot.generator.spaces.ops.fp8 import PINGPONG, required
from quack_aot.testing import tensors
from quack_aot.testing.edges import GemmEdge

pytestmark = packs.on_hopper


@pytest.fixture(autouse=True)
def small_card(emulated, driver, monkeypatch):
    driver.cards[:] = [x._replace(gpcs=(2,)) for x in driver.cards]
    monkeypatch.setattr(tensors, "DEVICE", "cpu")


def cases(name):
    """Two tiles a block that lap the pipeline; a ragged edge with every input; a split K."""
    variant, config = parse_kernel_name(name)
    if variant.varlen:
        return [GemmEdge(0, 272, 650, config, group_sizes=(150, 0, 3))]
    return [
        GemmEdge(136, 272, 650, config),
        GemmEdge(5, 138, 130, config, bias=True, add=True),
        GemmEdge(9, 256, 512, replace(config, split_k=2)),
    ]


@pytest.mark.parametrize(
    "variant",
    [
        "fp8_fast_bf16_nt",
        "fp8_fast_gated_fp16_nt",
        "fp8_blocks_fp16_nt",
        "fp8_blocks_gated_bf16_nt",
        "fp8_blocks_grouped_bf16_nt",
        "fp8_blocks_grouped_gated_bf16_nt",
        "fp8_lines_bf16_nt",
    ],
)
def test_a_sample(variant):
    name = required(variant)[0]
    assert fault_in(name, cases(name)) is None


def test_ping_pong():
    name = f"fp8_fast_bf16_nt_{PINGPONG}"
    assert fault_in(name, [cases(name)[0]._replace(n=400), *cases(name)[1:]]) is None


@pytest.mark.parametrize("removed", ["cp.async.mbarrier", "@p mbarrier.arrive"])
def test_a_missing_signal_is_noticed(monkeypatch, removed):
    def program(own, cubin):
        lines = interpreted.ptx_of(own, cubin).splitlines()
        return Program("\n".join(x for x in lines if removed not in x))

    monkeypatch.setattr(interpreted, "program", program)
    name = required("fp8_blocks_bf16_nt")[0]
    with pytest.raises(Fault, match="deadlock"):
        fault_in(name, cases(name)[:1])


def test_a_release_that_speaks_for_only_one_lane_is_noticed(monkeypatch):
    """racecheck reports these scales with or without the barrier, so this is their only check."""

    def program(own, cubin):
        pattern = r"bar\.warp\.sync[^;]+;(?=[^{]*\{ \.reg \.pred p; [^}]*@p mbarrier\.arrive)"
        broken, count = re.subn(pattern, "", interpreted.ptx_of(own, cubin))
        assert count
        return Program(broken)

    monkeypatch.setattr(interpreted, "program", program)
    name = required("fp8_lines_bf16_nt")[0]
    with pytest.raises(Fault, match="race: write"):
        fault_in(name, cases(name)[:1])
