"""Annotations: evaluating those that are strings, and seeing through their wrappers."""

import dataclasses
import datetime
import decimal
import fractions
import inspect
import pathlib
import sys
import types
import typing
from typing import Annotated, Any, Final, NotRequired, Required, Union, get_args, get_origin

import numpy as np

from sapwood._text import printable

_USUAL_MODULES = (typing, pathlib, datetime, decimal, fractions)


def resolve(annotation: Any, namespace: dict[str, Any] | None = None) -> Any:
    """`annotation` with its strings evaluated.

    A name that `namespace` lacks is looked for in the calling functions, where local classes live, and then
    among the usual types, which are often imported for the type checker only.
    """
    if type(annotation) is type:
        return annotation
    holder = types.SimpleNamespace(__annotations__={"hint": annotation})
    found: dict[str, Any] = {}
    while True:
        try:
            return typing.get_type_hints(holder, dict(namespace or {}), found, include_extras=True)["hint"]
        except NameError as error:
            scope = next((s for s in _scopes() if error.name in s), None)
            if scope is None or error.name is None or error.name in found:
                raise TypeError(f"cannot resolve the annotation {annotation!r}: {error}; import it") from None
            found[error.name] = scope[error.name]
        except SyntaxError:
            raise TypeError(f"the annotation {annotation!r} is not a type") from None


def attribute_hint(cls: type, name: str) -> Any:
    """The annotation of `cls.name`, evaluated where it was written."""
    for owner in cls.__mro__:
        if name in (annotations := inspect.get_annotations(owner)):
            module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
            nested = {key: value for key, value in vars(owner).items() if isinstance(value, type)}
            return resolve(annotations[name], module | nested | {owner.__name__: owner})
    return Any


def members(hint: Any) -> list[Any]:
    """The alternatives of a union, or else `hint` alone, without the wrappers that mean nothing to a value."""
    origin = get_origin(hint)
    if origin in (Union, types.UnionType):
        return [member for argument in get_args(hint) for member in members(argument)]
    if origin in (Final, Required, NotRequired) or (
        origin is Annotated and not any(map(_is_constraint, hint.__metadata__))
    ):
        return members(get_args(hint)[0])
    # A bound or a pattern is not for None, though a validator's function may be.
    if origin is Annotated and not any(hasattr(each, "func") for each in hint.__metadata__):
        inner = members(get_args(hint)[0])
        if len(inner) == 2 and types.NoneType in inner:
            return [each if each is types.NoneType else Annotated[each, *hint.__metadata__] for each in inner]
    if isinstance(hint, dataclasses.InitVar):
        return members(hint.type)
    if isinstance(hint, typing.NewType):
        return members(hint.__supertype__)
    if type(hint).__name__ == "TypeAliasType":  # by name: Python 3.11 has it in typing_extensions only
        return members(hint.__value__)
    if hint is object or isinstance(hint, typing.TypeVar):
        return [Any]
    return [types.NoneType if hint is None else hint]


def native(hint: Any) -> Any:
    """The type of Python's own that a NumPy number or a constrained type stands for; any other hint as it is."""
    if get_origin(hint) is Annotated:
        return native(get_args(hint)[0])
    is_numpys = isinstance(hint, type) and issubclass(hint, np.integer | np.floating | np.bool_)
    return type(hint(0).item()) if is_numpys else hint


def name_of(hint: Any) -> str:
    return printable(hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", ""), 80)


def _is_constraint(metadata: object) -> bool:
    return type(metadata).__module__.startswith(("pydantic", "annotated_types"))


def _scopes() -> list[dict[str, Any]]:
    scopes = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_own = str(frame.f_globals.get("__name__")).startswith("sapwood.data.")
        if not is_own:
            scopes += [frame.f_locals, frame.f_globals]
    return scopes + [vars(module) for module in _USUAL_MODULES]
