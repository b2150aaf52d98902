"""From a program to a file: picture, DOT, layout, and for HTML the page."""

import contextlib
import os
import posixpath
from collections.abc import Callable
from dataclasses import replace

from sapwood._files import PathLike, write_bytes
from sapwood._text import printable
from sapwood.program.record import Record
from sapwood.program.render.dot import dot
from sapwood.program.render.graphviz import LayoutError, lay_out
from sapwood.program.render.page import page
from sapwood.program.render.picture import BUDGET, Picture, picture
from sapwood.program.render.view import View

SUFFIXES = (".svg", ".png", ".pdf", ".dot", ".html")
_HOPELESS = 2500
"""Nodes that Graphviz will not lay out within its time."""


def draw(program: Record, path: PathLike, view: View, make_page: Callable[[Picture, str], str] = page) -> None:
    """`make_page` turns the picture and its SVG into HTML."""
    suffix = posixpath.splitext(os.fspath(path))[1].lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"{printable(os.fspath(path))}: expected a name that ends in one of {', '.join(SUFFIXES)}")
    if suffix == ".dot":
        content = dot(picture(program, view)).encode()
    elif suffix == ".html":
        drawn, svg = _laid_out(program, view, "svg")
        content = make_page(drawn, svg.decode()).encode(errors="backslashreplace")
    else:
        _, content = _laid_out(program, view, suffix[1:])
    write_bytes(path, content)


def notebook_svg(program: Record) -> str | None:
    """None without Graphviz, which makes a notebook show the plain repr."""
    try:
        svg = _laid_out(program, View(), "svg")[1].decode()
    except (ImportError, LayoutError):
        return None
    return svg[svg.index("<svg") :]


def _laid_out(program: Record, view: View, format: str) -> tuple[Picture, bytes]:
    """Lay the picture out. If that is too much for Graphviz, fold further and say so."""
    drawn = picture(program, view)
    if len(drawn.nodes) <= _HOPELESS:
        with contextlib.suppress(LayoutError):
            return drawn, lay_out(dot(drawn), format)
    drawn = picture(program, replace(view, depth=None), BUDGET // 3 if view.depth is None else BUDGET)
    drawn.note = f"Graphviz could not lay out more. {drawn.note}".strip()
    return drawn, lay_out(dot(drawn), format)
