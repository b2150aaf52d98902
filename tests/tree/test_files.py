import argparse
import collections
import os
import pathlib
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
from sapwood.cli.main import main
from sapwood.tree.files import holds_tensors, load_tensors
from sapwood.tree.pickles import Unread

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


PICKLINGS = [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]
Pair = collections.namedtuple("Pair", "first second")


class Options(dict):
    pass


class Marked(torch.Tensor):
    pass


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
    for options in PICKLINGS:
        torch.save({"x": trap}, tmp_path / "trap", **options)
        assert load_tensors(tmp_path / "trap")["x"].name == "posix.mkdir"
    assert "could run code" in refusal(written(tmp_path / "trap", lambda file: np.savez(file, x=np.array([trap]))))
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


def test_the_missing_package_is_named(tmp_path, monkeypatch):
    path = written(tmp_path / "x", WRITERS["safetensors"])
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    with pytest.raises(ImportError, match=r"pip install safetensors$"):
        load_tensors(path)


@pytest.mark.parametrize("options", PICKLINGS)
def test_numpy_values_namespaces_and_paths_are_read_as_data(tmp_path, options):
    arrays = [np.float32(0.5), np.bool_(True), np.arange(6).reshape(2, 3).T, np.arange(3, dtype=">i2"), np.zeros(0)]
    tensors = [torch.arange(6.0)[2::2], torch.eye(2).to_sparse(), torch.ones(2).bfloat16().as_subclass(Marked)]
    plain = {"seen": collections.defaultdict(list, a=[1]), "last": collections.deque([1j]), (1, 2): b"\xff"}
    content = {"arrays": arrays, "tensors": tensors, "args": argparse.Namespace(out=pathlib.Path("a/b")), **plain}
    torch.save(content, tmp_path / "x.pt", **options)
    found = load_tensors(tmp_path / "x.pt")
    assert sw.tree.to_list(found.pop("arrays")) == sw.tree.to_list(arrays)
    assert sw.tree.to_list(found.pop("tensors")) == sw.tree.to_list(tensors)
    assert found == {"args": {"out": pathlib.PurePath("a/b")}, "seen": {"a": [1]}, "last": [1j], (1, 2): b"\xff"}


@pytest.mark.parametrize("options", PICKLINGS)
def test_the_tensors_inside_unknown_objects_are_found(tmp_path, options):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU(), torch.nn.BatchNorm1d(2))
    settings = Options(lr=0.1)
    settings["itself"] = settings
    content = {"model": model, "pair": Pair(model[0].bias, 2), "settings": settings, "objects": np.array([None])}
    torch.save(content, tmp_path / "x.pt", **options)
    found = load_tensors(tmp_path / "x.pt")
    tensors = {".".join(path): leaf for path, leaf in sw.tree.items(found["model"]) if not isinstance(leaf, Unread)}
    torch.testing.assert_close(tensors, dict(model.state_dict()), rtol=0, atol=0)
    assert torch.equal(found["pair"][0], model[0].bias)
    assert (found["settings"]["lr"], found["objects"].name) == (0.1, "numpy.ndarray")


def test_the_command_names_what_it_left_unread_and_imports_nothing(tmp_path, monkeypatch, capsys):
    (tmp_path / "theirs.py").write_text("class Config: pass")
    monkeypatch.syspath_prepend(tmp_path)
    content = {"weight": torch.ones(2), "score": np.float64(1.5), "config": __import__("theirs").Config()}
    torch.save(content, tmp_path / "x.pt")
    del sys.modules["theirs"]
    assert main(["show", str(tmp_path / "x.pt")]) == 0
    _, weight, score, config, last = capsys.readouterr().out.splitlines()
    assert "float32" in weight and "1.5" in score and config.split(None, 1) == ["config", "<unread Config>"]
    assert last == "Not loaded, because that would run code from the file: theirs.Config"
    assert "theirs" not in sys.modules


def test_the_limits_hold_beside_an_unknown_class(tmp_path):
    wide = [Options()] * 1000
    for _ in range(4):
        wide = [wide] * 1000
    torch.save(wide, tmp_path / "wide.pt")
    assert "limit of 1,000,000 containers and leaves" in refusal(tmp_path / "wide.pt")
    torch.save(Options(), tmp_path / "slots.pt", _use_new_zipfile_serialization=False)
    far_slot = (tmp_path / "slots.pt").read_bytes().replace(b"Options\nq\0", b"Options\nr\xff\xff\xff\x00")
    assert "it is damaged" in refusal(written(tmp_path / "slots.pt", lambda file: file.write(far_slot)))
