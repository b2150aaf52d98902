import numpy as np
import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sapwood as sw
from tests.tree.corpus import picture, plain_trees


@given(plain_trees(st.integers(-9, 9)))
def test_transpose_agrees_with_optree(tree):
    other = optree.tree_map(str, tree)
    assert picture(sw.tree.transpose((tree, other))) == picture(optree.tree_map(lambda *pair: pair, tree, other))


@given(plain_trees(st.text(max_size=1) | st.integers(0, 3).map(torch.ones)), st.integers(1, 3), st.integers(-2, 1))
def test_unstack_undoes_stack(tree, count, dim):
    rows = [{"tree": tree, "row": torch.tensor([row])} for row in range(count)]
    assert picture(sw.tree.unstack(sw.tree.stack(rows, dim), dim)) == picture(rows)


def test_transpose_takes_none_for_a_leaf():
    steps = [{"loss": 1, "val": None, "lr": None}, {"loss": None, "val": 2, "lr": None}]
    assert sw.tree.transpose(steps) == {"loss": [1, None], "val": [None, 2], "lr": None}
    assert sw.tree.transpose(steps, len) == {"loss": 2, "val": 2, "lr": None}
    assert sw.tree.transpose(steps, is_leaf=lambda part: part is None)["lr"] == [None, None]
    with pytest.raises(ValueError, match="at 'a': tree 0 has None where tree 1 has a dict"):
        sw.tree.transpose([{"a": None}, {"a": {"b": 1}}])


def test_transpose():
    assert sw.tree.transpose([{}, {}]) == {}
    assert list(sw.tree.transpose({"z": [1], "a": [2]})[0].items()) == [("z", 1), ("a", 2)]
    ragged = sw.tree.transpose([{"a": [1]}, {"a": [2, 3]}], is_leaf=lambda part: isinstance(part, list))
    assert ragged == {"a": [[1], [2, 3]]}


@pytest.mark.parametrize(
    ("trees", "error", "message"),
    [
        ([{"a": 1, "b": 2}, {"a": 3, "c": 4}], ValueError, "tree 0 has the key 'b' where tree 1 has the key 'c'"),
        ({"x": {"a": 1}, "y": {"a": [1]}}, ValueError, "at 'a': tree 'x' has an int where tree 'y' has a list"),
        ([], ValueError, "at least one tree"),
        (torch.ones(2), TypeError, "list, tuple or dict of trees, found a Tensor"),
    ],
)
@pytest.mark.parametrize("fn", [sw.tree.transpose, sw.tree.stack])
def test_unlike_trees(fn, trees, error, message):
    with pytest.raises(error, match=message):
        fn(trees)


@pytest.mark.parametrize(("other", "found"), [(torch.ones(3), r"shape \(3,\)"), (None, "None"), (1, "an int")])
def test_leaves_that_do_not_stack(other, found):
    with pytest.raises(ValueError, match=rf"at 'x': tree 0 has shape \(2,\) and tree 1 has {found}"):
        sw.tree.stack([{"x": torch.ones(2)}, {"x": other}])


def test_stack_lists_what_is_no_tensor():
    rows = [{"a": np.ones(2), "s": "x", "n": None, "l": [1, 2]}, {"a": np.zeros(2), "s": None, "n": None, "l": [3, 4]}]
    stacked = sw.tree.stack(rows)
    assert (stacked["s"], stacked["n"], stacked["l"], type(stacked["a"])) == (["x", None], None, [[1, 3], [2, 4]], list)
    assert picture(sw.tree.unstack(stacked)) == picture(rows)


def test_unstack_undoes_a_data_loader():
    rows = [[torch.ones(2), "cat"], [torch.zeros(2), "dog"]]
    assert picture(sw.tree.unstack(torch.utils.data.default_collate(rows))) == picture(rows)


def test_unstack():
    assert sw.tree.unstack({"x": np.arange(2), "split": "val"}) == [{"x": 0, "split": "val"}, {"x": 1, "split": "val"}]
    with pytest.raises(ValueError, match="'id' has 3 and 'x' has 2"):
        sw.tree.unstack({"x": torch.ones(2), "id": list("abc")})
    with pytest.raises(ValueError, match=r"at 'x': shape \(\) has no dimension 0"):
        sw.tree.unstack({"x": torch.ones(())})
    with pytest.raises(ValueError, match="found none"):
        sw.tree.unstack({})
