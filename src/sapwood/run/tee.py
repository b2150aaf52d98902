"""A stream that also reports the lines printed to it, as a terminal would leave them."""

import inspect
import io
import logging
import re
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TextIO

_CURSOR_UP = re.compile(r"\x1b\[(\d*)[AF]")
_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")  # colours, moves and links


@io.TextIOBase.register
class Tee:
    """Passes everything on to `stream`, and each finished line to `report`. A bar's redrawing is left out."""

    def __init__(self, stream: TextIO, report: Callable[[str], None]) -> None:
        self.wrapped = stream
        self._report: Callable[[str], None] | None = report
        self._unfinished: dict[int, str] = {}  # by thread, since `print` writes its parts one by one
        self._several_bars = False

    def write(self, text: str) -> int:
        written = self.wrapped.write(text)
        if self._report and not _is_a_handler(inspect.currentframe()):
            self._take(text)
        return written

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def stop(self) -> None:
        """Report what is unfinished, and from now on only pass text on."""
        while self._unfinished:
            self._finish(self._unfinished.popitem()[1])
        self._report = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "wrapped"), name)

    def _take(self, text: str) -> None:
        thread = threading.get_ident()
        before = self._unfinished.pop(thread, "")
        # Bars of several rows move the cursor up, and draw those rows again.
        redrawn = sum(int(rows or 1) for rows in _CURSOR_UP.findall(text))
        self._several_bars |= redrawn > 0
        *lines, rest = (("" if redrawn else before) + _ESCAPE.sub("", text)).split("\n")
        for line in lines[: max(0, len(lines) - redrawn)]:
            self._finish(line)
        if rest:
            self._unfinished[thread] = rest[max(0, rest.rstrip("\r").rfind("\r")) :]

    def _finish(self, line: str) -> None:
        if self._several_bars and line.startswith("\r"):  # the line has not ended: the cursor went to the next bar
            return
        if self._report and (text := _visible(line).rstrip()):
            self._several_bars = False
            self._report(text)


def _is_a_handler(frame: FrameType | None) -> bool:
    """Whether a logging handler called `frame`. It writes a record, which the file gets by itself."""
    return bool(frame and frame.f_back and frame.f_back.f_code is logging.StreamHandler.emit.__code__)


def _visible(line: str) -> str:
    """What is left of `line` once carriage returns and backspaces have done their work."""
    line = line.rstrip("\r").rpartition("\r")[2]
    if "\b" not in line:
        return line
    kept: list[str] = []
    for character in line:
        if character == "\b":
            del kept[-1:]
        else:
            kept.append(character)
    return "".join(kept)
