"""Draw every shape's speed against cuBLAS: `plot.py OUTPUT.svg BENCH.csv...`."""

import csv
import sys
from pathlib import Path

from matplotlib import pyplot, ticker


def main(output: str, *sources: str) -> None:
    runs = [list(csv.DictReader(Path(x).read_text("utf-8").splitlines())) for x in sources]
    regimes = list(dict.fromkeys(row["regime"] for row in runs[0]))
    counts = [sum(row["regime"] == regime for row in runs[0]) for regime in regimes]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 8})
    figure, panels = pyplot.subplots(
        len(regimes),
        figsize=(7, 0.17 * sum(counts) + 2),
        height_ratios=counts,
        layout="constrained",
    )
    for regime, panel in zip(regimes, panels, strict=True):
        for run, marker in zip(runs, "oxs^", strict=False):
            rows = [row for row in run if row["regime"] == regime]
            names = ["{m} x {n} x {k} {layout}".format(**row) for row in rows]
            ratios = [float(row["cublas_us"]) / float(row["our_us"]) for row in rows]
            panel.plot(ratios, names, marker, markersize=4, label=run[0]["gpu"])
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(regime, loc="left", fontweight="bold")
        panel.set_ylim(len(rows) - 0.4, -0.6)
        panel.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        panel.grid(color="0.9")
    panels[0].legend()
    panels[-1].set_xlabel("cuBLAS's time over ours; left of the line, we lose")
    figure.savefig(output, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
