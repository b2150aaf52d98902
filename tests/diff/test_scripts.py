"""Whole scripts: those that resume from files, fail, end early, use a trainer or workers, or are GPT-2."""

import tempfile
import tracemalloc
from pathlib import Path

import pytest

from sapwood.diff import inquiry
from sapwood.diff.command import Command, DiffError
from tests.diff.harness import Runner, diff

pytestmark = pytest.mark.slow

START = """
import sys
import torch
from torch import nn

flags = sys.argv[1:]
torch.manual_seed(0)
data = torch.randn(400, 8, 4)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9) if "sgd" in flags else torch.optim.Adam(model.parameters())

def train(x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
"""

RESUMING = (
    START
    + """
first, at = 0, int(flags[0])
if "resume" in flags:
    saved = torch.load("saved.pt")
    first = saved["step"]
    model.load_state_dict(saved["model"])
    if "no-optimizer" not in flags:
        optimizer.load_state_dict(saved["optimizer"])
    if "no-random" not in flags:
        torch.set_rng_state(saved["random"])
for step in range(first, 60):
    train(data[step])
    if step + 1 == at or "always" in flags:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "random": torch.get_rng_state()}
        torch.save(state | {"step": step + 1}, "saved.pt")
"""
)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(text):
    Path("t.py").write_text(text)


def summary(verdict):
    return verdict.verdict, verdict.step, verdict.kind


@pytest.mark.parametrize(
    ("at", "flags", "expected"),
    [
        (5, "", ("same", None, None)),
        (30, "", ("same", None, None)),
        (5, "sgd", ("same", None, None)),
        (5, "no-optimizer", ("differ", 5, "update")),
        (30, "no-random", ("differ", 30, "random")),
        (30, "no-optimizer", ("differ", 30, "update")),
        (30, "sgd", ("same", None, None)),
    ],
)
def test_a_resumed_run_is_lined_up(at, flags, expected):
    script(RESUMING)
    if at > 20:  # the checkpoint lies beyond the steps that are compared, so it has to be there already
        diff(f"t.py {at} {flags}", steps=at + 1)
    verdict = diff(f"t.py {at} {flags}", f"t.py {at} resume {flags}")
    assert summary(verdict) == expected, verdict
    assert f"b begins at a's step {at}" in str(verdict)


def test_the_resumed_run_may_come_first():
    script(RESUMING)
    diff("t.py 5")
    verdict = diff("t.py 5 resume no-random", "t.py 5")
    assert summary(verdict) == ("differ", 5, "random")
    assert "a begins at b's step 5" in str(verdict) and "save and restore it" in str(verdict)


def test_a_script_that_resumes_from_its_own_last_run_is_refused():
    script(RESUMING)
    diff("t.py 5")
    with pytest.raises(DiffError, match="Have it save to another place than it loads from"):
        diff("t.py 5 resume always", steps=3)


def test_a_script_that_fails_is_no_verdict():
    script(START + "for step in range(9):\n    train(data[step])\n    assert step < 2 or not flags, 'disk full'")
    with pytest.raises(DiffError, match=r"b \(t.py fail\) failed with status 1 after 3 updates") as caught:
        diff("t.py", "t.py fail")
    assert caught.value.output[-1] == "AssertionError: disk full"


def test_a_difference_before_a_failure_is_reported():
    script(START + "for step in range(9):\n    train(data[step + len(flags)])\n    assert step < 2 or not flags")
    assert summary(diff("t.py", "t.py fail")) == ("differ", 0, "batch")


def test_a_script_that_does_not_train():
    script(START + "print(model(data))")
    with pytest.raises(DiffError, match="ended with no update of weights"):
        diff("t.py")


def test_a_run_that_ends_first_is_mentioned():
    script(START + "for x in data[: 3 if flags else 9]:\n    train(x)")
    verdict = diff("t.py", "t.py short")
    assert (verdict.verdict, verdict.holds_to) == ("same", 2)
    assert "b ended after 3 updates, and the other went on" in str(verdict)


def test_an_endless_loop_that_catches_everything_is_stopped():
    script(START + "while True:\n    try:\n        train(data[0])\n    except Exception:\n        pass")
    assert diff("t.py", steps=4).holds_to == 3


def test_nan_on_one_side():
    script(START + "data[2, 0, 0] *= float('nan') if flags else 1\nfor x in data[:5]:\n    train(x)")
    assert summary(diff("t.py", "t.py nan")) == ("differ", 2, "batch")


def test_equal_bits_take_two_runs_and_no_more_memory_for_more_steps():
    script(START + "for x in data:\n    train(x)")

    def peak(steps):
        with tempfile.TemporaryDirectory() as folder:
            runner, command = Runner(folder), Command.parse("t.py")
            tracemalloc.start()
            try:
                assert inquiry.compare(command, command, steps, runner).holds_to == steps - 1
                assert len(runner.purposes) == 2
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    peak(2)
    assert peak(400) < 2 * peak(20)


def test_a_generator_that_a_worker_makes_without_a_seed():
    dataset = """
import numpy as np

class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return data[index, 0] + np.random.default_rng().normal()

for x in torch.utils.data.DataLoader(Noisy(), 8, num_workers=1, multiprocessing_context="fork"):
    train(x)
"""
    script(START + dataset)
    verdict = diff("t.py")
    assert summary(verdict) == ("differ", 0, "batch")
    assert "the script makes a generator without a seed" in str(verdict) and "default_rng()" in str(verdict)


def test_no_seed_at_all():
    script(START.replace("torch.manual_seed(0)", "") + "train(data[0])")
    verdict = diff("t.py")
    assert summary(verdict) == ("differ", 0, "weights")
    assert "the script uses torch's global generator without a seed" in str(verdict)


def test_kernels_that_do_not_repeat_themselves():
    """Noise from the clock stands in for a GPU's atomic additions."""
    noise = """
import time
jitter = torch.Generator().manual_seed(time.time_ns())
for p in model.parameters():
    p.register_hook(lambda g: g * (1 + 2e-7 * torch.randn(g.shape, generator=jitter)))
for step in range(8):
    model[1].p = 0.3 if flags and step >= 4 else 0.2
    train(data[step])
"""
    script(START + noise)
    verdict = diff("t.py")
    assert (verdict.verdict, verdict.holds_to) == ("rounding", 7) and "do not have the same bits either" in str(verdict)
    verdict = diff("t.py", "t.py fault")
    assert (*summary(verdict), verdict.name) == ("differ", 4, "forward", "1")


def test_a_closure():
    closure = """
optimizer = torch.optim.LBFGS(model.eval().parameters(), max_iter=3)

def closure():
    optimizer.zero_grad()
    loss = (model(x) - (2 if flags and step else 1)).square().mean()
    loss.backward()
    return loss

for step, x in enumerate(data[:3]):
    optimizer.step(closure)
"""
    script(START + closure)
    assert diff("t.py").holds_to == 2
    assert summary(diff("t.py", "t.py other")) == ("differ", 1, "forward")


GPT2 = """
import sys
import torch
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments

options = dict(word.split("=") for word in sys.argv[1:])
torch.manual_seed(0)
shape = {"n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 500, "bos_token_id": 0, "eos_token_id": 0}
config = GPT2Config(**shape, activation_function=options.get("act", "gelu_new"))
config.layer_norm_epsilon = float(options.get("eps", 1e-5))
config.attn_pdrop = config.resid_pdrop = config.embd_pdrop = 0.0
model = AutoModelForCausalLM.from_config(config, attn_implementation=options.get("attention", "eager"))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(500, (24, 16))]
parts = int(options.get("parts", 1))
arguments = TrainingArguments(
    "out", per_device_train_batch_size=4 // parts, gradient_accumulation_steps=parts, num_train_epochs=1, use_cpu=True,
    report_to=[], save_strategy="no",
)
Trainer(model, arguments, train_dataset=rows).train()
"""


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("attention=sdpa", ("rounding", None, 5)),
        ("parts=2", ("rounding", None, 5)),
        ("act=gelu", ("differ", "transformer.h.0.mlp.act", None)),
        ("attention=sdpa eps=1e-6", ("differ", "transformer.h.0.ln_1", None)),
    ],
)
def test_gpt2_under_a_trainer(options, expected):
    script(GPT2)
    verdict = diff("t.py", f"t.py {options}")
    assert (verdict.verdict, verdict.name, verdict.holds_to) == expected, verdict


def test_lightning_against_a_plain_loop():
    lightning = """
if flags:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, x):
            return self.net(x).square().mean() * (1 if "right" in flags or self.global_step < 2 else 1.5)

        def configure_optimizers(self):
            return optimizer

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(Module(), iter(data))
else:
    for x in data:
        train(x)
"""
    script(START.replace("0.2", "0.0") + lightning)
    assert diff("t.py", "t.py right", steps=4).verdict == "same"
    assert summary(diff("t.py", "t.py wrong", steps=4)) == ("differ", 2, "forward")
