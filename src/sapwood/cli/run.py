"""Run a training script under the guard, with no edit to it."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import Any

from sapwood.cli import script

_FLAGS: dict[str, dict[str, Any]] = {
    "strict": {"action": "store_true", "help": "stop at any NaN or Inf, also at one that the run would survive"},
    "on_fault": {
        "choices": ["raise", "skip", "drop", "warn"],
        "help": "skip: leave a bad step out and go on; warn: explain it, and change nothing (default: raise)",
    },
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
        parser.add_argument(_flag(name), default=None, **settings)
    script.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    given = {name: value for name in _FLAGS if (value := getattr(args, name)) is not None}
    flags = [_flag(name) if value is True else f"{_flag(name)}={value}" for name, value in given.items()]
    options: dict[str, Any] = {"core_weights": "trainable"} | {
        name: None if v == "none" else v for name, v in given.items()
    }
    process, rank = os.getpid(), int(os.environ.get("RANK", "0"))

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        from sapwood.cli import children, summary
        from sapwood.watching import watch

        def sum_up() -> None:
            if os.getpid() == process and (watched.loop.updates or not spawned):  # else its children have spoken
                summary.sum_up(watched, rank, has_raised)

        watched = watch(**options)
        spawned: list[object] = []
        has_raised = False
        after_the_traceback.callback(sum_up)
        try:
            with children.watched(options, flags, spawned), watched:
                yield
        except Exception:
            has_raised = True
            raise

    with contextlib.ExitStack() as after_the_traceback:
        return script.run(args, block())


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
