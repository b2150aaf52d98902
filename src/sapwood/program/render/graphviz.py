"""Running Graphviz. It runs in a process of its own, the only way to stop it when it takes too long."""

import os
import shutil
import subprocess
import sys

TIME_LIMIT = 20
"""Seconds for one layout."""

_WITH_PYGRAPHVIZ = """
import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
graph.draw(sys.stdout.buffer, format=sys.argv[1], prog="dot")
"""


class LayoutError(OSError):
    """Graphviz failed, or ran past the time limit."""


def lay_out(dot: str, format: str) -> bytes:
    """The graph as `svg`, `png` or `pdf`."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
    try:
        done = subprocess.run(
            _command(format), input=dot.encode(), capture_output=True, timeout=TIME_LIMIT, env=environment
        )
    except subprocess.TimeoutExpired:
        raise LayoutError(f"Graphviz took over {TIME_LIMIT} s; draw less, with a smaller depth or one block") from None
    if done.returncode or not done.stdout:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise LayoutError(f"Graphviz failed with status {done.returncode} ({last_words}); .dot output does not need it")
    return done.stdout


def _command(format: str) -> list[str]:
    try:
        import pygraphviz

        if int(pygraphviz.__version__.partition(".")[0]) >= 2:  # older ones only call `dot` themselves
            return [sys.executable, "-P", "-c", _WITH_PYGRAPHVIZ, format]
    except ImportError:
        pass
    if dot := shutil.which("dot"):
        return [dot, f"-T{format}"]
    raise ImportError(
        "drawing needs Graphviz: pip install 'pygraphviz>=2', or put its `dot` on the PATH; .dot output needs neither"
    )
