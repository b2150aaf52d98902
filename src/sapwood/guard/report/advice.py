"""Advice that changes the origin's call is tried on the step before it is given."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from sapwood import _torch
from sapwood._observe.sites import Site, users_frame
from sapwood.guard.replay.replayer import Replayer
from sapwood.guard.report.rewrites import Rewrite
from sapwood.guard.step.damage import Damage

_SYNONYMS = {"truediv": "div", "itruediv": "div", "true_divide": "div", "divide": "div", "rtruediv": "rdiv"}
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


@dataclass(frozen=True)
class Change:
    """A piece of advice, and what following it does: to the calls on the origin's line, or to the optimizer."""

    text: str
    rewrite: Rewrite | None = None
    settings: dict[str, float] | None = None
    site: Site | None = None
    """The line to change, where it is not the origin's."""
    call: str | None = None
    """The function that the line must call itself, for the advice to be of any use."""


def tried(replayer: Replayer, site: Site, changes: Sequence[Change], live: Sequence[Damage]) -> str | None:
    """The first advice with which the step is finite, or else one that could not be tried; never one that failed."""
    untried = []
    for change in changes:
        trial = _Trial(change.site or site, change, replayer)
        with replayer.run(around=trial.applied()) as outcome:
            works = outcome.error is None and all(d.kind == "result" and d not in live for d in outcome.damaged)
        if change.call and trial.called and not trial.took_effect and change.call not in trial.called:
            return f"this {change.call} is inside a function that the line calls; look at what that is given"
        if not trial.took_effect or outcome.is_out_of_memory:
            untried.append(change.text)
        elif works:
            return f"{change.text}; tried: the step is then finite"
    return untried[0] if len(untried) == len(changes) else None


class _Trial(TorchFunctionMode):
    def __init__(self, site: Site, change: Change, replayer: Replayer) -> None:
        super().__init__()
        self.site, self.change, self.replayer = site, change, replayer
        self.took_effect = False
        self.called: set[str] = set()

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
        if function in _BACKWARD and _torch.redispatch:  # checkpointing runs the line again in there
            with self:
                return _torch.redispatch(function, types, args, kwargs)
        frame = users_frame(sys._getframe(1))
        place = frame and (frame.f_code.co_filename, frame.f_lineno)
        if self.change.rewrite is not None and place == self.site.place:
            name = function.__name__.strip("_").removeprefix("special_").replace("arc", "a")
            self.called.add(name := _SYNONYMS.get(name, name))
            result = self.change.rewrite(name, function, args, kwargs or {})
            if result is not NotImplemented:
                self.took_effect = True
                return result
        return function(*args, **kwargs or {})
