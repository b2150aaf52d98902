"""Real CUDA graphs under the watch and the decorator."""

import contextlib
import subprocess
import sys

import pytest
import torch
from torch import nn

import sapwood as sw
from tests.guard.steps import assert_same

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


def network(dropout=0.1):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Dropout(dropout), nn.Tanh(), nn.Linear(16, 8)).cuda()


def batches(count, bad=None):
    values = torch.randn(count, 4, 8, generator=torch.Generator().manual_seed(1))
    if bad is not None:
        values[bad, 2, 0] = torch.nan
    return values.cuda()


def warm_up(step):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)


def whole_step_captured(wrap=lambda model, optimizer, step: step):
    model, x = network(), batches(1)[0]
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)

    def step():
        optimizer.zero_grad()
        (model(x) + torch.rand(8, device="cuda")).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    step = wrap(model, optimizer, step)
    warm_up(step)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    for values in batches(5):
        x.copy_(values)
        graph.replay()
    return model.state_dict()


def test_a_whole_step_is_captured_as_without_the_watch_and_is_said_to_be_unwatched(caplog):
    with sw.watch() as guard:
        watched = whole_step_captured()
    assert_same(watched, whole_step_captured())
    assert not guard.findings and len(guard.history) == 3
    assert caplog.text.count("replays of that graph are not watched") == 1 and "fail" not in caplog.text


def test_a_guarded_step_can_be_captured():
    guarded = whole_step_captured(lambda model, optimizer, step: sw.Guard(model, optimizer)(step))
    assert_same(guarded, whole_step_captured())


def test_a_skip_leaves_the_graphs_gradients_in_place():
    model, x, moved = network(dropout=0), batches(1)[0], []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with sw.watch(on_fault="skip") as guard:
        warm_up(lambda: (optimizer.zero_grad(), model(x).square().mean().backward(), optimizer.step()))
        optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            model(x).square().mean().backward()
        for values in batches(6, bad=2):
            before = model[0].weight.detach().clone()
            x.copy_(values)
            graph.replay()
            optimizer.step()
            moved.append(not model[0].weight.equal(before))
    assert moved == [True, True, False, True, True, True]
    (finding,) = guard.findings
    assert finding.origin.startswith("not watched") and finding.op is None


def trained(prepare, bad=None):
    model = prepare(plain := network())
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for number, x in enumerate(batches(12, bad)):
        model(x).square().mean().backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return plain.state_dict()


def graphed(model):
    return torch.cuda.make_graphed_callables(model, (batches(1)[0],))


def test_graphed_callables_train_as_without_the_watch():
    with sw.watch() as guard:
        watched = trained(graphed)
    assert_same(watched, trained(graphed))
    assert not guard.findings and len(guard.history) == 6


def test_a_nan_through_a_graphed_callable_is_kept_from_the_weights():
    with sw.watch(on_fault="skip") as guard:
        weights = trained(graphed, bad=7)
    assert len(guard.findings) == 1 and all(weight.isfinite().all() for weight in weights.values())


@pytest.mark.parametrize("bad", [None, 7])
def test_inductors_graphs_overwrite_the_loss_of_each_micro_batch(bad):
    def run(block):
        torch.compiler.reset()
        with block as guard:
            model = network(dropout=0)
            loss_of = torch.compile(lambda x: model(x).square().mean(), mode="reduce-overhead")
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for parameter in model.parameters():
                parameter.grad = torch.zeros_like(parameter)
            for number, x in enumerate(batches(12, bad)):
                torch.compiler.cudagraph_mark_step_begin()
                loss_of(x).backward()
                if number % 2:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=False)
        return model.state_dict(), guard

    weights, guard = run(sw.watch(on_fault="skip"))
    if bad is None:
        assert_same(weights, run(contextlib.nullcontext())[0])
    assert [(finding.phase, finding.rows) for finding in guard.findings] == ([] if bad is None else [("input", [2])])
    assert len(guard.history) == 6 and all(weight.isfinite().all() for weight in weights.values())


def test_a_script_that_stays_on_the_cpu_never_initialises_cuda(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch\n"
        "model = torch.nn.Linear(2, 1)\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "for x in torch.ones(3, 2), torch.zeros(3, 2):\n"
        "    model(x.log() * torch.rand(2)).sum().backward()\n"
        "    optimizer.step()\n"
        "print(torch.cuda.is_initialized())\n"
    )
    command = [sys.executable, "-m", "sapwood", "run", "--on-fault", "skip", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "False\n" and "found 1 fault" in done.stderr
