"""Order-agnostic models (ARDM), with uniform masks.

The customary one is a dilated residual network with a 256-way softmax. The expert's is a small U-Net with a mixture of
logistics, whose head skips the visible pixels.
"""

import math
from argparse import Namespace

import torch
import torch.nn.functional as F
from harness import expert_optimizers, fashion_mnist, shuffled_batches, train_as_expert, train_for
from torch import nn

import train_mac


class Network(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.stem, self.head = nn.Conv2d(2, width, 3, padding=1), nn.Conv2d(width, 256, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=d, dilation=d))
            for d in (1, 2, 4, 1, 1)
        )

    def forward(self, pixels, visible):
        x = self.stem(torch.stack([(pixels / 127.5 - 1) * visible, visible.float()], 1))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def hidden_nats(model, pixels, sizes):
    """For each image, the mean loss of its hidden pixels when `sizes` random pixels are visible."""
    visible = (torch.rand(len(pixels), 784).argsort(1) < sizes[:, None]).view(-1, 28, 28)
    nats = F.cross_entropy(model(pixels, visible), pixels.long(), reduction="none")
    return (nats * ~visible).sum((1, 2)) / (784 - sizes)


def uniform_masks(folder, seconds):
    images, model = torch.from_numpy(fashion_mnist(folder, "train")[0]), Network()
    optimizer, batches = torch.optim.Adam(model.parameters(), 5e-3), shuffled_batches(len(images), 32)
    cost = train_for(
        seconds, optimizer, batches, lambda i: hidden_nats(model, images[i], torch.randint(784, [32])).mean()
    )
    test = torch.from_numpy(fashion_mnist(folder, "test")[0])
    sizes = torch.randperm(len(test)) * 784 // len(test)  # evenly spread, which lowers the estimate's variance
    with torch.no_grad():
        nats = [hidden_nats(model, *batch) for batch in zip(test.split(50), sizes.split(50), strict=True)]
    return cost | {"joint_bpd": torch.cat(nats).mean().item() / math.log(2)}


# ---- The expert peer ----


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.spatial = nn.Conv2d(width, width, 3, padding=1)
        self.mix = nn.Conv2d(width, width, 1, bias=False)
        nn.init.zeros_(self.mix.weight)

    def forward(self, x):
        return x + self.mix(F.silu(self.spatial(x)))


class SmallUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(4, 16, 5, padding=2)
        self.position = nn.Parameter(torch.zeros(28, 28, 16))  # three dimensions, so that AdamW trains it
        self.to_14 = nn.Sequential(nn.SiLU(), nn.Conv2d(16, 32, 2, stride=2), Residual(32))
        self.to_7 = nn.Sequential(nn.Conv2d(32, 64, 2, stride=2), Residual(64), Residual(64))
        self.from_7 = nn.Sequential(nn.Conv2d(64, 128, 1), nn.PixelShuffle(2))
        self.from_14 = nn.Sequential(Residual(32), nn.Conv2d(32, 64, 1), nn.PixelShuffle(2))
        self.last = Residual(16)
        self.head = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 15))

    def forward(self, shades, visible, shares, hidden):
        """(15, hidden) parameters of five logistics, for the pixels whose flat indices are `hidden`."""
        black = (shades == 0) & visible
        planes = [(4 * shades - 2) * visible, black, visible, shares[:, None, None].expand_as(shades)]
        full = self.stem(torch.stack(planes, 3).movedim(3, 1)) + self.position.movedim(2, 0)
        half = self.to_14(full)
        half = half + self.from_7(self.to_7(half))
        full = self.last(full + self.from_14(half))
        features = full.movedim(1, 3).flatten(0, 2).index_select(0, hidden)
        return self.head(features).T.contiguous()


def logistic_nats(outputs, shades):
    """PixelCNN++'s mixture of discretised logistics, in which black and white take the tails."""
    logits, means, log_slopes = outputs.chunk(3)
    slopes = (log_slopes + 2).clamp(-2, 7).exp()
    errors = (2 * shades - 1 - means) * slopes
    half_bin = slopes / 255
    not_black = (shades > 0).float()
    not_white = (shades < 1).float()
    log_mass = not_white * F.logsigmoid(errors + half_bin) + not_black * F.logsigmoid(half_bin - errors)
    log_mass = log_mass + not_black * not_white * torch.log(-torch.expm1(-2 * half_bin))
    return -(logits.log_softmax(0) + log_mass).logsumexp(0)


def expert_nats(model, shades, shares):
    """For each image, the mean loss of its hidden pixels when that share of them is visible."""
    sizes = (784 * shares).long().clamp(max=783)
    visible = (torch.rand(len(shades), 784).argsort(1) < sizes[:, None]).view(-1, 28, 28)
    hidden = (~visible).flatten().nonzero()[:, 0]
    nats = logistic_nats(model(shades, visible, shares, hidden), shades.flatten()[hidden])
    return torch.zeros(len(shades)).index_add(0, hidden // 784, nats) / (784 - sizes)


def spread_shares(count):
    return (torch.randperm(count) + torch.rand(count)) / count


class AsConditionals:
    """The expert's model with the interface through which train_mac.py asks its queries."""

    shape = (1, 28, 28)

    def __init__(self, model):
        self.model = model

    def __call__(self, values, visible):
        shares = (visible.sum(1) + 0.5) / 784  # in training, a share is anywhere between two sizes
        return self.model(values.view(-1, 28, 28) / 255, visible.view(-1, 28, 28), shares, torch.arange(values.numel()))

    def nats(self, outputs, values):
        return logistic_nats(outputs, values.flatten() / 255).view_as(values)


@torch.no_grad()
def on_our_queries(model, test, order):
    """Joint and marginal bits a dimension of (N, 784) pixels, on the queries of train_mac.py's test row."""
    args = Namespace(order=order, exact=0)
    batches = torch.arange(len(test)).split(32)
    bits = [train_mac.query_bits(AsConditionals(model), test[indices].long(), indices, 0, args) for indices in batches]
    return torch.cat(bits, 1).mean(1).tolist()


def expert(folder, seconds):
    images = torch.from_numpy(fashion_mnist(folder, "train")[0]) / 255
    model = SmallUNet().to(memory_format=torch.channels_last)

    def loss_of(batch, spent):
        return expert_nats(model, images[batch], spread_shares(len(batch))).mean()

    optimizers = expert_optimizers(model, lr=0.02, weight_decay=0.01)
    cost = train_as_expert(seconds, optimizers, shuffled_batches(len(images), 16), loss_of, clip=1)
    test = torch.from_numpy(fashion_mnist(folder, "test")[0]).flatten(1)
    # Along our chains both sides predict the same pixel from the same pixels, so most of the estimate's error cancels.
    joint, marginal = on_our_queries(model, test, "spaced")
    random_joint, random_marginal = on_our_queries(model, test, "random")
    in_random_order = {"random_joint_bpd": random_joint, "random_marginal_bpd": random_marginal}
    return cost | {"joint_bpd": joint, "marginal_bpd": marginal} | in_random_order
