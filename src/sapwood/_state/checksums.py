"""The CRC-32 of a file, as it is written and as it is read."""

import zlib
from typing import BinaryIO, Self

from sapwood._files import start_sync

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
            for start in range(0, len(view), _STRETCH):
                stretch = view[start : start + _STRETCH]
                self._file.write(stretch)
                self.checksum = zlib.crc32(stretch, self.checksum)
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


def checksum_of(file: BinaryIO, size: int) -> int:
    """The CRC-32 of the first `size` bytes of `file`."""
    file.seek(0)
    checksum = 0
    while piece := file.read(min(size, 1 << 20)):
        size, checksum = size - len(piece), zlib.crc32(piece, checksum)
    return checksum
