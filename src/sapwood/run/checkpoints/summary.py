"""What `sapwood show` says of checkpoints."""

import contextlib
import posixpath
from collections.abc import Mapping
from typing import Any

import torch

from sapwood import tree
from sapwood._files import PathLike, pinned, resolve
from sapwood._state import file as stored
from sapwood._state import shards
from sapwood._state.encoding import decode
from sapwood._text import printable
from sapwood.run.checkpoints import directory as files
from sapwood.run.checkpoints.directory import KIND, VERSION, Entry
from sapwood.tree.paths import quoted


def summarise(path: PathLike) -> str:
    """A few lines on a checkpoint (its file, or the folder of its shards), or a line each on a directory of them.

    Anything else, and a damaged checkpoint, is a ValueError.
    """
    place = pinned(path).rstrip("/")
    fs, name = resolve(place)
    if not fs.isdir(name):
        return _of_checkpoint(place)
    if found := files.entries(place):
        return _of_directory(place, found)
    parent, folder = posixpath.split(place)
    for entry in files.entries(parent) if folder.endswith(".shards") else ():
        if entry.shards == folder:
            return _of_checkpoint(files.join(parent, entry.name))
    raise ValueError(f"{printable(place)} holds no Sapwood checkpoints; they are named like step-00000100.pt")


def _of_checkpoint(path: str) -> str:
    content = stored.read(path, KIND, VERSION)
    facts = [
        f"Checkpoint of step {content['step']}",
        *_metric(content["metric"]),
        _size(_bytes_of(path, content["shards"])),
    ]
    ranks = _count(len(content["ranks"]), "rank")
    rows = [(printable(name, 40), _describe(state)) for name, state in decode(content["objects"]).items()]
    rows.append(("random state", f"{', '.join(map(printable, content['ranks'][0]['random']))}; of {ranks}"))
    if content["shards"]:
        shards.check(files.join(posixpath.dirname(path), content["shards"]), content["shard_checksums"])
        rows.append(("shards", printable(content["shards"])))
    if content["non_finite"]:
        rows.append(("NaN or Inf", quoted(content["non_finite"], 4)))
    return "\n".join([f"{', '.join(facts)} (format {content['version']})", *_aligned(rows)])


def _of_directory(directory: str, found: list[Entry]) -> str:
    whole = [entry for entry in found if entry.serial is not None and not entry.torn]
    latest = next((entry for entry in whole if entry.finite), None)
    # The directory does not record which end is the better one.
    lowest, highest = files.best_of(whole, "min"), files.best_of(whole, "max")
    rows = [("file", "step", "metric", "size", "")]
    for entry in reversed(found):
        notes = {
            "latest": entry is latest,
            "lowest metric": entry is lowest is not highest,
            "highest metric": entry is highest is not lowest,
            "NaN or Inf in the weights": not entry.finite,
            "damaged": entry.torn,
            "not recognised": entry.serial is None and not entry.torn,
        }
        size = _size(_bytes_of(files.join(directory, entry.name), entry.shards))
        metric = "" if entry.metric is None else f"{entry.metric:.6g}"
        rows.append((entry.name, str(entry.step), metric, size, ", ".join(note for note in notes if notes[note])))
    return "\n".join([f"{_count(len(found), 'checkpoint')} in {printable(directory)}", *_aligned(rows)])


def _describe(state: Any) -> str:
    leaves = tree.leaves(state)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    parts = []
    if tensors:
        distinct = {id(t) if t.is_meta or t.layout != torch.strided else (t.data_ptr(), t.numel()): t for t in tensors}
        dtypes = dict.fromkeys(str(tensor.dtype).removeprefix("torch.") for tensor in tensors)
        values = sum(tensor.numel() for tensor in distinct.values())
        parts.append(f"{_count(len(tensors), 'tensor')}, {_count(values, 'value')} ({', '.join(dtypes)})")
    if isinstance(state, Mapping):
        groups = state.get("param_groups")
        settings = groups[0] if isinstance(groups, list) and groups and isinstance(groups[0], Mapping) else state
        plain = [f"{key}={_short(value)}" for key, value in settings.items() if _is_telling(key, value)]
        if plain:
            parts.append(printable(", ".join(plain), 70))
        elif not tensors:
            parts.append(quoted(list(state), 6) or "empty")
    return "; ".join(parts) or printable(repr(state), 70)


def _is_telling(key: Any, value: Any) -> bool:
    return isinstance(value, int | float | str) and value is not False and not str(key).startswith("_")


def _short(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def _metric(metric: float | None) -> list[str]:
    return [] if metric is None else [f"metric {metric:.6g}"]


def _bytes_of(path: str, folder: str | None) -> int:
    fs, name = resolve(path)
    size: int = fs.size(name)
    if folder:
        with contextlib.suppress(FileNotFoundError):
            size += fs.du(files.join(posixpath.dirname(name), folder))
    return size


def _size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _aligned(rows: list[Any]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
