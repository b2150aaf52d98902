"""Small training programs, and what is asked of the check on each.

A program trains and returns its model. One with a bug takes `bug`, and is healthy when that is false. A comment
`# <- here` marks the line that must be named.
"""

import contextlib
import functools
import inspect
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import sapwood as sw
from sapwood.checks import session
from sapwood.checks.listener import Enough
from sapwood.checks.meeting import Meeting

N, T, D, H, C, V, STEPS = 6, 9, 7, 12, 3, 19, 8


def mlp(out=C, into=D, *middle):
    return nn.Sequential(nn.Linear(into, H), nn.Tanh(), *middle, nn.Linear(H, out))


class Net(nn.Module):
    """A model of the given parts, whose forward is `function(self, ...)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def batches(*shape, steps=STEPS):
    return [(torch.randn(N, *(shape or (D,))), torch.randint(C, (N,))) for _ in range(steps)]


def texts(length=T):
    return [(torch.randint(V, (N, length + 1)), None) for _ in range(STEPS)]


def train(model, loss=None, data=None, optimizer=None, after=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-2)
    for x, y in batches() if data is None else data:
        optimizer.zero_grad()
        (loss(x, y) if loss else F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        if after:
            after()
    return model


def next_token(model, length=T):
    return train(model, lambda x, _: F.cross_entropy(model(x[:, :-1]).flatten(0, 1), x[:, 1:].flatten()), texts(length))


def checked(program, *args, **options):
    """The report on a program, which must train and draw exactly as it does without the check."""
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        plain, state = program(*args), torch.get_rng_state()
        torch.manual_seed(0)
        with sw.check(**options) as report:
            model = program(*args)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert "the check failed" not in str(report.not_checked), report.not_checked
    return report


def bug(kind, name=None, says=""):
    """Makes a test of a program with a bug."""

    def make(program):
        @functools.wraps(program, updated=())
        def test():
            problems = checked(program, True).problems
            assert [problem.kind for problem in problems] == [kind], problems
            source, first = inspect.getsourcelines(program)
            for line in [first + offset for offset, text in enumerate(source) if "# <- here" in text]:
                assert (problems[0].file, problems[0].line) == (inspect.getfile(program), line)
            assert name in (None, problems[0].name) and says in problems[0].message + problems[0].fix
            assert not (problems := checked(program, False).problems), problems

        del test.__wrapped__
        return test

    return make


def healthy(program):
    """Makes a test of a program that must raise no alarm."""

    def test():
        report = checked(program)
        assert report.problems == [] and report.updates >= 3, report.problems

    return test


def table(size=24, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(size, D, generator=generator), torch.randint(C, (size,), generator=generator))


def epochs(loader, count=3, model=None, optimizer=None, before=None, after_batch=None, after=None):
    """Train for some passes over a loader. `before` takes the epoch's number, and `after` the model."""
    model = model or mlp()
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(count):
        if before:
            before(epoch)
        train(model, data=loader, optimizer=optimizer, after=after_batch)
        if after:
            after(model)
    return model


def validate(model, loader):
    model.eval()
    with torch.no_grad():
        for x, y in loader:
            F.cross_entropy(model(x), y).item()
    model.train()


def cut_short(program, steps):
    """The report on a program that is stopped as the command stops it."""
    with session.checking(None, (), Meeting("test"), steps) as report, contextlib.suppress(Enough):
        program()
    return report
