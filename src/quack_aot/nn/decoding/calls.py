"""Chains that may refuse a call, and that are planned apart from being run.

A step writes to the cache, which cannot be undone. So all its calls are planned before any runs.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...ops.decoding.linear import has_kernels
from ...planning.tensors import Layout
from ...runtime import launch
from ...runtime.chain import Chain, Recorder, Steps
from ...runtime.launch import Arguments, Prepared

REFUSED = Prepared()
"""It is kept among the plans, so a refusal is worked out only once."""


class Call(NamedTuple):
    chain: Chain
    plan: Prepared
    arguments: Arguments

    def run(self, into: Arguments | None = None, **alike: Any) -> Arguments:
        """`into` is as for `launch.run`. `alike` replaces arguments by ones of the same layout."""
        self.arguments.update(alike)
        return launch.run(self.chain, self.arguments, None, into, self.plan)


@dataclass(frozen=True, eq=False)
class OptionalChain(Chain):
    fits: Callable[[Steps, Arguments, Any], bool] = lambda steps, tensors, options: True
    """It takes what the function does, and may ask only the tensors' layouts."""

    def plan(self, arguments: Arguments, options: Hashable) -> Call | None:
        prepared = launch.look_up(self, arguments, options)
        return None if prepared is REFUSED else Call(self, prepared, arguments)

    def prepare(self, layouts: dict[str, Layout], options: Any, invariant: bool) -> Prepared:
        place, *others = {x.device for x in layouts.values()}
        if others or not has_kernels(place):
            return REFUSED
        recorder = Recorder(place, invariant)
        try:
            if not self.fits(recorder, recorder.stand_ins(layouts), options):
                return REFUSED
            prepared = super().prepare(layouts, options, invariant)
        except (TypeError, ValueError):  # one of its ops refuses
            return REFUSED
        return REFUSED if prepared.copies else prepared
