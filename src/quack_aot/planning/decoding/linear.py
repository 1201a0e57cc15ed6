"""The launch of a decode layer's GEMM. `generator/spaces/linear.py` defines each parameter."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

from ...core import linear as core
from ...core import nibbles
from ...core.gpu import Gpu
from ...core.rounding import ceil_div
from ...dispatch.dispatcher import Dispatcher
from ..heads.layout import MAX_INDEX, Placed, has_vectors
from ..launch import Launch, fast_divisor, float_bits
from ..tensors import Layout, type_name
from .prefetch import prefetch_values
from .scales import ScaleSteps, can_read_scaled, groups_of, scale_steps, values_of

WEIGHTS = tuple(f"weight{i}" for i in range(core.MAX_WEIGHTS))
BIASES = tuple(f"bias{i}" for i in range(core.MAX_WEIGHTS))
SCALES = tuple(f"scale{i}" for i in range(core.MAX_WEIGHTS))
NORM_INPUTS = "x", "branch", "norm_weight", "branch_weight"
INVARIANT_TOKENS = 4
"""Inside `batch_invariant()` tiles are chosen as if for so many, as they set the sums' order."""
SHARING_TOKENS = 2
"""With more, a full grid keeps the next kernel off its SMs, which measured quicker."""
PREFETCH_BYTES, LARGE_PREFETCH_BYTES, LARGE_BYTES = 4 << 20, 7 << 20, 40 << 20
"""What is prefetched while the previous kernel runs; and the same for weights from that size on."""
LEAD_BYTES, NIBBLE_LEAD_BYTES = 4 << 20, 8 << 20
"""What is left to multiply when the next kernel starts; and the same for 4-bit weights."""
SMALL_GROUPS_COST, WGMMA_COST = 1.6, 1.1
"""Of a k-tile of 4-bit weights, if one with large groups costs 1."""

Layouts = Mapping[str, Layout]


class Schedule(NamedTuple):
    """What trades one cost against another. The defaults are an H100's."""

    most_tokens: int = 16
    """With more, the ordinary GEMMs are quicker."""
    paired_cost: float = 0.7
    """Of a k-tile of 4-bit weights if an SM has two blocks, as one decodes while one waits."""
    spare_k_tiles: float = 2
    """What the WGMMA kernels on 4-bit weights take longer to start and end."""
    folded_bytes: int = 8 << 10
    """The most of x that every block normalises for itself. More takes a launch of its own."""
    stages: int = 0
    """0 leaves it to `LinearPlan.best_stages`. The kernels on 4-bit weights have their own."""
    row_warps: int = 0
    """0 leaves it to `tilings`."""
    least_columns: int = 16
    """Of a block."""


class LinearOptions(NamedTuple):
    activation: str | None = None
    limit: float | None = None
    out_fp32: bool = False
    schedule: Schedule = Schedule()
    eps: float = 0.0
    weight_offset: float = 0.0
    branch_eps: float = 0.0
    branch_weight_offset: float = 0.0
    store_normed: bool = False


def has_kernels(dispatcher: Dispatcher) -> bool:
    return core.linear_kernel(core.TOKEN_TILES[0], "bf16") in dispatcher.pack.kernels


def format_of(layouts: Layouts) -> core.DecodeFormat:
    """Of weights that the kernels can read."""
    if SCALES[0] not in layouts:
        return core.HALF_WEIGHTS
    first = layouts[WEIGHTS[0]], layouts[SCALES[0]]
    values, group_size = values_of(*first), nibbles.UNIT << groups_of(*first).group_shift
    return next(
        x for x in core.DECODE_FORMATS.values() if x.values == values and x.span <= group_size
    )


def can_read(layouts: Layouts) -> bool:
    """Whether these tensors of a call have types and strides that the kernels take."""
    dtype, (tokens, k) = layouts["x"].dtype, layouts["x"].shape
    inputs = [layouts[x] for x in NORM_INPUTS if x in layouts]
    pairs = zip(WEIGHTS, SCALES, strict=True)
    weights = [(layouts[x], layouts.get(scale)) for x, scale in pairs if x in layouts]
    is_scaled = SCALES[0] in layouts
    added = [layouts[x] for x in (*BIASES, "residual") if x in layouts]
    rows = sum(layouts[x].shape[0] for x in WEIGHTS if x in layouts)
    return (
        type_name(dtype) in ("bf16", "fp16")
        and all(x.dtype == dtype for x in inputs)
        and all(can_read_scaled(x, y) if is_scaled else x.dtype == dtype for x, y in weights)
        and len({(values_of(*x), groups_of(*x)) for x in weights}) <= 1
        and all(all(x.shape) and has_vectors(x) for x in (*inputs, *(y for y, _ in weights)))
        and all(x.dtype == dtype or type_name(x.dtype) == "fp32" for x in added)
        and all(x.strides[-1] == 1 or x.shape[-1] == 1 for x in added)
        and len({layouts[x].dtype for x in BIASES if x in layouts}) <= 1
        and all(scale_steps(x, y).k <= MAX_INDEX for x, y in weights if y)
        and k % core.UNIT == 0
        and max(tokens, rows, k) <= MAX_INDEX >> 8
    )


class Tiling(NamedTuple):
    blocks: int = 1
    waves: int = 0
    """The tiles of each block."""
    row_warps: int = core.MAX_ROW_WARPS
    warp_depth: int = core.WARP_DEPTH
    cost: float = 0
    """An SM's time, in k-tiles."""

    @property
    def depth(self) -> int:
        """Of a k-tile."""
        return core.WARPS // self.row_warps * self.warp_depth


def tilings(
    gpu: Gpu, columns: int, k: int, tokens: int, options: LinearOptions, stored: core.DecodeFormat
) -> list[Tiling]:
    """From the best. All blocks get equal shares.

    A taller tile reads x less often, but may be partly empty.
    """
    if not columns:
        return [Tiling()]
    schedule, most_blocks = options.schedule, ceil_div(columns, options.schedule.least_columns)
    counts = [min(gpu.sms, most_blocks)]
    if stored.span and most_blocks > 1.9 * gpu.sms:
        counts.append(2 * gpu.sms)
    warp_columns = core.WARP_ROWS // (2 if options.activation else 1)
    forced = schedule.row_warps
    sizes = [forced] if forced else [1 << x for x in range(core.MAX_ROW_WARPS.bit_length())]

    def priced(blocks: int, row_warps: int) -> Tiling:
        """A tile's end takes about as long as a k-tile."""
        x = Tiling(
            blocks,
            ceil_div(columns, blocks * row_warps * warp_columns),
            row_warps,
            stored.warp_depth,
        )
        loaded_share = 1 + stored.per_word * tokens / (row_warps * core.WARP_ROWS)
        k_tiles = ceil_div(k, x.depth) * (SMALL_GROUPS_COST if stored.span == nibbles.UNIT else 1)
        per_sm = 2 * schedule.paired_cost if blocks > gpu.sms else 1
        return x._replace(cost=x.waves * (k_tiles + 1) * loaded_share * per_sm)

    return sorted(itertools.starmap(priced, itertools.product(counts, sizes)), key=lambda x: x.cost)


class LinearPlan:
    """A call with no weights only normalises, with a block for each token."""

    def __init__(self, gpu: Gpu, layouts: Layouts, options: LinearOptions, invariant: bool) -> None:
        self.gpu, self.layouts, self.options = gpu, layouts, options
        self.tokens, self.k = layouts["x"].shape
        self.heights = [layouts[x].shape[0] for x in WEIGHTS if x in layouts]
        self.columns = sum(self.heights) // (2 if options.activation else 1)
        tiled_tokens = INVARIANT_TOKENS if invariant else self.tokens
        self.format = format_of(layouts)
        self.keeps_rows = "norm_weight" in layouts or "branch" in layouts
        most = self.format.token_tiles[-1] if self.heights else 1
        self.block_tokens = ceil_div(self.tokens, ceil_div(self.tokens, most))
        # Whether two blocks fit an SM depends on the tokens.
        half = gpu.block_smem_bytes - gpu.sm_smem_bytes // 2
        for x in tilings(gpu, self.columns, self.k, tiled_tokens, options, self.format):
            self.tiling, self.is_paired = x, x.blocks > gpu.sms
            self.k_tiles = ceil_div(self.k, x.depth)
            self.steps = x.waves * self.k_tiles
            if not self.is_paired or (not invariant and self.shared_memory()["smem_bytes"] <= half):
                break

    @property
    def best_stages(self) -> int:
        """As measured on an H100, where more loads on their way are not always quicker."""
        if self.tokens > core.TOKEN_TILES[0]:
            return core.MAX_STAGES
        if self.format.values:
            return 5
        return 4 if self.options.activation and self.tokens <= SHARING_TOKENS else 5

    @property
    def least_smem_bytes(self) -> int:
        """Where another kernel's block may fit an SM, so may a second of this one's.

        That slows a kernel whose weights take long to decode.
        """
        shares = self.is_paired or (self.tokens <= SHARING_TOKENS and not self.format.values)
        takes_sms = not shares and self.tiling.blocks > 0.9 * self.gpu.sms
        return self.gpu.sm_smem_bytes // 2 if takes_sms else 16

    def shared_memory(self) -> dict[str, int]:
        """The pipeline, and after it what the norms need."""
        tokens, has_branch = self.block_tokens, "branch" in self.layouts
        depth = self.tiling.depth * (self.k_tiles if self.keeps_rows else 1)
        line = 2 * depth + self.format.line_padding
        sizes = {
            "rows_at": tokens * line * self.keeps_rows,
            "branch_at": tokens * line * has_branch,
            "norm_weight_at": line * ("norm_weight" in self.layouts),
            "branch_weight_at": line * has_branch,
            "squares_at": 2 * 4 * core.WARPS * tokens * self.keeps_rows,
        }
        staged = 0 if self.keeps_rows else 128 * ceil_div(tokens * line, 128)
        stage = core.WARPS * core.PIECE_BYTES + self.format.scale_bytes + staged
        room = (self.gpu.block_smem_bytes - sum(sizes.values())) // stage
        wanted = self.options.schedule.stages or self.best_stages
        stages = (
            core.NIBBLE_STAGES if self.format.span else min(max(2, room), wanted, self.steps + 1)
        )
        starts = itertools.accumulate(sizes.values(), initial=stages * stage * bool(self.steps))
        places = dict(zip((*sizes, "smem_bytes"), starts, strict=True))
        return places | {"line_bytes": line, "stage_bytes": stage, "stages": stages}

    @property
    def fits(self) -> bool:
        return self.shared_memory()["smem_bytes"] <= self.gpu.block_smem_bytes

    @property
    def beats_wgmma(self) -> bool:
        """On 4-bit weights it is bound by its instructions, so padding and tokens cost time."""
        if not self.format.span:
            return True
        size = sum(self.heights) * self.k // 2
        theirs = math.ceil(WGMMA_COST * size / (self.gpu.sms * core.WARPS * core.PIECE_BYTES))
        is_quicker = self.tiling.cost <= theirs + self.options.schedule.spare_k_tiles
        return is_quicker and self.tokens == self.block_tokens

    @property
    def folds(self) -> bool:
        """Whether the norms should be the GEMM's own."""
        size = 2 * self.tokens * self.k * (1 + ("branch" in self.layouts))
        return self.fits and size <= self.options.schedule.folded_bytes

    def tensor_values(self, layouts: Layouts, slots: Mapping[str, int]) -> dict[str, int]:
        names = *NORM_INPUTS, *WEIGHTS, *BIASES, "residual", "advance", "out", "hidden", "normed"
        values = {}
        for name in names:
            x = layouts.get(name)
            values[name] = slots.get(name, 0)
            values[f"{name}_row"] = x.strides[0] * x.dtype.itemsize if x and x.shape else 0
            values[f"{name}_fp32"] = x is not None and type_name(x.dtype) == "fp32"
        values["bias_fp32"] = any(values[f"{x}_fp32"] for x in BIASES)
        values["advance_int64"] = "advance" in layouts and layouts["advance"].dtype.itemsize == 8
        for weight, name in zip(WEIGHTS, SCALES, strict=True):
            steps = scale_steps(layouts[weight], layouts[name]) if name in layouts else ScaleSteps()
            values[name] = slots.get(name, 0)
            values |= {f"{name}_{field}": x for field, x in steps._asdict().items()}
        if SCALES[0] in layouts:
            values |= groups_of(layouts[WEIGHTS[0]], layouts[SCALES[0]])._asdict()
        return values

    def overlap_values(self, slots: Mapping[str, int]) -> dict[str, int]:
        """A launch with no weights lets the next start at once."""
        weights = [Placed(self.layouts[x], slots[x]) for x in WEIGHTS if x in self.layouts]
        size = 2 * sum(self.heights) * self.k // self.format.per_word
        prefetched = LARGE_PREFETCH_BYTES if size >= LARGE_BYTES else PREFETCH_BYTES
        start = -1
        if weights:
            lead = NIBBLE_LEAD_BYTES if self.format.span else LEAD_BYTES
            start = max(0, self.steps - max(1, round(lead * self.steps / size)))
        return prefetch_values(self.gpu, weights, prefetched) | {"start_step": start}

    def launch(self, results: Layouts, slots: Mapping[str, int]) -> Launch:
        options, (blocks, waves) = self.options, (self.tiling.blocks, self.tiling.waves)
        height, taller = divmod(self.columns, max(1, blocks * waves))
        values = {
            **self.tensor_values({**self.layouts, **results}, slots),
            **self.shared_memory(),
            **self.overlap_values(slots),
            "tokens": self.tokens,
            "block_tokens": self.block_tokens,
            "k": self.k,
            "first_row1": sum(self.heights[:1]),
            "first_row2": sum(self.heights[:2]),
            "blocks": blocks,
            "per_blocks": fast_divisor(blocks),
            "waves": waves,
            "k_tiles": self.k_tiles,
            "tile_columns": height,
            "wider_tiles": taller,
            "parts_log2": (core.WARPS // self.tiling.row_warps).bit_length() - 1,
            "activation": core.ACTIVATIONS.index(options.activation),
            "limit": float_bits(options.limit or math.inf),
            "inverse_k": float_bits(1 / self.k),
            "norm_eps": float_bits(options.eps),
            "norm_offset": float_bits(options.weight_offset),
            "branch_eps": float_bits(options.branch_eps),
            "branch_offset": float_bits(options.branch_weight_offset),
        }
        tile = next(x for x in self.format.token_tiles if x >= self.block_tokens)
        kernel = core.linear_kernel(tile, type_name(self.layouts["x"].dtype), self.format)
        grid = blocks * ceil_div(self.tokens, self.block_tokens)
        return Launch(
            kernel,
            grid,
            1,
            values,
            max(values["smem_bytes"], self.least_smem_bytes),
        )


def plan_if_best(
    gpu: Gpu, layouts: Layouts, options: LinearOptions, invariant: bool
) -> LinearPlan | None:
    """None unless one launch of a decode kernel should make this call."""
    if not can_read(layouts):
        return None
    plan = LinearPlan(gpu, layouts, options, invariant)
    if not (invariant or plan.beats_wgmma):
        return None
    suits = plan.folds if plan.keeps_rows and plan.columns else plan.fits
    return plan if suits else None
