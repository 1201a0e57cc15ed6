"""The arguments with which a decode kernel draws weights into the L2."""

from .args import I32, I64, Args, Ptr


class PrefetchArgs(Args):
    """The first `bytes` of the first rows of up to three matrices. An absent one has 0 rows."""

    weight0: Ptr
    weight1: Ptr
    weight2: Ptr
    pitch0: I64
    pitch1: I64
    pitch2: I64
    rows0: I32
    rows1: I32
    rows2: I32
    bytes: I32
