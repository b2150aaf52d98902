"""The events of each shape of loop, and the counts that the watch and the check take from them."""

import functools
import inspect

import pytest
import torch

import sapwood as sw
from sapwood._loop.listeners import listening
from tests.loop.hearing import Hearing
from tests.watching import loops

BACKWARD, STEP = "Backward of 1 loss", ["OptimizerStep", "Update"]
PLAIN = ["ZeroGrad", "Forward", BACKWARD, *STEP]
BY_HAND = [BACKWARD, "Write to weights", "Update by hand"]
GAN = [
    *[
        "Batch",
        "ZeroGrad of a module",
        "Forward",
        "Forward",
        BACKWARD,
        "Forward",
        "Forward",
        "Forward",
        BACKWARD,
        *STEP,
    ],
    *["ZeroGrad of a module", "Forward", "Forward", BACKWARD, *STEP],
]


def language(micro_batch, update):
    return [name for step in range(8) for name in ["Forward"] * (step % 3 == 0) + micro_batch * 2 + update]


# Each loop with its events, and its number of updates.
LOOPS = {
    loops.autoencoder: (["Batch", *PLAIN] * 6 + ["Batch"], 6),
    loops.gan: (GAN * 6 + ["Batch"], 12),
    loops.language: (language(["Forward", BACKWARD], ["Clip", *STEP, "ZeroGrad"]), 8),
    functools.partial(loops.language, scale=4.0): (
        language(
            ["Forward", "Scaling scale", BACKWARD],
            ["Scaling unscale_", "Clip", "Scaling step", *STEP, "Scaling update", "ZeroGrad"],
        ),
        8,
    ),
    loops.policy: ((["Forward"] * 48 + ["Forward", "Forward", "ZeroGrad", BACKWARD, *STEP] * 3) * 2, 6),
    loops.by_hand: (["ZeroGrad of a module", "Forward", *BY_HAND] * 4, 4),
    loops.functional: (["Forward", *BY_HAND] * 4, 4),
    loops.without_modules: ([BACKWARD, "Write to weights", "Write to gradients", "Update by hand"] * 4, 4),
    loops.with_closure: (["OptimizerStep", "Closure", "ZeroGrad", "Forward", BACKWARD, "Update"] * 4, 4),
    loops.checkpointed: (["ZeroGrad", "Forward", "Forward", BACKWARD, "Forward", *STEP] * 4, 4),
    functools.partial(loops.checkpointed, reentrant=True): (
        ["ZeroGrad", "Forward", "Forward", BACKWARD, "Forward", "Backward inside another", *STEP] * 4,
        4,
    ),
    loops.returning_a_distribution: (PLAIN * 4, 4),
    loops.recurrent: (PLAIN * 4, 4),
    loops.with_a_loss_in_an_attribute: (PLAIN * 4, 4),
    loops.with_features_from_a_hook: (PLAIN * 4, 4),
    loops.sharpness_aware: ((["ZeroGrad", "Forward", BACKWARD, "Write to weights"] * 2 + STEP) * 4, 4),
    loops.updating_inside_backward: (["Forward", BACKWARD, *STEP, "ZeroGrad"] * 4, 4),
}


def test_every_loop_is_pinned():
    functions = [function for _, function in inspect.getmembers(loops, inspect.isfunction)]
    healthy = {f for f in functions if (bad := inspect.signature(f).parameters.get("bad")) and not bad.default}
    assert healthy <= LOOPS.keys()


@pytest.mark.parametrize("loop", LOOPS)
def test_the_events_and_the_updates(loop):
    torch.manual_seed(0)
    heard, updates = LOOPS[loop]
    with listening(hearing := Hearing()), (watch := sw.watch(core_dir=None)) as guard:
        loop()
    with sw.check() as report:
        loop()
    assert hearing.heard == heard
    assert watch.loop.updates == report.updates == len(guard.history) == updates
