"""Tries the stable form of a formula that goes through `exp`, `sigmoid` or `softmax`.

As the step runs, each such result is noted with a way to compute its logarithm that does not go through it. A `log`
of the result is then replaced by that:

    p = z.sigmoid()         log p is logsigmoid(z)
    q = 1 - p               log q is logsigmoid(-z)
    q.log()                 runs as logsigmoid(-z)

The advice names the forms that were used, so it says exactly what was tried.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sapwood.guard.report.rewrites import Function

Place = tuple[str | None, int | None]

_ADVICE = {
    "sigmoid": "F.logsigmoid(z) for log(sigmoid(z))",
    "complement": "F.logsigmoid(-z) for log(1 - sigmoid(z))",
    "softmax": "log_softmax(z) for log(softmax(z))",
    "exp": "z itself for log(exp(z))",
    "sum": "torch.logsumexp(z, dim) for log(exp(z).sum(dim))",
    "masked sum": "torch.logsumexp(z + mask.log(), dim) for log((exp(z) * mask).sum(dim))",
    "masked": "z + mask.log() for log(exp(z) * mask)",
    "softplus": "F.softplus(z) for log(1 + exp(z))",
    "add": "torch.logaddexp(a, b) for log(exp(a) + exp(b))",
    "share": "a - torch.logsumexp(z, dim) for log(exp(a) / exp(z).sum(dim)), as cross_entropy does",
    "division": "(a - torch.logsumexp(z, dim)).exp() for exp(a) / exp(z).sum(dim), as softmax does",
}
_SUMS = {"exp": "sum", "masked": "masked sum"}
_MOVES = {"getitem", "gather", "index_select", "view", "reshape", "squeeze", "unsqueeze", "flatten", "diag", "diagonal"}
_MOVES |= {"transpose", "permute", "contiguous", "float", "view_as", "expand", "expand_as"}


class _Known(NamedTuple):
    """How to get a tensor's logarithm, and the lines that the tensor has come through."""

    form: str
    log: Callable[[], Tensor]
    places: frozenset[Place]
    logits: Tensor | None = None
    """For a sigmoid itself."""


class StableForms:
    """Makes a step's calls. It replaces those whose formula goes through the line `origin`."""

    def __init__(self, origin: Place) -> None:
        self._origin = origin
        self._known = WeakIdKeyDictionary()
        self._used: dict[str, None] = {}

    def advice(self) -> str | None:
        """Say what has been replaced, if anything has."""
        forms = [form for form in self._used if form != "division" or "share" not in self._used]
        if not forms:
            return None
        text = "use " + ", and ".join(_ADVICE[form] for form in forms)
        if {"sigmoid", "complement"} <= self._used.keys():
            text += ", as binary_cross_entropy_with_logits does"
        return text

    def call(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], place: Place) -> Any:
        if not (args and isinstance(args[0], Tensor)) or function.__name__.endswith(name + "_"):
            return self._in_place(function, args, kwargs)
        first: _Known | None = self._known.get(args[0])
        if name == "log1p" and first is not None and first.form == "exp":
            first, name = _plus_one(first), "log"
        if name == "log" and first is not None and self._origin in {place, *first.places}:
            self._used[first.form] = None
            return first.log()

        result = function(*args, **kwargs)
        known = self._of(name, function, args, kwargs, first) if isinstance(result, Tensor) else None
        if known is None:
            return result
        known = known._replace(places=known.places | {place})
        if name == "div" and known.form == "share" and self._origin in known.places:
            self._used["division"] = None
            result = known.log().exp()
        self._known[result] = known
        return result

    def _in_place(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and isinstance(args[0], Tensor):
            self._known.pop(args[0], None)
        return function(*args, **kwargs)

    def _of(self, name: str, function: Function, args: Any, kwargs: Any, first: _Known | None) -> _Known | None:
        """Give what is known of a call's result. `first` is what is known of its first argument."""
        z, rest = args[0], args[1:]
        if name == "sigmoid":
            return _Known("sigmoid", lambda: F.logsigmoid(z), frozenset(), logits=z)
        if name == "softmax":
            stable = F.log_softmax if function is F.softmax else torch.log_softmax
            return _Known("softmax", lambda: stable(*args, **kwargs), frozenset())
        if name == "exp":
            return _Known("exp", lambda: z, frozenset())
        if first is None:
            return None
        if name in _MOVES:
            logits = None if first.logits is None else function(first.logits, *rest, **kwargs)
            return first._replace(log=lambda: function(first.log(), *rest, **kwargs), logits=logits)
        if name == "sum" and first.form in _SUMS:
            return _Known(_SUMS[first.form], lambda: _logsumexp(first.log(), *rest, **kwargs), first.places)
        if len(rest) != 1 or kwargs:
            return None
        return self._of_arithmetic(name, first, rest[0])

    def _of_arithmetic(self, name: str, first: _Known, other: Any) -> _Known | None:
        if not isinstance(other, Tensor):
            if other == 1 and name == "rsub" and (logits := first.logits) is not None:
                return _Known("complement", lambda: F.logsigmoid(-logits), first.places)
            if other == 1 and name in ("add", "radd") and first.form == "exp":
                return _plus_one(first)
            return None
        second: _Known | None = self._known.get(other)
        if name == "mul" and first.form == "exp" and second is None and not other.requires_grad:
            return _Known("masked", lambda: first.log() + other.log(), first.places)
        if second is None or not {first.form, second.form} <= {"exp", "sum", "add"}:
            return None
        if name == "add":
            return _Known("add", lambda: torch.logaddexp(first.log(), second.log()), first.places | second.places)
        if name == "div" and second.form != "exp":
            return _Known("share", lambda: first.log() - second.log(), first.places | second.places)
        return None


def _plus_one(exponential: _Known) -> _Known:
    return _Known("softplus", lambda: F.softplus(exponential.log()), exponential.places)


def _logsumexp(z: Tensor, dim: Any = None, keepdim: bool = False, **others: Any) -> Tensor:
    """Take the arguments of `sum`, which also has NumPy's names for them."""
    dim = others.get("axis", dim)
    return z.logsumexp(tuple(range(z.dim())) if dim is None else dim, others.get("keepdims", keepdim))
