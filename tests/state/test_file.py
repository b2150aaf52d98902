import errno
import io
import os
import resource
import signal
import zipfile
import zlib

import fsspec
import pytest
import torch

from sapwood._state import file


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
