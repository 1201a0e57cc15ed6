"""The dot plot of `bench` and `tune`, with a line a shape; and the bar plot of whole models."""

import importlib.util
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import QuackError

FORMATS = ("svg", "png", "pdf")
MAX_LABELS = 200
"""With more rows, the plot grows no taller, and they lose their labels."""
ROW_INCHES = 0.17
STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 8, "text.parse_math": False}
WIN_COLOUR, LOSS_COLOUR = "#0072b2", "#d55e00"
UNDATED = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}

Ratios = tuple[str, str, Mapping[str, float]]
"""A group, a label, and each series' ratio."""


class ModelTimes(NamedTuple):
    """A step's milliseconds."""

    group: str
    label: str
    ours: float
    rivals: Mapping[str, float]
    """By their names."""

    @property
    def ratio(self) -> float:
        return min(self.rivals.values()) / self.ours


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def check_plot(path: Path) -> None:
    """Raise now for what would stop `save_ratios` after the measuring."""
    if path.suffix[1:].lower() not in FORMATS:
        raise ValueError(f"{path} must end in one of .{', .'.join(FORMATS)}")
    if not can_plot():
        raise QuackError("a plot needs matplotlib: pip install 'quack-aot[plot]'")


def save_ratios(
    path: Path,
    title: str,
    rows: Sequence[Ratios],
    axis: str = "their time over ours; left of the line, we lose",
) -> None:
    """Rows of one group are drawn together. A row need not have every series."""
    check_plot(path)
    from matplotlib import figure, rc_context, ticker  # noqa: PLC0415

    groups: dict[str, list[Ratios]] = {}
    for row in rows:
        groups.setdefault(row[0], []).append(row)
    lines: list[Ratios] = []
    for name, own in groups.items():
        lines += [(name, "", {}), *own] if name else own
    series = dict.fromkeys(name for _, _, ratios in rows for name in ratios)
    with rc_context(STYLE):
        height = ROW_INCHES * min(len(lines), MAX_LABELS) + 1.4
        page = figure.Figure((8, height), layout="constrained")
        panel, dots = page.subplots(), []
        for name, marker in zip(series, itertools.cycle("oxs^v+")):
            points = [(x[name], i) for i, (_, _, x) in enumerate(lines) if name in x]
            dots += panel.plot(*zip(*points, strict=True), marker, markersize=4)
        shown = [i for i, x in enumerate(lines) if len(lines) <= MAX_LABELS or not x[1]]
        panel.set_yticks(shown, [lines[i][1] or lines[i][0] for i in shown])
        for i, text in zip(shown, panel.get_yticklabels(), strict=True):
            text.set_fontweight("normal" if lines[i][1] else "bold")
        panel.set_ylim(len(lines) - 0.4, -0.6)
        panel.axvline(1, color="black", linewidth=0.8)
        low, high = panel.get_xlim()
        if all(x > 0 for _, _, ratios in rows for x in ratios.values()) and high > 3 * low:
            panel.set_xscale("log")
            panel.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
            panel.xaxis.set_minor_locator(ticker.NullLocator())
        panel.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        panel.tick_params(top=True, labeltop=len(lines) > 30)
        panel.grid(color="0.9")
        panel.set_xlabel(axis)
        panel.set_title(title)
        if dots:
            page.legend(dots, series, loc="outside lower center", ncols=min(len(series), 3))
        save_page(page, path)


def save_models(path: Path, title: str, rows: Sequence[ModelTimes]) -> None:
    """A bar for each model's ratio to its fastest rival, beside a table of every side's time."""
    check_plot(path)
    from matplotlib import figure, rc_context, ticker  # noqa: PLC0415

    lines: list[str | ModelTimes] = []
    for group in dict.fromkeys(x.group for x in rows):
        lines += [group, *(x for x in rows if x.group == group)]
    rivals = sorted({name for x in rows for name in x.rivals})
    with rc_context(STYLE | {"font.size": 9}):
        page = figure.Figure((9, 0.24 * len(lines) + 0.9), layout="constrained")
        bars, table = page.subplots(1, 2, sharey=True, width_ratios=(1, 1.15))
        for i, row in enumerate(lines):
            if isinstance(row, ModelTimes):
                draw_ratio(bars, i, row.ratio)
                write_times(table, i, row, rivals)
        bars.set_yticks(range(len(lines)), [x if isinstance(x, str) else x.label for x in lines])
        for row, text in zip(lines, bars.get_yticklabels(), strict=True):
            text.set_fontweight("bold" if isinstance(row, str) else "normal")
        bars.set_ylim(len(lines) - 0.4, -0.6)
        bars.set_xscale("log")  # so that half as fast is as long a bar as twice as fast
        ratios = [1, *(x.ratio for x in rows)]
        bars.set_xlim(min(ratios) / 1.3, max(ratios) * 1.3)
        bars.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 8)))
        bars.xaxis.set_minor_locator(ticker.NullLocator())
        bars.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        bars.axvline(1, color="black", linewidth=0.8)
        bars.spines[["left", "top", "right"]].set_visible(False)
        bars.tick_params(left=False)
        bars.set_xlabel("The fastest rival's time over ours; below 1, we lose")
        for column, name in enumerate(("patch", *rivals)):
            table.text(column, 0, name, ha="center", va="center", fontweight="bold")
        table.set_xlim(-0.5, len(rivals) + 0.5)
        table.set(frame_on=False, xticks=[], xlabel="Milliseconds a step; the least is in bold")
        table.tick_params(left=False)
        page.align_xlabels()
        page.suptitle(title)
        save_page(page, path)


def draw_ratio(panel: Any, line: int, ratio: float) -> None:
    colour = WIN_COLOUR if ratio >= 1 else LOSS_COLOUR
    bar = panel.barh(line, ratio - 1, left=1, height=0.7, color=colour)
    panel.bar_label(bar, [f"{ratio:.2f}"], padding=3, color=colour, fontweight="bold")


def write_times(panel: Any, line: int, row: ModelTimes, rivals: Sequence[str]) -> None:
    least = min(row.ours, *row.rivals.values())
    for column, ms in enumerate((row.ours, *map(row.rivals.get, rivals))):
        if ms is not None:
            text = f"{ms:.{1 if ms >= 10 else 2 if ms >= 1 else 3}f}"
            weight = "bold" if ms == least else "normal"
            panel.text(column, line, text, ha="center", va="center", fontweight=weight)


def save_page(page: Any, path: Path) -> None:
    """On opaque white, which a dark page does not show through."""
    page.savefig(path, dpi=150, facecolor="white", metadata=UNDATED.get(path.suffix[1:].lower()))
