"""Parameter lists that several kernels share. The planner binds them by name.

Strides are in bytes. A pointer of 0 means that the tensor is absent. A `_fp32` flag says that
the tensor holds fp32, not the kernel's 16-bit type.
"""

from .recipe import params

# out = alpha * sum + bias + beta * c, over m x n. `alpha_at` and `beta_at` point to device
# scalars. `out_wide`: the rows of out, and of c, are contiguous and whole, aligned 16-byte units.
OUTPUT = params(
    ptr="out c bias alpha_at beta_at",
    i64="out_row out_col out_batch c_row c_col c_batch bias_col bias_batch",
    f32="alpha beta",
    i32="m n out_fp32 out_wide c_fp32 bias_fp32",
)

# The fused epilogues add `post`, the activation's result. In each tensor, `_col` leads from an even
# column to the next, and `_pair` to the next even one, which also describes [gate; up]. `_wide` is
# 1 for rows as in `out_wide`, and 2 if each half of a row is like that. `limit` is the clamp's.
# `packed`: all the tensors are 16-bit and wide, with rows under 2^31 bytes apart; only `out` may be
# in halves; and there is a `c` if, and only if, the epilogue is a backward one.
FUSED = OUTPUT + params(
    ptr="post",
    i64="post_row post_col post_batch bias_row out_pair c_pair bias_pair post_pair",
    f32="limit",
    i32="post_fp32 post_wide c_wide bias_wide activation packed",
)

# `_batched` is 0 for an operand that the batch shares.
# The `_readers` clusters that load the same tiles share the prefetch of the first
# `prefetch_steps`, before the previous kernel has ended. A block lets the next kernel start when
# it has `lead_steps` left to load.
LOADS = params(
    i32="a_batched b_batched a_readers b_readers stage_bytes prefetch_steps lead_steps",
)

# With a `skew_pitch`, A's rows are so many elements apart, and `skew_k` long. Entry i of the batch
# then has the rows i, i + batch, ...
SKEW = params(i32="skew_pitch skew_k")

# For `cp.async`: each operand has `_rows` of `k`, and `up` is the up weight, where the weight
# itself is the gate's. `_row` leads from one contiguous line to the next.
COPIES = params(
    ptr="a b up",
    i64="a_row a_batch b_row b_batch up_row up_batch",
    i32="a_rows b_rows k lead_steps",
)

# Clusters go `raster_group` at a time along one side, which is `grouped` clusters long, and sweep
# the other, which is `swept` long. `along_m`: the grouped side is the MMA's M.
# `per_` is a divisor's inverse (`plan.inverse`): of all the tiles, of those in a batch
# entry and in a band, and of the widths of a band and of the last band.
RASTER = params(
    i64="per_tiles per_entry per_band per_group per_last_group",
    i32="grouped swept raster_group along_m tiles",
)

# K's tiles are cut into `parts`: `part_steps` each, and one more for the first `longer_parts`.
# With `counters`, the last part to finish sums `partials`, which are added in place if `atomic`.
# Without, part p is stored as batch entry `p * part_batches + batch` for a second kernel.
SPLIT = params(ptr="partials counters", i32="parts part_steps longer_parts atomic part_batches")

# `offsets` cut `total` into `group_count` groups. With `index`, A is gathered from the rows of
# `source`. Each of the two is int64 if `_wide`, else int32. `_blank` is the size of a row of a
# contiguous result, if the rows that are in no group must be zeroed.
GROUPS = params(
    ptr="offsets index source",
    i64="offsets_step index_step source_row out_blank post_blank",
    i32="offsets_wide index_wide group_count total source_rows source_cols",
)

# The MMA's operands have the FP8 types `FP8_PAIRS[types]`. Row r of one, up to its `_last`, takes
# row `r >> _shift` of its scale. With `by_blocks`, each 128 of K take the next column, up to
# `last_block`.
SCALES = params(
    ptr="a_scale b_scale",
    i64="a_scale_row a_scale_k a_scale_batch b_scale_row b_scale_k b_scale_batch",
    i32="a_scale_shift a_scale_last b_scale_shift b_scale_last last_block by_blocks types",
)
