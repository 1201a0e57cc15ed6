"""The arguments of the GEMM kernels and of their support kernels. `args.py` has the conventions."""

from .args import F32, I32, I64, Args, Ptr


class OutputArgs(Args):
    """out = alpha * sum + bias + beta * c, over m x n."""

    out: Ptr
    c: Ptr
    bias: Ptr
    alpha_at: Ptr  # a scalar on the device, which replaces `alpha`
    beta_at: Ptr
    out_row: I64
    out_col: I64
    out_batch: I64
    c_row: I64
    c_col: I64
    c_batch: I64
    bias_col: I64
    bias_batch: I64
    alpha: F32
    beta: F32
    m: I32
    n: I32
    out_fp32: I32
    out_wide: I32  # the rows of out, and of c, are contiguous and whole, aligned 16-byte units
    c_fp32: I32
    bias_fp32: I32


class TensorArgs(Args):
    """A tile or a row vector of a fused epilogue, under the prefix of its slot."""

    address: Ptr
    row: I64
    col: I64  # from an even column to the next
    pair: I64  # from an even column to the next even one, which also describes [gate; up]
    batch: I64
    fp32: I32
    wide: I32  # BY_ROW for rows as in `out_wide`; BY_HALF if each half of a row is like that


class FusedArgs(OutputArgs):
    """With `OutputArgs`, the `TensorArgs` of `out`, `c`, `bias` and `post`."""

    post: Ptr
    post_row: I64
    post_col: I64
    post_batch: I64
    bias_row: I64
    out_pair: I64
    c_pair: I64
    bias_pair: I64
    post_pair: I64
    limit: F32  # of an activation that clamps
    post_fp32: I32
    post_wide: I32
    c_wide: I32
    bias_wide: I32
    activation: I32  # a place in the metadata's `activations`; any other number applies none
    packed: I32
    """Every required tile is present, and no input that is not `fast`. The tiles and row vectors
    are 16-bit and wide, with rows under 2^31 bytes apart. Only an output may be in halves."""


class ColumnVectorArgs(Args):
    """An epilogue's input of one fp32 value for each row."""

    address: Ptr
    row: I64
    batch: I64


class ReductionArgs(Args):
    """An epilogue's sum over each row, in runs of 32 columns."""

    partials: Ptr  # contiguous fp32, as (batch, row, run)
    pitch: I32  # the runs in a row


class LoadArgs(Args):
    """Operands that are loaded by TMA."""

    a_batched: I32  # 0 for an operand that the whole batch shares
    b_batched: I32
    a_readers: I32  # the clusters that load the same tiles, and so share their prefetch
    b_readers: I32
    stage_bytes: I32
    prefetch_steps: I32  # k-tiles to draw into the L2 before the previous kernel has ended
    lead_steps: I32  # a block lets the next kernel start when it has so many k-tiles left to load


class UpArgs(Args):
    """A fused kernel's third tensor map, `up`. With it, the weight's own map is the gate's."""

    up_batched: I32


class CopyArgs(Args):
    """Operands that are loaded by `cp.async`. `up` is as in `UpArgs`."""

    a: Ptr
    b: Ptr
    up: Ptr
    a_row: I64  # from one contiguous line to the next
    a_batch: I64
    b_row: I64
    b_batch: I64
    up_row: I64
    up_batch: I64
    a_rows: I32
    b_rows: I32
    k: I32
    lead_steps: I32


class SkewArgs(Args):
    """An A whose rows are not aligned. Entry i of the batch has the rows i, i + batch, ..."""

    skew_pitch: I32  # elements from a row to the next; 0 if A is aligned
    skew_k: I32  # the length of a row


class RasterArgs(Args):
    """The order of the tiles: bands of clusters lie along one side, and sweep the other."""

    per_tiles: I64
    per_entry: I64  # by the tiles in a batch entry
    per_band: I64  # by the tiles in a band
    per_group: I64  # by the width of a band
    per_last_group: I64  # by the width of the last band
    grouped: I32  # the clusters along the side that is cut into bands
    swept: I32  # the clusters along the other side
    raster_group: I32  # the width of a band
    along_m: I32  # the side that is cut into bands is the MMA's M
    tiles: I32


class SplitArgs(Args):
    """K in parts."""

    partials: Ptr
    counters: Ptr  # with these, the last part to finish sums `partials`
    parts: I32
    part_steps: I32  # the k-tiles of a part
    longer_parts: I32  # so many of the first parts have more
    atomic: I32  # the parts are added in place, into one copy
    part_batches: I32  # without counters, part p is stored as batch entry p * part_batches + batch


class PersistentArgs(Args):
    ticket: Ptr  # the dynamic scheduler's counter
    steps: I32  # the k-tiles of all of K
    whole_tiles: I32  # so many of the first tiles are not split
    work: I32  # those tiles, and the parts of the rest
    extra_steps: I32  # the k-tiles that a longer part has more
    helpers: I32  # if the last part is short: the clusters that each take several of those


class StealArgs(Args):
    steals: I32  # the grid has a cluster for each job, and cluster launch control shares them out


class ClusterArgs(Args):
    cluster_k: I32  # the parts of K in a cluster
    groups: I32  # the clusters that cover K


class GroupArgs(Args):
    """Groups along the varlen dimension. `offsets` and `index` are each an `IndexArgs`."""

    offsets: Ptr
    index: Ptr  # with it, A is gathered from the rows of `source`
    source: Ptr
    offsets_step: I64
    index_step: I64
    source_row: I64
    out_blank: I64  # the size of a contiguous result's row, if rows in no group must be zeroed
    post_blank: I64
    offsets_wide: I32
    index_wide: I32
    group_count: I32
    total: I32  # the length of the varlen dimension
    source_rows: I32
    source_cols: I32


class IndexArgs(Args):
    address: Ptr
    step: I64
    wide: I32  # int64, not int32


class ScaleArgs(Args):
    """FP8. `a_scale` and `b_scale` are each an `OperandScaleArgs`."""

    a_scale: Ptr
    b_scale: Ptr
    a_scale_row: I64
    a_scale_k: I64
    a_scale_batch: I64
    b_scale_row: I64
    b_scale_k: I64
    b_scale_batch: I64
    a_scale_shift: I32
    a_scale_last: I32
    b_scale_shift: I32
    b_scale_last: I32
    last_block: I32
    by_blocks: I32  # each block of K, up to `last_block`, takes the next column of scales
    types: I32  # of the MMA's operands, as a place in the form's `type_pairs`


class OperandScaleArgs(Args):
    address: Ptr
    row: I64
    k: I64
    batch: I64
    shift: I32  # row r of the operand takes row `r >> shift` of the scales
    last: I32  # the operand's last row


class TiledArgs(
    FusedArgs, LoadArgs, UpArgs, CopyArgs, SkewArgs, RasterArgs, SplitArgs, ScaleArgs, GroupArgs
):
    """What any tiled GEMM may have. `tiled.signature` says which of it a kernel does."""


class PersistentGemmArgs(TiledArgs, PersistentArgs, StealArgs):
    """Of `persistent` and `tmem`."""


class SplitGemmArgs(TiledArgs, ClusterArgs):
    """Of `split`, `warp` and `warpcp`."""


class GemvArgs(OutputArgs):
    """`a` is the weight and `b` the tokens. The rest is as in `CopyArgs` and `LoadArgs`."""

    a: Ptr
    b: Ptr
    a_row: I64
    a_batch: I64
    b_row: I64
    b_batch: I64
    per_row_blocks: I64
    per_token_blocks: I64
    k: I32
    row_blocks: I32  # the blocks that cover the weight
    token_blocks: I32  # the blocks that cover the tokens of a batch entry
    prefetch_steps: I32
    lead_steps: I32


class ReduceArgs(FusedArgs):
    """The plain `reduce` has only the `OutputArgs` of its base."""

    partials: Ptr
    per_row_units: I64
    per_m: I64
    parts: I32
    units: I32  # of four floats, in each part
    row_units: I32  # in each row; with a row reduction, a multiple of 8


class FinishArgs(Args):
    """The scalars that a reduction's `finish` names follow these."""

    partials: Ptr  # as in `ReductionArgs`
    out: Ptr  # contiguous fp32
    rows: I32
    pitch: I32
    per_n: F32  # 1 / n


class FinishSumArgs(Args):
    """`partials` and `out` are as in `FinishArgs`, and the groups as in `GroupArgs`."""

    partials: Ptr
    out: Ptr
    offsets: Ptr
    offsets_step: I64
    offsets_wide: I32
    group_count: I32
    total: I32  # the rows
    pitch: I32
    lanes_log2: I32  # the threads that share a row
    blank: I32  # rows in no group get 0, and are not left alone


class ClearArgs(Args):
    start: Ptr
    units: I64  # of 16 bytes


class WidenScalesArgs(Args):
    source: Ptr
    target: Ptr  # contiguous, as (batch, depth, rows)
    batch: I64
    row: I64
    k: I64
    rows: I32
    depth: I32
    count: I32
    e8m0: I32  # otherwise the source is bf16


class RepackOperandArgs(Args):
    from_: Ptr
    to: Ptr
    row: I64
    col: I64
    batch: I64
    rows: I32  # in a batch entry
    cols: I32
    all_rows: I32
    pitch: I32  # elements in a row of the copy
    lanes_log2: I32  # the threads along a row
    row_blocks: I32  # the blocks that cover a row


class RepackArgs(Args):
    """It follows a `RepackOperandArgs` for `a`, and one for `b`."""

    a_blocks: I32  # so many of the first blocks copy A
