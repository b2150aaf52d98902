"""Which rows of a batch cause a fault, found by replaying parts of it."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sapwood import tree
from sapwood.guard.moment import Arguments, leaf_name
from sapwood.run import check
from sapwood.tree.nodes import open_node
from sapwood.tree.text import printable
from sapwood.tree.walk import flatten

BUDGET = 64
"""The most replays that one search may take."""

_PATIENCE = 8
"""After this many parts have failed and none has passed, a batch larger than this is given up."""
_SHOWN = 8
_ID = re.compile(r"(.*[._])?(ids?|idx|index|indices|indexes|uids?|keys?)", re.IGNORECASE)


class Verdict(NamedTuple):
    rows: list[int] | None = None
    note: str | None = None


class Batch:
    """A step's arguments as rows: the first dimension of its tensors and arrays, and lists as long as that."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        leaves = [leaf for _, leaf in self._items(_is_column)]
        sizes = [len(leaf) for leaf in leaves if _is_array(leaf)] or [len(v) for v in leaves if _is_column(v)]
        self.size = Counter(sizes).most_common(1)[0][0] if sizes else 0

    def take(self, rows: Sequence[int]) -> Arguments:
        def part(leaf: Any) -> Any:
            if not self._has_rows(leaf):
                return leaf
            if isinstance(leaf, Tensor):
                return (
                    leaf.detach()
                    .index_select(0, torch.tensor(rows, device=leaf.device))
                    .requires_grad_(leaf.requires_grad)
                )
            return leaf[list(rows)] if isinstance(leaf, np.ndarray) else type(leaf)(leaf[row] for row in rows)

        args, kwargs = self.arguments
        taken = [tree.map(part, value, is_leaf=self._has_rows) for value in (*args, *kwargs.values())]
        return tuple(taken[: len(args)]), dict(zip(kwargs, taken[len(args) :], strict=True))

    def bad_rows(self, values: Tensor) -> list[int] | None:
        """The rows of an input that hold NaN or +Inf; None if it has no rows."""
        if not self._has_rows(values):
            return None
        values = check.computable(values if values.layout is torch.strided else values.to_dense())
        bad = check.non_finite(values) & (values != -torch.inf)
        rows: list[int] = bad.reshape(self.size, -1).any(1).nonzero().flatten().tolist()
        return rows

    def describe(self, rows: Sequence[int], caption: Callable[[Arguments, int], str | None] | None) -> list[str]:
        """A line for each of the first rows, with the ids and text that the batch has for it."""
        columns = [(leaf_name(path, self.arguments), leaf) for path, leaf in self._items(_is_column)]
        columns = [(name, leaf) for name, leaf in columns if self._has_rows(leaf) and _names_samples(name, leaf)]
        details = {
            row: [f"{name}={printable(repr(_item(leaf[row])), 80)}" for name, leaf in columns]
            + [printable(text, 120) for text in [caption and caption(self.arguments, row)] if text]
            for row in rows[:_SHOWN]
        }
        if not any(details.values()):
            listed = ", ".join(map(str, rows[: 4 * _SHOWN])) + ", ..." * (len(rows) > 4 * _SHOWN)
            return [f"row{'s' * (len(rows) > 1)} {listed} of {self.size}"]
        more = [f"and {len(rows) - _SHOWN} more rows"] if len(rows) > _SHOWN else []
        return [f"row {row} of {self.size}: {', '.join(parts)}" for row, parts in details.items()] + more

    def _items(self, is_leaf: Callable[[Any], bool]) -> list[tuple[Any, Any]]:
        args, kwargs = self.arguments
        leaves, spec = flatten((dict(enumerate(args)), kwargs), is_leaf=is_leaf, sort=False)
        return list(zip(spec.paths(), leaves, strict=True))

    def _has_rows(self, value: Any) -> bool:
        if _is_array(value) or _is_column(value):
            return len(value) == self.size
        # A list with an entry for each sample, unless it is a pair like `(x, y)` in a batch of two.
        listed = type(value) is list and len(value) == self.size
        return listed and not all(len(leaf) == self.size for leaf in tree.leaves(value) if _is_array(leaf))


class _GiveUp(Exception):
    pass


class Search:
    """Halves the batch until single rows remain.

    `replay(rows, exactly)` says whether those rows fail: in any way that gives the same damage, which is quick, or
    `exactly` at the same origin. None means that the step could not run on them. With `tile`, rows are repeated to
    the size of the batch.
    """

    def __init__(self, size: int, replay: Callable[[list[int], bool], bool | None], *, tile: bool = False) -> None:
        self.size, self._replay, self._tile = size, replay, tile
        self._innocent: list[int] = []
        self._spent = 0

    def run(self, suspects: list[int] | None = None) -> Verdict:
        """The guilty rows. `suspects` are rows known to hold bad input, of which some may be masked out."""
        try:
            if suspects:
                return self._among(suspects)
            if self.size < 2:
                return Verdict()
            found = self._within(list(range(self.size)))
            if len(found) == self.size:
                raise _GiveUp("every row fails on its own, so no sample is to blame")
            guilty = [row for row, company in found if self._fails([row, *company], exactly=True)]
            if not guilty or self._fails([row for row in range(self.size) if row not in guilty], exactly=True):
                raise _GiveUp(_INTERACT)
        except _GiveUp as reason:
            return Verdict(None, str(reason))
        return Verdict(guilty)

    def _among(self, suspects: list[int]) -> Verdict:
        if len(suspects) == self.size > 1:
            raise _GiveUp("every row holds such a value, so no sample is to blame")
        if len(suspects) == 1:
            return Verdict(suspects)
        if len(suspects) > BUDGET // 2:
            return Verdict(suspects, "these rows hold the bad values; they are too many to replay one by one")
        clean = [row for row in range(self.size) if row not in suspects][:2]
        return Verdict([row for row in suspects if self._fails([row, *clean], exactly=True) is not False] or suspects)

    def _within(self, rows: list[int], company: Sequence[int] = ()) -> list[tuple[int, Sequence[int]]]:
        """Of rows that fail together, each that fails without the others, and the innocent row that it needs."""
        if len(rows) == 1:
            return [(rows[0], company)]
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        outcomes = [self._fails([*half, *company]) for half in halves]
        if outcomes == [None, None]:
            raise _GiveUp("the step does not run on a part of the batch, so the samples to blame are not known")
        if not any(outcomes):
            # An outlier needs another row to stand out from. Any will do, which tells it from one of a pair.
            others = [row for row in self._innocent if row not in rows]
            company = others[:1]
            outcomes = [len(others) > 1 and all(self._fails([*h, o]) for o in (others[0], others[-1])) for h in halves]
            if not any(outcomes):
                return []
        self._innocent += [row for half, fails in zip(halves, outcomes, strict=True) if fails is False for row in half]
        if not self._innocent and self._spent >= _PATIENCE < self.size:
            raise _GiveUp("every part of the batch that was tried fails, so no sample is to blame")
        return [
            found
            for half, fails in zip(halves, outcomes, strict=True)
            if fails
            for found in self._within(half, company)
        ]

    def _fails(self, rows: list[int], exactly: bool = False) -> bool | None:
        outcome = None if self._tile else self._spend(rows, exactly)
        if outcome is None:  # the step wants a batch of its usual size, or at least of two
            self._tile |= len(rows) > 1
            outcome = self._spend(list(itertools.islice(itertools.cycle(rows), self.size)), exactly)
        return outcome

    def _spend(self, rows: list[int], exactly: bool) -> bool | None:
        if self._spent == BUDGET:
            raise _GiveUp(f"too many rows fail to name them in {BUDGET} replays")
        self._spent += 1
        return self._replay(rows, exactly)


_INTERACT = "no row fails on its own: rows interact, or the fault does not depend on the data"


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dim() > 0 and not value.is_nested and not isinstance(value, nn.Parameter)
    return isinstance(value, np.ndarray) and value.ndim > 0


def _is_column(value: Any) -> bool:
    """Whether this is a plain list of ids, texts or numbers."""
    return (
        type(value) in (list, tuple)
        and len(value) > 0
        and all(open_node(v) is None and not isinstance(v, Tensor | np.ndarray) for v in value)
    )


def _names_samples(name: str, column: Any) -> bool:
    if _is_array(column):
        return column.ndim == 1 and (bool(_ID.fullmatch(name)) or getattr(column.dtype, "kind", "") in ("U", "O"))
    return bool(_ID.fullmatch(name)) or isinstance(column[0], str) or hasattr(column[0], "__fspath__")


def _item(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else str(value) if hasattr(value, "__fspath__") else value
