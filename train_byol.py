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
The method ends with `train`. After it come the encoders, the options, the use and the data.
"""

import contextlib
import copy
import gzip
import hashlib
import math
import os
import re
import unicodedata
import zipfile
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
from torchvision.transforms.functional import normalize, to_pil_image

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
    add("--data", type=data_source, default="glyphs", help=f"glyphs, {', '.join(NAMED_SETS)}, a folder, .npz or .npy")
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
    add("--init", metavar="FILE", help="start a new run from these weights")
    add("--model", default="small", help="small, or a torchvision name such as resnet18")
    add("--pretrained", action="store_true", help="start from torchvision's default weights for --model")
    add(
        "--small-stem", action=BooleanOptionalAction, help="halve the first stride; None: as trained, else to 64 pixels"
    )
    add("--width", type=size, default=32, help="channels of the small model's first stage")
    add("--hidden", type=size, default=512, help="width inside the projector and the predictor")
    add("--projection", type=size, default=128, help="width of their outputs")
    add("--optimizer", choices=RECIPES, default="muon", help="lars is the paper's; scale its --lr with the batch")
    add("--momentum", type=number(float, 0, 1), default=0.7, help="the target's at the start; it rises to 1")
    add("--crop", type=number(float, 0.01, 1), default=0.4, help="least area of a resized crop")
    add("--flip", action=BooleanOptionalAction, help=f"mirror at random; None: for {', '.join(MIRRORED_SETS)}")
    add("--blur", action=BooleanOptionalAction, help="blur at random; None: from 64 pixels")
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
    add("--log-every", type=whole, default=50, help="steps between train rows; 0: only at the end")
    add("--eval-every", type=whole, help="in steps; 0: only at the end; None: 500, or fewer to suit --patience")
    add("--save-every", type=whole, default=500, help="steps between saves, besides those at evaluations and stops")
    add("--keep-every", type=whole, default=0, help="steps between numbered checkpoints; 0: none")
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


def open_experiment(args: Namespace, device: torch.device) -> "Splits":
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
    data = open_data(args, device, photo_size)  # sets args.channels and args.image_size
    side = max(image_shape(args)[1:])
    classes = class_names(data) if is_labelled(data["train"]) else []
    if not classes:
        common.remark("the images are not all in classes, so there is no kNN, no probe and no best.pt")
    if args.pretrained and args.small_stem is None:
        args.small_stem = False
    if args.init and "published" not in args:  # a resumed run has it already
        weights, settings = common.read_weights(args.init)  # which bring their own stem
        args.published = settings.get("published", not settings)
        if args.small_stem is None:
            args.small_stem = settings.get("small_stem") if settings else has_small_stem(weights)
    args.steps = run_length(args, len(data["train"]))
    lr, weight_decay = RECIPES[args.optimizer]
    defaults = {
        "eval_every": min(500, math.ceil(args.steps / 20)) if args.patience else 500,
        "classes": classes,
        "published": args.pretrained,  # whether the weights come from torchvision's, and so expect their pixels
        "small_stem": side <= 64,
        "lr": lr,
        "weight_decay": weight_decay,
        "flip": args.data in MIRRORED_SETS,
        "blur": side >= 64,
    }
    for name, value in defaults.items():
        if getattr(args, name, None) is None:
            setattr(args, name, value)
    for split, images in data.items():
        if args.classes and (is_labelled(images) or (split == "val" and not args.old_rules)):  # best.pt needs val's
            class_numbers(images, args)  # fail now rather than in the last evaluation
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

    To try another encoder, return it from build_encoder. The script only calls it: on standardised (B, 3, H, W) images,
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
    """The (B, 1, H, W) luma."""
    if images.shape[1] == 1:
        return images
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


def two_views(pixels: Tensor, count: int, least_area: float, args: Namespace) -> list[Tensor]:
    """The paper's views of (2, B, C, H, W) uint8 pixels. They differ in their chances of blur and of solarisation."""
    views = []
    for images, blur_chance, solarize_chance in zip(pixels / 255, (1.0, 0.1), (0.0, 0.2), strict=True):
        images = random_crop(images, count, least_area, shift=0, flip=args.flip)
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
def embed(model: BYOL, images: "Images", batches: Iterable[Tensor], args: Namespace) -> Tensor:
    """The encoder's features of these batches of indices, a row for each image."""
    model.eval()
    device = next(model.parameters()).device
    features = [torch.zeros(0, model.features, device=device)]  # for a rank that gets no image
    for pixels in load(images, batches, args.workers, device):
        features.append(model(pixels / 255))
    return torch.cat(features)


def embed_bank(model: BYOL, train: "Images", banked: Tensor, args: Namespace) -> Tensor:
    """The (N, D) unit features of these training images. The ranks share the work."""
    batches = filter(len, common.shard(banked).split(train.batch_size))
    features = embed(model, train, batches, args)
    return F.normalize(common.gather(features, len(banked)))  # each rank searches the whole bank


def neighbour_grid(model: BYOL, images: "Images", train: "Images", bank: Tensor, args: Namespace) -> Tensor:
    """In each row an image, and then its nearest neighbours in the bank."""
    shown = images.spaced(10)
    similarities = embed(model, images, [shown], args) @ bank.T
    nearest = similarities.topk(min(8, len(bank))).indices.cpu()
    neighbours = torch.stack([train[row] for row in train.spaced(BANK)[nearest]])
    rows = torch.cat([images[shown][:, None], neighbours], 1)  # (10, 1 + 8, C, H, W) at most
    return torchvision.utils.make_grid(rows.flatten(0, 1) / 255, nrow=rows.shape[1])


@torch.no_grad()
def evaluate(model: BYOL, images: "Images", train: "Images", args: Namespace) -> tuple[dict, Tensor]:
    """The metrics, and a picture of some images with their nearest neighbours among the training images."""
    model.eval()
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)  # each rank has its own BatchNorm statistics, and rank 0's are the ones saved
    banked = train.spaced(BANK)
    bank = embed_bank(model, train, banked, args)
    device = bank.device
    classes = knn_classes(images, train, args)
    if classes:
        numbering = Namespace(data=args.data, classes=classes)  # in place of args, whose classes may be others
        labels = class_numbers(images, numbering).to(device)
        bank_labels = class_numbers(train, numbering)[banked].to(device)

    means = common.Means()
    moments = bank.new_zeros(1 + model.features, model.features, dtype=torch.float64)
    # The ranks take whole batches in turn, each seeded by its start, so the views do not depend on the processes.
    batches = images.in_order()[RANK::WORLD]
    for batch, pixels in zip(batches, load(images, batches, args.workers, device), strict=True):
        features = model(pixels / 255)
        unit = F.normalize(features)
        padded = F.pad(unit, (1, 0), value=1)  # (B, 1 + D): a column of ones makes row 0 of `moments` the plain sum
        moments += padded.double().T @ unit.double()
        if classes:
            truth = labels[batch]
            cosines = unit @ bank.T
            if images is train:  # an image must not vote for itself
                cosines.masked_fill_((batch[:, None] == banked).to(device), -math.inf)
            predicted = knn_votes(cosines, bank_labels, len(classes)).argmax(1)
            means.add(len(pixels), knn_top1=(predicted == truth).double().mean())
            if classes == args.classes:  # the probe knows only those of the run
                ranked = model.probe(features).topk(min(5, len(classes))).indices
                hits = (ranked == truth[:, None]).double()
                means.add(len(pixels), probe_top1=hits[:, 0].mean(), probe_top5=hits.sum(1).mean())
        common.seed_step("views", int(batch[0]))
        views = two_views(pixels.expand(2, *pixels.shape), len(batch), args.crop, args)
        loss, _ = model(*views)
        means.add(len(pixels), loss=loss)

    dist.all_reduce(moments)  # the spread and the effective rank of a whole split are no means of those of its parts
    moments /= len(images)
    metrics = means.result() | collapse_metrics(moments[0], moments[1:])
    if len(images) >= 10 and (metrics["feature_std"] < 0.1 or metrics["effective_rank"] < 2):
        common.remark("warning: the features have collapsed, so all images look alike: lower --lr or raise --momentum")
    return metrics, neighbour_grid(model, images, train, bank, args)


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
    data = open_experiment(args, device)
    labels = class_numbers(data["train"], args).to(device) if args.classes else None
    live = build_model(args, device)  # the weights that are trained
    model = copy.deepcopy(live) if args.ema else live  # the result: what is evaluated, and saved as `model`
    ddp_model = distribute(live, args, device)
    optimizer = build_online_optimizer(live, args)
    probe_optimizer = torch.optim.AdamW([{"params": live.probe.parameters()}], PROBE_LR, fused=True)
    scaler = torch.GradScaler(device.type, enabled=args.precision == "fp16")
    autocast = common.autocast(args.precision, device)
    # Clipping the probe with the rest would let labels set the encoder's step size.
    clipped = [weight for name, weight in live.named_parameters() if not name.startswith("probe.")]

    # By the fingerprint and the ids, a resume notices changed data, and trained images that have moved into val.
    run = common.RunFolder(args, fingerprint(data), best="knn_top1", ids=identities(data))
    # These are what a checkpoint holds. If the folder has one, they and run.step are restored from it.
    run.resume(model=model, live=live, optimizer=optimizer, probe_optimizer=probe_optimizer, scaler=scaler)
    if (args.init or args.pretrained) and run.step == 0:
        downloaded = read_pretrained(args.model) if args.pretrained else None
        take_pretrained(live, args.init or "--pretrained", downloaded)
        model.load_state_dict(live.state_dict())
    if run.due(args.eval_every) and not run.evaluated:  # the run was stopped in this evaluation
        validate(model, data, run)

    steps = range(run.step + 1, args.steps + 1)
    # least_area is --crop, or 1 where the loader has cropped the photographs already.
    batches, least_area = training_batches(data["train"], args, steps.start, views=2, device=device)
    order = batch_order(data["train"], steps, args)  # which images those are, to look up their labels
    for step in steps:
        if out_of_patience(run):  # here, so that the evaluation before the loop counts too
            break
        run.begin_step(step)  # SIGTERM and Ctrl-C now wait for the end of the step
        common.seed_step(args.seed, step)
        # On a bad image, next_batch saves the step before and ends the run.
        first, second = two_views(run.next_batch(batches), args.batch_size, least_area, args)
        indices = next(order).to(device, non_blocking=True)
        if step == 1:
            shown = torch.cat([first[:12], second[:12]])
            run.picture("views", torchvision.utils.make_grid(shown, len(shown) // 2))

        common.seed_step(args.seed, step, RANK)  # dropout must differ between ranks
        live.train()
        live.zero_grad()
        for micro_batch, sync_gradients in micro_batches(len(first), args.accumulate):
            ddp_model.require_backward_grad_sync = sync_gradients  # False is what no_sync() sets
            with autocast:
                loss, logits = ddp_model(first[micro_batch], second[micro_batch])
            terms = {"loss": loss}
            if labels is not None:
                terms["probe_loss"] = F.cross_entropy(logits, labels[indices[micro_batch]])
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
        if labels is not None:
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
    if "test" in data:
        metrics, _ = evaluate(model, data["test"], data["train"], args)
        run.log_row("test", metrics)
    run.finish("--embed IMAGES --to embeddings.npz")  # saves last.pt as finished


def micro_batches(count: int, accumulate: int) -> Iterator[tuple[slice, bool]]:
    """Nearly equal parts of `count` samples, each with whether DDP exchanges gradients after it: once a step."""
    end = 0
    for part in range(accumulate):
        start = end
        end += len(range(part, count, accumulate))
        is_last = part == accumulate - 1
        yield slice(start, end), is_last and WORLD > 1  # a process alone has nobody to exchange with


def out_of_patience(run: common.RunFolder) -> bool:
    """Whether --patience evaluations have passed since the best one. log_val gives all ranks the same count."""
    return 0 < run.args.patience <= run.state["stale"]


# ---- Encoders (--model) ----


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


def published_transform(name: str) -> Any:
    """It has the size, mean and deviation that torchvision's default weights for a model expect."""
    return torchvision.models.get_model_weights(name)["DEFAULT"].transforms()


def standardize(images: Tensor) -> Tensor:
    """ImageNet's channel statistics, which pretrained weights expect. Grey is repeated three times."""
    statistics = torch.tensor([MEAN, STD])
    mean, std = statistics.to(images.device, non_blocking=True)
    pixels = (images.movedim(1, 3) - mean) / std  # (B, H, W, 3)
    return pixels.contiguous().movedim(3, 1)  # (B, 3, H, W), with the channels last in memory


# ---- Optimisers (--optimizer) ----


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


def take_pretrained(model: BYOL, file: str, state: dict[str, Tensor] | None = None) -> None:
    """From a checkpoint of ours, or a torchvision state dict in `file` or else in `state`. The encoder must fit."""
    weights, settings = (state, {}) if state else common.read_weights(file)
    if not settings:  # another program's
        weights = {f"encoder.{name}": value for name, value in weights.items()}
    fresh = common.take_weights(model, weights, file)
    if any(name.startswith("encoder") for name in fresh):
        remedy = "give its own --model, --width, --small-stem and --image-size"
        raise UserError(f"{file} does not fit this encoder: {remedy}")
    if any(name.startswith("target") for name in fresh):  # as from a classifier, which has none
        model.update_target(0)  # a plain copy


def has_small_stem(weights: dict[str, Tensor]) -> bool:
    """Whether these are the weights of a ResNet whose stem is 3 x 3, and not the stock 7 x 7."""
    return weights.keys() >= {"conv1.weight", "layer1.0.conv1.weight"} and weights["conv1.weight"].shape[-1] == 3


# ---- Use ----


@torch.no_grad()
def use(model: BYOL, args: Namespace) -> None:
    model.eval()
    device = next(model.parameters()).device
    source = Path(args.embed)
    images = open_inputs(source, args)
    batches = map_batches(lambda pixels: model(pixels / 255).cpu(), images, args.workers, device)
    features = torch.cat(list(batches))
    write_arrays(Path(args.to), source, args.use, embeddings=features.numpy(), files=images.names)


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


def is_labelled(images: "Images") -> bool:
    """Loose images, or a single sub-folder, are no labels."""
    if images.labels is None:
        return False
    names = set(images.labels)
    return "" not in names and len(names) > 1


def knn_classes(images: "Images", train: "Images", args: Namespace) -> list[str]:
    """The run's classes if they cover the data. Else the data's own, since kNN has no trained part. Empty: no kNN."""
    if not is_labelled(images) or not is_labelled(train):
        return []
    classes = class_names({"train": train, "val": images})
    return args.classes if set(classes) <= set(args.classes) else classes


# ---- Entry points ----


def load_model(checkpoint: str | Path, device: str | torch.device = "cpu") -> BYOL:
    """The trained model, in eval mode. Called on (B, C, H, W) pixels from 0 to 1, it gives --embed's embeddings."""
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
            data = open_data(args, device)
            split = scored_split(data)
            metrics, _ = evaluate(model, data[split], data.get("train", data[split]), args)
            common.print_row(step=checkpoint["step"], split=split, **metrics)
        else:
            use(model, args)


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
