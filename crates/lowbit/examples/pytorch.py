"""Prints what PyTorch makes of train.rs and unet.rs, as the constants that those examples hold themselves against."""

import math

import torch
from torch.nn import functional


def pattern(shape: list[int], seed: int, factor: float) -> torch.Tensor:
    i = torch.arange(math.prod(shape))
    return (((i * i * 31 + i * seed) % 257 / 128 - 1) * factor).reshape(shape)


def train() -> list[float]:
    shapes = [[16, 32], [32], [32, 8], [8]]
    masters = [pattern(shape, seed, 0.25).requires_grad_() for shape, seed in zip(shapes, [3, 5, 7, 11], strict=True)]
    inputs = pattern([64, 16], 13, 1)
    target = (inputs[:, ::2] * inputs[:, 1::2] + inputs[:, ::2]).half().float()
    optimizer = torch.optim.AdamW(masters, lr=0.01, weight_decay=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=40)
    losses = []
    for number in range(101):
        x = (inputs * (30_000 if number == 25 else 1)).half()
        w1, b1, w2, b2 = (master.half() for master in masters)
        loss = functional.mse_loss(torch.addmm(b2, torch.addmm(b1, x, w1).relu(), w2).float(), target)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return losses[::10]


def unet() -> list[float]:
    def layer(x: torch.Tensor, channels: int) -> torch.Tensor:
        weight, bias = pattern([channels, x.shape[1], 3, 3], 3, 0.25), pattern([channels], 5, -0.125)
        return functional.conv2d(x, weight.bfloat16(), bias.bfloat16(), padding=1).relu()

    skip = layer(pattern([1, 3, 16, 16], 7, 1).bfloat16(), 16)
    middle = layer(functional.max_pool2d(skip, 2), 32)
    out = layer(torch.cat([functional.interpolate(middle, scale_factor=2), skip], 1), 8)
    return [mean.item() for mean in out.float().mean([0, 2, 3])]


for example in train, unet:
    print(example.__name__, [float(f"{value:.5g}") for value in example()])
