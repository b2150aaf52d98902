import pytest
import torch

from sapwood._tensors import dense_values, floating_values

PLAIN = torch.tensor([1.0, 2.0, 3.0])


def test_a_plain_tensor_is_its_own_values():
    assert dense_values(PLAIN) is PLAIN
    assert floating_values(torch.arange(3)) is None
    assert dense_values(PLAIN.to("meta")) is dense_values(PLAIN[:0]) is None


@pytest.mark.parametrize(
    "transform",
    [torch.func.grad, torch.vmap, lambda fn: torch.vmap(torch.func.grad(fn)), torch.func.jacfwd],
    ids=["grad", "vmap", "both", "jacfwd"],
)
def test_values_are_seen_through_function_transforms(transform):
    seen = []

    def function(x):
        seen.extend([floating_values(x * 2), floating_values(PLAIN.to_sparse())])
        return x.sum()

    transform(function)(PLAIN)
    assert [values.tolist() for values in seen] == [[2, 4, 6], [1, 2, 3]]
    assert all(values.untyped_storage().nbytes() == 12 for values in seen)
