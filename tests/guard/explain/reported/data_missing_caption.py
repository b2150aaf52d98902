"""One sample has None for a field, and a worker cannot collate its batch. The data is a random split.
https://github.com/deepglugs/deep_imagen/issues/7
"""

# expect: {"raises": "AttributeError", "says": ["index 21\\b", "None", "tags"]}
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split


class Pictures(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, i):
        return {"image": torch.rand(6), "tags": None if i == 21 else torch.ones(3)}


if __name__ == "__main__":
    train, _ = random_split(Pictures(), [39, 1], torch.Generator().manual_seed(0))
    model = nn.Linear(6, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(train, batch_size=8, num_workers=1):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch["image"]), batch["tags"]).backward()
        optimizer.step()
