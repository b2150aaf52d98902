import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

import sapwood as sw
from tests.guard.steps import ORIGIN, Model, batch, fault, origin, training

# Dynamo hides this warning of its own, unless warnings are errors.
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def counting(runs):
    def backend(graph, inputs):
        runs.append("compiled")
        return lambda *args: (runs.append("ran"), graph(*args))[1]

    return backend


@pytest.mark.parametrize("fullgraph", [False, True])
def test_no_break_no_recompile_and_still_compiled_after_a_skip(fullgraph):
    runs = []
    model, optimizer, step = training(model=torch.compile(Model(), backend=counting(runs), fullgraph=fullgraph))
    guard = sw.Guard(model, optimizer, on_fault="skip")
    for bad in [(), (), (3,), ()]:
        guard(step)(batch(*bad))
    assert runs == ["compiled"] + ["ran"] * 4 and not counters["graph_break"]
    (finding,) = guard.findings
    assert origin(finding) == ORIGIN and finding.rows == [3] and "_orig_mod" not in str(finding)


def test_a_whole_compiled_step_compiles_as_it_does_unguarded():
    def frames(guarded):
        torch.compiler.reset()
        backend = CompileCounterWithBackend("aot_eager")
        model, optimizer, step = training(torch.optim.SGD)
        step = torch.compile(step, backend=backend)
        step = sw.Guard(model, optimizer)(step) if guarded else step
        for _ in range(4):
            step(batch())
        return backend.frame_count, step

    (plain, _), (guarded, step) = frames(False), frames(True)
    assert guarded == plain and origin(fault(step, batch(3))) == ORIGIN


@pytest.mark.slow
def test_inductor():
    model = Model()
    model.length = torch.compile(model.length, fullgraph=True)
    model, optimizer, step = training(model=model)
    guarded = sw.Guard(model, optimizer)(step)
    guarded(batch())
    assert origin(fault(guarded, batch(3))) == ORIGIN
    assert guarded(batch()).isfinite() and counters["stats"]["unique_graphs"] == 1


def test_a_fault_of_the_compiled_run_alone():
    def broken(graph, inputs):
        return lambda *args: [output / 0 for output in graph(*args)]

    model, optimizer, step = training(model=torch.compile(Model(), backend=broken))
    finding = fault(sw.Guard(model, optimizer)(step), batch())
    assert not finding.reproduced and finding.op is None and "only the compiled run fails" in str(finding)


def test_a_guarded_step_can_be_compiled():
    runs = []
    model, optimizer, step = training(torch.optim.SGD)
    step = torch.compile(sw.Guard(model, optimizer)(step), backend=counting(runs))
    step(batch())
    assert "ran" in runs and origin(fault(step, batch(3))) == ORIGIN
