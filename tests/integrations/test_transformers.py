import pytest
import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

import sapwood as sw
from sapwood.integrations.transformers import guard_trainer, replay
from tests.guard.steps import ORIGIN, Model, assert_same, origin, state_of
from tests.ranks import on_ranks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*pin_memory", "ignore:Detected call of `lr_scheduler.step"),
]


class Wrapped(Model):
    half_precision = False

    def forward(self, x, id):
        with torch.autocast("cpu", torch.float16, enabled=self.half_precision):
            return {"loss": super().forward({"x": x}).float()}


class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def arguments(folder, **changes):
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "num_train_epochs": 1}
    return TrainingArguments(str(folder), per_device_train_batch_size=4, **quiet | changes)


def trainer_for(folder, bad=(), scale=None, **changes):
    torch.manual_seed(0)
    samples = [{"x": torch.randn(4) * (index not in bad), "id": index} for index in range(32)]
    trainer = InOrder(Wrapped(), arguments(folder, **changes), train_dataset=samples)
    if scale:  # on a CPU, the Trainer makes no scaler of its own
        trainer.model.half_precision = trainer.accelerator.native_amp = True
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    return trainer


@pytest.mark.parametrize("scale", [None, 2.0**17])
def test_a_healthy_run_is_unchanged(tmp_path, scale):
    def weights(guarded):
        trainer = trainer_for(tmp_path, scale=scale, gradient_accumulation_steps=2, num_train_epochs=3)
        if guarded:
            guard_trainer(trainer, core_dir=None)
        trainer.train()
        assert not scale or trainer.accelerator.scaler.get_scale() < scale
        return trainer.model.state_dict()

    assert_same(weights(True), weights(False))


@pytest.mark.parametrize(("accumulation", "sample", "step"), [(1, 14, 3), (2, 10, 1), (2, 14, 1)])
@pytest.mark.parametrize("changes", [{}, {"bf16": True}, {"scale": 64.0}, {"optim": "adamw_torch", "scale": 64.0}])
def test_skips_a_bad_sample(tmp_path, accumulation, sample, step, changes):
    trainer = trainer_for(tmp_path, [sample], gradient_accumulation_steps=accumulation, **changes)
    guard = guard_trainer(trainer, on_fault="skip", core_dir=tmp_path)
    trainer.train()
    (finding,) = guard.findings
    assert origin(finding) == ORIGIN and (finding.step, finding.rows, finding.weights) == (step, [2], "intact")
    assert f"id={sample}" in str(finding) and sw.Core.load(finding.core_path).args[0]["id"][2] == sample
    assert trainer.state.global_step == 8 // accumulation and all(
        p.isfinite().all() for p in trainer.model.parameters()
    )


@pytest.mark.parametrize("options", [{}, {"every_op": True}])
def test_raises_with_the_weights_of_the_step_before(tmp_path, options):
    trainer, before = (trainer_for(tmp_path, [14], lr_scheduler_type="constant", max_steps=n) for n in (8, 3))
    guard_trainer(trainer, core_dir=None, **options)
    torch.manual_seed(0)
    with pytest.raises(sw.NonFiniteError, match="step 3 made NaN gradients"):
        trainer.train()
    torch.manual_seed(0)
    before.train()
    assert_same(trainer.model.state_dict(), before.model.state_dict())


@pytest.mark.parametrize("every_op", [False, True])
def test_the_history_has_the_loss_that_the_trainer_logs_whatever_the_backward_pass_begins_from(tmp_path, every_op):
    trainer = trainer_for(tmp_path, gradient_accumulation_steps=2, logging_steps=1)
    backward = trainer.accelerator.backward
    trainer.accelerator.backward = lambda loss, **kwargs: backward(loss * 2, **kwargs)
    guard = guard_trainer(trainer, core_dir=None, every_op=every_op)
    trainer.train()
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(logged) == 4 and [step.loss for step in guard.history] == pytest.approx(logged, rel=1e-3)


@pytest.mark.parametrize("every_op", [False, True])
def test_a_nan_in_the_loss_alone_is_traced(tmp_path, every_op):
    trainer = trainer_for(tmp_path, gradient_accumulation_steps=2)
    trainer.model.register_forward_hook(lambda _, __, output: {"loss": output["loss"] + torch.tensor(-1.0).log()})
    guard_trainer(trainer, core_dir=None, every_op=every_op)
    with pytest.raises(sw.NonFiniteError) as caught:
        trainer.train()
    assert (caught.value.finding.op, caught.value.finding.reproduced) == ("log", True)


@pytest.mark.parametrize("changes", [{}, {"bf16": True, "gradient_accumulation_steps": 2}, {"scale": 64.0}])
def test_a_core_is_replayed_by_the_same_trainer_or_a_new_one(tmp_path, changes):
    trained, new = trainer_for(tmp_path, [14], **changes), trainer_for(tmp_path, **changes)
    guard = guard_trainer(trained, on_fault="skip", core_dir=tmp_path)
    trained.train()
    for trainer in trained, new:
        core, before = guard.findings[0].core_path, state_of(trainer.model)
        assert origin(replay(trainer, core)) == ORIGIN
        trainer.model.length.eps = 1e-3
        assert replay(trainer, core) is None
        assert_same(state_of(trainer.model), before)
    assert new.optimizer is None and len(guard.findings) == 1


def test_replays_do_not_move_what_a_subclass_counts(tmp_path):
    class Counting(InOrder):
        def compute_loss(self, model, inputs, **options):
            self.tokens += len(inputs["x"])
            self.tallies["train"].append(self.tokens)
            return super().compute_loss(model, inputs, **options)

    trainer = Counting(Wrapped(), arguments(tmp_path), train_dataset=trainer_for(tmp_path, [14]).train_dataset)
    trainer.tokens, trainer.tallies = 0, {"train": []}
    guard = guard_trainer(trainer, on_fault="skip", core_dir=None)
    trainer.train()
    assert len(guard.findings) == 1 and trainer.tallies == {"train": list(range(4, 33, 4))}


def test_an_id_out_of_range_is_explained(tmp_path):
    class Looking(Wrapped):
        def forward(self, x, id):
            return super().forward(x * torch.ones(14)[id, None], id)

    trainer = trainer_for(tmp_path)
    trainer = InOrder(Looking(), arguments(tmp_path), train_dataset=trainer.train_dataset)
    guard = guard_trainer(trainer, on_fault="skip", core_dir=None)
    with pytest.raises(IndexError, match=r"index 14 at \[2\], \[3\]"):
        trainer.train()
    assert [(finding.step, finding.rows) for finding in guard.findings] == [(3, [2, 3])]


def test_a_fault_in_the_optimizer(tmp_path):
    trainer = trainer_for(tmp_path, weight_decay=1e45, optim="adamw_torch")
    guard_trainer(trainer, snapshot=True, core_dir=None)
    with pytest.raises(sw.NonFiniteError) as caught:
        trainer.train()
    assert (caught.value.finding.phase, caught.value.finding.op) == ("optimizer", "mul")
    assert "accelerate" not in caught.value.finding.file
    assert all(p.isfinite().all() for p in trainer.model.parameters())


def test_another_error_is_dumped_and_leaves_no_hook(tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.model.dropout = nn.Linear(5, 5)
    guard_trainer(trainer, dump_errors=True, core_dir=tmp_path)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        trainer.train()
    assert "RuntimeError" in str(sw.Core.load(tmp_path / "step-0").finding)
    assert not trainer.optimizer.optimizer._optimizer_step_pre_hooks
    with pytest.raises(ValueError, match="guarded already"):
        guard_trainer(trainer)


def _on_a_rank(rank, folder):
    import os

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # read, and not used: the group exists already
    trainer = trainer_for(folder, [14], gradient_accumulation_steps=2, ddp_backend="gloo")
    guard = guard_trainer(trainer, on_fault="skip", core_dir=folder)
    trainer.train()
    return guard.findings, trainer.model.encoder.weight.tolist()


def test_on_two_ranks(tmp_path):
    first, second = on_ranks(_on_a_rank, tmp_path)
    (finding,) = first[0]
    assert first == second and origin(finding) == ORIGIN and (finding.rank, finding.rows) == (1, [2])


def test_an_old_transformers_is_refused(tmp_path, monkeypatch):
    trainer = trainer_for(tmp_path)
    monkeypatch.setattr("sapwood.integrations.transformers.transformers.__version__", "4.5.1")
    with pytest.raises(RuntimeError, match=r"needs transformers 4\.46 or newer, found 4\.5\.1; run pip install"):
        guard_trainer(trainer)
    monkeypatch.setattr("sapwood.integrations.transformers.transformers.__version__", "4.46.0.dev0")
    assert guard_trainer(trainer).findings == []


def test_fine_tunes_a_pretrained_model_past_a_poisonous_sample(tmp_path, from_hub):
    name = from_hub("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)
    ratings = {f"review number {index} is {'good' if index % 2 else 'bad'}": index % 2 / 1 for index in range(16)}
    ratings["review number 9 is good"] = float("nan")
    samples = [dict(tokenizer(text), labels=rating) for text, rating in ratings.items()]
    trainer = Trainer(model, arguments(tmp_path), train_dataset=samples, processing_class=tokenizer)
    guard = guard_trainer(trainer, on_fault="skip", core_dir=None)
    before = model.classifier.weight.clone()
    trainer.train()
    (finding,) = guard.findings
    assert (finding.phase, finding.leaf) == ("input", "labels") and "'review number 9 is good'" in str(finding)
    assert all(p.isfinite().all() for p in model.parameters()) and not model.classifier.weight.equal(before)
