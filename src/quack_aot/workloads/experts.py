"""The sizes of a layer of experts, and the grouped GEMMs that it runs."""

from typing import NamedTuple

from ..core.epilogue import Epilogue
from ..core.epilogues import COLVEC_DGATED, GATED, LINEAR
from ..core.formats import GATHER, GATHER_TRANSPOSED, GROUPED, Form
from ..core.problem import GemmProblem


class ExpertsShape(NamedTuple):
    """Of `experts_func` with a gated activation and contiguous weights."""

    tokens: int
    hidden: int
    width: int
    experts: int
    top_k: int
    dtype: str = "bf16"

    def __str__(self) -> str:
        return f"{self.tokens} x {self.hidden} x {self.width}, {self.top_k} of {self.experts}"

    @property
    def expert_bytes(self) -> int:
        """Of one expert's weights."""
        return 2 * 3 * self.hidden * self.width

    @property
    def training_flops(self) -> int:
        """Forward and backward."""
        return 3 * 2 * self.tokens * self.top_k * 3 * self.hidden * self.width

    def problems(self) -> dict[str, GemmProblem]:
        """The six GEMMs of a training step, by what they compute."""
        rows, hidden, width = self.tokens * self.top_k, self.hidden, self.width
        forward = {
            "activation": self.grouped(rows, 2 * width, hidden, "nt", GATHER, GATED),
            "output": self.grouped(rows, hidden, width, "nt", GROUPED),
        }
        return forward | self.backward_problems()

    def backward_problems(self) -> dict[str, GemmProblem]:
        rows, hidden, width = self.tokens * self.top_k, self.hidden, self.width
        return {
            "activation's gradient": self.grouped(rows, width, hidden, "nn", GATHER, COLVEC_DGATED),
            "x's gradient": self.grouped(rows, hidden, 2 * width, "nn", GROUPED),
            "weight1's gradient": self.grouped(hidden, 2 * width, rows, "tn", GATHER_TRANSPOSED),
            "weight2's gradient": self.grouped(hidden, width, rows, "tn", GATHER),
        }

    def grouped(
        self, m: int, n: int, k: int, layout: str, form: Form, epilogue: Epilogue = LINEAR
    ) -> GemmProblem:
        plain = GemmProblem.dense(m, n, k, self.experts, self.dtype, layout)._replace(
            form=form.name
        )
        return (
            plain
            if epilogue is LINEAR
            else plain._replace(epilogue=epilogue.name, plain_store=False)
        )


def check_experts(shape: ExpertsShape) -> ExpertsShape:
    if 0 in shape:
        raise ValueError(f"a layer of experts is {shape}; each size must be at least 1")
    return shape
