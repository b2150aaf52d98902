"""The guard's cost on a healthy step, and the time and memory that it takes to explain a fault. Two threads."""

import statistics
import tempfile
import time

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import sapwood as sw
from benchmarks import floors, workloads
from benchmarks.harness import Row, compare, median_interval, seconds
from benchmarks.memory import peak_bytes

# Each with its limit, its number of pairs, and the steps in one timing.
WORKLOADS = {
    "GPT-2": (workloads.gpt2, 1.01, 100, 1),
    "ResNet-18": (workloads.resnet18, 1.025, 100, 1),
    "MLP": (workloads.mlp, 1.15, 300, 10),
}


def with_anomaly_detection(step, batch):
    with torch.autograd.set_detect_anomaly(True):
        step(batch)


def with_isfinite_loop(model, optimizer, step, batch):
    """What people write by hand: look at each gradient before the update, and at each weight after it."""

    def check(tensors):
        if not all(torch.isfinite(tensor).all() for tensor in tensors):
            raise FloatingPointError

    with optimizer.register_step_pre_hook(lambda *_: check(p.grad for p in model.parameters())):
        check([step(batch), *model.parameters(), *model.buffers()])


def own_time(work, model, optimizer, step, batch, steps, limit=None):
    """A guarded step over the same step less the time inside the guard, which the noise between steps cannot blur."""
    inside = []

    def stamp(*_):
        inside.append(time.perf_counter())

    def stamped(batch):
        stamp()
        with register_optimizer_step_pre_hook(stamp):  # this one runs after the guard's
            loss = step(batch)
        stamp()
        return loss

    guarded, ratios = sw.Guard(model, optimizer, core_dir=None)(stamped), []
    guarded(batch)
    with register_optimizer_step_pre_hook(stamp):
        for _ in range(steps):
            inside.clear()
            whole = seconds(lambda: guarded(batch))
            start, hook, update, end = inside
            ratios.append(whole / (hook - start + end - update))
    size = f"{sw.run.count_parameters(model) / 1e6:.1f}M parameters in {len(list(model.parameters()))} tensors"
    peer = "itself less the guard's time"
    return Row(
        f"{work}: guarded, timed from inside", peer, statistics.median(ratios), median_interval(ratios), limit, size
    )


def placed(name, device):
    with torch.device(device):
        return WORKLOADS[name][0]()


def healthy(name, device="cpu"):
    _, limit, pairs, repeat = WORKLOADS[name]
    model, optimizer, step, batch = placed(name, device)
    limit = limit if device == "cpu" else None
    guarded = sw.Guard(model, optimizer, core_dir=None)(step)
    for _ in range(3):
        guarded(batch)
    for work, ours, bar, count in [
        ("guarded", lambda: guarded(batch), limit, pairs),
        ("a hand-written floor for the guard", lambda: floors.guarded(model, optimizer, step, batch), None, pairs // 2),
        ("control (the plain step)", lambda: step(batch), None, pairs // 2),
        ("isfinite loop", lambda: with_isfinite_loop(model, optimizer, step, batch), None, pairs // 12),
        ("detect_anomaly", lambda: with_anomaly_detection(step, batch), None, pairs // 12),
    ]:
        yield compare(f"{name}: {work}", ours, "plain step", lambda: step(batch), limit=bar, pairs=count, repeat=repeat)
    if device == "cpu":  # elsewhere the time in the guard is mostly the wait for the step's own kernels
        yield own_time(name, model, optimizer, step, batch, pairs * repeat // 6)


def scaled():
    """The cost with ten times GPT-2's parameters, in as many tensors, and with ten times its tensors."""
    for work, shape in {"10x the parameters": (4, 896), "10x the tensors": (44, 64)}.items():
        yield own_time(f"GPT-2, {work}", *workloads.gpt2(*shape), steps=10, limit=1.02)


def poisoned(batch):
    return batch | {"count": batch["count"].index_fill(0, torch.tensor(5, device=batch["count"].device), 0)}


def explain(guarded, batch):
    try:
        guarded(poisoned(batch))
    except sw.NonFiniteError as error:
        assert (error.finding.op, error.finding.rows) == ("div", [5]) and error.core_path
    else:
        raise AssertionError("no fault")


def fault_time(name, device="cpu"):
    model, optimizer, step, batch = placed(name, device)
    with tempfile.TemporaryDirectory() as cores:
        guarded = sw.Guard(model, optimizer, core_dir=cores)(step)
        ours, plain = lambda: explain(guarded, batch), lambda: step(batch)
        plain(), plain()
        ratios = [seconds(ours) / seconds(plain, 3) for _ in range(5)]
    limit = 20 if device == "cpu" else None
    note = f"with its rows and core; {min(ratios):.1f} to {max(ratios):.1f}"
    return Row(f"{name}: time to explain a fault", "plain step", statistics.median(ratios), None, limit, note)


def fault_memory(name):
    model, optimizer, step, batch = placed(name, "cpu")
    step(batch)
    plain = peak_bytes(lambda: step(batch), model, optimizer)
    with tempfile.TemporaryDirectory() as cores:
        guarded = sw.Guard(model, optimizer, core_dir=cores)(step)
        ours = peak_bytes(lambda: explain(guarded, batch), model, optimizer)
    return Row(f"{name}: memory to explain a fault", "plain step", ours / plain, None, 1.3, f"peer {plain >> 20} MiB")


def rows():
    torch.set_num_threads(2)
    for name in WORKLOADS:
        yield from healthy(name)
    yield from scaled()
    for name in ("GPT-2", "ResNet-18"):
        yield fault_time(name)
        yield fault_memory(name)
