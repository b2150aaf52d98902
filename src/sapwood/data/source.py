"""From a path to lines of text: compression and encoding."""

import contextlib
import functools
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import chardet

from sapwood._files import PathLike, open_binary
from sapwood.data.errors import ManifestError, manifest_error

EXPANSION_RULE = "a compressed manifest may expand to 64 MiB or 100 times its size, whichever is more"

LINE_BREAK = re.compile(r"\r\n?|\n")

TOP_LINES = 500
"""How far down the header may stand."""

_START = 2**16
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"version https://git-lfs": "a Git LFS pointer",
}


@dataclass(frozen=True)
class Source:
    """A file's text as UTF-8, which can be gone through any number of times."""

    path: PathLike
    data: bytes

    def lines(self, skip: int = 0) -> Iterator[str]:
        return itertools.islice(io.TextIOWrapper(io.BytesIO(self.data), "utf-8", newline=""), skip, None)

    @functools.cached_property
    def top(self) -> list[str]:
        return list(itertools.islice(self.lines(), TOP_LINES))

    def error(self, cause: str, line: int | None = None, column: str | None = None) -> ManifestError:
        return manifest_error(self.path, cause, line, column)


def load(path: PathLike, encoding: str | None) -> Source:
    with open_binary(path) as file:
        start = file.read(_START)
        is_gzip = start.startswith(b"\x1f\x8b")
        _refuse_binary(path, _gunzip_start(start) if is_gzip else start, encoding)
        data = start + file.read()
    if is_gzip:
        data = _gunzip(path, data)
    encoding = encoding or _encoding_of(data) or "utf-8"
    try:
        return Source(path, data.decode(encoding).lstrip("\ufeff").encode())
    except UnicodeDecodeError as error:
        raise manifest_error(
            path,
            f"byte 0x{error.object[error.start]:02x} is not valid {encoding}; "
            "mend the line, or pass the file's encoding=, such as 'cp1252', 'cp1251' or 'shift_jis'",
            line=len(LINE_BREAK.split(error.object[: error.start].decode(encoding, "replace"))),
        ) from None


def expansion_limit(compressed_size: int) -> int:
    return max(64 * 2**20, 100 * compressed_size)


def _refuse_binary(path: PathLike, start: bytes, encoding: str | None) -> None:
    """Go by the start of the file, since the rest may not fit in memory."""
    what = next((what for mark, what in _OTHER_FORMATS.items() if start.startswith(mark)), None)
    if what is None and encoding is None and len(start) > _START // 2 and b"\0" in start and not _encoding_of(start):
        what = "binary"
    if what:
        raise manifest_error(path, f"expected CSV text, plain or gzipped, but the file is {what}")


def _gunzip_start(start: bytes) -> bytes:
    with contextlib.suppress(zlib.error):  # `_gunzip` reports it
        return zlib.decompressobj(wbits=31).decompress(start, _START)
    return b""


def _gunzip(path: PathLike, data: bytes) -> bytes:
    expanded = io.BytesIO()
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            while expanded.write(file.read(2**20)):
                if expanded.tell() > expansion_limit(len(data)):
                    raise manifest_error(path, f"over the limit: {EXPANSION_RULE}; if you trust it, unpack it first")
    except (OSError, EOFError, zlib.error) as error:
        raise manifest_error(path, f"the gzip data is damaged or cut off ({error})") from None
    return expanded.getvalue()


def _encoding_of(data: bytes) -> str | None:
    """None where chardet names no encoding, as for plain text with many control characters."""
    return chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
