"""lightly's BYOL, as customary and as an expert tunes it, scored by weighted kNN (k = 20, T = 0.07) on test."""

import copy
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import class_folders, convnet, expert_optimizers, shuffled_batches, train_as_expert, train_for
from PIL import Image
from torch import nn
from torchvision import transforms


@torch.no_grad()
def knn_top1(encode, folder):
    def features_of(split):
        images, labels = class_folders(Path(folder) / split)
        batches = (torch.from_numpy(images).permute(0, 3, 1, 2) / 255).split(500)
        return F.normalize(torch.cat([encode(batch) for batch in batches])), torch.from_numpy(labels)

    (bank, bank_labels), (queries, labels) = features_of("train"), features_of("test")
    cosines, nearest = (queries @ bank.T).topk(20)
    votes = (F.one_hot(bank_labels)[nearest] * (cosines / 0.07).exp()[..., None]).sum(1)
    return (votes.argmax(1) == labels).float().mean().item()


def lightly(folder, seconds):
    from lightly.loss import NegativeCosineSimilarity
    from lightly.models.modules import BYOLPredictionHead, BYOLProjectionHead
    from lightly.models.utils import deactivate_requires_grad, update_momentum
    from lightly.transforms.byol_transform import BYOLTransform, BYOLView1Transform, BYOLView2Transform
    from lightly.transforms.utils import IMAGENET_NORMALIZE

    encoder = convnet(3)
    online = nn.Sequential(encoder, BYOLProjectionHead(128, 512, 128))
    predictor, target, criterion = BYOLPredictionHead(128, 512, 128), copy.deepcopy(online), NegativeCosineSimilarity()
    deactivate_requires_grad(target)
    options = {"input_size": 32, "min_scale": 0.4, "gaussian_blur": 0.0}
    views = BYOLTransform(BYOLView1Transform(**options), BYOLView2Transform(**options))
    images = [Image.fromarray(image) for image in class_folders(Path(folder) / "train")[0]]

    def loss_of(indices):
        update_momentum(online, target, m=0.95)
        first, second = map(torch.stack, zip(*(views(images[i]) for i in indices.tolist()), strict=True))
        pairs = [(first, second), (second, first)]
        return sum(criterion(predictor(online(seen)), target(other).detach()) for seen, other in pairs) / 2

    optimizer = torch.optim.AdamW([*online.parameters(), *predictor.parameters()], 3e-3)
    cost = train_for(seconds, optimizer, shuffled_batches(len(images), 128), loss_of)
    encoder.eval()
    normalize = transforms.Normalize(**IMAGENET_NORMALIZE)
    return cost | {"knn_top1": knn_top1(lambda batch: encoder(normalize(batch)), folder)}


# ---- The expert ----


def strided_convnet(width=32):
    def conv(inputs, outputs, stride=1):
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU(inplace=True)]

    layers = [*conv(3, width), *conv(width, width)]
    layers.insert(1, nn.MaxPool2d(2))  # before the norm, which then has a quarter of the work
    for narrow in (width, 2 * width):
        layers += [*conv(narrow, 2 * narrow, stride=2), *conv(2 * narrow, 2 * narrow)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(memory_format=torch.channels_last)


def small_crops(images, side=24, least_area=0.4):
    """Resized crops, half of them mirrored, in one resampling."""
    count = len(images)
    area = torch.empty(count, 1).uniform_(least_area, 1)
    aspect = torch.empty(count, 1).uniform_(-0.29, 0.29).exp()
    sides = torch.cat([area * aspect, area / aspect], 1).sqrt().clamp(max=1)
    centres = torch.empty(count, 2).uniform_(-1, 1) * (1 - sides)
    sides[:, 0] *= torch.where(torch.rand(count) < 0.5, -1, 1)
    affine = torch.cat([sides.diag_embed(), centres[..., None]], 2)
    grid = F.affine_grid(affine, (count, 3, side, side), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def recolour(images):
    """Brightness, contrast, saturation, hue and greying, as one affine map of each image's colours."""
    count = len(images)
    jittered, coloured = torch.rand(2, count, 1, 1) < 0.8
    draws = torch.empty(4, count, 1, 1).uniform_(-1, 1) * jittered
    brightness, contrast, saturation = 1 + 0.4 * draws[0], 1 + 0.4 * draws[1], 1 + 0.2 * draws[2]
    angle = 0.63 * draws[3]
    identity, to_grey = torch.eye(3), torch.full((3, 3), 1 / 3)
    quarter_turn = (identity.roll(1, 0) - identity.roll(-1, 0)) / math.sqrt(3)
    chroma = angle.cos() * (identity - to_grey) + angle.sin() * quarter_turn
    matrix = brightness * contrast * (to_grey + coloured * saturation * chroma)
    planes = images.flatten(2)
    offset = brightness * (1 - contrast) * planes.mean((1, 2), keepdim=True)
    pixels = torch.baddbmm(offset, planes.mT, matrix).clamp_(0, 1)  # (B, H * W, 3)
    return pixels.mT.unflatten(2, images.shape[2:])


def expert(folder, seconds):
    """Muon, views of 24 pixels made a batch at a time, one direction of the loss, and a fast target and predictor."""
    from lightly.loss import NegativeCosineSimilarity
    from lightly.models.modules import BYOLPredictionHead, BYOLProjectionHead
    from lightly.models.utils import update_momentum

    images = torch.from_numpy(class_folders(Path(folder) / "train")[0]).permute(0, 3, 1, 2) / 255
    encoder = strided_convnet()
    online = nn.Sequential(encoder, BYOLProjectionHead(128, 512, 128))
    predictor = BYOLPredictionHead(128, 512, 128)
    target = copy.deepcopy(online).requires_grad_(False)
    criterion = NegativeCosineSimilarity()

    def loss_of(indices, spent):
        update_momentum(online, target, m=1 - 0.3 * (1 + math.cos(math.pi * spent)) / 2)
        batch = images[indices]
        seen, other = (4 * recolour(small_crops(batch)) - 2 for _ in range(2))
        return criterion(predictor(online(seen)), target(other))

    optimizers = expert_optimizers(online, 0.005, 0.1) + expert_optimizers(predictor, 0.05, 0.1)
    cost = train_as_expert(seconds, optimizers, shuffled_batches(len(images), 64), loss_of)
    encoder.eval()
    return cost | {"knn_top1": knn_top1(lambda batch: encoder(4 * batch - 2), folder)}
