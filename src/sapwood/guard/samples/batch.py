"""A step's arguments seen as rows, one for each sample."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sapwood import tree
from sapwood._finite import exact
from sapwood._tensors import computable
from sapwood._text import counted, listed, plural, printable
from sapwood.guard.replay.layouts import Layouts
from sapwood.guard.step.inputs import Arguments, Caption, Rerun
from sapwood.program.inputs import leaf_name
from sapwood.tree.nodes import open_node
from sapwood.tree.paths import Path
from sapwood.tree.walk import flatten

_SHOWN = 8
_INDEX = re.compile(r"(.*[._])?(idx|index|indices|indexes)", re.IGNORECASE)
_ID = re.compile(r"(.*[._])?(ids?|idx|index|indices|indexes|uids?|keys?)", re.IGNORECASE)


class Seen(NamedTuple):
    """The numbers of rows that modules took, or the one number of samples that a loader has `drawn`."""

    sizes: Collection[int] = ()
    is_drawn: bool = False


_NOTHING_SEEN = Seen()


class RowBatch:
    """The arguments as `size` rows: of lists, and of arrays along their first dimension, or second after time."""

    def __init__(
        self, arguments: Arguments, size: int, time: Collection[int | None] = (), seen: Seen = _NOTHING_SEEN
    ) -> None:
        self.arguments, self.size, self._time, self._seen = arguments, size, time, seen
        self._columns = _columns(arguments, seen)

    @classmethod
    def readings(cls, arguments: Arguments, layouts: Layouts, drawn: int | None = None) -> list["RowBatch"]:
        """List the ways to read `arguments` as rows.

        The number of samples that a loader has `drawn` comes first, and then the size that the most parts agree on.
        """
        seen = Seen(layouts.sizes) if drawn is None else Seen({drawn}, is_drawn=True)
        columns = [column for _, column in _columns(arguments, seen) if not _is_one_sample(column, layouts)]
        columns = [column for column in columns if not _is_lone_vector(column, columns, seen)]
        sequences = layouts.sequences
        time, sizes = {length for length, _ in sequences}, {size for _, size in sequences}
        votes: Counter[int] = Counter()
        for column in columns:  # a list of plain values may be a setting, such as an image's size
            votes[len(column)] += 1 if _is_plain_list(column) else 4
        for column in columns:
            if getattr(column, "ndim", 0) > 1 and column.shape[1] != len(column):
                if column.shape[:2] in sequences or (column.shape[1] in sizes and len(column) not in sizes):
                    time.add(len(column))
                    votes[column.shape[1]] += 4 * len(columns)
                elif _may_be_time_first(column) and column.shape[1] in votes:
                    votes[column.shape[1]] += 2
        is_ambiguous = all(getattr(column, "shape", ())[:2] == (len(column),) * 2 for column in columns)
        steps = time - (set() if is_ambiguous else sizes)
        ranked = [size for size, _ in votes.most_common() if size not in steps]
        ranked.sort(key=lambda size: size != drawn)
        return [cls(arguments, size, time, seen) for size in ranked]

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
        for path, column in self._columns:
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

    def describe(
        self, rows: Sequence[int], caption: Caption | None, indices: dict[int, str], *, micro_batch: bool = False
    ) -> list[str]:
        """A line for each of the first rows, with the ids and text that the batch has for it."""
        details = {}
        for row in rows[:_SHOWN]:
            names = {re.sub(r"^\d+\.", "", text): None for text in self._names(row)}
            known = [indices[row]] if row in indices else []
            details[row] = [*known, *names, *filter(None, [caption and caption(self.arguments, row)])]
        arrays = {leaf_name(p, self.arguments): self._axis(c) for p, c in self._columns if _is_array(c)}
        taken = [f"argument {name}" if name.isdigit() else name for name, axis in arrays.items() if axis is not None]
        of = f"of {self.size}" + f" in {listed(taken, 3)}" * (0 < len(taken) < len(arrays) and not micro_batch)
        if not any(details.values()):
            return [f"{plural(len(rows), 'row')} {listed(rows, 4 * _SHOWN)} {of}"]
        lines = [f"row {r} {of}: {', '.join(printable(t, 120) for t in texts)}" for r, texts in details.items()]
        if len(rows) > _SHOWN:
            lines.append(f"and {counted(len(rows) - _SHOWN, 'more row')}")
        return lines

    def indices(self) -> list[int] | None:
        """The arguments' own indices into a dataset: a column that is named so, or the only one."""
        columns = [(leaf_name(path, self.arguments), column) for path, column in self._columns]
        for name, column in columns:
            if len(column) == self.size and (len(columns) == 1 or _INDEX.fullmatch(name)):
                is_flat = getattr(column, "ndim", 1) == 1 and getattr(column, "layout", torch.strided) is torch.strided
                values: Any = column.tolist() if _is_array(column) and is_flat else list(column) if is_flat else [None]
                if all(type(value) is int for value in values):
                    return list(values)
        return None

    def _names(self, row: int) -> Iterator[str]:
        for path, column in self._columns:
            if self._axis(column) != 0 or (isinstance(column, Tensor) and column.layout is not torch.strided):
                continue
            for below, value in tree.items(column[row]):
                name = leaf_name((*path, *below), self.arguments)
                value = value.item() if getattr(value, "ndim", None) == 0 else value
                if isinstance(value, str) or hasattr(value, "__fspath__"):
                    yield f"{name}={str(value)!r}"
                elif _ID.fullmatch(name) and isinstance(value, int):
                    yield f"{name}={value}"
                elif type(value) is int and len(self._columns) == 1 and not below:
                    yield f"index={value}"

    def _axis(self, value: Any) -> int | None:
        if _is_column(value, self._seen) and len(value) == self.size:
            return 0
        is_timed = _is_array(value) and value.ndim > 1 and len(value) in self._time
        if (is_timed or _may_be_time_first(value)) and value.shape[1] == self.size:
            return 1
        # Any other list with an entry for each sample, unless it is a pair like `(x, y)` in a batch of two.
        is_list = type(value) in (list, tuple) and len(value) == self.size
        return 0 if is_list and not any(len(a) == self.size for a in tree.leaves(value) if _is_array(a)) else None


class _MicroBatches(list[Any]):
    """A list whose entries are known to be no samples."""


def micro_batches(rerun: Rerun, layouts: Layouts) -> list[Arguments]:
    """If an argument is a list of batches: for each of them, the arguments with that one in the place of all."""
    args, kwargs = rerun.inputs.kept()
    named: list[tuple[Any, Any]] = [*enumerate(args), *kwargs.items()]
    for key, value in named:
        if type(value) not in (list, tuple) or len(value) < 2:
            continue
        is_sure = key == rerun.micro_batches or _had_a_pass_each(value, layouts)
        # A tape knows its micro-batches. A step function may have added their losses up, or raised in one of them.
        is_likely = (
            not rerun.fixed_shapes and _are_alike_records(value) and (len(value) > 2 or not layouts.backward_passes)
        )
        if is_sure or (is_likely and not _is_column(value, Seen(layouts.sizes))):
            lists = [(_MicroBatches if is_sure else type(value))([entry] * len(value)) for entry in value]
            if isinstance(key, str):
                return [(args, kwargs | {key: each}) for each in lists]
            return [((*args[:key], each, *args[key + 1 :]), kwargs) for each in lists]
    return []


def _had_a_pass_each(entries: Sequence[Any], layouts: Layouts) -> bool:
    """Tell whether these are batches of one form, for which the step made as many backward passes."""
    arrays = [leaf for leaf in tree.leaves(entries) if _is_array(leaf)]
    if len(entries) != layouts.backward_passes or len(set(map(_form_of, entries))) > 1:
        return False
    return any(array.ndim > 1 and not _is_one_sample(array, layouts) for array in arrays)


def _are_alike_records(entries: Sequence[Any]) -> bool:
    """Tell whether these are containers of arrays, all of one form. Bare arrays may be the fields of one batch."""
    forms = set(map(_form_of, entries))
    return len(forms) == 1 and forms != {()} and not _is_array(entries[0])


def _form_of(entry: Any) -> tuple[Any, ...]:
    return tuple((path, leaf.ndim, leaf.dtype) for path, leaf in tree.items(entry) if _is_array(leaf))


def _columns(arguments: Arguments, seen: Seen) -> list[tuple[Path, Any]]:
    """List the parts that have rows."""
    args, kwargs = arguments
    is_column = functools.partial(_is_column, seen=seen)
    columns, spec = flatten((dict(enumerate(args)), kwargs), is_leaf=is_column, sort=False)
    return [(path, column) for path, column in zip(spec.paths(), columns, strict=True) if is_column(column)]


def _is_column(value: Any, seen: Seen = _NOTHING_SEEN) -> bool:
    if _is_array(value) or _is_plain_list(value):
        return True
    return _is_list_of_samples(value) and not _are_fields(value, seen)


def _are_fields(entries: Sequence[Any], seen: Seen) -> bool:
    """Tell whether a list's entries are the fields of one batch, as in `(users, items, others, ratings)`."""
    if len(set(map(_form_of, entries))) > 1:
        return True
    lengths = {len(leaf) for leaf in tree.leaves(entries) if _is_array(leaf)}
    if len(lengths) > 1 or not _is_array(entries[0]):
        return False
    # A module that is given one sequence or one image at a time takes its steps or its channels as rows.
    if entries[0].ndim in (2, 3) and not seen.is_drawn:
        return False
    return len(entries) not in seen.sizes and lengths <= set(seen.sizes)


def _is_lone_vector(column: Any, columns: Sequence[Any], seen: Seen) -> bool:
    """Tell whether nothing says that this vector of real numbers counts samples. It may be a camera's position."""
    if not _is_array(column) or column.ndim != 1 or _is_integral(column) or len(column) in seen.sizes:
        return False
    others = [other for other in columns if other is not column]
    lengths = {len(other) for other in others} | {other.shape[1] for other in others if _may_be_time_first(other)}
    return any(map(_is_array, others)) and len(column) not in lengths


def _is_integral(array: Any) -> bool:
    if isinstance(array, Tensor):
        return not (array.is_floating_point() or array.is_complex())
    return array.dtype.kind not in "fc"


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dim() > 0 and not value.is_nested and not isinstance(value, nn.Parameter)
    return isinstance(value, np.ndarray) and value.ndim > 0


def _is_one_sample(value: Any, layouts: Layouts) -> bool:
    is_real = value.is_floating_point() if isinstance(value, Tensor) else _is_array(value) and value.dtype.kind == "f"
    return is_real and _is_array(value) and tuple(value.shape) in layouts.samples


def _may_be_time_first(value: Any) -> bool:
    """Whether this could be a sequence of features, or of tokens, for each sample."""
    return isinstance(value, Tensor) and _is_array(value) and value.dim() == (3 if value.is_floating_point() else 2)


def _is_plain_list(value: Any) -> bool:
    """Whether this is a list of ids, texts or numbers."""
    is_list = type(value) in (list, tuple) and len(value) > 0
    return is_list and all(open_node(item) is None and not _is_array(item) for item in value)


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
