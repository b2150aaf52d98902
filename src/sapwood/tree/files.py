"""Reading the tensors in a .pt, .safetensors or .npz file, without running code from it."""

import contextlib
import os
import pickle
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
import torch

from sapwood import _files
from sapwood._text import printable
from sapwood.tree import pickles
from sapwood.tree.nodes import open_node
from sapwood.tree.walk import MAX_DEPTH

MAX_PARTS = 1_000_000
"""The most containers and leaves that a file may hold."""

MAX_GROWTH, MAX_SLACK = 16, 2**32
"""A file may unpack to MAX_GROWTH times its size, plus MAX_SLACK bytes."""

_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # the first value in torch's older format

Reader = Callable[[BinaryIO, str | None, int], Any]


def holds_tensors(head: bytes) -> bool:
    """Whether a file that starts with `head`, its first 4096 bytes, is one for `load_tensors`."""
    return _format(head) is not None


def load_tensors(path: _files.PathLike) -> Any:
    """The tree in a .pt, .safetensors or .npz file, on the CPU. The content tells the format; the name does not.

    An object that only its own code could build is an `Unread` leaf. Any other file, or a damaged one, is a one-line
    ValueError.
    """
    name = printable(os.fspath(path))
    with _files.open_binary(path) as file:
        found = _format(file.read(4096))
        if found is None:
            raise ValueError(f"{name} is not a .pt, .safetensors or .npz file")
        suffix, read = found
        limit = file.seek(0, os.SEEK_END) * MAX_GROWTH + MAX_SLACK
        file.seek(0)
        local_path = None if "://" in os.fspath(path) else _files.resolve(path)[1]
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = read(file, local_path, limit)
            _check_size(tree, limit)
        except ImportError:
            raise
        except Exception as error:  # three libraries, which raise all kinds of error on a damaged file
            reason = printable(str(error).strip().partition("\n")[0] or type(error).__name__, 240)
            raise ValueError(f"cannot read {name} as a {suffix} file: {reason}") from None
    return tree


def _format(head: bytes) -> tuple[str, Reader] | None:
    if head.startswith(b"PK\x03\x04"):
        first = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        if first.endswith(b".npy"):
            return ".npz", _read_npz
        return (".pt", _read_pt) if re.fullmatch(rb"[^/]*/(data\.pkl|data/\d+)", first) else None
    if head.startswith(b"PK\x05\x06"):  # an archive of nothing
        return ".npz", _read_npz
    if head.startswith(b"\x80") and _TORCH_MAGIC in head[:32]:
        return ".pt", _read_pt
    if 2 <= int.from_bytes(head[:8], "little") < 2**32 and re.match(rb'\s*\{\s*["}]', head[8:]):
        return ".safetensors", _read_safetensors
    return None


def _entries(file: BinaryIO, limit: int) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
    except zipfile.BadZipFile:
        raise ValueError("it is cut short or damaged; copy or save it again") from None
    _check_growth(sum(entry.file_size for entry in entries), limit)
    file.seek(0)
    return entries


def _read_pt(file: BinaryIO, local_path: str | None, limit: int) -> Any:
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    entries = _entries(file, limit) if is_zip else []
    if any(entry.filename.endswith("/constants.pkl") for entry in entries):
        raise ValueError("it is a TorchScript program, which holds code; save the state_dict() instead")
    # Mapping lets a checkpoint be larger than memory, but would take compressed bytes for values. torch hands a
    # path with this suffix to safetensors, whatever is in the file.
    plain = is_zip and all(entry.compress_type == zipfile.ZIP_STORED for entry in entries)
    mapped = local_path if local_path and plain and not local_path.endswith(".safetensors") else None
    with torch.sparse.check_sparse_tensor_invariants():
        with contextlib.suppress(pickle.UnpicklingError):
            return torch.load(mapped or file, map_location="cpu", weights_only=True, mmap=mapped is not None)
        file.seek(0)
        return pickles.load(mapped or file, mmap=mapped is not None)


def _read_npz(file: BinaryIO, local_path: str | None, limit: int) -> dict[str, Any]:
    _entries(file, limit)
    arrays = {}
    with np.load(file, allow_pickle=False) as archive:
        for name in archive.files:
            try:
                arrays[name] = archive[name]
            except ValueError as error:
                pickled = "holds Python objects, and loading those could run code; save only arrays of numbers"
                reason = pickled if "allow_pickle=False" in str(error) else f"is damaged: {error}"
                raise ValueError(f"{name!r} {reason}") from None
    return arrays


def _read_safetensors(file: BinaryIO, local_path: str | None, limit: int) -> dict[str, torch.Tensor]:
    try:
        import safetensors.torch
    except ImportError:
        raise ImportError("reading a .safetensors file needs that package: pip install safetensors") from None
    return safetensors.torch.load_file(local_path) if local_path else safetensors.torch.load(file.read())


def _check_size(tree: Any, limit: int) -> None:
    """A small file can name one list, or one value of a tensor, any number of times."""
    level, parts, size = [(tree, 1)], 1, 0
    for _ in range(MAX_DEPTH + 1):
        below, times = {}, Counter[int]()
        for part, repeats in level:
            if node := open_node(part):
                parts += repeats * len(node.children)
                for child in node.children:
                    below[id(child)] = child
                    times[id(child)] += repeats
            elif isinstance(part, torch.Tensor) and part.layout is torch.strided and not part.is_meta:
                size += repeats * part.numel() * part.itemsize
        if parts > MAX_PARTS:
            raise ValueError(f"it has more than the limit of {MAX_PARTS:,} containers and leaves")
        level = [(child, times[key]) for key, child in below.items()]
    if level:
        raise ValueError(f"it has a cycle, or is nested deeper than the limit of {MAX_DEPTH} levels")
    _check_growth(size, limit)


def _check_growth(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"it unpacks to {size:,} bytes, past the limit of {limit:,} for a file of its size")
