"""The edge cases of the direct kernels. Their operands are integers, so results are exact."""

import functools
from dataclasses import dataclass

import torch

from ...core.direct import TILES, DirectTile
from ...ops.gemm.op import prepare_checked
from ...ops.gemm.plain import GEMM
from ...planning.gemm.call import Request
from ...planning.tensors import Layout
from ...runtime.launch import Prepared
from ..checks import Expected
from ..tensors import TensorSpec
from ..views import DENSE, View
from .case import PADDED, SHIFTED, STRIDED, OpCall, Result, UntunedCase

ALPHA, BETA = 0.5, -2.0
TRANSPOSED = View(order="t")


class DirectGemm:
    """`gemm_add` on the direct kernel of its option, whatever the sizes."""

    scalars = GEMM.op.scalars

    def prepare(self, layouts: dict[str, Layout], tile: DirectTile, invariant: bool) -> Prepared:
        checked = GEMM.op.check(layouts, {})
        return prepare_checked(checked, Request(direct=tile))


DIRECT_GEMM = DirectGemm()


@dataclass(frozen=True)
class DirectCase(UntunedCase):
    dtype: str
    tile: DirectTile
    m: int
    n: int
    k: int
    batch: tuple[int, ...] = ()
    a: View = DENSE
    b: View = DENSE
    out: View = DENSE
    addends: tuple[str, ...] = ()
    """Of `C` and `bias`."""
    fp32: tuple[str, ...] = ()

    @property
    def work(self) -> int:
        return torch.Size(self.batch).numel() * (self.m + self.n) * self.k

    def call(self) -> OpCall:
        a = TensorSpec(self.a).make((*self.batch, self.m, self.k), self.dtype)
        b = TensorSpec(self.b).make((*self.batch, self.k, self.n), self.dtype)
        shapes = {"C": (*self.batch, self.m, self.n), "bias": (*self.batch, self.n)}
        addends = {
            name: TensorSpec(self.out, name in self.fp32).make(shapes[name], self.dtype)
            for name in self.addends
        }
        total = ALPHA * (a.float() @ b.float()) + BETA * addends.get("C", 0)
        total += addends["bias"].unsqueeze(-2) if "bias" in addends else 0
        dtype = TensorSpec(fp32="out" in self.fp32).dtype(self.dtype)
        inputs = {"A": a, "B": b, **addends, "alpha": ALPHA, "beta": BETA}
        results = {"out": Result(Expected(total), dtype, self.out)}
        return OpCall(DIRECT_GEMM, inputs, self.tile, results, allocates=False)


def edge_cases(kernel: str) -> list[DirectCase]:
    """The last cut K between blocks. With 600,011 of it, the parts are summed in two passes."""
    dtype = kernel.rpartition("_")[2]
    tile = next(x for x in TILES if x.kernel(dtype) == kernel)
    case = functools.partial(DirectCase, dtype, tile)
    if tile.by_vectors:
        a, b = PADDED, PADDED._replace(order="t")
        return [
            case(5, 37, 136, b=b, addends=("bias",)),
            case(1, 8, 8, b=b),
            case(3, 8, 16, (301,), a=STRIDED, b=b, out=TRANSPOSED, addends=("C", "bias")),
            case(1, 520, 72, a=SHIFTED, b=b, out=SHIFTED, fp32=("out",)),
            case(296, 2, 24, (2,), a=a, b=SHIFTED, addends=("C", "bias"), fp32=("C", "bias")),
            case(2, 8, 9000, b=b, addends=("C", "bias")),
        ]
    return [
        case(5, 37, 131, b=TRANSPOSED, addends=("bias",)),
        case(1, 1, 1),
        case(4, 4, 4, (301,), addends=("C", "bias")),
        case(1, 523, 70, b=SHIFTED, out=SHIFTED, fp32=("out",)),
        case(301, 2, 19, (2,), a=SHIFTED, out=PADDED, addends=("C", "bias"), fp32=("C", "bias")),
        case(3, 7, 33, (5,), a=STRIDED, b=STRIDED, out=TRANSPOSED, addends=("C",)),
        case(70, 1, 9, a=TRANSPOSED, addends=("bias",)),
        case(2, 3, 9001, addends=("C", "bias")),
        case(1, 130, 2100, (2,), addends=("bias",), out=STRIDED),
        case(1, 1, 600_011, addends=("C",), fp32=("out",)),
    ]
