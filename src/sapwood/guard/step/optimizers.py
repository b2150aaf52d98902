"""What can be said of an optimizer's update before it runs."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sapwood._finite import exact
from sapwood._state.mismatch import is_torchs_own

LARGE = 1e12
"""Below this, no gradient or weight overflows the state of one of torch's optimizers, unless that is in float16."""

_UNDERSTOOD = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_WITH_FLOAT32S_RANGE = (torch.float32, torch.float64, torch.bfloat16)
_MAY_RECOVER = (torch.optim.Rprop, torch.optim.LBFGS)
"""Rprop takes only the sign of a gradient, and the line search of LBFGS steps back from a bad point."""
_FACTORS = ("lr", "weight_decay", "momentum", "betas")
"""The settings that go into every element of an update."""


def cannot_fail(optimizer: Optimizer, parameters: list[Tensor]) -> bool:
    """Tell whether an update of `parameters` is sure to be finite, given gradients below `LARGE`."""
    if type(optimizer) not in _UNDERSTOOD:
        return False
    for parameter in parameters:
        if parameter.dtype not in _WITH_FLOAT32S_RANGE:
            return False
    for group in optimizer.param_groups:
        rate, eps = group["lr"], group.get("eps", 1.0)
        first, second = group.get("betas") or (group["momentum"], group["dampening"])
        for value in rate, first, second:
            if isinstance(value, Tensor) and not value.is_cpu:  # to compare it would be to wait for the device
                return False
        is_moderate = abs(rate) <= 1e3 and 0 <= rate * group["weight_decay"] <= 1 and 1e-20 <= eps < math.inf
        if not (is_moderate and 0 <= first < 1 and 0 <= second < 1):
            return False
    return True


def passes_bad_gradients_on(optimizer: Optimizer) -> bool:
    """Tell whether a NaN or Inf in a gradient is sure to reach the weights. Any other optimizer may deal with it."""
    return is_torchs_own(optimizer) and not isinstance(optimizer, _MAY_RECOVER)


def is_dangerous(optimizer: Optimizer, rates: list[float]) -> bool:
    """Tell whether the settings themselves are likely to destroy the weights in this update."""
    if not math.isfinite(sum(rates)) or odd_settings(optimizer):
        return True
    # With an eps of 0, the first update of a parameter divides by 0 wherever its gradient is small.
    for group in optimizer.param_groups if is_torchs_own(optimizer) else []:
        fresh = [p for p in group["params"] if p.grad is not None and p not in optimizer.state]
        if any(loses_eps(group, parameter.dtype) for parameter in fresh):
            return True
    return False


def loses_eps(group: dict[str, Any], dtype: torch.dtype) -> bool:
    """Tell whether a group's eps rounds to 0 in this type. A fused optimizer computes in float32."""
    eps = group.get("eps")
    if not isinstance(eps, int | float) or not dtype.is_floating_point:
        return False
    info = torch.finfo(torch.float32 if group.get("fused") else dtype)
    return eps <= info.smallest_normal * info.eps / 2


def odd_settings(optimizer: Optimizer) -> dict[str, Any]:
    """Give the first group's settings that are NaN or Inf, among the groups that have any."""
    for group in optimizer.param_groups:
        odd = {name: group[name] for name in _FACTORS if _is_odd(group.get(name))}
        if odd:
            return odd
    return {}


def stays_in_range(optimizer: Optimizer, parameters: list[Tensor], norm: float) -> bool:
    """Tell whether the optimizer's state can overflow only through large gradients or weights, and these were not."""
    if not is_torchs_own(optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        return False
    return norm < LARGE and not any(parameter.dtype is torch.float16 for parameter in parameters)


def _is_odd(value: Any) -> bool:
    values = value if isinstance(value, tuple | list) else [value]
    return any(map(exact.is_non_finite_number, values))
