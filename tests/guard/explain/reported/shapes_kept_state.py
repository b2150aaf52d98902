"""The hidden state is made once for full batches, and the last batch of the validation set is short.
https://github.com/gabrielloye/LSTM_Sentiment-Analysis/issues/4
"""

# expect: {"raises": "RuntimeError", "says": ["\\b5\\b", "\\b10\\b", "(last|short|earlier|before)"]}
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Sentiment(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 6)
        self.lstm = nn.LSTM(6, 8, batch_first=True)
        self.out = nn.Linear(8, 1)

    def forward(self, tokens, state):
        outputs, state = self.lstm(self.words(tokens), state)
        return self.out(outputs[:, -1]).squeeze(1), state


def loader(count):
    return DataLoader(TensorDataset(torch.randint(30, (count, 7)), torch.rand(count)), batch_size=10)


model = Sentiment()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for tokens, labels in loader(30):
    optimizer.zero_grad()
    logits, _ = model(tokens, (torch.zeros(1, 10, 8), torch.zeros(1, 10, 8)))
    nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
    optimizer.step()
state = torch.zeros(1, 10, 8), torch.zeros(1, 10, 8)  # <- cause
for tokens, _ in loader(25):
    state = tuple(each.data for each in state)  # <- cause
    logits, state = model(tokens, state)
