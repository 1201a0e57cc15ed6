"""What a table records, `select --check`, and the timings that are kept out of a fit."""

import shutil
from dataclasses import replace

import pytest
from support import packs
from support.timed_gpu import GPU, measurements_of, save

from quack_aot.core.errors import QuackError
from quack_aot.generator.spaces.ops import gemm
from quack_aot.generator.toolchain.bake import check_coverage
from quack_aot.generator.tuning.stages import check as check_stage
from quack_aot.generator.tuning.stages import select as select_stage
from quack_aot.generator.tuning.stages import verify
from quack_aot.generator.tuning.stages.check import check
from quack_aot.generator.tuning.stages.select import select
from quack_aot.generator.tuning.stages.sources import Sources, is_held_out
from quack_aot.workloads.suites import benchmark_suite

pytestmark = pytest.mark.usefixtures("only_gemms")
OTHER = replace(GPU, name="NVIDIA H800")


@pytest.fixture
def timed(folders, truth, monkeypatch):
    monkeypatch.setattr(select_stage, "UNTIMED_PROBLEMS", 300)
    monkeypatch.setattr(check_stage, "SAMPLE_PROBLEMS", 200)
    return measurements_of(folders, truth, 200)


@pytest.fixture
def table(folders, timed):
    save(folders, timed)
    return select(folders, GPU, max_kernels=120)


def files(folder):
    return {x: x.is_file() and x.read_bytes() for x in folder.rglob("*")}


def inverted(measurement):
    return measurement._replace(us={key: 1e3 / us for key, us in measurement.us.items()})


def test_a_check_writes_nothing_and_survives_verify_and_new_timings(folders, table, timed):
    verify.record(folders, GPU, packs.shipped(), {})
    save(folders, map(inverted, timed))
    folders.timings(GPU).seal()
    save(folders, timed[:1])
    shutil.rmtree(folders.build)
    before = files(folders.tables.parent)
    check(folders, GPU)
    assert files(folders.tables.parent) == before


def test_a_check_fails_on_any_other_choice(folders, table):
    name = next(x for x in table.splits if x not in gemm.required(gemm.variant(x)))
    slower = {x: 3 * y for x, y in table.kernels[name].items()}
    pins = {"gemm_bf16_nt_0x8x8": [(1, 8, str(packs.PINGPONG))]}
    changes = {
        "1 kernels differ": {"kernels": {x: y for x, y in table.kernels.items() if x != name}},
        "1 splits differ": {"splits": table.splits | {name: []}},
        "1 pins differ": {"pins": table.pins | pins},
        "dispatch chooses otherwise": {"kernels": table.kernels | {name: slower}},
        "kernels differ": {
            "provenance": {"gemm": replace(table.provenance["gemm"], max_kernels=60)}
        },
    }
    for message, fields in changes.items():
        folders.save_table(replace(table, **fields))
        with pytest.raises(QuackError, match=message):
            check(folders, GPU)


def test_a_borrowed_table_records_its_teachers_timings_and_kernels(folders, table):
    folders.save_gpu(OTHER)
    record = select(folders, OTHER, estimate=True).provenance["gemm"]
    assert (record.teacher, record.timings) == (GPU.slug, table.provenance["gemm"].timings)
    select(folders, GPU, max_kernels=40)
    check(folders, OTHER)

    (shard,) = folders.timings(GPU).shard_folder.iterdir()
    shard.write_bytes(shard.read_bytes() + b"\0")
    with pytest.raises(QuackError, match="does not have the hash"):
        check(folders, OTHER)


def test_a_releases_table_opens_and_has_no_record(folders):
    released = packs.RELEASED / "pack" / "sm_90a" / "tables" / f"{GPU.slug}.json"
    assert '"retired"' in released.read_text()
    shutil.copy(released, folders.tables / GPU.slug / "table.json")
    with pytest.raises(QuackError, match="has no record of what made it"):
        check(folders, GPU)


def test_held_out_and_benchmarked_problems_change_no_choice(folders, table, timed):
    held_out = [inverted(x) for x in timed if is_held_out(x.problem)]
    plain = next(x for x in timed if gemm.variant(x.problem) == "gemm_bf16_nt")
    names = [str(x) for _, x in benchmark_suite() if x.layout == "nt"]
    save(folders, [*held_out, *(inverted(plain)._replace(problem=x) for x in names)])
    again = select(folders, GPU, max_kernels=120)
    assert 10 < len(held_out) < 30
    assert (again.kernels, again.splits, again.pins) == (table.kernels, table.splits, table.pins)
    assert again.provenance["gemm"].regrets > table.provenance["gemm"].regrets


def test_the_fit_of_least_held_out_regret_ships(folders, table, truth, monkeypatch, capsys):
    wrong = truth._replace(coefficients=truth.coefficients[::-1])
    monkeypatch.setattr(Sources, "fits", lambda *_: [wrong, truth, wrong, wrong])
    table = select(folders, GPU, max_kernels=60, seeds=[4, 5, 6])
    record, name = table.provenance["gemm"], next(iter(table.kernels))
    assert record.seed == 5 and record.regrets[1] < record.regrets[0] / 4
    wanted = truth.coefficients[truth.rows[name]]
    assert list(table.kernels[name].values()) == pytest.approx(wanted, rel=1e-3)
    assert "%, old " in capsys.readouterr().err


def test_with_baked_no_kernel_is_new(folders, table):
    assert set(select(folders, GPU, baked=True).kernels) <= set(table.kernels)
    assert set(select(folders, GPU).kernels) - set(table.kernels)


def test_with_baked_a_kernel_that_is_offered_may_join(folders, table):
    new = set(select(folders, GPU).kernels) - set(table.kernels)
    folders.save_table(table)
    again = select(folders, GPU, baked=True, offered=new)
    assert set(table.kernels) | new >= set(again.kernels) and new & set(again.kernels)
    assert new & set(again.provenance["gemm"].pool)


def test_timings_of_a_former_cubin_teach_but_leave_verifys_record(folders, table):
    verified = dict.fromkeys(table.kernels, "newer")
    folders.save_table(replace(table, verified=verified))
    again = select(folders, GPU, max_kernels=120)
    assert (again.kernels, again.verified) == (table.kernels, verified)


def test_an_untimed_variant_borrows_a_few_configs_and_is_marked(folders, timed, truth):
    variant = "gemm_act_bf16_nt"
    save(folders, [x for x in timed if gemm.variant(x.problem) != variant])
    config = "split_64x16x64_c1x1_s5_swap"
    assert f"{variant}_{config}" in truth.rows and f"gemm_gated_bf16_nt_{config}" in truth.rows
    check_coverage(table := select(folders, GPU))
    own = {x for x in table.kernels if gemm.variant(x) == variant}
    assert set(gemm.required(variant)) < own and len(own) <= 5
    assert table.estimated == [variant, "gemm_act_fp16_nt"]
    check(folders, GPU)
