"""What the reader and the writer of a core agree on. `docs/formats.md` lists its keys."""

import pathlib
from typing import Any

from torch import Tensor

from sapwood import _torch
from sapwood._loop.training import Training
from sapwood._state import checksums

KIND = "core"
VERSION = 1

DEFAULTS: dict[str, Any] = {"frozen": {}, "forward_inputs": {}, "models": [], "history": ""}
"""The keys that older cores lack."""


def stateful_objects(training: Training) -> dict[str, Any]:
    """All that has a state, by the names that it has in a core."""
    objects: dict[str, Any] = {f"model {index}": model for index, model in enumerate(training.models)}
    objects |= {f"optimizer {index}": optimizer for index, optimizer in enumerate(training.optimizers)}
    objects |= {"scaler": training.scaler} if training.scaler else {}
    return objects | {f"state {name}": value for name, value in training.state.items()}


def checksum(tensor: Tensor) -> str:
    """What stands for a frozen weight."""
    return checksums.of_tensor(tensor.full_tensor() if _torch.is_sharded(tensor) else tensor)  # type: ignore[attr-defined]


def stand_in(name: str) -> str:
    """What a core holds in the place of a value that it cannot store."""
    return f"<not stored: {name}>"


def location(path: str) -> pathlib.Path | str:
    return path if "://" in path else pathlib.Path(path)
