"""From a model of time to one of energy.

Energy takes too long to read for a cost model to be fitted to it. So the leaders' readings give
each kernel a factor, for the power that it draws, by which the short races' times are scaled.
"""

import math

import numpy as np

from ..stages.fit import priors
from ..stages.timings import Race, standings
from .finals import play_off
from .heats import OBJECTIVES
from .study import Study

NOISE, SHARED_SPREAD, OWN_SPREAD = 0.03, 0.05, 0.05
"""Of a reading's log; of the weight of a feature that kernels share; of a kernel's own term."""


def scored_races(study: Study) -> list[Race]:
    """The short races, with times that rank as the objective does. Empty if no energy was read."""
    races, factors = study.races(), power_factors(study)

    def scored(race: Race) -> Race:
        timed = (x for x in race.entries() if not isinstance(x.result, str))
        us = {x.option: float(x.result) * factors.get(x.kernel, 1) for x in timed}
        return race._replace(us=dict(us))

    return list(map(scored, races)) if factors else []


def power_factors(study: Study) -> dict[str, float]:
    """Only readings of one heat are compared. For energy times time it is the score's root."""
    session, op, rows = study.session, study.op, study.fitted.rows
    objective, heats, kernels, excess = session.job.objective, [], [], []
    problems = list(dict.fromkeys(x.problem for x in study.races()))
    for heat, (problem, read) in enumerate(play_off(session, problems, until=0).items()):
        times = standings(session.ledger.by_problem[problem][:])
        for option, reading in read.items():
            if (kernel := op.kernel_of(problem, option)) in rows:
                score = math.log(reading.score(objective)) / sum(OBJECTIVES[objective])
                heats.append(heat)
                kernels.append(rows[kernel])
                excess.append(score - math.log(times[option]))
    if not heats:
        return {}

    features = SHARED_SPREAD * priors(op, session.gpu, tuple(rows))[1]
    seen, places = np.unique(kernels, return_inverse=True)
    lines = np.column_stack([features[kernels], OWN_SPREAD * np.eye(len(seen))[places], excess])
    starts = np.unique(heats, return_index=True)[1][1:]
    lines = np.concatenate([x - x.mean(axis=0) for x in np.split(lines, starts)]) / NOISE
    design, wanted = lines[:, :-1], lines[:, -1]
    weights = np.linalg.solve(design.T @ design + np.eye(design.shape[1]), design.T @ wanted)
    logs = features @ weights[: features.shape[1]]
    logs[seen] += OWN_SPREAD * weights[features.shape[1] :]
    return dict(zip(rows, np.exp(logs - logs[kernels].mean()).tolist(), strict=True))
