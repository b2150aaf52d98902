"""Finds the script's variables that hold a step's inputs, and takes from each only what a core may hold.

A variable lends an input its name and its path, and nothing else of it comes along. If a step reads the weights in

    config = {"api_key": "...", "loss": {"weights": weights, "smoothing": 0.1}}

its input is `config.loss.weights`, and the core holds `{"loss": {"weights": weights}}`. Only a batch keeps more: the
ids and the text of its rows, and whatever of it the model was given. The cases are in
`tests/watching/tape/test_inputs.py`.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sapwood import tree
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import is_users
from sapwood.tree.containers import OpenContainer, state_of
from sapwood.tree.nodes import open_node
from sapwood.tree.paths import Path
from sapwood.tree.walk import flatten
from sapwood.watching.tape.arguments import leaves_given
from sapwood.watching.tape.entries import Entry
from sapwood.watching.tape.places import is_stand_in
from sapwood.watching.tape.slots import Slot
from sapwood.watching.tape.start import first_argument, shape_of

_MOST_LEAVES = 4096
"""A variable with more is a dataset or a log, and no batch."""
_MOST_UNUSED = 8
"""A dict with more tensors than this that the step does not use is no batch either."""
_ABOUT_ROWS = re.compile(r"(.*_)?(meta\w*|infos?|ids?|idx|index|indices|uids?|\w*names?|\w*paths?|files?|texts?)", re.I)
"""The keys under which a batch keeps its ids and text one level down, as in `batch["meta"]["path"]`."""
_LEFT_OUT: Any = object()


class LoopVariable(NamedTuple):
    name: str
    value: Any
    leaves: list[Any]
    paths: list[Path]

    def rank(self, inputs: Collection[int]) -> tuple[int, bool, int]:
        """Give a sort key. The best variable holds the most `inputs`, has names for them, and the fewest other tensors.

        The first number is 0 for one that should lend no name.
        """
        held = len({id(leaf) for leaf in self.leaves if id(leaf) in inputs})
        if self._is_dataset(inputs):
            held = 0
        unused = sum(isinstance(leaf, Tensor | np.ndarray) and id(leaf) not in inputs for leaf in self.leaves)
        has_names = all(path and isinstance(path[0], str) for path in self.paths)
        return held, has_names and unused <= _MOST_UNUSED, -unused

    def _is_dataset(self, inputs: Collection[int]) -> bool:
        """Whether it is a list of batches, some of which are not in use."""
        batches, used = set(), set()
        for path, leaf in zip(self.paths, self.leaves, strict=True):
            if len(path) > 1 and isinstance(path[0], int) and isinstance(leaf, Tensor):
                batches.add(path[0])
            if len(path) > 1 and id(leaf) in inputs:
                used.add(path[0])
        return bool(batches - used)


def variables_in(frames: Iterable[FrameType]) -> Iterator[LoopVariable]:
    """Yield the variables of the user's frames that may be a batch or hold a part of one."""
    for frame in frames:
        if not is_users(frame.f_code) or is_stand_in(frame.f_code):
            continue
        for name, value in variables_of(frame).items():
            if name.startswith("_") or (isinstance(value, list | dict) and len(value) > _MOST_LEAVES):
                continue
            try:
                leaves, spec = flatten(value, sort=False)
            except (ValueError, TypeError):  # a container that holds itself, say
                continue
            if len(leaves) <= _MOST_LEAVES and not any(isinstance(leaf, nn.Module) for leaf in leaves):
                yield LoopVariable(name, value, leaves, spec.paths())


class _Within(NamedTuple):
    """Where in a variable a value lies."""

    is_batch: bool = False
    """Whether it is somewhere in a container that holds a batch."""
    rows: Collection[int] = ()
    """The numbers of rows of the batch that it may describe."""
    is_sample: bool = False


@dataclass
class Sieve:
    """Takes from a variable what a core may hold. It goes by the ids of leaves."""

    batches: dict[int, tuple[int, ...]]
    """The inputs that are a model's batch, each with the numbers of rows that it may have."""
    given: set[int]
    """What a model was given, and the ids and text of a loader's batches."""

    @classmethod
    def of(cls, inputs: Mapping[Slot, Any], entries: Sequence[Entry]) -> "Sieve":
        given = [leaf for entry in entries if entry.is_opaque for leaf in leaves_given(entry)]
        given += [leaf.ref() for leaf in given if isinstance(leaf, Slot)]
        for slot in inputs:
            if slot.rows is not None:
                given += slot.rows.batch.leaves
        batches = {}
        for slot in _batches_among(inputs, entries):
            if slot.ref() is not None:
                batches[id(slot.ref())] = shape_of(inputs[slot])[:2]  # time may come first
        return cls(batches, set(map(id, given)))

    def sifted(self, value: Any, inputs: Mapping[int, Any]) -> Any:
        """Rebuild `value` with the `inputs` in the place of the leaves whose ids they have, and little else."""
        return self._sifted(value, inputs, _Within())

    def _sifted(self, value: Any, inputs: Mapping[int, Any], within: _Within) -> Any:
        if id(value) in inputs:
            return inputs[id(value)]
        node = open_node(value)
        if node is None or value is None:
            was_given = value is None or id(value) in self.given
            return value if within.is_batch and was_given else _LEFT_OUT
        own_rows = self._rows_of(node)
        rows = own_rows or within.rows
        below = _Within(is_batch=within.is_batch or bool(own_rows), is_sample=self._is_list_of_samples(value, node))
        children = []
        for key, child in zip(node.keys, node.children, strict=True):
            is_label = _is_column(child, rows) or (within.is_sample and _is_id_or_text(child))
            if is_label and id(child) not in inputs:
                children.append(child)
            elif isinstance(key, str) and _ABOUT_ROWS.fullmatch(key):
                children.append(self._sifted(child, inputs, below._replace(rows=rows)))
            else:
                children.append(self._sifted(child, inputs, below))
        if all(child is _LEFT_OUT for child in children):
            return _LEFT_OUT
        return _rebuilt(value, node, children)

    def _rows_of(self, node: OpenContainer) -> set[int]:
        """Give the numbers of rows of the batches among a container's children."""
        return {size for child in node.children for size in self.batches.get(id(child), ())}

    def _is_list_of_samples(self, value: Any, node: OpenContainer) -> bool:
        """Whether this is a list of several items, each of which holds a model's argument."""
        if not isinstance(value, list | tuple) or len(value) < 2:
            return False
        return all(item is not None and self._rows_of(item) for item in map(open_node, node.children))


def _batches_among(inputs: Mapping[Slot, Any], entries: Sequence[Entry]) -> set[Slot]:
    """Find the inputs that a loader gave, or that a model's argument was chiefly made from.

    Of `x * scale`, that is `x`: the input with the most dimensions, and of equal ones the first.
    """
    chief = {slot: slot for slot in inputs}
    batches = {slot for slot in inputs if slot.rows is not None}
    for entry in entries:
        sources = [chief[slot] for slot in entry.inputs if slot in chief]
        if not sources:
            continue
        source = max(sources, key=lambda slot: len(shape_of(inputs[slot])))
        chief.update(dict.fromkeys(entry.outputs, source))
        if entry.called is not None:
            batches.add(source)
    argument = first_argument(entries)
    if argument is not None and argument in chief:
        batches.add(chief[argument])
    return batches


def _is_id_or_text(value: Any) -> bool:
    return isinstance(value, str | int | float | np.generic | os.PathLike)


def _is_column(value: Any, rows: Collection[int]) -> bool:
    """Whether `value` has one id or text for each row."""
    if isinstance(value, Tensor):
        is_flat = value.layout is torch.strided and len(shape_of(value)) == 1
        return is_flat and not value.is_floating_point() and len(value) in rows
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and len(value) in rows and value.dtype.kind != "f" and all(map(_is_id_or_text, value))
    return type(value) in (list, tuple) and len(value) in rows and all(map(_is_id_or_text, value))


def _rebuilt(original: Any, node: OpenContainer, children: list[Any]) -> Any:
    """Build a container like `original`, in which the same keys lead to those `children` that are not left out.

    A mapping loses the other keys, and any other container has None in their places.
    """
    kept = {key: child for key, child in zip(node.keys, children, strict=True) if child is not _LEFT_OUT}
    filled = [kept.get(key) for key in node.keys]
    if isinstance(original, Mapping) and len(kept) < len(children):
        return kept
    if _can_keep_its_type(original, node, filled):
        return node.build(node.keys, filled)
    if isinstance(node.keys, range):
        return filled
    if isinstance(original, Mapping) or not all(isinstance(key, str) for key in kept):
        return kept
    return SimpleNamespace(**kept)


def _can_keep_its_type(container: Any, node: OpenContainer, children: list[Any]) -> bool:
    """Whether a container of the same type with these `children` would hold no more than they do.

    Its other attributes would come along. Those may be the store of its items, as in a `UserDict`, or anything else.
    """
    others = state_of(container, without=node.keys)
    if not others:
        return True
    leaves = tree.leaves(container)
    if len(tree.leaves(children)) < len(leaves):
        return False
    return set(map(id, tree.leaves(others))) <= set(map(id, leaves))
