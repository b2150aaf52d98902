"""Reads the user's source around a line. It looks names up, and never evaluates an expression."""

import ast
import builtins
import inspect
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import executing
from torch import nn

from sapwood import _torch
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import Site, is_users
from sapwood.guard.explain.evidence.names import Name

_SWITCHES = ("no_grad", "inference_mode", "set_grad_enabled")
_GROWING = ("append", "extend", "appendleft", "insert", "add", "update")


def statements_at(file: str | None, line: int | None) -> list[Any]:
    """Give the statements on a line. There are none if the source cannot be read."""
    if not (file and line):
        return []
    source = executing.Source.for_filename(file)
    return [] if source.tree is None else list(source.statements_at_line(line))


def enclosing(statement: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each block around a statement within its function, innermost first, with the part that leads to it."""
    parent = getattr(statement, "parent", None)
    while parent is not None and not isinstance(parent, ast.FunctionDef | ast.AsyncFunctionDef):
        yield parent, statement
        statement, parent = parent, getattr(parent, "parent", None)


def looked_up(node: ast.AST, frame: FrameType) -> Any:
    """Give the value of a name, or of a chain of plain attributes, in `frame`. Anything else gives None."""
    if isinstance(node, ast.Name):
        return (vars(builtins) | frame.f_globals | variables_of(frame)).get(node.id)
    if not isinstance(node, ast.Attribute):
        return None
    owner = looked_up(node.value, frame)
    if isinstance(owner, nn.Module):
        for table in _torch.members(owner):
            if node.attr in table:
                return table[node.attr]
    return inspect.getattr_static(owner, node.attr, None)


def values_read(frame: FrameType, line: int) -> dict[str, Any]:
    """Give the present values of the names and attributes that a line of `frame` reads."""
    values = {}
    for statement in statements_at(frame.f_code.co_filename, line):
        for node in _own_nodes(statement):
            if not isinstance(node, ast.Name | ast.Attribute):
                continue
            if isinstance(node.ctx, ast.Load) or isinstance(statement, ast.AugAssign):
                values[ast.unparse(node)] = looked_up(node, frame)
    return values


def names_assigned(site: Site) -> set[str]:
    """Give the names and attributes that the line of `site` assigns to."""
    nodes = [node for statement in statements_at(*site.place) for node in _own_nodes(statement)]
    named = [node for node in nodes if isinstance(node, ast.Name | ast.Attribute)]
    return {ast.unparse(node) for node in named if isinstance(node.ctx, ast.Store)}


def block_without_gradients(site: Site) -> Site | None:
    """Find the `with torch.no_grad()` that a line stands in, or such a decorator of its function."""
    for statement in statements_at(*site.place):
        node = statement
        while (node := getattr(node, "parent", None)) is not None:
            items = [item.context_expr for item in node.items] if isinstance(node, ast.With) else []
            for switch in [*items, *getattr(node, "decorator_list", ())]:
                if any(word in ast.unparse(switch) for word in _SWITCHES):
                    return Site("forward", "", site.file, switch.lineno)
    return None


def call_that_turns_gradients_off(file: str | None) -> Site | None:
    """Find a file's one `set_grad_enabled` that is a statement by itself, and so lasts beyond any block."""
    lines = []
    for node in _nodes_of(file):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            text = ast.unparse(node)
            if "set_grad_enabled(" in text and not text.endswith("True)"):
                lines.append(node.lineno)
    return _only(file, lines)


def line_that_grows(expression: str, file: str | None) -> Site | None:
    """Find a file's one line that adds to what `expression` names, or to a container that this is in.

    An attribute counts under any owner, since `trainer.losses` is `self.losses` inside the class.
    """
    grown = [(ast.unparse(target), node.lineno) for node in _nodes_of(file) for target in _grown_by(node)]
    while expression:
        attribute = "." + expression.rpartition(".")[2]
        lines = [line for text, line in grown if text == expression or text.endswith(attribute)]
        if lines:
            return _only(file, lines)
        expression = expression.rpartition("[")[0]
    return None


def _grown_by(node: Any) -> list[ast.expr]:
    """Give what a node adds to: by `+=`, by `total = total + x`, or by a method such as `append`."""
    if isinstance(node, ast.AugAssign):
        return [node.target]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _GROWING:
        return [node.func.value]
    if isinstance(node, ast.Assign):
        read = {ast.unparse(part) for part in ast.walk(node.value)}
        return [target for target in node.targets if ast.unparse(target) in read]
    return []


def definition_of(name: Name) -> Site | None:
    """Find the one line that assigns to a variable in its function, or to an attribute in its module's class."""
    if isinstance(name.owner, CodeType):
        scope = _scope_of(name.owner)
        stores = [node for node in _in_scope(scope) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        is_parameter = name.text in name.owner.co_varnames[: name.owner.co_argcount]
        lines = [node.lineno for node in stores if node.id == name.text and not is_parameter]
        return _only(name.owner.co_filename, lines)
    code = getattr(inspect.getattr_static(type(name.owner), "__init__"), "__code__", None)
    if name.owner is None or code is None or not is_users(code):
        return None
    attribute = name.text.partition("[")[0].rpartition(".")[2]
    lines = []
    for node in _nodes_in(getattr(_scope_of(code), "parent", None)):
        is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr == attribute
        is_registered = isinstance(node, ast.Call) and f"register_buffer({attribute!r}," in ast.unparse(node)
        if is_assigned or is_registered:
            lines.append(node.lineno)
    return _only(code.co_filename, lines)


def line_that_reads(name: str, after: Site, until: Site) -> Site | None:
    """Find the one line between two others of a file that reads the variable `name`."""
    if after.file != until.file:
        return None
    span = range((after.line or 0) + 1, (until.line or 0) + 1)
    reads = [node for node in _nodes_of(after.file) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    return _only(after.file, [node.lineno for node in reads if node.id == name and node.lineno in span])


def _scope_of(code: CodeType) -> Any:
    """Find the definition of a function, or the whole file for its top level."""
    for node in _nodes_of(code.co_filename):
        if isinstance(node, ast.Module) and code.co_name == "<module>":
            return node
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            if first_line == code.co_firstlineno:
                return node
    return None


def _in_scope(scope: Any) -> Iterator[Any]:
    """Yield the nodes of a function or a file, without those of the functions and classes in it."""
    for child in ast.iter_child_nodes(scope or ast.Pass()):
        if not isinstance(child, ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.comprehension):
            yield child
            yield from _in_scope(child)


def _nodes_of(file: str | None) -> Iterator[Any]:
    return _nodes_in(executing.Source.for_filename(file).tree if file else None)


def _nodes_in(tree: ast.AST | None) -> Iterator[Any]:
    return iter(()) if tree is None else ast.walk(tree)


def _only(file: str | None, lines: list[int]) -> Site | None:
    return Site("forward", "", file, lines[0]) if len(set(lines)) == 1 else None


def _own_nodes(statement: Any) -> Iterator[ast.AST]:
    """Yield the nodes of a statement, without those of the statements in its body."""
    for child in ast.iter_child_nodes(statement):
        if not isinstance(child, ast.stmt):
            yield from ast.walk(child)
