"""Compiles an instruction to `step(machine, mask)`, where `mask` marks the active threads."""

import functools

import numpy as np

from . import arithmetic
from .arithmetic import ANY, TYPES, width
from .memory import RANK_SHIFT, require
from .operands import GARBAGE, SHARED_WINDOW, Operands, constant, literal, pick, spread, storage
from .parse import Unsupported, elements

CACHING = r"(?:\.(?:nc|ca|cg|cs|lu|cv|wb|wt|L[12]::(?:evict_\w+|no_allocate|\d+B)))*"
SPACE, VECTOR = r"(?:\.(global|shared(?:::cta|::cluster)?))?", r"(?:\.v([24]))?\.([bsuf]\d+)"
ATOMIC = r"(?:\.(?:relaxed|acquire|release|acq_rel))?(?:\.(?:gpu|sys))?"
RULES = []
rule = functools.partial(arithmetic.rule, rules=RULES)


def compile_step(kernel, places, instruction, rules):
    c, opcode = Operands(kernel, places, bool(instruction.guard)), instruction.opcode
    if found := arithmetic.lookup(opcode):
        step = compute(c, instruction.operands, *found)
    elif found := next(((f, x) for p, f in rules if (x := p.fullmatch(opcode))), None):
        step = found[0](c, instruction.operands, *found[1].groups())
    else:
        raise Unsupported(f"the instruction {opcode}")
    if not instruction.guard:
        return step
    guard = c.source(instruction.guard, "pred")

    def guarded(m, mask):
        if (mask := m.narrow(mask, guard(m))) is not None:
            step(m, mask)

    return guarded


def gated(step, size=32, passes=None):
    """Threads come to `step` in aligned groups of `size`, once `passes(machine, mask)` has them."""

    def gate(m, mask):
        if size > 1 and mask is not m.everyone:
            mask = m.whole_groups(mask, size)
        return passes(m, mask) if passes and mask is not None else mask

    step.gate = gate
    return step


def compute(c, operands, function, result, kinds):
    if len(operands) != 1 + len(kinds):
        raise Unsupported(f"{len(operands)} operands")
    write, reads = c.target(operands[0], result), list(map(c.source, operands[1:], kinds))
    if len(reads) == 2:
        a, b = reads
        return lambda m, mask: write(m, mask, function(a(m), b(m)))
    return lambda m, mask: write(m, mask, function(*[read(m) for read in reads]))


@rule(rf"mov\.(?:pred|{ANY})")
@rule(r"cvta(?:\.to)?\.(?:global|param)\.(u64)")
def move(c, operands, kind):
    kind, (targets, sources) = kind or "pred", map(elements, operands)
    if len(targets) == len(sources) == 1:
        return compute(c, operands, lambda x: x, kind, [kind])
    bits = width(kind) // max(len(targets), len(sources))
    part = f"b{bits}"
    if len(sources) > 1:

        def pack(*xs):
            return sum(x.astype(storage(kind)) << bits * i for i, x in enumerate(xs))

        return compute(c, targets + sources, pack, kind, [part] * len(sources))
    read, writes = c.source(sources[0], kind), [c.target(x, part) for x in targets]

    def unpack(m, mask):
        whole = read(m)
        for i, write in enumerate(writes):
            write(m, mask, (whole >> bits * i).astype(TYPES[part]))

    return unpack


@rule(r"cvta(\.to)?\.shared(?:::cta|::cluster)?\.u64")
def convert_address(c, operands, to):
    function = (lambda x: x - SHARED_WINDOW) if to else (lambda x: x + SHARED_WINDOW)
    return compute(c, operands, function, "u64", ["u64"])


@rule(rf"ld\.param\.{ANY}")
def load_parameter(c, operands, kind):
    write, name = c.target(operands[0], kind), operands[1].strip("[]")
    if c.kernel.params.get(name, "map") == "map" or width(c.kernel.params[name]) < width(kind):
        raise Unsupported(f"the parameter {name} as .{kind}")
    return lambda m, mask: write(m, mask, m.values[name].view(TYPES[kind])[:1])


def memory(m, space, threads, addresses):
    """The memory, the addresses in it, and what to add to the arguments of `load` and `store`."""
    if space is None and addresses[0] >= SHARED_WINDOW:
        require(addresses >> 32 == SHARED_WINDOW >> 32, threads, "wild generic address", addresses)
        return m.shared, addresses - SHARED_WINDOW, (True,)
    if space is None:
        require(m.waited[threads], threads, "global access before griddepcontrol.wait")
    if space in ("global", None):
        return m.memory, addresses, ()
    return m.shared, addresses, (space == "shared::cluster",)


@rule(rf"ld(?:\.acquire\.gpu|\.volatile)?{SPACE}{CACHING}{VECTOR}")
def load(c, operands, space, count, kind):
    vector, address = operands
    writes, addresses = c.vector(vector, count, kind, c.target), c.address(address, space)
    dtype = TYPES[kind]

    def step(m, mask):
        threads = m.active(mask)
        source, at, more = memory(m, space, threads, addresses(m, threads))
        data = source.load(threads, at, len(writes) * dtype.itemsize, *more)
        spread(m, mask, writes, data.view(dtype).T)

    return step


@rule(rf"(st){SPACE}{CACHING}{VECTOR}")
@rule(rf"red{ATOMIC}\.global\.(add)()(?:\.v([24]))?\.(f32|[su]32|u64)")
@rule(rf"red{ATOMIC}\.global\.(max)()()\.(u32)")
def store(c, operands, name, space, count, kind):
    (address, vector), space = operands, space if name == "st" else "global"
    reads, addresses = c.vector(vector, count, kind, c.source), c.address(address, space)

    def step(m, mask):
        threads = m.active(mask)
        target, at, more = memory(m, space, threads, addresses(m, threads))
        values = np.stack([pick(read(m), threads) for read in reads], axis=1)
        if name != "st":
            target.add(threads, at, values, arithmetic.PLAIN[name])
        else:
            target.store(threads, at, values.view("u1"), *more)

    return step


@rule(rf"atom{ATOMIC}\.global\.add\.([su]32|u64)")
def fetch_and_add(c, operands, kind):
    write, addresses = c.target(operands[0], kind), c.address(operands[1], "global")
    read, dtype = c.source(operands[2], kind), TYPES[kind]

    def step(m, mask):
        threads = m.active(mask)
        at, values, before = addresses(m, threads), pick(read(m), threads), []
        for one in (slice(i, i + 1) for i in range(len(threads))):
            before.append(m.memory.load(threads[one], at[one], dtype.itemsize).view(dtype)[0])
            m.memory.add(threads[one], at[one], values[one, None])
        spread(m, mask, [write], np.stack(before, axis=1))

    return step


@rule(r"cp\.async\.c[ag]\.shared(?:::cta)?\.global(\.L2::cache_hint)?(?:\.L2::\d+B)?")
def copy(c, operands, policy):
    targets, sources = c.address(operands[0], "shared"), c.address(operands[1], "global")
    size, *counts = operands[2 : -1 if policy else None]
    size = literal(size)
    if counts and c.kernel.registers.get(counts[0]) == "pred":  # it says to ignore the source
        is_blank = c.source(counts[0], "pred")
        counts = lambda m: np.where(is_blank(m), 0, size)  # noqa: E731
    elif counts:
        counts = c.source(counts[0], "u32")

    def step(m, mask):
        threads = m.active(mask)
        if counts:
            data = m.memory.load_first(threads, sources(m, threads), size, pick(counts(m), threads))
        else:
            data = m.memory.load(threads, sources(m, threads), size)
        m.shared.start_copy(threads, targets(m, threads), data)

    return step


@rule(r"cp\.async\.(commit_group|wait_group|wait_all)")
def copy_group(c, operands, name):
    newest = literal(operands[0]) if name == "wait_group" else 0

    def step(m, mask):
        if name != "wait_group":
            m.shared.groups += mask
        if name != "commit_group":
            m.shared.finish_copies(mask, newest)

    return step


@rule(r"mapa\.shared::cluster\.(u32|u64)")
@rule(r"mapa\.(u64)")
def map_address(c, operands, kind):
    def function(address, rank):
        return address ^ address & 255 << RANK_SHIFT | np.minimum(rank, 254) + 1 << RANK_SHIFT

    return compute(c, operands, function, kind, [kind, "u32"])


@rule(r"elect\.sync")
def elect(c, operands):
    """The lowest lane of the mask."""
    lane, chosen = map(c.target, elements(operands[0]), ["u32", "pred"])
    members = c.source(operands[1], "u32")

    def step(m, mask):
        team = members(m)
        leader = np.log2(team & -team).astype("u4")
        lane(m, mask, leader)
        chosen(m, mask, m.threads % 32 == leader)

    return step


@rule(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
def shuffle(c, operands, mode):
    writes = list(map(c.target, elements(operands[0]), ["b32", "pred"]))
    a, b, clamp, members = (c.source(x, "s32") for x in operands[1:])
    garbage = constant(GARBAGE, "b32").view("i4")

    def step(m, mask):
        # A row for each warp; but one row serves all, if they have the same operands.
        offset, limit, team = (x.reshape(-1, min(x.size, 32)) for x in (b(m), clamp(m), members(m)))
        lane, offset, segment = np.arange(32, dtype="i4"), offset & 31, limit >> 8 & 31
        bound, index = lane & segment | limit & 31 & ~segment, lane & segment | offset & ~segment
        other = {"up": lane - offset, "down": lane + offset, "bfly": lane ^ offset, "idx": index}
        valid = other[mode] >= bound if mode == "up" else other[mode] <= bound
        other = np.where(valid, other[mode], lane)
        value = pick(a(m), m.threads).reshape(-1, 32)
        value = value.take(other[0], 1) if len(other) == 1 else np.take_along_axis(value, other, 1)
        if (team != -1).any():
            inside = ~mask.reshape(-1, 32) | (team >> lane & 1 == 1)
            require(inside.ravel(), m.threads, "shfl.sync by a lane outside its mask")
            value = np.where(team >> other & 1, value, garbage)
        writes[0](m, mask, value.ravel())
        for write in writes[1:]:
            write(m, mask, np.broadcast_to(valid, value.shape).ravel())

    return step


@rule(r"(?:bar|barrier)(?:\.cta)?\.sync(?:\.aligned)?")
def block_barrier(c, operands):
    return lambda m, mask: m.order.stamp(m.order.met, mask)


@rule(r"(vote)\.sync\.any\.pred|bar\.red\.or\.pred")
def any_thread(c, operands, vote):
    write, read = c.target(operands[0], "pred"), c.source(operands[1 if vote else 2], "pred")

    def step(m, mask):
        size = 32 if vote else m.order.threads
        write(m, mask, (read(m) & mask).reshape(-1, size).any(axis=1).repeat(size))
        if not vote:
            m.order.stamp(m.order.met, mask)

    return step


@rule(r"vote\.sync\.ballot\.b32")
def ballot(c, operands):
    write, read = c.target(operands[0], "b32"), c.source(operands[1], "pred")
    return lambda m, mask: write(
        m, mask, np.packbits(read(m) & mask, bitorder="little").view("u4").repeat(32)
    )


@rule(r"redux\.sync\.(add|min|max)\.([su]32)")
def reduce_warp(c, operands, name, kind):
    if literal(operands[2]) % 2**32 != 0xFFFFFFFF:
        raise Unsupported("a reduction over part of a warp")
    write, read = c.target(operands[0], kind), c.source(operands[1], kind)

    def step(m, mask):
        warps = pick(read(m), m.threads).reshape(-1, 32)
        write(m, mask, arithmetic.PLAIN[name].reduce(warps, 1, warps.dtype).repeat(32))

    return step


@rule(r"barrier\.cluster\.arrive(?:\.release|(\.relaxed))?(?:\.aligned)?")
def arrive(c, operands, relaxed):
    def step(m, mask):
        if not relaxed:
            m.order.release(m.active(mask))
        m.order.arrive(m.active(mask))

    return step


@rule(r"barrier\.cluster\.wait(?:\.acquire)?(?:\.aligned)?")
def wait(c, operands):
    return lambda m, mask: m.order.wait(m.active(mask))


@rule(r"fence(?:\.(?:sc|acq_rel|release))?(?:\.sync_restrict::shared::cta)?\.(?:cluster|gpu|sys)")
def fence(c, operands):
    return lambda m, mask: m.order.release(m.active(mask))


@rule(r"griddepcontrol\.wait")
def wait_for_grid(c, operands):
    return lambda m, mask: np.logical_or(m.waited, mask, out=m.waited)


@rule(r"griddepcontrol\.launch_dependents|prefetch\.global\.L[12](?:::evict_\w+)?")
@rule(r"prefetch(?:\.param)?\.tensormap|cp\.async\.bulk\.prefetch\..*")
def hint(c, operands):
    return lambda m, mask: None


@rule(r"ret|exit")
def leave(c, operands):
    return lambda m, mask: m.leave(mask)
