import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import sapwood as sw
from sapwood.guard.history import log
from tests.guard.history.runs import Run, batch, network, spoiled
from tests.guard.steps import fault


def norm_of(parameters):
    return torch.cat([parameter.grad.flatten() for parameter in parameters]).norm().item()


def test_the_history_has_each_steps_numbers():
    run = Run()
    losses = run.train(range(5), rates={3: 0.01})
    history = run.guard.history
    assert [(step.step, step.loss) for step in history] == list(enumerate(losses))
    assert [step.lr for step in history] == [0.02, 0.02, 0.02, 0.01, 0.02]
    assert history[-1].grad_norm == pytest.approx(norm_of(run.model.parameters()))
    assert history[-1].module_norms == pytest.approx({n: norm_of(run.model[int(n)].parameters()) for n in "02"})
    assert repr(history[0]).endswith("lr=0.02, scale=None, outcome='ok')")


def test_it_is_bounded(monkeypatch):
    monkeypatch.setattr(log, "LENGTH", 4)
    run = Run()
    run.train(range(7))
    assert [step.step for step in run.guard.history] == [3, 4, 5, 6]


@pytest.mark.parametrize("clip", [0.25, 1.0, 5.0])
@pytest.mark.parametrize("kind", ["plain", "scaled", "fused"])
def test_the_norm_is_unscaled_and_from_before_clipping(clip, kind):
    def optimizer(parameters, lr):
        return torch.optim.SGD(parameters, lr, fused=kind == "fused")

    run = Run(clip=clip, optimizer=optimizer, scaler=None if kind == "plain" else torch.amp.GradScaler("cpu"))
    run.train(range(12), spoiled({9: [1]}))
    assert max(run.norms) > clip
    assert [step.grad_norm for step in run.guard.history] == pytest.approx(run.norms, rel=1e-4)
    assert run.guard.history[0].scale == (None if kind == "plain" else 65536)


@pytest.mark.parametrize("change", [lambda g: g.div_(7), lambda g: g.clamp_(-0.03, 0.03), lambda g: g.mul_(3)])
def test_any_other_change_of_the_gradients_is_not_taken_for_clipping(change):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    guard, norms = sw.Guard(model, optimizer), []

    @guard
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        for parameter in model.parameters():
            change(parameter.grad)
        norms.append(norm_of(model.parameters()))
        optimizer.step()

    for number in range(6):
        step(batch(number)["x"])
    assert [step.grad_norm for step in guard.history] == pytest.approx(norms)
    assert [step.loss for step in guard.history] == [None] * 6


def test_the_norm_before_clipping_is_known_when_parts_are_clipped_by_an_imported_name():
    model, norms = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    guard = sw.Guard(model, optimizer)

    @guard
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        norms.append(norm_of(model.parameters()))
        clip_grad_norm_(model[0].parameters(), 0.0123)
        optimizer.step()

    for number in range(4):
        step(batch(number)["x"])
    assert [step.grad_norm for step in guard.history] == pytest.approx(norms)
    assert norm_of(model.parameters()) < 0.99 * norms[-1]


def test_evaluations_are_left_out_and_accumulation_is_not():
    run = Run()
    evaluate = run.guard(torch.no_grad()(lambda x: run.model(x).mean()))

    @run.guard
    def accumulate(x):
        (loss := run.model(x).mean()).backward()
        return loss

    run.train([0])
    evaluate(batch(1)["x"])
    loss = accumulate(batch(2)["x"])
    assert [(step.step, step.loss, step.grad_norm) for step in run.guard.history[1:]] == [(2, loss.item(), None)]


def test_an_update_by_hand_has_a_history():
    model = nn.Linear(1, 1, bias=False)
    guard = sw.Guard(model)

    @guard
    def step(x):
        (loss := model(x).sum()).backward()
        model.weight.data -= 0.1 * model.weight.grad
        model.weight.grad = None
        return loss.item()

    losses = [step(torch.tensor([x])) for x in (2.0, 3.0, 4.0, 5.0)]
    assert [(step.loss, step.grad_norm) for step in guard.history] == list(zip(losses, (2, 3, 4, 5), strict=True))


def test_a_learning_rate_may_be_a_tensor():
    run = Run(optimizer=torch.optim.Adam, lr=torch.tensor(0.125))
    run.train(range(2))
    assert [step.lr for step in run.guard.history] == [0.125, 0.125]


def test_a_resumed_run_is_the_whole_run(tmp_path):
    def start():
        run = Run(on_spike="skip")
        return run, sw.Checkpoints(tmp_path, {"model": run.model, "optimizer": run.optimizer, "guard": run.guard})

    data = spoiled({25: [2], 32: [5]})
    whole, checkpoints = start()
    whole.train(range(30), data)
    checkpoints.save(30)
    whole.train(range(30, 40), data)
    resumed, checkpoints = start()
    resumed.train(range(checkpoints.restore(), 40), data)
    assert [spike.step for spike in resumed.guard.spikes] == [25, 32]
    assert (resumed.guard.history, resumed.guard.spikes) == (whole.guard.history, whole.guard.spikes)
    assert resumed.weights() == whole.weights()
    assert json.dumps(resumed.guard.state_dict()) == json.dumps(whole.guard.state_dict())


def test_the_state_of_the_first_release_loads(tmp_path):
    class Released:
        def state_dict(self):
            return {"step": 7, "skips": 0}

        def load_state_dict(self, state):
            raise NotImplementedError

    sw.Checkpoints(tmp_path, {"guard": Released()}).save(7)
    run = Run()
    sw.Checkpoints(tmp_path, {"guard": run.guard}).restore()
    run.train([0])
    assert [step.step for step in run.guard.history] == [7]


def test_the_stored_sample_of_a_state_loads():
    guard = sw.Guard([])
    guard.load_state_dict(json.loads((Path(__file__).parents[2] / "stored/guard-state-v1.json").read_text()))
    assert [step.outcome for step in guard.history] == ["ok", "ok", "ok", "failed"]
    assert guard.history[0].loss == pytest.approx(1.2284, abs=1e-4)
    assert (guard.state_dict()["step"], guard.state_dict()["skips"]) == (4, 1)


def test_a_core_has_the_history():
    run = Run(core_dir="cores")
    run.train(range(3))
    core = sw.Core.load(fault(run.step, batch(3, shift=torch.nan)).core_path)
    assert core.history == run.guard.history
    assert [step.outcome for step in core.history] == ["ok", "ok", "ok", "failed"]
    core.contents["history"] = '{"steps": 3}'
    with pytest.raises(ValueError, match="is damaged: its history cannot be read"):
        core.history  # noqa: B018
