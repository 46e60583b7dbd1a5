"""The paper's round in PyTorch, at batch 64: python peer_round.py float32|bfloat16|compiled."""

import statistics
import sys
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def normed(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            normed(inputs, outputs, 3, stride), nn.ReLU(), normed(outputs, outputs)
        )
        self.shortcut = normed(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu()
        return self.body(x) + self.shortcut(x)


def classifier() -> nn.Module:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = map(Block, widths, widths[1:])
    return nn.Sequential(
        normed(3, 16), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 60)
    )


def generator() -> nn.Module:
    layers = [nn.Linear(512, 4096), nn.Unflatten(1, (64, 8, 8)), nn.BatchNorm2d(64)]
    for width in (64, 32):
        layers += [nn.Upsample(scale_factor=2), normed(64, width), nn.LeakyReLU(0.2)]
    return nn.Sequential(
        *layers, nn.Conv2d(32, 3, 3, 1, 1), nn.Tanh(), nn.BatchNorm2d(3, affine=False)
    )


def round_seconds(mode: str) -> float:
    made = classifier().eval().requires_grad_(False), classifier(), generator()
    models: list[Any] = [model.to(memory_format=torch.channels_last) for model in made]
    old, auxiliary, draw = map(torch.compile, models) if mode == "compiled" else models
    of_a, of_g = (
        torch.optim.SGD(auxiliary.parameters(), 0.1, 0.9),
        torch.optim.Adam(draw.parameters()),
    )
    times = []
    for _ in range(7):
        began = time.perf_counter()
        for optimiser in [of_a] * 5 + [of_g]:
            with torch.autocast("cpu", enabled=mode != "float32"):
                with torch.set_grad_enabled(optimiser is of_g):
                    logits = old(images := draw(torch.randn(64, 512)))
                loss = functional.l1_loss(auxiliary(images), logits)
                if optimiser is of_g:
                    loss = 0.01 * (logits.softmax(1) * logits.log_softmax(1)).sum(1).mean() - loss
            optimiser.zero_grad()
            loss.backward(inputs=optimiser.param_groups[0]["params"])
            optimiser.step()
        times.append(time.perf_counter() - began)
    return statistics.median(times[2:])


if __name__ == "__main__":
    print(round_seconds(sys.argv[1]))
