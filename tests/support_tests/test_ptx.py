"""The PTX interpreter: that each of its checks fires, and what instructions compute."""

import numpy as np
import pytest
import torch
from support.ptx import Fault, Program, Unsupported, machine

# %r0 is the thread, %r1 the block, %r2 the thread's word of shared memory, %r3 its neighbour's, and
# %rd0 its word of the output, which gets %r9 at the end. %p0 holds in thread 0, %p1 in block 0.
KERNEL = """.extern .shared .align 1024 .b8 smem[];
.visible .entry test(.param .u64 out, .param .u32 number, .param .f32 real)
{
.reg .pred %p<4>; .reg .b32 %r<10>; .reg .b64 %rd<3>;
mov.u32 %r0, %tid.x; mov.u32 %r1, %ctaid.x; setp.eq.u32 %p0, %r0, 0; setp.eq.u32 %p1, %r1, 0;
mov.b32 %r2, smem; mad.lo.s32 %r2, %r0, 4, %r2; xor.b32 %r3, %r2, 4;
ld.param.b64 %rd1, [out]; mad.lo.s32 %r4, %r1, 64, %r0; mad.wide.s32 %rd0, %r4, 4, %rd1;
WAIT
BODY
END: st.global.b32 [%rd0], %r9;
ret;
}"""
WRITE, READ = "st.shared.b32 [%r2], %r0;", "ld.shared.b32 %r9, [%r2];"
WRITE_OTHER, READ_OTHER = "st.shared.b32 [%r3], %r0;", "ld.shared.b32 %r9, [%r3];"
COPY, LAND = "cp.async.ca.shared.global [%r2], [%rd0], 4;", "cp.async.wait_all;"
COMMIT, BAR = "cp.async.commit_group;", "bar.sync 0;"
ARRIVE, WAIT = "barrier.cluster.arrive;", "barrier.cluster.wait;"
SYNC, RELAXED = ARRIVE + WAIT, "barrier.cluster.arrive.relaxed;" + WAIT
FENCE = "fence.release.sync_restrict::shared::cta.cluster;"
MAP = "xor.b32 %r4, %r1, 1; mapa.shared::cluster.u32 %r5, %r2, %r4;"
READ_FAR = MAP + "ld.shared::cluster.b32 %r9, [%r5];"
THREADS = np.arange(128) % 64


@pytest.fixture(params=["", "fence.proxy.async;"], ids=["plain", "roles"])
def wait(request):
    """The fence alone gives the kernel the bookkeeping of warps with roles."""
    return "griddepcontrol.wait;" + request.param


def run(body, wait="griddepcontrol.wait;", cluster=2):
    """On two blocks of 64 threads. Their 128 words are writable, and the next 4 readable."""
    memory = torch.arange(1000, 1256, dtype=torch.int32)
    start = memory.data_ptr()
    ranges = {"writable": [(start, start + 512)], "readable": [(start + 512, start + 528)]}
    program = Program(KERNEL.replace("WAIT", wait).replace("BODY", body))
    try:
        program.launch(2, 64, cluster, 256, [start, -5, 1.5], **ranges, limit=5000)
    finally:
        assert memory[128:].tolist() == list(range(1128, 1256))
    return memory[:128].numpy().view("u4")


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("ld.global.b32 %r9, [%rd0+20];", "outside the readable"),
        ("ld.global.b32 %r9, [%rd0+-4];", "outside the readable"),
        ("ld.global.b32 %r9, [%rd2];", "misaligned global"),
        ("st.global.b32 [%rd0+4], %r0;", "outside the writable"),
        ("red.global.add.f32 [%rd0+4], %r0;", "outside the writable"),
        ("ld.global.v2.b32 {%r8, %r9}, [%rd0];", "misaligned global"),
        ("st.shared.b32 [%r2+4], %r0;", "shared access out of range"),
        ("st.shared.b32 [%r2+-4], %r0;", "shared access out of range"),
        ("@%p0 st.shared.v2.b32 [%r3], {%r0, %r0};", "misaligned shared"),
        (READ, "nothing wrote"),
        (COPY + READ, "read with a cp.async pending"),
        (COPY + WRITE, "write with a cp.async pending"),
        (COPY + "@%p0 " + LAND + READ, "thread 1: read with a cp.async pending"),
        (COPY + "cp.async.wait_group 0;" + READ, "read with a cp.async pending"),
        (COPY + COMMIT + "cp.async.wait_group 1;" + READ, "read with a cp.async pending"),
        ("@%p0 cp.async.ca.shared.global [%r2], [%rd1+528], 8, 1;", "outside the readable"),
        ("@%p0 cp.async.ca.shared.global [%r2], [%rd1], 8, 9;", "source size over"),
        (COPY, "exit with a cp.async pending"),
        (COPY + BAR + LAND + READ_OTHER, "race: read after"),
        (WRITE + READ_OTHER, "race: read after"),
        (WRITE + WRITE_OTHER, "race: write after another thread's write"),
        (WRITE + BAR + READ_OTHER + WRITE, "race: write after another thread's read"),
        (WRITE + BAR + READ_OTHER + READ + WRITE, "race: write after another thread's read"),
        (WRITE + BAR + "ld.shared.b32 %r9, [smem]; @%p0 " + WRITE, "race: write after"),
        ("st.shared.b32 [smem], %r0;", "two threads write at once"),
        (SYNC + WRITE + BAR + READ_FAR + SYNC, "race: read after"),
        (ARRIVE + WRITE + WAIT + READ_FAR + SYNC, "race: read after"),
        (WRITE + RELAXED + READ_FAR + SYNC, "race: read after"),
        (FENCE + WRITE + RELAXED + READ_FAR + SYNC, "race: read after"),
        (WRITE + SYNC + READ_FAR + BAR + WRITE + SYNC, "race: write after"),
        (WRITE + SYNC + READ_FAR, "exit while another block"),
        (WRITE + SYNC + ARRIVE + READ_FAR + WAIT, "exit while another block"),
        (WRITE + SYNC + "@%p1 ret;" + READ_FAR, "may have exited"),
        (MAP + "st.shared::cluster.b32 [%r5], 0;" + SYNC, "may not have started"),
        (WRITE + SYNC + READ_FAR.replace("%r1, 1", "%r1, 2"), "rank outside the cluster"),
        (WRITE + SYNC + MAP + "ld.shared.b32 %r9, [%r5];", "out of range"),
        ("@%p0 bra END; shfl.sync.bfly.b32 %r9, %r0, 1, 31, -1;", "deadlock"),
        ("shfl.sync.bfly.b32 %r9, %r0, 1, 31, 0xffff;", "thread 16: shfl.sync by a lane outside"),
        ("@%p0 bra END;" + BAR, "deadlock"),
        (f"@%p0 bra A; {BAR} bra END; A: {BAR}", "deadlock"),
        ("@%p1 bra END;" + SYNC, "deadlock"),
        (WAIT, "deadlock"),
        (ARRIVE + ARRIVE, "second arrival"),
        ("A: @%p0 bra A;", "endless loop"),
    ],
)
def test_faults(wait, body, problem):
    with pytest.raises(Fault, match=problem):
        run(body, wait)


@pytest.mark.parametrize("body", ["ld.global.b32 %r9, [%rd0];", "st.global.b32 [%rd0], 0;", COPY])
def test_every_thread_must_wait_for_the_previous_grid(body):
    with pytest.raises(Fault, match=r"line 9 .* block 1, thread 0: .* griddepcontrol"):
        run(body, wait="@%p1 griddepcontrol.wait; prefetch.global.L2 [%rd2];")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (WRITE + BAR + READ_OTHER + BAR + WRITE, THREADS ^ 1),
        (WRITE + BAR + READ_OTHER + BAR + READ + WRITE, THREADS),
        (WRITE + SYNC + READ_OTHER, THREADS ^ 1),
        ("st.shared.b32 [%r2], %r1;" + FENCE + RELAXED + READ_FAR + RELAXED, np.repeat([1, 0], 64)),
        (WRITE + BAR + "@%p0 " + FENCE + RELAXED + READ_FAR + RELAXED, THREADS),
        (COPY + LAND + BAR + READ_OTHER, 1000 + (np.arange(128) ^ 1)),
        (COPY + COMMIT + COMMIT + "cp.async.wait_group 1;" + READ, 1000 + np.arange(128)),
        (  # 1000 + i is 0x3E8 + i, of which a thread copies none, one, two or three bytes.
            "and.b32 %r5, %r0, 3; cp.async.ca.shared.global [%r2], [%rd0], 4, %r5;" + LAND + READ,
            (1000 + np.arange(128)) % 256 ** (THREADS % 4),
        ),
        (WRITE + "cp.async.ca.shared.global [%r2], [%rd2], 4, 0;" + LAND + READ, 0),
        ("atom.global.add.u32 %r9, [%rd1], 2;" + SYNC, 1000 + 2 * np.arange(128)),
        (
            f"st.global.b32 [%rd0], 0; {SYNC} red.global.add.f32 [%rd1], 0.5; {SYNC}"
            f"ld.global.b32 %r9, [%rd1]; {SYNC}",
            0x42800000,
        ),
        ("elect.sync _|%p2, -1; selp.b32 %r9, 1, 0, %p2;", THREADS % 32 == 0),
        (
            "st.shared.b32 [%r2], %r1; cvt.u64.u32 %rd2, %r2; cvta.shared.u64 %rd2, %rd2;"
            f"xor.b32 %r4, %r1, 1; mapa.u64 %rd2, %rd2, %r4; {SYNC} ld.b32 %r9, [%rd2]; {SYNC}",
            np.repeat([1, 0], 64),
        ),
        ("ld.global.v4.b32 {%r6, %r7, %r9, %r8}, [%rd1+512];", 1130),
        ("st.global.b32 [%rd0], 0x8000; ld.global.s16 %r9, [%rd0];", 0xFFFF8000),
        ("st.global.b32 [%rd0], -1; ld.global.u16 %r9, [%rd0];", 0xFFFF),
        (f"red.global.add.u32 [%rd1], 2; {SYNC} ld.global.b32 %r9, [%rd1]; {SYNC}", 1256),
        ("shfl.sync.bfly.b32 %r9, %r0, 4, 31, -1;", THREADS ^ 4),
        ("shfl.sync.down.b32 %r9, %r0, 1, 31, -1;", THREADS + (THREADS % 32 < 31)),
        ("shfl.sync.up.b32 %r9, %r0, 1, 0x1800, -1;", THREADS - (THREADS % 8 > 0)),
        ("not.b32 %r4, %r0; shfl.sync.idx.b32 %r9, %r0, %r4, 0x181f, -1;", THREADS ^ 7),
        ("@%p0 mov.b32 %r9, 1;", np.where(THREADS == 0, 1, 0xFFADFFAD)),
        ("mov.b32 %r9, 1; { .reg .b32 %r9; mov.b32 %r9, 2; }", 1),
        (
            "mov.b32 %r9, 0; A: add.s32 %r9, %r9, 1; setp.le.s32 %p2, %r9, %r0; @%p2 bra A;",
            THREADS + 1,
        ),
        (  # Thread 0 comes to the shuffle late, from further down.
            "@%p0 bra B; A: shfl.sync.idx.b32 %r9, %r0, 0, 31, -1; bra END;"
            "B: mov.b32 %r0, 7; bra A;",
            np.where(THREADS < 32, 7, 32),
        ),
    ],
)
def test_programs(wait, body, expected):
    np.testing.assert_array_equal(run(body, wait), expected)


def test_only_a_kernel_from_before_hopper_need_not_wait():
    def launch(target):
        text = KERNEL.replace("WAIT", "").replace("BODY", "mov.b32 %r9, 7;")
        start = memory.data_ptr()
        Program(f".target {target}\n{text}").launch(
            1, 64, 1, 0, [start, 0, 0], [], [(start, start + 256)]
        )

    memory = torch.zeros(64, dtype=torch.int32)
    launch("sm_80")
    assert set(memory.tolist()) == {7}
    with pytest.raises(Fault, match="griddepcontrol"):
        launch("sm_120a")


def test_a_grid_runs_in_batches(monkeypatch):
    monkeypatch.setattr(machine, "BATCH_THREADS", 64)
    np.testing.assert_array_equal(run("mov.b32 %r9, %r1;", cluster=1), np.repeat([0, 1], 64))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("ld.param.b32 %r9, [number]", -5),
        ("ld.param.b32 %r9, [real]", 0x3FC00000),
        ("div.s32 %r9, -7, 2", -3),
        ("rem.s32 %r9, -7, 2", -1),
        ("shr.s32 %r9, -8, 100", -1),
        ("shr.u32 %r9, -8, 32", 0),
        ("shl.b32 %r9, 1, -1", 0),
        ("mul.hi.s32 %r9, -2, 3", -1),
        ("mul.hi.u32 %r9, -2, 3", 2),
        ("mul.hi.u64 %rd2, -1, 5; cvt.u32.u64 %r9, %rd2", 4),
        ("mad.wide.s32 %rd2, -2, 3, 1; mov.b64 {_, %r9}, %rd2", -1),
        ("cvt.s64.s32 %rd2, -2; mov.b64 {%r8, %r9}, %rd2", -1),
        ("mov.b64 %rd2, {1, 2}; shr.u64 %rd2, %rd2, 31; cvt.u32.u64 %r9, %rd2", 4),
        ("shf.r.wrap.b32 %r9, 0x11223344, 0x55667788, 40", 0x88112233),
        ("shf.l.clamp.b32 %r9, 0x11223344, 0x55667788, 40", 0x11223344),
        ("bfe.s32 %r9, 0xA50, 8, 4", -6),
        ("bfi.b32 %r9, 0xF5, 0xAAA, 4, 4", 0xA5A),
        ("clz.b32 %r9, 256", 23),
        ("lop3.b32 %r9, 0xF0, 0xCC, 0xAA, 0x1A", 0x1A),
        ("prmt.b32 %r9, 0x11223344, 0x55667788, 0xC403", 0xFF884411),
        ("setp.lt.u32 %p2, -1, 0; selp.b32 %r9, 1, 2, %p2", 2),
        ("setp.ne.f32 %p2, 0f7FC00000, 1.0; selp.b32 %r9, 1, 2, %p2", 2),
        ("setp.neu.f32 %p2, 0f7FC00000, 1.0; selp.b32 %r9, 1, 2, %p2", 1),
        ("fma.rn.f32 %r9, 0f3F800001, 0f3F800001, 0fBF800002", 0x28800000),
        ("max.f32 %r9, 0f7F800001, 1.0", 0x3F800000),
        ("max.NaN.f32 %r9, 0f7FC00000, 1.0", 0x7FFFFFFF),
        ("max.f32 %r9, 0f00000000, 0f80000000", 0),
        ("min.f32 %r9, 0f80000000, 0f00000000", 0x80000000),
        ("ex2.approx.f32 %r9, -127.0", 0x00400000),
        ("ex2.approx.ftz.f32 %r9, -127.0", 0),
        ("lg2.approx.ftz.f32 %r9, 0f00400000", 0xFF800000),
        ("rsqrt.approx.f32 %r9, 4.0", 0x3F000000),
        ("cvt.rzi.s32.f32 %r9, 3.0e10", 0x7FFFFFFF),
        ("cvt.rn.bf16x2.f32 %r9, 0f3F808000, 0f3F818000", 0x3F803F82),
        ("cvt.rn.bf16x2.f32 %r9, 0fFFFFFFFF, 0f7F7FFFFF", 0x7FFF7F80),
        ("cvt.rn.f16x2.f32 %r9, 65520.0, 1.0", 0x7C003C00),
        (".reg .b16 a, b; mov.b32 {a, b}, 0x3C004000; cvt.f32.f16 %r9, b", 0x3F800000),
        (".reg .b16 a, b; mov.b32 {a, b}, 0x3C004000; cvt.f32.bf16 %r9, a", 0x40000000),
    ],
)
def test_arithmetic(body, expected):
    assert set(run(body + ";")) == {expected % 2**32}


@pytest.mark.parametrize(
    "body", ["trap;", "add.rz.f32 %r9, %r0, %r0;", "mov.u32 %r9, %clock;", "bar.warp.sync 1;"]
)
def test_unknown_instructions_are_refused_even_if_never_reached(body):
    with pytest.raises(Unsupported, match="line 9"):
        run("bra END;" + body)
