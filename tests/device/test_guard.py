import concurrent.futures

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sapwood as sw
from sapwood.guard.blame.tracker import Blame
from tests.guard.steps import ORIGIN, Model, batch, fault, origin, training

ROWS = torch.tensor([[1.0, 2], [0, 0], [3, 4], [5, 6]])


def guarded(device, loss_of, **options):
    model = nn.Linear(2, 2, bias=False).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(batch):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()

    return sw.Guard(model, optimizer, **options)(step)


def length(model, x):
    return model(x).square().sum(1).sqrt()


def two_backward_passes(model, x):
    found = length(model, x)
    model(x).mean().backward()
    return found.tanh().mean()


def gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    squared = model(x).square().sum(1)
    found = squared.sqrt()
    (slope,) = torch.autograd.grad(squared.sum(), x, create_graph=True)
    return slope.square().mean() + found.mean()


def reentrant_checkpoints(model, x):
    found = length(model, x)
    for _ in range(5):
        found = checkpoint(lambda t: (t * 1.5).tanh().exp(), found, use_reentrant=True)
    return found.sum()


@pytest.mark.parametrize("loss_of", [two_backward_passes, gradient_penalty, reentrant_checkpoints])
def test_the_backward_threads_nodes_are_not_mistaken_for_ours(device, loss_of):
    step, x = guarded(device, loss_of), ROWS.to(device)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # a new thread numbers its nodes from 0
        finding = pool.submit(fault, step, x).result()
    assert (finding.op, finding.rows) == ("sqrt", [1])


@pytest.mark.parametrize("fused", [False, True])
def test_names_a_backward_fault(device, fused):
    model, optimizer, step = training(model=Model().to(device), fused=fused)
    finding = fault(sw.Guard(model, optimizer)(step), sw.to_device(batch(3), device))
    assert origin(finding) == ORIGIN and (finding.rows, finding.weights) == ([3], "intact")


def test_sees_an_update_that_the_backward_thread_makes(device):
    model = nn.Linear(2, 1, bias=False).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step() or optimizer.zero_grad())
    guard = sw.Guard(model, optimizer)
    guard(lambda x: model(x).sum().backward())(torch.tensor([3.0, 4]).to(device))
    assert [step.grad_norm for step in guard.history] == [5]


def test_replays_the_devices_random_state(device):
    model = nn.Linear(1, 1).to(device)
    torch.manual_seed(1)
    first = torch.rand(1, device=device)
    torch.manual_seed(1)
    assert fault(sw.Guard(model)(lambda: (torch.rand(1, device=device) - first).log())).op == "log"


def test_half_a_batch_with_indices_into_the_whole_does_not_cost_the_device(device):
    def contrastive(model, batch):
        unit = model(batch["x"]) / length(model, batch["x"])[:, None]
        return F.cross_entropy(unit @ unit.T, batch["target"])

    finding = fault(guarded(device, contrastive), sw.to_device({"x": ROWS, "target": torch.arange(4)}, device))
    assert finding.op == "div" and sw.Core.load(finding.core_path).finding == finding


def classified(model, labels):
    return F.cross_entropy(model(ROWS.to(labels.device)), labels)


def test_a_device_side_assert_names_the_option_that_finds_it(device, simulated):
    if not simulated:
        pytest.skip("it would cost a real device")
    with pytest.raises(RuntimeError, match="device-side assert") as caught:
        guarded(device, classified)(torch.tensor([0, 1, 7, 0]).to(device))
    assert "nothing can be replayed" in caught.value.__notes__[0] and "every_op=True" in caught.value.__notes__[0]
    simulated.poisoned.clear()


def test_every_op_finds_a_bad_label_before_the_launch(device):
    with pytest.raises(IndexError, match="label 7 is out of range; there are 2 classes"):
        guarded(device, classified, every_op=True)(torch.tensor([0, 1, 7, 0]).to(device))
    with pytest.raises(IndexError, match="label 7"):
        sw.Core.load("cores/step-0").rerun_op()


def test_the_padding_of_efficient_attention_is_no_origin(device, monkeypatch):
    def attended(model, x):
        h = model(x).repeat(1, 4)[None, None]
        for _ in range(3):
            h = torch.ops.aten._scaled_dot_product_efficient_attention(h, h, h, None, True)[0]
        return (h * 0).sqrt().sum()

    born, birth = set(), Blame._birth
    monkeypatch.setattr(Blame, "_birth", lambda *a, **k: born.add(a[1].call.site.op) or birth(*a, **k))
    assert fault(guarded(device, attended), ROWS.to(device)).op == "sqrt" and born == {"sqrt"}
