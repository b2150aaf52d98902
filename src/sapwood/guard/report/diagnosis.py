"""What an explainer says of a mistake in the code, and the words for the tensors and calls that it is about."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sapwood._observe.sites import Site
from sapwood.guard.finding import Finding
from sapwood.guard.report.places import quote
from sapwood.program.render.listing import file_and_line

_MOST_LINES = 4
"""A reader looks at no more, and a list of every line would be right only by chance."""


@dataclass(frozen=True)
class Diagnosis:
    origin: str
    """What is most likely the mistake."""
    site: Site | None
    """Its line."""
    because: str
    seen: Sequence[tuple[str, Site | None]] = ()
    """The evidence, the most telling first. Each fact may have a line, which is quoted below it."""
    fix: str | None = None
    leaf: str | None = None
    samples: Sequence[str] = ()
    indices: list[int] | None = None

    def added_to(self, finding: Finding, *, is_reproduced: bool) -> Finding:
        site = self.site or Site("forward", "")
        return dataclasses.replace(
            finding,
            reproduced=is_reproduced,
            op=site.op or None,
            file=site.file,
            line=site.line,
            module=site.module,
            leaf=self.leaf,
            origin=self.origin,
            source=quote(*site.place),
            because=self.because,
            then=None,
            seen=self._evidence(site),
            samples=tuple(self.samples),
            indices=self.indices,
            fix=self.fix,
        )

    def _evidence(self, first: Site) -> tuple[str, ...]:
        """Write each fact with its line. A line that has been quoted is only referred to."""
        texts: list[str] = []
        quoted = {first.place} if first.file else set()
        for text, site in self.seen:
            if site is None or site.file is None:
                texts.append(text)
            elif site.place in quoted:
                texts.append(f"{text} ({file_and_line(*site.place)})")
            elif len(quoted) < _MOST_LINES:
                quoted.add(site.place)
                texts += [text, *(f"  {line}" for line in quote(*site.place))]
            else:
                texts.append(text)
        return tuple(texts)


def call_at(site: Site) -> str:
    """Name a call with its module.

    >>> call_at(Site("forward", "linear", module="head.1")), call_at(Site("forward", "cat"))
    ('linear, in module head.1', 'cat')
    """
    if site.module is None:
        return site.op
    return f"{site.op}, in module {site.path}" if site.path else f"{site.op}, in the model's own forward"


def as_subject(site: Site) -> str:
    """Name a call with its module, to begin a sentence.

    >>> as_subject(Site("forward", "linear", module="head.1")), as_subject(Site("forward", "cat", module=""))
    ('linear in head.1', 'cat')
    """
    return f"{site.op} in {site.path}" if site.path else site.op


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def size_in_bytes(count: float) -> str:
    """Write an amount of memory, in the units of torch's own messages.

    >>> size_in_bytes(12), size_in_bytes(1536), size_in_bytes(3 << 30)
    ('12 bytes', '1.5 KiB', '3.0 GiB')
    """
    if count < 1024:
        return f"{count:.0f} bytes"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB"):  # noqa: B007
        count /= 1024
        if count < 1024:
            break
    return f"{count:,.1f} {unit}"
