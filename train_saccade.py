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
import functools
import gzip
import hashlib
import itertools
import math
import mmap
import os
import pickle
import re
import time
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
import torch.nn.functional as F
import torchvision
from PIL import Image, ImageDraw, ImageFont, ImageOps, ImageSequence, PngImagePlugin
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import resize, to_pil_image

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
    parser = common.new_parser(__doc__)
    number = common.number
    count = number(int, 1)
    natural = number(int, 0)
    size = number(int, 1, 2**16)
    few = number(int, 0, 256)
    amount = number(float, 0, 1e9)

    add = parser.add_argument_group("the experiment (names the run folder; cannot change within a run)").add_argument
    add("--data", type=data_source, default="glyphs", help=f"glyphs, {', '.join(NAMED_SETS)}, a folder or a .npz")
    add("--val-fraction", type=number(float, 0, 1), default=0.1, help="share of train held out if there is no val")
    add("--image-size", type=size, help=f"(default: 4 windows for scenes; the data's up to 128, or {PHOTO_SIZE})")
    add("--centre-crop", action="store_true", help="cut an image of another shape to fit, rather than stretch it")
    add("--pixel-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="of image files with over 8 bits")
    add("--batch-size", type=size, default=64, help="samples per update over all processes")
    add("--lr", type=amount, default=5e-3, help="peak learning rate")
    add("--schedule", choices=["trapezoid", "cosine", "constant"], default="trapezoid", help="of the learning rate")
    add("--warmup", type=natural, metavar="STEPS", help="over which the rate rises (default: a twentieth of the run)")
    add("--weight-decay", type=amount, default=0.05, help="of matrices")
    add("--clip", type=amount, default=0.0, help="largest gradient norm; 0 for no clipping")
    add("--seed", type=natural, default=0, help="of the weights, the order of the data and every random draw")
    add("--init", metavar="FILE", help="start a new run from these weights")
    add("--optimizer", choices=["muon", "adamw"], default="muon", help="with adamw, learning starts much later")
    add("--model", choices=["saccade", "prior", "proxy", "full"], default="saccade", help="prior: crops, no locator")
    add("--scenes", action=BooleanOptionalAction, help="the images are items of scenes (default: for named sets)")
    add("--objects", type=number(int, 1, 4), default=1, help="targets among the four items of a scene")
    add("--fixations", type=number(int, 1, 64), help="crops an image (default: --objects for scenes, else 4)")
    add("--window", type=size, default=32, help="side of a crop")
    add("--shrink", type=size, default=8, help="side of the block of pixels that a pixel of the proxy averages")
    add("--width", type=size, default=16, help="channels of the first layers")
    add("--prior", type=number(float, 0, 50), help="logit of the brightest window (default: 20 for scenes, else 0)")
    add("--beta", type=amount, default=0.01, help="weight of the KL from the prior")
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
    add("--eval-every", type=natural, default=500, help="steps between evaluations; 0: only at the end")
    add("--save-every", type=natural, default=500, help="steps between saves, besides those at evaluations and stops")
    add("--keep-every", type=natural, default=0, help="steps between numbered checkpoints; 0: none")
    add("--checkpoint", metavar="FILE", help="take model and settings from here, to use it or to go on training")

    uses = parser.add_argument_group("using a trained model")
    add = uses.add_mutually_exclusive_group().add_argument
    add("--eval", action="store_true", help="print the metrics on test, or else on val")
    add("--predict", metavar="PATH", help="print the class and fixations of an image, a folder or an array file")
    # Each use, and the other flags that it reads. Any further one is refused.
    reads = {"eval": f"{DATA_FLAGS} scenes fixations prior", "predict": f"{IMAGE_FLAGS} fixations prior"}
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
    """The data. Chooses each setting that was left as None to suit it: `args` does not change after this."""
    if args.batch_size < max(2, WORLD):
        raise UserError(f"--batch-size must be at least {max(2, WORLD)}: two to compare, and one a process")
    if args.window % args.shrink:
        raise UserError(f"--window {args.window} must be a multiple of --shrink {args.shrink}")
    if args.model in ("proxy", "full"):
        common.refuse_idle(args, "fixations prior beta", f"on --model {args.model}")
    common.fill_in(args, scenes=isinstance(args.data, str))  # a name, not a path
    if args.scenes:
        common.fill_in(args, image_size=4 * args.window)
        if args.shrink == 1:
            raise UserError("scenes hide their items from the proxy, which would leave nothing: raise --shrink")
    elif args.objects > 1:
        raise UserError("these images have one label each: leave out --objects, or make them items with --scenes")
    data = open_labelled(args)  # sets args.channels and args.image_size
    choose_classes(data, args)
    args.steps = run_length(args, len(data["train"]))
    common.fill_in(args, fixations=args.objects if args.scenes else 4, prior=20.0 if args.scenes else 0.0)
    if args.model == "prior" and not args.prior:
        raise UserError("--model prior looks where the prior is highest, and this one is flat: give a --prior above 0")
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
    means = common.Means()
    indices = common.shard(torch.arange(len(images)))
    plans = fixed_plans(images, indices, args)
    for inputs, labels, targets in labelled_batches(images, plans, args):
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
    indices = torch.linspace(0, len(images) - 1, 8).long()
    batches = labelled_batches(images, fixed_plans(images, indices, args), args)
    inputs = torch.cat([pixels for pixels, _, _ in batches])
    scenes = inputs[:, torch.arange(3) % args.channels].cpu()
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
    wrapped.require_backward_grad_sync = WORLD > 1  # a process that is alone has nobody to exchange with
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
    model = build_model(args, device)
    ddp_model = distribute(model, args, device)
    optimizer = muon_or_adamw(model, args)
    scaler = torch.GradScaler(device.type, enabled=args.precision == "fp16")
    autocast = common.autocast(model, args.precision, device)

    run = common.RunFolder(args, fingerprint(data), best="top1")
    # These are what a checkpoint holds. If the folder has one, they and run.step are restored from it.
    run.resume(model=model, optimizer=optimizer, scaler=scaler)
    if args.init and run.step == 0:
        common.take_weights(model, args.init)
    if run.due(args.eval_every) and not run.evaluated:  # the run was stopped in this evaluation
        validate(model, data, run)

    steps = range(run.step + 1, args.steps + 1)
    plans = (step_plan(len(data["train"]), step, args) for step in steps)
    batches = labelled_batches(data["train"], plans, args)
    for step in steps:
        run.begin_step(step)  # SIGTERM and Ctrl-C now wait for the end of the step
        inputs, labels, _ = run.next_batch(batches)  # on a bad image, this saves the step before and ends the run
        common.seed_step(args.seed, step)  # after the loader, which seeds each sample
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
        if stopping or validating or keeping or run.due(args.save_every):
            run.save("last.pt")
        if keeping:
            run.save(f"step_{step:07d}.pt")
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


# ---- Use ----


@torch.no_grad()
def use(model: Saccader, path: Path, args: Namespace) -> None:
    images = open_inputs(path, args)
    size = torch.tensor(image_shape(args)[1:])
    results = collect(lambda inputs, _: model(inputs)[:2], images)
    if RANK != 0:
        return
    for index, (name, logits, centres) in enumerate(zip(images.names, *results, strict=True)):
        named = decide(logits[None], args.objects)[0]
        labels = list(itertools.compress(args.classes, named))
        row: dict[str, Any] = {"file": name}
        if args.objects > 1:
            row.update(label=labels, probability=logits.sigmoid()[named].tolist())
        else:
            row.update(label=labels[0], probability=logits.softmax(0).max().item())
        # The model saw the file, or its middle, resized. Undo that, and turn (row, column) into (x, y).
        picture = images.picture(index, FULL_SIZE)
        own_size = torch.tensor([picture.height, picture.width])
        scales = own_size / size
        places = own_size / 2 + (centres - size / 2) * (scales.min() if args.centre_crop else scales)
        common.print_row(**row, fixations=places.flip(1).round().long().tolist())


# ---- Scenes and their batches ----
# A batch is made from a plan: (B,) indices, and (B, 4, 4) uniform draws. For each of a scene's four items, the draws
# decide its quadrant, its row and column there, and which image it is. Without --scenes, only the indices count.
# Whatever follows in a plan seeds the Dataset.


def step_plan(count: int, step: int, args: Namespace) -> tuple:
    """For training. Workers read ahead of the loop, so the scenes have a generator of their own."""
    indices = common.batch_indices(count, args.batch_size, args.seed, step)
    draws = torch.rand(args.batch_size, 4, 4, generator=common.generator(args.seed, step, "scenes"))
    return indices, common.shard(draws), args.seed, step


def fixed_plans(images: "Images", indices: Tensor, args: Namespace) -> list[tuple[Tensor, Tensor]]:
    """For evaluation: an image's scene depends on its index alone."""
    draws = torch.rand(len(images), 4, 4, generator=torch.Generator().manual_seed(0))
    batch_size = replace(images, args=args).batch_size  # that suits scenes, which are larger than items
    return [(batch, draws[batch]) for batch in indices.split(batch_size) if len(batch)]


def labelled_batches(images: "Images", plans: Iterable[tuple], args: Namespace) -> Iterator[tuple]:
    """Inputs, (B, objects) labels and the targets' centres if known, for each plan."""

    def pick(indices: Tensor, draws: Tensor) -> Tensor:
        """The (B, 4) items of scenes, of which the indexed image is the first target; or (B, 1) images."""
        if not args.scenes:
            return indices[:, None]
        others = (draws[:, 1:, 3].double() * len(images)).long()
        return torch.cat([indices[:, None], others], 1)

    plans, ahead = itertools.tee(plans)  # the loader reads ahead
    jobs = (seeded(pick(indices, draws).flatten(), *keys) for indices, draws, *keys in ahead)
    for (indices, draws, *_), (inputs, labels) in zip(plans, load(images, jobs), strict=True):
        labels = labels.view(len(indices), -1)[:, : args.objects]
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
    tiles = torch.add(0.3 + marker, detail, alpha=0.3)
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


def open_labelled(args: Namespace) -> "Splits":
    """The splits: as items of a window's size where they make scenes, else at --image-size."""
    if not args.scenes:
        return open_data(open_datasets(args), args)
    side = args.image_size
    unit = 2 * args.shrink
    if side % unit or side <= 2 * args.window:
        raise UserError(f"scenes need an --image-size above {2 * args.window} that is a multiple of {unit}")
    common.say(f"the images are the items of {side} x {side} scenes; --no-scenes takes them as they are")
    item_args = Namespace(**vars(args))
    item_args.image_size = args.window
    data = open_data(open_datasets(item_args), item_args)
    vars(args).update(vars(item_args), image_size=side)  # with what was found in the data
    return data


# ---- Entry points ----


def load_model(checkpoint: str | Path, device: str | torch.device = "cpu") -> Saccader:
    """The trained model, in eval mode. Called on pixels from 0 to 1, its first results are logits and fixations."""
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
            data = open_labelled(args)
            choose_classes(data, args)
            split = scored_split(data)
            metrics = evaluate(model, data[split], args)
            common.print_row(step=checkpoint["step"], split=split, **metrics)
        else:
            use(model, Path(args.predict), args)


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
