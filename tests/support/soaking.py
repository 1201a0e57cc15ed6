"""Enough of `torch.cuda` for the soak to run on the CPU's tensors."""

import contextlib
import functools
import importlib
import os
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from quack_aot.testing import row_case, tensors
from quack_aot.testing.soak import run, streams

from . import packs
from .fake_driver import Card, FakeDriver, Library
from .interpreted import extent, memory


class Stream:
    def wait_stream(self, other):
        pass


class GraphTimer:
    """What it captures runs only when it is replayed."""

    stream = Stream()

    def capture(self, call, calls):
        return SimpleNamespace(replay=lambda: [call(i) for i in range(calls)])

    def renew_pool(self):
        pass


def run_into(launch, op, inputs, options, config, into):
    """Tell the interpreter that it may write these results."""
    memory.forget()
    memory.results += [extent(x) for x in into or () if x is not None]
    return launch(op, inputs, options, config, into)


def pretend_cuda(monkeypatch):
    answers = {
        **dict.fromkeys(("set_device", "synchronize", "_sleep", "empty_cache")),
        "is_available": True,
        "default_stream": Stream(),
        "stream": contextlib.nullcontext(),
        **dict.fromkeys(("current_device", "memory_allocated", "memory_reserved"), 0),
        "mem_get_info": (0, 0),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(tensors, "DEVICE", "cpu")
    monkeypatch.setattr(streams, "shared_timer", GraphTimer)
    monkeypatch.setattr(row_case, "run", functools.partial(run_into, row_case.run))


def soak_that_hangs(order, report):
    """For a worker process. The call that HANG names never returns."""
    driver = FakeDriver(list(packs.shipped().kernels.values()), [Card()])
    with tempfile.TemporaryDirectory() as folder:
        Library(Path(folder)).driver = driver
    with contextlib.suppress(ImportError):  # torch 2.6 would ask the pretended GPU for its name
        importlib.import_module("transformers.modeling_utils")
    patch, make = pytest.MonkeyPatch(), run.SoakCall.make
    pretend_cuda(patch)

    def hang(call):
        make(call)
        if call.number == int(os.environ["HANG"]):
            threading.Event().wait()

    patch.setattr(run.SoakCall, "make", hang)
    return run.soak(order._replace(largest=16), report)
