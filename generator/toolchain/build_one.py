"""What a compile worker does. Importing this loads the DSL."""

from quack_aot.core.files import digest
from quack_aot.core.pack import Kernel

from ..kernels.trace import trace
from ..spaces.recipe import Recipe
from .binaries import check_params, param_sizes, wrap


def build_one(recipe: Recipe) -> tuple[Kernel, bytes]:
    """A kernel's entry for the manifest, and its fatbin."""
    entry, cubin = trace(recipe)
    check_params(recipe, param_sizes(cubin, entry))
    fatbin = wrap(cubin, recipe.arch)
    params = " ".join(f"{name}:{kind}" for name, kind in recipe.params)
    shape = recipe.threads, recipe.smem_bytes, recipe.blocks_per_sm
    kernel = Kernel(recipe.name, entry, digest(fatbin), digest(cubin), *shape, params, recipe.facts)
    return kernel, fatbin
