import collections
import copy
import json
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sapwood import space
from sapwood.space import Choice, Node, Scope


class Add(nn.Module):
    def __init__(self, amount):
        super().__init__()
        self.amount = amount

    def forward(self, x, times=1):
        return x + self.amount * times


class Cell(Scope):
    def __init__(self, *layers, key=None):
        super().__init__(key)
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x)


def choice(size, key=None, unit=1):
    return Choice([Add(unit * index) for index in range(size)], key)


def network():
    return nn.Sequential(Cell(choice(2, "a"), Cell(choice(3, "b", 10), key="inner"), key="outer"), choice(2, "a", 100))


def keys(mutables):
    return [mutable.key for mutable in mutables]


def test_default_keys_count_from_one():
    for _ in range(2):
        space.reset_keys()
        assert keys([choice(1), choice(1, "named"), Cell(), choice(1, 7)]) == ["Choice1", "named", "Cell2", "7"]


def test_the_tree():
    root = space.of(network())
    assert (root.mutable, root.type()) == (None, type(None))
    assert [child.type() for child in root.children] == [Cell, Choice]
    assert keys(root) == ["outer", "a", "inner", "b"]
    assert keys(root.traverse("post", deduplicate=False)) == ["a", "b", "inner", "outer", "a"]
    assert keys(root.children[0].children[1]) == ["inner", "b"]
    assert keys(space.of(choice(2, "alone"))) == ["alone"]
    with pytest.raises(ValueError, match="order: expected 'pre' or 'post', found 'in'"):
        root.traverse("in")


@given(st.lists(st.tuples(st.integers(0, 20), st.sampled_from("abcde")), max_size=15))
def test_traversal_agrees_with_recursion(additions):
    nodes = [Node(None)]
    for parent, key in additions:
        nodes.append(nodes[parent % len(nodes)].add_child(Scope(key)))

    def walk(node, order):
        own, below = [node.mutable] if node.mutable else [], [m for child in node.children for m in walk(child, order)]
        return own + below if order == "pre" else below + own

    for order in ("pre", "post"):
        expected = walk(nodes[0], order)
        assert list(nodes[0].traverse(order, deduplicate=False)) == expected
        first = [m for index, m in enumerate(expected) if m.key not in keys(expected[:index])]
        assert list(nodes[0].traverse(order)) == first


def test_any_depth():
    model = leaf = choice(2, "leaf")
    for _ in range(3000):
        model = Cell(model)
    root = space.of(model)
    root.apply({"leaf": 1})
    assert (len(list(root)), next(root.traverse("post")), leaf.index) == (3001, leaf, 1)


def test_each_decision_runs_its_candidates():
    model = network()
    root = space.of(model)
    outputs = []
    for decisions in json.loads(json.dumps(list(root.grid()))):
        root.apply(decisions)
        outputs.append(model(0))
    assert (root.size(), outputs) == (6, [0, 10, 20, 101, 111, 121])
    assert model[1](0, times=2) == 200


def test_empty_and_huge_spaces():
    empty, huge = space.of(nn.ReLU()), space.of(nn.Sequential(*(choice(2) for _ in range(200))))
    assert (empty.size(), list(empty.grid()), empty.sample(0)) == (1, [{}], {})
    assert (huge.size(), set(next(huge.grid()).values())) == (2**200, {0})


def test_samples_are_uniform_and_depend_on_the_seed_alone():
    root, state = space.of(network()), random.getstate()
    counts = collections.Counter(tuple(root.sample(seed).values()) for seed in range(600))
    assert len(counts) == 6
    assert min(counts.values()) > 70
    assert root.sample(np.int64(5)) == space.of(network()).sample(5)
    assert random.getstate() == state


def test_a_decision_survives_saving_and_copying():
    model, other = network(), network()
    space.of(model).apply({"a": np.int64(1), "b": torch.tensor(2)})
    other.load_state_dict(model.state_dict())
    assert [m(0) for m in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)))] == [121] * 3


@pytest.mark.parametrize(
    ("decisions", "message"),
    [
        ({"a": 1}, "no decision for 'b'$"),
        ({"a": 1, "b": 1, "outer": 0}, "no choice has the key 'outer'$"),
        ({"a": 1, "c": 1}, r"call reset_keys\(\)"),
        *(({"a": 1, "b": bad}, "for 'b': expected an index from 0 to 2, found") for bad in (3, -1, True, 1.0, "1")),
    ],
)
def test_bad_decisions_change_nothing(decisions, message):
    model = network()
    with pytest.raises(ValueError, match=message):
        space.of(model).apply(decisions)
    assert model(0) == 0


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Cell(choice(2, "a"), choice(3, "a")), ValueError, "'a' names both a choice among 2 .* among 3"),
        (lambda: Cell(choice(2, "a"), key="a"), ValueError, "'a' names both a scope and a choice"),
        (lambda: Choice([choice(2, "in")], "out"), ValueError, "'in' lies inside a candidate of the choice 'out'"),
        (lambda: Choice([]), ValueError, "at least one candidate"),
        (lambda: Choice([nn.ReLU(), torch.relu]), TypeError, r"candidate 1: expected an nn\.Module"),
        (lambda: Choice(nn.ReLU()), TypeError, "expected a list of modules as candidates, found ReLU"),
        (lambda: Scope(nn.ReLU()), TypeError, "expected a string as the key of a Scope, found ReLU"),
        (list, TypeError, r"expected an nn\.Module, found list"),
    ],
)
def test_bad_spaces(make, error, message):
    with pytest.raises(error, match=message):
        space.of(make())
