"""`show`: a line for each leaf, on a terminal or in a notebook."""

import ast
import functools
import importlib
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from sapwood._text import printable
from sapwood.tree.rows import BARS, COLUMNS, Row, Table, tabulate

_ASCII_BARS = str.maketrans(BARS, " .:-=+*#@")

_HTML = """\
<table style="font-family: monospace; white-space: pre">
<caption style="text-align: left"><b>{{ table.label }}</b>: {{ table.totals }}</caption>
<tr>{% for name in columns %}<th style="text-align: left">{{ name }}</th>{% endfor %}<th></th></tr>
{% for row in table.rows -%}
<tr>{% for cell in row.cells %}<td style="text-align: left">{{ cell }}</td>{% endfor -%}
{% if row.note %}<td colspan="{{ columns | length - row.cells | length }}" style="text-align: left">{{ row.note }}</td>
{%- endif %}<td style="text-align: left; color: #d32f2f; font-weight: bold">{{ row.flags | join(", ") }}</td></tr>
{% endfor -%}
</table>"""


def show(tree: Any, label: str | None = None) -> None:
    """Print a line for each leaf of a tensor, tree or module. With no `label`, the caller's expression is the label.

    >>> import torch
    >>> show({"x": torch.tensor([0.0, 1.0, 1.0, torch.nan]), "id": "cat"}, "batch")
    batch: 2 leaves, 4 values, 1 leaf not finite
      x   float32  [4]  cpu  [0, 1]  mean 0.667  std 0.577  ▄      █  1 NaN
      id  'cat'
    """
    if label is None:
        label = _expression(sys._getframe(1)) or type(tree).__name__
    table = tabulate(tree, printable(str(label), 200))
    if _in_notebook():
        _display(table)
    else:
        _print(table)


def _expression(frame: FrameType) -> str | None:
    """The source of the argument in the call of `show` that `frame` is making."""
    import executing

    running = executing.Source.executing(frame)
    call = running.node
    # In `list(map(show, trees))` the running call is not ours.
    if not isinstance(call, ast.Call) or _look_up(call.func, frame) is not show:
        return None
    arguments = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg == "tree")]
    if not arguments or isinstance(arguments[0], ast.Starred):
        return None
    text = ast.get_source_segment(running.source.text, arguments[0])
    return text if text and "\n" not in text else ast.unparse(arguments[0])


def _look_up(name: ast.expr, frame: FrameType) -> Any:
    if isinstance(name, ast.Attribute):
        return getattr(_look_up(name.value, frame), name.attr, None)
    if isinstance(name, ast.Name):
        return {**frame.f_builtins, **frame.f_globals, **frame.f_locals}.get(name.id)
    return None


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    return hasattr(shell, "kernel") or type(shell).__name__ == "ZMQInteractiveShell"


def _display(table: Table) -> None:
    import jinja2

    html = jinja2.Template(_HTML, autoescape=True).render(table=table, columns=COLUMNS)
    notebook = importlib.import_module("IPython.display")
    notebook.display(notebook.HTML(html))


def _print(table: Table) -> None:
    from rich.cells import cell_len
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True, force_jupyter=False)
    encodable = functools.partial(_encodable, encoding=console.encoding)
    grid = [[encodable(cell) for cell in _labelled(row)] for row in table.rows]
    widths = [max((cell_len(cells[i]) for cells in grid if i < len(cells)), default=0) for i in range(len(COLUMNS))]
    lines = [Text.assemble((encodable(table.label), "bold"), f": {table.totals}")]
    for row, cells in zip(table.rows, grid, strict=True):
        padded = [cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=False) if width]
        start = "  ".join(["", *padded, *([encodable(row.note)] if row.note else [])])
        lines.append(
            Text.assemble(start, "  ", (", ".join(row.flags), "bold red")) if row.flags else Text(start.rstrip())
        )
    if table.is_one_leaf:
        lines = [Text.assemble((encodable(table.label), "bold"), lines[1])]
    console.print(Text("\n").join(lines))


def _labelled(row: Row) -> Sequence[str]:
    """A terminal has no headings, so the cells that could be mistaken for each other carry their names."""
    cells = zip(COLUMNS, row.cells, strict=False)
    return [f"{name} {cell}" if cell and name in ("mean", "std") else cell for name, cell in cells]


def _encodable(text: str, encoding: str) -> str:
    if BARS.encode(encoding, "ignore").decode(encoding) != BARS:
        text = text.translate(_ASCII_BARS)
    return text.encode(encoding, "backslashreplace").decode(encoding)
