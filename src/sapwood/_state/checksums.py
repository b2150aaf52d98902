"""The CRC-32 of a file, as it is written and as it is read."""

import functools
import zlib
from typing import BinaryIO, Self

from sapwood._files import start_sync

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # CRC-32 keeps a polynomial's lowest term in the highest bit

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
        self.checksum = zlib.crc32(data, self.checksum)
        return self.pass_on(data)

    def pass_on(self, data: bytes | memoryview) -> int:
        """Write `data` without summing it."""
        view = memoryview(data)
        try:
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


def checksum_of(file: BinaryIO, size: int) -> int:
    """The CRC-32 of the first `size` bytes of `file`."""
    file.seek(0)
    checksum = 0
    while piece := file.read(min(size, 1 << 20)):
        size, checksum = size - len(piece), zlib.crc32(piece, checksum)
    return checksum


def joined(first: int, second: int, size_of_second: int) -> int:
    """The CRC-32 of two pieces end to end, from that of each.

    >>> joined(zlib.crc32(b"sap"), zlib.crc32(b"wood"), 4) == zlib.crc32(b"sapwood")
    True
    """
    return _times(first, _power_of_x(8 * size_of_second)) ^ second


@functools.lru_cache(maxsize=1024)
def _power_of_x(exponent: int) -> int:
    if exponent == 0:
        return _ONE
    root = _power_of_x(exponent // 2)
    return _times(_times(root, root), _ONE >> exponent % 2)


def _times(a: int, b: int) -> int:
    """The product of two polynomials over the bits, modulo CRC-32's own."""
    product = 0
    for degree in range(32):
        if a & (_ONE >> degree):
            product ^= b
        b = (b >> 1) ^ (_POLYNOMIAL if b & 1 else 0)
    return product
