"""Attention of one new token a sequence, from the result of the Q, K and V GEMM:

    q, k, v = the token's heads, normed, clipped and rotated        keys[slot], values[slot] = k, v
    out = softmax(softcap(scale * q @ keys.T) + mask, beside the sinks) @ values

A cluster takes one KV head of one sequence, or one part of its keys. Each block prepares the heads
for itself, and the warps of all blocks take turns at the tiles of keys. Their terms are summed in
a fixed order: a block's in its shared memory, and then the blocks' in that of the block which owns
the query. The owner adds the new token and the sink, so no block waits for the cache's new slot.

The cluster's barrier says that all blocks have started. The block's says that the heads are ready,
and then that the warps' terms are. An owner's mbarrier counts the bytes of the blocks' terms.
"""

import math
from collections.abc import Iterator

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from quack_aot.core.attention import TERM_UNIT, TILE_KEYS
from quack_aot.core.rows import UNIT

from ...spaces.attention import AttentionArgs, AttentionGeometry
from ..common import floats, ptx
from ..common.flow import least, loop, select, when
from ..common.target import rank_in_cluster, start_next, wait_for_previous
from . import attention_heads as heads
from .attention_job import (
    Job,
    Span,
    bias_of,
    is_visible,
    load_length,
    load_mask,
    own_job,
    scores_of,
    span_of,
)
from .attention_terms import (
    Term,
    merged,
    partial_at,
    read_terms,
    send_term,
    write_result,
    write_term,
)
from .attention_tiles import Walk
from .elements import clamp, load_element, unpacked, whole


@cute.kernel
def kernel(args: AttentionArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    attend(g, args)


def attend(g: AttentionGeometry, args: AttentionArgs) -> None:
    job = own_job(args, g.tile.warps)
    owned, _ = ptx.divide(
        job.queries + args.cluster - 1 - rank_in_cluster(), args.cluster, args.per_cluster
    )
    expect_terms(g, args, owned)
    cute.arch.cluster_arrive_relaxed()
    heads.prefetch_small_inputs(g, args, job)
    prefetch_cache(args, job)
    cute.arch.cluster_wait()
    wait_for_previous()
    start_next()

    length = load_length(args)
    heads.prepare_heads(g, args, job)
    span = span_of(args, length)
    walk = Walk(g, args, job, span)
    cute.arch.sync_threads()
    heads.append_to_cache(g, args, job, span)
    for own in heads.team_turns(g, owned):
        term, column = token_and_sink(g, args, job, span, query_of(args, own)), heads.own_column(g)
        with when(own < owned):
            write_term("shared", inbox(g, args, own), g.tile.head_dim, column, term)
    walk.run()
    walk.write_terms(term_place(g, ptx.warp_index()), g.tile.warps * g.tile.term_pitch)
    cute.arch.sync_threads()

    send_terms(g, args, job)
    for own, column in term_units(g, owned):
        finish(g, args, job, own, column)


def prefetch_cache(args: AttentionArgs, job: Job) -> None:
    """The newest keys and values. A length on the device cannot be read yet."""
    end = clamp(whole(args.position), 0, args.capacity)
    end = select(args.length_bytes == 0, end, args.prefetch_steps)
    count, pitch = least(end, args.prefetch_steps), 2 * args.head_dim
    with when(cute.arch.lane_idx() == 0):
        for done in loop(TILE_KEYS * job.first_tile, count, TILE_KEYS * job.tile_step):
            keys = least(count - done, TILE_KEYS)
            for base in job.keys, job.values:
                ptx.prefetch(ptx.offset(base, end - done - keys, pitch), keys * pitch)


def term_place(g: AttentionGeometry, number: Int32) -> Int32:
    """The warps' terms lie as [query][warp], and the inboxes after them."""
    return ptx.shared_base() + g.tile.terms_start + number * g.tile.term_pitch


def inbox(g: AttentionGeometry, args: AttentionArgs, own: Int32) -> Int32:
    """An owned query's terms: the new token's with the sink's, and then each block's."""
    return term_place(g, args.queries * g.tile.warps + own * (args.cluster + 1))


def barrier(g: AttentionGeometry) -> Int32:
    return ptx.shared_base() + g.tile.barrier_start


def query_of(args: AttentionArgs, own: Int32) -> Int32:
    return own * args.cluster + rank_in_cluster()


def expect_terms(g: AttentionGeometry, args: AttentionArgs, owned: Int32) -> None:
    is_first = (cute.arch.thread_idx()[0] == 0) & (args.cluster > 1)
    with when(is_first):
        cute.arch.mbarrier_init(ptx.shared(barrier(g)), 1)
    cute.arch.sync_warp()  # to racecheck, the whole warp initialises a barrier
    with when(is_first):
        size_bytes = owned * args.cluster * (4 * g.tile.head_dim + 8)
        cute.arch.mbarrier_arrive_and_expect_tx(ptx.shared(barrier(g)), size_bytes)
        cute.arch.mbarrier_init_fence()


def term_units(g: AttentionGeometry, count: Int32) -> Iterator[tuple[Int32, Int32]]:
    """This thread's shares of so many terms, each as the term's number and a column."""
    first, width = TERM_UNIT * cute.arch.thread_idx()[0], g.tile.head_dim
    for element in loop(first, count * width, TERM_UNIT * 32 * g.tile.warps):
        yield element >> width.bit_length() - 1, element & width - 1


def send_terms(g: AttentionGeometry, args: AttentionArgs, job: Job) -> None:
    """A block that is alone has no cluster to send through."""
    width, rank = g.tile.head_dim, rank_in_cluster()
    for query, column in term_units(g, job.queries):
        first = term_place(g, query * g.tile.warps)
        term = merged(read_terms("shared", first, width, column, g.tile.warps))
        own, owner = ptx.divide(query, args.cluster, args.per_cluster)
        address = inbox(g, args, own) + (1 + rank) * g.tile.term_pitch
        with when(args.cluster > 1):
            there, counter = (ptx.in_block(x, owner) for x in (address, barrier(g)))
            send_term(there, width, column, term, counter)
        with when(args.cluster == 1):
            write_term("shared", address, width, column, term)
    with when(args.cluster == 1):
        cute.arch.sync_threads()


def token_and_sink(
    g: AttentionGeometry, args: AttentionArgs, job: Job, span: Span, query: Int32
) -> Term:
    """Only the first part counts them."""
    query, counts = least(query, job.queries - 1), job.part == 0
    mask = load_mask(args, job, span.position)
    address = args.sinks + args.sinks_head * (job.first_head + query)
    sink = load_element(address, args.sinks_bytes)
    places = heads.FIRST_QUERY + query, heads.KEY, heads.VALUE
    q, k, v = (unpacked(g.dtype, heads.read_unit(g, x, heads.own_column(g))) for x in places)
    products = floats.fold([x * y for x, y in zip(q, k, strict=True)])
    bias = bias_of(g.dtype, args, job, span.position, mask)
    (score,) = scores_of(args, [heads.summed(products, heads.team_lanes(g))], [bias])
    seen, one = counts & is_visible(bias), Float32(1)
    token = Term(select(seen, score, -math.inf), one, [select(seen, x, 0) for x in v])
    logit = sink.number(g.dtype, address, args.sinks_bytes)
    logit = select(counts & (args.sinks_bytes != 0), logit, -math.inf)
    return merged([token, Term(logit, one, [Float32(0)] * UNIT)])


def finish(g: AttentionGeometry, args: AttentionArgs, job: Job, own: Int32, column: Int32) -> None:
    first, width = inbox(g, args, own), g.tile.head_dim
    row = job.batch * args.heads + job.first_head + query_of(args, own)
    terms = read_terms("shared", first, width, column, 1)
    with when(args.cluster > 1):
        cute.arch.mbarrier_wait(ptx.shared(barrier(g)), 0)
    terms += read_terms("shared", first + g.tile.term_pitch, width, column, args.cluster)
    term, inside = merged(terms), column < args.head_dim
    with when(inside & (args.partials == 0)):
        write_result(g.dtype, args, row, column, term)
    with when(inside & (args.partials != 0)):
        write_term("global", partial_at(args, row, job.part), args.head_dim, column, term)
