"""From converted values to instances of the row type."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import MemberDescriptorType
from typing import Any, TypeVar

from sapwood.data.fields import DataclassFieldCaster, Field, ParsedText, fields_of

Row = TypeVar("Row")


def row_builder(row_type: type[Row], fields: Sequence[Field]) -> Callable[..., Row]:
    """A function from the converted values of `fields` to a row."""
    parsed = [field.name for field in fields if field.parse and issubclass(row_type, DataclassFieldCaster)]
    return _constructor(row_type, fields, parsed)


def rows_builder(row_type: Any, fields: Sequence[Field]) -> Callable[..., Iterator[Any]]:
    """A function from a column of converted values for each of `fields` to the rows, which it makes one by one.

    A frozen dataclass's constructor makes a slow call for each field, and a DataclassFieldCaster would cast each
    value again. Such a row is filled as an instance of a plain twin class, and then given its own class.
    """
    post_init = getattr(row_type, "__post_init__", None)
    is_caster = issubclass(row_type, DataclassFieldCaster)
    all_cast = post_init is DataclassFieldCaster.__post_init__ and len(fields) == len(fields_of(row_type))
    twin = _twin(row_type) if all_cast or (row_type.__dataclass_params__.frozen and not is_caster) else None
    if twin is None:
        return functools.partial(map, row_builder(row_type, fields))
    fill: Callable[..., Any] = _constructor(twin, fields, [])
    has_own_step = post_init is not None and not all_cast

    def build(*columns: Sequence[Any]) -> Iterator[Any]:
        for row in map(fill, *columns):
            row.__class__ = row_type
            if has_own_step:
                row.__post_init__()
            yield row

    return build


def _constructor(cls: type[Row], fields: Sequence[Field], parsed: list[str]) -> Callable[..., Row]:
    names = [field.name for field in fields]
    positional = [p.name for p in inspect.signature(cls).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    if positional[: len(names)] == names and not parsed:
        return cls

    def build(*values: Any) -> Row:
        arguments = dict(zip(names, values, strict=True))
        for name in parsed:
            if type(arguments[name]) is str:
                arguments[name] = ParsedText(arguments[name])
        return cls(**arguments)

    return build


@functools.lru_cache(maxsize=256)
def _twin(cls: Any) -> type | None:
    """A mutable class with the layout and the constructor of `cls`, less `__post_init__`; None if there is none."""
    if not _only_stores(cls):
        return None
    slots = {"__slots__": cls.__slots__} if "__slots__" in vars(cls) else {}
    definitions = [(field.name, Any, copy.copy(field)) for field in dataclasses.fields(cls)]
    bases = (DataclassFieldCaster,) if issubclass(cls, DataclassFieldCaster) else ()
    try:
        plain = dataclasses.make_dataclass(cls.__name__, definitions, repr=False, eq=False, slots=bool(slots))
        twin = type(cls.__name__, bases, {"__init__": vars(plain)["__init__"], **slots})
        trial: Any = object.__new__(twin)
        trial.__class__ = cls
    except TypeError:  # a base class gives `cls` another layout
        return None
    return twin


def _only_stores(cls: Any) -> bool:
    """Whether calling `cls` does nothing but store its arguments and then run `__post_init__`, if it has one."""
    code = getattr(vars(cls).get("__init__"), "__code__", None)
    attributes = (inspect.getattr_static(cls, field.name, None) for field in dataclasses.fields(cls))
    return (
        code is not None
        and code.co_qualname.startswith("__create_fn__.")  # written by `dataclasses`, not by the user
        and cls.__new__ is object.__new__
        and not hasattr(cls, "__del__")  # it would run on the empty trial row
        and (cls.__dataclass_params__.frozen or cls.__setattr__ is object.__setattr__)
        and type(cls) is type
        and all(field.stored for field in fields_of(cls))
        and all(type(found) is MemberDescriptorType or not inspect.isdatadescriptor(found) for found in attributes)
    )
