"""A list that keeps nothing alive, so that what a script deletes is freed."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from torch.optim import Optimizer

T = TypeVar("T")


class WeakList(Sequence[T]):
    """Holds its items weakly. One that is gone shows as a new `empty()` one, so the others keep their positions.

    >>> from torch import nn
    >>> kept, deleted = nn.ReLU(), nn.Tanh()
    >>> modules = WeakList([deleted, kept], nn.Module)
    >>> del deleted
    >>> list(modules)
    [Module(), ReLU()]
    """

    def __init__(self, items: Iterable[T], empty: Callable[[], T]) -> None:
        self._refs = [weakref.ref(item) for item in items]
        self._empty = empty

    def __len__(self) -> int:
        return len(self._refs)

    def __getitem__(self, position: Any) -> Any:
        return list(self)[position]

    def __iter__(self) -> Iterator[T]:
        items = []
        for ref in self._refs:
            item = ref()
            items.append(self._empty() if item is None else item)
        return iter(items)


def empty_optimizer() -> Optimizer:
    """Make an optimizer that has no parameters, which its constructor would refuse."""
    optimizer = Optimizer.__new__(Optimizer)
    vars(optimizer).update(defaults={}, state={}, param_groups=[])
    return optimizer
