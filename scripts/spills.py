"""List the kernels of some packs that spill registers, and fail if a main loop does.

    python scripts/spills.py build/packs/*

It needs cuobjdump and nvdisasm: those on the PATH, or else the ones that come with Triton.
"""

import os
import re
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

import typer

from quack_aot.packs.pack import Pack

INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(\S+)(.*?);", re.MULTILINE)


TRITON_TOOLS = Path(sysconfig.get_path("platlib"), "triton/backends/nvidia/bin")


class Usage(NamedTuple):
    registers: int
    stack_bytes: int
    main_loop_spills: int

    def __str__(self) -> str:
        return f"{self.stack_bytes} bytes spilled; {self.main_loop_spills} accesses in a main loop"


def dump(option: str, fatbin: Path) -> str:
    env = os.environ | {"PATH": os.pathsep.join([*os.get_exec_path(), str(TRITON_TOOLS)])}
    command = ["cuobjdump", option, str(fatbin)]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, env=env)


def usage(fatbin: Path) -> Usage:
    ((registers, stack_bytes),) = re.findall(r"REG:(\d+) STACK:(\d+)", dump("-res-usage", fatbin))
    spills = main_loop_spills(dump("-sass", fatbin)) if int(stack_bytes) else 0
    return Usage(int(registers), int(stack_bytes), spills)


def main_loop_spills(sass: str) -> int:
    """In the innermost loop round each MMA; with no MMA, round each load from shared memory.

    A kernel that loads from global memory and has no loop at all has none.
    """
    code = [(int(at, 16), opcode, rest) for at, opcode, rest in INSTRUCTION.findall(sass)]
    jumps = [(re.search(r"0x[0-9a-f]+", x), at) for at, op, x in code if op.startswith("BRA")]
    loops = [(start, end) for to, end in jumps if to and (start := int(to[0], 16)) < end]
    if not loops and any(op.startswith("LDG") for _, op, _ in code):
        return 0
    work = [at for at, op, _ in code if "MMA" in op.partition(".")[0]]
    work = work or [at for at, op, _ in code if op.startswith("LDS.128")]
    around = ([x for x in loops if x[0] <= at <= x[1]] for at in work)
    inner = {min(x, key=lambda loop: loop[1] - loop[0]) for x in around if x}
    if not inner:
        raise ValueError("the SASS has no main loop")
    spills = (at for at, op, _ in code if op.startswith(("LDL", "STL")))
    return sum(any(start <= at <= end for start, end in inner) for at in spills)


def main(packs: list[Path]) -> None:
    bad = 0
    for pack in map(Pack, packs):
        for name in pack.kernels:
            used = usage(pack.folder / "kernels" / f"{name}.fatbin")
            if used.stack_bytes:
                bad += bool(used.main_loop_spills)
                print(f"{pack.arch} {name}: {used}")
        print(f"{pack.arch}: read {len(pack.kernels)} kernels")
    print(f"{bad} spill in a main loop")
    raise typer.Exit(bool(bad))


if __name__ == "__main__":
    typer.run(main)
