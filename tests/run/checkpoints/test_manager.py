import errno
import itertools
import json
import math
import os
import pathlib
import shutil
import subprocess
import sys
import threading
import time
import uuid

import fsspec
import numpy as np
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

import sapwood as sw
from sapwood._files import names_in
from sapwood._state import file
from sapwood.run.checkpoints.directory import Directory
from tests.run.checkpoints.training import train
from tests.store import new_store

ROOT = pathlib.Path(__file__).parents[3]


class Run:
    """A model whose weight tells the step at which it was saved."""

    def __init__(self, directory, **options):
        self.model = nn.Linear(1, 1)
        self.checkpoints = sw.Checkpoints(directory, {"model": self.model}, **options)

    def save(self, step, metric=None, *, weight=None, wait=True):
        nn.init.constant_(self.model.weight, step if weight is None else weight)
        self.checkpoints.save(step, metric=metric, wait=wait)
        return self

    def restore(self, which="latest"):
        return self.checkpoints.restore(which), self.model.weight.item()

    def steps(self):
        fs, path = fsspec.url_to_fs(self.checkpoints.directory)
        return sorted(int(os.path.basename(name)[5:13]) for name in fs.ls(path, detail=False))


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("shuffle", ["global", "generator", "epoch"])
@pytest.mark.parametrize("stop", [3, 4])
def test_a_resumed_run_is_bit_identical(tmp_path, shuffle, stop):
    expected = train(tmp_path / "whole", 8, shuffle=shuffle)
    train(tmp_path / "parts", stop, shuffle=shuffle, wait=False)
    assert train(tmp_path / "parts", 8, shuffle=shuffle, seed=99) == expected


def test_in_a_new_process_which_waits_at_exit_and_needs_no_sapwood(tmp_path):
    expected = train(tmp_path / "whole", 8)
    train(tmp_path / "parts", 4)
    script = f"""
import json, sys, torch
torch.set_num_threads(1)
content = torch.load({str(tmp_path / "parts/step-00000004.pt")!r}, weights_only=True)
assert content["objects"]["model"]["0.weight"].shape == (5, 3)
assert "sapwood" not in sys.modules
import sapwood as sw
from tests.run.checkpoints.training import train
print(json.dumps(train({str(tmp_path / "parts")!r}, 8, seed=99)))
sw.Checkpoints({str(tmp_path / "last")!r}, {{"values": {{"x": torch.ones(5_000_000)}}}}).save(1, wait=False)
"""
    output = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, check=True).stdout
    assert json.loads(output) == expected
    values = {}
    assert sw.Checkpoints(tmp_path / "last", {"values": values}).restore() == 1
    assert values["x"].sum() == 5_000_000


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
        lambda o: lr_scheduler.MultiStepLR(o, [2, 4]),
        lambda o: lr_scheduler.CyclicLR(o, 0.1, 1.0, 4),
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.5)], [4]),
        lambda o: torch.optim.swa_utils.SWALR(o, 0.05),
    ],
)
def test_schedulers(tmp_path, make):
    rates = []
    for _ in range(2):
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1, momentum=0.9)
        scheduler = make(optimizer)
        checkpoints = sw.Checkpoints(tmp_path, {"optimizer": optimizer, "scheduler": scheduler})
        for step in range(checkpoints.restore() or 0, 6):
            optimizer.step(), scheduler.step()
            if step == 2:
                checkpoints.save(3)
        rates.append(optimizer.param_groups[0]["lr"])
    assert rates[0] == rates[1] != 1


def test_an_empty_directory_restores_nothing(tmp_path):
    (tmp_path / "notes.txt").touch()
    for directory, which in itertools.product([tmp_path, tmp_path / "missing"], ["latest", "best"]):
        assert Run(directory).checkpoints.restore(which) is None
    assert Run(tmp_path).save(0).restore() == (0, 0)


def test_users_values_come_back_or_are_refused_by_path(tmp_path):
    values = {"accuracy": np.float32(0.5), "data": pathlib.Path("a"), "best": math.inf}
    checkpoints = sw.Checkpoints(tmp_path, {"values": values})
    checkpoints.save(np.int64(1), metric=np.float32(2))
    values["hooks"] = [print]
    for wait in (True, False):
        with pytest.raises(TypeError, match=r"at 'values\.hooks\.0'"):
            checkpoints.save(2, wait=wait)
    assert checkpoints.restore() == 1
    assert values == {"accuracy": 0.5, "data": pathlib.Path("a"), "best": math.inf}
    assert type(values["accuracy"]) is np.float32


@given(
    st.lists(st.tuples(st.sampled_from([None, math.nan, 0.0, 1.0, -2.0]), st.booleans()), min_size=1, max_size=6),
    st.integers(1, 3),
    st.sampled_from(["min", "max"]),
)
def test_the_newest_and_the_best_are_kept_across_restarts(saves, keep, best):
    url = f"memory://{uuid.uuid4()}"
    for step, (metric, finite) in enumerate(saves):
        run = Run(url, keep=keep, best=best).save(step, metric, weight=step if finite else math.nan)
    good = [step for step, (_, finite) in enumerate(saves) if finite]
    rated = [step for step in good if saves[step][0] is not None and not math.isnan(saves[step][0])]
    winner = [{"min": min, "max": max}[best](rated, key=lambda step: saves[step][0])] if rated else []
    assert run.steps() == sorted({*good[-keep:], *winner, *range(len(saves))[-keep:]})
    if winner:
        assert run.restore("best") == (winner[0], winner[0])
    MemoryFileSystem().rm(url, recursive=True)


def test_after_going_back_the_last_written_is_the_latest(tmp_path):
    run = Run(tmp_path, keep=2).save(1, 0.1).save(9).save(10)
    assert run.restore("best") == (1, 1)
    run.save(2).save(3)
    assert (run.steps(), Run(tmp_path).restore()) == ([1, 2, 3], (3, 3))


def test_a_step_saved_again_replaces_the_earlier_unless_that_is_the_best(tmp_path):
    run = Run(tmp_path).save(1).save(1, 0.1, weight=2)
    assert run.steps() == [1]
    run.save(1, 0.9, weight=3)
    assert (run.restore(1), run.restore("best"), run.restore()) == ((1, 3), (1, 2), (1, 3))


def test_files_that_are_not_ours_stay(tmp_path):
    run = Run(tmp_path, keep=1).save(1)
    for name in ("best.pt", "step-00000001.pt.bak", "step-00000000.pt", "step-00000001-v2.pt"):
        shutil.copy(tmp_path / "step-00000001.pt", tmp_path / name)
    torch.save({"step": 2}, tmp_path / "step-00000002.pt")
    (tmp_path / ".other.0123abcd.sapwood-partial").touch()
    for folder in ("step-00000003.pt", "step-00000004.0123abcd.shards"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "notes").touch()
    theirs = {p: p.read_bytes() for p in tmp_path.rglob("*") if p.is_file() and p.name != "step-00000001.pt"}
    run.save(2).save(3).save(5)
    assert {p: p.read_bytes() for p in tmp_path.rglob("*") if p.is_file() and p.name != "step-00000005.pt"} == theirs


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_non_finite_weights_push_out_nothing(tmp_path, bad, caplog):
    run = Run(tmp_path, keep=1).save(1, 0.5)
    for step in (1, 2, 3):
        run.save(step, 0.0, weight=bad)
    assert "step 3 has NaN or Inf in 'model.weight'" in caplog.text
    assert run.steps() == [1, 3]
    with pytest.warns(RuntimeWarning, match="step 3 has non-finite weights; restoring step 1"):
        assert run.restore() == (1, 1)
    assert run.restore("best") == (1, 1)
    assert not math.isfinite(run.restore(3)[1])


def test_masks_and_records_are_no_fault_but_statistics_and_moments_are(tmp_path, caplog):
    model = nn.BatchNorm1d(2)
    model.register_buffer("mask", torch.zeros(2))
    model.register_buffer("lowest", torch.tensor(math.inf))
    model.moves = nn.Parameter(torch.tensor([0, -math.inf]))
    model.large = nn.Parameter(torch.full([4], 6e4, dtype=torch.float16))
    model.small = nn.Parameter(torch.ones(2).to(torch.float8_e5m2), requires_grad=False)
    optimizer = torch.optim.Adam([model.weight])
    records = {"losses": torch.tensor([math.nan])}
    objects = {"model": model, "optimizer": optimizer, "records": records, "meter": sw.AverageMeter("empty")}
    checkpoints = sw.Checkpoints(tmp_path, objects)
    model.mask[0] = -math.inf
    checkpoints.save(1)
    assert not caplog.text
    model.running_var[0], model.mask[1] = math.inf, math.nan
    optimizer.state[model.weight]["exp_avg"] = torch.tensor([0, math.inf])
    checkpoints.save(2)
    assert "'model.running_var', 'model.mask', 'optimizer.state.0.exp_avg';" in caplog.text


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-300]),
    "flipped": lambda path: flip(path, 9000),
    "flipped serial": lambda path: flip(path, path.read_bytes().index(b"serial") + 9),
    "flipped version": lambda path: flip(path, path.read_bytes().index(b"version") + 10),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_latest_falls_back_from_damage_and_the_run_goes_on(tmp_path, damage):
    Run(tmp_path).save(1).save(2).save(3)
    DAMAGE[damage](tmp_path / "step-00000003.pt")
    run = Run(tmp_path, keep=2)
    with pytest.raises(ValueError, match=r"step-00000003\.pt is .*damaged"):
        run.restore(3)
    with pytest.warns(RuntimeWarning, match=r"step-00000003\.pt is .*damaged.*; restoring step 2"):
        assert run.restore() == (2, 2)
    assert run.save(4).restore() == (4, 4)
    assert run.restore(2) == (2, 2)
    assert run.save(3).restore(3) == (3, 3)


def test_damage_to_all_is_an_error_not_a_fresh_start(tmp_path):
    Run(tmp_path).save(1)
    flip(tmp_path / "step-00000001.pt", 9000)
    with pytest.raises(ValueError, match=r"no checkpoint can be restored: .*; to start afresh, move them away"):
        Run(tmp_path).restore()


def test_a_newer_format_is_neither_passed_over_nor_deleted(tmp_path):
    run = Run(tmp_path, keep=1).save(1)
    file.write(tmp_path / "step-00000002.pt", "checkpoint", 2, {})
    with pytest.raises(ValueError, match="upgrade Sapwood"):
        run.restore()
    assert run.save(3).steps() == [2, 3]


def test_a_mismatch_names_the_file_and_leaves_the_random_state(tmp_path):
    Run(tmp_path).save(1)
    model = nn.Linear(1, 1, bias=False)
    before = model.weight.item(), torch.get_rng_state().tolist()
    with pytest.raises(ValueError, match=r"step-00000001\.pt: .* nothing was changed: 'model' has no place for bias"):
        sw.Checkpoints(tmp_path, {"model": model}).restore()
    assert (model.weight.item(), torch.get_rng_state().tolist()) == before


class Store(MemoryFileSystem):
    """An object store whose move is a copy, which can be held up or broken off."""

    protocol = "slowstore"
    cachable = False
    gate = threading.Event()
    broken = False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("slowstore://"))

    def mv(self, source, target):
        assert self.gate.wait(60)
        if self.broken:
            self.pipe_file(target, self.cat_file(source)[:2000])
            raise OSError(errno.ENOSPC, "No space left")
        super().mv(source, target)


@pytest.fixture
def store():
    fsspec.register_implementation("slowstore", Store)
    Store.gate.set()
    Store.broken = False
    return f"slowstore://{uuid.uuid4()}/run"


def test_wait_false_returns_with_a_copy(store):
    Store.gate.clear()
    run = Run(store).save(1, wait=False)
    nn.init.zeros_(run.model.weight)
    assert Run(store).checkpoints.restore() is None
    Store.gate.set()
    assert run.restore() == (1, 1)


def test_copies_of_one_round_do_not_spoil_the_next(tmp_path):
    values = {}
    checkpoints = sw.Checkpoints(tmp_path, {"values": values})
    for step in (1, 2, 3):
        with torch.inference_mode(step == 1):
            values.update({name: torch.full([4], step * name) for name in range(1, step + 2)})
            checkpoints.save(step, wait=False)
    for step in (1, 2, 3):
        checkpoints.restore(step)
        assert [value[0] for value in values.values()] == [step * name for name in range(1, step + 2)]


@pytest.mark.parametrize("call", [lambda run: run.save(3), Run.restore, lambda run: run.checkpoints.wait()])
def test_the_next_call_raises_a_failure_once_and_the_last_good_one_is_whole(store, call):
    run = Run(store, keep=1).save(1)
    Store.broken = True
    run.save(1, weight=2, wait=False)
    with pytest.raises(OSError, match="No space left") as caught:
        call(run)
    assert "in the background, while saving step 1" in caught.value.__notes__[0]
    assert run.restore() == (1, 1)
    Store.broken = False
    assert run.save(4).steps() == [4]


def test_half_a_copy_beside_its_original_is_a_leftover(tmp_path):
    (tmp_path / "step-00000001.pt").write_bytes(b"PK")
    (tmp_path / ".step-00000001.pt.0123abcd.sapwood-partial").touch()
    run = Run(tmp_path)
    assert run.checkpoints.restore() is None
    assert run.save(2).steps() == [2]


def test_a_relative_directory_stays_where_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = Run("a[1]::b/é")
    monkeypatch.chdir("/")
    assert run.save(1).restore() == (1, 1)
    assert os.listdir(tmp_path / "a[1]::b/é") == ["step-00000001.pt"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda run: sw.Checkpoints("x", run.model), TypeError, "objects: expected a dict by name"),
        (lambda run: sw.Checkpoints("x", {"epoch": 1}), TypeError, "object 'epoch'"),
        (lambda run: Run("x", keep=0), ValueError, "keep: expected 1 or more, found 0"),
        (lambda run: Run("x", best="low"), ValueError, "best: expected 'min', 'max' or None, found 'low'"),
        (lambda run: run.save(1.5), TypeError, "step: expected an integer, found 1.5"),
        (lambda run: run.save(-1), ValueError, "step: expected 0 or more"),
        (lambda run: run.save(2, torch.ones(2)), TypeError, "metric: expected one number, found tensor"),
        (lambda run: run.restore("last"), ValueError, "which: expected 'latest', 'best' or a step, found 'last'"),
        (lambda run: run.restore("best"), ValueError, r"is the best: that takes .*save\(step, metric=\.\.\.\)"),
        (lambda run: run.restore(7), FileNotFoundError, "no checkpoint of step 7 .* it has 1$"),
    ],
)
def test_mistakes(tmp_path, call, error, message):
    with pytest.raises(error, match=message):
        call(Run(tmp_path).save(1))


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space as Linux does")
def test_too_little_memory_to_restore_is_no_damage_and_the_best_stays(tmp_path):
    script = """
import resource, sys, psutil, pytest, torch, sapwood as sw
torch.set_num_threads(1)
values = {"x": torch.zeros(10)}
checkpoints = sw.Checkpoints(sys.argv[1], {"values": values}, keep=2)
checkpoints.save(1, metric=9), checkpoints.restore()
values["x"] = torch.zeros(25_000_000)
checkpoints.save(2, metric=0)
values["x"] = torch.zeros(10)
limits = resource.getrlimit(resource.RLIMIT_AS)
for room in (50_000_000, 150_000_000):  # too little to read the file, and then to fill the objects
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room, limits[1]))
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        checkpoints.restore()
    resource.setrlimit(resource.RLIMIT_AS, limits)
    assert len(values["x"]) == 10
checkpoints.save(3, metric=5), checkpoints.save(4, metric=6)
assert checkpoints.restore("best") == 2
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize("error", [PermissionError, TimeoutError, MemoryError])
def test_a_checkpoint_that_cannot_be_read_just_now_is_neither_passed_over_nor_deleted(error):
    store, folder = new_store()
    run = Run(folder, keep=1).save(1, 0.1).save(2, 0.5)

    def fail(path, data):
        if path.endswith("1.pt") and len(data) > 10_000:  # past the header
            raise error
        return data

    store.on_fetch = fail
    with pytest.raises(error):
        run.restore("best")
    store.on_fetch = lambda path, data: data
    assert run.save(3, 0.9).restore("best") == (1, 1)


def test_a_failure_of_the_store_while_pruning_deletes_nothing_and_stops_nothing(caplog):
    store, folder = new_store()
    run = Run(folder, keep=1).save(1)
    store.on_fetch = lambda path, data: b"" if path.endswith("2.pt") else data
    assert run.save(2).steps() == [1, 2]
    assert "cannot prune" in caplog.text
    store.on_fetch = lambda path, data: data
    assert run.save(3).steps() == [3]


def test_a_checkpoint_that_lacks_a_part_is_damaged(tmp_path):
    run = Run(tmp_path).save(1).save(2)
    content = torch.load(tmp_path / "step-00000002.pt")
    del content["ranks"]
    torch.save(content, tmp_path / "step-00000002.pt")
    with pytest.warns(RuntimeWarning, match="is damaged: it lacks 'ranks'; restoring step 1"):
        assert run.restore() == (1, 1)


def test_pruning_spares_a_write_that_is_going_on(store):
    Store.gate.clear()
    slow = Run(store).save(1, wait=False)
    while not any(name.endswith(".pt") for name in names_in(store)):
        time.sleep(0.01)
    Directory(store).prune(1, None, ())
    Store.gate.set()
    assert slow.restore() == (1, 1)
