"""Train a small ResNet in int8, in a plain PyTorch loop, on the bundled sample of MNIST."""

import torch
from digits import sample
from torch import nn

import symfx as sx
import symfx.torch

EPOCHS, BATCH = 3, 50


def normalised_conv(inputs, outputs, size, stride=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = normalised_conv(inputs, outputs, 3, stride)
        self.second = normalised_conv(outputs, outputs, 3)
        self.shortcut = normalised_conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


torch.manual_seed(0)
module = nn.Sequential(
    normalised_conv(1, 16, 3),
    nn.ReLU(),
    Block(16, 16, 1),
    Block(16, 32, 2),
    Block(32, 64, 2),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(64, 10),
)
model = symfx.torch.wrap(module, sx.Precision(sx.recipe("int8")))

(images, labels), (test_images, test_labels) = (
    (torch.tensor(x[:, None]), torch.tensor(y).long()) for x, y in sample()
)

optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, EPOCHS * len(images) // BATCH)
for epoch in range(1, EPOCHS + 1):
    model.train()
    for rows in torch.randperm(len(images)).split(BATCH):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimiser.step()
        schedule.step()

    model.eval()
    with torch.no_grad():
        wrong = model(test_images).argmax(1) != test_labels
    print(f"epoch {epoch}: test error {wrong.float().mean():.1%}")
