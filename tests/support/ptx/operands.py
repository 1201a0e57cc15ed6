"""Compiles operands to functions of a machine.

A register is an array of unsigned bits, which is replaced and never changed in place.
"""

import re

import numpy as np

from .arithmetic import TYPES, width
from .memory import SHARED_BASE, require
from .parse import Unsupported, elements

GARBAGE = 0xFFADFFADFFADFFAD
"""What a register holds at first: a NaN in 16 and 32 bits, and no valid address."""
SHARED_WINDOW, PARAMETER_WINDOW = 1 << 62, 1 << 61
"""Where those spaces lie among generic addresses."""
SPECIAL = "tid.x", "ntid.x", "ctaid.x", "nctaid.x", "laneid", "clusterid.x", "nclusterid.x"
SPECIAL += "cluster_ctarank", "cluster_nctarank", "dynamic_smem_size"


def storage(kind):
    return TYPES["pred" if kind == "pred" else f"b{width(kind)}"]


def constant(value, kind):
    if isinstance(value, float):
        return np.array([value], TYPES[f"f{width(kind)}"]).view(storage(kind))
    return np.array([value % 2**64], "u8").astype(storage(kind))


def literal(text):
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", text):
        return float(text)
    if re.fullmatch(r"-?(0|[1-9]\d*|0[xX][0-9a-fA-F]+)U?", text):
        return int(text.removesuffix("U"), 0)
    raise Unsupported(f"the operand {text}")


class Operands:
    """Of one instruction. `places` numbers the registers that are dead outside its basic block.

    Blocks share those places, and do not keep the inactive threads' values in them.
    """

    def __init__(self, kernel, places, guarded):
        self.kernel, self.places, self.guarded = kernel, places, guarded

    def source(self, text, kind):
        """`read(machine)`. A register that is wider than `kind` gives its low bits."""
        dtype, place = TYPES[kind], self.places.get(text, text)
        if text.startswith("!"):
            read = self.source(text[1:], kind)
            return lambda m: ~read(m)
        if self.kernel.params.get(text) == "map":
            return self.source(str(map_address(self.kernel, text)), kind)
        declared = "u32" if text[1:] in SPECIAL else self.kernel.registers.get(text)
        if declared is None:
            value = SHARED_BASE if text in self.kernel.shared else literal(text)
            value = constant(value, kind).view(dtype)
            return lambda m: value
        if width(declared) < width(kind):
            raise Unsupported(f"a .{declared} register as .{kind}")
        if width(declared) > width(kind):
            return lambda m: m.values[place].astype(storage(kind)).view(dtype)
        if dtype == storage(declared):
            return lambda m: m.values[place]
        return lambda m: m.values[place].view(dtype)

    def target(self, text, kind):
        """`write(machine, mask, value)`. A wider register gets the value extended."""
        if text == "_":
            return lambda m, mask, value: None
        if text not in self.kernel.registers:
            raise Unsupported(f"the destination {text}")
        dtype, place = storage(self.kernel.registers[text]), self.places.get(text, text)
        is_wider = dtype.itemsize > TYPES[kind].itemsize
        overwrites = text in self.places and not self.guarded

        def write(m, mask, value):
            value = value.astype(dtype) if is_wider else value.view(dtype)
            if not (overwrites or mask is m.everyone):
                value = np.where(mask, value, m.values[place])
            m.values[place] = value

        return write

    def address(self, text, space):
        """`addresses(machine, threads)`. With no `space` they are generic."""
        if not (match := re.fullmatch(r"\[([^+]+)(?:\+(-?\w+))?\]", text)):
            raise Unsupported(f"the address {text}")
        kind = "s64" if space in ("global", None) else "u32"
        base, offset = self.source(match[1], kind), constant(literal(match[2] or "0"), kind)

        def addresses(m, threads):
            if space == "global":
                require(m.waited[threads], threads, "global access before griddepcontrol.wait")
            return pick(base(m) + offset.view(TYPES[kind]), threads).astype("i8", copy=False)

        return addresses

    def vector(self, text, count, kind, make):
        if len(names := elements(text)) != int(count or 1):
            raise Unsupported(f"{len(names)} elements for {count or 1}")
        return [make(name, kind) for name in names]


def map_address(kernel, name):
    return PARAMETER_WINDOW + 128 * list(kernel.params).index(name)


def spread(m, mask, writes, rows):
    """Writes registers from `rows`, which have an element for each active thread."""
    threads = slice(None) if mask is m.everyone else m.active(mask)
    for write, row in zip(writes, rows, strict=True):
        value = np.empty(len(mask), rows.dtype)
        value[threads] = row
        write(m, mask, value)


def pick(value, threads):
    if value.size == 1:
        return value.repeat(len(threads))
    return value if value.size == len(threads) else value.take(threads)
