"""BYOL: features from unlabelled images. An online network sees one view of an image, and learns to predict what a
slowly moving copy of itself, the target, makes of another view. The encoder is the product.

Grill et al., "Bootstrap Your Own Latent", arXiv:2006.07733. The defaults suit short runs on small images: a small
encoder, Muon for LARS, a faster target and milder crops. --data takes a named set, a folder of images, or a .npz or
.npy file. Labels, where there are any, only measure the features.

    python train_byol.py
    torchrun --nproc_per_node=8 train_byol.py --data photos --model resnet50 --batch-size 1024 --epochs 100
    python train_byol.py --checkpoint runs/train_byol/last.pt --embed photos --to embeddings.npz
    python train_classifier.py --data labelled --init runs/train_byol/last.pt

Shapes: B images, C channels, H x W pixels, D features, N images in the kNN bank. Pixels are 0 to 1.
The method ends with `train`. After it come the encoders, optional parts, the use and the data.
"""

import contextlib
import copy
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
import zipfile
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
from torchvision.transforms.functional import normalize, resize, to_pil_image

import common
from common import RANK, WORLD, UserError

OWN_MODELS = ("small",)  # every other --model is torchvision's
RECIPES = {"muon": (0.004, 0.1), "adamw": (1e-3, 0.05), "lars": (1.0, 1e-5)}  # default --lr and --weight-decay
MEAN = [0.485, 0.456, 0.406]  # of ImageNet's channels
STD = [0.229, 0.224, 0.225]
MIRRORED_SETS = ("fashion-mnist", "cifar10", "cifar100")  # in which a mirror image is known to keep its label
STEPS = 1000  # the default length, but at least one epoch and at most EPOCHS
EPOCHS = 200
PHOTO_SIZE = 64  # the default --image-size where images are large or of mixed sizes; 224 for torchvision's models
PREDICTOR_BOOST = 10  # of its learning rate, except under LARS: a predictor that keeps up lets the features spread
PROBE_LR = 0.01
BANK = 50_000  # kNN searches at most this many training images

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
    add("--data", type=data_source, default="glyphs", help=f"glyphs, {', '.join(NAMED_SETS)}, a folder, .npz or .npy")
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
    add("--init", metavar="FILE", help="start a new run from these weights")
    add("--model", default="small", help="small, or a torchvision name such as resnet18")
    add("--pretrained", action="store_true", help="start from torchvision's default weights for --model")
    add("--small-stem", action=BooleanOptionalAction, help="a finer stem (default: --init's, or to 64 pixels)")
    add("--width", type=size, default=32, help="channels of the small model's first stage")
    add("--hidden", type=size, default=512, help="width inside the projector and the predictor")
    add("--projection", type=size, default=128, help="width of their outputs")
    add("--optimizer", choices=RECIPES, default="muon", help="lars is the paper's; scale its --lr with the batch")
    add("--momentum", type=number(float, 0, 1), default=0.7, help="the target's at the start; it rises to 1")
    add("--crop", type=number(float, 0.01, 1), default=0.4, help="least area of a resized crop")
    add("--flip", action=BooleanOptionalAction, help=f"mirror at random (default: for {', '.join(MIRRORED_SETS)})")
    add("--blur", action=BooleanOptionalAction, help="blur at random (default: from 64 pixels)")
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
    add("--log-every", type=natural, default=50, help="steps between train rows; 0: only at the end")
    add("--eval-every", type=natural, help="in steps; 0: only at the end (default: 500, or fewer to suit --patience)")
    add("--save-every", type=natural, default=500, help="steps between saves, besides those at evaluations and stops")
    add("--keep-every", type=natural, default=0, help="steps between numbered checkpoints; 0: none")
    add("--checkpoint", metavar="FILE", help="take model and settings from here, to use it or to go on training")
    add("--accumulate", type=count, default=1, help="micro-batches a step, each with its own BatchNorm statistics")

    uses = parser.add_argument_group("using a trained model")
    add = uses.add_mutually_exclusive_group().add_argument
    add("--eval", action="store_true", help="print the metrics on test, or else on val")
    add("--embed", metavar="PATH", help="write the features of an image, a folder or an array file")
    uses.add_argument("--to", metavar="FILE", default="embeddings.npz", help="where to write them")
    # Each use, and the other flags that it reads. Any further one is refused.
    reads = {"eval": DATA_FLAGS, "embed": f"{IMAGE_FLAGS} to"}
    return common.settle(parser, argv, experiment, __file__, reads)


def run_length(args: Namespace, count: int, epochs: int = EPOCHS) -> int:
    """The number of steps, for `count` training images. By default each of them is seen at least once."""
    steps = math.ceil((args.epochs or epochs) * count / args.batch_size)
    most = max(STEPS, math.ceil(count / args.batch_size))
    return args.steps or (steps if args.epochs else min(steps, most))


def build_datasets(args: Namespace) -> dict[str, Any]:
    """train, and val and test if there are any. A Dataset of yours goes here: it gives (image, label)."""
    return find_splits(args.data, args)


def open_experiment(args: Namespace) -> "Splits":
    """The data. Chooses the settings that depend on it or on --init: `args` does not change after this."""
    least = 2 * WORLD * args.accumulate
    if args.batch_size < least:
        raise UserError(f"--batch-size must be at least {least}: BatchNorm needs two images a micro-batch")
    if args.init and args.pretrained:
        raise UserError("--init and --pretrained both give the weights to start from: leave one out")
    if args.pretrained and args.model not in torchvision.models.list_models(torchvision.models):
        raise UserError(f"torchvision has no weights for --model {args.model}: give one of its own, such as resnet18")
    common.refuse_idle(args, "small_stem" if args.model in OWN_MODELS else "width", f"on --model {args.model}")
    photo_size = PHOTO_SIZE if args.model == "small" else 224
    if args.pretrained:
        photo_size = published_transform(args.model).crop_size[0]
    data = open_data(open_datasets(args), args, photo_size)  # sets args.channels and args.image_size
    side = max(image_shape(args)[1:])
    classes = class_names(data["train"]) if is_labelled(data["train"]) else []
    if not classes:
        common.remark("the images are not all in classes, so there is no kNN, no probe and no best.pt")
    if args.pretrained:  # `published` weights come from torchvision's, and so expect their pixels
        common.fill_in(args, published=True, small_stem=False)
    if args.init and "published" not in args:  # a resumed run has it already
        weights, settings = common.read_weights(args.init)  # which bring their own stem
        args.published = settings.get("published", not settings)
        common.fill_in(args, small_stem=settings.get("small_stem") if settings else has_small_stem(weights))
    args.steps = run_length(args, len(data["train"]))
    lr, weight_decay = RECIPES[args.optimizer]
    common.fill_in(
        args,
        eval_every=min(500, math.ceil(args.steps / 20)) if args.patience else 500,
        classes=classes,
        published=False,
        small_stem=side <= 64,
        lr=lr,
        weight_decay=weight_decay,
        flip=args.data in MIRRORED_SETS,
        blur=side >= 64,
    )
    for split, images in data.items():
        if args.classes and (is_labelled(images) or (split == "val" and not args.old_rules)):  # best.pt needs val's
            number_classes(images, args.classes)  # fail now rather than in the last evaluation
    if args.patience and not ("val" in data and knn_classes(data["val"], data["train"], args)):
        raise UserError("--patience watches kNN on val: give images in classes, and a --val-fraction above 0")
    return data


# ---- Model ----


def head(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """The projector, and the predictor."""
    return nn.Sequential(
        nn.Linear(inputs, hidden, bias=False),
        nn.BatchNorm1d(hidden),
        nn.ReLU(),
        nn.Linear(hidden, outputs, bias=False),
    )


class BYOL(nn.Module):
    """The online network (encoder, projector, predictor), its target, and a linear probe that measures the features.

    To try another encoder, return it from build_encoder. The script only calls it: on standardised images,
    for (B, D) features. `features` is that D.
    """

    def __init__(self, encoder: nn.Module, features: int, hidden: int, projection: int, classes: int) -> None:
        super().__init__()
        self.features = features
        self.encoder = encoder
        self.projector = head(features, hidden, projection)
        self.predictor = head(projection, hidden, projection)
        self.target = copy.deepcopy(nn.Sequential(encoder, self.projector))
        self.target.requires_grad_(False)  # the paper's stop-gradient
        self.probe = nn.Sequential()
        if classes:
            self.probe = nn.Sequential(nn.BatchNorm1d(features, affine=False), nn.Linear(features, classes))

    def forward(self, first: Tensor, second: Tensor | None = None) -> Any:
        """Of images alone, their (B, D) features. Of two views, their loss and the probe's logits for the first."""
        if second is None:
            return self.encoder(standardize(first))
        views = standardize(first), standardize(second)
        features = [self.encoder(view) for view in views]  # each (B, D), by its own batch statistics
        predictions = [self.predictor(self.projector(each)) for each in features]
        targets = [self.target(view) for view in reversed(views)]  # each view predicts the other
        loss = 2 * byol_loss(torch.cat(predictions), torch.cat(targets))  # the sum of both directions
        logits = self.probe(features[0].detach())  # detached, so that labels never reach the encoder
        return loss, logits.float()

    @torch.no_grad()
    def update_target(self, tau: float) -> None:
        """Equation 1. Weights alone are averaged: the target normalises with its own batch statistics."""
        online: list = [*self.encoder.parameters(), *self.projector.parameters()]
        target: list = list(self.target.parameters())
        torch._foreach_lerp_(target, online, 1 - tau)


# ---- Loss ----


def byol_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    """Equation 2: the squared distance between unit vectors, each row normalised on its own."""
    return (2 - 2 * F.cosine_similarity(predictions.float(), targets.float())).mean()


def target_momentum(step: int, steps: int, base: float) -> float:
    """tau, which rises from `base` to 1 along a cosine."""
    return 1 - (1 - base) * (1 + math.cos(math.pi * step / steps)) / 2


# ---- Views ----


def transform(args: Namespace, image: Tensor) -> Tensor:
    """What the loader does to each (C, H, W) training image, which from a file is uint8. `two_views` has batches."""
    if is_cropped_alone(args):
        return torch.stack([crop_photograph(image, args), crop_photograph(image, args)])
    return image.expand(2, *image.shape)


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


def grey(images: Tensor) -> Tensor:
    """The (B, 1, H, W) luma of RGB, and the mean of any other channels."""
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def rotate_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate colours about the grey axis (Rodrigues' formula). A third of a turn takes red to green, as in HSV."""
    angle = 2 * math.pi * turns
    along = images.mean(1, keepdim=True)
    across = (images.roll(1, 1) - images.roll(-1, 1)) / math.sqrt(3)  # the cross product of the axis and the colour
    return along.lerp(images, angle.cos()) + angle.sin() * across


def jitter(images: Tensor, count: int) -> Tensor:
    """Brightness, contrast, saturation and hue for four images in five, in an order that is drawn for the batch."""
    draws = uniform(5, count, images)[..., None, None, None]  # (5, B, 1, 1, 1)
    chosen = draws[0] < 0.8
    brightness, contrast, saturation, hue = (2 * draws[1:] - 1) * chosen  # from -1 to 1, and 0 changes nothing
    changes = [
        lambda x: x * (1 + 0.4 * brightness),
        lambda x: x.lerp(grey(x).mean((2, 3), keepdim=True), 0.4 * contrast),
        lambda x: x.lerp(grey(x), 0.2 * saturation),
        lambda x: rotate_hue(x, 0.1 * hue),
    ]
    for index in torch.randperm(4).tolist():
        images = changes[index](images).clamp_(0, 1)
    return images


def blur(images: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian of its own (B,) sigma for each image, over a tenth of the side: rows, then columns."""
    _, channels, height, width = images.shape
    radius = min(height, width) // 20
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    distances = offsets / sigma[:, None]  # (B, 2 * radius + 1)
    kernels = F.softmax(-distances.square() / 2, dim=1).repeat_interleave(channels, 0)
    planes = images.flatten(0, 1)[None]  # (1, B * C, H, W): as a group of its own, each plane gets its own kernel
    planes = F.pad(planes, [radius] * 4, "reflect")
    planes = F.conv2d(planes, kernels[:, None, None, :], groups=len(kernels))
    planes = F.conv2d(planes, kernels[:, None, :, None], groups=len(kernels))
    return planes.reshape_as(images)


def two_views(pair: Iterable[Tensor], count: int, is_cropped: bool, args: Namespace) -> list[Tensor]:
    """The paper's views of two (B, C, H, W) batches. They differ in their chances of blur and of solarisation."""
    views = []
    for images, blur_chance, solarize_chance in zip(pair, (1.0, 0.1), (0.0, 0.2), strict=True):
        if not is_cropped:
            images = random_crop(images, count, args.crop, shift=0, flip=args.flip)
        images = jitter(images, count)
        grey_draw, blur_draw, solarize_draw, sigma_draw = uniform(4, count, images)[..., None, None, None]
        images = torch.where(grey_draw < 0.2, grey(images), images)
        if args.blur:
            sigma = 0.1 + 1.9 * sigma_draw.flatten()
            images = torch.where(blur_draw < blur_chance, blur(images, sigma), images)
        inverted = (solarize_draw < solarize_chance) & (images >= 0.5)
        views.append(torch.where(inverted, 1 - images, images))
    return views


# ---- Evaluation ----


def knn_votes(cosines: Tensor, labels: Tensor, classes: int, temperature: float = 0.07) -> Tensor:
    """By (B, N) cosines, the 20 nearest vote for their labels with weight exp(cosine / temperature)."""
    cosines, nearest = cosines.topk(min(20, len(labels)))
    weights = (cosines / temperature).exp()
    votes = cosines.new_zeros(len(cosines), classes)
    return votes.scatter_add_(1, labels[nearest], weights)


def collapse_metrics(mean: Tensor, moment: Tensor) -> dict[str, float]:
    """From the (D,) mean and (D, D) second moment of unit features. Collapse takes the spread to 0, the rank to 1."""
    variances = (moment.diag() - mean.square()).clamp(min=0)
    spread = variances.sqrt().mean() * math.sqrt(len(mean))  # 1 if they cover the sphere evenly
    singular = torch.linalg.eigvalsh(moment).clamp(min=1e-30).sqrt()
    entropy = torch.special.entr(singular / singular.sum()).sum()
    return {"feature_std": spread.item(), "effective_rank": entropy.exp().item()}


@torch.no_grad()
def embed(model: BYOL, images: "Images", indices: Tensor | None = None) -> list[Tensor]:
    """The encoder's features of these images, and their labels, on every rank's CPU."""
    return collect(lambda inputs, labels: (model(inputs), labels), images, indices)


def neighbour_grid(model: BYOL, images: "Images", train: "Images", bank: Tensor) -> Tensor:
    """In each row an image, and then its nearest neighbours in the bank."""
    shown = take(images, images.spaced(10))
    nearest = (model(shown) @ bank.T).topk(min(8, len(bank))).indices.cpu()
    neighbours = torch.stack([take(train, row) for row in train.spaced(BANK)[nearest]])
    rows = torch.cat([shown[:, None], neighbours], 1)  # (10, 1 + 8, C, H, W) at most
    return torchvision.utils.make_grid(rows.flatten(0, 1), nrow=rows.shape[1])


@torch.no_grad()
def evaluate(model: BYOL, images: "Images", train: "Images", args: Namespace) -> tuple[dict, Tensor]:
    """The metrics, and a picture of some images with their nearest neighbours among the training images."""
    model.eval()
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)  # each rank has its own BatchNorm statistics, and rank 0's are the ones saved
    device = common.current_device()
    classes = knn_classes(images, train, args)
    if classes:
        train = replace(train)  # a copy, since these classes may be others than those that training goes by
        number_classes(train, classes)
        number_classes(images, classes)
    banked = train.spaced(BANK)
    bank, bank_labels = (column.to(device) for column in embed(model, train, banked))
    bank = F.normalize(bank)

    means = common.Means()
    moments = bank.new_zeros(1 + model.features, model.features, dtype=torch.float64)
    for indices, inputs, labels in one_pass(images):
        features = model(inputs)
        unit = F.normalize(features)
        padded = F.pad(unit, (1, 0), value=1)  # (B, 1 + D): a column of ones makes row 0 of `moments` the plain sum
        moments += padded.double().T @ unit.double()
        if classes:
            cosines = unit @ bank.T
            if images.keys is train.keys:  # an image must not vote for itself
                cosines.masked_fill_((indices[:, None] == banked).to(device), -math.inf)
            predicted = knn_votes(cosines, bank_labels, len(classes)).argmax(1)
            means.add(len(inputs), knn_top1=(predicted == labels).double().mean())
            if classes == args.classes:  # the probe knows only those of the run
                ranked = model.probe(features).topk(min(5, len(classes))).indices
                hits = (ranked == labels[:, None]).double()
                means.add(len(inputs), probe_top1=hits[:, 0].mean(), probe_top5=hits.sum(1).mean())
        common.seed_step("views", int(indices[0]))  # the batches do not depend on the processes, so nor do the views
        loss, _ = model(*two_views([inputs, inputs], len(inputs), False, args))
        means.add(len(inputs), loss=loss)

    dist.all_reduce(moments)  # the spread and the effective rank of a whole split are no means of those of its parts
    moments /= len(images)
    metrics = means.result() | collapse_metrics(moments[0], moments[1:])
    if len(images) >= 10 and (metrics["feature_std"] < 0.1 or metrics["effective_rank"] < 2):
        common.remark("warning: the features have collapsed, so all images look alike: lower --lr or raise --momentum")
    return metrics, neighbour_grid(model, images, train, bank)


def validate(model: BYOL, data: "Splits", run: common.RunFolder) -> None:
    """Draw a picture, log a val row, and keep the best weights."""
    if "val" in data:
        metrics, neighbours = evaluate(model, data["val"], data["train"], run.args)
        run.picture("neighbours", neighbours)
        is_best = run.log_val(metrics)
        if is_best:
            run.save("best.pt")


# ---- Training ----


def build_model(args: Namespace, device: torch.device) -> BYOL:
    common.seed_step(args.seed, 0)
    encoder, features = build_encoder(args)
    model: Any = BYOL(encoder, features, args.hidden, args.projection, len(args.classes))
    if device.type == "cuda" and WORLD > 1:  # on CPUs the collectives would cost more than they give
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    return model.to(device, memory_format=torch.channels_last)


def build_online_optimizer(model: BYOL, args: Namespace) -> torch.optim.Optimizer:
    """For every trained weight but the probe's. A group's `boost` multiplies its learning rate."""
    weights = [weight for name, weight in model.named_parameters() if not name.startswith(("predictor.", "probe."))]
    groups = decay_groups(weights, args.weight_decay)
    for group in decay_groups(model.predictor.parameters(), args.weight_decay):
        groups.append(group | {"boost": PREDICTOR_BOOST})
    if args.optimizer == "adamw":
        return torch.optim.AdamW(groups, args.lr, fused=True)
    kind = Muon if args.optimizer == "muon" else LARS
    return kind(groups, args.lr)


def distribute(live: BYOL, args: Namespace, device: torch.device) -> Any:
    """The module that a training step calls: `live` under DDP."""
    live.eval()  # or the blank images below would enter BatchNorm's statistics
    wrapped = DistributedDataParallel(live, gradient_as_bucket_view=True)
    wrapped.broadcast_buffers = False  # training needs no running statistics, and `evaluate` sends rank 0's itself
    # DDP regroups gradients after its first backward pass. Get that over with, or a resume would round differently.
    blank = torch.zeros(1, *image_shape(args), device=device)
    loss, logits = wrapped(blank, blank)
    (loss + logits.sum()).backward()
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
    data = open_experiment(args)
    live = build_model(args, device)  # the weights that are trained
    model = copy.deepcopy(live) if args.ema else live  # the result: what is evaluated, and saved as `model`
    ddp_model = distribute(live, args, device)
    optimizer = build_online_optimizer(live, args)
    probe_optimizer = torch.optim.AdamW([{"params": live.probe.parameters()}], PROBE_LR, fused=True)
    scaler = torch.GradScaler(device.type, enabled=args.precision == "fp16")
    autocast = common.autocast(live, args.precision, device)
    # Clipping the probe with the rest would let labels set the encoder's step size.
    clipped = [weight for name, weight in live.named_parameters() if not name.startswith("probe.")]

    run = common.RunFolder(args, fingerprint(data), best="knn_top1")
    # These are what a checkpoint holds. If the folder has one, they and run.step are restored from it.
    run.resume(model=model, live=live, optimizer=optimizer, probe_optimizer=probe_optimizer, scaler=scaler)
    if (args.init or args.pretrained) and run.step == 0:
        take_pretrained(live, args)
        model.load_state_dict(live.state_dict())
    if run.due(args.eval_every) and not run.evaluated:  # the run was stopped in this evaluation
        validate(model, data, run)

    steps = range(run.step + 1, args.steps + 1)
    batches = training_batches(training_set(data["train"], args), steps, args)
    for step in steps:
        if out_of_patience(run):  # here, so that the evaluation before the loop counts too
            break
        run.begin_step(step)  # SIGTERM and Ctrl-C now wait for the end of the step
        images, labels = run.next_batch(batches)  # on a bad image, this saves the step before and ends the run
        common.seed_step(args.seed, step)  # after the loader, which seeds each sample
        first, second = two_views(images.unbind(1), args.batch_size, is_cropped_alone(args), args)
        if step == 1:
            shown = torch.cat([first[:12], second[:12]])
            run.picture("views", torchvision.utils.make_grid(shown, len(shown) // 2))

        common.seed_step(args.seed, step, RANK)  # dropout must differ between ranks
        live.train()
        live.zero_grad()
        for *micro_views, micro_labels in micro_batches(args.accumulate, ddp_model, first, second, labels):
            with autocast:
                loss, logits = ddp_model(*micro_views)
            terms = {"loss": loss}
            if args.classes:
                terms["probe_loss"] = F.cross_entropy(logits, micro_labels)
            loss_weight = len(logits) * WORLD / args.batch_size  # its share of the batch; WORLD undoes DDP's mean
            scaler.scale(sum(terms.values()) * loss_weight).backward()
            run.means.add(len(logits), **terms)

        scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(clipped, args.clip or math.inf, foreach=True)
        lr_share = schedule(step, args.steps, args.schedule, args.warmup)
        lr = args.lr * lr_share
        for group in optimizer.param_groups:
            group["lr"] = lr * group.get("boost", 1)
        scaler.step(optimizer)
        if args.classes:
            probe_optimizer.param_groups[0]["lr"] = PROBE_LR * lr_share
            scaler.step(probe_optimizer)
        scaler.update()
        tau = target_momentum(step - 1, args.steps, args.momentum)
        live.update_target(tau)
        if args.ema:  # a short memory at first, or the random start would linger in the average
            update_average(model, live, min(args.ema, step / (step + 9)))
        run.means.add(len(first), grad_norm=grad_norm, tau=tau)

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
    if "test" in data:
        metrics, _ = evaluate(model, data["test"], data["train"], args)
        run.log_row("test", metrics)
    run.finish("--embed IMAGES --to embeddings.npz")  # saves last.pt as finished


def micro_batches(accumulate: int, ddp_model: Any, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Nearly equal parts of the tensors' rows. DDP exchanges gradients after the last part alone."""
    for part in range(accumulate):
        # False is what no_sync() sets, and suits a process that has nobody to exchange with.
        ddp_model.require_backward_grad_sync = part == accumulate - 1 and WORLD > 1
        yield [tensor.tensor_split(accumulate)[part] for tensor in tensors]


def out_of_patience(run: common.RunFolder) -> bool:
    """Whether --patience evaluations have passed since the best one. log_val gives all ranks the same count."""
    return 0 < run.args.patience <= run.state["stale"]


# ---- Encoders (--model) ----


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


# ---- Optimisers (--optimizer) ----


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


class LARS(torch.optim.SGD):
    """Momentum SGD in which each matrix's update is scaled to a thousandth of its norm (arXiv:1708.03888)."""

    def __init__(self, groups: Any, lr: float) -> None:
        # SGD's own weight decay would come after the scaling, so it goes by another name. LARS has no boost.
        groups = [{"params": group["params"], "decay": group["weight_decay"]} for group in groups]
        super().__init__(groups, lr, momentum=0.9)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.ndim <= 1 or weight.grad is None:  # biases and normalisation scales get plain SGD
                    continue
                weight.grad.add_(weight, alpha=group["decay"])
                weight_norm = weight.norm()
                grad_norm = weight.grad.norm()
                trust_ratio = 0.001 * weight_norm / grad_norm
                weight.grad *= torch.where((weight_norm > 0) & (grad_norm > 0), trust_ratio, 1)
        super().step()


def decay_groups(weights: Iterable[Tensor], weight_decay: float) -> list[dict]:
    """Parameter groups in which biases and normalisation scales do not decay."""
    trained = [weight for weight in weights if weight.requires_grad]
    return [
        {"params": [weight for weight in trained if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in trained if weight.ndim <= 1], "weight_decay": 0.0},
    ]


# ---- Weight averaging (--ema) and pretrained weights (--init, --pretrained) ----


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float) -> None:
    """Polyak averaging. BatchNorm's statistics are averaged too, since the live ones do not fit averaged weights."""
    for mean, value in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        if mean.is_floating_point():
            mean.lerp_(value, 1 - decay)
        else:
            mean.copy_(value)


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


def take_pretrained(model: BYOL, args: Namespace) -> None:
    """From a checkpoint of ours or a torchvision state dict. The encoder must fit."""
    file = args.init or "--pretrained"
    weights, settings = common.read_weights(args.init) if args.init else (read_pretrained(args.model), {})
    if not settings:  # another program's
        weights = {f"encoder.{name}": value for name, value in weights.items()}
    fresh = common.take_weights(model, file, weights)
    if any(name.startswith("encoder") for name in fresh):
        remedy = "give its own --model, --width, --small-stem and --image-size"
        raise UserError(f"{file} does not fit this encoder: {remedy}")
    if any(name.startswith("target") for name in fresh):  # as from a classifier, which has none
        model.update_target(0)  # a plain copy


def has_small_stem(weights: dict[str, Tensor]) -> bool:
    """Whether these are the weights of a ResNet whose stem is 3 x 3, and not the stock 7 x 7."""
    return weights.keys() >= {"conv1.weight", "layer1.0.conv1.weight"} and weights["conv1.weight"].shape[-1] == 3


# ---- Use ----


def use(model: BYOL, args: Namespace) -> None:
    images = open_inputs(Path(args.embed), args)
    features, _ = embed(model.eval(), images)
    write_arrays(args.to, args.use, embeddings=features.numpy(), files=images.names)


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


def is_labelled(images: "Images") -> bool:
    """Loose images, or a single sub-folder, are no labels."""
    names = set(images.labels)
    return "" not in names and len(names) > 1


def knn_classes(images: "Images", train: "Images", args: Namespace) -> list[str]:
    """The run's classes if they cover the data. Else the data's own, since kNN has no trained part. Empty: no kNN."""
    if not is_labelled(images) or not is_labelled(train):
        return []
    classes = class_names(train)
    if images.source is train.source:  # a val that was cut from it, perhaps with a class of its own
        classes = sorted({*classes, *class_names(images)})
    return args.classes if set(classes) <= set(args.classes) else classes


# ---- Entry points ----


def load_model(checkpoint: str | Path, device: str | torch.device = "cpu") -> BYOL:
    """The trained model, in eval mode. Called on (B, C, H, W) pixels from 0 to 1, it gives --embed's embeddings."""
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
            split = scored_split(data)
            metrics, _ = evaluate(model, data[split], data.get("train", data[split]), args)
            common.print_row(step=checkpoint["step"], split=split, **metrics)
        else:
            use(model, args)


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
