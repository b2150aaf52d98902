"""Which samples of its dataset a loader's batch holds."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from sapwood import _torch
from sapwood.guard.tape.entries import Rows
from sapwood.guard.tape.tape import Tape
from sapwood.tree.walk import flatten

_REORDERS = re.compile(r"sort|shuffle|reverse|randperm|permutation|flip")


def note_rows(tape: Tape, iterator: Any, batch: Any) -> None:
    """Mark each tensor of the `batch` that a loader's `iterator` has just given."""
    indices = _torch.yielded_indices(iterator)
    with contextlib.suppress(ValueError, TypeError):  # a container that cannot be taken apart
        leaves, spec = flatten(batch, sort=False)
        others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        rows = Rows(id(iterator), None if _may_reorder(_torch.collate_of(iterator)) else indices, others, spec)
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                tape.set_rows(leaf, (rows, position))


def _may_reorder(collate: Callable[..., Any]) -> bool:
    """Sequences are often collated by length. The rows are then not in the order of the indices."""
    function = collate.func if isinstance(collate, functools.partial) else collate
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code is not None and bool(_REORDERS.search(" ".join(code.co_names)))
