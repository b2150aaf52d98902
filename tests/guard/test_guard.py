import contextlib
import gc
import inspect
import itertools
import pickle
import random
import typing
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import sapwood as sw
from tests.guard.steps import ORIGIN, Model, assert_same, batch, fault, origin, state_of, training

INF, NAN = float("inf"), float("nan")


def test_the_report():
    model, optimizer, step = training()
    guarded = sw.Guard(model, optimizer)(step)
    guarded(batch())
    with pytest.raises(FloatingPointError) as caught:
        guarded(batch(3))
    line = ORIGIN[2]
    assert str(caught.value).splitlines() == [
        "step 1 made NaN gradients. The update was stopped; the weights are intact.",
        "",
        "  origin   backward of sqrt, in module length",
        f"           steps.py:{line}   return squared.sqrt()  # the origin",
        "  because  its input was 0 at [3], where the slope of sqrt is infinite",
        f"  then     Inf -> NaN in the backward of pow (steps.py:{line - 1}) -> gradient of encoder.weight",
        "  samples  row 3 of 8",
        "  try      squared.clamp_min(eps).sqrt() with eps = 1e-12; tried: the step is then finite",
        "  core     cores/step-1      sapwood show cores/step-1",
    ]
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.finding, copy.core_path) == (caught.value.finding, caught.value.core_path)


@pytest.mark.parametrize("options", [{}, {"snapshot": True}, {"every_op": True}])
def test_a_healthy_run_is_bit_identical(options):
    def run(wrap):
        model, optimizer, step = training()
        random.seed(0), np.random.seed(0)
        step = wrap(model, optimizer, step)
        losses = [step(batch()).detach() for _ in range(5)]
        return losses, state_of(model, optimizer), torch.rand(1), random.random(), np.random.rand()

    assert_same(run(lambda m, o, step: sw.Guard(m, o, **options)(step)), run(lambda m, o, step: step))


def test_a_fault_leaves_weights_buffers_and_optimizer_as_they_were():
    model, optimizer, step = training()
    guarded = sw.Guard(model, optimizer)(step)
    guarded(batch())
    before = state_of(model, optimizer)
    assert fault(guarded, batch(3)).weights == "intact"
    assert_same(state_of(model, optimizer), before)
    assert all(p.grad is None for p in model.parameters())


def test_keeps_the_signature_and_nothing_else():
    model, optimizer, _ = training()

    def step(batch: dict, *, scale: float = 1.0) -> torch.Tensor:
        """A step."""
        return model(batch) * scale

    guarded = sw.Guard(model, optimizer)(step)
    assert inspect.signature(guarded) == inspect.signature(step) and guarded.__doc__ == "A step."
    assert typing.get_type_hints(guarded) == typing.get_type_hints(step)
    with pytest.raises(TypeError, match="unexpected keyword"):
        guarded(batch(), other=1)
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks


@pytest.mark.parametrize("bad", [(), (3,)])
def test_holds_no_tensor_after_a_call(bad):
    model, optimizer, step = training()
    guarded = sw.Guard(model, optimizer, on_fault="skip")(step)

    def tensors():
        guarded(batch(*bad)), guarded(batch())
        if bad:
            gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    gc.disable()  # a healthy step must not leave its copies to the collector
    try:
        assert len({tensors() for _ in range(4)}) == 1
    finally:
        gc.enable()


def test_the_guard_goes_away_with_its_step():
    model, optimizer, step = training()
    guard = sw.Guard(model, optimizer)
    guard(step)(batch())
    gone = weakref.ref(guard)
    del guard
    assert gone() is None


def test_an_update_outside_a_guarded_call_is_left_alone():
    model, optimizer, step = training()
    sw.Guard(model, optimizer)(step)(batch())
    step(batch(3))
    assert model.encoder.weight.isnan().any()


def test_a_layer_that_is_added_later_is_guarded():
    model, optimizer, step = training()
    guarded = sw.Guard(model, optimizer)(step)
    guarded(batch())
    model.length.added = nn.Linear(1, 1)
    nn.init.constant_(model.length.added.bias, NAN)
    assert fault(guarded, batch()).leaf == "length.added.bias"


def test_a_step_cannot_catch_the_stop_and_update_anyway():
    model, optimizer, _ = training()

    def step(batch):
        model(batch).backward()
        for _ in range(2):
            with contextlib.suppress(BaseException):
                optimizer.step()

    assert origin(fault(sw.Guard(model, optimizer)(step), batch(3))) == ORIGIN
    assert model.encoder.weight.isfinite().all()


class TestSkipping:
    def test_logs_and_goes_on(self, caplog):
        model, optimizer, step = training()
        guard = sw.Guard(model, optimizer, on_fault="skip", max_skips=2)
        results = [guard(step)(batch(*bad)) for bad in [(), (1,), (2,), (), (3,), (4,), ()]]
        assert [result is None for result in results] == [False, True, True, False, True, True, False]
        assert [(f.step, f.rows) for f in guard.findings] == [(1, [1]), (2, [2]), (4, [3]), (5, [4])]
        assert caplog.text.count("backward of sqrt, in module length") == 4

    def test_raises_after_too_many_in_a_row(self):
        model, optimizer, step = training()
        guarded = sw.Guard(model, optimizer, on_fault="skip", max_skips=2)(step)
        assert guarded(batch(1)) is None and guarded(batch(1)) is None
        assert "fault 3 in a row, and max_skips is 2" in str(fault(guarded, batch(1)))

    def test_raises_on_damaged_weights(self):
        model, optimizer, step = training(torch.optim.SGD, lr=1e30, weight_decay=1e30)
        assert "cannot be skipped" in str(fault(sw.Guard(model, optimizer, on_fault="skip")(step), batch()))

    def test_drops_the_whole_window(self):
        model, optimizer, _ = training()

        @sw.Guard(model, optimizer, on_fault="skip")
        def accumulate(batch):
            model(batch).backward()
            return True

        assert accumulate(batch()) and model.encoder.weight.grad is not None
        assert accumulate(batch(3)) is None and model.encoder.weight.grad is None

    def test_healthy_calls_that_only_accumulate_do_not_reset_the_count(self):
        model, optimizer, step = training()
        guard = sw.Guard(model, optimizer, on_fault="skip", max_skips=2)
        accumulate = guard(lambda batch: model(batch).backward())
        assert fault(lambda: [(accumulate(batch()), guard(step)(batch(1))) for _ in range(3)]).step == 5

    def test_leaves_no_poison_in_state_or_plain_attributes(self):
        model, optimizer, inner = training()
        model.normaliser, model.bank, teacher, baseline = 1.0, [], nn.BatchNorm1d(4), {"mean": torch.zeros(())}

        @sw.Guard(model, optimizer, state={"teacher": teacher, "baseline": baseline}, on_fault="skip")
        def step(batch):
            teacher(batch["x"])
            baseline["mean"] += batch["x"].mean()
            model.normaliser += batch["x"].mean().item()
            model.bank.append(batch["x"])
            return inner(batch) + baseline["mean"] + model.normaliser + sum(model.bank).sum()

        assert [step(b) is None for b in (batch(), {"x": batch()["x"] * NAN}, batch())] == [False, True, False]
        assert len(model.bank) == 2 and teacher.running_mean.isfinite().all()

    def test_an_evaluation_leaves_the_trainings_gradients(self):
        model = Model()
        model(batch()).backward()
        assert sw.Guard(model, on_fault="skip")(lambda batch: model(batch).detach() / 0)(batch()) is None
        assert model.encoder.weight.grad is not None

    def test_a_snapshot_does_not_take_back_the_schedule(self):
        model, optimizer, inner = training()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        sw.Guard(model, optimizer, snapshot=True, on_fault="skip")(lambda b: (inner(b) / 0, scheduler.step()))(batch())
        assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (1, 5e-4)

    def test_the_step_count_survives_a_resume(self):
        model, optimizer, step = training()
        first, second = sw.Guard(model, optimizer), sw.Guard(model, optimizer)
        for _ in range(3):
            first(step)(batch())
        second.load_state_dict(first.state_dict())
        assert fault(second(step), batch(0)).step == 3


class TestState:
    def test_is_rewound_for_the_replay_and_not_advanced_by_it(self):
        model, optimizer, _ = training()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        average, progress = torch.optim.swa_utils.AveragedModel(model), {"left": 3}

        @sw.Guard(model, optimizer, state={"scheduler": scheduler, "progress": progress, "average": average})
        def step(batch):
            progress["left"] -= 1
            model(batch).backward()
            optimizer.step()
            scheduler.step()
            average.update_parameters(model)
            return torch.tensor(float(progress["left"])).log()

        step(batch()), step(batch())
        finding = fault(step, batch())
        assert (finding.op, finding.weights) == ("log", "updated")
        assert (progress["left"], scheduler.last_epoch, average.n_averaged) == (0, 3, 3)
        assert optimizer.param_groups[0]["lr"] == 1e-3 / 8 and optimizer.state[model.encoder.weight]["step"] == 3

    def test_a_scheduler_is_not_advanced_even_if_it_is_not_named(self):
        model, optimizer, inner = training()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        fault(sw.Guard(model, optimizer)(lambda batch: (inner(batch) / 0, scheduler.step())), batch())
        assert scheduler.last_epoch == 1 and optimizer.param_groups[0]["lr"] == 5e-4

    def test_random_state_goes_on_from_the_live_step(self):
        def after(wrap):
            model, optimizer, step = training()
            wrap(model, optimizer, step)(batch(3))
            return torch.rand(3)

        assert after(lambda m, o, s: sw.Guard(m, o, on_fault="skip")(s)).equal(after(lambda m, o, s: s))

    def test_a_generator_among_the_arguments_is_rewound(self):
        @sw.Guard([])
        def step(generator):
            return (torch.rand(1, generator=generator) - first).reciprocal()

        first = torch.rand(1, generator=torch.Generator().manual_seed(5))
        assert fault(step, torch.Generator().manual_seed(5)).op == "reciprocal"

    def test_what_a_stopped_step_froze_is_thawed(self):
        model, optimizer, inner = training()

        @sw.Guard(model, optimizer)
        def step(batch):
            model.norm.requires_grad_(False).eval()
            inner(batch)
            model.norm.requires_grad_(True).train()

        fault(step, batch(3))
        assert model.norm.weight.requires_grad and model.norm.training

    def test_a_cache_that_grew_goes_back_with_its_length(self):
        class Cached(Model):
            length_cached = table = None

            def forward(self, batch):
                if self.length_cached != len(batch["x"]):
                    self.length_cached, self.table = len(batch["x"]), torch.ones(len(batch["x"]), 1)
                return super().forward({"x": batch["x"] * self.table})

        model, optimizer, step = training(model=Cached())
        guarded = sw.Guard(model, optimizer, on_fault="skip")(step)
        assert [guarded(b) is None for b in (batch(), batch(3, rows=9), batch(rows=9))] == [False, True, False]

    @pytest.mark.parametrize("name", ["encoder.weight", "norm.running_mean", "unused"])
    @pytest.mark.parametrize("calls", [0, 1])
    def test_a_value_from_before_the_step(self, name, calls):
        model = Model()
        model.unused = nn.Parameter(torch.ones(2))
        model, optimizer, step = training(model=model)
        guarded = sw.Guard(model, optimizer)(step)
        for _ in range(calls):
            guarded(batch())
        model.state_dict()[name].view(-1)[1] = NAN
        finding = fault(guarded, batch())
        assert (finding.phase, finding.leaf, finding.op) == ("state", name, None)
        assert (finding.weights == "damaged") == (name != "norm.running_mean")

    def test_a_tensor_that_the_step_closes_over(self):
        class_weights = torch.tensor([1, INF])
        finding = fault(sw.Guard([])(lambda x: (x * class_weights).sum()), torch.ones(2))
        assert (finding.phase, finding.leaf, finding.because) == ("state", "class_weights", "it held Inf at [1]")


class TestResults:
    @pytest.mark.parametrize(
        "dtype", [torch.half, torch.bfloat16, torch.double, torch.cfloat, torch.float8_e4m3fn, torch.float8_e5m2]
    )
    def test_every_type(self, dtype):
        guarded = sw.Guard([])(lambda x: {"out": [(x / x).to(dtype)]})
        guarded(torch.ones(3))
        finding = fault(guarded, torch.arange(3.0))
        assert (finding.op, finding.rows, finding.then) == ("div", [0], "NaN -> the result's out.0")

    @pytest.mark.parametrize("convert", [float, lambda t: t.tolist(), lambda t: t.numpy(), lambda t: t.to_sparse()])
    def test_numbers_arrays_and_sparse_tensors(self, convert):
        assert fault(sw.Guard([])(lambda x: convert(x.log().sum())), -torch.ones(2)).reproduced

    def test_a_python_number_leads_back_to_its_operator(self):
        assert fault(sw.Guard([])(lambda x: {"loss": x.log().sum().item()}), torch.zeros(2)).op == "log"

    def test_a_value_made_in_python_gets_no_operator(self):
        finding = fault(sw.Guard([])(lambda x: (x.sum(), NAN)), torch.ones(2))
        assert finding.reproduced and finding.op is None and "made in Python" in finding.origin

    def test_masked_logits_and_large_values_are_no_damage(self):
        guard = sw.Guard([])
        logits = torch.tensor([[1, -INF], [-INF, 2]])
        guard(lambda: (logits, logits.numpy(), torch.full((9000,), 3e38), torch.full((9,), 6e4).half(), "nan", 1e308))()
        assert guard.findings == []

    def test_evaluation_in_inference_mode(self):
        model = Model().eval()
        with torch.inference_mode():
            finding = fault(sw.Guard(model)(lambda batch: model(batch)), {"x": torch.full((2, 4), 1e30)})
        assert (finding.op, finding.module, finding.weights) == ("square", "length", "intact")

    def test_evaluation_is_not_blamed_for_old_gradients(self):
        model = Model()
        model(batch(3)).backward()
        assert sw.Guard(model)(lambda batch: model(batch))(batch()).isfinite()

    @pytest.mark.parametrize(
        ("args", "kwargs", "leaf"),
        [
            (lambda x: [x], lambda x: {}, "0"),
            (lambda x: [{"a": [x]}], lambda x: {}, "a.0"),
            (lambda x: [1, {"a": x}], lambda x: {}, "1.a"),
            (lambda x: [1], lambda x: {"b": x}, "b"),
        ],
    )
    def test_the_path_of_a_bad_input(self, args, kwargs, leaf):
        x = torch.tensor([1, NAN])
        guarded = sw.Guard([])(lambda *args, **kwargs: sum(sw.tree.leaves((args, kwargs))))
        assert fault(guarded, *args(x), **kwargs(x)).leaf == leaf


class TestUpdates:
    def test_without_a_snapshot_the_parameter_is_named(self):
        model, optimizer, step = training(torch.optim.SGD, lr=1e30, weight_decay=1e30)
        finding = fault(sw.Guard(model, optimizer)(step), batch())
        assert (finding.phase, finding.leaf, finding.op) == ("optimizer", "encoder.weight", None)
        assert (
            finding.weights == "damaged" and "weights are damaged" in str(finding) and "snapshot=True" in str(finding)
        )

    def test_a_snapshot_undoes_the_update(self):
        model, optimizer, step = training()
        guarded = sw.Guard(model, optimizer, snapshot=True)(step)
        guarded(batch())
        optimizer.param_groups[0]["weight_decay"] = 1e44
        before = state_of(model, optimizer)
        finding = fault(guarded, batch())
        assert (finding.phase, finding.op, finding.weights) == ("optimizer", "mul", "intact")
        assert_same(state_of(model, optimizer), before)

    def test_adams_state_is_read_when_the_gradients_are_large(self):
        model = nn.Linear(2, 1, bias=False)
        optimizer = torch.optim.Adam(model.parameters())
        guarded = sw.Guard(model, optimizer)(lambda x: (model(x).sum().backward(), optimizer.step()))
        guarded(torch.ones(2))
        finding = fault(guarded, torch.tensor([1e22, -1e22]))
        assert (finding.leaf, finding.weights) == ("weight", "damaged") and "exp_avg_sq" in finding.then

    @pytest.mark.parametrize("snapshot", [False, True])
    def test_an_update_by_hand(self, snapshot):
        model = Model()

        @sw.Guard(model, snapshot=snapshot)
        def step(batch):
            model(batch).backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad

        step(batch())
        finding = fault(step, batch(3))
        assert (finding.op, finding.weights) == ("sqrt", "intact") and model.encoder.weight.isfinite().all()

    @pytest.mark.parametrize(
        ("write", "weights"),
        [
            (lambda weight: weight.data.clamp_(-9, 9), "intact"),
            (lambda weight: weight.data.mul_(2), "updated"),
            (lambda weight: setattr(weight, "data", weight.data * 2), "updated"),
        ],
    )
    def test_a_write_of_the_steps_own_before_the_fault(self, write, weights):
        model, optimizer, inner = training()
        before = model.encoder.weight.clone()
        assert (
            fault(sw.Guard(model, optimizer)(lambda b: (write(model.encoder.weight), inner(b))), batch(3)).weights
            == weights
        )
        assert model.encoder.weight.equal(before * (1 if weights == "intact" else 2))

    def test_an_optimizer_that_the_guard_was_not_given_is_not_replayed(self):
        (model, optimizer, inner), (_, other, step_other) = training(), training()
        fault(sw.Guard(model, optimizer)(lambda b: (other.zero_grad(), step_other(batch()), inner(b))), batch(3))
        assert {state["step"].item() for state in other.state.values()} == {1}

    def test_an_argument_that_comes_with_a_graph(self):
        model, optimizer, _ = training()
        guard = sw.Guard(model, optimizer)
        step = guard(lambda h: (model.length(h).sum().backward(), optimizer.step()))
        finding = fault(step, model.encoder(batch(3)["x"]))
        assert origin(finding) == ORIGIN == origin(guard.replay(finding.core_path, step))

    @pytest.mark.filterwarnings("ignore:.*torch.jit")
    def test_a_scripted_model(self):
        model = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        guarded = sw.Guard(model)(lambda x: model(x).sum())
        guarded(torch.randn(3, 4))
        assert fault(guarded, torch.full((3, 4), NAN)).phase == "input"
        assert all(buffer.isfinite().all() for buffer in model.buffers())

    def test_a_second_optimizer(self):
        (first, one, step_first), (second, other, step_second) = training(), training(torch.optim.SGD)

        @sw.Guard([first, second], [one, other])
        def step(good, bad):
            step_first(good)
            step_second(bad)

        twin, twins, step_twin = training()
        untouched = state_of(second, other)
        torch.manual_seed(1)
        finding = fault(step, batch(), batch(3))
        torch.manual_seed(1)
        step_twin(batch())
        assert origin(finding) == ORIGIN and finding.weights == "updated" and "Model_2.length" in finding.origin
        assert_same([list(first.parameters()), one.state_dict()], [list(twin.parameters()), twins.state_dict()])
        assert_same(state_of(second, other), untouched)

    def test_lbfgs_is_stopped_inside_its_closure_and_taken_back(self):
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        optimizer = torch.optim.LBFGS(model.parameters(), lr=4)

        @sw.Guard(model, optimizer)
        def step():
            def closure():
                optimizer.zero_grad()
                loss = model.weight.sqrt().sum()
                loss.backward()
                return loss

            return optimizer.step(closure)

        finding = fault(step)
        assert (finding.phase, finding.op, finding.weights) == ("forward", "sqrt", "intact")
        assert model.weight.item() == 1 and not optimizer.state

    def test_a_backward_pass_after_the_update(self):
        model, optimizer, _ = training()

        @sw.Guard(model, optimizer)
        def step(batch):
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            model(batch).backward()

        step(batch())
        assert origin(fault(step, batch(3))) == ORIGIN


class TestFaultsThatDoNotComeTwice:
    @staticmethod
    def flaky(**options):
        model, optimizer, inner = training()
        calls = itertools.count()
        return sw.Guard(model, optimizer, **options)(lambda: inner(batch() if next(calls) else batch(3))), calls

    def test_no_origin_is_invented(self):
        guarded, _ = self.flaky()
        finding = fault(guarded)
        assert not finding.reproduced and origin(finding) == (None,) * 4 and finding.core_path
        assert all(words in str(finding) for words in ("not reproduced", "gradient of encoder.weight", "every_op=True"))

    def test_every_op_needs_no_second_run(self):
        guarded, calls = self.flaky(every_op=True)
        assert origin(fault(guarded)) == ORIGIN and next(calls) == 1

    def test_a_replay_that_raises(self):
        values = [torch.tensor(NAN)]
        assert "the replay raised IndexError" in str(fault(sw.Guard([])(lambda: values.pop())))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"model": lambda: 0}, TypeError, "model: expected Module or a list of them, found function; write @Guard"),
        ({"optimizer": "adam"}, TypeError, "optimizer: expected Optimizer or a list of them, found str"),
        ({"scaler": 2.0}, TypeError, "scaler: expected a torch.amp.GradScaler, found float"),
        ({"state": [1]}, TypeError, "state: expected a dict of named objects, found list"),
        ({"state": {"epoch": 1}}, TypeError, "object 'epoch': expected state_dict"),
        ({"on_fault": "stop"}, ValueError, "on_fault: expected 'raise', 'skip', 'drop' or 'warn', found 'stop'"),
        ({"on_fault": "warn", "rollback": 5}, ValueError, "changes nothing in a run, so leave out rollback"),
        ({"max_skips": -1}, ValueError, "max_skips: expected 0 or more"),
        ({"keep": 0}, ValueError, "pass core_dir=None"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        sw.Guard(**{"model": Model()} | options)
