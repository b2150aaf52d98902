"""One process that pauses."""

import _thread
import io
import os
import threading
import time

import pytest
import torch

import sapwood as sw
from sapwood.watching import record
from sapwood.watching.stalls.clock import Clock
from tests.guard.steps import batch, training
from tests.watching.stalls.jobs import line_of

pytestmark = pytest.mark.slow


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def test_a_stall_is_reported_once_and_the_run_goes_on(capsys):
    step = training()[2]
    with sw.watch():
        step(batch())  # so that the first step's imports are no pause below
    with (block := sw.watch(hang_after=1)):
        step(batch())
        wait_for(lambda: block.job.stalls)
        time.sleep(1.5)
        step(batch())
    said = capsys.readouterr().err
    assert said.startswith("\nSapwood: no progress for") and said.count("no progress") == 1 and "moving again" in said
    assert line_of(test_a_stall_is_reported_once_and_the_run_goes_on, "wait_for(" + "lambda") in said
    entries, _ = record.read("cores/record.jsonl")
    assert [entry["kind"] for entry in entries if entry["kind"] != "history"] == ["start", "hang", "resumed", "end"]


def test_a_compilation_is_no_stall(capsys):
    def slow(graph, inputs):
        time.sleep(3)
        return graph

    torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(1))
    with sw.watch(hang_after=1.5):
        torch.compile(lambda x: x.cos(), backend=slow)(torch.ones(1))
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("saves", "has_trained", "stalls"), [(True, True, 0), (False, False, 0), (False, True, 1)])
def test_by_default_a_checkpoint_or_a_slow_start_is_no_stall(saves, has_trained, stalls, monkeypatch):
    monkeypatch.setattr("sapwood.watching.stalls.clock._LEAST", 0.6)
    model = torch.nn.Linear(1, 1)

    class Slow:
        def __reduce__(self):
            time.sleep(2)
            return int, ()

    with (block := sw.watch()):
        if has_trained:
            model(torch.ones(1))
        if saves:
            torch.save(Slow(), io.BytesIO())
        elif stalls:
            wait_for(lambda: block.job.stalls)
        else:
            time.sleep(2)
    assert len(block.job.stalls) == stalls


def test_a_busy_rank_is_reported_before_the_groups_timeout():
    clock = Clock(None, timeout=600)
    while clock.left > 0:
        clock.advance(1, has_moved=False, is_busy=True)
    assert clock.quiet == 450


def test_the_script_sees_no_thread_and_none_is_left():
    before, running = threading.enumerate(), _thread._count()
    with (block := sw.watch(hang_after=30)):
        assert threading.enumerate() == before
    wait_for(lambda: _thread._count() <= running)
    assert _thread._count() <= running and not block.job.stalls and not os.listdir()


@pytest.mark.parametrize("bad", [0, -1, float("nan"), True, "soon"])
def test_a_bad_time_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match="hang_after: expected"):
        sw.watch(hang_after=bad)
