"""The two launches of a layer of experts on a few tokens. Tensors go by the layer's names."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...core.decode import (
    BATCH_ROWS,
    MAX_CHOICES,
    MAX_EXPERTS,
    NIBBLE_DEPTH,
    PREFETCH_CHUNK_BYTES,
    TABLE_BYTES,
    WARPS,
    decode_kernel,
)
from ...core.gpu import Gpu
from ...core.rounding import ceil_div
from ...dispatch.dispatcher import Dispatcher
from ...packs.pack import Kernel
from ..decoding.scales import can_read_scaled, depth_of, groups_of, scale_steps, values_of
from ..heads.layout import MAX_INDEX, has_vectors
from ..launch import SCRATCH, Launch, fast_divisor
from ..tensors import Layout, type_name

MAX_TOKENS = 32
"""With more, the second kernel's sums might not fit its shared memory."""
MAX_TRANSPOSED_TOKENS = 2
UNIT = 8
"""The elements of one load. The hidden size and the width are multiples of it."""
LEAST_SHARE = 8
"""The fewest columns of a tile that a block of the second kernel takes."""
PREFETCH_BYTES = 4 << 20
"""Of the second weights, between the kernels. On one token an H100 is quickest with 3 to 6 MiB."""

SCALES = {x: f"{x}_scale" for x in ("weight1", "weight_up", "weight2")}
"""The names of FP8 and 4-bit weights' scales."""

Layouts = Mapping[str, Layout]
Values = dict[str, Any]


def transposed(x: Layout) -> Layout:
    experts, rows, columns = x.shape
    expert, row, column = x.strides
    return x._replace(shape=(experts, columns, rows), strides=(expert, column, row))


def layout_of(weight: Layout) -> str | None:
    """None if the kernels cannot read it."""
    return "nt" if has_vectors(weight) else "nn" if has_vectors(transposed(weight)) else None


def needing_copies(layouts: Layouts) -> list[str]:
    """Up's weight must lie as the gate's does."""
    names = [x for x in ("weight1", "weight2") if layout_of(layouts[x]) is None]
    up, gate = layouts.get("weight_up"), layouts["weight1"]
    if up and (up.strides, up.misalignment) != (gate.strides, gate.misalignment):
        names += ["weight1", "weight_up"]
    return names if has_vectors(layouts["x"]) else [*names, "x"]


def fits(dispatcher: Dispatcher, layouts: Layouts) -> bool:
    """Whether these kernels are the ones for a call."""
    return can_run(dispatcher, layouts) and beats_grouped_gemms(layouts)


def can_run(dispatcher: Dispatcher, layouts: Layouts) -> bool:
    """Whether the card has the kernels, and they take these sizes."""
    tokens, top_k = layouts["top_k_index"].shape
    (experts, hidden, _), width = layouts["weight2"].shape, depth_of(layouts["weight2"])
    return (
        decode_kernel("up", "nt", "bf16") in dispatcher.pack.kernels
        and 0 < tokens <= MAX_TOKENS
        and tokens * top_k <= MAX_CHOICES
        and experts <= MAX_EXPERTS
        and hidden % UNIT == width % UNIT == 0
        and max(hidden, width) * MAX_CHOICES <= MAX_INDEX
        and can_read_scales(layouts)
    )


def can_read_scales(layouts: Layouts) -> bool:
    """No weight has any; or all are row-major and have them, and up's lie as the gate's do."""
    pairs = {x: (layouts[x], layouts.get(scale)) for x, scale in SCALES.items() if x in layouts}
    if not any(scale for _, scale in pairs.values()):
        return True
    if not all(can_read_scaled(x, scale) and has_vectors(x) for x, scale in pairs.values()):
        return False
    first = [(layouts[x], layouts[SCALES[x]]) for x in pairs if x != "weight2"]
    return len({(values_of(*x), scale_steps(*x), groups_of(*x)) for x in first}) == 1


def beats_grouped_gemms(layouts: Layouts) -> bool:
    """On an H100. The kernels read transposed weights in short runs, and so more slowly.

    They also lose where many experts have a second batch, and so load their weights again.
    """
    tokens, top_k = layouts["top_k_index"].shape
    if any(layout_of(x) == "nn" for name, x in layouts.items() if name in SCALES):
        return tokens <= MAX_TRANSPOSED_TOKENS
    mean_rows = tokens * top_k / layouts["weight2"].shape[0]
    return tokens <= 2 * BATCH_ROWS or mean_rows <= BATCH_ROWS / 2


class DecodeCall(NamedTuple):
    dispatcher: Dispatcher
    layouts: Layouts
    slots: Mapping[str, int]
    """Of the inputs and the results. The activation's results lie in the scratch."""

    def kernel(self, product: str, weight_name: str) -> Kernel:
        weight = self.layouts[weight_name]
        layout = values_of(weight, self.layouts.get(SCALES[weight_name])) or str(layout_of(weight))
        name = decode_kernel(product, layout, type_name(self.layouts["x"].dtype))
        return self.dispatcher.pack.kernels[name]

    def tensor_values(self, param: str, name: str, *dimensions: str) -> Values:
        """Its address, the strides of its first dimensions, and flags for its type."""
        x = self.layouts.get(name)
        values = {param: self.slots.get(name, 0)}
        for i, dimension in enumerate(dimensions):
            values[f"{param}_{dimension}"] = x.strides[i] * x.dtype.itemsize if x else 0
        kind = type_name(x.dtype).removeprefix("torch.") if x else None
        return values | {f"{param}_{flag}": kind == flag for flag in ("bf16", "fp32", "int64")}

    def scale_values(self, weight_name: str) -> Values:
        if (name := SCALES[weight_name]) not in self.layouts:
            return {}
        both = self.layouts[weight_name], self.layouts[name]
        own = {f"scale_{field}": x for field, x in scale_steps(*both)._asdict().items()}
        own |= groups_of(*both)._asdict()
        up = self.slots.get(SCALES["weight_up"], self.slots[name])
        return own | {"scale": self.slots[name], "up_scale": up, "up_first_row": 0}

    def product_values(self, weight_name: str, bias_name: str) -> Values:
        weight, (tokens, top_k) = self.layouts[weight_name], self.layouts["top_k_index"].shape
        experts, n, _ = weight.shape
        pitch = weight.strides[1 if layout_of(weight) == "nt" else 2]
        return {
            **self.tensor_values("index", "top_k_index", "token", "choice"),
            **self.tensor_values("weight", weight_name, "expert"),
            **self.tensor_values("bias", bias_name, "expert", "col"),
            **self.scale_values(weight_name),
            "weight_pitch": pitch * weight.dtype.itemsize,
            "postact": SCRATCH,
            "tokens": tokens,
            "top_k": top_k,
            "per_top_k": fast_divisor(top_k),
            "choices": tokens * top_k,
            "experts": experts,
            "n": n,
            "k": depth_of(weight),
        }


def up_launch(call: DecodeCall, concat_layout: bool, epilogue: Values) -> Launch:
    weight, values = call.layouts["weight1"], call.product_values("weight1", "bias1")
    kernel, up = call.kernel("up", "weight1"), 0
    if "weight_up" in call.layouts:
        up, values["n"] = call.slots["weight_up"], 2 * values["n"]
    elif concat_layout:
        up = call.slots["weight1"] + values["n"] // 2 * weight.strides[1] * weight.dtype.itemsize
        values["up_first_row"] = values["n"] // 2
    tiles = ceil_div(values["n"], kernel.metadata["tile_n"])
    blocks = min(tiles * values["choices"], call.dispatcher.gpu.sms * kernel.blocks_per_sm)
    values |= call.tensor_values("x", "x", "token") | prefetch_values(call) | epilogue
    values |= {"up": up, "preact": call.slots.get("preact", 0), "tiles": tiles, "blocks": blocks}
    values["part_depth"] = values["k"]
    return Launch(kernel.name, blocks, 1, values)


def prefetch_values(call: DecodeCall) -> Values:
    """Only a second weight with no gaps in an expert's matrix is prefetched."""
    weight = call.layouts["weight2"]
    _, hidden, width = weight.shape
    is_dense = weight.strides[1:] in ((width, 1), (1, hidden))
    chunks = is_dense * hidden * width * weight.dtype.itemsize // PREFETCH_CHUNK_BYTES
    wanted = min(PREFETCH_BYTES, call.dispatcher.gpu.l2_bytes // 2) // PREFETCH_CHUNK_BYTES
    return {
        **call.tensor_values("next_weight", "weight2", "expert"),
        "expert_chunks": chunks,
        "prefetch_chunks": wanted if chunks else 0,
    }


class DownSplit(NamedTuple):
    cluster: int
    parts: int
    """Of K."""


def down_split(gpu: Gpu, kernel: Kernel, hidden: int, width: int, top_k: int) -> DownSplit:
    """The largest clusters that are all resident, with a job for each warp on one token.

    It sets the order of the sums, so it looks at neither the routing nor the number of tokens.
    """
    tile_n, tile_k = kernel.metadata["tile_n"], kernel.metadata["tile_k"]
    sizes = (x for x in (2, 4, 8) if x in gpu.cluster_sizes and x * LEAST_SHARE <= tile_n)
    tiles = ceil_div(hidden, tile_n)
    cluster = max((x for x in sizes if tiles <= gpu.resident(kernel.blocks_per_sm, x)), default=1)
    return DownSplit(cluster, max(1, min(ceil_div(width, tile_k), cluster * WARPS // top_k)))


def down_launch(call: DecodeCall) -> Launch:
    kernel = call.kernel("down", "weight2")
    values, tile_n = call.product_values("weight2", "bias2"), kernel.metadata["tile_n"]
    split = down_split(call.dispatcher.gpu, kernel, values["n"], values["k"], values["top_k"])
    share = tile_n // split.cluster
    values |= {
        **call.tensor_values("scales", "top_k_weights", "token", "choice"),
        **call.tensor_values("plus", "plus", "token", "col"),
        **call.tensor_values("out", "out"),
        "parts": split.parts,
        "part_depth": NIBBLE_DEPTH * ceil_div(values["k"], NIBBLE_DEPTH * split.parts),
        "per_parts": fast_divisor(split.parts),
        "cluster_warps": split.cluster * WARPS,
        "share_log2": share.bit_length() - 1,
    }
    blocks = ceil_div(values["n"], tile_n) * split.cluster
    smem_bytes = TABLE_BYTES + 4 * values["choices"] * split.parts * share
    return Launch(kernel.name, blocks, split.cluster, values, smem_bytes)
