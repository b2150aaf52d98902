import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import sapwood as sw
from tests.tree.corpus import Parallel


def test_a_tensor_that_appears_twice_stays_one():
    tied = torch.ones(2)
    moved = sw.to_device({"a": tied, "b": [tied]}, dtype=torch.float64)
    assert moved["a"] is moved["b"][0]


def test_tensors_made_on_the_fly_are_not_confused():
    class Lazy(Parallel):
        def __getitem__(self, key):
            return torch.as_tensor(super().__getitem__(key))

    moved = sw.to_device([Lazy(x=float(number)) for number in range(50)], dtype=torch.float64)
    assert [part["x"].item() for part in moved] == list(range(50))


def test_packed_sequence():
    packed = pack_sequence([torch.ones(1, 2), torch.ones(3, 2)], enforce_sorted=False)
    moved = sw.to_device({"p": packed}, "meta", dtype=torch.half)["p"]
    assert isinstance(moved, PackedSequence)
    assert [part.device.type for part in moved] == ["meta", "cpu", "meta", "meta"]
    assert moved.data.dtype == torch.half
    assert sw.to_device(pack_sequence([torch.ones(1)]), "meta").sorted_indices is None


class Boxes:
    def __init__(self, corners):
        self.corners = corners

    def to(self, device):
        return Boxes(self.corners.to(device))


class Graph:
    def to(self, device, non_blocking=False):
        self.asked = device, non_blocking


def test_objects_move_themselves():
    boxes, graph = Boxes(torch.ones(4)), Graph()
    moved = sw.to_device({"boxes": [boxes, boxes], "graph": graph, "class": Boxes}, "meta", non_blocking=True)
    assert moved["boxes"][0].corners.is_meta and boxes.corners.is_cpu
    assert moved["boxes"][0] is moved["boxes"][1]
    assert moved["graph"] is graph and graph.asked == (torch.device("meta"), True)
    assert moved["class"] is Boxes
    assert sw.to_device(boxes, "meta").corners.is_meta
    assert sw.to_device(boxes, dtype=torch.half) is boxes


def test_a_module_is_moved_in_place():
    model = torch.nn.BatchNorm1d(2)
    model.register_buffer("phases", torch.tensor(1j))
    assert sw.to_device({"model": model}, "meta", dtype=torch.half)["model"] is model
    state = model.state_dict()
    assert all(value.is_meta for value in state.values())
    dtypes = [state[name].dtype for name in ("weight", "num_batches_tracked", "phases")]
    assert dtypes == [torch.half, torch.int64, torch.complex64]


def test_an_object_that_cannot_move_is_named():
    with pytest.raises(AttributeError) as caught:
        sw.to_device({"target": [Boxes(None)]}, "cpu")
    assert caught.value.__notes__ == ["raised for the leaf at 'target.0'"]


def test_a_moved_state_dict_loads():
    model = torch.nn.BatchNorm1d(2)
    moved = sw.to_device(model.state_dict(), "cpu", dtype=torch.bfloat16)
    assert moved._metadata == model.state_dict()._metadata
    assert [value.dtype for value in moved.values()] == [torch.bfloat16] * 4 + [torch.int64]
    model.load_state_dict(moved)


def test_dtype_touches_floating_tensors_only():
    tree = [torch.tensor(True), torch.tensor(1), torch.tensor(1j), np.ones(1), 1.5, torch.nn.Linear(1, 1)]
    assert all(a is b for a, b in zip(sw.to_device(tree, dtype=torch.half), tree, strict=True))
    with pytest.raises(TypeError, match=r"write dtype=torch\.float16"):
        sw.to_device(tree, torch.half)
    with pytest.raises(TypeError, match="expected a dtype"):
        sw.to_device(tree, dtype="float16")


@pytest.mark.parametrize(
    ("leaf", "expected"),
    [
        (torch.tensor([1.5], dtype=torch.bfloat16, requires_grad=True), [1.5]),
        (torch.tensor(1.5).to(torch.float8_e4m3fn), 1.5),
        (torch.tensor([0, 2]).to_sparse(), [0, 2]),
        (torch.tensor([1j]).conj(), [complex(0, -1)]),
        (np.float32(0.5), 0.5),
        (np.array([True]), [True]),
    ],
)
def test_to_list(leaf, expected):
    assert repr(sw.tree.to_list({"x": leaf})) == repr({"x": expected})


@pytest.mark.parametrize("ones", [torch.ones, np.ones])
def test_lining_up_on_the_right(ones):
    assert sw.tree.unsqueeze_right(ones((2,)), ones((2, 3, 4))).shape == (2, 1, 1)
    assert sw.tree.unsqueeze_right(ones(()), [5]).shape == (1,)
    source = ones((2, 1))
    expanded = sw.tree.expand_right(source, (2, 3, 4))
    source[1] = 7
    assert expanded.tolist() == [[[1] * 4] * 3, [[7] * 4] * 3]
    with pytest.raises(ValueError, match=r"\(2,\) to \(5, 3\): expected size 5 or 1 in dimension 0, found 2"):
        sw.tree.expand_right(ones((2,)), (5, 3))
    with pytest.raises(ValueError, match="expected at most 1 dimensions, found 2"):
        sw.tree.unsqueeze_right(source, (2,))
    with pytest.raises(TypeError, match="expected a shape or a tensor as the target, found 3"):
        sw.tree.expand_right(source, 3)


def test_with_no_device_and_no_dtype_nothing_is_copied():
    x = torch.ones(2)
    assert sw.to_device([x])[0] is x
