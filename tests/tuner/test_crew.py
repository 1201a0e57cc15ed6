"""The threads that feed a tuner's GPUs."""

import itertools
import sys
import threading
import time
from types import SimpleNamespace

from quack_aot.generator.stages.timings import Race
from quack_aot.generator.tuner.crew import Crew
from quack_aot.generator.tuner.heats import TIME

FIRST, SECOND = "gemm_bf16_nt_16x64x128", "gemm_bf16_nt_32x64x128"
HUNG_S = 20


class Lane:
    def run(self, heat, check):
        time.sleep(0.002)  # so that the planner has to wait
        return Race(heat.problem, None, {})

    def close(self):
        pass


def interrupting_at(point):
    """Python raises a Ctrl-C as a function starts, or after one in C has returned."""
    points = itertools.count()

    def hook(frame, event, _):
        ours = frame.f_globals["__name__"] in (Crew.__module__, "threading")
        if ours and event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    return hook


def plan(point, scratch, outcome):
    ledger = SimpleNamespace(
        stock=SimpleNamespace(kernels={}, write=lambda folder, names: folder),
        skipped={},
        sound=lambda problem, options: dict.fromkeys(options, "cubin"),
        add=lambda kind, race: outcome.raced.append(race.problem),
    )
    until = time.monotonic() + 2 * HUNG_S
    with Crew([Lane(), Lane()], ledger, scratch) as crew:
        try:
            sys.setprofile(interrupting_at(point))
            crew.run(TIME, [(FIRST, ["option"])], until)
            sys.setprofile(None)
        except KeyboardInterrupt:
            outcome.interrupted = True
            crew.cancel()
        crew.run(TIME, [(SECOND, ["option"])], until)
    outcome.closed = True


def test_it_works_on_and_closes_wherever_a_ctrl_c_lands(tmp_path):
    for point in itertools.count():
        outcome = SimpleNamespace(raced=[], interrupted=False, closed=False)
        planner = threading.Thread(target=plan, args=(point, tmp_path, outcome), daemon=True)
        planner.start()
        planner.join(HUNG_S)
        assert outcome.closed and SECOND in outcome.raced, f"after a Ctrl-C at point {point}"
        if not outcome.interrupted:
            break
    assert point > 10
