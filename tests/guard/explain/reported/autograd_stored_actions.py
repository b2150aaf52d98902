"""Log-probabilities are kept from one episode to the next, and so are trained on twice.
https://github.com/pytorch/examples/issues/151
"""

# expect: {"raises": "RuntimeError", "says": ["saved_actions", "(earlier|previous|before)"]}
import torch
from torch import nn


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        self.saved_actions = []

    def forward(self, state):
        return self.net(state).softmax(-1)


def act(state):
    choices = torch.distributions.Categorical(policy(state))
    action = choices.sample()
    policy.saved_actions.append(choices.log_prob(action))  # <- cause
    return action.item()


def finish_episode():
    loss = -torch.stack(policy.saved_actions).sum()  # <- cause
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


policy = Policy()
optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
for _ in range(3):
    for _ in range(5):
        act(torch.randn(4))
    finish_episode()
