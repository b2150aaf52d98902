"""The record of a run, and `on_finding`."""

import json
import os
import pickle
from pathlib import Path

import pytest
import torch

import sapwood as sw
from sapwood.cli.main import main
from sapwood.watching import record
from tests.guard.steps import batch, training

PATH = Path("cores/record.jsonl")


def entries():
    def refuse(name):
        raise AssertionError(f"{name} is no JSON")

    return [json.loads(line, parse_constant=refuse) for line in PATH.read_text().splitlines()]


def test_findings_are_written_as_they_come_with_the_steps_before_them():
    step = training()[2]
    with sw.watch(on_fault="skip") as guard:
        for number in range(7):
            step(batch(3) if number in (2, 5) else batch())
            if number == 2:
                assert [entry["kind"] for entry in entries()] == ["start", "history", "finding"]
    found = [entry for entry in entries() if entry["kind"] == "finding"]
    assert [(entry["step"], entry["op"], entry["rows"]) for entry in found] == [(2, "sqrt", [3]), (5, "sqrt", [3])]
    assert found[0]["text"] == str(guard.findings[0]) and entries()[-1]["text"] == "the script ended at step 7"
    assert [step["step"] for entry in entries() for step in entry.get("steps", ())] == list(range(7))


def test_a_spike_and_a_roll_back_are_written():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    with sw.watch(rollback=5):
        for number in range(45):
            optimizer.zero_grad()
            (model(torch.randn(32, 4)) - (100 if number == 30 else 1)).square().mean().backward()
            optimizer.param_groups[0]["lr"] = float("inf") if number == 40 else 1e-4
            optimizer.step()
    found = {entry["kind"]: entry for entry in entries()}
    assert found["spike"]["step"] == 30 and found["rollback"]["rolled_back_to"] < found["rollback"]["step"]


def test_a_run_with_nothing_to_report_writes_nothing():
    with pytest.raises(KeyError), sw.watch():
        training()[2](batch())
        raise KeyError
    assert not os.listdir()


def test_a_torn_line_spoils_neither_the_reading_nor_the_next_run(capsys):
    for _ in range(2):
        with pytest.raises(sw.NonFiniteError), sw.watch():
            training()[2](batch(3))
        PATH.write_bytes(PATH.read_bytes()[:-20])
    assert main(["show", str(PATH)]) == 0
    shown = capsys.readouterr().out
    assert shown.count("backward of sqrt") == shown.count("No end is recorded") == 2 and "2 lines" in shown


def test_the_stored_sample_is_read_and_a_newer_one_refused():
    sample = Path(__file__).parents[1] / "stored" / "record-v1.jsonl"
    shown = record.summarise(sample)
    assert "finding at step 2" in shown and "hang at step 4" in shown and "No end" not in shown
    Path("newer").write_text(sample.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="version 2; upgrade"):
        record.summarise("newer")


def test_a_record_that_cannot_be_written_costs_one_message(capsys):
    PATH.mkdir(parents=True)
    step = training()[2]
    with sw.watch(on_fault="skip") as guard:
        step(batch(3))
        step(batch(3))
    assert len(guard.findings) == 2 and capsys.readouterr().err.count("record cannot be written") == 1


@pytest.mark.parametrize("on_fault", ["skip", "warn"])
@pytest.mark.parametrize("is_watch", [False, True])
def test_on_finding_gets_each_finding(is_watch, on_fault):
    model, optimizer, step = training()
    seen = []
    if is_watch:
        with sw.watch(on_fault=on_fault, on_finding=seen.append) as guard:
            step(batch(3))
    else:
        guard = sw.Guard(model, optimizer, on_fault=on_fault, on_finding=seen.append)
        guard(step)(batch(3))
    assert len(seen) == 1 and seen == guard.findings and seen[0].core_path.exists()
    assert type(pickle.loads(pickle.dumps(guard.findings))) is list


def test_an_error_of_on_finding_does_not_hide_the_fault(caplog):
    with pytest.raises(sw.NonFiniteError), sw.watch(on_finding=lambda finding: 1 / 0):
        training()[2](batch(3))
    assert "ZeroDivisionError" in caplog.text and "finding" in [entry["kind"] for entry in entries()]
    with pytest.raises(TypeError, match="on_finding: expected a function"):
        sw.watch(on_finding="slack")
