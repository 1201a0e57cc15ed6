"""The environment variables. Each is read when it is needed, not on import."""

import os
import re
from pathlib import Path

PRINT_AUTOTUNING, RECORD = "QUACK_PRINT_AUTOTUNING", "QUACK_AOT_RECORD"


def _flag(name: str) -> bool:
    return os.environ.get(name, "").lower() not in ("", "0", "false", "no", "off")


def print_autotuning() -> bool:
    return _flag(PRINT_AUTOTUNING)


def record_file() -> str:
    return os.environ.get(RECORD, "")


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
