import copy
import pickle
import random
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sapwood as sw
from sapwood.checks.forward import losses
from sapwood.checks.session import KINDS
from tests.checks.programs import C, D, H, Net, batches, checked, healthy, mlp, train
from tests.ranks import on_ranks


def two_bugs():
    model = nn.Sequential(*mlp(), nn.Softmax(1))
    return train(model, optimizer=torch.optim.SGD(model[2].parameters(), 0.1))


def test_the_report_is_printed_with_the_line_and_what_was_not_checked(capsys):
    report = checked(two_bugs)
    text = capsys.readouterr().err
    assert text == f"{report}\n" and text.startswith("sapwood check: 2 problems in 8 updates.")
    assert "optimizer-params: 0.weight" in text and "optimizer.step()" in text and "bad-clipping: the run" in text
    assert sorted([*report.checked, *report.not_checked]) == sorted(KINDS)


@pytest.mark.parametrize(
    ("ignore", "left"),
    [("loss-input", ["0.weight"]), (["0"], ["3"]), (["*.weight", "3"], ["0.bias"]), (["0.w"], ["0.weight", "3"])],
)
def test_kinds_and_names_can_be_ignored(ignore, left):
    assert [problem.name for problem in checked(two_bugs, ignore=ignore).problems] == left


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"ignore": ["loss-inputs"]}, ValueError, "'loss-inputs', which is no kind of problem; choose from no-update"),
        ({"ignore": [nn.ReLU()]}, TypeError, "not a ReLU"),
        ({"model": "net"}, TypeError, "not a str"),
    ],
)
def test_bad_options_are_refused(options, error, says):
    with pytest.raises(error, match=says), sw.check(**options):
        pass


def test_names_come_from_the_model_or_else_from_the_variables():
    body, head = mlp(D), nn.Linear(D, C)
    for model, name in ((nn.ModuleDict({"body": body, "top": head}), "top.weight"), (None, "head.weight")):
        with sw.check(model) as report:
            train(body, lambda x, y: F.cross_entropy(head(body(x)), y))
        assert [problem.name for problem in report.problems] == [name]


def test_a_block_without_training_claims_nothing_and_fails():
    with sw.check() as report:
        mlp()(torch.ones(D))
    assert "no weights were updated" in str(report) and set(report.checked) <= {"no-update", "train-mode-in-eval"}
    assert [problem.kind for problem in report.problems] == ["no-update"]


@pytest.mark.parametrize("method", ["after", "problems"])
def test_a_check_that_fails_is_not_made_and_the_rest_go_on(method, monkeypatch):
    monkeypatch.setattr(losses.LossInput, method, lambda *_: 1 / 0)
    with sw.check() as report:
        two_bugs()
    assert report.not_checked["loss-input"] == "the check failed with ZeroDivisionError: division by zero"
    assert [problem.kind for problem in report.problems] == ["optimizer-params"]


def test_all_is_undone_after_an_error_and_the_report_is_filled():
    def state():
        hooks = nn.modules.module._global_forward_hooks | nn.modules.module._global_forward_pre_hooks
        return dict(vars(torch.autograd)), nn.Module.zero_grad, torch.optim.Optimizer.zero_grad, bool(hooks)

    two_bugs()
    before = state()
    with pytest.raises(RuntimeError, match="shapes"), sw.check() as report:
        model = two_bugs()
        inside = pickle.dumps(copy.deepcopy(model).state_dict()), len(pickle.dumps(model[1]))
        model(torch.ones(1))
    assert state() == before and len(report.problems) == 2 and inside[1] == len(pickle.dumps(model[1]))
    assert not any("global hooks" in str(entry) for entry in warnings.filters)


def test_calling_a_model_again_leaves_no_trace():
    def forward(m, x):
        m.calls += 1
        m.seen.append(len(x))
        m.count.add_(1)
        total.add_(1)
        m.last = x = m.body(x) + torch.randn(C, generator=m.own) + m.numpy.normal() + random.random()
        return x

    def facts(block):
        torch.manual_seed(0), random.seed(0), total.zero_()
        parts = {"own": torch.Generator().manual_seed(1), "numpy": np.random.default_rng(1), "count": torch.zeros(())}
        model = Net(forward, body=mlp(C, D, nn.BatchNorm1d(H)), calls=0, seen=[], **parts)
        model.body[0].eval()
        with block as report:
            train(model)
        draws = torch.rand(1, generator=model.own).item(), model.numpy.normal(), random.random()
        tensors = model.count, total, model.last, model.body[0].weight.grad, *model.state_dict().values()
        modes = [module.training for module in model.modules()]
        return report, (model.calls, model.seen, draws, modes, [tensor.tolist() for tensor in tensors])

    total = torch.zeros(())
    report, with_check = facts(sw.check())
    assert with_check == facts(warnings.catch_warnings())[1]
    assert "batch-mixing" in report.checked and report.problems == []


def test_a_model_that_takes_an_object_is_not_called_again():
    def program():
        model = Net(lambda m, x, lock: m.body(x), body=mlp())
        return train(model, lambda x, y: F.cross_entropy(model(x, threading.Lock()), y))

    assert "it takes a lock" in checked(program).not_checked["batch-mixing"]


@healthy
def test_a_compiled_model():
    return train(torch.compile(mlp(), backend="eager"))


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_and_a_traced_model():
    def program():
        return train(nn.Sequential(torch.jit.trace(mlp(D), torch.ones(2, D)), torch.jit.script(mlp())))

    program()  # TorchScript rounds otherwise until it has warmed up
    assert checked(program).problems == []


LAYERS = {
    "lstm": lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(8, 8, 2, batch_first=True, dropout=0.1)),
    "gru": lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(8, 8, batch_first=True)),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 64, batch_first=True),
    "convolution": lambda: nn.Sequential(nn.Conv1d(40, 40, 3), nn.BatchNorm1d(40), nn.InstanceNorm1d(40), nn.PReLU()),
    "norms": lambda: nn.Sequential(nn.GroupNorm(4, 40), nn.RMSNorm(8), nn.Dropout1d(0.1)),
    "strided": lambda: Net(lambda m, x: m.linear(x.mT), linear=nn.Linear(40, 64)),
    "products": lambda: Net(lambda m, x: x.cumprod(2) + x.prod(2, True) + x.amax(2, True) + x @ x.mT @ x),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_layers_give_the_same_bits(layer, autocast):
    def program():
        model = nn.Sequential(nn.Linear(D, 8), LAYERS[layer]())
        loss = torch.autocast("cpu", torch.bfloat16, autocast)(lambda x, _: model(x).float().sin().mean())
        return train(model, loss, batches(40, D, steps=3))

    assert checked(program).problems == []


@pytest.mark.parametrize("is_returned", [False, True])
@pytest.mark.parametrize("product", [torch.prod, torch.cumprod])
def test_a_product_keeps_the_formula_of_its_gradient(product, is_returned):
    def gradient():
        total = product(x := torch.linspace(0.5, 1.5, 400).view(50, 8).requires_grad_(), 1).sum()
        return torch.autograd.grad(total, x)[0] if is_returned else total.backward() or x.grad

    with sw.check():
        under_check = gradient()
    assert torch.equal(under_check, gradient())


@healthy
def test_lazy_and_parametrized_layers():
    model = nn.Sequential(nn.LazyLinear(H), nn.LazyBatchNorm1d(), nn.utils.parametrizations.spectral_norm(mlp(C, H)[0]))
    model(torch.randn(2, D))
    return train(model)


@healthy
def test_a_gradient_penalty_and_function_transforms():
    def loss(x, y):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().mean() + torch.vmap(torch.func.jacrev(model))(x).square().mean()

    return train(model := mlp(), loss)


@healthy
def test_under_a_guard():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())

    @sw.Guard(model, optimizer, core_dir=None)
    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    for x, y in batches():
        step(x, y)
    return model


def on_a_rank(rank):
    from torch.distributed.fsdp import fully_shard

    def program(wrap, bug):
        model = wrap(inner := nn.Sequential(*mlp(), *[nn.Softmax(1)] * bug))
        optimizer = torch.optim.AdamW(model.parameters())
        for index, (x, y) in enumerate(batches()):
            F.cross_entropy(model(x + rank), y).backward()
            if index % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        return inner

    wraps = fully_shard, lambda model: nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return [checked(program, wrap, bug) for wrap in wraps for bug in (False, True)]


def test_on_two_ranks():
    for reports in on_ranks(on_a_rank):
        assert [[(p.kind, p.name) for p in report.problems] for report in reports] == [[], [("loss-input", "3")]] * 2
        assert "several ranks" in reports[0].not_checked["batch-mixing"] and "batch-mixing" in reports[2].checked
