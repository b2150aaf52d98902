import csv
import math

import numpy as np
import pytest
import torch
from torch import nn

import sapwood as sw
from sapwood.guard.history.series import Series
from tests.guard.history.runs import Run, batch, network, played, spoiled

STEPS = np.arange(1500)


def noise(seed):
    return np.random.default_rng(seed).standard_normal(len(STEPS))


def spikes_in(values, what="loss"):
    series = Series(what)
    return [step for step, value in enumerate(values) if series.add(float(value))]


HEALTHY = {
    "a language model": lambda n: (3 + 8 * np.exp(-STEPS / 60)) * (1 + 0.015 * n),
    "small batches": lambda n: np.exp(-STEPS / 400 + 0.7 * n),
    "down to rounding": lambda n: np.exp(-STEPS / 10) + 1e-14 * n**2,
    "around zero": lambda n: 0.02 * n,
    "a log-likelihood": lambda n: 2 - STEPS / 200 + 0.1 * n,
    "a slow rise": lambda n: (1 + STEPS / 100) * (1 + 0.02 * n),
    "two tasks": lambda n: np.where(STEPS % 2, 1.0, 5.0) * (1 + 0.02 * n),
    "a hinge": lambda n: np.maximum(0, n - 0.6),
    "a constant": lambda n: 0 * n,
}


@pytest.mark.parametrize("curve", HEALTHY.values(), ids=HEALTHY)
def test_healthy_curves_have_no_spike(curve):
    assert [spikes_in(curve(noise(seed))) for seed in range(3)] == [[]] * 3


@pytest.mark.parametrize(
    ("name", "added"), [("a language model", 2), ("small batches", 900), ("around zero", 1), ("a log-likelihood", 9)]
)
def test_a_spike_on_any_of_them_is_found(name, added):
    values = HEALTHY[name](noise(0))
    values[[200, 210, 900]] += added
    assert spikes_in(values) == [200, 210, 900]


@pytest.mark.parametrize("what", ["loss", "gradient"])
@pytest.mark.parametrize("name", HEALTHY)
def test_the_quick_bound_hides_no_spike_and_resuming_changes_nothing(name, what):
    factors = np.random.default_rng(1).choice([1, 1.2, 0.3, 12, 0.05], len(STEPS), p=[0.9, 0.04, 0.02, 0.02, 0.02])
    values = (HEALTHY[name](noise(0)) * factors)[:400]
    series, resumed = Series(what), Series(what)
    for value in map(float, values if what == "loss" else abs(values)):
        band, resumed = series.band(), Series(**resumed.state_dict())
        assert series.add(value) == resumed.add(value) == (band if band and value > band.limit else None)
    assert series.state_dict() == resumed.state_dict()


def test_a_steep_fall_does_not_hide_a_spike():
    assert spikes_in(np.exp(-STEPS[:60] / 15) + 2.0 * (STEPS[:60] == 50)) == [50]


@pytest.mark.parametrize("step", [25, 40, 60, 100])
def test_nor_does_the_bend_at_the_start_of_a_run(step):
    values = (6 + 5 / (1 + (STEPS / 30) ** 2)) * (1 + 0.005 * noise(0))
    values[step] = 1.3 * np.median(values[max(0, step - 32) : step])
    assert spikes_in(values) == [step]


def test_a_norm_that_grows_through_warm_up_is_no_spike():
    assert spikes_in(np.minimum(STEPS + 1, 100) * np.exp(0.2 * noise(0)), "gradient") == []


def test_a_rare_task_of_a_mixture_becomes_usual():
    assert max(spikes_in(np.where(STEPS % 5, 1.0, 5.0) * (1 + 0.02 * noise(0)))) < 48


@pytest.mark.parametrize(
    ("name", "expected"), [("gpt2_124m_llmc", []), ("mixtral_8x7b_a100_spiky", [2425, 4050, 4055])]
)
def test_real_curves(shared, name, expected):
    rows = list(csv.DictReader((shared / "curves" / f"{name}.csv").read_text().splitlines()))
    assert [int(rows[at]["step"]) for at in spikes_in(row["loss"] for row in rows)] == expected
    assert spikes_in((row["grad_norm"] or 1 for row in rows), "gradient") == []


def test_an_episode_is_one_warning(caplog):
    guard = played([2.0] * 30 + [2.0, 9.0, 7.0, 2.0, 8.0] + [2.0] * 20 + [5.0], [1.0] * 30 + [50.0] + [1.0] * 25)
    assert [(s.step, s.what, s.value, s.usual) for s in guard.spikes] == [
        (30, "gradient", 50, 1),
        (31, "loss", 9, 2),
        (55, "loss", 5, 2),
    ]
    assert [message.partition(".")[0] for message in caplog.messages] == [
        "step 30: the gradient norm spiked to 50, where 1 is usual",
        "step 55: the loss spiked to 5, where 2 is usual",
    ]


def test_none_turns_it_off(caplog):
    assert not played([2.0] * 30 + [9.0], on_spike=None).spikes and not caplog.messages


def test_a_warning_changes_nothing():
    runs = Run(), Run(guarded=False)
    for run in runs:
        run.train(range(50), spoiled({40: [3]}))
    assert [(spike.step, spike.skipped, spike.rows) for spike in runs[0].guard.spikes] == [(40, False, None)]
    assert runs[0].weights() == runs[1].weights() and runs[0].calls == 50


def test_a_clean_run_is_silent_and_the_same(caplog):
    runs = Run(on_spike="skip", rollback=5, clip=1.0), Run(guarded=False, clip=1.0)
    assert runs[0].train(range(200)) == runs[1].train(range(200))
    assert runs[0].weights() == runs[1].weights() and runs[0].calls == 200 and not caplog.messages


@pytest.mark.parametrize("rows", [[3], [0, 15], [4, 5, 6], [1, 4, 8, 9, 13]])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_skip_leaves_the_update_out_and_names_the_rows(rows, scaled, caplog):
    run = Run(on_spike="skip", scaler=torch.amp.GradScaler("cpu", 16.0, enabled=scaled))
    twin = Run(guarded=False)
    assert run.train(range(50), spoiled({40: rows}))[40] > 50
    twin.train([*range(40), *range(41, 50)])
    assert run.weights() == twin.weights()
    [spike] = run.guard.spikes
    assert (spike.step, spike.what, spike.rows, spike.indices) == (40, "loss", rows, [640 + row for row in rows])
    assert run.guard.history[40].outcome == "skipped"
    assert caplog.messages == [str(spike)] and f"samples  row {rows[0]} of 16: index={640 + rows[0]}" in str(spike)


def test_a_crowd_of_bad_batches_is_not_a_crowd_of_warnings(caplog):
    run = Run(on_spike="skip")
    run.train(range(50), spoiled({number: [number - 40] for number in range(40, 45)}))
    assert [spike.rows for spike in run.guard.spikes] == [[0], [1], [2], [3], [4]] and len(caplog.messages) == 2


def test_rows_of_a_large_batch():
    run = Run(on_spike="skip")
    run.train(range(41), lambda number: batch(number, *[7, 300] * (number == 40), rows=512))
    assert run.guard.spikes[0].rows == [7, 300]


def test_a_step_that_returns_no_loss_is_judged_by_its_gradients():
    run = Run(on_spike="skip", clip=1.0)
    step = run.guard(lambda batch: run.plain(batch) is None)
    for number in range(61):
        data = batch(number)
        data["x"][5] *= 100 if number == 60 else 1
        step(data)
    assert [(spike.step, spike.what, spike.rows) for spike in run.guard.spikes] == [(60, "gradient", [5])]


def test_the_module_is_the_one_whose_gradients_grew():
    model = nn.ModuleDict({"calm": nn.Linear(1, 1), "wild": nn.Linear(1, 1, bias=False)})
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    guard = sw.Guard(model, optimizer)

    @guard
    def step(x):
        optimizer.zero_grad()
        (model["calm"](torch.ones(1)) + model["wild"](torch.tensor([x]))).backward()
        optimizer.step()

    for x in [0.1] * 20 + [100.0]:
        step(x)
    assert str(guard.spikes[0]).endswith("The gradients grew most in module wild.")


def test_a_skipped_batch_leaves_no_trace_in_the_buffers():
    run = Run(model=nn.Sequential(nn.BatchNorm1d(6), network()), on_spike="skip")
    run.train(range(40))
    before = run.model[0].running_mean.clone()
    run.train([40], spoiled({40: [2]}))
    assert run.guard.spikes[0].skipped and run.model[0].running_mean.equal(before)


def test_a_new_level_is_not_skipped_for_ever(caplog):
    run = Run(on_spike="skip", rollback=10)
    losses = run.train(range(200), lambda number: batch(number, shift=10.0 * (number >= 60)))
    assert [spike.step for spike in run.guard.spikes] == list(range(60, 67))
    assert "no sample stands out" in str(run.guard.spikes[0]) and len(caplog.messages) == 1
    assert not run.guard.findings and losses[-1] < 1


def test_a_micro_batch_that_spikes_is_dropped():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    guard = sw.Guard(model, optimizer, on_spike="skip")

    @guard
    def step(batch, updates):
        loss = (model(batch["x"])[:, 0] - batch["y"]).square().mean()
        loss.backward()
        if updates:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    for number in range(60):
        step(spoiled({50: [9]})(number), number % 2)
    assert [(spike.step, spike.rows, spike.skipped) for spike in guard.spikes] == [(50, [9], True)]
    assert guard.history[51].grad_norm < 5


def test_each_optimizer_has_its_own_usual_values():
    models = nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)])
    optimizers = [torch.optim.SGD(model.parameters(), 0.0) for model in models]
    guard = sw.Guard(models, optimizers)

    @guard
    def step(which, value):
        optimizers[which].zero_grad()
        loss = value + 0 * models[which](torch.ones(1)).sum()
        loss.backward()
        optimizers[which].step()
        return loss

    for number in range(200):
        step(*((1, 100.0) if number % 10 == 0 else (0, 20.0 if number == 155 else 1.0)))
    assert [(spike.step, spike.usual) for spike in guard.spikes] == [(155, 1)]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"on_spike": "raise"}, "on_spike: expected 'warn', 'skip' or None, found 'raise'"),
        ({"rollback": 0}, "rollback: expected 1 or more, found 0; to keep no copies, pass None"),
        ({"rollback": True}, "rollback: expected a number of updates, such as 100, or None, found True"),
        ({"rollback": math.pi}, "rollback: expected a number of updates"),
    ],
)
def test_bad_options(option, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Run(**option)


def test_the_small_mistakes_of_a_converged_run_are_not_told_for_ever():
    mistakes = ([1e-7] * 19 + [2e-2]) * 30
    guard = played([1.0] * 20 + mistakes + [1e-7] * 9 + [0.5])
    assert [spike.value for spike in guard.spikes] == pytest.approx([2e-2] * 10 + [0.5])


def test_spikes_that_keep_coming_are_listed_and_only_far_higher_ones_logged(caplog):
    games = ([5.0] * 19 + [100.0]) * 15
    guard = played(games + [5.0] * 19 + [300.0] + [5.0] * 1010 + [100.0])
    assert [spike.value for spike in guard.spikes] == [100] * 15 + [300, 100]
    *first, notice, higher, later = caplog.messages
    assert len(first) == 10 and notice == "spikes are common in this run, so only much larger ones are logged for now"
    assert "spiked to 300" in higher and "spiked to 100" in later
