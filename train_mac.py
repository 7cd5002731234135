"""An any-order autoregressive model: one network predicts every hidden variable from any visible ones, and chaining its
predictions scores any subset of an image, samples, and inpaints.

MAC (Shih, Sadigh and Ermon, arXiv:2205.13554) fixes one order of the variables, and trains on the masks that queries
then meet; --mask uniform is ARDM (arXiv:2110.02037), which trains for all orders. The network is far smaller than the
paper's, and trains with Muon. --data takes a named set, a folder, an array file, or train_vqvae.py --encode's codes.

    python train_mac.py
    torchrun --nproc_per_node=8 train_mac.py --data codes.npz --width 256 --depth 4 --batch-size 256 --steps 100000
    python train_mac.py --checkpoint runs/train_mac/last.pt --inpaint photos --region bottom --to inpainted

Shapes: B images of N = C x H x W variables with K levels each, of which t are visible. A query has T of the variables.
"""

import contextlib
import copy
import gzip
import itertools
import math
import os
import sys
import zipfile
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import to_pil_image

import common
from common import RANK, WORLD, UserError

COMPONENTS = 5  # of the mixture of logistics
STEPS = 1200  # the default length, unless EPOCHS are over sooner
EPOCHS = 150
PHOTO_SIZE = 32  # the default --image-size where images are large or of mixed sizes

# ---- Masks ----
# A mask is (B, N) and true where visible. In draw_masks its columns are in the model's order: "first" is leftmost.

MASKS = ["marginal", "uniform", "joint", "inpainting", "mixture"]


def subsets(noise: Tensor, sizes: Tensor) -> Tensor:
    """A uniformly chosen set of each of the (B, 1) sizes, from (B, N) noise."""
    return noise.argsort(1) < sizes


def first(members: Tensor, count: Tensor) -> Tensor:
    return members & (members.cumsum(1) <= count)


def draw_t(law: Tensor, reweight: bool, count: int) -> Tensor:
    """(B, 1) numbers of visible variables, by their (N,) weights. MAC's reweighting multiplies those by t + 1."""
    edges = (law * torch.arange(1, len(law) + 1) if reweight else law).double().cumsum(0)
    spread = (torch.randperm(count) + torch.rand(count).double()) / count  # stratified, for a steadier gradient
    return torch.searchsorted(edges[:-1], spread * edges[-1])[:, None]


def draw_masks(kind: str, reweight: bool, count: int, n: int) -> Tensor:
    """The visible sets that the chains of a kind of query pass through: first t, then a query that reaches it.

    Every query counts alike, so a chain of T factors has the weight 1 / T at each of them.
    """
    place, noise = torch.arange(n), torch.rand(count, n)
    match kind:
        case "uniform":  # any t variables
            return subsets(noise, draw_t(torch.ones(n), reweight, count))
        case "joint":  # the first t of all
            return place < draw_t(torch.ones(n), reweight, count)
        case "marginal":  # the first t of a query that has more than t
            weights = 1 / (place + 1)  # of queries of 1 to N variables
            t = draw_t(weights.flip(0).cumsum(0).flip(0), reweight, count)
            return first(subsets(noise, 1 + torch.multinomial(weights * (place >= t), 1)), t)
        case "inpainting":  # evidence of at most t, and the first of the others
            weights = 1 / (n - place)  # of evidence of 0 to N - 1 variables
            t = draw_t(weights.cumsum(0), reweight, count)
            evidence = subsets(noise, given := torch.multinomial(weights * (place <= t), 1))
            return evidence | first(~evidence, t - given)
        case "mixture":
            halves = draw_masks("uniform", False, count, n), draw_masks("marginal", reweight, count, n)
            return torch.where(torch.rand(count, 1) < 0.5, *halves)
    raise NotImplementedError(kind)


def training_masks(args: Namespace) -> Tensor:
    """The global batch's masks, laid out as the images are. Each must hide at least one variable."""
    shape = image_shape(args)
    masks = draw_masks(args.mask, args.reweight, args.batch_size, math.prod(shape))
    return masks.gather(1, places(args.order, shape[2], torch.rand(masks.shape)))


def places(order: str, width: int, noise: Tensor) -> Tensor:
    """(B, N): each variable's place in the order. A random order comes from the (B, N) noise."""
    index = torch.arange(noise.shape[1])
    if order == "spaced":  # every s-th variable first, with an s that scatters them over rows and columns
        s = next(s for s in itertools.count(round(1.4 * width)) if math.gcd(s, width) == 1)
        index = (index % s).argsort(stable=True).argsort()
    return noise.argsort(1) if order == "random" else index.expand(noise.shape)


def chain_of(members: Tensor, ranks: Tensor) -> Tensor:
    """(B, N): the t at which the chain over `members` predicts each of them, and N for the other variables."""
    n = members.shape[1]
    return torch.where(members, torch.where(members, ranks, n).argsort(1).argsort(1), n)


# ---- Model ----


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
        self.heads, self.norm = math.gcd(width, 4), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(x.flatten(2).mT)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.mix(F.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2)).mT.view_as(x)


class UNet(nn.Module):
    """Blocks around a U-Net of half the side, down to a side of 8, where attention lets every place see every other."""

    def __init__(self, width: int, depth: int, side: int) -> None:
        super().__init__()
        self.before, self.after = (nn.Sequential(*(Residual(width) for _ in range(depth))) for _ in range(2))
        self.inner: nn.Module = Attention(width)
        if side > 8:
            wider = max(width, min(2 * width, 256))
            down, up = nn.Conv2d(width, wider, 3, stride=2, padding=1), nn.Conv2d(wider, 4 * width, 1)
            self.inner = nn.Sequential(down, UNet(wider, depth, math.ceil(side / 2)), up, nn.PixelShuffle(2))

    def forward(self, x: Tensor) -> Tensor:
        x = self.before(x)
        return self.after(x + self.inner(x)[:, :, : x.shape[2], : x.shape[3]])


class Predictor(nn.Module):
    """p(x_j | the visible variables), for all j in one pass. Pixels enter as numbers, and codes embedded.

    To try another network, replace `body`, which maps (B, width, H, W) to the same shape.
    """

    def __init__(self, shape: tuple[int, ...], levels: int, codes: bool, head: str, width: int, depth: int) -> None:
        super().__init__()
        self.shape, self.levels, self.logistic = shape, levels, head == "logistic"
        self.embedding = nn.Embedding(levels, width) if codes else None
        self.stem = nn.Conv2d(shape[0] * (width + 2 if codes else 5), width, 1 if codes else 5, padding="same")
        self.position = nn.Parameter(torch.zeros(1, width, *shape[1:]))
        self.body = UNet(width, depth, max(shape[1:]))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, shape[0] * (3 * COMPONENTS if self.logistic else levels))

    def forward(self, values: Tensor, visible: Tensor) -> Tensor:
        """From (B, N) levels and their mask, the (B, N, P) parameters of each variable's distribution."""
        top, mask = self.levels - 1, visible[..., None].float()
        if self.embedding:
            seen = self.embedding(values)
        else:  # pure black and white are common, and say more about the neighbours than their brightness does
            seen = torch.stack([4 * values / top - 2, values == 0, values == top], 2)
        x = torch.cat([seen * mask, mask, mask.mean(1, keepdim=True).expand_as(mask)], 2)  # (B, N, F)
        x = x.unflatten(1, self.shape).movedim(1, 3).flatten(3).movedim(3, 1)  # (B, C * F, H, W), channels last
        x = self.head(self.norm(self.body(self.stem(x) + self.position).movedim(1, 3)))  # (B, H, W, C * P)
        return x.float().unflatten(3, (self.shape[0], -1)).movedim(3, 1).flatten(1, 3)

    def nats(self, outputs: Tensor, values: Tensor) -> Tensor:
        """-log p(values) under the distributions `outputs`, whose leading dimensions broadcast with them."""
        if not self.logistic:
            return -outputs.log_softmax(-1).take_along_dim(values[..., None], -1)[..., 0]
        weights, means, log_scales = outputs.movedim(-1, 0).contiguous().chunk(3)
        sharpness, top = (2 - log_scales).clamp(-2, 7).exp(), self.levels - 1
        errors, half_bin = (2 * values / top - 1 - means) * sharpness, sharpness / top
        # A logistic's mass in a bin is a product of three factors. The end bins are open, and keep one each.
        mass = F.logsigmoid(errors + half_bin) * (values < top) + F.logsigmoid(half_bin - errors) * (values > 0)
        mass = mass + (-torch.expm1(-2 * half_bin)).log() * ((values > 0) & (values < top))
        return weights.logsumexp(0) - (weights + mass).logsumexp(0)


# ---- Loss ----


def hidden_loss(nats: Tensor, visible: Tensor) -> Tensor:
    """Nats for each hidden variable. All of them are trained on, although a chain reads only the next."""
    return ((nats * ~visible).sum(1) / (~visible).sum(1)).mean()


# ---- Evaluation ----


def estimate_nats(model: Predictor, values: Tensor, chain: Tensor, t: Tensor, any_order: bool) -> Tensor:
    """(B,) T times the factor at t of each chain, whose mean over t is -log p(query).

    If the order is random, any hidden member might have come next, and their mean varies less.
    """
    members = chain < chain.shape[1]
    read = members & (chain >= t) if any_order else chain == t
    return (model.nats(model(values, chain < t), values) * read).sum(1) / read.sum(1) * members.sum(1)


def exact_nats(model: Predictor, values: Tensor, chain: Tensor) -> Tensor:
    """-log p(query) for one image's (N,) values and chain, with its T passes in batches."""
    steps = torch.arange(int((chain < len(chain)).sum()), device=chain.device)[:, None]
    terms = [estimate_nats(model, values.expand(len(t), -1), chain[None], t, False) for t in steps.split(32)]
    return torch.cat(terms).double().mean()


def query_bits(model: Predictor, values: Tensor, indices: Tensor, number: int, args: Namespace) -> Tensor:
    """(2, B) bits a dimension of each image and of a random subset of it. Index and `number` alone fix the draws."""
    n, bits = values.shape[1], []
    generators = (torch.Generator().manual_seed(common.hash32("query", index, number)) for index in indices.tolist())
    noise = torch.stack([torch.rand(2 * n + 2, generator=generator, dtype=torch.float64) for generator in generators])
    order_noise, member_noise, size, moment = noise.split([n, n, 1, 1], 1)
    ranks = places(args.order, model.shape[2], order_noise)
    for sizes in (torch.full_like(size, n), (n * size).floor() + 1):
        chain = chain_of(subsets(member_noise, sizes), ranks).to(values.device)
        if args.exact:
            bits.append(torch.stack([exact_nats(model, *image) for image in zip(values, chain, strict=True)]))
        else:
            bits.append(estimate_nats(model, values, chain, (moment * sizes).long().to(chain), args.order == "random"))
    return torch.stack(bits).double() / (n * math.log(2))


@torch.no_grad()
def evaluate(model: Predictor, images: "Images", args: Namespace, queries: int = 1) -> dict[str, float]:
    count, means = min(args.exact or len(images), len(images)), common.Means()
    chosen = common.shard(torch.arange(count) * len(images) // count)
    batches = [batch for batch in chosen.split(1 if args.exact else 32) if len(batch)]
    for indices, pixels in zip(batches, load(images, batches, args.workers, model.position.device), strict=True):
        bits = [query_bits(model, to_levels(pixels, args), indices, number, args) for number in range(queries)]
        for name, each in zip(("joint_bpd", "marginal_bpd"), torch.stack(bits).mean(0), strict=True):
            means.add(len(each), **{name: each.mean(), f"{name}_se": each.square().mean()})
        if args.exact:
            common.say(f"exact chains: image {int(indices[0]):,} of {len(images):,}", "\r", sys.stderr)
    row = means.result()
    for name in ("joint_bpd", "marginal_bpd"):  # from the mean square to the standard error
        row[f"{name}_se"] = math.sqrt(max(row[f"{name}_se"] - row[name] ** 2, 0) / max(row["count"] - 1, 1))
    return row


@torch.no_grad()
def fill(model: Predictor, values: Tensor, visible: Tensor, order: str, per_pass: int, label: str = "") -> Tensor:
    """Draw the hidden variables in the model's order. Those of one pass do not see each other, which costs quality."""
    values, levels = values.clone(), torch.arange(model.levels, device=values.device)[None]
    chain = chain_of(~visible, places(order, model.shape[2], torch.rand(values.shape)).to(values.device))
    for done, t in enumerate(passes := range(0, int((~visible).sum(1).max()), per_pass), 1):
        chosen = ~visible & (chain < t + per_pass)
        nats = model.nats(model(values, visible)[chosen][:, None], levels)  # (chosen, K)
        values[chosen], visible = torch.multinomial((-nats).softmax(1), 1)[:, 0], visible | chosen
        if label and done % math.ceil(len(passes) / 10) == 0:
            common.say(f"{label}: pass {done} of {len(passes)}", "\r", sys.stderr)
    return values


def preview(model: Predictor, images: "Images", args: Namespace) -> Tensor:
    """Four rows: images, their upper halves, those halves completed, and samples; in 64 passes."""
    common.seed_step(args.seed, 0)
    values = to_levels(images[torch.linspace(0, len(images) - 1, 8).long()], args).to(model.position.device)
    visible = ~read_region("bottom", model.shape).to(values.device).expand_as(values)
    masks, per_pass = torch.cat([visible, torch.zeros_like(visible)]), math.ceil(values.shape[1] / 64)
    filled = fill(model, values.repeat(2, 1), masks, args.order, per_pass)
    rows = torch.cat([values, torch.where(visible, values, (args.levels - 1) / 2), filled]) / (args.levels - 1)
    return torchvision.utils.make_grid(rows.unflatten(1, model.shape), nrow=8)


# ---- Training ----


def build_model(args: Namespace, device: torch.device) -> Predictor:
    common.seed_step(args.seed, 0)
    model = Predictor(image_shape(args), args.levels, args.codes, args.head, args.width, args.depth)
    return model.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def orthogonalize(matrix: Tensor, steps: int = 3) -> Tensor:
    """Newton-Schulz steps, which push the singular values towards 1 and keep the singular vectors."""
    rows, columns = matrix.shape
    if rows > columns:  # the Gram matrix is smaller the other way round
        return orthogonalize(matrix.T, steps).T
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(steps):
        gram = x @ x.T
        polynomial = gram.addmm(gram, gram, beta=-4.7750, alpha=2.0315)
        x = x.addmm(polynomial, x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with each update orthogonalised. torch.optim.Muon takes neither convolutions nor vectors."""

    def __init__(self, groups: Any, lr: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            lr = group["lr"]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                momentum = state["momentum"].lerp_(weight.grad, 0.1)
                update = weight.grad.lerp(momentum, 0.9)
                update = torch.atleast_2d(update).flatten(1)  # a vector is a matrix of one row
                size = 0.2 * math.sqrt(max(update.shape))  # about that of Adam's update, whatever the shape
                weight *= 1 - lr * group["weight_decay"]
                weight.sub_(orthogonalize(update).view_as(weight), alpha=lr * size)


def decay_groups(weights: Iterable[Tensor], weight_decay: float) -> list[dict]:
    """Parameter groups in which biases and normalisation scales do not decay."""
    trained = [weight for weight in weights if weight.requires_grad]
    return [
        {"params": [weight for weight in trained if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in trained if weight.ndim <= 1], "weight_decay": 0.0},
    ]


def run_length(args: Namespace, count: int) -> int:
    """The number of steps, for `count` training images."""
    steps = math.ceil((args.epochs or EPOCHS) * count / args.batch_size)
    return args.steps or (steps if args.epochs else min(steps, STEPS))


def schedule(step: int, steps: int) -> float:
    """The share of the peak learning rate: a linear rise over the first 5%, and a linear fall over the second half."""
    rise = step / (0.05 * steps)
    fall = 2 * (steps - step + 1) / steps
    return min(rise, 1, fall)


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float) -> None:
    """Polyak averaging. BatchNorm's statistics are averaged too, since the live ones do not fit averaged weights."""
    values = model.state_dict()
    for name, mean in average.state_dict().items():
        if mean.is_floating_point():
            mean.lerp_(values[name], 1 - decay)
        else:
            mean.copy_(values[name])


def train(args: Namespace, device: torch.device) -> None:
    data = open_experiment(args, device)
    count, n = len(data["train"]), math.prod(image_shape(args))
    args.steps = run_length(args, count)
    live = build_model(args, device)
    model = copy.deepcopy(live) if args.ema else live  # the result: what is evaluated, and saved as `model`
    groups = decay_groups(live.parameters(), args.weight_decay)
    optimizer = Muon(groups, args.lr)
    scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
    autocast = torch.autocast(device.type, common.DTYPES[args.precision], enabled=args.precision != "fp32")
    ddp_model: Any = DistributedDataParallel(live, gradient_as_bucket_view=True)
    # DDP regroups gradients after its first backward pass. Get that over with, or a resume would round differently.
    blank = torch.zeros(1, n, dtype=torch.long, device=device)
    ddp_model(blank, blank.bool()).sum().backward()
    ddp_model = torch.compile(ddp_model) if args.compile else ddp_model
    parts = {"model": model, "live": live, "optimizer": optimizer, "scaler": scaler}
    run = common.Run(args, fingerprint(data), "-marginal_bpd", **parts)
    if args.init and run.step == 0:
        weights = common.load_checkpoint(args.init)
        common.take_weights(live, weights.get("model", weights), args.init)
        model.load_state_dict(live.state_dict())
    order = (common.batch_indices(count, args.batch_size, args.seed, s) for s in range(run.step + 1, args.steps + 1))
    batches = load(data["train"], order, args.workers, device)

    for stretch in run.stretches():
        live.train()
        for step in stretch:
            common.seed_step(args.seed, step)
            values = to_levels(next(batches), args)
            with device:  # drawn for the global batch, so that the number of processes changes nothing
                masks = common.shard(training_masks(args))

            optimizer.zero_grad()
            for part, rows in enumerate(torch.arange(len(values), device=device).tensor_split(args.accumulate), 1):
                exchange = part == args.accumulate and WORLD > 1  # once a step, if there is anyone to exchange with
                with contextlib.nullcontext() if exchange else ddp_model.no_sync():
                    with autocast:
                        outputs = ddp_model(values[rows], masks[rows])
                    loss = hidden_loss(live.nats(outputs, values[rows]), masks[rows])
                    # Micro-batches and ranks may differ in size, and DDP averages over the ranks.
                    scaler.scale(loss * (len(rows) * WORLD / args.batch_size)).backward()
                run.means.add(len(rows), loss=loss)
            scaler.unscale_(optimizer)
            grad_norm = nn.utils.clip_grad_norm_(live.parameters(), args.clip or math.inf, foreach=True)
            for group in optimizer.param_groups:
                group["lr"] = lr = args.lr * schedule(step, args.steps)
            scaler.step(optimizer)
            scaler.update()
            if args.ema:  # a short memory at first, or the random start would linger in the average
                update_average(model, live, min(args.ema, step / (step + 9)))
            run.end_step(step, lr, grad_norm=grad_norm)

        run.picture("preview", preview(model.eval(), data.get("val", data["train"]), args))
        if "val" in data:
            run.log("val", evaluate(model, data["val"], args))
    if "test" in data:
        run.log("test", evaluate(model, data["test"], args, args.queries))
    run.finish("--sample 16 --per-pass 8")


# ---- Use ----


def read_region(region: str, shape: tuple[int, ...]) -> Tensor:
    """(N,) which variables to fill: a part of the image by name, or the light part of a mask image."""
    y, x = torch.meshgrid([(torch.arange(side) + 0.5) / side - 0.5 for side in shape[1:]], indexing="ij")
    named = {"top": y < 0, "bottom": y > 0, "left": x < 0, "right": x > 0, "centre": y.abs().maximum(x.abs()) < 0.25}
    if region in named:
        return named[region].expand(shape).flatten()
    if not os.path.isfile(region):
        raise UserError(f"there is no --region {region}: give {', '.join(named)} or a mask image")
    hidden = Images(Path(), np.array([region], object), shape=(1, *shape[1:]))[torch.arange(1)][0] > 127
    if not hidden.any():
        raise UserError(f"--region {region} is dark all over: paint white what is to be filled")
    return hidden.expand(shape).flatten()


def open_named(path: Path, args: Namespace) -> tuple["Images", list[str]]:
    images = read_code_grids(path, args) if args.codes else open_inputs(path, args)
    names = read_arrays(path).get("files", images.keys).ravel() if args.codes else images.keys
    return images, [str(name) for name in (names if len(names) == len(images) else images.keys)]


@torch.no_grad()
def score(model: Predictor, path: Path, args: Namespace) -> None:
    images, names = open_named(path, args)
    for index, name in enumerate(names):
        common.seed_step(args.seed, 0)  # a random order is the same for all images
        pixels = images[torch.tensor([index])].to(model.position.device)
        values = to_levels(pixels, args)
        chain = places(args.order, model.shape[2], torch.rand(values.shape)).to(values.device)
        bpd = exact_nats(model, values[0], chain[0]).item() / (values.numel() * math.log(2))
        print(common.to_json({"file": name, "bpd": bpd}), flush=True)


def use(model: Predictor, args: Namespace) -> None:
    """--inpaint, and --sample, which inpaints the whole of blank images."""
    source, device = Path(args.inpaint or args.checkpoint), model.position.device
    if args.inpaint:
        (images, names), visible = open_named(source, args), ~read_region(args.region, model.shape).to(device)
    else:
        blank = np.broadcast_to(np.uint8(0), (args.sample, *model.shape[1:], model.shape[0]))
        images = Images(blank, np.arange(args.sample), shape=model.shape)
        names, visible = [f"{n:06d}" for n in range(args.sample)], torch.zeros(math.prod(model.shape)).bool().to(device)

    def results() -> Iterator[Tensor]:
        for indices in torch.arange(len(images)).split(32):
            pixels, label = images[indices].to(device), f"images {indices[0] + 1} to {indices[-1] + 1} of {len(images)}"
            values = to_levels(pixels, args)
            drawn = fill(model, values, visible.expand_as(values), args.order, args.per_pass, label)
            # Visible pixels come from the input itself, which fewer levels would round.
            drawn = drawn if args.codes else torch.where(visible, pixels.flatten(1) / 255, drawn / (args.levels - 1))
            yield from drawn.unflatten(1, model.shape).cpu()

    to = args.to or ("samples" if args.sample else "inpainted") + (".npz" if args.codes else "")
    if args.codes:
        write_arrays(Path(to), source, codes=torch.cat(list(results())).int().numpy(), files=np.array(names))
    else:
        write_pictures(Path(to), source, names, results())


def write_arrays(file: Path, source: Path, **arrays: Any) -> None:
    if file.exists() and file.samefile(source):
        raise UserError(f"--to {file} is the input: give another name")
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(file, "wb") as stream:  # given a name, NumPy would add .npz to it
        np.savez(stream, **arrays)
    common.remark(f"wrote {file}: " + ", ".join(f"{name} {np.shape(arrays[name])}" for name in arrays))


def write_pictures(folder: Path, source: Path, names: list[str], pictures: Iterable[Tensor]) -> None:
    """One PNG for each name. Old extensions stay in the names if that alone tells two of them apart."""
    stems = [os.path.splitext(name)[0] for name in names]
    if len(set(stems)) < len(stems):
        stems = names
    files = [folder / f"{stem}.png" for stem in stems]
    if any(file.exists() and file.resolve().is_relative_to(source.resolve()) for file in files):
        raise UserError(f"--to {folder} would overwrite files of {source}: give another folder")
    for file, picture in zip(files, pictures, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        common.to_image(picture).save(file)
    common.remark(f"wrote {len(files)} pictures to {folder}")


# ---- Data ----


def to_levels(pixels: Tensor, args: Namespace) -> Tensor:
    """(B, N) values below --levels: the nearest of that many evenly spaced shades."""
    return pixels.flatten(1).long() if args.codes else (pixels.flatten(1).long() * (args.levels - 1) + 127) // 255


def read_code_grids(file: Path, args: Namespace) -> "Images":
    """The codes of train_vqvae.py --encode, as images of one channel. They set the size and levels that are not set."""
    codes = (arrays := read_arrays(file)).get("codes", np.zeros(0))
    if codes.dtype.kind not in "iu" or codes.ndim != 3 or not codes.size or codes.min() < 0:
        raise UserError(f"{file} needs `codes`, N x h x w integers from 0, as train_vqvae.py --encode writes them")
    args.channels, args.image_size = 1, args.image_size or list(codes.shape[1:])
    args.levels = args.levels or max(int(codes.max()) + 1, int(arrays.get("codebook_size", 2)))
    if codes.shape[1:] != image_shape(args)[1:] or codes.max() >= args.levels:
        found, wanted = f"{codes.shape[1:]} codes up to {codes.max()}", f"{image_shape(args)[1:]} below {args.levels}"
        raise UserError(f"{file} has {found}, not {wanted}: check the VQ-VAE, --image-size and --levels")
    grids, checksum = codes.astype(np.int32)[..., None], zlib.crc32(codes.tobytes())
    return Images(grids, np.arange(len(codes)), checksum=checksum, shape=image_shape(args))


def open_experiment(args: Namespace, device: torch.device) -> "Splits":
    """The splits, of pixels or of codes. Also chooses each setting that was left as None to suit them."""
    if "codes" not in args:
        args.codes = False
        with contextlib.suppress(Exception):  # whatever is no archive, open_data opens or refuses
            args.codes = "codes.npy" in zipfile.ZipFile(args.data).namelist()
    if args.codes:
        grids = read_code_grids(Path(args.data), args)
        common.say(
            f"{args.data}: {len(grids):,} grids of {grids.shape[1]} x {grids.shape[2]} codes below {args.levels}"
        )
        data = prepare(hold_out(grids, args.val_fraction) if args.val_fraction else {"train": grids}, args, device)
    else:
        data, args.levels = open_data(args, device), args.levels or 256
    defaults = {
        "head": "softmax" if args.codes or args.levels <= 32 else "logistic",
        "width": 128 if args.codes else 16,
        "order": "random" if args.mask == "uniform" else "spaced",
        "reweight": args.mask in ("marginal", "mixture"),
    }
    vars(args).update({name: value for name, value in defaults.items() if getattr(args, name) is None})
    if args.codes and args.head == "logistic":
        raise UserError("--head logistic needs values with an order, which codes lack: use softmax")
    if not args.codes and args.levels > 256:
        raise UserError(f"pixels have 256 values, not --levels {args.levels}: give at most 256")
    return data


# ---- Flags ----


def number(kind: type, least: float, most: float = 1e18) -> Any:
    """An argparse type for numbers in a range."""

    def in_range(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if least <= kind(text) <= most:
                return kind(text)
        raise ArgumentTypeError(f"must be {kind.__name__}, at least {least} and at most {most:g}")

    return in_range


def parse_args(argv: list[str] | None = None) -> Namespace:
    summary = __doc__.split("\n\n")[0]
    parser = ArgumentParser(description=summary, formatter_class=ArgumentDefaultsHelpFormatter, allow_abbrev=False)
    count = number(int, 1)
    whole = number(int, 0)
    size = number(int, 1, 2**16)
    few = number(int, 0, 256)
    amount = number(float, 0, 1e9)

    add = parser.add_argument_group("the experiment (names the run folder; cannot change within a run)").add_argument
    add("--data", type=data_source, default="glyphs", help=f"glyphs, {', '.join(NAMED_SETS)}, a folder, .npz or .npy")
    add("--val-fraction", type=number(float, 0, 1), default=0.1, help="share of train held out if there is no val")
    add("--image-size", type=size, help=f"None: the data's own if uniform and at most 128, else {PHOTO_SIZE}")
    add("--batch-size", type=size, default=16, help="samples per update over all processes")
    add("--lr", type=amount, default=0.015, help="peak learning rate")
    add("--weight-decay", type=amount, default=0.01, help="of matrices")
    add("--clip", type=amount, default=1.0, help="largest gradient norm; 0 for no clipping")
    add("--seed", type=whole, default=0, help="of the weights, the order of the data and every random draw")
    add("--init", metavar="FILE", help="start a new run from these weights")
    add("--mask", choices=MASKS, default="marginal", help="queries to train for; mixture: half marginal, half uniform")
    add("--reweight", action=BooleanOptionalAction, help="favour fuller masks; None: for marginal ones")
    add("--order", choices=["spaced", "natural", "random"], help="None: spaced, or random with --mask uniform")
    add("--levels", type=number(int, 2, 2**16), help="values of a variable; None: 256, or the size of the codebook")
    add("--head", choices=["logistic", "softmax"], help="None: a mixture of logistics for pixels of over 32 levels")
    add("--width", type=size, help="channels at full size, doubling up to 256 below; None: 16, or 128 for codes")
    add("--depth", type=few, default=1, help="residual blocks at each size, each way")
    add("--ema", type=number(float, 0, 1), default=0.0, help="decay of a weight average that is the result; 0 for none")
    experiment = vars(parser.parse_args([]))  # so a new flag that changes the result belongs above this line

    add = parser.add_argument_group("how it runs").add_argument
    add("--steps", type=count, help=f"length in optimiser updates; None: --epochs, or {EPOCHS} epochs up to {STEPS}")
    add("--epochs", type=count, help="length in passes over the data")
    add("--out", metavar="DIR", help="the run folder; None: runs/<script>-<the experiment's non-default settings>")
    add("--data-dir", type=Path, default="data", metavar="DIR", help="where named sets lie")
    add("--download", action="store_true", help="fetch a named set that is missing")
    add("--precision", choices=["auto", *common.DTYPES], default="auto", help="auto: bf16 where native, else fp32")
    add("--compile", action="store_true", help="use torch.compile")
    add("--workers", type=few, default=2, help="decoding processes of each rank, for data that is not held")
    add("--log-every", type=whole, default=100, help="steps between train rows; 0: only at the end")
    add("--eval-every", type=whole, default=2000, help="steps between evaluations; 0: only at the end")
    add("--save-every", type=whole, default=1000, help="steps between saves, besides those at evaluations and stops")
    add("--keep-every", type=whole, default=0, help="steps between numbered checkpoints; 0: none")
    add("--checkpoint", metavar="FILE", help="take model and settings from here, to use it or to go on training")
    add("--accumulate", type=count, default=1, help="micro-batches that each process splits its samples into")
    add("--queries", type=count, default=1, help="queries an image for test rows and --eval; more lower the error")
    add("--exact", type=whole, default=0, metavar="COUNT", help="evaluate whole chains, on this many images; 0: don't")

    uses = parser.add_argument_group("using a trained model")
    add = uses.add_mutually_exclusive_group().add_argument
    add("--eval", action="store_true", help="print the metrics on test, or else on val")
    add("--sample", type=count, metavar="N", help="write N images, or grids of codes, drawn by --seed")
    add("--inpaint", metavar="PATH", help="fill the --region of an image, or of each in a folder or an array file")
    add("--score", metavar="PATH", help="print the exact bits per dimension of each such image")
    add = uses.add_argument
    add("--region", default="bottom", help="top, bottom, left, right, centre, or an image that is white there")
    add("--per-pass", type=count, default=1, help="variables drawn at once: faster, but not quite the model's draws")
    add("--to", metavar="PATH", help="where to write; None: samples or inpainted, a folder or for codes a .npz")
    return common.settle(parser, argv, experiment, __file__)


def main(argv: list[str] | None = None) -> None:
    with common.processes() as device:
        args = parse_args(argv)
        args.precision = common.choose_precision(args.precision, device)
        if not (args.eval or args.sample or args.inpaint or args.score):
            if args.batch_size < WORLD * args.accumulate:
                raise UserError(f"--batch-size must be at least {WORLD * args.accumulate} (processes x --accumulate)")
            return train(args, device)
        if not args.checkpoint:
            raise UserError("this needs a trained model: give --checkpoint")
        model, checkpoint = build_model(args, device), common.load_checkpoint(args.checkpoint, args.script)
        model.load_state_dict(checkpoint["model"])
        if args.eval:
            data = open_experiment(args, device)
            split = next((s for s in ("test", "val") if s in data), "train")
            metrics = evaluate(model, data[split], args, args.queries)
            if RANK == 0:
                print(common.to_json({"step": checkpoint["step"], "split": split, **metrics}))
        elif RANK == 0:
            score(model, Path(args.score), args) if args.score else use(model, args)


# ---- Appendix: opening data ----
# The experiment ends here, and you can stop reading. What follows is the same in every script. It offers:
#   open_data     the splits of --data, as a dict of Images with train, and val and test where there are any
#   open_inputs   the Images that a trained model is used on
#   batch_order   this rank's indices at each training step; own_batches gives them for one pass
#   load          the (B, C, H, W) uint8 pixels of such indices, on the device

NAMED_SETS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}
SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
EXTENSIONS = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".pgm", ".ppm", ".pbm"}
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

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, indices: Tensor) -> Tensor:
        channels, height, width = self.shape
        pixels = np.empty((len(indices), height, width, channels), np.uint8)
        if isinstance(self.source, np.ndarray) and self.source.shape[1:] == pixels.shape[1:]:
            pixels = self.source[self.keys[indices.numpy()]]
        else:
            for row, index in enumerate(indices.tolist()):
                picture = self.picture(index, 2 * max(height, width))
                picture = ImageOps.fit(picture, (width, height))
                pixels[row] = np.atleast_3d(np.asarray(picture.convert("L" if channels == 1 else "RGB")))
        return torch.from_numpy(pixels).movedim(3, 1)

    def picture(self, index: int, least_side: int) -> Image.Image:
        """An image of any size. Another kind of source, such as a Dataset, needs to override only this."""
        key = self.keys[index]
        if isinstance(self.source, Path):
            return read_image(self.source / key, least_side)
        return to_pil_image(self.source[key]).convert("RGB")

    def subset(self, mask: np.ndarray) -> "Images":
        labels = None if self.labels is None else self.labels[mask]
        return replace(self, keys=self.keys[mask], labels=labels)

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


def read_image(file: Path, least_side: int) -> Image.Image:
    """The RGB pixels that a viewer shows. A large JPEG is decoded at a fraction of its size, down to `least_side`."""
    Image.MAX_IMAGE_PIXELS = None  # checked below, where the message can name the file
    try:
        with Image.open(file) as opened:
            if math.prod(opened.size) > 100_000_000:
                raise ValueError(f"{opened.width} x {opened.height} is over 100 megapixels")
            opened.draft(None, (least_side, least_side))
            image = ImageOps.exif_transpose(opened)
        if image.mode[0] in "IF":  # Pillow's own conversion clips 16 bits at 255
            scale = 255 if image.mode == "F" else 1 / 257
            levels = (np.asarray(image) * scale).round().clip(0, 255)
            image = Image.fromarray(levels.astype(np.uint8))
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image.convert("RGB")
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"cannot read {file} ({error}): move it away or replace it") from None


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
        raise UserError(f"no images in {folder}: it needs files that end in {', '.join(sorted(EXTENSIONS))}")
    names = sorted(sizes)
    labels = [name.split("/")[0] if "/" in name else "" for name in names]
    checksum = common.hash32(sorted(sizes.items()))
    return Images(folder, np.array(names, object), np.array(labels, object), checksum)


def list_splits(folder: Path) -> Splits:
    subs = sorted(sub for sub in folder.glob("[!.]*") if sub.is_dir() and sub.name != "__MACOSX")
    found = {split: sub for split, names in SPLIT_NAMES.items() for sub in subs if sub.name.lower() in names}
    others = [sub.name for sub in subs if sub not in found.values()]
    train = found.get("train")
    one_class = train and others and len(found) == 1 and not any(map(Path.is_dir, train.iterdir()))
    if not train or one_class:  # class folders, of which one may well be called train
        return {"train": list_images(folder)}
    if others:
        common.remark(f"{folder}: passed over {', '.join(others)}, beside the splits")
    return {split: list_images(sub) for split, sub in found.items()}


def share_listing(splits: Splits) -> Splits:
    """Rank 0's listing. Each rank adds the sizes of some files as it sees them, so that unlike disks are noticed."""
    listing = [splits]
    dist.broadcast_object_list(listing)  # one rank lists, to spare a shared disk
    for images in listing[0].values():
        files = [f"{images.source}/{key}" for key in images.keys[:: 1 + len(images) // 1000]]
        sizes = [os.path.isfile(file) and os.path.getsize(file) for file in files]
        images.checksum = common.hash32(images.checksum, sizes)
    return listing[0]


def read_arrays(file: Path) -> dict[str, np.ndarray]:
    try:
        arrays = np.load(file, mmap_mode="r")
        return {"train_images": arrays} if isinstance(arrays, np.ndarray) else dict(arrays)
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"cannot read {file} as a .npz or .npy file of plain arrays ({error})") from None


def from_array(pixels: np.ndarray, labels: np.ndarray | None, name: str) -> Images:
    source = pixels[..., None] if pixels.ndim == 3 else pixels
    if source.dtype != np.uint8 or source.shape[3:] not in [(1,), (3,)] or not source.size:
        raise UserError(f"{name} is {pixels.dtype} {pixels.shape}: it must be uint8, N x H x W or N x H x W x 3")
    count = len(pixels)
    if labels is not None:
        if labels.shape not in [(count,), (count, 1)]:
            raise UserError(f"{name} has {count} images but labels of shape {labels.shape}: give one for each")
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
    if data == "glyphs":
        common.remark("glyphs is a built-in demo set; give --data to train on your own")
        return {"train": draw_glyphs(5000, 0), "test": draw_glyphs(1000, 1)}
    if isinstance(data, str) and data in NAMED_SETS:
        folder = Path(args.data_dir)
        if args.download and os.getenv("LOCAL_RANK", "0") == "0":
            read_named_set(data, folder, download=True, train=True)
        dist.all_reduce(torch.zeros(1))  # the others wait for that download
        return {split: read_named_set(data, folder, False, split == "train") for split in ("train", "test")}
    path = Path(data)
    if path.is_dir():
        return share_listing(list_splits(path) if RANK == 0 else {})
    if not path.exists() or path.suffix.lower() not in (".npz", ".npy"):
        problem = "is another kind of file" if path.exists() else "does not exist"
        raise UserError(f"{data} {problem}: give a folder, a .npz or .npy file, glyphs, {', '.join(NAMED_SETS)}")
    arrays = read_arrays(path)
    if "train_images" not in arrays:
        raise UserError(f"{data} has no array named train_images, only {', '.join(arrays)}")
    return {
        split: from_array(arrays[f"{split}_images"], arrays.get(f"{split}_labels"), f"{split}_images in {data}")
        for split in SPLIT_NAMES
        if f"{split}_images" in arrays
    }


def hold_out(images: Images, fraction: float) -> Splits:
    """Split off val. A file goes by a hash of its name, so that adding or removing one moves no other."""
    count = len(images)
    if isinstance(images.source, Path):
        is_val = np.array([common.hash32(name) for name in images.keys]) < fraction * 2**32
    else:
        is_val = np.random.RandomState(0).permutation(count) < int(fraction * count)
    if is_val.sum() in (0, count):
        common.remark(f"warning: --val-fraction {fraction} cannot split {count} images, so there is no val")
        return {"train": images}
    return {"train": images.subset(~is_val), "val": images.subset(is_val)}


def choose_shape(images: Images, args: Namespace, photo_size: int) -> None:
    """Set args.channels and args.image_size, where a checkpoint has not, from up to 200 evenly spaced images."""
    if "channels" in args and args.image_size:
        return
    sizes = set()
    colour = False
    for index in images.spaced(200).tolist():
        pixels = np.asarray(images.picture(index, 129))  # still past 128 if the original is
        sizes.add(pixels.shape[:2])
        colour |= np.ptp(pixels, axis=2).any()
        if colour and max(pixels.shape) > 128:
            break
    height, width = sizes.pop()
    if sizes or max(height, width) > 128:
        height = width = photo_size
    args.channels = getattr(args, "channels", 3 if colour else 1)
    args.image_size = args.image_size or (height if height == width else [height, width])


def image_shape(args: Namespace) -> tuple[int, ...]:
    """(C, H, W)."""
    return args.channels, *np.broadcast_to(args.image_size, 2).tolist()


def prepare(splits: Splits, args: Namespace, device: torch.device) -> Splits:
    """Give the splits their shape. If they are small, the ranks share the decoding and each holds all the pixels."""
    count = sum(map(len, splits.values()))
    for images in splits.values():
        images.shape = image_shape(args)
        if count * math.prod(images.shape) > HELD_BYTES:
            continue
        pixels = [images[torch.arange(0)]]  # for a rank that gets no image
        batches = own_batches(images)
        for done, batch in enumerate(batches, 1):
            pixels.append(images[batch])
            if done % 8 == 0 and isinstance(images.source, Path):
                common.say(f"decoding {images.source}: {done / len(batches):.0%}", "\r")
        held = common.gather(torch.cat(pixels), len(images))
        images.checksum = zlib.crc32(held.numpy().tobytes(), images.checksum)
        images.held = held.to(device, memory_format=torch.channels_last)
    return splits


def open_data(args: Namespace, device: torch.device, photo_size: int = PHOTO_SIZE) -> Splits:
    """train, and val and test where there are any. Sets args.channels and args.image_size."""
    splits = find_splits(args.data, args)
    if "val" not in splits and args.val_fraction:
        if args.eval and "test" not in splits:
            common.remark("scoring the share that is held out; --val-fraction 0 scores every image")
        splits = hold_out(splits.pop("train"), args.val_fraction) | splits
    choose_shape(splits["train"], args, photo_size)
    sizes = ", ".join(f"{len(splits[split]):,} {split}" for split in splits)
    common.say(f"{args.data}: {sizes}, as {' x '.join(map(str, image_shape(args)))}")
    return prepare(splits, args, device)


def open_inputs(path: Path, args: Namespace) -> Images:
    """An image, a folder or an array file to use a model on. An array file's splits come one after the other."""
    if not path.exists():
        raise UserError(f"{path} does not exist: give an image, a folder, or a .npz or .npy file")
    if path.is_dir():
        images = list_images(path)
    elif path.suffix.lower() in (".npz", ".npy"):
        arrays = read_arrays(path)
        parts = [arrays[f"{split}_images"] for split in SPLIT_NAMES if f"{split}_images" in arrays]
        if len({part.shape[1:] for part in parts}) != 1:
            raise UserError(f"{path} needs train_images, val_images or test_images of one size; it has {list(arrays)}")
        pixels = np.concatenate(parts) if len(parts) > 1 else parts[0]  # one alone may stay memory-mapped
        images = from_array(pixels, None, str(path))
    else:
        images = Images(path.parent, np.array([path.name], object))
    return replace(images, shape=image_shape(args))


def scored_split(data: Splits) -> str:
    """The one that --eval scores."""
    return next(split for split in ("test", "val", "train") if split in data)


def fingerprint(*datasets: Splits) -> int:
    """A number that changes when the images or their labels do."""
    splits = [images for data in datasets for images in data.values()]
    return common.hash32([(each.checksum, each.labels is not None and each.labels.tolist()) for each in splits])


def batch_order(images: Images, steps: range, args: Namespace) -> Iterator[Tensor]:
    """This rank's indices at each of these steps."""
    for step in steps:
        yield common.batch_indices(len(images), args.batch_size, args.seed, step)


def own_batches(images: Images) -> list[Tensor]:
    """This rank's part of one pass over a split. Nothing is padded, so it may be empty."""
    indices = common.shard(torch.arange(len(images)))
    return list(filter(len, indices.split(images.batch_size)))


def load(images: Dataset, batches: Iterable, workers: int, device: torch.device) -> Iterator[Tensor]:
    """The (B, C, H, W) uint8 pixels of each batch of indices, on the device."""
    held = getattr(images, "held", None)
    if held is not None:
        return (held[indices.to(device, non_blocking=True)] for indices in batches)
    loader = DataLoader(
        images,
        batch_size=None,
        sampler=batches,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or starting it would draw from the global generator
    )
    return (pixels.to(device, non_blocking=True) for pixels in common.start_workers(loader))


if __name__ == "__main__":
    main()
