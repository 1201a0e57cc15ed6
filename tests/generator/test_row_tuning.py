"""The row kernels go through the GEMMs' stages, on a made-up GPU whose times are known."""

from dataclasses import replace

import numpy as np
import pytest
from support import packs

from quack_aot.core.errors import PackError
from quack_aot.core.rows import RowProblem, RowVariant
from quack_aot.generator.spaces.ops import rows
from quack_aot.generator.toolchain.bake import check_coverage
from quack_aot.generator.tuning.runner.gpu_work import trial_for
from quack_aot.generator.tuning.runner.timings import Measurement
from quack_aot.generator.tuning.stages import select as select_stage
from quack_aot.generator.tuning.stages.prune import fit_gpu, prune
from quack_aot.testing.timer import time_candidates
from quack_aot.workloads.suites import row_suite

GPU = packs.h100()
FAVOURITE = "t512_b2"


@pytest.fixture
def select(folders, monkeypatch):
    monkeypatch.setattr(select_stage, "UNTIMED_PROBLEMS", 240)
    folders.save_table(packs.h100_table())
    return lambda *names: select_stage.select(folders, GPU, op_names=names)


def gemm_part(table):
    parts = table.kernels, table.splits, table.pins, table.networks, table.verified
    return [{name: x for name, x in part.items() if name.startswith("gemm")} for part in parts]


def test_timings_choose_the_kernels_and_leave_the_gemms_alone(folders, select):
    prior = fit_gpu(folders, rows, GPU)
    speeds = np.array([[0.7 if name.endswith(FAVOURITE) else 1.1] for name in prior.rows])
    truth = prior._replace(coefficients=prior.coefficients * speeds)
    prune(folders, GPU, 96, top_k=30, only="rows*")
    for problem, candidates in folders.load("prune")["candidates"].items():
        times = truth.price([problem], [(rows.kernel_of(problem, x), x) for x in candidates])[0]
        us = {f"{x}@abc": time for x, time in zip(candidates, times.tolist(), strict=True)}
        folders.timings(GPU).append(Measurement(problem, 1.0, us))

    table = select("rows")
    check_coverage(table)
    assert sum(name.endswith(FAVOURITE) for name in table.kernels) > len(rows.VARIANTS) * 3 / 4
    assert table.estimated == packs.h100_table().estimated and "rows" not in table.estimated
    assert gemm_part(table) == gemm_part(packs.h100_table())


def test_an_op_with_no_timings_gets_its_required_kernels_and_is_marked(folders, select):
    folders.timings(GPU).append(Measurement("gemm_bf16_nt_8x8x8", 1.0, {f"{packs.PINGPONG}@a": 1}))
    table = select("rows")
    assert table.estimated == [*packs.h100_table().estimated, "rows"]
    required = {name for variant in rows.VARIANTS for name in rows.required(variant)}
    assert {name for name in table.kernels if name.startswith("rows")} == required
    with pytest.raises(ValueError, match="there is no op 'softmax'; there are gemm, rows"):
        select("softmax")


def test_a_card_with_no_timings_of_an_op_takes_another_cards_kernels(folders, select):
    other = replace(GPU, name="NVIDIA H800")
    folders.save_gpu(other)
    folders.timings(other).append(Measurement("gemm_bf16_nt_8x8x8", 1, {f"{packs.PINGPONG}@a": 1}))
    table = select_stage.select(folders, other, op_names=["rows"])
    assert table.estimated == ["rows"] and not table.verified
    assert len(table.kernels) > 2 * len(rows.VARIANTS)
    assert set(table.kernels) <= set(packs.h100_table().kernels)


def test_a_table_needs_every_kind_and_form():
    table = packs.h100_table()
    kernels = {name: x for name, x in table.kernels.items() if "softmax_fp16_odd" not in name}
    with pytest.raises(PackError, match=r"has no kernel for rows_softmax_fp16_odd$"):
        check_coverage(packs.h100_table(kernels=kernels))


def test_tuning_problems_are_repeatable_varied_and_not_the_benchmarks():
    names = rows.problems(2000, seed=5)
    assert names[:50] == rows.problems(50, seed=5) != rows.problems(50, seed=6)
    problems = [RowProblem.parse(name) for name in names]
    assert not {x[:2] for x in problems} & {x[:2] for _, x in row_suite()}
    assert len({x.variant for x in problems}) == len(rows.VARIANTS) / 2
    assert all(
        (x.n % 8 > 0) == (x.variant.form == "odd") for x in problems if x.variant[2] != "general"
    )


@pytest.mark.gpu
def test_a_measurement_waits_for_operands_that_take_long_to_make():
    problem = RowProblem.plain("layernorm_backward", 16_384, 4096)
    candidate = RowVariant.split(rows.required(str(problem.variant))[0])[1]
    assert (
        time_candidates(trial_for(str(problem)), [candidate], lambda _: None)[candidate] != "wrong"
    )
