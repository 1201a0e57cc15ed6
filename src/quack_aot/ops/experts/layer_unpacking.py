"""A layer's weights in 16 bits, for a few experts at a time.

A grouped GEMM leaves the rows of no group alone, so one for each portion fills the same result.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from ...core.rounding import ceil_div
from ...runtime.chain import Steps
from ..packed.formats import shape_of
from ..packed.weight import PackedWeight, unpacked
from .layer_spec import ORDER, SCALE

MOST_VALUES = 2**27
"""Of a portion, unless one expert has more. They take 256 MiB."""


def spans(experts: int, values_each: int) -> list[slice]:
    """As few as may be, and about equal. The number of tokens has no say."""
    count = ceil_div(experts, ceil_div(experts, max(1, MOST_VALUES // values_each)))
    return [slice(start, min(start + count, experts)) for start in range(0, experts, count)]


def portions(
    steps: Steps, tensors: Mapping[str, Tensor], offsets: Tensor, names: Sequence[str]
) -> Iterator[dict[str, Tensor]]:
    """Each has some experts' "offsets", their biases, and those weights of `names` that exist.

    It overwrites the portion before it. If no weight is packed, there is one.
    """
    held = {name: tensors[name] for name in (*names, "bias1", "bias2") if name in tensors}
    shapes = {name: shape_of(held[name])[1:] for name in names if name + SCALE in tensors}
    if not shapes:
        yield held | {"offsets": offsets}
        return
    dtype = tensors["x"].dtype
    parts = spans(len(offsets) - 1, sum(map(math.prod, shapes.values())))
    scratch = {name: steps.empty((parts[0].stop, *x), dtype) for name, x in shapes.items()}
    for span in parts:
        own = {name: x[span] for name, x in held.items()}
        for name, whole in scratch.items():
            fields = [tensors[x][span] for x in (name, name + SCALE, name + ORDER) if x in tensors]
            own[name] = unpacked(steps, PackedWeight(*fields), dtype, whole[: len(own[name])])
        yield own | {"offsets": offsets[span.start : span.stop + 1]}
