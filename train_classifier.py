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
The method ends with `train`. After it come the optimisers, the options, the use and the data.
"""

import contextlib
import copy
import csv
import gzip
import hashlib
import math
import os
import re
import unicodedata
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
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
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.functional import normalize, to_pil_image, to_tensor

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
    summary = __doc__.split("\n\n")[0]
    parser = ArgumentParser(description=summary, formatter_class=ArgumentDefaultsHelpFormatter, allow_abbrev=False)
    parser.fromfile_prefix_chars = "@"
    parser.convert_arg_line_to_args = common.split_flags  # type: ignore[method-assign, assignment]
    count = number(int, 1)
    whole = number(int, 0)
    size = number(int, 1, 2**16)
    few = number(int, 0, 256)
    amount = number(float, 0, 1e9)

    add = parser.add_argument_group("the experiment (names the run folder; cannot change within a run)").add_argument
    add("--data", type=data_source, default="glyphs", help=f"glyphs, {', '.join(NAMED_SETS)}, a folder or a .npz")
    add("--labels", type=Path, metavar="TABLE", help="a CSV or TSV with the names of --data's files and their labels")
    add("--label-column", help="of that table, by heading or by number from 1; None: the only one that it can be")
    add("--file-column", help="likewise, for the names of the files")
    add("--val-fraction", type=number(float, 0, 1), default=0.1, help="share of train held out if there is no val")
    add("--image-size", type=size, help=f"None: the data's own up to 128, else {PHOTO_SIZE}, or 224 for torchvision")
    add("--centre-crop", action="store_true", help="cut an image of another shape to fit, rather than stretch it")
    add("--pixel-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="of image files with over 8 bits")
    add("--batch-size", type=size, default=64, help="samples per update over all processes")
    add("--lr", type=amount, help=f"peak learning rate; None: by optimiser, as (rate, decay) in {RECIPES}")
    add("--schedule", choices=["trapezoid", "cosine", "constant"], default="trapezoid", help="of the learning rate")
    add("--warmup", type=whole, metavar="STEPS", help="over which the rate rises; None: a twentieth of the run")
    add("--weight-decay", type=amount, help="of matrices; None: see --lr")
    add("--clip", type=amount, default=0.0, help="largest gradient norm; 0 for no clipping")
    add("--seed", type=whole, default=0, help="of the weights, the order of the data and every random draw")
    add("--init", metavar="FILE", help="start from a classifier's or BYOL's checkpoint, or a torchvision state dict")
    add("--pretrained", action="store_true", help="start from torchvision's default weights for --model, or resnet18")
    add(
        "--fine-tune",
        action=BooleanOptionalAction,
        help=f"fit the head first, keep BatchNorm's statistics, and default to {FINE_EPOCHS} epochs at a gentle --lr; "
        "None: for a torchvision model past 64 pixels, with --pretrained, or --init without --lr",
    )
    add("--freeze", action="store_true", help="train the head alone: a linear probe")
    add("--model", help="small, tiny, or a torchvision name; None: --init's, resnet18 if --pretrained, else small")
    add("--width", type=size, help="channels of the first stage of small or tiny; None: that of --init, else 32")
    add(
        "--small-stem", action=BooleanOptionalAction, help="halve the first stride; None: as trained, else to 64 pixels"
    )
    add("--optimizer", choices=RECIPES, help="None: muon, or adamw with --init or --pretrained")
    add("--balance", action="store_true", help="weigh images so that every class counts the same in the loss")
    add("--smoothing", type=number(float, 0, 1), default=0.1, help="share of a target that is spread over all classes")
    add("--crop", type=number(float, 0.01, 1), help="least area of a resized crop; None: 0.35 from 64 pixels, else 1")
    add("--shift", type=few, help="in pixels; None: below 64 pixels, one for every 4 epochs, up to side / 14")
    add("--flip", action=BooleanOptionalAction, help=f"mirror at random; None: for {', '.join(MIRRORED_SETS)}")
    add("--erase", type=number(float, 0, 1), default=0.0, help="chance that a box of an image is greyed out")
    add("--mixup", type=amount, default=0.0, help="alpha of mixup; 0 for none")
    add("--cutmix", type=amount, default=0.0, help="alpha of CutMix; 0 for none")
    add("--ema", type=number(float, 0, 1), default=0.0, help="decay of a weight average that is the result; 0 for none")
    add("--patience", type=whole, default=0, help="stop after this many evaluations without a gain; 0: never")
    experiment = vars(parser.parse_args([]))  # so a new flag that changes the result belongs above this line

    add = parser.add_argument_group("how it runs").add_argument
    add("--steps", type=count, help=f"length in updates; None: --epochs, or {STEPS} within 1 to {EPOCHS} epochs")
    add("--epochs", type=count, help="length in passes over the data")
    add("--out", metavar="DIR", help="the run folder; None: runs/<script>-<the experiment's non-default settings>")
    add("--fresh", action="store_true", help="move the run that is in the folder aside, and start anew")
    add("--check-data", action="store_true", help="first read all of data that streams, and name every bad image")
    add("--data-dir", type=Path, default="data", metavar="DIR", help="where named sets lie")
    add("--download", action="store_true", help="fetch a named set that is missing")
    add("--precision", choices=["auto", *common.DTYPES], default="auto", help="auto: bf16 where native, else fp32")
    add("--compile", action="store_true", help="use torch.compile")
    add("--workers", type=few, default=common.WORKERS, help="decoding processes of each rank, for large data")
    add("--log-every", type=whole, default=100, help="steps between train rows; 0: only at the end")
    add("--eval-every", type=whole, help="in steps; 0: only at the end; None: 500, or fewer to suit --patience")
    add("--save-every", type=whole, default=500, help="steps between saves, besides those at evaluations and stops")
    add("--keep-every", type=whole, default=0, help="steps between numbered checkpoints; 0: none")
    add("--checkpoint", metavar="FILE", help="take model and settings from here, to use it or to go on training")
    add("--accumulate", type=count, default=1, help="micro-batches that each process splits its samples into")

    uses = parser.add_argument_group("using a trained model")
    add = uses.add_mutually_exclusive_group().add_argument
    add("--eval", action="store_true", help="print the metrics on test, or else on val")
    add("--predict", metavar="PATH", help="print the class of an image, or of each in a folder or an array file")
    uses.add_argument("--to", metavar="DIR", help="where --eval writes its predictions and pictures; None: nowhere")
    uses.add_argument("--top", type=count, metavar="K", help="add the K likeliest labels to each row of --predict")
    # Each use, and the other flags that it reads. Any further one is refused.
    reads = {"eval": f"{DATA_FLAGS} labels label_column file_column to", "predict": f"{IMAGE_FLAGS} top"}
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


def open_experiment(args: Namespace, device: torch.device) -> tuple["Splits", dict[str, Any]]:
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
        args.model = args.model or "resnet18"
    resumed = "classes" in args  # no flag sets them, so they came from a checkpoint
    weights = read_init(args) if trained and not resumed else {}
    args.model = args.model or "small"
    is_torchvision = args.model not in OWN_MODELS
    common.refuse_idle(args, "width" if is_torchvision else "small_stem", f"on --model {args.model}")
    photo_size = 224 if is_torchvision else PHOTO_SIZE
    if args.pretrained and weights:
        photo_size = published_transform(args.model).crop_size[0]
    data = open_classes(args, device, photo_size)  # sets args.channels and args.image_size
    count = len(data["train"])
    side = max(image_shape(args)[1:])
    if args.fine_tune is None:  # chosen for a trained torchvision model on photographs, unless the user has a recipe
        own_recipe = args.init and args.lr is not None  # which may need BatchNorm to be stable
        args.fine_tune = bool(weights) and is_torchvision and side > 64 and not own_recipe
    args.optimizer = args.optimizer or ("adamw" if trained else "muon")
    lr, weight_decay = RECIPES[args.optimizer]
    if args.fine_tune:  # SGD's steps follow the gradient, and those of the others only the rate
        lr = 1e-3 if args.freeze or args.optimizer == "sgd" else gentle_rate(weights)
    args.steps = run_length(args, count, FINE_EPOCHS if args.fine_tune else EPOCHS)
    epochs = args.steps * args.batch_size // count
    defaults = {
        "classes": class_names(data),
        "published": False,  # whether the weights come from torchvision's, and so expect their pixels
        "width": 32,
        "eval_every": min(500, math.ceil(args.steps / 20)) if args.patience else 500,
        "small_stem": side <= 64,
        "lr": lr,
        "weight_decay": weight_decay,
        "crop": 1 if side < 64 else 0.35,
        # Shifts slow down learning, and pay only once the images are seen again and again.
        "shift": min(side // 14, epochs // 4) if side < 64 else 0,
        "flip": args.data in MIRRORED_SETS,
    }
    for name, value in defaults.items():
        if getattr(args, name, None) is None:
            setattr(args, name, value)
    check_classes(data, args)
    if len(args.classes) < 2:
        raise UserError(f"{args.data} has the single class {args.classes[0]}: give a folder that holds at least two")
    if args.patience and "val" not in data:
        raise UserError("--patience needs a val split: raise --val-fraction")
    return data, weights


# ---- Model ----


def small_encoder(width: int) -> nn.Sequential:
    """Three stages, each at half the side and twice the width of the one before, and a global average."""
    layers = nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1, bias=False),
        nn.MaxPool2d(2, ceil_mode=True),  # a stride would lose fine texture here
    )
    for stride in (1, 2, 1, 2, 1):
        layers.append(nn.BatchNorm2d(width))
        layers.append(nn.SiLU())
        layers.append(nn.Conv2d(width, stride * width, 3, stride, padding=1, bias=False))
        width *= stride
    return layers.extend([nn.BatchNorm2d(width), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()])


def tiny_encoder(width: int, size: tuple[int, ...]) -> tuple[nn.Module, int]:
    """For small centred images of this (H, W). Flattening keeps where a feature lies, which an average would forget."""
    layers = nn.Sequential()
    for inputs, outputs in [(3, width), (width, 2 * width), (2 * width, 4 * width)]:
        layers.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
        layers.append(nn.MaxPool2d(2, ceil_mode=True))  # first, which leaves the next two a quarter of the work
        layers.append(nn.BatchNorm2d(outputs))
        layers.append(nn.SiLU())
    places = math.prod(math.ceil(side / 8) for side in size)
    features = 8 * width
    hidden = nn.Linear(4 * width * places, features, bias=False)
    return layers.extend([nn.Flatten(), hidden, nn.BatchNorm1d(features), nn.SiLU()]), features


def torchvision_encoder(name: str, side: int, small_stem: bool, published: bool) -> nn.Module:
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
    if small_stem and isinstance(stem, nn.Conv2d) and stem.stride[0] in (2, 4):
        stem = nn.Conv2d(3, stem.out_channels, 3, stem.stride[0] // 2, padding=1, bias=stem.bias is not None)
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
    statistics = torch.tensor([MEAN, STD])
    mean, std = statistics.to(images.device, non_blocking=True)
    pixels = (images.movedim(1, 3) - mean) / std  # (B, H, W, 3)
    return pixels.contiguous().movedim(3, 1)  # (B, 3, H, W), with the channels last in memory


class Classifier(nn.Module):
    """A linear head on an encoder, which may be any module that turns (B, 3, H, W) images into (B, features).

    To try another encoder, return it from build_encoder. The script calls only `forward`; --freeze and --init also
    rely on the names `encoder` and `head`.
    """

    def __init__(self, encoder: nn.Module, features: int, classes: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(features, classes)

    def forward(self, images: Tensor) -> Tensor:
        """(B, K) logits, from pixels that are 0 to 1: they are standardised here."""
        features = self.encoder(standardize(images))
        return self.head(features).float()


# ---- Augmentation ----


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


def augment(images: Tensor, labels: Tensor, least_area: float, args: Namespace) -> tuple[Tensor, Tensor]:
    """Inputs and (B, K) target probabilities."""
    count = args.batch_size
    targets = F.one_hot(labels, len(args.classes)).float()
    if least_area < 1 or args.shift or args.flip:
        images = random_crop(images, count, least_area, args.shift, args.flip)
    if args.erase:
        chance, size = uniform(2, count, images)
        area = (chance < args.erase) * (0.02 + 0.31 * size)  # 2% to 33% of an image, or none of it
        images = images.masked_fill(random_boxes(images, count, area), 0.45)
    if args.mixup or args.cutmix:
        return mix(images, targets, count, args.mixup, args.cutmix)
    return images, targets


# ---- Evaluation ----


@torch.no_grad()
def evaluate(model: Classifier, images: "Images", args: Namespace) -> tuple[dict[str, float], Tensor, Tensor]:
    """The metrics, and for each image the predicted class and its probability."""
    model.eval()
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)  # each rank has its own BatchNorm statistics, and rank 0's are the ones saved
    device = next(model.parameters()).device
    means = common.Means()
    labels = class_numbers(images, args).to(device)
    guesses = [labels[:0]]  # for a rank that gets no image
    chances = [labels[:0].float()]
    batches = own_batches(images)
    for indices, pixels in zip(batches, load(images, batches, args.workers, device), strict=True):
        inputs = pixels / 255
        truth = labels[indices]
        logits = model(inputs)
        ranked = logits.topk(min(5, logits.shape[1])).indices  # (B, 5), the likeliest class first
        hits = (ranked == truth[:, None]).double()
        means.add(len(truth), top1=hits[:, 0].mean(), top5=hits.sum(1).mean(), loss=F.cross_entropy(logits, truth))
        guesses.append(ranked[:, 0])
        chances.append(logits.softmax(1).amax(1))
    # Each rank has seen only its share of the images, and the figures by class need them all.
    predicted = common.gather(torch.cat(guesses), len(images)).cpu()
    probabilities = common.gather(torch.cat(chances), len(images)).cpu()
    balanced = class_accuracies(labels.cpu(), predicted).nanmean().item()
    return means.result() | {"balanced_top1": balanced}, predicted, probabilities


def class_accuracies(labels: Tensor, predicted: Tensor) -> Tensor:
    """The share of each class's images that were recognised. NaN for a class that has none."""
    return labels.bincount((predicted == labels).double()) / labels.bincount()


def validate(model: Classifier, data: "Splits", run: common.RunFolder) -> None:
    """Log a val row, and keep the best weights."""
    if "val" in data:
        metrics, _, _ = evaluate(model, data["val"], run.args)
        is_best = run.log_val(metrics)
        if is_best:
            run.save("best.pt")


# ---- Training ----


def build_encoder(args: Namespace) -> tuple[nn.Module, int]:
    """The encoder of --model, and the number of features that it gives."""
    names = [*OWN_MODELS, *torchvision.models.list_models(torchvision.models)]
    if args.model not in names:
        raise UserError(f"there is no --model {args.model}: choose from {', '.join(names)}")
    _, height, width = image_shape(args)
    blank = torch.zeros(1, 3, height, width).to(memory_format=torch.channels_last)  # as training inputs are
    if args.model == "small":
        small = small_encoder(args.width).eval()
        return small, small(blank).shape[1]
    try:
        encoder = torchvision_encoder(args.model, height, args.small_stem, args.published).eval()
        return encoder, encoder(blank).shape[1]
    except (RuntimeError, AssertionError):
        raise UserError(f"--model {args.model} cannot take {height} x {width} images: try --image-size 224") from None


def build_model(args: Namespace, device: torch.device) -> Classifier:
    common.seed_step(args.seed, 0)
    if args.model == "tiny":
        encoder, features = tiny_encoder(args.width, image_shape(args)[1:])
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
    data, weights = open_experiment(args, device)
    labels = class_numbers(data["train"], args)
    class_weights = weigh_classes(labels, args).to(device)  # all 1 without --balance
    labels = labels.to(device)
    live = build_model(args, device)  # the weights that are trained
    if weights:
        has_head = take_encoder(live, weights, args)
        if args.fine_tune and not has_head:
            fit_head(live, data["train"], labels, class_weights, args)
    model = copy.deepcopy(live) if args.ema else live  # the result: what is evaluated, and saved as `model`
    ddp_model = distribute(live, args, device)
    optimizer = build_optimizer(live, args)
    scaler = torch.GradScaler(device.type, enabled=args.precision == "fp16")
    autocast = common.autocast(args.precision, device)

    # By the fingerprint and the ids, a resume notices changed data, and trained images that have moved into val.
    run = common.RunFolder(args, fingerprint(data), best="top1", ids=identities(data))
    # These are what a checkpoint holds. If the folder has one, they and run.step are restored from it.
    run.resume(model=model, live=live, optimizer=optimizer, scaler=scaler)
    if run.due(args.eval_every) and not run.evaluated:  # the run was stopped in this evaluation
        validate(model, data, run)

    steps = range(run.step + 1, args.steps + 1)
    # least_area is --crop, or 1 where the loader has cropped the photographs already.
    batches, least_area = training_batches(data["train"], args, steps.start, views=1, device=device)
    order = batch_order(data["train"], steps, args)  # the indices of those batches
    for step in steps:
        if out_of_patience(run):  # here, so that the evaluation before the loop counts too
            break
        run.begin_step(step)  # SIGTERM and Ctrl-C now wait for the end of the step
        common.seed_step(args.seed, step)
        # On a bad image, next_batch saves the step before and ends the run.
        images = run.next_batch(batches)[0] / 255  # the only view
        indices = next(order).to(device, non_blocking=True)
        inputs, targets = augment(images, labels[indices], least_area, args)
        if step == 1:
            run.picture("inputs", torchvision.utils.make_grid(inputs[:64]))

        common.seed_step(args.seed, step, RANK)  # dropout must differ between ranks
        live.train(not (args.freeze or args.fine_tune))  # both keep the BatchNorm statistics that came with the weights
        optimizer.zero_grad()
        for micro_batch, sync_gradients in micro_batches(len(inputs), args.accumulate):
            ddp_model.require_backward_grad_sync = sync_gradients  # False is what no_sync() sets
            with autocast:
                logits = ddp_model(inputs[micro_batch])
            nats = F.cross_entropy(logits, targets[micro_batch], label_smoothing=args.smoothing, reduction="none")
            if args.balance:  # by image: cross_entropy's `weight` would smooth every target towards the rare classes
                nats = nats * (targets[micro_batch] @ class_weights)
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
        if keeping:
            run.save(f"step_{step:07d}.pt")
        if stopping or validating or keeping or run.due(args.save_every):
            run.save("last.pt")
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
        metrics, predicted, probabilities = evaluate(model, data[split], args)
        if split == "test":
            run.log_row("test", metrics)
        rows, pictures = review(data[split], predicted, probabilities, args)
        save_review(run, rows, pictures)
    run.finish("--predict IMAGES")  # saves last.pt as finished


def micro_batches(count: int, accumulate: int) -> Iterator[tuple[slice, bool]]:
    """Nearly equal parts of `count` samples, each with whether DDP exchanges gradients after it: once a step."""
    end = 0
    for part in range(accumulate):
        start = end
        end += len(range(part, count, accumulate))
        is_last = part == accumulate - 1
        yield slice(start, end), is_last and WORLD > 1  # a process alone has nobody to exchange with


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


# ---- Starting from other weights (--init, --pretrained, --fine-tune) ----


def read_pretrained(name: str) -> dict[str, Tensor]:
    """torchvision's default weights for a model, from its cache. The first process of each node downloads them."""
    if name not in torchvision.models.list_models(torchvision.models):
        raise UserError(f"torchvision has no weights for --model {name}: give one of its classifiers, such as resnet18")
    url = torchvision.models.get_model_weights(name)["DEFAULT"].url
    file = Path(torch.hub.get_dir(), "checkpoints", os.path.basename(url))
    problems = []
    if os.getenv("LOCAL_RANK", "0") == "0" and not file.exists():
        try:
            torch.hub.load_state_dict_from_url(url, check_hash=True, weights_only=True)
        except Exception as error:  # a network can fail in many ways
            problems.append(f"cannot download {url} ({error}): fetch it elsewhere, and put it at {file}")
    common.fail_together(problems)  # the others wait here
    weights, _ = common.read_weights(str(file))
    # DenseNet's files are older than the names of its layers.
    return {re.sub(r"(denselayer\d+\.\w+)\.([12])", r"\1\2", key): value for key, value in weights.items()}


def read_init(args: Namespace) -> dict[str, Any]:
    """The weights to start from, under this model's names. Also sets in `args` what they tell of their encoder.

    The key "classes" holds their class names, by which take_encoder decides whether their head fits.
    """
    weights, settings = common.read_weights(args.init) if args.init else (read_pretrained(args.model), {})
    if not settings:  # another program's
        settings = {"small_stem": has_small_stem(weights), "published": True}
        weights = {f"encoder.{name}": value for name, value in weights.items()}
    for name in ("model", "width", "small_stem", "image_size", "published"):
        if name in settings and getattr(args, name, None) is None:
            setattr(args, name, settings[name])
    return weights | {"classes": settings.get("classes")}


def has_small_stem(weights: dict[str, Tensor]) -> bool:
    """Whether these are the weights of a ResNet whose stem is 3 x 3, and not the stock 7 x 7."""
    return weights.keys() >= {"conv1.weight", "layer1.0.conv1.weight"} and weights["conv1.weight"].shape[-1] == 3


def take_encoder(model: nn.Module, weights: dict[str, Any], args: Namespace) -> bool:
    """The encoder must fit exactly. The head is taken only if it was trained on the same classes: returns whether."""

    def encoder_shapes(state: dict) -> dict:
        """Without BatchNorm's scalar counters, which old files lack."""
        return {name: value.shape for name, value in state.items() if name.startswith("encoder.") and value.ndim}

    source = args.init or "--pretrained"
    if weights.pop("classes", None) != args.classes:
        weights = {name: value for name, value in weights.items() if not name.startswith("head.")}
    own = encoder_shapes(model.state_dict())
    given = encoder_shapes(weights)
    unfit = [name for name in own if given.get(name) != own[name]]
    spare = [name for name in given if name not in own]
    # A torchvision file may have auxiliary heads to spare, and the weight and bias of its last layer.
    if unfit or sum("aux" not in name.lower() for name in spare) > 2:
        found = f"{len(unfit)} tensors missing or of another shape, {len(spare)} spare; such as {unfit[:1] + spare[:1]}"
        remedy = "give its own --model, --width, --small-stem and --image-size"
        raise UserError(f"{source} does not fit --model {args.model} ({found}): {remedy}")
    return "head.weight" not in common.take_weights(model, weights, source)


def gentle_rate(weights: dict[str, Any]) -> float:
    """An Adam rate in proportion to the weights, whose size differs tenfold between the recipes that train them."""
    sizes = [value.float().std().item() for value in weights.values() if getattr(value, "ndim", 0) > 1]
    return float(f"{0.003 * np.median(sizes or [0]):.1g}")


@torch.no_grad()
def fit_head(model: Classifier, images: "Images", labels: Tensor, class_weights: Tensor, args: Namespace) -> None:
    """A logistic regression on the features. A random head's gradients would spoil the encoder (arXiv:2202.10054)."""
    model.eval()
    indices = torch.randperm(len(images), generator=common.generator(args.seed))[:5000]
    batches = indices.split(images.batch_size)
    common.say(f"fitting the head to the features of {len(indices):,} images")
    own = load(images, batches[RANK::WORLD], args.workers, labels.device)
    encoded = (model.encoder(standardize(pixels / 255)).cpu() for pixels in own)
    features = torch.cat(list(common.in_turn(encoded, len(batches)))).to(labels.device)
    mean = features.mean(0)
    spread = (features - mean).norm(dim=1).mean() + 1e-8
    features = (features - mean) / spread  # so that one penalty suits every encoder
    head = model.head
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(head(features), labels[indices], class_weights, reduction="sum")
        loss = loss + 0.01 * head.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    head.weight.div_(spread)  # from here on it gets the features as they come
    head.bias.sub_(head.weight @ mean)


# ---- Unequal classes (--balance) ----


def weigh_classes(labels: Tensor, args: Namespace) -> Tensor:
    """(K,) weights in the loss. With --balance all classes weigh the same in sum, and the average image weighs 1."""
    counts = labels.bincount(minlength=len(args.classes))
    present = counts[counts > 0]
    if args.balance:
        return len(labels) / len(present) / counts.clamp(min=1)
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
        tile.paste(ImageOps.pad(to_pil_image(images[torch.tensor([index])][0]), (144, 144)))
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


def review(images: "Images", predicted: Tensor, probabilities: Tensor, args: Namespace) -> tuple[list[dict], dict]:
    """Print the report on classes. Returns a row for each image, and pictures by name."""
    labels = class_numbers(images, args)
    classes = args.classes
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
        with run.open("predictions.jsonl") as stream:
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
    device = next(model.parameters()).device
    images = open_inputs(path, args)
    names = iter(images.names)

    def likeliest(pixels: Tensor) -> list:
        best = model(pixels / 255).softmax(1).topk(min(args.top or 1, len(args.classes)))
        return list(zip(best.indices.tolist(), best.values.tolist(), strict=True))

    for batch in map_batches(likeliest, images, args.workers, device):
        for labels, chances in batch:
            pairs = zip(labels, chances, strict=True)
            guesses = [{"label": args.classes[label], "probability": chance} for label, chance in pairs]
            row = {"file": next(names), **guesses[0]}
            if args.top:
                row["top"] = guesses
            common.print_row(**row)


# ---- Crops of photographs ----


class Crops(Dataset):
    """Random resized crops of original photographs. A seed and B indices give (views, B, C, H, W) uint8."""

    def __init__(self, images: "Images", least_area: float, views: int) -> None:
        self.images = images
        self.least_area = least_area
        self.views = views

    def __getitem__(self, job: tuple[int, Tensor]) -> Tensor:
        seed, indices = job
        channels, *size = self.images.shape
        least_side = round(max(size) / math.sqrt(self.least_area))  # at which the smallest crop still has full detail
        crops = []
        with torch.random.fork_rng([]):  # without workers, the seeding would disturb the training step's draws
            for index, picture in zip(indices.tolist(), self.images.pictures(indices, least_side), strict=True):
                torch.default_generator.manual_seed(common.hash32(seed, index))
                picture = picture.convert("L" if channels == 1 else "RGB")
                stretch = 1 if self.images.centre_crop else picture.width / picture.height  # as evaluation sees it
                crop = RandomResizedCrop(size, (self.least_area, 1), (stretch * 3 / 4, stretch * 4 / 3))
                crops.append([np.atleast_3d(crop(picture)) for _ in range(self.views)])
        return torch.from_numpy(np.array(crops)).permute(1, 0, 4, 2, 3)  # from (B, views, H, W, C)


def training_batches(
    images: "Images", args: Namespace, first: int, views: int, device: torch.device
) -> tuple[Iterator[Tensor], float]:
    """The (views, B, C, H, W) batches from step `first` on, and the least area of the crop that is left to do."""
    steps = range(first, args.steps + 1)
    order = batch_order(images, steps, args)
    if images.held is None and args.crop < 1 and max(images.shape) >= 64:
        # Streamed photographs are cropped as they are decoded, while they still have their detail and their edges.
        seeds = (common.hash32(args.seed, step) for step in steps)
        jobs = zip(seeds, order, strict=True)
        return load(Crops(images, args.crop, views), jobs, args.workers, device), 1
    batches = load(images, order, args.workers, device)
    return (pixels.expand(views, *pixels.shape) for pixels in batches), args.crop


# ---- Labels ----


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


def check_classes(data: "Splits", args: Namespace) -> None:
    """Fail now rather than in the last evaluation, and warn of classes that have no training image."""
    numbers = {split: class_numbers(images, args) for split, images in data.items()}
    if not args.old_rules:
        refuse_doubtful_classes(data["train"], args.classes)
    counts = numbers["train"].bincount(minlength=len(args.classes))
    untrained = [name for name, count in zip(args.classes, counts, strict=True) if not count]
    if untrained:
        some = ", ".join(untrained[:20])
        common.remark(f"warning: {len(untrained)} classes are never trained on ({some}): add images of them")


def drop_unlabelled_test(data: "Splits") -> "Splits":
    test = data.get("test")
    if test and (test.labels is None or set(test.labels) == {""}):
        if len(data) == 1:
            raise UserError("test is the only split, and has no labels to score: give its images their classes")
        common.remark("test has no labels, so it is not scored")
        del data["test"]
    return data


# ---- Labels from a table (--labels) ----


def read_table(file: Path) -> list[list[str]]:
    """The rows that are not blank, all of one length. Cells are parted by the separator that most lines have."""
    try:
        text = unicodedata.normalize("NFC", file.read_text("utf-8-sig"))
        lines = text.split("\n")
        marks = [mark for mark in "\t;," if mark in text] or [" "]
        separator = max(marks, key=lambda mark: sum(mark in line for line in lines))
        reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=True)
        rows = [[cell.strip() for cell in row] for row in reader]
    except (OSError, UnicodeError, csv.Error) as error:
        raise UserError(f"cannot read --labels {file} ({error}): give a CSV or TSV in the UTF-8 encoding") from None
    width = max(map(len, rows))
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


def choose_column(rows: list[list[str]], candidates: list[int], choice: str | None, flag: str) -> int:
    """The column that `flag` chose by its heading or its number from 1, or else the only candidate."""
    width = len(rows[0])
    if choice:
        headed = [column for row in rows[:10] for column in range(width) if row[column] == choice]
        candidates = [int(choice) - 1] if choice.isdecimal() else headed
    if len(set(candidates)) == 1 and candidates[0] in range(width):
        return candidates[0]
    first = max(rows[:10], key=lambda row: sum(map(bool, row)))  # not a title
    columns = ", ".join(f"{number} ({cell:.30})" for number, cell in enumerate(first, 1))
    raise UserError(f"the table of --labels has the columns {columns}: choose with {flag}, by heading or number")


def match_table(files: list[str], known: set[str], args: Namespace) -> dict[str, tuple[str, str, str]]:
    """The label, the split and the group of each file that has a row. `known` has the classes that folders give."""
    rows = read_table(Path(args.labels)) if args.old_rules else read_tables(Path(args.labels))
    find = file_finder(files)
    hits = [sum(bool(find(cell)) for cell in set(cells)) for cells in zip(*rows, strict=True)]
    if len(hits) < 2 or not any(hits):
        form = "file names in one column and labels in another, parted by commas, semicolons, tabs or spaces"
        raise UserError(f"--labels {args.labels} labels no image of {args.data}: it needs {form}")
    # Labels such as 0 and 1 may happen to be the names of a few files.
    candidates = [column for column, count in enumerate(hits) if 2 * count > max(hits)]
    file_column = choose_column(rows, candidates, args.file_column, "--file-column")
    matched = [row for row in rows if find(row[file_column])]  # which leaves out a title and a header
    values = {column: {row[column] for row in matched} - {""} for column in range(len(hits))}
    filled = [column for column in values if values[column] and column != file_column]

    headings = max(rows[:10], key=lambda row: sum(map(bool, row)))  # not a title
    titled = [column for column in filled if headings[column].lower() in ("split", "set", "subset", "partition")]
    splits = [column for column in filled if len(named_splits(values[column])) + (column in titled) > 1]
    if args.old_rules:
        splits = []
    others = [column for column in filled if column not in splits]
    if not others:
        raise UserError(f"--labels {args.labels} has nothing beside the names of the files: fill in their labels")
    label_of = label_reader(rows, headings, {column: values[column] for column in others}, known, args)
    labels = set(map(label_of, matched)) - {""}
    groups = [column for column in filled if re.fullmatch(GROUP_HEADING, headings[column].lower())]
    groups = [column for column in groups if values[column] != labels]
    groups.sort(key=lambda column: len(values[column]))  # a patient may have several lesions

    found: dict[str, tuple[str, str, str]] = {}
    for row in filter(label_of, matched):
        file, *alike = find(row[file_column])
        if alike:
            remedy = "name the folder in the table, or give --data the one folder that it is about"
            raise UserError(f"{row[file_column]} in {args.labels} may be {file} or {alike[0]}: {remedy}")
        split = re.search(f"(?<![a-z]){SPLIT_LIKE}", row[splits[0]].lower() if splits else "train")
        if not split:
            raise UserError(f"{args.labels} has {file} in the split `{row[splits[0]]}`: call it train, val or test")
        group = row[groups[0]] if groups else ""
        entry = label_of(row), split[1], group or file
        if found.setdefault(file, entry) != entry:
            raise UserError(f"{args.labels} has {file} as both {found[file]} and {entry}: keep one of the rows")
    start = next(index for index, row in enumerate(rows) if row == matched[0] or label_of(row) in labels)  # no header
    lost = len(rows) - start - len(matched)
    common.remark(f"{args.labels}: labels for {len(found):,} images; {lost:,} rows without a file")
    return found


def label_reader(rows: list, headings: list[str], values: dict[int, set], known: set[str], args: Namespace) -> Callable:
    """A function that gives a row's label. `values` has the cells of each column that may hold labels."""

    def marked_heading(row: list[str]) -> str:
        marked = [headings[column] for column in values if row[column] in ("1", "1.0")]
        return marked[0] if len(marked) == 1 else ""

    is_binary = len(values) > 1 and set().union(*values.values()) <= {"0", "0.0", "1", "1.0"}
    has_headings = all(headings[column] not in values[column] for column in values)
    is_one_hot = sum(map(bool, map(marked_heading, rows))) > 0.8 * (len(rows) - 2)  # independent columns have fewer
    if is_binary and has_headings and is_one_hot and not args.label_column:
        return marked_heading
    familiar = [column for column in values if values[column] <= known]
    column = choose_column(rows, familiar or list(values), args.label_column, "--label-column")
    if column not in values:
        raise UserError(f"column {column + 1} of {args.labels} labels no image: check --label-column and --file-column")
    return lambda row: row[column]


def label_by_table(splits: "Splits", args: Namespace) -> "Splits":
    """In each split that the table mentions, its labels replace the folders', and files without one are left out."""
    folders = {split: images for split, images in splits.items() if isinstance(images.source, Path)}
    known = {label for images in folders.values() for label in np.asarray(images.labels)}
    other_data = isinstance(args.data, Path)  # a flag that was typed is a Path, and one from the checkpoint a str
    saved_table = isinstance(args.labels, str)
    if args.eval and other_data and saved_table and "" not in known:
        return splits  # a table that only the checkpoint names is not about other data, which has its own labels
    files = {}
    for split, images in folders.items():
        root = os.path.abspath(str(images.source))
        files[split] = [f"{root}/{key}" for key in images.keys]
    by_file = match_table([file for own in files.values() for file in own], known, args)
    for split, images in folders.items():
        labels, sides, groups = np.array([by_file.get(file, ["", "", ""]) for file in files[split]], object).T
        has_label = labels != ""
        if not has_label.any():
            continue
        common.remark(f"{images.source}: {(~has_label).sum():,} files without a row or a label are left out")
        labelled = replace(images, labels=labels, groups=groups)
        splits[split] = labelled.subset(has_label)
        if split == "train" and "train" in sides:  # a split's folder overrules its rows
            for side in [side for side in SPLIT_NAMES if side in sides and (side == "train" or side not in folders)]:
                splits[side] = labelled.subset(sides == side)
    return splits


def open_classes(args: Namespace, device: torch.device, photo_size: int) -> "Splits":
    """open_data, with the labels of --labels, and without a test split that has none."""
    splits = find_splits(args.data, args)
    if args.labels:
        splits = label_by_table(splits, args)
    else:
        common.refuse_idle(args, "label_column file_column", "without --labels")
    return drop_unlabelled_test(open_splits(splits, args, device, photo_size))


# ---- Entry points ----


def load_model(checkpoint: str | Path, device: str | torch.device = "cpu") -> Classifier:
    """The trained model in eval mode, from (B, C, H, W) pixels of 0 to 1 to logits. It needs no process group."""
    args = parse_args([f"--checkpoint={checkpoint}"])
    with torch.random.fork_rng([]):  # building it seeds torch
        model = build_model(args, torch.device(device))
    model.load_state_dict(common.load_checkpoint(checkpoint)["model"])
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
            data = open_classes(args, device, PHOTO_SIZE)
            split = scored_split(data)
            metrics, predicted, probabilities = evaluate(model, data[split], args)
            rows, pictures = review(data[split], predicted, probabilities, args)
            if args.to and RANK == 0:
                export_review(Path(args.to), args.use, rows, pictures)
            common.print_row(step=checkpoint["step"], split=split, **metrics)
        else:
            predict(model, Path(args.predict), args)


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
