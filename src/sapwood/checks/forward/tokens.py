"""The targets of a next-token model: those that are shifted twice or not at all, and those that are padding."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sapwood import _torch
from sapwood._observe.calls import Call
from sapwood._observe.sites import Site
from sapwood._text import counted
from sapwood.checks.evidence.marks import Marks, tensors_of
from sapwood.checks.evidence.probe import Probe
from sapwood.checks.forward.leaks import moved
from sapwood.checks.problem import Problem
from sapwood.checks.run import BackwardPass, Check, NotMade, Run

_FEWEST_TELLING = 8
"""So many targets must differ from the next token. In a text of repeats, any shift fits (test_a_text_of_repeats)."""
_NOT_NEXT_TOKEN = "no model's targets were its own inputs"


class _Loss(NamedTuple):
    """One cross-entropy. `scores` has the logit of class 0 for each target, by which its position is found."""

    site: Site
    scores: Tensor
    targets: Tensor
    """Negative where they are ignored."""


class _Aligned(NamedTuple):
    """A loss whose `targets`, as [sequences, positions], are for the outputs from position `start` on."""

    site: Site
    targets: Tensor
    start: int


@dataclass
class _Step:
    """The call that a model's probe will make again, with the losses that followed it."""

    probe: Probe
    outputs: list[Tensor]
    losses: list[_Loss]


class LabelShift(Check):
    """Compares the targets with the inputs, and finds by experiment the last token that each prediction has read."""

    kind = "label-shift"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._logits = Marks[Tensor]()
        self._losses: list[_Loss] = []
        self._outputs: dict[int, list[Tensor]] = {}
        self._steps: dict[int, _Step] = {}

    def after(self, call: Call, result: Any) -> None:
        if self.run.updates >= 2 or call.site.phase != "forward":
            return
        if call.site.op == "log_softmax" and call.args[0].requires_grad and call.args[0].numel():
            self._logits.set(result, call.args[0].detach().select(call.args[1], 0).flatten().float().clone())
        elif call.site.op in ("nll_loss_forward", "nll_loss2d_forward"):
            scores, named = self._logits.get(call.args[0]), call.named()
            if scores is not None:
                targets = named["target"].flatten()
                self._losses.append(_Loss(call.site, scores, targets.masked_fill(targets == named["ignore_index"], -1)))

    def returned(self, module: nn.Module, arguments: Any, result: Any) -> None:
        if self.run.updates < 2 and not self.run.running and torch.is_grad_enabled() and not _torch.is_in_transform():
            logits = [t for t in tensors_of(result) if t.requires_grad and not t.is_nested and t.ndim == 3]
            self._outputs[id(module)] = [each.detach()[..., 0].float().clone() for each in logits if each.numel()]

    def before_backward(self, backward: BackwardPass) -> None:
        for key, outputs in self._outputs.items():
            if key in self.run.probes:
                self._steps[key] = _Step(self.run.probes[key], outputs, self._losses)
        self._outputs, self._losses = {}, []

    def problems(self) -> Iterator[Problem]:
        found, is_made = [], False
        for step in self._steps.values():
            shifts = [self._shift(step, loss) for loss in step.losses]
            is_made |= any(shift is not None for shift in shifts)
            if set(shifts) in ({0}, {2}):  # beside the next token, others may be predicted (test_a_second_head)
                found.append(self._describe(step, twice=shifts[0] == 2))
        if not is_made:
            raise NotMade(_NOT_NEXT_TOKEN)
        return iter(found)

    def _shift(self, step: _Step, loss: _Loss) -> int | None:
        """Count the places from the last token that a prediction has read to its target, if the model is causal."""
        aligned = _align(loss, step.outputs)
        if aligned is None:
            return None
        shifts = set()
        for path, ids in step.probe.inputs.items():
            if ids.ndim != 2 or ids.is_floating_point() or len(ids) != len(aligned.targets):
                continue
            places = _places_ahead(aligned, ids)
            if places is None:
                continue
            with contextlib.suppress(Exception):  # batch-mixing gives the reason
                if (delay := _delay(step.probe, path, aligned)) is not None:
                    shifts.add(places + delay)
        return shifts.pop() if len(shifts) == 1 else None

    def _describe(self, step: _Step, *, twice: bool) -> Problem:
        if twice:
            message = "Each target is two positions after the last token that its prediction has read."
            fix = "Shift once. A model that shifts its labels itself takes labels that equal its inputs."
        else:
            message = "Each target is the last token that its prediction has read, so the model learns to copy."
            fix = "Shift the targets: score logits[:, :-1] against ids[:, 1:]."
        return self.problem(step.probe.module, step.losses[0].site, message, fix)


def _align(loss: _Loss, outputs: list[Tensor]) -> _Aligned | None:
    """Find the positions of an output that went into the loss (test_a_loss_that_skips_the_first_position)."""
    for output in outputs:
        if len(loss.scores) % len(output):
            continue
        scores = loss.scores.view(len(output), -1)
        for start in range(output.shape[1] - scores.shape[1] + 1):
            if torch.equal(output[:, start : start + scores.shape[1]], scores.to(output.device)):
                return _Aligned(loss.site, loss.targets.view_as(scores), start)
    return None


def _places_ahead(aligned: _Aligned, ids: Tensor) -> int | None:
    """Count the places by which the targets are ahead of `ids`, if that is 0, 1 or 2."""
    agree, differ = {}, {}
    for places in (0, 1, 2):
        tokens = ids[:, aligned.start + places :][:, : aligned.targets.shape[1]]
        targets = aligned.targets[:, : tokens.shape[1]].to(ids.device)
        agree[places] = int((targets == tokens)[targets >= 0].sum())
        differ[places] = int((targets != tokens)[targets >= 0].sum())
    if agree[1] and not differ[1]:
        return 1
    for places in (0, 2):
        if agree[places] >= _FEWEST_TELLING and not differ[places] and differ[1] >= _FEWEST_TELLING:
            return places
    return None


def _delay(probe: Probe, path: Any, aligned: _Aligned) -> int | None:
    """Change one token, and count the places from it to the first prediction that moves.

    That is 1 in a model that shifts its own input (test_a_model_that_shifts_its_input). It is None if earlier
    predictions move, or only one does, as in an autoencoder (test_autoencoders_of_tokens).
    """
    ids, scored = probe.inputs[path], aligned.targets >= 0
    row = int(scored.sum(1).argmax())
    positions = scored[row].nonzero().flatten()
    position = aligned.start + int(positions[(len(positions) - 1) // 2])
    others = ids[(ids != ids[row, position]) & (ids >= 0)]
    changed = ids.clone()
    changed[row, position] = others.max()
    for move in moved(probe, {path: changed}):
        if move.ndim == 3 and move.shape[:2] == ids.shape:
            reached = move[row].amax(1).nonzero().flatten().tolist()
            if len(reached) > 1 and reached[0] >= position:
                return int(reached[0]) - position
    return None


class PaddingInLoss(Check):
    """Looks at the gradient of a next-token loss, at the positions that a mask given to the model calls padding."""

    kind = "padding-in-loss"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._padded: list[tuple[Tensor, Tensor]] = []
        """The tokens of the latest call of a model, each with where they are padding."""
        self._is_made = False
        self._found: dict[tuple[str | None, int | None], tuple[Site, int, int]] = {}

    def returned(self, module: nn.Module, arguments: Any, result: Any) -> None:
        if self.run.running or not torch.is_grad_enabled() or _torch.is_in_transform():
            return
        tables = [t for t in tensors_of(arguments) if not t.is_nested and t.ndim == 2 and not t.requires_grad]
        padded = []
        for ids in tables:
            for mask in tables:
                if (padding := _padding(ids, mask)) is not None:
                    padded.append((ids.clone(), padding))
        self._padded = padded

    def after(self, call: Call, result: Any) -> None:
        if call.schema.name not in ("nll_loss_backward", "nll_loss2d_backward") or result.ndim < 2:
            return
        named = call.named()
        for ids, padding in self._padded:
            if named["target"].numel() not in (ids.numel(), ids[:, 1:].numel()):
                continue
            width = ids.shape[1] - 1
            targets = named["target"].reshape(len(ids), -1)[:, :width].to(ids.device)
            is_scored = result.ne(0).any(1).reshape(len(ids), -1)[:, :width].to(ids.device)
            if not is_scored.any() or (targets != ids[:, 1:])[is_scored].any():
                continue
            self._is_made = True
            # The first pad may be the end token, and the last one leads to the text (test_a_pad_that_ends_the_text).
            count = int((is_scored & padding[:, :-1] & padding[:, 1:]).sum())
            if count:
                self._found.setdefault(call.site.place, (call.site, count, int(is_scored.sum())))

    def problems(self) -> Iterator[Problem]:
        if not self._is_made:
            raise NotMade("no next-token model was given a mask that marks padding")
        for site, count, total in self._found.values():
            message = f"Of {counted(total, 'target')} that contributed to the loss, {count} were masked as padding."
            yield self.problem(None, site, message, "Set the labels to -100 where the mask says padding.")


def _padding(ids: Tensor, mask: Tensor) -> Tensor | None:
    """Give the side of a mask under which all tokens are one and the same, and which lies at the ends of the rows."""
    if ids is mask or ids.shape != mask.shape or ids.dtype not in (torch.int32, torch.int64):
        return None
    if ids.layout is not torch.strided or mask.layout is not torch.strided or ((mask != 0) & (mask != 1)).any():
        return None
    side = (mask != 0).to(ids.device)
    if (side[:, 1:] != side[:, :-1]).sum(1).gt(1).any():
        return None
    for padding in (~side, side):
        if len(ids[padding].unique()) == 1 and len(ids[~padding].unique()) > 2:
            return padding
    return None
