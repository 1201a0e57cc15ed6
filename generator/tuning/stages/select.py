"""Select: fit the cost model, choose the kernels to ship and write the table. It needs no GPU.

It first writes down all that each op's part depends on, as a `Provenance`. `rebuild` then makes
that part from the record alone, which is why `select --check` can do the same later.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from quack_aot.core.archs import ARCHS, DEFAULT_ARCH, STAND_INS
from quack_aot.core.errors import QuackError
from quack_aot.core.gpu import Gpu
from quack_aot.core.progress import console, track
from quack_aot.packs.table import Provenance, Table

from ...spaces.ops import OPS, TunableOp, named_ops, op_of
from ...spaces.ops.variants import relatives, twin_variants
from ..runner.folders import Folders
from ..runner.timings import Measurement, current, faults, latest_cubins
from .fit import Fitted
from .kernel_set import UNTIMED_PROBLEMS, add_variant, cap_of, is_opt_in
from .prune import by_variant
from .regret import comparison_lines, mean_regret
from .sources import Sources, choose_teacher, for_fitting, for_scoring, measurements_of
from .space import legal_kernels
from .speedups import speedups_of

MIN_MEASURED = 0.005
"""A kernel must have run in this share of its variant's measurements, or its price is a guess."""
UNTIMED_KERNELS = 5
"""For each dtype of a variant that neither the card nor its teacher has timed."""


def select(
    folders: Folders,
    gpu: Gpu,
    max_kernels: int | None = None,
    shared: bool = False,
    op_names: Sequence[str] = (),
    estimate: bool = False,
    baked: bool = False,
    seeds: Sequence[int] = (0,),
    speedups: bool = True,
    offered: Collection[str] = (),
) -> Table:
    """`quack-aot select --help` describes the arguments. Other ops keep what the old table has.

    With `shared` or `baked`, the kernels that are `offered` may be chosen too.
    """
    ops, old = named_ops(op_names, gpu.arch), folders.table(gpu) or Table(gpu, {})
    if not ((is_timed := folders.timings(gpu).exists()) or estimate):
        remedy = "run `quack-aot measure`, or pass --estimate"
        raise QuackError(f"{folders.timings(gpu).folder} has no timings: {remedy}")
    if shared and not pool_of(folders, gpu, shared, baked):
        raise QuackError(f"no other table in {folders.tables} has a kernel that was timed")
    for card in folders.gpus():
        folders.timings(card).seal()

    table = without(old, list(ops.values()), gpu)
    table = replace(table, source="measured" if is_timed else "estimated")
    flags = Provenance(list(seeds), max_kernels, shared, baked, estimate)
    for name, op in ops.items():
        record = with_inputs(flags, folders, gpu, op, offered)
        table.provenance[name] = rebuild(table, folders, name, record)
        if held_out := for_scoring(sources_of(folders, gpu, op, record).own):
            scores = zip(
                [*(f"seed {x}" for x in seeds), "untrained"],
                table.provenance[name].regrets,
                strict=True,
            )
            listed = ", ".join(f"{fit} {regret:.3%}" for fit, regret in scores)
            console.print(f"{name}: regret on {len(held_out)} held-out measurements: {listed}")
            for line in comparison_lines({"new table": table, "old": old}, op, name, held_out):
                console.print(line)
    # `verify` has seen the cubins that ship, and a timing may be of an earlier one.
    table.verified.update(old.verified)
    if speedups:
        own = [x for x in folders.timings(gpu).read() if op_of(x.problem) in ops.values()]
        table.speedups.update(speedups_of(table, own))
    folders.save_table(table)
    contents = f"{len(table.kernels)} kernels and {len(table.pins)} pins"
    added = len(set(table.kernels) - set(old.kernels))
    console.print(f"{gpu.name}: {contents}; {added} of the kernels are new to it")
    return table


def without(old: Table, ops: list[TunableOp], gpu: Gpu) -> Table:
    """A new table, with what the old one chose for the other ops."""

    def others(entries: dict[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in entries.items() if op_of(name) not in ops}

    fields = "kernels", "pins", "splits", "networks", "speedups", "provenance"
    chosen: dict[str, Any] = {x: others(getattr(old, x)) for x in fields}
    return Table(gpu, estimated=[x for x in old.estimated if op_of(x) not in ops], **chosen)


def pool_of(folders: Folders, gpu: Gpu, shared: bool, baked: bool) -> set[str]:
    """With `shared` or `baked`, the kernels of the architecture's tables that may be chosen."""
    cards = (x for x in folders.gpus() if x.arch == gpu.arch and (baked or x.slug != gpu.slug))
    tables = filter(None, map(folders.table, cards)) if shared or baked else ()
    return {name for table in tables for name in table.kernels}


def lent_kernels(folders: Folders, gpu: Gpu) -> set[str]:
    """Those of the other tables. A card that never ran takes only what its stand-in has run."""
    others = [table for x in folders.gpus() if x.slug != gpu.slug and (table := folders.table(x))]
    source = ARCHS[gpu.arch].source
    stand_ins = [
        x for x in others if x.gpu.arch in STAND_INS and ARCHS[x.gpu.arch].source == source
    ]
    takes_any = folders.timings(gpu).exists() or gpu.arch == DEFAULT_ARCH
    return {name for x in (others if takes_any else stand_ins or others) for name in x.kernels}


def with_inputs(
    flags: Provenance, folders: Folders, gpu: Gpu, op: TunableOp, offered: Collection[str]
) -> Provenance:
    """Add what the folder holds today: the shards to fit to, and the other tables' kernels."""
    kernels = legal_kernels(op, gpu)
    cards = {x.slug: x for x in (*folders.gpus(), gpu)}
    shards = {x: folders.timings(x).shards() for x in cards.values()}
    timed = {x: measurements_of(op, folders.timings(x).read_shards(shards[x])) for x in shards}
    teacher = choose_teacher(gpu, kernels, timed)

    pool, measured = pool_of(folders, gpu, flags.shared, flags.baked), variants_in(op, timed[gpu])
    pool.update(offered)
    pooled = {op.variant(x) for x in kernels if x in pool}
    lent = (x for x in lent_kernels(folders, gpu).intersection(kernels) if not flags.shared)
    pool.update(x for x in lent if op.variant(x) not in measured | pooled)
    return replace(
        flags,
        timings={x.slug: shards[x] for x in (gpu, teacher) if x and timed[x]},
        teacher=teacher.slug if teacher else None,
        pool=sorted(pool.intersection(kernels)),
    )


def sources_of(folders: Folders, gpu: Gpu, op: TunableOp, record: Provenance) -> Sources:
    def read(card: Gpu) -> list[Measurement]:
        shards = record.timings.get(card.slug, {})
        return measurements_of(op, folders.timings(card).read_shards(shards))

    teacher = folders.find_gpu(record.teacher) if record.teacher else None
    return Sources(read(gpu), teacher, read(teacher) if teacher else [])


def variants_in(op: TunableOp, measurements: Sequence[Measurement]) -> set[str]:
    return {op.variant(x.problem) for x in for_fitting(measurements) if x.times()}


def rebuild(table: Table, folders: Folders, name: str, record: Provenance) -> Provenance:
    """Add an op's part to the table. Returns the record, with the scores of its fits."""
    op, gpu = OPS[name], table.gpu
    sources = sources_of(folders, gpu, op, record)
    fits = sources.fits(op, gpu, legal_kernels(op, gpu), record.seeds)
    scores = [mean_regret(x, for_scoring(sources.own)) for x in fits]
    fitted = fits[best := scores.index(min(scores))]
    table.networks.update({name: fitted.network} if fitted.network else {})

    latest = current(sources.own)
    broken, timed = faults(latest), [x for x in for_fitting(latest) if x.times()]
    for kernel, fault in broken.items():
        console.print(f"left out {kernel}: {fault}")
    measured, trusted = variants_in(op, timed), well_measured(op, timed)
    known = measured | variants_in(op, sources.taught)
    pools, untimed = by_variant(op, record.pool), by_variant(op, op.problems(UNTIMED_PROBLEMS, -1))
    # A variant with nothing to choose from goes last, as it borrows the configs of the others.
    for variant in track(sorted(untimed, key=lambda x: x not in {*measured, *pools}), "select"):
        cap = cap_of(op, variant, record.max_kernels)
        if variant in measured:
            is_limited = record.shared or variant in pools
            allowed = trusted.intersection(pools.get(variant, ())) if is_limited else trusted
        else:
            allowed = untimed_rivals(table, fitted, variant, pools, record.shared)
            if known and variant not in known:
                has_opt_in = any(is_opt_in(fitted, x) for x in allowed)
                cap = min(cap, UNTIMED_KERNELS * 2 // 3 if has_opt_in else UNTIMED_KERNELS)
            table.estimated.extend(twin_variants(variant) if measured else [])
        add_variant(table, fitted, timed, untimed[variant], allowed - set(broken), broken, cap)
    table.estimated.extend([] if measured else [name])
    passed = latest_cubins(latest).items()
    table.verified.update({x: y for x, y in passed if x in table.kernels and x not in broken})
    return replace(record, regrets=scores, seed=[*record.seeds, None][best])


def well_measured(op: TunableOp, measurements: Sequence[Measurement]) -> set[str]:
    held = Counter(op.variant(x.problem) for x in measurements)
    run = Counter(kernel for x in measurements for kernel in {y.kernel for y in x.entries()})
    return {x for x, count in run.items() if count >= MIN_MEASURED * held[op.variant(x)]}


def untimed_rivals(
    table: Table, fitted: Fitted, variant: str, pools: Mapping[str, Collection[str]], shared: bool
) -> set[str]:
    """Other tables' kernels, or else the configs that won in related variants; and opt-in ones."""
    op = fitted.op
    own = {x for x in fitted.rows if op.variant(x) == variant}
    opt_in = {x for x in own if is_opt_in(fitted, x)}
    if variant in pools or shared:
        return opt_in.union(pools.get(variant, ()))
    required = own.intersection(op.required(variant, fitted.gpu.arch))
    for others in relatives(variant):
        configs = (op.candidates(x)[0] for x in table.kernels if op_of(x).variant(x) in others)
        if borrowed := (own - opt_in - required) & {
            op.kernel_of(f"{variant}_", x) for x in configs
        }:
            return opt_in | borrowed
    return opt_in if required else own
