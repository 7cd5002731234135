"""An any-order autoregressive model: one network predicts every hidden variable from any visible ones, and chaining its
predictions scores any subset of an image, samples, and inpaints.

MAC (Shih, Sadigh and Ermon, arXiv:2205.13554) fixes one order of the variables, and trains on the masks that queries
then meet; --mask uniform is ARDM (arXiv:2110.02037), which trains for all orders. The default network is far smaller
than the paper's, and trains with Muon. --data takes a named set, a folder, an array file, or the codes that
train_vqvae.py --encode writes.

    python train_mac.py
    torchrun --nproc_per_node=8 train_mac.py --data codes.npz --width 256 --depth 4 --batch-size 256 --steps 100000
    python train_mac.py --checkpoint runs/train_mac/last.pt --inpaint photos --region bottom --to inpainted

Shapes: B images of N = C x H x W variables with K levels each, of which t are visible. A query has T of the variables,
and the loss may take M targets. The method ends with `train`. After it come another network, the optimiser, the
uses, the code grids and the data.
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
import torch.nn.functional as F
import torchvision
from PIL import Image, ImageDraw, ImageFont, ImageOps, ImageSequence, PngImagePlugin
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import resize, to_pil_image

import common
from common import RANK, WORLD, UserError

MASKS = ["marginal", "uniform", "joint", "inpainting", "mixture"]
COMPONENTS = 5  # of the mixture of logistics
STEPS = 1200  # the default length, but at least one epoch and at most EPOCHS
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
    add("--data", type=data_source, default="glyphs", help=f"glyphs, {', '.join(NAMED_SETS)}, a folder, array or codes")
    add("--val-fraction", type=number(float, 0, 1), default=0.1, help="share of train held out if there is no val")
    add("--image-size", type=size, help=f"(default: the data's own if uniform and at most 128, else {PHOTO_SIZE})")
    add("--centre-crop", action="store_true", help="cut an image of another shape to fit, rather than stretch it")
    add("--pixel-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="of image files with over 8 bits")
    add("--batch-size", type=size, default=16, help="samples per update over all processes")
    add("--optimizer", choices=["muon", "adamw"], default="muon", help="adamw wants a lower --lr in large networks")
    add("--lr", type=amount, default=0.015, help="peak learning rate")
    add("--schedule", choices=["trapezoid", "cosine", "constant"], default="trapezoid", help="of the learning rate")
    add("--warmup", type=natural, metavar="STEPS", help="over which the rate rises (default: a twentieth of the run)")
    add("--weight-decay", type=amount, default=0.01, help="of matrices")
    add("--clip", type=amount, default=1.0, help="largest gradient norm; 0 for no clipping")
    add("--seed", type=natural, default=0, help="of the weights, the order of the data and every random draw")
    add("--init", metavar="FILE", help="start a new run from these weights")
    add("--mask", choices=MASKS, default="marginal", help="queries to train for; mixture: half marginal, half uniform")
    add("--reweight", action=BooleanOptionalAction, help="favour fuller masks (default: for marginal ones)")
    add("--order", choices=["spaced", "natural", "random"], help="(default: spaced, or random with --mask uniform)")
    add("--levels", type=number(int, 2, 2**16), help="values of a variable (default: 256, or the size of the codebook)")
    add("--head", choices=["logistic", "softmax"], help="(default: logistic for pixels of over 32 levels)")
    add("--targets", type=count, help="hidden variables of an image that the loss is estimated from (default: all)")
    add("--flips", choices=["none", "mirror", "all"], default="none", help="all: also upside down and quarter turns")
    add("--network", choices=["unet", "local"], default="unet", help="local learns pixels fastest")
    add("--width", type=size, help="channels at full size, doubling up to 256 below (default: 16, or 128 for codes)")
    add("--depth", type=few, default=1, help="residual blocks at each size, each way")
    add("--ema", type=number(float, 0, 1), default=0.0, help="decay of a weight average that is the result; 0 for none")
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
    add("--eval-every", type=natural, default=2000, help="steps between evaluations; 0: only at the end")
    add("--save-every", type=natural, default=1000, help="steps between saves, besides those at evaluations and stops")
    add("--keep-every", type=natural, default=0, help="steps between numbered checkpoints; 0: none")
    add("--checkpoint", metavar="FILE", help="take model and settings from here, to use it or to go on training")
    add("--accumulate", type=count, default=1, help="micro-batches that each process splits its samples into")
    add("--queries", type=count, default=1, help="queries an image for test rows and --eval; more lower the error")
    add(
        "--exact", type=natural, default=0, metavar="COUNT", help="evaluate whole chains, on this many images; 0: don't"
    )

    uses = parser.add_argument_group("using a trained model")
    add = uses.add_mutually_exclusive_group().add_argument
    add("--eval", action="store_true", help="print the metrics on test, or else on val")
    add("--sample", type=count, metavar="N", help="write N images, or grids of codes, drawn by --seed")
    add("--inpaint", metavar="PATH", help="fill the --region of an image, or of each in a folder or an array file")
    add("--score", metavar="PATH", help="print the exact bits per dimension of each such image")
    add = uses.add_argument
    add("--region", default="bottom", help="top, bottom, left, right, centre, or an image that is white there")
    add("--per-pass", type=count, default=1, help="variables drawn at once: faster, but not quite the model's draws")
    add("--temperature", type=number(float, 0.01, 10), default=1.0, help="below 1, draws are cleaner and less varied")
    add("--to", metavar="PATH", help="where to write (default: samples or inpainted, a folder or for codes a .npz)")
    # Each use, and the other flags that it reads. Any further one is refused.
    reads = {
        "eval": f"{DATA_FLAGS} order queries exact",
        "sample": "order seed per_pass temperature to",
        "inpaint": f"{IMAGE_FLAGS} order seed per_pass temperature region to",
        "score": f"{IMAGE_FLAGS} order seed",
    }
    return common.settle(parser, argv, experiment, __file__, reads)


def run_length(args: Namespace, count: int, epochs: int = EPOCHS) -> int:
    """The number of steps, for `count` training images. By default each of them is seen at least once."""
    steps = math.ceil((args.epochs or epochs) * count / args.batch_size)
    most = max(STEPS, math.ceil(count / args.batch_size))
    return args.steps or (steps if args.epochs else min(steps, most))


def build_datasets(args: Namespace) -> dict[str, Any]:
    """train, and val and test if there are any. A Dataset of yours goes here: it gives (C, H, W) images."""
    return find_splits(args.data, args)


def open_experiment(args: Namespace) -> "Splits":
    """The splits, of pixels or codes. Chooses the settings that depend on them: `args` does not change after this."""
    if not args.eval and args.batch_size < WORLD * args.accumulate:  # evaluation has batches of its own
        raise UserError(f"--batch-size must be at least {WORLD * args.accumulate} (processes x --accumulate)")
    if "codes" not in args:  # a checkpoint brings it
        args.codes = holds_codes(args.data)
    if args.codes:
        data = open_code_splits(args)  # sets args.channels, args.image_size and args.levels
        common.fill_in(args, width=128, head="softmax")
        if args.head == "logistic":
            raise UserError("--head logistic needs values with an order, which codes lack: use softmax")
        if args.network != "unet" or args.flips != "none":
            raise UserError("--network and --flips are for pixels, not codes: leave them out")
    else:
        data = open_data(open_datasets(args), args)  # sets args.channels and args.image_size
        common.fill_in(args, width=16, levels=256)
        common.fill_in(args, head="softmax" if args.levels <= 32 else "logistic")
        if args.levels > 256:
            raise UserError(f"pixels have 256 values, not --levels {args.levels}: give at most 256")
    _, height, width = image_shape(args)
    if args.flips == "all" and height != width:
        raise UserError(f"--flips all needs square images, not {height} x {width}: give --image-size or --flips mirror")
    common.fill_in(args, order="random" if args.mask == "uniform" else "spaced")
    common.fill_in(args, reweight=args.mask in ("marginal", "mixture"))
    if "train" in data:  # --eval needs none
        args.steps = run_length(args, len(data["train"]))
    return data


# ---- Model ----


class Conditionals(nn.Module):
    """p(x_j | the visible variables), for many j in one pass. Each --network adds its layers and a `forward`.

    That takes (B, N) levels and their mask, and gives the (B, N, P) parameters of each variable's distribution, or only
    those of (B, M) `targets`. Another distribution needs only its P in `outputs`, and its formula in `nats`.
    """

    def __init__(self, shape: tuple[int, ...], levels: int, head: str) -> None:
        super().__init__()
        self.shape = shape
        self.levels = levels
        self.logistic = head == "logistic"
        self.outputs = 3 * COMPONENTS if self.logistic else levels  # P

    def nats(self, outputs: Tensor, values: Tensor) -> Tensor:
        """-log p(values) under the distributions `outputs`, whose leading dimensions broadcast with them."""
        if not self.logistic:
            log_probs = outputs.log_softmax(-1)
            return -log_probs.take_along_dim(values[..., None], -1)[..., 0]
        logits, means, log_scales = outputs.movedim(-1, 0).contiguous().chunk(3)  # each (COMPONENTS, ...)
        top = self.levels - 1
        sharpness = (2 - log_scales).clamp(-2, 7).exp()  # 1 / scale
        errors = (2 * values / top - 1 - means) * sharpness  # the levels span -1 to 1
        half_bin = sharpness / top
        # A logistic's mass in a bin is a product of three factors. The end bins are open, and keep one each.
        has_upper_edge = values < top
        has_lower_edge = values > 0
        log_mass = F.logsigmoid(errors + half_bin) * has_upper_edge
        log_mass = log_mass + F.logsigmoid(half_bin - errors) * has_lower_edge
        width_factor = -torch.expm1(-2 * half_bin)
        log_mass = log_mass + width_factor.log() * (has_lower_edge & has_upper_edge)
        return -(logits.log_softmax(0) + log_mass).logsumexp(0)


def pick(x: Tensor, targets: Tensor | None = None) -> Tensor:
    """From (B, N, ...) to the (B, M, ...) of some variables of each image. None stands for all."""
    if targets is None:
        return x
    starts = x.shape[1] * torch.arange(len(x), device=x.device)[:, None]
    rows = x.flatten(0, 1).index_select(0, (starts + targets).flatten())  # whose gradient is cheaper than indexing's
    return rows.unflatten(0, targets.shape)


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(width, width, 3, padding=1)
        self.mix = nn.Conv2d(width, width, 1, bias=False)
        nn.init.zeros_(self.mix.weight)  # starting as the identity keeps deep stacks stable without normalisation

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mix(F.silu(self.spatial(x)))


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = math.gcd(width, 4)
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x.flatten(2).mT)  # (B, H * W, width)
        qkv = self.qkv(tokens).unflatten(2, (3, self.heads, -1))
        qkv = qkv.permute(2, 0, 3, 1, 4)  # (3, B, heads, H * W, width / heads)
        attended = F.scaled_dot_product_attention(*qkv)
        tokens = attended.transpose(1, 2).flatten(2)
        return self.mix(tokens).mT.view_as(x)


class UNet(nn.Module):
    """Blocks around a U-Net of half the side, down to a side of 8, where attention lets every place see every other.

    To try another network, replace `body` in Predictor. It needs only `forward`, from (B, width, H, W) to that shape.
    """

    def __init__(self, width: int, depth: int, side: int) -> None:
        super().__init__()
        self.before = nn.Sequential(*[Residual(width) for _ in range(depth)])
        self.after = nn.Sequential(*[Residual(width) for _ in range(depth)])
        self.inner: nn.Module = Attention(width)
        if side > 8:
            wider = max(width, min(2 * width, 256))
            down = nn.Conv2d(width, wider, 3, stride=2, padding=1)
            up = nn.Conv2d(wider, 4 * width, 1)
            smaller = UNet(wider, depth, math.ceil(side / 2))
            self.inner = nn.Sequential(down, smaller, up, nn.PixelShuffle(2))

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        x = self.before(x)
        inner = self.inner(x)[..., :height, :width]  # an odd side comes back one longer
        return self.after(x + inner)


class Predictor(Conditionals):
    """--network unet. Pixels enter as numbers, and codes embedded."""

    def __init__(self, shape: tuple[int, ...], levels: int, codes: bool, head: str, width: int, depth: int) -> None:
        super().__init__(shape, levels, head)
        channels, *size = shape
        self.embedding = nn.Embedding(levels, width) if codes else None
        features = width + 2 if codes else 5  # F, of each variable
        kernel_size = 1 if codes else 5
        self.stem = nn.Conv2d(channels * features, width, kernel_size, padding="same")
        self.position = nn.Parameter(torch.zeros(1, width, *size))
        self.body = UNet(width, depth, max(size))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, channels * self.outputs)

    def forward(self, values: Tensor, visible: Tensor, targets: Tensor | None = None) -> Tensor:
        if self.embedding:
            features = self.embedding(values)
        else:  # pure black and white are common, and say more about the neighbours than their brightness does
            top = self.levels - 1
            features = torch.stack([4 * values / top - 2, values == 0, values == top], 2)
        mask = visible[..., None].float()
        visible_share = mask.mean(1, keepdim=True).expand_as(mask)
        x = torch.cat([features * mask, mask, visible_share], 2)  # (B, N, F)
        x = x.unflatten(1, self.shape).movedim(1, 3)  # (B, H, W, C, F)
        x = x.flatten(3).movedim(3, 1)  # (B, C * F, H, W), channels last
        x = self.body(self.stem(x) + self.position)
        x = self.norm(x.movedim(1, 3))  # (B, H, W, width)
        x = self.head(x).float().unflatten(3, (self.shape[0], -1))  # (B, H, W, C, P)
        return pick(x.movedim(3, 1).flatten(1, 3), targets)


def to_levels(pixels: Tensor, args: Namespace) -> Tensor:
    """(B, N) values below --levels: the nearest of that many evenly spaced shades. Codes stay as they are."""
    values = pixels if args.codes else pixels.clamp(0, 1) * (args.levels - 1)
    return values.flatten(1).round().long()


def flip(pixels: Tensor, flips: str, coins: Tensor) -> Tensor:
    """Mirror (B, C, H, W) images by (B, 3) coins. "all" gives each of a square's eight symmetries the same chance."""
    mirror, invert, transpose = coins.T[..., None, None, None]
    pixels = torch.where(mirror, pixels.flip(3), pixels)
    if flips == "all":
        pixels = torch.where(invert, pixels.flip(2), pixels)
        pixels = torch.where(transpose, pixels.mT, pixels)
    return pixels


# ---- Masks ----
# A mask is (B, N) and true where visible. In draw_masks its columns are in the model's order: "first" is leftmost.
# A query's probability is a chain of T factors, each of which predicts its next member from those before.
# `ranks` has each variable's place in the order, and nothing to do with processes. With the ranks [2, 0, 3, 1] and the
# members [1, 1, 1, 0], the chain is [1, 0, 2, 4]: it predicts the second variable, then the first, then the third.


def subsets(noise: Tensor, sizes: Tensor) -> Tensor:
    """A uniformly chosen set of each of the (B, 1) sizes, from (B, N) noise."""
    return noise.argsort(1) < sizes  # of a random permutation, exactly that many entries are below the size


def first(members: Tensor, count: Tensor) -> Tensor:
    """The leftmost `count` members of each row."""
    return members & (members.cumsum(1) <= count)


def draw_t(law: Tensor, reweight: bool, count: int) -> Tensor:
    """(B, 1) numbers of visible variables, by their (N,) weights. MAC's reweighting multiplies those by t + 1."""
    if reweight:
        law = law * torch.arange(1, len(law) + 1)
    edges = law.double().cumsum(0)
    quantiles = (torch.randperm(count) + torch.rand(count).double()) / count  # stratified, for a steadier gradient
    return torch.searchsorted(edges[:-1], quantiles * edges[-1])[:, None]


def draw_masks(kind: str, reweight: bool, count: int, n: int) -> Tensor:
    """The visible sets that the chains of a kind of query pass through: first t, then a query that reaches it.

    Every query counts alike, so a chain of T factors has the weight 1 / T at each of them. The chance of t visible
    variables is then the sum of the weights of all queries whose chains have a factor that sees t.
    """
    place = torch.arange(n)
    noise = torch.rand(count, n)
    match kind:
        case "uniform":  # any t variables
            return subsets(noise, draw_t(torch.ones(n), reweight, count))
        case "joint":  # the first t of all
            return place < draw_t(torch.ones(n), reweight, count)
        case "marginal":  # the first t of a query that has more than t
            weights = 1 / (place + 1)  # of queries of 1 to N variables
            law = weights.flip(0).cumsum(0).flip(0)  # at each t, the weight of all the queries that reach it
            t = draw_t(law, reweight, count)
            sizes = 1 + torch.multinomial(weights * (place >= t), 1)
            return first(subsets(noise, sizes), t)
        case "inpainting":  # evidence of at most t, and the first of the others
            weights = 1 / (n - place)  # of evidence of 0 to N - 1 variables
            t = draw_t(weights.cumsum(0), reweight, count)
            sizes = torch.multinomial(weights * (place <= t), 1)
            evidence = subsets(noise, sizes)
            return evidence | first(~evidence, t - sizes)
        case "mixture":
            uniform = draw_masks("uniform", False, count, n)
            marginal = draw_masks("marginal", reweight, count, n)
            return torch.where(torch.rand(count, 1) < 0.5, uniform, marginal)
    raise NotImplementedError(kind)


def places(order: str, width: int, noise: Tensor) -> Tensor:
    """(B, N): each variable's place in the order. A random order comes from the (B, N) noise."""
    if order == "random":
        return noise.argsort(1)
    place = torch.arange(noise.shape[1])
    if order == "spaced":  # every stride-th variable first, with a stride that scatters them over rows and columns
        stride = round(1.4 * width)
        while math.gcd(stride, width) > 1:
            stride += 1
        variables = (place % stride).argsort(stable=True)  # the one at each place
        place = variables.argsort()
    return place.expand_as(noise)


def training_masks(args: Namespace) -> Tensor:
    """The global batch's masks, laid out as the images are. Each must hide at least one variable."""
    shape = image_shape(args)
    masks = draw_masks(args.mask, args.reweight, args.batch_size, math.prod(shape))
    ranks = places(args.order, shape[2], torch.rand(masks.shape))
    return masks.gather(1, ranks)


def chain_of(members: Tensor, ranks: Tensor) -> Tensor:
    """(B, N): the t at which the chain over `members` predicts each of them, and N for the other variables."""
    n = members.shape[1]
    variables = ranks.where(members, n).argsort(1)  # the members in their order, and then the others
    return variables.argsort(1).where(members, n)


# ---- Loss ----


def draw_targets(visible: Tensor, count: int) -> Tensor:
    """(B, M) hidden variables of each image, at random; where too few are hidden, visible ones make up the number.

    Their loss estimates that of all hidden variables. A fixed M spares a GPU the wait for a count.
    """
    noise = torch.rand(visible.shape, device=visible.device) - visible.float()
    return noise.topk(min(count, visible.shape[1]), sorted=False).indices


def hidden_loss(nats: Tensor, visible: Tensor) -> Tensor:
    """Nats for each hidden variable. All of them are trained on, although a chain reads only the next."""
    hidden = ~visible
    per_image = (nats * hidden).sum(1) / hidden.sum(1)
    return per_image.mean()


# ---- Evaluation ----


def estimate_nats(model: Conditionals, values: Tensor, chain: Tensor, t: Tensor, any_order: bool) -> Tensor:
    """(B,) T times the factor at t of each chain, whose mean over t is -log p(query).

    If the order is random, any hidden member might have come next, and their mean varies less.
    """
    members = chain < chain.shape[1]
    visible = chain < t
    scored = (members & ~visible) if any_order else (chain == t)
    nats = model.nats(model(values, visible), values)  # (B, N)
    factor = (nats * scored).sum(1) / scored.sum(1)
    return factor * members.sum(1)


def exact_nats(model: Conditionals, values: Tensor, chain: Tensor) -> Tensor:
    """-log p(query) for one image's (N,) values and chain, with its T passes in batches."""
    members = chain < len(chain)
    every_t = torch.arange(int(members.sum()), device=chain.device)[:, None]  # (T, 1)
    estimates = []
    for t in every_t.split(32):
        copies = values.expand(len(t), -1)
        estimates.append(estimate_nats(model, copies, chain[None], t, any_order=False))
    return torch.cat(estimates).double().mean()


def query_bits(model: Conditionals, values: Tensor, indices: Tensor, number: int, args: Namespace) -> Tensor:
    """(2, B) bits a dimension of each image and of a random subset of it. Index and `number` alone fix the draws."""
    n = values.shape[1]
    generators = [common.generator("query", index, number) for index in indices.tolist()]
    noise = torch.stack([torch.rand(2 * n + 2, generator=each, dtype=torch.float64) for each in generators])
    order_noise, member_noise, size_noise, t_noise = noise.split([n, n, 1, 1], 1)
    ranks = places(args.order, model.shape[2], order_noise)
    joint_sizes = torch.full_like(size_noise, n)  # (B, 1)
    marginal_sizes = (n * size_noise).floor() + 1
    nats = []
    for sizes in (joint_sizes, marginal_sizes):
        members = subsets(member_noise, sizes)
        chain = chain_of(members, ranks).to(values.device)
        if args.exact:
            per_image = [exact_nats(model, *image) for image in zip(values, chain, strict=True)]
            nats.append(torch.stack(per_image))
        else:
            t = (t_noise * sizes).long().to(values.device)
            nats.append(estimate_nats(model, values, chain, t, any_order=args.order == "random"))
    return torch.stack(nats).double() / (n * math.log(2))


@torch.no_grad()
def evaluate(model: Conditionals, images: "Images", args: Namespace, queries: int = 1) -> dict[str, float]:
    """Bits a dimension of whole images (joint) and of random subsets (marginal), with their standard errors."""
    names = ("joint_bpd", "marginal_bpd")
    means = common.Means()
    count = min(args.exact or len(images), len(images))
    chosen = common.shard(torch.arange(count) * len(images) // count)  # evenly spaced, and this rank's part of them
    batches = [batch for batch in chosen.split(1 if args.exact else 32) if len(batch)]
    loaded = load(images, list(map(seeded, batches)))
    for indices, (pixels, _) in zip(common.progress(batches, f"{count:,} images"), loaded, strict=True):
        values = to_levels(pixels, args)
        per_query = [query_bits(model, values, indices, number, args) for number in range(queries)]
        per_image = torch.stack(per_query).mean(0)  # (2, B)
        for name, bits in zip(names, per_image, strict=True):
            means.add(len(bits), **{name: bits.mean(), f"{name}_square": bits.square().mean()})
    row = means.result()
    for name in names:
        variance = max(row.pop(f"{name}_square") - row[name] ** 2, 0)
        row[f"{name}_se"] = math.sqrt(variance / max(count - 1, 1))
    return row


@torch.no_grad()
def fill(
    model: Conditionals, values: Tensor, visible: Tensor, order: str, per_pass: int, temperature: float = 1
) -> Tensor:
    """Draw the hidden variables in the model's order. Those of one pass do not see each other, which costs quality."""
    values = values.clone()
    levels = torch.arange(model.levels, device=values.device)[None]  # (1, K)
    ranks = places(order, model.shape[2], torch.rand(values.shape))
    chain = chain_of(~visible, ranks.to(values.device))
    most_hidden = int((~visible).sum(1).max())
    passes = math.ceil(most_hidden / per_pass)
    for number in common.progress(range(1, passes + 1), f"drawing {len(values)} images"):
        chosen = ~visible & (chain < number * per_pass)
        outputs = model(values, visible)[chosen]  # (chosen, P)
        log_probs = -model.nats(outputs[:, None], levels)  # (chosen, K)
        values[chosen] = torch.multinomial((log_probs / temperature).softmax(1), 1)[:, 0]
        visible = visible | chosen
    return values


def preview(model: Conditionals, images: "Images", args: Namespace) -> Tensor:
    """Four rows: images, their upper halves, those halves completed, and samples; in 64 passes."""
    indices = torch.linspace(0, len(images) - 1, 8).long()
    values = to_levels(take(images, indices), args)
    common.seed_step(args.seed, 0)
    hidden = read_region("bottom", model.shape).to(values.device)
    visible = ~hidden.expand_as(values)
    masks = torch.cat([visible, torch.zeros_like(visible)])  # a sample starts with nothing visible
    per_pass = math.ceil(values.shape[1] / 64)
    filled = fill(model, values.repeat(2, 1), masks, args.order, per_pass)
    top = args.levels - 1
    halves = torch.where(visible, values, top / 2)
    rows = torch.cat([values, halves, filled]) / top
    return torchvision.utils.make_grid(rows.unflatten(1, model.shape), nrow=8)


def validate(model: Conditionals, data: "Splits", run: common.RunFolder) -> None:
    """Draw a picture, log a val row, and keep the best weights."""
    model.eval()
    split = "val" if "val" in data else "train"
    run.picture("preview", preview(model, data[split], run.args))
    if split == "val":
        is_best = run.log_val(evaluate(model, data[split], run.args))
        if is_best:
            run.save("best.pt")


# ---- Training ----


def build_model(args: Namespace, device: torch.device) -> Conditionals:
    common.seed_step(args.seed, 0)
    shape = image_shape(args)
    if args.network == "local":
        model: Conditionals = LocalNetwork(shape, args.levels, args.head, args.width, args.depth)
    else:
        model = Predictor(shape, args.levels, args.codes, args.head, args.width, args.depth)
    return model.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def distribute(live: Conditionals, args: Namespace) -> Any:
    """The module that a training step calls: `live` under DDP."""
    wrapped = DistributedDataParallel(live, gradient_as_bucket_view=True)
    # DDP regroups gradients after its first backward pass. Get that over with, or a resume would round differently.
    blank = torch.zeros(1, math.prod(live.shape), dtype=torch.long, device=common.current_device())
    wrapped(blank, blank.bool()).sum().backward()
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
    ddp_model = distribute(live, args)
    groups = decay_groups(live.parameters(), args.weight_decay)
    optimizer = Muon(groups, args.lr) if args.optimizer == "muon" else torch.optim.AdamW(groups, args.lr, fused=True)
    scaler = torch.GradScaler(device.type, enabled=args.precision == "fp16")
    autocast = common.autocast(live, args.precision, device)
    best = "-joint_bpd" if args.mask == "joint" else "-marginal_bpd"  # joint masks train for no marginal

    run = common.RunFolder(args, fingerprint(data), best=best)
    # These are what a checkpoint holds. If the folder has one, they and run.step are restored from it.
    run.resume(model=model, live=live, optimizer=optimizer, scaler=scaler)
    if args.init and run.step == 0:
        common.take_weights(live, args.init)
        model.load_state_dict(live.state_dict())
    if run.due(args.eval_every) and not run.evaluated:  # the run was stopped in this evaluation
        validate(model, data, run)

    steps = range(run.step + 1, args.steps + 1)
    batches = training_batches(data["train"], steps, args)
    for step in steps:
        run.begin_step(step)  # SIGTERM and Ctrl-C now wait for the end of the step
        pixels, _ = run.next_batch(batches)  # on a bad image, this saves the step before and ends the run
        common.seed_step(args.seed, step)  # after the loader, which seeds each sample
        # These are drawn for the global batch, so that the number of processes changes nothing.
        with device:  # on which torch.rand and the like now make their tensors
            masks = training_masks(args)
            drawn = [masks, draw_targets(masks, args.targets)] if args.targets else [masks]
            if args.flips != "none":
                pixels = flip(pixels, args.flips, common.shard(torch.rand(args.batch_size, 3) < 0.5))
        step_values = to_levels(pixels, args)

        live.train()
        optimizer.zero_grad()
        own = [step_values, *map(common.shard, drawn)]
        for values, visible, *targets in micro_batches(args.accumulate, ddp_model, *own):  # no targets: all
            with autocast:
                outputs = ddp_model(values, visible, *targets)
            nats = live.nats(outputs, pick(values, *targets))
            loss = hidden_loss(nats, pick(visible, *targets))
            loss_weight = len(values) * WORLD / args.batch_size  # its share of the batch; WORLD undoes DDP's mean
            scaler.scale(loss * loss_weight).backward()
            run.means.add(len(values), loss=loss)

        scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(live.parameters(), args.clip or math.inf, foreach=True)
        lr = args.lr * schedule(step, args.steps, args.schedule, args.warmup)
        for group in optimizer.param_groups:
            group["lr"] = lr
        scaler.step(optimizer)
        scaler.update()
        if args.ema:  # a short memory at first, or the random start would linger in the average
            update_average(model, live, decay=min(args.ema, step / (step + 9)))
        run.means.add(len(step_values), grad_norm=grad_norm)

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
        run.log_row("test", evaluate(model, data["test"], args, args.queries))
    decode = "--temperature 0.8 && python train_vqvae.py --checkpoint VQVAE.pt --decode samples.npz"
    run.finish("--sample 16 " + (decode if args.codes else "--per-pass 8"))  # saves last.pt as finished


def micro_batches(accumulate: int, ddp_model: Any, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Nearly equal parts of the tensors' rows. DDP exchanges gradients after the last part alone."""
    for part in range(accumulate):
        # False is what no_sync() sets, and suits a process that has nobody to exchange with.
        ddp_model.require_backward_grad_sync = part == accumulate - 1 and WORLD > 1
        yield [tensor.tensor_split(accumulate)[part] for tensor in tensors]


# ---- A network for short runs on pixels (--network local) ----


def smooth(x: Tensor) -> Tensor:
    """Sums over (..., H, W) with weights that fall steeply with distance, so that the nearest pixels decide."""
    for _ in range(2):  # along the rows, and then along the columns
        place = torch.arange(x.shape[-1], device=x.device)
        distance = (place[:, None] - place).abs().clamp(max=12)  # smaller weights would underflow, which is slow
        with torch.autocast(x.device.type, enabled=False):  # bf16 has fewer digits than a pixel
            x = (x @ torch.exp(-1.5 * distance)).mT
    return x


class Gated(nn.Module):
    """A residual SwiGLU. Its products can weigh a neighbour by how well it agrees with the others."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, 2 * width)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.linear(x).chunk(2, -1)
        return x + F.silu(gate) * value


class LocalNetwork(Conditionals):
    """Corrects a first guess, the mean of the nearest visible pixels, which a plain network is slow to learn.

    The U-Net starts at half size. At full size there is only a head on each target's 5 x 5 window.
    """

    def __init__(self, shape: tuple[int, ...], levels: int, head: str, width: int, depth: int) -> None:
        super().__init__(shape, levels, head)
        channels, *size = shape
        half = [math.ceil(side / 2) for side in size]
        features = 5 * channels  # F, of each pixel
        self.stem = nn.Conv2d(features, width, 5, stride=2)
        self.position = nn.Parameter(torch.zeros(1, width, *half))
        self.body = nn.Sequential(UNet(width, depth, max(half)), nn.Conv2d(width, 4 * width, 1), nn.PixelShuffle(2))
        self.context = nn.Linear(width, 2 * width, bias=False)
        self.window = nn.Linear(25 * features, 2 * width)
        blocks = [Gated(2 * width) for _ in range(depth)]
        self.head = nn.Sequential(*blocks, nn.LayerNorm(2 * width), nn.Linear(2 * width, channels * self.outputs))

    def describe(self, values: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, N) first guesses from -1 to 1, and (B, H + 4, W + 4, F) features with a border for the windows."""
        mask = visible.unflatten(1, self.shape).float()
        values = values.unflatten(1, self.shape)
        shades = (2 * values / (self.levels - 1) - 1) * mask
        black = (values == 0) * mask
        sums = smooth(torch.stack([shades, black, mask]))
        guess, blackness = sums[:2] / (sums[2] + 1e-4)
        detail = (shades - guess) * mask
        features = torch.cat([4 * detail, 2 * guess, black, blackness, mask], 1)
        return guess.flatten(1), F.pad(features, [2, 2, 2, 2]).movedim(1, 3).contiguous()

    def forward(self, values: Tensor, visible: Tensor, targets: Tensor | None = None) -> Tensor:
        _, height, width = self.shape
        if targets is None:
            targets = torch.arange(values.shape[1], device=values.device).expand_as(values)
        channel = targets // (height * width)  # (B, M)
        row = targets // width % height
        column = targets % width
        guess, features = self.describe(values, visible)

        context = self.body(self.stem(features.movedim(3, 1)) + self.position)
        context = pick(context.movedim(1, 3).flatten(1, 2), row * context.shape[3] + column)  # (B, M, width)
        shifts = torch.arange(5, device=values.device)
        neighbours = (row[..., None, None] + shifts[:, None]) * (width + 4) + column[..., None, None] + shifts
        windows = pick(features.flatten(1, 2), neighbours.flatten(1)).view(*targets.shape, -1)  # (B, M, 25 * F)

        outputs = self.head(self.context(context) + self.window(windows)).float()
        outputs = outputs.unflatten(2, (-1, self.outputs))  # (B, M, C, P)
        outputs = outputs.take_along_dim(channel[..., None, None], 2)[:, :, 0]
        if not self.logistic:
            return outputs
        logits, corrections, log_scales = outputs.chunk(3, 2)
        means = pick(guess, targets)[..., None] + corrections / 4
        return torch.cat([logits, means, log_scales], 2)


# ---- Optimiser and weight averaging (--ema) ----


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


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float) -> None:
    """Polyak averaging. BatchNorm's statistics are averaged too, since the live ones do not fit averaged weights."""
    for mean, value in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        if mean.is_floating_point():
            mean.lerp_(value, 1 - decay)
        else:
            mean.copy_(value)


# ---- Use ----


def read_region(region: str, shape: tuple[int, ...], centre_crop: bool = False) -> Tensor:
    """(N,) which variables to fill: a part of the image by name, or the light part of a mask image."""
    size = shape[1:]
    axes = [(torch.arange(side) + 0.5) / side - 0.5 for side in size]  # the pixels' centres, from -0.5 to 0.5
    y, x = torch.meshgrid(axes, indexing="ij")
    centre = (y.abs() < 0.25) & (x.abs() < 0.25)
    named = {"top": y < 0, "bottom": y > 0, "left": x < 0, "right": x > 0, "centre": centre}
    if region in named:
        return named[region].expand(shape).flatten()
    if not os.path.isfile(region):
        raise UserError(f"there is no --region {region}: give {', '.join(named)} or a mask image")
    reading = Namespace(channels=1, image_size=size, centre_crop=centre_crop, pixel_range=None)
    hidden = preprocess(reading, "cpu", region)[0] > 0.5  # (1, H, W)
    if not hidden.any():
        raise UserError(f"--region {region} is dark all over: paint white what is to be filled")
    return hidden.expand(shape).flatten()


def open_named(path: Path, args: Namespace) -> tuple["Images", list[str]]:
    """The images to use the model on, and their names. Code grids have those of their `files`, or else numbers."""
    if not args.codes:
        images = open_inputs(path, args)
        return images, images.names
    grids = read_code_grids(path, args)
    files = read_arrays(path).get("files", grids.keys).ravel()
    if len(files) != len(grids):
        return grids, grids.names
    return grids, list(map(str, files))


@torch.no_grad()
def score(model: Conditionals, path: Path, args: Namespace) -> None:
    images, names = open_named(path, args)

    def bits_per_dimension(index: int) -> float:
        values = to_levels(take(images, torch.tensor([index])), args)
        common.seed_step(args.seed, 0)  # a random order is the same for all images
        chain = places(args.order, model.shape[2], torch.rand(values.shape)).to(values.device)
        nats = exact_nats(model, values[0], chain[0]).item()
        return nats / (values.numel() * math.log(2))

    own = map(bits_per_dimension, range(RANK, len(names), WORLD))
    for name, bpd in zip(names, common.in_turn(own, len(names), f"{len(names):,} images"), strict=True):
        common.print_row(file=name, bpd=bpd)


def inpaint(model: Conditionals, images: "Images", hidden: Tensor, args: Namespace) -> Iterator[Tensor]:
    """Each image with its (N,) hidden variables drawn: (C, H, W) codes, or pixels from 0 to 1."""
    visible = ~hidden.to(common.current_device())

    def fill_batch(indices: Tensor) -> Tensor:
        pixels = take(images, indices)
        common.seed_step(args.seed, "use", int(indices[0]))  # the draws must not depend on which rank makes them
        values = to_levels(pixels, args)
        filled = fill(model, values, visible.expand_as(values), args.order, args.per_pass, args.temperature)
        if not args.codes:  # visible pixels come from the input itself, which fewer levels would round
            filled = torch.where(visible, pixels.flatten(1), filled / (args.levels - 1))
        return filled.unflatten(1, model.shape).cpu()

    batches = torch.arange(len(images)).split(32)
    for batch in common.in_turn(map(fill_batch, batches[RANK::WORLD]), len(batches), f"{len(images):,} images"):
        yield from batch


def use(model: Conditionals, args: Namespace) -> None:
    """--inpaint, and --sample, which inpaints the whole of blank images."""
    stem = "samples" if args.sample else "inpainted"
    to = args.to or (f"{stem}.npz" if args.codes else stem)
    if args.inpaint:
        images, names = open_named(Path(args.inpaint), args)
        hidden = read_region(args.region, model.shape, args.centre_crop)
    else:
        channels, *size = model.shape
        blank = np.broadcast_to(np.uint8(0), (args.sample, *size, channels))
        images = Images(blank, np.arange(args.sample), np.full(args.sample, ""), args)
        names = sample_names(to, args.sample)
        hidden = torch.ones(math.prod(model.shape), dtype=torch.bool)
    results = inpaint(model, images, hidden, args)
    if args.codes:
        write_arrays(to, args.use, codes=torch.cat(list(results)).int().numpy(), files=names, origin=args.origin)
    else:
        write_pictures(to, names, results, args.use)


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


# ---- Code grids (from train_vqvae.py --encode) ----


def holds_codes(data: str | Path) -> bool:
    try:
        return "codes.npy" in zipfile.ZipFile(data).namelist()
    except Exception:  # whatever is no archive, open_data opens or refuses
        return False


def read_code_grids(file: Path, args: Namespace) -> "Images":
    """The codes of train_vqvae.py --encode, as images of one channel. They set the size and levels that are not set."""
    arrays = read_arrays(file)
    codes = arrays.get("codes", np.zeros(0))
    if codes.dtype.kind not in "iu" or codes.ndim != 3 or not codes.size or codes.min() < 0:
        raise UserError(f"{file} needs `codes`, N x h x w integers from 0, as train_vqvae.py --encode writes them")
    origin = int(arrays.get("origin", 0))  # the VQ-VAE's checksum, or 0 if it is unknown
    common.fill_in(args, origin=origin)
    if origin and args.origin and origin != args.origin:
        raise UserError(f"{file} holds the codes of another codebook: encode with the VQ-VAE that made this run's data")
    size = codes.shape[1:]
    largest = int(codes.max())
    args.channels = 1
    common.fill_in(args, image_size=list(size), levels=max(largest + 1, int(arrays.get("codebook_size", 2))))
    shape = image_shape(args)
    if size != shape[1:] or largest >= args.levels:
        problem = f"{file} has {size} codes up to {largest}, not {shape[1:]} below {args.levels}"
        raise UserError(f"{problem}: check the VQ-VAE, --image-size and --levels")
    grids = codes.astype(np.int32)[..., None]
    return Images(grids, np.arange(len(codes)), np.full(len(codes), ""), args)


def open_code_splits(args: Namespace) -> "Splits":
    """What open_data is for pixels."""
    grids = read_code_grids(Path(args.data), args)
    _, height, width = image_shape(args)
    common.say(f"{args.data}: {len(grids):,} grids of {height} x {width} codes below {args.levels}")
    sides = read_arrays(Path(args.data)).get("splits", np.full(len(grids), "train"))
    if sides.shape != (len(grids),) or not ("train" in sides or args.eval):
        raise UserError(f"`splits` in {args.data} must name one for each grid, and train for some: mend or remove it")
    splits = {split: grids.subset(sides == split) for split in SPLITS if split in sides}
    return prepare(complete_splits(splits, args), args)


# ---- Entry points ----


def load_model(checkpoint: str | Path, device: str | torch.device = "cpu") -> Conditionals:
    """The trained model, in eval mode. It takes (B, N) levels and their mask; see its `nats`, and `fill`."""
    args = parse_args([f"--checkpoint={checkpoint}"])
    with torch.random.fork_rng([]):  # building it seeds torch
        model: Any = build_model(args, torch.device(device))
    model.load_state_dict(common.load_checkpoint(checkpoint)["model"])
    model.preprocess = functools.partial(preprocess, args, device)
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
            data = open_experiment(args)
            split = scored_split(data)
            metrics = evaluate(model, data[split], args, args.queries)
            common.print_row(step=checkpoint["step"], split=split, **metrics)
        elif args.score:
            score(model, Path(args.score), args)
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
