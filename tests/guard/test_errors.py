"""Steps that raise: what is replayed, what is undone, and what is skipped."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sapwood as sw
from tests.guard.steps import assert_same, batch, state_of, training

NAN = float("nan")


def guarded(loss, **options):
    """A step through BatchNorm into `loss(h, batch)`, and a list with an entry for each run of it."""
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer, runs = torch.optim.SGD(model.parameters(), 0.1), []
    guard = sw.Guard(model, optimizer, **options)

    @guard
    def step(batch):
        runs.append(None)
        optimizer.zero_grad()
        value = loss(model(batch["x"]), batch)
        value.backward()
        optimizer.step()
        return value

    return model, guard, step, runs


def poisoned():
    values = batch()
    values["x"][2, 1] = NAN
    return values


def through_normal(h, _):
    return torch.distributions.Normal(h, 1).log_prob(h * 0).sum()


def exits(h, _):
    return h.sum() if h.isfinite().all() else sys.exit(3)


def raising(error):
    def loss(h, _):
        raise error

    return loss


def test_a_nan_that_raises_is_undone_and_the_exception_goes_on():
    model, guard, step, _ = guarded(through_normal)
    step(batch())
    before = state_of(model)
    with pytest.raises(ValueError, match="Expected parameter loc") as caught:
        step(poisoned())
    (finding,) = guard.findings
    assert (finding.phase, finding.leaf, finding.rows, finding.error) == ("input", "x", [2], "ValueError")
    assert caught.value.__notes__ == [f"\nSapwood: {finding}"] and sw.Core.load(finding.core_path).finding == finding
    assert_same(state_of(model), before)
    assert caught.traceback[-1].locals["value"].isnan().any()  # a debugger still finds the variables


def test_it_is_skipped_like_any_fault_until_there_are_too_many():
    model, guard, step, _ = guarded(through_normal, on_fault="skip", max_skips=1)
    assert step(poisoned()) is None and step(batch()).isfinite() and step(poisoned()) is None
    with pytest.raises(ValueError, match="max_skips is 1"):
        step(poisoned())
    assert len(guard.findings) == 3 and model[1].running_mean.isfinite().all()


def test_an_exit_is_explained_and_never_skipped(caplog):
    _, guard, step, _ = guarded(exits, on_fault="skip")
    with pytest.raises(SystemExit) as caught:
        step(poisoned())
    assert caught.value.code == 3 and str(guard.findings[0]) in caplog.text


@pytest.mark.parametrize("on_fault", ["raise", "skip", "drop"])
def test_a_refused_value_is_always_raised_and_nothing_is_undone(on_fault):
    def run(**options):
        torch.manual_seed(0)
        model, guard, step, _ = guarded(lambda h, b: F.cross_entropy(F.dropout(h), b["t"]), **options)
        step = step if options else step.__wrapped__
        step(batch() | {"t": torch.arange(8) % 4})
        with pytest.raises(IndexError):
            step(batch() | {"t": torch.arange(8) % 5})
        return guard.findings, [state_of(model), [p.grad for p in model.parameters()], torch.rand(1)]

    (finding,), state = run(on_fault=on_fault)
    assert finding.because == "label 4 at [4]; there are 4 classes" and finding.samples == ("row 4 of 8",)
    assert_same(state, run()[1])


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("out of memory"), MemoryError(), StopIteration(), KeyboardInterrupt()], ids=repr
)
def test_control_flow_is_never_replayed_even_beside_a_nan(error):
    _, guard, step, runs = guarded(raising(error), on_fault="skip", dump_errors=True)
    with pytest.raises(type(error)) as caught:
        step(poisoned())
    assert len(runs) == 1 and not guard.findings and not hasattr(caught.value, "__notes__")


@pytest.mark.parametrize("error", [KeyError("k"), RuntimeError("mine"), SystemExit(0), AssertionError()], ids=repr)
def test_an_exception_with_no_evidence_is_not_replayed(error):
    _, guard, step, runs = guarded(raising(error), on_fault="skip")
    with pytest.raises(type(error)):
        step(batch())
    assert len(runs) == 1 and not guard.findings and not hasattr(error, "__notes__")


def test_a_mask_is_no_evidence_for_a_missing_key():
    _, _, step, runs = guarded(lambda h, b: b["label"])
    with pytest.raises(KeyError):
        step(batch() | {"mask": torch.tensor([0, -torch.inf])})
    assert len(runs) == 1


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize(
    ("loss", "error"),
    [
        (lambda h, b: h @ torch.ones(5, 5), RuntimeError),
        (lambda h, b: b["y"].log().view(7), RuntimeError),
        (lambda h, b: F.cross_entropy(h, b["y"].sqrt().flatten()), (ValueError, RuntimeError)),
        (lambda h, b: b["label"], KeyError),
        (raising(ValueError("mine")), ValueError),
    ],
)
def test_an_exception_beside_a_harmless_nan_is_not_blamed_on_it(loss, error, rows):
    model, guard, step, _ = guarded(loss, on_fault="skip")
    model.eval()
    with pytest.raises(error) as caught:
        step(batch(rows=rows) | {"y": torch.tensor([[NAN, -1.0, 1.0]] * rows)})
    assert all(finding.phase is None and finding.rows is None for finding in guard.findings)
    assert "NaN" not in "".join(getattr(caught.value, "__notes__", ()))
    assert len(guard.findings) == (error not in (KeyError, ValueError))  # torch's own are about a shape or a dtype


def test_an_exception_that_the_caller_is_handling_is_no_evidence():
    _, _, step, runs = guarded(raising(ValueError("mine")))
    try:
        torch.ones(2).view(3)
    except RuntimeError:
        with pytest.raises(ValueError, match="mine"):
            step(batch())
    assert len(runs) == 1


def test_a_dump_of_a_nan_that_raised_names_the_nan():
    _, guard, step, _ = guarded(lambda h, b: F.binary_cross_entropy(h.sigmoid(), h.detach() * 0), dump_errors=True)
    with pytest.raises(RuntimeError):
        step(poisoned())
    assert sw.Core.load(guard.findings[0].core_path).finding.origin == "the input x"


def test_a_lost_device_is_not_used_again():
    model, optimizer, _ = training()
    runs = []

    @sw.Guard(model, optimizer)
    def step():
        runs.append(None)
        raise RuntimeError("CUDA error: device-side assert triggered")

    with pytest.raises(RuntimeError, match="every_op=True"):
        step()
    assert len(runs) == 1
