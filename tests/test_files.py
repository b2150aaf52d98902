import datetime
import errno
import fcntl
import os
import re
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from sapwood import _files
from sapwood._files import atomic_write, ensure_parents, open_binary, remove_dead_partials, resolve
from tests.store import new_store


@pytest.fixture(params=["path", "file", "memory"])
def folder(request, tmp_path):
    return {"path": str(tmp_path), "file": f"file://{tmp_path}", "memory": f"memory://{uuid.uuid4()}"}[request.param]


def write(path, data, **options):
    with atomic_write(path, **options) as file:
        file.write(data)


def contents(folder):
    fs, name = resolve(folder)
    return {os.path.relpath(path, name): fs.cat_file(path) for path in fs.find(name)}


def test_a_file_appears_whole_or_not_at_all(folder):
    write(f"{folder}/a/b", b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(f"{folder}/a/b") as file:
        file.write(b"half")
        with open_binary(f"{folder}/a/b") as meanwhile:
            assert meanwhile.read() == b"old"
        raise KeyboardInterrupt
    assert contents(folder) == {"a/b": b"old"}
    write(f"{folder}/a/b", b"new")
    assert contents(folder) == {"a/b": b"new"}


@pytest.mark.parametrize("name", ["run[1]*?.json", "é" * 120, "😀" * 63], ids=["pattern", "long", "longest"])
def test_odd_names(folder, name):
    write(f"{folder}/lr[0]/{name}", b"x")
    assert contents(folder) == {f"lr[0]/{name}": b"x"}


def test_never_over_another(folder):
    write(f"{folder}/a", b"first", overwrite=False)
    with pytest.raises(FileExistsError):
        write(f"{folder}/a", b"second", overwrite=False)
    assert contents(folder) == {"a": b"first"}


def test_a_folder_is_no_file(folder):
    write(f"{folder}/a/b", b"x")
    with pytest.raises(IsADirectoryError, match=r"/a'$"):
        write(f"{folder}/a", b"y")
    assert contents(folder) == {"a/b": b"x"}


def test_a_link_and_a_mode_stay(tmp_path):
    write(tmp_path / "real", b"old")
    (tmp_path / "real").chmod(0o600)
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert ((tmp_path / "real").read_bytes(), (tmp_path / "real").stat().st_mode & 0o777) == (b"new", 0o600)


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        write(tmp_path / "pipe", b"x")
        assert pipe.read() == b"x"
    assert [path.is_fifo() for path in tmp_path.iterdir()] == [True]


def test_parents_from_many_threads(folder):
    paths = [f"{folder}/{n // 8}/deep/er/{n}" for n in range(64)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ensure_parents, paths, reversed(paths)))
    fs, name = resolve(folder)
    assert all(fs.isdir(f"{name}/{n}/deep/er") for n in range(8))
    assert contents(folder) == {}


def test_parents_of_relative_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ensure_parents("bare.txt", "a::b/c.txt")
    assert os.listdir() == ["a::b"]


ANY = re.compile(".*")


def test_two_writers_do_not_take_one_name_on_a_store():
    store, folder = new_store()
    both_looked = threading.Barrier(2, timeout=60)
    store.on_missing = lambda path: both_looked.wait()
    with ThreadPoolExecutor(2) as pool:
        writers = {data: pool.submit(write, f"{folder}/a", data, overwrite=False) for data in (b"one", b"two")}
    [winner] = [data for data, writer in writers.items() if writer.exception() is None]
    assert FileExistsError in {type(writer.exception()) for writer in writers.values()}
    assert list(store.objects.values()) == [winner]


def test_a_store_that_cannot_create_exclusively_is_asked_first():
    store, folder = new_store()
    store.modes.remove("xb")
    write(f"{folder}/a", b"first", overwrite=False)
    with pytest.raises(FileExistsError):
        write(f"{folder}/a", b"second", overwrite=False)
    assert list(store.objects.values()) == [b"first"]


def test_a_partial_file_goes_once_its_writer_is_dead_and_only_then(tmp_path):
    script = "import sys; from sapwood._files import atomic_write\n"
    script += "with atomic_write(sys.argv[1]): print(flush=True); input()"
    command = [sys.executable, "-c", script, tmp_path / "theirs"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        [partial] = tmp_path.iterdir()
        os.utime(partial, (0, 0))
        with atomic_write(tmp_path / "ours"):
            remove_dead_partials(str(tmp_path), ANY)
            assert len(os.listdir(tmp_path)) == 2
        writer.kill()
    remove_dead_partials(str(tmp_path), re.compile("another name"))
    assert partial.exists()
    remove_dead_partials(str(tmp_path), ANY)
    assert os.listdir(tmp_path) == ["ours"]


def test_a_writer_on_another_machine_is_given_an_hour_and_its_claim_goes_with_it(monkeypatch):
    store, folder = new_store()
    left = {}
    with monkeypatch.context() as patch:
        patch.setattr(_files.socket, "gethostname", lambda: "another machine")
        patch.setattr(store, "mv", lambda *_: left.update(store.objects))
        write(f"{folder}/claimed", b"x", overwrite=False)
        write(f"{folder}/whole", b"x")
    store.objects |= left | {f"{resolve(folder)[1]}/whole": b"old"}
    store.age = datetime.timedelta(minutes=59)
    remove_dead_partials(folder, ANY)
    assert len(store.objects) == 4
    store.age = datetime.timedelta(minutes=61)
    remove_dead_partials(folder, ANY)
    assert list(store.objects.values()) == [b"old"]


@pytest.mark.parametrize(("refusal", "expected"), [(None, ["full"] * 2), (errno.ENOTSUP, ["full", "plain"] * 2)])
def test_macos_is_asked_to_empty_the_drives_cache(tmp_path, monkeypatch, refusal, expected):
    calls = []

    def control(descriptor, command):
        calls.append({51: "full"}[command])
        if refusal:
            raise OSError(refusal, os.strerror(refusal))

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("plain"))
    write(tmp_path / "a", b"x")
    assert calls == expected  # for the file, then for its folder
