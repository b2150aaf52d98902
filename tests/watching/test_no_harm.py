"""Nothing that a script can see changes under a watch: its wrappers, signals, exports, memory and errors."""

import contextlib
import gc
import signal
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sapwood as sw
from sapwood.guard.step import readings
from tests.guard.steps import ORIGIN, assert_same, batch, origin, state_of, training

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")


def both(program):
    """Give what `program` returns under a watch, and without one."""
    results = []
    for block in sw.watch(core_dir=None), contextlib.nullcontext():
        torch.manual_seed(0)
        with block:
            results.append(program())
    return results


def assert_still_watched():
    with pytest.raises(sw.NonFiniteError) as caught:
        training()[2](batch(3))
    assert origin(caught.value.finding) == ORIGIN


@pytest.mark.parametrize(
    ("owner", "name"),
    [(F, "cross_entropy"), (F, "max_pool1d"), (torch.Tensor, "backward"), (torch.Tensor, "float"), (torch, "relu")],
)
def test_a_scripts_wrapper_of_a_torch_function_runs_once(owner, name, monkeypatch):
    original, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or original(*args, **kwargs))

    def program():
        calls.clear()
        model, optimizer, _ = training(model=nn.Linear(4, 6))
        logits = F.max_pool1d(torch.relu(model(batch()["x"].double().float())), 2)
        F.cross_entropy(logits, torch.arange(8) % 3).backward()
        optimizer.step()
        return state_of(model), len(calls)

    assert_same(*both(program))
    assert calls == [name]


def test_a_direct_forward_takes_the_fast_path():
    def program():
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
        x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
        with torch.no_grad():
            return encoder.forward(x, src_key_padding_mask=padding), encoder.layers[0].self_attn.forward(x, x, x)

    assert_same(*both(program))


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def test_custom_functions_and_reentrant_checkpoints():
    def program():
        model, optimizer, _ = training(model=nn.Linear(4, 4))
        checkpoint(model, Doubling.apply(model(batch()["x"])), use_reentrant=True).sum().backward()
        optimizer.step()
        return state_of(model)

    before = dict(vars(torch.autograd.Function))
    assert_same(*both(program))
    assert vars(torch.autograd.Function) == before


EXPORTS = {
    "trace": lambda model, x: [node.kind() for node in torch.jit.trace(model, x).inlined_graph.nodes()],
    "script": lambda model, x: [node.kind() for node in torch.jit.script(model).inlined_graph.nodes()],
    "fx": lambda model, x: torch.fx.symbolic_trace(model[:2]).code,
    "export": lambda model, x: [
        str(node.target) for node in torch.export.export(model, (x,), strict=False).graph.nodes
    ],
}


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_an_export_sees_nothing_of_the_watch_which_is_still_there_afterwards(export, caplog):
    def exported():
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        return export(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), layer).eval(), torch.randn(2, 4))

    with sw.watch(core_dir=None):
        watched = exported()
        assert_still_watched()
    assert watched == exported() and "Sapwood" not in caplog.text


def test_swap_tensors(request):
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))
    torch.__future__.set_swap_module_params_on_conversion(True)

    def program():
        model, optimizer, step = training()
        step(batch())
        model(batch())
        model.load_state_dict(state_of(model)[0])
        model.double().float()
        step(batch())
        return state_of(model, optimizer)

    assert_same(*both(program))


def test_what_a_transform_returns_can_be_sent_to_another_process():
    cloudpickle = pytest.importorskip("cloudpickle")
    with sw.watch():
        pickled = cloudpickle.dumps(torch.func.grad(lambda x: x.square().sum()))
    assert cloudpickle.loads(pickled)(torch.ones(1)) == 2


def test_what_a_signals_handler_raises_arrives_from_any_call_and_the_watch_goes_on():
    def time_is_up(*_):
        raise TimeoutError

    def interrupted(step, at):
        """Raise the signal at call number `at` of a function of ours, and give the number of those calls."""
        calls = 0

        def count(frame, event, _):
            nonlocal calls
            is_closing = frame.f_code.co_name == "<genexpr>"  # where Python itself would swallow the exception
            if event == "call" and "sapwood" in frame.f_code.co_filename and not is_closing:
                calls += 1
                if calls == at:
                    signal.raise_signal(signal.SIGUSR1)

        sys.setprofile(count)
        try:
            step(batch())
        finally:
            sys.setprofile(None)
        return calls

    _, _, step = training(torch.optim.SGD, lr=1e-6)
    previous = signal.signal(signal.SIGUSR1, time_is_up)
    try:
        with sw.watch(core_dir=None):
            for _ in range(10):
                total = interrupted(step, -1)
            for at in range(1, total - 50):
                with pytest.raises(TimeoutError):
                    interrupted(step, at)
                torch.set_grad_enabled(True)
                step(batch())
            assert_still_watched()
    finally:
        signal.signal(signal.SIGUSR1, previous)


class Scheduled(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= self.param_groups[0]["lr"](0) * parameter.grad


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_rate_that_is_a_function_and_a_dry_run_on_the_meta_device(device):
    def program():
        model = nn.Linear(4, 1, device=device)
        optimizer = Scheduled(model.parameters(), {"lr": lambda step: 0.1})
        model(torch.ones(4, device=device)).sum().backward()
        optimizer.step()
        return model.weight.tolist() if device == "cpu" else model.weight.shape

    watched, plain = both(program)
    assert watched == plain


def test_the_watch_comes_back_after_an_error_of_its_own(monkeypatch, caplog):
    _, _, step = training()
    with (watch := sw.watch(core_dir=None)):
        with monkeypatch.context() as patch:
            patch.setattr(readings, "before_update", lambda *_: 1 / 0)
            step(batch()), step(batch())
        assert_still_watched()
    assert caplog.text.count("ZeroDivisionError") == 1 and watch.loop.updates == 2


@pytest.fixture
def _no_collector():
    torch.optim.SGD([nn.Parameter(torch.ones(1))])  # torch's lazy imports hold on to the first optimizer
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("evaluates", [False, True])
def test_a_deleted_optimizer_and_a_deleted_model_are_freed_at_once(evaluates):
    with sw.watch(core_dir=None):
        model, optimizer, step = training()
        for _ in range(3):
            step(batch())
        with torch.no_grad():
            evaluates and model(batch())
        state, weight = weakref.ref(optimizer.state[model.encoder.weight]["exp_avg"]), weakref.ref(model.encoder.weight)
        del optimizer, step
        assert state() is None
        del model
        assert weight() is None
        assert_still_watched()


@pytest.mark.usefixtures("_no_collector")
def test_a_model_that_is_deleted_after_a_backward_pass_is_freed():
    with sw.watch(core_dir=None):
        model, optimizer, _ = training()
        model(batch()).backward()
        gradient = weakref.ref(model.encoder.weight.grad)
        del model, optimizer, _
        assert gradient() is None


def test_a_large_buffer_is_copied_only_once_it_is_seen_to_change(monkeypatch):
    model, _, step = training()
    model.register_buffer("packed", torch.ones(8 << 20, dtype=torch.uint8))
    model.register_buffer("queue", torch.ones(2 << 20))
    model.features = torch.ones(2 << 20)
    copied, clones = [], sw._torch.clones
    monkeypatch.setattr(sw._torch, "clones", lambda tensors: copied.extend(map(id, tensors)) or clones(tensors))
    with sw.watch(core_dir=None):
        for _ in range(4):
            step(batch())
            model.queue[0] += 1
    counts = [copied.count(id(t)) for t in (model.packed, model.features, model.queue, model.norm.running_mean)]
    assert counts == [0, 0, 3, 4]


def test_a_step_does_the_same_work_with_forty_models_as_with_four():
    def calls_in_a_step(count):
        steps = [training(torch.optim.SGD)[2] for _ in range(count)]
        calls = []
        with sw.watch(core_dir=None):
            for number in range(5):
                sys.setprofile((lambda frame, event, _: calls.append(None)) if number == 4 else None)
                for step in steps:
                    step(batch())
            sys.setprofile(None)
        return len(calls) / count

    assert calls_in_a_step(40) < 1.3 * calls_in_a_step(4)


def test_a_skip_leaves_gradients_that_live_in_a_flat_buffer_in_place():
    model, optimizer, _ = training(model=nn.Linear(4, 4, bias=False), lr=0.1)
    flat, moved = torch.zeros(32), []
    model.weight.grad = flat[16:].view(4, 4)
    with sw.watch(on_fault="skip", core_dir=None):
        for bad in (3,), (), (3,), ():
            flat.zero_()
            model(batch(*bad)["x"]).square().sum(1).sqrt().mean().backward()
            optimizer.step()
            moved.append(bool(flat.any()))
    assert moved == [False, True, False, True] and model.weight.isfinite().all()


def test_a_step_with_no_backward_pass_is_said_to_be_unwatched_and_keeps_its_gradients():
    """That is all that shows of a CUDA graph's replay, which writes the gradients through their pointers."""
    model, optimizer, _ = training(torch.optim.SGD, nn.Linear(1, 1, bias=False), lr=1.0)
    model.weight.data.zero_()
    model.weight.grad = torch.zeros(1, 1)
    memory = model.weight.grad.numpy()
    with sw.watch(on_fault="skip", core_dir=None) as guard:
        for value in 1.0, torch.nan, 2.0:
            memory[:] = value
            optimizer.step()
    assert model.weight.item() == -3 and guard.findings[0].origin.startswith("not watched")


def test_a_seeded_warm_up_from_empty_memory_is_no_training():
    """`make_graphed_callables` does that."""
    model = nn.Linear(4, 4)
    with sw.watch(strict=True, core_dir=None) as guard:
        torch.autograd.grad(model(torch.ones(4)), list(model.parameters()), torch.full((4,), torch.nan))
    assert not guard.findings


class ThroughPointers(torch.optim.Optimizer):
    """Writes where no dispatch mode sees it, as apex's fused optimizers do."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.detach().numpy()[...] -= 0.1 * parameter.grad.numpy()


@pytest.mark.parametrize("snapshot", [False, True])
def test_an_optimizer_whose_writes_are_unseen_keeps_no_update_from_a_replay(snapshot):
    def program(guarded):
        torch.manual_seed(0)
        model = nn.Linear(4, 1)
        optimizer = ThroughPointers(model.parameters(), {})

        def step(x):
            model(x).sum().backward()
            optimizer.step()
            return x.log().sum()

        guard = sw.Guard(model, optimizer, on_fault="warn", snapshot=snapshot, core_dir=None)
        (guard(step) if guarded else step)(batch()["x"])
        assert [finding.op for finding in guard.findings] == ["log"] * guarded
        return state_of(model)

    assert_same(program(True), program(False))


@pytest.mark.parametrize(("name", "words"), [("FullyShardedDataParallel", "FSDP1"), ("DeepSpeedEngine", "DeepSpeed")])
def test_what_cannot_be_watched_is_said_once_and_the_run_goes_on(name, words, caplog):
    def program():
        wrapper = type(name, (nn.Sequential,), {})(training()[0])
        model, optimizer, step = training(model=wrapper)
        step(batch()), step(batch())
        return state_of(model, optimizer)

    assert_same(*both(program))
    assert caplog.text.count(f"{words} is not supported") == 1
