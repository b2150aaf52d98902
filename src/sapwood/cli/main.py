"""Parses the command line, and turns a mistake into one line on stderr."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from sapwood._text import printable
from sapwood._version import __version__
from sapwood.cli import check, demo, draw, replay, run, show

_COMMANDS = {"run": run, "check": check, "demo": demo, "show": show, "draw": draw, "replay": replay}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {_one_line(message)} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="sapwood", description="Shows what is inside a PyTorch training run.")
    parser.add_argument("--version", action="version", version=f"sapwood {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.configure(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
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
        named = isinstance(error, OSError) and error.filename and error.strerror
        message = f"{error.filename}: {error.strerror}" if named else str(error)  # type: ignore[union-attr]
        print(f"sapwood {args.command}: {_one_line(message)}", file=sys.stderr)
        return 1


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))
