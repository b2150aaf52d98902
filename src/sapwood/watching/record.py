"""The record of a run: one JSON object a line, appended as things happen. `docs/formats.md` lists the keys.

All ranks and all runs that share a folder of cores append to one file there. Each entry is a single write, so a kill
can tear only the last line, which the reader leaves out.
"""

import datetime
import json
import math
import os
import posixpath
import socket
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sapwood import _files, _messages, _signals
from sapwood._credentials import masked
from sapwood._text import counted, printable
from sapwood._version import __version__
from sapwood.guard.history.steps import Step

NAME = "record.jsonl"
FORMAT = "sapwood record"
VERSION = 1

Entry = dict[str, Any]

_STEP_FIELDS = ("step", "loss", "grad_norm", "lr", "scale", "outcome", "optimizer")


class RunRecord:
    """Writes one process's entries to the file in `folder`, if there is one, and gives them to the `outlets`."""

    def __init__(self, folder: _files.PathLike | None, history: Callable[[], Sequence[Step]]) -> None:
        self.path: str | None = None
        if folder is not None:
            with _signals.errors_ignored():  # the working directory is gone, which the guard has said
                self.path = posixpath.join(_files.pinned(folder), NAME)
        self.outlets: list[Callable[[Entry], None]] = []
        self.has_entries = False
        self._history = history
        self._last_step: Step | None = None
        self._run = uuid.uuid4().hex[:8]
        self._lock = threading.RLock()

    def add(self, kind: str, rank: int, step: int, text: str, **details: Any) -> None:
        """Write an entry, after the steps that have gone by since the last one."""
        with self._lock:
            entries: list[Entry] = []
            if not self.has_entries:
                entries.append({"format": FORMAT, "version": VERSION, "kind": "start"} | _origin())
            self.has_entries = True
            with _signals.errors_ignored():
                if steps := self._new_steps():
                    entries.append({"kind": "history", "steps": steps})
            entries.append({"kind": kind, "step": step, "text": masked(text)} | details)
            now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
            entries = [_strict(entry | {"run": self._run, "rank": rank, "time": now}) for entry in entries]
            self._write(entries)
            for outlet in list(self.outlets):
                self._hand_over(entries[-1], outlet)

    def _new_steps(self) -> list[Entry]:
        history = list(self._history())
        start = next((at + 1 for at, step in enumerate(history) if step is self._last_step), 0)
        if self._last_step is not None and not start:  # it has been marked as undone, or has dropped out
            start = sum(step.step <= self._last_step.step for step in history)
        if history:
            self._last_step = history[-1]
        return [{name: getattr(step, name) for name in _STEP_FIELDS} for step in history[start:]]

    def _write(self, entries: list[Entry]) -> None:
        if self.path is None:
            return
        try:
            with _files.open_to_append(self.path) as file:
                file.write("".join(f"{json.dumps(entry, default=str)}\n" for entry in entries).encode())
        except Exception as error:  # each store has its own errors
            if _signals.came_from_a_handler(error):
                raise
            _messages.say(printable(f"the run's record cannot be written to {self.path}, so recording stops: {error}"))
            self.path = None

    def _hand_over(self, entry: Entry, outlet: Callable[[Entry], None]) -> None:
        try:
            outlet(entry)
        except Exception as error:
            if _signals.came_from_a_handler(error):
                raise
            self.outlets.remove(outlet)
            _messages.say(printable(f"reporting to {outlet} failed, and is now off: {error!r}"))


def _origin() -> Entry:
    """Say which process writes. The script's arguments are left out, since they may hold credentials."""
    script = sys.argv[0] if sys.argv else ""
    return {"script": script, "host": socket.gethostname(), "pid": os.getpid(), "sapwood": __version__}


def _strict(value: Any) -> Any:
    """Spell out the numbers that JSON lacks, as "nan", "inf" and "-inf"."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(each) for each in value]
    return value


# Reading


def is_record(head: bytes) -> bool:
    """Tell whether a file that begins with `head` is a record."""
    return head.startswith(json.dumps({"format": FORMAT})[:-1].encode())


def read(path: _files.PathLike) -> tuple[list[Entry], int]:
    """Give a record's entries, and the number of its lines that are torn."""
    with _files.open_binary(path) as file:
        lines = file.read().splitlines()
    entries = []
    for line in lines:
        try:
            entry = json.loads(line)
        except ValueError:
            continue
        if isinstance(entry, dict) and {"kind", "run", "rank", "time"} <= entry.keys():
            entries.append(entry)
    for entry in entries:
        if entry.get("version", VERSION) != VERSION:
            name = printable(os.fspath(path))
            raise ValueError(f"{name} has a record of version {entry['version']!r}; upgrade Sapwood to read it")
    return entries, len(lines) - len(entries)


def summarise(path: _files.PathLike) -> str:
    """Give a record as text, one process after another."""
    entries, torn = read(path)
    runs: dict[str, list[Entry]] = {}
    for entry in entries:
        runs.setdefault(str(entry["run"]), []).append(entry)
    lines = [line for run in runs.values() for line in _lines_of(run)]
    if torn:
        lines.append(f"Left out: {counted(torn, 'line')} that could not be read.")
    return "\n".join(map(printable, lines)).rstrip()


def _lines_of(run: list[Entry]) -> Iterator[str]:
    for entry in run:
        if entry["kind"] == "start":
            yield f"{entry.get('script')}, rank {entry['rank']}, pid {entry.get('pid')} on {entry.get('host')}"
        elif entry["kind"] == "history":
            yield from _history_in_a_line(entry.get("steps", []))
        else:
            yield f"  {entry['time']}  {entry['kind']} at step {entry.get('step')}"
            yield from (f"    {line}".rstrip() for line in str(entry.get("text", "")).splitlines())
    if run[-1]["kind"] != "end":
        yield "  No end is recorded: the process was killed, or is still running."
    yield ""


def _history_in_a_line(steps: list[Entry]) -> Iterator[str]:
    losses = [float(step["loss"]) for step in steps if step.get("loss") is not None]
    if losses:
        first, last = steps[0]["step"], steps[-1]["step"]
        yield f"  steps {first} to {last}: the loss went from {losses[0]:.4g} to {losses[-1]:.4g}"
