"""Sapwood's own file format: the record as versioned, strict JSON."""

import contextlib
import dataclasses
import functools
import json
import math
from typing import TYPE_CHECKING, Any

from sapwood._text import printable
from sapwood.program.record import MAX_NESTING, Block, Operator, Program, Variable, attribute

if TYPE_CHECKING:
    import pydantic

FORMAT = "sapwood.program"
VERSION = 1

_DEFAULTS: dict[type, dict[str, Any]] = {
    cls: {f.name: f.default if f.default_factory is dataclasses.MISSING else {} for f in dataclasses.fields(cls)}
    for cls in (Block, Variable, Operator)
}


def write(program: Program) -> str:
    document = {"format": FORMAT, "version": VERSION, "source": program.source, "blocks": program.blocks}
    return json.dumps(document, default=_fields, allow_nan=False, separators=(",", ":")) + "\n"


def parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(f"its JSON is nested deeper than the limit of {MAX_NESTING} levels of blocks") from None
    except ValueError as error:
        raise ValueError(f"its JSON is truncated or damaged ({error})") from None


def is_saved(document: Any) -> bool:
    return isinstance(document, dict) and document.get("format") == FORMAT


def read(document: Any) -> Program:
    import pydantic

    if not is_saved(document):
        raise ValueError(f'expected a saved program, which is a JSON object with "format": "{FORMAT}"')
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(
            f"the saved program is damaged: expected a version number, found {printable(repr(version), 40)}"
        )
    if version > VERSION:
        raise ValueError(
            f"the program has format version {version}, newer than the {VERSION} known here; upgrade Sapwood"
        )
    try:
        blocks = _validator().validate_python(document.get("blocks"))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = printable(".".join(map(str, ("blocks", *first["loc"]))), 120)
        raise ValueError(f"the saved program is damaged at {where}: {first['msg']}") from None
    for block in blocks:
        for operator in block.operators:
            operator.attributes.update({name: attribute(_decode(v)) for name, v in operator.attributes.items()})
    return Program(blocks, str(document.get("source", Program.source)))


@functools.cache
def _validator() -> "pydantic.TypeAdapter[tuple[Block, ...]]":
    import pydantic

    return pydantic.TypeAdapter(tuple[Block, ...])


def _fields(record: Block | Variable | Operator) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    fields = {
        name: value for name, usual in _DEFAULTS[type(record)].items() if (value := getattr(record, name)) != usual
    }
    if "attributes" in fields:
        fields["attributes"] = {name: _encode(value) for name, value in fields["attributes"].items()}
    return fields


def _encode(value: Any) -> Any:
    """Spell out the numbers that JSON lacks."""
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    return value


def _decode(value: Any, depth: int = 0) -> Any:
    match value:
        case list() if depth <= MAX_NESTING:  # `attribute` refuses the rest
            return [_decode(item, depth + 1) for item in value]
        case {"float": "nan" | "inf" | "-inf" as text}:
            return float(text)
        case {"complex": str(text)}:
            with contextlib.suppress(ValueError):
                return complex(text)
    return "<unknown attribute>" if isinstance(value, dict) else value
