"""The kernel that puts the columns of an unpacked weight in order. It is not tuned."""

from collections.abc import Iterator

from quack_aot.core.archs import ARCHS

from .args import I32, I64, Args, Ptr
from .spec import KernelSpec
from .unpack import THREADS, StackArgs


class PermuteArgs(Args):
    order: Ptr
    order_expert: I64
    rows: I32
    """Of one expert."""
    pairs: I32
    """Of those rows."""
    per_pairs: I64
    k: I32


def specs(arch: str) -> Iterator[KernelSpec]:
    params = *StackArgs.params("out"), *PermuteArgs.params()
    most, metadata = ARCHS[arch].block_smem_bytes, {"sized_at_launch": True}
    yield KernelSpec(
        "permute_columns", arch, "w4.permute", None, params, THREADS, most, 6, metadata
    )
