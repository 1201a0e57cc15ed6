"""The PTX interpreter's matrix instructions, TMA and partial barriers, on small kernels."""

import numpy as np
import pytest
import torch
from support.fake_driver import TensorMap
from support.ptx import Fault, Program

# `row` is the thread's 16 bytes of shared memory, and `mine` its 32 of global memory, which are
# in %r0 to %r7 at the start. %r0 to %r3 go back at the end. `first` holds in thread 0, `second` in
# the second warp and `far` in the second block. There is an mbarrier at `gate`, for one arrival.
KERNEL = """.extern .shared .align 1024 .b8 smem[];
.visible .entry test(.param .align 64 .b8 tensor[128], .param .u64 data)
{
.reg .pred first, second, far, p; .reg .b32 %r<8>, t, b, x, row, gate; .reg .b64 mine, map;
mov.u32 t, %tid.x; mov.u32 b, %ctaid.x; mov.b64 map, tensor; cvta.param.u64 map, map;
setp.eq.u32 first, t, 0; setp.ge.u32 second, t, 32; setp.eq.u32 far, b, 1;
mad.lo.s32 row, t, 16, smem; add.s32 gate, smem, 2048;
ld.param.b64 mine, [data]; mad.lo.s32 x, b, 64, t; mad.wide.s32 mine, x, 32, mine;
ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [mine]; ld.global.v4.b32 {%r4, %r5, %r6, %r7}, [mine+16];
@first mbarrier.init.shared.b64 [gate], 1;
START
BODY
END: st.global.v4.b32 [mine], {%r0, %r1, %r2, %r3};
}"""
FOUR = "{%r0, %r1, %r2, %r3}"
WRITE, READ = f"st.shared.v4.b32 [row], {FOUR};", f"ld.shared.v4.b32 {FOUR}, [row];"
MATRIX = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {FOUR}, [row];"
READ_LANE, READ_WARP = (f"xor.b32 x, row, {x}; ld.shared.b32 %r0, [x];" for x in (16, 512))
COPY = "cp.async.cg.shared.global [row], [mine], 16; cp.async.wait_all;"
BAR, WARP, PROXY = "bar.sync 0;", "bar.warp.sync -1;", "fence.proxy.async.shared::cta;"
RELAXED = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
START = "fence.mbarrier_init.release.cluster;" + RELAXED
ARRIVE = "@first mbarrier.arrive.shared.b64 _, [gate];"
SIGNAL = "mapa.shared::cluster.u32 x, gate, 1; @first mbarrier.arrive.shared::cluster.b64 _, [x];"
STORE = "@first cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [map, {0, 0, 0}], [smem];"
STORE += "cp.async.bulk.commit_group;"
STORED = "cp.async.bulk.wait_group.read 0;"
LANES = np.arange(32)
GROUP, MEMBER = LANES >> 2, LANES % 4


def wait(parity):
    return f"{{ A: mbarrier.try_wait.parity.shared.b64 p, [gate], {parity}; @!p bra A; }}"


def load(corner="0, 0, 0", size=1024, space="cta"):
    return (
        f"@first mbarrier.arrive.expect_tx.shared.b64 _, [gate], {size};"
        f"@first cp.async.bulk.tensor.3d.shared::{space}.global.mbarrier::complete_tx::bytes"
        f" [smem], [map, {{{corner}}}], [gate];"
    )


def either(condition, then, otherwise):
    return f"{{ @{condition} bra A; {otherwise} bra B; A: {then} B: }}"


def run(body, registers=None, span=128, start=START):
    """On a cluster of two blocks of 64 threads, with a 20 x 72 tensor that counts from 1.

    Gives the first block's %r0 to %r3 as (thread, 16-bit half).
    """
    data, tensor = np.zeros((2, 64, 16), "u2"), np.arange(1, 1441, dtype="u2")
    data[:] = np.arange(1024).reshape(64, 16) if registers is None else registers
    ranges = [(x.ctypes.data, x.ctypes.data + x.nbytes) for x in (tensor, data)]
    tensor_map = TensorMap(ranges[0][0], (72, 20, 1), (144, 144), (span // 2, 1024 // span), span)
    program = Program(KERNEL.replace("START", start).replace("BODY", body))
    program.launch(2, 64, 2, 2056, [tensor_map, ranges[1][0]], [], ranges, limit=5000)
    return data[0, :, :8]


@pytest.mark.parametrize("trans", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix(count, trans):
    """Lane 8 * j + r points at row r of matrix j. The other lanes' addresses do not matter."""
    registers = ", ".join(f"%r{j}" for j in range(count))
    body = f"{WRITE} {WARP} and.b32 x, t, 31; setp.ge.u32 p, x, {8 * count}; @p mov.b32 row, 1;"
    found = run(
        f"{body} ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 {{{registers}}}, [row];"
    )
    for warp, j, half in np.ndindex(2, count, 2):
        row, col = (2 * MEMBER + half, GROUP) if trans else (GROUP, 2 * MEMBER + half)
        expected = 16 * (32 * warp + 8 * j + row) + col
        np.testing.assert_array_equal(found[32 * warp + LANES, 2 * j + half], expected)


@pytest.mark.parametrize("trans", ["", ".trans"])
def test_stmatrix_undoes_ldmatrix(trans):
    shape = f"matrix.sync.aligned.m8n8.x4{trans}.shared.b16"
    found = run(f"st{shape} [row], {FOUR}; {WARP} ld{shape} {FOUR}, [row];")
    np.testing.assert_array_equal(found, np.arange(1024).reshape(64, 16)[:, :8])


def test_rows_that_nothing_wrote_are_nan_in_a_matrix():
    found = torch.from_numpy(run("@!second " + WRITE + WARP + MATRIX).view("i2"))
    for dtype in (torch.float16, torch.bfloat16):
        assert found.view(dtype).isnan().tolist() == [[False] * 8] * 32 + [[True] * 8] * 32


@pytest.mark.parametrize(("kind", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_mma(kind, dtype):
    a, b = (np.random.default_rng(0).integers(-9, 9, (2, 16, x)) for x in (16, 8))
    own = [a[:, GROUP + 8 * (i // 2 % 2), 2 * MEMBER + i % 2 + 8 * (i // 4)] for i in range(8)]
    own += [b[:, 2 * MEMBER + i % 2 + 8 * (i // 2), GROUP] for i in range(4)]
    registers = torch.tensor(np.stack(own + own[:4], axis=2)).to(dtype).view(torch.int16)
    found = run(
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {FOUR}, {FOUR}, {{%r4, %r5}},"
        " {0.0, 100.0, 200.0, 300.0};",
        registers.reshape(64, 16).numpy(),
    )
    sums = [(a @ b)[:, GROUP + 8 * (i // 2), 2 * MEMBER + i % 2] + 100 * i for i in range(4)]
    np.testing.assert_array_equal(found.view("f4"), np.stack(sums, axis=2).reshape(64, 4))


@pytest.mark.parametrize("space", ["cta", "cluster"])
@pytest.mark.parametrize(("span", "rows_alike"), [(32, 4), (64, 2), (128, 1)])
def test_a_box_is_swizzled_and_filled_with_zeros(span, rows_alike, space):
    padded, units = np.zeros((50, 130), "u2"), span // 16
    padded[:20, :72] = np.arange(1, 1441).reshape(20, 72)
    found = run(load("64, 14, 0", space=space) + wait(0) + READ, span=span).reshape(-1, units, 8)
    for row, unit in np.ndindex(found.shape[:2]):
        expected = padded[14 + row, 64 + 8 * unit :][:8]
        np.testing.assert_array_equal(found[row, unit ^ row // rows_alike % units], expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (WRITE + WARP + READ_LANE + WARP + WRITE, 16),
        (WRITE + either("second", BAR, BAR) + READ_WARP, 512),
        (either("second", WRITE + "bar.arrive 3, 64;", "bar.sync 3, 64;" + READ_WARP), 512),
        (either("second", wait(0) + READ_WARP, WRITE + WARP + ARRIVE), 0),
        (either("far", wait(0), SIGNAL), 0),
        ("@first mbarrier.expect_tx.shared.b64 [gate], 1024;" + load(size=0) + wait(0) + READ, 1),
        (COPY + BAR + READ_WARP + BAR + COPY, 512),
        (load() + wait(0) + READ + BAR + load("8, 0, 0") + wait(1) + READ, 9),
        (WRITE + PROXY + BAR + STORE + STORED + BAR + WRITE + BAR + load() + wait(0) + READ, 0),
        ("bar.red.or.pred p, 1, 64, second; selp.b32 %r0, 5, 6, p;", 5),
    ],
)
def test_ordered_programs(body, expected):
    assert run(body)[0, 0] == expected


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (WRITE + WARP + READ_WARP, "race: read after"),
        (WRITE + MATRIX.replace("row", "smem"), "race: read after"),
        (WRITE + WARP + READ_LANE + WRITE, "race: write after another thread's read"),
        (WRITE + "selp.b32 x, 1, 2, second; bar.sync x, 32;" + READ_WARP, "race: read after"),
        (either("second", wait(0) + READ_WARP, WRITE + ARRIVE), "thread 33: race: read after"),
        (COPY + BAR + "xor.b32 row, row, 512;" + MATRIX + "xor.b32 row, row, 512;" + COPY, "race"),
        (COPY.partition("; ")[0] + ";" + BAR + MATRIX, "cp.async pending"),
        ("@first bra END;" + MATRIX, "deadlock"),
        ("bar.sync 1, 96;", "deadlock"),
        ("selp.b32 x, 64, 96, second; bar.sync 1, x;", "a barrier for 96 threads, and for 64"),
        (wait(0), "deadlock"),
        (load(size=1040) + wait(0), "deadlock"),
        (load() + MATRIX + wait(0), "read before the wait"),
        (load() + wait(0) + MATRIX + load() + wait(1), "write after another thread's read"),
        (load() + load() + wait(1), "write before the wait"),
        (load(), "exit while a copy"),
        (load("4, 0, 0") + wait(0), "multiple of 16 bytes"),
        (load().replace("[smem]", "[smem+64]"), "misaligned shared"),
        (ARRIVE * 3 + wait(0), "two phases earlier"),
        (ARRIVE.replace("@first", ""), "more arrivals"),
        (ARRIVE.replace("gate", "smem"), "not initialised"),
        ("@first st.shared.b32 [gate], 0;", "of an mbarrier"),
        (either("far", "", SIGNAL) + RELAXED, "may yet signal"),
        ("@far ret;" + SIGNAL, "may have exited"),
        (WRITE + BAR + STORE + STORED, "no fence.proxy.async"),
        (WRITE + PROXY + STORE + STORED, "race: read after"),
        (WRITE + PROXY + BAR + STORE + BAR + WRITE, "read in flight"),
        (WRITE + PROXY + BAR + STORE + STORED + WRITE, "write after another thread's read"),
        (WRITE + PROXY + BAR + STORE, "exit with an asynchronous read"),
    ],
)
def test_faults(body, problem):
    with pytest.raises(Fault, match=problem):
        run(body)


@pytest.mark.parametrize("start", ["", RELAXED])
def test_an_mbarrier_must_be_published(start):
    with pytest.raises(Fault, match="may not be initialised"):
        run(wait(1), start=start)
