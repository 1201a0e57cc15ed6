from collections.abc import Callable
from typing import Any

from torch import Tensor

def describe(arguments: dict[str, Any], /) -> tuple[Any, ...]: ...
def launch(plan: bytes, stream: int, slots: tuple[Tensor | int | float, ...], /) -> int: ...
def observe(function: Callable[[bytes, int], object] | None, /) -> None: ...
def route_tensors(
    arguments: tuple[Any, ...],
    is_recording: bool,
    tensor: type,
    parameter: type,
    lacks_memory: Callable[[Tensor], bool],
    /,
) -> int: ...
