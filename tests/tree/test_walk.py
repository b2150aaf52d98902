import dataclasses
import enum
import gc
import sys
import types
import weakref
from collections import OrderedDict

import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.utils import _pytree

import sapwood as sw
from sapwood.tree.walk import MAX_DEPTH, flatten
from tests.tree.corpus import OPTREE_GLOBAL, Box, Derived, Output, Pair, Parallel, picture, plain_trees

WALKS = {
    "map": lambda tree: sw.tree.map(lambda x: x, tree),
    "map of two": lambda tree: sw.tree.map(lambda x, _: x, tree, tree),
    "items": sw.tree.items,
    "to_device": lambda tree: sw.to_device(tree, "cpu"),
    "ravel": lambda tree: (made := sw.tree.ravel(tree))[1](made[0]),
    "stack": lambda tree: sw.tree.stack([tree, tree]),
    "unstack": sw.tree.unstack,
    "show": lambda tree: sw.show(tree, "tree"),
}


def nest(depth):
    tree = torch.ones(1)
    for level in range(depth):
        tree = [tree] if level % 2 else Pair(tree, None)
    return tree


@given(plain_trees(st.integers()))
def test_agrees_with_optree(tree):
    assert sw.tree.leaves(tree) == optree.tree_leaves(tree)
    assert [path for path, _ in sw.tree.items(tree)] == [
        tuple(getattr(entry, "field", entry.entry) for entry in accessor) for accessor in optree.tree_accessors(tree)
    ]
    assert picture(sw.tree.map(str, tree)) == picture(optree.tree_map(str, tree))
    assert picture(sw.tree.map(max, tree, tree)) == picture(tree)

    def is_list(part):
        return isinstance(part, list)

    assert picture(sw.tree.map(repr, tree, is_leaf=is_list)) == picture(optree.tree_map(repr, tree, is_leaf=is_list))


@pytest.mark.parametrize("walk", WALKS.values(), ids=WALKS)
def test_cycles_and_depth(walk):
    tree = {"a": {"b": []}}
    tree["a"]["b"].append(tree["a"])
    with pytest.raises(ValueError, match=r"cycle: 'a\.b\.0' is the dict at 'a' again"):
        walk(tree)
    walk(nest(MAX_DEPTH))
    with pytest.raises(ValueError, match="deeper than the limit of 256 levels"):
        walk(nest(MAX_DEPTH + 1))


def test_a_shared_container_is_no_cycle():
    shared = [1]
    assert sw.tree.map(str, [shared, shared]) == [["1"], ["1"]]


def test_what_is_a_leaf():
    @dataclasses.dataclass(eq=False)
    class Net(torch.nn.Module):
        width: int

    class Colour(tuple, enum.Enum):
        RED = (1, 0, 0)

    leaves = [Net(1), torch.nn.ModuleDict(), Derived, Box("b", []), {1}, "ab", b"ab", torch.Size([2]), Colour.RED]
    assert all(found is leaf for found, leaf in zip(sw.tree.leaves(leaves), leaves, strict=True))


def test_a_class_can_be_registered_after_it_was_seen():
    class ForTorch(Box):
        pass

    @dataclasses.dataclass
    class ForOptree:
        child: int
        static: str

    tree = [ForTorch("n", [1]), ForOptree(2, "s")]
    assert sw.tree.leaves(tree) == [tree[0], 2, "s"]
    _pytree.register_pytree_node(ForTorch, lambda box: (box.parts, None), lambda parts, _: ForTorch("n", parts))
    optree.register_pytree_node(
        ForOptree, lambda x: ([x.child], x.static, ["child"]), lambda s, c: ForOptree(*c, s), namespace=OPTREE_GLOBAL
    )
    assert sw.tree.items(tree) == [((0, 0), 1), ((1, "child"), 2)]


def test_a_spec_is_a_snapshot_that_holds_no_leaf():
    batch = OrderedDict(x=Output(logits=torch.ones(1)), y=Derived(1, 2, 3))
    alive = weakref.ref(batch["x"].logits)
    spec = flatten(batch)[1]
    batch.pop("x")
    gc.collect()
    assert alive() is None
    assert spec.unflatten([9, 8, 7, 6])["x"].logits == 9
    with pytest.raises(ValueError, match="expected 4 leaves for this tree, found 1"):
        spec.unflatten([1])


def test_a_cached_property_is_computed_again():
    record = Derived(1, 2, 3)
    assert record.doubled == 2
    assert sw.tree.map(lambda x: x * 10, record).doubled == 20


def test_a_mapping_that_cannot_be_built_is_named():
    class Stubborn(Parallel):
        def __init__(self, one, two):
            super().__init__(a=one, b=two)

    assert sw.tree.leaves(Stubborn(1, 2)) == [1, 2]
    with pytest.raises(TypeError, match=r"cannot rebuild the Stubborn at 'x\.0': .* pass dict\(mapping\)"):
        sw.tree.map(str, {"x": [Stubborn(1, 2)]})


def test_a_tensordict_keeps_what_it_can():
    rows = [TensorDict({"x": torch.ones(3), "id": name, "none": {}}, device="cpu") for name in "ab"]
    batch = sw.tree.stack(rows)
    batch.names = ["row"]
    moved = sw.to_device(batch.lock_(), "meta")
    assert (moved.device.type, moved.batch_size, moved.names, moved.is_locked) == ("meta", (2,), ["row"], True)
    assert (moved["id"], moved[1]["id"]) == (["a", "b"], "b")
    assert [row["id"] for row in sw.tree.unstack(batch)] == ["a", "b"]
    assert sw.tree.map_tensors(torch.sum, batch).batch_size == ()
    assert sw.tree.map_tensors(lambda x: x[:1], batch.exclude("id")).batch_size == (1,)
    assert sw.tree.to_list(batch)["x"] == [[1.0] * 3] * 2
    assert sw.tree.replace(batch, torch.ones(2), "new").batch_size == (2,)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": [1, 2], "c": 3}, "at the root: tree 0 has the key 'b' where tree 1 has the key 'c'"),
        ({"a": [1, 2], "b": None, "c": 3}, "tree 0 has no such key where tree 1 has the key 'c'"),
        ({"a": [1], "b": None}, "at 'a': tree 0 has 2 items where tree 1 has 1"),
        ({"a": (1, 2), "b": None}, "at 'a': tree 0 has a list where tree 1 has a tuple"),
        ({"a": [1, 2], "b": 3}, "at 'b': tree 0 has None where tree 1 has an int"),
    ],
)
def test_trees_that_differ(other, message):
    with pytest.raises(ValueError, match=message):
        sw.tree.map(max, {"a": [1, 2], "b": None}, other)


@pytest.mark.parametrize("name", ["optree", "tensordict"])
@pytest.mark.parametrize("walk", WALKS.values(), ids=WALKS)
def test_a_scripts_own_module_is_not_taken_for_the_library_of_that_name(monkeypatch, name, walk):
    batch = types.SimpleNamespace(b=torch.ones(2), a=torch.zeros(2))
    expected = repr(walk(batch))
    monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    assert repr(walk(batch)) == expected
