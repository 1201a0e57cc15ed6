"""What a job's logs say. It passes only on evidence, so a line that is not understood fails it."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .jobs import CANARY, PREFIX, ToolRun

MARK = "========="
SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+) ")
SYMBOL = re.compile(rf"\b{PREFIX}(\w+)_0\b")
PLANTED = {
    "memcheck": "Invalid __global__",
    "racecheck": "Race reported",
    "synccheck": "Barrier error",
}
"""In the report of each tool's canary."""


class ToolVerdict(NamedTuple):
    kernels: int
    """How many of the job's were launched."""
    cases: str
    reports: Counter[str]
    """Of errors in kernels, by kind."""
    blamed: dict[str, set[str]]
    """The kernels that each kind names."""
    faults: list[str]
    """Whatever else fails the job."""
    false_reports: int = 0

    @property
    def passed(self) -> bool:
        return not (self.reports or self.faults)


def messages(log: str) -> Iterator[str]:
    """Each of the sanitizer's, with the indented lines that follow it."""
    lines = (x[len(MARK) + 1 :].rstrip() for x in log.splitlines() if x.startswith(f"{MARK} "))
    for message in re.split(r"\n(?=\S)", "\n".join(filter(None, lines))):
        if message and message != "COMPUTE-SANITIZER":
            yield message


def kind_of(message: str) -> str:
    """Its first line, without the place; for a race, with the other side's accesses."""
    first = re.split(r" at | in block ", message.partition("\n")[0])[0].rstrip(".: ")
    others = sorted(set(re.findall(r"^\s+and (\w+) access", message, re.MULTILINE)))
    return f"{first} and {', '.join(others)}" if others else first


def judge(
    job: ToolRun,
    log: str,
    output: str,
    status: int | None,
    is_false: Callable[[str], bool] = lambda message: False,
) -> ToolVerdict:
    reports, faults, totals, false_reports = Counter[str](), [], [], 0
    blamed: dict[str, set[str]] = {}
    for message in messages(f"{log}\n{output}"):
        if summary := SUMMARY.match(message):
            totals.append(int(summary[1]))
        elif is_false(message):
            false_reports += 1
        elif kernel := SYMBOL.search(message):
            reports[kind := kind_of(message)] += 1
            blamed.setdefault(kind, set()).add(kernel[1])
        else:
            faults.append(message.partition("\n")[0])
    faults = list(dict.fromkeys(faults))
    if status is None:
        faults.append("it ran out of time")
    elif status:
        said = [x for x in output.splitlines() if x.strip() and not x.startswith(MARK)]
        error = next((x for x in reversed(said) if re.match(r"[\w.]+Error\b", x)), None)
        faults.append(f"it ended with status {status}: {error or (said or ['no output'])[-1]}")
    if job.family == CANARY:  # its error may end the process in any way
        blind = f"{job.tool} missed a planted error, so it may have seen none of our kernels"
        caught = any(PLANTED[job.tool] in kind for kind in reports)
        return ToolVerdict(0, "-", Counter(), {}, [] if caught else [blind, *reports, *faults])

    if status is not None and not totals:
        faults.append("the sanitizer printed no summary")
    if sum(totals) > false_reports and not reports:
        faults.append(f"the summary counts {sum(totals)} errors, and no report names a kernel")
    lines = [json.loads(x) for x in re.findall(r'^\{"(?:planned|case)".*\}$', output, re.MULTILINE)]
    cases, planned = [x for x in lines if "case" in x], sum(x.get("planned", 0) for x in lines)
    faults += [f"wrong on {x['case']}" for x in cases if x["right"] is False]
    launched = {y[1] for x in cases for entry in x["launched"] if (y := SYMBOL.fullmatch(entry))}
    if missing := [x for x in job.kernels if x not in launched]:
        faults.append(f"{len(missing)} of its kernels finished no case, such as {missing[0]}")
    ran = len(job.kernels) - len(missing)
    return ToolVerdict(ran, f"{len(cases)}/{planned}", reports, blamed, faults, false_reports)
