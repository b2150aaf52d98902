"""A real writer process is killed at many moments, and nothing that it had saved is lost."""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import time

import pytest
import torch

import sapwood as sw

WRITING = ("_files.py", "stored.py", "checksums.py", "directory.py")


@pytest.fixture(scope="module")
def processes():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "pytest", "sapwood.run"])
    return context


def write(directory, saved, wait, lines_to_live=None):
    """Save for ever. `saved` is the last step known to be on disk."""
    torch.set_num_threads(1)
    values = {}
    checkpoints = sw.Checkpoints(directory, {"values": values}, keep=1)
    start = checkpoints.restore() or 0
    lines = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith(WRITING):
            return None
        if next(lines) == lines_to_live:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(None if lines_to_live is None else trace)
    for step in itertools.count(start + 1):
        values["x"] = torch.full([200_000], step)
        checkpoints.save(step, metric=step, wait=wait)
        saved.value = step if wait else step - 1


def check(directory, saved):
    values = {}
    checkpoints = sw.Checkpoints(directory, {"values": values})
    step = checkpoints.restore() or 0  # a warning of damage would fail the test
    assert step >= saved
    if step:
        assert values["x"].unique().tolist() == [step]
        assert checkpoints.restore("best") == 1


def finish(directory):
    sw.Checkpoints(directory, {}, keep=1).save(99999)
    assert sorted(os.listdir(directory)) == ["step-00000001.pt", "step-00099999.pt"]


def test_killed_at_random_times(tmp_path, processes):
    delays = random.Random(0)
    for attempt in range(16):
        saved = processes.Value("i", -1, lock=False)
        writer = processes.Process(target=write, args=(tmp_path, saved, attempt % 2))
        writer.start()
        while saved.value < 1 and writer.is_alive():
            time.sleep(0.002)
        time.sleep(delays.uniform(0, 0.03))
        writer.kill(), writer.join()
        assert writer.exitcode == -signal.SIGKILL
        check(tmp_path, saved.value)
    finish(tmp_path)


def test_killed_between_lines_all_through_a_save(tmp_path, processes):
    saved = processes.Value("i", 0, lock=False)
    for lines_to_live in itertools.count(0, 61):
        before = saved.value
        writer = processes.Process(target=write, args=(tmp_path, saved, True, lines_to_live))
        writer.start(), writer.join()
        assert writer.exitcode == -signal.SIGKILL
        check(tmp_path, saved.value)
        if saved.value > max(before, 3):  # it outlived a whole save that had something to prune
            break
    assert lines_to_live > 20 * 61
    finish(tmp_path)
