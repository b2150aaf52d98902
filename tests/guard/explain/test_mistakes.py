"""Each mistake under the watch and the decorator: what the note says, and that the script sees no other change."""

import re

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
    assert "could not look into this" in error.__notes__[0]


@each_front
def test_few_healthy_steps_are_noted(front, monkeypatch):
    noted = []
    witness = TapeWitness if front == "watch" else Witness
    monkeypatch.setattr(witness, "note_healthy_step", lambda _: noted.append(None))
    model = torch.nn.Linear(4, 1)
    train(front, *plain(model, lambda x: model(x).sum(), [*rows(2) * 100, None]))
    assert len(noted) == 8
