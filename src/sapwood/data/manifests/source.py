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
from typing import NamedTuple

import chardet

from sapwood._files import PathLike, open_binary
from sapwood.data.errors import ManifestError, manifest_error

EXPANSION_RULE = "a compressed manifest may expand to 64 MiB or 100 times its size, whichever is more"

LINE_BREAK = re.compile(r"\r\n?|\n")

TOP_LINES = 500
"""How far down the header may stand."""

_START = 2**16
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_LATIN_PAGES = ("cp1250", "cp1252", "cp1254", "cp1257", "cp1258", "cp850", "iso8859-2", "mac-roman")
_OTHER_PAGES = ("cp1251", "cp1253", "cp1255", "cp1256", "cp866", "cp874", "koi8-r")
_EAST_ASIAN_PAGES = ("big5", "cp932", "cp949", "euc-jp", "gb18030")

_LEAST_CONFIDENCE = 0.06
"""Below this, chardet's answer rests on a word or two: see `test_too_little_text_to_tell_is_refused`."""

_LEAST_LEAD = 1.2
"""How far the best answer must be ahead of one that gives other text: see `test_a_close_call_is_refused`."""

_WESTERN_SIGNS = re.compile(r"(?:[\0-\x7f\xa0äöüßÄÖÜ€°µ±½©®«»„“\u2018\u2019\u2013—•]|[£™”…](?![A-Za-z]))*+")
"""Text with no accent by which chardet could tell a language: see `test_a_few_western_characters_are_read`."""

_OTHER_SCRIPT = re.compile(rb"[^\0-\x7f\x85\x91-\x94\xa0\xab\xbb]{3}")
"""Three bytes in a row that are no ASCII, quote or space, as in Cyrillic or Chinese but not in a Western word.

chardet lets English columns outvote them: see `test_a_few_words_among_english_are_not_garbled`.
"""

_NOT_ASCII = re.compile(rb"[\x80-\xff]")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"version https://git-lfs": "a Git LFS pointer",
}


class _Guess(NamedTuple):
    """An encoding that chardet has found possible."""

    encoding: str
    confidence: float


@dataclass(frozen=True)
class TextFile:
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


def load(path: PathLike, encoding: str | None) -> TextFile:
    """Read the file, unpack it and decode it. With no `encoding`, it is detected."""
    with open_binary(path) as file:
        start = file.read(_START)
        is_gzip = start.startswith(b"\x1f\x8b")
        _refuse_binary(path, _gunzip_start(start) if is_gzip else start, encoding)
        data = start + file.read()
    if is_gzip:
        data = _gunzip(path, data)
    encoding = encoding or _encoding_of(path, data)
    try:
        return TextFile(path, data.decode(encoding).lstrip("\ufeff").encode())
    except UnicodeDecodeError as error:
        raise manifest_error(
            path,
            f"byte 0x{error.object[error.start]:02x} is not valid {encoding}; "
            "fix the line, or pass the file's encoding=, such as 'cp1252', 'cp1251' or 'shift_jis'",
            line=len(LINE_BREAK.split(error.object[: error.start].decode(encoding, "replace"))),
        ) from None


def expansion_limit(compressed_size: int) -> int:
    return max(64 * 2**20, 100 * compressed_size)


def _refuse_binary(path: PathLike, start: bytes, encoding: str | None) -> None:
    """Refuse a file that is not text. Go by its start, since the rest may not fit in memory."""
    what = next((what for mark, what in _OTHER_FORMATS.items() if start.startswith(mark)), None)
    is_long = len(start) > _START // 2
    if what is None and encoding is None and is_long and b"\0" in start and not _guesses(start):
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


def _guesses(data: bytes) -> list[_Guess]:
    """Ask chardet for the possible encodings, the best first. It names none for text with many control characters."""
    answers = chardet.detect_all(
        data,
        ignore_threshold=True,
        max_bytes=len(data) + 1,
        include_encodings=_UNICODE + _LATIN_PAGES + _OTHER_PAGES + _EAST_ASIAN_PAGES,
        compat_names=False,
    )
    guesses = [_Guess(answer["encoding"], answer["confidence"]) for answer in answers if answer["encoding"]]
    return sorted(guesses, key=lambda guess: (-guess.confidence, guess.encoding != "cp1252"))  # it wins a tie


def _encoding_of(path: PathLike, data: bytes) -> str:
    """Choose chardet's answer, or refuse the file where that may garble it.

    Any bytes decode in some code page, so a wrong answer would raise no error.
    """
    guesses = _guesses(data)
    if not guesses:
        return "utf-8"
    best = guesses[0].encoding
    if best.startswith("utf"):
        return best
    if _is_partly_utf8(data, best):
        return "utf-8"  # decoding then names the line of the stray byte
    if _WESTERN_SIGNS.fullmatch(data.decode("cp1252", "replace")):
        return "cp1252"
    if _can_be_trusted(data, guesses):
        return best
    line = len(LINE_BREAK.split(_NOT_ASCII.split(data, maxsplit=1)[0].decode()))
    likely = " or ".join(repr(guess.encoding) for guess in guesses[:2])
    raise manifest_error(
        path, f"the text is not UTF-8, and its code page is unclear; pass the file's encoding=, such as {likely}", line
    )


def _is_partly_utf8(data: bytes, page: str) -> bool:
    """Tell whether the data holds more UTF-8 than text in the code page `page` would by chance."""
    if page in _LATIN_PAGES:  # an accent stands between ASCII letters, so chance gives no whole line
        return any(not line.isascii() and "\ufffd" not in line.decode(errors="replace") for line in data.splitlines())
    valid = data.decode(errors="ignore")
    valid_characters = len(valid) - len(valid.encode("ascii", "ignore"))
    stray_bytes = len(data) - len(valid.encode())
    return valid_characters >= stray_bytes


def _can_be_trusted(data: bytes, guesses: list[_Guess]) -> bool:
    """Tell whether the first guess is Western, the usual case, or is well ahead of each that gives other text."""
    best, *others = guesses
    text = data.decode(best.encoding, "replace")
    has_other_script = _OTHER_SCRIPT.search(data) is not None
    if text == data.decode("cp1252", "replace"):
        return not has_other_script
    if best.encoding not in _LATIN_PAGES and not has_other_script:  # French "à" is also a Russian word
        return False
    if best.confidence < _LEAST_CONFIDENCE:
        return False
    close = [other for other in others if other.confidence * _LEAST_LEAD > best.confidence]
    return all(data.decode(other.encoding, "replace") == text for other in close)
