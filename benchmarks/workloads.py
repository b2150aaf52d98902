"""The training steps on which the guard and the tracer are measured. Each gives (model, optimizer, step, batch)."""

import torch
import torch.nn.functional as F
from torch import nn


def training(model, loss_of, batch):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step(batch):
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        return loss

    return model.train(), optimizer, step, batch


def weighted(losses, batch):
    """Each sample's loss is divided by its `count`, so that a count of 0 makes a fault that depends on the data."""
    return (losses / batch["count"]).mean()


def gpt2_model(layers=4, width=256):
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = {"n_layer": layers, "n_embd": width, "n_head": 4, "n_positions": 128, "vocab_size": 4096}
    return GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0, use_cache=False))


def gpt2_loss(model, batch):
    logits = model(batch["tokens"]).logits
    losses = F.cross_entropy(logits.flatten(0, 1), batch["tokens"].roll(-1, 1).flatten(), reduction="none")
    return weighted(losses.view(len(logits), -1).mean(1), batch)


def gpt2(layers=4, width=256):
    """GPT-2's shape: 4 layers, width 256, vocabulary 4,096, batch 8 x 128."""
    torch.manual_seed(0)
    batch = {"tokens": torch.randint(4096, (8, 128)), "count": torch.ones(8)}
    return training(gpt2_model(layers, width), gpt2_loss, batch)


def classifier(model, logits_of, *shape):
    def loss_of(model, batch):
        return weighted(F.cross_entropy(logits_of(model(batch["x"])), batch["y"], reduction="none"), batch)

    batch = {"x": torch.randn(shape), "y": torch.randint(10, shape[:1]), "count": torch.ones(shape[0])}
    return training(model, loss_of, batch)


def resnet18():
    """ResNet-18, batch 16 x 3 x 64 x 64."""
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000)
    return classifier(ResNetForImageClassification(config), lambda output: output.logits, 16, 3, 64, 64)


def mlp():
    """An MLP of 784-256-256-10, batch 128."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    return classifier(model, lambda logits: logits, 128, 784)


def rollout():
    """Policy gradient: 128 actions of a policy of 4-128-2, each sampled for one state, and then one update."""
    torch.manual_seed(0)
    policy = nn.ModuleDict({"hidden": nn.Linear(4, 128), "head": nn.Linear(128, 2)})

    def actions_for(states):
        return torch.distributions.Categorical(F.softmax(policy.head(F.relu(policy.hidden(states))), -1))

    def loss_of(_, batch):
        actions = [actions_for(torch.from_numpy(state).float()).sample().item() for state in batch["states"].numpy()]
        return -(actions_for(batch["states"].float()).log_prob(torch.tensor(actions)) * batch["returns"]).mean()

    return training(policy, loss_of, {"states": torch.randn(128, 4).double(), "returns": torch.randn(128)})
