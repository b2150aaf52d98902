"""A replay leaves nothing behind: no update, no counter, no lost signal, no hook and no global setting."""

import random
import signal
import sys
import threading
import types
import warnings

import pytest
import torch
from torch import nn

import sapwood as sw
from sapwood._loop.training import Training
from sapwood.guard import recovery
from sapwood.guard.step.snapshots import WeightSnapshot
from tests.guard.steps import ORIGIN, assert_same, batch, fault, origin, state_of, training


class Signed(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("sum", torch.zeros_like(parameter)).add_(parameter.grad)
            parameter -= self.state[parameter]["sum"].sign()


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.Adam, lambda p: torch.optim.AdamW(p, fused=True), Signed])
def test_an_optimizer_that_a_helper_steps_is_updated_once(kind, is_guarded):
    def run(guarded):
        critic, other, helper = training(kind)
        scheduler = torch.optim.lr_scheduler.StepLR(other, 1) if kind is not Signed else None
        helper = sw.Guard(critic, other)(helper) if is_guarded else helper
        model, optimizer, inner = training()
        step = lambda values: (helper(batch()), scheduler and scheduler.step(), inner(values))  # noqa: E731
        step = sw.Guard(model, optimizer, on_fault="skip")(step) if guarded else step
        step(batch()), step(batch(3))
        return state_of(critic, other), critic.encoder.weight.grad, getattr(other, "count", 0)

    assert_same(run(True), run(False))


def test_accelerates_window_does_not_move():
    from accelerate import Accelerator, state

    state.AcceleratorState._reset_state(True), state.GradientState._reset_state()  # an earlier Trainer's
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model, optimizer = accelerator.prepare(*training()[:2])
    guard = sw.Guard(model, optimizer, on_fault="skip", core_dir=None)

    @guard
    def step(values):
        with accelerator.accumulate(model):
            accelerator.backward(model(values))
            optimizer.step()
            optimizer.zero_grad()

    syncs = [(step(batch(*[5] * (i in (1, 7)))), accelerator.sync_gradients)[1] for i in range(12)]
    assert syncs == [False, False, False, True] * 3 and [finding.rows for finding in guard.findings] == [[5], [5]]


@pytest.fixture
def handle():
    """Sets a signal's handler for the test."""
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


def scaled(signalled_run, number=signal.SIGTERM):
    model, optimizer, _ = training()
    scaler, runs = torch.amp.GradScaler("cpu", init_scale=256.0), []

    def step(values, factor=1.0):
        runs.append(None)
        try:
            with torch.autocast("cpu", dtype=torch.float16):
                loss = model(values).float()
        finally:  # a replay may end at the origin
            if len(runs) == signalled_run:
                signal.raise_signal(number)
        scaler.scale(loss * factor).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()

    return model, optimizer, scaler, runs, sw.Guard(model, optimizer, on_fault="skip")(step)


def test_a_routine_overflow_runs_the_step_once():
    _, _, scaler, runs, step = scaled(None)
    step(batch(), 1e6), step(batch()), step(batch(), 1e6)
    assert len(runs) == 3 and scaler.get_scale() == 64


@pytest.mark.parametrize("run", [3, 4, 8])
def test_a_signals_handler_sees_the_live_state_and_what_it_writes_stays(handle, run):
    model, optimizer, scaler, runs, step = scaled(run)
    seen = []
    handle(signal.SIGTERM, lambda *_: seen.append(state_of(model, optimizer, scaler)))
    step(batch())
    before = state_of(model, optimizer, scaler)
    step(batch(3))
    assert len(runs) >= run and len(seen) == 1 and seen[0][2]["scale"] in (128, 256)
    assert_same(seen[0][1], before[1])
    assert_same(state_of(model, optimizer, scaler), before)


@pytest.mark.parametrize("run", [3, 4, 8])
def test_ctrl_c_in_a_replay_leaves_the_live_state_and_a_guard_that_works(handle, run):
    model, optimizer, scaler, _, step = scaled(run, signal.SIGINT)
    handle(signal.SIGINT, signal.default_int_handler)
    step(batch())
    before = state_of(optimizer), [p.clone() for p in model.parameters()]
    with pytest.raises(KeyboardInterrupt):
        step(batch(3))
    assert_same((state_of(optimizer), list(model.parameters())), before)
    assert scaler.get_scale() >= 128 and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    step(batch())
    assert optimizer.state[model.encoder.weight]["step"] == 2


def test_a_signal_waits_while_a_snapshot_is_in_the_place_of_the_weights(handle):
    model, optimizer, inner = training()
    seen, runs = [], []
    handle(signal.SIGTERM, lambda *_: seen.append(state_of(model)))

    @sw.Guard(model, optimizer, snapshot=True)
    def step(values, index):
        inner(values)
        runs.append(None)
        if len(runs) == 2:
            signal.raise_signal(signal.SIGTERM)
        return values["x"][0, index]

    with pytest.raises(IndexError):
        step(batch(), torch.arange(8))
    assert_same(seen, [state_of(model)])


def test_rewinding_the_weights_holds_signals_by_itself(handle):
    model, optimizer, step = training()
    snapshot, seen = WeightSnapshot(list(model.parameters()), [optimizer]), []
    step(batch())
    now = state_of(model)
    handle(signal.SIGTERM, lambda *_: seen.append(state_of(model)))
    record = types.SimpleNamespace(snapshot=snapshot, updates=[None], training=Training.of(model, optimizer))
    with recovery.weights_rewound(record):
        signal.raise_signal(signal.SIGTERM)
        assert not seen and not model.encoder.weight.equal(now[0]["encoder.weight"])
    assert_same(seen, [now])


def hooks_of(model, optimizer):
    tables = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    tables += [module._forward_pre_hooks for module in model.modules()]
    return [hook for table in tables for hook in table.values()]


@pytest.mark.parametrize("is_first", [True, False])
def test_ctrl_c_at_any_call_of_a_healthy_step_leaves_no_hook(is_first):
    def interrupted(step, at):
        """The number of calls of Python's functions in the step, of which number `at` is interrupted."""
        calls = 0

        def count(frame, event, _):
            nonlocal calls
            is_closing = frame.f_code.co_name == "<genexpr>"  # where Python would swallow the interrupt
            calls += event == "call" and "sapwood" in frame.f_code.co_filename and not is_closing
            if calls == at:
                raise KeyboardInterrupt

        sys.setprofile(count)
        try:
            step(batch())
        except KeyboardInterrupt:
            torch.set_grad_enabled(True)
        finally:
            sys.setprofile(None)
        return calls

    def fresh():
        model, optimizer, step = training(torch.optim.SGD)
        step = sw.Guard(model, optimizer, on_fault="skip", core_dir=None)(step)
        for _ in range(0 if is_first else 3):
            step(batch())
        return model, optimizer, step

    total = interrupted(fresh()[2], -1)
    for at in random.Random(0).sample(range(1, total), 60):
        model, optimizer, step = fresh()
        with warnings.catch_warnings(action="ignore"):
            interrupted(step, at)
        assert not hooks_of(model, optimizer) and step(batch()) is not None, at


def test_a_call_in_one_thread_does_not_leave_another_unguarded():
    model, optimizer, train = training()
    guard, inside, go, results = sw.Guard(model, optimizer, core_dir=None), threading.Event(), threading.Event(), []
    waiting = guard(lambda: (inside.set(), go.wait(60), torch.ones(()))[2])
    thread = threading.Thread(target=lambda: results.append(waiting()))
    thread.start(), inside.wait(60)
    try:
        assert origin(fault(guard(train), batch(3))) == ORIGIN
    finally:
        go.set(), thread.join()
    assert results == [1] and model.encoder.weight.isfinite().all() and not hooks_of(model, optimizer)


def test_threads_that_fail_together_get_their_own_origins_and_leave_no_setting():
    filters, found = list(warnings.filters), []

    def work(row):
        model = nn.Linear(4, 4, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        guard = sw.Guard(model, optimizer, on_fault="skip", core_dir=None)
        step = guard(lambda x: (model(x).square().sum(1).sqrt().mean().backward(), optimizer.step()))
        for _ in range(3):
            step(batch(row)["x"])
        found.extend((finding.op, finding.rows) for finding in guard.findings)

    threads = [threading.Thread(target=work, args=(row,)) for row in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert sorted(found) == [("sqrt", [row]) for row in range(3) for _ in range(3)]
    assert torch._dynamo.eval_frame._stance.stance == "default" and warnings.filters == filters


def test_a_resumed_fp16_run_finds_what_the_whole_run_finds(tmp_path):
    def run(folder, until):
        model, optimizer, _ = training()
        scaler = torch.amp.GradScaler("cpu")
        guard = sw.Guard(model, optimizer, scaler=scaler, on_fault="skip", core_dir=None)
        checkpoints = sw.Checkpoints(folder, {"model": model, "optimizer": optimizer, "scaler": scaler, "guard": guard})

        @guard
        def step(values):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = model(values).float()
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()

        for index in range((checkpoints.restore() or 0) + 1, until + 1):
            step(batch(*[3] * (index == 7)))
            checkpoints.save(index)
        return state_of(model, scaler, guard), [finding.step for finding in guard.findings]

    whole = run(tmp_path / "whole", 9)
    run(tmp_path / "parts", 6)
    assert_same(run(tmp_path / "parts", 9), whole)
    assert whole[1] == [6]
