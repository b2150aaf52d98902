"""Users' text, made safe to print."""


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
