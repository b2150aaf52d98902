"""What `sapwood show` says of checkpoints."""

import contextlib
import posixpath
from collections.abc import Mapping
from typing import Any

import torch

from sapwood import tree
from sapwood._files import PathLike, pinned, resolve
from sapwood._state.encoding import decode
from sapwood._text import counted, printable
from sapwood.run.checkpoints.directory import CheckpointFile, Directory, best_of
from sapwood.tree.paths import quoted


def summarise(path: PathLike) -> str:
    """A few lines on a checkpoint (its file, or the folder of its shards), or a line each on a directory of them.

    Anything else, and a damaged checkpoint, is a ValueError.
    """
    place = pinned(path).rstrip("/")
    fs, name = resolve(place)
    base = posixpath.basename(place)
    parent = Directory(place.removesuffix(base))
    if not fs.isdir(name):
        return _of_checkpoint(parent, base)
    if found := Directory(place).entries():
        return _of_directory(Directory(place), found)
    for entry in parent.entries() if base.endswith(".shards") else ():
        if entry.shards == base:
            return _of_checkpoint(parent, entry.name)
    raise ValueError(f"{printable(place)} holds no Sapwood checkpoints; they are named like step-00000100.pt")


def _of_checkpoint(directory: Directory, name: str) -> str:
    content = directory.read(name)
    metric = "" if content["metric"] is None else f", metric {content['metric']:.6g}"
    size = _size(_bytes_of(directory, name, content["shards"]))
    ranks = counted(len(content["ranks"]), "rank")
    rows = [(printable(name, 40), _describe(state)) for name, state in decode(content["objects"]).items()]
    rows.append(("random state", f"{', '.join(map(printable, content['ranks'][0]['random']))}; of {ranks}"))
    if content["shards"]:
        rows.append(("shards", printable(content["shards"])))
    if content["non_finite"]:
        rows.append(("NaN or Inf", quoted(content["non_finite"])))
    title = f"Checkpoint of step {content['step']}{metric}, {size} (format {content['version']})"
    return "\n".join([title, *_aligned(rows)])


def _of_directory(directory: Directory, found: list[CheckpointFile]) -> str:
    whole = [entry for entry in found if entry.serial is not None and not entry.torn]
    latest = next((entry for entry in whole if entry.finite), None)
    # The directory does not record which end is the better one.
    lowest, highest = best_of(whole, "min"), best_of(whole, "max")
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
        size = _size(_bytes_of(directory, entry.name, entry.shards))
        metric = "" if entry.metric is None else f"{entry.metric:.6g}"
        rows.append((entry.name, str(entry.step), metric, size, ", ".join(note for note in notes if notes[note])))
    return "\n".join([f"{counted(len(found), 'checkpoint')} in {printable(directory.path)}", *_aligned(rows)])


def _describe(state: Any) -> str:
    leaves = tree.leaves(state)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    parts = []
    if tensors:
        distinct = {id(t) if t.is_meta or t.layout != torch.strided else (t.data_ptr(), t.numel()): t for t in tensors}
        dtypes = dict.fromkeys(str(tensor.dtype).removeprefix("torch.") for tensor in tensors)
        values = sum(tensor.numel() for tensor in distinct.values())
        parts.append(f"{counted(len(tensors), 'tensor')}, {counted(values, 'value')} ({', '.join(dtypes)})")
    if isinstance(state, Mapping):
        groups = state.get("param_groups")
        settings = groups[0] if isinstance(groups, list) and groups and isinstance(groups[0], Mapping) else state
        plain = [f"{key}={_short(value)}" for key, value in settings.items() if _is_telling(key, value)]
        if plain:
            parts.append(printable(", ".join(plain), 70))
        elif not tensors:
            parts.append(quoted(list(state)) or "empty")
    return "; ".join(parts) or printable(repr(state), 70)


def _is_telling(key: Any, value: Any) -> bool:
    return isinstance(value, int | float | str) and value is not False and not str(key).startswith("_")


def _short(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def _bytes_of(directory: Directory, name: str, shards: str | None) -> int:
    fs, path = resolve(directory.path)
    size: int = fs.size(posixpath.join(path, name))
    if shards:
        with contextlib.suppress(FileNotFoundError):
            size += fs.du(posixpath.join(path, shards))
    return size


def _size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def _aligned(rows: list[Any]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
