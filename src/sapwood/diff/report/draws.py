"""Says which line has put two runs' random states out of step."""

import difflib

from sapwood.diff.compare.limits import Side
from sapwood.diff.records import Draw, Trace
from sapwood.diff.report.verdict import Verdict, quoted, source_of


def add_extra_draws(verdict: Verdict, traces: dict[Side, Trace], step: int) -> None:
    """Show the first use of torch's global generator that only one side makes in `step`. Later draws then differ."""
    ours, theirs = traces["a"].draws, traces["b"].draws
    for spelled in (_spelled_with_line, _spelled):
        matcher = difflib.SequenceMatcher(None, list(map(spelled, ours)), list(map(spelled, theirs)), autojunk=False)
        changes = [change for change in matcher.get_opcodes() if change[0] in ("insert", "delete")]
        if changes and list(map(_spelled, ours)) != list(map(_spelled, theirs)):
            tag, at_a, _, at_b, _ = changes[0]
            side, draw = ("b", theirs[at_b]) if tag == "insert" else ("a", ours[at_a])
            if draw.place is not None:
                heading = f"before the update of step {step}, only {side} draws from torch's global generator here"
                verdict.add("draws", heading, f"{side}  {quoted(draw.place)}")
                verdict.places.insert(0, draw.place)
            return


def _spelled(draw: Draw) -> tuple[object, ...]:
    return draw.operator, draw.count


def _spelled_with_line(draw: Draw) -> tuple[object, ...]:
    return draw.operator, draw.count, draw.place and source_of(draw.place)
