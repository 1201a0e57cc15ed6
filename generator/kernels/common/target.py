"""What sm_80 lacks: clusters, bulk copies and dependent launch (PDL). There these do nothing."""

from contextvars import ContextVar

import cutlass.cute as cute
from cutlass import Int32

traced_for: ContextVar[str] = ContextVar("traced_for")


def has_clusters() -> bool:
    return traced_for.get() != "sm_80"


def wait_for_previous() -> None:
    """A thread calls this before it reads or writes global memory."""
    if has_clusters():
        cute.arch.griddepcontrol_wait()


def start_next() -> None:
    if has_clusters():
        cute.arch.griddepcontrol_launch_dependents()


def cluster_index() -> Int32:
    return (cute.arch.cluster_idx() if has_clusters() else cute.arch.block_idx())[0]


def rank_in_cluster() -> Int32:
    return cute.arch.block_idx_in_cluster() if has_clusters() else Int32(0)
