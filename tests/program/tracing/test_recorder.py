import copy
import gc
import inspect
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import TorchDispatchMode

import sapwood as sw
from sapwood._observe.mode import OperatorMode
from sapwood.program.tracing.recorder import Recorder
from tests.program.helpers import layers, training_step, variables


def operators(program, type_=""):
    return [operator for operator in program.blocks[0].operators if type_ in operator.type]


def origins(program, name):
    """The variables from outside that the last value of `name` was computed from."""
    found = {}
    for operator in operators(program):
        sources = set().union(*(found.get(read, {read}) for read in operator.reads))
        found |= dict.fromkeys(operator.writes, sources)
    return found.get(name, {name})


def origins_of_result(fn, *args):
    program = sw.trace(fn, args)
    return origins(program, *program.blocks[0].results)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout())
        self.unused = nn.Parameter(torch.ones(1))
        self.register_buffer("average", torch.zeros(3))

    def forward(self, x):
        x = self.body(x)
        self.average = 0.9 * self.average + x.detach().mean(0)
        return x.tanh()


def test_the_operators_are_those_that_torch_dispatches_and_the_step_is_unchanged():
    class Oracle(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.extend([str(operator)] * (operator.namespace == "aten"))
            return operator(*args, **kwargs or {})

    seen, x, model = [], torch.randn(5, 4), Net()
    twin = copy.deepcopy(model)
    torch.manual_seed(0)
    with Oracle():
        training_step(twin)(x)
    torch.manual_seed(0)
    program = sw.trace(training_step(model), (x,))
    assert [operator.type for operator in operators(program)] == seen
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("given_model", [True, False])
@pytest.mark.parametrize("how", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_a_training_step(given_model, how):
    model = Net()
    step = training_step(model, torch.optim.AdamW(model.parameters(), **how))
    program = sw.trace(step, (torch.randn(5, 4),), model=model if given_model else None)
    declared = variables(program)
    assert {name for name, variable in declared.items() if variable.persistable} == set(model.state_dict())
    assert (declared["x"].role, declared["x"].dtype, declared["x"].shape) == ("input", "float32", (5, 4))
    assert declared["body.0.weight.grad"].shape == declared["body.0.weight.exp_avg"].shape == (3, 4)
    assert {name for operator in operators(program) for name in operator.reads + operator.writes} <= set(declared)

    phases = [operator.phase for operator in operators(program)]
    assert phases == sorted(phases, key=["forward", "backward", "optimizer"].index) and len(set(phases)) == 3
    lines, first = inspect.getsourcelines(Net.forward)
    for operator, phase in zip(operators(program, "tanh"), ["forward", "backward"], strict=True):
        assert (operator.phase, operator.module, operator.file) == (phase, "", __file__)
        assert operator.line == first + len(lines) - 1
    assert operators(program, "tanh_backward")[0].inputs["grad_output"] == ("tanh.grad",)
    assert operators(program, "batch_norm")[0].attributes == {"training": True, "momentum": 0.1, "eps": 1e-5}
    for name in ("body.0.weight", "body.1.running_mean", "average"):
        assert "x" in origins(program, name)


def test_inputs_carry_their_paths():
    def names(fn, *args, **kwargs):
        return [v.name for v in sw.trace(fn, args, kwargs).blocks[0].variables if v.role == "input"]

    a, b, c = torch.zeros(3).unbind()
    assert names(lambda batch: 0, {"image": a, "meta": [b]}) == ["image", "meta.0"]
    assert names(lambda batch: 0, (a, b)) == ["batch.0", "batch.1"]
    assert names(lambda x, *more, mask: 0, {"a": a}, b, mask=c) == ["x.a", "args.1", "mask"]
    assert names(torch.neg, a) == ["input"]


def test_names_do_not_clash():
    model = nn.Linear(2, 2)
    program = sw.trace(lambda weight, t: model(weight + t), (torch.ones(2, 2), torch.ones(2, 2)), model=model)
    roles = {name: variable.role for name, variable in variables(program).items()}
    assert (roles["weight"], roles["weight_1"], roles["t"], roles["t_1"]) == ("parameter", "input", "input", None)


def test_several_tied_wrapped_and_lazy_models():
    first, second = layers(2), nn.LazyLinear(2)
    first[1][0].weight = first[0][0].weight
    wrapped = torch.compile(first, backend="eager")
    program = sw.trace(lambda x: second(wrapped(x)), (torch.ones(1, 4),), model=[wrapped, second])
    weights = {name for name, variable in variables(program).items() if variable.persistable}
    assert {name.partition(".")[2] for name in weights} == {"0.0.weight", "0.0.bias", "1.0.bias", "weight", "bias"}
    assert operators(program, "addmm")[0].inputs["self"] == (f"{operators(program, 'addmm')[0].module}.bias",)


def test_a_write_through_a_view_reaches_the_base_and_the_views_that_overlap():
    def after_a_write(pick):
        def fn(x, w):
            base = x.clone()
            earlier, picked = base * 1, pick(base)
            base[:, 0].mul_(w)
            return earlier if picked is None else picked.sum()

        return origins_of_result(fn, torch.ones(3, 3), torch.ones(3))

    assert after_a_write(lambda base: base) == after_a_write(lambda base: base[1]) == {"x", "w"}
    assert after_a_write(lambda base: base.detach().view(torch.uint8)) == {"x", "w"}
    assert after_a_write(lambda base: base[:, 1]) == after_a_write(lambda base: None) == {"x"}


slices = st.builds(slice, st.integers(0, 3), st.integers(4, 6), st.integers(1, 3))
indices = st.tuples(slices, slices | st.integers(0, 5))


@given(st.lists(indices, max_size=3), indices)
def test_a_read_depends_on_every_write_that_it_saw(writes, read):
    def fn(base, values):
        seen, views = base[read], [base[index] for index in writes]
        for view, value in zip(views, values, strict=True):
            view.add_(value)
        return seen.sum()

    found = origins_of_result(fn, torch.zeros(6, 6), [torch.ones(()) for _ in writes])
    cells = np.arange(36).reshape(6, 6)
    overlapping = {f"values.{i}" for i, index in enumerate(writes) if np.intersect1d(cells[index], cells[read]).size}
    assert found >= overlapping | {"base"}
    assert overlapping or found == {"base"}


@pytest.mark.parametrize(
    "write",
    [
        lambda x, w: torch.add(w, 1, out=x),
        lambda x, w: torch._foreach_add_([x], [w]),
        lambda x, w: x.data.copy_(w),
        lambda x, w: x.__setitem__([0], w[:1]),
        lambda x, w: setattr(x, "data", w * 2),
        lambda x, w: x.set_(w),
    ],
)
def test_every_way_to_write_is_seen(write):
    assert "w" in origins_of_result(lambda x, w: (write(x, w), x * 2)[1], torch.ones(2), torch.ones(2))


def test_an_intermediate_result_is_written_once():
    program = sw.trace(lambda x: (x * 2).relu_().unsqueeze_(0).t_(), (torch.ones(3),))
    shapes = [variables(program)[operator.writes[0]].shape for operator in operators(program)]
    assert shapes == [(3,), (3,), (1, 3), (3, 1)]


def test_tensors_that_reuse_an_address_stay_apart():
    def fn(x, w):
        for _ in range(50):
            (w * 2).add_(1)
        return x * torch.from_numpy(np.ones(2))

    assert origins_of_result(fn, torch.ones(2), torch.ones(2)) == {"x", "tensor"}


def test_accumulated_gradients_keep_their_flow():
    model = nn.Linear(2, 1)

    def step(first, second):
        model(first).sum().backward()
        model(second).sum().backward()

    for _ in range(2):  # the second trace starts with stored gradients
        program = sw.trace(step, (torch.ones(1, 2), torch.ones(1, 2)))
        assert {"first", "second"} <= origins(program, "weight.grad")


def test_an_update_by_hand_is_in_the_optimizer_phase():
    model = nn.Linear(2, 1, bias=False)

    def step(x):
        model(x).sum().backward()
        with torch.no_grad():
            model.weight -= 0.1 * model.weight.grad

    program = sw.trace(step, (torch.ones(1, 2),))
    assert [(op.phase, op.writes) for op in operators(program)[-2:]] == [
        ("optimizer", ["mul"]),
        ("optimizer", ["weight"]),
    ]
    assert ".grad" not in program.listing()


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, x: checkpoint(model, x, use_reentrant=False).sum(),
        lambda model, x: checkpoint(model, x, use_reentrant=True).sum(),
        lambda model, x: torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].norm(),
        lambda model, x: torch.autocast("cpu")(model)(x).float().sum(),
        lambda model, x: torch.sparse.mm(torch.eye(2).to_sparse(), model(x)).sum(),
        lambda model, x: torch.vmap(model)(x).sum(),
        lambda model, x: torch.fft.fft(model(x)).conj().abs().sum(),
    ],
)
def test_unusual_steps(loss):
    model = layers(1)
    program = sw.trace(lambda x: loss(model, x).backward(), (torch.ones(2, 4, requires_grad=True),))
    assert "x" in origins(program, "0.0.weight.grad")
    assert variables(program)["x.grad"].role == "gradient"
    assert sw.Program.from_json(program.to_json()) == program


def test_a_tensor_given_as_its_own_gradient():
    program = sw.trace(lambda x: (y := x * 2).backward(y), (torch.ones(2, requires_grad=True),))
    assert origins(program, "x.grad") == {"x"}


def test_the_users_hooks_still_follow_in_place_writes():
    def fn(x):
        y = x * 1
        y.mul_(3).register_hook(seen.append)
        y.sum().backward()

    seen = []
    sw.trace(fn, (torch.ones((), requires_grad=True),))
    assert seen == [1]


def test_no_tensor_is_kept_during_or_after_a_trace():
    def fn(x):
        temporary = weakref.ref(x * 2)
        assert temporary() is None

    x = torch.ones(2)
    program, reference = sw.trace(fn, (x,)), weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None and len(operators(program)) == 1


def test_an_error_passes_through_and_leaves_no_hook():
    model, hooks = nn.Linear(2, 2), len(optimizers._global_optimizer_post_hooks)
    with pytest.raises(ZeroDivisionError):
        sw.trace(lambda: (model(torch.ones(2)), 1 / 0))
    assert not model.weight._backward_hooks and not model.weight._post_accumulate_grad_hooks
    assert len(optimizers._global_optimizer_post_hooks) == hooks


def test_inference_mode_and_the_meta_device():
    with torch.inference_mode(), torch.device("meta"):
        program = sw.trace(layers(1), (torch.ones(2, 4),))
    assert origins(program, *program.blocks[0].results) == {"input", "0.0.weight", "0.0.bias"}


def test_mistaken_arguments():
    with pytest.raises(
        TypeError, match=r"args must be a tuple of arguments, found a Tensor; for one, write \(value,\)"
    ):
        sw.trace(torch.neg, torch.ones(2))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        sw.trace(torch.neg, (torch.ones(2),), model="net")


def test_a_call_that_raised_is_the_last_operator_and_has_no_outputs():
    model, x = layers(1), torch.ones(2, 4)
    recorder = Recorder(model, (x,), {}, model)
    with pytest.raises(RuntimeError, match="shapes"), OperatorMode([recorder], model):
        model(x) @ x
    record = recorder.program()
    last = record.blocks[0].operators[-1]
    assert (last.type, last.reads, last.writes) == ("aten.mm.default", ["tanh", "input"], [])
    assert "  aten.mm.default(self=tanh, mat2=input)" in sw.Program(record.blocks).listing()
