"""The one rule for an Inf that is there on purpose: a mask, as on attention scores, or a bound, as for `clamp`.

Each function is given a value and the non-finite kinds `found` in it, and says whether they are harmless. A NaN is
so only in a buffer that waits to be filled. "Earlier" is a time when the model was taken to be sound: the start of a
step, or of a run.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood._finite.exact import NonFiniteKinds
from sapwood._tensors import computable, dense_values

_STATISTICS = ("running_mean", "running_var")


class Earlier(NamedTuple):
    """What is remembered of a tensor. The default stands for one that did not exist yet."""

    kinds: NonFiniteKinds = NonFiniteKinds()
    shape: torch.Size | None = None


def is_running_statistic(name: str) -> bool:
    """Tell whether the buffer of this dotted name is one that a norm layer averages over the steps."""
    return name.rpartition(".")[2] in _STATISTICS


def fits_parameter(found: NonFiniteKinds, was_masked: bool) -> bool:
    """A parameter may go on holding -Inf, as a CRF does for its forbidden moves. Training never brings one."""
    return found.could_be_mask and was_masked


def fits_buffer(name: str, buffer: Tensor, found: NonFiniteKinds, earlier: Earlier) -> bool:
    """A buffer may keep a NaN, or an Inf of a sign that it had, or become a mask. Running statistics may not."""
    if is_running_statistic(name):
        return False
    if found.nan:  # as in a queue that has not filled yet, or in memory from `torch.empty`
        return earlier.kinds.nan
    is_new = (found.posinf and not earlier.kinds.posinf) or (found.neginf and not earlier.kinds.neginf)
    return not is_new or (found.could_be_mask and _is_new_mask(buffer, earlier.shape))


def fits_result(result: Tensor, found: NonFiniteKinds) -> bool:
    """A result may be masked logits: -Inf among other values."""
    return found.could_be_mask and _has_others(result)


def fits_numpy_result(result: Any) -> bool:
    """`fits_result` for an array or a number."""
    return bool(np.sum(~np.isfinite(result)) == np.sum(result == -np.inf) < np.size(result))


def _has_others(tensor: Tensor) -> bool:
    values = dense_values(tensor.detach())
    return values is not None and not values.is_complex() and bool(computable(values).amax() > -math.inf)


def _is_new_mask(buffer: Tensor, earlier_shape: torch.Size | None) -> bool:
    """Whether a buffer's first -Inf looks built: the buffer is new or resized, or a matrix, or otherwise zeros."""
    values = dense_values(buffer.detach())
    if values is None or values.numel() == 1 or values.is_complex():
        return False
    shaped = values.dim() > 1 or not computable(values).nan_to_num(neginf=0).any()
    return earlier_shape != buffer.shape or (shaped and _has_others(buffer))
