"""A watched loop, a Trainer and Lightning get what the decorator gets."""

import functools

import pytest
import torch

import sapwood as sw
from tests.guard.history import clients
from tests.guard.history.clients import CLIP, RATE, samples
from tests.guard.history.runs import Run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore:.*pin_memory",
        "ignore:Detected call of `lr_scheduler.step",
        "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    ),
]
ALL = {"on_spike": "skip", "rollback": 10}


@pytest.fixture(params=clients.CLIENTS.values(), ids=clients.CLIENTS)
def train(request, tmp_path):
    return functools.partial(clients.train, request.param, tmp_path)


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "sapwood"]


@pytest.mark.parametrize("scaled", [False, True])
def test_the_history_is_the_decorators(train, scaled):
    twin = Run(clip=CLIP)
    losses = twin.train(range(8), rates={5: 0.01})
    history = train(samples(8), {}, rates={5: 0.01}, scaled=scaled)[1].history
    assert [(step.step, step.lr, step.scale) for step in history] == [
        (number, 0.01 if number == 5 else RATE, 16 if scaled else None) for number in range(8)
    ]
    assert [step.loss for step in history] == pytest.approx(losses, rel=1e-2)
    assert [step.grad_norm for step in history] == pytest.approx(twin.norms, rel=1e-2) and min(twin.norms) > CLIP
    assert history[0].module_norms.keys() == {"net.0", "net.2"}


@pytest.mark.parametrize("options", [{}, {"every_op": True}], ids=str)
def test_micro_batches_are_one_entry_with_their_mean_loss(train, options):
    losses = Run(lr=0.0).train(range(6))
    history = train(samples(6), options, rates=dict.fromkeys(range(2), 0.0), window=3)[1].history
    assert [step.loss for step in history] == pytest.approx([sum(losses[:3]) / 3, sum(losses[3:]) / 3])


def test_a_clean_run_is_silent_and_the_same_though_its_last_window_is_short(train, caplog):
    data = samples(1) * 25  # with no noise, any rise is a spike
    weights, guard = train(data, ALL, window=4, epochs=3)
    assert weights == train(data, None, window=4, epochs=3)[0]
    assert not (guard.spikes or guard.findings or said(caplog))


@pytest.mark.parametrize("scaled", [False, True])
def test_a_skip_leaves_the_update_out_and_names_the_rows(train, scaled, caplog):
    weights, guard = train(samples(36, {30: [3, 9]}), {"on_spike": "skip"}, scaled=scaled)
    [spike] = guard.spikes
    assert (spike.step, spike.what, spike.rows, spike.skipped) == (30, "loss", [3, 9], True)
    assert weights == train(samples(36), None, rates={30: 0.0}, scaled=scaled)[0]
    assert said(caplog) == [str(spike)]


@pytest.mark.parametrize("number", [40, 41])
def test_the_rows_of_a_micro_batch_are_named(train, number):
    [spike] = train(samples(44, {number: [5]}), {"on_spike": "skip"}, window=2)[1].spikes
    assert (spike.step, spike.rows, spike.skipped) == (20, [5], True)


def test_a_bad_run_is_told_from_a_bad_batch(train):
    with pytest.raises(sw.NonFiniteError, match="finite but have diverged") as caught:
        train(samples(40), {}, rates={20: 100.0, 21: 1e4, 22: 1e20})
    assert caught.value.finding.diverged_since == 21 and "the learning rate rose from 0.02 to" in str(caught.value)
    data = samples(30)
    data[16 * 20]["y"] = torch.tensor(torch.inf)
    with pytest.raises(sw.NonFiniteError, match="the weights are intact") as caught:
        train(data, {})
    assert caught.value.finding.diverged_since is None and len(caught.value.finding.history) == 1


@pytest.mark.parametrize("settings", [{}, {"scaled": True}, {"window": 2}], ids=str)
@pytest.mark.parametrize("rate", [30.0, 1e30])
def test_a_surge_is_rolled_back(train, rate, settings):
    data = samples(55 * settings.get("window", 1))
    guard = train(data, {"rollback": 10}, rates={35: rate}, optimizer=torch.optim.Adam, **settings)[1]
    [finding] = guard.findings
    assert finding.rolled_back_to == 20 and max(step.loss for step in guard.history[-10:]) < 2


def test_an_eps_of_zero_is_told(train, caplog):
    with pytest.raises(sw.NonFiniteError):
        train(samples(2), {}, optimizer=torch.optim.Adam, half=True)
    assert said(caplog)[0].startswith("Adam's eps of 1e-08 is 0 in float16")


@pytest.mark.filterwarnings("ignore:Environment variable TORCH_FORCE")
def test_a_resumed_run_is_the_whole_run(train, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # transformers 4.46 needs it for its random state
    data = samples(20, {2: [1]})  # only the second epoch can know it for a spike
    weights, whole = train(data, {"on_spike": "skip"}, epochs=2)
    train(data, {"on_spike": "skip"}, resume=False)
    resumed_weights, resumed = train(data, {"on_spike": "skip"}, epochs=2, resume=True)
    assert [(spike.step, spike.rows) for spike in whole.spikes] == [(22, [1])]
    assert (resumed_weights, resumed.spikes) == (weights, whole.spikes)
    # A norm from before clipping may be worked out from another gradient, and so be rounded otherwise.
    for ours, theirs in zip(resumed.history, whole.history, strict=True):
        assert ours[:7] == theirs._replace(grad_norm=pytest.approx(theirs.grad_norm, rel=1e-6))[:7]
