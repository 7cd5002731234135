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
The method ends with `train`. After it come optional parts, the uses and the data.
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
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import resize, to_pil_image

import common
from common import RANK, WORLD, UserError

DECAY = 0.9  # of the codebook's running counts and sums; the paper's 0.99 trails the encoder in short runs
DEAD = 0.03  # a code that is used less than this share of the mean is revived
STEPS = 2000  # the default length, but at least one epoch and at most EPOCHS
EPOCHS = 150
PHOTO_SIZE = 64  # the default --image-size where images are large or of mixed sizes
FIXED_PATCHES = 16  # that evaluation cuts from each image under --patch
STRIP = 64  # large pictures are worked on in strips of this many rows of codes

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
    add("--patch", type=number(int, 0, 2**16), help="side of patches, or 0 (default: 32 for --noise on photos)")
    add("--patches-per-image", type=size, help="cut each time that one is decoded (default: by its size, at least 8)")
    add("--centre-crop", action="store_true", help="cut an image of another shape to fit, rather than stretch it")
    add("--pixel-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="of image files with over 8 bits")
    add("--batch-size", type=size, default=64, help="samples per update over all processes")
    add("--lr", type=amount, default=4e-3, help="peak learning rate")
    add("--schedule", choices=["trapezoid", "cosine", "constant"], default="trapezoid", help="of the learning rate")
    add("--warmup", type=natural, metavar="STEPS", help="over which the rate rises (default: a twentieth of the run)")
    add("--weight-decay", type=amount, default=0.01, help="of convolution weights")
    add("--clip", type=amount, default=1.0, help="largest gradient norm; 0 for no clipping")
    add("--seed", type=natural, default=0, help="of the weights, the order of the data and every random draw")
    add("--init", metavar="FILE", help="start a new run from these weights")
    add("--width", type=size, default=64, help="channels of the encoder and the decoder")
    add("--depth", type=few, default=2, help="residual blocks in the decoder; the encoder has half as many")
    add("--downsample", type=size, help="side of a code's square of pixels (default: 4; 2 to denoise patches)")
    add("--codes", type=number(int, 2, 2**24), default=512, help="size of the codebook")
    add("--code-width", type=size, default=8, help="dimensions of a code")
    add("--codebook", choices=["ema", "gradient"], default="ema", help="how the codebook learns")
    add("--beta", type=amount, default=0.5, help="weight of the commitment loss")
    add("--noise", type=amount, default=0.0, help="std of Gaussian noise on the input, which is then clipped to 0..1")
    add("--targets", type=Path, metavar="PATH", help="clean images, named and laid out like those of --data")
    add("--freeze", action="store_true", help="train the decoder's last layer alone, so that --init keeps its codes")
    add(
        "--swa", type=natural, default=0, metavar="STEP", help="the result is the mean weights from this step; 0: don't"
    )
    add("--swa-lr", type=amount, default=1e-3, help="the constant learning rate while they are averaged")
    add("--swa-anneal", type=count, default=100, metavar="STEPS", help="over which the rate moves to --swa-lr")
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
    add("--eval-every", type=natural, default=1000, help="steps between evaluations; 0: only at the end")
    add("--save-every", type=natural, default=1000, help="steps between saves, besides those at evaluations and stops")
    add("--keep-every", type=natural, default=0, help="steps between numbered checkpoints; 0: none")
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
        "--native", action=BooleanOptionalAction, help="keep sizes (default: to reconstruct, or after --patch)"
    )
    uses.add_argument("--to", metavar="PATH", help="where to write (default: codes.npz, or the folder reconstructions)")
    # Each use, and the other flags that it reads. Any further one is refused.
    reads = {
        "eval": f"{DATA_FLAGS} noise targets patch",
        "encode": f"{IMAGE_FLAGS} native to",
        "decode": "image_size to",
        "reconstruct": f"{IMAGE_FLAGS} native to",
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


def open_experiment(args: Namespace) -> dict[str, "Samples"]:
    """Each split's inputs with their targets. Chooses the settings that depend on them; then `args` is final."""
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
    splits = open_datasets(args)
    if args.patch is None:  # scaling a photograph down would remove the very detail that a denoiser must learn
        args.patch = 32 if args.noise and not args.image_size and are_photographs(splits["train"]) else 0
    args.downsample = args.downsample or (2 if args.patch and args.noise else 4)
    if args.patches_per_image and not args.patch:
        raise UserError("--patches-per-image is for a run on patches: add --patch")
    if args.patch and args.image_size not in (None, args.patch):
        raise UserError(f"--patch {args.patch} is not the run's --image-size {args.image_size}: change or drop one")
    args.image_size = args.patch or args.image_size
    data = open_data(splits, args)  # sets args.channels and args.image_size
    if args.patch and not args.patches_per_image:
        args.patches_per_image = patches_per_image(data["train"], args.patch)
    args.steps = run_length(args, len(data["train"]) * (args.patches_per_image or 1))
    if args.swa > args.steps:
        raise UserError(f"--swa {args.swa} starts after the last step, {args.steps}: lower it, or raise --steps")
    return pair_up(data, args)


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
def evaluate(model: VQVAE, samples: "Samples", args: Namespace) -> dict[str, float]:
    means = common.Means()
    counts = model.log_scale.new_zeros(model.quantizer.size, dtype=torch.long)  # of each code's uses
    for indices, batch, _ in one_pass(samples):
        inputs, targets = split_samples(batch)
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
def reconstruction_grid(model: VQVAE, samples: "Samples", sigma: float) -> Tensor:
    """Three rows: what the encoder saw, the target, and the reconstruction."""
    indices = samples.images.spaced(12)
    inputs, targets = split_samples(take(samples, indices)[:, :1])
    inputs = add_fixed_noise(inputs, indices, sigma)
    _, codes = model.encode(inputs)
    outputs = model.decode(model.quantizer.lookup(codes), inputs.shape[2:])
    return torchvision.utils.make_grid(torch.cat([inputs, targets, outputs]), len(indices))


def validate(model: VQVAE, data: dict[str, "Samples"], run: common.RunFolder) -> dict[str, float]:
    """Draw a picture, log a val row, and keep the best weights. Returns the row's metrics, if there is a val."""
    model = unsharded(model, run.args)
    run.picture("reconstructions", reconstruction_grid(model, data.get("val", data["train"]), run.args.noise))
    if "val" not in data:
        return {}
    metrics = evaluate(model, data["val"], run.args)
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
def initialize(model: VQVAE, samples: "Samples", args: Namespace) -> None:
    """Take the weights of --init, if any, and start the quantiser from data unless they had it with its encoder."""
    if args.init:
        fresh = common.take_weights(model, args.init)
        if not any(name.startswith(("encoder", "quantizer")) for name in fresh):
            return
        if args.freeze:
            raise UserError(f"--freeze needs all of the encoder and codebook of {args.init}: give its sizes, too")
    chosen = torch.randperm(len(samples))[: samples.batch_size]
    inputs, _ = split_samples(take(samples, chosen))
    latents, _ = model.encode(inputs)
    latents = latents.flatten(0, 2)
    chosen = torch.randperm(len(latents))[: max(8192, model.quantizer.size)]
    model.quantizer.initialize(latents[chosen])
    for tensor in model.quantizer.state_dict().values():
        dist.broadcast(tensor, 0)  # ranks on unlike hardware may round differently


def build_adamw(model: VQVAE, args: Namespace) -> Optimizer:
    """AdamW, in which only kernels decay. Its fused form cannot mix sharded and whole tensors in a group."""
    kinds = defaultdict(list)
    for weight in model.parameters():
        if weight.requires_grad:
            kinds[args.weight_decay if weight.ndim == 4 else 0, type(weight)].append(weight)
    groups: Any = [{"params": weights, "weight_decay": decay} for (decay, _), weights in kinds.items()]
    options: Any = {"lr": args.lr, "betas": (0.9, 0.95), "fused": True}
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
    data = open_experiment(args)
    live = build_model(args, device)  # the weights that are trained
    model = build_model(args, device) if args.swa else live  # the result: what is evaluated, and saved as `model`
    ddp_model = distribute(live, model, args)
    optimizer = build_adamw(live, args)
    scaler = torch.GradScaler(device.type, enabled=args.precision == "fp16")
    autocast = common.autocast(live, args.precision, device)
    clip = clip_sharded if args.shard == "fsdp" else nn.utils.clip_grad_norm_

    sources = {split: samples.images for split, samples in data.items()}
    clean = {split: samples.clean for split, samples in data.items()}
    run = common.RunFolder(args, fingerprint(sources, clean), best="psnr")
    parts = {"live": live} if args.swa else {}
    # These are what a checkpoint holds. If the folder has one, they and run.step are restored from it.
    run.resume(model=model, optimizer=Moments(live, optimizer), scaler=scaler, **parts)
    if run.step == 0:
        initialize(live, data["train"], args)
    metrics = {}  # of the latest evaluation
    if run.due(args.eval_every) and not run.evaluated:  # the run was stopped in this evaluation
        metrics = validate(model, data, run)

    steps = range(run.step + 1, args.steps + 1)
    make_batches = patch_batches if args.patch else training_batches
    batches = make_batches(data["train"], steps, args)
    revived = torch.zeros(live.quantizer.size, dtype=torch.bool, device=device)
    for step in steps:
        run.begin_step(step)  # SIGTERM and Ctrl-C now wait for the end of the step
        batch, _ = run.next_batch(batches)  # on a bad image, this saves the step before and ends the run
        common.seed_step(args.seed, step)  # after the loader, which seeds each sample
        inputs, targets = split_samples(batch)
        if args.noise:  # drawn for the global batch, so that the number of processes changes nothing
            noise = torch.randn(args.batch_size, *inputs.shape[1:], device=device)
            inputs = (inputs + args.noise * common.shard(noise)).clamp(0, 1)

        live.train()
        optimizer.zero_grad()
        step_latents = []
        step_codes = []
        for micro_inputs, micro_targets in micro_batches(args.accumulate, ddp_model, inputs, targets):
            with autocast:
                terms, latents, codes = ddp_model(micro_inputs, micro_targets)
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
        if stopping or validating or keeping or run.due(args.save_every):
            run.save("last.pt")
        if keeping:
            run.save(f"step_{step:07d}.pt")
        if stopping:
            common.exit_stopped(step)
        if validating:
            run.allow_stop()  # the step is saved, so a signal need not wait for the evaluation
            metrics = validate(model, data, run)

    if "test" in data:
        metrics = evaluate(unsharded(model, args), data["test"], args)
        run.log_row("test", metrics)
    if args.noise or args.targets:
        warn_if_worse(metrics or evaluate(unsharded(model, args), data["train"], args))
    run.finish("--reconstruct IMAGES --to FOLDER")  # saves last.pt as finished


def micro_batches(accumulate: int, ddp_model: Any, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Nearly equal parts of the tensors' rows. DDP exchanges gradients after the last part alone."""
    for part in range(accumulate):
        # False is what no_sync() sets, and suits a process that has nobody to exchange with.
        ddp_model.require_backward_grad_sync = part == accumulate - 1 and WORLD > 1
        yield [tensor.tensor_split(accumulate)[part] for tensor in tensors]


# ---- Weight averaging (--swa) ----


@torch.no_grad()
def average_weights(average: VQVAE, live: VQVAE, revived: Tensor, run: common.RunFolder) -> None:
    """Make it the plain mean of the weights since step --swa (arXiv:1803.05407).

    A revived code's old place means nothing, so the mean of each of the K codes goes back to its revival at most.
    """
    count = max(run.step - run.args.swa + 1, 1)
    ages = torch.as_tensor(run.state.get("ages", 0), device=revived.device)  # steps since each code was revived
    ages = torch.where(revived, 1, ages + 1)
    run.state["ages"] = ages  # saved with the checkpoint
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
    if isinstance(own, DTensor):
        whole = distribute_tensor(whole, own.device_mesh, own.placements, src_data_rank=None)  # every rank has it
    return torch.empty_like(own).copy_(whole)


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


# ---- Samples (--targets, --patch) ----


class Samples(Dataset):
    """A sample is (P, S, C, H, W): P is 1, or the number of patches; S is 2 for an input and its target, or else 1."""

    def __init__(self, images: "Images", clean: "Images", side: int = 0) -> None:
        self.images = images
        self.clean = clean
        self.side = side  # of patches, or 0
        self.random_patches = 0  # in place of the fixed ones
        self.sources = [images] if clean is images else [images, clean]
        if side:
            self.sources = [source.unscaled(FULL_SIZE) for source in self.sources]
        self.args = images.args  # these three tell the loader how to go about it
        self.small = self.sources[0].small
        self.batch_size = math.ceil(images.batch_size / (FIXED_PATCHES if side else 1))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        pictures = [source[index][0].numpy() for source in self.sources]
        if pictures[0].shape != pictures[-1].shape:
            raise UserError(f"{self.images.keys[index]} and its partner in --targets differ in size: make them alike")
        return self.patches(index, pictures) if self.side else np.array([pictures]), 0

    def patches(self, index: int, pictures: list[np.ndarray]) -> np.ndarray:
        """Squares at the image's own resolution. An image that is too small is mirrored."""
        side = self.side
        down, across = np.maximum(np.subtract(side, pictures[0].shape[1:]), 0)
        if down or across:
            pictures = [np.pad(picture, [(0, 0), (0, down), (0, across)], "symmetric") for picture in pictures]
        places = np.subtract(pictures[0].shape[1:], side - 1)  # for a patch's corner
        random: Any = np.random if self.random_patches else np.random.RandomState(common.hash32("patches", index))
        patches = []
        for top, left in random.randint(places, size=(self.random_patches or FIXED_PATCHES, 2)):
            patches.append([picture[:, top : top + side, left : left + side] for picture in pictures])
        return np.array(patches)


def split_samples(batch: Tensor) -> tuple[Tensor, Tensor]:
    """The (B * P, C, H, W) inputs and targets of a batch of Samples."""
    sources = batch.flatten(0, 1)
    return sources[:, 0], sources[:, -1]


def pair_up(data: "Splits", args: Namespace) -> dict[str, Samples]:
    """An input's target is the image of --targets with its name, perhaps less the extension, or its row; or itself."""
    if not args.targets:
        return {split: Samples(images, images, args.patch) for split, images in data.items()}
    found = find_splits(args.targets, args)
    clean = {}
    for split, images in data.items():
        comes_from_train = "train" in data and images.source is data["train"].source  # as a held-out val does
        pool = found.get("train" if comes_from_train or split == "all" else split, images.subset(np.arange(0)))
        partners: dict[str, Any] = {}
        for key in pool.keys:
            stem, _ = os.path.splitext(str(key))
            partners[stem] = None if stem in partners else key  # of a.png and a.bmp, neither is the partner of a.jpg
        partners |= {str(key): key for key in pool.keys}
        keys = [partners.get(name, partners.get(os.path.splitext(name)[0])) for name in images.names]
        if None in keys:
            lonely = f"{images.keys[keys.index(None)]} ({split})"
            raise UserError(f"{lonely} has no partner of that name in --targets {args.targets}, or two: give it one")
        clean[split] = replace(pool, keys=np.array(keys, pool.keys.dtype), labels=images.labels)
        check_depth(clean[split])
    prepare(clean, args)
    return {split: Samples(data[split], clean[split], args.patch) for split in data}


def patch_batches(samples: Samples, steps: range, args: Namespace) -> Iterator[tuple]:
    """Like training_batches. Decoding is slow, so a row of the batch stays with one image for many steps."""
    count = args.patches_per_image
    samples = copy.copy(samples)
    samples.random_patches = count

    def new_images(step: int) -> dict[int, list]:
        """A job for each of this rank's rows that takes a new image. They do so in turn, to spread the decoding."""
        jobs = {}
        for own_row, row in enumerate(range(RANK, args.batch_size, WORLD)):
            turn, age = divmod(step - 1 + row * count // args.batch_size, count)
            if age == 0 or step == steps.start:
                indices = common.batch_indices(len(samples), args.batch_size, args.seed, turn + 1)
                jobs[row] = [(int(indices[own_row]), (args.seed, "patches", turn, row))]
        return jobs

    loaded = load(samples, (job for step in steps for job in new_images(step).values()))
    rows = {}
    for step in steps:
        for row in new_images(step):
            rows[row], _ = next(loaded)
        yield torch.cat([patches[:, step % count, None] for patches in rows.values()]), None


def are_photographs(images: Any) -> bool:
    """Whether they are files or arrays that are too large to keep their own size."""
    sample = images.pictures(images.spaced(20), 129) if isinstance(images, Images) else []
    return any(max(picture.size) > 128 for picture in sample)


def patches_per_image(images: "Images", side: int) -> int:
    """Enough for a sixteenth of an average image's pixels: a CPU takes longer to train on those than to decode it."""
    whole = replace(images, least_side=FULL_SIZE, memo=None)
    areas = [whole[index][0][0].numel() for index in images.spaced(8).tolist()]
    return max(8, sum(areas) // (16 * side**2 * len(areas)))


# ---- Use ----
# Pictures are worked on in strips. Each has all that its convolutions can see, so the result is that of the whole.


def in_strips(function: Callable, network: nn.Module, inputs: Tensor, rows_in: int, rows_out: int) -> Tensor:
    """function(inputs), which runs `network`. A row of codes stands for so many rows of its input and its output."""
    margin = sum(layer.kernel_size[0] // 2 for layer in network.modules() if isinstance(layer, nn.Conv2d))
    parts = []
    for top in range(0, math.ceil(inputs.shape[-2] / rows_in), STRIP):
        above = min(top, margin)
        strip = function(inputs[..., rows_in * (top - above) : rows_in * (top + STRIP + margin), :])
        parts.append(strip[..., rows_out * above : rows_out * (above + STRIP), :])
    return torch.cat(parts, -2)


def encode_in_strips(model: VQVAE, images: Tensor) -> Tensor:
    """The (B, h, w) codes of images."""
    return in_strips(lambda strip: model.encode(strip)[1].int(), model.encoder, images, model.stride, 1)


def decode_in_strips(model: VQVAE, codes: Tensor, height: int, width: int) -> list[Tensor]:
    """The (C, H, W) uint8 pictures of such codes."""

    def decode(strip: Tensor) -> Tensor:
        vectors = model.quantizer.lookup(strip.to(model.log_scale.device))
        return model.decode(vectors, (height, width)).clamp(0, 1).mul(255).round().byte().cpu()

    pictures = in_strips(decode, model.decoder, codes, 1, model.stride)
    return [picture[:, :height].clone() for picture in pictures]  # a view would take its batch to the other ranks


def origin_of(model: VQVAE) -> int:
    """A checksum of the weights that give codes their meaning. Training with --freeze keeps it."""
    tensors = [*model.encoder.state_dict().values(), *model.quantizer.state_dict().values()]
    return zlib.crc32(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors))


def write_codes(model: VQVAE, images: "Images", args: Namespace) -> None:
    def encode(inputs: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return encode_in_strips(model, inputs), torch.tensor([inputs.shape[2:]] * len(inputs))

    grids, sizes = zip(*map_batches(encode, images), strict=True)
    is_uniform = len(torch.cat(sizes).unique(dim=0)) == 1
    arrays: dict[str, Any] = {"codes": np.concatenate(grids, axis=0 if is_uniform else None)}  # or else flat
    if images.least_side:
        arrays["sizes"] = np.concatenate(sizes)
    folders = images.labels.tolist()
    splits = {folder: split for split, folder in named_splits(set(folders)).items()}
    if len(splits) > 1:  # so that MAC does not train on test
        arrays["splits"] = [splits.get(folder, "") for folder in folders]
    arrays.update(files=images.names, codebook_size=model.quantizer.size, origin=origin_of(model))
    write_arrays(args.to or "codes.npz", args.use, **arrays)


def read_codes(file: Path, model: VQVAE, args: Namespace) -> tuple[list[tuple], list[str]]:
    """The (h, w) codes and the size of each picture, and their names."""
    arrays = read_arrays(file)
    if arrays.get("origin", 0) not in (0, origin_of(model)):
        raise UserError(f"{file} holds the codes of another codebook: give the --checkpoint that encoded them")
    codes = np.atleast_1d(arrays.get("codes", []))
    sizes = arrays.get("sizes", np.tile(image_shape(args)[1:], (len(codes), 1)))
    if codes.dtype.kind not in "iu" or not codes.size or not np.isin(codes, range(model.quantizer.size)).all():
        raise UserError(f"{file} must hold `codes`, which are integers below {model.quantizer.size}")
    if sizes.dtype.kind not in "iu" or sizes.shape[1:] != (2,) or sizes.min(initial=1) < 1:
        raise UserError(f"`sizes` in {file} must hold the height and the width of each picture: mend or remove it")
    shapes = np.ceil(sizes / model.stride).astype(int)
    if codes.size != shapes.prod(1).sum() or (codes.ndim > 1 and {codes.shape[1:]} != set(map(tuple, shapes))):
        remedy = "give the --image-size of the pictures that were encoded"
        raise UserError(f"{file} must hold a code for each {model.stride} x {model.stride} pixels: {remedy}")
    names = arrays.get("files", np.arange(len(sizes))).ravel().astype(str).tolist()
    if len(names) != len(sizes) or any(re.search(r"^/|(^|/)\.\./", name) for name in names):
        raise UserError(f"`files` in {file} must hold one relative name for each grid of codes: mend or remove it")
    flat = torch.tensor(codes.ravel().astype(int)).split(shapes.prod(1).tolist())
    grids = map(torch.reshape, flat, shapes.tolist())
    return list(zip(grids, sizes.tolist(), strict=True)), names


@torch.no_grad()
def use(model: VQVAE, trained_size: Any, args: Namespace) -> None:
    if args.decode:
        encoded, names = read_codes(Path(args.decode), model, args)
        own = (decode_in_strips(model, codes[None], *size) for codes, size in encoded[RANK::WORLD])
        batches = common.in_turn(own, len(names), f"{len(names):,} images")
    else:
        native = args.native
        if native is None:
            native = args.image_size == trained_size and (args.patch or args.reconstruct)
        images = open_inputs(Path(args.encode or args.reconstruct), args, FULL_SIZE if native else 0)
        if args.encode:
            return write_codes(model, images, args)

        def reconstruct(inputs: Tensor, _: Tensor) -> list[Tensor]:
            return decode_in_strips(model, encode_in_strips(model, inputs), *inputs.shape[2:])

        names = images.names
        batches = map_batches(reconstruct, images)
    write_pictures(args.to or "reconstructions", names, itertools.chain.from_iterable(batches), args.use)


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


# ---- Entry points ----


def load_model(checkpoint: str | Path, device: str | torch.device = "cpu") -> VQVAE:
    """The trained model, in eval mode, for use from Python. It needs no process group, and takes pixels from 0 to 1."""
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
            data = open_data(open_datasets(args), args)
            split = scored_split(data)
            metrics = evaluate(model, pair_up(data, args)[split], args)
            common.print_row(step=checkpoint["step"], split=split, **metrics)
        else:
            use(model, checkpoint["args"]["image_size"], args)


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
