"""Paths (local ones and fsspec URLs) and the one atomic writer."""

import contextlib
import errno
import io
import os
import posixpath
import secrets
import shutil
from collections.abc import Iterator
from typing import BinaryIO, cast

import fsspec
from fsspec.implementations.local import LocalFileSystem

PathLike = str | os.PathLike[str]

PARTIAL_SUFFIX = ".sapwood-partial"
"""Ends the name of a file that is still being written, or whose writer was killed."""


def resolve(path: PathLike) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system that holds `path`, and the name of the path in it."""
    text = os.fspath(path)
    if "://" not in text:  # fsspec would read a `::` in a local name as a chain of URLs
        return LocalFileSystem(), os.path.abspath(os.path.expanduser(text))
    return cast(tuple[fsspec.AbstractFileSystem, str], fsspec.url_to_fs(text))


def pinned(path: PathLike) -> str:
    """`path` as text that goes on meaning the same place when the working directory changes."""
    text = os.fspath(path)
    return text if "://" in text else resolve(text)[1]


def open_binary(path: PathLike) -> BinaryIO:
    """Open `path` for reading."""
    fs, name = resolve(path)
    return open(name, "rb") if isinstance(fs, LocalFileSystem) else cast(BinaryIO, fs.open(name, "rb"))


def names_in(folder: PathLike) -> list[str]:
    """What is in `folder` now, in order; nothing if there is no such folder."""
    fs, path = resolve(folder)
    fs.invalidate_cache()
    try:
        return sorted(posixpath.basename(name.rstrip("/")) for name in fs.ls(path, detail=False))
    except FileNotFoundError:
        return []


def remove(path: PathLike) -> None:
    """Delete the file `path`, if it is there."""
    fs, name = resolve(path)
    with contextlib.suppress(FileNotFoundError):
        fs.rm_file(name)


def open_to_append(path: PathLike) -> BinaryIO:
    """Open the text file `path` to add lines to it, after ending a last line that a killed writer left open."""
    ensure_parents(path)
    fs, name = resolve(path)
    last = fs.cat_file(name, start=-1) if fs.isfile(name) and fs.size(name) else b"\n"
    # Unbuffered, so that each line is one write at the end of the file, from a forked worker too.
    file = open(name, "ab", buffering=0) if isinstance(fs, LocalFileSystem) else fs.open(name, "ab")  # noqa: SIM115
    if last != b"\n":
        file.write(b"\n")
    return cast(BinaryIO, file)


def ensure_parents(*paths: PathLike) -> None:
    """Make the missing folders above each path. Safe from many threads and processes at once."""
    for path in paths:
        fs, name = resolve(path)
        if parent := posixpath.dirname(name.replace(os.sep, "/")):
            fs.makedirs(parent, exist_ok=True)


@contextlib.contextmanager
def atomic_write(path: PathLike, *, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Give a file whose content appears at `path` whole, when the block ends without an error, or not at all.

    With `overwrite=False`, a file that is already there stays and FileExistsError is raised. Away from the
    local disk the last step is the file system's own move, which need not be atomic: a format that must
    survive a kill there has to detect a torn file.
    """
    ensure_parents(path)
    fs, name = resolve(path)
    local = isinstance(fs, LocalFileSystem)
    if fs.isdir(name):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
    name = os.path.realpath(name) if local else name  # write through a symbolic link, not over it
    folder, base = os.path.split(name) if local else posixpath.split(name)
    partial = posixpath.join(folder, f".{base[:48]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with open(partial, "xb") if local else fs.open(partial, "wb") as file:
            yield file
            if local:
                file.flush()
                os.fsync(file.fileno())
        if local:
            _publish(partial, name, overwrite)
        else:
            _move(fs, partial, name, overwrite)
    finally:
        with contextlib.suppress(OSError):
            fs.rm_file(partial)


def start_sync(file: BinaryIO) -> None:
    """Have the disk start on what was written so far, without waiting for it, where the system can."""
    if isinstance(file, io.BufferedWriter) and hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _move(fs: fsspec.AbstractFileSystem, partial: str, name: str, overwrite: bool) -> None:
    existed = fs.exists(name)
    if existed and not overwrite:
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), name)
    try:
        if any(character in partial + name for character in "*?["):  # `mv` would take these for patterns
            fs.cp_file(partial, name)
        else:
            fs.mv(partial, name)
    except BaseException:
        if not existed:  # the move may be a copy that stopped half way
            with contextlib.suppress(OSError):
                fs.rm_file(name)
        raise


def _publish(partial: str, name: str, overwrite: bool) -> None:
    if overwrite:
        with contextlib.suppress(OSError):
            shutil.copymode(name, partial)
        os.replace(partial, name)
    else:
        try:
            os.link(partial, name)  # unlike a rename, this fails when the name is taken
        except FileExistsError:
            raise
        except OSError:  # no hard links here: claim the name, then fill it
            open(name, "xb").close()
            os.replace(partial, name)
    with contextlib.suppress(OSError):  # not every system can sync a folder
        folder = os.open(os.path.dirname(name), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
