"""What peers share: data read without any code of ours, the customary convnet, and loops on a CPU-time budget."""

import gzip
import math
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

# Until glibc has seen a large block freed, it maps and unmaps each large tensor, which would slow the first seed.
torch.empty(30 * 2**20, dtype=torch.uint8)


def fashion_mnist(folder, split):
    """(N, 28, 28) uint8 images and their labels from the four .gz files."""
    prefix = Path(folder) / {"train": "train", "test": "t10k"}[split]
    with gzip.open(f"{prefix}-images-idx3-ubyte.gz") as images, gzip.open(f"{prefix}-labels-idx1-ubyte.gz") as labels:
        pixels = np.frombuffer(images.read(), np.uint8, offset=16).reshape(-1, 28, 28)
        return pixels.copy(), np.frombuffer(labels.read(), np.uint8, offset=8).astype(np.int64)


def class_folders(folder):
    """(N, H, W, 3) uint8 images and their labels from class folders of equal-sized PNG files."""
    files = sorted(Path(folder).glob("*/*.png"))
    classes = sorted({file.parent.name for file in files})
    images = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
    return images, np.array([classes.index(file.parent.name) for file in files])


def convnet(channels):
    def conv(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    layers = [*conv(channels, 32), nn.MaxPool2d(2), *conv(32, 64), *conv(64, 64), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, *conv(64, 128), *conv(128, 128), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def shuffled_batches(count, batch_size):
    while True:
        yield from torch.randperm(count)[: count - count % batch_size].split(batch_size)


def train_for(seconds, optimizer, batches, loss_of):
    """Spend `seconds` of CPU time: warm up over the first 5% of it, then follow a cosine to zero."""
    peak = optimizer.param_groups[0]["lr"]
    start = time.process_time()
    for steps, batch in enumerate(batches):
        spent = (time.process_time() - start) / seconds
        if spent >= 1:
            return {"cpu_s": spent * seconds, "steps": steps}
        for group in optimizer.param_groups:
            group["lr"] = peak * (spent / 0.05 if spent < 0.05 else (1 + math.cos(math.pi * (spent - 0.05) / 0.95)) / 2)
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()


# ---- For the expert peers ----


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised by three Newton-Schulz steps and scaled to the size of Adam's update."""

    def __init__(self, weights, lr, weight_decay):
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            state["momentum"].lerp_(weight.grad, 0.1)
            update = weight.grad.lerp(state["momentum"], 0.9).flatten(1)
            is_tall = update.shape[0] > update.shape[1]
            wide = update.T if is_tall else update
            wide = wide / (wide.norm() + 1e-12)
            for _ in range(3):
                gram = wide @ wide.T
                wide = wide.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
            update = wide.T if is_tall else wide
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape), alpha=0.2 * math.sqrt(wide.shape[1]) * group["lr"])


def expert_optimizers(model, lr, weight_decay, muon=True):
    """Muon, or else AdamW, for matrices and kernels; AdamW without decay for all else."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    matrices = [weight for weight in trained if weight.ndim in (2, 4)]
    others = [weight for weight in trained if weight.ndim not in (2, 4)]
    for_others = torch.optim.AdamW(others, lr, (0.9, 0.95), weight_decay=0, fused=True)
    if muon:
        return [Muon(matrices, lr, weight_decay), for_others]
    return [torch.optim.AdamW(matrices, lr, (0.9, 0.95), weight_decay=weight_decay, fused=True), for_others]


def train_as_expert(seconds, optimizers, batches, loss_of, clip=0):
    """Like train_for, with several optimisers. `loss_of` gets a batch and the share of the time that is spent."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    peaks = [group["lr"] for group in groups]
    weights = [weight for group in groups for weight in group["params"]]
    start = time.process_time()
    for steps, batch in enumerate(batches):
        spent = (time.process_time() - start) / seconds
        if spent >= 1:
            return {"cpu_s": spent * seconds, "steps": steps}
        for group, peak in zip(groups, peaks, strict=True):
            group["lr"] = peak * min(0.01 + spent / 0.05, (1 + math.cos(math.pi * spent)) / 2)
        loss_of(batch, spent).backward()
        if clip:
            nn.utils.clip_grad_norm_(weights, clip, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
