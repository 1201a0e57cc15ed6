"""A kernel's cache key: the SHA-256 of its recipe, its sources and the compiler's version."""

import ast
import functools
import importlib.metadata
import importlib.util
from dataclasses import replace
from pathlib import Path

from quack_aot.core import activations
from quack_aot.core.errors import QuackError
from quack_aot.core.files import digest

from ..spaces.recipe import Recipe

CORE, GENERATOR = "quack_aot.core", "quack_aot.generator"
TOOLS = ("nvidia-cutlass-dsl", "nvidia-nvfatbin-cu12", "nvidia-cuda-nvcc-cu12")
TRACED = {activations.__name__: Path(activations.__file__)}
"""The code that kernels are made of outside the generator. Of the rest they take only constants."""


def cache_key(recipe: Recipe) -> str:
    tools = source_hash(recipe.module), tool_versions()
    return digest(repr((recipe, recipe.source, recipe.target, *tools)).encode())


def ptx_key(recipe: Recipe) -> str:
    """The same on each architecture that takes this PTX."""
    return cache_key(replace(recipe, arch=recipe.source, smem_bytes=0))


@functools.cache
def tool_versions() -> list[str]:
    try:
        return [importlib.metadata.version(name) for name in TOOLS]
    except importlib.metadata.PackageNotFoundError as error:
        message = f"compiling needs {error.name}: pip install 'quack-aot[tune]'"
        raise QuackError(message) from error


@functools.cache
def source_hash(module: str) -> str:
    """Covers the kernel's module, the compiler's callers, and all that they import of ours."""
    waiting = [f"{GENERATOR}.{x}" for x in (f"kernels.{module}", "toolchain.build_one")]
    sources = {__name__: ""}  # this file is imported there, and shapes no cubin
    while waiting:
        name = waiting.pop()
        parent, _, last = name.rpartition(".")
        if name == f"{CORE}.archs.ARCHS":
            continue  # the recipe holds all that a kernel takes from it
        if name.startswith(f"{CORE}.") and last.isupper():
            sources[name] = repr(getattr(importlib.import_module(parent), last))
        elif name not in sources and (path := locate(name)):
            sources[name], imports = read_module(path.read_bytes(), parent)
            waiting += imports
    return digest(repr(sorted(sources.items())).encode())


def locate(name: str) -> Path | None:
    """The file of a generator module. Finding it by import would load the compiler."""
    path = Path(__file__).parent.parent / f"{name.removeprefix(GENERATOR).replace('.', '/')[1:]}.py"
    return path if name.startswith(f"{GENERATOR}.") and path.is_file() else TRACED.get(name)


def read_module(source: bytes, package: str) -> tuple[str, list[str]]:
    """A module's code without comments, docstrings or formatting, and the names it imports."""
    tree, imports = ast.parse(source), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            imports += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return ast.dump(tree), imports
