"""Telling formats apart, refusing bad files, and fuzzing the readers. Set FUZZ_ROUNDS for a longer run."""

import io
import json
import os
import pickle
import random
import re
import subprocess
import sys
import zipfile

import pytest
import torch
from onnx import TensorProto, helper

import sapwood as sw
from sapwood.cli.main import main
from tests.program.helpers import ONNX_DATA, SAMPLES

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "150"))


def onnx_loop():
    def value(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 2])

    one = helper.make_tensor("one", TensorProto.FLOAT, [2], [1, 1])
    nodes = [helper.make_node("Constant", [], ["c"], value=one), helper.make_node("Add", ["c", "v"], ["w"], "/a/Add")]
    loop = helper.make_node(
        "Loop", ["", "", "x"], ["y"], body=helper.make_graph(nodes, "body", [value("v")], [value("w")])
    )
    return helper.make_model(helper.make_graph([loop], "g", [value("x")], [value("y")], [one])).SerializeToString()


def sample(name):
    if name == "onnx loop":
        return onnx_loop()
    if name == "onnx alexnet":
        return (ONNX_DATA / "light/light_bvlc_alexnet.onnx").read_bytes()
    if name == "saved":
        return (SAMPLES.parents[1] / "stored/program-v1.json").read_bytes()
    return (SAMPLES / name).read_bytes()


BINARY = ["cond.v2.pdmodel", "kinds.v3.pdmodel", "onnx loop", "onnx alexnet"]
JSON = ["while_loop.v3.json", "mlp_train.v3.json", "saved"]


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "file.txt").write_bytes(content)
        return sw.Program.load(tmp_path / "file.txt")

    return load


@pytest.mark.parametrize("name", BINARY + JSON)
def test_a_truncated_file_is_refused(load, name):
    content = sample(name)
    assert load(content).blocks
    for share in (0.1, 0.5, 0.9):
        with pytest.raises(ValueError, match=r"file\.txt: .*truncated"):
            load(content[: int(len(content) * share)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_an_editor_saves_it(load, encoding):
    content = sample("while_loop.v3.json")
    assert load(("\n" + json.dumps(json.loads(content), indent=2)).replace("\n", "\r\n").encode(encoding)) == load(
        content
    )


@pytest.mark.parametrize(
    ("content", "found"),
    [
        (b"", "found an empty file"),
        (b"\x89PNG\r\n", r"starts with b'\\x89PNG"),
        (b"\n\nsome notes", "starts with"),
        (b"[" * 100_000, "starts with"),
        (b'{"model_type": "gpt2"}', "JSON of another kind"),
        (pickle.dumps(print), "a pickle.*use sapwood.trace"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=range(7),
)
def test_a_foreign_file_is_refused(load, content, found):
    with pytest.raises(ValueError, match=f"file.txt: expected an ONNX model, a Paddle program or .*{found}"):
        load(content)


def test_a_checkpoint_and_an_onnx_tensor_are_no_programs(tmp_path):
    torch.save({}, tmp_path / "model.pt")
    with pytest.raises(ValueError, match="such as a checkpoint"):
        sw.Program.load(tmp_path / "model.pt")
    with pytest.raises(ValueError, match="has no graph"):
        sw.Program.load(ONNX_DATA / "light/light_resnet50_output_0.pb")


@pytest.mark.parametrize("model", [torch.nn.Linear(2, 2), torch.nn.ReLU()], ids=["weights", "no weights"])
def test_an_exported_archive_is_named_with_the_way_to_open_it(tmp_path, monkeypatch, capsys, model):
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(model, (torch.ones(1, 2),)), "model.pt2")
    with pytest.raises(ValueError, match=r"model\.pt2: it is a \.pt2 archive of torch\.export") as refusal:
        sw.Program.load("model.pt2")
    for command in (["show", "model.pt2"], ["draw", "model.pt2", "-o", "model.dot"]):
        assert main(command) != 0
        assert str(refusal.value) in capsys.readouterr().err
    advice = re.search("run (sapwood.*) and open", str(refusal.value))[1]
    exec(advice, {"sapwood": sw, "torch": torch, "path": "model.pt2"})
    assert sw.Program.load("model.json").source == "export"


def test_an_archive_of_an_older_torch_is_named_and_a_cut_one_is_only_a_zip(load):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("serialized_exported_program.json", "{}")
    with pytest.raises(ValueError, match=r"a \.pt2 archive"):
        load(content.getvalue())
    with pytest.raises(ValueError, match="found a zip archive"):
        load(content.getvalue()[:-30])


@pytest.mark.parametrize(("name", "limit"), [("saved", "256"), ("cond.v2.pdmodel", "256"), ("onnx loop", "2,048")])
def test_size_limit(tmp_path, name, limit):
    with open(tmp_path / "huge", "wb") as file:
        file.write(sample(name))
        file.truncate(2**32)
    with pytest.raises(ValueError, match=f"4,096 MiB, is past the limit of {limit} MiB"):
        sw.Program.load(tmp_path / "huge")


@pytest.mark.parametrize("levels", [40, 100_000])
def test_nesting_limit_of_pir(load, levels):
    region = '"regions":[{"blocks":[{"ops":[{"#":"1.if",' * levels + '"A":[]' + "}]}]}]" * levels
    with pytest.raises(ValueError, match="limit of 32 levels"):
        load(f'{{"base_code":{{"magic":"pir"}},"program":{{{region}}}}}'.encode())


@pytest.mark.parametrize(
    ("name", "module", "package"),
    [("onnx loop", "onnx", "onnx"), ("cond.v2.pdmodel", "google.protobuf.message", "protobuf")],
)
def test_a_missing_package_is_named(load, monkeypatch, name, module, package):
    content = sample(name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {package}$"):
        load(content)


def test_heavy_packages_are_imported_only_on_use():
    heavy = "{'onnx', 'google.protobuf', 'jinja2', 'pygraphviz', 'pydantic'}"
    script = f"import sys, sapwood.program, sapwood.guard.page; print({heavy} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def mutated_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, other = rng.randrange(len(content)), rng.randrange(len(content))
        if rng.random() < 0.85:
            content[at] = rng.choice([0, 1, 0x7F, 0xFF, rng.randrange(256), content[at] ^ 1 << rng.randrange(8)])
        else:
            content[at : at + rng.randrange(8)] = content[other : other + rng.randrange(1, 8)]
    return bytes(content)


def mutated_json(content, rng):
    """Valid JSON with a part removed, or replaced by another part or an odd value."""
    document = json.loads(content)
    places, pending = [], [document]
    while pending:
        holder = pending.pop()
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        places += [(holder, key) for key in keys]
        pending += [holder[key] for key in keys if isinstance(holder[key], dict | list)]
    (holder, key), (donor, donated) = rng.choices(places, k=2)
    odd = [None, True, -1, 10**400, 1e308, "", "\ud800\x00", [], {}, [[]], {"float": "x"}, {"complex": []}]
    holder[key] = rng.choice([rng.choice(odd), json.loads(json.dumps(donor[donated]))])
    if rng.random() < 0.2:
        del holder[key]
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    ("name", "mutated"), [(name, mutated_bytes) for name in BINARY + JSON] + [(name, mutated_json) for name in JSON]
)
def test_a_mutated_file_is_read_whole_or_refused_clearly(load, name, mutated):
    content, rng, refusals = sample(name), random.Random(name), []
    for _ in range(ROUNDS):
        try:
            program = load(mutated(content, rng))
        except ValueError as error:
            refusals.append(error)
            continue
        assert program.listing(backward=True).replace("\n", "").isprintable()
        assert program.to_dot(backward=True).encode().startswith(b"digraph")
        assert sw.Program.from_json(program.to_json()).to_json() == program.to_json()
    assert 0 < len(refusals) < ROUNDS
    for error in refusals:
        assert type(error) is ValueError and str(error).isprintable()
        assert any(word in str(error) for word in ("expected", "truncated", "damaged", "limit", "upgrade"))
