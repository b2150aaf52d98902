"""The CRC-32 of a file, as it is written and as it is read."""

import contextlib
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, Self

from sapwood._files import start_sync

_PIECE = 1 << 20
"""From this size on, a write is summed in a second thread while it is made."""

_STRETCH = 1 << 24
"""The disk is set to work after each this many bytes, so that little is left for the sync at the end."""


class SummingWriter:
    """A file for `torch.save` that passes the bytes on to `file` and sums them.

    After a failed write, torch fails again at closing its archive, which hides the reason. The `with` block ends with
    the first error instead.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.checksum = 0
        self._file = file
        self._unsent = 0
        self._failure: BaseException | None = None

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data)
        try:
            with _meanwhile(self._add, view):
                for start in range(0, len(view), _STRETCH):
                    stretch = view[start : start + _STRETCH]
                    self._file.write(stretch)
                    self._unsent += len(stretch)
                    if self._unsent >= _STRETCH:
                        self._unsent = 0
                        start_sync(self._file)
        except BaseException as error:
            self._failure = self._failure or error
            raise
        return len(view)

    def tell(self) -> int:
        return self._file.tell()

    def flush(self) -> None:
        """Left to the owner of `file`."""

    def close(self) -> None:
        """Left to the owner of `file`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._failure is not None:
            raise self._failure from None

    def _add(self, view: memoryview) -> None:
        self.checksum = zlib.crc32(view, self.checksum)


@contextlib.contextmanager
def _meanwhile(add: Callable[[memoryview], None], view: memoryview) -> Iterator[None]:
    """Have `add(view)` done by the end of the block."""
    thread = None
    if len(view) >= _PIECE:
        with contextlib.suppress(RuntimeError):  # no thread can start once the interpreter is exiting
            started = threading.Thread(target=add, args=(view,))
            started.start()
            thread = started
    try:
        yield
    finally:
        if thread is None:
            add(view)
        else:
            thread.join()  # torch may free the memory as soon as the write returns


def checksum_of(file: BinaryIO, size: int) -> int:
    """The CRC-32 of the first `size` bytes of `file`."""
    file.seek(0)
    checksum = 0
    while piece := file.read(min(size, _PIECE)):
        size, checksum = size - len(piece), zlib.crc32(piece, checksum)
    return checksum
