"""A step that draws its batches from an iterator. What it drew is kept, so that a replay draws nothing."""

import functools
import io
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sapwood import _random, _torch, tree
from sapwood._loop.index import ModelIndex
from sapwood.guard.step.discovery import surroundings
from sapwood.guard.step.inputs import Arguments, Inputs, Rerun, Step

Key = int | str
"""An argument's position or name."""

_BATCHES = {Tensor, dict, list, tuple}
_MOST_BYTES, _BYTES_A_DRAW = 256 << 20, 32 << 10
"""A step may go through a whole dataset. Past this size no more is kept, and a replay finds the iterator at its end."""


def iterators_among(arguments: Arguments) -> list[Key]:
    """The arguments that are of no use but to draw from: generators, Python's own iterators and a data loader's."""
    if not arguments[1] and _BATCHES.issuperset(map(type, arguments[0])):
        return []
    return [key for key, value in _items(arguments) if hasattr(type(value), "__next__") and _is_plain(value)]


def may_draw(rerun: Rerun) -> bool:
    """Whether a replay could take a batch from the run, through an iterator that the step has in any other way."""
    near = [*tree.leaves(rerun.inputs.kept()), *surroundings(rerun.step).values()]
    return any(hasattr(type(value), "__next__") and not isinstance(value, io.IOBase) for value in near)


@dataclass
class Draws:
    """The source of a step whose arguments at `keys` are iterators. A replay has a list in the place of each."""

    step: Step
    inputs: Inputs
    index: ModelIndex
    keys: list[Key]
    drawn: dict[Key, list[tuple[Inputs, _random.RandomState]]] = field(default_factory=dict)
    room: int = _MOST_BYTES

    def recording(self, arguments: Arguments) -> Arguments:
        """The arguments for the live step."""
        return _replaced(arguments, {k: _Recording(v, k, self) for k, v in _items(arguments) if k in self.keys})

    def rerun(self) -> Rerun:
        lists = {key: [kept.kept()[0][0] for kept, _ in self.drawn.get(key, ())] for key in self.keys}
        states = {key: [state for _, state in drawn] for key, drawn in self.drawn.items()}
        inputs = Inputs(_replaced(self.inputs.kept(), lists), self.index)
        step = drawing_from_lists(self.step, self.keys, states)
        return Rerun(step, inputs, micro_batches=self.keys[0], iterators=self.keys)


def drawing_from_lists(step: Step, keys: Collection[Key], states: Mapping[Key, Sequence[_random.RandomState]]) -> Step:
    """`step`, for arguments that have lists at `keys`. `states` are the random states that each draw left."""

    @functools.wraps(step, updated=())
    def drawing(*args: Any, **kwargs: Any) -> Any:
        lists = {key: _again(value, states.get(key, ())) for key, value in _items((args, kwargs)) if key in keys}
        args, kwargs = _replaced((args, kwargs), lists)
        return step(*args, **kwargs)

    return drawing if keys else step


class _Recording:
    """Passes on what an iterator gives, and while the call lasts, keeps copies."""

    def __init__(self, iterator: Any, key: Key, draws: Draws) -> None:
        self._iterator, self._key, self._draws = iterator, key, weakref.ref(draws)

    def __iter__(self) -> "_Recording":
        return self

    @_torch.uncompiled
    def __next__(self) -> Any:
        _torch.leave_graph()
        batch = next(self._iterator)
        if (draws := self._draws()) is not None and draws.room > 0:
            draws.room -= _BYTES_A_DRAW + sum(map(_bytes_of, tree.leaves(batch)))
            kept = Inputs(((batch,), {}), draws.index), _random.capture(draws.index.accelerators)
            draws.drawn.setdefault(self._key, []).append(kept)
        return batch

    def __len__(self) -> int:
        return len(self._iterator)

    def __bool__(self) -> bool:
        return bool(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)


def _is_plain(iterator: Any) -> bool:
    return type(iterator).__module__ in ("builtins", "itertools") or isinstance(iterator, _torch.LoaderIterator)


def _bytes_of(leaf: Any) -> int:
    return leaf.numel() * leaf.element_size() if isinstance(leaf, Tensor) else getattr(leaf, "nbytes", 0)


def _again(batches: Sequence[Any], states: Sequence[_random.RandomState]) -> Iterator[Any]:
    for position, batch in enumerate(batches):
        if position < len(states):
            with _torch.unwatched():
                _random.restore(states[position])
        yield batch


def _items(arguments: Arguments) -> list[tuple[Key, Any]]:
    return [*enumerate(arguments[0]), *arguments[1].items()]


def _replaced(arguments: Arguments, new: Mapping[Key, Any]) -> Arguments:
    args, kwargs = arguments
    return tuple(new.get(i, value) for i, value in enumerate(args)), {k: new.get(k, v) for k, v in kwargs.items()}
