"""One cast for cells, dataclass fields and command-line strings."""

import contextlib
import dataclasses
import enum
import functools
import inspect
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from types import NoneType
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, overload

import numpy as np
import torch

from sapwood._text import printable
from sapwood.data.errors import CastError, described, mismatch, quoted
from sapwood.data.values.hints import attribute_hint, members, name_of, native, resolve
from sapwood.data.values.literals import Written, literal, spelling_of, value_of
from sapwood.data.values.scalars import SCALARS

T = TypeVar("T")
Cast = Callable[[Any], Any]

PARSE = "sapwood.parse"
"""The key of a field's parser in its metadata."""

_MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "none", "null", "\\n"})
_COLLECTIONS: dict[Any, type] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    frozenset: frozenset,
    tuple: tuple,
}


@overload
def cast(value: object, annotation: type[T]) -> T: ...
@overload
def cast(value: object, annotation: object) -> Any: ...
def cast(value: object, annotation: object) -> Any:
    """`value` as the annotated type, or a ValueError if that would change what it means.

    >>> cast("007", int), cast("No", bool), cast("NA", float | None)
    (7, False, None)
    >>> cast("{'a': ['1', 2.0]}", "dict[str, tuple[int, ...]]")
    {'a': (1, 2)}
    >>> cast("3.9", int)
    Traceback (most recent call last):
    sapwood.data.errors.CastError: expected an integer, found '3.9'
    """
    return caster(resolve(annotation))(value)


def caster(hint: Any) -> Cast:
    """The function that casts to `hint`, in which no strings are left to resolve."""
    options = members(hint)
    if len(options) > 1 or options == [NoneType]:
        return _union(options)
    hint = options[0]
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if hint is Any:
        return value_of
    if origin is Literal:
        return functools.partial(_to_choice, [(option, option) for option in arguments])
    if origin is Annotated:
        inner, check = caster(arguments[0]), _by_pydantic(hint)
        return lambda value: check(inner(value))
    if origin is tuple and arguments and arguments[-1] is not Ellipsis:
        return functools.partial(_to_tuple, list(map(caster, arguments)))
    if origin in _COLLECTIONS:
        return functools.partial(_to_collection, origin, caster(arguments[0] if arguments else Any))
    if origin in (dict, abc.Mapping, abc.MutableMapping):
        return functools.partial(_to_dict, *map(caster, arguments or (Any, Any)))
    if isinstance(origin, type):
        if issubclass(origin, enum.Enum):
            return _enum(origin)
        if issubclass(origin, dict) and hasattr(origin, "__required_keys__"):  # also that of typing_extensions
            return functools.partial(_to_typed_dict, origin)
        if issubclass(origin, PurePath):
            return functools.partial(_to_path, origin)
        if dataclasses.is_dataclass(origin) or (issubclass(origin, tuple) and hasattr(origin, "_fields")):
            return functools.partial(_to_record, origin)
        if base := next((base for base in SCALARS if issubclass(native(origin), base)), None):
            return _scalar(origin, base)
    return _by_pydantic(hint)


def is_missing(value: object) -> bool:
    """Whether `value` is one of the usual ways to say that there is none."""
    if isinstance(value, str):
        return value.strip().lower() in _MISSING
    return value is None or (isinstance(value, float) and value != value)


def plain(value: Any) -> Any:
    """A NumPy or torch value as Python's own numbers and lists; any other value as it is."""
    if not isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return value
    if not isinstance(value, torch.Tensor) and value.dtype.kind in "mM":  # nanoseconds would become a bare integer
        value = value.astype(f"{value.dtype.kind}8[us]")
    return value.tolist()


def _scalar(cls: type, base: type) -> Cast:
    convert, expected = SCALARS[base]

    def to_scalar(value: Any) -> Any:
        if type(value) is cls:
            return value
        try:
            result = convert(text if type(text := spelling_of(value)) is str else plain(value))
            if cls is base:
                return result
            with np.errstate(over="raise"):  # 1e40 is no float32
                return cls(result)
        except (ValueError, TypeError, ArithmeticError, KeyError, AttributeError):
            raise mismatch(expected, value) from None

    return to_scalar


def _union(options: list[Any]) -> Cast:
    optional = NoneType in options
    casts = {option: caster(option) for option in options if option is not NoneType}

    def to_union(value: Any) -> Any:
        if value is None and optional:
            return None
        if type(value) in casts and not isinstance(value, str):
            return value
        if type(value) is Written and (own := casts.get(type(value.value))):
            return own(value)
        errors = []
        for convert in casts.values():
            try:
                return convert(value)
            except CastError as error:
                errors.append(error)
        if optional and is_missing(value):
            return None
        raise errors[0] if len(errors) == 1 else mismatch(" or ".join(map(name_of, options)), value)

    return to_union


def _to_choice(choices: list[tuple[Any, Any]], value: Any) -> Any:
    """The result of the (spelling, result) pair that `value` spells; an exact match first."""
    exact = value_of(value)
    for spelling, result in choices:
        if type(spelling) is type(exact) and spelling == exact:
            return result
    for spelling, result in choices:
        with contextlib.suppress(CastError):
            if caster(type(spelling))(value.strip() if isinstance(value, str) else value) == spelling:
                return result
    raise mismatch(f"one of {printable(', '.join(quoted(spelling) for spelling, _ in choices), 120)}", value)


def _enum(cls: type[enum.Enum]) -> Cast:
    by_value = [(member.value, member) for member in cls]
    by_text = {**cls.__members__, **{value: member for value, member in by_value if isinstance(value, str)}}

    def to_enum(value: Any) -> Any:
        if isinstance(value, cls):
            return value
        if isinstance(value, str) and value in by_text:
            return by_text[value]
        try:
            return _to_choice(by_value, value)
        except CastError:
            text = str(value).strip().casefold()
            if len(near := {member for name, member in by_text.items() if name.casefold() == text}) == 1:
                return near.pop()
            with contextlib.suppress(ValueError):  # a combination of flags, or what the class's `_missing_` knows
                return cls(cast(value, int) if issubclass(cls, enum.Flag) else value_of(value))
            raise

    return to_enum


def _to_path(cls: type[PurePath], value: Any) -> PurePath:
    if not isinstance(text := spelling_of(value), str | PurePath) or text == "":
        raise mismatch("a path", value)
    return cls(text)


def _to_collection(origin: Any, item: Cast, value: Any) -> Any:
    items = [_inside(index, item, element) for index, element in enumerate(_elements(value))]
    # A tuple is a Sequence already, and stays one.
    return (tuple if isinstance(value_of(value), tuple) and issubclass(tuple, origin) else _COLLECTIONS[origin])(items)


def _to_tuple(casts: list[Cast], value: Any) -> tuple[Any, ...]:
    elements = _elements(value)
    if len(elements) != len(casts):
        raise mismatch(f"{len(casts)} items", value)
    return tuple(map(_inside, range(len(casts)), casts, elements))


def _to_dict(key: Cast, item: Cast, value: Any) -> dict[Any, Any]:
    source = spelling_of(literal(value))
    if not isinstance(source, Mapping):
        raise mismatch('a dict such as {"a": 1}', value)
    result = {_inside(name, key, name): _inside(name, item, element) for name, element in source.items()}
    if len(result) < len(source):
        raise mismatch("keys that differ after the cast", value)
    return result


def _to_typed_dict(cls: Any, value: Any) -> dict[str, Any]:
    source, hints = spelling_of(literal(value)), cls.__annotations__
    if not (isinstance(source, Mapping) and cls.__required_keys__ <= source.keys() <= hints.keys()):
        raise mismatch(f"the keys of {cls.__name__} ({', '.join(hints)})", value)
    return {name: _inside(name, caster(attribute_hint(cls, name)), element) for name, element in source.items()}


def _to_record(cls: Any, value: Any) -> Any:
    """A dataclass or named tuple inside another value."""
    if isinstance(value, cls):
        return value
    source, signature = spelling_of(literal(value)), inspect.signature(cls)
    try:
        bound = signature.bind(**source) if isinstance(source, Mapping) else signature.bind(*_elements(value))
    except (TypeError, CastError):
        raise mismatch(f"the fields of {cls.__name__} ({', '.join(signature.parameters)})", value) from None
    fields = getattr(cls, "__dataclass_fields__", {})
    for name, element in bound.arguments.items():
        has_parser = name in fields and fields[name].metadata.get(PARSE)
        bound.arguments[name] = _inside(name, value_of if has_parser else caster(attribute_hint(cls, name)), element)
    return cls(*bound.args, **bound.kwargs)


def _by_pydantic(hint: Any) -> Cast:
    """The cast for any other type: UUID, bytes, a model, a constrained number."""
    origin = get_origin(hint) or hint
    checkable = isinstance(origin, type) and origin is not Annotated  # type: ignore[comparison-overlap]

    @functools.cache
    def adapter() -> Any:
        import pydantic

        try:
            return pydantic.TypeAdapter(hint)
        except pydantic.PydanticUserError:
            return None

    def validate(value: Any) -> Any:
        value = value_of(value)
        if checkable and isinstance(value, origin):
            return value
        if adapter() is None:
            raise mismatch(name_of(hint), value, "there is no cast to this type, so use field(parse=...)")
        try:
            return adapter().validate_python(value)
        except ValueError as error:
            if isinstance(value, str) and not isinstance(source := value_of(literal(value)), str):
                with contextlib.suppress(ValueError):
                    return adapter().validate_python(source)
            cause = printable(error.errors()[0]["msg"], 120) if hasattr(error, "errors") else described(error)
            raise mismatch(name_of(get_args(hint)[0] if origin is Annotated else hint), value, cause) from None

    return validate


def _inside(place: object, convert: Cast, element: Any) -> Any:
    try:
        return convert(element)
    except CastError as error:
        raise CastError(f"at [{quoted(place)}], {error}") from None


def _elements(value: Any) -> list[Any]:
    source = spelling_of(literal(plain(value)))
    if isinstance(source, str | bytes | Mapping) or not isinstance(source, Iterable):
        advice = "for another notation, use field(parse=...)" if isinstance(value, str) and value else ""
        raise mismatch('a list such as [1, 2] or ["a", "b"]', value, advice)
    return list(source)
