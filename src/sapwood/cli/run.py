"""Run a training script under the guard, with no edit to it."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from sapwood._text import counted
from sapwood.cli import script

if TYPE_CHECKING:
    from sapwood.guard import Finding
    from sapwood.integrations.watch import Watch

_FLAGS: dict[str, dict[str, Any]] = {
    "on_fault": {"choices": ["raise", "skip", "drop"], "help": "skip: leave a bad step out and go on (default: raise)"},
    "max_skips": {"type": int, "metavar": "N", "help": "more faults than this in a row stop the run (default: 10)"},
    "on_spike": {"choices": ["warn", "skip", "none"], "help": "what a spike of loss or gradient does (default: warn)"},
    "rollback": {"type": int, "metavar": "N", "help": "keep a state from N to 2N updates ago, and go back to it"},
    "snapshot": {"action": "store_true", "help": "copy the weights at each step, to undo a fault of the optimizer's"},
    "every_op": {"action": "store_true", "help": "trace every live operator, for a fault that does not come twice"},
    "dump_errors": {"action": "store_true", "help": "write a core for an unexplained exception too"},
    "core_dir": {"metavar": "DIR", "help": "where cores go, or 'none' (default: cores)"},
    "core_weights": {"choices": ["trainable", "all"], "help": "which weights a core holds (default: trainable)"},
    "keep": {"type": int, "metavar": "N", "help": "how many of the newest cores stay (default: 3)"},
}


def configure(parser: argparse.ArgumentParser) -> None:
    for name, settings in _FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", default=None, **settings)
    script.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    given = {name: value for name in _FLAGS if (value := getattr(args, name)) is not None}
    options = {"core_weights": "trainable"} | {
        name: None if value == "none" else value for name, value in given.items()
    }
    watches: list[Watch] = []
    process = os.getpid()

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        from sapwood.integrations.watch import watch

        watches.append(watch(**options))
        with watches[0]:
            yield

    status = script.run(args, block())
    with contextlib.suppress(ValueError, OSError):  # the script may have closed either stream
        sys.stdout.flush()
        for each in watches if os.getpid() == process else ():
            _sum_up(each, int(os.environ.get("RANK", "0")))
    return status


def _sum_up(watch: "Watch", rank: int) -> None:
    findings = watch.guard.findings
    for finding in findings:
        if finding.core_path is not None and finding.rank == rank and (page := _page(finding)):
            print(f"sapwood: {page}", file=sys.stderr)
    if rank == 0 or any(finding.rank == rank for finding in findings):
        print(f"sapwood: {_summary(watch)}", file=sys.stderr)


def _summary(watch: "Watch") -> str:
    guard, loop = watch.guard, watch.loop
    own = f"the script's own guard watched {counted(watch.own_steps, 'step')}" * bool(watch.own_steps)
    if not (loop.updates or loop.backward_passes or guard.findings or loop.gave_up):
        return f"{own or 'saw no training: the main thread made no backward pass and no update'}."
    steps = {"fault": [each.step for each in guard.findings], "spike": [each.step for each in guard.spikes]}
    found = [
        f"{counted(len(at), noun)} ({'the last ' * (len(at) > 1)}at step {at[-1]})" for noun, at in steps.items() if at
    ]
    parts = [f"watched {counted(loop.updates, 'update')}", f"found {' and '.join(found) or 'no fault'}", own]
    return "; ".join(filter(None, [*parts, loop.gave_up and f"then stopped watching: {loop.gave_up}"])) + "."


def _page(finding: "Finding") -> str | None:
    from sapwood import _files
    from sapwood.guard import Core, page

    path = os.fspath(finding.core_path or "")
    fs, name = _files.resolve(path)
    try:
        if not fs.exists(name):  # newer ones have taken its place
            return None
        page.draw(Core.load(path), f"{path}.html")
    except (ImportError, OSError, ValueError) as error:
        return f"no page was drawn for {path}: {error}"
    return f"open {path}.html to see step {finding.step} on its graph."
