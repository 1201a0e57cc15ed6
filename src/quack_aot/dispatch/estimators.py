"""What the dispatcher needs to know of each kind of problem in order to price it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.config import parse_config
from ..core.gpu import Gpu
from ..core.problem import Variant
from ..core.rows import RowConfig, RowProblem, RowVariant
from ..packs.pack import Kernel
from . import cost, row_cost
from .row_cost import RowCandidate, RowWork


class Estimator(NamedTuple):
    model_type: type[cost.GemmModel] | type[row_cost.RowModel]
    coefficients: tuple[str, ...]
    """Those that a table has for each kernel, in the model's order."""
    parse_config: Callable[[str], Any]
    pack_candidate: Callable[[Any, Any, Kernel, Gpu], bytes]
    """From a config, its variant and its kernel."""
    pack_problem: Callable[[Any], bytes]
    """It rounds the sizes, so that near ones share a choice."""
    fits_unchanged: Callable[[Any, Gpu], bool]
    """Whether the card holds the clusters that a pinned config was measured with."""
    pin_reason: str


def pack_rounded_rows(problem: RowProblem) -> bytes:
    _, most = row_cost.rounded(problem.rows)
    return row_cost.pack(RowWork.of(problem._replace(rows=most)))


GEMMS = Estimator(
    model_type=cost.GemmModel,
    coefficients=cost.COEFFICIENTS,
    parse_config=parse_config,
    pack_candidate=lambda config, variant, kernel, gpu: cost.Candidate.of(
        config, variant.layout, kernel, gpu
    ).pack(gpu),
    pack_problem=lambda problem: cost.pack_problem(problem, rounded=True),
    fits_unchanged=cost.fits_unchanged,
    pin_reason="pinned for M of {} to {}",
)
ROWS = Estimator(
    model_type=row_cost.RowModel,
    coefficients=row_cost.COEFFICIENTS,
    parse_config=RowConfig.parse,
    pack_candidate=lambda config, variant, kernel, gpu: row_cost.pack(RowCandidate.of(config, gpu)),
    pack_problem=pack_rounded_rows,
    fits_unchanged=lambda config, gpu: row_cost.cluster_blocks(config) in gpu.cluster_sizes,
    pin_reason="pinned for {} to {} rows",
)
ESTIMATORS: dict[type, Estimator] = {Variant: GEMMS, RowVariant: ROWS}
"""By the type of a problem's variant."""
