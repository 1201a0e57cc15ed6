"""Tuning under torchrun. For each model of GPU the lowest rank leads: it plans, keeps the timings
and writes the pack. The others run its requests.

Requests, kernels and results go through torchrun's store, so the hosts share no files. They go as
JSON and bytes, never as pickles.
"""

import contextlib
import datetime
import functools
import itertools
import json
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from quack_aot.core.errors import QuackError
from quack_aot.core.files import digest, replace_file
from quack_aot.core.gpu import Gpu

from ...toolchain.pool import START_LIMIT_S, Failure
from .gpu_work import GpuRequest, Readings
from .intruders import IN_USE, met_intruder
from .timings import Measurement
from .workers import Gone, GpuWorker, Result

POLL_S = 0.003
ANSWER_LIMIT_S = 2 * START_LIMIT_S
PACK_FILE = re.compile(r"((kernels|tables)/)?[\w-]+\.\w+")
RESULTS: dict[str, Callable[[Any], Result]] = {
    "Measurement": Measurement.from_json,
    "Readings": Readings.from_json,
    "Failure": lambda fields: Failure(**fields),
}


def is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


class RankGroup:
    """The ranks whose GPUs are of one model."""

    def __init__(self, gpu: Gpu) -> None:
        from torch import distributed  # noqa: PLC0415

        limit = datetime.timedelta(seconds=START_LIMIT_S)
        try:
            store, self.rank, size = next(distributed.rendezvous("env://", timeout=limit))
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self.store: Any = distributed.PrefixStore(f"quack_aot/{attempt}", store)
            self.store.set(f"card/{self.rank}", card := f"{gpu.name} {gpu.sms}")
            self.ranks = [x for x in range(size) if self.store.get(f"card/{x}") == card.encode()]
        except RuntimeError as error:
            raise QuackError(f"the ranks did not all meet: {error}") from error
        self.leader = self.ranks[0]
        self._sent: set[str] = set()
        self._sending = threading.Lock()

    def workers(self) -> list[GpuWorker]:
        return [RemoteWorker(self, rank) for rank in self.ranks[1:]]

    @contextlib.contextmanager
    def present(self) -> Iterator[None]:
        """Tells the others when this rank leaves, for whatever reason."""
        try:
            yield
        finally:
            with contextlib.suppress(RuntimeError):
                self.store.set(f"left/{self.rank}", b"")

    def receive(self, key: str, rank: int, check: Callable[[], None]) -> Any:
        while not self.store.check([key]):
            check()
            if self.store.check([f"left/{rank}"]) and not self.store.check([key]):
                raise Gone(f"rank {rank} has left")
            time.sleep(POLL_S)
        message = json.loads(self.store.get(key))
        self.store.delete_key(key)
        return message

    def send_pack(self, folder: Path) -> str:
        """Each file goes once, under its hash. Returns the key of their list."""
        key = f"pack/{self.leader}/{folder.name}"
        with self._sending:
            if key not in self._sent:
                listing = {}
                for path in folder.rglob("*.*"):
                    data = path.read_bytes()
                    listing[str(path.relative_to(folder))] = name = digest(data)
                    if name not in self._sent:
                        self.store.set(f"file/{name}", data)
                        self._sent.add(name)
                self.store.set(key, json.dumps(listing))
                self._sent.add(key)
        return key

    def follow(self, worker: GpuWorker, scratch: Path) -> int:
        """Run the leader's requests until it leaves. Returns how many."""
        fetch = functools.cache(lambda name: self.store.get(f"file/{name}"))
        held, folder, count = "", scratch, 0
        with contextlib.closing(worker), contextlib.suppress(Gone, RuntimeError):
            for count in itertools.count():
                fields = self.receive(f"request/{self.rank}/{count}", self.leader, lambda: None)
                if (key := fields["pack"]) != held:
                    shutil.rmtree(scratch / "packs", ignore_errors=True)
                    held, folder = key, scratch / "packs" / str(count)
                    for name, sha256 in json.loads(self.store.get(key)).items():
                        if PACK_FILE.fullmatch(name):
                            replace_file(folder / name, fetch(sha256))
                result = worker.run(GpuRequest(**fields | {"pack": folder}), lambda: None)
                answer = json.dumps([type(result).__name__, result._asdict()])
                self.store.set(f"result/{self.rank}/{count}", answer)
        return count


class RemoteWorker:
    def __init__(self, rank_group: RankGroup, rank: int) -> None:
        self.rank_group, self.rank, self.counter = rank_group, rank, itertools.count()

    def run(self, request: GpuRequest, check: Callable[[], None]) -> Result:
        rank_group, place = self.rank_group, f"{self.rank}/{next(self.counter)}"
        limit = time.monotonic() + ANSWER_LIMIT_S

        def waiting() -> None:
            check()
            if time.monotonic() > limit:
                raise Gone(f"rank {self.rank} does not answer")

        try:
            sent = request._asdict() | {"pack": rank_group.send_pack(request.pack)}
            rank_group.store.set(f"request/{place}", json.dumps(sent))
            kind, fields = rank_group.receive(f"result/{place}", self.rank, waiting)
        except RuntimeError as error:
            raise Gone(f"rank {self.rank} cannot be reached: {error}") from error
        result = RESULTS[kind](fields)
        if isinstance(result, Failure) and met_intruder(result):
            return result._replace(
                reason=result.reason.replace(IN_USE, f"{IN_USE} of rank {self.rank}")
            )
        if isinstance(result, Failure) and result.step is None:
            raise Gone(f"rank {self.rank} cannot use its GPU: {result.reason}")
        return result

    def close(self) -> None:
        pass
