"""The cost of `sapwood.watch`, and so of `sapwood run`, on a healthy loop. Two threads."""

import contextlib
import statistics

import torch

import sapwood as sw
from benchmarks import floors, workloads
from benchmarks.harness import Row, median_interval, seconds
from benchmarks.memory import peak_bytes

# Each with its limit, its number of pairs, and the steps in one timing.
WORKLOADS = {
    "GPT-2": (workloads.gpt2, 1.01, 40, 2),
    "ResNet-18": (workloads.resnet18, 1.03, 40, 3),
    "MLP": (workloads.mlp, 1.25, 100, 30),
    "Rollout": (workloads.rollout, 3.0, 20, 3),
}
_WARM = {"GPT-2": 3, "ResNet-18": 3, "MLP": 10, "Rollout": 3}


def watch(model, optimizer):
    return sw.watch(core_dir=None)


def plain(model, optimizer):
    return contextlib.nullcontext()


def time_row(name, device="cpu", block=watch, work="watched"):
    """A watch finds the model in its first step, so the steps that are measured come after it."""
    make, limit, pairs, repeat = WORKLOADS[name]
    with torch.device(device):
        model, optimizer, step, batch = make()

    def measured(block):
        with block(model, optimizer):
            for _ in range(_WARM[name]):
                step(batch)
            return seconds(lambda: step(batch), repeat)

    times = []
    for pair in range(pairs):
        order = 1 if pair % 2 else -1
        times.append([measured(side) for side in (block, plain)[::order]][::order])
    ratios = [ours / theirs for ours, theirs in times]
    note = f"peer {statistics.median(theirs for _, theirs in times) * 1e3:.3g} ms"
    limit = limit if block is watch and device == "cpu" else None
    return Row(f"{name}: {work}", "plain step", statistics.median(ratios), median_interval(ratios), limit, note)


def memory_row(name):
    """The first steps of a new model. In the very first, the guard also copies up to 32 MB of the weights."""

    def peak(watched):
        model, optimizer, step, batch = WORKLOADS[name][0]()

        def loop():
            with sw.watch(core_dir=None) if watched else torch.enable_grad():
                for _ in range(5):
                    step(sw.tree.map(torch.clone, batch))

        return peak_bytes(loop, model, optimizer)

    peer = peak(False)
    return Row(f"{name}: watched, peak memory", "plain run", peak(True) / peer, None, 1.05, f"peer {peer >> 20} MiB")


def rows():
    torch.set_num_threads(2)
    yield from map(time_row, WORKLOADS)
    for name in ("MLP", "Rollout"):
        yield time_row(name, block=floors.watch, work="a hand-written floor for the watch")
    yield from map(memory_row, ["GPT-2", "ResNet-18", "MLP"])
