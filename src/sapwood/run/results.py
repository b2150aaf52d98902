"""Writing results and settings as JSON."""

import argparse
import datetime
import decimal
import enum
import json
import math
import numbers
import os
import uuid
from typing import Any

import numpy as np
import torch

from sapwood._files import PathLike, atomic_write
from sapwood.tree.nodes import open_node
from sapwood.tree.paths import Path, where
from sapwood.tree.walk import flatten, sorted_keys

_AS_TEXT = (torch.dtype, torch.device, np.dtype, np.datetime64, np.timedelta64, datetime.timedelta, uuid.UUID)


def write_json(path: PathLike, tree: Any) -> None:
    """Write `tree` to `path` as JSON that any parser reads, whole or not at all.

    Tensors and arrays become lists, NaN and Inf become null, and a complex number becomes `[real, imaginary]`.
    """
    flatten(tree)  # refuses a cycle
    text = json.dumps(_plain(tree, ()), indent=2, ensure_ascii=False, allow_nan=False)
    with atomic_write(path) as file:
        file.write(f"{text}\n".encode(errors="backslashreplace"))


def _plain(value: Any, path: Path) -> Any:
    if type(value) is float:
        return value if math.isfinite(value) else None
    if isinstance(value, enum.Enum):
        return _plain(value.value, path)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, _AS_TEXT):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real | decimal.Decimal):
        return _plain(float(value), path)
    if isinstance(value, numbers.Complex):
        return _plain([value.real, value.imag], path)
    return _plain_container(value, path)


def _plain_container(value: Any, path: Path) -> Any:
    if isinstance(value, torch.Tensor) and not value.is_meta:
        dense = value.detach().dequantize() if value.is_quantized else value.detach()
        return _plain(list(dense.unbind()) if dense.is_nested else dense.to_dense().resolve_conj().tolist(), path)
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.astype(str).tolist() if value.dtype.kind in "mM" else value.tolist(), path)
    if isinstance(value, set | frozenset):
        return _plain(sorted_keys(value), path)
    if isinstance(value, tuple | range):
        return _plain(list(value), path)
    node = open_node(vars(value) if isinstance(value, argparse.Namespace) else value)
    if node is None:
        raise TypeError(
            f"cannot write the {type(value).__name__} at {where(path)} as JSON; turn it into numbers or text first"
        )
    children = [_plain(child, (*path, key)) for key, child in zip(node.keys, node.children, strict=True)]
    return children if isinstance(node.keys, range) else dict(zip(_names(node.keys, path), children, strict=True))


def _names(keys: Any, path: Path) -> list[str]:
    """JSON's keys are text."""
    names: dict[str, Any] = {}
    for key in keys:
        plain = key if isinstance(key, float) else _plain(key, path)
        name = plain if isinstance(plain, str) else json.dumps(plain)
        if name in names:
            raise ValueError(
                f"the keys {names[name]!r} and {key!r} at {where(path)} would both be {name!r} in JSON; rename one"
            )
        names[name] = key
    return list(names)
