"""What `FlopCounterMode` counts for our operators: two operations for each product in a GEMM.

PyTorch's module for that imports Triton, which takes as long as our whole first call. So the
formulas are registered when someone else imports it.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..core.imports import after_import


def add_formula(overload: Any, formula: Callable[[dict[str, Any]], int]) -> None:
    """A formula takes the operator's arguments by name."""
    names = [x.name for x in overload._schema.arguments]

    def count(*arguments: Any, out_val: Any = None) -> int:
        return formula(dict(zip(names, arguments, strict=False)))

    def register(counter: ModuleType) -> None:
        counter.register_flop_formula(overload.overloadpacket, get_raw=True)(count)

    after_import("torch.utils.flop_counter", register)
