"""A core holds what the step's calls were given, and the batch's own ids and text: nothing else of the script's."""

import collections
import dataclasses
import pathlib
import types
import typing

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import sapwood as sw
from sapwood.cli.main import main
from tests.guard.steps import ORIGIN, batch, origin, training
from tests.watching.test_findings import failure

SECRET = "-".join(["not", "a", "real", "key"])
ROWS = 4
"""Also the number of classes, so that a config's lists and tensors are as long as the batch."""


@dataclasses.dataclass
class Config:
    weights: torch.Tensor
    api_key: str = SECRET


@dataclasses.dataclass
class ConfigWithACopy(Config):
    def __post_init__(self):
        self.as_given = dict(vars(self))


class Settings(typing.NamedTuple):
    api_key: str
    weights: torch.Tensor


class Marked(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.api_key = SECRET


CONFIGS = {
    "dict": (lambda w: {"api_key": SECRET, "weights": w}, ["weights"]),
    "as a key": (lambda w: {SECRET: True, "weights": w}, ["weights"]),
    "nested": (lambda w: {"hub": {"token": SECRET}, "loss": {"weights": w, "url": SECRET}}, ["loss", "weights"]),
    "namespace": (lambda w: types.SimpleNamespace(api_key=SECRET, weights=w), ["weights"]),
    "dataclass": (Config, ["weights"]),
    "dataclass with a copy": (ConfigWithACopy, ["weights"]),
    "named tuple": (lambda w: Settings(SECRET, w), ["weights"]),
    "list": (lambda w: [SECRET, w], [1]),
    "list of dicts": (lambda w: [{"api_key": SECRET}, {"weights": w, "api_key": SECRET}], [1, "weights"]),
    "attribute of a dict": (lambda w: Marked(weights=w), ["weights"]),
    "user dict": (lambda w: collections.UserDict(api_key=SECRET, weights=w), ["weights"]),
    "one for each row": (lambda w: {"names": [SECRET] * ROWS, "weights": w}, ["weights"]),
    "array": (lambda w: {"api_key": np.frombuffer(SECRET.encode(), np.uint8), "weights": w}, ["weights"]),
    "tensor": (lambda w: {"api_key": torch.tensor([*SECRET.encode()], dtype=torch.uint8), "weights": w}, ["weights"]),
}


def clips():
    x = torch.randn(ROWS, 4)
    x[1] = 0
    return x


def update(model, optimizer, outputs):
    outputs.square().sum(1).sqrt().mean().backward()
    optimizer.step()


def holds_the_secret(path):
    return SECRET.encode() in pathlib.Path(path).read_bytes()


@pytest.mark.parametrize("beside_the_batch", [False, True])
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_config_lends_its_name_to_a_tensor_and_nothing_else(kind, beside_the_batch):
    make, path = CONFIGS[kind]
    model, optimizer, _ = training(model=nn.Linear(4, ROWS, bias=False))
    _config = make(torch.full((ROWS,), 2.0))  # such a name is passed over, so only the loop's own can hold it
    _x = clips()

    def apart(x, config):
        update(model, optimizer, model(x) * sw.tree.get(config, *path))

    def together(pair):
        update(model, optimizer, model(pair[0]) * sw.tree.get(pair[1], *path))

    finding = failure(lambda: together((_x, _config)) if beside_the_batch else apart(_x, _config))
    assert (finding.op, finding.rows) == ("sqrt", [1])
    assert not holds_the_secret(finding.core_path)
    kwargs = sw.Core.load(finding.core_path).kwargs
    config = kwargs["pair"][1] if beside_the_batch else kwargs["config"]
    assert sw.tree.get(config, *path).tolist() == [2.0] * ROWS


def test_the_page_lacks_it_too():
    model, optimizer, _ = training(model=nn.Linear(4, 4, bias=False))

    def loop(config):
        for x in DataLoader(clips(), ROWS):
            update(model, optimizer, model(x * config["scale"]))

    finding = failure(loop, {"api_key": SECRET, "hosts": [SECRET] * ROWS, "scale": torch.ones(ROWS)})
    assert main(["draw", str(finding.core_path), "-o", "page.html"]) == 0
    assert not holds_the_secret(finding.core_path) and not holds_the_secret("page.html")


def test_a_bad_value_in_a_config_is_named_by_its_path():
    model, optimizer, _ = training(model=nn.Linear(4, 4, bias=False))

    def loop(config):
        update(model, optimizer, model(torch.ones(3, 4)) * config["loss"]["weights"])

    finding = failure(loop, {"api_key": SECRET, "loss": {"weights": torch.full((4,), torch.nan)}})
    assert (finding.phase, finding.leaf) == ("input", "config.loss.weights")


def test_a_batch_made_by_hand_keeps_its_ids_and_text_and_no_more():
    model, optimizer, _ = training(model=nn.Linear(4, 4, bias=False))

    def loop(state):
        update(model, optimizer, model(state["x"]))

    _described = {"x": clips(), "id": torch.arange(70, 74), "text": list("abcd"), "meta": {"path": list("wxyz")}}
    finding = failure(loop, _described | {"api_key": SECRET, "hub": {"tokens": [SECRET] * ROWS}, "other": clips()})
    assert finding.samples == ("row 1 of 4: id=71, text='b', meta.path='x'",)
    (kept,) = sw.Core.load(finding.core_path).args
    assert list(kept) == list(_described) and not holds_the_secret(finding.core_path)


def test_what_the_loop_adds_to_a_loaders_batch_is_left_out():
    model, optimizer, _ = training(model=nn.Linear(4, 4, bias=False))

    def loop(loader):
        for values in loader:
            values["api_key"] = SECRET
            update(model, optimizer, model(values["x"]))

    finding = failure(loop, DataLoader([{"x": x, "about": {"speaker": f"s{i}"}} for i, x in enumerate(clips())], ROWS))
    assert "about.speaker='s1'" in finding.samples[0] and not holds_the_secret(finding.core_path)


def test_single_samples_keep_their_text():
    model, optimizer, _ = training(model=nn.Linear(4, 4, bias=False))

    def loop(samples):
        update(model, optimizer, torch.cat([model(sample["x"]) for sample in samples]))

    finding = failure(loop, [{"x": x[None].clone(), "name": f"s{i}"} for i, x in enumerate(clips())])
    assert [sample["name"] for sample in sw.Core.load(finding.core_path).kwargs["samples"]] == ["s0", "s1", "s2", "s3"]


def test_all_that_a_model_was_given_is_kept_for_a_replay_on_a_step():
    model, optimizer, step = training()
    settings = {"mode": "train", "options": {"depth": 3, "mask": None}}
    path = failure(step, batch(3) | settings).core_path
    (kept,) = sw.Core.load(path).args
    assert {key: kept[key] for key in settings} == settings
    assert origin(sw.Guard(model, optimizer).replay(path, step)) == ORIGIN
