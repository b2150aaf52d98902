import lightning
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import sapwood as sw
from sapwood.integrations.lightning import GuardCallback, replay
from tests.guard.steps import ORIGIN, Model, assert_same, origin, state_of

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


class Module(Model, lightning.LightningModule):
    weight_decay = 0.0

    def training_step(self, batch, batch_idx):
        loss = self(batch).float()
        self.log("size", float(len(batch["x"])), on_epoch=True, on_step=False, reduce_fx="sum", batch_size=1)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), weight_decay=self.weight_decay)


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self(batch))
        optimizer.step()


def trainer_for(callbacks, scale=None, **options):
    if scale:
        options["plugins"] = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))]
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(accelerator="cpu", callbacks=callbacks, **{"max_epochs": 1} | quiet | options)


def fit(callbacks, bad=(), cls=Module, **options):
    torch.manual_seed(0)
    module, trainer = cls(), trainer_for(callbacks, **options)
    samples = [{"x": torch.randn(4) * (index not in bad), "id": f"s{index}"} for index in range(32)]
    trainer.fit(module, DataLoader(samples, batch_size=4))
    return module, trainer


@pytest.mark.parametrize("options", [{"accumulate_grad_batches": 2}, {"scale": 2.0**17, "max_epochs": 3}])
def test_a_healthy_run_is_unchanged(options):
    assert_same(fit([GuardCallback(core_dir=None)], **options)[0].state_dict(), fit([], **options)[0].state_dict())


@pytest.mark.parametrize(("accumulation", "sample", "step"), [(1, 14, 3), (2, 10, 1), (2, 14, 1)])
@pytest.mark.parametrize("options", [{}, {"precision": "bf16-mixed"}, {"scale": 64.0}])
def test_skips_a_bad_sample(tmp_path, accumulation, sample, step, options):
    callback = GuardCallback(on_fault="skip", core_dir=tmp_path)
    module, trainer = fit([callback], [sample], accumulate_grad_batches=accumulation, gradient_clip_val=1, **options)
    (finding,) = callback.findings
    assert origin(finding) == ORIGIN and (finding.step, finding.rows, finding.weights) == (step, [2], "intact")
    assert f"id='s{sample}'" in str(finding) and sw.Core.load(finding.core_path).finding == finding
    assert trainer.global_step == 8 // accumulation and trainer.callback_metrics["size"] == 32
    assert all(p.isfinite().all() for p in module.parameters())


@pytest.mark.parametrize("options", [{}, {"every_op": True}])
@pytest.mark.parametrize("cls", [Module, Manual])
def test_raises_with_the_weights_of_the_step_before(cls, options):
    callback = GuardCallback(core_dir=None, **options)
    modules = []
    with pytest.raises(sw.NonFiniteError, match="step 3 made NaN gradients") as caught:
        fit([callback], [14], lambda: modules.append(cls()) or modules[0])
    assert origin(caught.value.finding) == ORIGIN
    assert_same(modules[0].state_dict(), fit([], [14], cls, max_steps=3)[0].state_dict())


@pytest.mark.parametrize(("cls", "settings"), [(Module, {}), (Manual, {}), (Module, {"precision": "bf16-mixed"})])
def test_a_core_is_replayed_on_a_new_module(tmp_path, cls, settings):
    fit([callback := GuardCallback(on_fault="skip", core_dir=tmp_path)], [14], cls, **settings)
    module, core = cls(), callback.findings[0].core_path
    before = state_of(module)
    assert origin(replay(module, core, accelerator="cpu", **settings)) == ORIGIN
    module.length.eps = 1e-6
    assert replay(module, core, accelerator="cpu", **settings) is None
    assert_same(state_of(module), before)


def test_a_nan_that_raises_is_explained():
    class Policy(Module):
        def training_step(self, batch):
            h = self.encoder(batch["x"])
            return torch.distributions.Normal(h / h.norm(dim=1, keepdim=True), 1, True).log_prob(h).sum()

    with pytest.raises(ValueError, match="row 2 of 4: id='s14'"):
        fit([callback := GuardCallback(core_dir=None)], [14], Policy)
    assert [(finding.op, finding.error) for finding in callback.findings] == [("div", "ValueError")]


def test_a_fault_in_the_optimizer():
    with pytest.raises(sw.NonFiniteError) as caught:
        fit([GuardCallback(snapshot=True, core_dir=None)], cls=type("Decaying", (Module,), {"weight_decay": 1e45}))
    finding = caught.value.finding
    assert (finding.phase, finding.op, finding.weights) == ("optimizer", "mul", "intact")


def test_fine_tunes_a_pretrained_model_past_a_poisonous_sample(from_hub):
    from transformers import AutoModel, AutoTokenizer

    name = from_hub("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer = AutoTokenizer.from_pretrained(name)

    class Pooled(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder = AutoModel.from_pretrained(name).train()

        def training_step(self, texts):
            tokens = tokenizer(texts, padding=True, add_special_tokens=False, return_tensors="pt")
            mask = tokens.attention_mask[..., None]
            pooled = (self.encoder(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)
            return pooled.square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-5)

    module, callback = Pooled(), GuardCallback(on_fault="skip", core_dir=None)
    texts = [" " if index == 6 else f"review number {index}" for index in range(12)]
    trainer_for([callback]).fit(module, DataLoader(texts, batch_size=4))
    (finding,) = callback.findings
    assert (finding.step, finding.op, finding.rows) == (1, "div", [2]) and "' '" in finding.samples[0]
    assert all(p.isfinite().all() for p in module.parameters())


@pytest.mark.parametrize("sample", [0, 14])
def test_a_skipped_loss_does_not_spoil_the_epochs_mean(sample):
    class Logging(Module):
        def training_step(self, batch):
            loss = self(batch) + batch["x"].abs().log().sum()
            self.log("loss", loss.detach() * 0 + 3, on_epoch=True, on_step=False, batch_size=4)
            return loss

    _, trainer = fit([GuardCallback(on_fault="skip", core_dir=None)], [sample], Logging)
    assert trainer.callback_metrics["loss"] == 3
