"""Which GEMMs run on the direct kernels, and their launches. See `kernels/gemm/direct.py`."""

from ...core.direct import FEW_TOKENS, ROWS, THREADS, DirectTile
from ...core.formats import DENSE
from ...core.gpu import Gpu
from ...core.rounding import ceil_div
from ...core.tracing import maximum, minimum
from ...dispatch.dispatcher import Dispatcher
from ..launch import Launch, fast_divisor
from .call import GemmCall, Matrix, Request
from .epilogue import epilogue_values, reduce_launch, storing_sums, sums_pitch_bytes
from .operands import Operand, Scratch

MAX_COUNT = 2**30
"""Of K, of a stride along it, and of the result's elements: the kernels count them in 32 bits."""
WARP = 32
LEAST_TURNS = 4
"""K is cut between blocks only while each thread keeps so many rounds of loads."""
PARTS_A_PASS = 32
"""A thread of `reduce` adds its parts one after another, so more take two launches."""

# A direct kernel takes 4 to 8 us at least. On an H100 it wins from about these sizes on.
COPIED_ELEMENTS, DEEP_K, DEEP_TERMS, MANY_ROWS = 2**21, 2**14, 2**18, 2**17
SHALLOW_K, TINY, TINY_K = 64, 8, 16


def direct_tile(call: GemmCall, request: Request, a: Operand, b: Operand) -> DirectTile | None:
    """None for a call that the tuned kernels should run."""
    if request.direct:
        return request.direct._replace(by_vectors=request.direct.by_vectors and has_vectors(call))
    tokens = minimum(call.m, call.n)
    if not 0 < tokens <= TINY or call.form is not DENSE or call.is_fused:
        return None
    if request.config or request.split_k or request.invariant:
        return None
    if maximum(call.k, call.a.col, call.b.col, call.batch * call.m * call.n) >= MAX_COUNT:
        return None
    if not (call.k and is_quicker(call, weight=a if call.m > call.n else b)):
        return None
    return DirectTile(1 if tokens == 1 else FEW_TOKENS, has_vectors(call))


def is_quicker(call: GemmCall, weight: Operand) -> bool:
    """Whether a tuned kernel would first copy a large weight, or run many nearly empty tiles."""
    tokens, rows, k = minimum(call.m, call.n), maximum(call.m, call.n), call.k
    has_many_tiles = call.batch * maximum(rows, WARP) >= MANY_ROWS
    if tokens > FEW_TOKENS:
        return has_many_tiles and rows <= TINY and k <= TINY_K
    if not weight.addressable and call.batch * rows * k >= COPIED_ELEMENTS:
        return True
    if rows <= FEW_TOKENS:
        return has_many_tiles or (k >= DEEP_K and call.batch * k >= DEEP_TERMS)
    return has_many_tiles and k <= SHALLOW_K * (2 if tokens == 1 else 1)


def has_vectors(call: GemmCall) -> bool:
    """Whether the weight's rows are whole, aligned vectors of 16 bytes."""
    w = call.a if call.m > call.n else call.b
    return w.aligned and w.col == 2 and (2 * call.k | w.row | w.batch) % 16 == 0


def plan_direct(
    dispatcher: Dispatcher, call: GemmCall, tile: DirectTile, scratch: Scratch
) -> tuple[list[Launch], int]:
    """The launches, and the number of parts of K."""
    launch = direct_launch(dispatcher.gpu, call, tile)
    if (parts := launch.values["parts"]) == 1:
        return [launch._replace(values=launch.values | epilogue_values(call))], 1
    kernels, pitch = dispatcher.pack.kernels, sums_pitch_bytes(call)

    def storing(copies: int) -> GemmCall:
        batch = copies * call.batch
        sums = Matrix(scratch.take(batch * call.m * pitch), call.m * pitch, pitch, 4, fp32=True)
        return storing_sums(call._replace(batch=batch), sums)

    values, left = epilogue_values(storing(parts)), parts
    launches = [launch._replace(values=launch.values | values)]
    if parts > PARTS_A_PASS:
        fewer, sums, left = storing(PARTS_A_PASS), values["out"], PARTS_A_PASS
        values = epilogue_values(fewer)
        launches.append(reduce_launch(kernels, fewer, values, sums, parts // left))
    launches.append(reduce_launch(kernels, call, epilogue_values(call), values["out"], left))
    return launches, parts


def direct_launch(gpu: Gpu, call: GemmCall, tile: DirectTile) -> Launch:
    """Without the epilogue's parameters. Neighbouring threads read neighbouring elements."""
    swapped = call.m > call.n
    x, w = (call.b, call.a) if swapped else (call.a, call.b)
    tokens, rows = minimum(call.m, call.n), maximum(call.m, call.n)
    band = minimum(WARP, power_of_two(ceil_div(rows, ROWS)))
    bands, token_tiles = ceil_div(rows, band * ROWS), ceil_div(tokens, tile.tokens)
    units, turns = call.batch * bands * token_tiles * band, ceil_div(call.k, tile.depth)

    along_k = not 0 < w.row < w.col
    room = gpu.sms * tile.blocks_per_sm * THREADS
    sharers = maximum(1, minimum(room // units, turns // LEAST_TURNS))
    lanes = minimum(1 << sharers.bit_length() - 1, THREADS // (1 if along_k else band))
    if along_k:
        lanes = maximum(lanes, minimum(WARP, power_of_two(ceil_div(turns, LEAST_TURNS))))
    parts = sharers // lanes if sharers >= 4 * lanes else 1
    if parts > PARTS_A_PASS:
        parts -= parts % PARTS_A_PASS
    unit_blocks, lanes_log2 = ceil_div(units * lanes, THREADS), lanes.bit_length() - 1
    values = {
        "x": x.address,
        "x_batch": x.batch,
        "x_row": x.row,
        "x_step": x.col,
        "w": w.address,
        "w_batch": w.batch,
        "w_row": w.row,
        "w_step": w.col,
        "k": call.k,
        "batch": call.batch,
        "tokens": tokens,
        "rows": rows,
        "swapped": swapped,
        "unit_blocks": unit_blocks,
        "per_unit_blocks": fast_divisor(unit_blocks),
        "token_tiles": token_tiles,
        "per_token_tiles": fast_divisor(token_tiles),
        "bands": bands,
        "per_bands": fast_divisor(bands),
        "band_log2": band.bit_length() - 1,
        "lanes_log2": lanes_log2,
        "lane_shift": 0 if along_k else (THREADS // lanes).bit_length() - 1,
        "unit_shift": lanes_log2 if along_k else 0,
        "parts": parts,
    }
    return Launch(tile.kernel(call.dtype), unit_blocks * parts, 1, values)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
