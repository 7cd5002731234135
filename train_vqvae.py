"""Denoising VQ-VAE: an encoder turns an image into a grid of vectors, each is snapped to the nearest entry of a
codebook, and a decoder rebuilds the clean image from those entries.

van den Oord, Vinyals and Kavukcuoglu, "Neural Discrete Representation Learning", arXiv:1711.00937. Unlike the paper,
the networks work at the resolution of the code grid, the codebook starts from data and revives its dead codes, and
the likelihood is a Gaussian with a learned scale. --data takes a named set, a folder of images, or a .npz or .npy file.

    python train_vqvae.py
    torchrun --nproc_per_node=8 train_vqvae.py --data imagenet --image-size 128 --width 256 --depth 4 --steps 250000 \
        --batch-size 128 --lr 2e-4 --schedule constant --warmup 0 --weight-decay 0 --clip 0 \
        --downsample 4 --codebook gradient --beta 0.25 --centre-crop
    python train_vqvae.py --data photos --patch 32 --noise 0.1 --downsample 2 --codes 1024
    python train_vqvae.py --checkpoint runs/train_vqvae/last.pt --encode photos --to codes.npz

Shapes: B images, C channels, H x W pixels, h x w grid positions, N vectors of width D, K codes. Pixels are 0 to 1.
The method ends with `train`. After it come the options, the uses and the data.
"""

import contextlib
import gzip
import hashlib
import itertools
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
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import to_pil_image

import common
from common import RANK, WORLD, UserError

DECAY = 0.9  # of the codebook's running counts and sums; the paper's 0.99 trails the encoder in short runs
DEAD = 0.03  # a code that is used less than this share of the mean is revived
STEPS = 2000  # the default length, but at least one epoch and at most EPOCHS
EPOCHS = 150
PHOTO_SIZE = 64  # the default --image-size where images are large or of mixed sizes
FIXED_PATCHES = 16  # that evaluation cuts from each image under --patch
TILE = 64  # large pictures are worked on in strips of this many rows of codes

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
    add("--patch", type=number(int, 0, 2**16), help="side of unscaled patches, or 0; None: 32 for --noise on photos")
    add("--patches-per-image", type=size, help="cut each time that one is decoded; None: by its size, at least 8")
    add("--centre-crop", action="store_true", help="cut an image of another shape to fit, rather than stretch it")
    add("--pixel-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="of image files with over 8 bits")
    add("--batch-size", type=size, default=64, help="samples per update over all processes")
    add("--lr", type=amount, default=4e-3, help="peak learning rate")
    add("--schedule", choices=["trapezoid", "cosine", "constant"], default="trapezoid", help="of the learning rate")
    add("--warmup", type=whole, metavar="STEPS", help="over which the rate rises; None: a twentieth of the run")
    add("--weight-decay", type=amount, default=0.01, help="of convolution weights")
    add("--clip", type=amount, default=1.0, help="largest gradient norm; 0 for no clipping")
    add("--seed", type=whole, default=0, help="of the weights, the order of the data and every random draw")
    add("--init", metavar="FILE", help="start a new run from these weights")
    add("--width", type=size, default=64, help="channels of the encoder and the decoder")
    add("--depth", type=few, default=2, help="residual blocks in the decoder; the encoder has half as many")
    add("--downsample", type=size, help="side of the square that a code stands for; None: 4, or 2 to denoise patches")
    add("--codes", type=number(int, 2, 2**24), default=512, help="size of the codebook")
    add("--code-width", type=size, default=8, help="dimensions of a code")
    add("--codebook", choices=["ema", "gradient"], default="ema", help="how the codebook learns")
    add("--beta", type=amount, default=0.5, help="weight of the commitment loss")
    add("--noise", type=amount, default=0.0, help="std of Gaussian noise on the input, which is then clipped to 0..1")
    add("--targets", type=Path, metavar="PATH", help="clean images, named and laid out like those of --data")
    add("--freeze", action="store_true", help="train the decoder's last layer alone, so that --init keeps its codes")
    add("--swa", type=whole, default=0, metavar="STEP", help="the result is the mean weights from this step; 0: don't")
    add("--swa-lr", type=amount, default=1e-3, help="the constant learning rate while they are averaged")
    add("--swa-anneal", type=count, default=100, metavar="STEPS", help="over which the rate moves to --swa-lr")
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
    add("--eval-every", type=whole, default=1000, help="steps between evaluations; 0: only at the end")
    add("--save-every", type=whole, default=1000, help="steps between saves, besides those at evaluations and stops")
    add("--keep-every", type=whole, default=0, help="steps between numbered checkpoints; 0: none")
    add("--checkpoint", metavar="FILE", help="take model and settings from here, to use it or to go on training")
    add("--accumulate", type=count, default=1, help="micro-batches that each process splits its samples into")
    add("--shard", choices=["none", "zero", "fsdp"], default="none", help="zero: the optimiser; fsdp: the weights too")
    add("--offload", action="store_true", help="with --shard fsdp, keep and update the slices in main memory")

    uses = parser.add_argument_group("using a trained model")
    add = uses.add_mutually_exclusive_group().add_argument
    add("--eval", action="store_true", help="print the metrics on test, or else on val")
    add("--encode", metavar="PATH", help="write the codes of an image, a folder or an array file to a .npz")
    add("--decode", metavar="CODES", help="write the pictures of such a .npz")
    add("--reconstruct", metavar="PATH", help="encode and decode")
    uses.add_argument(
        "--native", action=BooleanOptionalAction, help="keep sizes; None: to reconstruct, or after --patch"
    )
    uses.add_argument("--to", metavar="PATH", help="where to write; None: codes.npz, or the folder reconstructions")
    # Each use, and the other flags that it reads. Any further one is refused.
    reads = {
        "eval": f"{DATA_FLAGS} noise targets patch",
        "encode": f"{IMAGE_FLAGS} native to",
        "decode": "image_size to",
        "reconstruct": f"{IMAGE_FLAGS} native to",
    }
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


def open_experiment(args: Namespace, device: torch.device) -> tuple["Splits", "Splits"]:
    """The inputs and their targets. Chooses the settings that depend on them: `args` does not change after this."""
    if args.batch_size < WORLD * args.accumulate:
        raise UserError(f"--batch-size must be at least {WORLD * args.accumulate} (processes x --accumulate)")
    if args.freeze and not args.init:
        raise UserError("--freeze keeps the encoder of --init as it is: give --init")
    if args.offload and args.shard != "fsdp":
        raise UserError("--offload moves the slices of FSDP: add --shard fsdp")
    if not args.swa:
        common.refuse_idle(args, "swa_lr swa_anneal", "without --swa")
    if args.shard == "fsdp" and args.precision == "fp16":
        raise UserError("the loss scaler of --precision fp16 does not work with --shard fsdp: use bf16")
    splits = find_splits(args.data, args)
    if args.patch is None:  # scaling a photograph down would remove the very detail that a denoiser must learn
        args.patch = 32 if args.noise and not args.image_size and are_photographs(splits["train"]) else 0
    args.downsample = args.downsample or (2 if args.patch and args.noise else 4)
    if args.patches_per_image and not args.patch:
        raise UserError("--patches-per-image is for a run on patches: add --patch")
    if args.patch and args.image_size not in (None, args.patch):
        raise UserError(f"--patch {args.patch} is not the run's --image-size {args.image_size}: change or drop one")
    args.image_size = args.patch or args.image_size
    data = open_splits(splits, args, device, PHOTO_SIZE)  # sets args.channels and args.image_size
    if args.patch and not args.patches_per_image:
        args.patches_per_image = patches_per_image(data["train"], args.patch)
    args.steps = run_length(args, len(data["train"]) * (args.patches_per_image or 1))
    if args.swa > args.steps:
        raise UserError(f"--swa {args.swa} starts after the last step, {args.steps}: lower it, or raise --steps")
    return data, open_targets(args, data, device)


# ---- Model ----


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(width, width, 3, padding=1)
        self.mix = nn.Conv2d(width, width, 1, bias=False)
        nn.init.zeros_(self.mix.weight)  # starting as the identity keeps deep stacks stable without normalisation

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mix(F.silu(self.spatial(x)))


class Quantizer(nn.Module):
    """A codebook that follows running means of its vectors (ema) or learns by gradient.

    To try another quantiser, replace this class. build_model makes it, and the script uses only `size`, `width`,
    `nearest`, `lookup`, `forward`, `initialize` and `learn`. The last two may have nothing to do.
    """

    def __init__(self, codes: int, code_width: int, ema: bool) -> None:
        super().__init__()
        self.size = codes
        self.width = code_width
        self.codebook = nn.Parameter(torch.zeros(codes, code_width), requires_grad=not ema)
        # The running count of each code's vectors in a step. DDP would broadcast a buffer in every forward pass.
        self.usage = nn.Parameter(torch.zeros(codes), requires_grad=False)

    @torch.no_grad()
    def nearest(self, latents: Tensor) -> Tensor:
        """The (N,) codes of (N, D) vectors, by |z - e|^2 = |e|^2 - 2 z.e + const."""
        norms = self.codebook.square().sum(1)
        most = 2**26 if latents.is_cuda else 2**18  # distances at a time: to bound memory, or to stay in the cache
        chunks = latents.split(max(most // self.size, 1))
        with torch.autocast(latents.device.type, enabled=False):
            distances = (norms.addmm(z, self.codebook.T, alpha=-2) for z in chunks)
            return torch.cat([argmin_of_rows(each) for each in distances])

    def lookup(self, codes: Tensor) -> Tensor:
        """The (..., D) vectors that codes stand for."""
        return F.embedding(codes, self.codebook)

    def forward(self, latents: Tensor, codes: Tensor, beta: float) -> tuple[Tensor, dict]:
        """The decoder's (B, h, w, D) input, and scalars to log, of which `vq_loss` is added to the loss."""
        quantized = self.lookup(codes)
        # argmin has no gradient, so the encoder borrows the decoder's (straight-through).
        vectors = latents + (quantized - latents).detach()
        return vectors, {"vq_loss": vq_loss(latents, quantized, beta)}

    @torch.no_grad()
    def initialize(self, latents: Tensor) -> None:
        """Before the first step. k-means++ draws each code by its squared distance from the codes before it."""
        errors = latents.new_ones(len(latents))
        for k, code in enumerate(self.codebook):
            code[:] = latents[draw_in_proportion(errors, 1)]
            distances = (latents - code).square().sum(1)
            errors = errors.minimum(distances) if k else distances
        self.usage.fill_(len(latents) / self.size)

    def learn(self, latents: Tensor, codes: Tensor, batch_size: int, optimizer: Optimizer) -> Tensor:
        """After each optimiser step, from this rank's latents and codes. Returns which of the K codes were revived."""
        assigned = torch.cat([latents, codes[..., None]], 3)  # (B, h, w, D + 1), to need one collective
        assigned = common.gather(assigned, batch_size).flatten(0, 2)  # or each rank would grow its own codebook
        dead = self.update(assigned[:, :-1], assigned[:, -1].long())
        if dead.is_cuda:  # where sums have no fixed order, so that the ranks would drift apart
            dist.broadcast(self.codebook.data, 0)
        for moment in own_optimizer(optimizer).state.get(self.codebook, {}).values():
            if moment.ndim:  # Adam's moments of a revived code belong to its old place
                moment.masked_fill_(dead[:, None], 0)
        return dead

    @torch.no_grad()
    def update(self, latents: Tensor, codes: Tensor) -> Tensor:
        """Learn from the (N, D) vectors of a whole global batch and their (N,) codes. Returns which codes were dead."""
        codebook = self.codebook
        usage = self.usage
        errors = F.mse_loss(latents, codebook[codes], reduction="none").sum(1)
        # Equations 6 to 8. The running sum is usage * code, and revival keeps the divisor away from zero.
        usage.mul_(DECAY)
        sums = usage[:, None] * codebook
        usage.index_add_(0, codes, torch.ones_like(errors), alpha=1 - DECAY)
        if not codebook.requires_grad:
            sums.index_add_(0, codes, latents, alpha=1 - DECAY)
            torch.div(sums, usage[:, None], out=codebook)
        # A dead code moves to a badly served vector; uniform draws would pile codes onto plain backgrounds.
        dead = usage < DEAD * usage.mean()
        candidates = latents[draw_in_proportion(errors, self.size)]
        torch.where(dead[:, None], candidates, codebook, out=codebook)
        usage.masked_fill_(dead, len(latents) / self.size)
        return dead


def argmin_of_rows(matrix: Tensor) -> Tensor:
    if matrix.is_cpu:  # where NumPy's is ten times as fast
        return torch.from_numpy(matrix.numpy().argmin(1))
    return matrix.argmin(1)


def draw_in_proportion(weights: Tensor, count: int) -> Tensor:
    """Like torch.multinomial with replacement, but for any number of weights, which may all be zero."""
    edges = weights.double().cumsum(0)
    draws = torch.rand(count, device=weights.device) * edges[-1:]
    return torch.searchsorted(edges[:-1], draws)


class VQVAE(nn.Module):
    def __init__(self, channels: int, width: int, depth: int, stride: int, quantizer: Quantizer, beta: float) -> None:
        super().__init__()
        self.stride = stride
        self.quantizer = quantizer
        self.beta = beta
        self.encoder = nn.Sequential(
            nn.PixelUnshuffle(stride),  # (B, C, H, W) -> (B, C * stride^2, h, w)
            nn.Conv2d(channels * stride**2, width, 1),
            *[Residual(width) for _ in range(depth // 2)],
            nn.Conv2d(width, quantizer.width, 1),
        )
        self.decoder = nn.Sequential(
            nn.Conv2d(quantizer.width, width, 3, padding=1),
            *[Residual(width) for _ in range(depth)],
            nn.Conv2d(width, channels * stride**2, 1),
            nn.PixelShuffle(stride),
        )
        self.log_scale = nn.Parameter(torch.full((channels, 1, 1), math.log(0.1)))  # of the Gaussian around the output

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, h, w, D) vectors and their (B, h, w) codes. Images are padded to a multiple of the stride."""
        height, width = images.shape[2:]
        padding = (0, -width % self.stride, 0, -height % self.stride)
        if any(padding):
            images = F.pad(images, padding, "replicate")
        latents = self.encoder(4 * images - 2).movedim(1, 3).float()  # pixels become -2 to 2, a spread of about 1
        codes = self.quantizer.nearest(latents.flatten(0, 2))
        return latents, codes.view(latents.shape[:3])

    def decode(self, vectors: Tensor, size: Iterable[int]) -> Tensor:
        """(B, C, H, W) images from (B, h, w, D) vectors, less the padding."""
        height, width = size
        centred = self.decoder(vectors.movedim(3, 1))
        return centred[..., :height, :width].float() / 4 + 0.5

    def forward(self, inputs: Tensor, targets: Tensor) -> tuple[dict, Tensor, Tensor]:
        """The loss with its terms, the latents and their codes."""
        latents, codes = self.encode(inputs)
        vectors, quantizer_terms = self.quantizer(latents, codes, self.beta)
        outputs = self.decode(vectors, targets.shape[2:])
        code_nats = codes[0].numel() * math.log(self.quantizer.size)
        terms = bound_terms(outputs, targets, self.log_scale, code_nats) | quantizer_terms
        loss = terms["vq_loss"] - terms["elbo"]
        return {"loss": loss, **terms}, latents, codes


# ---- Loss ----


def vq_loss(latents: Tensor, quantized: Tensor, beta: float) -> Tensor:
    """Equation 3: the commitment term moves the encoder, and the codebook term a codebook that learns by gradient."""
    loss = beta * F.mse_loss(latents, quantized.detach())
    if quantized.requires_grad:
        loss += F.mse_loss(quantized, latents.detach())
    return loss


def bound_terms(outputs: Tensor, targets: Tensor, log_scale: Tensor, code_nats: float) -> dict[str, Tensor]:
    """The ELBO in nats per pixel value. The KL of a one-hot posterior from a uniform prior is the code length."""
    log_scale = log_scale.flatten().clamp(min=-math.log(255))  # or a constant image would be worth infinite nats
    mse = F.mse_loss(outputs, targets, reduction="none").mean((0, 2, 3))  # (C,)
    precision = torch.exp(-2 * log_scale)
    nats = log_scale.add(mse * precision, alpha=0.5)
    log_px = -math.log(2 * math.pi) / 2 - nats.mean()
    kl = torch.tensor(code_nats / targets[0].numel())  # a constant, which can stay on the CPU
    pixels = outputs.detach().clamp(0, 1)  # what a user gets
    return {
        "elbo": log_px - kl,
        "log_px": log_px,
        "kl": kl,
        "mse": F.mse_loss(pixels, targets),
        "l1": F.l1_loss(pixels, targets),
    }


# ---- Evaluation ----


def perplexity(counts: Tensor) -> float:
    """The number of equally used codes that would have the entropy of these counts."""
    shares = counts.double() / counts.sum()
    return torch.special.entr(shares).sum().exp().item()


def add_fixed_noise(inputs: Tensor, indices: Tensor, sigma: float) -> Tensor:
    """Noise that depends on an image's index alone, so that figures do not depend on batches or processes."""
    if not sigma:
        return inputs
    generators = [common.generator("noise", index) for index in indices.tolist()]
    rows = len(inputs) // len(indices)  # an image may have several patches
    noise = torch.cat([torch.randn(rows, *inputs.shape[1:], generator=each) for each in generators])
    return (inputs + sigma * noise.to(inputs)).clamp(0, 1)


@torch.no_grad()
def evaluate(model: VQVAE, images: "Images", clean: "Images", args: Namespace) -> dict[str, float]:
    device = model.log_scale.device
    means = common.Means()
    counts = torch.zeros(model.quantizer.size, dtype=torch.long, device=device)  # of each code's uses
    if args.patch:
        batches = list(common.shard(torch.arange(len(images)))[:, None])  # the patches of one image are a batch
        pairs = Patches(images, clean, args.patch, FIXED_PATCHES).fixed(batches, args.workers, device)
    else:
        batches = own_batches(images)
        pairs = load_pairs(images, clean, batches, args.workers, device)
    for indices, (inputs, targets) in zip(batches, pairs, strict=True):
        inputs = add_fixed_noise(inputs, indices, args.noise)
        terms, _, codes = model(inputs, targets)
        means.add(len(indices), **terms, input_mse=F.mse_loss(inputs, targets))
        counts += codes.flatten().bincount(minlength=len(counts))
    dist.all_reduce(counts)  # the mean of the ranks' own perplexities would be too low
    metrics = means.result()
    spread = perplexity(counts)
    if spread < 1 + 0.02 * min(len(counts), int(counts.sum())):
        common.remark(f"warning: the codebook has collapsed (perplexity {spread:.1f}): try a lower --lr")
    psnr = -10 * math.log10(max(metrics["mse"], 1e-10))
    return {"psnr": psnr, "perplexity": spread, "codes_used": int(counts.count_nonzero()), **metrics}


@torch.no_grad()
def reconstruction_grid(model: VQVAE, images: "Images", clean: "Images", sigma: float, patch: int = 0) -> Tensor:
    """Three rows: what the encoder saw, the target, and the reconstruction."""
    device = model.log_scale.device
    indices = images.spaced(12)
    if patch:
        pairs = Patches(images, clean, patch, 1).fixed(indices, 0, device)
        inputs, targets = map(torch.cat, zip(*pairs, strict=True))
    else:
        inputs, targets = next(load_pairs(images, clean, [indices], 0, device))
    inputs = add_fixed_noise(inputs, indices, sigma)
    _, codes = model.encode(inputs)
    outputs = model.decode(model.quantizer.lookup(codes), inputs.shape[2:])
    return torchvision.utils.make_grid(torch.cat([inputs, targets, outputs]), len(indices))


def validate(model: VQVAE, data: "Splits", clean: "Splits", run: common.RunFolder) -> dict[str, float]:
    """Draw a picture, log a val row, and keep the best weights. Returns the row's metrics, if there is a val."""
    args = run.args
    model = unsharded(model, args)
    split = "val" if "val" in data else "train"
    run.picture("reconstructions", reconstruction_grid(model, data[split], clean[split], args.noise, args.patch))
    if split != "val":
        return {}
    metrics = evaluate(model, data[split], clean[split], args)
    is_best = run.log_val(metrics)
    if is_best:
        run.save("best.pt")
    return metrics


def warn_if_worse(metrics: dict[str, float]) -> None:
    if metrics["mse"] > metrics["input_mse"]:
        problem = f"the output is worse than the input (mse {metrics['mse']:.2g} against {metrics['input_mse']:.2g})"
        common.remark(f"warning: {problem}: try a lower --downsample, more --steps, or --patch for photographs")


# ---- Training ----


def build_model(args: Namespace, device: torch.device) -> VQVAE:
    common.seed_step(args.seed, 0)
    quantizer = Quantizer(args.codes, args.code_width, ema=args.codebook == "ema")
    model = VQVAE(args.channels, args.width, args.depth, args.downsample, quantizer, args.beta)
    if args.freeze:
        model.requires_grad_(False)
        model.decoder[-2].requires_grad_(True)  # the last layer that has weights
    return model.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


@torch.no_grad()
def initialize(model: VQVAE, images: "Images", args: Namespace) -> None:
    """Take the weights of --init, if any, and start the quantiser from data unless they had it with its encoder."""
    if args.init:
        weights, _ = common.read_weights(args.init)
        fresh = common.take_weights(model, weights, args.init)
        if not any(name.startswith(("encoder", "quantizer")) for name in fresh):
            return
        if args.freeze:
            raise UserError(f"--freeze needs all of the encoder and codebook of {args.init}: give its sizes, too")
    device = model.log_scale.device
    chosen = torch.randperm(len(images))[: images.batch_size]
    if args.patch:
        pairs = Patches(images, images, args.patch, FIXED_PATCHES).fixed(chosen[::FIXED_PATCHES], 0, device)
        pixels = torch.cat([inputs for inputs, _ in pairs])
    else:
        pixels = images[chosen].to(device) / 255
    latents, _ = model.encode(pixels)
    latents = latents.flatten(0, 2)
    chosen = torch.randperm(len(latents))[: max(8192, model.quantizer.size)]
    model.quantizer.initialize(latents[chosen])
    for tensor in model.quantizer.state_dict().values():
        dist.broadcast(tensor, 0)  # ranks on unlike hardware may round differently


def build_adamw(model: VQVAE, args: Namespace) -> Optimizer:
    """AdamW, in which only kernels decay. Its fused form cannot mix sharded and whole tensors in a group."""
    kernels = []
    biases = []
    whole = []  # never sharded
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        if not name.startswith(("encoder.", "decoder.")):
            whole.append(weight)
        elif weight.ndim == 4:
            kernels.append(weight)
        else:
            biases.append(weight)
    undecayed = [biases, whole] if args.shard == "fsdp" else [biases + whole]
    groups: Any = [{"params": kernels, "weight_decay": args.weight_decay}]
    groups += [{"params": weights} for weights in undecayed]
    options: Any = {"lr": args.lr, "betas": (0.9, 0.95), "weight_decay": 0, "fused": True}
    if args.shard == "zero":
        return ZeroRedundancyOptimizer(groups, torch.optim.AdamW, **options)
    return torch.optim.AdamW(groups, **options)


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


def learning_rate(step: int, args: Namespace) -> float:
    """The schedule; but from step --swa on, a cosine to the constant rate at which the weights are averaged."""
    if not args.swa or step <= args.swa:
        return args.lr * schedule(step, args.steps, args.schedule, args.warmup)
    excess = learning_rate(args.swa, args) - args.swa_lr
    left = max(1 - (step - args.swa) / args.swa_anneal, 0)
    return args.swa_lr + excess * (1 - math.cos(math.pi * left)) / 2


def train(args: Namespace, device: torch.device) -> None:
    data, clean = open_experiment(args, device)
    live = build_model(args, device)  # the weights that are trained
    model = build_model(args, device) if args.swa else live  # the result: what is evaluated, and saved as `model`
    ddp_model = distribute(live, model, args)
    optimizer = build_adamw(live, args)
    scaler = torch.GradScaler(device.type, enabled=args.precision == "fp16")
    autocast = common.autocast(args.precision, device)
    clip = clip_sharded if args.shard == "fsdp" else nn.utils.clip_grad_norm_

    # By the fingerprint and the ids, a resume notices changed data, and trained images that have moved into val.
    run = common.RunFolder(args, fingerprint(data, clean), best="psnr", ids=identities(data))
    parts = {"live": live} if args.swa else {}
    # These are what a checkpoint holds. If the folder has one, they and run.step are restored from it.
    run.resume(model=model, optimizer=Moments(live, optimizer), scaler=scaler, **parts)
    if run.step == 0:
        initialize(live, data["train"], args)
    metrics = {}  # of the latest evaluation
    if run.due(args.eval_every) and not run.evaluated:  # the run was stopped in this evaluation
        metrics = validate(model, data, clean, run)

    steps = range(run.step + 1, args.steps + 1)
    if args.patch:
        batches = Patches(data["train"], clean["train"], args.patch, args.patches_per_image).random(steps, args, device)
    else:
        order = batch_order(data["train"], steps, args)
        batches = load_pairs(data["train"], clean["train"], order, args.workers, device)
    revived = torch.zeros(live.quantizer.size, dtype=torch.bool, device=device)
    for step in steps:
        run.begin_step(step)  # SIGTERM and Ctrl-C now wait for the end of the step
        common.seed_step(args.seed, step)
        # On a bad image, next_batch saves the step before and ends the run.
        inputs, targets = run.next_batch(batches)
        if args.noise:  # drawn for the global batch, so that the number of processes changes nothing
            noise = torch.randn(args.batch_size, *inputs.shape[1:], device=device)
            inputs = (inputs + args.noise * common.shard(noise)).clamp(0, 1)

        live.train()
        optimizer.zero_grad()
        step_latents = []
        step_codes = []
        for micro_batch, sync_gradients in micro_batches(len(inputs), args.accumulate):
            ddp_model.require_backward_grad_sync = sync_gradients  # False is what no_sync() sets; FSDP ignores it
            with autocast:
                terms, latents, codes = ddp_model(inputs[micro_batch], targets[micro_batch])
            loss_weight = len(codes) * WORLD / args.batch_size  # its share of the batch; WORLD undoes DDP's mean
            scaler.scale(terms["loss"] * loss_weight).backward()
            run.means.add(len(codes), **terms)
            step_latents.append(latents.detach())
            step_codes.append(codes)

        scaler.unscale_(optimizer)
        grad_norm = clip(live.parameters(), args.clip or math.inf)
        lr = learning_rate(step, args)
        for group in optimizer.param_groups:
            group["lr"] = lr
        scaler.step(optimizer)
        scaler.update()
        if not args.freeze:
            latents = torch.cat(step_latents)
            revived = live.quantizer.learn(latents, torch.cat(step_codes), args.batch_size, optimizer)
        if args.swa:
            average_weights(model, live, revived, run)
        run.means.add(len(inputs), grad_norm=grad_norm, revived=revived.sum())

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
            metrics = validate(model, data, clean, run)

    if "test" in data:
        metrics = evaluate(unsharded(model, args), data["test"], clean["test"], args)
        run.log_row("test", metrics)
    if args.noise or args.targets:
        warn_if_worse(metrics or evaluate(unsharded(model, args), data["train"], clean["train"], args))
    run.finish("--reconstruct IMAGES --to FOLDER")  # saves last.pt as finished


def micro_batches(count: int, accumulate: int) -> Iterator[tuple[slice, bool]]:
    """Nearly equal parts of `count` samples, each with whether DDP exchanges gradients after it: once a step."""
    end = 0
    for part in range(accumulate):
        start = end
        end += len(range(part, count, accumulate))
        is_last = part == accumulate - 1
        yield slice(start, end), is_last and WORLD > 1  # a process alone has nobody to exchange with


# ---- Weight averaging (--swa) ----


def average_weights(average: VQVAE, live: VQVAE, revived: Tensor, run: common.RunFolder) -> None:
    ages = torch.as_tensor(run.state.get("ages", 0), device=revived.device)  # steps since each code was revived
    ages = torch.where(revived, 1, ages + 1)
    run.state["ages"] = ages  # saved with the checkpoint
    averaged_steps = max(run.step - run.args.swa + 1, 1)
    update_swa(average, live, averaged_steps, ages)


@torch.no_grad()
def update_swa(average: VQVAE, live: VQVAE, count: int, ages: Tensor) -> None:
    """Make it the plain mean of the last `count` steps' weights (arXiv:1803.05407).

    A revived code's old place means nothing, so the mean of each of the K codes goes back `ages` steps at most.
    """
    for name, mean in average.named_parameters():
        span = ages.clamp(max=count)[:, None] if name == "quantizer.codebook" else count
        mean.lerp_(live.get_parameter(name), 1 / span)
    for name, buffer in average.named_buffers():
        buffer.copy_(live.get_buffer(name))


# ---- Sharding (--shard) ----
# zero gives each rank the optimiser's moments of some tensors. fsdp gives it a slice of the rows of every layer's
# weights, gradients and moments, and joins a block only while it runs. Checkpoints hold whole tensors in every mode.


def distribute(live: VQVAE, model: VQVAE, args: Namespace) -> Any:
    """The module that a training step calls: `live` under DDP, or sharded in place."""
    device = live.log_scale.device
    wrapped: Any = live
    if args.shard == "fsdp":
        shard_layers(live, args.offload, device)
        if model is not live:
            shard_layers(model, args.offload, device)
    else:
        wrapped = DistributedDataParallel(live, gradient_as_bucket_view=True)
        # DDP regroups gradients after its first backward pass. Get that over with, or a resume would round differently.
        blank = torch.zeros(1, *image_shape(args), device=device)
        wrapped(blank, blank)[0]["loss"].backward()
    return torch.compile(wrapped) if args.compile else wrapped


def shard_layers(model: VQVAE, offload: bool, device: torch.device) -> None:
    """The quantiser and the scale stay whole: they are small, and every rank updates them alike."""
    policy = CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy()
    mesh = init_device_mesh(device.type, (WORLD,))
    for weight in model.parameters():
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)  # FSDP refuses channels_last
    for layer in [*model.encoder, *model.decoder, model.encoder, model.decoder]:  # each takes what those before left
        if isinstance(layer, Residual | nn.Sequential):
            fully_shard(layer, mesh=mesh, reshard_after_forward=True, offload_policy=policy)

    def join_state(_: VQVAE, state: dict, *__: Any) -> None:
        for name in state:
            state[name] = joined(state[name])

    def slice_state(_: VQVAE, state: dict, *__: Any) -> None:
        for name, own in model.named_parameters():
            if name in state:
                state[name] = laid_out_like(own, state[name])

    model.register_state_dict_post_hook(join_state)
    model.register_load_state_dict_pre_hook(slice_state)


def joined(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()
    return tensor.cpu()


def laid_out_like(own: Tensor, whole: Tensor) -> Tensor:
    """A copy of `whole` on the device and in the layout of `own`: only this rank's rows, if that is sharded."""
    result = torch.empty_like(own)
    if not isinstance(result, DTensor):
        return result.copy_(whole)
    rows = result.to_local()
    start = RANK * math.ceil(len(whole) / WORLD)
    rows.copy_(whole[start : start + len(rows)])
    return result


def clip_sharded(weights: Iterable[Tensor], largest: float) -> Tensor:
    """Average the gradients that FSDP leaves alone, and clip by the norm over all ranks, which is returned."""
    slices = []
    whole = []
    for weight in weights:
        if isinstance(weight.grad, DTensor):
            slices.append(weight.grad.to_local())
        elif weight.grad is not None:
            dist.all_reduce(weight.grad.div_(WORLD))
            whole.append(weight.grad)
    squares = nn.utils.get_total_norm(slices).square()
    dist.all_reduce(squares)  # each rank has seen only its slices
    squares += nn.utils.get_total_norm(whole).to(squares).square()
    norm = squares.sqrt()
    factor = (largest / (norm + 1e-6)).clamp(max=1)
    for gradient in slices + whole:
        gradient *= factor
    return norm


def own_optimizer(optimizer: Optimizer) -> Optimizer:
    return getattr(optimizer, "optim", optimizer)  # ZeRO wraps the optimiser of this rank's tensors


@dataclass
class Moments:
    """The optimiser's state as a checkpoint holds it: whole tensors by the weight's name, on rank 0."""

    model: VQVAE
    optimizer: Optimizer

    def state_dict(self) -> dict:
        own = own_optimizer(self.optimizer)
        states = {}
        for name, weight in self.model.named_parameters():
            state = {key: joined(tensor) for key, tensor in own.state.get(weight, {}).items()}
            found = [state] * WORLD
            if own is not self.optimizer:  # under ZeRO, only one of the ranks has it
                dist.gather_object(state, found if RANK == 0 else None)
            if RANK == 0:
                states[name] = max(found, key=len)
        return states

    def load_state_dict(self, states: dict) -> None:
        own = own_optimizer(self.optimizer)
        weights = {weight for group in own.param_groups for weight in group["params"]}
        for name, weight in self.model.named_parameters():
            if weight in weights:
                for key, tensor in states.get(name, {}).items():
                    own.state[weight][key] = laid_out_like(weight, tensor) if tensor.ndim else tensor.to(weight.device)


def unsharded(model: VQVAE, args: Namespace) -> VQVAE:
    """A whole model to evaluate. A sharded one would hang, since ranks may have different numbers of batches."""
    if args.shard != "fsdp":
        return model.eval()
    whole = build_model(args, model.log_scale.device)
    whole.load_state_dict(model.state_dict())
    return whole


# ---- Use ----


def origin_of(model: VQVAE) -> int:
    """A checksum of the weights that give codes their meaning. Training with --freeze keeps it."""
    tensors = [*model.encoder.state_dict().values(), *model.quantizer.state_dict().values()]
    return zlib.crc32(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors))


def write_codes(model: VQVAE, images: "Images", args: Namespace, **arrays: Any) -> None:
    """With the split that each image lay in, if there were any, so that MAC does not train on test."""
    folders = [] if images.labels is None else images.labels.tolist()
    splits = {folder: split for split, folder in named_splits(set(folders)).items()}
    if len(splits) > 1:
        arrays["splits"] = [splits.get(folder, "") for folder in folders]
    arrays.update(files=images.names, codebook_size=model.quantizer.size, origin=origin_of(model))
    write_arrays(Path(args.to or "codes.npz"), Path(args.encode), args.use, **arrays)


def read_codes(file: Path, args: Namespace, size: int) -> tuple[np.ndarray, list[str]]:
    arrays = read_arrays(file)
    codes = arrays.get("codes", np.zeros(0))
    h, w = (math.ceil(side / args.downsample) for side in image_shape(args)[1:])
    if codes.dtype.kind not in "iu" or codes.shape[1:] != (h, w) or not np.isin(codes, range(size)).all():
        found = ", ".join(f"{name} {array.dtype} {array.shape}" for name, array in arrays.items())
        remedy = f"for grids of another size, give an --image-size of {args.downsample} times their side"
        raise UserError(f"{file} needs `codes`, N x {h} x {w} integers below {size}; it has {found}: {remedy}")
    return codes, read_file_names(arrays, len(codes), file)


def read_file_names(arrays: dict[str, np.ndarray], count: int, file: Path) -> list[str]:
    names = arrays.get("files", np.arange(count)).ravel().astype(str).tolist()
    escapes = any(path.is_absolute() or ".." in path.parts for path in map(Path, names))
    if escapes or len(names) != count:
        raise UserError(f"`files` in {file} must hold one relative name for each grid of codes: mend or remove it")
    return names


@torch.no_grad()
def use(model: VQVAE, trained_size: Any, args: Namespace) -> None:
    source = Path(args.encode or args.decode or args.reconstruct)
    if args.decode and read_arrays(source).get("origin", 0) not in (0, origin_of(model)):
        raise UserError(f"{source} holds the codes of another codebook: give the --checkpoint that encoded them")
    if is_native(trained_size, args):
        return use_native(model, source, args)
    if args.decode:
        codes, names = read_codes(source, args, model.quantizer.size)
    else:
        images = open_inputs(source, args)
        device = model.log_scale.device
        batches = map_batches(lambda pixels: model.encode(pixels / 255)[1].int().cpu(), images, args.workers, device)
        codes = torch.cat(list(batches)).numpy()  # (images, h, w)
        names = images.names
    if args.encode:
        return write_codes(model, images, args, codes=codes)
    own = ((grid, image_shape(args)[1:]) for grid in codes[RANK::WORLD])
    write_decoded(model, own, source, names, args)


def write_decoded(model: VQVAE, own: Iterable[tuple], source: Path, names: list[str], args: Namespace) -> None:
    """`own` has the codes and the size of each of this rank's pictures."""
    decoded = (decode_in_tiles(model, grid, size) for grid, size in own)
    pictures = (torch.from_numpy(pixels) / 255 for pixels in common.in_turn(decoded, len(names)))
    write_pictures(Path(args.to or "reconstructions"), source, names, pictures, args.use)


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


# ---- Pictures at their own size (--native) ----
# Each tile is given all the surroundings that its convolutions can see, so the result is that of the whole picture.


def reach(network: nn.Module) -> int:
    """How many grid positions an output can see to each side."""
    return sum(layer.kernel_size[0] // 2 for layer in network.modules() if isinstance(layer, nn.Conv2d))


def tiles(height: int, margin: int) -> Iterator[tuple[int, int, int]]:
    """Cut a grid into strips of TILE rows: where each starts and ends with its margins, and the upper margin's rows."""
    for top in range(0, height, TILE):
        above = min(top, margin)
        yield top - above, top + TILE + margin, above


@torch.no_grad()
def encode_in_tiles(model: VQVAE, pixels: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
    """The (h, w) codes and the size of (C, H, W) uint8 pixels."""
    stride = model.stride
    size = pixels.shape[1:]
    strips = []
    for start, end, above in tiles(math.ceil(size[0] / stride), reach(model.encoder)):
        tile = torch.tensor(pixels[:, stride * start : stride * end], device=model.log_scale.device)
        _, codes = model.encode(tile[None] / 255)
        strips.append(codes[0, above : above + TILE].int().cpu())
    return torch.cat(strips).numpy(), size


@torch.no_grad()
def decode_in_tiles(model: VQVAE, grid: np.ndarray, size: Iterable[int]) -> np.ndarray:
    """The (C, H, W) uint8 pixels of (h, w) codes."""
    stride = model.stride
    height, width = size
    strips = []
    for start, end, above in tiles(len(grid), reach(model.decoder)):
        codes = torch.tensor(grid[start:end].astype(int), device=model.log_scale.device)
        tile = model.decode(model.quantizer.lookup(codes[None]), (height - stride * start, width))
        strip = tile[0, :, stride * above : stride * (above + TILE)]
        strips.append(strip.clamp(0, 1).mul(255).round().byte().cpu())
    return torch.cat(strips, 1).numpy()


def is_native(trained_size: Any, args: Namespace) -> bool:
    if args.decode:
        return "sizes" in read_arrays(Path(args.decode))
    if args.native is None:
        return args.image_size == trained_size and bool(args.patch or args.reconstruct)
    return args.native


def read_native_codes(file: Path, model: VQVAE) -> tuple[list[tuple], list[str]]:
    """The grid and the size of each picture, and their names."""
    arrays = read_arrays(file)
    codes = arrays.get("codes", np.zeros(0))
    sizes = arrays["sizes"]
    if sizes.dtype.kind not in "iu" or sizes.shape[1:] != (2,) or not sizes.size or sizes.min() < 1:
        raise UserError(f"`sizes` in {file} must hold the height and the width of each picture: mend or remove it")
    shapes = np.ceil(sizes / model.stride).astype(int)
    ends = shapes.prod(1).cumsum()
    fits = codes.size == ends[-1] and (codes.ndim == 1 or all(codes.shape[1:] == tuple(each) for each in shapes))
    if codes.dtype.kind not in "iu" or not fits or codes.min() < 0 or codes.max() >= model.quantizer.size:
        needed = f"an integer below {model.quantizer.size} for each {model.stride} x {model.stride} pixels of `sizes`"
        raise UserError(f"`codes` in {file} must hold {needed}: give the checkpoint that encoded it")
    grids = map(np.reshape, np.split(codes.ravel(), ends[:-1]), shapes)
    return list(zip(grids, sizes, strict=True)), read_file_names(arrays, len(sizes), file)


def use_native(model: VQVAE, source: Path, args: Namespace) -> None:
    if args.decode:
        encoded, names = read_native_codes(source, model)
        return write_decoded(model, encoded[RANK::WORLD], source, names, args)
    images = open_inputs(source, args, resized=False)
    names = images.names
    own = (encode_in_tiles(model, own_pixels(images, index)) for index in range(RANK, len(images), WORLD))
    if args.reconstruct:
        return write_decoded(model, own, source, names, args)
    grids, sizes = zip(*common.in_turn(own, len(names)), strict=True)
    codes = np.concatenate(grids, axis=None)  # flat, since grids of unlike shapes cannot be stacked
    if len(set(sizes)) == 1:
        codes = codes.reshape(-1, *grids[0].shape)
    write_codes(model, images, args, codes=codes, sizes=sizes)


# ---- Patches (--patch) ----


def own_pixels(images: "Images", index: int) -> np.ndarray:
    """An image's (C, H, W) uint8 pixels at its own size."""
    picture = images.picture(index, 2**31)  # asking for more than there is, so that nothing is scaled down
    if images.shape[0] == 1:
        return np.asarray(picture.convert("L"))[None]
    return np.asarray(picture).transpose(2, 0, 1)


@dataclass
class Patches(Dataset):
    """Squares at the images' own resolution. Decoding a photograph is slow, so `count` are cut each time."""

    images: "Images"
    clean: "Images"
    side: int
    count: int

    def __getitem__(self, job: tuple[int, int]) -> Tensor:
        """(count, S, C, side, side) uint8. S is 2 for an image and its target, or 1 if it is its own."""
        index, seed = job
        sources = [self.images] if self.clean is self.images else [self.images, self.clean]
        pictures = [own_pixels(source, index) for source in sources]
        if pictures[0].shape != pictures[-1].shape:
            raise UserError(f"{self.images.keys[index]} and its partner in --targets differ in size: make them alike")
        side = self.side
        _, height, width = pictures[0].shape
        if min(height, width) < side:
            padding = [(0, 0), (0, max(side - height, 0)), (0, max(side - width, 0))]
            pictures = [np.pad(picture, padding, "symmetric") for picture in pictures]
        places = np.subtract(pictures[0].shape[1:], side - 1)  # for a patch's corner, down and across
        corners = np.random.RandomState(seed).randint(places, size=(self.count, 2))
        patches = []
        for top, left in corners:
            patches.append([picture[:, top : top + side, left : left + side] for picture in pictures])
        return torch.from_numpy(np.array(patches))

    def fixed(self, indices: Iterable[Tensor], workers: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """The inputs and the targets of each of these images, always from the same places."""
        jobs = [(index, common.hash32("patches", index)) for index in map(int, indices)]
        return map(split_pair, load(self, jobs, workers, device))

    def random(self, steps: range, args: Namespace, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's inputs and targets at each step. A row of the batch stays with one image for `count` steps."""
        jobs = (job for step in steps for job in self.new_images(step, steps.start, args).values())
        loaded = load(self, jobs, args.workers, device)
        rows = {}
        for step in steps:
            for row in self.new_images(step, steps.start, args):
                rows[row] = next(loaded)
            yield split_pair(torch.stack([patches[step % self.count] for patches in rows.values()]))

    def new_images(self, step: int, first_step: int, args: Namespace) -> dict[int, tuple[int, int]]:
        """The index and the seed for each of this rank's rows that takes a new image at a step."""
        jobs = {}
        for own_row, row in enumerate(range(RANK, args.batch_size, WORLD)):
            lead = row * self.count // args.batch_size  # the rows change in turn, so that decoding is spread evenly
            turn, age = divmod(step - 1 + lead, self.count)
            if age == 0 or step == first_step:
                indices = common.batch_indices(len(self.images), args.batch_size, args.seed, turn + 1)
                jobs[row] = int(indices[own_row]), common.hash32(args.seed, "patches", turn, row)
        return jobs


def split_pair(patches: Tensor) -> tuple[Tensor, Tensor]:
    """The inputs and the targets, from 0 to 1, of (B, S, C, H, W) uint8 patches."""
    pixels = patches / 255
    return pixels[:, 0], pixels[:, -1]


def are_photographs(images: "Images") -> bool:
    """Whether they are too large to keep their own size."""
    return any(max(picture.size) > 128 for picture in images.pictures(images.spaced(20), 129, strict=False))


def patches_per_image(images: "Images", side: int) -> int:
    """Enough for a sixteenth of an average image's pixels: a CPU takes longer to train on those than to decode it."""
    areas = [math.prod(picture.size) for picture in images.pictures(images.spaced(8), 2**31)]
    return max(8, sum(areas) // (16 * side**2 * len(areas)))


# ---- Clean targets (--targets) ----


def open_targets(args: Namespace, data: "Splits", device: torch.device) -> "Splits":
    """For each input, the image of --targets that has its name (less the extension) or its row. Else the input."""
    if not args.targets:
        return data
    common.say(f"targets: {args.targets}")
    found = find_splits(args.targets, args)
    clean = {}
    for split, images in data.items():
        comes_from_train = "train" in data and images.source is data["train"].source  # as a held-out val does
        pool = found.get("train" if comes_from_train or split == "all" else split)
        partners = {os.path.splitext(str(key))[0]: key for key in pool.keys} if pool else {}
        keys = [partners.get(os.path.splitext(name)[0]) for name in images.names]
        if pool is None or None in keys:
            lonely = f"{images.keys[keys.index(None)]} ({split})"
            raise UserError(f"{lonely} has no partner of that name in --targets {args.targets}: add one or remove it")
        clean[split] = replace(pool, keys=np.array(keys, pool.keys.dtype), labels=None, marks=None)
        check_depth(clean[split])
    return prepare(clean, args, device)


def load_pairs(
    images: "Images", clean: "Images", batches: Iterable[Tensor], workers: int, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """The inputs and the targets of each batch of indices, from 0 to 1."""
    if clean is images:
        scaled = (pixels / 255 for pixels in load(images, batches, workers, device))
        return ((inputs, inputs) for inputs in scaled)
    first, second = itertools.tee(batches)
    pairs = zip(load(images, first, workers, device), load(clean, second, workers, device), strict=True)
    return ((inputs / 255, targets / 255) for inputs, targets in pairs)


# ---- Entry points ----


def load_model(checkpoint: str | Path, device: str | torch.device = "cpu") -> VQVAE:
    """The trained model, in eval mode, for use from Python. It needs no process group, and takes pixels from 0 to 1."""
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
            clean = open_targets(args, data, device)
            split = scored_split(data)
            metrics = evaluate(model, data[split], clean[split], args)
            common.print_row(step=checkpoint["step"], split=split, **metrics)
        else:
            use(model, checkpoint["args"]["image_size"], args)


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
