"""Tuning a cost model. An op's new model replaces the old whole, or not at all."""

import math
from collections import Counter
from dataclasses import replace

from quack_aot.core.dispatch import Dispatcher
from quack_aot.core.table import Table

from ..ops import named_ops, op_of
from ..ops.problems import Chooser
from .finals import Duel, Pair, duels, play_off, race_again
from .goal import Outcome, Row, with_pins
from .models import choose_model, with_model, writable
from .plan_sample import SamplePlanner
from .power import scored_races
from .rounds import in_turns, refit, search
from .session import Session
from .study import Study
from .verdict import Verdict, overall

FINISH_S, FINISH_SHARES = 70, (0.12, 0.45)
"""What is kept for the last fit and the second race; the least and most of the budget."""
CHECK_S = 0.06
"""And for each kernel that may need a check."""
TIMED_SHARE, ENERGY_FINISH_SHARE = 0.3, 0.35
"""Of a budget for energy: the short races, which find the leaders; the finish."""
FIT_SHARE, SELECT_SHARE, CHECK_SHARE, SECOND_SHARE = 0.4, 0.25, 0.65, 0.9
"""Each is of the time that is left when its step starts."""
CHECKED_PROBLEMS, MIN_CHECKED = 240, 12
CHECK_SEED = -2


class ModelGoal:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.studies = [Study(session, x) for x in named_ops(session.job.ops, session.gpu.arch)]

    def search(self) -> None:
        session, budget = self.session, self.session.budget
        planner = SamplePlanner(session, self.studies)
        if session.job.objective == "time":
            least, most = (share * budget.seconds for share in FINISH_SHARES)
            finish_s = FINISH_S + CHECK_S * sum(map(unchecked, self.studies)) / session.crew.lanes
            search(session, planner, budget.end - min(max(finish_s, least), most))
            return
        search(session, planner, budget.after(TIMED_SHARE))
        session.crew.cancel()
        session.activity = "measuring energy"
        problems = in_turns([x.problem for x in reversed(study.races())] for study in self.studies)
        most = session.crew.lanes * math.ceil(budget.left_s)
        known = [x for x in dict.fromkeys(problems) if x in session.ledger.by_problem][:most]
        play_off(session, known, budget.end - ENERGY_FINISH_SHARE * budget.seconds)

    def finish(self) -> Outcome:
        session, budget = self.session, self.session.budget
        session.activity = "last fit"
        session.start_checks(in_turns(map(likely_kernels, self.studies)))
        lessons = {
            x: x.races() if session.job.objective == "time" else scored_races(x)
            for x in self.studies
        }
        refit(lessons, budget.after(FIT_SHARE))
        session.activity, models, notes = "choosing kernels", {}, []
        for study, races in lessons.items():
            if races:
                seconds = SELECT_SHARE * budget.left_s / len(self.studies)
                models[study] = choose_model(study, races, seconds)
            else:
                notes.append(f"{study.name}: nothing was measured, so its model stays")
        session.crew.cancel()

        session.activity, until = "checking kernels", budget.after(CHECK_SHARE)
        kernels = in_turns(list(x.kernels) for x in models.values())
        kernels.sort(
            key=lambda x: not any(x in study.fitted.rows for study in models)
        )  # twins last
        session.fetch(kernels, budget.after(CHECK_SHARE / 2))
        session.check(kernels, until)
        pairs = {}
        for study, model in list(models.items()):
            models[study], lacks = writable(study, model)
            notes += [f"{study.name}: {x}" for x in lacks]
            if models[study].kernels:
                pairs[study] = self.pairs(study, models[study])

        session.activity = "second races"
        race_again(session, in_turns(pairs.values()), budget.after(SECOND_SHARE))
        found, rows, adopted = duels(session, in_turns(pairs.values())), [], {}
        for study, own in pairs.items():
            own = run_so_far(own, found)
            is_better, note = self.judge(study, own, found)
            pins = self.pins(models[study], own, found) if is_better else {}
            if is_better:
                adopted[study] = models[study], pins
            notes.append(f"{study.name}: {note}")
            rows += [row_of(x, found.get(x), is_better and x.problem not in pins) for x in own]

        def change(table: Table) -> Table:
            for study, (model, pins) in adopted.items():
                table = with_pins(with_model(table, study, model), pins)
            return table

        return Outcome(change if adopted else None, rows, notes)

    def pairs(self, study: Study, model: Table) -> list[Pair]:
        """Problems that the fit never saw, with what dispatch runs today and what it would."""
        session = self.session
        at_hand = {x: y for x, y in model.kernels.items() if x in session.stock.kernels}
        verified = {
            x: session.stock.kernels[x].short_hash for x in at_hand if session.has_passed(x)
        }
        table = replace(model, kernels=at_hand, pins={}, verified=verified)
        draft = session.draft(study.name, table)
        new_choice = Chooser(Dispatcher(session.base, session.gpu, [draft]))
        drawn = study.op.problems(CHECKED_PROBLEMS, CHECK_SEED)
        unseen = [x for x in drawn if not session.ledger.by_problem.get(x)]
        return [Pair(x, session.old_choice(x), new_choice(x)) for x in unseen]

    def judge(self, study: Study, pairs: list[Pair], found: dict[Pair, Duel]) -> tuple[bool, str]:
        fair = [found[x].verdict if x in found else Verdict(0, 0) for x in pairs]
        verdict = overall([x for x in fair if x != Verdict(1, 0)])
        if len(pairs) < MIN_CHECKED:
            score = "there was no time for its second race"
        else:
            score = (
                f"on {len(pairs)} unseen problems, old {self.session.job.objective} over new is "
                f"{math.exp(verdict.gain):.3f}, with a noise of {verdict.noise:.1%}"
            )
            if self.session.job.objective != "time":
                both = [(x.old, x.new) for x in map(found.get, pairs) if x and x.old]
                logs = [math.log(old.us / new.us) for old, new in both]
                score += f"; old time over new is {math.exp(sum(logs) / len(pairs)):.3f}"
        if self.session.job.from_nothing:
            return True, f"the model made from nothing is written whatever its score; {score}"
        # An estimate has no place to defend: a measured model need only be no worse.
        _, is_estimated = self.session.before.model_facts(next(iter(study.op.GROUPS)))
        is_better = len(pairs) >= MIN_CHECKED and (
            not verdict.loses if is_estimated else verdict.wins
        )
        return (
            is_better,
            f"the {'new model replaces the old' if is_better else 'old model stays'}; {score}",
        )

    def pins(self, model: Table, pairs: list[Pair], found: dict[Pair, Duel]) -> dict[str, str]:
        """The old choice stays wherever it won its second race."""
        session = self.session
        lost = [x for x in pairs if x in found and found[x].verdict.loses]
        kernels = {x: op_of(x.problem).kernel_of(x.problem, x.old) for x in lost}
        if session.job.from_nothing:
            return {}
        if not session.job.out:
            kernels = {x: y for x, y in kernels.items() if y in model.kernels}
        session.check(kernels.values(), session.budget.after(0.3))
        return {x.problem: x.old for x, kernel in kernels.items() if session.has_passed(kernel)}


def unchecked(study: Study) -> int:
    if not study.known:
        return study.op.MAX_KERNELS
    kernels = (name for x in study.known for name in (x, *study.op.twins(x)))
    return sum(not study.session.has_passed(x) for x in kernels)


def likely_kernels(study: Study) -> list[str]:
    """They are checked during the last fit, when a race could no longer inform it."""
    wins: Counter[str] = Counter(study.known * 2)
    for race in study.races():
        if times := race.times():
            wins[study.op.kernel_of(race.problem, min(times, key=times.__getitem__))] += 1
    often = [kernel for kernel, count in wins.most_common() if count > 1]
    return often + [twin for kernel in often for twin in study.op.twins(kernel)]


def run_so_far(pairs: list[Pair], found: dict[Pair, Duel]) -> list[Pair]:
    """A fair sample: those up to where time ran out, whether or not their choice changed."""
    differing = [i for i, x in enumerate(pairs) if x.old != x.new]
    done = [i for i in differing if pairs[i] in found]
    missed = [i for i in differing if i > max(done, default=-1)]
    return [x for x in pairs[: min(missed, default=len(pairs))] if x in found or x.old == x.new]


def row_of(pair: Pair, duel: Duel | None, replaced: bool) -> Row:
    problem, old, new = pair
    if duel is None:
        return Row(problem, "same", old, old)
    if replaced:
        return Row(problem, "replaced", old, new, duel.old, duel.new, duel.verdict.noise)
    return Row(problem, "kept", old, old, duel.old, duel.old, duel.verdict.noise)
