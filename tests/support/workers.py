"""Work for the generator's pools. A worker process imports it, so it cannot live in a test."""

import os
import signal
import time
import zlib
from pathlib import Path

from quack_aot.core.files import digest
from quack_aot.generator.tuning.runner.gpu_work import Readings
from quack_aot.packs.pack import Kernel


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


def fake_kernel(spec):
    fatbin = spec.name.encode()
    sizes = spec.threads, spec.smem_bytes, spec.blocks_per_sm
    return Kernel(spec.name, "entry", digest(fatbin), digest(fatbin), *sizes, "n:i32", {}), fatbin


def fake_compile(spec, report):
    """The spec's name says what happens. A name that is a path crashes on its first try."""
    report(spec.name)
    misbehave(spec.name)
    if spec.name.startswith("/") and not Path(spec.name).exists():
        Path(spec.name).touch()
        misbehave("crash")
    return fake_kernel(spec)


def fake_measurement(request, report):
    """FAULTS, such as `candidate=hang candidate=wrong`, says which candidates misbehave."""
    faults = dict(word.split("=") for word in os.environ.get("FAULTS", "").split())
    results = {}
    for candidate, cubin in request.candidates.items():
        report(candidate)
        misbehave(faults.get(candidate))
        results[f"{candidate}@{cubin}"] = faults.get(
            candidate, 10 + zlib.crc32(candidate.encode()) % 10
        )
    return request.measured(12.0, results)


def fake_check(request, report):
    fault = dict(word.split("=") for word in os.environ["FAULTS"].split()).get(request.problem)
    misbehave(fault)
    return Readings(request.problem, request.keyed(dict.fromkeys(request.candidates, fault or [])))


def hang_after_a_slow_start(seconds, report):
    time.sleep(seconds)
    report("begun")
    time.sleep(3600)
