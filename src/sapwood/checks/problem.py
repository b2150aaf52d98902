"""What a check finds, and the report that holds it."""

import linecache
import os
import textwrap
from dataclasses import dataclass, field

from sapwood._text import counted, printable


@dataclass(frozen=True)
class Problem:
    """One bug. `name` is the parameter or module that it concerns, if any. `message` is the evidence from the run."""

    kind: str
    name: str | None
    file: str | None
    line: int | None
    message: str
    fix: str

    def __str__(self) -> str:
        lines = [f"{self.kind}: {printable(self.name)}" if self.name else self.kind]
        if self.file and self.line:
            source = linecache.getline(self.file, self.line).strip()
            lines.append(printable(f"  at    {self.file.removeprefix(os.getcwd() + os.sep)}:{self.line}   {source}"))
        return "\n".join([*lines, _paragraph("  seen  ", self.message), _paragraph("  fix   ", self.fix)])


@dataclass
class Report:
    """Filled in when the block ends. `checked` lists kinds, and `not_checked` gives each other kind's reason."""

    problems: list[Problem] = field(default_factory=list)
    updates: int = 0
    checked: list[str] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        found = counted(len(self.problems), "problem") if self.problems else "no problems"
        seen = f"in {counted(self.updates, 'update')}" if self.updates else "found, but no weights were updated"
        parts = [f"sapwood check: {found} {seen}.", *map(str, self.problems)]
        kinds = [_paragraph("checked      ", ", ".join(self.checked))] if self.checked else []
        for reason in dict.fromkeys(self.not_checked.values()):
            alike = ", ".join(kind for kind, why in self.not_checked.items() if why == reason)
            kinds.append(_paragraph("not checked  ", f"{alike}: {reason}"))
        return "\n\n".join([*parts, "\n".join(kinds)])


def _paragraph(label: str, text: str) -> str:
    indent = " " * len(label)
    return textwrap.fill(printable(text), 110, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False)
