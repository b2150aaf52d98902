"""Awkward trees, made around any three leaves, and a comparison that shares no code with the walker."""

import dataclasses
import functools
import types
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from collections.abc import Mapping

import numpy as np
import optree
import torch
from hypothesis import strategies as st
from tensordict import TensorDict, tensorclass
from torch.utils import _pytree
from transformers import BatchEncoding
from transformers.utils import ModelOutput

OPTREE_GLOBAL = vars(optree.registry)["__GLOBAL_NAMESPACE"]

Pair = namedtuple("Pair", "left right")


class TaggedPair(Pair):
    def __new__(cls, tag, both):
        pair = super().__new__(cls, *both)
        pair.tag = tag
        return pair


def named(base):
    """A subclass of `base` whose constructor takes other arguments."""

    class Named(base):
        def __new__(cls, name, *args):
            return super().__new__(cls, *args) if base is tuple else super().__new__(cls)

        def __init__(self, name, *args):
            if base is not tuple:
                super().__init__(*args)
            self.name = name

    Named.__name__ = Named.__qualname__ = f"Named{base.__name__.title()}"
    globals()[Named.__name__] = Named  # for pickle
    return Named


SUBCLASSES = {base: named(base) for base in (dict, list, tuple, deque, OrderedDict, defaultdict)}


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class EasyDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        vars(self).update(items)


class ReadOnly(Mapping):
    __slots__ = ("_items", "name")

    def __init__(self, name, items):
        self.name, self._items = name, items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Parallel(Mapping):
    """Keeps its items in no dict."""

    def __init__(self, **items):
        self._keys, self._values = list(items), list(items.values())

    def __getitem__(self, key):
        return dict(zip(self._keys, self._values, strict=True))[key]

    def __iter__(self):
        return iter(self._keys)

    def __len__(self):
        return len(self._keys)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    y: object
    x: object
    z: object = dataclasses.field(kw_only=True)


@dataclasses.dataclass
class Derived:
    x: object
    y: object
    seed: dataclasses.InitVar[object]
    z: object = dataclasses.field(init=False)
    unset: object = dataclasses.field(init=False, repr=False)

    def __post_init__(self, seed):
        self.z, self.note = seed, "kept"

    @functools.cached_property
    def doubled(self):
        return self.x * 2


@dataclasses.dataclass
class Output(ModelOutput):
    loss: object = None
    logits: object = None
    hidden: object = None


@tensorclass
class Sample:
    x: torch.Tensor
    y: torch.Tensor
    z: torch.Tensor


class Box:
    def __init__(self, name, parts):
        self.name, self.parts = name, list(parts)


class OptreeBox(Box):
    pass


class TorchBox(Box):
    pass


optree.register_pytree_node(OptreeBox, lambda box: (box.parts, box.name), OptreeBox, namespace=OPTREE_GLOBAL)
_pytree.register_pytree_node(TorchBox, lambda box: (box.parts, box.name), lambda parts, name: TorchBox(name, parts))


def state_dict(a, b, c):
    state = OrderedDict(z=a, y=b, x=c)
    state._metadata = {"": {"version": 2}}
    return state


def counter(**items):
    made = Counter()
    dict.update(made, items)
    return made


# Each gives a tree whose leaves are a, b and c, in that order.
CORPUS = {
    "dict": lambda a, b, c: {"z": c, "x": a, "y": b},
    "mixed keys": lambda a, b, c: {"a": c, 2: b, 1: a},
    "unsortable keys": lambda a, b, c: {2j: a, 1j: b, 3j: c},
    "nested": lambda a, b, c: [(), {"k": (a, None), "empty": {}}, [[b], []], None, c],
    "namedtuple": lambda a, b, c: Pair(a, Pair(b, c)),
    "namedtuple subclass": lambda a, b, c: TaggedPair("tag", (a, [b, c])),
    "struct sequence": lambda a, b, c: (torch.return_types.max((a, b)), c),
    "state dict": state_dict,
    "defaultdict": lambda a, b, c: defaultdict(list, z=c, x=a, y=b),
    "deque": lambda a, b, c: deque([a, b, c], maxlen=5),
    "dict subclass": lambda a, b, c: SUBCLASSES[dict]("n", {"z": a, "y": b, "x": c}),
    "list subclass": lambda a, b, c: SUBCLASSES[list]("n", [a, b, c]),
    "tuple subclass": lambda a, b, c: SUBCLASSES[tuple]("n", [a, b, c]),
    "deque subclass": lambda a, b, c: SUBCLASSES[deque]("n", [a, b, c], 3),
    "OrderedDict subclass": lambda a, b, c: SUBCLASSES[OrderedDict]("n", {"z": a, "y": b, "x": c}),
    "defaultdict subclass": lambda a, b, c: SUBCLASSES[defaultdict]("n", int, {"z": a, "y": b, "x": c}),
    "Counter": lambda a, b, c: counter(z=a, y=b, x=c),
    "AttrDict": lambda a, b, c: AttrDict(z=a, y=b, x=c),
    "EasyDict": lambda a, b, c: EasyDict(z=a, y=b, x=c),
    "UserDict": lambda a, b, c: UserDict(z=a, y=UserList([b, c])),
    "ChainMap": lambda a, b, c: ChainMap({"z": a, "y": b, "x": c}),
    "mappingproxy": lambda a, b, c: types.MappingProxyType({"z": a, "y": b, "x": c}),
    "read-only Mapping": lambda a, b, c: ReadOnly("n", {"z": a, "y": b, "x": c}),
    "Mapping of keywords": lambda a, b, c: Parallel(z=a, y=b, x=c),
    "frozen dataclass": lambda a, b, c: Frozen(a, b, z=c),
    "init=False": Derived,
    "SimpleNamespace": lambda a, b, c: types.SimpleNamespace(z=a, y=b, x=c),
    "BatchEncoding": lambda a, b, c: BatchEncoding({"z": a, "y": b, "x": c}, n_sequences=2),
    "ModelOutput": lambda a, b, c: Output(logits=a, hidden=(b, c)),
    "optree": lambda a, b, c: OptreeBox("n", [a, b, c]),
    "torch": lambda a, b, c: TorchBox("n", [a, b, c]),
}

# These hold only tensors.
TENSOR_CORPUS = CORPUS | {
    "TensorDict": lambda a, b, c: TensorDict({"z": a, "y": {"b": b, "a": c}}, batch_size=a.shape[:-1]),
    "tensorclass": lambda a, b, c: Sample(a, b, c, batch_size=a.shape[:-1]),
}


def picture(tree):
    """Everything that can be seen of `tree`, as plain values that compare."""
    if isinstance(tree, torch.Tensor):
        return tree.dtype, tree.shape, "meta" if tree.is_meta else tree.tolist()
    if isinstance(tree, np.ndarray):
        return tree.dtype, tree.tolist()
    if isinstance(tree, TensorDict | Sample):
        return type(tree), tree.batch_size, [(key, picture(tree.get(key))) for key in list(tree.keys())]
    if tree is None or isinstance(tree, int | float | str | type):
        return tree
    names = [*getattr(tree, "__dict__", ()), *getattr(tree, "__slots__", ()), "maxlen", "default_factory"]
    seen = {name: picture(getattr(tree, name)) for name in names if hasattr(tree, name)}
    if isinstance(tree, Mapping):
        return type(tree), seen, [(key, picture(value)) for key, value in tree.items()]
    if isinstance(tree, list | tuple | deque):
        return type(tree), seen, [picture(item) for item in tree]
    return type(tree), seen


def plain_trees(leaves):
    """Trees of the containers that optree opens too."""
    keys = st.text("abc", max_size=2) | st.integers(0, 3)
    return st.recursive(
        leaves | st.none(),
        lambda trees: st.one_of(
            st.lists(trees, max_size=3),
            st.lists(trees, max_size=3).map(tuple),
            st.lists(trees, max_size=3).map(deque),
            st.builds(Pair, trees, trees),
            st.dictionaries(keys, trees, max_size=3),
            st.dictionaries(keys, trees, max_size=3).map(OrderedDict),
            st.dictionaries(keys, trees, max_size=3).map(lambda items: defaultdict(list, items)),
        ),
        max_leaves=10,
    )
