"""The cost of `sapwood.watch`, and so of `sapwood run`, on a healthy loop. Two threads."""

import statistics

import torch

import sapwood as sw
from benchmarks import workloads
from benchmarks.harness import Row, median_interval, seconds
from benchmarks.memory import peak_bytes

# Each with its limit, its number of pairs, and the steps in one timing.
WORKLOADS = {
    "GPT-2": (workloads.gpt2, 1.02, 40, 2),
    "ResNet-18": (workloads.resnet18, 1.04, 40, 3),
    "MLP": (workloads.mlp, 1.25, 100, 30),
    "Rollout": (workloads.rollout, None, 20, 3),
}
_WARM = {"GPT-2": 1, "ResNet-18": 1, "MLP": 10, "Rollout": 3}


def measured(name, measure, step, batch, *, watched):
    """A watch finds the model in its first step, so the steps that are measured come after it."""
    with sw.watch(core_dir=None) if watched else torch.enable_grad():
        for _ in range(_WARM[name]):
            step(batch)
        return measure(lambda: step(batch))


def time_row(name):
    make, limit, pairs, repeat = WORKLOADS[name]
    _, _, step, batch = make()
    times = []
    for pair in range(pairs):
        order = 1 if pair % 2 else -1
        sides = [
            measured(name, lambda run: seconds(run, repeat), step, batch, watched=w) for w in (True, False)[::order]
        ]
        times.append(sides[::order])
    ratios = [ours / plain for ours, plain in times]
    note = f"peer {statistics.median(plain for _, plain in times) * 1e3:.3g} ms"
    return Row(f"{name}: watched", "plain step", statistics.median(ratios), median_interval(ratios), limit, note)


def memory_row(name):
    """The first steps of a new model. In the very first, the guard also copies up to 32 MB of the weights."""

    def peak(watched):
        model, optimizer, step, batch = WORKLOADS[name][0]()

        def loop():
            with sw.watch(core_dir=None) if watched else torch.enable_grad():
                for _ in range(5):
                    step(sw.tree.map(torch.clone, batch))

        return peak_bytes(loop, model, optimizer)

    plain = peak(False)
    return Row(f"{name}: watched, peak memory", "plain run", peak(True) / plain, None, 1.05, f"peer {plain >> 20} MiB")


def rows():
    torch.set_num_threads(2)
    yield from map(time_row, WORKLOADS)
    yield from map(memory_row, ["GPT-2", "ResNet-18", "MLP"])
