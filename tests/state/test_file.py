import errno
import io
import itertools
import os
import resource
import signal
import threading
import zipfile
import zlib

import fsspec
import pytest
import torch

from sapwood._files import atomic_write
from sapwood._state import file
from tests.store import new_store


@pytest.fixture
def path(tmp_path):
    file.write(tmp_path / "file", "core", 2, {"step": 7, "note": None, "x": torch.arange(4.0), "late": 1})
    return tmp_path / "file"


def test_it_reads_back_and_torch_opens_it(path):
    for content in (file.read(path, "core", 3), torch.load(path, weights_only=True), torch.load(path, mmap=True)):
        assert content.pop("x").tolist() == [0, 1, 2, 3]
        assert content == {"format": "sapwood core", "version": 2, "step": 7, "note": None, "late": 1}
    assert file.kind_of(path) == "core"
    assert file.peek(path) == ({"format": "sapwood core", "version": 2, "step": 7, "note": None}, True)


def test_every_flipped_byte_and_every_cut_is_noticed(path):
    data, path = path.read_bytes(), "memory://test_stored/file"
    for index in range(len(data)):
        for damaged in (data[:index], data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]):
            fsspec.filesystem("memory").pipe_file(path, damaged)
            with pytest.raises(file.DamagedError, match=f"^{path} is [^\n]*damaged[^\n]*$"):
                file.read(path, "core", 2)


@pytest.mark.parametrize("torch_sums", [True, False])
def test_the_seal_is_the_crc_of_all_before_it(path, torch_sums):
    like_zip = [torch.tensor(list(mark * n), dtype=torch.uint8) for mark in (b"PK\3\4", b"PK\7\b") for n in (4, 20_000)]
    many = [torch.ones(n % 2) for n in range(1500)]  # so that the archive's index is a large write too
    content = {"x": torch.arange(5_000_000, dtype=torch.int32), "y": torch.arange(33_333), "z": [like_zip, many]}
    torch.serialization.set_crc32_options(torch_sums)
    try:
        file.write(path, "core", 1, content)
    finally:
        torch.serialization.set_crc32_options(True)
    data = path.read_bytes()
    assert zipfile.ZipFile(io.BytesIO(data)).comment == b"sapwood crc32=%08x" % zlib.crc32(data[:-24])


def test_newer_and_foreign_files(path, tmp_path):
    with pytest.raises(ValueError, match=r"version 2, which is newer than the 1 .* upgrade Sapwood"):
        file.read(path, "core", 1)
    with pytest.raises(ValueError, match="is not a Sapwood checkpoint, but a sapwood core"):
        file.read(path, "checkpoint", 2)
    torch.save({"format": "other"}, tmp_path / "theirs")
    (tmp_path / "empty").touch()
    for name in ("theirs", "empty"):
        with pytest.raises(ValueError, match=f"{name} is not a Sapwood core"):
            file.read(tmp_path / name, "core", 1)
    assert [file.kind_of(tmp_path / name) for name in ("theirs", "empty", "missing", "")] == [None] * 4


def test_a_file_that_a_user_edited_with_torch_still_opens(path):
    torch.save(torch.load(path) | {"step": 8}, path)
    assert file.read(path, "core", 2)["step"] == 8


def test_reading_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file.write(tmp_path / "file", "core", 1, {"x": Payload()})
    with pytest.raises(ValueError, match="something other than tensors and plain values"):
        file.read(tmp_path / "file", "core", 1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("room", [0, 100_000, 400_500])
def test_a_full_disk_is_an_os_error_and_keeps_the_old_file(path, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            file.write(path, "core", 2, {"x": torch.zeros(100_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert file.read(path, "core", 2)["step"] == 7
    assert os.listdir(path.parent) == ["file"]


def test_never_over_another(path):
    with pytest.raises(FileExistsError):
        file.write(path, "core", 2, {}, overwrite=False)
    assert file.read(path, "core", 2)["step"] == 7


def test_a_header_costs_a_store_a_few_kilobytes():
    store, folder = new_store()
    file.write(f"{folder}/file", "core", 1, {"step": 7, "x": torch.zeros(2_000_000)})
    assert file.peek(f"{folder}/file") == ({"format": "sapwood core", "version": 1, "step": 7}, True)
    assert file.kind_of(f"{folder}/file") == "core"
    assert store.fetched < 20_000


def reset(data):
    raise ConnectionResetError("the store hung up")


@pytest.mark.parametrize("sealed", [True, False])
@pytest.mark.parametrize(("fail", "message"), [(reset, "the store hung up"), (lambda data: b"", "bytes arrived")])
def test_a_failure_of_the_store_at_any_read_is_no_damage(sealed, fail, message):
    store, folder = new_store()
    store.cache_type = "none"
    with atomic_write(f"{folder}/file") as unsealed:
        torch.save({"format": "sapwood core", "version": 1, "x": torch.ones(5000)}, unsealed)
    if sealed:
        file.write(f"{folder}/file", "core", 1, {"x": torch.ones(5000)})
    fetches = []
    store.on_fetch = lambda path, data: fetches.append(path) or data
    assert file.read(f"{folder}/file", "core", 1)["x"].sum() == 5000
    assert len(fetches) > 8
    for failing in range(len(fetches)):
        store.on_fetch = lambda path, data, n=itertools.count(-failing): data if next(n) else fail(data)  # noqa: B008
        with pytest.raises(OSError, match=message):
            file.read(f"{folder}/file", "core", 1)


def test_a_whole_archive_that_lacks_a_tensor_is_damaged(path):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist() if not name.endswith("data/0")}
    with zipfile.ZipFile(path, "w") as archive:
        for name, record in records.items():
            archive.writestr(name, record)
    with pytest.raises(file.DamagedError, match="its archive is not as torch writes them"):
        file.read(path, "core", 2)


@pytest.mark.parametrize("threads", [True, False])
def test_a_large_file_is_summed_beside_the_write_or_without_a_thread(path, monkeypatch, threads):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    if not threads:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    before = threading.active_count()
    file.write(path, "core", 2, {"x": torch.arange(300_000), "y": torch.arange(400_000)})
    assert threading.active_count() <= before
    assert file.read(path, "core", 2)["y"][-1] == 399_999
