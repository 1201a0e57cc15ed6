"""Whether this process's GEMMs may have to share the GPU with collectives.

A collective holds some SMs while it runs. On the static schedule, the blocks that were meant for
those start late and still have all of their tiles to do. So a rank of a distributed job gets the
dynamic scheduler, on which the blocks that are running take that work.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch.distributed

from .scopes import Scopes, opened

C10D: Any = getattr(torch.distributed, "distributed_c10d", None)
"""None if this PyTorch was built without `torch.distributed`."""

_alone_scopes: Scopes = []


def expects_collectives() -> bool:
    """Whether the default process group has more than one rank.

    Every call asks, so it goes straight to what `torch.distributed.is_initialized` reads.
    """
    group = C10D and C10D._world.default_pg
    return group is not None and group.size() > 1 and not _alone_scopes


def without_collectives() -> AbstractContextManager[None]:
    """Inside, on every thread, calls are planned as in a process that is in no group."""
    return opened(_alone_scopes)
