"""The operators' formulas for `torch.utils.flop_counter`.

That module imports Triton, which takes longer than our first result. So it is never imported here:
the formulas wait until someone else does.
"""

import importlib.util
import math
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

COUNTER = "torch.utils.flop_counter"
waiting: dict[Any, Callable[..., int]] = {}


def count(op: Any, names: list[str]) -> None:
    """`names` are those of the operator's leading arguments."""

    def formula(*arguments: Any, **_: Any) -> int:
        shapes = dict(zip(names, arguments, strict=False))
        a, b, products = shapes["A"], shapes["B"], 1 if shapes.get("B_up") is None else 2
        return 2 * products * math.prod(a[:-2] or b[:-2]) * a[-2] * a[-1] * b[-1]

    if COUNTER in sys.modules:
        sys.modules[COUNTER].register_flop_formula(op)(formula)
        return
    if not waiting:
        sys.meta_path.insert(0, CounterFinder())
    waiting[op] = formula


class CounterFinder:
    """Finds the counter as Python would, and registers the formulas once it has loaded."""

    searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != COUNTER or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        load = spec.loader.exec_module

        def load_and_register(module: ModuleType) -> None:
            load(module)
            while waiting and module.__name__ == COUNTER:
                op, formula = waiting.popitem()
                module.register_flop_formula(op)(formula)

        spec.loader.exec_module = load_and_register
        return spec
