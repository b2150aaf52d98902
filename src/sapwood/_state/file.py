"""One `torch.save` file with a kind, a format version and a checksum: what checkpoints and cores are kept in.

The file is the dict `{"format": "sapwood KIND", "version": N, **content}`. `torch.save` makes a zip archive of
it, and the archive's comment is a seal: the CRC-32 of every byte before it.
"""

import contextlib
import itertools
import os
import pickle
import pickletools
import re
import struct
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

import torch

from sapwood._files import PathLike, atomic_write, open_binary
from sapwood._state.checksums import StrictReader, SummingWriter
from sapwood._text import printable
from sapwood._torch import is_out_of_memory

_SEAL = re.compile(rb"\x16\x00sapwood crc32=([0-9a-f]{8})")  # the length of the zip comment, then the comment
_SEAL_SIZE = 24
_END_RECORD_SIZE = 22  # of a zip archive with no comment
_HEAD_SIZE = 4096
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_SCALARS = {"BINUNICODE", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"}


class DamagedError(ValueError):
    """A file is not as it was written."""


def write(path: PathLike, kind: str, version: int, content: dict[str, Any], *, overwrite: bool = True) -> None:
    """Write `content`, already encoded, whole or not at all. A full disk is an OSError."""
    with atomic_write(path, overwrite=overwrite) as file, _Sealer(file) as sealer:
        torch.save({"format": f"sapwood {kind}", "version": version, **content}, cast(BinaryIO, sealer))
        sealer.seal()


def read(path: PathLike, kind: str, version: int) -> dict[str, Any]:
    """What `write` stored, on the CPU and still encoded, with its `"format"` and `"version"`. Runs no code.

    A file that is foreign, damaged or newer than `version` is a ValueError. A lack of memory or a failure of the store
    says nothing about the file, and is raised as itself.
    """
    name = printable(os.fspath(path))
    with _reading(path) as file:
        found = _header(file)
        if not found and _seal(file) is None:
            raise DamagedError(f"{name} is not a Sapwood {kind}, or is damaged from its first bytes on")
        if not _is_whole(file):
            raise _changed(path)
        if found.get("format") != f"sapwood {kind}":
            raise ValueError(f"{name} is not a Sapwood {kind}, but a {printable(str(found.get('format')), 40)}")
        if found["version"] > version:
            raise ValueError(
                f"{name} has {kind} format version {found['version']}, which is newer than the {version} that this "
                "Sapwood reads; upgrade Sapwood"
            )
        file.seek(0)
        try:
            return dict(torch.load(cast(BinaryIO, file), map_location="cpu", weights_only=True, mmap=False))
        except (pickle.UnpicklingError, EOFError) as error:
            raise DamagedError(f"{name} is damaged: it holds something other than tensors and plain values") from error
        except RuntimeError as error:
            if "PytorchStreamReader failed" not in str(error) or is_out_of_memory(error):
                raise
            raise DamagedError(f"{name} is damaged: its archive is not as torch writes them") from error


def check_sum(path: str, checksum: int) -> None:
    """Raise a DamagedError unless the file, of any format, has this CRC-32."""
    try:
        with _reading(path) as file:
            if file.checksum() != checksum:
                raise _changed(path)
    except FileNotFoundError:
        raise DamagedError(f"{printable(path)} is missing, so its checkpoint is damaged") from None


def kind_of(path: PathLike) -> str | None:
    """The kind that a file claims in its first bytes; None for anything that is not ours."""
    with contextlib.suppress(OSError), _reading(path, _HEAD_SIZE) as file:
        return _header(file).get("format", "").removeprefix("sapwood ") or None
    return None


def peek(path: PathLike) -> tuple[dict[str, Any], bool]:
    """The plain entries that a file starts with (none if it is not ours), and whether it was written to its end."""
    with _reading(path, _HEAD_SIZE) as file:
        return _header(file), _seal(file) is not None or _ends_unsealed(file)


class _Sealer(SummingWriter):
    """Ends the archive that passes through it with the seal, in place of the two bytes that say "no comment"."""

    held = b""

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data)
        super().write(self.held)
        super().write(view[:-2])
        self.held = bytes(view[-2:])
        return len(view)

    def seal(self) -> None:
        super().write(b"\x16\x00sapwood crc32=%08x" % self.checksum)


@contextlib.contextmanager
def _reading(path: PathLike, block_size: int | None = None) -> Iterator[StrictReader]:
    with open_binary(path, block_size=block_size) as file, StrictReader(file) as reader:
        yield reader


def _changed(path: PathLike) -> DamagedError:
    return DamagedError(f"{printable(os.fspath(path))} is damaged: it was cut short or changed after it was written")


def _header(file: StrictReader) -> dict[str, Any]:
    """The stored dict up to its first value that is no scalar, from the opcodes alone. Empty if it is not ours."""
    file.seek(0)
    start = file.read(_HEAD_SIZE)
    if len(start) < 30 or not start.startswith(b"PK\x03\x04"):
        return {}
    pickled = start[30 + sum(struct.unpack_from("<HH", start, 26)) :]  # past the first record's name and padding
    values = []
    with contextlib.suppress(ValueError):  # the opcodes run past what was read
        for opcode, argument, _ in itertools.islice(pickletools.genops(pickled), 4, None):  # past the dict's opening
            if opcode.name in _SCALARS or opcode.name in _CONSTANTS:
                values.append(_CONSTANTS.get(opcode.name, argument))
            elif opcode.name != "BINPUT":
                break
    found: dict[Any, Any] = dict(zip(values[::2], values[1::2], strict=False))
    ours = re.fullmatch(r"sapwood [a-z ]+", str(found.get("format"))) and isinstance(found.get("version"), int)
    return found if ours else {}


def _tail(file: StrictReader, size: int) -> bytes:
    file.seek(max(0, file.size - size))
    return file.read()


def _seal(file: StrictReader) -> int | None:
    match = _SEAL.fullmatch(_tail(file, _SEAL_SIZE))
    return int(match[1], 16) if match else None


def _ends_unsealed(file: StrictReader) -> bool:
    """Whether this is a finished archive with no comment, as after a user's own `torch.load` and `torch.save`."""
    end = _tail(file, _END_RECORD_SIZE)
    return end.startswith(b"PK\x05\x06") and end.endswith(b"\0\0")


def _is_whole(file: StrictReader) -> bool:
    if (seal := _seal(file)) is not None:
        return file.checksum(without_last=_SEAL_SIZE) == seal
    try:
        return _ends_unsealed(file) and zipfile.ZipFile(cast(BinaryIO, file)).testzip() is None
    except MemoryError:
        raise
    except Exception:  # zipfile has many for a wrong structure; `file` raises its own failures in the end
        return False
