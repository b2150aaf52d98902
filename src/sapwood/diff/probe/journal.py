"""Writes one process's records into the folder of its run."""

import json
import os
import sys
import traceback
from types import FrameType
from typing import NamedTuple

from sapwood.diff import records
from sapwood.diff.records import Note, Place, Step, Trace

_STANDARD = os.path.dirname(os.__file__) + os.sep
_PLUMBING = ("sapwood", "torch", "numpy")


class Progress(NamedTuple):
    steps: int = 0
    marks: int = 0


class Journal:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._notes: set[Note] = set()

    def earlier_progress(self) -> Progress:
        """Tell how far the run had come before this process, as when a script starts itself again to resume."""
        path = records.steps_file(self._folder, 0)
        progress = Progress()
        if os.path.exists(path):
            with open(path, "rb") as file:
                for line in file:
                    if line.endswith(b"\n"):
                        progress = Progress(progress.steps + 1, json.loads(line)["marks"])
        return progress

    def write_step(self, step: Step, rank: int) -> None:
        records.append(records.steps_file(self._folder, rank), step)

    def write_trace(self, trace: Trace, rank: int) -> None:
        records.append(records.trace_file(self._folder, rank), trace)

    def write_note(self, note: Note) -> None:
        if note not in self._notes:
            self._notes.add(note)
            records.append(records.notes_file(self._folder), note)

    def write_failure(self, error: Exception) -> None:
        """Report an error of the probe's own, which must not look like one of the script's."""
        where = traceback.extract_tb(error.__traceback__)[-1]
        text = f"{type(error).__name__}: {error} ({os.path.basename(where.filename)}:{where.lineno})"
        self.write_note(Note("failure", text))


def current_place() -> Place | None:
    """Give the innermost line of the script's own code, or failing that of a package that it uses."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if not _is_plumbing(frame)]
    own = [frame for frame in frames if "-packages" not in frame.f_code.co_filename]
    if not frames:
        return None
    frame = (own or frames)[0]
    return Place(os.path.abspath(frame.f_code.co_filename), frame.f_lineno)


def is_standard(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith("<") or (file.startswith(_STANDARD) and "-packages" not in file)


def _is_plumbing(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in _PLUMBING or is_standard(frame)
