"""Lists of findings and of spikes that tell of each new one as it comes."""

from collections.abc import Callable
from typing import Any, TypeVar

from sapwood import _signals, _torch
from sapwood._messages import logger

T = TypeVar("T")


class News(list[T]):
    """A list whose `append` tells the `readers`. A copy or a pickle of it is a plain list.

    >>> news = News()
    >>> news.editors.append(str.upper)
    >>> news.readers.append(print)
    >>> news.append("a fault")
    A FAULT
    """

    def __init__(self) -> None:
        super().__init__()
        self.editors: list[Callable[[T], T]] = []
        """Each may first add what only a front end knows, such as the trainer's step."""
        self.readers: list[Callable[[T], object]] = []

    def append(self, item: T) -> None:
        for edit in self.editors:
            with _signals.errors_ignored():
                item = edit(item)
        super().append(item)
        for reader in self.readers:
            _tell(reader, item)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (list(self),)


def _tell(reader: Callable[[T], object], item: T) -> None:
    """Call a reader. Its error is only logged, since the step is half dealt with and other ranks may be waiting."""
    try:
        with _torch.unwatched():
            reader(item)
    except Exception as error:
        if _signals.came_from_a_handler(error):
            raise
        logger.error("%s raised %r, which is ignored", getattr(reader, "__qualname__", "on_finding"), error)
