"""What explaining takes, and what it falls back to when that is too much."""

import copy
import itertools
import weakref

import pytest
import torch
from torch import nn

import sapwood as sw
from sapwood.guard.blame import attribution
from tests.guard.steps import ORIGIN, batch, fault, origin, training


def peak(function, *args):
    """The most bytes of tensors that the call has at once, by the allocator's own events."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function(*args)
    events = sorted((e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"), key=start_of)
    return max(itertools.accumulate(event.nbytes() for event in events))


def start_of(event):
    return event.start_ns()


LOSSES = {
    "log": lambda h: h.square().log().mean(),
    "sqrt": lambda h: h.square().sqrt().mean(),
    "softmax": lambda h: (h.masked_fill(h <= 0, -torch.inf).softmax(1) * h).sum(),
    "div": lambda h: (h / h.norm(dim=1, keepdim=True)).square().mean(),
}


@pytest.mark.parametrize("op", LOSSES)
def test_explaining_takes_little_more_than_the_step(op):
    model = nn.Linear(8, 1 << 13, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = sw.Guard(model, optimizer, on_fault="skip")

    def step(x):
        LOSSES[op](model(x)).backward()
        optimizer.step(), optimizer.zero_grad()

    x = torch.randn(256, 8)
    plain = peak(step, x)
    assert peak(guard(step), x.index_fill(0, torch.tensor(3), 0)) <= 1.3 * plain
    assert (guard.findings[0].op, guard.findings[0].rows) == (op, [3]) and "tried" in guard.findings[0].fix


def test_a_moving_average_in_state_is_not_copied_whole():
    model = nn.Sequential(*[nn.Linear(512, 512) for _ in range(8)])
    average, optimizer = copy.deepcopy(model).requires_grad_(False), torch.optim.SGD(model.parameters(), 1e-3)
    guard = sw.Guard(model, optimizer, state={"average": average}, on_fault="skip", core_dir=None)

    def step(x):
        model.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        torch._foreach_lerp_(list(average.parameters()), [p.detach() for p in model.parameters()], 0.01)

    x = torch.randn(2, 512)
    for _ in range(3):
        guard(step)(x)
    model.zero_grad()
    plain = peak(step, x)
    model.zero_grad()
    assert peak(guard(step), x * torch.nan) <= 1.3 * plain and guard.findings[0].phase == "input"


@pytest.mark.parametrize("shape", [(6, 5), (1, 6, 5), (2, 3, 5)])
def test_elements_are_told_apart_piece_by_piece(monkeypatch, shape):
    def step(x):
        harmless, fatal = (x - 1).log(), x.log2()
        both = torch.where(x.new_tensor([1, 1, 0, 0, 0]) > 0, harmless, fatal).mul_(2)
        return both[..., 2:].softmax(-1).sum()

    monkeypatch.setattr(attribution, "_PIECE", 5)
    x = torch.full((6, 5), 2.0)
    x[[0, 4], 0], x[4, 3] = 0.5, -1
    assert fault(sw.Guard([], core_dir=None)(step), x.view(shape)).op == "log2"


@pytest.mark.parametrize("fits_at_last", [True, False])
def test_the_frames_of_an_exception_are_given_up_only_if_memory_is_short(fits_at_last):
    activations = []

    def step(x):
        if activations and (activations[0]() is not None or not fits_at_last):
            raise torch.OutOfMemoryError("out of memory")
        h = x.log()
        activations.append(weakref.ref(h))
        if h.isnan().any():
            raise AssertionError

    guard = sw.Guard([])
    with pytest.raises(AssertionError, match="origin   log" if fits_at_last else "could not analyse.*out of memory"):
        guard(step)(-torch.ones(2))
    assert len(guard.findings) == fits_at_last


def with_room_for(rows):
    """A step whose replays run out of memory on more than this many rows."""
    model, optimizer, inner = training()
    runs = itertools.count()

    def step(values):
        if next(runs) and len(values["x"]) > rows:
            raise torch.OutOfMemoryError("out of memory")
        return inner(values)

    return model, sw.Guard(model, optimizer)(step)


@pytest.mark.parametrize(("rows", "part"), [(32, "32 to 63"), (8, "40 to 47"), (2, "42 to 43")])
def test_a_part_of_the_batch_is_replayed_if_the_whole_does_not_fit(rows, part):
    finding = fault(with_room_for(rows)[1], batch(43, rows=64))
    assert origin(finding) == ORIGIN and finding.rows == [43] and f"only rows {part} of 64" in str(finding)
    assert len(sw.Core.load(finding.core_path).args[0]["x"]) == 64


def test_elements_are_not_followed_if_that_does_not_fit(monkeypatch):
    def too_large(*_):
        raise MemoryError

    monkeypatch.setattr(attribution.Attribution, "_compare", too_large)
    model, optimizer, step = training()
    finding = fault(sw.Guard(model, optimizer)(step), batch(3))
    assert origin(finding) == ORIGIN and finding.rows == [3] and "memory was low" in str(finding)


def test_at_worst_the_finding_says_that_memory_was_short():
    model, step = with_room_for(0)
    finding = fault(step, batch(3))
    assert "too little memory" in finding.origin and origin(finding) == (None,) * 4 and finding.core_path
    assert finding.weights == "intact" and model.encoder.weight.isfinite().all()
