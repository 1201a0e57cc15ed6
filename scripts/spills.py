"""List the kernels of some packs that spill registers, and fail if a main loop does.

    python scripts/spills.py build/packs/*

It needs cuobjdump and nvdisasm on the PATH. PyPI has them, as nvidia-cuda-cuobjdump and
nvidia-cuda-nvdisasm.
"""

import re
import subprocess
from pathlib import Path

import typer

from quack_aot.core.pack import Pack

INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(\S+)(.*?);", re.MULTILINE)


def dump(option: str, fatbin: Path) -> str:
    return subprocess.check_output(
        ["cuobjdump", option, fatbin], stderr=subprocess.STDOUT, text=True
    )


def main_loop_spills(sass: str) -> int:
    """In the innermost loop round each MMA; with no MMA, round each load from shared memory."""
    code = [(int(at, 16), opcode, rest) for at, opcode, rest in INSTRUCTION.findall(sass)]
    jumps = [(re.search(r"0x[0-9a-f]+", x), at) for at, op, x in code if op.startswith("BRA")]
    loops = [(start, end) for to, end in jumps if to and (start := int(to[0], 16)) < end]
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
            fatbin = pack.folder / "kernels" / f"{name}.fatbin"
            (stack_bytes,) = map(int, re.findall(r"STACK:(\d+)", dump("-res-usage", fatbin)))
            if stack_bytes:
                bad += bool(count := main_loop_spills(dump("-sass", fatbin)))
                print(f"{pack.arch} {name}: {stack_bytes} bytes; {count} accesses in a main loop")
        print(f"{pack.arch}: read {len(pack.kernels)} kernels")
    print(f"{bad} spill in a main loop")
    raise typer.Exit(bool(bad))


if __name__ == "__main__":
    typer.run(main)
