"""Where one rank is, as plain data that can go through the store."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from sapwood import _ranks, _signals, _stacks, _torch
from sapwood._stacks import StackEntry
from sapwood.watching.stalls.progress import Activity

POINT_TO_POINT = ("send", "recv")
"""Gloo does not record these, and only two ranks take part in each."""

_MOST_SHAPES = 4
"""A coalesced collective may have thousands of tensors."""


@dataclass(frozen=True)
class Whereabouts:
    rank: int
    lines: tuple[str, ...] = ()
    """The user's, the innermost first."""
    collective: str | None = None
    """The oldest one that this rank has begun and not finished."""
    group: str | None = None
    number: int | None = None
    """Which of its group's collectives that is. This, `group` and `shapes` come from the flight recorder."""
    shapes: str | None = None
    begun_at: tuple[str, ...] = ()
    """The lines that began it."""
    begun: int | None = None
    """How many collectives this rank has begun on the default group."""
    in_backward: bool = False
    in_loader: bool = False
    loading: tuple[str, ...] = ()
    """What the loader or its workers are doing."""
    chore: str | None = None
    backward_passes: int = 0
    loader_line: str | None = None
    drawn: int = 0
    batches: int | None = None
    """How many the training loader has in this pass, if that is known."""
    is_loader_spent: bool = False
    left: float = 0.0
    """Seconds until it counts as stalled. Above 0, it is only slow."""
    ended: str | None = None
    """How it has left the watch, if it has: "ended", or such as "raised KeyError"."""
    has_lost_contact: bool = False
    """Whether it has ended with an error that only tells of another rank."""

    def to_line(self) -> str:
        """Give a line of JSON, without the fields that have their defaults."""
        given = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if getattr(self, f.name) != f.default}
        return json.dumps(given, separators=(",", ":")) + "\n"

    @classmethod
    def from_line(cls, line: str) -> "Whereabouts":
        fields: dict[str, Any] = json.loads(line)
        for name, value in fields.items():
            if isinstance(value, list):
                fields[name] = tuple(value)
        return cls(**fields)


def of_this_rank(stack: list[StackEntry], progress: Activity, **known: Any) -> Whereabouts:
    """Collect what a stack, the loop's counts and the flight recorder say. `known` are further fields."""
    fields: dict[str, Any] = {
        "rank": _ranks.rank(),
        "lines": _stacks.users_lines(stack),
        "collective": _stacks.collective_in(stack),
        "in_backward": _stacks.is_in_backward(stack),
        "in_loader": _stacks.is_in_loader(stack),
        "chore": _stacks.chore_in(stack),
        "backward_passes": progress.backward_passes,
    }
    with _signals.errors_ignored():
        fields |= _of_the_loader(progress)
    if _ranks.is_distributed():
        with _signals.errors_ignored():
            fields["begun"] = _ranks.collectives_begun()
            if fields["collective"] not in POINT_TO_POINT:
                fields |= _of_the_recorder(has_failed=known.get("has_lost_contact", False))
    return Whereabouts(**fields | known)


def _of_the_loader(progress: Activity) -> dict[str, Any]:
    latest = progress.training_pass
    if latest is None:
        return {}
    fields: dict[str, Any] = {"loader_line": latest.line, "drawn": latest.drawn, "is_loader_spent": latest.has_ended}
    if latest.has_ended:
        fields["batches"] = latest.drawn
    elif (iterator := latest.iterator()) is not None:
        with _signals.errors_ignored():  # a stream has no length
            fields["batches"] = len(iterator)
    return fields


def _of_the_recorder(*, has_failed: bool) -> dict[str, Any]:
    """Describe the oldest collective that is not done. One that has failed counts as done, and is the latest."""
    entries = _torch.recorded_collectives()
    pending = [each for each in entries if not each["retired"]]
    if has_failed and not pending:
        pending = entries[-1:]
    if not pending:
        return {}
    entry = pending[0]
    stack = [StackEntry(frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", ())]
    name = _stacks.collective_in(stack) or entry["profiling_name"].rpartition(":")[2]
    tensors = zip(entry["input_dtypes"][:_MOST_SHAPES], entry["input_sizes"], strict=False)
    return {
        "collective": name,
        "group": entry["process_group"][0],
        "number": entry["collective_seq_id"],
        "shapes": ", ".join(f"{dtype.lower()} {list(shape)}" for dtype, shape in tensors) or None,
        "begun_at": _stacks.users_lines(stack),
    }
