"""Small models for the tests of the reports."""

import time

import torch
from torch import nn

HOSTILE = "<img src=x onerror=alert(1)>[bold]$x$\x1b[31m"


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.stem(x).mean((2, 3)))


def classifier():
    return Classifier().eval(), (torch.randn(2, 3, 10, 10),)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        return self.linear(x).tanh()


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 4)

    def decode(self, x):
        return self.linear(x).sigmoid()


class Scheduler:
    def __init__(self, pause):
        self.pause = pause

    def step(self, x):
        time.sleep(self.pause)
        return x + torch.randn_like(x)


class Pipeline:
    """Not a module. It loops over one of its parts, reaches one by a method, and idles another."""

    def __init__(self, pause=0.0):
        self.encoder, self.denoiser, self.checker = Block(), Block(), Block()
        self.coder = Coder()
        self.scheduler = Scheduler(pause)

    def __call__(self, x, steps=3):
        x = self.encoder(x)
        for _ in range(steps):
            x = self.scheduler.step(self.denoiser(x))
        return {"images": self.coder.decode(x).numpy()}


class Named(nn.Module):
    """Its one layer has a name that means something to browsers, notebooks and terminals."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({HOSTILE: nn.Linear(16, 16)})

    def forward(self, x):
        return self.layers[HOSTILE](x)
