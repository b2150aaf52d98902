"""Reads the user's source around a line. It looks names up, and never evaluates an expression."""

import ast
import builtins
import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import executing
from torch import nn

from sapwood import _torch
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import Site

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
    """Find the `with torch.no_grad()`, or the like, that a line stands in."""
    for statement in statements_at(*site.place):
        for block, _ in enclosing(statement):
            if not isinstance(block, ast.With):
                continue
            for item in block.items:
                if any(word in ast.unparse(item) for word in ("no_grad", "inference_mode", "set_grad_enabled")):
                    return Site("forward", "a block with no gradients", site.file, block.lineno)
    return None


def line_that_grows(name: str, frame: FrameType) -> Site | None:
    """Find the line of `frame`'s file that adds to the variable `name`, if there is just one."""
    file = frame.f_code.co_filename
    module = executing.Source.for_filename(file).tree
    lines = set()
    for node in ast.walk(module or ast.Pass()):
        if isinstance(node, ast.AugAssign):
            target = node.target
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _GROWING:
            target = node.func.value  # type: ignore[assignment]
        else:
            continue
        if ast.unparse(target).partition("[")[0] == name:
            lines.add(node.lineno)
    return Site("forward", "", file, lines.pop()) if len(lines) == 1 else None


def _own_nodes(statement: Any) -> Iterator[ast.AST]:
    """Yield the nodes of a statement, without those of the statements in its body."""
    for child in ast.iter_child_nodes(statement):
        if not isinstance(child, ast.stmt):
            yield from ast.walk(child)
