"""`scripts/spills.py` tells a spill in the main loop from one outside it."""

import runpy
from pathlib import Path

import pytest

count = runpy.run_path(str(Path(__file__).parents[2] / "scripts/spills.py"))["main_loop_spills"]


def sass(*lines):
    return "\n".join(f"        /*{16 * i:04x}*/   {x} ;" for i, x in enumerate(lines))


def test_only_the_innermost_loop_counts():
    inner = "@P0 LDL R1, [R1]", "HMMA.16816.F32 R4, R8, R12, R4", "@!P1 BRA 0x10"
    assert count(sass("STL [R1], R2", *inner, "LDL R1, [R1]", "BRA 0x0")) == 1


def test_a_kernel_with_no_loop_spills_in_none():
    assert count(sass("LDG.E R4, [R2]", "STL [R1], R4", "EXIT", "BRA 0x30")) == 0


def test_sass_that_it_cannot_read_is_no_pass():
    with pytest.raises(ValueError, match="no main loop"):
        count(sass("LDL R1, [R1]", "EXIT"))
