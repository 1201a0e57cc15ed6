"""The environment variables. Each is read when it is needed, not on import."""

import ctypes
import os
import re
from pathlib import Path

_getenv = ctypes.PyDLL(None).getenv
_getenv.restype = ctypes.c_char_p


def _read(name: str) -> str:
    """Each new plan asks twice, and `os.environ` raises two errors for a name that is not set."""
    value = _getenv(name.encode())
    return os.fsdecode(value) if value else ""


def _flag(name: str) -> bool:
    return _read(name).lower() not in ("", "0", "false", "no", "off")


def print_autotuning() -> bool:
    return _flag("QUACK_PRINT_AUTOTUNING")


def record_file() -> str:
    return _read("QUACK_AOT_RECORD")


def pack_folders() -> tuple[Path, ...]:
    names = filter(None, os.environ.get("QUACK_AOT_PACKS", "").split(os.pathsep))
    return tuple(dict.fromkeys(Path(os.path.expanduser(x)).absolute() for x in names))


def force_cache_update() -> bool:
    return _flag("QUACK_FORCE_CACHE_UPDATE")


def shared_gpu() -> bool:
    return _flag("QUACK_AOT_SHARED_GPU")


def compile_workers() -> int:
    text = os.environ.get("QUACK_COMPILE_WORKERS", "").strip() or str(len(os.sched_getaffinity(0)))
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"QUACK_COMPILE_WORKERS must be a positive integer, got {text!r}")
    return int(text)


def stand_in() -> str:
    return os.environ.get("QUACK_AOT_STAND_IN", "").strip().lower()


def wanted_archs() -> list[str]:
    return re.findall(r"[^\s,;]+", os.environ.get("QUACK_AOT_ARCHS", "").lower())
