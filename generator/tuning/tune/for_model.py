"""Tuning a cost model. An op's new model replaces the old whole, or not at all."""

import math
from collections import Counter
from dataclasses import replace

from quack_aot.dispatch.dispatcher import Dispatcher
from quack_aot.packs.table import Table

from ...spaces.ops import named_ops, op_of
from ...spaces.ops.problems import Chooser
from ...spaces.ops.variants import variant_record
from .finals import Pair, Rematch, measure_again, play_off, rematches
from .goal import ReportRow, TuneOutcome, with_pins
from .models import choose_model, with_model, writable
from .plan_sample import SamplePlanner
from .power import scored_measurements
from .rounds import in_turns, refit, search
from .session import Session
from .study import Study
from .verdict import Gain, overall

FINISH_S, FINISH_SHARES = 70, (0.12, 0.45)
"""The seconds kept for the last fit and the second measurements, and limits on their share."""
FINISH_FROM_NOTHING_S = 50
"""Its second measurements decide nothing, and only give the report its scores."""
CHECK_S = 0.06
"""The seconds kept on top for each kernel that may need a check."""
TIMED_SHARE, ENERGY_FINISH_SHARE = 0.3, 0.35
"""When tuning for energy: the budget's shares for short measurements, and for the finish."""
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
            finish_s: float = FINISH_FROM_NOTHING_S if session.job.from_nothing else FINISH_S
            finish_s += CHECK_S * sum(map(unchecked, self.studies)) / session.pool.workers
            search(session, planner, budget.end - min(max(finish_s, least), most))
            return
        search(session, planner, budget.after(TIMED_SHARE))
        session.pool.cancel()
        session.activity = "measuring energy"
        problems = in_turns(
            [x.problem for x in reversed(study.measurements())] for study in self.studies
        )
        most = session.pool.workers * math.ceil(budget.left_s)
        known = [x for x in dict.fromkeys(problems) if x in session.store.by_problem][:most]
        play_off(session, known, budget.end - ENERGY_FINISH_SHARE * budget.seconds)

    def finish(self) -> TuneOutcome:
        session, budget = self.session, self.session.budget
        session.activity = "last fit"
        session.start_checks(in_turns(map(likely_kernels, self.studies)))
        lessons = {
            x: x.measurements() if session.job.objective == "time" else scored_measurements(x)
            for x in self.studies
        }
        refit(lessons, budget.after(FIT_SHARE))
        session.activity, models, notes = "choosing kernels", {}, []
        for study, measurements in lessons.items():
            if measurements:
                seconds = SELECT_SHARE * budget.left_s / len(self.studies)
                models[study] = choose_model(study, measurements, seconds)
            else:
                notes.append(f"{study.name}: nothing was measured, so its model stays")
        session.pool.cancel()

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

        session.activity = "second measurements"
        measure_again(session, in_turns(pairs.values()), budget.after(SECOND_SHARE))
        found, rows, adopted = rematches(session, in_turns(pairs.values())), [], {}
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

        return TuneOutcome(change if adopted else None, rows, notes)

    def pairs(self, study: Study, model: Table) -> list[Pair]:
        """Problems that the fit never saw, with what dispatch runs today and what it would."""
        session = self.session
        at_hand = {x: y for x, y in model.kernels.items() if x in session.kernel_cache.kernels}
        verified = {
            x: session.kernel_cache.kernels[x].short_hash for x in at_hand if session.has_passed(x)
        }
        table = replace(model, kernels=at_hand, pins={}, verified=verified)
        draft = session.draft(study.name, table)
        new_choice = Chooser(Dispatcher(session.base, session.gpu, [draft]))
        drawn = study.op.problems(CHECKED_PROBLEMS, CHECK_SEED)
        unseen = [x for x in drawn if not session.store.by_problem.get(x)]
        return [Pair(x, session.old_choice(x), new_choice(x)) for x in unseen]

    def judge(
        self, study: Study, pairs: list[Pair], found: dict[Pair, Rematch]
    ) -> tuple[bool, str]:
        fair = [found[x].verdict if x in found else Gain(0, 0) for x in pairs]
        verdict = overall([x for x in fair if x != Gain(1, 0)])
        if len(pairs) < MIN_CHECKED:
            score = "there was no time for its second measurement"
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
        # A measured model replaces an estimated one unless it is worse.
        variant = variant_record(next(iter(study.op.VARIANTS)))
        is_estimated = self.session.before.model_metadata(variant).estimated
        is_better = len(pairs) >= MIN_CHECKED and (
            not verdict.loses if is_estimated else verdict.wins
        )
        return (
            is_better,
            f"the {'new model replaces the old' if is_better else 'old model stays'}; {score}",
        )

    def pins(self, model: Table, pairs: list[Pair], found: dict[Pair, Rematch]) -> dict[str, str]:
        """The old choice stays wherever it won its second measurement."""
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
    """About how many of the kernels that will be chosen have not passed their checks."""
    session, op = study.session, study.op
    kernels = (name for x in study.known or study.kernels for name in (x, *op.twins(x)))
    usable = (x for x in kernels if session.is_ready(x) or session.may_compile(x))
    return min(op.MAX_KERNELS, sum(not session.has_passed(x) for x in usable))


def likely_kernels(study: Study) -> list[str]:
    """The kernels that will likely be chosen. The GPU checks them while the last fit runs."""
    wins: Counter[str] = Counter(study.known * 2)
    for measurement in study.measurements():
        if times := measurement.times():
            wins[study.op.kernel_of(measurement.problem, min(times, key=times.__getitem__))] += 1
    often = [kernel for kernel, count in wins.most_common() if count > 1]
    return often + [twin for kernel in often for twin in study.op.twins(kernel)]


def run_so_far(pairs: list[Pair], found: dict[Pair, Rematch]) -> list[Pair]:
    """The pairs up to where time ran out, changed or not, which keeps the sample unbiased."""
    differing = [i for i, x in enumerate(pairs) if x.old != x.new]
    done = [i for i in differing if pairs[i] in found]
    missed = [i for i in differing if i > max(done, default=-1)]
    return [x for x in pairs[: min(missed, default=len(pairs))] if x in found or x.old == x.new]


def row_of(pair: Pair, rematch: Rematch | None, replaced: bool) -> ReportRow:
    problem, old, new = pair.problem, pair.old, pair.new
    if rematch is None:
        return ReportRow(problem, "same", old, old)
    if replaced:
        return ReportRow(
            problem, "replaced", old, new, rematch.old, rematch.new, rematch.verdict.noise
        )
    return ReportRow(problem, "kept", old, old, rematch.old, rematch.old, rematch.verdict.noise)
