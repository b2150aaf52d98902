"""Run a training script unchanged, and explain its NaNs, errors, loss spikes and hangs."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import Any

from sapwood.cli import script, settings


def seconds(text: str) -> float | str:
    """Read the value of `--hang-after`. Argparse puts this function's name in its error."""
    if text in ("auto", "none"):
        return text
    if not 0 < float(text) < float("inf"):
        raise ValueError(text)
    return float(text)


_FLAGS: dict[str, dict[str, Any]] = {
    "strict": {"action": "store_true", "help": "stop at any NaN or Inf, even one that the script would handle"},
    "on_fault": {
        "choices": ["raise", "skip", "drop", "warn"],
        "help": "skip or drop: skip a bad step and continue; warn: explain it and change nothing (default: raise)",
    },
    "max_skips": {"type": int, "metavar": "N", "help": "stop after more than N faults in a row (default: 10)"},
    "on_spike": {"choices": ["warn", "skip", "none"], "help": "what to do on a loss or gradient spike (default: warn)"},
    "rollback": {"type": int, "metavar": "N", "help": "on divergence, restore the weights from N to 2N updates ago"},
    "snapshot": {
        "action": "store_true",
        "help": "copy the weights at each step, to undo a NaN that the optimizer makes",
    },
    "every_op": {"action": "store_true", "help": "trace every operator live, for a fault that does not reproduce"},
    "dump_errors": {"action": "store_true", "help": "also write a core for an unexplained exception"},
    "core_dir": {"metavar": "DIR", "help": "folder for cores (crash dumps), or 'none' (default: cores)"},
    "core_weights": {"choices": ["trainable", "all"], "help": "which weights a core holds (default: trainable)"},
    "keep": {"type": int, "metavar": "N", "help": "how many of the newest cores to keep (default: 3)"},
    "hang_after": {
        "type": seconds,
        "metavar": "SECONDS",
        "help": "report a hang after this long with no progress; 'auto' adapts, 'none' turns it off (default: auto)",
    },
    "report_to": {"choices": ["tensorboard", "wandb", "none"], "help": "also log findings, spikes and hangs there"},
    "pdb": {"action": "store_true", "help": "open the debugger at a fault, or at any other uncaught exception"},
}


def configure(parser: argparse.ArgumentParser) -> None:
    for name, keywords in _FLAGS.items():
        parser.add_argument(_flag(name), default=None, **keywords)
    script.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    given = settings.read(_FLAGS) | {name: value for name in _FLAGS if (value := getattr(args, name)) is not None}
    given = {name: value for name, value in given.items() if value is not False}
    flags = [_flag(name) if value is True else f"{_flag(name)}={value}" for name, value in given.items()]
    options: dict[str, Any] = {"core_weights": "trainable"}
    for name, value in given.items():
        options[name] = None if value == "none" else value
    debugs = options.pop("pdb", False)
    rank = int(os.environ.get("RANK", "0"))

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        from sapwood.cli import children
        from sapwood.cli.process import WatchedProcess

        process = WatchedProcess(options, rank)
        after_the_traceback.callback(process.sum_up)
        try:
            with children.watched(options, flags, process.delegate), process.running():
                yield
        except Exception as error:
            if debugs and not process.has_delegated:
                after_the_traceback.callback(_debug, error)
            raise

    with contextlib.ExitStack() as after_the_traceback:
        return script.run(args, block())


def _debug(error: Exception) -> None:
    """Open the debugger at the script's innermost line of the traceback."""
    import pdb

    from sapwood import _messages
    from sapwood._observe.sites import is_users

    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        _messages.say("--pdb opens no debugger in a job of several ranks, which share one terminal")
        return
    entry, innermost = error.__traceback__, None
    while entry is not None:
        if is_users(entry.tb_frame.f_code):
            innermost = entry
        entry = entry.tb_next
    if innermost is not None:
        innermost.tb_next = None
        pdb.post_mortem(error.__traceback__)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
