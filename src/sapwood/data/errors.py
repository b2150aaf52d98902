"""The errors of casting and of manifests, and how they quote users' text."""

import os
import reprlib

from sapwood._files import PathLike
from sapwood._text import printable


class CastError(ValueError):
    """A value does not fit its type. Inner code states the fact, and callers put the place in front."""


class ManifestError(ValueError):
    """A manifest is broken or ambiguous, or a row cannot be written so that it reads back."""


def quoted(value: object) -> str:
    """`value`, short and safe to print."""
    return f"'{printable(value, 60)}'" if isinstance(value, str) else printable(reprlib.repr(value), 60)


def mismatch(expected: str, value: object, advice: str = "") -> CastError:
    found = "an empty value" if isinstance(value, str) and not value else quoted(value)
    return CastError(f"expected {expected}, found {found}" + (f"; {advice}" if advice else ""))


def described(error: Exception) -> str:
    """An error, which may come from users' code, on one line."""
    return str(error) if isinstance(error, CastError) else printable(f"{type(error).__name__}: {error}", 160)


def manifest_error(path: PathLike, cause: object, line: int | None = None, column: str | None = None) -> ManifestError:
    place = printable(os.fspath(path))
    if line is not None:
        place += f", line {line}"
    if column is not None:
        place += f", column {quoted(column)}"
    return ManifestError(f"{place}: {cause}")
