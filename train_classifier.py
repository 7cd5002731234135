"""Image classification: a network learns the names of your folders by smoothed cross-entropy.

The default is a small convolutional network trained with Muon (Jordan et al., kellerjordan.github.io/posts/muon);
--model also takes a cheaper one for small centred images, or any of torchvision's classifiers. Optional: mixup
(arXiv:1710.09412), CutMix (arXiv:1905.04899), Polyak averaging and early stopping. --data takes a named set, a folder
with a sub-folder for each class, or a .npz; --labels takes the classes from a table instead.

    python train_classifier.py
    python train_classifier.py --data flowers --pretrained
    torchrun --nproc_per_node=8 train_classifier.py --data cifar10 --download --width 128 --batch-size 512 --epochs 50
    python train_classifier.py --checkpoint runs/train_classifier/last.pt --predict photos

Shapes: B images, C channels, H x W pixels, K classes. Pixels are 0 to 1.
The method ends with `train`. After it come the optimisers, optional parts, the use and the data.
"""

import contextlib
import copy
import csv
import functools
import gzip
import hashlib
import itertools
import math
import mmap
import os
import pickle
import re
import unicodedata
import zlib
from argparse import BooleanOptionalAction, Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from PIL import Image, ImageDraw, ImageFont, ImageOps, ImageSequence, PngImagePlugin
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2
from torchvision.transforms.functional import normalize, resize, to_pil_image, to_tensor

import common
from common import RANK, WORLD, UserError

OWN_MODELS = ("small", "tiny")  # every other --model is torchvision's
RECIPES = {"muon": (0.015, 0.1), "adamw": (1e-3, 0.05), "sgd": (0.1, 5e-4)}  # default --lr and --weight-decay
MEAN = [0.485, 0.456, 0.406]  # of ImageNet's channels
STD = [0.229, 0.224, 0.225]
MIRRORED_SETS = ("fashion-mnist", "cifar10", "cifar100")  # in which a mirror image is known to keep its label
STEPS = 2000  # the default length, but at least one epoch and at most EPOCHS
EPOCHS = 150
FINE_EPOCHS = 8  # in place of EPOCHS, with --fine-tune
GROUP_HEADING = r"(patient|lesion|subject|study|case)[ _-]?(id)?"  # of a --labels column whose images stay together
READABLE = 30  # the most classes that the closing report lists, and that get a confusion matrix
PHOTO_SIZE = 64  # the default --image-size where images are large or of mixed sizes; 224 for torchvision's models

# ---- Flags and settings ----


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = common.new_parser(__doc__)
    number = common.number
    count = number(int, 1)
    natural = number(int, 0)
    size = number(int, 1, 2**16)
    few = number(int, 0, 256)
    amount = number(float, 0, 1e9)

    add = parser.add_argument_group("the experiment (names the run folder; cannot change within a run)").add_argument
    add("--data", type=data_source, default="glyphs", help=f"glyphs, {', '.join(NAMED_SETS)}, a folder or a .npz")
    add("--labels", type=Path, metavar="TABLE", help="a CSV or TSV with the names of --data's files and their labels")
    add("--label-column", help="of that table, by heading or by number from 1 (default: the only one that it can be)")
    add("--file-column", help="likewise (default: the one that names the files)")
    add("--val-fraction", type=number(float, 0, 1), default=0.1, help="share of train held out if there is no val")
    add("--image-size", type=size, help=f"(default: the data's up to 128, else {PHOTO_SIZE}; torchvision: 224)")
    add("--centre-crop", action="store_true", help="cut an image of another shape to fit, rather than stretch it")
    add("--pixel-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="of image files with over 8 bits")
    add("--batch-size", type=size, default=64, help="samples per update over all processes")
    add("--lr", type=amount, help=f"peak learning rate (default: by optimiser, as (rate, decay) in {RECIPES})")
    add("--schedule", choices=["trapezoid", "cosine", "constant"], default="trapezoid", help="of the learning rate")
    add("--warmup", type=natural, metavar="STEPS", help="over which the rate rises (default: a twentieth of the run)")
    add("--weight-decay", type=amount, help="of matrices (default: see --lr)")
    add("--clip", type=amount, default=0.0, help="largest gradient norm; 0 for no clipping")
    add("--seed", type=natural, default=0, help="of the weights, the order of the data and every random draw")
    add("--init", metavar="FILE", help="start from a classifier's or BYOL's checkpoint, or a torchvision state dict")
    add("--pretrained", action="store_true", help="start from torchvision's default weights for --model, or resnet18")
    add(
        "--fine-tune",
        action=BooleanOptionalAction,
        help=f"fit the head first, keep BatchNorm's statistics, and default to {FINE_EPOCHS} epochs at a gentle --lr "
        "(default: for a torchvision model past 64 pixels, with --pretrained, or --init without --lr)",
    )
    add("--freeze", action="store_true", help="train the head alone; augmentation then defaults to none")
    add("--model", help="small, tiny, or a torchvision name (default: --init's, resnet18 if --pretrained, else small)")
    add("--width", type=size, help="channels of the first stage of small or tiny (default: that of --init, else 32)")
    add("--small-stem", action=BooleanOptionalAction, help="a finer stem (default: --init's, or to 64 pixels)")
    add("--optimizer", choices=RECIPES, help="(default: muon, or adamw for a trained torchvision model)")
    add("--balance", action="store_true", help="weigh images so that every class counts the same in the loss")
    add("--smoothing", type=number(float, 0, 1), default=0.1, help="share of a target that is spread over all classes")
    add("--crop", type=number(float, 0.01, 1), help="least area of a crop (default: 0.35 from 64 pixels, else 1)")
    add("--shift", type=few, help="in pixels (default: below 64 pixels, one for every 4 epochs, up to side / 14)")
    add("--flip", action=BooleanOptionalAction, help=f"mirror at random (default: for {', '.join(MIRRORED_SETS)})")
    add("--erase", type=number(float, 0, 1), default=0.0, help="chance that a box of an image is greyed out")
    add("--mixup", type=amount, default=0.0, help="alpha of mixup; 0 for none")
    add("--cutmix", type=amount, default=0.0, help="alpha of CutMix; 0 for none")
    add("--ema", type=number(float, 0, 1), default=0.0, help="decay of a weight average that is the result; 0 for none")
    add("--patience", type=natural, default=0, help="stop after this many evaluations without a gain; 0: never")
    experiment = vars(parser.parse_args([]))  # so a new flag that changes the result belongs above this line

    add = parser.add_argument_group("how it runs").add_argument
    add("--steps", type=count, help=f"length in updates (default: {STEPS}, within 1 to {EPOCHS} epochs)")
    add("--epochs", type=count, help="length in passes over the data, in place of --steps")
    add("--out", metavar="DIR", help="the run folder (default: runs/<script>-<flags that define the experiment>)")
    add("--fresh", action="store_true", help="move the run that is in the folder aside, and start anew")
    add("--check-data", action="store_true", help="first read all of large data, and name every bad image")
    add("--data-dir", type=Path, default="data", metavar="DIR", help="where named sets lie")
    add("--download", action="store_true", help="fetch a named set that is missing")
    add("--precision", choices=["auto", *common.DTYPES], default="auto", help="auto: bf16 where native, else fp32")
    add("--compile", action="store_true", help="use torch.compile")
    add("--workers", type=few, default=common.WORKERS, help="loader processes a rank; a CPU needs none for small data")
    add("--log-every", type=natural, default=100, help="steps between train rows; 0: only at the end")
    add("--eval-every", type=natural, help="in steps; 0: only at the end (default: 500, or fewer to suit --patience)")
    add("--save-every", type=natural, default=500, help="steps between saves, besides those at evaluations and stops")
    add("--keep-every", type=natural, default=0, help="steps between numbered checkpoints; 0: none")
    add("--checkpoint", metavar="FILE", help="take model and settings from here, to use it or to go on training")
    add("--accumulate", type=count, default=1, help="micro-batches that each process splits its samples into")

    uses = parser.add_argument_group("using a trained model")
    add = uses.add_mutually_exclusive_group().add_argument
    add("--eval", action="store_true", help="print the metrics on test, or else on val")
    add("--predict", metavar="PATH", help="print the class of an image, or of each in a folder or an array file")
    uses.add_argument("--to", metavar="DIR", help="where --eval writes its predictions and pictures (default: nowhere)")
    uses.add_argument("--top", type=count, metavar="K", help="add the K likeliest labels to each row of --predict")
    # Each use, and the other flags that it reads. Any further one is refused.
    reads = {"eval": f"{DATA_FLAGS} labels label_column file_column to", "predict": f"{IMAGE_FLAGS} top"}
    return common.settle(parser, argv, experiment, __file__, reads)


def run_length(args: Namespace, count: int, epochs: int = EPOCHS) -> int:
    """The number of steps, for `count` training images. By default each of them is seen at least once."""
    steps = math.ceil((args.epochs or epochs) * count / args.batch_size)
    most = max(STEPS, math.ceil(count / args.batch_size))
    return args.steps or (steps if args.epochs else min(steps, most))


def build_datasets(args: Namespace) -> dict[str, Any]:
    """train, and val and test if there are any. A Dataset of yours goes here: it gives (image, label)."""
    return label_by_table(find_splits(args.data, args), args)


def open_experiment(args: Namespace) -> tuple["Splits", dict[str, Tensor]]:
    """The data and starting weights. Chooses the settings that depend on them: `args` does not change after this."""
    least = 2 * WORLD * args.accumulate
    if args.batch_size < least:
        raise UserError(f"--batch-size must be at least {least}: BatchNorm needs two images a micro-batch")
    trained = args.init or args.pretrained
    if args.init and args.pretrained:
        raise UserError("--init and --pretrained both give the weights to start from: leave one out")
    if (args.freeze or args.fine_tune) and not trained:
        raise UserError("--freeze and --fine-tune start from trained weights: give --init or --pretrained")
    if args.pretrained:
        common.fill_in(args, model="resnet18")
    resumed = "classes" in args  # no flag sets them, so they came from a checkpoint
    weights, their_classes = read_init(args) if trained and not resumed else ({}, None)
    common.fill_in(args, model="small")
    is_torchvision = args.model not in OWN_MODELS
    common.refuse_idle(args, "width" if is_torchvision else "small_stem", f"on --model {args.model}")
    photo_size = 224 if is_torchvision else PHOTO_SIZE
    if args.pretrained and weights:
        photo_size = published_transform(args.model).crop_size[0]
    data = open_data(open_datasets(args), args, photo_size)  # sets args.channels and args.image_size
    count = len(data["train"])
    side = max(image_shape(args)[1:])
    own_recipe = args.init and args.lr is not None  # which may need BatchNorm to be stable
    common.fill_in(args, fine_tune=bool(weights) and is_torchvision and side > 64 and not own_recipe)
    common.fill_in(args, optimizer="adamw" if trained and is_torchvision else "muon")
    lr, weight_decay = RECIPES[args.optimizer]
    if args.fine_tune:  # SGD's steps follow the gradient, and those of the others only the rate
        lr = 1e-3 if args.freeze or args.optimizer == "sgd" else gentle_rate(weights)
    args.steps = run_length(args, count, FINE_EPOCHS if args.fine_tune else EPOCHS)
    epochs = args.steps * args.batch_size // count
    common.fill_in(
        args,
        published=False,  # whether the weights come from torchvision's, and so expect their pixels
        width=32,
        eval_every=min(500, math.ceil(args.steps / 20)) if args.patience else 500,
        small_stem=side <= 64,
        lr=lr,
        weight_decay=weight_decay,
        crop=1 if side < 64 or args.freeze else 0.35,  # without augmentation, a frozen encoder runs only once
        # Shifts slow down learning, and pay only once the images are seen again and again.
        shift=min(side // 14, epochs // 4) if side < 64 and not args.freeze else 0,
        flip=args.data in MIRRORED_SETS and not args.freeze,
    )
    choose_classes(data, args)
    if len(args.classes) < 2:
        raise UserError(f"{args.data} has the single class {args.classes[0]}: give a folder that holds at least two")
    if args.patience and "val" not in data:
        raise UserError("--patience needs a val split: raise --val-fraction")
    if their_classes != args.classes:  # a head is taken only if it was trained on the same ones
        weights = {name: value for name, value in weights.items() if not name.startswith("head.")}
    return data, weights


# ---- Model ----


def small_encoder(channels: int, width: int) -> nn.Sequential:
    """Three stages, each at half the side and twice the width of the one before, and a global average."""
    layers = nn.Sequential(
        nn.Conv2d(channels, width, 3, padding=1, bias=False),
        nn.MaxPool2d(2, ceil_mode=True),  # a stride would lose fine texture here
    )
    for stride in (1, 2, 1, 2, 1):
        layers.append(nn.BatchNorm2d(width))
        layers.append(nn.SiLU())
        layers.append(nn.Conv2d(width, stride * width, 3, stride, padding=1, bias=False))
        width *= stride
    return layers.extend([nn.BatchNorm2d(width), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()])


def tiny_encoder(width: int, shape: tuple[int, ...]) -> tuple[nn.Module, int]:
    """For small centred images of this shape. Flattening keeps where a feature lies, which an average would forget."""
    _, channels, *size = standardize(torch.zeros(1, *shape)).shape
    layers = nn.Sequential()
    for inputs, outputs in [(channels, width), (width, 2 * width), (2 * width, 4 * width)]:
        layers.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
        layers.append(nn.MaxPool2d(2, ceil_mode=True))  # first, which leaves the next two a quarter of the work
        layers.append(nn.BatchNorm2d(outputs))
        layers.append(nn.SiLU())
    places = math.prod(math.ceil(side / 8) for side in size)
    features = 8 * width
    hidden = nn.Linear(4 * width * places, features, bias=False)
    return layers.extend([nn.Flatten(), hidden, nn.BatchNorm1d(features), nn.SiLU()]), features


def torchvision_encoder(name: str, channels: int, side: int, small_stem: bool, published: bool) -> nn.Module:
    """A torchvision classifier without its last layer. A small stem keeps the detail that small images cannot spare."""
    options: dict = {}
    if name.startswith("vit"):
        options = {"image_size": side}
    elif name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True}
        options["transform_input"] = published  # their published weights expect pixels from -1 to 1
    model = torchvision.models.get_model(name, **options)
    expected = published_transform(name)
    if published and expected.mean != MEAN:  # undo `standardize`, and apply the weights' own statistics
        mean = np.subtract(expected.mean, MEAN) / STD
        std = np.divide(expected.std, STD)
        model.register_forward_pre_hook(lambda _, inputs: normalize(inputs[0], mean.tolist(), std.tolist()))
    modules = dict(model.named_modules())
    paths = [path for path in modules if isinstance(modules[path], nn.Conv2d | nn.Linear)]
    model.set_submodule(paths[-1], nn.Identity())
    stem = modules[paths[0]]
    if channels != 3:
        stem.in_channels = channels
        stem.weight = nn.Parameter(stem.weight.detach()[:, torch.arange(channels) % 3])
    if small_stem and stem.stride[0] in (2, 4):
        stem = nn.Conv2d(channels, stem.out_channels, 3, stem.stride[0] // 2, padding=1, bias=stem.bias is not None)
        model.set_submodule(paths[0], stem)
        for pool in ("maxpool", "features.pool0"):
            if pool in modules:
                model.set_submodule(pool, nn.Identity())
    return model


def published_transform(name: str) -> Any:
    """It has the size, mean and deviation that torchvision's default weights for a model expect."""
    return torchvision.models.get_model_weights(name)["DEFAULT"].transforms()


def standardize(images: Tensor) -> Tensor:
    """ImageNet's channel statistics, which pretrained weights expect. Grey is repeated three times."""
    if images.shape[1] == 1:
        images = images.expand(-1, 3, -1, -1)
    _, channels, _, width = images.shape
    statistics = torch.tensor([MEAN, STD] if channels == 3 else [[0.45] * channels, [0.225] * channels])
    mean, std = statistics.repeat(1, width).to(images.device, non_blocking=True)
    rows = images.movedim(1, 3).flatten(2)  # (B, H, W * C): a CPU is slow to broadcast over a few channels
    return (rows - mean).div_(std).unflatten(2, (width, channels)).movedim(3, 1)  # with the channels last in memory


class Classifier(nn.Module):
    """A linear head on an encoder, which may be any module that turns standardised images into (B, features).

    To try another encoder, return it from build_encoder. The script calls only `forward`; --freeze and --init also
    rely on the names `encoder` and `head`.
    """

    def __init__(self, encoder: nn.Module, features: int, classes: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(features, classes)

    def forward(self, images: Tensor) -> Tensor:
        """(B, K) logits, from pixels that are 0 to 1: they are standardised here."""
        features = self.encoder(standardize(images)) if images.ndim == 4 else images  # --freeze stores them
        return self.head(features).float()


# ---- Augmentation ----


def transform(args: Namespace, image: Tensor) -> Tensor:
    """What the loader does to each (C, H, W) training image, which from a file is uint8. `augment` has batches."""
    return crop_photograph(image, args) if is_cropped_alone(args) else image


def training_set(images: "Images", args: Namespace) -> "Images":
    if is_cropped_alone(args):  # decode at a size at which the smallest crop still has full detail
        images = images.unscaled(round(max(image_shape(args)[1:]) / math.sqrt(args.crop)))
    return replace(images, transform=functools.partial(transform, args))


def is_cropped_alone(args: Namespace) -> bool:
    """Photographs are cropped one by one in the loader, while they have their detail; small images as a batch."""
    return args.crop < 1 and max(image_shape(args)[1:]) >= 64


def crop_photograph(image: Tensor, args: Namespace) -> Tensor:
    """A random resized crop of a (C, H, W) image of any size, perhaps mirrored."""
    stretch = 1 if args.centre_crop else image.shape[2] / image.shape[1]  # as evaluation sees it
    box = v2.RandomResizedCrop.get_params(image, [args.crop, 1], [stretch * 3 / 4, stretch * 4 / 3])
    part = v2.functional.crop(image[None], *box).contiguous(memory_format=torch.channels_last)  # the fast layout
    image = F.interpolate(part, image_shape(args)[1:], mode="bilinear", antialias=True)[0]
    return image.flip(2) if args.flip and torch.rand(()) < 0.5 else image


def uniform(rows: int, count: int, images: Tensor) -> Tensor:
    """(rows, B) uniform numbers, drawn for all `count` images so that the number of processes changes nothing."""
    draws = torch.rand(count, rows, device=images.device)
    return draws.T if len(images) == count else common.shard(draws).T


def random_crop(images: Tensor, count: int, least_area: float, shift: int, flip: bool) -> Tensor:
    """A resized crop, a shift by whole pixels and a flip, each drawn per image, in one resampling.

    `count` is the size of the global batch. Areas and sides are shares of the image's.
    """
    # As in torchvision's RandomResizedCrop, each image has ten tries, of which the first to fit wins.
    areas, aspects = uniform(20, count, images).chunk(2)  # (10, B) each
    areas = least_area + (1 - least_area) * areas
    aspects = (4 / 3) ** (2 * aspects - 1)
    fits = (areas <= aspects) & (areas * aspects <= 1)
    first = fits.byte().argmax(0, keepdim=True)
    area = areas.gather(0, first)[0]  # (B,)
    aspect = aspects.gather(0, first)[0].clamp(area, area.reciprocal())  # in case no try fits
    width = (area * aspect).sqrt()
    height = (area / aspect).sqrt()

    def centre(place: Tensor, step: Tensor, side: Tensor, pixels: int) -> Tensor:
        """Along one axis, on which the image spans -1 to 1. `place` and `step` are uniform draws."""
        offset = (step * (2 * shift + 1)).floor() - shift  # whole pixels, from -shift to shift
        return (2 * place - 1) * (1 - side) + offset * (2 / pixels)

    place_x, place_y, step_x, step_y, mirror = uniform(5, count, images)
    x = centre(place_x, step_x, width, images.shape[3])
    y = centre(place_y, step_y, height, images.shape[2])
    if flip:
        width = torch.where(mirror < 0.5, -width, width)
    zero = torch.zeros_like(area)
    affine = torch.stack([width, zero, x, zero, height, y], 1).view(-1, 2, 3)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def augment(images: Tensor, labels: Tensor, args: Namespace) -> tuple[Tensor, Tensor]:
    """Inputs and (B, K) target probabilities."""
    count = args.batch_size
    targets = F.one_hot(labels, len(args.classes)).float()
    least_area, flip = (1, False) if is_cropped_alone(args) else (args.crop, args.flip)
    if least_area < 1 or args.shift or flip:
        images = random_crop(images, count, least_area, args.shift, flip)
    if args.erase:
        chance, size = uniform(2, count, images)
        area = (chance < args.erase) * (0.02 + 0.31 * size)  # 2% to 33% of an image, or none of it
        images = images.masked_fill(random_boxes(images, count, area), 0.45)
    if args.mixup or args.cutmix:
        return mix(images, targets, count, args.mixup, args.cutmix)
    return images, targets


# ---- Evaluation ----


@torch.no_grad()
def evaluate(model: Classifier, images: "Images", args: Namespace) -> tuple[dict[str, float], list[Tensor]]:
    """The metrics, and for each image its class, the predicted one and that one's probability."""
    model.eval()
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)  # each rank has its own BatchNorm statistics, and rank 0's are the ones saved

    def judge(inputs: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        logits = model(inputs)
        ranked = logits.topk(min(5, logits.shape[1])).indices  # (B, 5), the likeliest class first
        return labels, ranked, logits.softmax(1).amax(1), F.cross_entropy(logits, labels, reduction="none")

    labels, ranked, probabilities, nats = collect(judge, images)
    hits = (ranked == labels[:, None]).double()
    metrics = {
        "top1": hits[:, 0].mean().item(),
        "top5": hits.sum(1).mean().item(),
        "loss": nats.double().mean().item(),
        "count": len(labels),
        "balanced_top1": class_accuracies(labels, ranked[:, 0]).nanmean().item(),
    }
    return metrics, [labels, ranked[:, 0], probabilities]


def class_accuracies(labels: Tensor, predicted: Tensor) -> Tensor:
    """The share of each class's images that were recognised. NaN for a class that has none."""
    return labels.bincount((predicted == labels).double()) / labels.bincount()


def validate(model: Classifier, data: "Splits", run: common.RunFolder) -> None:
    """Log a val row, and keep the best weights."""
    if "val" in data:
        metrics, _ = evaluate(model, data["val"], run.args)
        is_best = run.log_val(metrics)
        if is_best:
            run.save("best.pt")


# ---- Training ----


def build_encoder(args: Namespace) -> tuple[nn.Module, int]:
    """The encoder of --model, and the number of features that it gives."""
    if args.model not in [*OWN_MODELS, *torchvision.models.list_models(torchvision.models)]:
        remedy = f"give {', '.join(OWN_MODELS)} or a torchvision classifier such as resnet18"
        raise UserError(f"there is no --model {args.model}: {remedy}; the classifier's fork hub_backbone takes a hub's")
    blank = standardize(torch.zeros(1, *image_shape(args)))
    _, channels, height, width = blank.shape
    if args.model == "small":
        small = small_encoder(channels, args.width).eval()
        return small, small(blank).shape[1]
    try:
        encoder = torchvision_encoder(args.model, channels, height, args.small_stem, args.published).eval()
        return encoder, encoder(blank).shape[1]
    except (RuntimeError, AssertionError):
        raise UserError(f"--model {args.model} cannot take {height} x {width} images: try --image-size 224") from None


def build_model(args: Namespace, device: torch.device) -> Classifier:
    common.seed_step(args.seed, 0)
    if args.model == "tiny":
        encoder, features = tiny_encoder(args.width, image_shape(args))
    else:
        encoder, features = build_encoder(args)
    encoder.requires_grad_(not args.freeze)
    model = Classifier(encoder, features, len(args.classes))
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def build_optimizer(model: nn.Module, args: Namespace) -> torch.optim.Optimizer:
    groups = decay_groups(model.parameters(), args.weight_decay)
    if args.optimizer == "muon":
        return Muon(groups, args.lr)
    if args.optimizer == "sgd":
        return torch.optim.SGD(groups, args.lr, momentum=0.9, nesterov=True)
    return torch.optim.AdamW(groups, args.lr, fused=True)


def distribute(live: Classifier, args: Namespace, device: torch.device) -> Any:
    """The module that a training step calls: `live` under DDP."""
    wrapped = DistributedDataParallel(live, gradient_as_bucket_view=True)
    # DDP regroups gradients after its first backward pass. Get that over with, or a resume would round differently.
    live.eval()  # so that BatchNorm learns nothing from the blank
    blank = torch.zeros(1, *image_shape(args), device=device)
    wrapped(blank).sum().backward()
    return torch.compile(wrapped) if args.compile else wrapped


def schedule(step: int, steps: int, shape: str = "trapezoid", warmup: float | None = None) -> float:
    """The share of the peak learning rate. It rises over `warmup` steps; a trapezoid falls over the second half."""
    if warmup is None:
        warmup = 0.05 * steps
    rise = step / max(warmup, step)
    if shape == "trapezoid":
        falling_steps = min(steps / 2, max(steps + 1 - warmup, 1))  # the fall waits for the end of a long warm-up
        return min(rise, (steps - step + 1) / falling_steps)
    if shape == "cosine" and step > warmup:
        return (1 + math.cos(math.pi * (step - warmup) / (steps + 1 - warmup))) / 2
    return rise


def train(args: Namespace, device: torch.device) -> None:
    data, weights = open_experiment(args)
    class_weights = weigh_classes(data["train"], args).to(device)  # all 1 without --balance
    live = build_model(args, device)  # the weights that are trained
    needs_head = bool(weights) and not take_encoder(live, weights, args)
    model = copy.deepcopy(live) if args.ema else live  # the result: what is evaluated, and saved as `model`
    ddp_model = distribute(live, args, device)
    optimizer = build_optimizer(live, args)
    scaler = torch.GradScaler(device.type, enabled=args.precision == "fp16")
    autocast = common.autocast(live, args.precision, device)

    run = common.RunFolder(args, fingerprint(data), best="top1")
    # These are what a checkpoint holds. If the folder has one, they and run.step are restored from it.
    run.resume(model=model, live=live, optimizer=optimizer, scaler=scaler)
    steps = range(run.step + 1, args.steps + 1)
    samples = training_set(data["train"], args)
    stored = store_features(live, samples, args) if args.freeze else []
    if needs_head and args.fine_tune:
        chosen = torch.randperm(len(samples), generator=common.generator(args.seed))[:5000]
        features, labels = [column[chosen] for column in stored] or encode(live, data["train"], chosen)
        fit_head(live.head, features, labels, class_weights)
        model.load_state_dict(live.state_dict())
    if run.due(args.eval_every) and not run.evaluated:  # the run was stopped in this evaluation
        validate(model, data, run)

    batches = stored_batches(stored, steps, args, device) if stored else training_batches(samples, steps, args)
    for step in steps:
        if out_of_patience(run):  # here, so that the evaluation before the loop counts too
            break
        run.begin_step(step)  # SIGTERM and Ctrl-C now wait for the end of the step
        images, labels = run.next_batch(batches)  # on a bad image, this saves the step before and ends the run
        common.seed_step(args.seed, step)  # after the loader, which seeds each sample
        inputs, targets = augment(images, labels, args)
        if step == 1 and not stored:
            run.picture("inputs", torchvision.utils.make_grid(inputs[:64]))

        common.seed_step(args.seed, step, RANK)  # dropout must differ between ranks
        live.train(not (args.freeze or args.fine_tune))  # both keep the BatchNorm statistics that came with the weights
        optimizer.zero_grad()
        for micro_inputs, micro_targets in micro_batches(args.accumulate, ddp_model, inputs, targets):
            with autocast:
                logits = ddp_model(micro_inputs)
            nats = F.cross_entropy(logits, micro_targets, label_smoothing=args.smoothing, reduction="none")
            if args.balance:  # by image: cross_entropy's `weight` would smooth every target towards the rare classes
                nats = nats * (micro_targets @ class_weights)
            loss = nats.mean()
            loss_weight = len(logits) * WORLD / args.batch_size  # its share of the batch; WORLD undoes DDP's mean
            scaler.scale(loss * loss_weight).backward()
            run.means.add(len(logits), loss=loss)

        scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(live.parameters(), args.clip or math.inf, foreach=True)
        lr = args.lr * schedule(step, args.steps, args.schedule, args.warmup)
        for group in optimizer.param_groups:
            group["lr"] = lr
        scaler.step(optimizer)
        scaler.update()
        if args.ema:  # a short memory at first, or the random start would linger in the average
            update_average(model, live, min(args.ema, step / (step + 9)))
        run.means.add(len(inputs), grad_norm=grad_norm)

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
            validate(model, data, run)

    if out_of_patience(run):
        best = common.load_checkpoint(run.folder / "best.pt")
        common.say(f"no gain in {args.patience} evaluations: stopping with the weights of step {best['step']}")
        model.load_state_dict(best["model"])
    split = scored_split(data)
    if split != "train":
        metrics, results = evaluate(model, data[split], args)
        if split == "test":
            run.log_row("test", metrics)
        rows, pictures = review(data[split], results, args.classes)
        save_review(run, rows, pictures)
    run.finish("--predict IMAGES")  # saves last.pt as finished


def micro_batches(accumulate: int, ddp_model: Any, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Nearly equal parts of the tensors' rows. DDP exchanges gradients after the last part alone."""
    for part in range(accumulate):
        # False is what no_sync() sets, and suits a process that has nobody to exchange with.
        ddp_model.require_backward_grad_sync = part == accumulate - 1 and WORLD > 1
        yield [tensor.tensor_split(accumulate)[part] for tensor in tensors]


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


# ---- Weight averaging and early stopping (--ema, --patience) ----


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float) -> None:
    """Polyak averaging. BatchNorm's statistics are averaged too, since the live ones do not fit averaged weights."""
    for mean, value in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        if mean.is_floating_point():
            mean.lerp_(value, 1 - decay)
        else:
            mean.copy_(value)


def out_of_patience(run: common.RunFolder) -> bool:
    """Whether --patience evaluations have passed since the best one. log_val gives all ranks the same count."""
    return 0 < run.args.patience <= run.state["stale"]


# ---- Boxes and mixing (--erase, --mixup, --cutmix) ----


def random_boxes(images: Tensor, count: int, area: Tensor) -> Tensor:
    """(B, 1, H, W) masks of boxes with these (B,) shares of the area, centred anywhere and cut off at the edges."""
    reach = area[:, None].sqrt() / 2

    def inside(centres: Tensor, side: int) -> Tensor:
        positions = (torch.arange(side, device=images.device) + 0.5) / side
        return (positions - centres[:, None]).abs() < reach  # (B, side)

    y, x = uniform(2, count, images)
    height, width = images.shape[2:]
    return inside(y, height)[:, None, :, None] & inside(x, width)[:, None, None]


def partners(rows: Tensor, count: int) -> Tensor:
    """For each row, the one half a global batch away. That is on the same rank if the batch divides evenly."""
    if count % (2 * WORLD) == 0:
        return rows.roll(len(rows) // 2, 0)
    whole = common.gather(rows, count)  # or the pairs would depend on the number of processes
    return common.shard(whole.roll(count // 2, 0))


def mix(images: Tensor, targets: Tensor, count: int, mixup: float, cutmix: float) -> tuple[Tensor, Tensor]:
    """Blend each image with a partner, or paste in a box of it. The (B, K) targets get the partner's true share."""
    paste = not mixup
    if mixup and cutmix:  # a coin decides for the whole batch
        paste = torch.rand(()).item() < 0.5
    alpha = cutmix if paste else mixup
    shares = torch.distributions.Beta(alpha, alpha).sample([count])
    shares = common.shard(shares).to(images.device, non_blocking=True)
    weight = random_boxes(images, count, shares).float() if paste else shares.view(-1, 1, 1, 1)  # the partner's
    images = images.lerp(partners(images, count), weight)
    targets = targets.lerp(partners(targets, count), weight.mean((2, 3)))
    return images, targets


# ---- Starting from other weights (--init, --pretrained, --fine-tune, --freeze) ----


def read_pretrained(name: str) -> dict[str, Tensor]:
    """torchvision's default weights for a model, from its cache. The first process of each node downloads them."""
    if name not in torchvision.models.list_models(torchvision.models):
        remedy = "give one of its classifiers, such as resnet18; the classifier's fork hub_backbone takes a hub's"
        raise UserError(f"torchvision has no weights for --model {name}: {remedy}")
    url = torchvision.models.get_model_weights(name)["DEFAULT"].url
    file = Path(torch.hub.get_dir(), "checkpoints", os.path.basename(url))
    if common.LOCAL_RANK == 0 and not file.exists():
        try:
            torch.hub.load_state_dict_from_url(url, check_hash=True, weights_only=True)
        except Exception as error:  # a network can fail in many ways
            raise UserError(f"cannot download {url} ({error}): fetch it elsewhere, and put it at {file}") from None
    common.from_all_ranks(None, patient=True)  # the others wait here
    weights, _ = common.read_weights(str(file))
    # DenseNet's files are older than the names of its layers.
    return {re.sub(r"(denselayer\d+\.\w+)\.([12])", r"\1\2", key): value for key, value in weights.items()}


def read_init(args: Namespace) -> tuple[dict[str, Tensor], Any]:
    """The weights to start from, under this model's names, and their classes. Fills in `args` for their encoder."""
    weights, settings = common.read_weights(args.init) if args.init else (read_pretrained(args.model), {})
    if not settings:  # another program's
        settings = {"small_stem": has_small_stem(weights), "published": True}
        weights = {f"encoder.{name}": value for name, value in weights.items()}
    for name in ("model", "width", "small_stem", "image_size", "published"):
        common.fill_in(args, **{name: settings.get(name)})
    return weights, settings.get("classes")


def has_small_stem(weights: dict[str, Tensor]) -> bool:
    """Whether these are the weights of a ResNet whose stem is 3 x 3, and not the stock 7 x 7."""
    return weights.keys() >= {"conv1.weight", "layer1.0.conv1.weight"} and weights["conv1.weight"].shape[-1] == 3


def take_encoder(model: nn.Module, weights: dict[str, Tensor], args: Namespace) -> bool:
    """The encoder must fit exactly. Returns whether the weights had a head for it too."""

    def encoder_shapes(state: dict) -> dict:
        """Without BatchNorm's scalar counters, which old files lack."""
        return {name: value.shape for name, value in state.items() if name.startswith("encoder.") and value.ndim}

    source = args.init or "--pretrained"
    own = encoder_shapes(model.state_dict())
    given = encoder_shapes(weights)
    unfit = [name for name in own if given.get(name) != own[name]]
    spare = [name for name in given if name not in own]
    # A torchvision file may have auxiliary heads to spare, and the weight and bias of its last layer.
    if unfit or sum("aux" not in name.lower() for name in spare) > 2:
        found = f"{len(unfit)} tensors missing or of another shape, {len(spare)} spare; such as {unfit[:1] + spare[:1]}"
        remedy = "give its own --model, --width, --small-stem and --image-size"
        raise UserError(f"{source} does not fit --model {args.model} ({found}): {remedy}")
    return "head.weight" not in common.take_weights(model, source, weights)


def gentle_rate(weights: dict[str, Tensor]) -> float:
    """An Adam rate in proportion to the weights, whose size differs tenfold between the recipes that train them."""
    sizes = [value.float().std().item() for value in weights.values() if value.ndim > 1]
    return float(f"{0.003 * np.median(sizes or [0]):.1g}")


@torch.no_grad()
def encode(model: Classifier, images: "Images", indices: Tensor | None = None) -> list[Tensor]:
    """The encoder's features of these images, and their labels."""
    encoder = model.encoder.eval()
    return collect(lambda inputs, labels: (encoder(standardize(inputs)), labels), images, indices)


def store_features(model: Classifier, samples: "Images", args: Namespace) -> list[Tensor]:
    """For --freeze: all features and labels, if the run would compute each again, and alike. Else an empty list."""
    count = len(samples)
    if args.steps * args.batch_size <= count or count * model.head.in_features > 2**30:
        return []
    images, labels = next(training_batches(samples, range(1, 2), args))
    if augment(images, labels, args)[0] is not images:
        return []
    indices = samples.spaced(128)
    draws = load(samples, [seeded(indices, 1), seeded(indices, 2)])
    if not all(map(torch.equal, *draws)):  # the Dataset draws at random
        return []
    common.say(f"computing the features of {count:,} images once")
    return encode(model, samples)


def stored_batches(stored: list[Tensor], steps: range, args: Namespace, device: torch.device) -> Iterator[list]:
    for step in steps:
        indices = common.batch_indices(len(stored[0]), args.batch_size, args.seed, step)
        yield [column[indices].to(device, non_blocking=True) for column in stored]


@torch.no_grad()
def fit_head(head: nn.Linear, features: Tensor, labels: Tensor, class_weights: Tensor) -> None:
    """A logistic regression on the features. A random head's gradients would spoil the encoder (arXiv:2202.10054)."""
    common.say(f"fitting the head to the features of {len(features):,} images")
    features = features.to(head.weight)
    labels = labels.to(features.device)
    mean = features.mean(0)
    spread = (features - mean).norm(dim=1).mean() + 1e-8
    features = (features - mean) / spread  # so that one penalty suits every encoder
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(head(features), labels, class_weights, reduction="sum")
        loss = loss + 0.01 * head.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    head.weight.div_(spread)  # from here on it gets the features as they come
    head.bias.sub_(head.weight @ mean)


# ---- Unequal classes (--balance) ----


def weigh_classes(images: "Images", args: Namespace) -> Tensor:
    """(K,) weights in the loss. With --balance all classes weigh the same in sum, and the average image weighs 1."""
    counts = number_classes(images, args.classes).bincount(minlength=len(args.classes))
    present = counts[counts > 0]
    if args.balance:
        return len(images) / len(present) / counts.clamp(min=1)
    if present.max() >= 5 * present.min():
        sizes = f"classes have from {present.min().item():,} to {present.max().item():,} training images"
        common.remark(f"warning: {sizes}, so the small ones may be neglected: see balanced_top1, and try --balance")
    return torch.ones(len(counts))


# ---- Showing the mistakes ----


def report_classes(labels: Tensor, predicted: Tensor, classes: list[str]) -> None:
    """Each class's accuracy and most frequent confusions, with the worst class last. Of many, only the worst."""
    accuracies = class_accuracies(labels, predicted).tolist()
    ranked = sorted(labels.unique().tolist(), key=lambda label: -accuracies[label])
    if len(ranked) > READABLE:
        common.say(f"the worst 10 of {len(ranked):,} classes:")
        ranked = ranked[-10:]
    for label in ranked:
        guesses = predicted[labels == label]
        line = f"  {classes[label]:<16} {accuracies[label]:.3f} of {len(guesses)}"
        wrong = Counter(classes[guess] for guess in guesses.tolist() if guess != label)
        if wrong:
            line += "  taken for " + ", ".join(f"{name} ({count})" for name, count in wrong.most_common(3))
        common.say(line)


def draw_mistakes(images: "Images", rows: list[dict]) -> Image.Image:
    """The 24 most confident mistakes, eight to a row. `rows` has the prediction for each image."""
    wrong = [index for index, row in enumerate(rows) if row["prediction"] != row["true_label"]]
    worst = sorted(wrong, key=lambda index: -rows[index]["probability"])[:24]
    sheet = Image.new("RGB", (8 * 150, 24 + 200 * math.ceil(len(worst) / 8)), "white")
    ImageDraw.Draw(sheet).text((4, 4), f"{len(wrong):,} mistakes in {len(rows):,} images", "black", font_size=14)
    for place, index in enumerate(worst):
        row = rows[index]
        tile = Image.new("RGB", (144, 200), "white")  # which cuts off long names
        (pixels,) = take(images, torch.tensor([index]))
        tile.paste(ImageOps.pad(common.to_image(pixels), (144, 144)))
        caption = f"is {row['true_label']}\n{row['probability']:.0%} {row['prediction']}\n{row['file'][-20:]}"
        ImageDraw.Draw(tile).text((0, 146), caption, "black", font_size=12)
        sheet.paste(tile, (3 + place % 8 * 150, 24 + place // 8 * 200))
    return sheet


def draw_confusions(labels: Tensor, predicted: Tensor, classes: list[str]) -> Image.Image:
    """A row for each true class and a column for each predicted one, shaded by the share of the row."""
    side = 150 + 40 * len(classes)
    sheet = Image.new("RGB", (side, side), "white")
    pen = ImageDraw.Draw(sheet)
    for row, name in enumerate(classes):
        pen.text((4, 170 + 40 * row), name[:22], "black", anchor="lm", font_size=12)
    sheet.paste(sheet.crop((0, 150, 150, side)).rotate(90, expand=True), (150, 0))  # the same names head the columns
    pen.text((4, 4), "rows: true\ncolumns: predicted", "grey", font_size=12)
    for row in range(len(classes)):
        counts = predicted[labels == row].bincount(minlength=len(classes)).tolist()
        for column, count in enumerate(counts):
            x = 150 + 40 * column
            y = 150 + 40 * row
            shade = 245 - 170 * count // max(sum(counts), 1)
            pen.rectangle((x, y, x + 38, y + 38), (shade, 125 + shade // 2, 255))
            pen.text((x + 20, y + 20), str(count or ""), "black", anchor="mm", font_size=12)
    return sheet


def review(images: "Images", results: list[Tensor], classes: list[str]) -> tuple[list[dict], dict]:
    """Print the report on classes. Returns a row for each image, and pictures by name."""
    labels, predicted, probabilities = results
    report_classes(labels, predicted, classes)
    columns = zip(images.names, labels.tolist(), predicted.tolist(), probabilities.tolist(), strict=True)
    rows = [
        {"file": file, "true_label": classes[label], "prediction": classes[guess], "probability": probability}
        for file, label, guess, probability in columns
    ]
    pictures = {"mistakes": draw_mistakes(images, rows)}
    if len(classes) <= READABLE:
        pictures["confusions"] = draw_confusions(labels, predicted, classes)
    return rows, pictures


def save_review(run: common.RunFolder, rows: list[dict], pictures: dict[str, Image.Image]) -> None:
    if RANK == 0:
        with common.whole_file(run.folder / "predictions.jsonl") as stream:
            stream.writelines(f"{common.to_json(row)}\n".encode() for row in rows)
    for name, picture in pictures.items():
        run.picture(name, to_tensor(picture))


def export_review(folder: Path, use: str, rows: list[dict], pictures: dict[str, Image.Image]) -> None:
    """For --eval --to. Each file gets a mark, without which a later --eval would not replace it."""
    files = [folder / f"{name}.png" for name in pictures]
    mark = common.claim_outputs([folder / "predictions.jsonl", *files], use)
    rows[-1]["note"] = mark
    with common.whole_file(folder / "predictions.jsonl") as stream:
        stream.writelines(f"{common.to_json(row)}\n".encode() for row in rows)
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", mark)
    for file, picture in zip(files, pictures.values(), strict=True):
        with common.whole_file(file) as stream:
            picture.save(stream, "png", pnginfo=notes)


# ---- Use ----


@torch.no_grad()
def predict(model: Classifier, path: Path, args: Namespace) -> None:
    """Print a row for each image of a file or a folder. The ranks share the work."""
    model.eval()
    images = open_inputs(path, args)
    names = iter(images.names)

    def likeliest(inputs: Tensor, _: Tensor) -> tuple[Tensor, ...]:
        return model(inputs).softmax(1).topk(min(args.top or 1, len(args.classes)))

    for batch_chances, batch_labels in map_batches(likeliest, images):
        for chances, labels in zip(batch_chances.tolist(), batch_labels.tolist(), strict=True):
            pairs = zip(labels, chances, strict=True)
            guesses = [{"label": args.classes[label], "probability": chance} for label, chance in pairs]
            row = {"file": next(names), **guesses[0]}
            if args.top:
                row["top"] = guesses
            common.print_row(**row)


# ---- Labels ----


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


def refuse_doubtful_classes(train: "Images", classes: list[str]) -> None:
    """Those that are probably not what was meant."""
    if len(classes) > max(0.9 * len(train), 10):
        raise UserError("nearly every image has a label of its own, as measurements or ids do: give classes")
    spellings: dict[Any, str] = {}
    for name in classes:
        meaning: Any = name.casefold() if len(name) > 1 else name  # a and A may be two letters to tell apart
        with contextlib.suppress(ValueError):
            meaning = float(name)
        if spellings.setdefault(meaning, name) != name:
            raise UserError(f"the classes {spellings[meaning]} and {name} are two spellings of one: use one of them")
    folders = {Path(os.path.dirname(name)).parts[:2] for name in train.names}
    inner = sorted(parts for parts in folders if len(parts) == 2 and parts[0] in classes)
    if len({name for _, name in inner}) == len(folders) > len(classes):  # no image is loose, and no name comes twice
        problem = f"the classes may be folders such as {inner[0][0]}, or those in them, such as {'/'.join(inner[0])}"
        raise UserError(f"{problem}: give each class one flat folder, or give the classifier a --labels table")


def choose_classes(data: "Splits", args: Namespace) -> None:
    """Set args.classes unless a checkpoint has, and number every split's. A test without labels is dropped."""
    if "classes" not in args:
        args.classes = class_names(data["train"])
        refuse_doubtful_classes(data["train"], args.classes)
    if "test" in data and len(data) > 1 and set(data["test"].labels) == {""}:
        common.remark("test has no labels, so it is not scored")
        del data["test"]
    for split in [scored_split(data)] if args.eval else data:
        number_classes(data[split], args.classes)


# ---- Labels from a table (--labels) ----


def read_table(file: Path) -> list[list[str]]:
    """The rows that are not blank, all of one length. Cells are parted by the separator that most lines have."""
    try:
        lines = unicodedata.normalize("NFC", file.read_text("utf-8-sig")).splitlines(keepends=True)
        counts = Counter(mark for line in lines for mark in "\t;," if mark in line)
        separator = max("\t;,", key=counts.__getitem__) if counts else " "
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        rows = [[cell.strip() for cell in row] for row in reader]
    except (OSError, UnicodeError, csv.Error) as error:
        raise UserError(f"cannot read --labels {file} ({error}): give a CSV or TSV in the UTF-8 encoding") from None
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows if any(row)]


def read_tables(file: Path) -> list[list[str]]:
    """A table's rows. Those of val.csv and test.csv join those of a train.csv like them, with their split added."""
    rows = read_table(file)
    found = named_splits(other.stem for other in file.parent.glob(f"*{file.suffix}"))
    if found.get("train") != file.stem or not rows:
        return rows
    joined = []
    for split, stem in found.items():
        own = read_table(file.with_stem(stem))
        if split != "train" and own[:1] == rows[:1]:
            del own[0]  # the same headings
        elif split != "train" and own and (len(own[0]) != len(rows[0]) or own[0][0] == rows[0][0]):
            common.remark(f"passed over {file.with_stem(stem)}, which has other columns")
            continue
        joined += [[*row, split] for row in own]
    return joined if len(joined) > len(rows) else rows


def file_finder(files: list[str]) -> Callable[[str], list[str]]:
    """A function that gives those of the files that a cell names, with or without their folders and extension."""
    by_ending = defaultdict(list)
    for file in files:
        folder, name = unicodedata.normalize("NFC", file).split("/")[-2:]
        for form in (name, os.path.splitext(name)[0]):
            by_ending[form].append(file)
            by_ending[f"{folder}/{form}"].append(file)

    def find(cell: str) -> list[str]:
        path = cell.replace("\\", "/").removeprefix("./")
        found = by_ending.get("/".join(path.split("/")[-2:]), [])
        if len(found) > 1 and path.count("/") > 1:  # higher folders count only here, as they may be another machine's
            return [file for file in found if os.path.dirname(file).endswith(os.path.dirname(path))] or found
        return found

    return find


def choose_column(headings: list[str], possible: Iterable[int], likely: list[int], choice: str, flag: str) -> int:
    """The possible column that `flag` chose by its heading or its number from 1, or else the only likely one."""
    if choice:
        likely = [column for column in possible if choice in (headings[column], str(column + 1))]
    if len(likely) != 1:
        columns = ", ".join(f"{number} ({cell:.30})" for number, cell in enumerate(headings, 1))
        raise UserError(f"the table of --labels has the columns {columns}: choose with {flag}, by heading or number")
    return likely[0]


def match_table(files: list[str], known: set[str], args: Namespace) -> dict[str, tuple[str, str, str]]:
    """The label, the split and the group of each file that has a row. `known` has the classes that folders give."""
    rows = read_table(Path(args.labels)) if args.old_rules else read_tables(Path(args.labels))
    find = file_finder(files)
    hits = Counter(column for column, cells in enumerate(zip(*rows, strict=True)) for cell in set(cells) if find(cell))
    if not hits or len(rows[0]) < 2:
        form = "file names in one column and labels in another, parted by commas, semicolons, tabs or spaces"
        raise UserError(f"--labels {args.labels} labels no image of {args.data}: it needs {form}")
    headings = max(rows[:10], key=np.count_nonzero)  # not a title
    likely = [column for column in hits if 2 * hits[column] > max(hits.values())]  # a label may name a file by chance
    file_column = choose_column(headings, hits, likely, args.file_column, "--file-column")

    # The rows that name a file, which a title and a header do not, become four columns.
    matched = [row for row in rows if find(row[file_column])]
    columns = {column: cells for column, cells in enumerate(zip(*matched, strict=True)) if any(cells)}
    names = columns.pop(file_column)
    sides = ("train",) * len(names)
    for column in reversed(list(columns)):  # so the first of several counts
        is_titled = headings[column].lower() in ("split", "set", "subset", "partition")
        if len(named_splits(set(columns[column]))) + is_titled > 1 and not args.old_rules:
            sides = columns.pop(column)
    labels = choose_labels(matched, headings, columns, known, args)
    groupings = [cells for column, cells in columns.items() if re.fullmatch(GROUP_HEADING, headings[column].lower())]
    groupings = [cells for cells in groupings if cells != labels]
    groups = min(groupings, key=lambda cells: len(set(cells)), default=[""] * len(names))  # patients, not lesions

    found: dict[str, tuple[str, str, str]] = {}
    for name, label, side, group in zip(names, labels, sides, groups, strict=True):
        if not label:
            continue
        file, *alike = find(name)
        if alike:
            remedy = "name the folder in the table, or give --data the one folder that it is about"
            raise UserError(f"{name} in {args.labels} may be {file} or {alike[0]}: {remedy}")
        split = re.search(f"(?<![a-z]){SPLIT_LIKE}", side.lower())
        if not split:
            raise UserError(f"{args.labels} has {file} in the split `{side}`: call it train, val or test")
        entry = label, split[1], group or file
        if found.setdefault(file, entry) != entry:
            raise UserError(f"{args.labels} has {file} as both {found[file]} and {entry}: keep one of the rows")
    values = set().union(*columns.values()) - {""}
    body = itertools.dropwhile(values.isdisjoint, rows)  # a title and a header have none of them
    lost = sum(not find(row[file_column]) for row in body)
    common.remark(f"{args.labels}: labels for {len(found):,} images; {lost:,} rows without a file")
    return found


def choose_labels(rows: list, headings: list[str], columns: dict, known: set[str], args: Namespace) -> tuple:
    """Each row's label: the cells of one of these columns, or the marked heading if they are one-hot."""
    if not columns:
        raise UserError(f"--labels {args.labels} has nothing beside the names of the files: fill in their labels")
    marks = [column for column in columns if not re.fullmatch(GROUP_HEADING, headings[column].lower())]
    is_binary = {cell for column in marks for cell in columns[column]} <= {"", "0", "0.0", "1", "1.0"}
    if is_binary and len(marks) > 1 and headings not in rows and not args.label_column:
        marked = [[headings[column] for column in marks if row[column] in ("1", "1.0")] for row in rows]
        labels = tuple(names[0] if len(names) == 1 else "" for names in marked)
        if np.count_nonzero(labels) > 0.8 * (len(rows) - 1):  # independent columns have fewer
            return labels
    familiar = [column for column in columns if set(columns[column]) <= {*known, ""}]
    column = choose_column(headings, columns, familiar or list(columns), args.label_column, "--label-column")
    return columns[column]


def label_by_table(splits: "Splits", args: Namespace) -> "Splits":
    """In each split that the table mentions, its labels replace the folders', and files without one are left out."""
    folders = {split: images for split, images in splits.items() if isinstance(images.source, Path)}
    known = {label for images in folders.values() for label in images.labels}
    if not args.labels:
        common.refuse_idle(args, "label_column file_column", "without --labels")
        for images in folders.values():
            tables = [*Path(args.data).glob("*.[ct]sv"), *images.source.glob("*.txt")]
            if tables and set(images.labels) == {""} and images is not folders.get("test"):
                raise UserError(f"{images.source} has no class folders: make some, or give --labels {tables[0]}")
        return splits
    if args.eval and "data" in args.given and "labels" not in args.given and "" not in known:
        return splits  # the run's table is not about other data, which has its own labels
    files = {split: [os.path.abspath(images.source / key) for key in images.keys] for split, images in folders.items()}
    by_file = match_table(list(itertools.chain(*files.values())), known, args)
    for split, images in folders.items():
        labels, sides, groups = np.array([by_file.get(file, ["", "", ""]) for file in files[split]], object).T
        has_label = labels != ""
        if not has_label.any():
            continue
        common.remark(f"{images.source}: {(~has_label).sum():,} files without a row or a label are left out")
        parts = {split: has_label}
        if split == "train" and "train" in sides:  # a split's folder overrules its rows
            parts = {side: sides == side for side in SPLITS if side in sides and (side == split or side not in folders)}
        for side, rows in parts.items():
            splits[side] = replace(images, keys=images.keys[rows], labels=labels[rows], groups=groups[rows])
    return splits


# ---- Entry points ----


def load_model(checkpoint: str | Path, device: str | torch.device = "cpu") -> Classifier:
    """The trained model in eval mode, from (B, C, H, W) pixels of 0 to 1 to logits. It needs no process group."""
    args = parse_args([f"--checkpoint={checkpoint}"])
    with torch.random.fork_rng([]):  # building it seeds torch
        model: Any = build_model(args, torch.device(device))
    model.load_state_dict(common.load_checkpoint(checkpoint)["model"])
    model.preprocess = functools.partial(preprocess, args, device)
    model.classes = args.classes
    return model.eval()


def main(argv: list[str] | None = None) -> None:
    with common.processes() as device:
        args = parse_args(argv)
        args.precision = common.choose_precision(args.precision, device)
        if not args.use:
            return train(args, device)
        checkpoint = common.load_checkpoint(args.checkpoint, args.script)
        model = build_model(args, device)
        model.load_state_dict(checkpoint["model"])
        if args.eval:
            data = open_data(open_datasets(args), args)
            choose_classes(data, args)
            split = scored_split(data)
            metrics, results = evaluate(model, data[split], args)
            rows, pictures = review(data[split], results, args.classes)
            if args.to and RANK == 0:
                export_review(Path(args.to), args.use, rows, pictures)
            common.print_row(step=checkpoint["step"], split=split, **metrics)
        else:
            predict(model, Path(args.predict), args)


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
