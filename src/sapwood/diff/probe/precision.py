"""Finds the precision that a script has asked for. A cast inside a model does not count: it may be the bug."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sapwood._patches import Patch
from sapwood.diff.records import FLOAT32_ROUNDING

_ROUNDING = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-10}
_TF32_ROUNDING = 2.0**-10


class Autocast:
    """Notes the coarsest dtype that autocast has used in training, or else keeps autocast off."""

    def __init__(self, *, is_allowed: bool) -> None:
        self.rounding = 0.0
        self._is_allowed = is_allowed
        # Entering `torch.autocast` calls the first and then the second, and so does leaving it.
        Patch(torch, "set_autocast_enabled", self._switching).apply()
        Patch(torch, "set_autocast_dtype", self._noting).apply()

    def _switching(self, switch: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(switch)
        def wrapper(*args: Any) -> None:
            *device, is_on = args
            switch(*device, is_on and self._is_allowed)

        return wrapper

    def _noting(self, choose: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(choose)
        def wrapper(device_type: str, dtype: torch.dtype) -> None:
            choose(device_type, dtype)
            if torch.is_autocast_enabled(device_type) and torch.is_grad_enabled():
                self.rounding = max(self.rounding, _ROUNDING.get(dtype, 0.0))

        return wrapper


def stored_rounding(weights: Iterable[Tensor], models: Iterable[nn.Module]) -> float:
    """Give the rounding error of the coarsest of `weights`. On CUDA, float32 may be computed as TF32."""
    rounding = FLOAT32_ROUNDING
    is_on_cuda = False
    for weight in weights:
        rounding = max(rounding, _ROUNDING.get(weight.dtype, 0.0))
        is_on_cuda = is_on_cuda or weight.is_cuda
    if is_on_cuda and _uses_tf32(models):
        return max(rounding, _TF32_ROUNDING)
    return rounding


def _uses_tf32(models: Iterable[nn.Module]) -> bool:
    cudnns = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.RNNBase)
    has_cudnn = any(isinstance(module, cudnns) for model in models for module in model.modules())
    try:
        return bool(torch.backends.cuda.matmul.allow_tf32 or (has_cudnn and torch.backends.cudnn.allow_tf32))
    except RuntimeError:  # torch refuses to say once the script has used its newer switches, which are for TF32
        return True
