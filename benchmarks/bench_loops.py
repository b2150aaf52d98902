"""The guard's cost on the GPT-2 workload under two-rank DDP (a thread each) and under Hugging Face's Trainer."""

import statistics
import tempfile
import time

import torch
from torch import nn

import sapwood as sw
from benchmarks import workloads
from benchmarks.harness import Row, compare, median_interval
from tests.ranks import on_ranks


def under_ddp(rank):
    model, _, _, batch = workloads.gpt2()
    model, optimizer, step, _ = workloads.training(
        nn.parallel.DistributedDataParallel(model), workloads.gpt2_loss, batch
    )
    guarded = sw.Guard(model, optimizer, core_dir=None)(step)
    work = "GPT-2 under DDP, two ranks: guarded"
    return compare(work, lambda: guarded(batch), "plain step", lambda: step(batch), limit=1.03, pairs=120)


def under_trainer(pairs=80):
    """One Trainer runs guarded and plain steps in turn, each timed from the end of the one before."""
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    from sapwood.integrations.transformers import guard_trainer

    def is_guarded(step):
        return step % 4 in (0, 3)  # each side goes first in half of the pairs

    class Alternating(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            ends.append(time.perf_counter())
            trainer.training_step = guarded if is_guarded(state.global_step) else plain

    torch.set_num_threads(2)
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(4096, (8 * (2 * pairs + 4), 128))]
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
        arguments = TrainingArguments(folder, per_device_train_batch_size=8, num_train_epochs=1, use_cpu=True, **quiet)
        trainer = Trainer(workloads.gpt2_model(), arguments, train_dataset=samples, callbacks=[Alternating])
        trainer.remove_callback(PrinterCallback)
        plain, ends = trainer.training_step, []
        guard_trainer(trainer, core_dir=None)
        guarded = trainer.training_step
        trainer.train()
    times = [[ends[s] - ends[s - 1] for s in range(4, len(ends)) if is_guarded(s) == side] for side in (True, False)]
    ratios = [ours / theirs for ours, theirs in zip(*times, strict=True)]
    note = f"peer {statistics.median(times[1]) * 1e3:.3g} ms"
    return Row(
        "GPT-2 under Trainer: guarded", "plain step", statistics.median(ratios), median_interval(ratios), 1.03, note
    )


def rows():
    yield on_ranks(under_ddp, timeout=900)[0]
    yield under_trainer()
