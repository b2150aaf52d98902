"""What a step returns: which part is its loss, and which parts are metrics that may be NaN."""

import fnmatch
from collections.abc import Iterable
from typing import Any, Literal

from torch import Tensor

from sapwood import tree
from sapwood.guard.step.damage import Damage
from sapwood.tree.paths import dotted

Items = list[tuple[str, Any]]
Role = Literal["loss", "metric", "unclear"]


class Results:
    """`ignore` has the dotted paths that may be NaN or Inf. `metrics` are those that were found to be no loss."""

    def __init__(self, ignore: Iterable[str] = ()) -> None:
        self._ignore = [pattern.split(".") for pattern in ignore]
        self.metrics: set[str] = set()

    def items(self, result: Any) -> Items:
        """List the leaves that are not ignored, by their dotted paths."""
        if result is None:
            return []
        if type(result) is Tensor:
            items = [("", result)]
        else:
            items = [(dotted(path), leaf) for path, leaf in tree.items(result)]
        if self._ignore:
            return [item for item in items if not self._is_ignored(item[0].split("."))]
        return items

    def role(self, bad: Damage, items: Items, overflowed: bool) -> Role:
        """Say what a bad value is, in the result of a step that ran a backward pass."""
        name, loss = loss_among(items) or (None, None)
        if bad.name in self.metrics:
            return "metric"
        if name == bad.name:
            is_alone = name == "" and not overflowed  # during an overflow, a lone number may be the gradients' norm
            return "loss" if _in_graph(loss) or name == "loss" or is_alone else "unclear"
        if name != "loss" and is_named_loss(bad.name) and _is_number(dict(items)[bad.name]):
            return "unclear"
        has_another_loss = name is not None and (is_named_loss(name) or _in_graph(loss) or overflowed)
        return "metric" if has_another_loss else "unclear"

    def _is_ignored(self, parts: list[str]) -> bool:
        return any(len(p) <= len(parts) and all(map(fnmatch.fnmatchcase, parts, p)) for p in self._ignore)


def loss_among(items: Items) -> tuple[str, Any] | None:
    """Find the number that is named as a loss, or else is in the graph, or else comes first."""
    numbers = [item for item in items if _is_number(item[1])]
    if len(numbers) < 2:
        return numbers[0] if numbers else None
    return min(numbers, key=lambda item: (item[0] != "loss", not is_named_loss(item[0]), not _in_graph(item[1])))


def is_named_loss(name: str) -> bool:
    return "loss" in name.lower()


def _in_graph(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad


def _is_number(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return leaf.numel() == 1 and leaf.is_floating_point() and not (leaf.is_sparse or leaf.is_meta)
    return isinstance(leaf, float)
