"""Reads one of the two command lines."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
_SHELL_WORDS = {"&&", "||", "|", ";", "&", ">", ">>", "<", "2>&1"}


class DiffError(Exception):
    """The two runs could not be compared. The message says why, and `output` is the end of what a script printed."""

    def __init__(self, message: str, output: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.output = output


@dataclass(frozen=True)
class Command:
    """`[cd FOLDER &&] [NAME=VALUE ...] WORDS`, where the words are a script, `-m MODULE`, or a program.

    >>> command = Command.parse("cd / && SEED=1 -m trainer --name 'a b'")
    >>> command.folder, command.variables, command.words[1:]
    ('/', {'SEED': '1'}, ['-m', 'trainer', '--name', 'a b'])
    """

    text: str
    words: list[str]
    folder: str
    variables: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> "Command":
        try:
            words = [os.path.expanduser(word) for word in shlex.split(text, posix=os.name != "nt")]
        except ValueError as error:
            raise DiffError(f"cannot read the command {text!r}: {str(error).lower()}") from None
        folder = os.getcwd()
        if words[:1] == ["cd"] and words[2:3] == ["&&"]:
            folder, words = os.path.abspath(words[1]), words[3:]
            if not os.path.isdir(folder):
                raise DiffError(f"cannot run {text!r}: there is no folder {folder}")
        variables = {}
        while words and _ASSIGNMENT.fullmatch(words[0]):
            name, _, value = words.pop(0).partition("=")
            variables[name] = value
        if not words:
            raise DiffError(f'expected a command such as "train.py --lr 0.1", found {text!r}')
        if operator := next((word for word in words if word in _SHELL_WORDS), None):
            raise DiffError(f"cannot run {text!r}: there is no shell to read {operator}; put it into a shell script")
        return cls(text, _with_program(words, folder, variables, text), folder, variables)

    def is_same_as(self, other: "Command") -> bool:
        return (self.words, self.folder, self.variables) == (other.words, other.folder, other.variables)


def _with_program(words: list[str], folder: str, variables: dict[str, str], text: str) -> list[str]:
    """Put this Python before a script or a module. Anything else, such as `torchrun`, is a program by itself."""
    first = words[0]
    if first == "-m":
        return [sys.executable, *words]
    path = os.path.join(folder, first)
    if not first.endswith(".py"):
        beside_python = os.path.dirname(sys.executable)
        search = os.pathsep.join([variables.get("PATH", os.environ.get("PATH", "")), beside_python])
        if program := shutil.which(path if os.path.dirname(first) else first, path=search):
            return [program, *words[1:]]
    if not os.path.exists(path):
        raise DiffError(f"cannot run {text!r}: there is no script or program {first}")
    return [sys.executable, *words]
