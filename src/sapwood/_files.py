"""Paths (local ones and fsspec URLs) and the one atomic writer."""

import contextlib
import errno
import io
import os
import posixpath
import re
import secrets
import shutil
import socket
import sys
import tempfile
import time
import warnings
import zlib
from collections.abc import Collection, Iterator
from typing import BinaryIO, cast

import fsspec
from fsspec.implementations.local import LocalFileSystem

PathLike = str | os.PathLike[str]

PARTIAL = re.compile(r"\.(?P<name>.+)\.[0-9a-f]{8}(?:-(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9}))?\.sapwood-partial")
"""The name of a file that is still being written, or whose writer was killed. Older releases named no writer."""

_PATIENCE = 3600
"""Seconds without a change after which a writer on another machine is taken for dead."""

_writing: set[str] = set()
"""The partial files that this process is at work on."""


def resolve(path: PathLike) -> tuple[fsspec.AbstractFileSystem, str]:
    """Find the file system that holds `path`, and the name of the path in it."""
    text = os.fspath(path)
    if "://" not in text:  # fsspec would read a `::` in a local name as a chain of URLs
        return LocalFileSystem(), os.path.abspath(os.path.expanduser(text))
    return cast(tuple[fsspec.AbstractFileSystem, str], fsspec.url_to_fs(text))


def pinned(path: PathLike) -> str:
    """Give `path` as text that goes on meaning the same place when the working directory changes."""
    text = os.fspath(path)
    return text if "://" in text else resolve(text)[1]


def open_binary(path: PathLike, *, block_size: int | None = None) -> BinaryIO:
    """Open `path` for reading. A store fetches `block_size` bytes ahead of each read; by default, many megabytes."""
    fs, name = resolve(path)
    if isinstance(fs, LocalFileSystem):
        return open(name, "rb")
    return cast(BinaryIO, fs.open(name, "rb", block_size=block_size))


def exists(path: PathLike) -> bool:
    """Tell whether something is at `path` now."""
    fs, name = resolve(path)
    fs.invalidate_cache()
    return bool(fs.exists(name))


def modified(path: PathLike) -> float | None:
    """Tell when the file last changed, in seconds; None if its store does not say."""
    fs, name = resolve(path)
    try:
        return float(fs.modified(name).timestamp())
    except NotImplementedError:
        return None


def names_in(folder: PathLike) -> list[str]:
    """List what is in `folder` now, in order; nothing if there is no such folder."""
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
    local = isinstance(fs, LocalFileSystem)
    appends = local or _can_append(fs, name)
    fs.invalidate_cache()
    try:
        old = fs.cat_file(name, start=-1 if appends else None) if fs.size(name) else b""
    except FileNotFoundError:
        old = b""
    # Unbuffered, so that each line is one write at the end of the file, from a forked worker too.
    file = open(name, "ab", buffering=0) if local else fs.open(name, "ab" if appends else "wb")  # noqa: SIM115
    if not appends:  # such a store keeps the old object until the new one is closed
        file.write(old)
    if old and not old.endswith(b"\n"):
        file.write(b"\n")
    return cast(BinaryIO, file)


def ensure_parents(*paths: PathLike) -> None:
    """Make the missing folders above each path. Safe from many threads and processes at once."""
    for path in paths:
        fs, name = resolve(path)
        if parent := posixpath.dirname(name.replace(os.sep, "/")):
            fs.makedirs(parent, exist_ok=True)


def check_writable(folder: PathLike) -> None:
    """Raise the error that writing a file in `folder` would, and leave nothing behind.

    A folder that is not there yet is not made: the nearest one above it is tried in its place.
    """
    fs, path = resolve(folder)
    while True:
        try:
            return _try_writing_in(fs, path)
        except FileNotFoundError:
            parent = os.path.dirname(path)
            is_there = os.path.lexists(path) if isinstance(fs, LocalFileSystem) else fs.exists(path)
            if is_there or parent in ("", path):
                raise
            path = parent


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
    if local and overwrite and os.path.exists(name) and not os.path.isfile(name):
        with open(name, "wb") as stream:  # a pipe, or a device such as /dev/null, must not be replaced by a file
            yield stream
        return
    name = os.path.realpath(name) if local else name  # write through a symbolic link, not over it
    with _partial_beside(fs, name) as partial:
        with open(partial, "xb") if local else fs.open(partial, "wb") as file:
            yield file
            if local:
                file.flush()
                _sync(file.fileno())
        if local:
            _publish(partial, name, overwrite)
        else:
            _move(fs, partial, name, overwrite)


def write_bytes(path: PathLike, data: bytes) -> None:
    with atomic_write(path) as file:
        file.write(data)


def remove_dead_partials(folder: str, names: re.Pattern[str], torn: Collection[str] = ()) -> None:
    """Delete what killed writers of the files `names` left in `folder`, and nothing of a writer that is at work.

    Such a writer may also have claimed the file's own name, or copied a part to it. The caller knows which are `torn`.
    """
    fs, path = resolve(folder)
    present = names_in(folder)
    for partial in filter(None, map(PARTIAL.fullmatch, present)):
        with contextlib.suppress(OSError):  # left for the next time
            if names.fullmatch(name := partial["name"]) and _is_dead(folder, partial):
                if name in torn or (name in present and _is_claimed_by(fs, posixpath.join(path, name), partial[0])):
                    remove(posixpath.join(folder, name))
                remove(posixpath.join(folder, partial[0]))


def start_sync(file: BinaryIO) -> None:
    """Have the disk start on what was written so far, without waiting for it, where the system can."""
    if isinstance(file, io.BufferedWriter) and hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def _partial_beside(fs: fsspec.AbstractFileSystem, name: str) -> Iterator[str]:
    """Give a path that is this writer's alone, and is deleted when the block ends."""
    folder, base = os.path.split(name) if isinstance(fs, LocalFileSystem) else posixpath.split(name)
    partial = f".{base[:48]}.{secrets.token_hex(4)}-{_host()}-{os.getpid()}.sapwood-partial"
    _writing.add(partial)
    try:
        yield posixpath.join(folder, partial)
    finally:
        with contextlib.suppress(OSError):
            fs.rm_file(posixpath.join(folder, partial))
        _writing.discard(partial)


def _try_writing_in(fs: fsspec.AbstractFileSystem, folder: str) -> None:
    if isinstance(fs, LocalFileSystem):
        tempfile.TemporaryFile(dir=folder).close()  # it has no name, so not even a kill leaves it there
        return
    with _partial_beside(fs, posixpath.join(folder, "trial")) as scratch, fs.open(scratch, "wb") as file:
        file.write(b"\n")


def _host() -> str:
    """Make a tag that processes share if they see the same process ids: those of one machine, or one container."""
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return f"{zlib.crc32(os.fsencode(socket.gethostname() + namespace)):08x}"


def _is_dead(folder: str, partial: re.Match[str]) -> bool:
    if partial["host"] is None:
        return True
    if partial["host"] != _host() or os.name != "posix":
        changed = modified(posixpath.join(folder, partial[0]))
        return changed is not None and time.time() - changed > _PATIENCE
    if int(partial["pid"]) == os.getpid():  # a restarted container gives out the same ids
        return partial[0] not in _writing
    try:
        os.kill(int(partial["pid"]), 0)  # sends nothing
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _can_append(fs: fsspec.AbstractFileSystem, name: str) -> bool:
    """Try appending to a scratch file, since some stores take the mode "ab" and then write over what is there."""
    with _partial_beside(fs, name) as scratch, warnings.catch_warnings(action="ignore"):
        try:
            for _ in range(2):
                with fs.open(scratch, "ab") as file:
                    file.write(b"\n")
            return bool(fs.cat_file(scratch) == b"\n\n")
        except Exception:  # each store's client has its own way to refuse
            return False


def _move(fs: fsspec.AbstractFileSystem, partial: str, name: str, overwrite: bool) -> None:
    fs.invalidate_cache()
    existed = fs.exists(name)
    if existed and not overwrite:
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), name)
    if not overwrite:
        _claim(fs, name, posixpath.basename(partial))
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


def _claim(fs: fsspec.AbstractFileSystem, name: str, partial: str) -> None:
    """Create `name` in the mode that a store grants to one writer only, if it has that mode. A move has none."""
    try:
        with fs.open(name, "xb") as file:
            file.write(os.fsencode(partial))
    except (ValueError, NotImplementedError):
        return
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOTSUP):
            with contextlib.suppress(OSError):
                if _is_claimed_by(fs, name, partial):  # the store did it, and its answer was lost
                    fs.rm_file(name)
            raise


def _is_claimed_by(fs: fsspec.AbstractFileSystem, name: str, partial: str) -> bool:
    return bool(fs.size(name) == len(os.fsencode(partial)) and fs.cat_file(name) == os.fsencode(partial))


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
            _claim(LocalFileSystem(), name, os.path.basename(partial))
            os.replace(partial, name)
    with contextlib.suppress(OSError):  # not every system can sync a folder
        folder = os.open(os.path.dirname(name), os.O_RDONLY)
        try:
            _sync(folder)
        finally:
            os.close(folder)


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # a network disk has only fsync
                raise
    os.fsync(descriptor)
