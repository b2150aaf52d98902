"""The drawing as one HTML file that needs no network."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sapwood._text import counted, printable
from sapwood.program.graph.flow import FlowOperator, Value
from sapwood.program.graph.routes import Route
from sapwood.program.record import Record
from sapwood.program.render.listing import declaration, place, statement
from sapwood.program.render.picture import Node, Picture

if TYPE_CHECKING:
    import jinja2

_MAX_STATEMENT = 500


def page(program: Record, picture: Picture, svg: str, template: "jinja2.Template | None" = None, **context: Any) -> str:
    """`template` extends page.html, and `context` fills what it adds."""
    # Graphviz's titles are node ids, of no use as tooltips, and inline SVG needs no namespaces.
    svg = re.sub(r'<title>[^<]*</title>|<!--[^<>]*-->|\sxmlns(:xlink)?="[^"<>]*"', "", svg[svg.index("<svg") :])
    steps = [step for node in picture.nodes for step in node.steps]
    files = {file: index for index, file in enumerate(dict.fromkeys(step.operator.file for step in steps))}
    return (template or templates().get_template("page.html")).render(
        svg=svg,
        data={
            "nodes": list(map(_details, picture.nodes)),
            "statements": {_key(step): _statement(step, program.source, picture.route, files) for step in steps},
            "files": [printable((file or "").replace("\\", "/")) for file in files],
        },
        summary=f"{program.source} · {counted(len(steps), 'operator')}",
        note=picture.note,
        kinds=list(dict.fromkeys(node.kind for node in picture.nodes)),
        **context,
    )


def templates(*packages: str) -> "jinja2.Environment":
    """The templates of the page, and those in the `templates` folder of each package."""
    import jinja2

    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(package) for package in (*packages, "sapwood.program.render")])
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)


def _details(node: Node) -> dict[str, Any]:
    """What a click shows and a search looks in. A table's row is a variable, or the key of a statement."""
    facts: dict[str, str | None] = {}
    own = list(map(_key, node.steps))
    tables: dict[str, Sequence[object]]
    if node.kind == "operator":
        step = node.steps[-1]
        operator = step.operator
        line = operator.file and f"{operator.file}:{operator.line}"
        facts = {"phase": operator.phase, "module": operator.module, "source": line, "block": str(step.block or "")}
        tables = {"Statement": own, "Inputs": _declared(step.reads), "Outputs": _declared(step.writes)}
    elif node.kind == "fold":
        facts = {"phase": node.phase}
        tables = {"Operators": own, "Weights": _declared([v for v in node.values if v.variable.persistable])}
    else:
        tables = {
            "Variable": _declared(node.values),
            "Written by": [_key(value.writer) for value in node.values if value.writer],
            "Read by": [_key(reader) for value in node.values for reader in value.readers],
        }
    return {
        "title": node.lines[0],
        "kind": node.kind,
        "facts": [[name, printable(fact, _MAX_STATEMENT)] for name, fact in facts.items() if fact],
        "tables": [[name, rows] for name, rows in tables.items() if rows],
        "words": "\n".join([*node.lines, *map(printable, node.names())]).lower(),
    }


def _key(step: FlowOperator) -> str:
    """In block 0, the operator's position."""
    return f"{step.block}.{step.position}".removeprefix("0.")


def _statement(step: FlowOperator, source: str, route: Route, files: dict[str | None, int]) -> dict[str, Any]:
    """`words` are the names that a search finds in the operator and that its `code` does not show."""
    operator = step.operator
    code = printable(statement(operator, source, step.writes[0].variable if step.writes else None), _MAX_STATEMENT)
    names = map(printable, [operator.type, operator.module or "", *operator.writes, *operator.reads])
    row = {
        "code": code,
        "remark": place(operator),
        "words": "\n".join(name for name in names if name not in code),
        "file": files[operator.file],
        "line": operator.line,
    }
    return row | {"route": True} if step.block == 0 and step.position in route.operators else row


def _declared(values: list[Value]) -> list[dict[str, str]]:
    unique = {value.variable.name: value for value in values}
    return [
        {"code": printable(name), "remark": declaration(value.variable) if value.declared else "not declared"}
        for name, value in unique.items()
    ]
