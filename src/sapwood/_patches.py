"""Puts a wrapper in the place of a function, and takes it out again."""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


class Patch:
    """Replaces `owner.name` by `wrap(original)`. The owner is a class, a module, or a closure's cell.

    It can be applied and undone any number of times. The wrapper stays the same object, since `torch.compile` would
    compile a function anew for each new one.
    """

    def __init__(self, owner: Any, name: str, wrap: Wrap) -> None:
        self._owner, self._name, self._wrap = owner, name, wrap
        self._original: Any = None
        self._stand_in: Any = None
        self._is_class = isinstance(owner, type)
        self._is_inherited = False

    def apply(self) -> None:
        found = self._current()
        if found is self._stand_in:
            return
        if found is not self._original:
            self._original = found
            self._is_inherited = self._is_class and self._name not in vars(self._owner)
            self._stand_in = self._stand_in_for(found)
        setattr(self._owner, self._name, self._stand_in)

    def is_applied(self) -> bool:
        return self._current() is self._stand_in

    def undo(self) -> None:
        """Put the original back, unless other code has wrapped our wrapper, which then has to stay and be idle."""
        if self._current() is not self._stand_in:
            return
        if self._is_inherited:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._original)

    def _current(self) -> Any:
        """Give the attribute as it is stored, so that a classmethod is not bound."""
        if not self._is_class:
            return getattr(self._owner, self._name)
        return next(vars(base)[self._name] for base in self._owner.__mro__ if self._name in vars(base))

    def _stand_in_for(self, original: Any) -> Any:
        if isinstance(original, classmethod):
            return classmethod(self._wrap(original.__func__))
        if isinstance(original, types.ClassMethodDescriptorType):  # a classmethod in C, as Function.apply is in 2.14
            return classmethod(self._wrap(original))
        stand_in = self._wrap(original)
        if inspect.ismodule(self._owner) and inspect.isfunction(stand_in):  # where pickle will look for it
            stand_in.__module__, stand_in.__qualname__ = self._owner.__name__, self._name
        return stand_in


@contextlib.contextmanager
def replaced(owner: Any, name: str, wrap: Wrap) -> Iterator[None]:
    """Apply a `Patch` for the length of a block."""
    patch = Patch(owner, name, wrap)
    try:
        patch.apply()
        yield
    finally:
        patch.undo()
