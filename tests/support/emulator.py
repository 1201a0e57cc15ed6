"""What each kernel computes from its parameters, done on the CPU at the launch's addresses.

It shows whether a plan describes the caller's GEMM. It knows nothing of a GEMM kernel's insides.
The row kernels go to `interpreted`, which runs their instructions; so do all within its `gemms()`.
"""

import ctypes
import itertools
from types import SimpleNamespace

import torch

from quack_aot.core.activations import activate
from quack_aot.core.epilogue import Kind, call_with
from quack_aot.core.epilogues import EPILOGUES
from quack_aot.core.formats import FP8_PAIRS
from quack_aot.core.joined import PREFIX as JOINED
from quack_aot.core.joined import most_pieces, operand_names
from quack_aot.core.problem import parse_kernel_name
from quack_aot.ops.gemm.definition import Activation
from quack_aot.ops.gemm.nibble_definition import dequantized
from quack_aot.ops.gemm.scaled_steps import Scaled

from . import interpreted
from .fake_driver import Record

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def memory(address, shape, strides_bytes, dtype):
    assert address and not any(x % dtype.itemsize for x in (address, *strides_bytes))
    last = sum((size - 1) * stride for size, stride in zip(shape, strides_bytes, strict=True))
    buffer = (ctypes.c_char * (last + dtype.itemsize)).from_address(address)
    strides = [x // dtype.itemsize for x in strides_bytes]
    return torch.frombuffer(buffer, dtype=dtype).as_strided(shape, strides)


def emulate(launch: Record) -> None:
    name, p = launch.kernel.name, SimpleNamespace(**launch.params)
    if interpreted.is_wanted(launch.kernel):
        interpreted.interpret(launch)
    elif name == "clear":
        assert launch.blocks * launch.kernel.threads >= p.units
        ctypes.memset(p.start, 0, 16 * p.units)
    elif name == "widen_scales":
        shape = p.count // (p.rows * p.depth), p.depth, p.rows
        dtype = torch.float8_e8m0fnu if p.e8m0 else torch.bfloat16
        source = memory(p.source, shape, (p.batch, p.k, p.row), dtype)
        memory(p.target, (p.count,), (4,), torch.float32).copy_(source.float().flatten())
    elif name.startswith("repack"):
        for operand in ("a_", "b_"):
            fields = {k[2:]: v for k, v in launch.params.items() if k.startswith(operand)}
            dtype = torch.int16 if name == "repack" else torch.int8
            repack(SimpleNamespace(source=fields["from"], **fields), dtype)
    elif name.startswith("reduce_"):
        assert launch.blocks * launch.kernel.threads >= p.units
        total = torch.zeros(4 * p.units)
        if p.parts:
            shape, strides = (p.parts, 4 * p.units), (16 * p.units, 4)
            total = memory(p.partials, shape, strides, torch.float32).sum(0)
        total = total.view(-1, p.m, 4 * p.row_units)[..., : p.n]
        epilogue, _, dtype = name.removeprefix("reduce_").rpartition("_")
        finish(launch, p, total, DTYPES[dtype], epilogue)
    elif name.startswith("direct_"):
        direct(launch, p, DTYPES[name.rpartition("_")[2]])
    elif name == "finish_sum":
        finish_sum(launch, p)
    elif name.startswith("finish_"):
        finish_reduction(launch, p)
    elif name.startswith(JOINED):
        variant, config = parse_kernel_name(name.removeprefix(JOINED))
        total = joined(launch, p, variant, config)
        finish(launch, p, total, DTYPES[variant.dtype], variant.epilogue)
    elif name.startswith("w4_"):
        on_4bit_weights(launch, p)
    elif "grouped_" in name or name.startswith("gather_"):
        group = parse_kernel_name(name)[0]
        (cut_along_m if group.varlen == "m" else cut_along_k)(launch, p, DTYPES[group.dtype], group)
    else:
        (dtype, layout, epilogue, _), config = parse_kernel_name(name)
        multiply = gemv if config.family == "gemv" else tiled
        total = multiply(launch, p, DTYPES[dtype], layout, config)
        finish(launch, p, total, DTYPES[dtype], epilogue)


def repack(x, dtype):
    if x.all_rows:
        shape = x.all_rows // x.rows, x.rows
        source = memory(x.source, (*shape, x.cols), (x.batch, x.row, x.col), dtype)
        target = memory(x.to, (x.all_rows * x.pitch,), (dtype.itemsize,), dtype)
        target.view(*shape, x.pitch).zero_()[..., : x.cols] = source


def direct(launch, p, dtype):
    """The first part of K gets the whole sum."""
    x = memory(p.x, (p.batch, p.tokens, p.k), (p.x_batch, p.x_row, p.x_step), dtype).float()
    w = memory(p.w, (p.batch, p.rows, p.k), (p.w_batch, p.w_row, p.w_step), dtype).float()
    total = torch.zeros(p.parts * p.batch, p.m, p.n)
    total[: p.batch] = w @ x.mT if p.swapped else x @ w.mT
    finish(launch, p, total, dtype)


def gemv(launch, p, dtype, layout, config):
    assert p.row_blocks * config.tile_m >= p.n and p.token_blocks * config.tile_n >= p.m
    assert not any(x % 16 for x in (p.a, p.a_row, p.a_batch, p.b, p.b_row, p.b_batch, 2 * p.k))
    batch = launch.blocks // (p.row_blocks * p.token_blocks)
    weights = memory(p.a, (batch, p.n, p.k), (p.a_batch, p.a_row, 2), dtype)
    tokens = memory(p.b, (batch, p.m, p.k), (p.b_batch, p.b_row, 2), dtype)
    return tokens.float() @ weights.float().mT


def mapped(tensor_map, dtype):
    strides = (*tensor_map.strides_bytes[::-1], 2)
    return memory(tensor_map.address, tensor_map.sizes[::-1], strides, dtype)


def scaled(p, name, pairs, batch):
    """FP8 operand `name`, as floats times their scales."""
    values = pairs.view(FP8[FP8_PAIRS[p["types"]][name != "a"]]).float()
    start, *strides = (p[f"{name}_scale{x}"] for x in ("", "_batch", "_row", "_k"))
    rows = torch.arange(values.shape[1]).clamp(max=p[f"{name}_scale_last"])
    rows >>= p[f"{name}_scale_shift"]
    scales = memory(start, (batch, rows[-1] + 1, p["last_block"] + 1), strides, torch.float32)
    assert p["by_blocks"] or not strides[2]
    return values * scales[:, rows][..., torch.arange(values.shape[2]) // 128]


def indices(p, name, count):
    start, step, wide = (vars(p)[name + x] for x in ("", "_step", "_wide"))
    return memory(start, (count,), (step,), torch.int64 if wide else torch.int32)


def bounds(p):
    offsets = indices(p, "offsets", p.group_count + 1) if p.offsets else torch.tensor([0, p.total])
    return offsets.clamp(0, p.total).tolist()


def gathered_source(p, dtype):
    rows = torch.zeros(p.source_rows + 1, p.source_cols)
    if p.source_rows:
        assert not (p.source | p.source_row) % 16
        rows[:-1] = memory(p.source, rows[:-1].shape, (p.source_row, 2), dtype)
    index = indices(p, "index", p.total).long() if p.index else torch.arange(p.total)
    return rows[torch.where((index >= 0) & (index < p.source_rows), index, -1)]


def gathers(launch):
    if always := "always_gathers" in launch.kernel.metadata:
        p = launch.params
        assert 16 * -(-p["source_cols"] // 8) <= p["source_row"] < 2**31
    return always or launch.params["index"]


def sized(x, rows, cols):
    """As TMA reads a matrix, with zeros around it."""
    return torch.nn.functional.pad(x, (0, cols - x.shape[-1], 0, rows - x.shape[-2]))


def cut_along_m(launch, p, dtype, group):
    offsets, config = bounds(p), parse_kernel_name(launch.kernel.name)[1]
    tiles = sum(-(-max(0, y - x) // config.span[0]) for x, y in itertools.pairwise(offsets))
    assert p.swept * config.span[1] >= p.n and (
        tiles * p.swept <= p.work or offsets != sorted(offsets)
    )
    a = gathered_source(p, dtype) if gathers(launch) else operand(launch, "a", None, dtype, 1)[0]
    b = operand(launch, "b", None, dtype, max(p.group_count, 1))
    if vars(p).get("up"):
        up = operand(launch, "up", None, dtype, max(p.group_count, 1))
        b = torch.stack(torch.broadcast_tensors(b, up), 2).flatten(1, 2)
    k, b = 64 * p.steps * (1 + group.is_scaled), b.mT if group.layout == "nt" else b
    for i, (start, end) in enumerate(itertools.pairwise(offsets)):
        if start < end:
            own = launch.params | {"m": end - start, "bias": p.bias + i * p.bias_batch}
            by_rows = (x for x in ("out", "c", "post", "colvec") if own.get(x))
            own |= {x: own[x] + start * own[f"{x}_row"] for x in by_rows}
            if own.get("sums_partials"):
                own["sums_partials"] += 4 * start * p.sums_pitch
            if d := own.get("d"):
                assert d.sizes == (p.n, p.total, 1)
                first = d.address + start * d.strides_bytes[0]
                own["d"] = d._replace(address=first, sizes=(p.n, end - start, 1))
            total = sized(a, p.m, k)[None, start:end] @ sized(b[i % len(b)], k, p.n)
            finish(
                launch._replace(params=own), SimpleNamespace(**own), total, dtype, group.epilogue
            )
    for name in ("out", "post"):
        for start, end in ((0, offsets[0]), (offsets[-1], p.total)):
            if size := vars(p)[f"{name}_blank"]:
                ctypes.memset(vars(p)[name] + start * size, 0, (end - start) * size)


def cut_along_k(launch, p, dtype, group):
    def rows(x):
        assert x.strides_bytes[0] == x.strides_bytes[1] and x.sizes[1] == x.sizes[2] == p.total
        return mapped(x._replace(sizes=(*x.sizes[:2], 1)), dtype)[0].float()

    assert p.a_batched and p.b_batched and p.work == p.group_count * p.grouped * p.swept
    transposes = "transposes" in launch.kernel.metadata
    a, b = gathered_source(p, dtype) if gathers(launch) else rows(p.a), rows(p.b)
    a = sized(a, p.total, p.n if transposes else p.m)
    products = torch.stack([a[x:y].mT @ b[x:y] for x, y in itertools.pairwise(bounds(p))])
    finish(launch, p, products.mT if transposes else products, dtype)


def operand(launch, name, order, dtype, batch):
    """As (batch or 1, lines, contiguous elements), through its tensor map or its pointer."""
    p = launch.params
    if f"{name}_batched" in p:
        x = mapped(p[name], dtype)[: None if p[f"{name}_batched"] else 1]
        return scaled(p, name, x, batch) if "types" in p else x.float()
    strides, rows = (p[f"{name}_batch"], p[f"{name}_row"], 2), p[f"{order[0]}_rows"]
    assert not any(x % 16 for x in (p[name], *strides[:2]))
    shape = (rows, p["k"]) if order[1] else (p["k"], rows)
    return memory(p[name], (batch if strides[0] else 1, *shape), strides, dtype).float()


def skewed(p, a, b, classes):
    """Each class of A's rows, and B, as early in K as the kernel reads them."""
    assert len(b) == p.skew_k and (classes - 1) * p.skew_pitch + p.skew_k == a.shape[1]
    assert classes * p.skew_pitch % 8 == 0
    pad, starts = torch.nn.functional.pad, [i * p.skew_pitch for i in range(classes)]
    pads = [(x % 8, max(y % 8 for y in starts) - x % 8) for x in starts]
    rows = [pad(a[:, x : x + p.skew_k], y) for x, y in zip(starts, pads, strict=True)]
    return torch.stack(rows), torch.stack([pad(b, (0, 0, *y)) for y in pads])


def tiled(launch, p, dtype, layout, config):
    batch, names = p.tiles // (p.grouped * p.swept), "ba" if config.swap_ab else "ab"
    orders = list(zip(names, (layout[0] == "n", layout[1] == "t"), strict=True))
    a, b = (operand(launch, x[0], x, dtype, batch) for x in orders)
    if vars(p).get("up"):
        up = operand(launch, "up", orders[1], dtype, batch)
        b = torch.stack(torch.broadcast_tensors(b, up), 2).flatten(1, 2)
    a, b = (a if layout[0] == "n" else a.mT), (b if layout[1] == "n" else b.mT)
    if vars(p).get("skew_pitch"):
        a, b = skewed(p, a[0], b[0], batch)
    depth = config.tile_k * (1 + ("types" in launch.params))
    extra = vars(p).get("extra_steps", 1)
    depths = [depth * (p.part_steps + extra * (i < p.longer_parts)) for i in range(p.parts)]
    overhang = sum(depths) - a.shape[2]
    assert min(depths) > 0 and 0 <= overhang < depth
    for counter in (p.counters, vars(p).get("ticket"), p.atomic and p.partials):
        assert not counter or ctypes.c_int32.from_address(counter).value == 0
    if not p.part_batches:
        return (a @ b).expand(batch, p.m, p.n)
    depths[-1] -= overhang
    together = vars(p).get("cluster_k", 1)
    depths = [sum(depths[i : i + together]) for i in range(0, p.parts, together)]
    parts = zip(a.split(depths, 2), b.split(depths, 1), strict=True)
    return torch.cat([(x @ y).expand(p.part_batches, p.m, p.n) for x, y in parts])


def joined(launch, p, variant, config):
    """Each piece's operands are laid over the whole ones, from where it starts to their ends."""
    dtype, k = DTYPES[variant.dtype], config.tile_k * p.steps
    extra = p.extra_steps * p.longer_parts
    assert p.parts * p.part_steps + extra == p.steps and p.tiles == p.grouped * p.swept
    for counter in (p.counters, p.ticket):
        assert not counter or ctypes.c_int32.from_address(counter).value == 0
    a, b = torch.zeros(p.m, k), torch.zeros(k, p.n)
    for piece in (f"piece{i}_" for i in range(most_pieces(variant))):
        own = {x.removeprefix(piece): y for x, y in launch.params.items() if x.startswith(piece)}
        if own["first_k_tile"] >= p.steps:
            continue
        maps = [own[x] for x in operand_names(variant)]
        rows, *weights = (mapped(x, dtype)[0].float() for x in maps)
        weight = torch.stack(weights, 1).flatten(0, 1).T if variant.layout == "nt" else weights[0]
        start, left = config.tile_k * own["first_k_tile"], own["first_row"]
        assert own["end_k_tile"] == -(-(start + len(weight)) // config.tile_k)
        assert left % config.tile_n == 0 and rows.shape == (p.m, len(weight))
        if variant.layout == "nt":
            a_rows = maps[0].box[1] * config.cluster_n
            b_rows = maps[1].box[1] * max(config.cluster_m, len(weights))
            assert p.stage_bytes == 2 * config.tile_k * (a_rows + b_rows)
        a[:, start:] = sized(rows, p.m, k - start)
        b[start:, left:] = sized(weight, k - start, p.n - left)
    return (a @ b)[None]


def weight_values(launch, own, variant):
    """(experts, rows, K), from one weight's parameters."""
    p, data = launch.params, mapped(own[""], torch.int16).contiguous().view(torch.uint8)
    dtype = torch.bfloat16 if p["scales_bf16"] else torch.float16
    dtype, width = torch.uint8 if "mxfp4" in variant.form else dtype, 1 + p["has_zero_points"]
    strides = own["_scale_expert"], own["_scale_row"], width * dtype.itemsize, dtype.itemsize
    scale = memory(own["_scale"], (*data.shape[:2], p["groups"], width), strides, dtype)
    units = torch.arange(data.shape[2] // 16) >> p["group_shift"]
    return dequantized(Scaled(data, scale[:, :, units].squeeze(3)))


def on_4bit_weights(launch, p):
    variant, config = parse_kernel_name(launch.kernel.name)
    dtype, offsets, sums = DTYPES[variant.dtype], [0, p.m], []
    if variant.varlen:
        offsets = memory(p.offsets, (p.experts + 1,), (4,), torch.int32).clamp(0, p.m).tolist()
    groups = [slice(*x) for x in itertools.pairwise(offsets)]
    tiles = sum(-(-max(0, x.stop - x.start) // config.tile_n) for x in groups)
    assert launch.blocks >= tiles * p.weight_tiles * p.parts and launch.cluster == p.parts
    x, rows = mapped(p.x, dtype)[0].float(), slice(offsets[0], offsets[-1])
    assert p.parts * p.part_steps + p.longer_parts == -(-x.shape[1] // config.tile_k)

    def matrix(start, n, strides, fp32=False):
        return memory(start, (p.m, n), strides, torch.float32 if fp32 else dtype)[rows]

    for name in (f"weight{i}" for i in range(3) if launch.params[f"weight{i}_rows"]):
        own = {k.removeprefix(name): y for k, y in launch.params.items() if k.startswith(name)}
        weight, n = weight_values(launch, own, variant), own["_rows"]
        bias = torch.zeros(weight.shape[:2])
        if own["_bias"]:
            strides, fp32 = (own["_bias_expert"], own["_bias_row"]), own["_bias_fp32"]
            bias = memory(own["_bias"], bias.shape, strides, torch.float32 if fp32 else dtype)
        weight = weight.to(dtype).float()
        sums.append(torch.cat([x[y] @ weight[i].T + bias[i] for i, y in enumerate(groups)]))
        if own["_c"]:
            sums[-1] += matrix(own["_c"], n, (own["_c_row"], p.c_col), p.c_fp32)
        if own["_out"]:
            matrix(own["_out"], n, (own["_out_row"], p.out_col), p.out_fp32).copy_(sums[-1])
    if p.activation:
        name = launch.kernel.metadata["activations"][p.activation]
        matrix(p.post, p.weight0_rows, (p.post_row, 2)).copy_(activate(name, sums, p.limit))


def scalar(params, name):
    address = params.get(f"{name}_at")
    return ctypes.c_float.from_address(address).value if address else params[name]


def finish(launch, p, total, dtype, epilogue=None):
    def tensor(address, strides, fp32):
        return memory(address, total.shape, strides, torch.float32 if fp32 else dtype)

    if epilogue:
        return finish_fused(launch, p, total, dtype, EPILOGUES[epilogue])
    value, beta = scalar(launch.params, "alpha") * total, scalar(launch.params, "beta")
    if p.bias:
        value += tensor(p.bias, (p.bias_batch, 0, p.bias_col), p.bias_fp32)
    if p.c and beta:
        value += beta * tensor(p.c, (p.c_batch, p.c_row, p.c_col), p.c_fp32).float()
    if p.out_wide:
        assert not any(x % 16 for x in (p.out, p.out_row, p.out_batch, p.n * p.out_col))
        assert not any(x % 16 for x in (p.c, p.c_row, p.c_batch, p.n * p.c_col))
    if vars(p).get("d") and not (p.c and beta):
        mapped(p.d, dtype).copy_(value)
    else:
        tensor(p.out, (p.out_batch, p.out_row, p.out_col), p.out_fp32).copy_(value)


def halves(launch, name, shape, dtype):
    """The even and the odd columns of one of a fused epilogue's tensors."""
    fields = "", "_batch", "_row", "_pair", "_col", "_fp32", "_wide"
    start, batch, row, pair, odd, fp32, wide = (launch.params[name + x] for x in fields)
    dtype, (*rows, n) = torch.float32 if fp32 else dtype, shape
    if wide:
        assert not any(x % 16 for x in (start, batch, row, n * dtype.itemsize // wide))
        assert pair == dtype.itemsize * 2 // wide and odd == (
            pair // 2 if wide == 1 else n // 2 * pair
        )
    return [
        memory(start + i * odd, (*rows, (n + 1 - i) // 2), (batch, row, pair), dtype)
        for i in range(min(n, 2))
    ]


def finish_fused(launch, p, sums, dtype, epilogue):
    """The epilogue's own function, on what the parameters point to."""
    params = launch.params
    if p.packed:
        assert all(params[x.param] for x in epilogue.required_tiles)
        assert not any(params[x.param] for x in epilogue.inputs if not x.fast)
    for name in ("out", "post", "c", "bias") if p.packed else ():
        x = {field: params[name + field] for field in ("", "_wide", "_fp32", "_row")}
        assert not x[""] or (x["_wide"] in (1, 1 + (name == "out")) and not x["_fp32"])
        assert x["_row"] < 2**31
    if epilogue.activations and p.activation < 0:
        results = {epilogue.slot(epilogue.sums_output): sums}
    else:
        passed = (x for x in epilogue.inputs if x.param in params)
        known = {x.name: read_input(launch, x, sums, dtype) for x in passed}
        if epilogue.activations:
            name = launch.kernel.metadata["activations"][p.activation]
            known["activation"] = Activation(name, p.limit)
        tiles = call_with(epilogue.function, sums, known)
        results = dict(zip(epilogue.outputs, tiles, strict=True))
    for output, result in results.items():
        if output.kind is Kind.COLUMN_VECTOR:
            store_partials(params, output.param, result)
        elif params[output.param]:
            for i, half in enumerate(halves(launch, output.param, result.shape, dtype)):
                half.copy_(result[..., i::2])


def read_input(launch, slot, sums, dtype):
    params, name = launch.params, slot.param
    if slot.kind is Kind.SCALAR:
        return torch.tensor(scalar(params, name))
    if not params[name]:
        return torch.tensor(slot.absent)
    if slot.kind is Kind.COLUMN_VECTOR:
        strides = params[f"{name}_batch"], params[f"{name}_row"], 0
        return memory(params[name], sums.shape, strides, torch.float32)
    whole = torch.zeros(*sums.shape[:2], int(slot.width * sums.shape[2]))
    for i, half in enumerate(halves(launch, name, whole.shape, dtype)):
        whole[..., i::2] = half
    return whole


def store_partials(params, name, tile):
    if address := params[f"{name}_partials"]:
        rows, pitch = tile.shape[0] * tile.shape[1], params[f"{name}_pitch"]
        assert pitch == -(-tile.shape[2] // 32)
        sums = sized(tile.flatten(0, 1), rows, 32 * pitch).view(rows, pitch, 32).sum(2)
        memory(address, sums.shape, (4 * pitch, 4), torch.float32).copy_(sums)


def finish_sum(launch, p):
    assert launch.blocks * launch.kernel.threads >= p.total << p.lanes_log2
    offsets, out = bounds(p), memory(p.out, (p.total,), (4,), torch.float32)
    grouped = slice(offsets[0], offsets[-1])
    partials = torch.zeros(p.total, 0)
    if p.pitch:
        partials = memory(p.partials, (p.total, p.pitch), (4 * p.pitch, 4), torch.float32)
    if p.blank:
        out.zero_()
    out[grouped] = partials[grouped].sum(1)


def finish_reduction(launch, p):
    assert launch.blocks * launch.kernel.metadata["rows_per_block"] >= p.rows
    epilogue, output = next(
        (x, y)
        for x in EPILOGUES.values()
        for y in x.reductions
        if launch.kernel.name == f"finish_{x.name}_{y.param}"
    )
    total = torch.zeros(p.rows)
    if p.pitch:
        total = memory(p.partials, (p.rows, p.pitch), (4 * p.pitch, 4), torch.float32).sum(1)
    known = {x.name: launch.params.get(x.param) for x in epilogue.inputs}
    result = call_with(output.finish, total * p.per_n, known)
    memory(p.out, (p.rows,), (4,), torch.float32).copy_(result)
