"""`scripts/plot.py`, which draws the manual's plots from their CSV files."""

import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest

from quack_aot.bench import plots

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "docs/results"
plot = runpy.run_path(str(ROOT / "scripts/plot.py"))["main"]
BENCH_CSV = """workload,side,step_ms,right,failure
train_llama,eager,90,True,
train_llama,ours,40,True,
train_llama,ours_fp8,5,True,
train_llama,liger,10,False,
train_llama,compiled,60,True,
generate,eager,3,True,
generate,ours,4,True,
generate,compiled,,,out of memory
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def styles(path):
    """By each text of a plot."""
    return {x.text: x.get("style") for x in ElementTree.parse(path).findall(".//{*}text")}


def test_a_model_is_set_against_its_fastest_rival_that_was_right():
    Path("h200.csv").write_text(BENCH_CSV)
    plot("x.svg", "h200.csv")
    found = styles("x.svg")
    assert plots.WIN_COLOUR in found["1.50"] and plots.LOSS_COLOUR in found["0.75"]
    assert found.keys() >= {"Training", "Inference", "90.0", "60.0", "40.0", "3.00", "4.00"}
    assert not found.keys() & {"Liger", "10.0", "5.00"}
    assert any("H200" in x for x in found)


def test_a_wrong_result_of_ours_is_not_drawn():
    Path("x.csv").write_text(BENCH_CSV.replace("ours,4,True", "ours,4,False"))
    with pytest.raises(SystemExit, match="generate has no right result"):
        plot("x.svg", "x.csv")


@pytest.mark.parametrize("source", ["models/h100.csv", "h100.csv"])
def test_the_same_rows_give_the_same_bytes(source):
    for name in "a.svg", "b.svg":
        plot(name, RESULTS / source)
    assert Path("a.svg").read_bytes() == Path("b.svg").read_bytes()


def test_the_readmes_plot_has_the_figures_of_its_rows():
    plot("x.svg", RESULTS / "models/h100.csv")
    assert styles("x.svg").keys() == styles(RESULTS / "models/h100.svg").keys()
