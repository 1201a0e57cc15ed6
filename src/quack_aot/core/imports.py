"""Running a function once another library's module is loaded, without being the one to load it."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]


class ImportWatcher(importlib.abc.MetaPathFinder):
    """Lets the usual finders load a module, and then calls those that wait for it."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callback]] = {}
        self.searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting or name in self.searching:
            return None
        self.searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching.remove(name)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            for callback in self.waiting.pop(name, ()):
                callback(module)

        spec.loader.exec_module = execute_and_call
        return spec


WATCHER = ImportWatcher()
sys.meta_path.insert(0, WATCHER)


def after_import(name: str, callback: Callback) -> None:
    """Call it with the module: now if that is loaded, or else when someone imports it."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        WATCHER.waiting.setdefault(name, []).append(callback)
