"""Runs `support.scenarios`, each in a process with no home and a time limit."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import support

LIMIT_S = 90
ANYWHERE = [
    "import_fork_call",
    "first_call_in_eight_threads",
    "first_calls_of_each_form_in_eight_threads",
    "first_row_calls_in_eight_threads",
]
ON_A_GPU = [
    *ANYWHERE,
    "first_call_in_capture",
    "green_contexts",
    "half_the_sms_held",
    "two_streams_with_scratch",
]
SCRIPT = "import torch, support.watch_writes, support.scenarios; support.scenarios.main()"


@contextlib.contextmanager
def started(names, device, tmp_path_factory):
    """They all start at once, as most of their time is spent importing torch."""
    paths = [str(Path(support.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    paths = [os.path.abspath(x) for x in os.pathsep.join(filter(None, paths)).split(os.pathsep)]
    env = os.environ | {"HOME": os.devnull, "PYTHONPATH": os.pathsep.join(paths)}
    children, deadline = {}, time.monotonic() + LIMIT_S
    for name in names:
        log = tmp_path_factory.mktemp(name) / "log"
        with log.open("w") as output:
            command = [sys.executable, "-B", "-c", SCRIPT, name, device]
            options = {"stdout": output, "stderr": output, "start_new_session": True}
            children[name] = subprocess.Popen(command, cwd=log.parent, env=env, **options), log

    def finish(name):
        child, log = children[name]
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(max(0, deadline - time.monotonic()))
        if child.returncode == os.EX_UNAVAILABLE:
            pytest.skip(f"this torch cannot run {name}")
        assert child.returncode == 0, (
            "it hung\n" if child.poll() is None else ""
        ) + log.read_text()

    try:
        yield finish
    finally:
        for child, _ in children.values():
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()


@pytest.fixture(scope="module")
def finish_emulated(libcuda, tmp_path_factory):
    with started(ANYWHERE, "emulated", tmp_path_factory) as finish:
        yield finish


@pytest.fixture(scope="module")
def finish_on_gpu(tmp_path_factory):
    with started(ON_A_GPU, "cuda", tmp_path_factory) as finish:
        yield finish


@pytest.mark.parametrize("name", ANYWHERE)
def test_emulated(finish_emulated, name):
    finish_emulated(name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_GPU)
def test_on_the_gpu(finish_on_gpu, name):
    finish_on_gpu(name)
