"""Real architectures and frameworks, at a tiny size."""

import pytest
import torch
import torch.nn.functional as F

from tests.checks.programs import batches, checked, mlp

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def text():
    ids, mask = torch.randint(3, 50, (12,)), (torch.arange(12) < torch.randint(8, 13, ())).long()
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.where(mask.bool(), -100)}


def masked():
    sample = text()
    hide = (torch.arange(12) % 3 == 1) & sample["attention_mask"].bool()
    return sample | {
        "input_ids": sample["input_ids"].masked_fill(hide, 2),
        "labels": sample["labels"].where(hide, -100),
    }


WHISPER = {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
WHISPER |= {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1}

MODELS = {
    "GPT2LMHeadModel": (SMALL | TEXT, text),
    "BertForMaskedLM": (SMALL | TEXT, masked),
    "BertForSequenceClassification": (SMALL | TEXT, lambda: text() | {"labels": torch.randint(2, ())}),
    "T5ForConditionalGeneration": (
        {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0} | TEXT,
        text,
    ),
    "ViTForImageClassification": (
        SMALL | {"image_size": 8, "patch_size": 4},
        lambda: {"pixel_values": torch.randn(3, 8, 8), "labels": torch.randint(2, ())},
    ),
    "WhisperForConditionalGeneration": (
        WHISPER | TEXT,
        lambda: {"input_features": torch.randn(8, 20), "labels": text()["labels"]},
    ),
    "MixtralForCausalLM": (
        SMALL | TEXT | {"num_key_value_heads": 1, "num_local_experts": 8, "output_router_logits": True},
        text,
    ),
}


def under_trainer(name, folder, change=lambda model: model, **options):
    import transformers

    settings, sample = MODELS[name]
    cls = getattr(transformers, name)
    model = change(cls(cls.config_class(**settings)))
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    options = {"max_steps": 6, "per_device_train_batch_size": 4, "eval_strategy": "steps", "eval_steps": 4} | options
    data = [sample() for _ in range(32)]
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(folder, **quiet, **options), None, data, data[:4]
    )
    trainer.train()
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_a_healthy_model_under_trainer(name, tmp_path):
    report = checked(under_trainer, name, tmp_path)
    assert report.problems == [] and report.updates == 6
    assert {"batch-mixing", "bad-clipping", "loss-input"} <= set(report.checked), report
    assert ("future-leak" in report.checked) == name.endswith(("LMHeadModel", "CausalLM"))


@pytest.mark.filterwarnings("ignore")
def test_a_decoder_that_attends_both_ways(tmp_path):
    def unmasked(model):
        for block in model.transformer.h:
            block.attn.register_forward_pre_hook(
                lambda _, args, kwargs: (args, kwargs | {"attention_mask": torch.zeros(1, 1, 1, 1)}), with_kwargs=True
            )
        return model

    (problem,) = checked(under_trainer, "GPT2LMHeadModel", tmp_path, unmasked).problems
    assert (problem.kind, problem.name) == ("future-leak", "transformer.h.0.attn")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bug", [False, True])
def test_under_lightning(bug):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = mlp(5), mlp(3, 5)

        def training_step(self, batch):
            self.log("loss", loss := F.cross_entropy(self.head(self.body(batch[0])), batch[1]), on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam((self.body if bug else self).parameters())

    def program():
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=1, gradient_clip_val=0.1, accumulate_grad_batches=2, **quiet)
        trainer.fit(model := Classifier(), torch.utils.data.DataLoader(batches(steps=16), None))
        return model

    report = checked(program)
    assert [(p.kind, p.name) for p in report.problems] == [("optimizer-params", "head.0.weight")] * bug
    assert report.updates == 8 and {"bad-clipping", "batch-mixing"} <= set(report.checked)
