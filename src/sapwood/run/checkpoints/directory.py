"""A directory of checkpoints: their names, their order, and which of them may go."""

import contextlib
import dataclasses
import itertools
import logging
import math
import posixpath
import re
import secrets
import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from sapwood import _ranks
from sapwood._files import PARTIAL, names_in, remove, remove_dead_partials, resolve
from sapwood._state import file
from sapwood._text import printable
from sapwood.tree.paths import quoted

KIND = "checkpoint"
VERSION = 1

_FILE = re.compile(r"step-(\d+)(?:-v\d+)?\.pt")
_SHARDS = re.compile(r"step-(\d+)\.[0-9a-f]{8}\.shards")
_IN_SHARDS = re.compile(r"\.metadata(\.tmp)?|__\d+_\d+\.distcp|writing|rank-\d+\.written")
_KEYS = {"step", "metric", "shards", "objects", "non_finite", "in_shards", "ranks", "shard_checksums"}

logger = logging.getLogger("sapwood")


@dataclass(frozen=True)
class CheckpointFile:
    """A file that is named like a checkpoint, and what its first bytes say."""

    name: str
    step: int
    serial: int | None = None  # counts the saves to this directory; None if the file is not known to be ours
    metric: float | None = None
    finite: bool = True
    shards: str | None = None  # the folder that holds its sharded tensors
    torn: bool = False

    def header(self) -> dict[str, Any]:
        """What a checkpoint starts with. Its own checksum lets it be trusted without reading the rest."""
        fields = {key: value for key, value in vars(self).items() if key not in ("name", "torn")}
        return {**fields, "check": zlib.crc32(repr([self.name, *fields.values()]).encode())}


@dataclass(frozen=True)
class Directory:
    """The checkpoints of one run. `directory / name` is the path of something in it."""

    path: str

    def __truediv__(self, name: str) -> str:
        return posixpath.join(self.path, name)

    def entries(self) -> list[CheckpointFile]:
        """The checkpoints, the last one written first."""
        return self._survey()[0]

    def write(self, step: int, metric: float | None, shards: str | None, content: dict[str, Any]) -> None:
        """Add a checkpoint under a name that no file has, so that writing it can harm none."""
        taken = names_in(self.path)
        names = (f"step-{step:08d}{f'-v{number}' if number > 1 else ''}.pt" for number in itertools.count(1))
        serial = 1 + max((entry.serial or 0 for entry in self.entries()), default=0)
        entry = CheckpointFile(
            next(n for n in names if n not in taken), step, serial, metric, not content["non_finite"], shards
        )
        file.write(self / entry.name, KIND, VERSION, entry.header() | content, overwrite=False)

    def read(self, name: str) -> dict[str, Any]:
        """A checkpoint's content, still encoded. Each rank also checks its share of the files of shards."""
        content = file.read(self / name, KIND, VERSION)
        if missing := sorted(_KEYS - content.keys()):
            raise file.DamagedError(f"{printable(self / name)} is damaged: it lacks {quoted(missing)}")
        for shard, checksum in sorted(content["shard_checksums"].items())[_ranks.rank() :: _ranks.world_size()]:
            file.check_sum(posixpath.join(self / content["shards"], shard), checksum)
        return content

    def prune(self, keep: int | None, best: str | None, damaged: Collection[CheckpointFile]) -> None:
        """Delete the checkpoints that are no longer wanted, and what killed writers left. Never anything else."""
        found, unfinished = self._survey()
        ours = [entry for entry in found if entry.serial is not None]
        whole = [entry for entry in ours if not entry.torn and entry not in damaged]
        wanted = {
            *_one_a_step(entry for entry in whole if entry.finite)[:keep],
            *(entry for entry in _one_a_step(ours)[:keep] if not entry.finite or entry not in whole),
            best_of(whole, best),
        }
        for entry in set(ours) - wanted:
            _remove(self / entry.name)
        remove_dead_partials(self.path, _FILE, unfinished)

        names = names_in(self.path)
        in_use = {entry.shards for entry in wanted if entry}
        unread = filter(None, map(_FILE.fullmatch, set(names) - {entry.name for entry in wanted if entry}))
        unread_steps = {int(match[1]) for match in unread}  # any of their folders may be in use too
        for name in names:
            if (shards := _SHARDS.fullmatch(name)) and name not in in_use and int(shards[1]) not in unread_steps:
                _remove_shards(self / name)

    def _survey(self) -> tuple[list[CheckpointFile], set[str]]:
        """The entries, and the names of those that a writer has not finished.

        Where a move is a copy, a part of that copy lies beside the whole original for a while, or after a kill.
        """
        names = names_in(self.path)
        found = [entry for name in names if _FILE.fullmatch(name) and (entry := self._entry(name))]
        unpublished = {match["name"] for match in map(PARTIAL.fullmatch, names) if match}
        unfinished = {entry.name for entry in found if entry.torn} & unpublished
        return _newest_first([entry for entry in found if entry.name not in unfinished]), unfinished

    def _entry(self, name: str) -> CheckpointFile | None:
        try:
            header, ended = file.peek(self / name)
        except (FileNotFoundError, IsADirectoryError):  # pruned meanwhile, or no file
            return None
        unknown = CheckpointFile(name, int(re.findall(r"\d+", name)[0]), torn=not ended)
        if header.get("format") != f"sapwood {KIND}" or header["version"] > VERSION:
            return unknown
        fields: dict[str, Any] = {key: header.get(key) for key in unknown.header() if key != "check"}
        entry = dataclasses.replace(unknown, **fields)
        return entry if entry.header()["check"] == header.get("check") else unknown


def new_shards_name(step: int) -> str:
    return f"step-{step:08d}.{secrets.token_hex(4)}.shards"


def best_of(found: Iterable[CheckpointFile], best: str | None) -> CheckpointFile | None:
    """The finite entry with the best metric; of equals, the one that got there first."""
    sign = -1 if best == "max" else 1
    rated = [e for e in found if best and e.finite and e.metric is not None and not math.isnan(e.metric)]
    return min(reversed(rated), key=lambda entry: sign * (entry.metric or 0), default=None)


def _newest_first(found: list[CheckpointFile]) -> list[CheckpointFile]:
    """By the order of writing. Files that do not tell it are placed by their step."""
    ordered = sorted((e for e in found if e.serial is not None), key=lambda e: (e.serial, e.step), reverse=True)
    for entry in (e for e in found if e.serial is None):
        ordered.insert(next((i for i, e in enumerate(ordered) if e.step < entry.step), len(ordered)), entry)
    return ordered


def _one_a_step(found: Iterable[CheckpointFile]) -> list[CheckpointFile]:
    """A step that was saved again takes the place of its earlier checkpoint."""
    newest: dict[int, CheckpointFile] = {}
    for entry in found:
        newest.setdefault(entry.step, entry)
    return list(newest.values())


def _remove_shards(folder: str) -> None:
    """Delete our files in `folder`, and the folder if that leaves it empty."""
    for name in names_in(folder):
        partial = PARTIAL.fullmatch(name)
        if _IN_SHARDS.fullmatch(partial["name"] if partial else name):
            _remove(posixpath.join(folder, name))
    fs, path = resolve(folder)
    with contextlib.suppress(OSError):
        fs.rmdir(path)


def _remove(path: str) -> None:
    try:
        remove(path)
    except OSError as error:  # the new checkpoint is safe, so this is no reason to stop a run
        logger.warning("cannot delete %s: %s", path, error)
