import types
from collections import defaultdict

import pytest
import torch

import sapwood as sw
from tests.tree.corpus import CORPUS, Box, Derived, Frozen, Output, Pair


def test_get():
    tree = {"p": Pair(1, [2, 3]), "t": torch.eye(2), "box": Box("n", [4]), ("a", "b"): 5, "out": Output(logits=6)}
    assert sw.tree.get(tree) is tree
    assert sw.tree.get(tree, "p", "right", -1) == sw.tree.get(tree, "p", 1, 1) == 3
    assert sw.tree.get(tree, "t", "shape", 0) == 2
    assert sw.tree.get(tree, "t", 1, 1) == 1
    assert sw.tree.get(tree, "box", "parts", 0) == 4
    assert sw.tree.get(tree, ("a", "b")) == 5
    assert (sw.tree.get(tree, "out", 0), sw.tree.get(tree, "out", "loss")) == (6, None)


@pytest.mark.parametrize(
    ("part", "key", "error", "message"),
    [
        ({"x": 1}, "values", KeyError, "the dict at 'a' has no key 'values'; its keys are 'x'"),
        (type("DotDict", (dict,), {"__getattr__": dict.get})(), "x", KeyError, "has no key 'x'"),
        (torch.ones(2), "x", AttributeError, "the Tensor at 'a' has no attribute 'x'"),
        (defaultdict(list), "x", KeyError, "has no key 'x'"),
        ([1, 2], 2, IndexError, "the list at 'a' has 2 items"),
        ([1, 2], "count", TypeError, "takes an integer index, found 'count'"),
        (Frozen(1, 2, z=3), "w", AttributeError, "no attribute 'w'; its fields are 'y', 'x', 'z'"),
        ("text", 0, IndexError, "the str at 'a' has no such index"),
        (None, "x", TypeError, "'a' is None"),
    ],
)
def test_a_path_that_leads_nowhere(part, key, error, message):
    for call in (lambda: sw.tree.get({"a": part}, "a", key), lambda: sw.tree.replace({"a": part}, 0, "a", key, "b")):
        with pytest.raises(error, match=f"nothing at 'a.{key}': .*{message}"):
            call()


def test_replace_shares_what_is_off_the_path():
    tree = {"a": (1, Pair(2, 3)), "b": []}
    found = sw.tree.replace(tree, 9, "a", -1, "left")
    assert found == {"a": (1, Pair(9, 3)), "b": []}
    assert found["b"] is tree["b"]
    assert sw.tree.replace(tree, 9) == 9


@pytest.mark.parametrize(
    "name", ["dict", "state dict", "AttrDict", "EasyDict", "read-only Mapping", "SimpleNamespace", "BatchEncoding"]
)
def test_replace_adds_a_last_key(name):
    tree = CORPUS[name](1, 2, 3)
    grown = sw.tree.replace(tree, 4, "zz")
    assert (type(grown), sw.tree.leaves(grown), sw.tree.leaves(tree)) == (type(tree), [1, 2, 3, 4], [1, 2, 3])


def test_replace_sets_attributes_in_a_copy():
    assert sw.tree.replace(Output(logits=1), 2, "loss").loss == 2
    assert sw.tree.replace(Derived(1, 2, 3), 4, "unset").unset == 4
    box = Box("n", [1])
    assert (sw.tree.replace(box, 2, "parts", 0).parts, box.parts) == ([2], [1])


@pytest.mark.parametrize(
    ("part", "key", "error"),
    [
        ([1], 1, IndexError),
        (Pair(1, 2), "middle", AttributeError),
        (Derived(1, 2, 3), "misspelt", AttributeError),
        (types.SimpleNamespace(), 0, TypeError),
        (torch.ones(2), 0, TypeError),
        (torch.ones(2), "grad", TypeError),
        (torch.nn.Linear(1, 1), "weight", TypeError),
    ],
)
def test_what_replace_refuses(part, key, error):
    with pytest.raises(error, match="at 'a'"):
        sw.tree.replace({"a": part}, 0, "a", key)
