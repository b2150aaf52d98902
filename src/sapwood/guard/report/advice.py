"""Advice that changes the origin's call is tried on the step before it is given."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from sapwood import _torch
from sapwood._observe.sites import Site, users_frame
from sapwood.guard.replay.replayer import Replayer
from sapwood.guard.report.rewrites import Rewrite
from sapwood.guard.report.sizes import Meter, Sizes
from sapwood.guard.report.stable import StableForms
from sapwood.guard.step.damage import Damage

NO_CURE = "this is not a real fix: "
"""What begins the account of a change that made the step finite, and no more."""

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


class _Result(NamedTuple):
    is_finite: bool
    sizes: Sizes
    has_run: bool
    """False if memory was too short to tell."""


def tried(
    replayer: Replayer, site: Site, changes: Sequence[Change], live: Sequence[Damage], usual: Sizes
) -> str | None:
    """Give the first advice with which the step is finite and near its `usual` sizes.

    If none could be tried, give the first. If some made the step finite and no more, say that they are no cure.
    """
    untried = []
    excess = None
    for change in changes:
        trial = _Trial(change.site or site, change, replayer)
        result = trial.run(live)
        if change.call and trial.called and not trial.took_effect and change.call not in trial.called:
            return f"this {change.call} is inside a function that the line calls; check that function's inputs"
        if not trial.took_effect or not result.has_run:
            untried.append(change.text)
        elif result.is_finite:
            too_large = result.sizes.excess_over(usual)
            if too_large is None:
                return f"{change.text}; tried: the step is then finite"
            excess = f"{NO_CURE}{change.text}; tried: the step is then finite, but with {too_large}"
    return untried[0] if len(untried) == len(changes) else excess


def stable_form(replayer: Replayer, site: Site, live: Sequence[Damage], usual: Sizes) -> str | None:
    """Give the stable form of the formula at `site`, if it has one and the step is finite with it.

    It computes the same function. So a large loss is the true one, and is told, but is no reason against the form.
    """
    forms = StableForms(site.place)
    result = _Trial(site, Change(""), replayer, forms).run(live)
    text = forms.advice()
    if text is None or not result.is_finite:
        return None
    if (too_large := result.sizes.excess_over(usual)) is not None:
        return f"{text}; tried: the step is then finite, though with {too_large}"
    return f"{text}; tried: the step is then finite"


class _Trial(TorchFunctionMode):
    """One replay with a change to the line at `site`, or with stable `forms`."""

    def __init__(self, site: Site, change: Change, replayer: Replayer, forms: StableForms | None = None) -> None:
        super().__init__()
        self.site, self.change, self.replayer = site, change, replayer
        self.took_effect = False
        self.called: set[str] = set()
        self._forms = forms
        self._meter = Meter(replayer.training)

    def run(self, live: Sequence[Damage]) -> _Result:
        with self.replayer.run(around=self._applied()) as outcome:
            is_finite = outcome.error is None and all(d.kind == "result" and d not in live for d in outcome.damaged)
        return _Result(is_finite, self._meter.sizes(), has_run=not outcome.is_out_of_memory)

    @contextlib.contextmanager
    def _applied(self) -> Iterator[None]:
        """The replay puts the optimizers' settings back."""
        for optimizer in self.replayer.training.optimizers if self.change.settings else ():
            for group in optimizer.param_groups:
                known = {name: value for name, value in (self.change.settings or {}).items() if name in group}
                self.took_effect |= bool(known) and not self.replayer.hold
                group.update(known)
        with self._meter.reading(), self:
            yield

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.Tensor.backward:
            self._meter.read_loss(args[0])
        if function in _BACKWARD and _torch.redispatch:  # checkpointing runs the line again in there
            with self:
                return _torch.redispatch(function, types, args, kwargs)
        frame = users_frame(sys._getframe(1))
        place = (frame.f_code.co_filename, frame.f_lineno) if frame else (None, None)
        if self._forms is not None:
            return self._forms.call(_plain_name(function), function, args, kwargs or {}, place)
        if self.change.rewrite is not None and frame is not None and place == self.site.place:
            name = _plain_name(function)
            self.called.add(name)
            result = self.change.rewrite(name, function, args, kwargs or {})
            if result is not NotImplemented:
                self.took_effect = True
                return result
        return function(*args, **kwargs or {})


def _plain_name(function: Any) -> str:
    name: str = function.__name__.strip("_").removeprefix("special_").replace("arc", "a")
    return _SYNONYMS.get(name, name)
