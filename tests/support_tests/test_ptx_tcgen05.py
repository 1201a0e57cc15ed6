"""The PTX interpreter's tensor memory and launch control, on small kernels."""

import numpy as np
import pytest
from support.ptx import Fault, Program

# A warp a block. Each lane fills 256 bytes of shared memory from global, and at the end stores %r0
# to %r3 over the first of them. A is at `smem`, and B 4096 bytes on, both K-major in rows of 32.
FILL = "ld.global.v4.b32 {0}, [mine+{1}]; st.shared.v4.b32 [x+{1}], {0};"
FOUR = "{%r0, %r1, %r2, %r3}"
KERNEL = f""".extern .shared .align 1024 .b8 smem[];
.visible .entry test(.param .u64 data)
{{
.reg .pred first, leader, p; .reg .b32 %r<4>, t, x, gate, slot, sums; .reg .b64 mine, low, high;
.reg .b128 answer;
mov.u32 t, %tid.x; mov.u32 x, %ctaid.x; setp.eq.u32 first, t, 0; mad.lo.s32 x, x, 32, t;
setp.eq.u32 leader, x, 0; ld.param.b64 mine, [data]; mad.wide.s32 mine, x, 256, mine;
mad.lo.s32 x, t, 256, smem; {"".join(FILL.format(FOUR, x) for x in range(0, 256, 16))}
add.s32 gate, smem, 8192; add.s32 slot, gate, 16; @first mbarrier.init.shared.b64 [gate], 1;
fence.proxy.async; barrier.cluster.arrive; barrier.cluster.wait;
BODY
st.global.v4.b32 [mine], {FOUR};
}}"""
BEFORE, AFTER = (f"tcgen05.fence::{x}_thread_sync;" for x in ("before", "after"))
CLUSTER = "barrier.cluster.arrive; barrier.cluster.wait;"
GET = "tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [slot], 32; bar.warp.sync -1;"
GET += "ld.shared.b32 sums, [slot];"
FREE = "tcgen05.dealloc.cta_group::2.sync.aligned.b32 sums, 32;"
END = BEFORE + CLUSTER + AFTER + FREE
A, B = (6 << 61 | 1 << 46 | 256 >> 4 << 32 | 1024 + x >> 4 for x in (0, 4096))
SHAPE = 256 >> 4 << 24 | 16 >> 3 << 17 | 1 << 4
MMA = f"@leader tcgen05.mma.cta_group::2.kind::f16 [sums], {A}, {B}, {SHAPE}, 0;"
COMMIT = "@leader tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster"
COMMIT += ".multicast::cluster.b64 [gate], 3;"
WAIT = "{ L: mbarrier.try_wait.parity.shared.b64 p, [gate], 0; @!p bra L; }"
SUMMED = GET + MMA + COMMIT + WAIT + AFTER
LOAD = f"tcgen05.ld.sync.aligned.16x256b.x1.b32 {FOUR}, [sums]; tcgen05.wait::ld.sync.aligned;"
ASK = "@first mbarrier.arrive.expect_tx.shared.b64 _, [gate], 16; @first clusterlaunchcontrol"
ASK += ".try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [slot], [gate];"
READ = "ld.shared.v2.b64 {low, high}, [slot]; mov.b128 answer, {low, high}; bar.warp.sync -1;"
BLOCK = "clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %r0, answer;"
VALUES = np.random.default_rng(0).integers(-9, 9, (8, 256, 16)).astype("f2")


def run(body, blocks=2, cluster=2):
    """Gives %r0 to %r3 as (block, lane, register)."""
    data = VALUES.copy()
    rows = data.reshape(8, 32, 2, 4, 2, 8)
    rows[:, :, 1] = rows[:, :, 1, :, ::-1]  # the swizzle swaps the halves of rows 4 to 7 of each 8
    memory = [(data.ctypes.data, data.ctypes.data + data.nbytes)]
    program = Program(KERNEL.replace("BODY", body))
    program.launch(blocks, 32, cluster, 8224, [data.ctypes.data], [], memory, limit=5000)
    return data.view("u4").reshape(8, 32, 64)[..., :4]


@pytest.mark.parametrize(("lane", "column"), [(0, 0), (16, 8)])
def test_a_pair_multiplies_its_own_rows_by_both_halves_of_b(lane, column):
    found = run(SUMMED + LOAD.replace("sums", f"sums+{lane << 16 | column}") + END).view("f4")
    product = VALUES[:2, :128].astype("f4") @ VALUES[:2, 128:136].reshape(16, 16).T
    for thread, i in np.ndindex(32, 4):
        expected = product[:, lane + thread // 4 + i // 2 * 8, column + thread % 4 * 2 + i % 2]
        np.testing.assert_array_equal(found[:2, thread, i], expected)


def test_a_cancelled_cluster_never_starts():
    found = run(ASK + WAIT + READ + BLOCK, blocks=4, cluster=1)
    assert sorted(found[:2, 0, 0]) == [2, 3]
    np.testing.assert_array_equal(found[2:4], run("ret;")[2:4])


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (GET + MMA + COMMIT + AFTER + LOAD, "load before an MMA"),
        (GET + MMA + COMMIT + WAIT + LOAD, "load before an MMA"),
        (GET + COMMIT + MMA + WAIT + AFTER + LOAD, "load before an MMA"),
        (GET + MMA + CLUSTER + "@first st.shared.b32 [smem], 0;", "write before an MMA"),
        (GET + MMA + END, "dealloc before an MMA"),
        (SUMMED + LOAD + CLUSTER + AFTER + MMA, "MMA before a load"),
        (SUMMED + LOAD + BEFORE + CLUSTER + MMA, "MMA before a load"),
        (SUMMED + LOAD + BEFORE + AFTER + FREE, "dealloc before a load"),
        (SUMMED + LOAD.replace("sums", f"sums+{32 << 16}"), "cannot reach"),
        (SUMMED + LOAD + END + LOAD, "not allocated"),
        (GET + "@first st.shared.b32 [smem], 0;" + CLUSTER + MMA, "no fence.proxy.async"),
        (GET + MMA.replace("leader", "first"), "two threads issue"),
        (GET + MMA.replace(str(A), str(A ^ 1 << 46)), "fixed bits"),
        (GET + FREE.replace("::2", "::1"), "cta_group unlike"),
        (GET + FREE + FREE, "no alloc gave"),
        (GET, "exit with tensor memory"),
        (GET.replace("32;", "48;"), "may not allocate"),
        ("tcgen05.relinquish_alloc_permit.cta_group::2.sync.aligned;" + GET, "may not allocate"),
        ("mov.u32 x, %ctaid.x; setp.eq.u32 p, x, 1; @p ret;" + GET, "deadlock"),
        (ASK + WAIT + READ + BLOCK, "block of a refusal"),
        (ASK + WAIT + READ + "fence.proxy.async;" + ASK, "after a refusal"),
        (ASK + READ, "read before the wait"),
        (ASK, "may yet signal"),
    ],
)
def test_faults(body, problem):
    with pytest.raises(Fault, match=problem):
        run(body)


def test_an_answer_needs_a_proxy_fence_after_the_last_was_read():
    with pytest.raises(Fault, match=r"no fence\.proxy\.async"):
        run(ASK + WAIT + READ + ASK, blocks=4, cluster=1)
