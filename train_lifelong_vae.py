"""Lifelong VAE: one model learns tasks in turn, sees only the current task's data, and keeps the earlier ones.

At each boundary the student is copied into a frozen teacher, whose samples stand in for the data that is gone, and the
categorical latent grows. Ramapuram, Gregorova and Kalousis, arXiv:1705.09847. --method also has elastic weight
consolidation (arXiv:1612.00796) and plain training. --data takes a named set, class folders, or a .npz with labels.

    python train_lifelong_vae.py
    python train_lifelong_vae.py --data fashion-mnist --download --method ewc
    torchrun --nproc_per_node=2 train_lifelong_vae.py --data mnist --download --permute --tasks 3
    python train_lifelong_vae.py --checkpoint runs/train_lifelong_vae/last.pt --sample 100 --to samples

Shapes: B images of P values, Gaussian latents of width D, J categories in all. Losses are nats an image. The model is
of bits: each value is drawn as 1 with the chance that its grey level gives.
The method ends with `train`. After it come EWC, the uses, the labels and the data.
"""

import bisect
import contextlib
import copy
import gzip
import hashlib
import itertools
import math
import os
import re
import unicodedata
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, ArgumentTypeError, Namespace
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
from torchvision.transforms.functional import to_pil_image

import common
from common import RANK, WORLD, UserError

FISHER_IMAGES = 512  # of each task, at a backward pass each
STEPS = 5000  # the default length, but at least one epoch and at most EPOCHS
EPOCHS = 150
PHOTO_SIZE = 32  # the default --image-size where images are large or of mixed sizes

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
    add("--image-size", type=size, help=f"None: the data's own if uniform and at most 128, else {PHOTO_SIZE}")
    add("--centre-crop", action="store_true", help="cut an image of another shape to fit, rather than stretch it")
    add("--pixel-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="of image files with over 8 bits")
    add("--batch-size", type=size, default=128, help="samples per update over all processes, replayed ones included")
    add("--lr", type=amount, default=3e-3, help="peak learning rate, which rises and falls in each task")
    add("--schedule", choices=["trapezoid", "cosine", "constant"], default="trapezoid", help="of the learning rate")
    add("--warmup", type=whole, metavar="STEPS", help="over which the rate rises; None: a twentieth of a task")
    add("--weight-decay", type=amount, default=0.0, help="of matrices")
    add("--clip", type=amount, default=0.0, help="largest gradient norm; 0 for no clipping")
    add("--seed", type=whole, default=0, help="of the weights, the order of the data and every random draw")
    add("--init", metavar="FILE", help="start a new run from these weights")
    add("--method", choices=["replay", "ewc", "none"], default="replay", help="what keeps the earlier tasks")
    add("--tasks", type=number(int, 1, 256), help="groups to cut the sorted classes into; None: up to 5")
    add("--groups", nargs="+", type=lambda text: text.split(","), metavar="A,B", help="each task's classes, by name")
    add("--permute", action="store_true", help="each task after the first is all images with their pixels shuffled")
    add("--width", type=size, default=256, help="of the hidden layers")
    add("--latent", type=size, default=16, help="dimensions of the Gaussian latent")
    add("--categories", type=number(int, 1, 256), default=2, help="that each task adds to the categorical latent")
    add("--consistency", type=amount, default=1.0, help="weight of the teacher's categories, with replay")
    add("--information", type=amount, default=1.0, help="weight of the mutual-information term, with replay")
    add("--ewc", type=amount, default=10.0, help="weight of the penalty, with ewc")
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
    add("--eval-every", type=whole, default=1000, help="steps between evaluations, besides those that end a task")
    add("--save-every", type=whole, default=1000, help="steps between saves, besides those at evaluations and stops")
    add("--keep-every", type=whole, default=0, help="steps between numbered checkpoints; 0: none")
    add("--checkpoint", metavar="FILE", help="take model and settings from here, to use it or to go on training")

    uses = parser.add_argument_group("using a trained model")
    add = uses.add_mutually_exclusive_group().add_argument
    add("--eval", action="store_true", help="print the metrics on test, or else on val")
    add("--sample", type=count, metavar="N", help="write N images, drawn by --seed from the prior")
    uses.add_argument("--to", metavar="DIR", help="where to write them; None: samples")
    # Each use, and the other flags that it reads. Any further one is refused.
    reads = {"eval": DATA_FLAGS, "sample": "seed to"}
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
    """The data. Chooses the tasks and the steps at which they end: `args` does not change after this."""
    if args.batch_size < WORLD:
        raise UserError(f"--batch-size must be at least {WORLD}: an image a process")
    if args.groups and args.permute:
        raise UserError("--groups and --permute are two ways to make tasks: give one of them")
    if args.method != "ewc":
        common.refuse_idle(args, "ewc", "without --method ewc")
    if args.method != "replay":
        common.refuse_idle(args, "consistency information", "without --method replay")
    data = open_data(args, device)  # sets args.channels and args.image_size
    if args.permute:
        args.tasks = args.tasks or 5
    else:
        data = drop_unlabelled_test(data)
        choose_groups(data, args)  # sets args.classes, args.tasks and args.groups
    args.steps = run_length(args, len(data["train"]))
    if args.steps < args.tasks:
        raise UserError(f"{args.steps} steps are too few for {args.tasks} tasks: raise --steps or --epochs")
    if "boundaries" not in args:  # a checkpoint brings its own
        args.boundaries = [task * args.steps // args.tasks for task in range(args.tasks + 1)]
    if args.steps != args.boundaries[-1]:
        remedy = f"give --steps {args.boundaries[-1]}, or start a new run with another --out"
        raise UserError(f"the run's length fixed the tasks' boundaries, so it cannot be extended or cut: {remedy}")
    return data


# ---- Model ----


def mlp(inputs: int, width: int, outputs: int) -> nn.Sequential:
    """Dense layers suit permuted pixels too. There is no BatchNorm, whose statistics would follow the newest task."""
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.SiLU(),
        nn.Linear(width, width),
        nn.SiLU(),
        nn.Linear(width, outputs),
    )


class MixedVAE(nn.Module):
    """A Gaussian latent z and a category c. All J categories exist from the start; growing makes more active.

    To try other networks, replace `encoder` or `decoder`, which only `encode` and `decode` call. The rest of the script
    uses those two methods, `sample`, `forward` and `noise_width`.
    """

    def __init__(self, values: int, width: int, latent: int, categories: int) -> None:
        super().__init__()
        self.latent = latent
        self.categories = categories
        self.noise_width = latent + categories  # D + J: the normal draws that decide an image's z and c
        self.encoder = mlp(values, width, 2 * latent + categories)
        self.decoder = mlp(latent + categories, width, values)

    def encode(self, images: Tensor, active: int) -> tuple[Tensor, Tensor, Tensor]:
        """The (B, D) means and log-variances of q(z|x), and the (B, active) log q(c|x)."""
        outputs = self.encoder(2 * images - 1).float()
        mean, log_var, logits, _ = outputs.split([self.latent, self.latent, active, self.categories - active], 1)
        # A variance below the prior's keeps an image unlike all that were seen from costing thousands of nats.
        return mean, F.logsigmoid(log_var), logits.log_softmax(1)

    def decode(self, z: Tensor, c: Tensor) -> Tensor:
        """The (B, P) logits of p(x|z, c), from (B, active) one-hot categories."""
        c = F.pad(c, (0, self.categories - c.shape[1]))  # (B, J)
        return self.decoder(torch.cat([z, c], 1)).float()

    def sample(self, noise: Tensor, active: int) -> Tensor:
        """The mean images of draws from the prior, given (B, D + J) normal noise."""
        z, scores = noise.tensor_split([self.latent], 1)
        c = F.one_hot(scores[:, :active].argmax(1), active)
        return self.decode(z, c.to(z)).sigmoid()

    def forward(
        self, images: Tensor, noise: Tensor, active: int, temperature: Tensor | float = 1.0, reencode: bool = False
    ) -> dict[str, Tensor]:
        """The (B,) terms of the loss, and `log_q` of the categories, given (B, D + J) normal noise."""
        mean, log_var, log_q = self.encode(images, active)
        z_noise, c_noise = noise.tensor_split([self.latent], 1)
        c = gumbel_softmax(log_q, c_noise[:, :active], temperature)
        z = mean + (log_var / 2).exp() * z_noise
        logits = self.decode(z, c)
        rec = F.binary_cross_entropy_with_logits(logits, images, reduction="none").sum(1)
        category_kl = (log_q.exp() * log_q).sum(1) + log_q.new_full((), active).log()  # c's prior is uniform
        kl = kl_from_prior(mean, log_var) + category_kl
        terms = {"rec": rec, "kl": kl, "log_q": log_q}
        if reencode:  # reading c back from the reconstruction bounds their mutual information, so c is not ignored
            _, _, read_back = self.encode(logits.sigmoid(), active)
            terms["information"] = F.nll_loss(read_back, c.argmax(1), reduction="none")
        return terms


# ---- Loss ----


def gumbel_softmax(log_q: Tensor, normal: Tensor, temperature: Tensor | float) -> Tensor:
    """A one-hot draw from q that has the gradient of its relaxation (arXiv:1611.01144)."""
    log_uniform = torch.special.log_ndtr(normal)
    scores = log_q - (-log_uniform).log()  # which adds Gumbel noise
    soft = (scores / temperature).softmax(1)
    hard = torch.zeros_like(scores).scatter(1, scores.argmax(1, keepdim=True), 1)  # one_hot would compile at each task
    return hard + (soft - soft.detach())


def kl_from_prior(mean: Tensor, log_var: Tensor) -> Tensor:
    """(B,) KL divergences of diagonal Gaussians from the standard normal."""
    return (mean.square() + log_var.exp() - 1 - log_var).sum(1) / 2


def consistency(teacher: Tensor, student: Tensor) -> Tensor:
    """KL(teacher || student) of log q(c|x). The student has more categories, and pays for giving them old images."""
    shared = student[:, : teacher.shape[1]]
    return (teacher.exp() * (teacher - shared)).sum(1)


# ---- Tasks ----


def task_at(step: int, args: Namespace) -> tuple[int, int, int]:
    """The task of a step, the step within it (from 1), and its length."""
    task = bisect.bisect_left(args.boundaries, step) - 1
    start, end = args.boundaries[task : task + 2]
    return task, step - start, end - start


def active_categories(task: int, args: Namespace) -> int:
    """With replay, each task adds its own. The other methods have them all from the start."""
    return args.categories * (task + 1 if args.method == "replay" else args.tasks)


def real_rows(task: int, args: Namespace) -> int:
    """How many of a batch are real. The rest are replayed, so that every task so far has an equal share."""
    return math.ceil(args.batch_size / (task + 1)) if args.method == "replay" else args.batch_size


def members(images: "Images", task: int, args: Namespace) -> Tensor:
    """The indices of a task's images."""
    if args.permute:
        return torch.arange(len(images))
    in_task = np.isin(np.asarray(images.labels, str), args.groups[task])
    return torch.from_numpy(np.flatnonzero(in_task))


def pixel_order(task: int, args: Namespace) -> Tensor:
    """The (P,) order in which a task shows an image's values. The channels of a pixel move together."""
    channels, height, width = image_shape(args)
    order = torch.arange(channels * height * width).view(channels, -1)
    if args.permute and task > 0:
        generator = torch.Generator().manual_seed(task)
        order = order[:, torch.randperm(height * width, generator=generator)]
    return order.flatten()


def task_batches(
    images: "Images", batches: Iterable[Tensor], task: int, args: Namespace, device: torch.device
) -> Iterator[Tensor]:
    """The (B, P) images of each batch of indices, as the task shows them."""
    order = pixel_order(task, args).to(device)
    return (pixels.flatten(1)[:, order] / 255 for pixels in load(images, batches, args.workers, device))


def real_batches(images: "Images", first: int, args: Namespace, device: torch.device) -> Iterator[Tensor]:
    """This rank's real rows at each step from `first` on."""
    for task, (start, end) in enumerate(itertools.pairwise(args.boundaries)):
        if end < first:
            continue
        indices = members(images, task, args)
        size = real_rows(task, args)
        seed = common.hash32(args.seed, task)
        own_steps = range(max(first - start, 1), end - start + 1)
        batches = (indices[common.batch_indices(len(indices), size, seed, step)] for step in own_steps)
        yield from task_batches(images, batches, task, args, device)


def draw_batch(real: Tensor, teacher: MixedVAE, task: int, args: Namespace) -> tuple[Tensor, Tensor]:
    """A step's (B, P) bits and their (B, D + J) noise. With replay, the teacher's samples fill the batch up."""
    # Drawn for the global batch, whose real rows come first, so that the number of processes changes nothing.
    noise = torch.randn(args.batch_size, 2, teacher.noise_width, device=real.device)
    thresholds = torch.rand(args.batch_size, real.shape[1], device=real.device)
    teacher_noise, student_noise = common.shard(noise).unbind(1)
    probabilities = real  # that a pixel is 1
    if args.method == "replay" and task > 0:
        samples = teacher.sample(teacher_noise[len(real) :], active_categories(task - 1, args))
        probabilities = torch.cat([real, samples])
    # As bits, the teacher's smooth images look like real ones; else the encoder would unlearn real ones.
    bits = common.shard(thresholds) < probabilities
    return bits.float(), student_noise


# ---- Evaluation ----


def with_fixed_noise(
    model: MixedVAE, images: "Images", indices: Tensor, task: int, args: Namespace
) -> Iterator[tuple[Tensor, Tensor]]:
    """This rank's part of these images as batches of bits, with noise. Both depend on an image's index alone."""
    device = next(model.parameters()).device
    batches = [batch for batch in common.shard(indices).split(images.batch_size) if len(batch)]
    for batch, grey in zip(batches, task_batches(images, batches, task, args, device), strict=True):
        generators = [common.generator("draws", index) for index in batch.tolist()]
        thresholds = torch.stack([torch.rand(grey.shape[1], generator=each) for each in generators])
        noise = torch.stack([torch.randn(model.noise_width, generator=each) for each in generators])
        yield (thresholds.to(grey) < grey).float(), noise.to(grey)


@torch.no_grad()
def evaluate(model: MixedVAE, images: "Images", newest: int, args: Namespace) -> dict[str, float]:
    """The ELBO of each task up to `newest`, and of all their images together."""
    means = common.Means()
    for task in range(newest + 1):
        indices = members(images, task, args)
        for inputs, noise in with_fixed_noise(model, images, indices, task, args):
            terms = model(inputs, noise, active_categories(newest, args))
            rec = terms["rec"].mean()
            kl = terms["kl"].mean()
            elbo = -rec - kl
            means.add(len(inputs), elbo=elbo, rec=rec, kl=kl, **{f"task{task}/elbo": elbo})
    return means.result()


def score_task(model: MixedVAE, data: "Splits", task: int, run: common.RunFolder) -> None:
    """At a task's end, add its row to the table of forgetting, and log it unless `validate` just has."""
    metrics = evaluate(model.eval(), data.get("val", data["train"]), task, run.args)
    elbos = [metrics.get(f"task{earlier}/elbo", math.nan) for earlier in range(task + 1)]
    run.state["table"].append(elbos)
    if "val" in data and not run.evaluated:
        run.log_val(metrics)


def forgetting(table: list[list[float]]) -> float:
    """The ELBO that the earlier tasks have lost since each one ended, on average. Row i was measured after task i."""
    losses = []
    for task, row in enumerate(table[:-1]):
        if not math.isnan(row[task]):  # it is NaN if val has no image of the task
            losses.append(row[task] - table[-1][task])
    return sum(losses) / max(len(losses), 1)


def report_forgetting(table: list[list[float]], split: str) -> None:
    heads = "".join(f"task {task}".rjust(10) for task in range(len(table)))
    common.say(f"ELBO on {split:<6}{heads}")
    for task, row in enumerate(table):
        cells = "".join(f"{elbo:10.1f}" for elbo in row)
        common.say(f"after task {task:<3}{cells}")
    common.say(f"forgetting: {forgetting(table):.1f} nats")


@torch.no_grad()
def draw_pictures(model: MixedVAE, images: "Images", newest: int, run: common.RunFolder) -> None:
    """Two rows of inputs and reconstructions for each task; a row of samples for each category, with a z a column."""
    args = run.args
    device = next(model.parameters()).device
    active = active_categories(newest, args)
    one_hots = torch.eye(active, device=device)
    common.seed_step(args.seed, 0)
    rows = []
    for task in range(newest + 1):
        indices = members(images, task, args)
        shown = torch.linspace(0, len(indices) - 1, 10).long()
        inputs = images[indices[shown]].flatten(1) / 255
        order = pixel_order(task, args)
        bits = inputs[:, order].bernoulli()
        mean, _, log_q = model.encode(bits.to(device), active)
        outputs = model.decode(mean, one_hots[log_q.argmax(1)]).sigmoid().cpu()
        rows += [inputs, outputs[:, order.argsort()]]  # both in the true order
    z = torch.randn(10, args.latent).repeat(active, 1)
    samples = model.decode(z.to(device), one_hots.repeat_interleave(10, 0)).sigmoid()
    for name, pixels in {"reconstructions": torch.cat(rows), "samples": samples}.items():
        run.picture(name, torchvision.utils.make_grid(pixels.view(-1, *image_shape(args)), nrow=10))


def validate(model: MixedVAE, data: "Splits", run: common.RunFolder) -> None:
    """Draw pictures and log a val row. There is no best.pt, since a model that has seen fewer tasks would win."""
    model.eval()
    task, _, _ = task_at(run.step, run.args)
    draw_pictures(model, data["train"], task, run)
    if "val" in data:
        run.log_val(evaluate(model, data["val"], task, run.args))


# ---- Training ----


def build_model(args: Namespace, device: torch.device) -> MixedVAE:
    common.seed_step(args.seed, 0)
    values = math.prod(image_shape(args))
    model = MixedVAE(values, args.width, args.latent, args.categories * args.tasks)
    return model.eval().to(device)


def distribute(model: MixedVAE, args: Namespace, device: torch.device) -> Any:
    """The module that a training step calls: `model` under DDP."""
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    # DDP regroups gradients after its first backward pass. Get that over with, or a resume would round differently.
    blank = torch.zeros(1, math.prod(image_shape(args)), device=device)
    noise = blank.new_zeros(1, model.noise_width)
    wrapped(blank, noise, 1)["rec"].sum().backward()
    return torch.compile(wrapped) if args.compile else wrapped


def decay_groups(weights: Iterable[Tensor], weight_decay: float) -> list[dict]:
    """Parameter groups in which biases and normalisation scales do not decay."""
    trained = [weight for weight in weights if weight.requires_grad]
    return [
        {"params": [weight for weight in trained if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in trained if weight.ndim <= 1], "weight_decay": 0.0},
    ]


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
    model = build_model(args, device)  # the student
    teacher = copy.deepcopy(model).requires_grad_(False)  # the weights at the last boundary, which anchor EWC too
    fisher = nn.ParameterList()  # for EWC: how much each weight matters to the earlier tasks
    if args.method == "ewc":
        fisher.extend(map(torch.zeros_like, model.parameters())).requires_grad_(False)
    ddp_model = distribute(model, args, device)
    groups = decay_groups(model.parameters(), args.weight_decay)
    optimizer = torch.optim.AdamW(groups, args.lr, betas=(0.9, 0.95), fused=True)
    scaler = torch.GradScaler(device.type, enabled=args.precision == "fp16")
    autocast = common.autocast(args.precision, device)
    replay = args.method == "replay"

    # By the fingerprint and the ids, a resume notices changed data, and trained images that have moved into val.
    run = common.RunFolder(args, fingerprint(data), best=None, ids=identities(data))
    # These are what a checkpoint holds. If the folder has one, they and run.step are restored from it.
    run.resume(model=model, teacher=teacher, fisher=fisher, optimizer=optimizer, scaler=scaler)
    table = run.state.setdefault("table", [])  # a row for each finished task; saved with the checkpoint
    if args.init and run.step == 0:
        weights, _ = common.read_weights(args.init)
        common.take_weights(model, weights, args.init)
    if run.due(args.eval_every) and not run.evaluated:  # the run was stopped in this evaluation
        validate(model, data, run)

    steps = range(run.step + 1, args.steps + 1)
    batches = real_batches(data["train"], steps.start, args, device)
    for step in steps:
        task, own_step, own_steps = task_at(step, args)
        # A boundary comes before begin_step, since its val row belongs to the step before.
        if len(table) < task:  # going by the table, a resumed run crosses it exactly once
            run.save("last.pt")  # as before any evaluation, which may meet a bad image
            score_task(model, data, task - 1, run)
            if args.method == "ewc":
                losses, count = single_losses(model, data["train"], task - 1, args)
                add_fisher(fisher, model, losses, count)
            teacher.load_state_dict(model.state_dict())
            optimizer.state.clear()

        run.begin_step(step)  # SIGTERM and Ctrl-C now wait for the end of the step
        common.seed_step(args.seed, step)
        # On a bad image, next_batch saves the step before and ends the run.
        real = run.next_batch(batches)
        inputs, noise = draw_batch(real, teacher, task, args)  # the real rows, and then the replayed ones
        temperature = torch.tensor(0.5 ** (own_step / own_steps))  # a new float would make torch.compile recompile

        model.train()
        optimizer.zero_grad()
        with autocast:
            terms = ddp_model(inputs, noise, active_categories(task, args), temperature, replay)
        log_q = terms.pop("log_q")
        terms = {name: term.mean() for name, term in terms.items()}
        loss = terms["rec"] + terms["kl"]
        if replay:
            loss += args.information * terms["information"]
        if replay and task > 0:
            replayed = slice(len(real), None)
            _, _, teacher_log_q = teacher.encode(inputs[replayed], active_categories(task - 1, args))
            terms["consistency"] = consistency(teacher_log_q, log_q[replayed]).sum() / len(inputs)
            loss += args.consistency * terms["consistency"]
        if args.method == "ewc" and task > 0:
            terms["penalty"] = ewc_penalty(model, teacher, fisher)
            loss += args.ewc * terms["penalty"]
        loss_weight = len(inputs) * WORLD / args.batch_size  # its share of the batch; WORLD undoes DDP's mean
        scaler.scale(loss * loss_weight).backward()

        scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), args.clip or math.inf, foreach=True)
        lr = args.lr * schedule(own_step, own_steps, args.schedule, args.warmup)
        for group in optimizer.param_groups:
            group["lr"] = lr
        scaler.step(optimizer)
        scaler.update()
        run.means.add(len(inputs), loss=loss, grad_norm=grad_norm, **terms)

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

    score_task(model, data, args.tasks - 1, run)
    if "test" in data:
        metrics = evaluate(model, data["test"], args.tasks - 1, args)
        run.log_row("test", metrics)
    report_forgetting(table, "val" if "val" in data else "train")
    run.finish("--sample 64 --to FOLDER")  # saves last.pt as finished


# ---- Elastic weight consolidation (--method ewc) ----


def ewc_penalty(model: nn.Module, anchor: nn.Module, fisher: Iterable[Tensor]) -> Tensor:
    """Half the squared distance from the anchor, with each weight counted by its Fisher information."""
    distances = []
    for weight, old, importance in zip(model.parameters(), anchor.parameters(), fisher, strict=True):
        distances.append((importance * (weight - old).square()).sum())
    return torch.stack(distances).sum() / 2


def single_losses(model: MixedVAE, images: "Images", task: int, args: Namespace) -> tuple[Iterator, int]:
    """The -ELBO of each of this rank's share of some images of a task, and their number over all ranks."""
    indices = members(images, task, args)
    indices = indices[:: math.ceil(len(indices) / FISHER_IMAGES)]

    def losses() -> Iterator[Tensor]:  # one at a time, so that only one graph is held
        for inputs, noise in with_fixed_noise(model, images, indices, task, args):
            for image, own_noise in zip(inputs, noise, strict=True):
                terms = model(image[None], own_noise[None], active_categories(task, args), temperature=0.5)
                yield (terms["rec"] + terms["kl"]).sum()

    return losses(), len(indices)


def add_fisher(fisher: Iterable[Tensor], model: nn.Module, losses: Iterable[Tensor], count: int) -> None:
    """Add the mean squared gradient of `count` single losses over all ranks. A batch's squared mean would be near 0."""
    weights = list(model.parameters())
    squares = [torch.zeros_like(weight) for weight in weights]
    for loss in losses:
        gradients = torch.autograd.grad(loss, weights)
        for total, gradient in zip(squares, gradients, strict=True):
            total.addcmul_(gradient, gradient)
    for importance, total in zip(fisher, squares, strict=True):
        dist.all_reduce(total)  # or each rank would have a penalty from its own images alone
        importance += total / count


# ---- Use ----


@torch.no_grad()
def use(model: MixedVAE, task: int, args: Namespace) -> None:
    folder = Path(args.to or "samples")
    if (folder / f"{args.sample:06d}.png").exists():
        raise UserError(f"{folder} holds more samples than these would replace: empty it, or give another --to")
    device = next(model.parameters()).device
    noise = torch.randn(args.sample, model.noise_width).split(64)  # every rank draws all of it alike
    own = (model.sample(batch.to(device), active_categories(task, args)).cpu() for batch in noise[RANK::WORLD])
    batches = common.in_turn(own, len(noise))
    pictures = (picture.view(image_shape(args)) for batch in batches for picture in batch)
    names = [f"{index:06d}" for index in range(args.sample)]
    write_pictures(folder, Path(args.checkpoint), names, pictures, args.use)


def write_pictures(folder: Path, source: Path, names: list[str], pictures: Iterable[Tensor], use: str) -> None:
    """One PNG for each name. Old extensions stay in the names if that alone tells two of them apart."""
    if RANK != 0:
        for _ in pictures:  # which the ranks may be making together
            pass
        return
    stems = [os.path.splitext(name)[0] for name in names]
    if len(set(stems)) < len(stems):
        stems = names
    files = [folder / f"{stem}.png" for stem in stems]
    if any(file.exists() and file.resolve().is_relative_to(source.resolve()) for file in files):
        raise UserError(f"--to {folder} would overwrite files of {source}: give another folder")
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", common.claim_outputs(files, use))
    for file, picture in zip(files, pictures, strict=True):
        with common.whole_file(file) as stream:
            common.to_image(picture).save(stream, "png", pnginfo=notes)
    common.remark(f"wrote {len(files)} pictures to {folder}")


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


def choose_groups(data: "Splits", args: Namespace) -> None:
    """Set args.classes and args.groups, where a checkpoint or the user has not, and see that every task has images."""
    if data["train"].labels is None:
        raise UserError(f"{args.data} has no labels to make tasks of: give train_labels in a .npz, or --permute")
    args.classes = getattr(args, "classes", class_names(data))
    check_classes(data, args)
    if not args.tasks:
        args.tasks = len(args.groups) if args.groups else min(len(args.classes), 5)
    if not args.groups:
        if args.tasks > len(args.classes):
            problem = f"{args.data} has {len(args.classes)} classes for {args.tasks} tasks"
            raise UserError(f"{problem}: lower --tasks, or --permute")
        args.groups = [group.tolist() for group in np.array_split(args.classes, args.tasks)]
    if args.tasks != len(args.groups):
        raise UserError(f"--tasks is {args.tasks}, but there are {len(args.groups)} groups of classes: leave it out")
    for name in itertools.chain(*args.groups):
        if name not in args.classes:
            raise UserError(f"--groups has no class {name} to take: choose from {', '.join(args.classes)}")
    for task, group in enumerate(args.groups):
        common.say(f"task {task}: {', '.join(group)}")
        if not len(members(data["train"], task, args)):
            raise UserError(f"task {task} has no training image left: add some, or lower --val-fraction")
        if "val" in data and not len(members(data["val"], task, args)):
            common.remark(f"warning: task {task} has no val image, so its forgetting is not measured")


# ---- Entry points ----


def load_model(checkpoint: str | Path, device: str | torch.device = "cpu") -> MixedVAE:
    """The trained model, in eval mode. Its `encode` takes (B, P) bits, and `sample` and `decode` make images."""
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
        task, _, _ = task_at(checkpoint["step"], args)
        if args.eval:
            data = open_data(args, device)
            if not args.permute:
                data = drop_unlabelled_test(data)
                class_numbers(data[scored_split(data)], args)  # refuses missing and unknown labels
            split = scored_split(data)
            metrics = evaluate(model, data[split], task, args)
            common.print_row(step=checkpoint["step"], split=split, **metrics)
        else:
            use(model, task, args)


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
