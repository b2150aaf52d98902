"""An optimizer's hooks, the clipping functions, and a scaler's state."""

import inspect
from collections.abc import Callable
from types import CellType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

GLOBAL_STEP_PRE_HOOKS: dict[Any, Any] = _global_optimizer_pre_hooks
GLOBAL_STEP_POST_HOOKS: dict[Any, Any] = _global_optimizer_post_hooks
"""The tables behind `register_optimizer_step_pre_hook` and its twin, whose handles cost too much for each step."""


def _cells_of_clipping() -> list[CellType]:
    functions = (clip_grad.clip_grad_norm_, clip_grad.clip_grad_value_, clip_grad._clip_grads_with_norm_)
    wrappers = [inspect.unwrap(function, stop=_turns_gradients_off) for function in functions]
    return [cell for wrapper in filter(_turns_gradients_off, wrappers) for cell in wrapper.__closure__]


def _turns_gradients_off(function: Any) -> bool:
    return inspect.isfunction(function) and function.__code__.co_name == "_no_grad_wrapper"


CLIP_CELLS = _cells_of_clipping()
"""Each clipping function is a wrapper that turns gradients off, and calls the real one from a cell of its closure.
What is put into that cell is called under every name, also after `from torch.nn.utils import clip_grad_norm_`."""


def argument_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """Name the positional parameters of a plain function, many times faster than `inspect.signature`."""
    code = function.__code__
    return code.co_varnames[: code.co_argcount]


def step_pre_hooks(optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
    """Give the table behind `optimizer.register_step_pre_hook`."""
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
