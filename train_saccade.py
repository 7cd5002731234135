"""Variational saccading: classify a large image from a few sharp crops, placed by looking at a small proxy of it.

A recurrent locator gives a posterior over windows, held to a prior by KL. A window is sampled, and learned from the
label by the score function; its centre is then refined through the crop's gradient. No location is ever labelled. After
Ramapuram et al., arXiv:1812.03170, whose locator is Gaussian. A named set gives the items of made-up scenes; a folder
of class folders or a .npz gives the large images themselves.

    python train_saccade.py
    torchrun --nproc_per_node=2 train_saccade.py --data fashion-mnist --download --objects 2
    python train_saccade.py --data photos --image-size 512 --fixations 4
    python train_saccade.py --checkpoint runs/train_saccade/last.pt --predict runs/train_saccade/scene.png

Shapes: B images, C channels, H x W pixels from 0 to 1, T fixations, N windows, K classes. Places are (row, column).
The method ends with `train`. After it come the optimiser, the uses, the scenes, the labels and the data.
"""

import contextlib
import gzip
import hashlib
import itertools
import math
import os
import re
import time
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
import torch.nn.functional as F
import torchvision
from PIL import Image, ImageDraw, ImageFont, ImageOps, ImageSequence, PngImagePlugin
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import to_pil_image

import common
from common import RANK, WORLD, UserError

REACH = 0.75  # how far a centre may move from its window's, in pixels of the proxy
APART = 0.75  # a window nearer than this to an earlier fixation, in windows' sides, is not chosen
ON_TARGET = 0.375  # a fixation this near a target's centre, in windows' sides, has found it
STEPS = 1500  # the default length, but at least one epoch and at most EPOCHS
EPOCHS = 150
PHOTO_SIZE = 256  # the default --image-size where images are large or of mixed sizes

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
    add("--val-fraction", type=number(float, 0, 1), default=0.1, help="share of train held out if there is no val")
    add("--image-size", type=size, help=f"None: 4 windows for scenes, else the data's own up to 128, or {PHOTO_SIZE}")
    add("--centre-crop", action="store_true", help="cut an image of another shape to fit, rather than stretch it")
    add("--pixel-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="of image files with over 8 bits")
    add("--batch-size", type=size, default=64, help="samples per update over all processes")
    add("--lr", type=amount, default=5e-3, help="peak learning rate")
    add("--schedule", choices=["trapezoid", "cosine", "constant"], default="trapezoid", help="of the learning rate")
    add("--warmup", type=whole, metavar="STEPS", help="over which the rate rises; None: a twentieth of the run")
    add("--weight-decay", type=amount, default=0.05, help="of matrices")
    add("--clip", type=amount, default=0.0, help="largest gradient norm; 0 for no clipping")
    add("--seed", type=whole, default=0, help="of the weights, the order of the data and every random draw")
    add("--init", metavar="FILE", help="start a new run from these weights")
    add("--optimizer", choices=["muon", "adamw"], default="muon", help="with adamw, learning starts much later")
    add("--model", choices=["saccade", "prior", "proxy", "full"], default="saccade", help="prior: crops, no locator")
    add("--scenes", action=BooleanOptionalAction, help="the images are items of scenes; None: for named sets")
    add("--objects", type=number(int, 1, 4), default=1, help="targets among the four items of a scene")
    add("--fixations", type=number(int, 1, 64), help="crops an image; None: --objects for scenes, else 4")
    add("--window", type=size, default=32, help="side of a crop")
    add("--shrink", type=size, default=8, help="side of the block of pixels that a pixel of the proxy averages")
    add("--width", type=size, default=16, help="channels of the first layers")
    add("--prior", type=number(float, 0, 50), help="logit of the brightest window; None: 20 for scenes, else 0 (flat)")
    add("--beta", type=amount, default=0.01, help="weight of the KL from the prior")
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
    add("--eval-every", type=whole, default=500, help="steps between evaluations; 0: only at the end")
    add("--save-every", type=whole, default=500, help="steps between saves, besides those at evaluations and stops")
    add("--keep-every", type=whole, default=0, help="steps between numbered checkpoints; 0: none")
    add("--checkpoint", metavar="FILE", help="take model and settings from here, to use it or to go on training")

    uses = parser.add_argument_group("using a trained model")
    add = uses.add_mutually_exclusive_group().add_argument
    add("--eval", action="store_true", help="print the metrics on test, or else on val")
    add("--predict", metavar="PATH", help="print the class and fixations of an image, a folder or an array file")
    # Each use, and the other flags that it reads. Any further one is refused.
    reads = {"eval": f"{DATA_FLAGS} scenes fixations prior", "predict": f"{IMAGE_FLAGS} fixations prior"}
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
    """The data. Chooses each setting that was left as None to suit it: `args` does not change after this."""
    if args.batch_size < max(2, WORLD):
        raise UserError(f"--batch-size must be at least {max(2, WORLD)}: two to compare, and one a process")
    if args.window % args.shrink:
        raise UserError(f"--window {args.window} must be a multiple of --shrink {args.shrink}")
    if args.model in ("proxy", "full"):
        common.refuse_idle(args, "fixations prior beta", f"on --model {args.model}")
    if args.scenes is None:
        args.scenes = isinstance(args.data, str)  # a name, not a path
    if args.scenes:
        args.image_size = args.image_size or 4 * args.window
        if args.shrink == 1:
            raise UserError("scenes hide their items from the proxy, which would leave nothing: raise --shrink")
    elif args.objects > 1:
        raise UserError("these images have one label each: leave out --objects, or make them items with --scenes")
    data = open_labelled(args, device)  # sets args.channels and args.image_size
    args.classes = getattr(args, "classes", class_names(data))
    args.steps = run_length(args, len(data["train"]))
    args.fixations = args.fixations or (args.objects if args.scenes else 4)
    if args.prior is None:
        args.prior = 20.0 if args.scenes else 0.0
    if args.model == "prior" and not args.prior:
        raise UserError("--model prior looks where the prior is highest, and this one is flat: give a --prior above 0")
    check_classes(data, args)
    if len(args.classes) < 2:
        raise UserError(f"{args.data} has the single class {args.classes[0]}: a classifier needs at least two")
    if min(image_shape(args)[1:]) < args.window:
        raise UserError(f"the images are smaller than --window {args.window}: raise --image-size, or give --scenes")
    return data


# ---- Model ----


def crop(images: Tensor, centres: Tensor, side: int) -> Tensor:
    """Bilinear (B, C, side, side) crops around (B, 2) centres, with zeros outside the image.

    The gradient reaches the centres through the blend alone, so autograd keeps a patch; grid_sample keeps the image.
    """
    count, _, height, width = images.shape
    corners = centres - side / 2
    whole = corners.detach().floor()
    down, right = (corners - whole).T[..., None, None, None]  # the fractions of a pixel that are left

    # Gather the whole pixels that each crop touches.
    offsets = torch.arange(side + 1, device=images.device)
    batch = torch.arange(count, device=images.device)[:, None, None]
    rows = whole[:, 0, None, None].long() + offsets[:, None]  # (B, side + 1, 1)
    columns = whole[:, 1, None, None].long() + offsets  # (B, 1, side + 1)
    y = rows.clamp(0, height - 1)
    x = columns.clamp(0, width - 1)
    inside = (y == rows) & (x == columns)
    patches = images[batch, :, y, x] * inside[..., None]  # (B, side + 1, side + 1, C)

    # Blend neighbouring rows, then neighbouring columns.
    patches = patches[:, :-1].lerp(patches[:, 1:], down)
    patches = patches[:, :, :-1].lerp(patches[:, :, 1:], right)
    return patches.movedim(3, 1)


class Reader(nn.Module):
    """The features of an image of any size. Their maximum over places forgives a crop that is a little off.

    To try another network, replace this class. Saccader makes it, and uses only `forward` and `feature_width`.
    """

    sight = 23  # the side that a feature sees

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for outputs, stride in [(width, 2), (2 * width, 2), (4 * width, 1), (8 * width, 1)]:
            # With padding, the edges would win the maximum, and learning would start many times later.
            conv = nn.Conv2d(channels, outputs, 3, stride, bias=False)
            nn.init.kaiming_normal_(conv.weight)
            self.layers.extend([conv, nn.ReLU()])
            channels = outputs
        self.norm = nn.LayerNorm(channels)
        self.feature_width = channels

    def forward(self, images: Tensor) -> Tensor:
        """(B, feature_width) features. An image that is smaller than `sight` is padded."""
        lacking = max(0, self.sight - min(images.shape[2:]))
        centred = F.pad(8 * images - 4, [math.ceil(lacking / 2)] * 4)  # pixels become -4 to 4
        return self.norm(self.layers(centred).amax((2, 3)))


class Locator(nn.Module):
    """Scores each window from the proxy under and around it, and from the state that earlier crops have left.

    To try another, replace this class. Saccader makes it, and uses only `forward` and `remember`.
    """

    def __init__(self, channels: int, width: int, cells: int, recurrent: bool, feature_width: int) -> None:
        super().__init__()
        self.look = nn.Conv2d(channels, width, cells + 2, padding=1)
        self.propose = nn.Linear(width, 3, bias=False)
        nn.init.zeros_(self.propose.weight)  # so the posterior starts as the prior
        if recurrent:
            self.memory = nn.GRUCell(feature_width + 2, 4 * width)
            self.attend = nn.Linear(4 * width, width)

    def forward(self, proxy: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The (B, N) logits to add to the prior's, and (B, N, 2) shifts from -1 to 1."""
        centred = 8 * (proxy - proxy.mean((2, 3), keepdim=True))
        features = F.relu(self.look(centred)).flatten(2).mT  # (B, N, width)
        if state is not None:
            features = features * (1 + self.attend(state)[:, None])
        outputs = self.propose(features).float()
        scores, shifts = outputs.split([1, 2], 2)
        return scores.squeeze(2), shifts.tanh()

    def remember(self, features: Tensor, place: Tensor, state: Tensor | None) -> Tensor:
        """The next state, from the reader's features of a crop and its (B, 2) place, from -1 to 1."""
        return self.memory(torch.cat([features, place], 1), state)


class Saccader(nn.Module):
    """`kind` is saccade, prior (which has no locator), or a baseline that reads the proxy or the full image at once."""

    def __init__(self, channels: int, classes: int, args: Namespace) -> None:
        super().__init__()
        self.kind = args.model
        self.window = args.window
        self.shrink = args.shrink
        self.prior = args.prior
        self.fixations = args.fixations if self.kind in ("saccade", "prior") else 0
        self.cells = self.window // self.shrink  # a window's side in pixels of the proxy
        self.reader = Reader(channels, args.width)
        self.head = nn.Linear(self.reader.feature_width, classes)
        nn.init.zeros_(self.head.weight)  # or the first costs would be noise, from which the locator would learn
        self.locator = None
        if self.kind == "saccade":
            recurrent = self.fixations > 1
            self.locator = Locator(channels, args.width, self.cells, recurrent, self.reader.feature_width)

    def windows(self, proxy: Tensor) -> tuple[Tensor, Tensor]:
        """The (N, 2) centres of all windows, a proxy pixel apart, and the (B, N) prior logits: their brightness."""
        brightness = F.avg_pool2d(proxy.mean(1), self.cells, stride=1)
        rows, columns = (torch.arange(side) for side in brightness.shape[1:])
        centres = torch.cartesian_prod(rows, columns) * self.shrink + self.window / 2
        centres = centres.to(proxy.device, non_blocking=True)
        brightness = brightness.flatten(1)
        least, most = brightness.aminmax(dim=1, keepdim=True)
        return centres, self.prior * (brightness - least) / (most - least + 1e-6)

    def forward(self, images: Tensor, draws: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The (B, K) logits, the (B, T, 2) fixations, and the (B,) log-probability and KL of their windows.

        Windows are sampled by the (B, T) uniform `draws`; without them the likeliest are taken.
        """
        proxy = images if self.kind == "full" else F.avg_pool2d(images, self.shrink)  # "full" reads every pixel
        path = images.new_zeros(len(images), 0, 2)
        path_log_q = images.new_zeros(len(images))
        kl = images.new_zeros(len(images))
        if not self.fixations:
            return self.head(self.reader(proxy)).float(), path, path_log_q, kl

        grid, prior = self.windows(proxy)
        state = None
        features = []
        for turn in range(self.fixations):
            # Choose a window.
            log_p = prior.log_softmax(1)
            log_q = log_p
            if self.locator:
                scores, shifts = self.locator(proxy, state)
                log_q = (prior + scores).log_softmax(1)
            window = log_q.argmax(1, keepdim=True) if draws is None else draw_index(log_q, draws[:, turn, None])
            path_log_q = path_log_q + log_q.gather(1, window)[:, 0]
            kl = kl + (log_q.exp() * (log_q - log_p)).sum(1)

            # Refine its centre, and read the crop there.
            centres = grid[window]  # (B, 1, 2)
            if self.locator:
                centres = centres + REACH * self.shrink * shifts.take_along_dim(window[..., None], 1)
            crops = crop(images, centres[:, 0], self.window)
            features.append(self.reader(crops))
            path = torch.cat([path, centres.detach()], 1)
            if turn + 1 == self.fixations:
                break

            # Prepare to look elsewhere.
            prior = prior - 100 * near(grid, centres, APART * self.window)  # finite, in case no other window is left
            if self.locator:
                place = 2 * path[:, -1] / max(images.shape[2:]) - 1
                state = self.locator.remember(features[-1].detach(), place, state)
        logits = self.head(torch.stack(features).mean(0))
        return logits.float(), path, path_log_q, kl


def draw_index(log_q: Tensor, uniform: Tensor) -> Tensor:
    """(B, 1) samples of (B, N) distributions, as (B, 1) uniform draws decide."""
    cumulative = log_q.detach().exp().cumsum(1)
    return (cumulative < uniform * cumulative[:, -1:]).sum(1, keepdim=True)


def near(places: Tensor, others: Tensor, distance: float) -> Tensor:
    """Whether (..., 2) places are within a distance of others, in both row and column."""
    return (places - others).abs().amax(-1) < distance


# ---- Loss ----


def label_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """(B,) cross-entropies against (B, objects) labels; with several, each class is present or absent on its own."""
    if labels.shape[1] == 1:
        return F.cross_entropy(logits, labels[:, 0], reduction="none")
    targets = present(labels, logits.shape[1]).float()
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)


def present(labels: Tensor, classes: int) -> Tensor:
    """(B, K): which classes are among the (B, objects) labels."""
    return F.one_hot(labels, classes).any(1)


def standard_costs(losses: Tensor, count: int) -> Tensor:
    """How much worse than the global batch each image did. Times log q, it gives the score function's gradient."""
    all_losses = common.gather(losses, count)  # or the baseline would depend on the number of processes
    deviation, mean = torch.std_mean(all_losses, correction=0)
    return (losses.detach() - mean) / (deviation + 1e-6)


# ---- Evaluation ----


def decide(logits: Tensor, objects: int) -> Tensor:
    """(B, K): which classes the model names."""
    if objects > 1:
        return logits > 0
    return present(logits.argmax(1, keepdim=True), logits.shape[1])


@torch.no_grad()
def evaluate(model: Saccader, images: "Images", args: Namespace) -> dict[str, float]:
    device = next(model.parameters()).device
    means = common.Means()
    indices = common.shard(torch.arange(len(images)))
    plans = fixed_plans(images, indices, args)
    for inputs, labels, targets in labelled_batches(images, plans, args, device):
        logits, path, _, kl = model(inputs)
        named = decide(logits, args.objects)
        true = present(labels, logits.shape[1])
        values = {
            "top1": (named == true).all(1),
            "loss": label_loss(logits, labels),
            "kl": kl,
            "right": (named & true).sum(1),  # this and the next are for F1
            "claims": named.sum(1) + true.sum(1),
        }
        if targets is not None and model.fixations:
            hits = near(path[:, :, None], targets[:, None], ON_TARGET * args.window)  # (B, T, objects)
            values["on_target"] = hits.any(2)
            values["found"] = hits.any(1)
        means.add(len(inputs), **{name: value.double().mean() for name, value in values.items()})
    metrics = means.result()
    f1 = 2 * metrics.pop("right") / metrics.pop("claims")
    if args.objects > 1:
        metrics["f1"] = f1
    return metrics


@torch.no_grad()
def draw_pictures(model: Saccader, images: "Images", run: common.RunFolder) -> None:
    """The proxies of eight inputs, one input to try --predict on, and the fixations with their crops."""
    args = run.args
    device = next(model.parameters()).device
    indices = torch.linspace(0, len(images) - 1, 8).long()
    batches = labelled_batches(images, fixed_plans(images, indices, args), args, device)
    inputs = torch.cat([pixels for pixels, _, _ in batches])
    scenes = inputs.expand(-1, 3, -1, -1).cpu()
    proxies = F.interpolate(F.avg_pool2d(inputs, args.shrink), scale_factor=args.shrink)
    run.picture("proxy", torchvision.utils.make_grid(proxies, pad_value=1))
    run.picture("scene", scenes[0])
    if not model.fixations:
        return
    _, path, _, _ = model(inputs)
    colours: Any = ["red"] + ["yellow"] * (model.fixations - 1)
    marked = []
    for scene, xy in zip(scenes, path.flip(2).cpu(), strict=True):
        boxes = torch.cat([xy - args.window / 2, xy + args.window / 2], 1)  # (T, 4)
        marked.append(torchvision.utils.draw_bounding_boxes(scene, boxes, colors=colours))
    crops = torch.cat([crop(inputs, centres, args.window) for centres in path.unbind(1)])
    run.picture("fixations", torchvision.utils.make_grid(marked, pad_value=1))
    run.picture("crops", torchvision.utils.make_grid(crops, pad_value=1))


def validate(model: Saccader, data: "Splits", run: common.RunFolder) -> None:
    """Draw pictures, log a val row, and keep the best weights."""
    model.eval()
    draw_pictures(model, data.get("val", data["train"]), run)
    if "val" in data:
        is_best = run.log_val(evaluate(model, data["val"], run.args))
        if is_best:
            run.save("best.pt")


# ---- Training ----


def build_model(args: Namespace, device: torch.device) -> Saccader:
    common.seed_step(args.seed, 0)
    model = Saccader(args.channels, len(args.classes), args).eval()
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def muon_or_adamw(model: nn.Module, args: Namespace) -> torch.optim.Optimizer:
    groups = decay_groups(model.parameters(), args.weight_decay)
    if args.optimizer == "muon":
        return Muon(groups, args.lr)
    return torch.optim.AdamW(groups, args.lr, betas=(0.9, 0.95), fused=True)


def distribute(model: Saccader, args: Namespace, device: torch.device) -> Any:
    """The module that a training step calls: `model` under DDP."""
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    # DDP regroups gradients after its first backward pass. Get that over with, or a resume would round differently.
    blank = torch.zeros(1, *image_shape(args), device=device)
    wrapped(blank)[0].sum().backward()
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
    model = build_model(args, device)
    ddp_model = distribute(model, args, device)
    optimizer = muon_or_adamw(model, args)
    scaler = torch.GradScaler(device.type, enabled=args.precision == "fp16")
    autocast = common.autocast(args.precision, device)

    # By the fingerprint and the ids, a resume notices changed data, and trained images that have moved into val.
    run = common.RunFolder(args, fingerprint(data), best="top1", ids=identities(data))
    # These are what a checkpoint holds. If the folder has one, they and run.step are restored from it.
    run.resume(model=model, optimizer=optimizer, scaler=scaler)
    if args.init and run.step == 0:
        weights, _ = common.read_weights(args.init)
        common.take_weights(model, weights, args.init)
    if run.due(args.eval_every) and not run.evaluated:  # the run was stopped in this evaluation
        validate(model, data, run)

    steps = range(run.step + 1, args.steps + 1)
    plans = (step_plan(len(data["train"]), step, args) for step in steps)
    batches = labelled_batches(data["train"], plans, args, device)
    for step in steps:
        run.begin_step(step)  # SIGTERM and Ctrl-C now wait for the end of the step
        common.seed_step(args.seed, step)
        # On a bad image, next_batch saves the step before and ends the run.
        inputs, labels, _ = run.next_batch(batches)
        start = time.perf_counter()
        # Drawn for the global batch, so that the number of processes changes nothing.
        draws = common.shard(torch.rand(args.batch_size, args.fixations, device=device))

        model.train()
        optimizer.zero_grad()
        with autocast:
            logits, _, log_q, kl = ddp_model(inputs, draws)
        losses = label_loss(logits, labels)
        # Choosing a window has no gradient, so the locator learns from how each choice fared (the score function).
        costs = standard_costs(losses, args.batch_size)
        surrogate = losses + costs * log_q + args.beta * kl
        scaler.scale(surrogate.sum() * (WORLD / args.batch_size)).backward()  # DDP averages over the ranks

        scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), args.clip or math.inf, foreach=True)
        lr = args.lr * schedule(step, args.steps, args.schedule, args.warmup)
        for group in optimizer.param_groups:
            group["lr"] = lr
        scaler.step(optimizer)
        scaler.update()
        # This is the host's time. A GPU may still be at work, and waiting for it would slow every step.
        ms_per_image = 1000 * (time.perf_counter() - start) / len(inputs)
        run.means.add(len(inputs), loss=losses.mean(), kl=kl.mean(), grad_norm=grad_norm, ms_per_image=ms_per_image)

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

    if "test" in data:
        metrics = evaluate(model.eval(), data["test"], args)
        run.log_row("test", metrics)
    run.finish(f"--predict {run.folder / 'scene.png'}")  # saves last.pt as finished


# ---- Optimiser ----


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


# ---- Use ----


@torch.no_grad()
def use(model: Saccader, path: Path, args: Namespace) -> None:
    device = next(model.parameters()).device
    images = open_inputs(path, args)
    names = images.names
    size = torch.tensor(images.shape[1:])

    def rows_of(indices: Tensor, pixels: Tensor) -> list[dict]:
        rows = []
        batch_logits, fixations, _, _ = model(pixels / 255)
        for index, logits, centres in zip(indices.tolist(), batch_logits.cpu(), fixations.cpu(), strict=True):
            named = decide(logits[None], args.objects)[0]
            labels = list(itertools.compress(args.classes, named))
            row: dict[str, Any] = {"file": names[index]}
            if args.objects > 1:
                row.update(label=labels, probability=logits.sigmoid()[named].tolist())
            else:
                row.update(label=labels[0], probability=logits.softmax(0).max().item())
            # The model saw the file, or its middle, resized. Undo that, and turn (row, column) into (x, y).
            picture = images.picture(index, 2**16)  # asking for more than there is, so that nothing is scaled down
            own_size = torch.tensor([picture.height, picture.width])
            scales = own_size / size
            places = own_size / 2 + (centres - size / 2) * (scales.min() if args.centre_crop else scales)
            row["fixations"] = places.flip(1).round().long().tolist()
            rows.append(row)
        return rows

    batches = images.in_order()
    own = batches[RANK::WORLD]
    own_rows = map(rows_of, own, load(images, own, args.workers, device))
    for rows in common.in_turn(own_rows, len(batches)):
        for row in rows:
            common.print_row(**row)


# ---- Scenes and their batches ----
# A batch is made from a plan: (B,) indices, and (B, 4, 4) uniform draws. For each of a scene's four items, the draws
# decide its quadrant, its row and column there, and which image it is. Without --scenes, only the indices count.


def step_plan(count: int, step: int, args: Namespace) -> tuple[Tensor, Tensor]:
    """For training. Workers read ahead of the loop, so the scenes have a generator of their own."""
    indices = common.batch_indices(count, args.batch_size, args.seed, step)
    draws = torch.rand(args.batch_size, 4, 4, generator=common.generator(args.seed, step, "scenes"))
    return indices, common.shard(draws)


def fixed_plans(images: "Images", indices: Tensor, args: Namespace) -> list[tuple[Tensor, Tensor]]:
    """For evaluation: an image's scene depends on its index alone."""
    draws = torch.rand(len(images), 4, 4, generator=torch.Generator().manual_seed(0))
    batch_size = replace(images, shape=image_shape(args)).batch_size  # that suits scenes, which are larger than items
    return [(batch, draws[batch]) for batch in indices.split(batch_size) if len(batch)]


def labelled_batches(
    images: "Images", plans: Iterable[tuple[Tensor, Tensor]], args: Namespace, device: torch.device
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """Inputs, (B, objects) labels and the targets' centres if known, for each plan."""

    def pick(indices: Tensor, draws: Tensor) -> Tensor:
        """The (B, 4) items of scenes, of which the indexed image is the first target; or (B, 1) images."""
        if not args.scenes:
            return indices[:, None]
        others = (draws[:, 1:, 3].double() * len(images)).long()
        return torch.cat([indices[:, None], others], 1)

    numbers = class_numbers(images, args)
    plans, ahead = itertools.tee(plans)  # the loader reads ahead
    batches = load(images, (pick(*plan).flatten() for plan in ahead), args.workers, device)
    for (indices, draws), pixels in zip(plans, batches, strict=True):
        targets = pick(indices, draws)[:, : args.objects]
        labels = numbers[targets].to(device, non_blocking=True)  # a blocking copy would wait for a GPU's last step
        inputs = pixels / 255
        centres = None
        if args.scenes:
            items = inputs.unflatten(0, (-1, 4))
            inputs, centres = make_scenes(items, draws[..., :3], args)
        yield inputs, labels, centres


def make_scenes(items: Tensor, draws: Tensor, args: Namespace) -> tuple[Tensor, Tensor]:
    """Scenes from (B, 4, C, window, window) items and (B, 4, 3) uniform draws, with their targets' centres.

    Each item lies in a quadrant of its own, on a marker. The first --objects are the targets, whose markers are bright
    at the top; the others' are bright at the left. Each item loses its mean under every pixel of the proxy, so the
    proxy shows the markers alone, and only the labels can teach which of them matter.
    """
    side = args.window
    cell = args.shrink  # the side of a pixel of the proxy
    half = args.image_size // 2
    quadrants = draws[..., 0].argsort(1)  # places and markers are small, so the CPU works them out
    corners = (draws[..., 1:] * (half - side)).long()  # (B, 4, 2)
    corners += half * torch.stack([quadrants // 2, quadrants % 2], 2)

    rows = torch.arange(side)[:, None].expand(side, side)
    bright_top = torch.where(rows < side / 2, 0.4, 0.15)
    markers = torch.stack([bright_top if item < args.objects else bright_top.T for item in range(4)])
    markers = markers.to(items.device, non_blocking=True).expand(len(items), -1, -1, -1)
    layers = torch.cat([markers[..., None], items.movedim(2, 4)], 4)  # (B, 4, side, side, 1 + C)

    # Work on tiles that line up with the proxy's pixels, so that the cost does not grow with the scene.
    offsets = corners % cell
    tiles = paste(layers.flatten(0, 1)[:, None], offsets.view(-1, 1, 2), side + cell, 0)  # one for each item
    tiles = tiles.unflatten(2, (-1, cell)).unflatten(1, (-1, cell))  # (4 B, rows, cell, columns, cell, 1 + C)
    marker, pixels = tiles.tensor_split([1], -1)
    detail = pixels - pixels.mean((2, 4), keepdim=True)  # the mean under each pixel of the proxy
    tiles = 0.3 + marker + 0.3 * detail
    tiles = tiles.view(len(items), 4, side + cell, side + cell, -1)
    scenes = paste(tiles, corners - offsets, args.image_size, 0.3)
    centres = corners[:, : args.objects] + side / 2
    return scenes.movedim(3, 1), centres.to(items.device, non_blocking=True)


def paste(tiles: Tensor, corners: Tensor, side: int, background: float) -> Tensor:
    """(B, side, side, C) canvases with the (B, M, s, s, C) tiles at their (B, M, 2) corners."""
    count, _, size, _, channels = tiles.shape
    canvas = tiles.new_full((count, side, side, channels), background)
    places = corners[..., None] + torch.arange(size, device=corners.device)
    rows, columns = places.to(tiles.device, non_blocking=True).unbind(2)  # each (B, M, s)
    batch = torch.arange(count, device=tiles.device)[:, None, None, None]
    canvas[batch, rows[..., :, None], columns[..., None, :]] = tiles
    return canvas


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


def open_labelled(args: Namespace, device: torch.device) -> "Splits":
    """The splits: as items of a window's size where they make scenes, else at --image-size."""
    if not args.scenes:
        return drop_unlabelled_test(open_data(args, device))
    side = args.image_size
    unit = 2 * args.shrink
    if side % unit or side <= 2 * args.window:
        raise UserError(f"scenes need an --image-size above {2 * args.window} that is a multiple of {unit}")
    common.say(f"the images are the items of {side} x {side} scenes; --no-scenes takes them as they are")
    item_args = Namespace(**vars(args))
    item_args.image_size = args.window
    data = open_data(item_args, device)
    vars(args).update(vars(item_args), image_size=side)  # with what was found in the data
    return drop_unlabelled_test(data)


# ---- Entry points ----


def load_model(checkpoint: str | Path, device: str | torch.device = "cpu") -> Saccader:
    """The trained model, in eval mode. Called on pixels from 0 to 1, its first results are logits and fixations."""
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
            data = open_labelled(args, device)
            split = scored_split(data)
            metrics = evaluate(model, data[split], args)
            common.print_row(step=checkpoint["step"], split=split, **metrics)
        else:
            use(model, Path(args.predict), args)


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
