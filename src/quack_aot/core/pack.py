"""The pack: one architecture's fatbins, manifest and tables in a folder. See docs/formats.md."""

import functools
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from .errors import PackError
from .files import digest, replace_file
from .gpu import Gpu
from .table import Table, check_format

PACK_FORMAT = 1
MANIFEST = "manifest.json"
PARAM_BYTES = {"map": 128, "ptr": 8, "i64": 8, "i32": 4, "f32": 4}


class Kernel(NamedTuple):
    """A kernel's entry in the manifest."""

    name: str
    entry: str
    fatbin_sha256: str
    cubin_sha256: str
    threads: int
    smem_bytes: int
    blocks_per_sm: int
    params: str
    """`name:type name:type ...`, in the cubin's order. The planner binds them by name."""
    facts: Mapping[str, Any]
    """What else a launch must know, such as TMA boxes, and what the kernel assumes of inputs."""

    @property
    def short_hash(self) -> str:
        """How tables and timings name this very cubin."""
        return self.cubin_sha256[:12]


class Pack:
    """An opened pack. Each file is checked against the manifest's hash when it is read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        path = folder / MANIFEST
        try:
            manifest = json.loads(self._read(MANIFEST))
            check_format(manifest["format"], PACK_FORMAT, path)
            if manifest.pop("sha256") != _content_hash(manifest):
                raise ValueError("its content does not match its hash")
            self.arch: str = manifest["arch"]
            signatures = manifest["signatures"]
            self.kernels = {
                name: Kernel(name=name, **{**entry, "params": signatures[entry["params"]]})
                for name, entry in manifest["kernels"].items()
            }
            self.gpus = {slug: Gpu.from_json(x["gpu"]) for slug, x in manifest["tables"].items()}
            self._table_hashes = {slug: x["sha256"] for slug, x in manifest["tables"].items()}
        except (ValueError, LookupError, TypeError) as error:
            raise PackError(f"{path} is damaged: {error}") from error

    def fatbin(self, name: str) -> bytes:
        return self._read(f"kernels/{name}.fatbin", self.kernels[name].fatbin_sha256)

    def table(self, slug: str) -> Table:
        name = f"tables/{slug}.json"
        return Table.from_json(self._read(name, self._table_hashes[slug]), self.folder / name)

    def nearest_table(self, gpu: Gpu) -> Table | None:
        """The GPU's own table, else that of the most similar card, or None if there is none."""
        if gpu.slug in self.gpus:
            return self.table(gpu.slug)
        slug = min(self.gpus, key=lambda slug: gpu.distance(self.gpus[slug]), default=None)
        return self.table(slug) if slug else None

    def _read(self, name: str, sha256: str | None = None) -> bytes:
        path = self.folder / name
        try:
            data = path.read_bytes()
        except OSError as error:
            raise PackError(f"cannot read {path}: {error.strerror}") from error
        if sha256 is not None and digest(data) != sha256:
            raise PackError(f"{path} is damaged: it does not match its hash in {MANIFEST}")
        return data


@functools.cache
def shipped_packs() -> dict[str, Path]:
    """The folder of each architecture's pack in this installation."""
    root = resources.files("quack_aot").joinpath("packs")
    archs = sorted(folder.name for folder in root.iterdir()) if root.is_dir() else []
    return {arch: Path(str(root.joinpath(arch).joinpath(MANIFEST))).parent for arch in archs}


def write_pack(
    folder: Path, arch: str, kernels: Iterable[tuple[Kernel, bytes]], tables: Iterable[Table] = ()
) -> None:
    """Write a pack, the manifest last. Files of an older pack that it does not name are removed."""
    signatures: dict[str, int] = {}
    manifest: dict[str, Any] = {"format": PACK_FORMAT, "arch": arch, "kernels": {}, "tables": {}}
    files = {}
    for kernel, fatbin in kernels:
        files[folder / "kernels" / f"{kernel.name}.fatbin"] = fatbin
        entry = kernel._replace(params=signatures.setdefault(kernel.params, len(signatures)))  # type: ignore[arg-type]
        manifest["kernels"][kernel.name] = dict(zip(entry._fields[1:], entry[1:], strict=True))
    for table in tables:
        files[folder / "tables" / f"{table.gpu.slug}.json"] = data = table.to_json()
        manifest["tables"][table.gpu.slug] = {"sha256": digest(data), "gpu": asdict(table.gpu)}
    manifest["signatures"] = list(signatures)
    manifest["sha256"] = _content_hash(manifest)
    files[folder / MANIFEST] = json.dumps(manifest).encode()
    for path, data in files.items():
        replace_file(path, data)
    for stale in {*folder.glob("kernels/*.fatbin"), *folder.glob("tables/*.json")} - set(files):
        stale.unlink()


def _content_hash(manifest: Mapping[str, Any]) -> str:
    return digest(json.dumps(manifest).encode())
