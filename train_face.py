"""Face recognition: a backbone learns to tell the training people apart under a margin, the head is thrown away, and
people whom it never saw are compared by the cosine of their embeddings.

The heads are NormFace (arXiv:1704.06369), CosFace (1801.09414), ArcFace (1801.07698), SphereFace (1704.08063),
SphereFace-R (2109.05565), SphereFace2 (2108.01513) and AdaFace (2204.00964); Partial FC (2203.15565) shards them.
--data takes a folder with a sub-folder for each person, a list of `path identity` lines, a folder with insightface's
train.rec and train.idx, or a .npz. Align the faces.

    python train_face.py --data faces --pairs faces/pairs.txt --out runs/faces
    torchrun --nproc_per_node=8 train_face.py --data people.txt --model iresnet50 --batch-size 1024 --partial-fc 0.2
    python train_face.py --checkpoint runs/faces/best.pt --verify a.jpg b.jpg
    python train_face.py --checkpoint runs/faces/best.pt --identify visitors --gallery staff

Shapes: B images, C channels, H x W pixels, embeddings of width D, K people, P pairs. Pixels are 0 to 1.
The method ends with `train`. After it come Muon, Partial FC, the uses, the lists and packs, and the data.
"""

import contextlib
import csv
import functools
import gzip
import hashlib
import io
import itertools
import json
import math
import mmap
import os
import pickle
import re
import struct
import unicodedata
import zipfile
import zlib
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from PIL import Image, ImageDraw, ImageFont, ImageOps, ImageSequence, PngImagePlugin
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import resize, to_pil_image, to_tensor

import common
from common import RANK, WORLD, UserError

RECIPES = {"muon": (0.015, 0.1), "adamw": (1e-3, 0.05), "sgd": (0.1, 5e-4)}  # the backbone's --lr and --weight-decay
STEPS = 1200  # the default length, but at least one epoch and at most EPOCHS
EPOCHS = 60
PHOTO_SIZE = 56  # the small model's default --image-size for anything over 64 pixels; the others have 112

# ---- Flags and settings ----


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = common.new_parser(__doc__)
    number = common.number
    count = number(int, 1)
    natural = number(int, 0)
    size = number(int, 1, 2**16)
    few = number(int, 0, 256)
    amount = number(float, 0, 1e9)
    share = number(float, 0, 1)

    add = parser.add_argument_group("the experiment (names the run folder; cannot change within a run)").add_argument
    add("--data", type=data_source, default="glyphs", help="a folder, a list, a .rec, a .npz, glyphs or a named set")
    add("--val-fraction", type=share, help="of people held out if there is no val (default: 0.1; 0 with --pairs)")
    add("--image-size", type=size, help=f"(default: {PHOTO_SIZE} for the small model, else 112, or small data's)")
    add("--centre-crop", action="store_true", help="cut an image of another shape to fit, rather than stretch it")
    add("--pixel-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="of image files with over 8 bits")
    add("--batch-size", type=size, default=64, help="samples per update over all processes")
    add("--lr", type=amount, help=f"the backbone's peak rate (default: by optimiser, as (rate, decay) in {RECIPES})")
    add("--weight-decay", type=amount, help="of the backbone's matrices (default: see --lr)")
    add("--clip", type=amount, default=5.0, help="largest gradient norm of the backbone; 0 for no clipping")
    add("--seed", type=natural, default=0, help="of the weights, the order of the data and every random draw")
    add("--init", metavar="FILE", help="start a new run from this backbone, with a new head")
    add("--model", choices=MODELS, default="small", help="the backbone")
    add("--width", type=size, help="channels of the first stage (default: 24 for the small model, else 64)")
    add("--embedding", type=size, help="its dimensions (default: 128 for the small model, else 512)")
    add("--optimizer", choices=RECIPES, default="muon", help="of the backbone; the head always has SGD")
    add("--milestones", type=count, nargs="+", help="steps after which the rates fall to a tenth (default: a cosine)")
    add("--warmup", type=natural, metavar="STEPS", help="over which the rates rise (default: a twentieth of the run)")
    add("--jitter", type=number(float, 0, 4), default=0.4, help="strength of the augmentation; 0: flips alone")
    add("--head", choices=HEADS, default="sphereface", help="the loss")
    add("--scale", type=number(float, 0.1, 256), help="of the cosines (default: the head's published one)")
    add("--margin", type=number(float, 0, 10), help="(default: the head's published one)")
    add("--adjust", type=amount, default=0.0, help="add this times the log of a person's frequency to their logit")
    add("--head-lr", type=amount, default=1.0, help="the head's peak learning rate")
    add("--head-weight-decay", type=amount, default=5e-4, help="of the centres")
    add("--head-clip", type=amount, default=0.0, help="largest gradient norm of the head; 0 for no clipping")
    add("--partial-fc", type=share, default=0.0, metavar="RATE", help="shard the head, and sample this share; 0: don't")
    experiment = vars(parser.parse_args([]))  # so a new flag that changes the result belongs above this line

    add = parser.add_argument_group("how it runs").add_argument
    add("--pairs", type=Path, nargs="+", metavar="FILE", help="lists or .bin files to validate on (default: val)")
    add("--steps", type=count, help=f"length in updates (default: {STEPS}, within 1 to {EPOCHS} epochs)")
    add("--epochs", type=count, help="length in passes over the data, in place of --steps")
    add("--out", metavar="DIR", help="the run folder (default: runs/<script>-<flags that define the experiment>)")
    add("--fresh", action="store_true", help="move the run that is in the folder aside, and start anew")
    add("--check-data", action="store_true", help="first read all of large data, and name every bad image")
    add("--data-dir", type=Path, default="data", metavar="DIR", help="where named sets lie")
    add("--download", action="store_true", help="fetch a named set that is missing")
    add("--precision", choices=["auto", *common.DTYPES], default="auto", help="auto: bf16 where native, else fp32")
    add("--accumulate", type=count, default=1, help="micro-batches that each process splits its samples into")
    add("--compile", action="store_true", help="use torch.compile")
    add("--workers", type=few, default=common.WORKERS, help="loader processes a rank; a CPU needs none for small data")
    add("--log-every", type=natural, default=100, help="steps between train rows; 0: only at the end")
    add("--eval-every", type=natural, default=500, help="steps between evaluations; 0: only at the end")
    add("--save-every", type=natural, default=500, help="steps between saves, besides those at evaluations and stops")
    add("--keep-every", type=natural, default=0, help="steps between numbered checkpoints; 0: none")
    add("--checkpoint", metavar="FILE", help="take model and settings from here, to use it or to go on training")

    uses = parser.add_argument_group("using a trained model")
    add = uses.add_mutually_exclusive_group().add_argument
    add("--eval", action="store_true", help="print the metrics on --pairs if given, or else on test, or else on val")
    add("--embed", type=Path, metavar="PATH", help="write the embeddings of an image, a folder or an array to a .npz")
    add("--verify", type=Path, nargs=2, metavar=("A", "B"), help="print whether two images show one person")
    add("--identify", type=Path, metavar="PATH", help="print the nearest person of --gallery for each image")
    uses.add_argument("--gallery", type=Path, metavar="FOLDER", help="for --identify: a sub-folder for each person")
    uses.add_argument("--to", default="embeddings.npz", metavar="FILE", help="where --embed writes")
    # Each use, and the other flags that it reads. Any further one is refused.
    reads = {
        "eval": f"{DATA_FLAGS} pairs",
        "embed": f"{IMAGE_FLAGS} to",
        "verify": IMAGE_FLAGS,
        "identify": f"{IMAGE_FLAGS} gallery",
    }
    return common.settle(parser, argv, experiment, __file__, reads)


def run_length(args: Namespace, count: int, epochs: int = EPOCHS) -> int:
    """The number of steps, for `count` training images. By default each of them is seen at least once."""
    steps = math.ceil((args.epochs or epochs) * count / args.batch_size)
    most = max(STEPS, math.ceil(count / args.batch_size))
    return args.steps or (steps if args.epochs else min(steps, most))


def complete_settings(args: Namespace) -> None:
    """Choose the settings that were left as None to suit the others, and refuse those that do not go together."""
    recipe = HEADS[args.head]
    lr, weight_decay = RECIPES[args.optimizer]
    small = args.model == "small"
    common.fill_in(args, lr=lr, weight_decay=weight_decay, scale=recipe.scale, margin=recipe.margin)
    common.fill_in(args, width=24 if small else 64, embedding=128 if small else 512)
    common.fill_in(args, val_fraction=0.0 if args.pairs else 0.1)
    least = 2 * WORLD * args.accumulate
    if args.batch_size < least:
        raise UserError(f"--batch-size must be at least {least}: BatchNorm needs two images a micro-batch")
    if args.partial_fc and args.accumulate > 1:
        raise UserError("--partial-fc samples centres for one pass, and so cannot --accumulate: leave one of them out")
    if args.partial_fc and args.head in ("softmax", "sphereface2"):
        raise UserError(f"--partial-fc does not support --head {args.head}, which has a bias: choose another")
    if args.margin < 1 < recipe.margin:
        raise UserError(f"--margin multiplies the angle in --head {args.head}: give at least 1")
    if args.margin and not recipe.margin:
        raise UserError(f"--head {args.head} has no --margin: leave it out")
    if args.head == "softmax" and args.scale != 1:
        raise UserError("--head softmax has no --scale: leave it out")


def build_datasets(args: Namespace) -> dict[str, Any]:
    """train, and val and test if there are any. A Dataset of yours goes here: it gives (image, person)."""
    file = Path(args.data)
    if (file / "train.rec").exists() or (file / "train.idx").exists():
        file = file / "train.rec"
    if file.suffix in (".rec", ".idx"):
        return {"train": read_pack(file.with_suffix(".rec"), args)}
    if file.suffix.lower() not in (".npz", ".npy") and file.is_file():
        keys, labels = common.from_first_rank(read_people(file) if RANK == 0 else None)
        return {"train": Images(file.parent, keys, labels, args)}
    return find_splits(args.data, args)


def open_experiment(args: Namespace) -> tuple["Images", dict[str, dict[str, "Pairs"]]]:
    """The training images and the sets of pairs. Chooses the remaining settings: `args` does not change after this."""
    complete_settings(args)
    splits = open_datasets(args)
    known = getattr(args, "classes", None)  # a resumed run has its people
    args.classes = class_names(splits["train"])  # everyone, until some are held out
    number_classes(splits["train"], args.classes)  # which refuses images without a person
    if "val" in splits and not args.old_rules and not make_pairs(strangers(splits["val"], args.classes), "val/"):
        del splits["val"]
    if "val" not in splits and args.val_fraction:
        splits |= hold_out_people(splits["train"], args)
    images = splits["train"]
    args.classes = known or class_names(images)
    least = max(2, WORLD) if args.partial_fc else 2
    if len(args.classes) < least:
        raise UserError(f"{args.data} has {len(args.classes)} people to train on: give at least {least}")

    args.steps = run_length(args, len(images))
    given_size = args.image_size
    choose_shape(images, args, 112)  # sets args.channels and args.image_size
    if args.model == "small" and not given_size and max(image_shape(args)) > 64:
        args.image_size = PHOTO_SIZE
    shape = " x ".join(map(str, image_shape(args)))
    common.say(f"data: {len(images):,} images of {len(args.classes):,} people, as {shape}")
    say_labels(images)
    prepare({"train": images}, args)
    return images, open_sets(splits, args)


# ---- Model ----

MODELS = {  # the number of blocks in each stage
    "small": (),
    "sfnet4": (0, 0, 0, 0),
    "sfnet10": (0, 1, 2, 0),
    "sfnet20": (1, 2, 4, 1),
    "sfnet36": (2, 4, 8, 2),
    "sfnet64": (3, 8, 16, 3),
    "iresnet18": (2, 2, 2, 2),
    "iresnet34": (3, 4, 6, 3),
    "iresnet50": (3, 4, 14, 3),
    "iresnet100": (3, 13, 30, 3),
}


class Shortcut(nn.Module):
    def __init__(self, *layers: nn.Module, skip: nn.Module | None = None) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.skip = skip or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.layers(x)


def normed_conv(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


def small_layers(inputs: int, width: int) -> Iterator[nn.Module]:
    for multiple, stride in [(1, 2), (2, 2), (4, 2), (4, 1), (8, 2)]:
        outputs = multiple * width
        yield normed_conv(inputs, outputs, stride)
        yield nn.SiLU()
        inputs = outputs


def sfnet_layers(inputs: int, width: int, depths: tuple[int, ...]) -> Iterator[nn.Module]:
    """SphereFace's network, in the form without BatchNorm that its published recipes use."""

    def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
        nn.init.xavier_normal_(layer.weight)
        return nn.Sequential(layer, nn.ReLU())

    for stage, depth in enumerate(depths):
        outputs = width * 2**stage
        yield conv(inputs, outputs, stride=2)
        for _ in range(depth):
            yield Shortcut(conv(outputs, outputs), conv(outputs, outputs))
        inputs = outputs


def iresnet_layers(channels: int, width: int, depths: tuple[int, ...]) -> Iterator[nn.Module]:
    """ArcFace's network: each block starts and ends with BatchNorm, and nothing follows the sum."""
    yield normed_conv(channels, width)
    yield nn.PReLU(width)
    inputs = width
    for stage, depth in enumerate(depths):
        outputs = width * 2**stage
        for stride in [2] + [1] * (depth - 1):
            first = normed_conv(inputs, outputs)
            second = normed_conv(outputs, outputs, stride)
            skip = None
            if stride == 2:  # as a 1x1 convolution of stride 2, which on CPUs can corrupt memory at a few channels
                skip = nn.Sequential(nn.AvgPool2d(1, 2), normed_conv(inputs, outputs, kernel=1))
            yield Shortcut(nn.BatchNorm2d(inputs), first, nn.PReLU(outputs), second, skip=skip)
            inputs = outputs
    yield nn.BatchNorm2d(inputs)


class Backbone(nn.Module):
    """The last feature map is flattened, not averaged: in aligned faces, place has meaning.

    To try another network, replace this class. build_model makes it, and the script uses only `forward`.
    """

    def __init__(self, name: str, width: int, embedding: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.channels = 3 if shape[0] == 1 else shape[0]  # grey becomes RGB
        is_sfnet = name.startswith("sfnet")
        if name == "small":
            layers = small_layers(self.channels, width)
        elif is_sfnet:
            layers = sfnet_layers(self.channels, width, MODELS[name])
        else:
            layers = iresnet_layers(self.channels, width, MODELS[name])
        self.layers = nn.Sequential(*layers).eval()  # or BatchNorm would learn from the blank image
        blank = torch.zeros(1, self.channels, *shape[1:]).to(memory_format=torch.channels_last)
        features = self.layers(blank).numel()
        dropout = 0.2 if name == "small" else 0.0
        self.output = nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(features, embedding))
        if not is_sfnet:
            norm = nn.BatchNorm1d(embedding)
            norm.weight.requires_grad = False
            self.output.append(norm)
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        """The (B, D) float32 embeddings, not yet normalised, of (B, C, H, W) images."""
        images = (2 * images - 1).expand(-1, self.channels, -1, -1)
        features = self.layers(images.contiguous(memory_format=torch.channels_last))
        return self.output(features).float()


class FaceEmbedder(nn.Module):
    """A backbone as it is used: unit embeddings, each from the sum of an image's and its mirror image's."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> Tensor:
        return F.normalize(self.backbone(images) + self.backbone(images.flip(3)))


# ---- Loss ----


class Recipe(NamedTuple):
    """A head. It changes the cosines between embeddings and centres by a margin m, and scales them into logits."""

    scale: float
    margin: float = 0  # one above 1 is a factor on the angle
    weight: float = 1  # of the loss; where a recipe divides its own weight by the scale, the row shows both
    detached: bool = False  # whether only the value has the margin, while the slope in the cosine stays 1
    true: Callable = lambda cos, m, quality: cos  # changes the (B, 1) cosines with the true person's centre
    others: Callable = lambda cos, m: cos  # changes the (B, K) cosines with the other centres
    adaptive: bool = False  # whether `true` needs the images' quality, which is otherwise left at 0


# To add a margin head, add a row. The numbers are the published ones.
HEADS = {
    "softmax": Recipe(scale=1),
    "normface": Recipe(scale=30),
    "cosface": Recipe(scale=64, margin=0.35, true=lambda cos, m, _: cos - m),
    "arcface": Recipe(scale=64, margin=0.5, true=lambda cos, m, _: capped_cos(angle(cos) + m)),
    "sphereface": Recipe(scale=30, margin=1.5, detached=True, true=lambda cos, m, _: falling_cos(m * angle(cos))),
    "sphereface-r1": Recipe(
        scale=30, margin=1.5, weight=50 / 30, detached=True, true=lambda cos, m, _: capped_cos(m * angle(cos))
    ),
    "sphereface-r2": Recipe(
        scale=60, margin=1.4, weight=50 / 60, detached=True, others=lambda cos, m: (angle(cos) / m).cos()
    ),
    "sphereface2": Recipe(
        scale=40,
        margin=0.4,
        weight=10 / 40,
        detached=True,
        true=lambda cos, m, _: cubic(cos) - m,
        others=lambda cos, m: cubic(cos) + m,
    ),
    "adaface": Recipe(
        scale=64, margin=0.4, adaptive=True, true=lambda cos, m, quality: adaptive_margin(cos, m, quality)
    ),
}
ALPHA = 0.7  # SphereFace2's weight of the true person against all others


def angle(cosines: Tensor) -> Tensor:
    return cosines.clamp(-1 + 1e-5, 1 - 1e-5).acos()  # whose slope is infinite at the ends


def capped_cos(angles: Tensor) -> Tensor:
    return angles.clamp(max=math.pi).cos()  # past pi, a wider angle would score higher


def falling_cos(angles: Tensor) -> Tensor:
    """The cosine, continued past pi so that it keeps falling."""
    turns = (angles / math.pi).floor()
    return (-1) ** turns * angles.cos() - 2 * turns


def cubic(cosines: Tensor) -> Tensor:
    """SphereFace2's 2 * ((c + 1) / 2)^3 - 1, which spreads the cosines out."""
    return (cosines + 1) ** 3 / 4 - 1


def adaptive_margin(cosines: Tensor, m: float, quality: Tensor) -> Tensor:
    """AdaFace's: ArcFace at quality -1, and CosFace at 0."""
    angles = angle(cosines) - m * quality
    return angles.clamp(1e-3, math.pi - 1e-3).cos() - m * (1 + quality)


def balanced_bias(people: int, scale: float, margin: float) -> float:
    """The bias of SphereFace2 whose gradient is zero while all cosines are."""
    z = ALPHA / ((1 - ALPHA) * (people - 1))
    true = scale * (-0.75 - margin)  # cubic(0) is -0.75
    other = scale * (-0.75 + margin)
    root = math.sqrt((1 - z) ** 2 + 4 * z * math.exp(true - other))
    if z < 1:  # two forms of one solution, of which each would lose its digits where the other is used
        return math.log(2 * z / (1 - z + root)) - other
    return math.log((root + z - 1) / 2) - true


class Head(nn.Module):
    """A centre for each of the people, of whom `counts` has the numbers of images. Every rank has all the centres.

    For a loss that is no row of HEADS, replace this class. build_head makes it, and the loop uses only `forward` and
    `average_gradients`.
    """

    log_share: Tensor  # (K,) the log of each person's number of images over the mean number
    length_moments: Tensor  # the running mean and standard deviation of the embeddings' lengths

    def __init__(self, counts: Tensor, args: Namespace) -> None:
        super().__init__()
        self.args = args
        self.recipe = HEADS[args.head]
        people = len(counts)
        self.centres = nn.Parameter(torch.empty(people, args.embedding).normal_(std=args.embedding**-0.5))
        if args.head == "softmax":
            self.bias = nn.Parameter(torch.zeros(people))
        if args.head == "sphereface2":
            self.bias = nn.Parameter(torch.tensor(balanced_bias(people, args.scale, args.margin)))
        shares = counts.clamp(min=1) / counts.float().mean()
        self.register_buffer("log_share", shares.log(), persistent=False)
        self.register_buffer("length_moments", torch.zeros(2))

    def quality(self, lengths: Tensor) -> Tensor:
        """AdaFace's guess at image quality, from -1 to 1: the global batch's lengths against their running moments."""
        if not self.recipe.adaptive:
            return lengths.new_zeros(len(lengths), 1)
        lengths = lengths.clamp(1e-3, 100)
        moments = torch.stack([lengths.mean(), lengths.std()])
        weight = torch.where(self.length_moments[0] > 0, 0.01, 1.0)  # the first batch starts them
        mean, std = self.length_moments.lerp_(moments, weight)
        quality = 0.333 * (lengths - mean) / (std + 1e-3)
        return quality.clamp(-1, 1)[:, None]  # (B, 1)

    def logits(self, embeddings: Tensor, is_true: Tensor, quality: Tensor, log_share: Tensor) -> Tensor:
        """(B, K) logits, where `is_true` marks each image's person. --adjust asks more of those with few images."""
        args = self.args
        bias = args.adjust * log_share + getattr(self, "bias", 0)
        if args.head == "softmax":
            return F.linear(embeddings, self.centres, bias)
        cosines = F.normalize(embeddings) @ self.centres.T / self.centres.norm(dim=1)  # (B, K)
        plain = cosines.detach() if self.recipe.detached else cosines
        columns = is_true.byte().argmax(1, keepdim=True)  # (B, 1)
        true = self.recipe.true(plain.gather(1, columns), args.margin, quality)
        others = self.recipe.others(plain, args.margin)
        values = torch.where(is_true, true, others)
        if self.recipe.detached:  # the same values, with the gradient of the cosines
            values = cosines + (values - plain)
        return torch.add(bias, values, alpha=args.scale)

    def forward(self, embeddings: Tensor, labels: Tensor, all_lengths: Tensor) -> tuple[Tensor, Tensor]:
        """A surrogate whose gradients, summed over the ranks, are those of the global mean loss; and the loss to log.

        Embeddings and labels are this rank's, and `all_lengths` those of the global batch's embeddings.
        """
        is_true = labels[:, None] == torch.arange(len(self.centres), device=labels.device)  # (B, K)
        quality = common.shard(self.quality(all_lengths))
        logits = self.logits(embeddings, is_true, quality, self.log_share)
        if self.args.head == "sphereface2":  # K questions of yes or no, in place of one softmax
            losses = torch.where(is_true, ALPHA * F.softplus(-logits), (1 - ALPHA) * F.softplus(logits))
            loss = losses.sum(1).mean()
        else:
            loss = F.cross_entropy(logits, labels)
        share = len(labels) / len(all_lengths)
        return self.recipe.weight * share * loss, self.recipe.weight * loss

    def average_gradients(self) -> Tensor:
        """Average the ranks' gradients, as DDP does for the backbone, and return their norm."""
        gradients = [weight.grad for weight in self.parameters() if weight.grad is not None]
        for gradient in gradients:
            gradient /= WORLD
            dist.all_reduce(gradient)  # or each rank would grow its own centres
        return nn.utils.get_total_norm(gradients)


# ---- Evaluation ----


@dataclass
class Pairs:
    images: "Images"
    rows: Tensor  # (P, 2) indices of images
    same: Tensor  # (P,) whether they show one person
    folds: Tensor  # (P,)


def roc(scores: Tensor, same: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Falling thresholds, and the true and false pairs that each accepts. They lie between distinct scores."""
    values, places = (-scores.double()).unique(return_inverse=True)  # negated, so that the highest comes first
    midpoints = (values[:-1] + values[1:]) / 2
    thresholds = -torch.cat([values[:1] - 1e-3, midpoints, values[-1:] + 1e-3])
    accepted_at = places + 1  # the first threshold that each pair passes
    true = accepted_at[same].bincount(minlength=len(thresholds)).cumsum(0)
    false = accepted_at[~same].bincount(minlength=len(thresholds)).cumsum(0)
    return thresholds, true.double(), false.double()


def best_threshold(scores: Tensor, same: Tensor) -> float:
    thresholds, true, false = roc(scores, same)
    return thresholds[(true - false).argmax()].item()


def verification_metrics(scores: Tensor, same: Tensor, folds: Tensor) -> dict[str, float]:
    accuracies = []
    for fold in folds.unique():  # each is scored with the threshold that suits the others
        held = folds == fold
        threshold = best_threshold(scores[~held], same[~held])
        correct = (scores.double() >= threshold) == same
        accuracies.append(correct[held].double().mean().item())

    _, true, false = roc(scores, same)
    negatives = false[-1]
    tpr = true / true[-1]
    fpr = false / negatives
    metrics = {
        "auc": torch.trapezoid(tpr, fpr).item(),
        "acc": float(np.mean(accuracies)),
        "acc_std": float(np.std(accuracies)),
        "eer": float(np.interp(1, (tpr + fpr).numpy(), fpr.numpy())),  # where fpr = 1 - tpr
    }
    for power in range(1, 7):
        if 10**power <= negatives:  # fewer cannot measure so low a rate
            metrics[f"tpr@1e-{power}"] = tpr[false * 10**power <= negatives].max().item()
    return metrics | {"threshold": best_threshold(scores, same), "count": len(scores)}


@torch.no_grad()
def embed_faces(model: Backbone, images: "Images") -> Tensor:
    """All their unit embeddings, on every rank's CPU. The ranks share the work."""
    embedder = FaceEmbedder(model).eval()
    (embeddings,) = collect(lambda inputs, _: [embedder(inputs)], images)
    return embeddings


def evaluate(model: Backbone, sets: dict[str, Pairs]) -> tuple[dict[str, float], Tensor]:
    """The first set's metrics, and each set's under its name if there are several; and a picture of the scores."""
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)  # each rank has its own BatchNorm statistics, and rank 0's are the ones saved
    row: dict[str, float] = {}
    pictures = []
    for name, pairs in sets.items():
        embeddings = embed_faces(model, pairs.images)
        chunks = (embeddings[rows].unbind(1) for rows in pairs.rows.split(4096))
        scores = torch.cat([(first * second).sum(1) for first, second in chunks])  # (P,) cosines
        metrics = verification_metrics(scores, pairs.same, pairs.folds)
        pictures.append(draw_scores(name, scores, pairs.same, metrics["threshold"]))
        if not row:
            row |= metrics
        if len(sets) > 1:
            row |= {f"{name}/{key}": value for key, value in metrics.items()}
    return row, torch.cat(pictures, 1)


def draw_scores(name: str, scores: Tensor, same: Tensor, threshold: float) -> Tensor:
    """Histograms of the cosines of both kinds of pair."""
    picture = Image.new("RGB", (500, 200), "white")
    pen = ImageDraw.Draw(picture, "RGBA")
    scores = scores.clamp(-1, 1)
    shares = torch.stack([scores[kind].histc(50, -1, 1) / kind.sum() for kind in (same, ~same)])  # (2, 50)
    bars = 150 * shares / shares.max()
    for heights, colour in zip(bars.tolist(), ("#0066cc88", "#ee770088"), strict=True):
        for column, height in enumerate(heights):
            pen.rectangle((10 * column, 180 - height, 10 * column + 9, 180), colour)
    x = 250 + 250 * threshold
    pen.line((x, 25, x, 180), "black")
    pen.text((5, 5), f"{name}: same person (blue), different people (orange), threshold {threshold:.3f}", "black")
    for x, text in [(2, "-1"), (228, "cosine 0"), (490, "1")]:
        pen.text((x, 185), text, "black")
    return to_tensor(picture)


def validate(model: Backbone, sets: dict[str, dict[str, Pairs]], run: common.RunFolder) -> None:
    """Draw a picture, log a val row, and keep the best weights."""
    if "val" not in sets:
        return
    metrics, picture = evaluate(model, sets["val"])
    run.state["threshold"] = metrics["threshold"]  # saved with the checkpoint, for --verify
    run.picture("scores", picture)
    is_best = run.log_val(metrics)
    if is_best:
        run.save("best.pt")


# ---- Training ----


def uniform(rows: int, count: int, images: Tensor) -> Tensor:
    """(rows, B) uniform numbers, drawn for all `count` images so that the number of processes changes nothing."""
    draws = torch.rand(count, rows, device=images.device)
    return draws.T if len(images) == count else common.shard(draws).T


def random_boxes(images: Tensor, count: int, area: Tensor) -> Tensor:
    """(B, 1, H, W) masks of boxes with these (B,) shares of the area, centred anywhere and cut off at the edges."""
    reach = area[:, None].sqrt() / 2

    def inside(centres: Tensor, side: int) -> Tensor:
        positions = (torch.arange(side, device=images.device) + 0.5) / side
        return (positions - centres[:, None]).abs() < reach  # (B, side)

    y, x = uniform(2, count, images)
    height, width = images.shape[2:]
    return inside(y, height)[:, None, :, None] & inside(x, width)[:, None, None]


def jitter_faces(images: Tensor, count: int, strength: float) -> Tensor:
    """A flip, small changes of pose and light, and a grey box. Larger crops would undo the alignment."""
    draws = 2 * uniform(9, count, images) - 1  # (9, B), from -1 to 1
    mirrored = draws[0].view(-1, 1, 1, 1) < 0
    images = torch.where(mirrored, images.flip(3), images)
    if not strength:
        return images
    turn, zoom, x, y, brightness, contrast, colour, area = strength * draws[1:]

    scale = (0.1 * zoom).exp()
    radians = 0.1 * turn
    cos = scale * radians.cos()
    sin = scale * radians.sin()
    affine = torch.stack([cos, -sin, 0.08 * x, sin, cos, 0.08 * y], 1).view(-1, 2, 3)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)

    grey = images.mean(1, keepdim=True)
    images = images.lerp(grey, 0.5 * colour.view(-1, 1, 1, 1))
    gain = (0.3 * contrast).exp().view(-1, 1, 1, 1)
    images = (images - 0.5) * gain + 0.5 + 0.15 * brightness.view(-1, 1, 1, 1)
    boxes = random_boxes(images, count, 0.25 * area.clamp(min=0))  # half of the images get none
    return images.clamp(0, 1).masked_fill(boxes, 0.5)


def cosine_or_milestones(step: int, steps: int, milestones: list[int] | None, warmup: float | None = None) -> float:
    """The share of the peak learning rate: a rise over `warmup` steps, and a cosine or a tenth at each milestone."""
    if warmup is None:
        warmup = 0.05 * steps
    rise = step / max(warmup, step)
    if milestones:
        passed = sum(step > milestone for milestone in milestones)
        return rise * 0.1**passed
    fall = (1 + math.cos(math.pi * (step - 1) / steps)) / 2
    return rise * fall


def build_model(args: Namespace, device: torch.device) -> Backbone:
    common.seed_step(args.seed, 0)
    model = Backbone(args.model, args.width, args.embedding, image_shape(args))
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def build_backbone_optimizer(model: Backbone, args: Namespace) -> torch.optim.Optimizer:
    groups = decay_groups(model.parameters(), args.weight_decay)
    if args.optimizer == "muon":
        return Muon(groups, args.lr)
    if args.optimizer == "sgd":
        return torch.optim.SGD(groups, args.lr, momentum=0.9)
    return torch.optim.AdamW(groups, args.lr, fused=True)


def build_head(counts: Tensor, args: Namespace, device: torch.device) -> tuple[Head, torch.optim.SGD]:
    head = ShardedHead(counts, args) if args.partial_fc else Head(counts, args)
    head.to(device)
    groups = decay_groups(head.parameters(), args.head_weight_decay)
    optimizer = torch.optim.SGD(groups, args.head_lr, momentum=0.9)
    if isinstance(head, ShardedHead):
        head.attach(optimizer)
    return head, optimizer


def distribute(model: Backbone, args: Namespace, device: torch.device) -> Any:
    """The module that a training step calls: `model` under DDP."""
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    wrapped.broadcast_buffers = False  # no step reads BatchNorm's running statistics, and `evaluate` sends them
    # DDP regroups gradients after its first backward pass. Get that over with, or a resume would round differently.
    model.eval()  # or BatchNorm would learn from the blank image
    blank = torch.zeros(1, *image_shape(args), device=device)
    wrapped(blank).sum().backward()
    return torch.compile(wrapped) if args.compile else wrapped


def train(args: Namespace, device: torch.device) -> None:
    images, sets = open_experiment(args)  # `sets` has the pairs of val and of test
    counts = number_classes(images, args.classes).bincount(minlength=len(args.classes))  # of each person's images
    model = build_model(args, device)
    head, head_optimizer = build_head(counts, args, device)
    ddp_model = distribute(model, args, device)
    optimizer = build_backbone_optimizer(model, args)
    scaler = torch.GradScaler(device.type, enabled=args.precision == "fp16")
    autocast = common.autocast(model, args.precision, device)

    val_images = {name: pairs.images for name, pairs in sets.get("val", {}).items()}  # best.pt depends on them
    run = common.RunFolder(args, fingerprint(val_images | {"train": images}), best="auc")
    parts = {} if args.partial_fc else {"head_optimizer": head_optimizer}  # a sharded head saves its own momenta
    # These are what a checkpoint holds. If the folder has one, they and run.step are restored from it.
    run.resume(model=model, optimizer=optimizer, scaler=scaler, head=head, **parts)
    if args.init and run.step == 0:
        fresh = common.take_weights(model, args.init)
        if any(name.startswith("layers.") for name in fresh):
            raise UserError(f"--init {args.init} does not fit this backbone: give its own --model and --width")
    if run.due(args.eval_every) and not run.evaluated:  # the run was stopped in this evaluation
        validate(model, sets, run)

    steps = range(run.step + 1, args.steps + 1)
    batches = training_batches(images, steps, args)
    for step in steps:
        run.begin_step(step)  # SIGTERM and Ctrl-C now wait for the end of the step
        inputs, labels = run.next_batch(batches)  # on a bad image, this saves the step before and ends the run
        common.seed_step(args.seed, step)  # after the loader, which seeds each sample
        inputs = jitter_faces(inputs, args.batch_size, args.jitter)
        if step == 1:
            run.picture("inputs", torchvision.utils.make_grid(inputs[:64]))

        common.seed_step(args.seed, step, RANK)  # dropout must differ between ranks
        model.train()
        optimizer.zero_grad()
        head_optimizer.zero_grad()
        for part, (micro_inputs, micro_labels) in enumerate(micro_batches(args.accumulate, ddp_model, inputs, labels)):
            with autocast:
                embeddings = ddp_model(micro_inputs)  # (B, D)
            lengths = common.gather(embeddings.norm(dim=1), global_size(part, args))  # AdaFace needs all ranks'
            surrogate, loss = head(embeddings, micro_labels, lengths)  # in float32, which margins need
            loss_weight = len(lengths) * WORLD / args.batch_size  # its share of the batch; WORLD undoes DDP's mean
            scaler.scale(surrogate * loss_weight).backward()
            run.means.add(len(embeddings), loss=loss, length_mean=lengths.mean(), length_std=lengths.std())

        scaler.unscale_(optimizer)
        scaler.unscale_(head_optimizer)
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), args.clip or math.inf, foreach=True)
        head_grad_norm = head.average_gradients()  # the head is not under DDP
        if args.head_clip:
            nn.utils.clip_grads_with_norm_(head.parameters(), args.head_clip, head_grad_norm)
        lr_share = cosine_or_milestones(step, args.steps, args.milestones, args.warmup)
        lr = args.lr * lr_share
        for group in optimizer.param_groups:
            group["lr"] = lr
        for group in head_optimizer.param_groups:
            group["lr"] = args.head_lr * lr_share
        # scaler.step would judge each optimiser and each rank alone, while these norms span the ranks.
        overflowed = scaler.is_enabled() and not (grad_norm + head_grad_norm).isfinite()
        if overflowed:
            scaler.update(scaler.get_scale() / 2)
        else:
            optimizer.step()
            head_optimizer.step()
            scaler.update()
        run.means.add(len(inputs), grad_norm=grad_norm, head_grad_norm=head_grad_norm)

        stopping = common.stop_requested()  # agreed among the ranks, since a signal may reach only one
        validating = run.due(args.eval_every)  # `due` is true every so many steps, and always at the last
        keeping = args.keep_every and step % args.keep_every == 0
        if run.due(args.log_every):
            run.log_train(lr)
        if stopping or validating or keeping or run.due(args.save_every):
            run.save("last.pt")
        if keeping:
            run.save(f"step_{step:07d}.pt")
        if stopping:
            common.exit_stopped(step)
        if validating:
            run.allow_stop()  # the step is saved, so a signal need not wait for the evaluation
            validate(model, sets, run)

    if "test" in sets:
        metrics, _ = evaluate(model, sets["test"])
        run.log_row("test", metrics)
    run.finish("--verify A B" if "val" in sets else "--embed IMAGES")  # saves last.pt as finished


# ---- Micro-batches (--accumulate) ----


def micro_batches(accumulate: int, ddp_model: Any, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Nearly equal parts of the tensors' rows. DDP exchanges gradients after the last part alone."""
    for part in range(accumulate):
        # False is what no_sync() sets, and suits a process that has nobody to exchange with.
        ddp_model.require_backward_grad_sync = part == accumulate - 1 and WORLD > 1
        yield [tensor.tensor_split(accumulate)[part] for tensor in tensors]


def global_size(part: int, args: Namespace) -> int:
    """The number of images in the micro-batch `part` (from 0) of all ranks together."""
    counts = [len(range(rank, args.batch_size, WORLD)) for rank in range(WORLD)]
    return sum(len(range(part, count, args.accumulate)) for count in counts)


# ---- Optimisers ----


def orthogonalize(matrix: Tensor, steps: int = 3) -> Tensor:
    """Newton-Schulz steps, which push the singular values towards 1 and keep the singular vectors."""
    rows, columns = matrix.shape
    if rows > columns:  # the Gram matrix is smaller the other way round
        return orthogonalize(matrix.T, steps).T
    x = matrix / (matrix.norm() + 1e-7)
    if x.is_cuda:
        x = x.bfloat16()  # which is exact enough, and far quicker
    for _ in range(steps):  # each takes a singular value s to 3.4445 s - 4.775 s^3 + 2.0315 s^5
        gram = x @ x.T
        polynomial = gram.addmm(gram, gram, beta=-4.775, alpha=2.0315)
        x = x.addmm(polynomial, x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with each update orthogonalised. torch.optim.Muon takes neither convolutions nor vectors."""

    def __init__(self, groups: Any, lr: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self.descend(weight, group["lr"], group["weight_decay"])

    def descend(self, weight: Any, lr: float, weight_decay: float) -> None:
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        state["momentum"].lerp_(weight.grad, 0.1)
        update = weight.grad.lerp(state["momentum"], 0.9)
        if weight.ndim > 1:
            update = orthogonalize(update.flatten(1))
        else:  # what those steps make of a matrix of one row
            update /= (update.norm() + 1e-7) / 0.72071
        size = 0.2 * math.sqrt(max(update.shape, default=1))  # about that of Adam's update, whatever the shape
        if weight_decay:
            weight.mul_(1 - lr * weight_decay)
        weight.sub_(update.reshape_as(weight), alpha=lr * size)


def decay_groups(weights: Iterable[Tensor], weight_decay: float) -> list[dict]:
    """Parameter groups in which biases and normalisation scales do not decay."""
    trained = [weight for weight in weights if weight.requires_grad]
    return [
        {"params": [weight for weight in trained if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in trained if weight.ndim <= 1], "weight_decay": 0.0},
    ]


# ---- Partial FC (--partial-fc) ----


class Gather(torch.autograd.Function):
    """common.gather with a gradient."""

    @staticmethod
    def forward(context: Any, rows: Tensor, count: int) -> Tensor:
        return common.gather(rows, count)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)  # every rank's centres pull on every embedding
        return common.shard(gradient), None


class ShardedHead(Head):
    """Each rank stores every WORLD-th centre, and scores the global batch against a sample of S of them.

    `centres` and `momentum` are a window onto that sample, so an ordinary optimiser moves the sampled rows alone.
    """

    stored: Tensor  # (2, this rank's people, D): their centres and their momenta
    momentum: Tensor

    def __init__(self, counts: Tensor, args: Namespace) -> None:
        super().__init__(counts, args)
        own = common.shard(self.centres.detach())
        size = max(int(args.partial_fc * len(own)), args.batch_size)  # room for all of a batch's people
        self.centres = nn.Parameter(own[:size].clone())
        self.register_buffer("momentum", torch.zeros_like(self.centres))
        momenta = torch.zeros(()).expand_as(own)  # takes no memory of its own
        self.register_buffer("stored", torch.stack([own, momenta]))

    def attach(self, optimizer: torch.optim.SGD) -> None:
        """Make the optimiser use the window's momenta, and store the window after each of its steps."""
        optimizer.state[self.centres]["momentum_buffer"] = self.momentum
        optimizer.register_step_post_hook(self.store_window)

    def store_window(self, *_: Any) -> None:
        self.stored[0, self.rows] = self.centres.detach()
        self.stored[1, self.rows] = self.momentum

    def forward(self, embeddings: Tensor, labels: Tensor, all_lengths: Tensor) -> tuple[Tensor, Tensor]:
        # Any image's person may be stored on any rank, so every rank needs the global batch.
        embeddings = Gather.apply(embeddings, len(all_lengths))
        labels = common.gather(labels, len(all_lengths))

        # The batch's people come first, since 2 beats every uniform draw, and then others at random.
        priority = torch.rand_like(self.log_share).index_fill(0, labels, 2)
        sample = common.shard(priority).topk(len(self.centres), sorted=False).indices
        self.rows = sample.sort().values
        self.centres.data[:] = self.stored[0, self.rows]
        self.momentum[:] = self.stored[1, self.rows]

        people = self.rows * WORLD + RANK
        is_true = labels[:, None] == people  # (B, S), and all False for an image whose person is on another rank
        logits = self.logits(embeddings, is_true, self.quality(all_lengths), self.log_share[people])
        own_total = logits.logsumexp(1)  # (B,)
        own_true = (logits * is_true).sum(1)
        own = torch.stack([own_total, own_true])[None]
        totals, trues = common.gather(own, WORLD).unbind(1)  # each (WORLD, B), since the softmax spans the ranks
        total = totals.logsumexp(0)
        loss = total - trues.sum(0)
        # No gradient passes that gather, so a surrogate is differentiated. Its value means nothing, but its slope in a
        # logit is the loss's: the probability under the whole softmax, less 1 for the true person.
        surrogate = (own_total - total).exp() - own_true
        return self.recipe.weight * surrogate.mean(), self.recipe.weight * loss.mean()

    def average_gradients(self) -> Tensor:
        gradient = self.centres.grad
        assert gradient is not None
        gradient /= WORLD  # and it needs no sum, since no other rank has these centres
        norms = common.gather(gradient.norm()[None], WORLD)  # or each rank would clip by its own factor
        return norms.norm()

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        """All centres and momenta in the order of the people, in rank 0's main memory."""
        people = len(self.log_share)
        whole = torch.empty(2, people if RANK == 0 else 0, self.args.embedding)
        size = 2**13  # rows from each rank at a time, since the whole may not fit on a GPU
        for start in range(0, people, size * WORLD):
            end = min(start + size * WORLD, people)
            first = start // WORLD
            own = self.stored[:, first : first + size].transpose(0, 1)  # (rows, 2, D)
            piece = common.gather(own, end - start)
            if RANK == 0:
                whole[:, start:end] = piece.transpose(0, 1)
        return {"centres": whole[0], "momentum": whole[1], "length_moments": self.length_moments}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:  # type: ignore[override]
        self.stored[0] = common.shard(state["centres"])
        self.stored[1] = common.shard(state["momentum"])
        self.length_moments.copy_(state["length_moments"])


# ---- Use ----


@functools.cache
def warn_once(text: str) -> None:
    common.remark(f"warning: {text}")


def open_faces(path: Path, args: Namespace) -> "Images":
    """open_inputs, with a warning if the pictures cannot be crops like those that the model was trained on."""
    images = open_inputs(path, args)
    _, height, width = image_shape(args)
    sample = images.pictures(images.spaced(100), 32)
    stretches = (picture.width / picture.height * height / width for picture in sample)
    if not all(0.8 <= stretch <= 1.25 for stretch in stretches):
        shape = "square" if height == width else f"the shape of {height} x {width}"
        warn_once(f"some pictures are far from {shape}, and so no aligned faces: crop and align them first")
    return images


def embed_path(model: Backbone, path: Path, args: Namespace) -> tuple[Tensor, np.ndarray]:
    """The embeddings of an image, a folder or an array file, and the images' names."""
    images = open_faces(path, args)
    return embed_faces(model, images), images.keys.astype(str)


def saved_threshold(checkpoint: dict[str, Any], args: Namespace) -> float:
    state = checkpoint["run"]
    if "threshold" not in state:
        raise UserError(f"{args.checkpoint} has no threshold, which a validation fits: compare the rows of --embed")
    if state["evaluated"] != checkpoint["step"]:
        common.remark(f"warning: the threshold was fitted at step {state['evaluated']}, to older weights")
    return state["threshold"]


def verify(model: Backbone, checkpoint: dict[str, Any], args: Namespace) -> None:
    threshold = saved_threshold(checkpoint, args)
    a, b = (embed_path(model, path, args)[0] for path in args.verify)
    if len(a) + len(b) > 2:
        raise UserError("--verify compares two single images: use --embed for folders")
    similarity = float(a[0] @ b[0])
    common.print_row(similarity=similarity, same=similarity >= threshold, threshold=threshold)


def identify(model: Backbone, checkpoint: dict[str, Any], args: Namespace) -> None:
    """Name each image after the nearest one in the gallery. The threshold is for single images, not for means."""
    threshold = saved_threshold(checkpoint, args)
    gallery = open_faces(args.gallery, args)
    people = gallery.labels
    if "" in people or len(named_splits(set(people))) > 1:
        raise UserError(
            f"--gallery {args.gallery} must hold a sub-folder for each person, and no loose images or splits"
        )
    embeddings, files = embed_path(model, args.identify, args)
    references = embed_faces(model, gallery)
    files_left = iter(files)
    for chunk in embeddings.split(256):  # all cosines at once might not fit in memory
        similarities, nearest = (chunk @ references.T).max(1)
        for similarity, row in zip(similarities.tolist(), nearest.tolist(), strict=True):
            known = similarity >= threshold
            common.print_row(file=next(files_left), name=people[row], similarity=similarity, known=known)


def write_arrays(file: str | Path, use: str, **arrays: Any) -> None:
    """A .npz file, which may replace only an earlier one of the same `use`. Rank 0 writes it."""
    if RANK != 0:
        return
    mark = common.claim_outputs([Path(file)], use)
    with common.whole_file(Path(file)) as stream:
        np.savez(stream, **arrays)
        with zipfile.ZipFile(stream, "a") as archive:
            archive.comment = mark.encode()
    common.remark(f"wrote {file}: " + ", ".join(f"{name} {np.shape(arrays[name])}" for name in arrays))


# ---- People and their labels ----


def class_names(images: "Images") -> list[str]:
    return list(map(str, np.unique(images.labels)))


def number_classes(images: "Images", classes: list[str]) -> Tensor:
    """Make the samples carry their class's number, and return them all. They go by name, so a split may lack some."""
    names = list(map(str, images.labels))
    if "" in names and isinstance(images.source, Path):
        loose = f"{names.count('')} images, such as {images.keys[names.index('')]}, lie loose in {images.source}"
        raise UserError(f"{loose}: give each class a sub-folder, or give the classifier a table as --labels")
    if "" in names:
        raise UserError("there are images without labels: give train_labels and the like, one for each")
    if images.labels.dtype.kind == "f" and "nan" in names:
        raise UserError("some labels are NaN: remove those rows")
    unknown = sorted(set(names) - set(classes))
    if unknown:
        remedy = "remove them, or have them in train and start anew with --fresh"
        raise UserError(f"the model lacks classes of --data {images.args.data} ({', '.join(unknown[:9])}): {remedy}")
    images.numbers = {name: place for place, name in enumerate(classes)}
    return torch.tensor([images.numbers[name] for name in names])


def is_title(fields: list[str], folder: Path) -> bool:
    """Whether a line has neither the name of an image nor the numbers of LFW's lines."""
    suffixes = re.findall(r"\.\w+", " ".join(fields).lower())
    has_image = EXTENSIONS.intersection(suffixes) or any(os.path.isfile(folder / field) for field in fields)
    numbers = sum(map(str.isdecimal, fields))
    return not has_image and numbers < min(2, len(fields))


def read_fields(file: Path) -> Iterator[tuple[str, list[str]]]:
    """The place and the fields of each line that has any. Tabs part them, or else semicolons, commas or spaces."""
    try:
        raw = file.read_bytes()
        lines = raw.decode(json.detect_encoding(raw)).splitlines()  # UTF-8 or UTF-16, with or without a byte order mark
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot read {file} ({error}): give a list in the encoding UTF-8") from None
    has_semicolon = [";" in line for line in lines if line.strip()]
    marks = "\t;," if 2 * sum(has_semicolon) >= len(has_semicolon) else "\t,"  # a rare one belongs to a name
    titles_left = 3  # more would be no list at all
    for number, line in enumerate(lines, 1):
        line = line.strip().replace("\\", "/")[:10_000]  # a file that is no list may have lines too long for csv
        delimiter = next((mark for mark in marks if mark in line), " ")
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        fields = [cell.strip() for cell in cells if cell.strip()]
        if titles_left and is_title(fields, file.parent):
            common.remark(f"{file}: passed over line {number}, {line!r:.80}, as a title")
            titles_left -= 1
        elif fields:
            titles_left = 0
            yield f"{file}, line {number}", fields


def read_people(file: Path) -> np.ndarray:
    """The two columns of a list of `path identity` lines, whose paths start beside it."""
    rows = []
    for place, fields in read_fields(file):
        if len(fields) != 2:
            raise UserError(f"{place} is not `path identity`: mend it, with a tab between the two if they have spaces")
        if not os.path.isfile(file.parent / fields[0]):
            found = find_listed_image(fields[:1], [file.parent], place)
            fields[0] = os.path.relpath(found, file.parent)
        rows.append(fields)
    if not rows:
        raise UserError(f"{file} is empty: it needs `path identity` lines")
    return np.array(sorted(rows), object).T


def hold_out_people(images: "Images", args: Namespace) -> "Splits":
    """Split off whole people by a hash of their names, so that adding one moves no other; but at least two."""
    hashes = np.array([common.hash32(name) for name in args.classes])
    labels = number_classes(images, args.classes).numpy()
    second_lowest = np.sort(hashes)[:2].max()
    held_people = (hashes < args.val_fraction * 2**32) | (hashes <= second_lowest)
    if (~held_people).sum() < 2:
        common.remark(
            f"warning: --val-fraction {args.val_fraction} cannot split {len(hashes)} people, so there is no val"
        )
        return {"train": images}
    is_val = held_people[labels]
    return {"train": images.subset(~is_val), "val": images.subset(is_val)}


def strangers(images: "Images", trained: Iterable[str]) -> "Images":
    """The images of people who are not trained on. The others would flatter the scores and the threshold."""
    return images.subset(~np.isin(images.labels.astype(str), list(trained)))


def trained_people(splits: "Splits", args: Namespace) -> set[str]:
    """Their labels, and the names of their folders: a list may number people whom the pairs know by name."""
    names = set(args.classes)
    images = splits.get("train")
    if images and images.keys.dtype == object:  # names of files, not rows of an array or places in a pack
        people_in = defaultdict(set)
        for key, label in zip(images.keys, images.labels, strict=True):
            folder = os.path.basename(os.path.dirname(key))
            people_in[folder].add(label)
        names |= {folder for folder, people in people_in.items() if len(people) == 1}  # a shared folder names nobody
    return names


# ---- Pairs to score ----


def pairs_of(images: "Images", sides: Any, same: Any) -> Pairs:
    """From 2P indices, of which two in a row are a pair. An image of many pairs is kept, and embedded, once."""
    used, rows = np.unique(sides, return_inverse=True)
    folds = torch.arange(len(same)) % 10  # interleaved, as the pairs may be sorted by kind
    return Pairs(images.subset(used), torch.tensor(rows).view(-1, 2), torch.tensor(same).bool(), folds)


def find_listed_image(choices: list[str], roots: list[Path], place: str) -> Path:
    """The first of these names that is a file under one of the roots, or else under the first one's parent.

    A list from another machine is read too: a path may lose its first folders, but never its last.
    """
    parts = choices[0].split("/")
    endings = ["/".join(parts[start:]) for start in range(1, len(parts) - 1)]
    for name in choices + endings:
        for root in [*roots, roots[0].absolute().parent]:
            if os.path.isfile(root / name):
                return (root / name).absolute()
    raise UserError(f"{place} names {choices[0]:.200}, which is not in {' or '.join(map(str, roots))}: add it")


def lfw_files(person: str, number: str) -> list[str]:
    """The names that a person's image of this number may have."""
    return [f"{person}/{person}_{int(number):04d}{extension}" for extension in (".jpg", *sorted(EXTENSIONS))]


def read_pairs(file: Path, args: Namespace) -> Pairs:
    """LFW's `name i j` and `name i name j` lines, `label path path`, `path path label`, or `path label` twice.

    A header of two numbers sets the folds.
    """
    if file.suffix.lower() == ".bin":
        return read_packed_pairs(file, args)
    roots = [file.parent]
    roots += [sub for sub in sorted(Path(args.data).glob("*")) if sub.name.lower() in ("val", "valid", "validation")]
    header: list[int] = []
    same: list[bool] = []
    rows = []
    numbers: dict[Path, int] = {}  # of the images, in the order of their first lines
    lines = read_fields(file)
    for place, fields in lines:
        match fields:
            case [_] | [_, _] if not (same or header) and all(map(str.isdecimal, fields)):
                header = list(map(int, fields))
                continue
            case [a, i, j] if i.isdecimal() and j.isdecimal():
                same.append(True)
                sides = [lfw_files(a, i), lfw_files(a, j)]
            case [a, i, b, j] if i.isdecimal() and j.isdecimal():
                same.append(False)
                sides = [lfw_files(a, i), lfw_files(b, j)]
            case ["0" | "1" as label, a, b] | [a, b, "0" | "1" as label]:
                same.append(label == "1")
                sides = [[a], [b]]
            case [a, label] if label.isdecimal() and Path(a).suffix:
                _, partner = next(lines, ("", [""]))
                if partner[1:] != [label]:
                    raise UserError(f"{place} is half of a pair: the next line must be a path and {label} too")
                same.append(int(label) != 0)
                sides = [[a], partner[:1]]
            case _:
                forms = "`name i j`, `name i name j`, `0|1 path path`, `path path 0|1` and two lines of `path label`"
                raise UserError(f"{place} is none of {forms}: mend or remove it")
        for choices in sides:
            found = find_listed_image(choices, roots, place)
            rows.append(numbers.setdefault(found, len(numbers)))

    promised = 2 * math.prod(header)
    if header and len(same) != promised:
        raise UserError(f"{file} has {len(same)} pairs, but its header says {promised}: mend or remove it")
    if len(set(same)) < 2:
        raise UserError(f"{file} needs pairs both of one person and of two")
    people = [path.parent.name for path in numbers]
    images = Images(file.parent, np.array(list(numbers), object), np.array(people, object), args)
    pairs = pairs_of(images, rows, same)
    if len(header) == 2 and header[0] > 1:
        pairs.folds = torch.arange(len(same)) // (2 * header[1])
    return pairs


def make_pairs(images: "Images", split: str) -> Pairs | None:
    """Each image with the next four of its person, up to 20,000 pairs, and as many pairs of different people."""
    count = len(images)
    _, people, sizes = np.unique(images.labels, return_inverse=True, return_counts=True)
    order = np.argsort(people, kind="stable")  # first, second and stranger are places in this order
    people = people[order]
    ends = sizes.cumsum()[people]  # the place after the last image of each image's person
    following = np.arange(count)[:, None] + np.arange(1, 5)  # (count, 4)
    first, column = np.nonzero(following < ends[:, None])
    if len(sizes) < 2 or not len(first):
        common.remark(f"warning: {split} is not scored, since that needs two untrained people, one with two images")
        return None

    random = np.random.RandomState(0)
    chosen = random.permutation(len(first))[:20_000]
    first = first[chosen]
    second = following[first, column[chosen]]
    offset = random.randint(count - sizes[people[first]])
    stranger = (ends[first] + offset) % count  # anywhere past that person
    pairs = np.stack([np.tile(first, 2), np.concatenate([second, stranger])], 1)  # (P, 2)
    return pairs_of(images, order[pairs], np.repeat([True, False], len(first)))


def open_sets(splits: "Splits", args: Namespace) -> dict[str, dict[str, Pairs]]:
    """The named sets of pairs of val and of test, where there are any. The lists of --pairs take the place of val."""
    sets = {}
    if args.pairs:
        files = list(map(Path, args.pairs))
        names = [file.stem for file in files]
        if len(set(names)) < len(names):
            names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
        sets["val"] = {name: read_pairs(file, args) for name, file in zip(names, files, strict=True)}
    for split in ("val", "test"):
        if split in splits and split not in sets:
            images = splits[split] if args.old_rules else strangers(splits[split], args.classes)
            pairs = make_pairs(images, split)
            if pairs:
                sets[split] = {split: pairs}

    trained = trained_people(splits, args)
    for named in sets.values():
        for name, pairs in named.items():
            check_depth(pairs.images)
            prepare({name: pairs.images}, args)
            if "train" in splits:
                train = splits["train"]  # whose ids, if it is large, are by name and size
                alike = pairs.images if train.small else replace(pairs.images, ids=quick_ids(pairs.images))
                warn_of_copies(train, alike, name)
            common.say(f"{name}: {len(pairs.same):,} pairs of {len(pairs.images):,} images")
            seen = trained.intersection(class_names(pairs.images))
            if seen:
                people = f"{len(seen)} people of {name}, such as {min(seen)},"
                if args.pairs and named is sets["val"] and not (args.eval or args.old_rules):
                    raise UserError(f"{people} are also trained on: take them out of --data, or give other --pairs")
                common.remark(f"warning: {people} are also trained on, so its figures are too good")
    return sets


def splits_to_score(args: Namespace, saved: dict[str, Any]) -> "Splits":
    """The splits for --eval: none if other --pairs were given. Other --data drops the run's own from `args`."""
    if args.pairs != saved["pairs"]:
        return {}
    if os.path.abspath(args.data) != os.path.abspath(saved["data"]):
        args.pairs = None  # the run's lists belong to its own data
    splits = open_datasets(args)
    if "train" not in splits:
        return splits
    unseen = strangers(splits.pop("train"), args.classes)
    if "val" not in splits or not (args.old_rules or make_pairs(strangers(splits["val"], args.classes), "val/")):
        splits["val"] = unseen  # people who were not trained on
    return splits


# ---- insightface's packs ----

MAGIC = struct.pack("<I", 0xCED7230A)  # starts each record of a .rec file, and each part of one


class PackedFile(io.BytesIO):
    """An encoded image, which messages name by its place."""

    def __init__(self, content: bytes, place: str) -> None:
        super().__init__(content)
        self.place = place

    def __repr__(self) -> str:
        return self.place


@dataclass
class Pack:
    """Stands in for a folder, so that Images opens `pack / key`. `read` gives the encoded image of a key."""

    file: Path
    read: Callable[[int], bytes]

    def __truediv__(self, key: int) -> PackedFile:
        return PackedFile(self.read(key), f"image {abs(key)} of {self}")

    def __str__(self) -> str:
        return str(self.file)


def damaged_pack(stream: BinaryIO, offset: int) -> UserError:
    return UserError(f"{stream.name} or its .idx is truncated or damaged, as byte {offset} shows: fetch both again")


def read_record(stream: BinaryIO, offset: int) -> tuple[tuple[float, ...], bytes]:
    """A record's one or more labels, and its image."""
    stream.seek(offset)
    parts: list[bytes] = []
    flag = 1
    try:  # struct objects to anything that is cut short
        while flag in (1, 2):  # the writer cut it wherever it held MAGIC; 3 is the last part, and 0 a whole record
            magic, size = struct.unpack("<4sI", stream.read(8))
            if magic != MAGIC:
                raise struct.error
            flag, size = divmod(size, 2**29)
            parts += struct.unpack(f"{size}s", stream.read(size))
            stream.read(-size % 4)
        payload = MAGIC.join(parts)  # a count, a label, 16 bytes of ids, `count` labels, the image
        count, label = struct.unpack_from("<If", payload)
        labels = struct.unpack_from(f"<24x{count}f", payload)
    except struct.error:
        raise damaged_pack(stream, offset) from None
    return labels or (label,), payload[24 + 4 * count :]


def first_labels(stream: BinaryIO, offsets: np.ndarray) -> np.ndarray:
    records = (read_record(stream, offset) for offset in offsets)
    return np.fromiter((labels[0] for labels, _ in records), float)


def pack_labels(stream: BinaryIO, offsets: np.ndarray, first_keys: np.ndarray) -> np.ndarray:
    """Each image's person. The key of each person's first image, if sound, spares reading hundreds of gigabytes."""
    bounds = np.append(first_keys.astype(int) - 1, len(offsets))  # keys count from 1
    sizes = np.diff(bounds)
    if bounds[0] == 0 and (sizes > 0).all():
        first = first_labels(stream, offsets[bounds[:-1]])
        last = first_labels(stream, offsets[bounds[1:] - 1])
        if np.array_equal(first, last):
            return first.repeat(sizes)
    return first_labels(stream, offsets)


def list_records(file: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sorted keys, the offsets and the people of a pack's images."""
    index = file.with_suffix(".idx")
    if not all(part.is_file() and part.stat().st_size for part in (file, index)):
        raise UserError(f"{file} or {index} is missing or empty: a pack needs both")
    try:
        table = np.loadtxt(index, np.uint64, ndmin=2, encoding="utf-8-sig").astype(np.int64)
        keys, offsets = table[table[:, 0].argsort()].T
    except ValueError as error:
        raise UserError(f"{index} is not lines of `key offset` ({error}): fetch it again") from None
    with open(file, "rb") as stream:
        read_record(stream, offsets.max())
        if stream.read(1):  # records that the index has lost
            raise damaged_pack(stream, stream.tell())
        labels, image = read_record(stream, offsets[0])
        is_image = np.ones(len(keys), bool)
        if keys[0] == 0 and len(labels) > 1 and not image:  # it says where the images end and the people's ranges begin
            is_image = (keys > 0) & (keys < labels[0])
        first_keys = first_labels(stream, offsets[~is_image][1:])
        people = pack_labels(stream, offsets[is_image], first_keys)
    if (people != people.round()).any():
        raise UserError(f"{file} has labels that are no whole numbers: give a pack of faces, labelled by person")
    return keys[is_image], offsets[is_image], people.astype(int)


def read_pack(file: Path, args: Namespace) -> "Images":
    """The images of a RecordIO file, by their keys. They stay on the disk."""
    common.say(f"listing the records of {file}")
    keys, offsets, people = common.from_first_rank(list_records(file) if RANK == 0 else None)

    def read(key: int) -> bytes:
        row = keys.searchsorted(key)
        with open(file, "rb") as stream:
            labels, image = read_record(stream, offsets[row])
        if labels[0] != people[row]:
            raise UserError(f"record {key} of {file} is in another person's range: remove its line from the .idx")
        return image

    return Images(Pack(file, read), keys, people, args)


class PickledArray(bytearray):
    """Stands in for NumPy's arrays and their types in a pickle, and keeps their bytes alone."""

    def __init__(self, *parts: Any) -> None:
        self.__setstate__(parts)

    def __setstate__(self, parts: tuple) -> None:
        self[:] = max((part for part in parts if isinstance(part, bytes | bytearray)), key=len, default=b"")


class PlainUnpickler(pickle.Unpickler):
    """Loads lists, bytes and numbers. A pickle can run only what find_class gives it."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, _: text.encode("latin-1")
        if module.startswith("numpy") and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return PickledArray
        raise ValueError(f"it holds {module}.{name}, which cannot be loaded safely")


def read_packed_pairs(file: Path, args: Namespace) -> Pairs:
    """lfw.bin and its siblings: a pickle of 2P encoded images, and P truths of whether two in a row show one person."""
    try:
        stream = io.BytesIO(file.read_bytes())
        encoded, same = PlainUnpickler(stream, encoding="bytes").load()  # Python 2's str is bytes
        contents = [memoryview(image).tobytes() for image in encoded]
        if len(contents) != 2 * len(same) or set(same) != {False, True}:
            raise ValueError("it needs two images for each pair, and pairs both of one person and of two")
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"cannot read {file} as lists of bytes and of booleans ({error}): give such a file") from None
    keys = ~np.arange(len(contents))  # negative, or these would pass for a pack's records of the same keys
    images = Images(Pack(file, lambda key: contents[~key]), keys, np.full(len(keys), ""), args)
    return pairs_of(images, first_alike(np.array(contents, object)), list(same))


# ---- Entry points ----


def load_model(checkpoint: str | Path, device: str | torch.device = "cpu") -> FaceEmbedder:
    """The trained model, in eval mode, which takes (B, C, H, W) pixels from 0 to 1 to the embeddings of --embed."""
    args = parse_args([f"--checkpoint={checkpoint}"])
    with torch.random.fork_rng([]):  # building it seeds torch
        model: Any = build_model(args, torch.device(device))
    model.load_state_dict(common.load_checkpoint(checkpoint)["model"])
    model = FaceEmbedder(model)
    model.preprocess = functools.partial(preprocess, args, device)
    model.classes = args.classes
    return model.eval()


def main(argv: list[str] | None = None) -> None:
    with common.processes() as device:
        args = parse_args(argv)
        args.precision = common.choose_precision(args.precision, device)
        if bool(args.identify) != bool(args.gallery):
            raise UserError("--identify and --gallery go together: give both")
        if not args.use:
            return train(args, device)
        checkpoint = common.load_checkpoint(args.checkpoint, args.script)
        model = build_model(args, device)
        model.load_state_dict(checkpoint["model"])
        if args.eval:
            splits = splits_to_score(args, checkpoint["args"])
            sets = open_sets(splits, args)
            if not sets:
                raise UserError(f"{args.data} has nothing to score: give --pairs, or people who were not trained on")
            split = "test" if "test" in sets else "val"
            metrics, _ = evaluate(model, sets[split])
            common.print_row(step=checkpoint["step"], split=split, **metrics)
        elif args.verify:
            verify(model, checkpoint, args)
        elif args.identify:
            identify(model, checkpoint, args)
        else:
            embeddings, files = embed_path(model, args.embed, args)
            write_arrays(args.to, args.use, embeddings=embeddings.numpy(), files=files)


# ---- Appendix: opening data ----
# The experiment ends here, and you can stop reading. What follows is the same in every script. It offers:
#   find_splits       the Datasets in a named set, a folder or an array file
#   open_datasets     such Datasets, or yours, as Images
#   open_data         those made ready: train, and val and test where there are any
#   open_inputs       the Images that a trained model is used on
#   training_batches  this rank's images and labels at each step, from a DataLoader
#   one_pass          the same for an evaluation; map_batches and collect also bring the ranks' results together
# args.old_rules marks a run of an earlier release, which must keep the splits and the classes that it was trained on.

NAMED_SETS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}
SPLITS = ("train", "val", "test")
SPLIT_LIKE = r"(train|val|test)(ing|id|idation)?[ _-]?(set|data|dataset|images|imgs)?[ _-]?\d*$"  # as Test_set is
NOT_STILLS = "BUFR EPS FLI GRIB HDF5 IPTC MPEG PALM PDF WMF"
EXTENSIONS = {extension for extension, kind in Image.registered_extensions().items() if kind not in NOT_STILLS.split()}
IMAGE_FLAGS = "image_size centre_crop pixel_range"  # those that open_inputs reads
DATA_FLAGS = f"{IMAGE_FLAGS} data data_dir download val_fraction check_data"  # and open_data
FULL_SIZE = 2**16  # a least_side to which nothing is reduced
SMALL_BYTES = 2**28  # data up to this size is read before the first step, and recognised by its pixels
HELD_BYTES = max(common.spare_memory() // 4, SMALL_BYTES)  # so much of the decoded images is kept
KEPT_BYTES = np.frombuffer(mmap.mmap(-1, 8), np.int64)  # so far, by this rank and its workers


@dataclass
class Images(Dataset):
    """One split: the files `keys` of a folder, or the rows `keys` of an array. `args` says how to read them."""

    source: Any
    keys: np.ndarray
    labels: np.ndarray  # class names or numbers, and "" where there is none
    args: Namespace
    ids: Any = None  # for each image a number that goes with it: from its pixels if `small`, else by quick_ids
    groups: Any = None  # alike for images that belong on one side of a split, such as a patient's
    numbers: Any = None  # a dict of what a sample carries for each label
    transform: Callable = torch.as_tensor
    least_side: int = 0  # if set, images keep their own shape, and large ones are reduced to no less than this
    memo: Any = None  # `decode`, with a memory
    small: bool = False  # whether all were decoded at the start, and so need no workers

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        """A (C, H, W) image, and the number of its class, or -1 until the classes have numbers."""
        image, label = self.sample(index)
        number = self.numbers.get(str(label)) if self.numbers else -1
        if number is None:
            raise UserError(f"the Dataset gave the label {label}, which its first reading lacked: draw fewer at random")
        return self.transform(image), number

    def sample(self, index: int) -> tuple[Tensor, Any]:
        channels, height, width = image_shape(self.args)
        if getattr(self.source, "shape", ())[1:] == (height, width, channels):
            pixels = np.array(self.source[self.keys[index]])
        else:
            pixels = (self.memo or self.decode)(index)
        return torch.from_numpy(pixels.transpose(2, 0, 1)), self.labels[index]

    def decode(self, index: int) -> np.ndarray:
        """(H, W, C) uint8, which depend on the file and the settings alone."""
        channels, height, width = image_shape(self.args)
        picture = self.picture(index, self.least_side or 2 * max(height, width))
        if self.least_side:
            picture = picture.reduce(max(min(picture.size) // self.least_side, 1))
        elif self.args.centre_crop:
            picture = ImageOps.fit(picture, (width, height))
        else:
            picture = picture.resize((width, height))
        return np.atleast_3d(np.array(picture.convert("L" if channels == 1 else "RGB")))

    def picture(self, index: int, least_side: int) -> Image.Image:
        key = self.keys[index]
        if isinstance(self.source, np.ndarray):
            return to_pil_image(self.source[key]).convert("RGB")
        if isinstance(key, Image.Image):
            return as_viewed(key.copy(), self.args.pixel_range)
        return read_image(self.source / key, least_side, self.args.pixel_range)

    def pictures(self, indices: Tensor, least_side: int) -> Iterator[Image.Image]:
        """For a look at the data: those that can be read."""
        for index in indices.tolist():
            with contextlib.suppress(UserError):
                yield self.picture(index, least_side)

    def digest(self, index: int) -> int:
        """Alike for copies. Of a large image only 16 KiB from the middle count, unless those are nearly blank."""
        key = self.keys[index]
        content: Any = np.zeros(0)
        with contextlib.suppress(ValueError):  # an empty file, which is named when it is decoded
            content = np.memmap(self.source / key, mode="r") if isinstance(key, str) else self.source[key].ravel()
        middle = content[len(content) // 2 :][: 2**14]
        if len(content) > 2**15 and len(np.unique(middle)) > 200:
            content = middle
        return int(hashlib.blake2b(content.data, digest_size=7).hexdigest(), 16)  # small PNGs all have one CRC

    def subset(self, rows: np.ndarray) -> "Images":
        ids = None if self.ids is None else self.ids[rows]
        return replace(self, keys=self.keys[rows], labels=self.labels[rows], ids=ids, groups=None, memo=None)

    def unscaled(self, least_side: int) -> "Images":
        """The same images with the detail that crops need."""
        images = replace(self, least_side=least_side, small=False)
        images.memo = remember(images.decode, len(self), 24 * least_side**2)  # RGB, up to 2 x 4 such sides
        return images

    def spaced(self, most: int) -> Tensor:
        """The indices of up to `most` evenly spaced images."""
        return torch.arange(0, len(self), math.ceil(len(self) / most))

    @property
    def names(self) -> list[str]:
        return list(map(str, self.keys))

    @property
    def batch_size(self) -> int:
        """For passes without gradients."""
        return 1 if self.least_side else max(1, min(256, 2**21 // math.prod(image_shape(self.args)[1:])))


class OwnImages(Images):
    """The rows `keys` of a Dataset of yours. Nothing of it is kept, so its __getitem__ runs for every sample."""

    def sample(self, index: int) -> tuple[Tensor, Any]:
        image, label = image_and_label(self.source[int(self.keys[index])])
        return image if self.least_side else resize(image, image_shape(self.args)[1:]), label

    def pictures(self, indices: Tensor, least_side: int) -> Iterator[Image.Image]:
        return iter([])

    def digest(self, index: int) -> int:
        return self.ids[index]


Splits = dict[str, Images]


def image_and_label(sample: Any) -> tuple[Tensor, Any]:
    """A label that is no single value, such as a row of attributes, counts as none."""
    image, label, *_ = [*sample, ""] if isinstance(sample, tuple | list) else [sample, ""]
    if not isinstance(image, Tensor) or image.ndim != 3:
        raise UserError(f"a Dataset must give a (C, H, W) tensor, or that and a label, and not {image!r:.60}")
    label = np.asarray(label).squeeze()
    if label.ndim > 1:
        raise UserError(f"the Dataset's target of shape {label.shape} would go unused: give the image, or add a label")
    return image, np.asarray("") if label.ndim else label


def open_datasets(args: Namespace) -> Splits:
    """What build_datasets gives, as Images."""
    common.seed_step("data")  # so that a random_split is the same at every start, and on every rank
    found = build_datasets(args)
    if not found or found.keys() - set(SPLITS):
        raise UserError(f"build_datasets gave the splits {list(found)}: call them train, val and test")
    return {split: as_images(found[split], args) for split in SPLITS if split in found}


def as_images(dataset: Any, args: Namespace) -> Images:
    """Read a Dataset of yours once, for its labels and its copies. Its first image sets the shape."""
    if isinstance(dataset, Images):
        return dataset
    common.refuse_idle(args, "centre_crop pixel_range check_data", "on a Dataset of your own")

    def describe(index: int) -> tuple[int, Any]:
        image, label = image_and_label(dataset[index])
        if image.dtype != torch.uint8 and not (image.is_floating_point() and image.isfinite().all()):
            raise UserError(f"sample {index} of the Dataset ({image.dtype}) must be uint8, or floats without NaN")
        return int(hashlib.blake2b(image.numpy().tobytes(), digest_size=7).hexdigest(), 16), label

    ids, labels = read_all(describe, len(dataset), args)
    common.seed_step(0)
    first, _ = image_and_label(dataset[0])
    if len(first) > first.shape[2] == 3:
        raise UserError(f"the Dataset gives (H, W, C) images, {tuple(first.shape)}: add .permute(2, 0, 1)")
    if first.is_floating_point() and not 0 <= first.min() <= first.max() <= 1:
        common.remark("warning: the Dataset has values outside 0 to 1, to which pictures and pixel metrics are clipped")
    args.channels, *size = first.shape
    common.fill_in(args, image_size=size)
    return OwnImages(dataset, np.arange(len(dataset)), labels, args, ids)


def remember(decode: Callable, count: int, most_bytes: int) -> Callable:
    """Keep each result that fits its share of HELD_BYTES, in memory that the loader's workers share."""
    room = min(HELD_BYTES // count, most_bytes + 256)
    slots = np.ndarray((count, room), np.uint8, mmap.mmap(-1, count * room + 1))  # pages cost nothing until used
    is_kept = mmap.mmap(-1, count)

    def recall(index: int) -> np.ndarray:
        if is_kept[index]:
            return pickle.loads(slots[index])  # which only the lines below have written
        pixels = decode(index)
        if pixels.size + 256 <= room and KEPT_BYTES[0] < HELD_BYTES:  # a pickle's header has under 256 bytes
            KEPT_BYTES[0] += pixels.size
            content = np.frombuffer(pickle.dumps(pixels), np.uint8)
            slots[index, : len(content)] = content
            is_kept[index] = True
        return pixels

    return recall


def read_image(file: Any, least_side: int, pixel_range: list[float] | None = None) -> Image.Image:
    """The RGB pixels that a viewer shows. A large JPEG is decoded at a fraction of its size, down to `least_side`."""
    Image.MAX_IMAGE_PIXELS = None  # checked below, where the message can name the file
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors leave long histories there
    try:
        with Image.open(file) as image:
            if math.prod(image.size) > 100_000_000:
                raise ValueError("it has over 100 megapixels")
            if re.search(r"RGB.?;16", str(image.tile)):
                image.info["deep"] = True
                if pixel_range:
                    raise ValueError("Pillow gives only the top 8 of its 16 bits a colour, whatever --pixel-range says")
            if image.format == "TIFF":
                check_tiff(image)
            image.draft(None, (least_side, least_side))
            return as_viewed(image, pixel_range)
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"cannot read {file} ({error}): move it away or replace it") from None


def check_tiff(image: Image.Image) -> None:
    """A TIFF can hold more than a picture. Smaller further pages are thumbnails."""
    first, *others = (math.prod(page.size) for page in ImageSequence.Iterator(image))
    if max(others, default=0) >= first:
        raise ValueError(f"it has {1 + len(others)} pages; save each as a file")
    image.seek(0)
    if image.mode == "RGBA" and np.mean(np.asarray(image)[..., 3] % 255 > 0) > 0.5:
        raise ValueError("its fourth band is not like an alpha, and may be infrared; save three bands")


def as_viewed(image: Image.Image, pixel_range: list[float] | None) -> Image.Image:
    """Upright, opaque and in RGB of 8 bits. Its info says whether it was `deep`, with more bits than that."""
    image.load()
    with contextlib.suppress(Exception):  # the pixels are sound, whatever the metadata is
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":  # Pillow's own conversion clips at 255
        low, high = pixel_range or (0, 1 if image.mode == "F" else 65535)
        levels = ((np.asarray(image, float) - low) * 255 / (high - low)).round()
        if pixel_range:
            levels = levels.clip(0, 255)
        if not 0 <= levels.min() <= levels.max() <= 255:
            raise ValueError(f"it has values that are NaN or outside {low} to {high}; for those, give --pixel-range")
        image = Image.fromarray(levels.astype(np.uint8))
        image.info["deep"] = True
    if image.has_transparency_data:
        image = image.convert("RGBA")
        shades = np.asarray(image.convert("L"))[np.asarray(image)[..., 3] > 0]  # of what is not transparent
        paper = "black" if shades.size and shades.mean() > 240 else "white"  # on which a white icon would vanish
        image = Image.alpha_composite(Image.new("RGBA", image.size, paper), image)
    return image.convert("RGB")


def check_depth(images: Images) -> None:
    """Refuse images that fill so little of their type's range, as 12 bits do of 16, that few levels are left."""
    pixel_range = images.args.pixel_range
    if pixel_range and not pixel_range[0] < pixel_range[1]:
        raise UserError("--pixel-range takes the value of black and then a larger one of white")
    sample = list(images.pictures(images.spaced(20), 32))
    deep = [picture.getextrema() for picture in sample if "deep" in picture.info]
    if deep and not pixel_range and np.ptp(deep) < 100:
        raise UserError(f"images in {images.source} use few of their bits: give a range, such as --pixel-range 0 4095")
    if sample and np.max([picture.getextrema() for picture in sample]) == 1:
        raise UserError("the images have only the values 0 and 1, of which both are black: multiply them by 255")


def walk(folder: Any, above: tuple = ()) -> Iterator[str]:
    """The relative names of the files under a folder. Links are followed, but not to a parent, which has no end."""
    above = (*above, os.path.realpath(folder))
    for entry in os.scandir(folder):
        if entry.is_file() or entry.name.startswith((".", "__MACOSX")):
            yield entry.name
        elif not entry.is_dir():
            common.remark(f"passed over the dangling link {entry.name} in {os.fspath(folder)}")
        elif os.path.realpath(entry) not in above:
            yield from (f"{entry.name}/{name}" for name in walk(entry, above))


def list_images(folder: Path, args: Namespace) -> Images:
    """Every image under a folder, in sorted order. Its label is its top sub-folder."""
    names = []
    skipped = Counter[str]()
    listing = sorted(common.progress(walk(folder), f"listing {folder}")) if RANK == 0 else []
    for name in common.from_first_rank(listing):  # one rank lists, to spare a shared disk
        kind = "hidden" if re.search(r"(^|/)(\.|__MACOSX)", name) else os.path.splitext(name)[1].lower()
        if kind in EXTENSIONS:
            names.append(name)
        else:
            skipped[kind or "without extension"] += 1
    if skipped:
        common.remark(f"{folder}: passed over " + ", ".join(f"{skipped[kind]} {kind}" for kind in sorted(skipped)))
    if not names:
        raise UserError(f"no images in {folder}: it needs files such as .jpg, .png or .tif")
    top = names[0].split("/")[0]
    is_wrapper = top.lower() in ("images", folder.name.lower()) or re.match(SPLIT_LIKE, top.lower())
    start = len(top) + 1 if is_wrapper and names[-1].startswith(f"{top}/") else 0  # all lie in it, so it is no class
    labels = [os.path.dirname(name[start:]).split("/")[0] for name in names]
    if not args.old_rules:  # a Mac spells accents in another way
        labels = [unicodedata.normalize("NFC", label) for label in labels]
    return Images(folder, np.array(names, object), np.array(labels, object), args)


def named_splits(names: Iterable[str]) -> dict[str, str]:
    """Of names side by side, those that are splits, by split. Of several, the shortest is taken."""
    found = {}
    for name in sorted(sorted(names), key=len, reverse=True):
        match = re.search(f"(?<![a-z]){SPLIT_LIKE}", name.lower())
        if match:
            found[match[1]] = name
    if len(found) > 1:
        return {split: found[split] for split in SPLITS if split in found}
    return {split: name for split, name in found.items() if re.match(SPLIT_LIKE, name.lower())}  # not bullet_train


def list_splits(folder: Path, args: Namespace) -> Splits:
    entries = [entry for entry in folder.glob("[!.]*") if entry.name != "__MACOSX"]
    subs = [entry.name for entry in entries if not entry.is_file()]  # a dangling link too, which fails when listed
    found = named_splits(subs)
    train = found.get("train", "")
    has_others = len(subs) > len(found)
    if list(found) == ["train"]:  # it may be a class that is called so, or a folder such as train_images
        is_class = has_others and not any(map(Path.is_dir, (folder / train).iterdir()))
        if is_class or train.lower() not in ("train", "training"):
            found = {}
    if not found or (has_others and not train):
        return {"train": list_images(folder, args)}
    beside = sorted(entry.name for entry in entries if entry.name not in found.values())
    if beside:
        common.remark(f"{folder}: passed over {', '.join(beside[:9])}, beside the splits")
    return {split: list_images(folder / name, args) for split, name in found.items()}


def check_layout(train: Images) -> None:
    """Refuse folders that would wrongly be taken for classes, or be trained on."""
    children = defaultdict(set)
    for directory in set(map(os.path.dirname, train.keys)):
        for path in [Path(directory), *Path(directory).parents][:-1]:
            children[path.parent].add(path.name)
    for parent, names in sorted(children.items(), reverse=True):
        problem = f"{train.source / parent} holds {', '.join(sorted(names)[:9])}"
        all_like_splits = all(re.match(r"(?i:(train|val|test)(ing|id|idation)?)(?![a-z])", name) for name in names)
        if named_splits(names).keys() - {"train"} or (all_like_splits and len(names) > 1):
            raise UserError(f"{problem}, which would all be trained on: give --data a folder with train beside val")
        if len(names) > 1 and {"images", "imgs"} & set(map(str.lower, names)):
            raise UserError(f"{problem}, which would all be taken for images: give --data a folder of images alone")


def read_arrays(file: Path) -> dict[str, np.ndarray]:
    """An array of Python objects, which would need pickled code, stands as an empty one."""
    try:
        arrays = np.load(file, mmap_mode="r")
        if isinstance(arrays, np.ndarray):
            return {"train_images": arrays}
        plain = [name for name in arrays if b"'|O'" not in arrays.zip.open(f"{name}.npy").read(128)]
        return {name: arrays[name] if name in plain else np.zeros(0, object) for name in arrays}
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"cannot read {file} as a .npz or .npy file of plain arrays ({error})") from None


def array_splits(file: Path, args: Namespace) -> Splits:
    """The splits of an array file. Keras's names count too: x_train is train_images, and y_train train_labels."""
    arrays = {}
    for name, array in read_arrays(file).items():
        name = re.sub("^x_(.*)", r"\1_images", name.lower())
        name = re.sub("^y_(.*)", r"\1_labels", name)
        arrays[re.sub("(ing|id|idation)_", "_", name)] = array
    splits = {}
    for split in SPLITS:
        if f"{split}_images" in arrays:
            splits[split] = from_array(arrays.pop(f"{split}_images"), arrays.pop(f"{split}_labels", None), args)
    if not splits:
        raise UserError(f"{file} has no array named train_images, only {', '.join(arrays)}")
    if arrays:
        common.remark(f"{file}: passed over the arrays {', '.join(arrays)}")
    return splits


def from_array(pixels: np.ndarray, labels: np.ndarray | None, args: Namespace) -> Images:
    """Labels count only if there is one for each image."""
    source = pixels[..., None] if pixels.ndim == 3 else pixels
    if source.dtype != np.uint8 or source.shape[3:] not in [(1,), (3,)] or not source.size:
        raise UserError(f"images are {pixels.dtype} {pixels.shape}: give plain arrays of uint8, N x H x W (x 3)")
    if pixels.ndim == 3 and pixels.shape[1] > pixels.shape[2] in (1, 3, 4):
        raise UserError(f"an array has the shape {pixels.shape} of a single image: save it as 1 x H x W x C")
    count = len(pixels)
    if labels is not None and labels.shape[:1] not in [(count,), (0,)]:
        raise UserError(f"there are {count} images but labels of shape {labels.shape}: give one for each")
    if labels is None or labels.size != count:
        labels = np.full(count, "")
    if labels.dtype.kind == "S":
        labels = labels.astype(str)
    return Images(source, np.arange(count), labels.ravel(), args)


def draw_glyphs(count: int, seed: int, args: Namespace) -> Images:
    """Ten digits in Pillow's own font, under random pose, weight and colour."""
    random = np.random.RandomState(seed)
    font = ImageFont.load_default(24)
    digits = np.arange(count) % 10
    pictures = []
    for digit in digits:
        paper = tuple(random.randint(0, 110, 3))
        ink = tuple(random.randint(146, 256, 3))
        centre = tuple(random.uniform(12, 20, 2))
        picture = Image.new("RGB", (32, 32), paper)
        ImageDraw.Draw(picture).text(centre, str(digit), ink, font, "mm", stroke_width=random.randint(2))
        pictures.append(picture.rotate(random.uniform(-30, 30), Image.Resampling.BILINEAR, fillcolor=paper))
    return from_array(np.array(pictures), digits, args)


def read_named_set(name: str, train: bool, args: Namespace) -> Images:
    dataset = getattr(torchvision.datasets, NAMED_SETS[name])
    stem = Path(args.data_dir, "train" if train else "t10k")
    loose = f"{stem}-images-idx3-ubyte.gz"  # as Debian installs the MNIST family
    try:
        if "mnist" in name and os.path.exists(loose):
            with gzip.open(loose) as pixels, gzip.open(f"{stem}-labels-idx1-ubyte.gz") as numbers:
                images = np.frombuffer(pixels.read(), np.uint8, offset=16).reshape(-1, 28, 28)
                labels = np.frombuffer(numbers.read(), np.uint8, offset=8)
        else:
            if args.download and common.LOCAL_RANK == 0:
                dataset(args.data_dir, download=True)
            common.from_all_ranks(None, patient=True)  # the others wait for that download
            dataset = dataset(args.data_dir, train)
            images = np.asarray(dataset.data)
            labels = np.asarray(dataset.targets)
    except (RuntimeError, OSError, EOFError, ValueError, zlib.error) as error:
        cause = re.split(r"\n|\. You can", str(error))[0]
        raise UserError(f"cannot open {name} in {args.data_dir} ({cause}): set --data-dir, or add --download") from None
    return from_array(images, np.array(dataset.classes)[labels], args)


def data_source(text: str) -> str | Path:
    """The type of --data: a name, or else a path."""
    return text if text in ("glyphs", *NAMED_SETS) else Path(text)


def find_splits(data: Any, args: Namespace) -> Splits:
    """The splits that a name, a folder or an array file comes with. A new name goes into data_source too."""
    if data in NAMED_SETS:
        return {"train": read_named_set(data, True, args), "test": read_named_set(data, False, args)}
    if args.data not in NAMED_SETS:
        common.refuse_idle(args, "data_dir download", "on data that is no named set")
    if data == "glyphs":
        common.remark("glyphs is a built-in demo set; give --data to train on your own")
        return {"train": draw_glyphs(5000, 0, args), "test": draw_glyphs(1000, 1, args)}
    if not os.path.exists(data):
        raise UserError(f"{data} does not exist: give a folder, a .npz or .npy file, glyphs, {', '.join(NAMED_SETS)}")
    splits = list_splits(Path(data), args) if os.path.isdir(data) else array_splits(data, args)
    if "train" not in splits and not args.eval:
        raise UserError(f"{data} has {' and '.join(splits)} alone: training needs a train folder or train_images")
    if "train" in splits and os.path.isdir(data) and not args.old_rules:
        check_layout(splits["train"])
    return splits


def first_alike(values: Any) -> np.ndarray:
    """For each value, the index of the first that equals it."""
    _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
    return firsts[inverse]


def untrained(labels: np.ndarray, is_val: np.ndarray) -> np.ndarray:
    """Which images are of a class that lies wholly in val. Labels that are nearly all distinct are no classes."""
    classes = first_alike(labels)
    return ~np.isin(classes, classes[~is_val]) & (len(set(classes)) < 0.9 * len(labels))


def hold_out(images: Images, args: Namespace) -> Splits:
    """Split off val. A file goes by a hash of its name, so that adding or removing one moves no other."""
    count = len(images)
    if isinstance(images.source, Path):
        is_val = np.array([common.hash32(name) for name in images.keys]) < args.val_fraction * 2**32
    else:
        is_val = np.random.RandomState(0).permutation(count) < int(args.val_fraction * count)
    if not args.old_rules:  # copies and groups go where the first of them goes
        digests = map(images.digest, common.progress(range(RANK, count, WORLD), "looking for copies"))
        copies = first_alike(common.gather(torch.tensor(list(digests), dtype=torch.long), count))
        leaders = copies if images.groups is None else first_alike(images.groups)
        for index in np.flatnonzero(leaders != leaders[copies]):  # a copy in another group makes the two one
            first, second = sorted(leaders[[index, copies[index]]])
            leaders[leaders == second] = first
        is_val = is_val[leaders]
        is_val &= ~np.isin(leaders, leaders[untrained(images.labels, is_val)])  # train needs every class
    if is_val.sum() in (0, count):
        common.remark(f"warning: --val-fraction {args.val_fraction} cannot split {count} images, so there is no val")
        return {"train": images}
    return {"train": images.subset(~is_val), "val": images.subset(is_val)}


def complete_splits(splits: Splits, args: Namespace) -> Splits:
    """Cut val from train if there is none. Other data than the run's is not cut for --eval, but scored as `all`."""
    if "train" not in splits:
        return splits
    train = splits["train"]
    marks = [os.path.abspath(args.data), common.hash32(train.names, int(train.digest(0)))]
    if not args.eval:
        args.trained_on = marks
    elif len(splits) == 1 and "trained_on" in args:
        is_own = set(marks) & set(args.trained_on)  # the same place, or the same contents
        if not is_own or "labels" in args.given:  # another table picks other images
            return {"all": train}
    if "val" in splits or not args.val_fraction:
        return splits
    # Ids change with --image-size or a Dataset's code, and then cannot show that a trained image has moved into val.
    rows = 0 if isinstance(train.source, Path) else len(train)  # files are cut by name, and rows by their number
    first_fraction, first_rows = vars(args).setdefault("cut", [args.val_fraction, rows])
    if (args.val_fraction > first_fraction or rows != first_rows) and not (args.eval and "test" in splits):
        cause = f"--val-fraction or the data changed, so val of --data {args.data} may hold images that were trained on"
        raise UserError(f"{cause}: undo it, or start anew with --fresh")
    return hold_out(splits.pop("train"), args) | splits


def choose_shape(images: Images, args: Namespace, photo_size: int) -> None:
    """Set args.channels and args.image_size, where a checkpoint has not. Data is grey only if every image is."""
    if "channels" not in args or args.eval:
        check_depth(images)
    indices = torch.cat([images.spaced(200), common.shard(torch.arange(len(images)))])  # a sample usually tells
    pictures = common.progress(images.pictures(indices, 32), "looking for colour")
    must_look = "channels" not in args and getattr(images.source, "shape", ())[3:] != (1,)
    has_colour = must_look and any(np.diff(np.asarray(picture)).any() for picture in pictures)
    common.fill_in(args, channels=3 if any(common.from_all_ranks(has_colour, patient=True)) else 1)
    if args.image_size:
        return
    sizes = {picture.size for picture in images.pictures(images.spaced(200), 129)}  # still past 128 if the original is
    width, height = sizes.pop() if len(sizes) == 1 else (photo_size, photo_size)
    if max(height, width) > 128:
        height = width = photo_size
    args.image_size = height if height == width else [height, width]


def image_shape(args: Namespace) -> tuple:
    """(C, H, W)."""
    size = args.image_size
    return (args.channels, size, size) if isinstance(size, int) else (args.channels, *size)


def prepare(splits: Splits, args: Namespace) -> Splits:
    """Give the splits their memory and their ids. Small data is read now, so that one error names every bad file."""
    size = math.prod(image_shape(args))
    total = size * sum(map(len, splits.values()))
    problems: list[str] = []
    for images in splits.values():
        if isinstance(images, OwnImages):
            continue
        images.memo = remember(images.decode, len(images), size)
        images.small = total <= min(SMALL_BYTES, HELD_BYTES)
        if images.small or args.check_data:
            read = functools.partial(id_or_error, images)
            if isinstance(images.source, np.ndarray):  # whose rows are read sooner than a loader could pass them on
                images.ids = np.array([read(index)[0] for index in range(len(images))])
            else:
                images.ids, errors = read_all(read, len(images), args)
                problems += filter(None, errors)
        if not images.small:
            images.ids = quick_ids(images)
    if problems:
        raise UserError("\n".join(problems))
    if args.eval and splits.keys() == {"train", "val"}:  # in training, RunFolder checks this
        val = splits["val"]
        is_cut_again = val.source is splits["train"].source or isinstance(val, OwnImages)  # and perhaps otherwise
        trained = common.load_checkpoint(args.checkpoint)["run"].get("trained", []) if is_cut_again else []
        if np.isin(val.ids, trained).any():
            raise UserError("val now holds images that were trained on: undo the change, or give other --data")
    return splits


def id_or_error(images: Images, index: int) -> tuple[int, str]:
    """An image's id by its pixels, or else why it cannot be read."""
    try:
        image, _ = images.sample(index)
    except UserError as error:
        return 0, str(error)
    return zlib.crc32(image.numpy().tobytes()) << 31, ""  # spread over 63 bits, like the other ids


def quick_ids(images: Images) -> np.ndarray:
    """Ids that need no image to be decoded: a file's name and size, or a row's digest. The ranks share the work."""
    ids = []
    for index in common.progress(range(RANK, len(images), WORLD), f"sizing {len(images):,} images"):
        key = images.keys[index]
        size = os.path.getsize(images.source / key) if isinstance(key, str | Path) else 0
        is_row = isinstance(images.source, np.ndarray) and not images.args.old_rules
        ids.append(images.digest(index) if is_row else (size << 31) + common.hash32(os.path.basename(str(key))))
    return common.gather(torch.tensor(ids, dtype=torch.long), len(images)).numpy()


def warn_of_copies(train: Images, images: Images, split: str) -> None:
    for index in np.flatnonzero(np.isin(images.ids, train.ids))[:9]:
        twin = int(np.argmax(train.ids == images.ids[index]))
        if torch.equal(images.sample(index)[0], train.sample(twin)[0]):  # ids can be alike by chance
            example = f"such as {images.keys[index]} and {train.keys[twin]}"
            return common.remark(f"warning: {split} and train have identical images, {example}, so it scores too well")


def open_data(found: Splits, args: Namespace, photo_size: int = PHOTO_SIZE) -> Splits:
    """Hold out val if there is none, set args.channels and args.image_size, and say what was found."""
    splits = complete_splits(found, args)
    first, *others = splits
    choose_shape(splits[first], args, photo_size)
    sizes = ", ".join(f"{len(splits[split]):,} {split}" for split in splits)
    common.say(f"data: {sizes}, as {' x '.join(map(str, image_shape(args)))}")
    say_labels(splits[first])
    prepare(splits, args)
    for split in others:
        warn_of_copies(splits[first], splits[split], split)
    return splits


def say_labels(images: Images) -> None:
    counts = Counter(map(str, images.labels))
    if counts.keys() - {""}:
        some = ", ".join(f"{label} ({counts[label]:,})" for label in sorted(counts)[:10])
        common.say(f"  classes or sub-folders ({len(counts):,}): {some}{', ...' if len(counts) > 10 else ''}")


def open_inputs(path: Path, args: Namespace, least_side: int = 0) -> Images:
    """An image, a folder or an array file to use a model on. An array file's splits come one after the other."""
    if args.channels not in (1, 3):
        raise UserError(f"the model takes {args.channels} channels, which no image has: use load_model in Python")
    if not path.exists():
        raise UserError(f"{path} does not exist: give an image, a folder, or a .npz or .npy file")
    if path.is_dir():
        images = list_images(path, args)
    elif path.suffix.lower() in (".npz", ".npy"):
        splits = array_splits(path, args)
        parts = [split.source for split in splits.values()]
        if len({part.shape[1:] for part in parts}) > 1:
            raise UserError(f"the splits of {path} differ in size: give a file with one of them")
        images = from_array(parts[0], None, args)  # one alone may stay memory-mapped
        if len(parts) > 1:  # labelled with their splits, as a folder's images are
            images = from_array(np.concatenate(parts), np.repeat(list(splits), list(map(len, parts))), args)
    else:
        images = Images(path.parent, np.array([path.name], object), np.array([""]), args)
    check_depth(images)
    _, height, width = image_shape(args)
    sample = images.pictures(images.spaced(20), 2 * max(height, width))
    if not least_side and any(picture.size != (width, height) for picture in sample):
        common.remark(f"images are scaled to the model's {height} x {width} pixels")
    return replace(images, least_side=least_side)


def preprocess(args: Namespace, device: str | torch.device, image: Any) -> Tensor:
    """A file or a Pillow image as a (1, C, H, W) input, to the letter as open_inputs gives it."""
    if getattr(image, "tile", None):  # opened but not yet decoded, which for a large JPEG goes by the model's size
        image = image.filename or image
    images = Images(Path(), np.fromiter([image], object), np.array([""]), args)
    check_depth(images)
    return images[0][0][None].to(device) / 255


def scored_split(data: Splits) -> str:
    """The one that --eval scores."""
    return next(split for split in ("test", "val", "train", "all") if split in data)


def fingerprint(data: Splits, *others: Splits) -> tuple[int, dict[str, Tensor]]:
    """A checksum of all these images and labels, and the ids of `data`. Each rank reads a few, in case disks differ."""
    numbers = []
    for images in itertools.chain(*map(dict.values, [data, *others])):
        sample, _ = next(read_batches(images.__getitem__, [seeded(images.spaced(10))], 0))
        numbers.append((zlib.crc32(images.ids), zlib.crc32(sample.tobytes()), images.labels.tolist()))
    return common.hash32(numbers), {split: torch.from_numpy(images.ids) for split, images in data.items()}


@dataclass
class Seeded(Dataset):
    """Reads each sample under a seed of its own, so that its random draws are the same in any worker or rank."""

    read: Callable[[int], tuple]
    draws: bool = False  # seeding takes longer than reading a small image, so it waits until a draw is seen

    def __getitems__(self, jobs: list[tuple]) -> list[tuple]:
        if not self.draws:
            before = common.generator_states()
            samples = [self.read(index) for index, _ in jobs]
            self.draws = common.generator_states() != before
        if self.draws:
            samples = []
            for index, keys in jobs:
                common.seed_step(*keys)
                samples.append(self.read(index))
        return samples


def seeded(indices: Tensor, *keys: object) -> list[tuple]:
    """A batch's jobs: each index, with the keys of its seed."""
    return [(index, (*keys, index)) for index in indices.tolist()]


def collate(samples: list[tuple]) -> tuple:
    images, labels = map(np.stack, zip(*samples, strict=True))
    return common.hand_over(images), labels


def read_batches(read: Callable, jobs: Iterable[list], workers: int) -> Iterator:
    if isinstance(jobs, list):  # as those of an evaluation are; training's come one by one
        workers = min(workers, len(jobs[1:]))  # starting one takes longer than a batch
    loader = DataLoader(
        Seeded(read),
        batch_sampler=jobs,
        num_workers=workers,
        collate_fn=collate,
        multiprocessing_context=common.WorkerContext() if workers else None,
    )
    return common.supervise(loader)


def read_all(read: Callable, count: int, args: Namespace) -> list[np.ndarray]:
    """The two columns of read(index) for every index."""
    jobs = list(map(seeded, torch.arange(count).split(64)))
    batches = common.progress(read_batches(read, jobs, args.workers), f"reading {count:,} images", len(jobs))
    return list(map(np.concatenate, zip(*batches, strict=True)))


def load(dataset: Any, jobs: Iterable[list]) -> Iterator[tuple[Tensor, Tensor]]:
    """The images and the labels of each batch of jobs, on this rank's device. Bytes become floats from 0 to 1."""
    device = common.current_device()
    workers = dataset.args.workers
    if dataset.small and (device.type == "cpu" or isinstance(jobs, list)):
        workers = 0  # the images are decoded already, and only a GPU's training would wait for the rest
    for stacked, labels in read_batches(dataset.__getitem__, jobs, workers):
        pixels = torch.as_tensor(stacked)
        if device.type == "cuda":  # not by the loader's thread, which would wait for ever on a worker that was killed
            pixels = pixels.pin_memory()
        pixels = pixels.to(device, non_blocking=True).movedim(-3, -1)
        images = pixels.to(torch.float32, memory_format=torch.contiguous_format).movedim(-1, -3)  # channels last
        if pixels.dtype == torch.uint8:
            images /= 255
        yield images, torch.from_numpy(labels).to(device, non_blocking=True)


def take(dataset: Any, indices: Tensor) -> Tensor:
    """The images of one batch. Like any loading it may use the generators, so seed them afterwards."""
    images, _ = next(load(dataset, [seeded(indices)]))
    return images


def training_batches(dataset: Any, steps: range, args: Namespace) -> Iterator:
    """This rank's images and labels at each of these steps."""

    def jobs(step: int) -> list:
        return seeded(common.batch_indices(len(dataset), args.batch_size, args.seed, step), args.seed, step)

    return load(dataset, map(jobs, steps))


def one_pass(dataset: Any, indices: Any = None) -> Iterator:
    """The indices, images and labels of this rank's batches: the ranks take them in turn, and nothing is padded."""
    indices = torch.arange(len(dataset)) if indices is None else indices
    batches = list(filter(len, indices.split(dataset.batch_size)))[RANK::WORLD]
    loaded = load(dataset, list(map(seeded, batches)))
    for batch, (images, labels) in zip(common.progress(batches, f"{len(indices):,} images"), loaded, strict=True):
        yield batch, images, labels


def map_batches(function: Callable, dataset: Any, indices: Any = None) -> Iterator:
    """The tensors that function(images, labels) makes of each batch, in order and on every rank's CPU."""
    count = len(dataset if indices is None else indices)
    own = (list(map(Tensor.cpu, function(*batch))) for _, *batch in one_pass(dataset, indices))
    return common.in_turn(own, math.ceil(count / dataset.batch_size), f"{count:,} images")


def collect(*arguments: Any) -> list[Tensor]:
    """map_batches, with the batches joined."""
    return list(map(torch.cat, zip(*map_batches(*arguments), strict=True)))


if __name__ == "__main__":
    main()
