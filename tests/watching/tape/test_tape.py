"""The tape by itself, with no loop around it."""

import contextlib
import functools
import gc
import sys
import types
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import sapwood as sw
from sapwood._loop.training import Training
from sapwood.watching.tape import places, rows
from sapwood.watching.tape.places import Places
from sapwood.watching.tape.playback import TapeSource
from sapwood.watching.tape.tape import Escape, Tape
from tests.watching.test_findings import failure

HERE = Places().at(sys._getframe())


def record(tape, function, *args, module=None, kind="call", opaque=False, written=()):
    entry = tape.begin(function, args, {}, (HERE, module), kind, opaque=opaque, written=written)
    result = function(*args)
    tape.finish(entry, result)
    return result


def ignore(*args):
    pass


class Context:
    def __init__(self, model, attributes=0):
        self.model = model
        vars(self).update({f"setting_{number}": number for number in range(attributes)})


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


USES = {
    "called": lambda tape, model: record(tape, nn.Module.__call__, model, torch.ones(2), opaque=True),
    "its method": lambda tape, model: record(tape, model.train),
    "its forward made the call": lambda tape, model: record(tape, torch.ones, 2, module=model),
    "in a dict": lambda tape, model: record(tape, ignore, {"models": [model]}),
    "in a namespace": lambda tape, model: record(tape, ignore, types.SimpleNamespace(model=model)),
    "in an object": lambda tape, model: record(tape, ignore, Context(model)),
    "in a trainer": lambda tape, model: record(tape, ignore, Context(model, attributes=100)),
    "a method as an argument": lambda tape, model: record(tape, ignore, model.forward),
    "in a partial": lambda tape, model: record(tape, ignore, functools.partial(model, 1)),
    "its parameters": lambda tape, model: record(tape, nn.utils.clip_grad_norm_, list(model.parameters()), 1.0),
    "a parameter": lambda tape, model: record(tape, torch.matmul, torch.ones(2), model[0].weight),
}


@pytest.mark.parametrize("use", USES)
def test_a_deleted_model_is_freed_at_once(use, no_collector):
    tape, model = Tape(), nn.Sequential(nn.Linear(2, 2))
    USES[use](tape, model)
    weight = weakref.ref(model[0].weight)
    del model
    assert weight() is None and len(tape.entries) == 1


def test_a_deleted_optimizer_is_freed_at_once(no_collector):
    tape, model = Tape(), nn.Linear(2, 2)
    torch.optim.Adam(model.parameters()).step()  # torch's lazy imports hold on to the first
    optimizer = torch.optim.Adam(model.parameters())
    record(tape, optimizer.step)
    record(tape, torch.optim.Optimizer.zero_grad, optimizer)
    alive = weakref.ref(optimizer)
    del optimizer
    assert alive() is None and [entry.name for entry in tape.entries] == ["step", "zero_grad"]


def test_a_step_whose_model_is_gone_refuses_to_run():
    tape, model = Tape(), nn.Linear(2, 1)
    loss = record(tape, nn.Module.__call__, model, torch.ones(2), opaque=True)
    record(tape, torch.Tensor.backward, loss, kind="effect")
    del model
    rerun = TapeSource(tape, Training([], [])).rerun()
    with pytest.raises(LookupError, match="could not be replayed"):
        rerun.step()


def test_a_loop_on_loose_parameters_is_explained():
    weight = nn.Parameter(torch.ones(4, 4))
    assert failure(lambda: (torch.zeros(2, 4) @ weight).sqrt().sum().backward(), strict=True).op == "sqrt"


def test_after_forget_tensors_any_tensor_can_be_swapped():
    tape, weight = Tape(), nn.Parameter(torch.ones(2))
    loader = iter(DataLoader(torch.ones(2, 2)))
    tape.fields.add_batch(loader, x := next(loader))
    table = torch.from_numpy(torch.ones(1 << 18).numpy())
    made = record(tape, torch.add, x, table[:2].clone())
    record(tape, torch.sum, table)
    tape.escapes.append(Escape(tape.known(made), HERE, None))
    failed = tape.begin(ignore, (made, weight), {}, (HERE, None))
    tape.fail(failed, ValueError())
    running = tape.begin(ignore, (x, weight), {}, (HERE, None), opaque=True)
    tensors = x, made, table, weight
    assert all(map(weakref.getweakrefs, tensors))

    tape.forget_tensors()
    for tensor in tensors:
        torch.utils.swap_tensors(tensor, type(tensor)(torch.zeros(3)))
    tape.finish(running, None)
    assert tape.known(record(tape, torch.neg, made)) and len(tape.entries) == 1


def test_the_globals_of_finished_code_are_freed():
    namespace = {"torch": torch, "data": torch.ones(2)}
    with sw.watch():
        exec("torch.zeros(2)", namespace)
        alive = weakref.ref(namespace["data"])
        del namespace
        assert alive() is None


def test_generated_code_does_not_fill_the_cache(monkeypatch):
    monkeypatch.setattr(places, "_MOST_PLACES", 10)
    known, codes = Places(), []
    for number in range(100):
        code = compile(f"known.at(sys._getframe()), {number}", f"<cell {number}>", "eval")
        eval(code, {"known": known, "sys": sys})
        codes.append(weakref.ref(code))
    assert sum(code() is not None for code in codes) <= 10


def test_a_warning_is_filtered_by_its_module_and_shown_once():
    def count(block, action):
        with warnings.catch_warnings(record=True) as seen, block:
            warnings.simplefilter("always")
            warnings.filterwarnings(action, module=__name__)
            for _ in range(3):
                torch.ones(1).std() + torch.ones(1).std()
        return len(seen)

    for action, expected in ("ignore", 0), ("default", 1):
        assert count(sw.watch(), action) == count(contextlib.nullcontext(), action) == expected


class Interrupted(ValueError):
    """What a signal's handler may raise."""


@contextlib.contextmanager
def interrupted_at(line):
    """Raise at the `line`th line of the tape's own code that runs. It gives the list of what was raised."""
    folder, raised, remaining = places.__file__.removesuffix("places.py"), [], [line]

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(folder):
            return None
        remaining[0] -= event == "line"
        if remaining[0] == 0 and not raised:
            raised.append(Interrupted())
            raise raised[0]
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield raised
    finally:
        sys.settrace(previous)


def taped_step(tape, model, loader):
    x = next(loader)
    tape.fields.add_batch(loader, x)
    scaled = record(tape, torch.mul, x, 2)
    record(tape, torch.Tensor.add_, x, 1, written=[x])
    tape.shorten(effects=False)
    loss = record(tape, nn.Module.__call__, model, scaled, opaque=True)
    tape.result["loss"] = [tape.known(loss)]
    record(tape, torch.Tensor.backward, loss, kind="effect")
    tape.spend(tape.result["loss"])
    return loss.item()


def test_an_exception_at_any_line_arrives_and_leaves_the_tape_usable():
    model, loader = nn.Linear(2, 1), iter(DataLoader(torch.randn(4000, 2)))
    for line in range(1, 2000):
        tape, arrived = Tape(), []
        with interrupted_at(line) as raised:
            try:
                taped_step(tape, model, loader)
                tape.end_step()
            except Interrupted as error:
                arrived.append(error)
        assert arrived == raised, line
        if not raised:
            break
        tape.end_step()
        loss = taped_step(tape, model, loader)
        rerun = TapeSource(tape, Training([model], [])).rerun()
        args, kwargs = rerun.inputs.kept()
        assert rerun.step(*args, **kwargs)["loss"].item() == loss, line
    assert 200 < line < 1999


def test_a_batch_that_cannot_be_taken_apart_is_passed_over():
    batch = [torch.ones(2)]
    batch.append(batch)
    fields = rows.BatchFields()
    fields.add_batch(iter(DataLoader([0])), batch)
    assert fields.get(batch[0]) is None


def test_recording_a_call_takes_few_calls_of_python():
    tape, x, calls = Tape(), torch.ones(2, requires_grad=True), []
    x = record(tape, torch.mul, x, 2)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        record(tape, torch.mul, x, 2)
    finally:
        sys.setprofile(None)
    assert len(calls) <= 12, calls
