"""How each family of containers is opened and built again.

A subclass is built as `copy.copy` would build it, without its `__init__` or `__post_init__`: these may take any
arguments, and have done their work already. What a container holds besides its children is carried over.
"""

import contextlib
import dataclasses
import functools
from collections import OrderedDict, UserList, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MemberDescriptorType, NoneType
from typing import Any, NamedTuple

Build = Callable[[Sequence[Any], Sequence[Any]], Any]
State = dict[str, Any]


class OpenContainer(NamedTuple):
    """An open container. `build(keys, children)` makes another like it, and pickles if its class does."""

    keys: Sequence[Any]
    children: Sequence[Any]
    build: Build


Opener = Callable[[Any], OpenContainer]


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> tuple[str, ...]:
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return tuple(member.__name__ for member in members if isinstance(member, MemberDescriptorType))


@functools.lru_cache(maxsize=1024)
def allocator(cls: type) -> Callable[..., Any]:
    """The `__new__` of the nearest ancestor that is written in C."""
    bases = (base for base in cls.__mro__ if "__new__" in vars(base))
    return next(base.__new__ for base in bases if not isinstance(vars(base)["__new__"], staticmethod))


def state_of(tree: Any, without: Any = ()) -> State:
    """The attributes of `tree`, less those in `without` and cached properties, which would go stale."""
    cls: type = type(tree)
    found = dict(vars(tree)) if cls.__dictoffset__ else {}
    for name in _slots(cls):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(tree, name)
    return {
        name: value
        for name, value in found.items()
        if name not in without and not isinstance(getattr(cls, name, None), functools.cached_property)
    }


def build_instance(
    cls: type,
    state: State | None,
    keys: Sequence[Any] = (),
    children: Sequence[Any] = (),
    *,
    maxlen: int | None = None,
    factory: Callable[[], Any] | None = None,
) -> Any:
    """A `cls` with the attributes in `state`, which holds `children` if it is a tuple, list, deque or dict.

    `state` is None for a dict whose `__init__` says `self.__dict__ = self`.
    """
    new, slots = allocator(cls), _slots(cls)
    tree = new(cls, children) if issubclass(cls, tuple) else new(cls)
    if state is None:
        object.__setattr__(tree, "__dict__", tree)
    for name, value in (state or {}).items():
        if name in slots:
            object.__setattr__(tree, name, value)
        else:
            vars(tree)[name] = value
    if issubclass(cls, list):
        list.extend(tree, children)
    elif issubclass(cls, deque):
        deque.__init__(tree, children, maxlen)
    elif issubclass(cls, dict):
        if issubclass(cls, defaultdict):
            defaultdict.__init__(tree, factory)
        for key, child in zip(keys, children, strict=True):
            _dict_base(cls).__setitem__(tree, key, child)
    return tree


def _dict_base(cls: type) -> Any:
    return OrderedDict if issubclass(cls, OrderedDict) else dict


def open_tuple(tree: Any) -> OpenContainer:
    """Namedtuples, struct sequences (what `torch.max` returns) and other subclasses of tuple."""
    cls, children = type(tree), tuple.__getitem__(tree, slice(None))
    fields = getattr(cls, "__match_args__" if hasattr(cls, "n_sequence_fields") else "_fields", None)
    keys = fields if fields and len(fields) == len(children) else range(len(children))
    return OpenContainer(keys, children, partial(build_instance, cls, state_of(tree) if cls.__dictoffset__ else {}))


@functools.lru_cache(maxsize=1024)
def is_plain_namedtuple(cls: Any) -> bool:
    """Whether `list(tree)` opens an instance, and `tuple.__new__` is all that it takes to build one."""
    is_bare = issubclass(cls, tuple) and not cls.__dictoffset__ and allocator(cls) is tuple.__new__
    return is_bare and hasattr(cls, "_fields") and cls.__iter__ is tuple.__iter__


def open_list(tree: Any) -> OpenContainer:
    """Subclasses of list, deque and UserList."""
    cls, state = type(tree), state_of(tree)
    if isinstance(tree, UserList):
        children, build = tuple(state.pop("data")), partial(_build_wrapper, cls, state, "data", build_list)
    elif isinstance(tree, deque):
        children, build = tuple(deque.__iter__(tree)), partial(build_instance, cls, state, maxlen=tree.maxlen)
    else:
        children, build = tuple(list.__iter__(tree)), partial(build_instance, cls, state)
    return OpenContainer(range(len(children)), children, build)


def open_dict(tree: Any) -> OpenContainer:
    """Subclasses of dict, and those among them whose items are attributes too (EasyDict, ModelOutput)."""
    cls = type(tree)
    keys, children = tuple(_dict_base(cls).keys(tree)), tuple(_dict_base(cls).values(tree))
    attributes = vars(tree) if cls.__dictoffset__ else {}
    factory = tree.default_factory if isinstance(tree, defaultdict) else None
    if attributes is tree:
        return OpenContainer(keys, children, partial(build_instance, cls, None, factory=factory))
    mirrored = {name for name, value in attributes.items() if dict.get(tree, name, tree) is value}
    build = _build_mirrored if mirrored else build_instance
    return OpenContainer(keys, children, partial(build, cls, state_of(tree, mirrored), factory=factory))


def _build_mirrored(cls: type, state: State, keys: Sequence[Any], children: Sequence[Any], factory: Any) -> Any:
    items = zip(keys, children, strict=True)
    state = state | {key: child for key, child in items if isinstance(key, str) and state.get(key) is None}
    return build_instance(cls, state, keys, children, factory=factory)


def open_mapping(tree: Any) -> OpenContainer:
    """Any other Mapping. Most keep their items in one dict, as UserDict and BatchEncoding do: that is swapped."""
    cls, keys, state = type(tree), tuple(tree), state_of(tree)
    children = tuple(tree[key] for key in keys)
    stores = [name for name, value in state.items() if value is not tree and _holds(value, keys, children)]
    if stores and (keys or len(stores) == 1):
        store = state.pop(stores[0])
        build_store = (open_dict if isinstance(store, dict) else open_mapping)(store).build
        return OpenContainer(keys, children, partial(_build_wrapper, cls, state, stores[0], build_store))
    if dataclasses.is_dataclass(cls):
        return open_record(tree)
    if keys and all(key in state and state[key] is child for key, child in zip(keys, children, strict=True)):
        return OpenContainer(keys, children, partial(_build_record, cls, state_of(tree, keys)))
    return OpenContainer(keys, children, partial(_construct_mapping, cls))


def _holds(store: Any, keys: Sequence[Any], children: Sequence[Any]) -> bool:
    return (
        isinstance(store, Mapping)
        and len(store) == len(keys)
        and all(key in store and store[key] is child for key, child in zip(keys, children, strict=True))
    )


def _build_wrapper(
    cls: type, state: State, name: str, build_store: Build, keys: Sequence[Any], children: Sequence[Any]
) -> Any:
    return build_instance(cls, {**state, name: build_store(keys, children)})


def _construct_mapping(cls: type, keys: Sequence[Any], children: Sequence[Any]) -> Any:
    items = build_dict(keys, children)
    for construct in (lambda: cls(items), lambda: cls(**items)):
        with contextlib.suppress(Exception):
            tree = construct()
            if tree.keys() == items.keys():
                return tree
    raise TypeError(
        f"{cls.__name__} keeps its items in no dict, and its constructor takes neither a dict nor keywords; "
        "pass dict(mapping) instead, or register the class with optree or torch"
    )


def open_record(tree: Any) -> OpenContainer:
    """Dataclasses and SimpleNamespace. A field that was never set stays unset."""
    names = [field.name for field in dataclasses.fields(tree)] if dataclasses.is_dataclass(tree) else vars(tree)
    items = {name: getattr(tree, name) for name in names if hasattr(tree, name)}
    return OpenContainer(tuple(items), tuple(items.values()), partial(_build_record, type(tree), state_of(tree, items)))


def _build_record(cls: type, state: State, keys: Sequence[Any], children: Sequence[Any]) -> Any:
    tree = build_instance(cls, state)
    for key, child in zip(keys, children, strict=True):
        object.__setattr__(tree, key, child)
    return tree


def build_dict(keys: Sequence[Any], children: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(keys, children, strict=True))


def build_list(keys: Sequence[Any], children: Sequence[Any]) -> list[Any]:
    return list(children)


def build_tuple(keys: Sequence[Any], children: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(children)


def _build_none(keys: Sequence[Any], children: Sequence[Any]) -> None:
    return None


BUILT_IN: dict[type, Opener] = {
    dict: lambda tree: OpenContainer(tuple(tree), tuple(tree.values()), build_dict),
    list: lambda tree: OpenContainer(range(len(tree)), tuple(tree), build_list),
    tuple: lambda tree: OpenContainer(range(len(tree)), tree, build_tuple),
    NoneType: lambda tree: OpenContainer((), (), _build_none),
    OrderedDict: open_dict,
    defaultdict: open_dict,
    deque: open_list,
}
