"""`scripts/targets.py`, on a simulated GPU."""

import re
import runpy
import statistics
from pathlib import Path

import pytest
from support import packs

from quack_aot.core.dispatch import Dispatcher
from quack_aot.core.workloads import benchmark_suite
from quack_aot.generator.ops import gemm
from quack_aot.generator.ops.problems import Chooser
from quack_aot.generator.tuner import crew, run
from quack_aot.generator.tuner.session import Machine


@pytest.fixture
def targets(tuner, monkeypatch):
    machine = Machine(tuner.sim.gpu, "GPU-0", False, tuner.sim)
    monkeypatch.setattr("quack_aot.cli.tune.present_machine", lambda: machine)
    monkeypatch.setattr(crew, "LocalLane", run.LocalLane)
    return runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "targets.py"))


def test_a_tables_speed_is_its_share_of_the_shipped_ones(tuner, targets, capsys):
    required = [x for group in gemm.GROUPS for x in gemm.required(group)]
    kernels = {x: packs.h100_table().kernels[x] for x in required}
    poor = packs.user_pack(tuner.out, packs.h100_table(kernels=kernels, pins={}))
    targets["table"](poor, cache=tuner.folder)

    old, new = tuner.choices(False), Chooser(Dispatcher(tuner.pack(), tuner.sim.gpu))
    names, us = [str(x) for _, x in benchmark_suite()], tuner.sim.true_us
    speed = statistics.geometric_mean(us(x, old(x)) / us(x, new(x)) for x in names)
    (printed,) = re.findall(r"all +100 shapes: ([\d.]+)%", capsys.readouterr().out)
    assert float(printed) == pytest.approx(100 * speed, abs=0.3)


def test_pruning_is_set_against_every_option(tuner, targets, capsys):
    targets["pruning"](packs.shipped().folder, shapes=1, cache=tuner.folder)
    ((few, many),) = re.findall(r"raced: (\d+) against (\d+)", capsys.readouterr().out)
    options = sum(len(gemm.options(f"gemm_bf16_nt_{x}")) for x in packs.baked())
    assert 0 < int(few) <= options / 10 + 1 and int(many) == options


def test_a_cut_space_keeps_each_kernels_best_option(tuner, targets, capsys):
    targets["pruning"](packs.shipped().folder, shapes=1, within=1, cache=tuner.folder)
    (many,) = re.findall(r"raced: \d+ against (\d+)", capsys.readouterr().out)
    assert int(many) - len(packs.baked()) in (0, 1)  # and perhaps the pruned winner
