"""Waits for a script to import a module. It may first set variables, such as OMP_NUM_THREADS, that torch reads then."""

import importlib.machinery
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any


class AfterImport:
    """An import hook that calls `then` when `module` has loaded, and no module of package `idle` is half imported."""

    def __init__(self, module: str, then: Callable[[], None], *, idle: str | None = None) -> None:
        self._module, self._then, self._idle = module, then, idle
        self._thread = os.getpid(), threading.get_ident()  # torch's modes belong to the thread that enters them
        self._finding = False
        self._loading = 0

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        wanted = name == self._module or (self._idle is not None and name.startswith(f"{self._idle}."))
        if not wanted or self._finding or self._thread != (os.getpid(), threading.get_ident()):
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None and isinstance(loader := spec.loader, importlib.machinery.SourceFileLoader):
            vars(loader)["exec_module"] = lambda module: self._load(loader, module)  # each module has its own loader
        return spec

    def _load(self, loader: importlib.machinery.SourceFileLoader, module: ModuleType) -> None:
        del vars(loader)["exec_module"]
        self._loading += 1
        try:
            loader.exec_module(module)
        finally:
            self._loading -= 1
        if not self._loading and self._module in sys.modules:
            self._then()
