"""Clipping that does not act on the true gradients that the optimizer then uses."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sapwood import _torch
from sapwood._loop.events import Clip
from sapwood._loop.index import gradients_of
from sapwood._observe.calls import Call
from sapwood.checks.evidence import stack
from sapwood.checks.evidence.marks import ZEROING, Marks, inputs
from sapwood.checks.problem import Problem
from sapwood.checks.run import ENOUGH, BackwardPass, Check, NotMade, Run, WeightUpdate

_LATE = "on gradients that an update had already used"
_HIGHEST_LIMIT = 100
"""A higher limit is a way to read the norm, or has been multiplied by the loss's scale."""


@dataclass
class _Clip:
    """One call of a clipping function. `idle` says why it could do nothing, if so."""

    update: int
    limit: float
    idle: str | None
    shrank: bool = False
    added_to: bool = False
    scale: float = 1.0


class BadClipping(Check):
    """Finds clipping of gradients that are still scaled, still accumulating, or not used by any update."""

    kind = "bad-clipping"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._clips = defaultdict[stack.Place, list[_Clip]](list)
        self._running: _Clip | None = None
        self._clipped = Marks[_Clip]()
        self._stepped = Marks[bool]()
        self._were_clipped = defaultdict[object, list[bool]](list)  # each update of each optimizer

    def after(self, call: Call, result: Any) -> None:
        op = call.site.op
        if self._running is not None:  # the clipping's own operators
            return
        if op in ZEROING:
            self._clipped.set(call.written(), None)
        elif "unscale" in op:
            for clip in self._clipped.on(inputs(call)):
                clip.scale = 1 / float(call.named()["inv_scale"])
        elif call.site.phase == "forward":  # the script puts gradients in place by itself
            self._stepped.set(call.written(), None)  # test_gradients_that_are_put_in_place_by_hand

    def before_clip(self, clip: Clip, place: stack.Place) -> None:
        gradients = gradients_of(clip.parameters)
        idle = None
        if not gradients:
            idle = "with no gradient to clip"
        elif len(self._stepped.on(gradients)) == len(gradients):
            idle = _LATE
        self._running = _Clip(self.run.updates, float(clip.limit), idle)
        self._clipped.set(gradients, None if idle else self._running)
        self._clips[place].append(self._running)

    def after_clip(self, clip: Clip, norm: Tensor | None) -> None:
        if self._running is not None and norm is not None:
            self._running.shrank = float(_torch.local(norm)) > self._running.limit
        self._running = None

    def before_backward(self, backward: BackwardPass) -> None:
        self._running = None
        gradients = gradients_of(backward.leaves)
        for clip in self._clipped.on(gradients):
            clip.added_to |= clip.update == self.run.updates
        self._clipped.set(gradients, None)
        self._stepped.set(gradients, None)

    def update(self, update: WeightUpdate) -> None:
        if update.optimizer is not None:
            gradients = gradients_of(update.parameters)
            self._stepped.set(gradients, True)
            self._were_clipped[update.optimizer].append(bool(clips := self._clipped.on(gradients)))
            if (scale := getattr(update.optimizer, "grad_scale", None)) is not None:  # a fused one unscales by itself
                for clip in clips[:1]:
                    clip.scale = float(scale)

    def problems(self) -> Iterator[Problem]:
        self.need_updates()
        if not self._clips:
            raise NotMade("the run does not call clip_grad_norm_ or clip_grad_value_")
        for place, clips in self._clips.items():
            # See test_a_high_limit_that_only_reads_the_norm.
            if clips[0].limit <= _HIGHEST_LIMIT and (found := self._judge(clips)):
                yield self.problem(None, place, *found)

    def _judge(self, clips: list[_Clip]) -> tuple[str, str] | None:
        def is_usual(clips: list[_Clip]) -> bool:
            return len({clip.update for clip in clips}) >= ENOUGH

        # See test_a_low_limit_that_is_scaled_too.
        if scaled := [clip for clip in clips if clip.scale > max(1, 4 * clip.limit)]:
            limit, scale = scaled[0].limit, scaled[0].scale
            message = f"The gradients were still scaled by {scale:g}, so the limit of {limit:g} acted as "
            return f"{message}{limit / scale:.2g}.", "Call scaler.unscale_(optimizer) before clipping."
        if is_usual([clip for clip in clips if clip.limit == 0 and not clip.idle]):
            return "Its limit is 0, which turned every gradient to zero.", "To turn clipping off, remove the call."
        if is_usual([clip for clip in clips if clip.shrank and clip.added_to]):
            message = "It shrank gradients that were still accumulating, so earlier backward passes count for less."
            return message, "Clip once for each update, after the last backward()."
        unclipped = any(len(updates) >= ENOUGH and not any(updates[1:]) for updates in self._were_clipped.values())
        if unclipped and is_usual(clips) and all(clip.idle for clip in clips[1:]):
            count = sum(clip.idle == clips[-1].idle for clip in clips)
            fix = "Clip the optimizer's parameters between backward() and step()."
            fix += "" if clips[-1].idle == _LATE else " Call parameters() each time: a generator can be used only once."
            return f"In {count} of {len(clips)} calls it ran {clips[-1].idle}.", fix
        return None
