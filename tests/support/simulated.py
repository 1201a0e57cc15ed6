"""A GPU for the tuner, whose times come from a cost model that the tuner cannot see.

Worker processes import it, so it loads no torch.
"""

import functools
import json
import math
import random
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quack_aot.core.files import append_line, read_lines
from quack_aot.core.gpu import Gpu
from quack_aot.core.pack import Pack
from quack_aot.generator.ops import op_of
from quack_aot.generator.ops.sampling import original
from quack_aot.generator.stages.timings import Race
from quack_aot.generator.tuner.heats import CHECK, ENERGY, PLAYOFF, SECOND, TIME, Reading, Readings
from support.workers import misbehave

open_pack = functools.lru_cache(maxsize=1)(Pack)


@functools.cache
def chance(*names):
    """A standard normal number that is always the same for these names."""
    return random.Random(" ".join(names)).gauss(0, 1)


@dataclass(frozen=True)
class Simulated:
    """A `work` function."""

    gpu: Gpu
    log: Path
    """It gets a line when a heat starts, and another when it ends."""
    noise: float = 0.003
    spread: float = 0.15
    """Of the kernels' speeds, about their priors."""
    faults: tuple[tuple[str, str], ...] = ()
    """(the end of a kernel's or a problem's name, what it does). `edge` fails only its check."""
    lucky: str = "none"
    """This option seems twice as fast, in all but second races."""
    pause_s: float = 0.0

    def true_us(self, problem, option):
        op, problem = op_of(problem), original(problem)
        recipe = op.recipe(op.kernel_of(problem, option), self.gpu.arch)
        model = op.model(op.pack_option(recipe, option, self.gpu), self.costs(recipe.name), [])
        return float(model.time_us(op.pack_problem(problem))[0])

    @functools.cache  # noqa: B019
    def costs(self, kernel):
        op = op_of(kernel)
        prior = op.prior(op.recipe(kernel, self.gpu.arch), self.gpu)[0]
        return np.array([prior]) * math.exp(self.spread * chance(kernel))

    def true_uj(self, problem, option):
        watts = 400 * math.exp(0.15 * chance(option.partition("+")[0], "power"))
        return watts * self.true_us(problem, option)

    def fault(self, name):
        return next((how for end, how in self.faults if name.endswith(end)), None)

    def heats(self):
        """Those that were started: (kind, problem, options)."""
        lines = map(json.loads, read_lines(self.log))
        return [(kind, problem, tuple(x)) for event, kind, problem, x in lines if event == "start"]

    def __call__(self, heat, report):
        self.note("start", heat)
        report("baseline")
        if self.fault(heat.problem) == "memory":
            raise MemoryError("CUDA out of memory")
        results = {f"{x}@{y}": self.run(heat, x, report) for x, y in heat.options.items()}
        time.sleep(self.pause_s)
        self.note("end", heat)
        if heat.kind != TIME:
            return Readings(heat.problem, results)
        times = {key: x if isinstance(x, str) else x[0].us for key, x in results.items()}
        return Race(heat.problem, 1.0, times)

    def note(self, event, heat):
        line = json.dumps([event, heat.kind, heat.problem, list(heat.options)])
        append_line(self.log, line.encode())

    def run(self, heat, option, report):
        report(option)
        kernel = op_of(heat.problem).kernel_of(heat.problem, option)
        assert open_pack(heat.pack).kernels[kernel].short_hash == heat.options[option]
        assert open_pack(heat.pack).fatbin(kernel)
        misbehave(fault := self.fault(kernel))
        if fault == "wrong" or (fault == "edge" and heat.kind == CHECK):
            return "wrong"
        if heat.kind == CHECK:
            return []
        us, readings = self.true_us(heat.problem, option), []
        us /= 2 if option == self.lucky and heat.kind in (TIME, PLAYOFF) else 1
        for copy in range(1 if heat.kind in (TIME, ENERGY) else 2):
            seed = heat.kind, heat.problem, option, str(copy), str(len(heat.options))
            error = math.exp(self.noise * chance(*seed))
            timed = heat.kind in (TIME, PLAYOFF, SECOND)
            uj = None if timed else error * self.true_uj(heat.problem, option)
            readings.append(Reading(error * us, uj))
        return readings
