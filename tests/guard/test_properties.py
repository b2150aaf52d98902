"""A healthy run is the run that it would have been, and explaining a fault never makes it worse."""

import contextlib
import itertools
import random
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import sapwood as sw
from sapwood.guard import recovery
from sapwood.guard.blame import attribution, raised, tracker
from sapwood.guard.core import write
from sapwood.guard.explain import inquiry
from sapwood.guard.history.monitor import Monitor
from sapwood.guard.replay import replayer, undo
from sapwood.guard.report import advice, causes, wording
from sapwood.guard.samples import batch as batches
from sapwood.guard.samples import search
from sapwood.program.tracing.recorder import Recorder
from tests.guard.steps import Model, assert_same, batch, state_of, training

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.01, momentum=0.9),
    "adam": torch.optim.Adam,
    "fused": lambda p: torch.optim.AdamW(p, fused=True),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 1e-3),
}
LOOPS = st.fixed_dictionaries(
    {
        "optimizers": st.lists(st.sampled_from(list(OPTIMIZERS)), min_size=1, max_size=2),
        "scale": st.sampled_from([None, 2.0**8, 2.0**16, 2.0**20]),
        "micro_batches": st.integers(1, 3),
        "window": st.integers(1, 2),
        "source": st.sampled_from(["argument", "iterator", "closure"]),
        "clips": st.booleans(),
        "clears_first": st.booleans(),
        "returns": st.sampled_from(["nothing", "loss", "metrics"]),
        "seed": st.integers(0, 9),
    }
)


def train(loop, how):
    """The bits that a loop ends with, and the count of each of its side effects."""
    sw.set_seed(loop["seed"])
    counts, log = Counter(), []
    models = [Model() for _ in loop["optimizers"]]
    optimizers = [OPTIMIZERS[name](model.parameters()) for name, model in zip(loop["optimizers"], models, strict=True)]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in optimizers]
    scaler = torch.amp.GradScaler("cpu", loop["scale"] or 1.0, growth_interval=2, enabled=bool(loop["scale"]))
    for model, optimizer in zip(models, optimizers, strict=True):
        model.register_forward_hook(lambda *_: counts.update(["forward"]))
        model.encoder.weight.register_hook(lambda _: counts.update(["backward"]))
        optimizer.register_step_post_hook(lambda *_: counts.update(["update"]))

    def fetched():
        while True:
            counts["fetched"] += 1
            yield {"x": torch.randn(8, 4) + random.random() + np.random.rand()}

    def step(given):
        counts["step"] += 1
        if loop["clears_first"] and (counts["step"] - 1) % loop["window"] == 0:
            [optimizer.zero_grad() for optimizer in optimizers]
        for index in range(loop["micro_batches"]):
            values = given[index] if loop["source"] == "argument" else next(given or data)
            for model in models:
                with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
                    loss = model(values).float()
                scaler.scale(loss).backward()
                log.append(loss.item())
        if counts["step"] % loop["window"] == 0:
            for model, optimizer in zip(models, optimizers, strict=True):
                if loop["clips"]:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 1)
                scaler.step(optimizer)
            scaler.update()
            [scheduler.step() for scheduler in schedulers]
            [optimizer.zero_grad() for optimizer in optimizers if not loop["clears_first"]]
        return {"nothing": None, "loss": loss, "metrics": {"loss": log[-1], "iou": np.nan}}[loop["returns"]]

    data, guard = fetched(), sw.Guard(models, optimizers, core_dir=None)
    with sw.watch(core_dir=None) if how == "watched" else contextlib.nullcontext(guard) as guard:
        run = guard(step) if how == "guarded" else step
        for _ in range(8):
            if loop["source"] == "argument":
                run(list(itertools.islice(data, loop["micro_batches"])))
            else:
                run(data if loop["source"] == "iterator" else None)
    assert not guard.findings and (how == "plain" or guard.history)
    drawn = torch.rand(1), random.random(), np.random.rand()
    return state_of(*models, *optimizers, *schedulers, scaler), drawn, dict(counts), log


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@settings(max_examples=30)
@given(LOOPS)
def test_a_healthy_loop_has_the_same_bits_and_side_effects(loop):
    plain = train(loop, "plain")
    assert_same(train(loop, "guarded"), plain)
    assert_same(train(loop, "watched"), plain)


STAGES = {
    "undoing": (recovery, "undo"),
    "copying the arguments": (replayer.Replayer, "arguments"),
    "finding other optimizers": (undo.Others, "__init__"),
    "noting the weights": (replayer, "WeightSnapshot"),
    "copying on a write": (undo.CopyOnWrite, "before"),
    "reading the replay": (replayer.Replayer, "_damage"),
    "blame": (tracker.Blame, "after"),
    "attribution": (attribution.Attribution, "causes"),
    "recording": (Recorder, "program"),
    "the way to the origin": (tracker.Blame, "origin_of"),
    "the origin's inputs": (inquiry, "origin_call"),
    "the reason": (causes.Facts, "__post_init__"),
    "the wording": (wording, "with_origin"),
    "reading the batch": (batches.RowBatch, "readings"),
    "a trial of rows": (search.SampleSearch, "fails"),
    "a trial of advice": (advice, "tried"),
    "the history": (Monitor, "with_history"),
    "the core": (write, "_content"),
}
FAILURES = [(stage, error, first) for stage in STAGES for error, first in ((MemoryError, 0), (KeyError, 1))]
"""Each stage fails always for lack of memory, or for a defect from its second call on."""


@contextlib.contextmanager
def failing(owner, name, error, first):
    """Gives a list with an entry for each call."""
    original, calls = getattr(owner, name), []

    def fail(*args, **kwargs):
        calls.append(None)
        if len(calls) > first:
            raise error("made to fail")
        return original(*args, **kwargs)

    with mock.patch.object(owner, name, fail):
        yield calls


def local_weights(model):
    return [getattr(p, "to_local", p.detach)().clone() for p in model.parameters()]


def survives(failure, *, watched=False, wrap=lambda model: model, is_bad=True, fails=True, core_dir="cores"):
    """Skips one fault while a stage fails, and checks that the run is as if that batch had been left out."""
    stage, error, first = failure
    torch.manual_seed(0)
    model, optimizer, step = training(model=wrap(Model()))
    options = {"on_fault": "skip", "core_dir": core_dir}
    with sw.watch(**options) if watched else contextlib.nullcontext(sw.Guard(model, optimizer, **options)) as guard:
        step = step if watched else guard(step)
        step(batch())
        before = local_weights(model)
        with failing(*STAGES[stage], error, first if fails else 1 << 30) as calls:
            step(batch(*[random.Random(stage).randrange(8)] * is_bad))
        assert_same(local_weights(model), before)
        step(batch())
    (finding,) = guard.findings
    assert all(state["step"] == 2 for state in optimizer.state.values()) and finding.weights == "intact"
    assert all(tensor.isfinite().all() for tensor in (*local_weights(model), *model.buffers()))
    assert finding.op in ("sqrt", None) and finding.rows in ([random.Random(stage).randrange(8)], None), finding
    assert finding.core_path or (stage == "the core" and "no core was written" in str(finding)), finding
    assert calls or not is_bad, stage
    return finding


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("failure", FAILURES, ids=lambda failure: f"{failure[0]}, {failure[1].__name__}")
def test_a_stage_of_explaining_that_fails_harms_nothing(failure, watched):
    finding = survives(failure, watched=watched)
    assert failure[2] or "made to fail" in str(finding) or "memory was low" in str(finding)


@pytest.mark.parametrize("stage", [(raised, "is_suspect"), (tracker.Blame, "after"), (wording, "with_origin")])
def test_the_steps_own_exception_goes_on_whatever_fails(stage):
    guarded = sw.Guard([])(lambda x: torch.distributions.Normal(x.log(), 1))
    with failing(*stage, KeyError, 0) as calls, pytest.raises(ValueError, match="Expected parameter loc"):
        guarded(-torch.ones(2))
    assert calls
