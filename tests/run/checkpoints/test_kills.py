"""A real writer process is killed at many moments, and nothing that it had saved is lost."""

import itertools
import os
import random
import shutil
import signal
import sys
import time

import torch

import sapwood as sw
from tests.processes import forked, in_a_process

CHANGING_CALLS = {"open", "write", "flush", "fsync", "link", "rename", "remove", "unlink"}


def write(directory, saved, wait):
    """Save for ever. `saved` is the last step known to be on disk."""
    torch.set_num_threads(1)
    values = {}
    checkpoints = sw.Checkpoints(directory, {"values": values}, keep=1)
    for step in itertools.count((checkpoints.restore() or 0) + 1):
        values["x"] = torch.full([200_000], step)
        checkpoints.save(step, metric=step, wait=wait)
        saved.value = step if wait else step - 1


def save_one(directory, step, last_moment=None):
    """Save, or die at the `last_moment`-th call to the operating system. Returns the number of such moments."""
    checkpoints = sw.Checkpoints(directory, {"values": {"x": torch.full([1000], step)}}, keep=1)
    moments = itertools.count()

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in CHANGING_CALLS and next(moments) == last_moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    try:
        checkpoints.save(step, metric=step)
    finally:
        sys.setprofile(None)
    return next(moments)


def check(directory, saved):
    values = {}
    checkpoints = sw.Checkpoints(directory, {"values": values})
    step = checkpoints.restore()  # a warning of damage would fail the test
    assert step >= saved
    assert values["x"].unique().tolist() == [step]
    assert checkpoints.restore("best") == 1
    return step


def finish(directory):
    sw.Checkpoints(directory, {}, keep=1).save(99999)
    assert sorted(os.listdir(directory)) == ["step-00000001.pt", "step-00099999.pt"]


def test_killed_at_random_times(tmp_path):
    delays = random.Random(0)
    for attempt in range(12):
        saved = forked.Value("i", -1, lock=False)
        writer = forked.Process(target=write, args=(tmp_path, saved, attempt % 2))
        writer.start()
        while saved.value < 1 and writer.is_alive():
            time.sleep(0.002)
        time.sleep(delays.uniform(0, 0.03))
        writer.kill(), writer.join()
        assert writer.exitcode == -signal.SIGKILL
        check(tmp_path, saved.value)
    finish(tmp_path)


def test_killed_before_each_call_that_changes_the_disk(tmp_path):
    save_one(tmp_path / "start", 1), save_one(tmp_path / "start", 2)
    # A new process makes more calls than this one, whose caches are warm.
    moments = in_a_process(save_one, shutil.copytree(tmp_path / "start", tmp_path / "whole"), 3)
    reached = set()
    for moment in sorted({*range(0, moments, 8), *range(moments - 16, moments)}):  # most are small writes
        directory = shutil.copytree(tmp_path / "start", tmp_path / str(moment))
        writer = forked.Process(target=save_one, args=(directory, 3, moment))
        writer.start(), writer.join()
        assert writer.exitcode == -signal.SIGKILL
        reached.add(check(directory, 2))
        finish(directory)
    assert reached == {2, 3}


def dump_core(directory, killed=False):
    if killed:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    sw.Guard([], on_fault="skip", core_dir=directory)(torch.log)(torch.zeros(()))


def test_the_next_core_removes_what_a_killed_writer_of_one_left(tmp_path):
    writer = forked.Process(target=dump_core, args=(tmp_path, True))
    writer.start(), writer.join()
    [partial] = os.listdir(tmp_path)
    assert partial.endswith(".sapwood-partial")
    dump_core(tmp_path)
    assert os.listdir(tmp_path) == ["step-0"]
