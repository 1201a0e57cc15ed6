from collections import Counter

import pytest
from support import packs

from quack_aot.core.problem import GemmProblem, parse_kernel_name
from quack_aot.generator.spaces.ops import gemm
from quack_aot.generator.spaces.spec import Pruned
from quack_aot.workloads.suites import benchmark_suite, fused_suite


def test_hopper_cannot_hold_a_256x256_tile(space):
    reasons = [reason for name, reason in space.items() if "persistent_256x256" in name]
    assert reasons and all(reason.startswith("registers:") for reason in reasons)


def test_too_many_stages_are_pruned_for_shared_memory():
    with pytest.raises(Pruned, match=r"shared memory: needs 26\d{4} bytes, and a block has 232448"):
        gemm.spec("gemm_bf16_nt_persistent_128x256x64_c2x1_s5", "sm_90a")


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        ("gemm_bf16_nt_split_256x64x64_c1x1_s4", "split"),
        ("gemm_bf16_nt_split_64x64x64_c3x1_s4", "multicast"),
        ("gemm_bf16_nt_split_64x64x64_c4x4_s4", "multicast"),
        ("gemm_bf16_nt_persistent_128x128x64_c4x1_s4", "multicast"),
        ("gemm_gated_bf16_nt_split_64x64x64_c4x1_s4", "multicast"),
        ("scaled_bf16_nt_split_64x72x64_c2x1_s4", "multicast"),
    ],
)
def test_a_config_that_a_kernel_cannot_take_is_pruned(kernel, reason):
    with pytest.raises(Pruned, match=f"^{reason}: "):
        gemm.spec(kernel, "sm_90a")


def test_the_space_spans_tiles_clusters_and_schedules(space):
    configs = [parse_kernel_name(name)[1] for name in space if "gemm" in name and not space[name]]
    persistent = [x for x in configs if x.family == "persistent"]
    assert {x.tile_m for x in persistent} == {64, 128, 192, 256}
    assert {x.tile_n for x in persistent} == {16, 32, *range(64, 257, 16)}
    assert {(x.cluster_m, x.cluster_n) for x in persistent} == {(1, 1), (1, 2), (2, 1), (2, 2)}
    assert {x.pingpong for x in persistent} == {False, True}
    assert {x.family for x in configs} == {"persistent", "split", "gemv"}


def test_required_and_shipped_kernels_are_in_the_space(space):
    required = [name for variant in gemm.VARIANTS for name in gemm.required(variant)]
    for name in (*required, *packs.gemm_kernels()):
        assert space[name.replace("fp16", "bf16")] is None


def test_tuning_problems_are_repeatable_varied_and_not_the_benchmarks():
    names = gemm.problems(3000, seed=5)
    assert names[:50] == gemm.problems(50, seed=5) != gemm.problems(50, seed=6)
    problems = [GemmProblem.parse(name) for name in names]
    assert not {x[:3] for x in problems} & {x[:3] for _, x in (*benchmark_suite(), *fused_suite())}
    assert min(Counter(x.layout for x in problems).values()) > 100
    assert min(Counter(x.epilogue for x in problems).values()) > 50
    assert {1, 32_768} <= {x.m for x in problems}
