"""Hopper's persistent GEMM: out = alpha * A @ B + bias + beta * C, for shapes with many tiles.

One block an SM stays for the whole launch. Its warps have roles:

    consumers   one to three warpgroups multiply and store. Cooperative ones share each tile. In
                ping-pong each has a tile of its own, and one stores while the other multiplies.
    loader      one warp keeps the ring of operand tiles full, running ahead across tiles.
    scheduler   one warp of the cluster's first block turns work indices into jobs.

`ring` and `scheduler` say who signals which barrier. The tiles of the last wave, or all, may be
cut along K; `partials` sums those. Every role that touches global memory first waits for the
previous kernel (PDL).
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, GridConstant, Int32, Int64
from cutlass.experimental.cuda import TensorMap

from ..common import output, partials, ptx
from . import ring, scheduler, swapped_store, tile_store
from .scheduler import Job


@cute.kernel
def kernel(
    d: GridConstant[TensorMap],
    d_edge: GridConstant[TensorMap],
    a: GridConstant[TensorMap],
    b: GridConstant[TensorMap],
    args: Any,
    g: Constexpr,
) -> None:
    ptx.keep(d, d_edge, *args)
    run(g, (a, b), (d, d_edge), args, (swapped_store if g.config.swap_ab else tile_store).EPILOGUE)


@cute.jit
def run(g: Constexpr, operands: Any, targets: Any, args: Any, epilogue: Constexpr) -> None:
    """`targets` are the tensor maps that the `Epilogue` stores through."""
    warp = ptx.warp_index()
    loader = 4 * g.consumers
    first = scheduler.no_job()
    if warp == loader:
        ring.initialise(g, operands)
        scheduler.initialise(g)
        cute.arch.mbarrier_init_fence()
    elif warp == loader + 1:
        first = scheduler.first_job(g, args)
    ring.synchronise(g)

    if warp >= loader:
        if cutlass.const_expr(g.registers is not None):
            cute.arch.setmaxregister_decrease(g.registers[1])
        if warp == loader:
            load(g, operands, args)
        elif (warp == loader + 1) & (cute.arch.block_idx_in_cluster() == 0):
            scheduler.run(g, args, first)
    else:
        if cutlass.const_expr(g.registers is not None):
            cute.arch.setmaxregister_increase(g.registers[0])
        if warp == 0:
            ring.prefetch(g, operands, args, scheduler.peek(g, Int32(0)).slab)
        consume(g, targets, args, epilogue, warp)


@cute.jit
def load(g: Constexpr, operands: Any, args: Any) -> None:
    count = Int32(0)
    slab = scheduler.receive(g, count).slab
    while slab.steps > 0:
        ring.load(g, operands, args, slab, Int32(0))
        count += 1
        slab = scheduler.receive(g, count).slab
    ring.drain(g, slab.position)


@cute.jit
def consume(g: Constexpr, targets: Any, args: Any, epilogue: Constexpr, warp: Int32) -> None:
    first_place, load_bias, prefetch_c, arrive, store = epilogue
    team, in_team = warp // (4 * g.team), warp % (4 * g.team)
    count = team
    job = scheduler.receive(g, count)
    cute.arch.griddepcontrol_wait()
    scales = output.load_scales(args)
    while job.slab.steps > 0:
        slab = job.slab
        bias = load_bias(g, args, slab)
        batch = slab.batch + job.part * args.part_batches
        at = first_place(batch, slab.a_row + 16 * in_team, slab.b_row)
        prefetch_c(g, args, scales.beta, at)
        if cutlass.const_expr(g.config.pingpong):
            # Job `count` follows job `count - 1` through the ring; job 0 passes at once.
            cute.arch.mbarrier_wait(scheduler.turn(g, team), (count - 1) >> 1 & 1)
            acc = ring.multiply(g, Int32(0), slab, scheduler.turn(g, 1 - team))
        else:
            acc = ring.multiply(g, in_team // 4, slab)

        finished = Boolean(True)
        if (job.slot != scheduler.WHOLE) & (args.counters != 0):
            finished = sum_parts(g, args, arrive, job, acc, in_team)
        if finished:
            store(g, targets, args, scales, acc, bias, at)
        count += scheduler.teams(g)
        job = scheduler.receive(g, count)
    cute.arch.cp_async_bulk_wait_group(0, read=True)


@cute.jit
def sum_parts(
    g: Constexpr, args: Any, arrive: Constexpr, job: Job, acc: cute.Tensor, in_team: Int32
) -> Boolean:
    """Deposit this warp's part of a split tile. If it was the last, `acc` becomes the sum."""
    tile_bytes = 4 * g.a.rows * g.b.rows
    offset = Int64(128 * g.accumulators * in_team + 16 * cute.arch.lane_idx())
    mine = partials.copy_address(args, job.slot, job.part, args.parts, tile_bytes) + offset
    if args.atomic != 0:
        for i in cutlass.range_constexpr(0, g.accumulators, 4):
            partials.add(mine + 128 * i, [acc[i + j] for j in range(4)])
    else:
        for i in cutlass.range_constexpr(0, g.accumulators, 4):
            partials.write(mine + 128 * i, [acc[i + j] for j in range(4)])
    last = arrive(args, job.slot * 4 * g.team + in_team, args.parts)
    if last:
        acc.fill(0.0)
        for part in cutlass.range(partials.copies(args, args.parts), unroll=1):
            start = partials.copy_address(args, job.slot, part, args.parts, tile_bytes) + offset
            for i in cutlass.range_constexpr(0, g.accumulators, 4):
                four = partials.read(start + 128 * i)
                for j in cutlass.range_constexpr(4):
                    acc[i + j] += four[j]
    return last
