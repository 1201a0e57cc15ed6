"""What a compile worker does. Importing this loads the DSL."""

import gzip
import zlib
from pathlib import Path

from quack_aot.core.files import digest, replace_file
from quack_aot.core.pack import Kernel

from ..kernels.trace import trace
from ..spaces.recipe import Recipe
from .binaries import assemble, check_params, param_sizes, wrap
from .keys import ptx_key


def compile_cubin(recipe: Recipe, traced: Path) -> tuple[str, bytes]:
    """The PTX and the cubin. `traced` keeps PTX for a twin, and for other architectures."""
    original = recipe.bf16_twin or recipe
    path = traced / f"{ptx_key(original)}.ptx.gz"
    try:
        ptx = gzip.decompress(path.read_bytes()).decode()
    except (OSError, EOFError, zlib.error):  # not traced yet, or damaged
        ptx, cubin = trace(original)
        replace_file(path, gzip.compress(ptx.encode(), 1))
        if original is recipe and recipe.source == recipe.target:
            return ptx, cubin
    if original is not recipe:
        ptx = ptx.replace(original.entry, recipe.entry).replace(".bf16", ".f16")
    retargeted = ptx.replace(f".target {recipe.source}", f".target {recipe.target}", 1)
    return ptx, assemble(retargeted, recipe.target)


def build_one(recipe: Recipe, traced: Path, kept: Path | None) -> tuple[Kernel, bytes]:
    """A kernel's entry for the manifest, and its fatbin. Its PTX is saved in `kept`."""
    entry, (ptx, cubin) = recipe.entry, compile_cubin(recipe, traced)
    check_params(recipe, param_sizes(cubin, entry))
    if kept:
        replace_file(kept / f"{digest(cubin)}.ptx.gz", gzip.compress(ptx.encode(), 1))
    fatbin = wrap(cubin, recipe.target)
    params = " ".join(f"{name}:{kind}" for name, kind in recipe.params)
    shape = recipe.threads, recipe.smem_bytes, recipe.blocks_per_sm
    kernel = Kernel(recipe.name, entry, digest(fatbin), digest(cubin), *shape, params, recipe.facts)
    return kernel, fatbin
