"""An exception that the script catches is its own business."""

import contextlib
import logging

import pytest
import torch

import sapwood as sw
from tests.guard.explain.mistakes import mlp, plain

TOO_WIDE = torch.ones(8, 5)
TOO_LONG = torch.ones(1, 4).expand(2**44, 4)


@pytest.fixture
def guarded():
    model, runs = mlp(), []

    def loss(x):
        runs.append(None)
        return model(TOO_LONG if x is None else x).sum()

    _, optimizer, step, _ = plain(model, loss)
    guard = sw.Guard(model, optimizer)
    return guard(step), guard.findings, runs


def skips(step):
    try:
        step(TOO_WIDE)
    except (ValueError, RuntimeError) as error:
        print(f"left out: {error}")


def suppresses(step):
    with contextlib.suppress(RuntimeError):
        step(TOO_WIDE)


def finds_a_size(step, batch=None):
    try:
        step(batch)
    except RuntimeError as error:
        if "allocate" not in str(error):
            raise


def logs(step):
    try:
        step(TOO_WIDE)
    except RuntimeError:
        logging.getLogger(__name__).exception("the step failed")


def keeps(step):
    try:
        step(None)
    except RuntimeError as error:
        return error


def catches_another(step):
    with pytest.raises(RuntimeError):
        try:
            step(TOO_WIDE)
        except KeyError:
            return


def lets_the_rest_through(step):
    with pytest.raises(RuntimeError):
        finds_a_size(step, TOO_WIDE)


@pytest.mark.parametrize("caller", [skips, suppresses, finds_a_size])
def test_what_the_caller_swallows_is_not_replayed(caller, guarded, tmp_path, caplog):
    step, findings, runs = guarded
    caller(step)
    assert len(runs) == 1 and not findings and not caplog.text and not list(tmp_path.glob("cores/*"))


@pytest.mark.parametrize("caller", [logs, keeps, catches_another, lets_the_rest_through])
def test_what_somebody_will_read_is_explained(caller, guarded):
    step, findings, _ = guarded
    caller(step)
    assert len(findings) == 1


def test_a_watch_never_hears_of_what_the_loop_catches(caplog):
    model, calls = mlp(), []
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    _, _, step, batches = plain(model, lambda x: model(x).sum())
    with sw.watch() as guard:
        skips(step)
        finds_a_size(step, TOO_LONG)
        step(batches[0])
    assert len(calls) == 3 and not guard.findings and not caplog.text
