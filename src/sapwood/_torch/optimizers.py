"""An optimizer's hooks, and a scaler's state."""

from typing import Any

import torch
from torch import Tensor, nn

CLIP_FUNCTIONS = ("clip_grad_norm_", "clip_grad_value_", nn.utils.clip_grads_with_norm_.__name__)
"""The names in their frames. Each has the locals `parameters`, `grads`, and `max_norm` or `clip_value`."""


def step_pre_hooks(optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
    """The table behind `register_step_pre_hook`, whose handles cost too much to make and remove at each step."""
    return optimizer._optimizer_step_pre_hooks


def scaler_state(scaler: torch.amp.GradScaler) -> dict[str, Any]:
    """All that a scaler knows, in the middle of a step too. Unlike `state_dict`, it does not wait for the device."""
    return _copied_scaler_state(vars(scaler))


def set_scaler_state(scaler: torch.amp.GradScaler, state: dict[str, Any]) -> None:
    vars(scaler).update(_copied_scaler_state(state))


def _copied_scaler_state(state: dict[str, Any]) -> dict[str, Any]:
    copied = {name: value.clone() if isinstance(value, Tensor) else value for name, value in state.items()}
    stages = copied["_per_optimizer_states"] = state["_per_optimizer_states"].copy()
    stages.update({optimizer: dict(stage) for optimizer, stage in stages.items()})
    return copied


def scale_in(state: dict[str, Any]) -> Tensor | float:
    """The scale in a `scaler_state`, or in a scaler's own attributes."""
    scale: Tensor | float = state["_init_scale"] if state["_scale"] is None else state["_scale"]
    return scale
