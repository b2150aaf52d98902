"""Values of users' classes, built again from a file without importing or calling anything that it names."""

import argparse
import collections
import contextlib
import dataclasses
import sys
from collections import OrderedDict, UserList, deque
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from sapwood._torch import pytree_node
from sapwood.tree.containers import build_instance
from sapwood.tree.nodes import imported_optree

FACTORIES = {cls.__name__: cls for cls in (bool, int, float, str, list, tuple, set, dict, OrderedDict, deque)}
"""What a stored defaultdict may call for a missing key."""

MOVED = {
    "sapwood.program.record:Program": "sapwood.program.program:Program",
}
"""Sapwood's classes that have moved: the name in older files, and the name today."""

_CONTAINERS = (tuple, list, deque, UserList, Mapping, SimpleNamespace, argparse.Namespace)


class Fields(dict[Any, Any]):
    """Stands in for a dataclass or mapping whose class is not imported: a dict whose items are attributes too."""

    __hash__ = object.__hash__  # type: ignore[assignment]  # what it stands for may have been a key, or in a set

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"no field is named {name!r}, only {', '.join(map(repr, self))}") from None


def class_name(cls: type) -> str:
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__  # a script, as its workers know it
    return f"{module}:{cls.__qualname__}"


def imported_class(name: str) -> type | None:
    """The class of that name, if its module is already imported."""
    name = MOVED.get(name, name)
    module, _, qualified = name.partition(":")
    if module.startswith("sapwood."):  # a public name of ours is imported at its first use
        getattr(sys.modules["sapwood"], qualified, None)
    found: object = sys.modules.get(module)
    if found is None:
        return None
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # not getattr on the name: a lazy module would import
    if isinstance(found, type) and class_name(found) == name:
        return found
    # It was made inside a function, or is bound to another name. Of several such classes, take the newest.
    alike = [cls for cls in _subclasses(object, set()) if type.__getattribute__(cls, "__qualname__") == qualified]
    return next((cls for cls in reversed(alike) if class_name(cls) == name), None)


def _subclasses(base: type, seen: set[int]) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(base)
    for cls in direct:
        if id(cls) not in seen:
            seen.add(id(cls))
            yield cls
            yield from _subclasses(cls, seen)


def rebuild(cls: type | None, parts: dict[str, Any]) -> Any:
    """The container that `parts` describe: a `cls` if that can be had safely, or else a plain one like it."""
    keys, values = parts["keys"], parts["values"]
    if cls is not None and _is_container(cls) and _fits(cls, parts):
        with contextlib.suppress(TypeError):  # a class written in C, whose state is out of reach
            factory = FACTORIES.get(parts.get("factory", ""))
            return build_instance(cls, parts["attributes"], keys, values, maxlen=parts.get("maxlen"), factory=factory)
    if parts["family"] == "tuple":
        if not keys:
            return tuple(values)
        name = parts["class"].replace(":", ".").rpartition(".")[2]
        return collections.namedtuple(name if name.isidentifier() else "Fields", keys, rename=True)(*values)
    return list(values) if keys is None else Fields(zip(keys, values, strict=True))


def as_subclass(tensor: Tensor, cls: type | None, attributes: dict[str, Any]) -> Tensor:
    """`tensor` as a `cls` if that can be had safely, or else as it is."""
    if cls is None or not issubclass(cls, Tensor) or hasattr(cls, "__del__") or keeps_own_values(cls):
        return tensor
    result = tensor.as_subclass(cls)
    vars(result).update(attributes)
    return result


def keeps_own_values(cls: type[Tensor]) -> bool:
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def family(cls: type) -> str:
    """Which built-in holds the items of a `cls`; "object" if they are in its attributes."""
    return next((base.__name__ for base in (tuple, list, deque, dict) if issubclass(cls, base)), "object")


def _is_container(cls: type) -> bool:
    if issubclass(cls, nn.Module) or hasattr(cls, "__del__"):  # a finaliser would act on what the file says
        return False
    optree = imported_optree()
    registered = pytree_node(cls) or (optree and optree.register_pytree_node.get(cls))
    return issubclass(cls, _CONTAINERS) or dataclasses.is_dataclass(cls) or bool(registered)


def _fits(cls: type, parts: dict[str, Any]) -> bool:
    same_fields = not issubclass(cls, tuple) or list(getattr(cls, "_fields", ())) in ([], parts["keys"])
    return same_fields and family(cls) == parts["family"]
