"""Dataclass fields: how each one is cast, and the base class that casts them on construction."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any

import numpy as np
import torch

from sapwood.data.errors import CastError, described, quoted
from sapwood.data.values.casting import PARSE, Cast, caster, is_missing, plain
from sapwood.data.values.hints import attribute_hint, members, name_of

_FORMAT, _COLUMN = "sapwood.format", "sapwood.column"


def field(
    parse: Callable[[Any], Any] | None = None,
    *,
    format: Callable[[Any], str] | None = None,
    column: str | None = None,
    **field_kwargs: Any,
) -> Any:
    """A `dataclasses.field` with its own parser, the inverse of that for `write_csv`, or the title of its column.

    `parse` gets text, and any other value that does not have the field's type yet. Its result must have it.

    >>> @dataclass
    ... class Segment(DataclassFieldCaster):
    ...     labels: list[str] = field(parse=str.split)
    >>> Segment("dog bark")
    Segment(labels=['dog', 'bark'])
    """
    if column is not None and not (isinstance(column, str) and column.strip()):
        raise TypeError(f"column must be the title of a column, found {quoted(column)}")
    if parse is not None and not callable(parse):
        raise TypeError(f"parse must be a function, found {quoted(parse)}")
    metadata = {**(field_kwargs.pop("metadata", None) or {}), PARSE: parse, _FORMAT: format, _COLUMN: column}
    return dataclasses.field(metadata=metadata, **field_kwargs)


class DataclassFieldCaster:
    """A base class for dataclasses, frozen ones too, that casts each field to its annotation on construction.

    A subclass with a `__post_init__` of its own calls `super().__post_init__()` first.

    >>> @dataclass(frozen=True)
    ... class Clip(DataclassFieldCaster):
    ...     frames: int
    ...     is_cc: bool
    >>> Clip("007", "0")
    Clip(frames=7, is_cc=False)
    """

    __slots__ = ()

    def __post_init__(self, *init_vars: Any) -> None:
        for spec in fields_of(type(self)):
            if not spec.stored or (type(value := getattr(self, spec.name)) is spec.hint and not spec.parse):
                continue
            if spec.parse and isinstance(value, str) and value is getattr(_being_replaced(self), spec.name, None):
                continue
            try:
                object.__setattr__(self, spec.name, str(value) if type(value) is _ParsedText else spec.convert(value))
            except CastError as error:
                raise CastError(f"{type(self).__name__}.{spec.name}: {error}") from error.__cause__


class _ParsedText(str):
    """Text that a field's parser has already produced, on its way into a DataclassFieldCaster."""


@dataclass(frozen=True)
class Field:
    """One argument of a dataclass's constructor."""

    name: str
    title: str  # of its column
    hint: Any
    kind: Any  # the hint without None; for a union of several types, None
    optional: bool
    required: bool
    stored: bool  # not an InitVar
    cast: Cast
    parse: Cast | None
    format: Callable[[Any], str] | None

    def convert(self, value: Any) -> Any:
        """`value` through the field's parser if it has one, or else through the cast."""
        if self.parse is None:
            return self.cast(value)
        if not isinstance(value, str):
            with contextlib.suppress(CastError):
                return self._checked(value)
        elif self.optional and not value.strip():
            return None
        try:
            result = self.parse(value)
        except Exception as error:
            if self.optional and is_missing(value):
                return None
            raise CastError(f"the field's parser failed on {quoted(value)} with {described(error)}") from error
        try:
            return self._checked(result)
        except CastError:
            raise CastError(
                f"expected {name_of(self.hint)} from the field's parser, "
                f"but for {quoted(value)} it gave {type(result).__name__} {quoted(result)}"
            ) from None

    def accepts(self, text: str) -> bool:
        """Whether the cast takes `text`. A parser is not tried on text that may be no cell of its column."""
        with contextlib.suppress(CastError):
            self.parse or self.cast(text)
            return True
        return False

    def _checked(self, value: Any) -> Any:
        if isinstance(value, str) and str in members(self.hint):
            return value
        result = self.cast(value)
        if not same(result, value):
            raise CastError
        return result


def fields_of(cls: Any) -> tuple[Field, ...]:
    """The fields that the constructor of a dataclass takes, in the order of their definition."""
    if not (isinstance(cls, type) and hasattr(cls, "__dataclass_fields__")):
        raise TypeError(f"expected a class decorated with @dataclass, found {name_of(cls)}")
    return _fields_of(cls)


@functools.lru_cache(maxsize=256)
def _fields_of(cls: Any) -> tuple[Field, ...]:
    parameters = inspect.signature(cls).parameters
    stored = {definition.name for definition in dataclasses.fields(cls)}
    specs = []
    for name, definition in cls.__dataclass_fields__.items():
        if name not in parameters:
            continue
        hint = attribute_hint(cls, name)
        options = members(hint)
        kinds = [option for option in options if option is not NoneType]
        specs.append(
            Field(
                name=name,
                title=definition.metadata.get(_COLUMN) or name,
                hint=hint,
                kind=kinds[0] if len(kinds) == 1 else None,
                optional=NoneType in options,
                required=parameters[name].default is inspect.Parameter.empty,
                stored=name in stored,
                cast=caster(hint),
                parse=definition.metadata.get(PARSE),
                format=definition.metadata.get(_FORMAT),
            )
        )
    for a, b in itertools.combinations(specs, 2):
        if a.title.strip() == b.title.strip():
            raise TypeError(f"{cls.__name__}.{a.name} and {b.name} both name the column {quoted(a.title)}; change one")
    return tuple(specs)


def row_builder(row_type: Any, fields: Sequence[Field]) -> Callable[..., Any]:
    """A function from the converted values of `fields` to a row."""
    names = [field.name for field in fields]
    parsed = [field.name for field in fields if field.parse and issubclass(row_type, DataclassFieldCaster)]
    positional = [p.name for p in inspect.signature(row_type).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]

    def build(*values: Any) -> Any:
        arguments = dict(zip(names, values, strict=True))
        for name in parsed:
            if type(arguments[name]) is str:
                arguments[name] = _ParsedText(arguments[name])
        return row_type(**arguments)

    return row_type if positional[: len(names)] == names and not parsed else build


def same(a: Any, b: Any) -> bool:
    """`a == b`, except that NaN equals NaN and arrays are compared whole."""
    if a is b:
        return True
    if isinstance(a, np.ndarray | torch.Tensor) or isinstance(b, np.ndarray | torch.Tensor):
        return same(plain(a), plain(b))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return isinstance(a, list) == isinstance(b, list) and len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if dataclasses.is_dataclass(a) and type(a) is type(b):
        return all(same(getattr(a, f.name), getattr(b, f.name)) for f in dataclasses.fields(a) if f.compare)
    return bool(a == b or (a != a and b != b))


def _being_replaced(new: object) -> object:
    """The object that `dataclasses.replace` is copying into `new`, if it is.

    Text from a parser looks like text for it, and `replace` has no hook, so the caller is all there is to go by.
    A marked subclass of str would end up in users' rows, and so in their pickles and checkpoints.
    """
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame:
        code = frame.f_code
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if first is not new:  # the first frame above the constructors
            return first if frame.f_globals is vars(dataclasses) else None
        frame = frame.f_back
    return None
