"""Run two training scripts that should agree, and say where they first part."""

import argparse
import dataclasses
import itertools
import json
import os
import sys
import tempfile
import time
from typing import TYPE_CHECKING

from sapwood._text import counted, printable
from sapwood.cli import script, shadows

if TYPE_CHECKING:
    from sapwood.diff.command import Command
    from sapwood.diff.plan import Plan
    from sapwood.diff.runs import Run

_DIFFERENT, _TROUBLE = 1, 2
"""The exit statuses, which are those of `diff` and `cmp`."""

_WARNING = """\
sapwood diff: each command will run several times, for up to {updates}, and may write its usual files each time.
Some runs have noise added to their weights, so do not keep a checkpoint that they write.
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps", metavar="N", type=script.count_of_steps, default=20, help="how many updates to compare (default: 20)"
    )
    parser.add_argument("--json", action="store_true", help="also print the verdict as JSON, on stdout")
    parser.add_argument("a", metavar="A", help='a command in quotes, such as "train.py --lr 0.1"')
    parser.add_argument("b", metavar="B", nargs="?", help="the command to compare it with (default: A again)")


def take_the_rest(args: argparse.Namespace, words: list[str]) -> bool:
    """Take a second command that follows a flag, which argparse leaves over. Return False for any other words."""
    if args.b is not None or len(words) > 1 or (words[0].startswith("-") and " " not in words[0]):
        return False
    args.b = words[0]
    return True


def run(args: argparse.Namespace) -> int:
    with shadows.without_working_directory():
        return _compare(args)


def _compare(args: argparse.Namespace) -> int:
    from sapwood.diff import inquiry
    from sapwood.diff.command import Command, DiffError

    try:
        a = Command.parse(args.a)
        b = a if args.b is None else Command.parse(args.b)
        _say(_WARNING.format(updates=counted(args.steps, "update")))
        with tempfile.TemporaryDirectory(prefix="sapwood-diff-", ignore_cleanup_errors=True) as folder:
            verdict = inquiry.compare(a, b, args.steps, _Runner(folder))
    except (DiffError, OSError) as error:
        output = getattr(error, "output", [])
        _say("\n".join([f"\nsapwood diff: {printable(str(error))}", *(f"  {printable(line)}" for line in output), ""]))
        if args.json:
            print(json.dumps({"verdict": None, "error": str(error)}))
        return _TROUBLE
    _say(f"\n{verdict}\n")
    if args.json:
        print(json.dumps(verdict.as_json()))
    return _DIFFERENT if verdict.verdict == "differ" else 0


class _Runner:
    """Makes each run in a folder of its own, and shows a line for it. On a terminal that line counts the steps."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._numbers = itertools.count(1)

    def __call__(self, command: "Command", plan: "Plan", purpose: str) -> "Run":
        from sapwood.diff import runs

        number = next(self._numbers)
        plan = dataclasses.replace(plan, folder=os.path.join(self._folder, str(number)))
        os.mkdir(plan.folder)
        line = f"sapwood diff: run {number} ({purpose}{', autocast off' if plan.without_autocast else ''})"
        is_terminal = sys.stderr.isatty()

        def show_steps(steps: int) -> None:
            if is_terminal:
                _say(f"\r{line}: {steps} of {plan.steps}")

        _say(line)
        start = time.monotonic()
        run = runs.Run(plan, runs.launch(command, plan, show_steps))
        ending = f": {counted(run.length, 'update')} in {time.monotonic() - start:.0f} s"
        _say(f"\r{line}{ending}\x1b[K\n" if is_terminal else f"{ending}\n")
        return run


def _say(text: str) -> None:
    sys.stderr.write(text)
    sys.stderr.flush()
