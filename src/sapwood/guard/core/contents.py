"""What the reader and the writer of a core agree on. `docs/formats.md` lists its keys."""

import dataclasses
import pathlib
from typing import Any

from torch import Tensor

from sapwood import _torch
from sapwood._credentials import masked
from sapwood._loop.training import Training
from sapwood._state import checksums
from sapwood.guard.finding import Finding

KIND = "core"
VERSION = 1

DEFAULTS: dict[str, Any] = {"frozen": {}, "forward_inputs": {}, "models": [], "history": "", "model_devices": []}
"""The keys that older cores lack."""


def stateful_objects(training: Training) -> dict[str, Any]:
    """List all that has a state, by the names that it has in a core."""
    objects: dict[str, Any] = {f"model {index}": model for index, model in enumerate(training.models)}
    objects |= {f"optimizer {index}": optimizer for index, optimizer in enumerate(training.optimizers)}
    if training.scaler:
        objects["scaler"] = training.scaler
    return objects | {f"state {name}": value for name, value in training.state.items()}


def checksum(tensor: Tensor) -> str:
    """Compute what stands for a frozen weight."""
    if _torch.is_sharded(tensor):
        tensor = tensor.full_tensor()  # type: ignore[attr-defined]
    return checksums.of_tensor(tensor)


def stand_in(name: str) -> str:
    """Make what a core holds in the place of a value that it cannot store."""
    return f"<not stored: {name}>"


def location(path: str) -> pathlib.Path | str:
    """Give a local path as a `Path`, and a URL as it is."""
    return path if "://" in path else pathlib.Path(path)


def masked_finding(finding: Finding) -> Finding:
    """Mask the credentials in those parts of `finding` that quote source code or an exception."""
    return dataclasses.replace(
        finding,
        headline=masked(finding.headline),
        source=tuple(map(masked, finding.source)),
        because=finding.because and masked(finding.because),
        fix=finding.fix and masked(finding.fix),
        notes=tuple(map(masked, finding.notes)),
    )


def masked_lines(lines: dict[int, str]) -> dict[int, str]:
    """Mask the credentials in numbered source lines. They are read together, since one may name a value on the next."""
    numbers = sorted(lines)
    text = "\n".join(lines[number].replace("\n", " ") for number in numbers)
    return dict(zip(numbers, masked(text).split("\n"), strict=False))
