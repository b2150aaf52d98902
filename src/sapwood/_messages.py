"""Puts Sapwood's messages on the console: each names Sapwood, starts on a line of its own, and appears once.

Any file may log to the logger "sapwood". In a program that has set up logging, its own handlers show the records, and
in one that has not, the handler here does. Under the command this handler always does, and the script's handlers get
the records only if they write somewhere else.
"""

import contextlib
import logging
import sys
from collections.abc import Iterator

from sapwood import _ranks, _signals

logger = logging.getLogger("sapwood")


def say(text: str) -> None:
    """Print a message in the middle of a run, when a progress bar of any kind may have left its line open."""
    if not text.lower().startswith("sapwood"):
        text = f"Sapwood: {text}"
    _write(f"\n{text}\n")


def say_last(lines: list[str]) -> None:
    """Print the command's last lines."""
    text = "".join(f"sapwood: {line}\n" for line in lines)
    if text and _has_open_bar():
        text = f"\n{text}"
    _write(text)


@contextlib.contextmanager
def on_the_console() -> Iterator[None]:
    """Show each record on stderr for the length of a block, whichever handlers the script sets up."""
    before = logger.propagate, logger.level, _console.shows_all
    try:
        logger.propagate, _console.shows_all = False, True
        logger.setLevel(logger.level or logging.WARNING)
        yield
    finally:
        logger.propagate, _console.shows_all = before[0], before[2]
        logger.setLevel(before[1])


class _Console(logging.Handler):
    shows_all = False

    def emit(self, record: logging.LogRecord) -> None:
        roots = logging.getLogger().handlers
        ours = [handler for handler in logger.handlers if handler is not self]
        if self.shows_all:
            for handler in roots:
                copies_stderr = bool(getattr(handler, "tees", None))  # as that of `run.log_to` may
                if record.levelno >= handler.level and not (_writes_to_console(handler) or copies_stderr):
                    handler.handle(record)
            is_shown = any(map(_writes_to_console, ours))
        else:
            is_shown = bool(ours or (logger.propagate and roots))
        if not is_shown and not _is_another_ranks(record):
            say(self.format(record))


def _writes_to_console(handler: logging.Handler) -> bool:
    if isinstance(handler, logging.FileHandler):
        return False
    return isinstance(handler, logging.StreamHandler) or hasattr(handler, "console")  # as rich's handler has


def _is_another_ranks(record: logging.LogRecord) -> bool:
    """Tell whether a record is about a finding that all ranks log, and that the rank at fault shows."""
    for argument in record.args or ():
        if getattr(argument, "reproduced", False):
            return bool(getattr(argument, "rank", 0) != _ranks.rank())
    return False


def _has_open_bar() -> bool:
    bars = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    return bool(getattr(bars, "_instances", None))


def _write(text: str) -> None:
    with _signals.errors_ignored():  # the script may have closed the stream, or set it to None
        sys.stderr.write(text)
        sys.stderr.flush()


_console = _Console(logging.WARNING)
logger.addHandler(_console)
