"""JSON and Python literals, read without running anything and without rounding or respelling their numbers."""

import ast
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.data.errors import CastError, quoted

_STRING = r"""'[^'\\]*+(?:\\.[^'\\]*+)*+'|"[^"\\]*+(?:\\.[^"\\]*+)*+\""""
_COLLECTIONS = {ast.List: list, ast.Tuple: tuple, ast.Set: set}


@dataclass(slots=True, eq=False, repr=False)
class Written:
    """A number or a container in a literal. Only the type that it is cast to tells whether `2.50` may be 2.5."""

    value: Any  # what Python makes of it
    spelling: Any  # a number's text, or a container's items as a list or dict of their own Written forms

    def __repr__(self) -> str:
        return self.spelling if isinstance(self.spelling, str) else repr(self.value)


def value_of(item: Any) -> Any:
    return item.value if type(item) is Written else item


def spelling_of(item: Any) -> Any:
    return item.spelling if type(item) is Written else item


def literal(text: Any) -> Any:
    """What `text` stands for, if it is JSON or a Python literal; anything else as it is.

    >>> found = literal("[2.50, 'a']")
    >>> found.value, found.spelling
    ([2.5, 'a'], [2.50, 'a'])
    """
    if isinstance(text, str):
        for parse in (_from_json, _from_python):
            try:
                return parse(text)
            except CastError:
                raise
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return text


def _collection(cls: type, items: list[Any]) -> Written:
    return Written(cls(map(value_of, items)), items)


def _mapping(pairs: Sequence[tuple[Any, Any]]) -> Written:
    values = {}
    for key, item in pairs:
        if value_of(key) in values:
            raise CastError(f"expected each key once, found {quoted(key)} again; remove one")
        values[value_of(key)] = value_of(item)
    return Written(values, dict(pairs))


def _from_json(text: str) -> Any:
    return _with_arrays(_JSON.decode(text))


def _with_arrays(item: Any) -> Any:
    """The decoder has a hook for everything but arrays."""
    return _collection(list, list(map(_with_arrays, item))) if type(item) is list else item


_JSON = json.JSONDecoder(
    parse_int=lambda text: Written(int(text), text),
    parse_float=lambda text: Written(float(text), text),
    object_pairs_hook=lambda pairs: _mapping([(key, _with_arrays(item)) for key, item in pairs]),
)


def _from_python(text: str) -> Any:
    text = text.strip()
    root = ast.parse(text, mode="eval").body
    # Python would join the strings of ['a' 'b'], which is how NumPy prints an array.
    if re.search(r"\0\s*\0", re.sub(_STRING, "\0", text)):
        raise ValueError
    return _from_node(root, text.encode().splitlines())


def _from_node(node: Any, lines: list[bytes]) -> Any:
    if cls := _COLLECTIONS.get(type(node)):
        return _collection(cls, [_from_node(item, lines) for item in node.elts])
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return _mapping([(_from_node(key, lines), _from_node(item, lines)) for key, item in pairs])
    if isinstance(node, ast.Constant) and type(node.value) not in (int, float):
        return node.value
    if node is None or node.lineno != node.end_lineno:  # {**other}, or an expression
        raise ValueError
    text = lines[node.lineno - 1][node.col_offset : node.end_col_offset].decode()
    if text in ("nan", "inf", "-inf"):  # no literals, but Python prints floats so
        return float(text)
    value = ast.literal_eval(node)
    return Written(value, text) if type(value) in (int, float) else value
