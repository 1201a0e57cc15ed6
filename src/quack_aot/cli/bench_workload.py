"""What `bench` predicts for a workload whose calls were counted."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..workloads.workload import Workload, duration
from .options import column_width

LARGEST = 5
"""So many problems are listed with their shares."""


def print_gain(workload: Workload, rows: Sequence[Mapping[str, Any]]) -> None:
    """`rows` are those of the `Report`, and the workload has their problems' names."""
    ours = {x["problem"]: x["our_us"] for x in rows}
    theirs = {x["problem"]: x.get("cublas_us") or x["eager_us"] for x in rows}
    best = {x["problem"]: min(x["our_us"], x.get("best_us") or x["our_us"]) for x in rows}
    our_s, calls = workload.total_s(ours), sum(workload.calls[x] for x in ours)
    print(f"\nThe workload's {calls:,} calls of these shapes take {duration(our_s)}.")
    shares = {x: workload.total_s({x: us}) / our_s for x, us in ours.items()}
    width = column_width(largest := sorted(shares, key=lambda x: -shares[x])[:LARGEST])
    for problem in largest:
        print(f"  {problem:<{width}}{shares[problem]:6.1%}")
    print(f"Beside PyTorch, that is {workload.gain(workload.total_s(theirs), our_s, our_s)}.")
    if any(x.get("best_us") for x in rows):
        gain = workload.gain(our_s, workload.total_s(best), our_s)
        print(f"The fastest baked kernels would take {gain}.")
