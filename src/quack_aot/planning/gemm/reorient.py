"""Other ways to pose a dense GEMM, which spare it a copy of its weight or a scattered store.

Whether each pays depends on the number of rows, so `batch_invariant()` takes none. Nor does a call
with a config, which is baked for the call as it is.
"""

from ...core.epilogues import LINEAR
from ...core.formats import DENSE
from .call import ABSENT, GemmCall, Matrix, Request
from .epilogue import storing_sums, sums_pitch_bytes
from .gather import single_weight
from .operands import orient

LEAST_COLUMN = 64
"""Shorter columns of a result are stored about as quickly as they lie."""
DEPTH_A_ROW = 4
"""With K at least so many times M, the fp32 sums move half the bytes of a weight's copy."""


def is_free(call: GemmCall, request: Request) -> bool:
    return call.form is DENSE and not (request.config or request.invariant)


def with_bias_as_c(call: GemmCall, request: Request) -> GemmCall:
    """The transposed product has a row-major result, and the bias as a C of equal columns."""
    if not call.tensor("out").is_column_major or call.tensors.keys() != {"out", "bias"}:
        return call
    if call.is_fused or call.m < LEAST_COLUMN or not is_free(call, request):
        return call
    tensors = {"out": call.tensor("out"), "c": call.tensor("bias")}
    scalars = {name: x for name, x in call.scalars.items() if name != "beta"}
    return call._replace(tensors=tensors, scalars=scalars).transposed()


def spares_copy(call: GemmCall, request: Request) -> bool:
    """Whether a fused call has few rows, and a weight that only plain kernels read in place."""
    if not (is_free(call, request) and 0 < DEPTH_A_ROW * call.m <= call.k):
        return False
    rows, k_major = call.n // len(call.weights), call.fused_layout == "nt"
    if all(orient(x, rows, call.k, k_major).addressable for x in call.weights):
        return False
    return all(orient(x.b, x.n, x.k).addressable for x in plain_products(call, 0))


def plain_products(call: GemmCall, sums: int) -> list[GemmCall]:
    """The plain GEMMs that leave a fused call's sums at an address, in fp32."""
    single, pitch = single_weight(call), sums_pitch_bytes(call)
    weights = [single] if single and not call.groups else call.weights
    count = len(weights)
    return [
        storing_sums(
            call._replace(n=call.n // count, b=weight, b_up=ABSENT, epilogue=LINEAR),
            Matrix(sums + 4 * i, call.m * pitch, pitch, 4 * count, fp32=True),
        )
        for i, weight in enumerate(weights)
    ]
