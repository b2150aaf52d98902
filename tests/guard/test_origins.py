"""Origins behind transforms, in weights that the step writes, and in other threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import func, nn

import sapwood as sw
from tests.guard.steps import ORIGIN, Model, assert_same, batch, fault, origin, state_of, training

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


def length(x):
    return x.square().sum().sqrt()


TRANSFORMS = {
    "grad": lambda h: func.grad(lambda h: h.square().sum(1).sqrt().sum())(h),
    "vmap": lambda h: func.vmap(lambda x: x / x.norm())(h),
    "vmap of grad": lambda h: func.vmap(func.grad(length))(h),
    "jacrev": lambda h: func.vmap(func.jacrev(length))(h),
    "jacfwd": lambda h: func.vmap(func.jacfwd(length))(h),
    "hessian": lambda h: func.vmap(func.hessian(length))(h),
    "jvp": lambda h: func.jvp(func.vmap(length), (h,), (h + 1,))[1],
    "vjp": lambda h: func.vjp(func.vmap(length), h)[1](h[:, 0] + 1)[0],
    "functional jacobian": lambda h: torch.autograd.functional.jacobian(func.vmap(length), h, True, vectorize=True),
    "random": lambda h: func.vmap(lambda x: x / (x * torch.rand(4)).sum(), randomness="different")(h),
}


@pytest.mark.parametrize("every_op", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_fault_inside_a_transform(name, every_op):
    model = nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    @sw.Guard(model, optimizer, every_op=every_op)
    def step(x):
        TRANSFORMS[name](model(x)).square().sum().backward()
        optimizer.step()

    step(batch()["x"])
    finding = fault(step, batch(3)["x"])
    assert (
        finding.op == ("div" if name in ("vmap", "random", "jacfwd", "hessian", "jvp") else "sqrt")
        and finding.file == __file__
    ), finding
    assert finding.rows == (None if every_op else [3]) and not finding.notes and model.weight.isfinite().all()


def test_gradients_of_each_sample_that_are_assigned_by_hand():
    model = nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @sw.Guard(model, optimizer)
    def step(x):
        each = func.grad(lambda weights, row: length(func.functional_call(model, weights, row)))
        model.weight.grad = func.vmap(each, (None, 0))({"weight": model.weight.detach()}, x)["weight"].mean(0)
        optimizer.step()

    step(batch()["x"])
    finding = fault(step, batch(3)["x"])
    assert (finding.op, finding.rows, finding.weights) == ("sqrt", [3], "intact")


WRITES = {
    "copy": lambda book, new: book.codes.data.copy_(new),
    "rebind data": lambda book, new: setattr(book.codes, "data", new),
    "new parameter": lambda book, new: setattr(book, "codes", nn.Parameter(new, book.codes.requires_grad)),
    "rows": lambda book, new: book.codes.data.__setitem__(slice(None), new),
    "lerp": lambda book, new: book.codes.data.lerp_(new, 0.1),
}


@pytest.mark.parametrize("steps", [0, 5])
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("write", WRITES.values(), ids=list(WRITES))
def test_a_forward_pass_that_writes_nan_into_a_codebook(write, is_trained, steps):
    class Book(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.codes = nn.Linear(4, 4), nn.Parameter(torch.eye(4), is_trained)

        def forward(self, x, members):
            h = self.encoder(x)
            write(self, members.T @ h.detach() / members.sum(0)[:, None])
            return (h - members @ self.codes).square().mean()

    model = Book()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = sw.Guard(model, optimizer)(lambda *b: (model.zero_grad(), model(*b).backward(), optimizer.step()))
    for _ in range(steps):
        step(batch()["x"], torch.eye(4).repeat(2, 1))
    before = state_of(model)
    finding = fault(step, batch()["x"], torch.eye(4)[[0, 1] * 4])
    assert (finding.op, finding.module, finding.weights) == ("div", "", "intact"), finding
    assert_same(state_of(model), before)
    assert "what the step itself had written to the damaged weights was undone" in str(finding)


UPDATES = {
    "in place": lambda p: p.data.add_(p.grad, alpha=-0.1),
    "rebound": lambda p: setattr(p, "data", p.data - 0.1 * p.grad),
    "normalised": lambda p: p.data.sub_(p.grad / p.grad.norm()),
    "with decay": lambda p: p.data.mul_(0.9).sub_(p.grad.sign()),
}


@pytest.mark.parametrize("steps", [0, 40])
@pytest.mark.parametrize("update", UPDATES.values(), ids=list(UPDATES))
def test_an_update_by_hand_keeps_its_weights(update, steps):
    model = Model()

    @sw.Guard(model, on_spike=None)
    def step(values):
        model.zero_grad()
        model(values).backward()
        for parameter in model.parameters():
            update(parameter)

    for _ in range(steps):
        step(batch())
    before = state_of(model)
    finding = fault(step, batch(3))
    assert origin(finding) == ORIGIN and (finding.rows, finding.weights) == ([3], "intact")
    assert_same(state_of(model), before)


@pytest.mark.parametrize("steps", [0, 40])
def test_an_update_by_hand_from_autograd_grad(steps):
    model = Model()

    @sw.Guard(model, on_spike=None)
    def step(values):
        gradients = torch.autograd.grad(model(values), list(model.parameters()))
        with torch.no_grad():
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter -= 0.01 * gradient

    for _ in range(steps):
        step(batch())
    finding = fault(step, batch(3))
    assert origin(finding) == ORIGIN and finding.weights == "intact" and model.encoder.weight.isfinite().all()


def test_a_fault_in_an_optimizer_that_accelerate_wraps_is_at_the_users_line():
    from accelerate import Accelerator

    model, optimizer, _ = training(weight_decay=1e45)
    model, optimizer = Accelerator(cpu=True).prepare(model, optimizer)
    finding = fault(
        sw.Guard(model, optimizer, snapshot=True)(lambda b: (model(b).backward(), optimizer.step())), batch()
    )
    assert (finding.phase, finding.op, finding.file) == ("optimizer", "mul", __file__)


@pytest.mark.parametrize(
    "loss", [lambda h: h.square().sum(1).log().mean() ** 2, lambda h: h.square().sum(1).sqrt().sum()]
)
@pytest.mark.parametrize("through_module", [False, True])
def test_a_forward_pass_in_other_threads_gets_no_origin(loss, through_module):
    model = nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @sw.Guard(model, optimizer)
    def step(x):
        with ThreadPoolExecutor(2) as pool:
            parts = pool.map(lambda part: loss(model(part) if through_module else part @ model.weight), x.chunk(2))
        (sum(parts).tanh() * 2).backward()
        optimizer.step()

    finding = fault(step, batch(3)["x"])
    assert (finding.phase, finding.op, finding.line) == (None, None, None) and "thread" in finding.origin, finding


def test_an_overflow_inside_a_derivative_is_not_told_as_the_operators_input():
    weight = nn.ParameterList([torch.ones(2)])
    guard = sw.Guard(weight, on_fault="skip", core_dir=None)
    guard(lambda x: torch.atan2(weight[0] * x, x).sum().backward())(torch.tensor([1e-22, 9]))
    assert "the derivative took reciprocal(" in guard.findings[0].because


def test_a_learning_rate_of_nan_has_not_risen():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = sw.Guard(model, optimizer, on_fault="skip", snapshot=True, core_dir=None)
    for rate in 0.1, 0.1, 0.1, float("nan"):
        optimizer.param_groups[0]["lr"] = rate
        guard(lambda: (model(torch.ones(2)).backward(), optimizer.step()))()
    assert "the learning rate went from 0.1 to NaN at step 3" in guard.findings[0].history
