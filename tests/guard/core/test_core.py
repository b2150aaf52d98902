import collections
import dataclasses
import errno
import logging
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import sapwood as sw
from sapwood._state import file as stored
from sapwood.cli.main import main
from sapwood.guard.core import contents as cores
from tests.guard import cases
from tests.guard.steps import ORIGIN, Model, assert_same, batch, fault, origin, state_of, training

STORED = Path(__file__).parents[2] / "stored"


@pytest.fixture
def failed():
    model, optimizer, step = training()
    guard = sw.Guard(model, optimizer)
    guard(step)(batch())
    return model, optimizer, step, guard, fault(guard(step), batch=batch(3))


def rewritten(path, **changes):
    content = {k: v for k, v in stored.read(path, "core", 1).items() if k not in ("format", "version")}
    stored.write("rewritten", "core", changes.pop("version", 1), content | changes)
    return "rewritten"


def test_what_a_core_holds(failed):
    model, optimizer, _, _, finding = failed
    core = sw.Core.load(finding.core_path)
    assert core.finding == finding and core.finding.core_path == finding.core_path
    assert core.args == () and core.kwargs["batch"]["x"].equal(batch(3)["x"])
    assert core.versions["torch"] == torch.__version__
    assert core.operator == "aten.div.Tensor" and core.origin_inputs["other"][3] == 0
    assert core.rerun_op().isinf().nonzero().tolist() == [[3]]
    operators = core.program.blocks[0].operators
    assert (operators[core.way[0]].type, operators[core.way[0]].line) == ("aten.div.Tensor", finding.line)
    new, new_optimizer, step = training(lr=5.0)
    core.restore(new, new_optimizer)
    assert_same(state_of(new, new_optimizer), state_of(model, optimizer))
    step(**core.kwargs)
    assert new.encoder.weight.isnan().any()


def test_replay_tells_whether_a_fix_works_and_puts_the_live_state_back(failed):
    model, optimizer, step, guard, finding = failed
    guard(step)(batch())

    def live():
        return state_of(model, optimizer, guard), torch.get_rng_state(), [p.grad.clone() for p in model.parameters()]

    before = live()
    assert origin(guard.replay(finding.core_path, step)) == ORIGIN
    assert origin(guard.replay(finding.core_path, sw.Guard(model, optimizer)(step))) == ORIGIN
    model.length.eps = 1e-6
    assert guard.replay(sw.Core.load(finding.core_path), guard(step)) is None
    with pytest.raises(ZeroDivisionError):
        guard.replay(finding.core_path, lambda batch: step(batch) + 1 / 0)
    assert_same(live(), before)
    assert guard.findings == [finding] and os.listdir("cores") == ["step-1"]


def test_another_eps_is_a_fix():
    model, optimizer, step, batches = cases.adam_eps_underflow_fp16()
    guarded = sw.Guard(model, optimizer, snapshot=True)(step)
    path = fault(lambda: [guarded(b) for b in batches]).core_path
    optimizer.param_groups[0]["eps"] = 1e-4
    assert sw.Guard(model, optimizer).replay(path, step) is None
    model, optimizer, step = training(torch.optim.Adam, model, eps=1e-4)
    assert sw.Guard(model, optimizer).replay(path, step) is None


def test_a_core_that_does_not_fit_changes_nothing(failed):
    core = sw.Core.load(failed[-1].core_path)
    with pytest.raises(ValueError, match=r"encoder\.weight"):
        core.restore(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"holds 1 model\(s\), and 2 were given"):
        core.restore([Model(), Model()])


def test_no_folder_no_file():
    assert fault(sw.Guard([], core_dir=None)(torch.log), -torch.ones(1)).core_path is None
    assert os.listdir() == []


def test_a_full_disk_does_not_hide_the_finding(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    finding = fault(sw.Guard([])(torch.log), -torch.ones(1))
    assert (finding.op, finding.core_path, os.listdir("cores")) == ("log", None, [])
    assert "no core was written to cores: [Errno 28] No space left" in str(finding)


def test_an_optimizer_that_will_not_give_its_state():
    model, optimizer, step = training()
    optimizer.state_dict = lambda: 1 / 0
    guard = sw.Guard(model, optimizer)
    finding = fault(guard(step), batch(3))
    assert "the state of optimizer 0" in str(finding) and origin(guard.replay(finding.core_path, step)) == ORIGIN


def test_an_input_that_cannot_be_stored():
    model, optimizer, inner = training()
    guard = sw.Guard(model, optimizer)

    def step(model, batch, lock=None):
        return inner(batch)

    assert origin(guard.replay(fault(guard(step), model, batch(3)).core_path, step)) == ORIGIN
    finding = fault(guard(step), model, batch(3), threading.Lock())
    assert origin(finding) == ORIGIN and "cannot be stored: args.2 (lock)" in str(finding)
    with pytest.raises(ValueError, match="lacks the argument 2"):
        guard.replay(finding.core_path, step)


Pair = collections.namedtuple("Pair", "x name")


@dataclasses.dataclass
class Sample:
    pair: Pair


def test_loads_without_the_users_code():
    path = fault(sw.Guard([])(lambda s: s.pair.x.log()), Sample(Pair(-torch.ones(1), "a"))).core_path
    assert type(sw.Core.load(path).args[0]) is Sample
    code = f"import sapwood as sw; c = sw.Core.load({str(path)!r}); print(c.args[0].pair.name, c.rerun_op())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "a tensor([nan])\n"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: data[:9000] + bytes([data[9000] ^ 1]) + data[9001:], "damaged"),
        (lambda data: b"", "not a Sapwood core"),
    ],
)
def test_a_damaged_core(failed, change, words):
    path = failed[-1].core_path
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=f"step-1 is {words}"):
        sw.Core.load(path)


def test_a_newer_or_malformed_core(failed):
    with pytest.raises(ValueError, match=r"newer than .* upgrade Sapwood"):
        sw.Core.load(rewritten(failed[-1].core_path, version=cores.VERSION + 1))
    with pytest.raises(ValueError, match="is damaged"):
        sw.Core.load(rewritten(failed[-1].core_path, finding=3))


@pytest.mark.parametrize(
    "name",
    [
        "aten.from_file.default",
        "aten.save.default",
        "aten._print.default",
        "aten.log.__class__",
        "c10d.send.default",
    ],
)
def test_rerun_op_runs_only_pure_tensor_operators(failed, name):
    path = rewritten(failed[-1].core_path, origin={"operator": name, "args": ("made",), "kwargs": {}})
    with pytest.raises(ValueError, match="not one of torch's pure tensor operators"):
        sw.Core.load(path).rerun_op()


def test_rerun_op_leaves_the_recorded_inputs_alone():
    core = sw.Core.load(fault(sw.Guard([])(lambda x: x.log_()), torch.zeros(())).core_path)
    assert core.rerun_op() == core.rerun_op() == -torch.inf


def test_an_input_has_no_operator_to_rerun():
    core = sw.Core.load(fault(sw.Guard([])(torch.log), torch.tensor(torch.nan)).core_path)
    with pytest.raises(ValueError, match=r"no operator to run again.*guard\.replay"):
        core.rerun_op()


@pytest.mark.parametrize("dump_errors", [False, True])
def test_another_exception_is_raised_unchanged(dump_errors, caplog):
    model, optimizer, _ = training()
    error = KeyError("label")

    @sw.Guard(model, optimizer, dump_errors=dump_errors)
    def step(batch):
        model(batch)
        batch["x"].zero_()
        raise error

    with pytest.raises(KeyError) as caught, caplog.at_level(logging.ERROR):
        step(batch())
    assert caught.value is error and not hasattr(error, "__notes__") and model.norm.num_batches_tracked == 1
    assert Path("cores").exists() == dump_errors
    if dump_errors:
        core = sw.Core.load("cores/step-0")
        assert core.args[0]["x"].equal(batch()["x"]) and "raise error" in str(core.finding)
        assert "step 0 raised KeyError: 'label'" in caplog.text and "cores/step-0" in caplog.text
        core.restore(model)
        assert model.norm.num_batches_tracked == 0


def test_a_core_of_format_version_1_opens_whole():
    core = sw.Core.load(STORED / "core-v1")
    assert (core.finding.op, core.finding.rows, core.rerun_op().isinf().sum()) == ("sqrt", [3], 1)
    assert core.program.blocks[0].operators[core.way[0]].type == "aten.div.Tensor"
    model, optimizer, step = training()
    assert origin(sw.Guard(model, optimizer).replay(core, step)) == ORIGIN


def test_a_stored_core_of_a_watch_opens_with_its_history_and_names():
    core = sw.Core.load(STORED / "core-v1-watch")
    assert (core.finding.op, core.finding.indices, core.contents["models"]) == ("sqrt", [13], ("model",))
    assert [step.outcome for step in core.history] == ["ok", "ok", "ok", "failed"]
    assert core.forward_inputs and core.rerun_op().isinf().sum() == 1
    model = torch.nn.Linear(2, 2, bias=False)
    core.restore(model, torch.optim.SGD(model.parameters(), lr=0.01))
    assert model.weight.equal(core.contents["states"]["model 0"]["weight"])


def score(x, **settings):
    return x


def step_with_credentials(x):
    settings = {"password": "made-up-one", "key": "image"}
    return score(x, **settings, api_key="made-up-two").log()


def page_of(core):
    pytest.importorskip("pygraphviz")
    assert main(["draw", str(core), "-o", "page.html"]) == 0
    return Path("page.html").read_text(encoding="utf-8")


def test_credentials_in_the_source_reach_neither_core_nor_page():
    path = fault(sw.Guard([])(step_with_credentials), -torch.ones(1)).core_path
    core = sw.Core.load(path)
    assert 'api_key="***").log()' in core.finding.source[0]
    assert '{"password": "***", "key": "image"}' in core.sources[__file__][core.finding.line - 1]
    assert b"made-up" not in path.read_bytes() and "made-up" not in page_of(path)


def test_the_page_of_an_older_core_is_masked_too(monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(cores, "masked", str)
        path = fault(sw.Guard([])(step_with_credentials), -torch.ones(1)).core_path
    page = page_of(path)
    assert b"made-up" in path.read_bytes() and "made-up" not in page and "image" in page
