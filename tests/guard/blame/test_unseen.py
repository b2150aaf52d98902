"""Kernels that no mode sees: one that passes a NaN on is no origin, and one that makes it is named."""

import linecache
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import checkpoint

import sapwood as sw
from tests.guard.blame.front_ends import BAD_ROW, FRONT_ENDS, finding_on, normalised
from tests.guard.blame.kernels import (
    InNumpy,
    InPlace,
    Loss,
    Partly,
    Product,
    Root,
    filling,
    launch,
    memory,
    shares,
    twice,
)
from tests.guard.cases import dirty_memory
from tests.guard.steps import batch, fault


def doubled(h, allocate=torch.empty_like):
    return filling(twice, allocate=allocate).apply(h)


def finding_of(loss_of, front_end="decorator", x=None, **options):
    """The finding of one step on a batch with a row of zeros."""
    x = batch(BAD_ROW)["x"] if x is None else x
    return finding_on(x, loss_of, front_end, **{"core_dir": None} | options)


def line_of(finding):
    return linecache.getline(finding.file, finding.line)


def dirty_like(x):
    with dirty_memory():
        return torch.empty_like(x)


PASSING = {
    "fills empty": doubled,
    "fills dirty memory": lambda h: doubled(h, dirty_like),
    "fills zeros": lambda h: doubled(h, torch.zeros_like),
    "in place": lambda h: InPlace.apply(h.clone(), twice),
    "over what it saved": lambda h: Product.apply(h + 0, torch.ones_like(h).requires_grad_() + 1),
    "in numpy": lambda h: InNumpy.apply(h),
    "half by an operator": lambda h: Partly.apply(h),
    "three in a row": lambda h: doubled(InPlace.apply(doubled(h), twice)),
    "checkpointed": lambda h: checkpoint(lambda h: Product.apply(doubled(h), h + 1), h, use_reentrant=False),
}


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("name", PASSING)
class TestAFunctionThatPassesItOn:
    def test_in_the_forward_pass(self, name, front_end):
        finding = finding_of(lambda h: PASSING[name](normalised(h)).mean(), front_end)
        assert (finding.phase, finding.op) == ("forward", "div") and "0/0" in finding.because
        assert front_end == "every_op" or finding.rows == [BAD_ROW]

    def test_in_the_backward_pass(self, name, front_end):
        finding = finding_of(lambda h: PASSING[name](h).square().sum(1).sqrt().mean(), front_end)
        assert (finding.phase, finding.op) == ("backward", "sqrt")

    def test_from_a_fault_in_the_loss(self, name, front_end):
        finding = finding_of(lambda h: normalised(PASSING[name](h)).mean(), front_end)
        assert (finding.phase, finding.op) == ("forward", "div")


def test_a_function_is_seen_through_an_apply_that_was_kept_under_another_name():
    root = Root.apply
    assert finding_of(lambda h: root(h).mean()).origin == "backward of root"


def test_a_bad_input_is_followed_through_a_function():
    x = batch()["x"]
    x[5, 1] = torch.nan
    finding = finding_of(lambda h: doubled(h).mean(), x=x)
    assert (finding.phase, finding.rows) == ("input", [5])


def test_a_nan_that_a_function_has_saved_is_followed_into_its_backward():
    def loss_of(h):
        product = Product.apply(h + 0, normalised(h.detach()))
        return torch.where(product.isfinite(), product, 0).sum()

    assert finding_of(loss_of).op == "div"


def test_a_bad_weight_that_only_a_kernel_reads_is_named():
    model = nn.Linear(4, 4)
    guard = sw.Guard(model, torch.optim.SGD(model.parameters()), core_dir=None)
    step = guard(lambda x: (x @ model.weight * launch(twice, torch.empty(4), model.bias)).sum().backward())
    step(batch()["x"])
    model.bias.data[1] = torch.nan
    assert fault(step, batch()["x"]).leaf == "bias"


def test_a_loss_that_leaves_its_gradient_in_its_input_passes_it_on():
    assert finding_of(lambda h: Loss.apply(normalised(h), lambda x: x.sum(1), twice)).op == "div"


MAKING = {
    "fills empty": ("forward", "fused", lambda h: filling(shares).apply(h).mean()),
    "fills dirty memory": ("forward", "fused", lambda h: filling(shares, allocate=dirty_like).apply(h).mean()),
    "fills zeros": ("forward", "fused", lambda h: filling(shares, allocate=torch.zeros_like).apply(h).mean()),
    "in place, after another": ("forward", "inplace", lambda h: InPlace.apply(doubled(h), shares).mean()),
    "before another": ("forward", "inplace", lambda h: doubled(InPlace.apply(h + 0, shares)).mean()),
    "in its losses": ("forward", "loss", lambda h: Loss.apply(h + 0, lambda x: shares(x).sum(1), twice)),
    "in its gradient": ("forward", "loss", lambda h: Loss.apply(h + 0, lambda x: x.sum(1), shares)),
    "in its backward": ("backward", "root", lambda h: Root.apply(doubled(h)).mean()),
}


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("name", MAKING)
def test_a_function_that_makes_it_is_named(name, front_end):
    phase, op, loss_of = MAKING[name]
    finding = finding_of(lambda h: loss_of(h).square() + h.sum(), front_end)
    assert (finding.phase, finding.op, finding.file) == (phase, op, __file__) and name in line_of(finding)
    assert "it was given finite tensors" in finding.because and f"at [{BAD_ROW}" in finding.because
    assert "fill" not in finding.fix and "zeros" not in finding.fix
    assert front_end == "every_op" or finding.rows == [BAD_ROW]


def test_the_core_of_a_function_fails_again_and_has_no_operator_to_run():
    model = nn.Linear(4, 4, bias=False)
    guard = sw.Guard(model, optimizer := torch.optim.SGD(model.parameters()), on_fault="skip")

    def step(x):
        Root.apply(model(x)).sum().backward()
        optimizer.step()

    guard(step)(batch(BAD_ROW)["x"])
    core = sw.Core.load(guard.findings[0].core_path)
    assert guard.replay(core, step).origin == "backward of root" and not core.finding.notes
    with pytest.raises(ValueError, match="replay the whole step"):
        core.rerun_op()


def test_a_mask_in_its_input_does_not_hide_what_a_function_writes_over_it():
    def loss_of(h):
        logits = h.masked_fill(torch.tensor([False, False, False, True]), -torch.inf)
        return Loss.apply(logits, lambda x: x[:, 0], lambda x: shares(np.where(np.isinf(x), 0, x)))

    finding = finding_of(loss_of)
    assert finding.op == "loss" and "except for the mask from" in finding.because


def harmless(h):
    """Has a NaN in its last column, which the kernels below do not read."""
    return torch.cat([h[:, :3], (h[:, 3:].detach() - 100).log()], 1)


def of_three_columns(formula):
    return filling(lambda x: np.pad(formula(x[:, :3]), ((0, 0), (0, 1))))


def test_a_function_is_named_though_it_was_also_given_a_nan_that_it_ignores():
    assert finding_of(lambda h: of_three_columns(shares).apply(harmless(h)).square().mean()).op == "fused"


def test_of_two_faults_in_its_input_the_one_that_a_function_passes_on_is_named():
    def loss_of(h):
        ignored = harmless(h)[:, 3:]
        return (
            of_three_columns(twice)
            .apply(torch.cat([normalised(h.detach())[:, :3] + h[:, :3], ignored], 1))
            .square()
            .sum()
        )

    assert finding_of(loss_of).op == "div"


def test_an_operator_inside_a_function_is_still_named():
    class Mixed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return launch(twice, torch.empty_like(x), normalised(x))

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    assert finding_of(lambda h: Mixed.apply(h).square().mean()).op == "div"


def test_an_error_over_a_functions_nan_is_traced_to_it():
    def loss_of(h):
        return torch.distributions.Normal(filling(shares).apply(h), 1.0).log_prob(h).mean()

    assert finding_of(loss_of).op == "fused"


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("allocate", [torch.empty_like, dirty_like, torch.zeros_like])
class TestAKernelOutsideAnyFunction:
    def test_that_passes_it_on(self, allocate, front_end):
        class Model(nn.Module):
            def forward(self, h):
                out = allocate(h)
                launch(twice, out, normalised(h.detach()))
                return (h * out).mean()

        assert finding_of(Model(), front_end).op == "div"

    def test_that_makes_it(self, allocate, front_end):
        class Model(nn.Module):
            def forward(self, h):
                (h.detach() - 100).log()  # a NaN that is gone before the kernel runs
                return (h * launch(shares, allocate(h), h)).mean()

        finding = finding_of(Model(), front_end)
        assert finding.op == "kernel"
        assert ("empty_like" if allocate is dirty_like else "allocate(h)") in line_of(finding)
        assert f"wrote NaN at [{BAD_ROW}, 0]" in finding.because and "before mul read it" in finding.because
        assert "fill" not in finding.fix


def test_a_kernel_outside_any_function_is_named_though_another_nan_is_in_memory():
    def loss_of(h):
        unread = harmless(h)
        return (h * launch(shares, torch.empty_like(h), h)).mean() + unread[:, 0].sum()

    assert finding_of(loss_of).op == "kernel"


@pytest.mark.parametrize("through", [lambda x: x, doubled, Partly.apply], ids=["alone", "doubled", "copied"])
def test_memory_that_was_never_written_is_still_found(through):
    def loss_of(h):
        slots = dirty_like(h)
        slots[:6] = h[:6]
        return through(slots).square().mean()

    finding = finding_of(loss_of)
    assert finding.op == "empty_like" and "never written" in finding.because and "torch.zeros" in finding.fix


def test_a_kernel_that_leaves_rows_unwritten_is_told_to_fill_them():
    class Short(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = dirty_like(x)
            memory(out)[:6] = memory(x)[:6]
            return out

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    finding = finding_of(lambda h: Short.apply(h).square().mean())
    assert finding.op == "short" and "never written" in finding.because and "fill every element" in finding.fix


def test_a_replay_leaves_the_functions_as_they_were():
    class Derived(Root):
        pass

    classes = Root, Derived, BackwardCFunction
    before = [dict(vars(each)) for each in classes]
    finding = finding_of(lambda h: Derived.apply(Root.apply(h + 1) * 0).mean())
    assert finding.origin == "backward of derived"
    assert [dict(vars(each)) for each in classes] == before


def test_another_threads_functions_are_left_out():
    results = []

    def loss_of(h):
        out = Root.apply(h + 1)
        thread = threading.Thread(target=lambda: results.append(Root.apply(torch.tensor([4.0, torch.nan]))[0].item()))
        thread.start()
        thread.join()
        return (out * normalised(h)).mean()

    assert finding_of(loss_of).op == "div" and set(results) == {2.0}
