"""What a guard can be told, checked."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import torch

from sapwood._files import PathLike
from sapwood.guard.finding import Finding

OnFault = Literal["raise", "skip", "drop", "warn"]
OnSpike = Literal["warn", "skip"] | None
CoreWeights = Literal["all", "trainable"]


class GuardOptions(TypedDict, total=False):
    """The keywords of `Guard`, for the front ends that pass them on."""

    scaler: torch.amp.GradScaler | None
    state: Mapping[str, Any] | None
    on_fault: OnFault
    max_skips: int
    core_dir: PathLike | None
    keep: int
    snapshot: bool
    every_op: bool
    dump_errors: bool
    ignore: Iterable[str]
    core_weights: CoreWeights
    on_spike: OnSpike
    rollback: int | None
    process_group: Any
    on_finding: Callable[[Finding], object] | None


@dataclass(frozen=True, kw_only=True)
class Options:
    on_fault: OnFault
    max_skips: int
    core_dir: PathLike | None
    keep: int
    snapshot: bool
    every_op: bool
    dump_errors: bool
    ignore: Iterable[str]
    core_weights: CoreWeights
    on_spike: OnSpike
    rollback: int | None

    def __post_init__(self) -> None:
        if self.on_fault not in ("raise", "skip", "drop", "warn"):
            raise ValueError(f"on_fault: expected 'raise', 'skip', 'drop' or 'warn', found {self.on_fault!r}")
        if self.on_spike not in ("warn", "skip", None):
            raise ValueError(f"on_spike: expected 'warn', 'skip' or None, found {self.on_spike!r}")
        if self.rollback is not None and (type(self.rollback) is bool or not hasattr(self.rollback, "__index__")):
            raise TypeError(f"rollback: expected a number of updates, such as 100, or None, found {self.rollback!r}")
        if self.rollback is not None and self.rollback < 1:
            raise ValueError(f"rollback: expected 1 or more, found {self.rollback}; to keep no copies, pass None")
        if self.on_fault == "warn" and (self.rollback is not None or self.on_spike == "skip"):
            raise ValueError("on_fault='warn' changes nothing in a run, so leave out rollback and on_spike='skip'")
        if self.core_weights not in ("all", "trainable"):
            raise ValueError(f"core_weights: expected 'all' or 'trainable', found {self.core_weights!r}")
        if operator.index(self.max_skips) < 0:
            raise ValueError(f"max_skips: expected 0 or more, found {self.max_skips}")
        if operator.index(self.keep) < 1:
            raise ValueError(f"keep: expected 1 or more, found {self.keep}; to write no cores, pass core_dir=None")
        paths = (self.ignore,) if isinstance(self.ignore, str) else tuple(self.ignore)
        if not all(isinstance(path, str) for path in paths):
            raise TypeError(f"ignore: expected dotted paths such as 'metrics.*', found {self.ignore!r}")
        object.__setattr__(self, "ignore", paths)

    def stops_at_once(self, *, is_strict: bool) -> bool:
        """Tell whether bad gradients or a bad loss are acted on without a look at what the script does about them.

        Whoever asks for bad steps to be skipped or rolled back has asked for that too.
        """
        if self.on_fault == "raise":
            return is_strict or self.rollback is not None
        return self.on_fault != "warn"

    def needs_agreement(self, *, is_strict: bool) -> bool:
        """Tell whether ranks may have to act on a number that only one of them has, such as its loss."""
        return self.stops_at_once(is_strict=is_strict) or self.on_spike == "skip"
