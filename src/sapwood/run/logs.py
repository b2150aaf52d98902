"""Sending log records and printed lines to a file."""

import contextlib
import functools
import logging
import os
import posixpath
import sys
from typing import BinaryIO, Self

from sapwood import _ranks
from sapwood._files import PathLike, open_to_append, pinned
from sapwood._text import printable
from sapwood.run.tee import Tee

_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"

_logs: list["Log"] = []
"""Those that are not closed yet. Only the last is at work."""


def log_to(path: PathLike, level: str | int = "info", *, capture_print: bool = True) -> "Log":
    """From now on, send log records of `level` and above to the console and to the end of the file `path`.

    With `capture_print`, the file also gets the lines printed to stdout and stderr. Ranks after the first write
    beside `path`, as in `train.rank1.log`. A later call takes over from an earlier one. Use the result in a `with`
    statement, or call its `close()`, to undo the call.
    """
    log = Log(pinned(path), _level_number(level), capture_print)
    if _logs:
        _logs[-1]._undo.close()
    _logs.append(log)
    try:
        log._start()
    except BaseException:
        log.close()
        raise
    return log


class Log:
    """What `log_to` returns."""

    def __init__(self, path: str, level: int, capture_print: bool) -> None:
        self._path = path
        self._level = level
        self._capture_print = capture_print
        self._undo = contextlib.ExitStack()

    def close(self) -> None:
        """Put logging and the streams back as they were."""
        if self in _logs:
            was_at_work = self is _logs[-1]
            _logs.remove(self)
            self._undo.close()
            if was_at_work and _logs:
                _logs[-1]._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> None:
        root = logging.getLogger()
        file = _FileHandler(self._path)
        for handler in (file, _ConsoleHandler()):
            handler.setLevel(self._level)
            root.addHandler(handler)
            self._undo.callback(handler.close)
            self._undo.callback(root.removeHandler, handler)
        if root.level > self._level:
            self._undo.callback(root.setLevel, root.level)
            root.setLevel(self._level)
        for name in ("stdout", "stderr") if self._capture_print else ():
            if getattr(sys, name) is not None:
                tee = Tee(getattr(sys, name), functools.partial(file.printed, name))
                setattr(sys, name, tee)
                self._undo.callback(_remove_tee, name, tee)
                file.tees.append(tee)


class _FileHandler(logging.Handler):
    """Appends each record as one line, by one write, to the file of this rank."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.rank = _launched_rank()
        self.file: BinaryIO | None = self._open()
        self.tees: list[Tee] = []
        self.failed = False
        self.torn = False  # whether the file ends in the middle of a line
        super().__init__()
        self.setFormatter(logging.Formatter(_FORMAT))

    def printed(self, stream: str, line: str) -> None:
        self.handle(logging.makeLogRecord({"name": stream, "levelname": "PRINT", "msg": line}))

    def emit(self, record: logging.LogRecord) -> None:
        if self.file is None:
            return
        try:
            if _ranks.is_distributed() and _ranks.rank() != self.rank:  # the process group started after the log
                self.file.close()
                self.rank = _ranks.rank()
                self.file = self._open()
            rest = b"\n" * self.torn + f"{_safe(self.format(record))}\n".encode()
            while rest:  # a disk that fills up takes a part, and fails at the next write
                taken = rest[: self.file.write(rest)]
                rest, self.torn = rest[len(taken) :], not taken.endswith(b"\n")
            self.file.flush()
        except OSError as error:  # a full disk must not end the run, nor fill the console
            if not self.failed:
                self.failed = True
                with contextlib.suppress(OSError):  # stderr may be a file on the same disk
                    print(f"cannot write to the log {printable(self.path)}: {error}", file=sys.stderr)
        except Exception:
            if record.levelname != "PRINT":  # the report is printed, and would come back here
                self.handleError(record)

    def close(self) -> None:
        for tee in self.tees:  # `logging` calls this at exit too
            tee.stop()
        with self.lock or contextlib.nullcontext():
            if self.file is not None:
                self.file.close()
            self.file = None
        super().close()

    def _open(self) -> BinaryIO:
        stem, suffix = posixpath.splitext(self.path)
        return open_to_append(f"{stem}.rank{self.rank}{suffix}" if self.rank else self.path)


class _ConsoleHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Shows the records that none of the user's own handlers shows."""

    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self.setFormatter(logging.Formatter(_FORMAT))

    def filter(self, record: logging.LogRecord) -> bool:
        consoles = [_plain_stream(stream) for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)]
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger is not None:
            for handler in logger.handlers:
                stream = _plain_stream(getattr(handler, "stream", handler))
                on_console = stream in consoles or hasattr(handler, "console")  # as rich's handler has
                if on_console and handler is not self and record.levelno >= handler.level:
                    return False
            logger = logger.parent
        return True

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(_safe, super().format(record).split("\n")))


def _safe(text: str) -> str:
    return "\t".join(map(printable, text.split("\t")))


def _plain_stream(stream: object) -> object:
    return stream.wrapped if isinstance(stream, Tee) else stream


def _remove_tee(name: str, tee: Tee) -> None:
    tee.stop()
    if getattr(sys, name) is tee:  # otherwise someone has wrapped it since, and will put it back
        setattr(sys, name, tee.wrapped)


def _level_number(level: str | int) -> int:
    names = logging.getLevelNamesMapping()
    number = names.get(level.upper()) if isinstance(level, str) else level
    if not isinstance(number, int):
        known = ", ".join(name.lower() for name in sorted(names, key=names.__getitem__))
        raise ValueError(f"level: expected one of {known}, found {level!r}")
    return number


def _launched_rank() -> int:
    """The rank of this process. Launchers tell it before the process group exists."""
    if _ranks.is_distributed():
        return _ranks.rank()
    told = (os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
    return next((int(value) for value in told if value.isdecimal()), 0)
