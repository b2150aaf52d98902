"""A step's arguments seen as rows, one for each sample."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood import tree
from sapwood._finite import exact
from sapwood._tensors import computable
from sapwood._text import printable
from sapwood.guard.inputs import Arguments
from sapwood.program.inputs import leaf_name
from sapwood.tree.nodes import open_node
from sapwood.tree.paths import Path
from sapwood.tree.walk import flatten

Caption = Callable[[Arguments, int], str | None]

_SHOWN = 8
_ID = re.compile(r"(.*[._])?(ids?|idx|index|indices|indexes|uids?|keys?)", re.IGNORECASE)


class Batch:
    """The arguments as `size` rows: of lists, and of arrays along their first dimension, or second after time."""

    def __init__(self, arguments: Arguments, size: int) -> None:
        self.arguments, self.size = arguments, size

    @classmethod
    def readings(cls, arguments: Arguments) -> list["Batch"]:
        """The ways to read `arguments` as rows, first the size that the most of its parts agree on."""
        columns = [column for _, column in _columns(arguments)]
        votes: Counter[int] = Counter()
        for column in columns:  # a list of plain values may be a setting, such as an image's size
            votes[len(column)] += 1 if _is_plain_list(column) else 4
        for column in filter(_may_be_time_first, columns):
            if column.shape[1] in votes and column.shape[1] != len(column):
                votes[column.shape[1]] += 2
        return [cls(arguments, size) for size, _ in votes.most_common()]

    def take(self, rows: Sequence[int]) -> Arguments:
        def part(column: Any) -> Any:
            axis = self._axis(column)
            if axis is None:
                return column
            if isinstance(column, Tensor):
                taken = column.detach().index_select(axis, torch.tensor(rows, device=column.device))
                return taken.requires_grad_(column.requires_grad)
            return column.take(rows, axis) if isinstance(column, np.ndarray) else type(column)(column[r] for r in rows)

        def is_leaf(value: Any) -> bool:
            return self._axis(value) is not None

        args, kwargs = self.arguments
        taken = [tree.map(part, value, is_leaf=is_leaf) for value in (*args, *kwargs.values())]
        return tuple(taken[: len(args)]), dict(zip(kwargs, taken[len(args) :], strict=True))

    def bad_rows(self, leaf: str, *, masks: bool) -> list[int]:
        """The rows in which the input `leaf` holds NaN or +Inf, or with `masks` -Inf too."""
        for path, column in _columns(self.arguments):
            axis = self._axis(column)
            inner = [below for below, _ in tree.items(column) if leaf_name((*path, *below), self.arguments) == leaf]
            if axis is None or not inner:
                continue
            if _is_array(column):
                return _bad_rows(column, axis, masks)
            within = inner[0][1:]  # the same place in each sample
            entries = [torch.as_tensor(tree.get(entry, *within))[None] for entry in column]
            return [row for row, entry in enumerate(entries) if _bad_rows(entry, 0, masks)]
        return []

    def describe(self, rows: Sequence[int], caption: Caption | None) -> list[str]:
        """A line for each of the first rows, with the ids and text that the batch has for it."""
        details = {
            row: [*self._names(row), *filter(None, [caption and caption(self.arguments, row)])] for row in rows[:_SHOWN]
        }
        if not any(details.values()):
            listed = ", ".join(map(str, rows[: 4 * _SHOWN])) + ", ..." * (len(rows) > 4 * _SHOWN)
            return [f"row{'s' * (len(rows) > 1)} {listed} of {self.size}"]
        lines = [
            f"row {r} of {self.size}: {', '.join(printable(t, 120) for t in texts)}" for r, texts in details.items()
        ]
        return lines + [f"and {len(rows) - _SHOWN} more rows"] * (len(rows) > _SHOWN)

    def _names(self, row: int) -> Iterator[str]:
        for path, column in _columns(self.arguments):
            if self._axis(column) != 0 or (isinstance(column, Tensor) and column.layout is not torch.strided):
                continue
            for below, value in tree.items(column[row]):
                name = leaf_name((*path, *below), self.arguments)
                value = value.item() if getattr(value, "ndim", None) == 0 else value
                if isinstance(value, str) or hasattr(value, "__fspath__"):
                    yield f"{name}={str(value)!r}"
                elif _ID.fullmatch(name) and isinstance(value, int):
                    yield f"{name}={value}"

    def _axis(self, value: Any) -> int | None:
        if _is_column(value) and len(value) == self.size:
            return 0
        if _may_be_time_first(value) and value.shape[1] == self.size:
            return 1
        # Any other list with an entry for each sample, unless it is a pair like `(x, y)` in a batch of two.
        listed = type(value) in (list, tuple) and len(value) == self.size
        return 0 if listed and not any(len(a) == self.size for a in tree.leaves(value) if _is_array(a)) else None


def _columns(arguments: Arguments) -> list[tuple[Path, Any]]:
    args, kwargs = arguments
    columns, spec = flatten((dict(enumerate(args)), kwargs), is_leaf=_is_column, sort=False)
    return [(path, column) for path, column in zip(spec.paths(), columns, strict=True) if _is_column(column)]


def _is_column(value: Any) -> bool:
    return _is_array(value) or _is_plain_list(value) or _is_list_of_samples(value)


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dim() > 0 and not value.is_nested and not isinstance(value, nn.Parameter)
    return isinstance(value, np.ndarray) and value.ndim > 0


def _may_be_time_first(value: Any) -> bool:
    """Whether this could be a sequence of features, or of tokens, for each sample."""
    return isinstance(value, Tensor) and _is_array(value) and value.dim() == (3 if value.is_floating_point() else 2)


def _is_plain_list(value: Any) -> bool:
    """Whether this is a list of ids, texts or numbers."""
    listed = type(value) in (list, tuple) and len(value) > 0
    return listed and all(open_node(item) is None and not _is_array(item) for item in value)


def _is_list_of_samples(value: Any) -> bool:
    """Whether this is a list of like entries, and these are no batches themselves, as views or micro-batches are."""
    if type(value) not in (list, tuple) or len(value) < 2 or _is_plain_list(value):
        return False
    forms = {tuple((path, getattr(leaf, "ndim", None)) for path, leaf in tree.items(entry)) for entry in value}
    arrays = [leaf for leaf in tree.leaves(value) if _is_array(leaf)]
    if len(forms) > 1 or not arrays:
        return False
    parts = flatten(value, is_leaf=_is_plain_list)[0]
    if len(parts) > len(value):  # in a batch, every part has the same number of rows
        return not all(map(_is_column, parts)) or len(set(map(len, parts))) > 1
    return len(value) > 3 or (len(value) == 3 and len({array.shape for array in arrays}) == 3)


def _bad_rows(array: Any, axis: int, masks: bool) -> list[int]:
    values = torch.as_tensor(array).detach()
    values = computable(values if values.layout is torch.strided else values.to_dense())
    bad = exact.non_finite(values) & (masks | (values != -torch.inf))
    rows: list[int] = bad.movedim(axis, 0).reshape(bad.shape[axis], -1).any(1).nonzero().flatten().tolist()
    return rows
