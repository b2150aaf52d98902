"""What a step gives to its scaler: the losses, and the operands near them at which a slope can be infinite."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from sapwood import _torch
from sapwood._finite import exact
from sapwood._observe.calls import tensors_in

Slope = Callable[[Tensor], Tensor]

_MOST_NODES = 256
_MOST_BYTES = 16 << 20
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


@dataclass
class Scaled:
    """Nothing is computed or copied until it is asked for, which is after an overflow."""

    losses: list[Tensor] = field(default_factory=list)
    _operands: list[tuple[str, Tensor, Slope]] = field(default_factory=list)
    _room: int = _MOST_BYTES
    _thread: int | None = None
    _inner: Any = None

    @contextlib.contextmanager
    def noted_from(self, scaler: torch.amp.GradScaler) -> Iterator[None]:
        """A scaler has no hooks, so its `scale` is overridden for the block, as a subclass would."""
        own, earlier = vars(scaler), vars(scaler).get("scale")
        self._inner, self._thread = scaler.scale, threading.get_ident()
        try:
            own["scale"] = self._scale
            yield
        finally:
            self._thread = None
            own.pop("scale", None)
            own.update({"scale": earlier} if earlier else {})

    def infinite_slopes(self) -> set[str]:
        """The kinds of nodes that make a NaN or Inf of any gradient, however small the scale is."""
        found = exact.find([slope(operand.float()) for _, operand, slope in self._operands])
        return {kind for (kind, _, _), bad in zip(self._operands, found, strict=True) if bad}

    @_torch.uncompiled
    def _scale(self, outputs: Any) -> Any:
        _torch.leave_graph()
        for loss in tensors_in(outputs) if self._thread == threading.get_ident() else ():
            if type(loss) is Tensor and loss.numel() == 1:
                self.losses.append(loss.detach())
                self._keep_operands(loss.grad_fn)
        return self._inner(outputs)

    def _keep_operands(self, root: Node | None) -> None:
        pending, seen = deque([root]), {None, root}
        while pending and len(seen) < _MOST_NODES and (node := pending.popleft()) is not None:
            kind = type(node).__name__
            name, slope = _slope_of_power(node) if kind == "PowBackward0" else _SLOPES.get(kind, ("", None))
            operand = _torch.saved(node, name) if name else None
            if slope and type(operand) is Tensor and operand.layout is torch.strided and operand.nbytes <= self._room:
                self._room -= operand.nbytes
                self._operands += [] if operand.is_complex() else [(kind, operand.detach(), slope)]
            for following, _ in node.next_functions:
                if following not in seen:
                    seen.add(following)
                    pending.append(following)


def _slope_of_power(node: Node) -> tuple[str, Slope | None]:
    exponent = _torch.saved(node, "exponent")
    if isinstance(exponent, complex) or (exponent >= 0 and exponent % 1 == 0):
        return "", None
    return "self", lambda x: x.pow(exponent - 1)
