"""Loops of the shapes that public scripts have. Each returns what it has trained, and `bad` plants a fault."""

import linecache

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


def line_of(finding):
    return linecache.getline(finding.file, finding.line).strip()


def pixels(bad):
    images = torch.rand(48, 4)
    images[37, 1] = torch.nan if bad else 0.5
    return TensorDataset(images, torch.arange(48) % 2)


def autoencoder(bad=False, **loader):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.1), nn.Linear(3, 4), nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters())
    for data, _ in DataLoader(pixels(bad), 8, shuffle=True, **loader):
        optimizer.zero_grad()
        F.binary_cross_entropy(model(data.view(-1, 4)), data).backward()
        optimizer.step()
    return [model, optimizer]


def gan(bad=False):
    """Three backward passes for two optimizers, a graph that outlives an update, and labels refilled in place."""
    generator = nn.Sequential(nn.Linear(2, 4, bias=False), nn.Tanh())
    critic = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1), nn.Sigmoid())
    for_generator, for_critic = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())
    criterion = nn.BCELoss()
    for index, (real, _) in enumerate(DataLoader(pixels(False), 8)):
        critic.zero_grad()
        label = torch.full((8,), 1.0)
        criterion(critic(real).view(-1), label).backward()
        noise = torch.randn(8, 2)
        noise[5] *= not (bad and index == 2)
        fake = generator(noise).square().sqrt()
        label.fill_(0)
        criterion(critic(fake.detach()).view(-1), label).backward()
        for_critic.step()
        generator.zero_grad()
        label.fill_(1)
        criterion(critic(fake).view(-1), label).backward()
        for_generator.step()
    return [generator, critic, for_generator, for_critic]


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(16, 8), nn.Linear(8, 16)

    def forward(self, x, y):
        logits = self.head(F.dropout(self.tokens(x), 0.1, self.training))
        return F.cross_entropy(logits.view(4 * 6, 16), y.view(-1))


def language(bad=False, scale=None):
    """The next batch is fetched before the backward pass, and shapes are written out."""
    text = np.random.default_rng(0).integers(16, size=400)
    model, fetched = Language(), []
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=bool(scale))

    def fetch():
        starts = torch.randint(390, (4,))
        x, y = (torch.stack([torch.from_numpy(text[i + k : i + k + 6].copy()) for i in starts]) for k in (0, 1))
        fetched.append(None)
        x[2, 3] = 77 if bad and len(fetched) == 7 else x[2, 3]
        return x, y

    x, y = fetch()
    for step in range(8):
        if step % 3 == 0:
            model.eval()
            with torch.no_grad():
                model(x, y).item()
            model.train()
        for _ in range(2):
            with torch.autocast("cpu", torch.float16, enabled=bool(scale)):
                loss = model(x, y) / 2
            x, y = fetch()
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return [model, optimizer, scaler]


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic, self.log_std = nn.Linear(3, 2), nn.Linear(3, 1), nn.Parameter(torch.zeros(2))

    def act(self, state, action=None):
        policy = torch.distributions.Normal(self.actor(state), self.log_std.exp())
        action = policy.sample() if action is None else action
        return action, policy.log_prob(action).sum(-1), self.critic(state).flatten()


def policy(bad=None, length=24):
    """A rollout into buffers, advantages, then minibatches. The agent itself is never called."""
    agent, world = Agent(), np.random.default_rng(0)
    optimizer = torch.optim.Adam(agent.parameters())
    length += bad == "minibatch"
    states, actions, rewards, values = torch.zeros(length, 3), torch.zeros(length, 2), *torch.zeros(2, length)
    for iteration in range(2):
        for t in range(length):
            states[t] = torch.Tensor(world.normal(size=3))
            with torch.no_grad():
                actions[t], _, values[t] = agent.act(states[t])
            reward = np.nan if bad == "reward" and (iteration, t) == (1, length - 3) else world.normal()
            rewards[t] = torch.tensor(reward)
        advantages = rewards - values
        for start in range(0, length, 8):
            chosen = np.arange(length)[start : start + 8]
            _, log_chance, value = agent.act(states[chosen], actions[chosen])
            gain = advantages[chosen]
            gain = (gain - gain.mean()) / (gain.std() + 1e-8)
            optimizer.zero_grad()
            (value.square().mean() - (gain * log_chance).mean()).backward()
            optimizer.step()
    return [agent, optimizer]


def lengths(bad, steps=4):
    for step in range(steps):
        x = torch.randn(6, 4)
        x[4] *= not (bad and step == 2)
        yield x


def by_hand(bad=False):
    model = nn.Linear(4, 4, bias=False)
    for x in lengths(bad):
        model.zero_grad()
        model(x).square().sum(1).sqrt().mean().backward()
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-0.1)
    return [model]


def without_modules(bad=False):
    weight = torch.randn(4, 4, requires_grad=True)
    for x in lengths(bad):
        (x @ weight).square().sum(1).sqrt().mean().backward()
        with torch.no_grad():
            weight -= 0.1 * weight.grad
            weight.grad.zero_()
    return [nn.ParameterList([weight.detach()])]


def functional(bad=False):
    model = nn.Linear(4, 4, bias=False)
    for x in lengths(bad):
        gradients = torch.autograd.grad(model(x).square().sum(1).sqrt().mean(), [model.weight])
        with torch.no_grad():
            model.weight.sub_(gradients[0], alpha=0.1)
    return [model]


def with_closure(bad=False, optimizer=torch.optim.SGD):
    model = nn.Linear(4, 4, bias=False)
    optimizer = optimizer(model.parameters(), lr=0.1)
    for x in lengths(bad):

        def closure(x=x):
            optimizer.zero_grad()
            loss = model(x).square().sum(1).sqrt().mean()
            loss.backward()
            return loss

        optimizer.step(closure)
    return [model]


def checkpointed(bad=False, reentrant=False):
    first, second = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.SGD([first.weight, second.weight], lr=0.1)
    for x in lengths(bad):
        optimizer.zero_grad()
        checkpoint(second, first(x), use_reentrant=reentrant).square().sum(1).sqrt().mean().backward()
        optimizer.step()
    return [first, second]


class Gaussian(nn.Linear):
    def forward(self, x):
        return torch.distributions.Normal(super().forward(x).square().sum(1).sqrt(), 1.0)


def returning_a_distribution(bad=False):
    model = Gaussian(4, 4, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in lengths(bad):
        optimizer.zero_grad()
        model(x).log_prob(torch.ones(6)).mean().neg().backward()
        optimizer.step()
    return [model]


def recurrent(bad=False):
    """Truncated backpropagation: the state goes from step to step, and its graph does not."""
    model, state = nn.GRU(4, 4, batch_first=True), torch.zeros(1, 6, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in lengths(bad):
        state = state.detach()
        optimizer.zero_grad()
        output, state = model(x[:, None], state)
        (output[:, 0] * x).square().sum(1).sqrt().mean().backward()
        optimizer.step()
    return [model]


class Regularised(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        self.penalty = y.square().sum(1).sqrt().mean()
        return y


def with_a_loss_in_an_attribute(bad=False):
    model = Regularised(4, 4, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in lengths(bad):
        optimizer.zero_grad()
        (model(x).mean() + model.penalty).backward()
        optimizer.step()
    return [model]


def with_features_from_a_hook(bad=False):
    model, features = nn.Sequential(nn.Linear(4, 4, bias=False), nn.ReLU(inplace=True), nn.Linear(4, 1)), {}
    model[0].register_forward_hook(lambda module, args, output: features.update(first=output.tanh()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in lengths(bad):
        optimizer.zero_grad()
        model(x)
        features["first"].square().sum(1).sqrt().mean().backward()
        optimizer.step()
    return [model]


def sharpness_aware(bad=False):
    model = nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in lengths(bad):
        climb = None
        for sign in 1, -1:
            optimizer.zero_grad()
            model(x).square().sum(1).sqrt().mean().backward()
            climb = 0.05 * model.weight.grad if climb is None else climb
            model.weight.data.add_(sign * climb)
        optimizer.step()
    return [model]


def updating_inside_backward(bad=False):
    model = nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step() or optimizer.zero_grad())
    for x in lengths(bad):
        model(x).square().sum(1).sqrt().mean().backward()
    return [model]
