"""Parses the command line, and turns a mistake into one line on stderr."""

import io
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from sapwood._text import printable
from sapwood._version import __version__
from sapwood.cli import shadows

with shadows.without_working_directory():
    import argparse

    from sapwood.cli import check, demo, diff, draw, replay, run, script, show

_COMMANDS = {"run": run, "check": check, "diff": diff, "demo": demo, "show": show, "draw": draw, "replay": replay}

_LOCAL_RANK = re.compile(r"--local[-_]rank=\d+")
"""`deepspeed --module` and `torch.distributed.launch -m` put this before all else, and mean it for the script."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {_one_line(message)} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return its exit status."""
    with shadows.without_working_directory():  # argparse imports more as it goes
        args = _parse(list(sys.argv[1:] if argv is None else argv))
    own_process = "script" not in args  # a script finds its streams, and Ctrl-C, as Python has them
    if own_process and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal's encoding lacks
    try:
        status: int = _COMMANDS[args.command].run(args)
        if own_process:
            sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `sapwood show model.onnx | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        if own_process:
            return 130
        raise
    except (OSError, ValueError, ImportError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename and error.strerror:
            message = f"{error.filename}: {error.strerror}"
        print(f"sapwood {args.command}: {_one_line(message)}", file=sys.stderr)
        return 1
    except script.ForTheDebugger as carrier:
        uncaught: BaseException = carrier.args[0]
    raise uncaught


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="sapwood", description="Find out why a PyTorch training run fails, hangs or does not learn.")
    parser.add_argument("--version", action="version", version=f"sapwood {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.configure(commands.add_parser(name, help=summary, description=summary))
    if words[:1] == ["diff"]:
        args, rest = parser.parse_known_args(words)
        if rest and not diff.take_the_rest(args, rest):
            parser.error(f"diff takes one or two commands, and found {' '.join(rest)} besides; put each in quotes")
        return args
    if not words or not _LOCAL_RANK.fullmatch(words[0]):
        return parser.parse_args(words)
    args = parser.parse_args(words[1:])
    if "script" not in args:
        parser.error(f"unrecognized arguments: {words[0]}")
    script.pass_on(args, words[:1])
    return args


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))
