"""`quack-aot tune module:function`, with its tasks run in this process on the emulator."""

import os
import re
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import packs
from support.packs import COOPERATIVE, PINGPONG
from support.stand_in import forget_devices

import quack_aot
from quack_aot import GemmConfig
from quack_aot.core.errors import QuackError
from quack_aot.core.problem import GemmProblem, Variant
from quack_aot.generator.spaces.spec import Pruned
from quack_aot.generator.toolchain.pool import Failure
from quack_aot.generator.tuning.functions import asking, decorator, report, tasks, tuning
from quack_aot.generator.tuning.functions.filling import fill
from quack_aot.generator.tuning.functions.target import load_space
from quack_aot.generator.tuning.functions.trial import agree
from quack_aot.generator.tuning.runner import intruders, kernel_cache
from quack_aot.generator.tuning.runner.folders import Folders
from quack_aot.generator.tuning.tune.budget import Budget
from quack_aot.generator.tuning.tune.session import Machine, TuneJob
from quack_aot.packs.pack import Pack

GUIDE = Path(__file__).parents[2] / "docs/tuning.md"
BIG = "persistent_128x256x64_c2x1_s4"
NEW = "persistent_128x256x64_c2x1_s3"
SHAPE, KEY = GemmProblem(16, 64, 128), "M=16 N=64 K=128; a=bf16:n b=bf16:t"
MODULE = """
import torch
from quack_aot import GemmConfig, gemm, gemm_act
from quack_aot.generator import autotune

@autotune([GemmConfig.parse(x) for x in {configs!r}], {options})
def f({parameters}, config):
    return {body}
"""


def write(*configs, body="gemm(a, b, config=config)", options="", parameters="a, b"):
    Path("layers.py").write_text(MODULE.format(**locals() | {"configs": list(map(str, configs))}))


@pytest.fixture(autouse=True)
def in_a_new_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("QUACK_AOT_PACKS", "")
    yield
    forget_module()


def forget_module():
    sys.modules.pop("layers", None)
    load_space.cache_clear()


@pytest.fixture
def lab(pretended, driver, monkeypatch):
    """`us` has the configs' times, and `second_us` their second ones. Any other takes 10."""
    lab = SimpleNamespace(us={}, second_us={}, measurements=[], checked=[], faults={}, hangs=None)

    class GpuWorker:
        def __init__(self, work, *_):
            forget_devices()
            self.work, self.close = work, forget_devices

        def run(self, task, _):
            steps = [None]
            try:
                return self.work(task, steps.append)
            except Exception as error:
                return Failure(f"RuntimeError: {error}", steps[-1])

    def measurement(calls, *arguments):
        for name, call in calls.items():
            arguments[-1](name)
            call(0)
            assert name != lab.hangs, "hung"
        lab.measurements.append(list(calls))
        return {x: lab.us.get(x, 10.0) for x in calls}

    def time_twice(*arguments):
        return {x: lab.second_us.get(x, [us, us]) for x, us in measurement(*arguments).items()}

    def build(specs, *_, **__):
        """Any kernel compiles to the cubin of a baked one of its group, but for a fused one."""
        names = [x.name for x in specs]
        twins = {x: Variant.split(x)[0].kernel(BIG) for x in names if "_act_" not in x}
        pack = packs.shipped()
        built = {x: (pack.kernels[y]._replace(name=x), pack.fatbin(y)) for x, y in twins.items()}
        return built, {x: "ptxas said no" for x in names if x not in built}

    def machine(*_):
        return Machine(packs.h100(), "GPU-0", lab.compiler)

    def tune(*shapes, budget=None, **options):
        forget_module()
        monkeypatch.setenv("QUACK_AOT_PACKS", "")
        job = TuneJob(Folders(Path("cache"), Path("cache/tables")), Path("out"), **options)
        return tuning.tune_function(
            "layers:f", shapes or [SHAPE], job, machine(), budget or Budget(600)
        )

    monkeypatch.setattr("quack_aot.cli.tune.present_machine", machine)
    monkeypatch.setattr(asking, "LocalWorker", GpuWorker)
    monkeypatch.setattr(tasks, "time_calls", measurement)
    monkeypatch.setattr(tasks, "time_twice", time_twice)
    monkeypatch.setattr(tasks, "first_fault", lambda x: lab.checked.append(x) or lab.faults.get(x))
    monkeypatch.setattr(kernel_cache, "build", build)
    monkeypatch.setattr(report, "save_ratios", lambda path, *_: path.touch())
    lab.tune, lab.compiler = tune, True
    return lab


def out_pack():
    return Pack(Path("out") / packs.shipped().arch)


def winners():
    return out_pack().table(packs.h100().slug).functions


def write_example():
    Path("layers.py").write_text(re.search(r"```python\n(.*?)```", GUIDE.read_text(), re.S)[1])
    Path("shapes.csv").write_text("M,N,K\n16,64,512\n16,64,128\n")
    return re.search(r"quack-aot (tune layers:.*)", GUIDE.read_text())[1] + " --cache cache"


def test_the_guides_example_is_tuned_and_then_runs_its_winner(lab, command, monkeypatch):
    lab.us, lab.compiler = {f"{PINGPONG}+k4": 5.0}, False
    report = command(write_example())
    assert re.search(
        rf"K=512; x=bf16:n weight=bf16:n bias=bf16:n +10.0 +5.0 +2.00  {PINGPONG}", report
    )
    assert re.search(r"K=128.* 1.00  the table's choice", report)
    assert "128x256_c2x1+k4, on 1 key: early_config_prune" in report
    assert sorted(x.suffix for x in Path("my-pack").glob("report-*")) == [".svg", ".txt"]

    forget_devices()
    monkeypatch.setenv("QUACK_AOT_PACKS", "my-pack")
    monkeypatch.setattr(decorator, "ordinal_of", lambda _: 0)
    with quack_aot.trace_kernel("project") as launches, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not tuned")
        operands = (torch.ones(x, dtype=torch.bfloat16) for x in ((16, 512), (64, 512), (64,)))
        assert (sys.modules["layers"].project(*operands) == 1).all()
    assert [x.kernel for x in launches] == ["clear", f"gemm_bf16_nt_{PINGPONG}"]


def test_a_new_kernel_is_baked_for_just_the_ops_that_get_the_config(lab):
    write(NEW, body="gemm(gemm(gemm_act(a, b)[1], b.T, config=config), b, config=config)")
    lab.us = {NEW: 5.0}
    lab.tune()
    new = [f"gemm_bf16_{layout}_{NEW}" for layout in ("nn", "nt")]
    assert [x for x in out_pack().kernels if x.startswith("gemm_")] == lab.checked == new
    assert winners() == {"layers:f": {KEY: NEW}}


def test_a_later_run_keeps_what_the_pack_has(lab):
    write(NEW, PINGPONG)
    lab.us = {NEW: 5.0}
    lab.tune()
    lab.us = {str(PINGPONG): 5.0}
    lab.tune(SHAPE._replace(m=24))
    assert winners() == {"layers:f": {KEY: NEW, KEY.replace("16 ", "24 ", 1): str(PINGPONG)}}
    assert f"gemm_bf16_nt_{NEW}" in out_pack().kernels


def test_a_kernel_of_a_config_that_the_function_changes_is_baked_and_kept(lab):
    write(BIG, body=f"gemm(a, b, config=config and GemmConfig.parse({NEW!r}))")
    lab.us = {BIG: 5.0}
    lab.tune()
    lab.us = {}
    lab.tune(SHAPE._replace(m=24))
    assert [x for x in out_pack().kernels if x.startswith("gemm_")] == [f"gemm_bf16_nt_{NEW}"]


def test_a_rerun_measures_nothing_twice_unless_it_is_cold_or_the_file_changed(lab):
    write(NEW)
    lab.us = {NEW: 5.0}
    lab.tune(), lab.tune()
    assert len(lab.measurements) == 2 and len(lab.checked) == 1
    lab.tune(cold=True)
    write(NEW, body="2 * gemm(a, b, config=config)")
    lab.tune()
    assert len(lab.measurements) == 4 and len(lab.checked) == 2


@pytest.mark.parametrize(("pair", "winner"), [([9.0, 9.0], BIG), ([9.0, 10.5], "table")])
def test_the_fastest_must_take_the_second_measurement_by_more_than_the_noise(lab, pair, winner):
    write(COOPERATIVE)
    lab.us, lab.second_us = {BIG: 5.0}, {BIG: pair}
    assert ("did not win the second measurement" in str(lab.tune())) == (winner == "table")
    assert winners() == {"layers:f": {KEY: winner}}


def test_the_old_winner_is_the_one_to_beat(lab):
    write(BIG, PINGPONG)
    lab.us = {BIG: 5.0}
    lab.tune()
    lab.us = {BIG: 5.0, str(PINGPONG): 4.99}
    lab.tune(cold=True)
    assert lab.measurements[-1] == [BIG, str(PINGPONG)] and winners() == {"layers:f": {KEY: BIG}}


@pytest.mark.parametrize(
    ("config", "change", "reason"),
    [
        ("256x256", {}, "pruned by registers"),
        (NEW, {"body": "gemm_act(a, b, config=config)"}, "did not compile: ptxas said no"),
        (NEW, {"compiler": False}, "there is no compiler"),
        (NEW, {"faults": {f"gemm_bf16_nt_{NEW}": "wrong on 1 x 1"}}, "wrong on 1 x 1"),
        (BIG, {"hangs": BIG}, "hung"),
        ("gemv_8x8_swap+k2", {}, "a gemv config cannot split K"),
        (
            f"{BIG}+k2",
            {"body": "gemm(a, b, config=config) * getattr(config, 'split_k', 1)"},
            "differs",
        ),
    ],
)
def test_a_config_that_fails_is_reported_and_the_run_goes_on(
    lab, monkeypatch, config, change, reason
):
    write(config, PINGPONG, body=change.get("body", "gemm(a, b, config=config)"))
    vars(lab).update(change, us={str(PINGPONG): 5.0, config: 1.0})
    (line,) = [x for x in str(lab.tune(SHAPE, SHAPE._replace(m=24))).splitlines() if reason in x]
    assert "on 2 keys" in line
    assert list(winners()["layers:f"].values()) == [str(PINGPONG)] * 2


def test_a_config_is_not_blamed_for_a_kill_of_its_worker(lab, monkeypatch):
    write(BIG)
    lab.us = {BIG: 5.0}
    with monkeypatch.context() as patch:
        patch.setattr(tasks, "measure_first", lambda *_: Failure("crashed with exit code -9", BIG))
        assert not lab.tune().tuned
    lab.tune()
    assert winners() == {"layers:f": {KEY: BIG}}


def test_a_function_that_writes_its_arguments_is_checked_on_those(lab):
    body = "gemm(a, b, out, alpha=1.0 + (getattr(config, 'tile_n', 0) == 256), config=config).ndim"
    inputs = "inputs=lambda a, b: dict(a=a, b=b, out=a.new_zeros(len(a), b.shape[1]))"
    write(BIG, PINGPONG, body=body, options=inputs, parameters="a, b, out")
    (results,) = lab.tune().keys
    assert list(results.left_out) == [BIG] and list(results.scores) == ["table", str(PINGPONG)]


def test_a_key_of_many_shapes_is_timed_on_a_spread_of_them(lab):
    write(PINGPONG, options="key=['N', 'K']")
    (results,) = lab.tune(*(SHAPE._replace(m=m) for m in range(16, 1, -1))).keys
    assert [x.m for x in results.problems] == list(range(2, 17, 2))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"parameters": "a, b, bias"}, "give @autotune inputs="),
        ({"options": "inputs=lambda a, b: a"}, "inputs must return a tuple or a dict"),
        ({"body": "1 / 0"}, r"division by zero \(.*layers.py, line 8"),
        ({"body": "gemm(a, b)"}, "passes it to none of our GEMMs"),
        ({"options": "prune_configs_by={'early_config_prune': lambda *_: None}"}, "got None"),
    ],
)
def test_a_function_that_cannot_be_tuned_gets_its_cause_and_no_pack(lab, change, reason):
    write(PINGPONG, **change)
    assert re.search(reason, str(lab.tune()))
    assert not Path("out/sm_90a").exists()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("layers", "must be module:function"),
        ("absent:f", "importing absent failed: ModuleNotFoundError"),
        ("layers:g", "layers has no g"),
        ("./layers.py:gemm", "is not decorated with @autotune"),
    ],
)
def test_a_wrong_target_gets_a_message(target, message):
    write(PINGPONG)
    with pytest.raises((ValueError, quack_aot.QuackError), match=message):
        load_space(target)


@pytest.mark.parametrize(
    ("config", "baked", "filled"),
    [
        ("128x256_c2x1", [NEW], NEW),
        ("128x256_c2x1+k2", [], f"{BIG}+k2"),
        ("128x256_c2x1_s2", [], "persistent_128x256x64_c2x1_s2"),
        ("128x200", [], "split_128x200x64_c1x1_s5"),
    ],
)
def test_open_fields_are_filled(config, baked, filled):
    variant = Variant("bf16", "nt")
    found = fill(GemmConfig.parse(config), [variant], list(map(variant.kernel, baked)), "sm_90a")
    assert str(found) == filled
    with pytest.raises(Pruned, match="shared memory"):
        fill(GemmConfig(stages=9), [variant], [], "sm_90a")


def test_results_agree_in_all_but_their_last_bits():
    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    one, hole = x.clone(), x.clone()
    one[3, 3] += 1
    hole[3, 3] = torch.nan
    assert agree(x.bfloat16().float(), x) and agree(hole, hole)
    assert not any(agree(y, x) for y in (one, hole, 1.02 * x, x[1:]))


def test_a_run_that_is_stopped_writes_what_it_has_and_resumes(lab, monkeypatch):
    write(PINGPONG)
    shapes, measurement = [SHAPE, SHAPE._replace(m=24)], tasks.time_calls
    outcome = lab.tune(*shapes, budget=Budget(0))
    assert "A rerun resumes" in str(outcome) and not outcome.tuned

    def once(*arguments):
        if lab.measurements:
            raise KeyboardInterrupt
        return measurement(*arguments)

    monkeypatch.setattr(tasks, "time_calls", once)
    with pytest.raises(KeyboardInterrupt):
        lab.tune(*shapes)
    assert winners() == {"layers:f": {KEY: "table"}}
    monkeypatch.setattr(tasks, "time_calls", measurement)
    assert len(lab.tune(*shapes).tuned) == len(lab.measurements) == 2


def test_for_energy_the_thriftiest_wins_and_needs_a_pack_of_its_own(lab, monkeypatch):
    def sustained(call, *_):
        with quack_aot.trace_kernel("call") as launches:
            call(0)
        return (20.0, 1.0) if launches[-1].kernel.endswith(BIG) else (10.0, 1.5)

    monkeypatch.setattr(tasks.energy, "open_meter", lambda _: None)
    monkeypatch.setattr(tasks.energy, "sustained", sustained)
    write(PINGPONG, BIG)
    assert re.search(rf"before uJ.*\n.* 1.5 +1.0 +1.50  {BIG}", str(lab.tune(objective="energy")))
    with pytest.raises(ValueError, match="was tuned for energy"):
        lab.tune()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "needs --shapes, with at least one GEMM"),
        ("--shapes shapes.csv --op gemm", "a function takes none of"),
        ("--shapes shapes.csv", "no key of layers:f was tuned"),
    ],
)
def test_the_command_fails_if_it_tunes_nothing(lab, command, line, message):
    write_example(), write("256x256")
    assert message in command(f"tune layers:f --cache cache {line}")


def test_a_gpu_in_use_stops_it_and_its_timings_are_dropped(lab, monkeypatch):
    write(BIG)
    lab.us = {BIG: 5.0}
    shares = iter([0, 0, 0.5, 0.5])  # at the start, after each of two measurements, and watching
    monkeypatch.setattr(intruders, "lost_share", lambda seconds: next(shares))
    intruders.first_watch.cache_clear()
    with monkeypatch.context() as patch, pytest.raises(QuackError, match="is using the GPU"):
        patch.delenv("QUACK_AOT_SHARED_GPU")
        lab.tune()
    assert not Path("out", packs.shipped().arch).exists()
    lab.tune()
    assert len(lab.measurements) == 4 and lab.measurements[:2] == lab.measurements[2:]


@pytest.mark.gpu
@packs.on_hopper
def test_the_guides_example_on_a_gpu(command, monkeypatch):
    report = command(write_example())
    assert "2 keys tuned" in report and "differs" not in report, report
    script = (
        "import torch, layers\n"
        "x, w, b = (torch.ones(x, device='cuda').bfloat16() for x in ((16, 512), (64, 512), 64))\n"
        "assert (layers.project(x, w, b) == 1).all()"
    )
    monkeypatch.setenv("QUACK_AOT_PACKS", "my-pack")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    subprocess.run([sys.executable, "-W", "error:layers:", "-c", script], check=True)
