"""Each mistake under the watch and the decorator: what the note says, and that the script sees no other change."""

import re
import sys

import pytest
import torch

import sapwood as sw
from sapwood.guard import page
from sapwood.guard.explain import inquiry
from sapwood.guard.explain.evidence.witness import Witness
from sapwood.watching.witness import TapeWitness
from tests.guard.explain.mistakes import MISTAKES, mlp, plain, rows, train
from tests.guard.steps import assert_same, state_of

each_front = pytest.mark.parametrize("front", ["watch", "decorator"])
each_mistake = pytest.mark.parametrize("name", MISTAKES)


@each_front
@each_mistake
def test_the_note_leads_with_the_mistake(name, front):
    mistake = MISTAKES[name]
    error, (finding,) = train(front, *mistake.build())
    assert error.__notes__ == [f"\nSapwood: {finding}"]
    assert finding.line == mistake.line, finding
    assert [words for words in mistake.says if words not in str(finding)] == [], finding
    assert len(set(re.findall(r"mistakes\.py:\d+", str(finding)))) <= 4
    assert sw.Core.load(finding.core_path).finding == finding


@each_front
@each_mistake
def test_the_exception_and_the_state_are_those_of_a_plain_run(name, front):
    def run(front):
        torch.manual_seed(0)
        model, *rest = MISTAKES[name].build()
        error, _ = train(front, model, *rest, core_dir=None, on_fault="skip")
        return (type(error), error.args), [state_of(model), [p.grad for p in model.parameters()], torch.rand(1)]

    (plain_error, plain_state), (error, state) = run(None), run(front)
    assert error == plain_error
    assert_same(state, plain_state)


def test_the_page_of_a_core_shows_the_evidence(tmp_path):
    _, (finding,) = train("watch", *MISTAKES["a_fixed_batch_size"].build())
    page.draw(sw.Core.load(finding.core_path), tmp_path / "core.html")
    assert "the call that raised is" in (tmp_path / "core.html").read_text(encoding="utf-8")


@each_front
def test_a_size_that_has_always_varied_is_not_called_a_change(front):
    model = mlp()
    _, (finding,) = train(front, *plain(model, lambda x: model(x).view(2, -1, 2).sum(), rows(8, 4, 6, 5)))
    assert finding.op == "view" and "earlier" not in str(finding)


@each_front
def test_a_failure_of_the_search_leaves_the_exception_as_it_was(front, monkeypatch):
    monkeypatch.setattr(inquiry, "lineage_of", lambda *_, **__: 1 / 0)
    error, findings = train(front, *MISTAKES["a_fixed_batch_size"].build())
    assert type(error) is RuntimeError and not findings
    assert "could not analyse this" in error.__notes__[0]


@each_front
def test_few_healthy_steps_are_noted(front, monkeypatch):
    noted = []
    witness = TapeWitness if front == "watch" else Witness
    monkeypatch.setattr(witness, "note_healthy_step", lambda _: noted.append(None))
    model = torch.nn.Linear(4, 1)
    train(front, *plain(model, lambda x: model(x).sum(), [*rows(2) * 100, None]))
    assert len(noted) == 8


def test_an_optimizer_is_not_blamed_for_a_write_by_hand():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))

    def loss(x):
        value = model(x).sum()
        if len(x) == 3:
            with torch.no_grad():
                model[1].weight.clamp_(-0.1, 0.1)
        return value

    _, (watched,) = train("watch", *plain(model, loss, rows(8, 8, 3)))
    _, (decorated,) = train("decorator", *plain(model, loss, rows(8, 8, 3)))
    assert watched.leaf == "1.weight" and watched.line is None and "optimizer" not in str(watched)
    assert decorated.leaf == "1.weight" and decorated.op == "clamp_"


def test_a_fake_that_is_not_detached_for_the_discriminator():
    maker, judge = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()), torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(judge.parameters())

    def step(x):
        fake = maker(x)
        judges_loss = judge(fake).mean()
        judges_loss.backward()
        optimizer.step()
        (-judge(fake)).mean().backward()

    _, (finding,) = train("watch", None, None, step, rows(8))
    assert "judges_loss = judge(fake)" in finding.source[0] and "fake.detach()" in finding.fix


@each_front
def test_a_shape_that_the_compiler_refuses(front):
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(5, 1))
    compiled = torch.compile(model, backend="eager")
    _, (finding,) = train(front, *plain(model, lambda x: compiled(x).sum()))
    assert finding.because == "module 1 takes 5 features, and was given 3; that size comes from linear, in module 0"


@pytest.fixture
def lone_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="it names the loopback interface")
@each_front
def test_under_ddp_a_write_is_found_with_no_backward_pass(front, lone_rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    _, (finding,) = train(front, *plain(model, lambda x: model(x).sigmoid().add_(1).sum()))
    assert finding.op == "add_" and "sigmoid saved its result" in finding.seen[0] and not finding.reproduced


def test_a_model_that_is_moved_on_the_way_out_as_lightning_does():
    model = torch.nn.Linear(4, 1)

    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    def fit(batches):
        try:
            step(batches[0])
            model(batches[1].view(-1, 8))
        finally:
            model.cpu()

    optimizer = torch.optim.SGD(model.parameters())
    _, (finding,) = train("watch", model, optimizer, fit, [rows(8, 8)])
    assert finding.because == "the layer takes 4 features, and was given 8"


def test_a_loaders_batch_is_compared_as_it_was_before_the_loop_reshaped_it():
    model = torch.nn.Linear(4, 1)
    loader = torch.utils.data.DataLoader(torch.randn(20, 4), batch_size=8)
    _, (finding,) = train("watch", *plain(model, lambda x: model(x.view(8, -1)).sum(), loader))
    assert finding.because == "this batch has 4 rows; earlier ones had 8, and this view still asks for 8"
