"""Seeding every global generator."""

import operator
import os
import random
from typing import SupportsIndex

import numpy as np
import torch


def set_seed(seed: SupportsIndex, *, deterministic: bool = False) -> None:
    """Seed Python, NumPy and torch on every device.

    With `deterministic`, torch and cuDNN also keep to algorithms that give the same result each time, and raise
    where there is none. Without it, those settings are left as they are.
    """
    try:
        number = operator.index(seed)
    except TypeError:
        raise TypeError(f"expected an integer seed, found {seed!r}") from None
    if not 0 <= number < 2**64:
        raise ValueError(f"expected a seed from 0 to 2**64 - 1, found {number}")
    random.seed(number)
    np.random.seed(number if number < 2**32 else divmod(number, 2**32))
    torch.manual_seed(number)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with this
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
