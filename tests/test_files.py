import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from sapwood._files import atomic_write, ensure_parents, open_binary, resolve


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
