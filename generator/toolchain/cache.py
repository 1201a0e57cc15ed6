"""Compiling many recipes, in a pool and through a cache of one file a key."""

import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from quack_aot.core.files import digest, replace_file
from quack_aot.core.pack import Kernel
from quack_aot.core.progress import track
from quack_aot.core.settings import compile_workers

from ..pool import Failure, Work, run_tasks
from ..spaces.recipe import Recipe
from .keys import cache_key

Built = tuple[Kernel, bytes]
COMPILE_LIMIT_S = 180
ATTEMPTS = 2


def compile_recipe(traced: Path, recipe: Recipe, report: Callable[[Any], None]) -> Built:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the result must not depend on the GPUs present
    from .build_one import build_one  # noqa: PLC0415  (only workers load the DSL)

    report(recipe.name)
    return build_one(recipe, traced)


def build(
    recipes: Iterable[Recipe],
    cache: Path,
    cold: bool = False,
    work: Work | None = None,
    limit_s: float = COMPILE_LIMIT_S,
) -> tuple[dict[str, Built], dict[str, str]]:
    """The kernels that compiled, and why each of the others did not, by name."""
    built, failed, missing = {}, {}, []
    for recipe in recipes:
        if not cold and (cached := read_entry(cache / cache_key(recipe))):
            built[recipe.name] = cached
        else:
            missing.append(recipe)
    label = f"compile {len(missing)} kernels, {len(built)} cached"
    twins_last = sorted(missing, key=lambda recipe: recipe.bf16_twin is not None)
    with tempfile.TemporaryDirectory() as traced:
        work = work or functools.partial(compile_recipe, Path(traced))
        for recipe, result in track(with_retries(work, twins_last, limit_s), label, len(missing)):
            if isinstance(result, Failure):
                failed[recipe.name] = result.reason
            else:
                kernel, fatbin = built[recipe.name] = result
                entry = json.dumps(kernel).encode() + b"\n" + fatbin
                replace_file(cache / cache_key(recipe), entry)
    return dict(sorted(built.items())), failed


def with_retries(work: Work, tasks: list[Recipe], limit_s: float) -> Iterator[tuple[Recipe, Any]]:
    attempts = {recipe.name: ATTEMPTS for recipe in tasks}
    for recipe, result in run_tasks(work, tasks, compile_workers(), limit_s):
        attempts[recipe.name] -= 1
        if isinstance(result, Failure) and attempts[recipe.name]:
            tasks.append(recipe)
        else:
            yield recipe, result


def read_entry(path: Path) -> Built | None:
    """None if the entry is missing or damaged."""
    try:
        head, _, fatbin = path.read_bytes().partition(b"\n")
        kernel = Kernel(*json.loads(head))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return (kernel, fatbin) if digest(fatbin) == kernel.fatbin_sha256 else None
