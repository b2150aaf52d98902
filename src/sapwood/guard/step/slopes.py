"""The operands near a loss at which a slope can be infinite, such as the result of a square root.

Under a scaler, a lone NaN at a high scale looks just like a routine overflow. These operands tell the two apart with no
replay (`test_a_resumed_fp16_run_finds_what_the_whole_run_finds`).
"""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import Node

from sapwood import _torch
from sapwood._finite import exact

Slope = Callable[[Tensor], Tensor]

_MOST_NODES = 256
_MOST_BYTES = 16 << 20
"""A loss is a few dozen small operators. Further back lies the model, which would cost too much at each step."""
_SLOPES: dict[str, tuple[str, Slope]] = {
    "SqrtBackward0": ("result", torch.reciprocal),
    "DivBackward0": ("other", torch.reciprocal),
    "Log1pBackward0": ("self", lambda x: 1 / (1 + x)),
    "AtanhBackward0": ("self", lambda x: 1 / (1 - x * x)),
    "AcoshBackward0": ("self", lambda x: (x * x - 1).rsqrt()),
    **dict.fromkeys(("AcosBackward0", "AsinBackward0"), ("self", lambda x: (1 - x * x).rsqrt())),
    **dict.fromkeys(("LogBackward0", "Log2Backward0", "Log10Backward0"), ("self", torch.reciprocal)),
    **dict.fromkeys(("ExpBackward0", "RsqrtBackward0", "ReciprocalBackward0"), ("result", torch.positive)),
}
"""For a kind of node: the tensor that it saves, and a function of that which is finite where the node's slope is."""


class Slopes:
    """Keeps the operands of one step. Nothing is computed or copied until `infinite_kinds` is asked for."""

    def __init__(self) -> None:
        self._operands: list[tuple[str, Tensor, Slope]] = []
        self._room = _MOST_BYTES

    def add(self, loss: Tensor) -> None:
        """Go back from a loss, the nearest nodes first. Its backward pass must not have run yet."""
        if type(loss) is not Tensor or loss.grad_fn is None:
            return
        pending: deque[Node] = deque([loss.grad_fn])
        seen = {loss.grad_fn}
        while pending and len(seen) < _MOST_NODES:
            node = pending.popleft()
            self._keep_operand(node)
            for following, _ in node.next_functions:
                if following is not None and following not in seen:
                    seen.add(following)
                    pending.append(following)

    def infinite_kinds(self) -> set[str]:
        """Name the kinds of nodes that make a NaN or Inf of any gradient, however small the scale is."""
        found = exact.find([slope(operand.float()) for _, operand, slope in self._operands])
        return {kind for (kind, _, _), bad in zip(self._operands, found, strict=True) if bad}

    def _keep_operand(self, node: Node) -> None:
        kind = type(node).__name__
        known = _slope_of_power(node) if kind == "PowBackward0" else _SLOPES.get(kind)
        if known is None:
            return
        name, slope = known
        operand = _torch.saved(node, name)
        if type(operand) is not Tensor or operand.layout is not torch.strided or operand.is_complex():
            return
        if operand.nbytes <= self._room:
            self._room -= operand.nbytes
            self._operands.append((kind, operand.detach(), slope))


def _slope_of_power(node: Node) -> tuple[str, Slope] | None:
    exponent = _torch.saved(node, "exponent")
    if isinstance(exponent, complex) or (exponent >= 0 and exponent % 1 == 0):
        return None
    return "self", lambda x: x.pow(exponent - 1)
