"""Every tree of the corpus, crossed with every function."""

import pickle

import pytest
import torch

import sapwood as sw
from sapwood.tree.paths import dotted
from sapwood.tree.walk import flatten
from tests.tree.corpus import CORPUS, TENSOR_CORPUS, picture

A, B, C = LEAVES = torch.arange(18.0).reshape(3, 2, 3).unbind()


@pytest.fixture(params=TENSOR_CORPUS)
def make(request):
    return TENSOR_CORPUS[request.param]


@pytest.fixture
def tree(make):
    """No test may change it."""
    tree = make(*LEAVES)
    before = picture(tree)
    yield tree
    assert picture(tree) == before


def assert_same(found, expected):
    assert picture(found) == picture(expected)


def test_leaves_items_and_get(tree):
    assert_same(sw.tree.leaves(tree), [A, B, C])
    assert_same([sw.tree.get(tree, *path) for path, _ in sw.tree.items(tree)], [A, B, C])


def test_flatten(tree, make):
    assert_same(flatten(tree)[1].unflatten([C, A, B]), make(C, A, B))


def test_map(tree, make):
    seen = []
    assert_same(sw.tree.map(lambda x: seen.append(x) or -x, tree), make(-A, -B, -C))
    assert_same(seen, [A, B, C])
    assert_same(sw.tree.map(torch.add, tree, make(C, A, B)), make(A + C, B + A, C + B))
    assert_same(sw.tree.map_tensors(torch.neg, tree), make(-A, -B, -C))


def test_to_device(tree, make):
    moved = sw.to_device(tree, "meta", dtype=torch.half)
    assert_same(moved, make(*(leaf.to("meta", torch.half) for leaf in LEAVES)))


def test_replace(tree, make):
    assert_same(sw.tree.replace(tree, -B, *sw.tree.items(tree)[1][0]), make(A, -B, C))


@pytest.mark.parametrize("dim", [0, 1])
def test_stack_and_unstack(tree, make, dim):
    rows = [tree, make(-A, -B, -C)]
    stacked = sw.tree.stack(rows, dim)
    assert_same(stacked, make(*(torch.stack([leaf, -leaf], dim) for leaf in LEAVES)))
    assert_same(sw.tree.unstack(stacked, dim), rows)


def test_transpose(tree, make):
    assert_same(sw.tree.transpose([tree, tree], sum), make(2 * A, 2 * B, 2 * C))


def test_unique(tree):
    assert sw.tree.unique(len, tree) == 2


def test_ravel(tree, make):
    flat, unravel = sw.tree.ravel(tree)
    assert flat.tolist() == list(range(18))
    if type(tree).__name__ != "mappingproxy":  # Python cannot pickle this class
        unravel = pickle.loads(pickle.dumps(unravel))
    assert_same(unravel(-flat), make(-A, -B, -C))


def test_extractor(tree):
    args, _ = sw.tree.extractor([path for path, _ in sw.tree.items(tree)])(tree)
    assert_same(args, LEAVES)


def test_show(tree, capsys):
    sw.show(tree)
    lines = capsys.readouterr().out.splitlines()
    shown = {line.split()[0] for line in lines if "float32" in line}
    assert shown == {dotted(path) for path, _ in sw.tree.items(tree)}


@pytest.mark.parametrize("make", CORPUS.values(), ids=CORPUS)
def test_leaves_that_are_no_tensors(make):
    assert_same(sw.tree.to_list(make(torch.tensor(1), "text", torch.ones(2))), make(1, "text", [1.0, 1.0]))
    assert_same(sw.to_device(make(A, "text", 3), "meta"), make(A.to("meta"), "text", 3))
    rows = [make(A, "x", 1), make(B, "y", 2)]
    assert_same(sw.tree.stack(rows), make(torch.stack([A, B]), ["x", "y"], [1, 2]))
    assert_same(sw.tree.unstack(sw.tree.stack(rows)), rows)
