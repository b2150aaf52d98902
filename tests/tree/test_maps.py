import math
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch

import sapwood as sw
from tests.tree.corpus import Pair


def test_other_trees_pair_by_key_and_may_go_deeper():
    found = sw.tree.map(lambda a, b: (a, b), {"y": 1, "x": 2}, OrderedDict(x=[3], y=4))
    assert list(found.items()) == [("y", (1, 4)), ("x", (2, [3]))]


@pytest.mark.parametrize("options", [{}, {"is_leaf": lambda part: False}])
@pytest.mark.parametrize("leaf", ["text", {1}])
def test_an_error_keeps_its_type_and_gains_the_path(options, leaf):
    with pytest.raises(TypeError) as caught:
        sw.tree.map(abs, {"a": [1, Pair(2, leaf)]}, **options)
    assert caught.value.__notes__ == ["raised for the leaf at 'a.1.right'"]


def test_map_tensors_passes_the_rest_through():
    others = ["text", 1, np.ones(2), None]
    found = sw.tree.map_tensors(torch.add, [torch.ones(1), *others], [torch.ones(1), "other", 2, 3, None])
    assert found[0].item() == 2
    assert all(a is b for a, b in zip(found[1:], others, strict=True))


def test_unique():
    tree = {"x": torch.ones(4, 2), "y": [torch.ones(4), torch.ones(5)]}
    assert sw.tree.unique(lambda x: x.device, tree) == torch.device("cpu")
    assert sw.tree.unique(lambda x: x.ravel()[:2], tree).tolist() == [1, 1]
    assert sw.tree.unique(len, {"a": [1, 2], "b": [3, 4]}, is_leaf=lambda part: isinstance(part, list)) == 2
    with pytest.raises(ValueError, match=r"'x' gives 4 and 'y\.1' gives 5"):
        sw.tree.unique(len, tree)
    with pytest.raises(ValueError, match="at least one leaf"):
        sw.tree.unique(len, {"a": None})
    assert sw.tree.unique(len, {"b": 3, "a": "four"}, check=False) == 4


def test_unique_takes_nan_for_one_value():
    assert math.isnan(sw.tree.unique(float, ["nan", "nan"]))
    assert sw.tree.unique(torch.sqrt, [-torch.ones(2), -torch.ones(2)]).isnan().all()
    with pytest.raises(ValueError, match="expected one value"):
        sw.tree.unique(torch.sqrt, [-torch.ones(2), torch.tensor([-1.0, 1.0])])


def test_an_error_in_a_namedtuple_names_the_field():
    Pair = namedtuple("Pair", "left right")
    with pytest.raises(ZeroDivisionError) as caught:
        sw.tree.map(lambda leaf: 1 / leaf, Pair(1, Pair([1], 0)))
    assert caught.value.__notes__ == ["raised for the leaf at 'right.right'"]
