"""Cores are never lost, in a folder that many runs use."""

import contextlib
import os
import shutil
from pathlib import Path

import fsspec
import pytest
import torch

import sapwood as sw
from sapwood import _files
from sapwood.guard.core.folder import Folder
from tests.guard.steps import batch, fault, training


def new_run(**options):
    """A function that makes the run's next step fail, and gives the path of its core."""
    guarded = sw.Guard([], **options)(torch.log)
    return lambda: fault(guarded, -torch.ones(1)).core_path


def names(fail, count):
    return [os.path.basename(fail()) for _ in range(count)]


@pytest.fixture(params=["disk", "store"])
def folder(request, tmp_path):
    return "cores" if request.param == "disk" else f"memory://{tmp_path.name}/cores"


def test_nothing_is_overwritten():
    Path("cores").mkdir()
    for name in ("step-0", "notes.txt"):
        Path("cores", name).write_text("not ours")
    written = names(new_run(), 2) + names(new_run(), 2)
    assert written == ["step-0-2", "step-1", "step-0-3", "step-1-2"]
    assert sorted(os.listdir("cores")) == sorted(["notes.txt", "step-0", *written])


@pytest.mark.parametrize(("keep", "newest"), [(1, ["step-4"]), (2, ["step-3", "step-4"])])
def test_the_first_and_the_newest_stay_with_their_pages(folder, keep, newest):
    fail = new_run(core_dir=folder, keep=keep)
    for _ in range(5):
        _files.write_bytes(f"{fail()}.html", b"a page")
    kept = [name + ending for name in ["step-0", *newest] for ending in ("", ".html")]
    assert _files.names_in(folder) == [".pruned", *kept]
    assert sw.Core.load(f"{folder}/step-4").finding.step == 4


def test_a_run_prunes_only_its_own_and_reuses_no_name(folder):
    first = names(new_run(core_dir=folder, keep=1), 4)
    second = names(new_run(core_dir=folder, keep=1), 4)
    third = names(new_run(core_dir=folder, keep=1), 2)
    assert len({*first, *second, *third}) == 10
    assert set(_files.names_in(folder)) == {".pruned", first[0], first[-1], second[0], second[-1], *third}


def test_a_name_that_another_run_took_after_the_folder_was_emptied_is_not_pruned():
    fail = new_run(keep=1)
    names(fail, 2)
    shutil.rmtree("cores")
    others = names(new_run(), 2)
    fail()
    assert sorted(os.listdir("cores")) == [*others, "step-2"]


def test_a_path_is_short_until_the_script_changes_folder(tmp_path):
    fail = new_run(keep=1)
    assert [fail(), fail()] == [Path("cores/step-0"), Path("cores/step-1")]
    Path("job").mkdir()
    with contextlib.chdir("job"):
        assert fail() == tmp_path / "cores/step-2"
    assert os.listdir("job") == [] and sorted(os.listdir("cores")) == [".pruned", "step-0", "step-2"]


def test_a_core_that_was_replaced_is_pruned_in_its_turn():
    folder = Folder("cores", keep=1)
    folder.add("step-0", {})
    folder.replace(folder.add("step-1", {}), {"more": 1})
    folder.add("step-2", {})
    assert sorted(os.listdir("cores")) == [".pruned", "step-0", "step-2"]


@pytest.mark.parametrize("core_dir", ["nosuchstore://bucket/cores", "a-file", "a-file/deep/cores", "dead-link/cores"])
def test_a_folder_that_cannot_be_written_is_reported_once_at_the_start(core_dir, caplog):
    Path("a-file").touch()
    Path("dead-link").symlink_to("unmounted/disk")
    model, optimizer, step = training()
    guarded = sw.Guard(model, optimizer, core_dir=core_dir)(step)
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("sapwood", "WARNING")
    assert f"cores cannot be written to {core_dir} (" in record.getMessage()
    guarded(batch())
    assert caplog.records == [record]
    assert "no core was written" in str(fault(guarded, batch(3)))


def test_a_store_that_refuses_writes_is_reported(monkeypatch, caplog):
    def refuse(*args, **kwargs):
        raise PermissionError("access denied")

    monkeypatch.setattr(type(fsspec.filesystem("memory")), "_open", refuse)
    sw.Guard([], core_dir="memory://locked/cores")
    assert "memory://locked/cores (access denied)" in caplog.text


def test_a_working_directory_that_is_gone_stops_nothing(caplog):
    Path("gone").mkdir()
    with contextlib.chdir("gone"):
        os.rmdir(os.getcwd())
        assert sw.Guard([])(torch.log)(torch.ones(1)) == 0
    assert "cores cannot be written to cores" in caplog.text


def test_a_healthy_run_leaves_nothing_and_says_nothing(folder, caplog):
    sw.Guard([], core_dir=f"{folder}/deep")(torch.log)(torch.ones(1))
    assert not _files.exists(folder) and os.listdir() == [] and caplog.records == []
