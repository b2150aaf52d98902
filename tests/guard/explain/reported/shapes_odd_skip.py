"""Pooling rounds an odd size down, so what comes back up no longer fits the skip connection.
https://github.com/bigmb/Unet-Segmentation-Pytorch-Nest-of-Unets/issues/52
"""

# expect: {"raises": "RuntimeError", "says": ["\\b11\\D{1,3}11\\b", "\\b10\\D{1,3}10\\b", "pool"]}
import torch
from torch import nn


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Conv2d(count, 4, 3, padding=1) for count in (1, 4, 4))
        self.pool, self.up = nn.MaxPool2d(2), nn.Upsample(scale_factor=2)
        self.out = nn.Conv2d(8, 1, 1)

    def forward(self, images):
        top = self.first(images).relu()
        middle = self.second(self.pool(top)).relu()
        small = self.pool(middle)  # <- cause
        bottom = self.third(small).relu()
        grown = self.up(bottom)
        return self.out(torch.cat((middle, grown), dim=1))


model = UNet()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(2, 1, 22, 22)).mean().backward()
    optimizer.step()
