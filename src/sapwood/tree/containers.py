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


class Node(NamedTuple):
    """An open container. `build(keys, children)` makes another like it, and pickles if its class does."""

    keys: Sequence[Any]
    children: Sequence[Any]
    build: Build


Opener = Callable[[Any], Node]


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> tuple[str, ...]:
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return tuple(member.__name__ for member in members if isinstance(member, MemberDescriptorType))


@functools.lru_cache(maxsize=1024)
def _allocator(cls: type) -> Callable[..., Any]:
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


def blank(cls: type, state: State, *args: Any) -> Any:
    tree = _allocator(cls)(cls, *args)
    for name, value in state.items():
        if name in _slots(cls):
            object.__setattr__(tree, name, value)
        else:
            vars(tree)[name] = value
    return tree


def _is_plain_namedtuple(cls: Any) -> bool:
    """Whether `list(tree)` opens an instance, and `tuple.__new__` is all that it takes to build one."""
    is_bare = issubclass(cls, tuple) and not cls.__dictoffset__ and _allocator(cls) is tuple.__new__
    return is_bare and hasattr(cls, "_fields") and cls.__iter__ is tuple.__iter__


def open_namedtuple(tree: Any) -> Node:
    keys = tree._fields if len(tree._fields) == len(tree) else range(len(tree))
    return Node(keys, tuple(tree), partial(_build_plain_tuple, tuple.__new__, type(tree)))


def tuple_opener(cls: type) -> Opener:
    """Namedtuples, struct sequences (what `torch.max` returns) and other subclasses of tuple."""
    if _is_plain_namedtuple(cls):
        return open_namedtuple
    fields = getattr(cls, "__match_args__" if hasattr(cls, "n_sequence_fields") else "_fields", None)
    stateless = None if cls.__dictoffset__ else partial(_build_plain_tuple, _allocator(cls), cls)

    def opener(tree: Any) -> Node:
        children = tuple.__getitem__(tree, slice(None))
        keys = fields if fields and len(fields) == len(children) else range(len(children))
        return Node(keys, children, stateless or partial(_build_tuple, cls, state_of(tree)))

    return opener


def _build_plain_tuple(new: Callable[..., Any], cls: type, keys: Sequence[Any], children: Sequence[Any]) -> Any:
    return new(cls, children)


def _build_tuple(cls: type, state: State, keys: Sequence[Any], children: Sequence[Any]) -> Any:
    return blank(cls, state, children)


def list_opener(cls: type) -> Opener:
    """Subclasses of list, deque and UserList."""

    def opener(tree: Any) -> Node:
        if isinstance(tree, UserList):
            children = tuple(tree.data)
            build = partial(_build_wrapper, cls, state_of(tree, ("data",)), "data", build_list)
        elif isinstance(tree, deque):
            children, build = tuple(deque.__iter__(tree)), partial(_build_deque, cls, state_of(tree), tree.maxlen)
        else:
            children, build = tuple(list.__iter__(tree)), partial(_build_list_subclass, cls, state_of(tree))
        return Node(range(len(children)), children, build)

    return opener


def _build_list_subclass(cls: type, state: State, keys: Sequence[Any], children: Sequence[Any]) -> Any:
    tree = blank(cls, state)
    list.extend(tree, children)
    return tree


def _build_deque(cls: type, state: State, maxlen: int | None, keys: Sequence[Any], children: Sequence[Any]) -> Any:
    tree = blank(cls, state)
    deque.__init__(tree, children, maxlen)
    return tree


def dict_opener(cls: type) -> Opener:
    """Subclasses of dict, and those among them whose items are attributes too (EasyDict, ModelOutput)."""
    base: Any = OrderedDict if issubclass(cls, OrderedDict) else dict

    def opener(tree: Any) -> Node:
        keys, children = tuple(base.keys(tree)), tuple(base.values(tree))
        attributes = vars(tree) if cls.__dictoffset__ else {}
        if attributes is tree:
            return Node(keys, children, partial(_build_own_namespace, cls, base))
        mirrored = {name for name, value in attributes.items() if dict.get(tree, name, tree) is value}
        factory = tree.default_factory if isinstance(tree, defaultdict) else None
        state = state_of(tree, mirrored)
        return Node(keys, children, partial(_build_dict_subclass, cls, base, state, bool(mirrored), factory))

    return opener


def _build_dict_subclass(
    cls: type, base: Any, state: State, mirrored: bool, factory: Any, keys: Sequence[Any], children: Sequence[Any]
) -> Any:
    items = dict(zip(keys, children, strict=True))
    if mirrored:
        state = state | {key: child for key, child in items.items() if isinstance(key, str) and state.get(key) is None}
    tree = blank(cls, state)
    if factory is not None:
        defaultdict.__init__(tree, factory)
    for key, child in items.items():
        base.__setitem__(tree, key, child)
    return tree


def _build_own_namespace(cls: type, base: Any, keys: Sequence[Any], children: Sequence[Any]) -> Any:
    """A dict whose `__init__` says `self.__dict__ = self`."""
    tree = _build_dict_subclass(cls, base, {}, False, None, keys, children)
    object.__setattr__(tree, "__dict__", tree)
    return tree


def mapping_opener(cls: type) -> Opener:
    """Any other Mapping. Most keep their items in one dict, as UserDict and BatchEncoding do: that is swapped."""

    def opener(tree: Any) -> Node:
        keys = tuple(tree)
        children = tuple(tree[key] for key in keys)
        state = state_of(tree)
        stores = [name for name, value in state.items() if value is not tree and _holds(value, keys, children)]
        if stores and (keys or len(stores) == 1):
            build_store = _mapping_builder(state.pop(stores[0]))
            return Node(keys, children, partial(_build_wrapper, cls, state, stores[0], build_store))
        if dataclasses.is_dataclass(cls):
            return record_opener(cls)(tree)
        if keys and all(key in state and state[key] is child for key, child in zip(keys, children, strict=True)):
            return Node(keys, children, partial(_build_record, cls, state_of(tree, keys)))
        return Node(keys, children, partial(_construct_mapping, cls))

    return opener


def _holds(store: Any, keys: Sequence[Any], children: Sequence[Any]) -> bool:
    return (
        isinstance(store, Mapping)
        and len(store) == len(keys)
        and all(key in store and store[key] is child for key, child in zip(keys, children, strict=True))
    )


def _mapping_builder(store: Any) -> Build:
    if type(store) is dict:
        return build_dict
    return (dict_opener if isinstance(store, dict) else mapping_opener)(type(store))(store).build


def _build_wrapper(
    cls: type, state: State, name: str, build_store: Build, keys: Sequence[Any], children: Sequence[Any]
) -> Any:
    return blank(cls, {**state, name: build_store(keys, children)})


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


def record_opener(cls: type) -> Opener:
    """Dataclasses and SimpleNamespace. A field that was never set stays unset."""
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else None

    def opener(tree: Any) -> Node:
        items = vars(tree) if fields is None else {name: getattr(tree, name) for name in fields if hasattr(tree, name)}
        return Node(tuple(items), tuple(items.values()), partial(_build_record, cls, state_of(tree, items)))

    return opener


def _build_record(cls: type, state: State, keys: Sequence[Any], children: Sequence[Any]) -> Any:
    tree = blank(cls, state)
    for key, child in zip(keys, children, strict=True):
        object.__setattr__(tree, key, child)
    return tree


def with_attribute(record: Any, name: str, value: Any) -> Any:
    """A shallow copy of `record` whose attribute `name` is `value`."""
    return blank(type(record), {**state_of(record), name: value})


def build_dict(keys: Sequence[Any], children: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(keys, children, strict=True))


def build_list(keys: Sequence[Any], children: Sequence[Any]) -> list[Any]:
    return list(children)


def build_tuple(keys: Sequence[Any], children: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(children)


def _build_none(keys: Sequence[Any], children: Sequence[Any]) -> None:
    return None


BUILT_IN: dict[type, Opener] = {
    dict: lambda tree: Node(tuple(tree), tuple(tree.values()), build_dict),
    list: lambda tree: Node(range(len(tree)), tuple(tree), build_list),
    tuple: lambda tree: Node(range(len(tree)), tree, build_tuple),
    NoneType: lambda tree: Node((), (), _build_none),
    OrderedDict: dict_opener(OrderedDict),
    defaultdict: dict_opener(defaultdict),
    deque: list_opener(deque),
}
