"""Runs a command with the probe in it, and reads back what the probe has recorded."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import TypeAdapter

from sapwood.diff import records
from sapwood.diff.command import Command
from sapwood.diff.digest import total
from sapwood.diff.plan import HASHES, VARIABLE, Plan
from sapwood.diff.records import Note, Parameter, Step, Trace

T = TypeVar("T")

_STARTUP = os.path.join(os.path.dirname(__file__), "probe", "startup")
_POLL = 0.25
_GRACE = 60.0
"""The seconds that a script has to clean up in, once the probe has stopped its training."""
_LAST_BYTES = 4000


def launch(command: Command, plan: Plan, show_steps: Callable[[int], None]) -> int:
    """Run `command` to its end, and return its exit status. `show_steps` is told how many steps it has made."""
    with open(output_file(plan.folder), "wb") as output:
        process = subprocess.Popen(
            command.words,
            cwd=command.folder,
            env=environment(command, plan),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        _follow(process, plan, show_steps)
    finally:
        _end(process)
    return process.returncode


def environment(command: Command, plan: Plan) -> dict[str, str]:
    variables = os.environ | command.variables
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, variables.get("PYTHONPATH")]))
    variables[VARIABLE] = plan.to_json()
    if variables.get("PYTHONHASHSEED", "random") in ("random", ""):
        variables["PYTHONHASHSEED"] = str(plan.seed_for(HASHES))
    return variables


def _follow(process: "subprocess.Popen[bytes]", plan: Plan, show_steps: Callable[[int], None]) -> None:
    """Wait for the process. One that lingers after its last step, as for a thread that never ends, is given up."""
    path, read, steps = records.steps_file(plan.folder, 0), 0, 0
    deadline = float("inf")
    while time.monotonic() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL)
            return
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            file.seek(read)
            steps += file.read().count(b"\n")
            read = file.tell()
        show_steps(steps)
        if steps >= plan.steps:
            deadline = min(deadline, time.monotonic() + _GRACE)


def _end(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is not None:
        return
    process.terminate()
    try:
        process.wait(_GRACE)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def output_file(folder: str) -> str:
    return os.path.join(folder, "output.log")


@dataclass(frozen=True)
class Run:
    """A finished run. Its steps stay on disk and are read one at a time, so memory does not grow with their number."""

    plan: Plan
    status: int

    @functools.cached_property
    def length(self) -> int:
        return min((sum(1 for _ in _lines(path)) for path in self._files(records.steps_file)), default=0)

    def steps(self, start: int = 0) -> Iterator[Step]:
        """Give the steps from `start` on, each with its ranks put together."""
        ranks = [itertools.islice(_lines(path), start, None) for path in self._files(records.steps_file)]
        for lines in zip(*ranks, strict=False):
            yield _joined([_parsed(line, Step) for line in lines])

    def step(self, number: int) -> Step:
        return next(self.steps(number))

    def traces(self) -> list[Trace]:
        """Give the trace of each rank."""
        return [_parsed(line, Trace) for path in self._files(records.trace_file) for line in _lines(path)]

    def notes(self, kind: str) -> list[Note]:
        notes = (_parsed(line, Note) for line in _lines(records.notes_file(self.plan.folder)))
        return list(dict.fromkeys(note for note in notes if note.kind == kind))

    def last_output(self) -> list[str]:
        with open(output_file(self.plan.folder), "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _LAST_BYTES))
            return file.read().decode(errors="replace").splitlines()

    def _files(self, name: Callable[[str, int], str]) -> list[str]:
        paths = (name(self.plan.folder, rank) for rank in itertools.count())
        return list(itertools.takewhile(os.path.exists, paths))


def _lines(path: str) -> Iterator[bytes]:
    """Give the whole lines of a file. A process that was killed may have left half of one."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        yield from (line for line in file if line.endswith(b"\n"))


def _parsed(line: bytes, kind: type[T]) -> T:
    record: T = _adapter(kind).validate_python(json.loads(line))  # type: ignore[arg-type]
    return record


@functools.cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _joined(ranks: list[Step]) -> Step:
    """Make one step of those of all ranks. Shards add up, and the first rank speaks for what all of them hold."""
    if len(ranks) == 1:
        return ranks[0]
    shards: dict[str, list[Parameter]] = {}
    for step in ranks:
        for parameter in step.parameters:
            shards.setdefault(parameter.name, []).append(parameter)
    parameters = [_whole(shards[each.name]) if each.is_shard else each for each in ranks[0].parameters]
    losses = [loss for step in ranks for loss in step.losses]
    return dataclasses.replace(ranks[0], parameters=parameters, losses=losses, ranks=len(ranks))


def _whole(shards: list[Parameter]) -> Parameter:
    return dataclasses.replace(
        shards[0],
        before=total(shard.before for shard in shards),
        after=total(shard.after for shard in shards),
        gradient=total(shard.gradient for shard in shards),
    )
