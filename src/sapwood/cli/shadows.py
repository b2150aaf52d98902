"""Keeps the files beside a script from standing in for the modules that Sapwood needs.

Python looks beside the script first. With a `statistics.py` there, `import statistics` must give that file to the
script, and the standard library's module to Sapwood. `sys.modules` has room for only one of them, so it holds the
script's. The installed one is kept aside, and is put there only while an import of Sapwood's runs.

Telling whose import it is takes a wrapper around `__import__`. A script with no such file beside it gets none.
This file imports only what Python and `typing` have loaded already, since it runs before anything is kept apart.
"""

import builtins
import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

_PACKAGES = {
    "sapwood": "chardet executing fsspec jinja2 numpy packaging pydantic pygraphviz rich",
    "fsspec": "backports isal lz4 lzmaffi snappy tqdm zstandard",
    "jinja2": "markupsafe",
    "pydantic": "annotated_types pydantic_core typing_extensions typing_inspection",
    "rich": "attr markdown_it mdurl pygments",
    "torch's compiler, which a replay loads": "colorama dill networkx optree sympy tabulate torchdistx triton",
    "sympy": "flint gmpy gmpy2 mpmath",
}
"""What each imports, or tries to. `test_every_module_that_only_sapwood_imports_may_be_beside_the_script` checks it.

Torch and the frameworks are left out: a copy of one beside the script is the one that Sapwood has to watch.
"""

_NEEDED = sys.stdlib_module_names.union(*(names.split() for names in _PACKAGES.values()))
_LIBRARIES = _NEEDED | {"sapwood", "torch"}

_separations: list["_Separation"] = []
"""The one that is at work in this process, if any."""


@contextlib.contextmanager
def without_working_directory() -> Iterator[None]:
    """Take the working directory, which `python -m sapwood` puts first, off the import path for the block."""
    whole = list(sys.path)
    with contextlib.suppress(OSError):  # the working directory is gone
        sys.path[:] = _path_without(os.getcwd())
    try:
        yield
    finally:
        sys.path[:] = whole


def keep_apart(folder: str) -> None:
    """From now on, give the modules in `folder` to the script, and installed ones of the same names to Sapwood."""
    if _separations:
        return
    names = {name for name in _NEEDED - _loaded_at_startup() if _is_shadowed(name, folder)}
    if names:
        _separations.append(_Separation(folder, names))
        _separations[0].install()


@contextlib.contextmanager
def folder_last() -> Iterator[None]:
    """Have the script's folder at the end of `sys.path` for a block that draws a page.

    Graphviz runs in a new interpreter that is given this path.
    """
    whole = list(sys.path)
    try:
        for separation in _separations:
            sys.path[:] = [*_path_without(separation.folder), separation.folder]
        yield
    finally:
        if _separations:
            sys.path[:] = whole


def carried(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that a process which unpickles it keeps the modules apart before it imports anything."""
    if not _separations:
        return function
    return functools.partial(_call, _separations[0], function)


def _call(_: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class _Separation:
    """Two modules for each of `names`: the script's in `folder`, and the installed one."""

    def __init__(self, folder: str, names: set[str]) -> None:
        self.folder = folder
        self._names = names
        self._aside: dict[str, ModuleType] = {}
        """The installed modules and their submodules, while the script's are in `sys.modules`."""
        self._is_swapped = False
        self._python_import = builtins.__import__
        self._python_import_module = importlib.import_module

    def __reduce__(self) -> tuple[Any, ...]:
        return keep_apart, (self.folder,)

    def install(self) -> None:
        """Put aside what the command has imported so far, and wrap the two ways to import."""
        files = {name: getattr(sys.modules.get(name), "__file__", None) or "" for name in self._names}
        self._aside = _take_modules({name for name, file in files.items() if not self._is_beside_script(name, file)})
        builtins.__import__ = self._import
        importlib.import_module = self._import_module

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        """Find the installed module. As an import hook, this also sees the imports of C code, such as NumPy's."""
        if name not in self._names:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, _path_without(self.folder))
        if spec is not None:
            return spec
        if sys._getframe(2).f_code is importlib.util.find_spec.__code__:  # it only asks, and runs nothing
            return None
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)  # or Python would run the script's file

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        is_statement = globals is not None and fromlist != []  # pickle passes that, for a class of the script's
        if is_statement and self._needs_swap("." * level + name, globals.get("__package__")):
            with self._swapped():
                return self._python_import(name, globals, locals, fromlist, level)
        return self._python_import(name, globals, locals, fromlist, level)

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        if self._needs_swap(name, package):
            with self._swapped():
                return self._python_import_module(name, package)
        return self._python_import_module(name, package)

    def _needs_swap(self, name: str, package: str | None) -> bool:
        """Tell whether this import is Sapwood's, and is of a hidden module or of a new one, which may import those."""
        if self._is_swapped:
            return False
        with contextlib.suppress(ImportError):  # the import itself will say so
            name = importlib.util.resolve_name(name, package)
        top = name.partition(".")[0]
        is_new = top in _LIBRARIES and name not in sys.modules
        return (is_new or top in self._names) and self._is_called_by_sapwood()

    def _is_called_by_sapwood(self) -> bool:
        """Tell whether the stack leads to Sapwood through libraries alone."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            module = str(frame.f_globals.get("__name__") or "")  # generated code, such as a template's, has none
            top = module.partition(".")[0]
            if top == "sapwood" and module != __name__:
                return module not in ("sapwood.cli.script", "sapwood._imports")  # which run the script and its imports
            if top and top not in _LIBRARIES:
                return False
            if self._is_beside_script(top, frame.f_code.co_filename):
                return False
            frame = frame.f_back
        return False

    def _is_beside_script(self, name: str, file: str) -> bool:
        stem = os.path.join(self.folder, name)
        return name in self._names and file.startswith((stem + ".", stem + os.sep))

    @contextlib.contextmanager
    def _swapped(self) -> Iterator[None]:
        """Have the installed modules in `sys.modules` for the block."""
        self._is_swapped = True
        scripts = _take_modules(self._names)
        sys.modules.update(self._aside)
        sys.meta_path.insert(0, self)
        had_pydantic = "pydantic_core" in sys.modules
        try:
            yield
            if not had_pydantic and "pydantic_core" in sys.modules:
                # Its Rust code takes `decimal` from sys.modules at its first use, and panics over the script's.
                sys.modules["pydantic_core"].to_jsonable_python(None)
        finally:
            sys.meta_path.remove(self)
            self._aside = _take_modules(self._names)
            sys.modules.update(scripts)
            self._is_swapped = False


def _loaded_at_startup() -> set[str]:
    """List the modules that `python` would have loaded before the script too. `site` is the last to finish."""
    names = list(sys.modules)
    if "site" not in names:
        return set()
    return set(names[: names.index("site") + 1])


def _is_shadowed(name: str, folder: str) -> bool:
    if name in sys.builtin_module_names or importlib.machinery.FrozenImporter.find_spec(name):
        return False
    spec = importlib.machinery.PathFinder.find_spec(name, [folder])
    return spec is not None and spec.origin is not None  # a folder with no __init__.py hides nothing


def _path_without(folder: str) -> list[str]:
    """Give `sys.path` less `folder`, unless the standard library is there."""
    real = os.path.realpath(folder)
    if real == os.path.realpath(os.path.dirname(os.__file__)):
        return list(sys.path)
    return [entry for entry in sys.path if os.path.realpath(entry) != real]


def _take_modules(names: set[str]) -> dict[str, ModuleType]:
    """Take the modules `names` and their submodules out of `sys.modules`."""
    return {each: sys.modules.pop(each) for each in list(sys.modules) if each.partition(".")[0] in names}
