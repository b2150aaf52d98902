"""Advice that changes the origin's call is tried on the step before it is given."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sapwood._observe.sites import Site, users_frame
from sapwood.guard.blame.attribution import substituted
from sapwood.guard.replay.replayer import Replayer
from sapwood.guard.step.damage import Damage

Rewrite = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Given a torch call on the origin's line, with its plain name: its result under a change, or NotImplemented."""

_SYNONYMS = {"truediv": "div", "itruediv": "div", "true_divide": "div", "divide": "div", "rtruediv": "rdiv"}
_EPSILONS = (1e-12, 1e-6, 1e-4, 1e-3, 1e-2)


@dataclass(frozen=True)
class Change:
    """A piece of advice, and what following it does: to the calls on the origin's line, or to the optimizer."""

    text: str
    rewrite: Rewrite | None = None
    settings: dict[str, float] | None = None


def tried(replayer: Replayer, site: Site, changes: Sequence[Change], live: Sequence[Damage]) -> str | None:
    """The first advice with which the step is finite, or else one that could not be tried; never one that failed."""
    untried = []
    for change in changes:
        trial = _Trial(site, change, replayer)
        with replayer.run(around=trial.applied()) as outcome:
            works = outcome.error is None and all(d.kind == "result" and d not in live for d in outcome.damaged)
        if not trial.took_effect:
            untried.append(change.text)
        elif works:
            return f"{change.text}; tried: the step is then finite"
    return untried[0] if len(untried) == len(changes) else None


def epsilons(dtype: torch.dtype, edge: float) -> list[float]:
    """Distances from `edge` that `dtype` can tell from none: the smallest, and a safe one."""
    info = torch.finfo(dtype)
    fitting = [eps for eps in _EPSILONS if eps >= max(info.tiny, abs(edge) * info.eps)]
    return list(dict.fromkeys([*fitting[:2], *fitting[-1:]]))


def clamping(op: str, position: int, low: float | None, high: float | None) -> Rewrite:
    """Clamp one operand of `op`."""

    def rewrite(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        at = 0 if name in ("rdiv", "reciprocal") and op == "div" else position if name == op else len(args)
        if at >= len(args) or not isinstance(args[at], Tensor):
            return NotImplemented
        if at == 0 and function.__name__.endswith("_") and not function.__name__.endswith("__"):
            return function(args[0].clamp_(low, high), *args[1:], **kwargs)
        return function(*args[:at], args[at].clamp(low, high), *args[at + 1 :], **kwargs)

    return rewrite


def in_float32(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    halves: list[Tensor] = []

    def widened(tensor: Tensor) -> Tensor:
        halves.extend([tensor] * tensor.is_floating_point())
        return tensor.float() if tensor.is_floating_point() and tensor.dtype.itemsize == 2 else tensor

    if name == "get" or (function.__name__.endswith("_") and not function.__name__.endswith("__")):
        return NotImplemented
    args, kwargs = substituted((args, kwargs), widened)
    if not halves:
        return NotImplemented
    with torch.autocast(halves[0].device.type, enabled=False):
        return function(*args, **kwargs)


class _Trial(TorchFunctionMode):
    def __init__(self, site: Site, change: Change, replayer: Replayer) -> None:
        super().__init__()
        self.site, self.change, self.replayer = site, change, replayer
        self.took_effect = False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """The replay puts the optimizers' settings back."""
        for optimizer in self.replayer.training.optimizers if self.change.settings else ():
            for group in optimizer.param_groups:
                known = {name: value for name, value in (self.change.settings or {}).items() if name in group}
                self.took_effect |= bool(known) and not self.replayer.hold
                group.update(known)
        with self if self.change.rewrite else contextlib.nullcontext():
            yield

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        frame = users_frame(sys._getframe(1))
        place = frame and (frame.f_code.co_filename, frame.f_lineno)
        if self.change.rewrite is not None and place == (self.site.file, self.site.line):
            name = function.__name__.strip("_").replace("arc", "a")
            result = self.change.rewrite(_SYNONYMS.get(name, name), function, args, kwargs or {})
            if result is not NotImplemented:
                self.took_effect = True
                return result
        return function(*args, **kwargs or {})
