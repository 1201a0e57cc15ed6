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

from ...core.formats import DENSE
from ...core.joined import PREFIX as JOINED
from ...core.ops import OPS
from ...core.progress import console
from ...core.rows import RowProblem
from ...core.untuned import untuned_family
from ...runtime.device import Device, get_device
from ...runtime.inspection import trace_kernel
from ...runtime.takeover import fuses_whole_layers
from ..checks import BuiltCase
from ..gemm_operands import build_gemm
from ..patched.decoders import DENSE_FAMILIES, has_transformers, patch_every_family
from ..row_case import build_rows
from .draws import Draw
from .experts import draw_experts
from .gemms import draw_gemm
from .memory import FEWEST, WARM_UP, Growth, MemoryMeter
from .patched import LAYER_KINDS, draw_decoding, draw_layer, draw_training
from .rows import draw_rows
from .streams import PLACEMENTS, Placement, Streams, Thunk
from .untuned import draw_untuned
from .w4 import draw_w4

CALLS = 5
"""Of each case. They share its reference, whose making takes most of the time."""
FORCING, ALLOCATING = (1, 3), 4
"""The turns that force a kernel or a split, and the one that lets the op allocate its results."""
UNTUNED = "untuned"
"""It stands for an op, to which all kernels belong that are in no table."""
EXPERTS = "experts"
"""It stands for an op too: the whole layer, which runs where the `grouped` op does."""
LAYERS, TRAINING, DECODING = "layers", "training", "decoding"
"""So do these, for patched modules: single layers; a decoder layer's two halves; and its step."""
PATCHED = {LAYERS: draw_layer, TRAINING: draw_training, DECODING: draw_decoding}
SHARES = dict.fromkeys(OPS, 8) | {"gemm": 56, "rows": 24, "grouped": 12, UNTUNED: 8, EXPERTS: 4}
SHARES |= {LAYERS: 4, TRAINING: 2, DECODING: 1}
"""Each op's weight in the draw."""
MOST_FAULTS = 100
"""The round that reaches so many is the last."""
SEEN_SLOTS = 2**24
"""Distinct cases are counted by their hashes, in memory that does not grow."""


class SoakOptions(NamedTuple):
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
class SoakResult:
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
class SoakCall:
    number: int
    heading: str
    """Under which it is counted."""
    case: BuiltCase
    placement: Placement
    results: Any = None
    error: str | None = None

    @property
    def turn(self) -> int:
        return self.number % CALLS

    def arguments(self) -> dict[str, Any]:
        return self.case.arguments(self.turn, self.turn == ALLOCATING, self.turn in FORCING)

    def make(self) -> None:
        try:
            self.results = self.case.call(self.arguments())
        except Exception as error:
            self.error = f"it raised {error!r}"


def kernels_by_op(device: Device) -> dict[str, list[str]]:
    """The kernels that the dispatcher may choose. An op that has none is left out."""
    found, dispatcher = defaultdict(list), device.dispatcher
    for name in sorted(dispatcher.pack.kernels):
        kernel = dispatcher.pack.kernels[name.removeprefix(JOINED)]  # as which it is planned
        op = UNTUNED if untuned_family(name) else name.partition("_")[0]
        if op in SHARES and dispatcher.may_choose(kernel):
            found[op].append(name)
        if op == "grouped" and EXPERTS in SHARES and dispatcher.may_choose(kernel):
            found[EXPERTS].append(name)
    return found


def modules_by_op(ordinal: int) -> dict[str, list[str]]:
    """The kinds of layer and the families of models, on a card where `patch` takes them all."""
    if not fuses_whole_layers(ordinal):
        return {}
    found = {LAYERS: list(LAYER_KINDS)}
    if has_transformers():
        found |= {op: list(DENSE_FAMILIES) for op in (TRAINING, DECODING)}
    return {op: names for op, names in found.items() if op in SHARES}


def draw_calls(
    options: SoakOptions, subjects: dict[str, list[str]], numbers: range
) -> Iterator[list[SoakCall]]:
    """Case by case. `subjects` has each op's kernels, or its modules."""
    for index in range(numbers[0] // CALLS, numbers[-1] // CALLS + 1):
        draw = Draw(options.seed, index, options.largest)
        (op,) = draw.choices(list(subjects), [SHARES[x] for x in subjects])
        subject = draw.choice(subjects[op])
        if op == UNTUNED:
            heading, built = op, draw_untuned(draw, subject).build(CALLS)
        elif op == EXPERTS:
            heading, built = op, draw_experts(draw).build(CALLS)
        elif op in PATCHED:
            heading, built = op, PATCHED[op](draw, subject).build(CALLS)
        elif op == "w4":
            heading, built = op, draw_w4(draw, subject).build(CALLS)
        elif OPS[op].problem_type is RowProblem:
            heading, built = op, build_rows(draw_rows(draw, subject), CALLS)
        else:
            case = draw_gemm(draw, subject)
            is_fused = case.variant.epilogue and case.variant.operands is DENSE
            heading, built = "fused" if is_fused else op, build_gemm(case, CALLS)
        placed = enumerate(draw.sample(PLACEMENTS, CALLS), index * CALLS)
        yield [SoakCall(number, heading, built, x) for number, x in placed if number in numbers]


def complaints(cases: list[list[SoakCall]]) -> Iterator[tuple[SoakCall, list[str]]]:
    """The calls that went wrong. All are judged on the GPU, and one copy fetches the verdicts."""
    verdicts = []
    for *_, last in cases:
        if last.turn == ALLOCATING and not last.error:
            try:
                for output, result in zip(last.case.returned, last.results, strict=True):
                    output.adopt(ALLOCATING, result)
            except ValueError as error:
                last.error = str(error)
        verdicts += [x for output in last.case.outputs for x in output.verdicts()]
    fetched = iter(torch.stack(verdicts).tolist())
    for calls in cases:
        flags = [(x, next(fetched), next(fetched)) for x in calls[0].case.outputs]
        for call in calls:
            found = (
                line
                for output, right, intact in flags
                for line in output.complaints(call.turn, right[call.turn], intact[call.turn])
            )
            if said := [call.error] if call.error else list(found):
                yield call, said


class Soak:
    def __init__(self, options: SoakOptions, threads: ThreadPoolExecutor) -> None:
        device = get_device(options.ordinal)
        self.options, self.streams = options, Streams(threads)
        self.subjects = kernels_by_op(device) | modules_by_op(options.ordinal)
        if self.subjects.keys() & {TRAINING, DECODING}:
            patch_every_family()
        self.outcome = SoakResult(device.gpu.name, device.load_all())
        self.seen = np.full(SEEN_SLOTS, False)

    def round(self, numbers: range) -> None:
        outcome, cases = self.outcome, list(draw_calls(self.options, self.subjects, numbers))
        jobs: dict[Placement, list[Thunk]] = defaultdict(list)
        for calls in cases:
            for call in calls:
                jobs[call.placement].append(call.make)
            case = calls[0].case
            outcome.calls[calls[0].heading] += len(calls)
            self.seen[
                zlib.crc32(case.spell(case.arguments(0, forces=False)).encode()) % SEEN_SLOTS
            ] = True
        outcome.cases += len(cases)
        with trace_kernel("soak") as launches:
            self.streams.run(jobs)
        outcome.kernels.update(x.kernel for x in launches)
        for call, said in complaints(cases):
            outcome.faults += 1
            console.print(
                f"call {call.number}, {call.placement.name}: {'; '.join(said)}",
                call.case.spell(call.arguments()),
                f"again: {self.options.replay(range(call.number, call.number + 1))}",
                sep="\n  ",
            )


def soak(options: SoakOptions, report: Callable[[range], None] = lambda calls: None) -> SoakResult:
    """`report` gets the numbers of each round's calls before they are drawn."""
    began = time.monotonic()
    torch.cuda.set_device(options.ordinal)
    with ThreadPoolExecutor(sum(x.has_thread for x in PLACEMENTS)) as threads:
        state, meter, start = Soak(options, threads), MemoryMeter(), time.monotonic()
        outcome = state.outcome
        outcome.start_seconds = start - began
        for i in range(0, len(options.calls), options.round_calls):
            report(numbers := options.calls[i : i + options.round_calls])
            state.round(numbers)
            if (done := i + len(numbers)) // options.reading_calls > len(meter.readings):
                state.streams.graph_timer.renew_pool()
                outcome.readings[done] = meter.read()
                console.print(f"{done:,} calls in {time.monotonic() - start:.0f} s")
            outcome.seconds = time.monotonic() - start
            if outcome.seconds >= options.seconds or outcome.faults >= MOST_FAULTS:
                break
    outcome.distinct, outcome.growths = int(np.count_nonzero(state.seen)), meter.growths()
    return outcome
