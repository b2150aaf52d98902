"""Search spaces for architecture search: mark the choices in a model, then list, sample and apply decisions.

>>> model = nn.Sequential(Choice([nn.ReLU(), nn.Tanh()], key="activation"), nn.Linear(1, 1))
>>> space = of(model)
>>> list(space.grid())
[{'activation': 0}, {'activation': 1}]
>>> space.apply({"activation": 1})
>>> model[0].chosen
Tanh()
"""

import builtins
import itertools
import math
import numbers
import operator
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, SupportsIndex

import torch
from torch import nn

from sapwood.tree.paths import quoted

__all__ = ["Choice", "Node", "Scope", "of", "reset_keys"]

_counter = itertools.count(1)


def reset_keys() -> None:
    """Start the numbers in default keys from 1 again, so that a model built a second time gets the same keys."""
    global _counter
    _counter = itertools.count(1)


class _Mutable(nn.Module):
    def __init__(self, key: str | None = None) -> None:
        super().__init__()
        if not isinstance(key, str | numbers.Integral | None):
            raise TypeError(f"expected a string as the key of a {type(self).__name__}, found {type(key).__name__}")
        self.key = f"{type(self).__name__}{next(_counter)}" if key is None else str(key)

    def extra_repr(self) -> str:
        return f"key={self.key!r}"


class Scope(_Mutable):
    """A module that groups the choices inside it. Subclass it as you would `nn.Module`."""


class Choice(_Mutable):
    """A module that runs one of its `candidates`: the first, until a decision is applied.

    Choices with equal keys are one decision. The decision is part of the state dict.
    """

    def __init__(self, candidates: Iterable[nn.Module], key: str | None = None) -> None:
        modules = list(candidates) if isinstance(candidates, Iterable) else None
        if modules is None or isinstance(candidates, Mapping | nn.ModuleDict):
            raise TypeError(f"expected a list of modules as candidates, found {type(candidates).__name__}")
        if not modules:
            raise ValueError("expected at least one candidate, found none")
        for index, module in enumerate(modules):
            if not isinstance(module, nn.Module):
                raise TypeError(f"candidate {index}: expected an nn.Module, found {type(module).__name__}")
        super().__init__(key)
        self.candidates = nn.ModuleList(modules)
        self.index = 0

    @property
    def chosen(self) -> nn.Module:
        """The candidate that runs."""
        return self.candidates[self.index]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.chosen(*args, **kwargs)

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self.index, device="cpu")  # a tensor, since many tools expect nothing else there

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.index = _checked(self.key, int(state), len(self.candidates))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, index={self.index}"


class Node:
    """A place in a search space. The root holds no mutable, inner nodes hold scopes, and leaves hold choices."""

    def __init__(self, mutable: Choice | Scope | None) -> None:
        self.mutable = mutable
        self.children: list[Node] = []

    def add_child(self, mutable: Choice | Scope) -> "Node":
        """Add a node for `mutable` after the other children, and return it."""
        self.children.append(Node(mutable))
        return self.children[-1]

    def type(self) -> builtins.type:
        """The class of the mutable."""
        return type(self.mutable)

    def traverse(self, order: Literal["pre", "post"] = "pre", deduplicate: bool = True) -> Iterator[Choice | Scope]:
        """The mutables from here down, a scope before (`"pre"`) or after (`"post"`) what it holds.

        With `deduplicate`, only the first of each key.
        """
        if order not in ("pre", "post"):
            raise ValueError(f"order: expected 'pre' or 'post', found {order!r}")
        return iter(self._first_of_each_key(order).values()) if deduplicate else self._walk(order)

    def __iter__(self) -> Iterator[Choice | Scope]:
        return self.traverse()

    def size(self) -> int:
        """The number of ways to decide."""
        return math.prod(self._sizes().values())

    def grid(self) -> Iterator[dict[str, int]]:
        """Every way to decide, one at a time. The last key changes fastest."""
        sizes = self._sizes()
        return (dict(zip(sizes, indices, strict=True)) for indices in itertools.product(*map(range, sizes.values())))

    def sample(self, seed: SupportsIndex | None = None) -> dict[str, int]:
        """One way to decide, drawn uniformly. It depends on `seed` alone, and leaves global generators alone."""
        generator = random.Random(None if seed is None else operator.index(seed))
        return {key: generator.randrange(size) for key, size in self._sizes().items()}

    def apply(self, decisions: Mapping[str, SupportsIndex]) -> None:
        """Make each choice run the candidate that `decisions` gives for its key. After an error, none has changed."""
        sizes = self._sizes()
        missing = [key for key in sizes if key not in decisions]
        unknown = [key for key in decisions if key not in sizes]
        if missing or unknown:
            found = {"no decision for": missing, "no choice has the key": unknown}
            problems = "; ".join(f"{words} {quoted(keys)}" for words, keys in found.items() if keys)
            advice = "; give choices keys, or call reset_keys() before building a model" if missing and unknown else ""
            raise ValueError(f"the decisions do not fit this space: {problems}{advice}")
        indices = {key: _checked(key, decisions[key], size) for key, size in sizes.items()}
        for mutable in self._walk("pre"):
            if isinstance(mutable, Choice):
                mutable.index = indices[mutable.key]

    def __repr__(self) -> str:
        name = "root" if self.mutable is None else f"{self.type().__name__} {self.mutable.key!r}"
        return f"<Node {name} with {len(self.children)} children>"

    def _walk(self, order: str) -> Iterator[Choice | Scope]:
        stack = [(self, "pre")]  # not recursion, which would limit the depth
        while stack:
            node, visit = stack.pop()
            if visit == order and node.mutable is not None:
                yield node.mutable
            if visit == "pre":
                stack += [(node, "post"), *((child, "pre") for child in reversed(node.children))]

    def _first_of_each_key(self, order: str) -> dict[str, Choice | Scope]:
        first: dict[str, Choice | Scope] = {}
        for mutable in self._walk(order):
            first.setdefault(mutable.key, mutable)
        return first

    def _sizes(self) -> dict[str, int]:
        """The number of candidates for each decision."""
        first = self._first_of_each_key("pre")
        for mutable in self._walk("pre"):
            if (expected := _offer(first[mutable.key])) != _offer(mutable):
                raise ValueError(
                    f"the key {mutable.key!r} names both {expected} and {_offer(mutable)}; equal keys are one "
                    "decision, so make them alike or give one another key"
                )
        return {key: len(mutable.candidates) for key, mutable in first.items() if isinstance(mutable, Choice)}


def of(model: nn.Module) -> Node:
    """The search space of `model`: its scopes and choices as a tree, in the order of `model.modules()`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, found {type(model).__name__}")
    root = Node(None)
    stack, seen = [(model, root)], set()
    while stack:
        module, node = stack.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        if isinstance(module, Choice | Scope):
            if isinstance(node.mutable, Choice):
                raise ValueError(
                    f"{module.key!r} lies inside a candidate of the choice {node.mutable.key!r}, and choices must be "
                    "leaves; list each combination as a candidate of its own"
                )
            node = node.add_child(module)
        stack += [(child, node) for child in reversed(list(module.children()))]
    root._sizes()  # refuses equal keys that disagree
    return root


def _offer(mutable: Choice | Scope) -> str:
    return f"a choice among {len(mutable.candidates)} candidates" if isinstance(mutable, Choice) else "a scope"


def _checked(key: str, index: object, size: int) -> int:
    if isinstance(index, bool) or not isinstance(index, SupportsIndex) or not 0 <= operator.index(index) < size:
        raise ValueError(f"the decision for {key!r}: expected an index from 0 to {size - 1}, found {index!r}")
    return operator.index(index)
