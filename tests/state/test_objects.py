import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn, optim

from sapwood._state.names import plain_name
from sapwood._state.objects import capture, restore
from sapwood._torch import unwrap


def make(width=3):
    return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.ModuleDict({"module": nn.Linear(1, 1)}))


def nested(model):
    model[0] = torch.compile(nn.DataParallel(model[0]), backend="eager")
    model[1] = nn.DataParallel(model[1])
    model[2]["module"] = nn.DataParallel(model[2]["module"])
    return torch.compile(nn.DataParallel(model), backend="eager")


def trained(optimizer_class=optim.Adam, width=3, dtype=torch.float32):
    model = nn.Linear(2, width, dtype=dtype)
    objects = {"model": model, "optimizer": optimizer_class(model.parameters(), lr=0.1)}
    train(objects)
    return objects


def train(objects):
    objects["optimizer"].zero_grad()
    objects["model"](torch.ones(2, dtype=objects["model"].weight.dtype)).square().sum().backward()
    objects["optimizer"].step()


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def tensors_of(objects):
    return copy.deepcopy([objects["model"].state_dict(), objects["optimizer"].state_dict()["state"]])


@pytest.mark.parametrize(("saver", "loader"), itertools.product([nested, lambda model: model], repeat=2))
def test_wrappers_leave_no_prefix_in_either_direction(saver, loader):
    source, target, plain = make(), make(), make().state_dict()
    values = list(source.state_dict().values())
    state = capture({"model": saver(source)})["model"]
    assert list(state) == list(plain)
    assert state._metadata == plain._metadata
    restore({"model": loader(target)}, {"model": state})
    assert_same(list(target.state_dict().values()), values)


def test_names_of_wrapped_modules():
    model = make()
    wrapped = nested(model)
    assert unwrap(wrapped) is model
    assert {plain_name(name, wrapped) for name, _ in wrapped.named_modules()} == {"", "0", "1", "2", "2.module"}


def test_other_wrappers_around_and_inside():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    source = nn.Sequential(checkpoint_wrapper(torch.compile(nn.Linear(1, 1), backend="eager")))
    scripted = torch.jit.script(nn.Sequential(nn.Linear(1, 1)))
    restore({"model": scripted}, capture({"model": source}))
    assert_same(capture({"model": scripted}), capture({"model": source}))


class Shifted:
    """A sampler that keeps its epoch to itself."""

    _epoch = 0

    def set_epoch(self, epoch):
        self._epoch = epoch

    def __iter__(self):
        return iter(range(self._epoch, self._epoch + 3))


@pytest.mark.filterwarnings("ignore::UserWarning:torchdata")
def test_a_loader_waits_for_an_epoch_that_cannot_be_read():
    from torchdata.stateful_dataloader import StatefulDataLoader

    first, second = (StatefulDataLoader(range(9), sampler=Shifted()) for _ in range(2))
    first.sampler.set_epoch(5)
    next(iter(first))
    restore({"loader": second}, capture({"loader": first}))
    second.sampler.set_epoch(5)
    assert list(second) == [6, 7]


def test_a_copy_is_independent_and_keeps_ties():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    values = {"losses": [1.0], "array": np.ones(1), "seen": {1}, "computed": model[0].bias * 0}
    states = capture({"model": model, "values": values}, copy=True)
    before = model[0].weight.detach().clone()
    nn.init.zeros_(model[0].weight), values["losses"].clear(), values["array"].fill(0), values["seen"].clear()
    assert states["model"]["0.weight"] is states["model"]["1.weight"]
    assert_same(states["model"]["0.weight"], before)
    assert [states["values"][key] for key in ("losses", "array", "seen")] == [[1.0], [1], {1}]


def test_restored_objects_do_not_alias_the_states():
    objects = trained() | {"values": {"losses": [1.0], "tensor": torch.ones(1)}}
    states = capture(objects, copy=True)
    kept = copy.deepcopy(states)
    restore(objects, states)
    train(objects)
    objects["values"]["losses"].append(2.0), objects["values"]["tensor"].zero_()
    assert_same(
        [states["model"], states["optimizer"]["state"], states["values"]],
        [kept["model"], kept["optimizer"]["state"], kept["values"]],
    )


@pytest.mark.parametrize("optimizer_class", [optim.AdamW, optim.NAdam, optim.ASGD, optim.Adafactor])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_optimizer_state_keeps_its_precision(optimizer_class, dtype):
    source, target = trained(optimizer_class, dtype=dtype), trained(optimizer_class, dtype=dtype)
    restore(target, capture(source))
    assert_same(tensors_of(target), tensors_of(source))


@pytest.mark.parametrize(
    ("name", "other", "message"),
    [
        ("model", lambda: nn.Linear(2, 3, bias=False), "'model' is missing saved values for bias"),
        ("model", lambda: nn.Sequential(nn.Linear(2, 3)), r"'model' has no place for 0\.weight, 0\.bias"),
        ("model", lambda: nn.Linear(2, 4), r"another shape for weight \(saved \[4, 2\], here \[3, 2\]\), bias"),
        ("optimizer", lambda: trained(optim.SGD)["optimizer"], "'optimizer' is missing saved values for betas"),
        ("optimizer", lambda: trained(width=4)["optimizer"], r"state\.0\.exp_avg \(saved \[4, 2\], here \[3, 2\]\)"),
        ("optimizer", lambda: optim.Adam(make().parameters()), r"param_groups of \[2\] parameters, saved \[6\]"),
    ],
)
def test_a_mismatch_names_the_keys_and_changes_nothing(name, other, message):
    objects = trained()
    before = tensors_of(objects)
    with pytest.raises(ValueError, match=message):
        restore(objects, capture(trained() | {name: other()}))
    assert_same(tensors_of(objects), before)


def test_an_object_that_refuses_its_state_undoes_the_others():
    objects = trained() | {"norm": nn.BatchNorm1d(2, affine=False)}
    before = tensors_of(objects)
    with pytest.raises(ValueError, match=r"'norm' refused its state .* size mismatch for running_mean"):
        restore(objects, capture(trained() | {"norm": nn.BatchNorm1d(3, affine=False)}))
    assert_same(tensors_of(objects), before)


def test_names_must_be_there_but_may_be_left_out():
    source, model = trained(), nn.Linear(2, 3)
    with pytest.raises(ValueError, match="no state is named 'net', only 'model', 'optimizer'"):
        restore({"net": model}, capture(source))
    restore({"model": model}, capture(source))
    assert_same(model.weight, source["model"].weight)


def test_another_scheduler_is_a_mismatch():
    step = optim.lr_scheduler.StepLR(trained()["optimizer"], 3)
    cosine = optim.lr_scheduler.CosineAnnealingLR(trained()["optimizer"], 3)
    with pytest.raises(ValueError, match="missing saved values for step_size, gamma"):
        restore({"scheduler": step}, capture({"scheduler": cosine}))


def test_a_dict_is_refilled_and_what_others_hold_stays_the_same_object():
    temperature, generator = nn.Parameter(torch.ones(())), torch.Generator().manual_seed(0)
    values = {"epoch": 1, "temperature": temperature, "sources": [generator]}
    states = capture({"values": values}, copy=True)
    expected = torch.rand(1, generator=generator)
    values.update(epoch=2, later=True), nn.init.zeros_(temperature)
    restore({"values": values}, states)
    assert list(values) == ["epoch", "temperature", "sources"]
    assert (values["epoch"], temperature.item()) == (1, 1)
    assert values["temperature"] is temperature
    assert_same(torch.rand(1, generator=generator), expected)


def test_a_lazy_module_takes_its_shape_from_the_state():
    source, lazy = nn.Linear(2, 3), nn.LazyLinear(3)
    restore({"model": lazy}, capture({"model": source}))
    assert_same(lazy.weight, source.weight)


def test_objects_without_state_are_refused():
    with pytest.raises(TypeError, match=r"object 'epoch': expected state_dict.* found int; put plain values in a dict"):
        capture({"epoch": 3})
    with pytest.raises(TypeError, match="use torchdata's StatefulDataLoader"):
        capture({"loader": torch.utils.data.DataLoader([1])})
