"""What would stop extensions that a new Python built from running on an old one."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from quack_aot import _cost, _launcher

SOURCES = Path(__file__).parents[2] / "src/quack_aot/csrc"
RENAMED = {"PyArg_Parse", "PyArg_ParseTuple", "PyArg_ParseTupleAndKeywords", "Py_BuildValue"}
"""Before 3.13, each takes a `#` in its format only by its name that ends in `_SizeT`."""


def imports(path: str | Path) -> set[str]:
    elffile = pytest.importorskip("elftools.elf.elffile", reason="needs the tune extra")
    with open(path, "rb") as file:
        symbols = elffile.ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        return {x.name for x in symbols if x["st_shndx"] == "SHN_UNDEF"}


@pytest.mark.parametrize("module", [_cost, _launcher])
def test_a_format_with_a_length_goes_to_a_function_that_takes_it(module):
    source = (SOURCES / f"{module.__name__.rpartition('._')[2]}.c").read_text()
    names = imports(module.__file__)
    assert "PyModuleDef_Init" in names or "PyModule_Create2" in names
    assert not names & RENAMED & set(re.findall(r'(\w+)\([^;()]*"[^"\n]*#', source))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_that_holds_with_headers_that_rename_nothing(tmp_path):
    """As those of 3.13 and later do. Older ones hide the fault."""
    real = Path(sysconfig.get_path("include"), "Python.h")
    (tmp_path / "Python.h").write_text(f'#undef PY_SSIZE_T_CLEAN\n#include "{real}"\n')
    flags = "-shared", "-fPIC", "-DPy_LIMITED_API=0x030A0000", f"-I{tmp_path}", f"-I{real.parent}"
    subprocess.run(["cc", *flags, SOURCES / "cost.c", "-o", tmp_path / "cost.so"], check=True)
    names = imports(tmp_path / "cost.so")
    assert "_PyArg_ParseTuple_SizeT" in names and "PyArg_ParseTuple" not in names


def test_no_singleton_is_returned_by_a_macro():
    """From 3.12 those add no reference, so an older Python runs out of them and aborts."""
    code = "".join(x.read_text() for x in SOURCES.glob("*.[ch]"))
    assert not re.findall(r"\bPy_RETURN_\w+\s*[;(]", code)
