"""The drawing as one HTML file that needs no network."""

import re
from collections.abc import Sequence
from typing import Any

from sapwood._text import counted, printable
from sapwood.program.render.flow import FlowOperator, Value
from sapwood.program.render.listing import declaration, place, statement, tensor_type
from sapwood.program.render.picture import Picture, PictureNode

_PACKAGE = "sapwood.program.render"
_MAX_STATEMENT = 500


def page(picture: Picture, svg: str, template: str = "page.html", package: str = _PACKAGE, **context: Any) -> str:
    """`template`, in the `templates` folder of `package`, extends page.html, and `context` fills what it adds."""
    import jinja2

    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader(_PACKAGE)])
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    # Graphviz's titles are node ids, of no use as tooltips, and inline SVG needs no namespaces.
    svg = re.sub(r'<title>[^<]*</title>|<!--[^<>]*-->|\sxmlns(:xlink)?="[^"<>]*"', "", svg[svg.index("<svg") :])
    steps = [step for node in picture.nodes for step in node.steps]
    files = {file: index for index, file in enumerate(dict.fromkeys(step.operator.file for step in steps))}
    name = printable(picture.program.file or "")
    return templates.get_template(template).render(
        svg=svg,
        data={
            "nodes": list(map(_details, picture.nodes)),
            "statements": {_key(step): _statement(step, picture, files) for step in steps},
            "files": [printable((file or "").replace("\\", "/")) for file in files],
        },
        summary=" · ".join(filter(None, [name, picture.program.source, counted(len(steps), "operator")])),
        note=picture.note,
        kinds=list(dict.fromkeys(node.kind for node in picture.nodes)),
        **context,
    )


def _details(node: PictureNode) -> dict[str, Any]:
    """What a click shows and a search looks in. A table's row is a variable, or the key of a statement."""
    facts: dict[str, str | None] = {}
    own = list(map(_key, node.steps))
    tables: dict[str, Sequence[object]]
    if node.kind == "operator":
        step = node.steps[-1]
        operator = step.operator
        line = operator.file and f"{operator.file}:{operator.line}"
        facts = {
            "name": operator.name,
            "phase": operator.phase,
            "module": operator.module,
            "source": line,
            "block": str(step.block or ""),
        }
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


def _statement(step: FlowOperator, picture: Picture, files: dict[str | None, int]) -> dict[str, Any]:
    """`words` are the names that a search finds in the operator and that its `code` does not show."""
    operator, source = step.operator, picture.program.source
    code = printable(statement(operator, source, step.writes[0].variable if step.writes else None), _MAX_STATEMENT)
    names = map(
        printable, [operator.type, operator.name or "", operator.module or "", *operator.writes, *operator.reads]
    )
    row = {
        "code": code,
        "types": _types(step),
        "remark": ", ".join(filter(None, [printable(operator.name or "", _MAX_STATEMENT), place(operator)])),
        "words": "\n".join(name for name in names if name not in code),
        "file": files[operator.file],
        "line": operator.line,
    }
    return row | {"route": True} if step.block == 0 and step.position in picture.route.operators else row


def _types(step: FlowOperator) -> str:
    """Give the types of what goes in and comes out, as in `float32[8, 4], float32[4] → float32[8, 4]`."""
    sides = [[tensor_type(value.variable) for value in values] for values in (step.reads, step.writes)]
    if not any(map(any, sides)):
        return ""
    given, made = (", ".join(each or "?" for each in side) for side in sides)
    return printable(f"{given} → {made}".strip(), _MAX_STATEMENT)


def _declared(values: list[Value]) -> list[dict[str, str]]:
    unique = {value.variable.name: value for value in values}
    return [
        {"code": printable(name), "remark": declaration(value.variable) if value.declared else "not declared"}
        for name, value in unique.items()
    ]
