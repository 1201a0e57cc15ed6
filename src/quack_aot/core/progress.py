"""Progress bars and messages, on stderr so that a command's results can be piped."""

from collections.abc import Iterable
from typing import TypeVar

import rich.progress
from rich.console import Console

T = TypeVar("T")
console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def track(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    return rich.progress.track(items, label, total, console=console, refresh_per_second=2)
