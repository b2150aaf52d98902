"""What a guard can be told, checked."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from sapwood._files import PathLike

OnFault = Literal["raise", "skip", "drop"]
OnSpike = Literal["warn", "skip"] | None
CoreWeights = Literal["all", "trainable"]


@dataclass(frozen=True)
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
    on_spike: OnSpike = "warn"
    rollback: int | None = None

    def __post_init__(self) -> None:
        if self.on_fault not in ("raise", "skip", "drop"):
            raise ValueError(f"on_fault: expected 'raise' or 'skip', found {self.on_fault!r}; 'drop' is a kind of skip")
        if self.on_spike not in ("warn", "skip", None):
            raise ValueError(f"on_spike: expected 'warn', 'skip' or None, found {self.on_spike!r}")
        if self.rollback is not None and (type(self.rollback) is bool or not hasattr(self.rollback, "__index__")):
            raise TypeError(f"rollback: expected a number of updates, such as 100, or None, found {self.rollback!r}")
        if self.rollback is not None and self.rollback < 1:
            raise ValueError(f"rollback: expected 1 or more, found {self.rollback}; to keep no copies, pass None")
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
