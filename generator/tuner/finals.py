"""The longer races: among a problem's leaders, and of its old choice against the new."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..ops import op_of
from ..stages.timings import standings
from .heats import ENERGY, PLAYOFF, SECOND, SECOND_ENERGY, Reading
from .session import Session
from .verdict import Verdict, judge, usual_noise

LEADERS = 4
MARGIN = 1.15
"""An option this far behind in time is no leader."""


class Pair(NamedTuple):
    problem: str
    old: str
    new: str


class Duel(NamedTuple):
    old: Reading | None
    """None if it failed."""
    new: Reading
    verdict: Verdict


def kinds_for(objective: str) -> tuple[str, str]:
    """Of the leaders' heat, and of the second race."""
    return (PLAYOFF, SECOND) if objective == "time" else (ENERGY, SECOND_ENERGY)


def leaders(session: Session, problem: str) -> list[str]:
    """For energy each is another kernel, as a kernel's options draw much the same power."""
    times = standings(session.ledger.by_problem[problem][:])
    sound, op = list(session.ledger.sound(problem, times)), op_of(problem)
    best: dict[str, str] = {}
    for option in sound:
        if times[option] <= MARGIN * times[sound[0]]:
            timed = session.job.objective == "time"
            best.setdefault(option if timed else op.kernel_of(problem, option), option)
    return list(best.values())[:LEADERS]


def play_off(
    session: Session, problems: Sequence[str], until: float
) -> dict[str, dict[str, Reading]]:
    """Each problem's leaders, best first by the objective. Empty if there was no time for it."""
    objective, entries = session.job.objective, [(x, leaders(session, x)) for x in problems]
    kind = kinds_for(objective)[0]
    session.crew.run(kind, entries, until)
    ranked = {}
    for problem, options in entries:
        means = {x: Reading.mean(y) for x, y in session.ledger.find(kind, problem, options).items()}
        ranked[problem] = dict(sorted(means.items(), key=lambda item: item[1].score(objective)))
    return ranked


def race_again(session: Session, pairs: Iterable[Pair], until: float) -> None:
    entries = [(x.problem, (x.old, x.new)) for x in dict.fromkeys(pairs) if x.old != x.new]
    session.crew.run(kinds_for(session.job.objective)[1], entries, until)


def duels(session: Session, pairs: Iterable[Pair]) -> dict[Pair, Duel]:
    """For the pairs whose new choice got through a second race."""
    objective, kind = session.job.objective, kinds_for(session.job.objective)[1]
    found = {x: session.ledger.find(kind, x.problem, x[1:]) for x in pairs if x.old != x.new}

    def scores(readings: list[Reading]) -> list[float]:
        return [x.score(objective) for x in readings]

    usual, results = usual_noise(scores(x) for read in found.values() for x in read.values()), {}
    for pair, read in found.items():
        problem, old, new = pair
        if old in read and new in read:
            verdict = judge(scores(read[old]), scores(read[new]), usual)
            results[pair] = Duel(Reading.mean(read[old]), Reading.mean(read[new]), verdict)
        elif new in read and op_of(problem).kernel_of(problem, old) in session.ledger.faults:
            results[pair] = Duel(None, Reading.mean(read[new]), Verdict(1, 0))
    return results
