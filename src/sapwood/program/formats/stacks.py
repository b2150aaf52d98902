"""Where an operator came from, read from the text that exporters leave beside it."""

import re

_FRAME = re.compile(r'^ *File "([^"\n]+)", line (\d{1,9})', re.MULTILINE)
_FRAMEWORK = re.compile(
    r"(^|[/\\])((site|dist)-packages[/\\](torch|paddle|decorator)|python[/\\]paddle)[/\\.]|^<|^torch/"
)


def source_line(traceback: object) -> tuple[str | None, int | None]:
    """The innermost frame of a printed Python stack, whole or as a list of lines, that lies outside the framework.

    >>> source_line('File "net.py", line 7, in forward\\n File "/lib/site-packages/torch/nn.py", line 9, in relu')
    ('net.py', 7)
    """
    text = "\n".join(map(str, traceback)) if isinstance(traceback, list) else str(traceback)
    for file, line in reversed(_FRAME.findall(text)):
        if not _FRAMEWORK.search(file):
            return file, int(line)
    return None, None


def scope_module(scope: object) -> str | None:
    """A scope with slashes as a module's dotted name.

    >>> scope_module("/Sequential/Linear_1/"), scope_module("/")
    ('Sequential.Linear_1', None)
    """
    return scope.strip("/").replace("/", ".") or None if isinstance(scope, str) else None
