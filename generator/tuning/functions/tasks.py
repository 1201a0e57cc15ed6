"""What runs in a worker process, where a function or a kernel that hangs or faults costs little.

Each task takes a `Setup` first, and `report` last.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from quack_aot.core.config import GemmConfig
from quack_aot.core.problem import GemmProblem, Variant
from quack_aot.dispatch.dispatcher import Choice, Dispatcher
from quack_aot.runtime.device import get_device
from quack_aot.runtime.launch import prepare, without_traces
from quack_aot.testing import energy
from quack_aot.testing.timer import BENCHMARK, SECOND, TUNING, Call, time_calls, time_twice

from ...spaces.spec import Pruned
from ..runner.gpu_work import Reading, first_fault
from ..runner.intruders import undisturbed
from .filling import fill
from .keys import key_of
from .space import TABLE, Space
from .target import described, load_space
from .trial import Arguments, FunctionTrial, make_arguments

PASSED = "passed"
Report = Callable[[Any], None]


class Setup(NamedTuple):
    target: str
    packs: Sequence[Path]
    """The layers ahead of the shipped pack."""
    objective: str
    uuid: str

    def open(self) -> Space:
        os.environ["QUACK_AOT_PACKS"] = os.pathsep.join(map(str, self.packs))
        os.environ.pop("QUACK_AOT_RECORD", None)
        return load_space(self.target)

    def sustained_score(self, call: Call, estimate_us: float) -> float:
        figures = energy.sustained(call, estimate_us, energy.open_meter(self.uuid))
        return Reading(*figures).score(self.objective)


class Survey(NamedTuple):
    """What one key's configs come to."""

    kernels: dict[str, list[str]]
    """Each config that is to run, with its open fields filled in, and the kernels that it needs."""
    left_out: dict[str, str]
    table: list[str]
    """The table's choices, for the GEMMs that the function calls."""


def serve(task: Callable[[Report], Any], report: Report) -> Any:
    """Run a task in the worker process, and describe any error by its place in the user's code."""
    try:
        return task(report)
    except Exception as error:
        raise RuntimeError(described(error)) from None


def find_key(setup: Setup, problem: GemmProblem, report: Report) -> tuple[str | None, str]:
    """The key, or None and the cause: a mistake must not cost a process for each shape."""
    space = setup.open()
    try:
        return str(key_of(space.key, space.named(*make_arguments(space, problem)))), ""
    except Exception as error:
        return None, described(error)


def survey(setup: Setup, problems: Sequence[GemmProblem], report: Report) -> Survey | str:
    """The configs that the hooks keep on some shape, and forbid on none. Or an error."""
    space, dispatcher = setup.open(), get_device(torch.cuda.current_device()).dispatcher
    try:
        calls = [make_arguments(space, x) for x in problems]
        kept, pruned = zip(*(space.prune(*x) for x in calls), strict=True)
        table = [
            f"{x} {choice.config}" for x, _, choice in overhear(dispatcher, space, calls, None)
        ]
    except Exception as error:
        return described(error)
    left_out = {x: why for own in pruned for x, why in own.items()}
    forbidden = {x: why for own in pruned for x, why in own.items() if why == "early_config_prune"}
    found = Survey({}, {}, table)
    for config in dict.fromkeys(x for own in kept for x in own if x not in forbidden):
        report(str(config))
        left_out.pop(config, None)
        try:
            filled, kernels = needs(dispatcher, space, calls, config)
            found.kernels[str(filled)] = kernels
        except Pruned as reason:
            left_out[config] = f"pruned by {reason}"
        except (ValueError, TypeError, AssertionError) as error:
            left_out[config] = described(error)
    found.left_out.update({str(x): why for x, why in (left_out | forbidden).items()})
    return found


def needs(
    dispatcher: Dispatcher, space: Space, calls: Sequence[Arguments], config: GemmConfig
) -> tuple[GemmConfig, list[str]]:
    """The config filled in, and its kernels. The function may pass it to some ops, or change it."""

    def forced(config: GemmConfig) -> list[tuple[Variant, GemmConfig]]:
        return [
            (x.variant, given)
            for x, given, _ in overhear(dispatcher, space, calls, config)
            if given
        ]

    baked, arch = dispatcher.pack.kernels, dispatcher.pack.arch
    if not (heard := forced(config)):
        raise ValueError("the function passes it to none of our GEMMs")
    variants = [variant for variant, given in heard if given.compiled() == config.compiled()]
    filled = fill(config, variants, baked, arch)
    heard = heard if filled == config else forced(filled)
    return filled, sorted({variant.kernel(fill(x, [variant], baked, arch)) for variant, x in heard})


def overhear(
    dispatcher: Dispatcher, space: Space, calls: Sequence[Arguments], config: GemmConfig | None
) -> list[tuple[GemmProblem, GemmConfig | None, Choice]]:
    """Each GEMM, the config that it was given, and the table's choice, which ran in its place."""
    heard = []

    def choose(problem: GemmProblem, config: GemmConfig | None = None, *rest: Any) -> Choice:
        heard.append((problem, config, Dispatcher.choose(dispatcher, problem, None, *rest)))
        return heard[-1][2]

    dispatcher.choose = choose  # type: ignore[assignment, method-assign]
    try:
        with without_traces():
            for call in calls:
                call.run(space, config)
    finally:
        del dispatcher.choose
        prepare.cache_clear()  # those plans hold the wrong kernels
    return heard


def check_edges(setup: Setup, kernel: str, report: Report) -> str:
    setup.open()
    report(kernel)
    return first_fault(kernel) or PASSED


def alone(
    setup: Setup,
    measure: Callable[..., Any],
    problems: Sequence[GemmProblem],
    candidates: Sequence[str],
    report: Report,
) -> Any:
    """One of the two measurements, unless another process is using the GPU."""
    with undisturbed(report):
        return measure(setup, problems, candidates, report)


def measure_first(
    setup: Setup, problems: Sequence[GemmProblem], candidates: Sequence[str], report: Report
) -> dict[str, float | str]:
    """The score of the table's choice and of each candidate, or why it was not timed."""
    trial = FunctionTrial(
        setup.open(), problems, TUNING if setup.objective == "time" else BENCHMARK
    )
    report(TABLE)
    if not trial.is_right(TABLE):
        raise ValueError("two calls on the same inputs differ, so no config can be checked")
    calls, wrong = {TABLE: trial.ours(TABLE)}, {}
    for candidate in candidates:
        report(candidate)
        try:
            if trial.is_right(candidate):
                calls[candidate] = trial.ours(candidate)
            else:
                wrong[candidate] = "its result differs from that of the table's choice"
        except ValueError as error:
            wrong[candidate] = described(error)
    del trial.expected
    if setup.objective == "time":
        return {**time_calls(calls, trial.estimate_us, TUNING, report), **wrong}
    report(TABLE)  # a counter that fails is no config's fault
    scores: dict[str, float | str] = {**wrong}
    for candidate, call in calls.items():
        scores[candidate] = setup.sustained_score(call, trial.estimate_us)
        report(TABLE)
    return scores


def measure_second(
    setup: Setup, problems: Sequence[GemmProblem], candidates: Sequence[str], report: Report
) -> dict[str, list[float]]:
    trial = FunctionTrial(
        setup.open(), problems, SECOND if setup.objective == "time" else BENCHMARK
    )
    calls = {x: trial.ours(x) for x in candidates}
    if setup.objective == "time":
        return time_twice(calls, trial.estimate_us, report)
    pairs: dict[str, list[float]] = {x: [] for x in candidates}
    for candidate in (*candidates, *reversed(candidates)):
        pairs[candidate].append(setup.sustained_score(calls[candidate], trial.estimate_us))
    return pairs
