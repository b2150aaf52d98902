"""A small transformer, trained on clean data, with corrupted batches, and through a surge of the learning rate.

Each row is a final validation loss over that of the plain, clean run with the same seed. One thread.
`python -m benchmarks.bench_divergence docs/divergence.svg` draws the first seed's losses for the manual.
"""

import functools
import logging
import math
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import sapwood as sw
from benchmarks.harness import Row

SEEDS, STEPS, BATCH, CONTEXT, WIDTH, BYTES = 3, 600, 16, 32, 32, 128
RATE, WARM_UP = 1e-2, 30
BAD_BATCHES, BAD_ROWS = STEPS // 100, 4
SURGE, SURGE_STEPS = 1000, range(300, 310)
OPTIONS = {"corrupted": {"on_spike": "skip"}, "surge": {"rollback": 25}, None: {"on_spike": "skip", "rollback": 25}}

# Python's own reference manual, byte by byte. Every tenth block is for validation.
TEXT = torch.tensor(list(" ".join(" ".join(dict.fromkeys(topics.values())).split()).encode("ascii", "ignore")))
BLOCKS = TEXT.unfold(0, CONTEXT + 1, CONTEXT + 1)
TRAINING, VALIDATION = BLOCKS[torch.arange(len(BLOCKS)) % 10 > 0], BLOCKS[::10]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(BYTES, WIDTH), nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0.0, batch_first=True, norm_first=True) for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def forward(self, tokens):
        x, mask = self.tokens(tokens[:, :-1]) + self.positions, nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


class Run(NamedTuple):
    losses: list[float]
    final: float
    weights: list[torch.Tensor]
    guard: sw.Guard | None
    bad_rows: dict[int, list[int]]


def data(seed, corrupted):
    """The batches, and the rows that were overwritten with random bytes, by step. Any step may be hit."""
    generator = torch.Generator().manual_seed(seed)
    batches, bad_rows = TRAINING[torch.randint(len(TRAINING), (STEPS, BATCH), generator=generator)], {}
    for step in torch.randperm(STEPS, generator=generator)[: BAD_BATCHES * corrupted].tolist():
        bad_rows[step] = sorted(torch.randperm(BATCH, generator=generator)[:BAD_ROWS].tolist())
        batches[step, bad_rows[step]] = torch.randint(BYTES, (BAD_ROWS, CONTEXT + 1), generator=generator)
    return batches, bad_rows


def rate_at(step, surges):
    rate = RATE * min((step + 1) / WARM_UP, 0.55 + 0.45 * math.cos(math.pi * step / STEPS))
    return rate * SURGE if surges and step in SURGE_STEPS else rate


@functools.cache
def train(seed, trouble, guarded):
    torch.set_num_threads(1)
    logging.getLogger("sapwood").setLevel(logging.ERROR)
    torch.manual_seed(seed)
    model, (batches, bad_rows) = Transformer(), data(seed, trouble == "corrupted")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(tokens):
        optimizer.zero_grad()
        loss = model(tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    guard = sw.Guard(model, optimizer, core_dir=None, **OPTIONS[trouble]) if guarded else None
    step, losses = guard(step) if guard else step, []
    for number, tokens in enumerate(batches):
        optimizer.param_groups[0]["lr"] = rate_at(number, trouble == "surge")
        losses.append(step(tokens) or math.nan)
    with torch.no_grad():
        return Run(losses, model(VALIDATION).item(), list(model.parameters()), guard, bad_rows)


def row(work, trouble, guarded, limit=None, note=""):
    """The ratio is that of the worst seed."""
    clean = [train(seed, None, False).final for seed in range(SEEDS)]
    ratios = [train(seed, trouble, guarded).final / clean[seed] for seed in range(SEEDS)]
    note = f"by seed {', '.join(f'{ratio:.3f}' for ratio in ratios)}; {note or f'peer {statistics.mean(clean):.3f}'}"
    return Row(f"Final loss: {work}", "plain, clean run", max(ratios), limit=limit, note=note)


def rows():
    clean, corrupted, surged = (
        [train(seed, trouble, True) for seed in range(SEEDS)] for trouble in (None, "corrupted", "surge")
    )
    for seed, run in enumerate(clean):
        assert not (run.guard.spikes or run.guard.findings), "a clean run was not silent"
        assert all(map(torch.equal, run.weights, train(seed, None, False).weights)), "a clean run was changed"
    yield row("clean, with both options", None, True, 1, "silent, and the same bits")

    yield row("1% of batches corrupted, plain", "corrupted", False)
    spikes = [(spike, run.bad_rows.get(spike.step)) for run in corrupted for spike in run.guard.spikes]
    skipped = sum(spike.skipped and rows is not None for spike, rows in spikes)
    named = sum(rows is not None and spike.rows == rows for spike, rows in spikes)
    note = f"of {SEEDS * BAD_BATCHES} batches, {skipped} skipped and {named} with exactly their rows"
    yield row(
        "1% of batches corrupted, on_spike=skip", "corrupted", True, 1.03, f"{note}; {len(spikes) - skipped} others"
    )

    yield row("a surge of the learning rate, plain", "surge", False)
    counts = ", ".join(str(len(run.guard.findings)) for run in surged)
    yield row("a surge of the learning rate, rollback=25", "surge", True, 1.05, f"roll-backs {counts}")


def panel(top, title, trouble, ticks):
    """The first seed's training losses on a logarithmic axis, cut off at the last of `ticks`."""
    runs = {"plain": train(0, trouble, False), "guarded": train(0, trouble, True)}

    def x(step):
        return 44 + 560 * step / STEPS

    def y(loss):
        return top + 150 - 124 * math.log(min(loss, ticks[-1]) / ticks[0]) / math.log(ticks[-1] / ticks[0])

    yield f'<text x="44" y="{top + 14}" font-weight="600">{title}</text>'
    for tick in ticks:
        yield f'<path d="M44,{y(tick):.1f}h560" stroke="#e3e7ec"/>'
        yield f'<text x="38" y="{y(tick) + 4:.1f}" text-anchor="end">{tick:g}</text>'
    for line, (name, run) in enumerate(runs.items()):
        color, width = [("#d9730d", 2.4), ("#2563eb", 1)][line]
        points = " ".join(f"{x(step):.1f},{y(loss):.1f}" for step, loss in enumerate(run.losses) if loss > 0)
        yield f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="{width}"/>'
        yield f'<text x="614" y="{top + 84 + 18 * line}" fill="{color}">{name}: {run.final:.3f}</text>'
    yield f'<text x="614" y="{top + 66}">validation loss</text>'
    for spike in runs["guarded"].guard.spikes if trouble == "corrupted" else ():
        yield f'<circle cx="{x(spike.step):.1f}" cy="{y(spike.value):.1f}" r="4" fill="#2563eb"/>'
    for step in range(0, STEPS + 1, 100):
        yield f'<text x="{x(step):.0f}" y="{top + 166}" text-anchor="middle">{step or "step 0"}</text>'


def plot():
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 556" font-family="sans-serif" font-size="12" '
        'fill="#1f2933" stroke-linejoin="round"><rect width="720" height="556" fill="white"/>',
        *panel(6, "Training loss on clean data: the two runs are one", None, (1.5, 2, 3, 5)),
        *panel(190, "1% of the batches corrupted: a dot is a skipped batch", "corrupted", (1.5, 2, 3, 5)),
        *panel(374, f"The learning rate {SURGE:,} times too high for {len(SURGE_STEPS)} steps", "surge", (1, 100, 1e4)),
        "</svg>\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(plot(), encoding="utf-8")
