"""Scripts on Trainer, accelerate and Lightning, with no callback of Sapwood's."""

import contextlib

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.utils.data import DataLoader

import sapwood as sw
from tests.guard.steps import ORIGIN, Model, assert_same, origin
from tests.integrations import test_lightning, test_transformers

pytestmark = [pytest.mark.slow, *map(pytest.mark.filterwarnings, ["ignore::UserWarning"])]


@pytest.fixture(autouse=True)
def _with_a_new_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)


def trainer(bad, accumulation, scale):
    made = test_transformers.trainer_for("out", bad, scale, gradient_accumulation_steps=accumulation)
    made.train()
    return made.model


def lightning(bad, accumulation, scale):
    return test_lightning.fit([], bad, accumulate_grad_batches=accumulation, scale=scale, gradient_clip_val=1)[0]


def manual_lightning(bad, accumulation, scale):
    return test_lightning.fit([], bad, test_lightning.Manual, scale=scale)[0]


def accelerate(bad, accumulation, scale):
    torch.manual_seed(0)
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=accumulation), Model()
    if scale:  # on a CPU, it makes no scaler of its own
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", init_scale=scale)
    samples = [{"x": torch.randn(4) * (index not in bad), "id": index} for index in range(32)]
    optimizer, loader = accelerator.prepare(torch.optim.AdamW(model.parameters()), DataLoader(samples, 4))
    for values in loader:
        with accelerator.accumulate(model):
            with torch.autocast("cpu", torch.float16, enabled=bool(scale)):
                loss = model(values).float()
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return model


LOOPS = [(loop, accumulation) for loop in (trainer, lightning, accelerate) for accumulation in (1, 2)]
LOOPS.append((manual_lightning, 1))


@pytest.mark.parametrize("scale", [None, 2.0**18])
@pytest.mark.parametrize(("loop", "accumulation"), LOOPS)
def test_a_healthy_run_is_bit_identical(loop, accumulation, scale, caplog):
    with (watch := sw.watch()):
        watched = loop((), accumulation, scale).state_dict()
    assert_same(watched, loop((), accumulation, scale).state_dict())
    assert not watch.guard.findings and not watch.loop.gave_up and (scale or watch.loop.updates == 8 // accumulation)


@pytest.mark.parametrize("on_fault", ["raise", "skip"])
@pytest.mark.parametrize("scale", [None, 64.0])
@pytest.mark.parametrize(("loop", "accumulation"), LOOPS)
def test_a_bad_sample_is_named(loop, accumulation, scale, on_fault):
    ending = pytest.raises(sw.NonFiniteError) if on_fault == "raise" else contextlib.nullcontext()
    with ending, sw.watch(on_fault=on_fault, strict=bool(scale)) as guard:
        model = loop([10], accumulation, scale)
        assert all(parameter.isfinite().all() for parameter in model.parameters())
    (finding,) = guard.findings
    assert origin(finding) == ORIGIN and (finding.step, finding.weights) == (2 // accumulation, "intact")
    assert (finding.rows, finding.indices) == ([2], [10]), finding
