"""What was measured of a workload's sides."""

from dataclasses import dataclass

from .sides import EAGER, RIVALS

MAX_ERROR = 0.1
"""Rounding to bf16 moves a result by a few hundredths of its norm, and a wrong layer by all."""
MAX_ROUTED_ERROR = 0.25
"""With experts, any change of rounding also sends the tokens near a tie to another expert. That
alone puts `torch.compile` 0.13 from eager on Mixtral."""
MAX_FP8_ERROR, MAX_ROUTED_FP8_ERROR = 0.45, 0.55
"""e4m3 has 4 bits fewer than bf16. On these random weights it gives up to 0.38, and 0.47 with
experts. FP8 written in plain PyTorch is as far from eager as ours."""


@dataclass(kw_only=True)
class SideResult:
    first_step_s: float
    """From the unpatched model to the end of this side's first step. Eager runs first, so it also
    pays for loading the PyTorch kernels that all sides use."""
    error: float
    """The distance from eager's result, over that result's norm. For 4-bit weights, eager has
    their values."""
    step_ms: float
    added_bytes: int
    """A step's peak, above what was allocated before it. 0 on a CPU."""
    max_error: float = MAX_ERROR

    @property
    def right(self) -> bool:
        return self.error < self.max_error


@dataclass
class WorkloadResult:
    sides: dict[str, SideResult]
    failures: dict[str, str]
    """Why each other side could not run."""
    reading_ms: float = 0.0
    """For a decode step on a GPU: the least time in which memory can deliver what it reads."""

    def over_eager(self, side: str) -> float:
        return self.sides[EAGER].step_ms / self.sides[side].step_ms

    def over_best_rival(self, side: str) -> float:
        """The time of the fastest rival that was right, over this side's."""
        rivals = (x.step_ms for name, x in self.sides.items() if name in RIVALS and x.right)
        return min(rivals) / self.sides[side].step_ms
