"""A watch stops a run only when the run would be lost."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sapwood as sw
from tests.guard.steps import ORIGIN, Model, assert_same, batch, origin, state_of, training


def outcome(loop, block):
    sw.set_seed(0)
    with block as guard:
        trained = loop()
    return (state_of(*trained), torch.rand(1)), guard


def survived(loop, **options):
    """Check that the watch changes nothing, and give its findings."""
    plain, _ = outcome(loop, contextlib.nullcontext())
    watched, guard = outcome(loop, sw.watch(**options))
    assert_same(sw.tree.map(comparable, watched), sw.tree.map(comparable, plain))
    assert all(finding.survived for finding in guard.findings)
    return guard.findings


def comparable(leaf):
    return leaf.nan_to_num(123.0) if isinstance(leaf, torch.Tensor) else leaf


class Cleaning(torch.optim.SGD):
    def step(self):
        clean(self.param_groups[0]["params"])
        super().step()


class PassingOn(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            parameter.data = parameter.data - 0.01 * momentum.lerp_(parameter.grad, 0.5)


def clean(parameters):
    for parameter in parameters:
        parameter.grad.nan_to_num_(0, 0, 0)


def are_finite(parameters):
    return all(parameter.grad.isfinite().all() for parameter in parameters)


def set_to_none(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = None


def zero_through_data(model, optimizer):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.zero_()


CLEARINGS = {
    "optimizer": lambda model, optimizer: optimizer.zero_grad(),
    "model": lambda model, optimizer: model.zero_grad(),
    "in place": lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    "by hand": set_to_none,
    "through data": zero_through_data,
}


def batches(bad=(2, 4)):
    return [batch(*[3] * (number in bad)) for number in range(6)]


@pytest.mark.parametrize("after_forward", [False, True])
@pytest.mark.parametrize("clear", CLEARINGS.values(), ids=CLEARINGS)
def test_a_loop_that_leaves_its_update_out(clear, after_forward, caplog):
    def loop():
        model, optimizer, _ = training()
        for values in batches():
            after_forward or clear(model, optimizer)
            loss = model(values)
            after_forward and clear(model, optimizer)
            loss.backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                optimizer.step()
        return model, optimizer

    (finding,) = survived(loop)
    assert (origin(finding), finding.rows, finding.weights) == (ORIGIN, [3], "intact") and finding.core_path.exists()
    assert "The script kept it out of the weights, so the run continues." in finding.headline
    assert caplog.text.count("backward of sqrt") == 1


@pytest.mark.parametrize(
    "is_bad", [torch.isnan, lambda loss: not loss.isfinite(), lambda loss: math.isnan(loss.item())]
)
def test_a_loop_that_passes_over_a_bad_loss_before_its_backward_pass(is_bad):
    def loop():
        model, optimizer, _ = training(model=nn.Linear(4, 1, bias=False))
        for values in batches():
            optimizer.zero_grad()
            loss = (model(values["x"]) / values["x"].abs().sum(1, keepdim=True)).mean()
            if is_bad(loss):
                continue
            loss.backward()
            optimizer.step()
        return model, optimizer

    assert survived(loop) == []


def test_a_nan_metric_in_the_graph_is_not_taken_for_a_loss():
    def loop():
        model, optimizer, _ = training(model=nn.Linear(4, 1))
        for values in batches():
            optimizer.zero_grad()
            output = model(values["x"])
            output[:0].mean().item()
            output.square().mean().backward()
            output[:0].mean().item()
            optimizer.step()
        return model, optimizer

    assert survived(loop) == []


@pytest.mark.parametrize("where", ["in the loop", "in the step", "in a hook", "by new tensors"])
def test_a_loop_that_cleans_its_gradients(where):
    def loop():
        model, optimizer, _ = training(Cleaning if where == "in the step" else torch.optim.SGD, lr=0.01)
        if where == "in a hook":
            optimizer.register_step_pre_hook(lambda *_: clean(model.parameters()))
        for values in batches():
            optimizer.zero_grad()
            model(values).backward()
            if where == "in the loop":
                clean(model.parameters())
            for parameter in model.parameters() if where == "by new tensors" else ():
                parameter.grad = torch.where(parameter.grad.isnan(), 0, parameter.grad)
            optimizer.step()
        return model, optimizer

    findings = survived(loop)
    assert [(origin(finding), finding.rows) for finding in findings] == [(ORIGIN, [3])] * (where != "in a hook")


def test_a_loss_alone_is_explained_once_however_often_it_comes():
    def loop():
        model, optimizer, _ = training(model=nn.Linear(4, 3))
        for _ in range(40):
            optimizer.zero_grad()
            F.cross_entropy(model(torch.randn(8, 4)), torch.full((8,), -100)).backward()
            optimizer.step()
        return model, optimizer

    (finding,) = survived(loop)
    assert "mean over no targets" in finding.because and "The gradients are finite" in finding.headline


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_loss_scale_of_the_scripts_own(by_hand):
    def loop():
        model, scale = nn.Linear(4, 1).half(), 2.0**20
        masters = nn.ParameterList(parameter.detach().float() for parameter in model.parameters())
        optimizer = None if by_hand else torch.optim.SGD(masters, 0.01)
        for _ in range(12):
            model.zero_grad()
            (model(torch.randn(8, 4).half()).float().square().mean() * scale).backward()
            if not are_finite(model.parameters()):
                scale /= 2
                continue
            for master, parameter in zip(masters, model.parameters(), strict=True):
                master.grad = parameter.grad.float() / scale
                master.data -= 0.01 * master.grad * by_hand
            by_hand or optimizer.step()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                parameter.data.copy_(master)
        assert scale < 2.0**18
        return [model]

    assert len(survived(loop)) == 1


def test_a_nan_that_a_scaler_leaves_out():
    def loop():
        model, optimizer, _ = training()
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        for values in batches():
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(values).float()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return model, optimizer, scaler

    (finding,) = survived(loop)
    assert origin(finding) == ORIGIN and "The GradScaler skipped the update" in finding.headline


def test_rprop_takes_only_the_sign_of_an_infinite_gradient():
    def loop():
        model, optimizer, _ = training(torch.optim.Rprop, nn.Linear(1, 1, bias=False))
        for factor in 1.0, math.inf, 1.0:
            optimizer.zero_grad()
            model(torch.ones(1)).sum().backward(torch.tensor(factor))
            optimizer.step()
        return [model]

    assert len(survived(loop)) == 1


STORED = {
    "a frozen bound": lambda m, o: setattr(m, "bound", nn.Parameter(torch.tensor(math.inf), requires_grad=False)),
    "a parameter that was never filled": lambda m, o: setattr(m, "spare", nn.Parameter(torch.full((2,), math.nan))),
    "a best-so-far": lambda m, o: o.state[m.encoder.weight].update(best=torch.tensor(math.inf)),
    "an unfilled queue": lambda m, o: m.register_buffer("queue", torch.full((3,), math.nan)),
}


@pytest.mark.parametrize("on_fault", ["raise", "skip"])
@pytest.mark.parametrize("store", STORED.values(), ids=STORED)
def test_what_the_script_has_stored_is_no_fault(store, on_fault):
    def loop():
        model, optimizer, step = training(torch.optim.SGD)
        store(model, optimizer)
        for values in batches(bad=()):
            step(values)
        return [model]

    assert survived(loop, on_fault=on_fault) == []


@pytest.mark.parametrize("on_fault", ["raise", "skip"])
def test_a_metric_that_an_evaluation_puts_into_a_buffer(on_fault):
    def loop():
        model, _, step = training()
        model.register_buffer("iou", torch.zeros(2))
        for number, values in enumerate(batches(bad=())):
            step(values)
            with torch.no_grad():
                model(values)
                model.iou.copy_(torch.tensor([1.0, 0.0]) / torch.tensor([2.0, number % 2]))
        return [model]

    assert survived(loop, on_fault=on_fault) == []


def lost(loop, **options):
    with pytest.raises(sw.NonFiniteError) as caught, sw.watch(**options) as guard:
        loop()
    assert guard.findings[-1] == caught.value.finding and not caught.value.finding.survived
    return caught.value.finding


def test_another_packages_optimizer_is_taken_back_if_it_lets_the_nan_through():
    model, optimizer, step = training(PassingOn, lr=0.01)
    before = []

    def loop():
        for values in batches():
            before[:] = state_of(model, optimizer)
            step(values)

    finding = lost(loop)
    assert (origin(finding), finding.step, finding.weights) == (ORIGIN, 2, "intact")
    assert_same(state_of(model, optimizer), before)


def test_gradients_that_are_only_divided_are_still_stopped():
    model, optimizer, _ = training()

    def loop():
        model(batch(3)).backward()
        for parameter in model.parameters():
            parameter.grad /= 4
        optimizer.step()

    assert origin(lost(loop)) == ORIGIN and model.encoder.weight.isfinite().all()


def test_bad_gradients_that_wait_for_a_second_optimizer_are_stopped_there():
    model = Model()
    first, second = (torch.optim.SGD(part.parameters(), 0.1) for part in (model.norm, model.encoder))

    def loop():
        model(batch(3)).backward()
        first.step()
        second.step()

    finding = lost(loop)
    assert (origin(finding), finding.weights) == (ORIGIN, "updated") and model.encoder.weight.isfinite().all()


def test_a_fault_after_one_that_was_survived_has_its_own_origin():
    model, optimizer, _ = training()

    def loop():
        model(batch(3)).backward()
        optimizer.zero_grad()
        (model(batch()) / 0).backward()
        optimizer.step()

    assert lost(loop).op == "div"


def test_the_last_update_by_hand_of_a_function_that_drops_its_model():
    def loop():
        model = Model()
        model(batch(3)).backward()
        model.encoder.weight.data -= model.encoder.weight.grad

    assert origin(lost(loop)) == ORIGIN


def test_running_statistics_stop_a_run_that_leaves_its_update_out():
    model, optimizer, step = training()

    def loop():
        model({"x": batch()["x"] * math.nan}).backward()
        optimizer.zero_grad()
        step(batch())

    assert "norm.running_mean" in str(lost(loop)) and model.norm.running_mean.isfinite().all()


@pytest.mark.parametrize("how", ["loss alone", "cleans", "leaves out"])
def test_strict_stops_what_the_run_would_survive(how):
    model, optimizer, _ = training()

    def loop():
        (model(batch(*[3] * (how != "loss alone"))) + torch.tensor(float(how != "loss alone")).log()).backward()
        if how == "cleans":
            clean(model.parameters())
        elif how == "leaves out":
            optimizer.zero_grad()
        optimizer.step()

    assert lost(loop, strict=True).op == ("log" if how == "loss alone" else "sqrt")


@pytest.mark.parametrize("front_end", ["watch", "decorator"])
def test_warn_lets_a_sweep_with_diverging_trials_finish(front_end):
    findings = []

    def loop(guarded=False):
        trained = []
        for bad in (1,), (), (3, 4):
            model, optimizer, step = training()
            guard = sw.Guard(model, optimizer, on_fault="warn")
            step = guard(step) if guarded else step
            assert all(step(values) is not None for values in batches(bad))
            findings.extend(guard.findings)
            trained += [model, optimizer]
        return trained

    if front_end == "watch":
        findings = survived(loop, on_fault="warn")
    else:
        guarded, plain = (outcome(lambda g=g: loop(g), contextlib.nullcontext())[0] for g in (True, False))
        assert_same(sw.tree.map(comparable, guarded), sw.tree.map(comparable, plain))
    assert [(origin(finding), finding.rows, finding.weights) for finding in findings] == [(ORIGIN, [3], "damaged")] * 2


@pytest.mark.parametrize(
    ("dtype", "settings", "because"),
    [
        (torch.float32, {"lr": math.nan}, "the learning rate was NaN"),
        (torch.float32, {"weight_decay": math.inf}, "the setting weight_decay was Inf"),
        (torch.float16, {}, "eps = 1e-08 rounds to 0 in float16"),
    ],
)
def test_an_update_that_its_settings_doom_leaves_the_weights_intact(dtype, settings, because):
    model = nn.Linear(2, 1).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.param_groups[0].update(settings)
    before = state_of(model)

    def loop():
        model(torch.tensor([1.0, 0.0], dtype=dtype)).sum().backward()
        optimizer.step()

    finding = lost(loop)
    assert because in finding.because and finding.weights == "intact" and "snapshot" not in str(finding)
    assert_same(state_of(model), before)


CALLS = []


class Counting(Model):
    calls, is_first = 0, True

    def __init__(self):
        super().__init__()
        self.seen, self.generator = {"sizes": []}, torch.Generator().manual_seed(1)

    def forward(self, values):
        self.calls, self.is_first = self.calls + 1, False
        self.seen["sizes"].append(torch.rand(1, generator=self.generator).item())
        CALLS.append(len(values["x"]))
        return super().forward(values)


def test_a_replay_leaves_the_models_python_state_as_it_was():
    def facts(block):
        CALLS.clear()
        model, optimizer, _ = training(model=Counting())
        features = []
        model.encoder.register_forward_hook(lambda module, args, output: features.append(output.shape))
        with block as guard:
            for values in batches(bad=(0,)):
                optimizer.zero_grad()
                model(values).backward()
                clean(model.parameters())
                optimizer.step()
        return (model.calls, model.is_first, model.seen, CALLS[:], features), guard

    watched, guard = facts(sw.watch())
    assert watched == facts(contextlib.nullcontext())[0] and origin(guard.findings[0]) == ORIGIN


def test_a_graph_that_is_still_in_use_survives_a_replay():
    """The second pass needs tensors that the replay of the first writes to again."""

    def loop():
        model = nn.Sequential(nn.Embedding(4, 4, max_norm=1.0), nn.utils.spectral_norm(nn.Linear(4, 4)))
        head = nn.Linear(4, 1)
        first, second = torch.optim.SGD(head.parameters(), 0.1), torch.optim.SGD(model.parameters(), 0.1)
        features = model(torch.arange(4))
        spared = model[0].weight.square().sum()
        (head(features).sum() + torch.zeros(()).log()).backward(retain_graph=True)
        first.step()
        (features.sum() + spared).backward()
        second.step()
        return model, head

    assert len(survived(loop)) == 1
