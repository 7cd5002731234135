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
from argparse import Namespace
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
from torchvision.transforms.functional import resize, to_pil_image

import common
from common import RANK, WORLD, UserError

FISHER_IMAGES = 512  # of each task, at a backward pass each
STEPS = 5000  # the default length, but at least one epoch and at most EPOCHS
EPOCHS = 150
PHOTO_SIZE = 32  # the default --image-size where images are large or of mixed sizes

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
    add("--image-size", type=size, help=f"(default: the data's own if uniform and at most 128, else {PHOTO_SIZE})")
    add("--centre-crop", action="store_true", help="cut an image of another shape to fit, rather than stretch it")
    add("--pixel-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="of image files with over 8 bits")
    add("--batch-size", type=size, default=128, help="samples per update over all processes, replayed ones included")
    add("--lr", type=amount, default=3e-3, help="peak learning rate, which rises and falls in each task")
    add("--schedule", choices=["trapezoid", "cosine", "constant"], default="trapezoid", help="of the learning rate")
    add("--warmup", type=natural, metavar="STEPS", help="over which the rate rises (default: a twentieth of a task)")
    add("--weight-decay", type=amount, default=0.0, help="of matrices")
    add("--clip", type=amount, default=0.0, help="largest gradient norm; 0 for no clipping")
    add("--seed", type=natural, default=0, help="of the weights, the order of the data and every random draw")
    add("--init", metavar="FILE", help="start a new run from these weights")
    add("--method", choices=["replay", "ewc", "none"], default="replay", help="what keeps the earlier tasks")
    add("--tasks", type=number(int, 1, 256), help="groups to cut the sorted classes into (default: up to 5)")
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
    add("--eval-every", type=natural, default=1000, help="steps between evaluations, besides those that end a task")
    add("--save-every", type=natural, default=1000, help="steps between saves, besides those at evaluations and stops")
    add("--keep-every", type=natural, default=0, help="steps between numbered checkpoints; 0: none")
    add("--checkpoint", metavar="FILE", help="take model and settings from here, to use it or to go on training")

    uses = parser.add_argument_group("using a trained model")
    add = uses.add_mutually_exclusive_group().add_argument
    add("--eval", action="store_true", help="print the metrics on test, or else on val")
    add("--sample", type=count, metavar="N", help="write N images, drawn by --seed from the prior")
    uses.add_argument("--to", metavar="DIR", help="where to write them (default: samples)")
    # Each use, and the other flags that it reads. Any further one is refused.
    reads = {"eval": DATA_FLAGS, "sample": "seed to"}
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
    """The data. Chooses the tasks and the steps at which they end: `args` does not change after this."""
    if args.batch_size < WORLD:
        raise UserError(f"--batch-size must be at least {WORLD}: an image a process")
    if args.groups and args.permute:
        raise UserError("--groups and --permute are two ways to make tasks: give one of them")
    if args.method != "ewc":
        common.refuse_idle(args, "ewc", "without --method ewc")
    if args.method != "replay":
        common.refuse_idle(args, "consistency information", "without --method replay")
    data = open_data(open_datasets(args), args)  # sets args.channels and args.image_size
    if args.permute:
        args.tasks = args.tasks or 5
    elif set(data["train"].labels) == {""}:
        raise UserError(f"{args.data} has no labels to make tasks of: give classes, or --permute")
    else:
        choose_classes(data, args)
        choose_groups(data, args)  # sets args.tasks and args.groups
    args.steps = run_length(args, len(data["train"]))
    if args.steps < args.tasks:
        raise UserError(f"{args.steps} steps are too few for {args.tasks} tasks: raise --steps or --epochs")
    common.fill_in(args, boundaries=[task * args.steps // args.tasks for task in range(args.tasks + 1)])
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


def real_batches(images: "Images", first: int, args: Namespace, device: torch.device) -> Iterator[Tensor]:
    """This rank's (B, P) real rows at each step from `first` on, as their task shows them."""
    for task, (start, end) in enumerate(itertools.pairwise(args.boundaries)):
        if end < first:
            continue
        indices = members(images, task, args)
        size = real_rows(task, args)
        seed = common.hash32(args.seed, task)
        own_steps = range(max(first - start, 1), end - start + 1)
        order = pixel_order(task, args).to(device)
        jobs = (seeded(indices[common.batch_indices(len(indices), size, seed, step)], seed, step) for step in own_steps)
        for pixels, _ in load(images, (job or [(0, ())] for job in jobs)):
            real = pixels[: len(range(RANK, size, WORLD))]  # a rank may have no real row
            yield real.flatten(1).index_select(1, order)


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
    order = pixel_order(task, args)
    for batch, pixels, _ in one_pass(images, indices):
        grey = pixels.flatten(1)[:, order]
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
    device = common.current_device()
    active = active_categories(newest, args)
    one_hots = torch.eye(active, device=device)
    common.seed_step(args.seed, 0)
    rows = []
    for task in range(newest + 1):
        indices = members(images, task, args)
        shown = torch.linspace(0, len(indices) - 1, 10).long()
        inputs = take(images, indices[shown]).flatten(1).cpu()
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
    wrapped.require_backward_grad_sync = WORLD > 1  # a process that is alone has nobody to exchange with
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
    data = open_experiment(args)
    model = build_model(args, device)  # the student
    teacher = copy.deepcopy(model).requires_grad_(False)  # the weights at the last boundary, which anchor EWC too
    fisher = nn.ParameterList()  # for EWC: how much each weight matters to the earlier tasks
    if args.method == "ewc":
        fisher.extend(map(torch.zeros_like, model.parameters())).requires_grad_(False)
    ddp_model = distribute(model, args, device)
    groups = decay_groups(model.parameters(), args.weight_decay)
    optimizer = torch.optim.AdamW(groups, args.lr, betas=(0.9, 0.95), fused=True)
    scaler = torch.GradScaler(device.type, enabled=args.precision == "fp16")
    autocast = common.autocast(model, args.precision, device)
    replay = args.method == "replay"

    run = common.RunFolder(args, fingerprint(data), best=None)
    # These are what a checkpoint holds. If the folder has one, they and run.step are restored from it.
    run.resume(model=model, teacher=teacher, fisher=fisher, optimizer=optimizer, scaler=scaler)
    table = run.state.setdefault("table", [])  # a row for each finished task; saved with the checkpoint
    if args.init and run.step == 0:
        common.take_weights(model, args.init)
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
        real = run.next_batch(batches)  # on a bad image, this saves the step before and ends the run
        common.seed_step(args.seed, step)  # after the loader, which seeds each sample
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
        if stopping or validating or keeping or run.due(args.save_every):
            run.save("last.pt")
        if keeping:
            run.save(f"step_{step:07d}.pt")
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
    folder = args.to or "samples"
    names = sample_names(folder, args.sample)
    noise = torch.randn(args.sample, model.noise_width).to(common.current_device()).split(64)  # alike on all ranks
    own = (model.sample(batch, active_categories(task, args)).cpu() for batch in noise[RANK::WORLD])
    batches = common.in_turn(own, len(noise), f"{args.sample:,} pictures")
    pictures = (picture.view(image_shape(args)) for batch in batches for picture in batch)
    write_pictures(folder, names, pictures, args.use)


def sample_names(folder: str, count: int) -> list[str]:
    if Path(folder, f"{count:06d}.png").exists():
        raise UserError(f"{folder} holds more samples than these would replace: empty it, or give another --to")
    return [f"{index:06d}" for index in range(count)]


def write_pictures(folder: str | Path, names: list[str], pictures: Iterable[Tensor], use: str) -> None:
    """One PNG for each name. Old extensions stay in the names if that alone tells two of them apart."""
    stems = [os.path.splitext(name)[0] for name in names]
    if len(set(stems)) < len(stems):
        stems = names
    files = [Path(folder, f"{stem}.png") for stem in stems]
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", common.claim_outputs(files, use))
    for file, picture in zip(files, pictures, strict=True):  # which the ranks may be making together
        if RANK == 0:
            with common.whole_file(file) as stream:
                common.to_image(picture).save(stream, "png", pnginfo=notes)
    common.remark(f"wrote {len(files)} pictures to {folder}")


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


def choose_groups(data: "Splits", args: Namespace) -> None:
    """Set args.groups, where a checkpoint or the user has not, and see that every task has images."""
    common.fill_in(args, tasks=len(args.groups) if args.groups else min(len(args.classes), 5))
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
        model: Any = build_model(args, torch.device(device))
    model.load_state_dict(common.load_checkpoint(checkpoint)["model"])
    model.preprocess = functools.partial(preprocess, args, device)
    model.classes = getattr(args, "classes", [])  # --permute has none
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
            data = open_data(open_datasets(args), args)
            if not args.permute:
                choose_classes(data, args)
            split = scored_split(data)
            metrics = evaluate(model, data[split], task, args)
            common.print_row(step=checkpoint["step"], split=split, **metrics)
        else:
            use(model, task, args)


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
