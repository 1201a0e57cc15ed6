"""What came of tuning a function, as text and as a plot."""

import statistics
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from quack_aot.core.settings import print_autotuning
from quack_aot.harness.plots import save_ratios

from .contest import Contest
from .space import TABLE


def keys(count: int) -> str:
    return f"{count} key{'s' * (count != 1)}"


def times_us(contest: Contest) -> tuple[float, float]:
    """Before and after, from the second race if there was one."""
    assert contest.winner is not None
    us = {x: statistics.geometric_mean(pair) for x, pair in contest.second_us.items()} or contest.us
    return us[contest.old], us[contest.winner]


@dataclass
class Outcome:
    function: str
    gpu: str
    contests: list[Contest]
    failed: dict[str, str]
    """Why a shape or a key was not tuned."""
    out: Path
    unfinished: bool = False

    @property
    def tuned(self) -> list[Contest]:
        return [x for x in self.contests if x.winner]

    def __str__(self) -> str:
        width = max([3, *(len(x.key) for x in self.tuned)])
        lines = [f"{self.function} on {self.gpu}: {keys(len(self.tuned))} tuned"]
        if self.tuned:
            lines += ["", f"{'key':<{width}}{'before us':>11}{'after us':>10}{'ratio':>7}  winner"]
        for x in self.tuned:
            before, after = times_us(x)
            winner = "the table's choice" if x.winner == TABLE else str(x.winner)
            winner += "" if x.winner == x.best else f"; {x.best} did not win the second race"
            lines += [f"{x.key:<{width}}{before:11.1f}{after:10.1f}{before / after:7.2f}  {winner}"]
            lines += [f"  {name}: {us:.2f} us" for name, us in x.us.items() if print_autotuning()]
        left_out = Counter(item for x in self.contests for item in x.left_out.items())
        lines += ["", "Left out:"] if left_out else []
        lines += [f"  {x}, on {keys(count)}: {why}" for (x, why), count in left_out.items()]
        causes: dict[str, list[str]] = {}
        for name, why in self.failed.items():
            causes.setdefault(why, []).append(name)
        lines += ["", "Not tuned:"] if causes else []
        for why, (first, *more) in causes.items():
            lines += [f"  {first}{f' and {len(more)} more' if more else ''}: {why}"]
        if self.unfinished:
            lines += ["", "The budget ran out. The same command resumes."]
        if self.tuned:
            lines += ["", f"To use the winners, put {self.out.resolve()} in QUACK_AOT_PACKS."]
        return "\n".join(lines)

    def plot(self, path: Path) -> None:
        rows = [("", x.key, {"tuned": (us := times_us(x))[0] / us[1]}) for x in self.tuned]
        save_ratios(path, f"{self.function} on {self.gpu}", rows, "time before over time after")
