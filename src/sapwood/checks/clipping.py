"""Clipping that does not act on the true gradients that the optimizer then uses."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from sapwood import _torch
from sapwood._observe.calls import Call, tensors_in
from sapwood.checks import stack
from sapwood.checks.marks import Marks, inputs
from sapwood.checks.problem import Problem
from sapwood.checks.run import ENOUGH, Backward, Check, NotMade, Run, Update

_MEASURING = 1e4
"""A limit as high as this is a way to read the norm."""


@dataclass
class _Clip:
    """One call of a clipping function, and what became of the gradients that it saw."""

    place: stack.Place
    update: int
    limit: float
    parameters: frozenset[int]
    gradients: int
    after_update: bool
    shrank: bool = False
    used: bool = False
    added_to: bool = False
    scale: float = 1.0


class BadClipping(Check):
    kind = "bad-clipping"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._clips: list[_Clip] = []
        self._unread = Marks[_Clip]()
        self._frame: FrameType | None = None
        self._latest: list[_Clip] = []  # those since the last backward pass
        self._stepped: set[int] = set()
        self._just_updated = False

    def after(self, call: Call, result: Any) -> None:
        if call.site.phase == "optimizer" and (frame := stack.torch_caller(*_torch.CLIP_FUNCTIONS)):
            if frame is not self._frame:
                self._frame = frame
                self._begin(frame.f_locals)
            if call.site.op.endswith("mul") and call.schema.written and not self._clips[-1].shrank:
                self._clips[-1].shrank = float(call.args[1]) < 1
        elif call.site.op.endswith(("zero", "fill")):
            self._unread.set(call.written(), None)
        elif self._unread and call.site.phase != "backward" and not call.schema.is_view:
            for clip in self._unread.on(tensors := inputs(call)):
                clip.used = True
                if "unscale" in call.site.op:
                    clip.scale = 1 / float(call.named()["inv_scale"])
            self._unread.set(tensors, None)

    def _begin(self, given: dict[str, Any]) -> None:
        parameters = list(tensors_in(given["parameters"]))
        gradients = given.get("grads", [])
        limit = float(given.get("max_norm", given.get("clip_value", 0)))
        keys = frozenset(map(id, parameters)) or frozenset(self.run.optimized)
        clip = _Clip(stack.here(), self.run.updates, limit, keys, len(gradients), self._just_updated)
        self._unread.set(gradients, clip)
        self._clips.append(clip)
        self._latest.append(clip)

    def before_backward(self, backward: Backward) -> None:
        self._just_updated, self._latest, self._frame = False, [], None
        gradients = [leaf.grad for leaf in backward.leaves if leaf.grad is not None]
        for clip in self._unread.on(gradients):
            clip.added_to = not clip.after_update
        self._unread.set(gradients, None)

    def update(self, update: Update) -> None:
        self._just_updated = True
        self._stepped.update(id(parameter) for parameter in update.parameters if parameter.grad is not None)
        if (scale := getattr(update.optimizer, "grad_scale", None)) is not None:  # a fused optimizer unscales by itself
            for clip in self._latest:
                if not clip.parameters.isdisjoint(map(id, update.parameters)):
                    clip.scale = float(scale)

    def problems(self) -> Iterator[Problem]:
        self.need_updates()
        if not self._clips:
            raise NotMade("the run does not call clip_grad_norm_ or clip_grad_value_")
        for place in dict.fromkeys(clip.place for clip in self._clips):
            clips = [clip for clip in self._clips if clip.place == place]
            if found := self._judge(clips, [clip for clip in self._clips if clip.place != place and clip.used]):
                yield self.problem(None, place, *found)

    def _judge(self, clips: list[_Clip], others: list[_Clip]) -> tuple[str, str] | None:
        last = clips[-1]
        if scaled := [clip for clip in clips if clip.scale > 1 and clip.limit < clip.scale / 20]:
            limit, scale = scaled[0].limit, scaled[0].scale
            message = (
                f"The gradients were still scaled by {scale:g}, so the limit of {limit:g} acted as {limit / scale:.2g}."
            )
            return message, "Call scaler.unscale_(optimizer) before clipping."
        if len({clip.update for clip in clips if clip.shrank and clip.added_to and not clip.used}) >= ENOUGH:
            message = "It shrank gradients that were still being summed, so earlier micro-batches count for less."
            return message, "Clip once for each update, after the last backward()."
        covered = any(not other.parameters.isdisjoint(last.parameters) for other in others)
        idle = len({clip.update for clip in clips}) >= ENOUGH and not any(clip.used for clip in clips[1:])
        if idle and not covered and last.limit < _MEASURING and not self._stepped.isdisjoint(last.parameters):
            when = "after the update" if last.after_update else "on gradients that no update then used"
            when = when if last.gradients else "with no gradient to clip"
            fix = "Clip between backward() and step(), and pass the parameters afresh: a generator serves only once."
            return f"It ran {when}, in {sum(not clip.used for clip in clips)} of {len(clips)} calls.", fix
        return None
