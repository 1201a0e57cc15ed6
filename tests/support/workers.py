"""Work for the generator's pools. A worker process imports it, so it cannot live in a test."""

import os
import signal
import time
import zlib
from pathlib import Path

from quack_aot.core.files import digest
from quack_aot.core.pack import Kernel
from quack_aot.generator.stages.timings import Race


def misbehave(how):
    if how == "hang":
        time.sleep(600)
    elif how == "crash":
        os.abort()
    elif how == "kill":
        signal.raise_signal(signal.SIGKILL)
    elif how == "raise":
        raise RuntimeError("it went wrong")


def double(task, report):
    report(f"before {task}")
    misbehave(task)
    return 2 * task


def fake_kernel(recipe):
    fatbin = recipe.name.encode()
    sizes = recipe.threads, recipe.smem_bytes, recipe.blocks_per_sm
    return Kernel(recipe.name, "entry", digest(fatbin), digest(fatbin), *sizes, "n:i32", {}), fatbin


def fake_compile(recipe, report):
    """The recipe's name says what happens. A name that is a path crashes on its first try."""
    report(recipe.name)
    misbehave(recipe.name)
    if recipe.name.startswith("/") and not Path(recipe.name).exists():
        Path(recipe.name).touch()
        misbehave("crash")
    return fake_kernel(recipe)


def fake_race(heat, report):
    """FAULTS, such as `option=hang option=wrong`, says which options misbehave."""
    faults = dict(word.split("=") for word in os.environ.get("FAULTS", "").split())
    results = {}
    for option, cubin in heat.options.items():
        report(option)
        misbehave(faults.get(option))
        results[f"{option}@{cubin}"] = faults.get(option, 10 + zlib.crc32(option.encode()) % 10)
    return Race(heat.problem, 12.0, results, heat.long)


def fake_check(task, report):
    fault = dict(word.split("=") for word in os.environ["FAULTS"].split()).get(task[1])
    misbehave(fault)
    return fault


def hang_after_a_slow_start(seconds, report):
    time.sleep(seconds)
    report("begun")
    time.sleep(3600)
