"""A lack of memory. A request for terabytes fails for real; CUDA's error is only raised in its words."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from sapwood._observe.calls import Observer, tensors_in
from sapwood._observe.mode import OperatorMode
from tests.guard.explain.mistakes import plain, rows, train

each_front = pytest.mark.parametrize("front", ["watch", "decorator"])
CUDAS = (
    "CUDA out of memory. Tried to allocate 2.00 KiB. GPU 0 has a total capacity of 79.11 GiB of which 1 KiB is free."
)


class Full(nn.Module):
    """Raises CUDA's error at its nth call."""

    def __init__(self, n):
        super().__init__()
        self.left = n

    def forward(self, x):
        self.left -= 1
        if not self.left:
            raise torch.OutOfMemoryError(CUDAS)
        return x


@each_front
def test_a_broadcast_is_named_and_nothing_is_replayed(front):
    model, calls = nn.Linear(1, 1), []
    model.register_forward_pre_hook(lambda *_: calls.append(None))

    def loss(x):
        predicted, wanted = model(x), x[:, 0]
        return (predicted - wanted).mean()

    error, (finding,) = train(front, *plain(model, loss, [torch.ones(2**21, 1)]))
    assert "16.0 TiB, which is the size of [2097152, 1] and [2097152] broadcast" in finding.because
    assert len(calls) == 1 and not finding.reproduced and error.__notes__ == [f"\nSapwood: {finding}"]


@each_front
def test_activations_are_counted_by_module_from_inside_a_sequential(front):
    model = nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 16), nn.Tanh(), Full(2))
    _, (finding,) = train(front, *plain(model, lambda x: model(x).sum(), rows(1024, 1024)))
    assert finding.because == "it asked for 2.0 KiB" and finding.module == "4" and finding.fix is None
    assert "by module: 0 1.0 MiB, 2 64.0 KiB" in str(finding) and "as earlier ones were" in str(finding)


@each_front
@pytest.mark.parametrize("detaches", [False, True])
def test_a_list_is_blamed_only_if_it_keeps_graphs(front, detaches):
    model, curve = nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 1), Full(12)), []

    def loss(x):
        score = model(x).mean()
        curve.append(score.detach() if detaches else score)
        return model(x).sum()

    _, (finding,) = train(front, *plain(model, loss, rows(64) * 9))
    assert (finding.leaf == "curve") != detaches
    assert detaches or ("curve.append" in finding.source[0] and "graphs of 6 forward passes" in finding.because)


@pytest.mark.parametrize("batch_first", [True, False])
def test_the_sample_that_the_batch_was_padded_to(batch_first):
    model = nn.Sequential(nn.Linear(2, 2), Full(3))
    clips = [torch.randn(500 if index == 9 else 10 + index % 3, 2) for index in range(12)]
    loader = DataLoader(clips, batch_size=4, collate_fn=lambda clips: pad_sequence(clips, batch_first))
    _, (finding,) = train("watch", *plain(model, lambda x: model(x).sum(), loader))
    assert finding.indices == [9] and "length of 500" in finding.samples[0]


@each_front
def test_explaining_makes_no_large_tensor(front):
    class Sizes(Observer):
        largest = 0

        def after(self, call, result):
            if not model[1].left and not call.schema.is_view:
                self.largest = max([self.largest, *(tensor.nbytes for tensor in tensors_in(result))])

    model, sizes = nn.Sequential(nn.Linear(4, 2), Full(1)), Sizes()
    arguments = plain(model, lambda x: model(x).sum(), rows(2**20 + 1))
    with OperatorMode([sizes]):
        _, (finding,) = train(front, *arguments)
    assert sizes.largest < 2**16 and finding.core_path is None
