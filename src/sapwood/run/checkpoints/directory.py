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

from sapwood._files import PARTIAL_SUFFIX, resolve
from sapwood._state import file as stored

KIND = "checkpoint"
VERSION = 1

_FILE = re.compile(r"step-(\d+)(?:-v\d+)?\.pt")
_PARTIAL = re.compile(rf"\.(.+)\.[0-9a-f]{{8}}{re.escape(PARTIAL_SUFFIX)}")
_SHARDS = re.compile(r"step-(\d+)\.[0-9a-f]{8}\.shards")
_IN_SHARDS = re.compile(r"\.metadata(\.tmp)?|__\d+_\d+\.distcp|writing|rank-\d+\.written")

logger = logging.getLogger("sapwood")


@dataclass(frozen=True)
class Entry:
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


def join(directory: str, name: str) -> str:
    return posixpath.join(directory, name)


def entries(directory: str) -> list[Entry]:
    """The checkpoints in `directory`, the last one written first."""
    names = _names(directory)
    found = [entry for name in names if _FILE.fullmatch(name) and (entry := _entry(directory, name))]
    # Where a move is a copy, a killed writer leaves half of that copy beside the whole original.
    unpublished = {match[1] for match in map(_PARTIAL.fullmatch, names) if match}
    found = [entry for entry in found if not (entry.torn and entry.name in unpublished)]
    ordered = sorted((e for e in found if e.serial is not None), key=lambda e: (e.serial, e.step), reverse=True)
    for entry in (e for e in found if e.serial is None):
        ordered.insert(next((i for i, e in enumerate(ordered) if e.step < entry.step), len(ordered)), entry)
    return ordered


def new_entry(directory: str, step: int, metric: float | None, finite: bool, shards: str | None) -> Entry:
    """An entry under a name that no file has, so that writing it can harm none."""
    taken = set(_names(directory))
    names = (f"step-{step:08d}{f'-v{number}' if number > 1 else ''}.pt" for number in itertools.count(1))
    serial = 1 + max((entry.serial or 0 for entry in entries(directory)), default=0)
    return Entry(next(name for name in names if name not in taken), step, serial, metric, finite, shards)


def new_shards_name(step: int) -> str:
    return f"step-{step:08d}.{secrets.token_hex(4)}.shards"


def best_of(found: Iterable[Entry], best: str | None) -> Entry | None:
    """The finite entry with the best metric; of equals, the one that got there first."""
    sign = -1 if best == "max" else 1
    rated = [e for e in found if best and e.finite and e.metric is not None and not math.isnan(e.metric)]
    return min(reversed(rated), key=lambda entry: sign * (entry.metric or 0), default=None)


def prune(directory: str, keep: int | None, best: str | None, damaged: Collection[Entry]) -> None:
    """Delete the checkpoints that are no longer wanted, and what killed writers left. Never anything else."""
    found = entries(directory)
    ours = [entry for entry in found if entry.serial is not None]
    whole = [entry for entry in ours if not entry.torn and entry not in damaged]
    wanted = {
        *_one_a_step(entry for entry in whole if entry.finite)[:keep],
        *(entry for entry in _one_a_step(ours)[:keep] if not entry.finite or entry not in whole),
        best_of(whole, best),
    }
    for entry in set(ours) - wanted:
        _remove(join(directory, entry.name))

    in_use = {entry.shards for entry in wanted if entry}
    unknown_steps = {entry.step for entry in found if entry.serial is None}
    listed = {entry.name for entry in found}
    names = _names(directory)
    for name in names:
        if (partial := _PARTIAL.fullmatch(name)) and _FILE.fullmatch(partial[1]):
            if partial[1] in names and partial[1] not in listed:
                _remove(join(directory, partial[1]))
            _remove(join(directory, name))
        elif (shards := _SHARDS.fullmatch(name)) and name not in in_use and int(shards[1]) not in unknown_steps:
            remove_shards(join(directory, name))


def remove_shards(folder: str) -> None:
    """Delete our files in `folder`, and the folder if that leaves it empty."""
    for name in _names(folder):
        partial = _PARTIAL.fullmatch(name)
        if _IN_SHARDS.fullmatch(partial[1] if partial else name):
            _remove(join(folder, name))
    fs, path = resolve(folder)
    with contextlib.suppress(OSError):
        fs.rmdir(path)


def _one_a_step(found: Iterable[Entry]) -> list[Entry]:
    """A step that was saved again takes the place of its earlier checkpoint."""
    newest: dict[int, Entry] = {}
    for entry in found:
        newest.setdefault(entry.step, entry)
    return list(newest.values())


def _names(directory: str) -> list[str]:
    fs, path = resolve(directory)
    fs.invalidate_cache()
    try:
        return sorted(posixpath.basename(name.rstrip("/")) for name in fs.ls(path, detail=False))
    except FileNotFoundError:
        return []


def _entry(directory: str, name: str) -> Entry | None:
    try:
        header, ended = stored.peek(join(directory, name))
    except (FileNotFoundError, IsADirectoryError):  # pruned meanwhile, or no file
        return None
    unknown = Entry(name, int(re.findall(r"\d+", name)[0]), torn=not ended)
    if header.get("format") != f"sapwood {KIND}" or header["version"] > VERSION:
        return unknown
    fields: dict[str, Any] = {key: header.get(key) for key in unknown.header() if key != "check"}
    entry = dataclasses.replace(unknown, **fields)
    return entry if entry.header()["check"] == header.get("check") else unknown


def _remove(path: str) -> None:
    fs, name = resolve(path)
    try:
        fs.rm_file(name)
    except FileNotFoundError:
        pass
    except OSError as error:  # the new checkpoint is safe, so this is no reason to stop a run
        logger.warning("cannot delete %s: %s", path, error)
