"""Trees as plain Python values: lists in place of tensors, and what JSON can hold."""

import argparse
import datetime
import decimal
import enum
import json
import math
import numbers
import os
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sapwood.tree.maps import map_once
from sapwood.tree.nodes import open_node
from sapwood.tree.paths import Path, where
from sapwood.tree.walk import flatten, sorted_keys

Spell = Callable[[float | complex], Any]

_AS_TEXT = (torch.dtype, torch.device, np.dtype, np.datetime64, np.timedelta64, datetime.timedelta, uuid.UUID)


def to_list(tree: Any) -> Any:
    """`tree` with its tensors and arrays as plain Python numbers, in nested lists.

    >>> to_list({"loss": torch.tensor(0.5, requires_grad=True), "ids": np.arange(2)})
    {'loss': 0.5, 'ids': [0, 1]}
    """
    return map_once(_as_list, tree, sort=False)


def _as_list(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf.tolist() if isinstance(leaf, np.ndarray | np.generic) else leaf
    if leaf.is_nested:
        return [row.tolist() for row in leaf.unbind()]
    return (leaf.dequantize() if leaf.is_quantized else leaf.detach().to_dense()).resolve_conj().tolist()


def to_json(tree: Any, spell: Spell | None = None) -> Any:
    """`tree` as the dicts, lists, text and finite numbers that `json.dumps` takes.

    `spell` gives what stands for a number that JSON lacks. Without it, NaN and Inf are None, and a complex number is
    `[real, imaginary]`.

    >>> to_json({1: (math.inf, torch.ones(1), 2j)}), to_json([math.inf], repr)
    ({'1': [None, [1.0], [0.0, 2.0]]}, ['inf'])
    """
    flatten(tree)  # refuses a cycle
    return _convert(tree, (), spell)


def _convert(value: Any, path: Path, spell: Spell | None) -> Any:
    if type(value) is float:
        return value if math.isfinite(value) else spell and spell(value)
    if isinstance(value, enum.Enum):
        return _convert(value.value, path, spell)
    if value is None or isinstance(value, str | int):
        return value
    if type(value) is complex:
        return spell(value) if spell else _convert([value.real, value.imag], path, spell)
    if (simpler := _simpler(value)) is not value:
        return _convert(simpler, path, spell)
    if (node := open_node(value)) is None:
        raise TypeError(
            f"cannot write the {type(value).__name__} at {where(path)} as JSON; turn it into numbers or text first"
        )
    children = [_convert(child, (*path, key), spell) for key, child in zip(node.keys, node.children, strict=True)]
    return children if isinstance(node.keys, range) else dict(zip(_names(node.keys, path), children, strict=True))


def _simpler(value: Any) -> Any:
    """`value` as one of Python's basic types, or itself if no rule fits."""
    if isinstance(value, _AS_TEXT):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Complex | decimal.Decimal):
        return float(value) if isinstance(value, numbers.Real | decimal.Decimal) else complex(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "mM":
        return value.astype(str)
    if isinstance(value, set | frozenset):
        return sorted_keys(value)
    if isinstance(value, tuple | range):
        return list(value)
    if isinstance(value, argparse.Namespace):
        return vars(value)
    return value if isinstance(value, torch.Tensor) and value.is_meta else _as_list(value)


def _names(keys: Any, path: Path) -> list[str]:
    """JSON's keys are text."""
    names: dict[str, Any] = {}
    for key in keys:
        plain = key if isinstance(key, float) else _convert(key, path, None)
        name = plain if isinstance(plain, str) else json.dumps(plain)
        if name in names:
            raise ValueError(
                f"the keys {names[name]!r} and {key!r} at {where(path)} would both be {name!r} in JSON; rename one"
            )
        names[name] = key
    return list(names)
