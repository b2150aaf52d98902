"""What only a watched loop does: its optimizers take turns, and come and go."""

import gc

import pytest
import torch
from torch import nn

import sapwood as sw
from tests.guard.history.runs import Run, batch, spoiled


def test_each_optimizer_of_a_gan_has_its_own_usual_values():
    generator, critic = nn.Linear(1, 1), nn.Linear(1, 1)
    first, second = (torch.optim.SGD(model.parameters(), 1e-6) for model in (critic, generator))
    with sw.watch(on_spike="skip", core_dir=None) as guard:
        for number in range(30):
            first.zero_grad()
            fake = generator(torch.ones(1))
            (critic(torch.ones(1)) * 0 + 0.5).sum().backward()
            (critic(fake.detach()) * 0 + (9.5 if number == 25 else 0.5)).sum().backward()
            first.step()
            second.zero_grad()
            (critic(fake) * 0 + 100).sum().backward()
            second.step()
    assert [(step.optimizer, step.loss) for step in guard.history[:4]] == [(0, 1), (1, 100)] * 2
    assert [(spike.step, spike.value, spike.usual, spike.skipped) for spike in guard.spikes] == [(50, 10, 1, True)]


@pytest.mark.parametrize("between", [lambda: gc.collect(0), lambda: nn.Linear(1, 1)], ids=["collect", "new module"])
def test_nothing_is_forgotten_when_the_watch_lets_go_of_the_model(between):
    run, batches = Run(guarded=False), [*map(spoiled({24: [3]}), range(50))]
    with sw.watch(on_spike="skip", rollback=10, core_dir=None) as guard:
        for number in range(50):
            run.train([number], batches.__getitem__, rates={45: 1e30})
            between()
    assert [(spike.step, spike.rows) for spike in guard.spikes] == [(24, [3])]
    assert [finding.rolled_back_to for finding in guard.findings] == [31]
    assert {step.optimizer for step in guard.history} == {0} and len(guard.history[-1].module_norms) == 2


def test_the_next_model_of_a_sweep_starts_afresh(caplog):
    with sw.watch(on_spike="skip", rollback=10, core_dir=None) as guard:
        for shift in 0.0, 30.0:
            run = Run(guarded=False, lr=0.002)
            run.train(range(25), lambda number, shift=shift: batch(number, shift=shift))
        assert not caplog.messages
        run.train(range(2), rates={0: 1e30})
    assert [finding.rolled_back_to for finding in guard.findings] == [35]
    assert all(parameter.abs().max() < 100 for parameter in run.model.parameters())


def test_a_finding_says_whose_loss_has_grown():
    generator, critic = nn.Linear(1, 1), nn.Linear(1, 1)
    turns = [(model, torch.optim.SGD(model.parameters(), 1e-6)) for model in (critic, generator)]
    with sw.watch(on_fault="skip", core_dir=None) as guard:
        for losses in [(1.0, 100.0)] * 20 + [(5.0, 100.0), (9.0, 100.0), (1e39,)]:
            for (_model, optimizer), loss in zip(turns, losses, strict=False):
                optimizer.zero_grad()
                (_model(torch.ones(1)) * 0 + loss).sum().backward()
                optimizer.step()
    line, grown, _ = guard.findings[0].history
    assert line.startswith("loss of critic ▁▁▁") and "█x from 1 to 9" in line
    assert grown == "the loss of critic has been growing since step 40, from 1 to 9"


def test_an_optimizer_of_no_model_goes_by_its_number():
    model, temperature = nn.Linear(1, 1), torch.zeros(1, requires_grad=True)
    first, second = torch.optim.SGD(model.parameters(), 1e-6), torch.optim.SGD([temperature], 1e-6)
    with sw.watch(on_fault="skip", core_dir=None) as guard:
        for offset in 1.0, 2.0, 1e39:
            first.zero_grad()
            model(torch.ones(1)).sum().backward()
            first.step()
            second.zero_grad()
            (temperature + offset).sum().backward()
            second.step()
    assert guard.findings[0].history[0].startswith("loss of optimizer 1 ▁█x")
