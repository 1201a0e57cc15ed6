"""Runs many threads at once, a basic block at a time.

Threads that are at the same block run it together, the first block first. A `shfl.sync` or a
barrier starts a block, and threads wait there until nothing else can run.

A kernel whose threads meet only at whole barriers gets the quick bookkeeping of `memory`. One whose
warps have roles gets that of `clocks` and `tracked`.
"""

import collections
import itertools
import operator
import re

import numpy as np

from . import barriers, instructions, launch_control, mbarriers, mma, tcgen05, tma, wgmma
from .arithmetic import width
from .clocks import TOGETHER, Clocks
from .instructions import compile_step
from .memory import Fault, Global, Order, Shared, Violation
from .operands import GARBAGE, Operands, constant, map_address
from .parse import Kernel, Unsupported
from .tracked import Tracked

BATCH_THREADS = 16384
INSTRUCTION_LIMIT = 2_000_000
JUMPS, EXITS = ("bra", "bra.uni"), ("ret", "exit")
IN_WARP = ("shfl.sync", "vote.sync", "elect.sync", "redux.sync")
MATRICES = ("ldmatrix.", "stmatrix.", "wgmma.")
MEETINGS = (*IN_WARP, *MATRICES, "mma.", "bar.", "barrier.", "mbarrier.try_wait", "setmaxnreg.")
MEETINGS += tuple(f"tcgen05.{x}" for x in ("alloc", "relinquish", "dealloc", "ld", "wait"))
CANCEL = "clusterlaunchcontrol.try_cancel"
NO_RESULT = ("st", "red.", "cp.", "bar", "bra", "prefetch.", "wgmma.")
NO_RESULT += ("mbarrier.init", "mbarrier.expect_tx", CANCEL)
NO_RESULT += tuple(f"tcgen05.{x}" for x in ("alloc", "dealloc", "mma", "commit"))
OF_ROLES = (*MATRICES, "mbarrier.", "bar.warp.", "cp.async.bulk.tensor.", "fence.proxy.")
OF_ROLES += ("tcgen05.", CANCEL)
RULES = instructions.RULES + mma.RULES
ROLE_RULES = barriers.RULES + mbarriers.RULES + tma.RULES + wgmma.RULES + tcgen05.RULES
ROLE_RULES += launch_control.RULES + RULES


class Program:
    def __init__(self, text):
        self.kernel = kernel = Kernel(text)
        code, starts = kernel.instructions, {0, *kernel.labels.values()}
        starts |= {i for i, x in enumerate(code) if x.opcode.startswith(MEETINGS)}
        starts |= {i + 1 for i, x in enumerate(code) if x.opcode in JUMPS + EXITS}
        spans = list(itertools.pairwise(sorted(starts)))
        lasting = {name for start, end in spans for name in inputs(code[start:end])}
        self.machine, rules = (Roles, ROLE_RULES) if any(map(has_roles, code)) else (Machine, RULES)
        self.blocks = {start: Block(kernel, start, end, lasting, rules) for start, end in spans}
        self.cancels = any(x.opcode.startswith(CANCEL) for x in code)
        kinds = {name: kernel.registers[name] for name in lasting}
        garbage = {kind: constant(GARBAGE, kind) for kind in set(kinds.values())}
        self.registers = {name: garbage[kind] for name, kind in kinds.items()}

    def launch(
        self, blocks, threads, cluster, smem_bytes, params, readable=(), writable=(), limit=None
    ):
        """Runs a 1-D grid. The ranges are (start, end) addresses in this process.

        A tensor map is as `tma` describes, or None. `limit` is how many instructions a batch of
        clusters may take.
        """
        if threads % 32 or not 0 < threads <= 1024 or self.kernel.threads not in (None, threads):
            raise ValueError(f"the kernel cannot have blocks of {threads} threads")
        if blocks < 1 or cluster < 1 or blocks % cluster:
            raise ValueError(f"{blocks} blocks are not whole clusters of {cluster}")
        if len(params) != len(self.kernel.params):
            raise ValueError(f"{len(params)} parameters for {len(self.kernel.params)}")
        values, maps = dict(self.registers), {}
        for (name, kind), x in zip(self.kernel.params.items(), params, strict=True):
            if kind == "map":
                maps[map_address(self.kernel, name)] = x
            else:
                values[name] = argument(name, kind, x)
        memory, batch = Global(readable, writable), max(BATCH_THREADS // threads // cluster, 1)
        unstarted = collections.deque(range(0, blocks, cluster))
        while unstarted:
            count = min(launch_control.RESIDENT if self.cancels else batch, len(unstarted))
            firsts = [unstarted.popleft() for _ in range(count)]
            own = range(firsts[0], firsts[-1] + cluster)
            machine = self.machine(own, blocks, threads, cluster, smem_bytes, values, memory)
            machine.maps, machine.waited[:] = maps, not self.kernel.overlaps
            machine.unstarted = unstarted
            with np.errstate(all="ignore"):
                machine.run(self.blocks, limit or INSTRUCTION_LIMIT)


def has_roles(x):
    """Whether an instruction orders memory among only some threads, or is asynchronous."""
    if named := re.match(r"(?:bar|barrier)(?:\.cta)?\.(sync|arrive|red)", x.opcode):
        number, *count = x.operands[1:-1] if named[1] == "red" else x.operands
        return bool(count) or not number.isdigit()
    return x.opcode.startswith(OF_ROLES)


def argument(name, kind, value):
    if kind[0] == "f" or (kind[0] == "b" and isinstance(value, float)):
        return constant(float(value), kind)
    if not -(1 << width(kind) - 1) <= operator.index(value) < 1 << width(kind):
        raise ValueError(f"{value} does not fit {name}, a .{kind}")
    return constant(int(value), kind)


def registers(*texts):
    return re.findall(r"%v\d+", " ".join(texts))


def inputs(code):
    """The registers whose values from before a basic block may matter in it."""
    written = set()
    for x in code:
        results = 0 if x.guard or x.opcode.startswith(NO_RESULT) else 1
        yield from set(registers(x.guard or "", *x.operands[results:])) - written
        written.update(registers(*x.operands[:results]))


class Block:
    """A basic block. Its threads go on to `end`; or if `guard` holds, to `target` or out."""

    def __init__(self, kernel, start, end, lasting, rules):
        self.code, self.end, self.steps = kernel.instructions[start:end], end, []
        names = (name for x in self.code for name in registers(*x.operands) if name not in lasting)
        places = {name: i for i, name in enumerate(dict.fromkeys(names))}
        operands, self.target, self.guard = Operands(kernel, places, False), None, None
        self.meets = self.code[0].opcode.startswith(MEETINGS)
        for x in self.code:
            try:
                if x.guard and x.opcode.startswith(MEETINGS):
                    raise Unsupported("a guarded shuffle or barrier")
                if x.opcode.startswith(IN_WARP):
                    self.members = operands.source(x.operands[-1], "u32")
                if x.opcode in JUMPS + EXITS:
                    self.guard = operands.source(x.guard or "1", "pred")
                if x.opcode in JUMPS:
                    self.target = kernel.labels[x.operands[0]]
                else:
                    self.steps.append((compile_step(kernel, places, x, rules), x))
            except (Unsupported, KeyError, ValueError) as error:
                raise Unsupported(f"{x}: cannot interpret {error}") from error
        self.gate = getattr(self.steps[0][0], "gate", None) if self.meets else None


class Machine:
    """The state of some whole clusters. A mask of no threads is None, and of all is `everyone`."""

    order_type, shared_type = Order, Shared

    def __init__(self, own, blocks, threads, cluster, smem_bytes, values, memory):
        self.first, self.memory, self.maps = own[0], memory, {}
        self.unstarted = collections.deque()
        """The first block of each cluster that no batch has had."""
        self.order = self.order_type(len(own), threads, cluster)
        self.shared = self.shared_type(len(own), smem_bytes, self.order)
        self.threads = np.arange(len(own) * threads)
        self.everyone, self.waited = self.threads >= 0, self.threads < 0
        block, thread = own[0] + self.threads // threads, self.threads % threads
        special = {"tid.x": thread, "ntid.x": threads, "ctaid.x": block, "nctaid.x": blocks}
        special |= {"clusterid.x": block // cluster, "nclusterid.x": blocks // cluster}
        special |= {"cluster_ctarank": block % cluster, "cluster_nctarank": cluster}
        special |= {"laneid": thread % 32, "dynamic_smem_size": smem_bytes}
        self.values = values | {f"%{k}": np.array(x, "u4", ndmin=1) for k, x in special.items()}

    def active(self, mask):
        return self.threads if mask is self.everyone else np.flatnonzero(mask)

    def narrow(self, mask, condition):
        if condition.size == 1:
            return mask if condition[0] else None
        return self.normal(mask & condition)

    def normal(self, mask):
        count = np.count_nonzero(mask)
        return self.everyone if count == len(mask) else mask if count else None

    def whole_groups(self, mask, size):
        """Those of `mask` whose whole warp, or warpgroup, is in it."""
        blocks = mask.reshape(-1, self.order.threads)
        end, whole = self.order.threads // size * size, np.zeros_like(blocks)
        whole[:, :end] = blocks[:, :end].reshape(len(blocks), -1, size).all(axis=2).repeat(size, 1)
        return self.normal(whole.ravel())

    def leave(self, mask):
        self.shared.leave(mask)

    def gathered(self, block, mask):
        """Those of the threads waiting at `block` whose partners are all there too."""
        opcode = block.code[0].opcode
        if block.gate:
            try:
                return block.gate(self, mask)
            except Violation as violation:
                raise self.fault(block.code[0], *violation.args) from None
        if mask is self.everyone:
            return mask
        if opcode.startswith(IN_WARP):
            absent = ~np.packbits(mask, bitorder="little").view("u4").repeat(32)
            return self.narrow(mask, block.members(self) & absent == 0)
        size = self.order.threads * (self.order.cluster if "cluster" in opcode else 1)
        return self.normal(mask.reshape(-1, size).all(axis=1).repeat(size))

    def choose(self, blocks, waiting):
        """Takes the next threads to run out of `waiting`."""
        starts = sorted(waiting, key=lambda start: (blocks[start].meets, start))
        for start in starts:
            block, mask = blocks[start], waiting[start]
            if (ready := self.gathered(block, mask) if block.meets else mask) is not None:
                del waiting[start]
                if ready is not mask:
                    self.send(waiting, start, self.narrow(mask, ~ready))
                return block, ready
        problem = "deadlock or divergence: what this waits for never comes"
        problem += "".join(f"; others wait at {blocks[x].code[0]}" for x in starts[1:])
        raise self.fault(blocks[starts[0]].code[0], waiting[starts[0]].argmax(), problem)

    def send(self, waiting, start, mask):
        if mask is not None:
            waiting[start] = self.normal(waiting[start] | mask) if start in waiting else mask

    def run(self, blocks, limit):
        waiting = {0: self.everyone}
        while waiting:
            block, mask = self.choose(blocks, waiting)
            if (limit := limit - len(block.code)) < 0:
                raise self.fault(block.code[0], mask.argmax(), "endless loop")
            for step, instruction in block.steps:
                try:
                    step(self, mask)
                except Violation as violation:
                    raise self.fault(instruction, *violation.args) from None
            if block.guard:
                taken = block.guard(self)
                if block.target is not None:
                    self.send(waiting, block.target, self.narrow(mask, taken))
                mask = self.narrow(mask, ~taken)
            self.send(waiting, block.end, mask)

    def fault(self, instruction, thread, problem):
        block, thread = divmod(thread, self.order.threads)
        return Fault(f"{instruction}, block {self.first + block}, thread {thread}: {problem}")


class Roles(Machine):
    """With the barriers and the asynchronous units that warps with roles use."""

    order_type, shared_type = Clocks, Tracked

    def __init__(self, *args):
        super().__init__(*args)
        self.named, self.clusters = barriers.Barriers(self.order), barriers.Barriers(self.order)
        self.mbarriers = mbarriers.Mbarriers(self.shared)
        self.stores = tma.Groups(self.shared, lambda thread: thread % 32)
        self.multiplies = tma.Groups(self.shared, lambda thread: TOGETHER)
        self.tensor = tcgen05.TensorMemory(self.order)
        self.requests = launch_control.Requests(self.mbarriers)

    def leave(self, mask):
        for unit in (self.stores, self.multiplies, self.shared):
            unit.leave(mask)
        self.mbarriers.leave()
        self.tensor.leave(self.shared.exited)
