"""pytorch-metric-learning's ArcFace loss, as is customary and as an expert tunes it, and the AUC on LFW's pairs."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from harness import expert_optimizers, shuffled_batches, train_as_expert, train_for
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import nn


def read_faces(files, side=56):
    """(N, 3, side, side) pixels from -1 to 1."""
    pixels = np.stack([np.asarray(Image.open(file).convert("RGB").resize((side, side))) for file in files])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def training_faces(folder, side=56):
    """The pixels of train/, and the number of each image's person."""
    files = sorted(Path(folder, "train").glob("*/*.jpg"))
    _, labels = np.unique([file.parent.name for file in files], return_inverse=True)
    return read_faces(files, side), torch.from_numpy(labels)


@torch.no_grad()
def pairs_auc(embed, folder, side=56):
    """Each embedding is summed with that of the mirror image."""
    files, same = [], []
    for fields in map(str.split, Path(folder, "pairs.txt").read_text().splitlines()[1:]):
        same.append(len(fields) == 3)
        for name, number in (fields[:2], (fields[0], fields[2]) if same[-1] else fields[2:]):
            files.append(Path(folder, "val", name, f"{name}_{int(number):04d}.jpg"))
    batches = read_faces(files, side).split(200)
    vectors = F.normalize(torch.cat([embed(batch) + embed(batch.flip(3)) for batch in batches]))
    return float(roc_auc_score(same, (vectors[0::2] * vectors[1::2]).sum(1)))


def metric_learning(folder, seconds):
    from pytorch_metric_learning.losses import ArcFaceLoss

    def conv(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    images, labels = training_faces(folder)
    model = nn.Sequential(
        *[*conv(3, 32), nn.MaxPool2d(2), *conv(32, 64), nn.MaxPool2d(2), *conv(64, 64), *conv(64, 128)],
        *[nn.MaxPool2d(2), *conv(128, 128), nn.Flatten(), nn.Linear(128 * 7 * 7, 128), nn.BatchNorm1d(128)],
    )
    arcface = ArcFaceLoss(len(labels.unique()), 128, scale=30)

    def loss_of(indices):
        batch = torch.where(torch.rand(len(indices), 1, 1, 1) < 0.5, images[indices].flip(3), images[indices])
        return arcface(model(batch), labels[indices])

    optimizer = torch.optim.SGD([*model.parameters(), *arcface.parameters()], 0.1, momentum=0.9, weight_decay=5e-4)
    cost = train_for(seconds, optimizer, shuffled_batches(len(images), 128), loss_of)
    return cost | {"auc": pairs_auc(model.eval(), folder)}


def slightly_warped(images):
    """A flip; up to 0.04 radians, 4% of zoom and 1.6% of the side; and small changes of light."""
    turn, zoom, x, y, brightness, contrast = torch.empty(6, len(images)).uniform_(-1, 1)
    mirror = torch.where(torch.rand(len(images)) < 0.5, -1, 1)
    scale = (0.04 * zoom).exp()
    cos = scale * (0.04 * turn).cos()
    sin = scale * (0.04 * turn).sin()
    affine = torch.stack([mirror * cos, -sin, 0.032 * x, mirror * sin, cos, 0.032 * y], 1).view(-1, 2, 3)
    grid = F.affine_grid(affine, images.shape, align_corners=False)
    images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    gain = (0.12 * contrast).exp().view(-1, 1, 1, 1)
    images = torch.addcmul(0.12 * brightness.view(-1, 1, 1, 1), images, gain)
    return images.contiguous(memory_format=torch.channels_last)


def expert(folder, seconds):
    """Five convolutions on 32 pixels, with Muon; ArcFace at scale 16, with a margin of 17 degrees and AdamW."""
    from pytorch_metric_learning.losses import ArcFaceLoss

    images, labels = training_faces(folder, 32)
    model = nn.Sequential()
    for inputs, outputs, stride in [(3, 24, 2), (24, 48, 2), (48, 96, 2), (96, 96, 1), (96, 192, 2)]:
        conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        model.extend([conv, nn.BatchNorm2d(outputs), nn.SiLU(inplace=True)])
    model.extend([nn.Flatten(), nn.Dropout(0.2), nn.Linear(192 * 2 * 2, 128, bias=False)])
    model.append(nn.BatchNorm1d(128, affine=False))
    model.to(memory_format=torch.channels_last)
    arcface = ArcFaceLoss(len(labels.unique()), 128, margin=17, scale=16)
    arcface.W.data = F.normalize(arcface.W.data, dim=0)  # the library's long centres would hardly turn

    def loss_of(indices, _):
        return arcface(model(slightly_warped(images[indices])), labels[indices])

    optimizers = expert_optimizers(model, lr=0.01, weight_decay=0.1)
    optimizers.append(torch.optim.AdamW(arcface.parameters(), 0.01, weight_decay=0.1, fused=True))
    cost = train_as_expert(seconds, optimizers, shuffled_batches(len(images), 64), loss_of)
    return cost | {"auc": pairs_auc(model.eval(), folder, 32)}
