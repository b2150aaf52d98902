"""The answer of `sapwood diff`, as text for people and as JSON for programs."""

import linecache
import os
from dataclasses import dataclass, field
from typing import Any, Literal

from sapwood._credentials import masked
from sapwood._text import printable
from sapwood.diff.compare.distance import UNRELATED
from sapwood.diff.records import Place

Kind = Literal["weights", "batch", "random", "setting", "forward", "backward", "update"]

_WHERE: dict[Kind, str] = {
    "weights": "in the weights that they start from",
    "batch": "in the batch",
    "random": "in the random state",
    "setting": "in a setting",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "update": "in the update",
}


@dataclass
class Verdict:
    """Steps have the numbers of the run that began earlier."""

    verdict: Literal["same", "rounding", "differ"]
    headline: str
    step: int | None = None
    """The step in which the runs part."""
    kind: Kind | None = None
    name: str | None = None
    """The module, parameter or setting."""
    places: list[Place] = field(default_factory=list)
    """The lines to look at, the likeliest first."""
    holds_to: int | None = None
    """The last step in which the runs were seen to agree."""
    size: float | None = None
    limit: float | None = None
    """What rounding explains: where the runs part, or else at most in the steps that agree."""
    sections: list[tuple[str, list[str]]] = field(default_factory=list)

    def add(self, label: str, *lines: str) -> None:
        if lines:
            self.sections.append((label, list(lines)))

    def add_size(self, distance: float, limit: float, tensor: str) -> None:
        self.size, self.limit = distance, limit
        size = f"{UNRELATED} or more" if distance >= UNRELATED else f"about {amount(distance)}"
        self.add("size", f"{size}, relative to {tensor}; rounding explains up to {amount(limit)}")

    def part_in(self, kind: Kind) -> None:
        self.kind, self.headline = kind, f"the runs part in step {self.step}, {_WHERE[kind]}."

    def __str__(self) -> str:
        lines = [f"sapwood diff: {printable(self.headline)}", ""]
        for label, texts in self.sections:
            lines += [f"  {'' if index else label:9}{printable(text)}" for index, text in enumerate(texts)]
        return "\n".join(lines).rstrip()

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "step": self.step,
            "kind": self.kind,
            "name": self.name,
            "places": [f"{place.file}:{place.line}" for place in dict.fromkeys(self.places)],
            "holds_to": self.holds_to,
            "size": self.size,
            "limit": self.limit,
            "report": str(self),
        }


def source_of(place: Place) -> str:
    return linecache.getline(place.file, place.line).strip()


def quoted(place: Place) -> str:
    """Give a line as `model.py:41   q = rotate(q)`. Reports go into CI logs, so credentials are masked."""
    return f"{os.path.basename(place.file)}:{place.line}   {masked(source_of(place))}".rstrip()


def amount(number: float) -> str:
    """Write a distance or a limit, which is good to about one digit.

    >>> amount(0.312), amount(0.00000412), amount(0.0098)
    ('0.31', '4e-6', '1e-2')
    """
    if number >= 0.01:
        return f"{number:.2g}"
    return f"{number:.0e}".replace("e-0", "e-")


def steps_text(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"
