"""Text for messages: users' words made safe to print, plurals and short lists."""

import itertools
from collections.abc import Callable, Collection
from typing import TypeVar

T = TypeVar("T")


def printable(text: str, limit: int | None = None) -> str:
    r"""`text` on one line, with control characters spelled out, cut to `limit` characters.

    >>> print(printable("red\x1b[31m\n"))
    red\x1b[31m\n
    >>> printable("a long name", 8)
    'a lon...'
    """
    if limit is not None:
        text = text[: limit + 1]
    if not text.isprintable():
        text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return text if limit is None or len(text) <= limit else text[: limit - 3] + "..."


def plural(number: int, noun: str, many: str | None = None) -> str:
    """`noun` in the form for `number` of them. `many` is the plural, where adding an s does not make it."""
    return noun if number == 1 else many or f"{noun}s"


def counted(number: int, noun: str, many: str | None = None) -> str:
    """A number and its noun.

    >>> counted(1, "row"), counted(1200, "row"), counted(0, "leaf", "leaves")
    ('1 row', '1,200 rows', '0 leaves')
    """
    return f"{number:,} {plural(number, noun, many)}"


def listed(items: Collection[T], most: int, spell: Callable[[T], str] = str) -> str:
    """The first `most` items, each written by `spell`, and how many are left out.

    >>> listed("abcde", 2), listed(["a", "b"], 2, repr)
    ('a, b and 3 more', "'a', 'b'")
    """
    shown = ", ".join(map(spell, itertools.islice(items, most)))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"
