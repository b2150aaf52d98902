import copy
import functools
import math

import pytest
import torch
from torch import nn

import sapwood as sw
from tests.guard.history.runs import Run, batch, network
from tests.guard.steps import assert_same, state_of

MOMENTUM = functools.partial(torch.optim.SGD, momentum=0.5)


def test_damaged_weights_go_back_by_n_to_2n_updates(caplog):
    def start(**options):
        return Run(model=nn.Sequential(network(), nn.BatchNorm1d(1)), optimizer=torch.optim.Adam, **options)

    run, twin = start(rollback=10), start(guarded=False)
    assert run.train(range(36), rates={35: float("inf")})[-1] is None
    twin.train(range(20))
    [finding] = run.guard.findings
    assert finding.rolled_back_to == 20
    assert "undone   rolled back 15 updates: weights and optimizer state are as before step 20" in caplog.text
    assert run.optimizer.param_groups[0]["lr"] == float("inf")  # the schedule is not ours to change
    assert [step.outcome for step in run.guard.history[19:21]] == ["ok", "undone"]
    assert run.train(range(36, 40)) == twin.train(range(36, 40))
    assert_same(state_of(run.model, run.optimizer), state_of(twin.model, twin.optimizer))


def test_the_first_update_can_be_undone():
    run = Run(optimizer=torch.optim.Adam, rollback=10)
    before = run.weights()
    run.train([0], rates={0: float("nan")})
    assert run.weights() == before and not run.optimizer.state


@pytest.mark.parametrize("on_spike", ["warn", "skip", None])
@pytest.mark.parametrize("rate", [3.0, 1e4, 1e30])
@pytest.mark.parametrize("length", [2, 20])
def test_a_surge_of_the_learning_rate_is_survived(on_spike, rate, length):
    rates = dict.fromkeys(range(60, 60 + length), rate)
    run = Run(optimizer=MOMENTUM, rollback=10, on_spike=on_spike)
    assert max(run.train(range(130), rates=rates)[-20:]) < 1
    assert 1 <= len(run.guard.findings) <= 2 and 40 <= run.guard.findings[0].rolled_back_to <= 60


@pytest.mark.parametrize("on_spike", ["warn", "skip"])
def test_weights_that_diverge_and_stay_finite_go_back(on_spike):
    run = Run(optimizer=torch.optim.Adam, rollback=10, on_spike=on_spike)
    assert None not in run.train(range(80), rates={60: 5.0})
    [finding] = run.guard.findings
    assert (finding.step, finding.diverged_since, finding.rolled_back_to) == (64, 61, 50)
    assert "the learning rate rose from 0.02 to 5, and is now 0.02" in finding.history
    assert len(finding.undone) == 1  # the surge is over, so no update has to wait


def test_the_good_weights_decide_where_the_history_only_hints():
    run = Run(optimizer=torch.optim.Adam, rollback=10)
    run.model.register_forward_hook(lambda module, args, output: output.half().float())
    run.train(range(45), rates={40: 3000.0})
    [finding] = run.guard.findings
    assert finding.rolled_back_to == 30 and "this step is finite on the weights from before step 30" in finding.notes


def test_a_slow_drift_is_not_taken_for_a_good_state():
    run = Run(rollback=5)
    run.train(range(100))
    for number in range(100, 160):
        run.model[2].bias.data += 0.05 * 1.1 ** (number - 100) * (not run.guard.findings)
        run.train([number], rates={number: 0.0})
    assert (
        len(run.guard.findings) == 1 and run.guard.history[-1].loss < run.guard.history[run.guard.findings[0].step].loss
    )


def test_a_new_phase_of_the_data_is_no_divergence():
    runs = Run(rollback=10, lr=0.005), Run(guarded=False, lr=0.005)
    for run in runs:
        run.train(range(200), lambda number: batch(number, shift=10.0 * (number >= 100)))
    assert not runs[0].guard.findings and runs[0].weights() == runs[1].weights()


def test_a_bad_batch_is_still_raised():
    run = Run(rollback=2)
    with pytest.raises(sw.NonFiniteError) as caught:
        run.train(range(9), lambda number: batch(number, shift=torch.nan if number == 8 else 0))
    assert caught.value.finding.rolled_back_to is None


def test_skips_that_run_out_roll_back():
    run = Run(rollback=4, on_fault="skip", max_skips=2)
    run.train(range(20), lambda number: batch(number, shift=torch.nan if 10 <= number < 14 else 0))
    assert [finding.rolled_back_to for finding in run.guard.findings] == [None, None, 4, None]


@pytest.mark.parametrize("since", [0, 30])
def test_a_run_that_makes_no_progress_stops_with_good_weights(since):
    run = Run(rollback=5)
    with pytest.raises(sw.NonFiniteError, match="this is rollback 4 with no progress, so the run stops"):
        run.train(range(100), rates=dict.fromkeys(range(since, 100), 50.0))
    assert len(run.guard.findings) == 4 and max(p.abs().max() for p in run.model.parameters()) < 2


def test_roll_backs_with_progress_between_them_do_not_add_up():
    run = Run(rollback=5)
    run.train(range(420), rates=dict.fromkeys(range(20, 420, 80), float("nan")))
    assert len(run.guard.findings) == 5


def test_an_average_of_the_weights_and_the_scale_go_back_too():
    average = copy.deepcopy(network())
    run = Run(rollback=4, state={"average": average}, scaler=torch.amp.GradScaler("cpu", 8.0))
    run.train(range(10))
    average[0].weight.data.fill_(1e9)
    run.scaler.update(2.0)
    run.train([10], rates={10: float("nan")})
    assert average[0].weight.equal(network()[0].weight) and run.scaler.get_scale() == 8


def test_a_step_that_raises_over_diverged_weights_rolls_back():
    run = Run(rollback=10)

    @run.guard
    def step(batch):
        torch.distributions.Normal(run.model(batch["x"]).square().softmax(0), 1.0)
        return run.plain(batch)

    run.step = step
    run.train(range(40))
    assert max(run.train(range(40, 80), rates={40: 1e4})[-10:]) < 1
    assert [finding.error for finding in run.guard.findings] == ["ValueError"]


@pytest.mark.parametrize(("rate", "rolled_back"), [(1e-3, []), (0.04, []), (0.06, [230])])
def test_a_loss_that_is_only_a_little_higher_goes_back_after_a_rate_that_is_new(rate, rolled_back):
    run, data = Run(model=nn.Linear(6, 1), lr=0.05, rollback=10), batch(0, rows=256)
    run.train(range(150), lambda number: data)
    run.lr = 1e-3
    before = run.train(range(150, 240), lambda number: data)[-1]
    run.model.bias.data += 0.3  # what a surge would do, at a size that can be chosen
    losses = run.train(range(240, 244), lambda number: data, rates={240: rate})
    assert all(1.14 < loss / before < 1.5 for loss in losses)
    assert [finding.rolled_back_to for finding in run.guard.findings] == rolled_back


def test_warm_restarts_are_no_divergence():
    rates = {number: 0.04 * (1 + math.cos(math.pi * (number % 150) / 150)) for number in range(320)}
    optimizer, data = functools.partial(torch.optim.Adam, betas=(0.0, 0.0)), batch(0, rows=256)
    runs = [Run(guarded=guarded, optimizer=optimizer, rollback=10) for guarded in (True, False)]
    losses, _ = (run.train(range(320), lambda number: data, rates) for run in runs)
    assert min(losses[302:312]) > 1.5 * losses[299]
    assert not runs[0].guard.findings and runs[0].weights() == runs[1].weights()
