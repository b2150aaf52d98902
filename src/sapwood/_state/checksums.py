"""Files that are summed as they are written and read, and whose failures no library can hide."""

import contextlib
import errno
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, BinaryIO, Self

import torch

from sapwood._files import start_sync

_PIECE = 1 << 20
_STRETCH = 1 << 24
"""The disk is set to work after each this many bytes, so that little is left for the sync at the end."""


def of_tensor(tensor: torch.Tensor) -> str:
    """A text that tells whether two dense tensors are the same."""
    values = tensor.detach().cpu().flatten().contiguous()
    data = values.as_strided(values.shape, [1]).view(torch.uint8)  # a lone element may have any stride
    return f"{tensor.dtype} {list(tensor.shape)} crc32={zlib.crc32(data.numpy().data):08x}"


class _Watched:
    """Torch and zipfile turn a failure of their file into an error of their own, which reads like a damaged archive.

    The `with` block ends with the first such failure instead.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.failure: BaseException | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.failure = self.failure or error
            raise

    def tell(self) -> int:
        return self.file.tell()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.failure is not None:
            raise self.failure from None


class SummingWriter(_Watched):
    """A file for `torch.save` that passes the bytes on to `file` and sums them."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.checksum = self._unsent = 0
        self._helper = ThreadPoolExecutor(1, "sapwood")

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data)
        with self.watching():
            for start in range(0, len(view), _STRETCH):
                stretch = view[start : start + _STRETCH]
                summing = self._start_sum(stretch)
                try:
                    self._send(stretch)
                    self.checksum = summing.result() if summing else zlib.crc32(stretch, self.checksum)
                finally:
                    if summing:
                        wait([summing])  # after a failure or Ctrl-C too, since torch may then free the memory
        return len(view)

    def _start_sum(self, data: memoryview) -> Future[int] | None:
        """Summing takes as long as writing, so another thread sums a large piece meanwhile, if one can be had."""
        try:
            return self._helper.submit(zlib.crc32, data, self.checksum) if len(data) >= _PIECE else None
        except RuntimeError:  # the script has reached its end, or the system its limit
            self._helper.shutdown(cancel_futures=True)
            return None

    def _send(self, data: memoryview) -> None:
        self.file.write(data)
        self._unsent += len(data)
        if self._unsent >= _STRETCH:
            self._unsent = 0
            start_sync(self.file)

    def __exit__(self, *exception: object) -> None:
        self._helper.shutdown()
        super().__exit__()

    def flush(self) -> None:
        """Left to the owner of `file`."""

    def close(self) -> None:
        """Left to the owner of `file`."""


class StrictReader(_Watched):
    """A file that gives all the bytes that are asked for, or fails. A transfer that breaks off is no damage."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        file.seek(0, os.SEEK_END)
        self.size = file.tell()
        file.seek(0)

    def read(self, size: int = -1) -> bytes:
        left = max(0, self.size - self.tell())
        size = left if size < 0 else min(size, left)
        with self.watching():
            data = self.file.read(size)
            if len(data) < size:
                raise OSError(errno.EIO, f"only {len(data):,} of {size:,} bytes arrived; try again")
        return data

    def readinto(self, buffer: Any) -> int:
        view, filled = memoryview(buffer), 0
        while piece := self.read(min(len(view) - filled, _PIECE)):
            view[filled : filled + len(piece)] = piece
            filled += len(piece)
        return filled

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self.file.seek(offset, whence)

    def seekable(self) -> bool:
        return True

    def checksum(self, without_last: int = 0) -> int:
        """The CRC-32 of the file."""
        self.seek(0)
        checksum = 0
        while piece := self.read(min(self.size - without_last - self.tell(), _PIECE)):
            checksum = zlib.crc32(piece, checksum)
        return checksum
