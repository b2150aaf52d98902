import os
import pickle
import random
import sys
import warnings
import zipfile

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch

import sapwood as sw
from sapwood.tree.files import holds_tensors, load_tensors

TENSORS = {"a": torch.tensor([1.0, 2.0]), "b": torch.tensor(3)}
ARRAYS = {name: tensor.numpy() for name, tensor in TENSORS.items()}


def rezipped(file):
    torch.save(TENSORS, file)
    with zipfile.ZipFile(file) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    file.seek(0)
    file.truncate()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)


WRITERS = {
    "pt": lambda file: torch.save(TENSORS, file),
    "old pt": lambda file: torch.save(TENSORS, file, _use_new_zipfile_serialization=False),
    "compressed pt": rezipped,
    "safetensors": lambda file: file.write(safetensors.torch.save(TENSORS)),
    "npz": lambda file: np.savez(file, **ARRAYS),
    "compressed npz": lambda file: np.savez_compressed(file, **ARRAYS),
}


class Trap:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def written(path, write):
    with path.open("w+b") as file:
        write(file)
    return path


def refusal(path):
    with pytest.raises(ValueError, match=path.name) as caught:
        load_tensors(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", ["file", "file.safetensors", "file.npz"])
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_the_content_tells_the_format(tmp_path, write, name):
    path = written(tmp_path / name, write)
    assert holds_tensors(path.read_bytes()[:4096])
    fsspec.filesystem("memory").pipe(f"/trees/{name}", path.read_bytes())
    for source in (path, f"memory://trees/{name}"):
        assert sw.tree.to_list(load_tensors(source)) == {"a": [1, 2], "b": 3}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_damage_gives_one_line(tmp_path, write):
    whole = written(tmp_path / "whole", write).read_bytes()
    for size in random.Random(0).sample(range(len(whole)), 15):
        path = tmp_path / f"cut{size}"
        path.write_bytes(whole[:size])
        refusal(path)


@pytest.mark.parametrize("content", [b"", b"hello", b'{"a": 1}', pickle.dumps([1]), b"PK\x03\x04" + bytes(99)])
def test_other_files(tmp_path, content):
    assert not holds_tensors(content)
    assert "is not a .pt, .safetensors or .npz file" in refusal(written(tmp_path / "x.pt", lambda f: f.write(content)))


def test_no_code_runs(tmp_path):
    trap = Trap(tmp_path / "ran")
    for write in (
        lambda file: torch.save({"x": trap}, file),
        lambda file: torch.save({"x": trap}, file, _use_new_zipfile_serialization=False),
        lambda file: torch.save(torch.nn.Linear(1, 1), file),
        lambda file: np.savez(file, x=np.array([trap])),
    ):
        assert "could run code" in refusal(written(tmp_path / "trap", write))
    assert not (tmp_path / "ran").exists()


def test_torchscript_is_refused(tmp_path):
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(tmp_path / "script.pt")
    assert "TorchScript program" in refusal(tmp_path / "script.pt")


def test_small_files_that_stand_for_huge_trees(tmp_path):
    wide = [1] * 1000
    for _ in range(4):
        wide = [wide] * 1000
    torch.save(wide, tmp_path / "wide.pt")
    assert "limit of 1,000,000 containers and leaves" in refusal(tmp_path / "wide.pt")
    cycle = []
    cycle.append(cycle)
    torch.save(cycle, tmp_path / "cycle.pt")
    assert "it has a cycle" in refusal(tmp_path / "cycle.pt")
    torch.save(torch.ones(1).expand(10**15), tmp_path / "long.pt")
    assert "unpacks to 4,000,000,000,000,000 bytes" in refusal(tmp_path / "long.pt")


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    path = written(tmp_path / "x", WRITERS["safetensors"])
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    with pytest.raises(ImportError, match=r"sapwood\[formats\]"):
        load_tensors(path)
