"""Sapwood's own file format: the record as versioned, strict JSON."""

import contextlib
import functools
import json
from typing import Any

from sapwood._text import printable
from sapwood.program.record import MAX_NESTING, Block, Record, attribute
from sapwood.tree.plain import to_json

FORMAT = "sapwood.program"
VERSION = 1


def write(record: Record) -> str:
    blocks = _schema().dump_python(record.blocks, exclude_defaults=True, warnings=False)
    for operator in (operator for block in blocks for operator in block.get("operators", ())):
        if "attributes" in operator:
            operator["attributes"] = to_json(operator["attributes"], _encode)
    document = {"format": FORMAT, "version": VERSION, "source": record.source, "blocks": blocks}
    return json.dumps(document, allow_nan=False, separators=(",", ":")) + "\n"


def parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(f"its JSON is nested deeper than the limit of {MAX_NESTING} levels of blocks") from None
    except ValueError as error:
        raise ValueError(f"its JSON is truncated or damaged ({error})") from None


def read(document: Any) -> Record:
    import pydantic

    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'expected a saved program, which is a JSON object with "format": "{FORMAT}"')
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"the saved program is damaged: expected a version number, found {version!r:.40}")
    if version > VERSION:
        raise ValueError(
            f"the program has format version {version}, newer than the {VERSION} known here; upgrade Sapwood"
        )
    try:
        blocks = _schema().validate_python(document.get("blocks"))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = printable(".".join(map(str, ("blocks", *first["loc"]))), 120)
        raise ValueError(f"the saved program is damaged at {where}: {first['msg']}") from None
    for block in blocks:
        for operator in block.operators:
            operator.attributes.update({name: attribute(_decode(v)) for name, v in operator.attributes.items()})
    return Record(blocks, str(document.get("source", Record.source)))


@functools.cache
def _schema() -> Any:
    import pydantic

    return pydantic.TypeAdapter(tuple[Block, ...])


def _encode(number: float | complex) -> dict[str, str]:
    """Spell out a number that JSON lacks."""
    return {type(number).__name__: repr(number)}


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
