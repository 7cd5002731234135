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

import codecs
import contextlib
import csv
import gzip
import hashlib
import io
import math
import os
import pickle
import re
import struct
import unicodedata
import zipfile
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, ArgumentTypeError, Namespace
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
from torchvision.transforms.functional import to_pil_image, to_tensor

import common
from common import RANK, WORLD, UserError

RECIPES = {"muon": (0.015, 0.1), "adamw": (1e-3, 0.05), "sgd": (0.1, 5e-4)}  # the backbone's --lr and --weight-decay
STEPS = 1200  # the default length, but at least one epoch and at most EPOCHS
EPOCHS = 60
PHOTO_SIZE = 56  # the small model's default --image-size for anything over 64 pixels; the others have 112

# ---- Flags and settings ----


def parse_args(argv: list[str] | None = None) -> Namespace:
    summary = __doc__.split("\n\n")[0]
    parser = ArgumentParser(description=summary, formatter_class=ArgumentDefaultsHelpFormatter, allow_abbrev=False)
    parser.fromfile_prefix_chars = "@"
    parser.convert_arg_line_to_args = common.split_flags  # type: ignore[method-assign, assignment]
    count = number(int, 1)
    whole = number(int, 0)
    size = number(int, 1, 2**16)
    few = number(int, 0, 256)
    amount = number(float, 0, 1e9)
    share = number(float, 0, 1)

    add = parser.add_argument_group("the experiment (names the run folder; cannot change within a run)").add_argument
    add("--data", type=data_source, default="glyphs", help="a folder, a list, a .rec, a .npz, glyphs or a named set")
    add("--val-fraction", type=share, help="share of people held out if there is no val; None: 0.1, or 0 with --pairs")
    add("--image-size", type=size, help=f"None: {PHOTO_SIZE} for the small model, else 112; small data keeps its own")
    add("--centre-crop", action="store_true", help="cut an image of another shape to fit, rather than stretch it")
    add("--pixel-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="of image files with over 8 bits")
    add("--batch-size", type=size, default=64, help="samples per update over all processes")
    add("--lr", type=amount, help=f"the backbone's peak rate; None: by optimiser, as (rate, decay) in {RECIPES}")
    add("--weight-decay", type=amount, help="of the backbone's matrices; None: see --lr")
    add("--clip", type=amount, default=5.0, help="largest gradient norm of the backbone; 0 for no clipping")
    add("--seed", type=whole, default=0, help="of the weights, the order of the data and every random draw")
    add("--init", metavar="FILE", help="start a new run from this backbone, with a new head")
    add("--model", choices=MODELS, default="small", help="the backbone")
    add("--width", type=size, help="channels of the first stage; None: 24 for the small model, else 64")
    add("--embedding", type=size, help="its dimensions; None: 128 for the small model, else 512")
    add("--optimizer", choices=RECIPES, default="muon", help="of the backbone; the head always has SGD")
    add("--milestones", type=count, nargs="+", help="steps after which the rates fall to a tenth; None: a cosine")
    add("--warmup", type=whole, metavar="STEPS", help="over which the rates rise; None: a twentieth of the run")
    add("--jitter", type=number(float, 0, 4), default=0.4, help="strength of the augmentation; 0: flips alone")
    add("--head", choices=HEADS, default="sphereface", help="the loss")
    add("--scale", type=number(float, 0.1, 256), help="of the cosines; None: the head's published one")
    add("--margin", type=number(float, 0, 10), help="None: the head's published one")
    add("--adjust", type=amount, default=0.0, help="add this times the log of a person's frequency to their logit")
    add("--head-lr", type=amount, default=1.0, help="the head's peak learning rate")
    add("--head-weight-decay", type=amount, default=5e-4, help="of the centres")
    add("--head-clip", type=amount, default=0.0, help="largest gradient norm of the head; 0 for no clipping")
    add("--partial-fc", type=share, default=0.0, metavar="RATE", help="shard the head, and sample this share; 0: don't")
    experiment = vars(parser.parse_args([]))  # so a new flag that changes the result belongs above this line

    add = parser.add_argument_group("how it runs").add_argument
    add("--pairs", type=Path, nargs="+", metavar="FILE", help="lists or .bin files to validate on; None: val")
    add("--steps", type=count, help=f"length in updates; None: --epochs, or {STEPS} within 1 to {EPOCHS} epochs")
    add("--epochs", type=count, help="length in passes over the data")
    add("--out", metavar="DIR", help="the run folder; None: runs/<script>-<the experiment's non-default settings>")
    add("--fresh", action="store_true", help="move the run that is in the folder aside, and start anew")
    add("--check-data", action="store_true", help="first read all of data that streams, and name every bad image")
    add("--data-dir", type=Path, default="data", metavar="DIR", help="where named sets lie")
    add("--download", action="store_true", help="fetch a named set that is missing")
    add("--precision", choices=["auto", *common.DTYPES], default="auto", help="auto: bf16 where native, else fp32")
    add("--accumulate", type=count, default=1, help="micro-batches that each process splits its samples into")
    add("--compile", action="store_true", help="use torch.compile")
    add("--workers", type=few, default=common.WORKERS, help="decoding processes of each rank, for large data")
    add("--log-every", type=whole, default=100, help="steps between train rows; 0: only at the end")
    add("--eval-every", type=whole, default=500, help="steps between evaluations; 0: only at the end")
    add("--save-every", type=whole, default=500, help="steps between saves, besides those at evaluations and stops")
    add("--keep-every", type=whole, default=0, help="steps between numbered checkpoints; 0: none")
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


def number(kind: type, least: float, most: float = 1e18) -> Any:
    """An argparse type for numbers in a range."""

    def in_range(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if least <= kind(text) <= most:
                return kind(text)
        raise ArgumentTypeError(f"must be {kind.__name__}, at least {least} and at most {most:g}")

    return in_range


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
    defaults = {
        "lr": lr,
        "weight_decay": weight_decay,
        "scale": recipe.scale,
        "margin": recipe.margin,
        "width": 24 if small else 64,
        "embedding": 128 if small else 512,
        "val_fraction": 0.0 if args.pairs else 0.1,
    }
    for name, value in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, value)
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


def open_experiment(args: Namespace, device: torch.device) -> tuple["Images", dict[str, dict[str, "Pairs"]]]:
    """The training images and the sets of pairs. Chooses the remaining settings: `args` does not change after this."""
    complete_settings(args)
    splits = find_people(args)
    known = getattr(args, "classes", None)  # a resumed run has its people
    args.classes = class_names({"train": splits["train"]})  # everyone, until some are held out
    class_numbers(splits["train"], args)  # which refuses images without a person
    if "val" in splits and not args.old_rules and not make_pairs(strangers(splits["val"], args.classes), "val/"):
        del splits["val"]
    if "val" not in splits and args.val_fraction:
        splits |= hold_out_people(splits["train"], args)
    images = splits["train"]
    args.classes = known or class_names({"train": images})
    least = max(2, WORLD) if args.partial_fc else 2
    if len(args.classes) < least:
        raise UserError(f"{args.data} has {len(args.classes)} people to train on: give at least {least}")

    args.steps = run_length(args, len(images))
    given_size = args.image_size
    choose_shape(images, args, 112)  # sets args.channels and args.image_size
    if args.model == "small" and not given_size and max(image_shape(args)) > 64:
        args.image_size = PHOTO_SIZE
    shape = " x ".join(map(str, image_shape(args)))
    common.say(f"{args.data}: {len(images):,} images of {len(args.classes):,} people, as {shape}")
    say_labels(images)
    prepare({"train": images}, args, device)
    return images, open_sets(splits, args, device)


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


def small_layers(width: int) -> Iterator[nn.Module]:
    inputs = 3
    for multiple, stride in [(1, 2), (2, 2), (4, 2), (4, 1), (8, 2)]:
        outputs = multiple * width
        yield normed_conv(inputs, outputs, stride)
        yield nn.SiLU()
        inputs = outputs


def sfnet_layers(width: int, depths: tuple[int, ...]) -> Iterator[nn.Module]:
    """SphereFace's network, in the form without BatchNorm that its published recipes use."""

    def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
        nn.init.xavier_normal_(layer.weight)
        return nn.Sequential(layer, nn.ReLU())

    inputs = 3
    for stage, depth in enumerate(depths):
        outputs = width * 2**stage
        yield conv(inputs, outputs, stride=2)
        for _ in range(depth):
            yield Shortcut(conv(outputs, outputs), conv(outputs, outputs))
        inputs = outputs


def iresnet_layers(width: int, depths: tuple[int, ...]) -> Iterator[nn.Module]:
    """ArcFace's network: each block starts and ends with BatchNorm, and nothing follows the sum."""
    yield normed_conv(3, width)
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

    def __init__(self, name: str, width: int, embedding: int, size: Iterable[int]) -> None:
        super().__init__()
        is_sfnet = name.startswith("sfnet")
        if name == "small":
            layers = small_layers(width)
        elif is_sfnet:
            layers = sfnet_layers(width, MODELS[name])
        else:
            layers = iresnet_layers(width, MODELS[name])
        self.layers = nn.Sequential(*layers).eval()  # or BatchNorm would learn from the blank image
        blank = torch.zeros(1, 3, *size).to(memory_format=torch.channels_last)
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
        images = (2 * images - 1).expand(-1, 3, -1, -1)  # grey becomes RGB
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


def with_margin(head: str, true: Tensor, others: Tensor, m: float, quality: Tensor) -> tuple[Tensor, Tensor]:
    """What a head makes of the (B, 1) cosines with the true person's centre and the (B, K) with everyone's."""
    recipe = HEADS[head]
    return recipe.true(true, m, quality), recipe.others(others, m)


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
        true, others = with_margin(args.head, plain.gather(1, columns), plain, args.margin, quality)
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
def embed_faces(model: Backbone, images: "Images", batches: Iterable[Tensor], args: Namespace) -> Tensor:
    """The unit embeddings of these batches, on the CPU."""
    embedder = FaceEmbedder(model).eval()
    device = next(model.parameters()).device
    rows = [torch.zeros(0, args.embedding)]  # for a rank that gets no image
    for pixels in load(images, batches, args.workers, device):
        rows.append(embedder(pixels / 255).cpu())
    return torch.cat(rows)


def evaluate(model: Backbone, sets: dict[str, Pairs], args: Namespace) -> tuple[dict[str, float], Tensor]:
    """The first set's metrics, and each set's under its name if there are several; and a picture of the scores."""
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)  # each rank has its own BatchNorm statistics, and rank 0's are the ones saved
    row: dict[str, float] = {}
    pictures = []
    for name, pairs in sets.items():
        images = pairs.images
        embeddings = embed_faces(model, images, own_batches(images), args)
        embeddings = common.gather(embeddings, len(images))  # a pair's two images may be on different ranks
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
    metrics, picture = evaluate(model, sets["val"], run.args)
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
    model = Backbone(args.model, args.width, args.embedding, image_shape(args)[1:])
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
    images, sets = open_experiment(args, device)  # `sets` has the pairs of val and of test
    labels = class_numbers(images, args)
    counts = labels.bincount(minlength=len(args.classes))  # of each person's images
    labels = labels.to(device)
    model = build_model(args, device)
    head, head_optimizer = build_head(counts, args, device)
    ddp_model = distribute(model, args, device)
    optimizer = build_backbone_optimizer(model, args)
    scaler = torch.GradScaler(device.type, enabled=args.precision == "fp16")
    autocast = common.autocast(args.precision, device)

    val_images = {name: pairs.images for name, pairs in sets.get("val", {}).items()}  # best.pt depends on them
    ids = identities(val_images | {"train": images})
    # By the fingerprint and the ids, a resume notices changed data, and trained images that have moved into val.
    run = common.RunFolder(args, fingerprint({"train": images}, val_images), best="auc", ids=ids)
    parts = {} if args.partial_fc else {"head_optimizer": head_optimizer}  # a sharded head saves its own momenta
    # These are what a checkpoint holds. If the folder has one, they and run.step are restored from it.
    run.resume(model=model, optimizer=optimizer, scaler=scaler, head=head, **parts)
    if args.init and run.step == 0:
        weights, _ = common.read_weights(args.init)
        fresh = common.take_weights(model, weights, args.init)
        if any(name.startswith("layers.") for name in fresh):
            raise UserError(f"--init {args.init} does not fit this backbone: give its own --model and --width")
    if run.due(args.eval_every) and not run.evaluated:  # the run was stopped in this evaluation
        validate(model, sets, run)

    steps = range(run.step + 1, args.steps + 1)
    batches = load(images, batch_order(images, steps, args), args.workers, device)
    for step in steps:
        run.begin_step(step)  # SIGTERM and Ctrl-C now wait for the end of the step
        common.seed_step(args.seed, step)
        # On a bad image, next_batch saves the step before and ends the run.
        inputs = jitter_faces(run.next_batch(batches) / 255, args.batch_size, args.jitter)
        indices = common.batch_indices(len(images), args.batch_size, args.seed, step)  # of those images
        targets = labels[indices.to(device, non_blocking=True)]
        if step == 1:
            run.picture("inputs", torchvision.utils.make_grid(inputs[:64]))

        common.seed_step(args.seed, step, RANK)  # dropout must differ between ranks
        model.train()
        optimizer.zero_grad()
        head_optimizer.zero_grad()
        for part, (micro_batch, sync_gradients) in enumerate(micro_batches(len(inputs), args.accumulate)):
            ddp_model.require_backward_grad_sync = sync_gradients  # False is what no_sync() sets
            with autocast:
                embeddings = ddp_model(inputs[micro_batch])  # (B, D)
            lengths = common.gather(embeddings.norm(dim=1), global_size(part, args))  # AdaFace needs all ranks'
            surrogate, loss = head(embeddings, targets[micro_batch], lengths)  # in float32, which margins need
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
        if keeping:
            run.save(f"step_{step:07d}.pt")
        if stopping or validating or keeping or run.due(args.save_every):
            run.save("last.pt")
        if stopping:
            common.exit_stopped(step)
        if validating:
            run.allow_stop()  # the step is saved, so a signal need not wait for the evaluation
            validate(model, sets, run)

    if "test" in sets:
        metrics, _ = evaluate(model, sets["test"], args)
        run.log_row("test", metrics)
    run.finish("--verify A B" if "val" in sets else "--embed IMAGES")  # saves last.pt as finished


# ---- Micro-batches (--accumulate) ----


def micro_batches(count: int, accumulate: int) -> Iterator[tuple[slice, bool]]:
    """Nearly equal parts of `count` samples, each with whether DDP exchanges gradients after it: once a step."""
    end = 0
    for part in range(accumulate):
        start = end
        end += len(range(part, count, accumulate))
        is_last = part == accumulate - 1
        yield slice(start, end), is_last and WORLD > 1  # a process alone has nobody to exchange with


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


def open_faces(path: Path, args: Namespace) -> "Images":
    """open_inputs, with a warning if the pictures cannot be crops like those that the model was trained on."""
    images = open_inputs(path, args)
    _, height, width = images.shape
    sample = images.pictures(images.spaced(100), 32, strict=False)
    stretches = (picture.width / picture.height * height / width for picture in sample)
    if RANK == 0 and not all(0.8 <= stretch <= 1.25 for stretch in stretches):
        shape = "square" if height == width else f"the shape of {height} x {width}"
        common.warn_once(f"some pictures are far from {shape}, and so no aligned faces: crop and align them first")
    return images


@torch.no_grad()
def embed_all(model: Backbone, images: "Images", args: Namespace) -> Tensor:
    """All their unit embeddings, on every rank's CPU. The ranks share the work."""
    embedder = FaceEmbedder(model).eval()
    device = next(model.parameters()).device
    rows = map_batches(lambda pixels: embedder(pixels / 255).cpu(), images, args.workers, device)
    return torch.cat(list(rows))


def embed_path(model: Backbone, path: Path, args: Namespace) -> tuple[Tensor, np.ndarray]:
    """The embeddings of an image, a folder or an array file, and the images' names."""
    images = open_faces(path, args)
    return embed_all(model, images, args), images.keys.astype(str)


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
    if people is None or "" in people or len(named_splits(set(people))) > 1:
        raise UserError(
            f"--gallery {args.gallery} must hold a sub-folder for each person, and no loose images or splits"
        )
    embeddings, files = embed_path(model, args.identify, args)
    references = embed_all(model, gallery, args)
    files_left = iter(files)
    for chunk in embeddings.split(256):  # all cosines at once might not fit in memory
        similarities, nearest = (chunk @ references.T).max(1)
        for similarity, row in zip(similarities.tolist(), nearest.tolist(), strict=True):
            known = similarity >= threshold
            common.print_row(file=next(files_left), name=people[row], similarity=similarity, known=known)


def write_arrays(file: Path, source: Path, use: str, **arrays: Any) -> None:
    """A .npz file, which may replace only an earlier one of the same `use`. Rank 0 writes it."""
    if RANK != 0:
        return
    if file.exists() and file.samefile(source):
        raise UserError(f"--to {file} is the input: give another name")
    mark = common.claim_outputs([file], use)
    with common.whole_file(file) as stream:
        np.savez(stream, **arrays)
        with zipfile.ZipFile(stream, "a") as archive:
            archive.comment = mark.encode()
    common.remark(f"wrote {file}: " + ", ".join(f"{name} {np.shape(arrays[name])}" for name in arrays))


# ---- People and their labels ----


def class_names(data: "Splits") -> list[str]:
    """The sorted labels of train, and of a val split that was cut from it."""
    source = data["train"].source
    labels = [images.labels for images in data.values() if images.source is source and images.labels is not None]
    return list(map(str, np.unique(np.concatenate(labels)))) if labels else []


def class_numbers(images: "Images", args: Namespace) -> Tensor:
    """Labels go by name, so a split that lacks a class does not shift the others."""
    if images.labels is None:
        raise UserError(f"{args.data} has images without labels: give train_labels and the like, one for each")
    if images.labels.dtype.kind == "f" and np.isnan(images.labels).any():
        raise UserError(f"{args.data} has labels that are NaN: remove those rows")
    names = list(map(str, images.labels))
    if "" in names:
        loose = f"{names.count('')} images, such as {images.keys[names.index('')]}, lie loose in {images.source}"
        remedy = "put each into a sub-folder that is named after its class"
        if "labels" in args:  # a flag that not every script has
            tables = [*Path(args.data).glob("*.[ct]sv"), *Path(str(images.source)).glob("*.txt")]
            remedy += f", or give --labels {tables[0] if tables else 'TABLE'}"
        raise UserError(f"{loose}: {remedy}")
    numbers = {name: number for number, name in enumerate(args.classes)}
    unknown = sorted(set(names) - set(numbers))
    if unknown:
        remedy = "remove them, or have them in train and start anew with --fresh"
        raise UserError(f"--data {args.data} has classes that the model lacks ({', '.join(unknown[:9])}): {remedy}")
    return torch.tensor([numbers[name] for name in names])


def read_lines(file: Path) -> list[str]:
    if not file.is_file():
        raise UserError(f"there is no file {file}: give a list")
    raw = file.read_bytes()
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if wide else "utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is no text in the encoding UTF-8 ({error}): save the list in that") from None


def is_title(fields: list[str], folder: Path) -> bool:
    """Whether a line has neither the name of an image nor the numbers of LFW's lines."""
    suffixes = re.findall(r"\.\w+", " ".join(fields).lower())
    has_image = EXTENSIONS.intersection(suffixes) or any(os.path.isfile(folder / field) for field in fields)
    numbers = sum(map(str.isdecimal, fields))
    return not has_image and numbers < min(2, len(fields))


def read_fields(file: Path) -> Iterator[tuple[str, list[str]]]:
    """The place and the fields of each line that has any. Tabs part them, or else semicolons, commas or spaces."""
    lines = read_lines(file)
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


def read_people(file: Path) -> "Images":
    """A list of `path identity` lines, whose paths start beside it."""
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
    keys, labels = np.array(sorted(rows), object).T
    sizes = np.array([os.path.getsize(file.parent / key) for key in keys])
    return Images(file.parent, keys, labels, common.hash32(keys.tolist()), marks=sizes)


def find_people(args: Namespace) -> "Splits":
    """Any file but an array is a pack or a list of people, and never reaches find_splits."""
    file = Path(args.data)
    if (file / "train.rec").exists() or (file / "train.idx").exists():
        images = read_pack(file / "train.rec")
    elif file.suffix in (".rec", ".idx") and file.is_file():
        images = read_pack(file.with_suffix(".rec"))
    elif file.suffix.lower() not in (".npz", ".npy") and file.is_file():
        images = share_listing({"train": read_people(file)} if RANK == 0 else {})["train"]
    else:
        return find_splits(args.data, args)
    images.pixel_range = args.pixel_range
    images.centre_crop = args.centre_crop
    return {"train": images}


def hold_out_people(images: "Images", args: Namespace) -> "Splits":
    """Split off whole people by a hash of their names, so that adding one moves no other; but at least two."""
    hashes = np.array([common.hash32(name) for name in args.classes])
    labels = class_numbers(images, args).numpy()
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
    labels = np.broadcast_to(np.array(images.labels, str), len(images))  # which may be None
    return images.subset(~np.isin(labels, list(trained)))


def trained_people(splits: "Splits", args: Namespace) -> set[str]:
    """Their labels, and the names of their folders: a list may number people whom the pairs know by name."""
    names = set(args.classes)
    images = splits.get("train")
    if images and images.keys.dtype == object:  # names of files, not rows of an array or places in a pack
        people_in = defaultdict(set)
        for key, label in zip(images.keys, np.asarray(images.labels), strict=True):
            folder = os.path.basename(os.path.dirname(key))
            people_in[folder].add(label)
        names |= {folder for folder, people in people_in.items() if len(people) == 1}  # a shared folder names nobody
    return names


# ---- Pairs to score ----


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


def read_pairs(file: Path, data: Path) -> Pairs:
    """LFW's `name i j` and `name i name j` lines, `label path path`, `path path label`, or `path label` twice.

    A header of two numbers sets the folds.
    """
    if file.suffix.lower() == ".bin":
        return read_packed_pairs(file)
    roots = [file.parent]
    roots += [sub for sub in sorted(data.glob("*")) if sub.name.lower() in SPLIT_NAMES["val"]]
    header: list[int] = []
    same: list[bool] = []
    rows = []
    numbers: dict[Path, int] = {}  # of the images, so that each is embedded once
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
    sizes = np.array([path.stat().st_size for path in numbers])
    images = Images(file.parent, np.array(list(numbers), object), np.array(people, object), marks=sizes)
    places = torch.arange(len(same))
    has_folds = len(header) == 2 and header[0] > 1
    folds = places // (2 * header[1]) if has_folds else places % 10  # interleaved, as a list may be sorted by label
    return Pairs(images, torch.tensor(rows).view(-1, 2), torch.tensor(same), folds)


def make_pairs(images: "Images", split: str) -> Pairs | None:
    """Each image with the next four of its person, up to 20,000 pairs, and as many pairs of different people."""
    count = len(images)
    labels = np.zeros(count) if images.labels is None else images.labels
    _, people, sizes = np.unique(labels, return_inverse=True, return_counts=True)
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
    used, rows = np.unique(order[pairs].ravel(), return_inverse=True)
    places = torch.arange(len(pairs))
    return Pairs(images.subset(used), torch.from_numpy(rows).view(-1, 2), places < len(first), places % 10)


def open_sets(splits: "Splits", args: Namespace, device: torch.device) -> dict[str, dict[str, Pairs]]:
    """The named sets of pairs of val and of test, where there are any. The lists of --pairs take the place of val."""
    sets = {}
    if args.pairs:
        files = list(map(Path, args.pairs))
        names = [file.stem for file in files]
        if len(set(names)) < len(names):
            names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
        sets["val"] = {name: read_pairs(file, Path(args.data)) for name, file in zip(names, files, strict=True)}
    for split in ("val", "test"):
        if split in splits and split not in sets:
            images = splits[split] if args.old_rules else strangers(splits[split], args.classes)
            pairs = make_pairs(images, split)
            if pairs:
                sets[split] = {split: pairs}

    trained = trained_people(splits, args)
    for named in sets.values():
        for name, pairs in named.items():
            pairs.images.pixel_range = args.pixel_range
            pairs.images.centre_crop = args.centre_crop
            check_depth(pairs.images)
            listed = replace(pairs.images)  # keeps sizes as its marks, as train does if it streams
            prepare({name: pairs.images}, args, device)
            if "train" in splits:
                warn_of_copies(splits["train"], listed if splits["train"].held is None else pairs.images, name)
            common.say(f"{name}: {len(pairs.same):,} pairs of {len(pairs.images):,} images")
            seen = trained.intersection(class_names({"train": pairs.images}))
            if seen:
                people = f"{len(seen)} people of {name}, such as {min(seen)},"
                if args.pairs and named is sets["val"] and not (args.eval or args.old_rules):
                    raise UserError(f"{people} are also trained on: take them out of --data, or give other --pairs")
                common.remark(f"warning: {people} are also trained on, so its figures are too good")
    return sets


def splits_to_score(args: Namespace, saved: dict[str, Any]) -> "Splits":
    """The splits for --eval: none if other --pairs were given. People who were not trained on stand in for val."""
    if args.pairs != saved["pairs"]:
        return {}
    if os.path.abspath(args.data) != os.path.abspath(saved["data"]):
        args.pairs = None  # the run's lists belong to its own data
    splits = find_people(args)
    if "train" not in splits:
        return splits
    unseen = strangers(splits.pop("train"), args.classes)
    if "val" not in splits or not (args.old_rules or make_pairs(strangers(splits["val"], args.classes), "val/")):
        splits["val"] = unseen
    return splits


# ---- insightface's packs ----

MAGIC = 0xCED7230A  # starts each record of a .rec file, and each part of one


class PackedFile(io.BytesIO):
    """An encoded image, which messages name by its place."""

    def __init__(self, content: bytes, place: str) -> None:
        super().__init__(content)
        self.place = place

    def __repr__(self) -> str:
        return self.place


def damaged_pack(stream: BinaryIO, offset: int) -> UserError:
    return UserError(f"{stream.name} or its .idx is truncated or damaged, as byte {offset} shows: fetch both again")


def read_record(stream: BinaryIO, offset: int) -> tuple[tuple[float, ...], bytes]:
    """A record's one or more labels, and its image."""
    stream.seek(offset)
    parts: list[bytes] = []
    flag = 1
    while flag in (1, 2):  # the writer cut it wherever it held MAGIC; 3 is the last part, and 0 a whole record
        magic, size = struct.unpack("<II", stream.read(8).ljust(8))
        flag, size = divmod(size, 2**29)
        parts.append(stream.read(size) if magic == MAGIC else b"")
        if magic != MAGIC or len(parts[-1]) < size:
            raise damaged_pack(stream, offset)
        stream.read(-size % 4)
    payload = struct.pack("<I", MAGIC).join(parts)  # a count, a label, 16 bytes of ids, `count` labels, the image
    count = int.from_bytes(payload[:4], "little")
    image_start = 24 + 4 * count
    if len(payload) < image_start:
        raise damaged_pack(stream, offset)
    labels = struct.unpack_from(f"<{count}f", payload, 24) if count else struct.unpack_from("<f", payload, 4)
    return labels, payload[image_start:]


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


def read_pack(file: Path) -> "Images":
    """The images of a RecordIO file, by their keys. They stay on the disk."""
    common.say(f"listing the records of {file}")
    keys, offsets, people = common.from_first_rank(list_records(file) if RANK == 0 else None, patient=True)

    def read(key: int) -> bytes:
        row = keys.searchsorted(key)
        with open(file, "rb") as stream:
            labels, image = read_record(stream, offsets[row])
        if labels[0] != people[row]:
            raise UserError(f"record {key} of {file} is in another person's range: remove its line from the .idx")
        return image

    checksum = common.hash32(zlib.crc32(offsets), file.stat().st_size)
    return packed_images(read, file, keys, people, checksum)


def packed_images(read: Callable[[int], bytes], file: Path, *fields: Any) -> "Images":
    """Images(file, *fields), where `read` gives the encoded image of a key."""

    class PackedImages(Images):  # defined here, since Images comes further down
        def picture(self, index: int, least_side: int) -> Image.Image:
            key = self.keys[index]
            packed: Any = PackedFile(read(key), f"image {key} of {file}")
            return read_image(packed, least_side, self.pixel_range)

    return PackedImages(file, *fields)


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


def read_packed_pairs(file: Path) -> Pairs:
    """lfw.bin and its siblings: a pickle of 2P encoded images, and P truths of whether two in a row show one person."""
    try:
        raw = file.read_bytes()
        encoded, same = PlainUnpickler(io.BytesIO(raw), encoding="bytes").load()  # Python 2's str is bytes
        contents = [memoryview(image).tobytes() for image in encoded]
        if len(contents) != 2 * len(same) or set(same) != {False, True}:
            raise ValueError("it needs two images for each pair, and pairs both of one person and of two")
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"cannot read {file} as lists of bytes and of booleans ({error}): give such a file") from None
    first_place: dict[bytes, int] = {}  # so that each image is embedded once
    places = [first_place.setdefault(content, place) for place, content in enumerate(contents)]
    keys, rows = np.unique(places, return_inverse=True)
    images = packed_images(contents.__getitem__, file, keys, None, zlib.crc32(raw))
    images.marks = np.full(len(keys), -2)  # no file's size, or these would pass for a pack's records of the same keys
    is_same = torch.tensor(list(same)).bool()
    return Pairs(images, torch.from_numpy(rows).view(-1, 2), is_same, torch.arange(len(same)) % 10)


# ---- Entry points ----


def load_model(checkpoint: str | Path, device: str | torch.device = "cpu") -> FaceEmbedder:
    """The trained model, in eval mode, which takes (B, C, H, W) pixels from 0 to 1 to the embeddings of --embed."""
    args = parse_args([f"--checkpoint={checkpoint}"])
    with torch.random.fork_rng([]):  # building it seeds torch
        model = build_model(args, torch.device(device))
    model.load_state_dict(common.load_checkpoint(checkpoint)["model"])
    return FaceEmbedder(model).eval()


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
            sets = open_sets(splits, args, device)
            if not sets:
                raise UserError(f"{args.data} has nothing to score: give --pairs, or people who were not trained on")
            split = "test" if "test" in sets else "val"
            metrics, _ = evaluate(model, sets[split], args)
            common.print_row(step=checkpoint["step"], split=split, **metrics)
        elif args.verify:
            verify(model, checkpoint, args)
        elif args.identify:
            identify(model, checkpoint, args)
        else:
            embeddings, files = embed_path(model, args.embed, args)
            write_arrays(Path(args.to), args.embed, args.use, embeddings=embeddings.numpy(), files=files)


# ---- Appendix: opening data ----
# The experiment ends here, and you can stop reading. What follows is the same in every script. It offers:
#   open_data     the splits of --data, as a dict of Images with train, and val and test where there are any
#   open_inputs   the Images that a trained model is used on
#   batch_order   this rank's indices at each training step; own_batches gives them for one pass
#   load          the (B, C, H, W) uint8 pixels of such indices, on the device
#   map_batches   a function's results on all of some Images, with the work shared among the ranks

NAMED_SETS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}
SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
SPLIT_LIKE = r"(train|val|test)(ing|id|idation)?[ _-]?(set|data|dataset|images|imgs)?[ _-]?\d*$"  # as Test_set is
NOT_STILLS = {"BUFR", "EPS", "FLI", "GRIB", "HDF5", "IPTC", "MPEG", "PALM", "PDF", "WMF"}
EXTENSIONS = {extension for extension, kind in Image.registered_extensions().items() if kind not in NOT_STILLS}
IMAGE_FLAGS = "image_size centre_crop pixel_range"  # those that open_inputs reads
DATA_FLAGS = f"{IMAGE_FLAGS} data data_dir download val_fraction check_data"  # and open_data
HELD_BYTES = 2**28  # data up to this size is decoded once and held on the device; larger data streams


@dataclass
class Images(Dataset):
    """One split: the files `keys` of a folder, or the rows `keys` of an array. Indexing gives (B, C, H, W) uint8."""

    source: Path | np.ndarray
    keys: np.ndarray
    labels: np.ndarray | None = None  # class names or numbers
    checksum: int = 0
    shape: tuple[int, ...] = ()
    held: Tensor | None = None
    marks: np.ndarray | None = None  # alike for copies of an image: its file's size, or a checksum once it is held
    pixel_range: list[float] | None = None
    centre_crop: bool = False
    groups: np.ndarray | None = None  # alike for images that belong on one side of a split, such as a patient's

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, indices: Tensor) -> Tensor:
        channels, height, width = self.shape
        pixels = np.empty((len(indices), height, width, channels), np.uint8)
        if isinstance(self.source, np.ndarray) and self.source.shape[1:] == pixels.shape[1:]:
            return torch.from_numpy(self.source[self.keys[indices.numpy()]]).movedim(3, 1)
        for row, picture in enumerate(self.pictures(indices, 2 * max(height, width))):
            picture = ImageOps.fit(picture, (width, height)) if self.centre_crop else picture.resize((width, height))
            pixels[row] = np.atleast_3d(np.asarray(picture.convert("L" if channels == 1 else "RGB")))
        return torch.from_numpy(pixels).movedim(3, 1)

    def picture(self, index: int, least_side: int) -> Image.Image:
        """An image of any size. Another kind of source, such as a Dataset, needs to override only this."""
        key = self.keys[index]
        if isinstance(self.source, Path):
            return read_image(self.source / key, least_side, self.pixel_range)
        return to_pil_image(self.source[key]).convert("RGB")

    def pictures(self, indices: Tensor, least_side: int, strict: bool = True) -> Iterator[Image.Image]:
        """Those that can be read. If `strict`, one error then names all the others."""
        problems = []
        for index in indices.tolist():
            try:
                yield self.picture(index, least_side)
            except UserError as error:
                problems.append(str(error))
        if problems and strict:
            raise UserError("\n".join(problems))

    def subset(self, mask: np.ndarray) -> "Images":
        columns = {name: getattr(self, name) for name in ("keys", "labels", "marks", "groups")}
        return replace(self, **{name: column[mask] for name, column in columns.items() if column is not None})

    def digest(self, index: int, most: int) -> int:
        """Alike for copies: a hash of an image's size, and of up to `most` bytes from its middle."""
        key = self.keys[index]
        if isinstance(self.source, Path):
            size = (self.source / key).stat().st_size
            middle = np.fromfile(self.source / key, np.uint8, min(most, size), offset=max(size - most, 0) // 2)
        else:
            size = self.source[key].size
            middle = self.source[key].ravel()[max(size - most, 0) // 2 :][:most]
        hashed = hashlib.blake2b(middle.data, digest_size=7)  # a CRC is alike for small PNGs, which hold their own
        return int(hashed.hexdigest(), 16) + size

    def spaced(self, most: int) -> Tensor:
        """The indices of up to `most` evenly spaced images."""
        return torch.arange(0, len(self), math.ceil(len(self) / most))

    def in_order(self) -> tuple[Tensor, ...]:
        """The indices of all the images, in batches."""
        return torch.arange(len(self)).split(self.batch_size)

    @property
    def names(self) -> list[str]:
        return list(map(str, self.keys))

    @property
    def batch_size(self) -> int:
        """For passes without gradients."""
        return max(1, min(256, 2**21 // math.prod(self.shape[1:])))


Splits = dict[str, Images]


def check_tiff(file: Path) -> None:
    """A TIFF can hold more than a picture. Smaller further pages are thumbnails."""
    with Image.open(file) as opened:
        if opened.mode == "RGBA" and np.mean(np.asarray(opened)[..., 3] % 255 > 0) > 0.5:
            raise ValueError("its fourth band is not like an alpha, and may be infrared; save three bands")
        first, *others = (math.prod(page.size) for page in ImageSequence.Iterator(opened))
        if max(others, default=0) >= first:
            raise ValueError(f"it has {1 + len(others)} pages; save each as a file")


def read_image(file: Path, least_side: int, pixel_range: list[float] | None = None) -> Image.Image:
    """The RGB pixels that a viewer shows. A large JPEG is decoded at a fraction of its size, down to `least_side`."""
    Image.MAX_IMAGE_PIXELS = None  # checked below, where the message can name the file
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors leave long histories there
    try:
        with Image.open(file) as opened:
            if math.prod(opened.size) > 100_000_000:
                raise ValueError(f"{opened.width} x {opened.height} is over 100 megapixels")
            if opened.format == "TIFF":
                check_tiff(file)
            deep_colour = re.search(r"RGB.?;16", str(opened.tile))
            if deep_colour and pixel_range:
                raise ValueError("Pillow gives only the top 8 of its 16 bits a colour, whatever --pixel-range says")
            opened.draft(None, (least_side, least_side))
            opened.load()
            with contextlib.suppress(Exception):  # the pixels are sound, whatever the metadata is
                ImageOps.exif_transpose(opened, in_place=True)
            image = opened.copy()
        deep = image.mode[0] in "IF"
        if deep:  # Pillow's own conversion clips at 255
            low, high = pixel_range or (0, 1 if image.mode == "F" else 65535)
            levels = ((np.asarray(image, float) - low) * 255 / (high - low)).round()
            if np.isnan(levels).any():
                raise ValueError("some of its values are NaN")
            if not pixel_range and (levels.min() < 0 or levels.max() > 255):
                raise UserError(f"{file.parent} has images outside the range {low} to {high}: give --pixel-range")
            image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = image.convert("RGBA")
            shades = np.asarray(image.convert("L"))[np.asarray(image)[..., 3] > 0]  # of what is not transparent
            paper = "black" if shades.size and shades.mean() > 240 else "white"  # on which a white icon would vanish
            image = Image.alpha_composite(Image.new("RGBA", image.size, paper), image)
        image.info["deep"] = deep or deep_colour is not None
        return image.convert("RGB")
    except UserError:
        raise
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"cannot read {file} ({error}): move it away or replace it") from None


def check_depth(images: Images) -> None:
    """Refuse images that fill so little of their type's range, as 12 bits do of 16, that few levels are left."""
    if images.pixel_range and not images.pixel_range[0] < images.pixel_range[1]:
        raise UserError("--pixel-range takes the value of black and then a larger one of white")
    sample = list(images.pictures(images.spaced(20), 32, strict=False))
    deep = [picture for picture in sample if picture.info.get("deep")]
    if deep and not images.pixel_range and np.ptp([picture.getextrema() for picture in deep]) < 100:
        problem = f"the images in {images.source} have over 8 bits, but use a small part of their range"
        raise UserError(f"{problem}: give their black and white, such as --pixel-range 0 4095")
    if sample and np.max([picture.getextrema() for picture in sample]) == 1:
        raise UserError("the images have only the values 0 and 1, of which both are black: multiply them by 255")


def list_images(folder: Path) -> Images:
    """Every image under a folder, in sorted order. Its label is its top sub-folder, or "" if it lies loose."""
    sizes = {}
    skipped = Counter[str]()

    def visit(directory: Any, prefix: str, above: set) -> None:
        real = os.path.realpath(directory)
        if real in above:  # a link to a parent would never end
            return
        for entry in os.scandir(directory):
            name = entry.name
            extension = os.path.splitext(name)[1].lower()
            if name.startswith(".") or name == "__MACOSX":
                skipped["hidden"] += 1
            elif entry.is_dir():
                visit(entry, f"{prefix}{name}/", above | {real})
            elif entry.is_symlink() and not os.path.exists(entry):
                skipped[f"dangling link {prefix}{name}"] += 1
            elif extension in EXTENSIONS:
                sizes[prefix + name] = entry.stat().st_size
                if len(sizes) % 100_000 == 0:
                    common.remark(f"{folder}: {len(sizes):,} images so far")
            else:
                skipped[extension or "without extension"] += 1

    visit(folder, "", set())
    if skipped:
        common.remark(f"{folder}: passed over " + ", ".join(f"{skipped[kind]} {kind}" for kind in sorted(skipped)))
    if not sizes:
        raise UserError(f"no images in {folder}: it needs files such as .jpg, .png or .tif")
    names = sorted(sizes)
    top = names[0].split("/")[0]
    is_wrapper = top.lower() in ("images", folder.name.lower()) or re.match(SPLIT_LIKE, top.lower())
    start = len(top) + 1 if is_wrapper and names[-1].startswith(f"{top}/") else 0  # all lie in it, so it is no class
    labels = [name[start:].split("/")[0] if "/" in name[start:] else "" for name in names]
    checksum = common.hash32(sorted(sizes.items()))
    marks = np.array([sizes[name] for name in names])
    return Images(folder, np.array(names, object), np.array(labels, object), checksum, marks=marks)


def named_splits(names: Iterable[str]) -> dict[str, str]:
    """Of the names of folders side by side, those that are splits, by split. Of several, the shortest is taken."""
    found = {}
    for name in sorted(sorted(names), key=len, reverse=True):
        match = re.search(f"(?<![a-z]){SPLIT_LIKE}", name.lower())
        if match:
            found[match[1]] = name
    if len(found) > 1:
        return {split: found[split] for split in SPLIT_NAMES if split in found}
    return {split: name for split, name in found.items() if re.match(SPLIT_LIKE, name.lower())}  # not bullet_train


def list_splits(folder: Path, old_rules: bool) -> Splits:
    for entry in folder.iterdir():
        if named_splits([entry.name]) and not entry.exists():
            raise UserError(f"{entry} is a link to {entry.readlink()}, which is missing: mount it, or remove the link")
    subs = sorted(sub.name for sub in folder.glob("[!.]*") if sub.is_dir() and sub.name != "__MACOSX")
    found = named_splits(subs)
    others = [name for name in subs if name not in found.values()]
    if "train" not in found and others:
        found = {}
    if list(found) == ["train"] and found["train"].lower() not in SPLIT_NAMES["train"]:
        found = {}  # alone, a folder such as train_images only wraps the rest
    if others and len(found) == 1 and not any(map(Path.is_dir, (folder / found["train"]).iterdir())):
        found = {}  # class folders, of which one is called train
    if found:
        others += [file.name for file in folder.iterdir() if file.suffix.lower() in EXTENSIONS or not file.exists()]
    if found and others:
        common.remark(f"{folder}: passed over {', '.join(others[:9])}, beside the splits")
    splits = {split: list_images(folder / name) for split, name in found.items()} or {"train": list_images(folder)}
    if old_rules:
        return splits
    if "train" in splits:
        check_layout(splits["train"])
    for images in splits.values():  # a Mac spells accents in another way
        images.labels = np.array([unicodedata.normalize("NFC", label) for label in np.asarray(images.labels)], object)
    return splits


def check_layout(train: Images) -> None:
    """Refuse folders that would wrongly be taken for classes, or be trained on."""
    children = defaultdict(set)
    for directory in set(map(os.path.dirname, train.keys)):
        for path in [Path(directory), *Path(directory).parents][:-1]:
            children[path.parent].add(path.name)
    for parent in sorted(children, reverse=True):
        names = sorted(children[parent])
        problem = f"{train.source / parent} holds {', '.join(names[:9])}"
        all_like_splits = all(re.match(r"(?i:(train|val|test)(ing|id|idation)?)(?![a-z])", name) for name in names)
        if named_splits(names).keys() - {"train"} or (all_like_splits and len(names) > 1):
            remedy = "give --data a folder with train beside val or test, or rename them"
            raise UserError(f"{problem}, which would all be trained on: {remedy}")
        if len(names) > 1 and {"images", "imgs"} & set(map(str.lower, names)):
            raise UserError(f"{problem}, which would all be taken for images: give --data a folder of images alone")


def share_listing(splits: Splits) -> Splits:
    """Rank 0's listing. Each rank adds the sizes of some files as it sees them, so that unlike disks are noticed."""
    splits = common.from_first_rank(splits, patient=True)  # one rank lists, to spare a shared disk
    for images in splits.values():
        files = [f"{images.source}/{key}" for key in images.keys[:: 1 + len(images) // 1000]]
        sizes = [os.path.isfile(file) and os.path.getsize(file) for file in files]
        images.checksum = common.hash32(images.checksum, sizes)
    return splits


def read_arrays(file: Path) -> dict[str, np.ndarray]:
    try:
        arrays = np.load(file, mmap_mode="r")
        if isinstance(arrays, np.ndarray):
            return {"train_images": arrays}
        plain = [name for name in arrays if b"'|O'" not in arrays.zip.open(f"{name}.npy").read(128)]
        if not plain:
            raise ValueError("it holds Python objects")
        if len(plain) < len(arrays):
            common.remark(f"{file}: passed over {', '.join(set(arrays) - set(plain))}, which need pickled code")
        return {name: arrays[name] for name in plain}
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"cannot read {file} as a .npz or .npy file of plain arrays ({error})") from None


def array_splits(file: Path) -> Splits:
    """The splits of an array file. Keras's names count too: x_train is train_images, and y_train train_labels."""
    arrays = read_arrays(file)
    left = {name.lower(): name for name in arrays}

    def take(split: str, word: str, letter: str) -> np.ndarray | None:
        forms = [form for name in SPLIT_NAMES[split] for form in (f"{name}_{word}", f"{letter}_{name}")]
        return next((arrays[left.pop(form)] for form in forms if form in left), None)

    splits = {}
    for split in SPLIT_NAMES:
        pixels = take(split, "images", "x")
        if pixels is not None:
            splits[split] = from_array(pixels, take(split, "labels", "y"), f"{split}_images in {file}")
    if not splits:
        raise UserError(f"{file} has no array named train_images, only {', '.join(arrays)}")
    if left:
        common.remark(f"{file}: passed over the arrays {', '.join(left.values())}")
    return splits


def from_array(pixels: np.ndarray, labels: np.ndarray | None, name: str) -> Images:
    source = pixels[..., None] if pixels.ndim == 3 else pixels
    if source.dtype != np.uint8 or source.shape[3:] not in [(1,), (3,)] or not source.size:
        raise UserError(f"{name} is {pixels.dtype} {pixels.shape}: it must be uint8, N x H x W or N x H x W x 3")
    if pixels.ndim == 3 and pixels.shape[1] > pixels.shape[2] in (1, 3, 4):
        raise UserError(f"{name} has the shape {pixels.shape} of a single image: save it as 1 x H x W x C")
    count = len(pixels)
    if labels is not None and labels.shape[:1] != (count,):
        raise UserError(f"{name} has {count} images but labels of shape {labels.shape}: give one for each")
    if labels is not None and labels.size != count:
        common.remark(f"{name}: passed over labels of shape {labels.shape}, which are not one for each image")
        labels = None
    if labels is not None:
        labels = labels.ravel()
        if labels.dtype.kind == "S":
            labels = labels.astype(str)
    sample = pixels[:: 1 + count // 1000].tobytes()
    return Images(source, np.arange(count), labels, common.hash32(pixels.shape, zlib.crc32(sample)))


def draw_glyphs(count: int, seed: int) -> Images:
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
        angle = random.uniform(-30, 30)
        pictures.append(picture.rotate(angle, Image.Resampling.BILINEAR, fillcolor=paper))
    return from_array(np.array(pictures), digits, "glyphs")


def read_named_set(name: str, folder: Path, download: bool, train: bool) -> Images:
    dataset = getattr(torchvision.datasets, NAMED_SETS[name])
    stem = "train" if train else "t10k"
    loose = folder / f"{stem}-images-idx3-ubyte.gz"  # as Debian installs the MNIST family
    try:
        if "mnist" in name and loose.exists():
            with gzip.open(loose) as pixels, gzip.open(folder / f"{stem}-labels-idx1-ubyte.gz") as numbers:
                images = np.frombuffer(pixels.read(), np.uint8, offset=16).reshape(-1, 28, 28)
                labels = np.frombuffer(numbers.read(), np.uint8, offset=8)
        else:
            dataset = dataset(folder, train, download=download)
            images = np.asarray(dataset.data)
            labels = np.asarray(dataset.targets)
    except (RuntimeError, OSError, EOFError, ValueError, zlib.error) as error:
        cause = " ".join(str(error).split(". You can")[0].split())
        raise UserError(f"cannot open {name} in {folder} ({cause}): set --data-dir, or add --download") from None
    return from_array(images, np.array(dataset.classes)[labels], name)


def data_source(text: str) -> str | Path:
    """The type of --data: a name, or else a path."""
    return text if text in ("glyphs", *NAMED_SETS) else Path(text)


def find_splits(data: str | Path, args: Namespace) -> Splits:
    """The splits that a name, a folder or an array file comes with. A new name goes into data_source too."""
    if args.data not in NAMED_SETS:
        common.refuse_idle(args, "data_dir download", "on data that is no named set")
    if data == "glyphs":
        common.remark("glyphs is a built-in demo set; give --data to train on your own")
        return {"train": draw_glyphs(5000, 0), "test": draw_glyphs(1000, 1)}
    if isinstance(data, str) and data in NAMED_SETS:
        folder = Path(args.data_dir)
        if args.download and os.getenv("LOCAL_RANK", "0") == "0":
            read_named_set(data, folder, download=True, train=True)
        common.from_all_ranks(None, patient=True)  # the others wait for that download
        return {split: read_named_set(data, folder, False, split == "train") for split in ("train", "test")}
    path = Path(data)
    if path.is_dir():
        splits = share_listing(list_splits(path, args.old_rules) if RANK == 0 else {})
    elif path.exists() and path.suffix.lower() in (".npz", ".npy"):
        splits = array_splits(path)
    else:
        problem = "is another kind of file" if path.exists() else "does not exist"
        raise UserError(f"{data} {problem}: give a folder, a .npz or .npy file, glyphs, {', '.join(NAMED_SETS)}")
    if "train" not in splits and not args.eval:
        raise UserError(f"{data} has {' and '.join(splits)} alone: training needs a train folder or train_images")
    for images in splits.values():
        images.pixel_range = args.pixel_range
        images.centre_crop = args.centre_crop
    return splits


def first_alike(values: np.ndarray) -> np.ndarray:
    """For each value, the index of the first that equals it."""
    _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
    return firsts[inverse]


def mend_cut(images: Images, is_val: np.ndarray) -> np.ndarray:
    """Keep each group and all copies of an image on one side, and leave no class wholly in val."""
    leaders = np.arange(len(images))  # each image goes where its leader does
    suspects = leaders.copy()
    for most in (2**14, 2**40):  # only those that are alike in a part are read whole
        own = torch.tensor([images.digest(index, most) for index in suspects[RANK::WORLD]], dtype=torch.long)
        firsts = first_alike(common.gather(own, len(suspects)).numpy())
        leaders[suspects] = suspects[firsts]
        suspects = suspects[np.bincount(firsts)[firsts] > 1]
    if images.groups is not None:
        leaders = first_alike(images.groups)[leaders]
    is_val = is_val[leaders]
    if images.labels is None or len(set(images.labels)) > 0.9 * len(images):  # such labels are no classes
        return is_val
    classes = first_alike(images.labels)
    untrained = ~np.isin(classes, classes[~is_val])
    return is_val & ~np.isin(leaders, leaders[untrained])


def hold_out(images: Images, args: Namespace) -> Splits:
    """Split off val. A file goes by a hash of its name, so that adding or removing one moves no other."""
    count = len(images)
    fraction = args.val_fraction
    if isinstance(images.source, Path):
        is_val = np.array([common.hash32(name) for name in images.keys]) < fraction * 2**32
    else:
        is_val = np.random.RandomState(0).permutation(count) < int(fraction * count)
    if not args.old_rules and not is_val.all():
        is_val = mend_cut(images, is_val)
    if is_val.sum() in (0, count):
        common.remark(f"warning: --val-fraction {fraction} cannot split {count} images, so there is no val")
        return {"train": images}
    return {"train": images.subset(~is_val), "val": images.subset(is_val)}


def complete_splits(splits: Splits, args: Namespace) -> Splits:
    """Cut val from train if there is none. Other data than the run's is not cut for --eval, but scored as `all`."""
    if "train" not in splits:
        return splits
    place = os.path.abspath(args.data)
    checksum = splits["train"].checksum
    if not args.eval:
        args.trained_on = [place, checksum]
    elif len(splits) == 1 and "trained_on" in args:
        is_own = place in args.trained_on or checksum in args.trained_on  # it may have changed, or moved
        if not is_own or "labels" in args.given:  # another table picks other images
            return {"all": splits["train"]}
    if "val" in splits or not args.val_fraction:
        return splits
    return hold_out(splits.pop("train"), args) | splits


def refuse_trained_val(splits: Splits, args: Namespace) -> None:
    """--eval cuts val again, which after a change of the data or of --val-fraction may take in trained images."""
    if args.eval and splits.keys() == {"train", "val"} and splits["val"].source is splits["train"].source:
        trained = common.load_checkpoint(args.checkpoint)["run"].get("trained", torch.arange(0))
        if torch.isin(identities(splits)["val"], trained).any():
            raise UserError("val now holds images that were trained on: undo the change, or give other --data")


def has_colour(images: Images) -> bool:
    """Whether any of a sample has, which usually tells, or else any of this rank's share of all the images."""
    if isinstance(images.source, np.ndarray) and images.source.shape[3] == 1:
        return False
    indices = torch.cat([images.spaced(200), common.shard(torch.arange(len(images)))])
    return any(np.diff(np.asarray(picture)).any() for picture in images.pictures(indices, 32, strict=False))


def choose_shape(images: Images, args: Namespace, photo_size: int) -> None:
    """Set args.channels and args.image_size, where a checkpoint has not. The size is that of up to 200 images."""
    if "channels" not in args or args.eval:
        check_depth(images)
    colours = common.from_all_ranks("channels" not in args and has_colour(images), patient=True)
    args.channels = getattr(args, "channels", 3 if any(colours) else 1)
    if args.image_size:
        return
    sample = images.pictures(images.spaced(200), 129, strict=False)  # still past 128 if the original is
    sizes = {picture.size for picture in sample}
    width, height = sizes.pop() if len(sizes) == 1 else (photo_size, photo_size)
    if max(height, width) > 128:
        height = width = photo_size
    args.image_size = height if height == width else [height, width]


def image_shape(args: Namespace) -> tuple[int, ...]:
    """(C, H, W)."""
    return args.channels, *np.broadcast_to(args.image_size, 2).tolist()


def prepare(splits: Splits, args: Namespace, device: torch.device) -> Splits:
    """Give the splits their shape. If they are small, the ranks share the decoding and each holds all the pixels."""
    shape = image_shape(args)
    is_small = sum(map(len, splits.values())) * math.prod(shape) <= HELD_BYTES
    decoded = {}
    problems = []
    for split, images in splits.items():
        images.shape = shape
        decoded[split] = [images[torch.arange(0)]]  # for a rank that gets no image
        batches = own_batches(images) if is_small or args.check_data else []
        for done, batch in enumerate(batches, 1):
            try:
                pixels = images[batch]
                if is_small:
                    decoded[split].append(pixels)
            except UserError as error:
                problems += str(error).splitlines()
            if done % 8 == 0 and isinstance(images.source, Path):
                common.say(f"decoding {images.source}: {done / len(batches):.0%}", "\r")
    common.fail_together(problems)
    if is_small:
        for split, images in splits.items():
            held = common.gather(torch.cat(decoded.pop(split)), len(images))
            rows: Any = held.contiguous().numpy()
            images.checksum = zlib.crc32(rows, images.checksum)
            images.marks = np.array(list(map(zlib.crc32, rows)))
            images.held = held.to(device, memory_format=torch.channels_last)
    return splits


def warn_of_copies(train: Images, images: Images, split: str) -> None:
    """Compare up to 200 images with up to 2,000 training images of the same marks: cheap for data of any size."""
    if RANK != 0 or train.marks is None or images.marks is None:
        return

    def content(images: Images, index: int) -> int:
        if images.held is not None:
            return hash(images.held[index].cpu().numpy().tobytes())
        return hash(Path(str(images.source), images.keys[index]).read_bytes())

    suspects = np.flatnonzero(np.isin(images.marks, train.marks))[:200]
    alike = np.flatnonzero(np.isin(train.marks, images.marks[suspects]))[:2000]
    twins = {content(train, index): train.keys[index] for index in alike}
    for index in suspects:
        twin = twins.get(content(images, index))
        if twin is not None:
            example = f"such as {images.keys[index]} and {twin}"
            common.remark(f"warning: {split} and train have identical images, {example}, so its scores are too good")
            return


def open_data(args: Namespace, device: torch.device, photo_size: int = PHOTO_SIZE) -> Splits:
    """train, and val and test where there are any. Sets args.channels and args.image_size."""
    return open_splits(find_splits(args.data, args), args, device, photo_size)


def open_splits(splits: Splits, args: Namespace, device: torch.device, photo_size: int) -> Splits:
    """Hold out val, choose the shape, say what was found, and decode it if it is small."""
    splits = complete_splits(splits, args)
    first, *others = splits
    choose_shape(splits[first], args, photo_size)
    sizes = ", ".join(f"{len(splits[split]):,} {split}" for split in splits)
    common.say(f"{args.data}: {sizes}, as {' x '.join(map(str, image_shape(args)))}")
    say_labels(splits[first])
    prepare(splits, args, device)
    refuse_trained_val(splits, args)
    if not args.eval:
        for split in others:
            warn_of_copies(splits[first], splits[split], split)
    return splits


def say_labels(images: Images) -> None:
    counts = Counter([] if images.labels is None else images.labels.tolist())
    if counts.keys() - {""}:
        some = ", ".join(f"{label} ({counts[label]:,})" for label in sorted(counts)[:10])
        common.say(f"  classes or sub-folders ({len(counts):,}): {some}{', ...' if len(counts) > 10 else ''}")


def open_inputs(path: Path, args: Namespace, resized: bool = True) -> Images:
    """An image, a folder or an array file to use a model on. An array file's splits come one after the other."""
    if not path.exists():
        raise UserError(f"{path} does not exist: give an image, a folder, or a .npz or .npy file")
    if path.is_dir():
        images = list_images(path)
    elif path.suffix.lower() in (".npz", ".npy"):
        splits = array_splits(path)
        parts: Any = [split.source for split in splits.values()]
        if len({part.shape[1:] for part in parts}) != 1:
            raise UserError(f"{path} needs train_images, val_images or test_images of one size: give one of them")
        pixels = np.concatenate(parts) if len(parts) > 1 else parts[0]  # one alone may stay memory-mapped
        labels = np.repeat(list(splits), list(map(len, parts))) if len(parts) > 1 else None  # as a folder's would be
        images = from_array(pixels, labels, str(path))
    else:
        images = Images(path.parent, np.array([path.name], object))
    images = replace(images, shape=image_shape(args), pixel_range=args.pixel_range, centre_crop=args.centre_crop)
    check_depth(images)
    _, height, width = images.shape
    sample = images.pictures(images.spaced(20), 2 * max(height, width), strict=False)
    if resized and RANK == 0 and any(picture.size != (width, height) for picture in sample):
        common.warn_once(f"images are scaled to the model's {height} x {width} pixels")
    return images


def scored_split(data: Splits) -> str:
    """The one that --eval scores."""
    return next(split for split in ("test", "val", "train", "all") if split in data)


def fingerprint(*datasets: Splits) -> int:
    """A number that changes when the images or their labels do."""
    splits = [images for data in datasets for images in data.values()]
    return common.hash32([(each.checksum, each.labels is not None and each.labels.tolist()) for each in splits])


def identities(data: Splits) -> dict[str, Tensor]:
    """For each image a number that goes with it into another folder or split: from its pixels, or its name and size."""
    numbers = {}
    for split, images in data.items():
        numbers[split] = torch.zeros(len(images), dtype=torch.long)
        if images.marks is not None:
            numbers[split] += torch.from_numpy(images.marks) << 31
        if images.held is None:
            numbers[split] += torch.tensor([common.hash32(os.path.basename(name)) for name in images.names])
    return numbers


def batch_order(images: Images, steps: range, args: Namespace) -> Iterator[Tensor]:
    """This rank's indices at each of these steps."""
    for step in steps:
        yield common.batch_indices(len(images), args.batch_size, args.seed, step)


def own_batches(images: Images) -> list[Tensor]:
    """This rank's part of one pass over a split. Nothing is padded, so it may be empty."""
    indices = common.shard(torch.arange(len(images)))
    return list(filter(len, indices.split(images.batch_size)))


def map_batches(function: Callable, images: Images, workers: int, device: torch.device) -> Iterator:
    """What `function` makes of each batch's pixels, in order. The ranks share the work, so all must go through it."""
    batches = images.in_order()
    own = load(images, batches[RANK::WORLD], workers, device)
    return common.in_turn(map(function, own), len(batches))


def load(images: Dataset, batches: Iterable, workers: int, device: torch.device) -> Iterator[Tensor]:
    """The (B, C, H, W) uint8 pixels of each batch of indices, on the device."""
    held = getattr(images, "held", None)
    if held is not None:
        return (held[indices.to(device, non_blocking=True)] for indices in batches)
    loader = DataLoader(
        images,
        batch_size=None,
        sampler=map(common.by_value, batches) if workers else batches,
        num_workers=workers,
        collate_fn=common.hand_over if workers else None,
        multiprocessing_context=common.WorkerContext() if workers else None,
        generator=torch.Generator(),  # or starting it would draw from the global generator
    )
    loaded = (torch.as_tensor(pixels) for pixels in common.start_workers(loader))
    if device.type == "cuda":  # not by the loader's thread, which would wait for ever on a worker that was killed
        loaded = (pixels.pin_memory() for pixels in loaded)
    return (pixels.to(device, non_blocking=True) for pixels in loaded)


if __name__ == "__main__":
    main()
