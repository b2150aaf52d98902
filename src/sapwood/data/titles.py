"""Which field each title of a header names."""

import re
import unicodedata
from collections.abc import Sequence

from sapwood.data.escaping import unescape
from sapwood.data.fields import Field

_LONGEST = 200


class Titles:
    """A title names a field exactly; or else whatever its case, spaces, hyphens and underscores; or else whatever its
    punctuation, if no other title names that field more closely.
    """

    def __init__(self, fields: Sequence[Field]) -> None:
        self._exact = {field.title.strip(): field.name for field in fields}
        self._loose = {key: field.name for field in reversed(fields) if (key := _squashed(field.title))}
        self._bare = {key: field.name for field in reversed(fields) if (key := _bare(field.title))}

    def closely(self, titles: Sequence[str]) -> list[str | None]:
        """The name of each title's field, with punctuation taken into account."""
        trimmed = (unescape(title).strip() for title in titles)
        return [self._exact.get(title) or self._loose.get(_squashed(title)) for title in trimmed]

    def fields(self, titles: Sequence[str]) -> list[str | None]:
        """The name of each title's field."""
        close = self.closely(titles)
        taken = set(close)
        bare = (self._bare.get(_bare(title)) for title in titles)
        return [name or (None if other in taken else other) for name, other in zip(close, bare, strict=True)]


def _squashed(title: str) -> str:
    if len(title) > _LONGEST:
        return ""
    return re.sub(r"[\s_\-\u200b\ufeff]", "", unicodedata.normalize("NFKC", title).casefold())


def _bare(title: str) -> str:
    """Letters, their accents, and digits."""
    return "".join(c for c in _squashed(title) if unicodedata.category(c)[0] in "LMN")
