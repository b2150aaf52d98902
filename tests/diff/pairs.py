"""Pairs of runs, each with its right answer: `python pairs.py NAME a` against `python pairs.py NAME b`.

The answers and the `# cause` marks are model-labelled. One of the first four places of a verdict must be a marked line.
"""

import copy
import io
import os
import random
import sys
import tempfile
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

PAIRS = {}
SEED = int(os.environ.get("PAIR_SEED", "0"))


def pair(verdict, step=None, kind=None, name=None, says=(), steps=20):
    def register(function):
        PAIRS[function.__name__] = function
        function.expected = {"verdict": verdict, "step": step, "kind": kind, "name": name}
        function.says, function.steps = [says] if isinstance(says, str) else says, steps
        return function

    return register


def mlp(activation=nn.Tanh, *middle):
    return nn.Sequential(nn.Linear(10, 24), *middle, activation(), nn.Linear(24, 4))


def batches(count=5, rows=16):
    return list(zip(torch.randn(count, rows, 10), torch.randint(4, (count, rows)), strict=True))


def texts(count=4):
    tokens = torch.randint(30, (count, 4, 11))
    return [(each[:, :-1], each[:, 1:].clone()) for each in tokens]


def loss_of(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), **options)


def train(model, data, optimizer=None, loss=loss_of):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=3e-3)
    for x, y in data:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    return optimizer


class Attention(nn.Module):
    """`mix` takes q, k and v of shape [batch, head, token, 8], and `merge` joins the heads again."""

    def __init__(self, mix=None, merge=None):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.mix, self.merge = mix or fused_attention, merge or merge_heads

    def project(self, x):
        return self.q(x), self.k(x), self.v(x)

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (2, 8)).transpose(1, 2) for each in self.project(x))
        return x + self.out(self.merge(self.mix(q, k, v)))


class PackedAttention(Attention):
    def __init__(self, old):
        nn.Module.__init__(self)
        self.weight = nn.Parameter(torch.cat([old.q.weight, old.k.weight, old.v.weight]).detach())
        self.bias = nn.Parameter(torch.cat([old.q.bias, old.k.bias, old.v.bias]).detach())
        self.out, self.mix, self.merge = old.out, fused_attention, merge_heads

    def project(self, x):
        return F.linear(x, self.weight, self.bias).chunk(3, -1)


def fused_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def written_attention(q, k, v):
    hidden = torch.ones(10, 10, dtype=torch.bool).triu(1)
    return (q @ k.mT / 8**0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v


def merge_heads(heads):
    return heads.transpose(1, 2).flatten(2)


def transformer(first=None, second=None):
    model = nn.Sequential()
    model.embed = nn.Embedding(30, 16)
    model.blocks = nn.Sequential(Attention(**first or {}), Attention(**second or {}))
    model.norm, model.head = nn.LayerNorm(16), nn.Linear(16, 30)
    return model


# The same bits


@pair("same", says="the same bits in steps 0 to 4")
def evaluation_and_logging(b):
    model, data = mlp(nn.ReLU, nn.BatchNorm1d(24), nn.Dropout(0.2)), batches()
    optimizer = torch.optim.Adam(model.parameters())
    for batch in data:
        train(model, [batch], optimizer)
        if b:
            print(model.eval()(batch[0]).argmax(1), [p.norm().item() for p in model.train().parameters()])


@pair("same")
def evaluation_with_averaged_weights(b):
    model, data = mlp(), batches()
    optimizer, average = torch.optim.Adam(model.parameters()), copy.deepcopy(model)
    for batch in data:
        train(model, [batch], optimizer)
        if b:
            with torch.no_grad():
                kept = [p.clone() for p in model.parameters()]
                for p, mean in zip(model.parameters(), average.parameters(), strict=True):
                    p.copy_(mean.lerp_(p, 0.1))
                model(batch[0])
                for p, old in zip(model.parameters(), kept, strict=True):
                    p.copy_(old)


@pair("same")
def two_optimizers_for_one(b):
    model, data = mlp(), batches()
    parts = [model[0], model[2]] if b else [model]
    optimizers = [torch.optim.Adam(part.parameters()) for part in parts]
    for x, y in data:
        model.zero_grad()
        loss_of(model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()


@pair("same")
def optimizer_in_backward(b):
    model, data = mlp(), batches()
    if not b:
        return train(model, data, torch.optim.Adam(model.parameters()))
    optimizers = {p: torch.optim.Adam([p]) for p in model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    for x, y in data:
        loss_of(model(x), y).backward()


@pair("same")
def activation_checkpointing(b):
    model, data = mlp(nn.GELU, nn.Dropout(0.2)), batches()
    optimizer = torch.optim.Adam(model.parameters())
    train((lambda x: checkpoint(model, x, use_reentrant=False)) if b else model, data, optimizer)


@pair("same")
def loss_scaler(b):
    model, data = mlp(), batches()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", enabled=b)
    for x, y in data:
        optimizer.zero_grad()
        scaler.scale(loss_of(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()


@pair("same")
def unused_pooler(b):
    model, data = mlp(), batches()
    if b:
        model[0].pooler = nn.Linear(24, 24)
    train(model, data)


# Rounding


@pair("rounding", says=["the same up to rounding in steps 0 to 3", "relative to a typical gradient"])
def fused_projections_and_attention(b):
    data, model = texts(), transformer({"mix": written_attention}, {"mix": written_attention})
    if b:
        model.blocks = nn.Sequential(*map(PackedAttention, model.blocks))
    train(model, data)


@pair("rounding")
def accumulation(b):
    data, model = texts(), transformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for x, y in data:
        optimizer.zero_grad()
        for part, labels in zip(x.chunk(4 if b else 1), y.chunk(4 if b else 1), strict=True):
            (loss_of(model(part), labels, reduction="sum") / y.numel()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


@pair("rounding", says="with autocast off, they have the same bits")
def autocast(b):
    data, model = texts(), transformer()
    train(torch.autocast("cpu", torch.bfloat16, enabled=b)(model), data, torch.optim.AdamW(model.parameters()))


@pair("rounding", says=["b's GradScaler has skipped an update", "with autocast off, they have the same bits"])
def scaler_that_begins_too_high(b):
    model, data = mlp(), batches(12)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 2.0**22, enabled=b)
    for x, y in data:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=b):
            loss = loss_of(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@pair("rounding", says="in reduced precision")
def bfloat16_weights(b):
    mix = {"mix": written_attention} if b else None
    data, model = texts(), transformer(mix, mix).bfloat16()
    train(model, data)


@pair("rounding")
def float64(b):
    model, data = mlp(), batches()
    dtype = torch.float64 if b else torch.float32
    train(model.to(dtype), [(x.to(dtype), y) for x, y in data])


@pair("rounding")
def compiled(b):
    model, data = mlp(nn.GELU, nn.LayerNorm(24)), batches()
    train(torch.compile(model, backend="aot_eager_decomp_partition") if b else model, data)


@pair("rounding")
def fused_optimizer(b):
    """The rows are reversed too, since on some builds the fused update has the very same bits."""
    model, data = mlp(nn.ReLU, nn.BatchNorm1d(24)), batches(20)
    data = [(x.flip(0), y.flip(0)) for x, y in data] if b else data
    train(model, data, torch.optim.AdamW(model.parameters(), 1e-2, fused=b))


@pair("rounding")
def channels_last(b):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(200, 4))
    layout = torch.channels_last if b else torch.contiguous_format
    data = [(torch.randn(8, 3, 16, 16).to(memory_format=layout), torch.randint(4, (8,))) for _ in range(20)]
    train(model.to(memory_format=layout), data)


@pair("rounding", steps=40)
def relu_flips_after_a_bias_has_drifted(b):
    """The bias before a BatchNorm drifts apart. With this seed, a ReLU then flips in b and in neither twin."""
    torch.manual_seed(115)
    first = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU()]
    model = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(400, 5))
    data = zip(torch.randn(40, 16, 3, 16, 16), torch.randint(5, (40, 16)), strict=True)
    model.to(memory_format=torch.channels_last if b else torch.contiguous_format)
    train(model, data, torch.optim.Adam(model.parameters(), 1e-2))


@pair("rounding")
def rows_in_another_order(b):
    model, data = mlp(nn.ReLU), batches(20)
    train(model, [(x.flip(0), y.flip(0)) for x, y in data] if b else data)


@pair("rounding", says="but the weights still agree")
def summed_loss_with_lower_rate(b):
    model, data = mlp(), batches(rows=12)
    optimizer = torch.optim.SGD(model.parameters(), 0.1 / 12 if b else 0.1)
    train(model, data, optimizer, lambda logits, y: loss_of(logits, y, reduction="sum" if b else "mean"))


@pair("rounding", says="the optimizers are given other gradients, but the weights still agree")
def clipping_inside_the_optimizer(b):
    class Clipping(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            weights = self.param_groups[0]["params"]
            norm = torch.cat([p.grad.flatten() for p in weights]).norm()
            for p in weights:
                p -= 0.1 * p.grad * min(1, 0.1 / (norm + 1e-6))

    model = mlp()
    optimizer = Clipping(model.parameters(), {}) if b else torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches():
        optimizer.zero_grad()
        loss_of(model(x), y).backward()
        if not b:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


@pair("rounding")
def update_by_hand(b):
    model, data = mlp(), batches()
    if not b:
        return train(model, data, torch.optim.SGD(model.parameters(), 0.3))
    for x, y in data:
        loss_of(model(x), y).backward()
        for p in model.parameters():
            p.data -= p.grad / (1 / 0.3)
            p.grad.zero_()


@pair("rounding")
def relu_at_its_kink(b):
    """One unit's input is 0 but for rounding, so that the two orders of a sum put it on either side."""
    model, data = mlp(nn.ReLU), batches(3)
    x = data[0][0]
    with torch.no_grad():
        model[0].bias.zero_()
        plain, flipped = x @ model[0].weight.T, x.flip(1) @ model[0].weight.flip(1).T
        row, unit = (flipped > plain).nonzero()[0]
        model[0].bias[unit] = -plain[row, unit]
    first = (lambda x: x.flip(1) @ model[0].weight.flip(1).T) if b else (lambda x: x @ model[0].weight.T)
    train(lambda x: model[2](model[1](first(x) + model[0].bias)), data, torch.optim.Adam(model.parameters()))


# The first weights


@pair("differ", 0, "weights", "blocks.1")
def other_initialisation(b):
    data, model = texts(), transformer()
    if b:
        nn.init.normal_(model.blocks[1].out.weight, std=0.02)  # cause
    train(model, data)


@pair("differ", 0, "weights", "embed")
def other_frozen_weights(b):
    data, model = texts(), transformer()
    model.embed.requires_grad_(False)
    if b:
        model.embed.weight[5:] *= 0.5  # cause
    train(model, data)


@pair("differ", 0, "weights", says="a sets the seed")
def other_seed(b):
    torch.manual_seed(100 + b)
    train(mlp(), batches())


@pair("differ", 3, "weights", "2", says="only b has called load_state_dict")
def resume_loses_a_layer(b):
    model, data = mlp(), batches()
    optimizer = train(model, data[:3])
    if b:
        state, model = model.state_dict(), mlp()
        model.load_state_dict({key: value for key, value in state.items() if key[0] == "0"}, strict=False)
        optimizer = None
    train(model, data[3:], optimizer)


# The batch and the random state


@pair("differ", 0, "batch")
def other_normalisation(b):
    model, data = mlp(), batches()
    data = [(x / x.std(unbiased=b), y) for x, y in data]  # cause
    train(model, data)


@pair("differ", 1, "batch")
def other_targets(b):
    data, model = texts(), transformer()
    if b:
        data[1][1][:, -1] = -100
    train(model, data)


@pair("differ", 3, "batch", says="a's loader chose the samples")
def resume_repeats_data(b):
    model, dataset = mlp(), TensorDataset(*batches(1, 48)[0])
    loader = DataLoader(dataset, 8, shuffle=True, generator=torch.Generator().manual_seed(0))
    data, optimizer = iter(loader), torch.optim.Adam(model.parameters())
    for step in range(5):
        if b and step == 3:
            data = iter(DataLoader(dataset, 8, shuffle=True, generator=torch.Generator().manual_seed(0)))
        train(model, [next(data)], optimizer)


@pair("differ", 3, "batch", says="only b draws from torch's global generator")
def validation_draws(b):
    model, dataset = mlp(), TensorDataset(*batches(1, 24)[0])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        train(model, DataLoader(dataset, 8, shuffle=True), optimizer)
        if b:
            for x, _ in DataLoader(dataset, 8):  # cause
                model(x)


@pair("differ", 3, "batch", says="before the update of step 1, only b draws")
def sampling_draws_in_an_earlier_step(b):
    model, dataset = mlp(), TensorDataset(*batches(1, 24)[0])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        for index, batch in enumerate(DataLoader(dataset, 8, shuffle=True)):
            train(model, [batch], optimizer)
            if b and index == 0:
                print(torch.multinomial(model(batch[0]).softmax(1), 1))  # cause


@pair("differ", 2, "random", "1")
def resume_loses_the_random_state(b):
    model, data = mlp(nn.Tanh, nn.Dropout(0.3)), batches()
    optimizer = train(model, data[:2])
    if b:
        torch.manual_seed(0)
    train(model, data[2:], optimizer)


@pair("differ", 0, "random")
def draws_in_another_order(b):
    def noisy(x):
        if b:
            noise, level = torch.randn_like(x), torch.rand(16, 1)
        else:
            level, noise = torch.rand(16, 1), torch.randn_like(x)
        return model(x + level * noise)

    model = mlp()
    train(noisy, batches(), torch.optim.Adam(model.parameters()))


@pair("differ", 0, "batch", says="b makes a generator without a seed")
def unseeded_generator(b):
    model, data = mlp(), batches()
    source = np.random.default_rng(None if b else 0)  # cause
    train(model, [(x + torch.from_numpy(source.normal(0, 0.05, 10)).float(), y) for x, y in data])


@pair("differ", 0, "batch", says="a uses Python's random module without a seed")
def unseeded_python(b):
    model, (x, y) = mlp(), batches(1, 64)[0]
    if b:
        random.seed(0)
    rows = random.sample(range(64), 16)  # cause
    train(model, [(x[rows], y[rows])] * 3)


@pair("differ", 0, "random", says="uses NumPy's global generator without a seed")
def unseeded_noise_in_the_model(b):
    class Noisy(nn.Tanh):
        def forward(self, x):
            return x.tanh() + torch.tensor(np.random.randn(24), dtype=x.dtype)  # cause

    train(mlp(Noisy), batches())


@pair("differ", 0, "weights", says="sets another seed in each run")
def seeded_by_the_clock(b):
    torch.manual_seed(time.time_ns())  # cause
    train(mlp(), batches())


# Settings and updates


class PlainAdamW(torch.optim.Optimizer):
    def __init__(self, parameters, lr, corrects_bias=True):
        super().__init__(parameters, {"lr": lr, "eps": 1e-8, "weight_decay": 0.0})
        self.corrects_bias = corrects_bias

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            t, m, v = self.state[p].get("all", (0, 0.0, 0.0))
            t, m, v = self.state[p]["all"] = t + 1, 0.9 * m + 0.1 * p.grad, 0.999 * v + 0.001 * p.grad**2
            if self.corrects_bias:
                m, v = m / (1 - 0.9**t), v / (1 - 0.999**t)
            p -= self.defaults["lr"] * m / (v.sqrt() + 1e-8)


@pair("differ", 0, "setting", "weight_decay", says="0.01 in AdamW")
def default_decay(b):
    model = mlp()
    train(model, batches(6), (torch.optim.AdamW if b else PlainAdamW)(model.parameters(), 1e-3))


@pair("differ", 0, "setting", "weight_decay")
def decay_on_biases(b):
    model = mlp()
    groups = [{"params": [p], "weight_decay": 0.01 * (b or p.dim() > 1)} for p in model.parameters()]
    train(model, batches(), torch.optim.AdamW(groups, 1e-5))


@pair("differ", 2, "setting", "lr")
def schedule_off_by_one(b):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2 if b else 3)
    for batch in batches():
        train(model, [batch], optimizer)
        schedule.step()


@pair("differ", 0, "setting", "max_norm")
def other_clipping(b):
    model, data = mlp(), batches()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in data:
        optimizer.zero_grad()
        loss_of(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1 if b else 0.2)  # cause
        optimizer.step()


@pair("differ", 0, "update")
def no_bias_correction(b):
    model = mlp()
    train(model, batches(), PlainAdamW(model.parameters(), 1e-3, corrects_bias=not b))


@pair("differ", 3, "update", says="counts 3 earlier updates, and b's 0")
def resume_loses_moments(b):
    model, data = mlp(), batches()
    optimizer = train(model, data[:3])
    if b:
        torch.save(model.state_dict(), file := io.BytesIO())
        model, optimizer = mlp(), None
        model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    train(model, data[3:], optimizer)


@pair("differ", 0, "update", "2", says="is not in the optimizer in b")
def left_out_of_the_optimizer(b):
    model = mlp()
    train(model, batches(), torch.optim.Adam((model[0] if b else model).parameters()))


@pair("differ", 0, "update")
def clamp_after_the_update(b):
    model, data = mlp(), batches()
    optimizer = torch.optim.Adam(model.parameters())
    for batch in data:
        train(model, [batch], optimizer)
        if b:
            model[0].weight.data.clamp_(-0.2, 0.2)


# The forward pass


@pair("differ", 0, "forward", "1")
def gelu_variant(b):
    class Tanh(nn.Module):
        def forward(self, x):
            return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))  # cause

    train(mlp(nn.GELU if b else Tanh), batches())


@pair("differ", 0, "forward", "norm", says=["eps=1e-05", "eps=0.001"])
def other_epsilon(b):
    data, model = texts(), transformer()
    model.norm.eps = 1e-3 if b else 1e-5
    train(model, data)


@pair("differ", 0, "forward", "blocks.1")
def mask_off_by_one(b):
    def mix(q, k, v):
        hidden = torch.ones(10, 10, dtype=torch.bool).triu(2)  # cause
        scores = q @ k.mT / 8**0.5
        return scores.masked_fill(hidden, -1e9).softmax(-1) @ v

    train(transformer(None, {"mix": mix if b else written_attention}), texts())


@pair("differ", 0, "forward", "blocks.0")
def attention_not_scaled(b):
    def mix(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1.0)  # cause

    train(transformer({"mix": mix if b else written_attention}), texts())


@pair("differ", 0, "forward", "blocks.1", says="another order or layout")
def heads_merged_without_transpose(b):
    def merge(heads):
        return heads.reshape(4, 10, 16)  # cause

    train(transformer(None, {"merge": merge} if b else None), texts())


@pair("differ", 0, "forward", "1", says="1 is in eval mode in b only")
def left_in_eval_mode(b):
    train(mlp(nn.Tanh, nn.Dropout(0.3)).train(not b), batches())


@pair("differ", 0, "forward", "1", says="giving float16")
def stray_cast(b):
    class Cast(nn.Tanh):
        def forward(self, x):
            return x.half().float().tanh()  # cause

    train(mlp(Cast if b else nn.Tanh), batches())


@pair("differ", 0, "forward", "1", says="found with autocast off")
def fault_under_autocast(b):
    model = mlp(lambda: nn.GELU("tanh" if b else "none"))
    train(torch.autocast("cpu", torch.bfloat16)(model), batches(), torch.optim.AdamW(model.parameters()))


@pair("differ", 0, "forward")
def label_smoothing(b):
    def loss(logits, y):
        return F.cross_entropy(logits, y, label_smoothing=0.1 * b)  # cause

    train(mlp(), batches(), loss=loss)


@pair("differ", 2, "forward", says="b makes 2 backward passes")
def mean_of_means(b):
    data, model = texts(), transformer()
    data[2][1][3, 4:] = -100
    optimizer = torch.optim.AdamW(model.parameters())
    for x, y in data:
        optimizer.zero_grad()
        for part, labels in zip(x.chunk(1 + b), y.chunk(1 + b), strict=True):
            (F.cross_entropy(model(part).flatten(0, 1), labels.flatten()) / (1 + b)).backward()  # cause
        optimizer.step()


@pair("differ", 0, "forward", "1")
def batch_norm_over_micro_batches(b):
    model, data = mlp(nn.Tanh, nn.BatchNorm1d(24)), batches()
    optimizer = torch.optim.AdamW(model.parameters())
    for x, y in data:
        optimizer.zero_grad()
        for part, labels in zip(x.chunk(1 + b), y.chunk(1 + b), strict=True):
            (loss_of(model(part), labels) / (1 + b)).backward()
        optimizer.step()


@pair("differ", 1, "forward", "1.running_mean")
def evaluation_in_train_mode(b):
    model, data = mlp(nn.Tanh, nn.BatchNorm1d(24)), batches()
    optimizer = torch.optim.Adam(model.parameters())
    for batch in data:
        train(model, [batch], optimizer)
        if b:
            with torch.no_grad():
                model(data[0][0] + 1)


@pair("differ", 150, "forward", "1", says="steps 0 to 149: the same bits", steps=160)
def fault_at_step_150(b):
    model, data = mlp(nn.LeakyReLU), batches(160, 8)
    optimizer = train(model, data[:150])
    model[1].negative_slope = 0.011 if b else 0.01
    train(model, data[150:], optimizer)


@pair("differ", 90, "batch", steps=100)
def fault_long_after_rounding_began(b):
    """With ReLU and Adam, a twin that begins at step 0 has drifted off long before."""
    model = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4))
    data = [(x.flip(0), y.flip(0)) if b else (x, y) for x, y in batches(100, 32)]
    if b:
        data[90][0][0] *= 1.1
    train(model, data, torch.optim.Adam(model.parameters(), 1e-2))


@pair("differ", 0, "forward", "7")
def faint_fault_among_many_relus(b):
    """The twin flips some ReLUs at once, which changes its gradients more than the fault does."""
    blocks = [(nn.Conv2d(16 if at else 3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()) for at in range(3)]
    model = nn.Sequential(*sum(blocks, ()), nn.Flatten(), nn.Linear(16 * 26 * 26, 4))
    model[7].eps = 3e-5 if b else 1e-5
    train(model, [(torch.randn(32, 3, 32, 32), torch.randint(4, (32,)))] * 2)


@pair("differ", 1, "forward", "generator")
def generator_of_a_gan(b):
    generator = nn.Sequential(nn.Linear(4, 16), nn.LeakyReLU(0.2), nn.Linear(16, 10))
    critic = mlp()
    optimizers = [torch.optim.Adam(each.parameters()) for each in (critic, generator)]
    for real, y in batches(3):
        train(critic, [(real, y)], optimizers[0])
        generator[1].negative_slope = 0.1 if b else 0.2
        train(lambda z: critic(generator(z)), [(torch.randn(16, 4), y)], optimizers[1])


@pair("differ", 0, "forward")
def no_modules(b):
    weight = torch.randn(10, 4, requires_grad=True)
    for x, y in batches():
        logits = (x @ weight) / (2.0 if b else 1.5)  # cause
        F.cross_entropy(logits, y).backward()
        with torch.no_grad():
            weight -= 0.1 * weight.grad
        weight.grad = None


# The backward pass


@pair("differ", 0, "backward", "1")
def custom_backward(b):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.tanh())
            return x.tanh()

        @staticmethod
        def backward(ctx, incoming):
            return incoming * (1 - ctx.saved_tensors[0].abs())  # cause

    class Custom(nn.Module):
        forward = staticmethod(Function.apply)

    train(mlp(Custom if b else nn.Tanh), batches())


@pair("differ", 0, "backward", says="has 2 times the norm")
def accumulation_not_divided(b):
    model, data = mlp(), batches()
    optimizer = torch.optim.AdamW(model.parameters())
    for x, y in data:
        optimizer.zero_grad()
        for part, labels in zip(x.chunk(1 + b), y.chunk(1 + b), strict=True):
            F.cross_entropy(model(part), labels).backward()  # cause
        optimizer.step()


@pair("differ", 1, "backward", says="nothing has cleared")
def gradients_not_cleared(b):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches():
        if not b:
            optimizer.zero_grad()
        loss_of(model(x), y).backward()
        optimizer.step()


@pair("differ", 0, "backward", "0", says="gets no gradient in b")
def detached_features(b):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    train(lambda x: model[2](model[:2](x).detach() if b else model[:2](x)), batches(), optimizer)


@pair("differ", 0, "backward", "blocks.1")
def detached_keys(b):
    def mix(q, k, v):
        return fused_attention(q, k * 0.5 + k.detach() * 0.5, v)  # cause

    train(transformer(None, {"mix": mix} if b else None), texts())


@pair("differ", 0, "forward", says="look at what torch.compile does")
def fault_only_when_compiled(b):
    def backend(graph, _):
        return lambda *args: [output * 1.01 for output in graph(*args)]

    model = mlp()
    train(torch.compile(model, backend=backend) if b else model, batches())


# Ranks


def on_ranks(count, function, *args):
    if count == 1:
        return function(0, 1, *args)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_rank, (count, folder, function, args), count, start_method="fork")


def _rank(rank, count, folder, function, args):
    dist.init_process_group("gloo", init_method=f"file://{folder}/meet", rank=rank, world_size=count)
    function(rank, count, *args)
    dist.barrier()


def _train_rank(rank, count, data, model, wrap):
    model = wrap(model) if count > 1 else model
    train(model, [(x.chunk(count)[rank], y.chunk(count)[rank]) for x, y in data])


@pair("rounding")
def one_rank_against_two(b):
    on_ranks(1 + b, _train_rank, texts(), transformer(), nn.parallel.DistributedDataParallel)


@pair("rounding")
def one_rank_against_two_shards(b):
    def shard(model):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    on_ranks(1 + b, _train_rank, texts(), transformer(), shard)


@pair("differ", 1, "forward", says="on each of 2 ranks")
def mean_over_each_ranks_tokens(b):
    data = texts()
    data[1][1][3, 4:] = -100
    on_ranks(1 + b, _train_rank, data, transformer(), nn.parallel.DistributedDataParallel)


@pair("differ", 0, "batch")
def ranks_with_the_same_rows(b):
    def train_rank(rank, count, data, model):
        _train_rank(0, count, data, model, nn.parallel.DistributedDataParallel)

    on_ranks(1 + b, train_rank, texts(), transformer())


@pair("differ", 0, "backward")
def ranks_that_do_not_reduce(b):
    on_ranks(1 + b, _train_rank, texts(), transformer(), lambda model: model)


if __name__ == "__main__":
    torch.manual_seed(SEED)
    PAIRS[sys.argv[1]](sys.argv[2] == "b")
