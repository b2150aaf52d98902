import contextlib
import copy
import functools
import gc
import io
import pickle
import random
import traceback
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

import sapwood as sw
from sapwood.watching.steps import Steps
from tests.guard.steps import ORIGIN, Model, assert_same, batch, origin, state_of, training
from tests.watching import loops
from tests.watching.test_findings import ROOT_OF_ZERO

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")

HEALTHY = [loops.autoencoder, loops.gan, loops.language, functools.partial(loops.language, scale=2.0**20), loops.policy]


@pytest.mark.parametrize("loop", [*HEALTHY, *ROOT_OF_ZERO, loops.sharpness_aware])
def test_a_healthy_run_is_bit_identical(loop, caplog):
    def run(block):
        sw.set_seed(0)
        with block:
            trained = loop()
        return state_of(*trained), torch.rand(1), random.random(), np.random.rand()

    assert_same(run(watch := sw.watch()), run(contextlib.nullcontext()))
    assert watch.loop.updates >= 4 and not caplog.text


def torchs_state():
    owners = [nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, torch.autograd.Function, nn.utils, torch.func, gc]
    owners += [torch.utils.data.dataloader._BaseDataLoaderIter]
    hooks = [dict(v) for k, v in vars(nn.modules.module).items() if k.startswith("_global") and isinstance(v, dict)]
    optimizers = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    modes = torch._C._len_torch_function_stack()
    return [dict(vars(owner)) for owner in owners], hooks, [*map(dict, optimizers)], torch.compile, torch.vmap, modes


@pytest.mark.parametrize("bad", [False, True])
def test_all_is_undone_on_leaving(bad):
    torch.optim.SGD([nn.Parameter(torch.ones(1))])  # the first optimizer imports the compiler, which patches torch
    before = torchs_state()
    with contextlib.suppress(sw.NonFiniteError), sw.watch(core_dir=None):
        model, optimizer, step = training()
        step(batch(*[3] * bad))
        model(batch())
    assert torchs_state() == before and not optimizer._optimizer_step_pre_hooks


def test_copies_and_pickles_are_what_they_would_be():
    def saved(block):
        with block:
            model, optimizer, step = training()
            step(batch())
            model(batch())
            torch.save([model, optimizer, copy.deepcopy(model)], file := io.BytesIO())
        return file.getvalue()

    assert saved(sw.watch()) == saved(contextlib.nullcontext())


def test_a_wrapped_function_can_be_pickled():
    with sw.watch():
        pickled = pickle.dumps(nn.utils.clip_grad_norm_)
    assert pickle.loads(pickled) is nn.utils.clip_grad_norm_


def test_warnings_and_tracebacks_keep_their_lines():
    def run(block):
        with warnings.catch_warnings(record=True) as seen, pytest.raises(RuntimeError) as caught, block:
            warnings.simplefilter("always")
            F.mse_loss(torch.ones(3, 1), torch.ones(3))
            torch.ones(1).std()
            nn.MSELoss()(torch.ones(3, 1), torch.ones(3))
            nn.Sequential(nn.Linear(3, 3))(torch.ones(2))
        with pytest.raises(RuntimeError) as direct, type(block)(*[sw.Guard([])] * hasattr(block, "loop")):
            F.softmax(torch.ones(2), dim=0, dtype=torch.int64)
        frames = [traceback.extract_tb(each.value.__traceback__) for each in (caught, direct)]
        return [(w.filename, w.lineno) for w in seen], [[(f.filename, f.lineno) for f in each] for each in frames]

    assert run(sw.watch()) == run(contextlib.nullcontext())


def test_the_fast_path_of_attention_is_taken_as_without_it():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 8)
    with torch.no_grad(), sw.watch(), torch.profiler.profile() as profile:
        layer(x)
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}


def test_a_default_device_can_be_set_and_unset_inside(request):
    request.addfinalizer(vars(torch._GLOBAL_DEVICE_CONTEXT).clear)  # torch 2.6 leaves a None there, and trips on it
    with sw.watch():
        with torch.device("meta"):
            assert nn.Linear(2, 2)(torch.ones(2)).is_meta
        torch.set_default_device("cpu")
        training()[2](batch())
        torch.set_default_device(None)
    assert not torch._C._len_torch_function_stack()


@pytest.mark.parametrize("what", ["model", "loss", "step", "before"])
def test_compiled_code_is_neither_broken_up_nor_recompiled(what):
    def run(block):
        torch.compiler.reset()
        counters.clear()
        backend = CompileCounterWithBackend("eager")
        model, optimizer, step = training(torch.optim.SGD)
        if what == "before":
            model.compile(backend=backend, fullgraph=True)
            model(batch())
        with block as guard:
            if what == "model":
                step = training(torch.optim.SGD, torch.compile(model, backend=backend, fullgraph=True))[2]
            elif what == "loss":
                loss_of = torch.compile(lambda values: model(values), backend=backend, fullgraph=True)
                step = lambda values: (optimizer.zero_grad(), loss_of(values).backward(), optimizer.step())  # noqa: E731
            elif what == "step":
                step = torch.compile(step, backend=backend)
            for _ in range(4):
                step(batch())
            frames = backend.frame_count
            step(batch(3)), step(batch())
        return backend.frame_count if what != "step" else frames, guard  # an update on no gradients is another graph

    (plain, _), (watched, guard) = run(contextlib.nullcontext()), run(sw.watch(on_fault="skip", core_dir=None))
    assert watched == plain and [(origin(finding), finding.rows) for finding in guard.findings] == [(ORIGIN, [3])]


def test_a_distribution_compiles_whole():
    def log_density(x):
        return torch.distributions.Normal(x, 1.0, validate_args=False).log_prob(x)

    torch.compiler.reset()
    before = torch.compile(log_density, backend="eager", fullgraph=True)
    with sw.watch():
        inside = torch.compile(lambda x: log_density(x), backend="eager", fullgraph=True)
        assert before(torch.zeros(1)) == inside(torch.zeros(1)) == log_density(torch.zeros(1))


def test_a_distributions_own_checks_are_not_on_the_tape():
    def entries(validates):
        with (watch := sw.watch()):
            torch.distributions.Beta(torch.ones(2), torch.ones(2), validates).log_prob(torch.full((2,), 0.5))
            return [entry.name for entry in watch.loop.tape.entries]

    assert entries(True) == entries(False) != []


@pytest.mark.parametrize("with_graph", [False, True])
def test_memory_stays_flat_over_a_long_evaluation(with_graph):
    model = nn.Linear(4, 4)
    with (watch := sw.watch()), torch.set_grad_enabled(with_graph):
        tracemalloc.start()
        peaks, total = [], torch.zeros(4)
        for _ in range(3):
            tracemalloc.reset_peak()
            for _ in range(450):
                total += model(torch.randn(8, 4)).tanh().detach().sum(0)
            peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert peaks[-1] < 1.2 * peaks[0] and len(watch.loop.tape.entries) < 2500


def test_large_batches_are_let_go():
    model, seen = nn.Linear(1024, 1), []
    with sw.watch(), torch.no_grad():
        for _ in range(40):
            seen.append(weakref.ref(x := torch.from_numpy(np.ones((1024, 1024), np.float32))))
            model(x)
        assert sum(ref() is not None for ref in seen) <= 8


def test_no_graph_and_no_deleted_model_is_kept_alive():
    with sw.watch():
        model, optimizer, step = training()
        step(batch())
        output = weakref.ref(model(batch()))
        assert output() is None
        weight = weakref.ref(model.encoder.weight)
        del model, optimizer, step
        gc.collect()
        assert weight() is None
        with pytest.raises(sw.NonFiniteError, match="backward of sqrt, in module length"):
            training()[2](batch(3))


def test_a_model_that_is_copied_at_each_step_is_not_hoarded():
    model, _, step = training()
    with (watch := sw.watch()):
        for _ in range(12):
            copy.deepcopy(model)(batch())
            step(batch())
        assert len(watch.loop.members.training.models) <= 3


def test_a_defect_of_its_own_is_said_once_and_does_not_reach_the_run(monkeypatch, caplog):
    monkeypatch.setattr(Steps, "_open", lambda *_: 1 / 0)
    with sw.watch():
        watched = state_of(*loops.autoencoder())
    torch.manual_seed(0)
    assert_same(watched, state_of(*loops.autoencoder()))
    assert caplog.text.count("had an internal error") == 1 and "ZeroDivisionError" in caplog.text


def test_it_can_be_entered_once():
    with (watch := sw.watch()):
        Model()
    with pytest.raises(RuntimeError, match="entered once"), watch:
        pass
