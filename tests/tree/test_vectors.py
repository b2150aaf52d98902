import pickle

import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from optree.integrations.torch import tree_ravel
from torch import nn

import sapwood as sw
from tests.tree.corpus import Box, Frozen, picture, plain_trees

DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float16, torch.float32, torch.complex64]


def tensor(shape, dtype):
    shape = torch.Size(shape)
    return torch.arange(shape.numel()).reshape(shape).to(dtype).permute(tuple(reversed(range(len(shape)))))


TENSORS = st.builds(tensor, st.lists(st.integers(0, 3), max_size=3), st.sampled_from(DTYPES))


@given(plain_trees(TENSORS), TENSORS)
def test_agrees_with_optree(branch, leaf):
    for tree in (branch, [leaf, branch], [leaf, leaf]):
        (flat, unravel), (expected, their_unravel) = sw.tree.ravel(tree), tree_ravel(tree)
        assert picture(flat) == picture(expected)
        assert picture(pickle.loads(pickle.dumps(unravel))(flat)) == picture(their_unravel(flat)) == picture(tree)
        assert picture(sw.tree.ravel(tree, out=torch.empty_like(flat))[0]) == picture(flat)


def test_the_vector_is_a_copy():
    leaf = torch.ones(2)
    sw.tree.ravel(leaf)[0].zero_()
    assert leaf.tolist() == [1, 1]


def test_what_unravel_takes():
    unravel = sw.tree.ravel([torch.ones(2), torch.ones(1, 1)])[1]
    assert [leaf.tolist() for leaf in unravel(torch.arange(6)[::2])] == [[0, 2], [[4]]]
    with pytest.raises(ValueError, match=r"shape \(3,\), found shape \(1, 3\)"):
        unravel(torch.ones(1, 3))
    with pytest.raises(ValueError, match="expected a tensor, found a list"):
        unravel([1, 2, 3])
    with pytest.raises(ValueError, match=r"expected dtype torch\.float32, .* found torch\.float64"):
        sw.tree.ravel([torch.ones(1), torch.tensor(1)])[1](torch.ones(2).double())
    with pytest.raises(ValueError, match=r"shape \(0,\)"):
        sw.tree.ravel({})[1](torch.ones(1))


@pytest.mark.parametrize("other", [torch.ones(2, 2), torch.ones(3), torch.ones(3, 1, dtype=torch.int32)])
def test_transforms(other):
    tree = {"a": torch.randn(2, 2, requires_grad=True), "b": other}
    flat, unravel = sw.tree.ravel(tree)
    unravel(flat * 3)["a"].sum().backward()
    assert tree["a"].grad.tolist() == [[3, 3], [3, 3]]
    slope = torch.func.grad(lambda x: unravel(x)["a"].square().sum())(flat.detach())
    assert slope.tolist() == [*(2 * flat[:4]).tolist(), *[0] * other.numel()]
    rows = torch.stack([flat, flat * 2]).detach()
    assert torch.equal(torch.vmap(lambda row: sw.tree.ravel(unravel(row))[0])(rows), rows)
    assert torch.func.grad(lambda a: sw.tree.ravel([a, other])[0].sum())(torch.ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("value", "dtype", "beside"),
    [
        (16777217, torch.int64, torch.float32),
        (-16777217, torch.int32, torch.complex64),
        (2**31 - 1, torch.int32, torch.float32),
        (2**63 - 1, torch.int64, torch.float64),
        (-(2**31), torch.int32, torch.float16),
        (257, torch.int16, torch.bfloat16),
    ],
)
def test_an_integer_that_would_change(value, dtype, beside):
    tree = {"w": torch.ones(2, dtype=beside), "n": {"steps": torch.tensor([0, value], dtype=dtype)}}
    for ravel in (sw.tree.ravel, torch.vmap(lambda row: sw.tree.ravel(row)[0])):
        with pytest.raises(ValueError, match=rf"'n\.steps': .* would change its integer {value};"):
            ravel(tree)


def test_large_integers_that_survive():
    tree = [torch.tensor([2**24, 2**40, -(2**63)]), torch.ones(1)]
    flat, unravel = sw.tree.ravel(tree)
    assert picture(unravel(flat)) == picture(tree)


def test_out():
    out = torch.empty(3)
    flat, unravel = sw.tree.ravel([torch.ones(2, requires_grad=True), torch.tensor(5)], out=out)
    assert flat is out
    assert (out.tolist(), out.requires_grad) == ([1, 1, 5], False)
    assert sw.tree.ravel(unravel(out)[::-1], out=out)[0].tolist() == [5, 1, 1]
    for wrong in (torch.empty(4), torch.empty(1, 3), torch.empty(3).double(), torch.empty(3, device="meta")):
        with pytest.raises(ValueError, match=r"expected `out` of shape \(3,\) and torch\.float32 on cpu, found"):
            sw.tree.ravel(torch.ones(3), out=wrong)


def test_a_module_is_its_parameters():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(11)), nn.BatchNorm1d(2)).eval()
    model[3].weight = model[0].weight
    flat, unravel = sw.tree.ravel(model)
    assert torch.equal(flat, nn.utils.parameters_to_vector(model.parameters()))
    assert torch.equal(sw.tree.ravel(unravel(flat))[0], flat)
    x, flat = torch.randn(3, 2), torch.randn_like(flat)
    found = torch.func.functional_call(model, unravel(flat), x)
    nn.utils.vector_to_parameters(flat, model.parameters())
    assert torch.equal(found, model(x))
    assert list(sw.tree.ravel({"net": model[0]})[1](torch.ones(6))["net"]) == ["weight", "bias"]


def test_optree_options():
    class Private(Box):
        pass

    optree.register_pytree_node(Private, lambda box: (box.parts, box.name), Private, namespace="mine")
    one, two = torch.ones(1), torch.full((1,), 2.0)
    tree = Private("n", [Frozen(one, two, z=None)])
    flat, unravel = sw.tree.ravel(tree, namespace="mine")
    assert picture(unravel(flat)) == picture(tree)
    with optree.dict_insertion_ordered(True, namespace="mine"):
        assert sw.tree.ravel({"b": one, "a": two}, namespace="mine")[0].tolist() == [1, 2]
    with pytest.raises(ValueError, match="the root is a Private"):
        sw.tree.ravel(tree)
    with pytest.raises(ValueError, match="'1' is None"):
        sw.tree.ravel([one, None], none_is_leaf=True)
    with pytest.raises(ValueError, match="'0' is a tuple"):
        sw.tree.ravel([(one,)], is_leaf=lambda part: isinstance(part, tuple))


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (1.5, "must be tensors, but 'b' is a float"),
        (torch.ones(2, device="meta"), "'b': it is on meta, and 'a' is on cpu"),
        (torch.ones(3, device="meta"), "'b': it is on meta, and 'a' is on cpu"),
        (torch.ones(2).to_sparse(), "'b': expected a dense tensor"),
        (torch.ones(3).long().to_sparse(), "'b': expected a dense tensor"),
        (torch.ones(2).to(torch.float8_e5m2), "'b': torch has no common dtype"),
        (nn.LazyLinear(2), "'b.weight': it has no values yet"),
    ],
)
def test_leaves_that_do_not_ravel(leaf, message):
    with pytest.raises(ValueError, match=message):
        sw.tree.ravel({"a": torch.ones(2), "b": leaf})


@pytest.mark.parametrize("shapes", [[(2, 3), (), (4,)], [(2, 3), (0, 2)], [(2, 3)]])
@pytest.mark.parametrize("head", [[], [(5,)]])
def test_many_leaves_of_few_shapes(shapes, head):
    tree = [torch.randn(shape) for shape in shapes * 20 + head]
    flat, unravel = sw.tree.ravel(tree)
    both = torch.stack([-flat, flat], dim=1)
    torch.testing.assert_close(unravel(both[:, 1]), tree)
    torch.testing.assert_close(unravel(flat.double()), [leaf.double() for leaf in tree])
    torch.testing.assert_close(torch.vmap(unravel, in_dims=1)(both), [torch.stack([-leaf, leaf]) for leaf in tree])
    torch.testing.assert_close(torch.func.jvp(unravel, (-flat,), (flat,))[1], tree)
    assert torch.func.grad(lambda v: unravel(v)[0].sum())(flat).tolist() == [1.0] * 6 + [0.0] * (len(flat) - 6)
    assert all(leaf.is_contiguous() for leaf in unravel(flat))
    assert unravel(flat)[0].data_ptr() == flat.data_ptr()
