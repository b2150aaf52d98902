"""One run's share of a folder of cores: which names it takes, and which cores it deletes.

Many runs may use one folder, as those of a sweep do. A run deletes only what it has written itself, and never its first
core, which usually shows the cause of the later ones. With `keep=2`, faults at steps 3, 5, 8 and 9 leave `step-3`,
`step-8` and `step-9`. The name `step-5` is then listed in the file `.pruned`, and another run's fault at that step
gets `step-5-2`. So an old report never leads to a stranger's core.
"""

import contextlib
import itertools
import os
import pathlib
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from sapwood import _files
from sapwood._state import file as stored
from sapwood.guard.core import contents

_NAME = re.compile(r"step-\d+(?:-rank-\d+)?(?:-\d+)?")
_PRUNED = ".pruned"


class Folder:
    """Stores cores in `path`, taken from the working directory of now. The first and the newest `keep` stay."""

    def __init__(self, path: str, keep: int) -> None:
        self._given = path
        self._path = path
        with contextlib.suppress(OSError):  # the working directory is gone, which `check` reports
            self._path = _files.pinned(path)
        self._keep = keep
        self._own: dict[str, float | None] = {}
        """The names of this run's cores, the oldest first, and when each was written."""

    def check(self) -> None:
        """Raise what would keep a core from being written. It leaves nothing behind."""
        _files.check_writable(self._path)

    def add(self, name: str, content: dict[str, Any]) -> pathlib.Path | str:
        """Store a new core under `name`, or under `name-2` and so on if that was ever taken, and say where."""
        name = self._store_under_free_name(name, content)
        with contextlib.suppress(Exception):  # each store has its own errors, and the core is safe by now
            self._own[name] = _files.modified(self._path_of(name))
            self._prune()
        return self._location_of(name)

    def replace(self, location: _files.PathLike, content: dict[str, Any]) -> None:
        """Store `content` in the place of the core for which `add` has given `location`."""
        name = os.path.basename(location)
        stored.write(self._path_of(name), contents.KIND, contents.VERSION, content)
        self._own[name] = _files.modified(self._path_of(name))

    def _path_of(self, name: str) -> str:
        return posixpath.join(self._path, name)

    def _location_of(self, name: str) -> pathlib.Path | str:
        """Give the path as the user spelled it, unless that now means another place."""
        with contextlib.suppress(OSError):
            if os.path.abspath(self._given) == self._path:
                return pathlib.Path(self._given, name)
        return contents.location(self._path_of(name))

    def _store_under_free_name(self, name: str, content: dict[str, Any]) -> str:
        # In this order, since a name is listed as pruned before its file goes.
        taken = set(_files.names_in(self._path))
        taken |= self._pruned_names()
        free = (candidate for candidate in _numbered(name) if candidate not in taken)
        while True:
            candidate = next(free)
            path = self._path_of(candidate)
            try:
                stored.write(path, contents.KIND, contents.VERSION, content, overwrite=False)
                return candidate
            except FileExistsError:  # another run was quicker
                if not _files.exists(path):  # no: it is the folder's name that a file has
                    raise

    def _pruned_names(self) -> set[str]:
        if not _files.exists(self._path_of(_PRUNED)):
            return set()
        with _files.open_binary(self._path_of(_PRUNED)) as file:
            return set(file.read().decode(errors="replace").split())

    def _prune(self) -> None:
        _files.remove_dead_partials(self._path, _NAME)
        for name in list(self._own)[1 : -self._keep]:
            if self._is_as_written(name):
                with _files.open_to_append(self._path_of(_PRUNED)) as file:
                    file.write(f"{name}\n".encode())
                _files.remove(self._path_of(name))
                _files.remove(self._path_of(f"{name}.html"))
            del self._own[name]

    def _is_as_written(self, name: str) -> bool:
        """Tell whether the file is still this run's. The user may have emptied the folder for another."""
        path = self._path_of(name)
        return _files.exists(path) and _files.modified(path) == self._own[name]


def _numbered(name: str) -> Iterator[str]:
    yield name
    for count in itertools.count(2):
        yield f"{name}-{count}"
