"""The soak's loop. Each round draws some cases, makes their calls with no sync, and checks them.

Call number `c` is turn `c % CALLS` of case `c // CALLS`, which follows from the seed alone.
"""

import math
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core.progress import console
from ...runtime.device import Device, get_device
from ...runtime.inspection import trace_kernel
from .case import ALLOCATING, CALLS, Case
from .draws import Draw
from .lanes import LANES, Job, Lane, Lanes
from .memory import FEWEST, WARM_UP, Growth, Meter
from .products import draw_product
from .rows import draw_rows

SHARES = {"gemm": 56, "rows": 24, "grouped": 12, "scaled": 8}
"""Of the cases, by the first word of their kernels' names. `gemm` has the fused ones too."""
MOST_FAULTS = 100
"""The round that reaches so many is the last."""
SEEN_SLOTS = 2**24
"""Distinct cases are counted by their hashes, in memory that does not grow."""


class Order(NamedTuple):
    calls: range
    seed: int = 0
    seconds: float = math.inf
    ordinal: int = 0
    round_calls: int = 200
    reading_calls: int = 10_000
    """Memory is read after each so many."""
    largest: int = 2**31
    """A bound on every size."""

    @property
    def judged_calls(self) -> int:
        """The fewest in which memory is judged."""
        return (WARM_UP + FEWEST) * self.reading_calls

    def replay(self, calls: range) -> str:
        return f"quack-aot soak --seed {self.seed} --first {calls.start} --calls {len(calls)}"


@dataclass
class Outcome:
    gpu: str
    baked: int
    calls: Counter[str] = field(default_factory=Counter)
    """By op."""
    cases: int = 0
    distinct: int = 0
    """Of the cases: in their op, or their arguments' shapes, strides, alignment or types."""
    kernels: set[str] = field(default_factory=set)
    seconds: float = 0.0
    faults: int = 0
    """The calls that were wrong. Each was printed when it was found."""
    readings: dict[int, list[int]] = field(default_factory=dict)
    """Of all the gauges, by the calls made so far."""
    growths: list[Growth] = field(default_factory=list)
    start_seconds: float = 0.0
    """Before the first call, to start CUDA and load code."""


@dataclass
class Call:
    number: int
    case: Case
    lane: Lane
    results: Any = None
    error: str | None = None

    def make(self) -> None:
        try:
            self.results = self.case.call(self.number % CALLS)
        except Exception as error:
            self.error = f"it raised {error!r}"


def kernels_by_op(device: Device) -> dict[str, list[str]]:
    """Those that the GPU may run unasked. It lacks an op that has none."""
    found, dispatcher = defaultdict(list), device.dispatcher
    for name, kernel in sorted(dispatcher.pack.kernels.items()):
        if (op := name.partition("_")[0]) in SHARES and dispatcher.may_choose(kernel):
            found[op].append(name)
    return found


def draw_calls(order: Order, kernels: dict[str, list[str]], numbers: range) -> Iterator[list[Call]]:
    """Case by case."""
    for index in range(numbers[0] // CALLS, numbers[-1] // CALLS + 1):
        draw = Draw(order.seed, index, order.largest)
        (op,) = draw.choices(list(kernels), [SHARES[x] for x in kernels])
        case = (draw_rows if op == "rows" else draw_product)(draw, draw.choice(kernels[op]))
        lanes = enumerate(draw.sample(LANES, CALLS), index * CALLS)
        yield [Call(number, case, lane) for number, lane in lanes if number in numbers]


def complaints(cases: list[list[Call]]) -> Iterator[tuple[Call, list[str]]]:
    """The calls that went wrong. All are judged on the GPU, and one copy fetches the verdicts."""
    verdicts = []
    for calls in cases:
        last, outputs = calls[-1], calls[0].case.outputs
        if last.number % CALLS == ALLOCATING and not last.error:
            try:
                for output, result in zip(outputs, last.results, strict=True):
                    output.adopt(result)
            except ValueError as error:
                last.error = str(error)
        verdicts += [x for output in outputs for x in output.verdicts()]
    fetched = iter(torch.stack(verdicts).tolist())
    for calls in cases:
        own = [(x, next(fetched), next(fetched)) for x in calls[0].case.outputs]
        for call in calls:
            turn = call.number % CALLS
            found = (y for x, *flags in own for y in x.complaints(turn, *(z[turn] for z in flags)))
            if said := [call.error] if call.error else list(found):
                yield call, said


class Soak:
    def __init__(self, order: Order, threads: ThreadPoolExecutor) -> None:
        device = get_device(order.ordinal)
        self.order, self.kernels, self.lanes = order, kernels_by_op(device), Lanes(threads)
        self.outcome = Outcome(device.gpu.name, device.load_all())
        self.seen = np.full(SEEN_SLOTS, False)

    def round(self, numbers: range) -> None:
        outcome, cases = self.outcome, list(draw_calls(self.order, self.kernels, numbers))
        jobs: dict[Lane, list[Job]] = defaultdict(list)
        for calls in cases:
            for call in calls:
                jobs[call.lane].append(call.make)
            case = calls[0].case
            outcome.calls[case.op] += len(calls)
            self.seen[zlib.crc32(case.spell(0).encode()) % SEEN_SLOTS] = True
        outcome.cases += len(cases)
        with trace_kernel("soak") as launches:
            self.lanes.run(jobs)
        outcome.kernels.update(x.kernel for x in launches)
        for call, said in complaints(cases):
            outcome.faults += 1
            console.print(
                f"call {call.number}, {call.lane.name}: {'; '.join(said)}",
                call.case.spell(call.number % CALLS),
                f"again: {self.order.replay(range(call.number, call.number + 1))}",
                sep="\n  ",
            )


def soak(order: Order, report: Callable[[range], None] = lambda calls: None) -> Outcome:
    """`report` gets the numbers of each round's calls before they are drawn."""
    began = time.monotonic()
    torch.cuda.set_device(order.ordinal)
    with ThreadPoolExecutor(sum(x.has_thread for x in LANES)) as threads:
        state, meter, start = Soak(order, threads), Meter(), time.monotonic()
        outcome = state.outcome
        outcome.start_seconds = start - began
        for i in range(0, len(order.calls), order.round_calls):
            report(numbers := order.calls[i : i + order.round_calls])
            state.round(numbers)
            if (done := i + len(numbers)) // order.reading_calls > len(meter.readings):
                state.lanes.track.renew_pool()
                outcome.readings[done] = meter.read()
                console.print(f"{done:,} calls in {time.monotonic() - start:.0f} s")
            outcome.seconds = time.monotonic() - start
            if outcome.seconds >= order.seconds or outcome.faults >= MOST_FAULTS:
                break
    outcome.distinct, outcome.growths = int(np.count_nonzero(state.seen)), meter.growths()
    return outcome
