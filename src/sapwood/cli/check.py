"""Run the first updates of a training script, and report silent bugs."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sapwood.cli import script

if TYPE_CHECKING:
    from sapwood.checks import Report
    from sapwood.checks.meeting import Meeting


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps", type=script.count_of_steps, default=20, help="stop the script after this many updates (default: 20)"
    )
    parser.add_argument(
        "--ignore",
        metavar="KIND",
        action="append",
        default=[],
        help="ignore a kind of problem, a parameter or a module; may be repeated",
    )
    parser.add_argument(
        "--json", action="store_true", help="print the report as JSON, and the script's output on stderr"
    )
    script.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    begun: list[tuple[Report, Meeting]] = []

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        from sapwood.checks import listener, meeting, session

        ranks = meeting.Meeting("command")
        with session.checking(None, args.ignore, ranks, args.steps) as report, contextlib.suppress(listener.Enough):
            begun.append((report, ranks))
            yield

    # The script may close or replace sys.stdout, and its children write to the descriptor.
    with open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as out:
        if args.json:
            os.dup2(2, 1)
        try:
            status = script.run(args, block())
        finally:  # after Ctrl-C too
            with contextlib.suppress(ValueError, OSError):
                sys.stdout.flush()
            # Rank 0 alone prints and fails. If another failed first, torchrun would end rank 0 before it had printed.
            reports = [report for report, ranks in begun if not ranks.is_reported_by_first]
            for report in reports:
                out.write(f"{json.dumps(dataclasses.asdict(report))}\n" if args.json else f"\n{report}\n")
    return status or int(any(report.problems for report in reports))
