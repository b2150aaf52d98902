"""The drawing as one HTML file that needs no network."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from sapwood._text import counted, printable
from sapwood.program.graph.flow import FlowOperator, Value
from sapwood.program.record import Record
from sapwood.program.render.listing import declaration, place, statement
from sapwood.program.render.picture import Node, Picture

if TYPE_CHECKING:
    import jinja2

_MAX_ROWS, _MAX_STATEMENT = 300, 500


def page(program: Record, picture: Picture, svg: str, template: "jinja2.Template | None" = None, **context: Any) -> str:
    """`template` extends page.html, and `context` fills what it adds."""
    # Graphviz's titles are node ids, of no use as tooltips, and inline SVG needs no namespaces.
    svg = re.sub(r'<title>[^<]*</title>|<!--[^<>]*-->|\sxmlns(:xlink)?="[^"<>]*"', "", svg[svg.index("<svg") :])
    operators = sum(len(node.steps) for node in picture.nodes)
    return (template or templates().get_template("page.html")).render(
        svg=svg,
        nodes=[_details(node, program.source) for node in picture.nodes],
        summary=f"{program.source} · {counted(operators, 'operator')}",
        note=picture.note,
        kinds=list(dict.fromkeys(node.kind for node in picture.nodes)),
        **context,
    )


def templates(*packages: str) -> "jinja2.Environment":
    """The templates of the page, and those in the `templates` folder of each package."""
    import jinja2

    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(package) for package in (*packages, "sapwood.program.render")])
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)


def _details(node: Node, source: str) -> dict[str, Any]:
    """What a click shows and a search looks in."""
    facts: dict[str, str | None] = {}
    tables: dict[str, list[list[str]]] = {}
    if node.kind == "operator":
        step = node.steps[-1]
        operator = step.operator
        line = operator.file and f"{operator.file}:{operator.line}"
        facts = {"phase": operator.phase, "module": operator.module, "source": line, "block": str(step.block or "")}
        tables = {
            "Statement": _statements(node.steps, source),
            "Inputs": _declared(step.reads),
            "Outputs": _declared(step.writes),
        }
    elif node.kind == "fold":
        facts = {"phase": node.phase}
        weights = [value for value in node.values if value.variable.persistable]
        tables = {"Operators": _statements(node.steps, source), "Weights": _declared(weights)}
    else:
        writers = [value.writer for value in node.values if value.writer]
        readers = [reader for value in node.values for reader in value.readers]
        tables = {
            "Variable": _declared(node.values),
            "Written by": _statements(writers, source),
            "Read by": _statements(readers, source),
        }
    return {
        "title": node.lines[0],
        "kind": node.kind,
        "facts": [[name, printable(fact, _MAX_STATEMENT)] for name, fact in facts.items() if fact],
        "tables": [[name, rows] for name, rows in tables.items() if rows],
        "words": "\n".join([*node.lines, *map(printable, node.names())]).lower(),
    }


def _statements(steps: list[FlowOperator], source: str) -> list[list[str]]:
    rows = (
        [
            printable(
                statement(step.operator, source, step.writes[0].variable if step.writes else None), _MAX_STATEMENT
            ),
            place(step.operator),
        ]
        for step in steps
    )
    return _first(rows, len(steps))


def _declared(values: list[Value]) -> list[list[str]]:
    unique = {value.variable.name: value for value in values}
    rows = ([printable(name), declaration(v.variable) if v.declared else "not declared"] for name, v in unique.items())
    return _first(rows, len(unique))


def _first(rows: Iterable[list[str]], count: int) -> list[list[str]]:
    kept = [row for _, row in zip(range(_MAX_ROWS), rows, strict=False)]
    return [*kept, ["", f"and {count - _MAX_ROWS:,} more"]] if count > _MAX_ROWS else kept
