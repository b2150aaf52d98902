"""A slot stands for one tensor or array on a tape, and says where its value can still be had."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from sapwood import _torch
from sapwood.watching.tape.rows import BatchField

Role = Literal["data", "weight", "gradient"]


def nothing() -> None:
    """Takes the place of a weak reference whose object is gone."""


@dataclass(eq=False, slots=True)
class Slot:
    """One value on a tape. It refers to the script's object weakly, and has a value of its own only in `held`."""

    ref: Callable[[], Any]
    version: int = 0
    """The tensor's, when the tape last made it or wrote to it. A view goes by that of its base."""
    role: Role = "data"
    has_graph: bool = False
    is_input: bool = False
    """Whether no entry makes it: it came from outside, or its making has been dropped."""
    held: Any = None
    """What the keeper has for when the script drops the value: the value itself, or a copy."""
    is_copied: bool = False
    """Whether the script's value may have changed, so that only `held` can be its first one."""
    view_of: "Slot | None" = None
    is_spent: bool = False
    """Whether a backward pass has gone through it, or through anything that it was computed from."""
    is_old: bool = False
    """Whether it is from before the latest update."""
    is_written: bool = False
    rows: BatchField | None = None
    node: tuple[int, int] | None = None
    """The number of the autograd node that made it, and which of that node's outputs it is."""

    @property
    def base(self) -> "Slot":
        return self.view_of or self

    @property
    def is_untouched(self) -> bool:
        """Whether it is an input that no entry has written to."""
        return self.base.is_input and not self.base.is_written

    def first_value(self) -> Any:
        """Give the value that a replay starts from, or None if that is gone.

        The script's own object comes before a spare copy, since NumPy may have refilled its memory.
        """
        value = self.ref()
        if value is None or self.is_copied:
            return self.held
        if isinstance(value, Tensor) and value.grad_fn is not None:
            return value.detach()
        return value

    def at_hand(self) -> Tensor | None:
        """Give its latest value, if that is data which is still in memory."""
        if self.has_graph or self.role != "data":
            return None
        tensor = self.ref()
        if isinstance(tensor, Tensor):
            return tensor if _torch.version(tensor) == self.base.version else None
        is_current = not self.is_copied and self.version == self.base.version
        return self.held if is_current and isinstance(self.held, Tensor) else None


class NodeOutput(NamedTuple):
    """Says which of the tensors that a call makes is meant, in terms that hold for a replay of the call too."""

    node: int
    """Counted from the call's first autograd node."""
    kind: str
    output: int

    @classmethod
    def of(cls, tensor: Tensor, first_node: int) -> "NodeOutput | None":
        node = tensor.grad_fn
        if node is None:
            return None
        return cls(_torch.node_number(node) - first_node, node.name(), tensor.output_nr)
