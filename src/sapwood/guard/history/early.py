"""Warnings of a fault that is still to come. Each is said once."""

import logging
from collections.abc import Iterable

import torch

from sapwood import _torch
from sapwood._loop.training import Training
from sapwood._state.mismatch import is_torchs_own
from sapwood._text import printable
from sapwood.guard.step.optimizers import loses_eps

log = logging.getLogger("sapwood")

_FALL = 64
"""A loss scale this many times below the highest at which an update went ahead gets a warning."""
_HALF_MAX = torch.finfo(torch.float16).max
NEAR_OVERFLOW = _HALF_MAX / 2
"""A float16 weight or optimizer state of this size gets a warning."""
_LOOK_EVERY = 100


class EarlyWarnings:
    """`said` are the kinds that have been, and `top_scale` is the highest at which an update went ahead."""

    def __init__(self, said: Iterable[str] = (), top_scale: float = 0.0) -> None:
        self.said, self.top_scale = set(said), top_scale
        self._looked = -_LOOK_EVERY, 0.0

    def of_settings(self, training: Training) -> None:
        """Warn of an eps that rounds to 0. It makes 0/0 of every element whose gradient is 0, or squares to 0."""
        for optimizer in filter(is_torchs_own, training.optimizers):
            for group in optimizer.param_groups:
                for dtype in {parameter.dtype for parameter in group["params"] if parameter.requires_grad}:
                    if loses_eps(group, dtype):
                        self.say("eps", _eps_warning(optimizer, group["eps"], dtype))

    def of_scale(self, step: int, scale: float, updated: bool) -> None:
        """A scaler comes down from its first scale before any update, and that is no fall."""
        if updated and scale > self.top_scale:
            self.top_scale = scale
        elif not updated and (scale <= self.top_scale / _FALL or scale < 1):
            fall = f"from {self.top_scale:g} to {scale:g}" if self.top_scale > scale else f"and is down to {scale:g}"
            self.say(
                "scale",
                f"step {step}: the loss scale keeps falling, {fall}. The gradients are growing, or something "
                "overflows float16 at any scale; lower the learning rate, or use bfloat16",
            )

    def of_sizes(self, step: int, norm: float, training: Training) -> None:
        """`norm` is the largest of any weight or optimizer state. It only bounds their values, so these are read."""
        if "float16" in self.said or (step < self._looked[0] + _LOOK_EVERY and norm < 1.05 * self._looked[1]):
            return
        self._looked = step, norm
        for kind, named in ("weight", training.named_parameters()), ("optimizer's", training.named_optimizer_state()):
            for name, tensor in named:
                values = _torch.local(tensor.detach())
                if values.dtype is torch.float16 and values.layout is torch.strided and values.numel():
                    largest = values.abs().nan_to_num(0, 0).max().item()
                    if largest >= NEAR_OVERFLOW:
                        return self.say(
                            "float16",
                            f"step {step}: the {kind} {printable(name)} has reached {largest:g}, and float16 overflows "
                            f"above {_HALF_MAX:g}; keep the weights in float32 and use autocast, or use bfloat16",
                        )

    def say(self, kind: str, text: str) -> None:
        if kind not in self.said:
            self.said.add(kind)
            log.warning("%s", text)


def _eps_warning(optimizer: torch.optim.Optimizer, eps: float, dtype: torch.dtype) -> str:
    fix = "pass eps=1e-8"
    if dtype is torch.float16:
        fix = "keep the weights in float32 and use autocast, or pass eps=1e-4"
    return (
        f"{type(optimizer).__name__}'s eps of {eps:g} is 0 in {str(dtype).removeprefix('torch.')}, "
        f"so an update will divide by 0 wherever a gradient is small, and destroy the weights; {fix}"
    )
