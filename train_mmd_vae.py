"""InfoVAE: an autoencoder whose latents are held to a Gaussian prior image by image (KL), all together (MMD), or both.

    loss = reconstruction + (1 - alpha) * KL + (alpha + lambda - 1) * MMD

Zhao, Song and Ermon, arXiv:1706.02262. (alpha, lambda) = (0, 1) is a VAE, (1 - b, b) a beta-VAE, (1, 300) an MMD-VAE
and (1, 0) a plain autoencoder. The default, (0, 300), has both terms. --data takes a named set, a folder of images,
or a .npz or .npy file.

    python train_mmd_vae.py
    torchrun --nproc_per_node=8 train_mmd_vae.py --data photos --latent 64 --width 64 --batch-size 256 --steps 100000
    python train_mmd_vae.py --checkpoint runs/train_mmd_vae/last.pt --sample 1000 --to samples

Shapes: B images, C channels, H x W pixels, latents of width D, K draws. Pixels are 0 to 1; losses are nats an image.
The method ends with `train`. After it come the optimiser's helpers, the uses and the data.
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

LOG_SCALES = (-7.0, 2.0)  # of the likelihoods; without a floor, a constant image would be worth infinitely many nats
SUBSET = 1024  # images from which evaluation estimates MMD and mutual information, which cost a term for each pair
STEPS = 4000  # the default length, but at least one epoch and at most EPOCHS
EPOCHS = 150
PHOTO_SIZE = 64  # the default --image-size where images are large or of mixed sizes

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
    add("--batch-size", type=size, default=64, help="samples per update over all processes")
    add("--optimizer", choices=["adamw", "muon"], default="adamw", help="muon takes fewer steps, but slower ones")
    add("--lr", type=amount, default=6e-3, help="peak learning rate")
    add("--schedule", choices=["trapezoid", "cosine", "constant"], default="trapezoid", help="of the learning rate")
    add("--warmup", type=natural, metavar="STEPS", help="over which the rate rises (default: a twentieth of the run)")
    add("--weight-decay", type=amount, default=0.01, help="of matrices")
    add("--clip", type=amount, default=0.0, help="largest gradient norm; 0 for no clipping")
    add("--seed", type=natural, default=0, help="of the weights, the order of the data and every random draw")
    add("--init", metavar="FILE", help="start a new run from these weights")
    add("--alpha", type=number(float, -1e6, 1), default=0.0, help="KL has the weight 1 - alpha")
    add("--lambda", "--lam", dest="lam", type=amount, default=300.0, help="MMD has the weight alpha + lambda - 1")
    add("--latent", type=size, default=16, help="dimensions of the latent")
    add("--kernel", choices=["imq", "rbf", "wide-rbf"], default="imq", help="of MMD; imq: inverse multiquadratics")
    add("--biased-mmd", action="store_true", help="count each latent's kernel with itself too")
    add("--likelihood", choices=["gaussian", "bernoulli", "logistic", "mse"], default="gaussian", help="of a pixel")
    add("--decoder", choices=["conv", "pixelcnn"], default="conv", help="pixelcnn also sees the earlier pixels")
    add("--width", type=size, default=16, help="channels of the first stage")
    add("--depth", type=few, default=0, help="residual blocks at the lowest resolution, each way")
    add("--posterior-samples", type=size, default=1, help="draws that a training image is reconstructed from")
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
    add("--log-every", type=natural, default=100, help="steps between train rows; 0: only at the end")
    add("--eval-every", type=natural, help="in steps; 0: only at the end (default: 1000, or fewer to suit --patience)")
    add("--save-every", type=natural, default=1000, help="steps between saves, besides those at evaluations and stops")
    add("--keep-every", type=natural, default=0, help="steps between numbered checkpoints; 0: none")
    add("--checkpoint", metavar="FILE", help="take model and settings from here, to use it or to go on training")
    add("--importance-samples", type=count, default=10, help="draws an image for log_likelihood; papers use 1000")

    uses = parser.add_argument_group("using a trained model")
    add = uses.add_mutually_exclusive_group().add_argument
    add("--eval", action="store_true", help="print the metrics on test, or else on val")
    add("--sample", type=count, metavar="N", help="write N images, drawn by --seed from the prior")
    add("--embed", metavar="PATH", help="write the posterior means of an image, a folder or an array file to a .npz")
    add("--reconstruct", metavar="PATH", help="decode those means")
    uses.add_argument("--fitted", action="store_true", help="--sample from a Gaussian fitted to the training latents")
    uses.add_argument(
        "--to", metavar="PATH", help="where to write (default: samples, embeddings.npz or reconstructions)"
    )
    # Each use, and the other flags that it reads. Any further one is refused.
    reads = {
        "eval": f"{DATA_FLAGS} kernel biased_mmd importance_samples",
        "sample": "seed fitted to",
        "embed": f"{IMAGE_FLAGS} to",
        "reconstruct": f"{IMAGE_FLAGS} seed to",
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
    """The data. Chooses the settings that depend on it: `args` does not change after this."""
    if args.batch_size < max(2, WORLD):
        raise UserError(f"--batch-size must be at least {max(2, WORLD)}: an image a process, and two for MMD")
    if args.alpha + args.lam < 1 - 1e-9:
        raise UserError(f"these weights would reward a large MMD: give --lambda {1 - args.alpha:g} or more")
    data = open_data(open_datasets(args), args)  # sets args.channels and args.image_size
    args.steps = run_length(args, len(data["train"]))
    common.fill_in(args, eval_every=min(1000, math.ceil(args.steps / 20)) if args.patience else 1000)
    if args.patience and "val" not in data:
        raise UserError("--patience needs a val split: raise --val-fraction")
    return data


# ---- Model ----


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(width, width, 3, padding=1)
        self.mix = nn.Conv2d(width, width, 1, bias=False)
        nn.init.zeros_(self.mix.weight)  # starting as the identity keeps deep stacks stable without normalisation

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mix(F.silu(self.spatial(x)))


class MaskedConv(nn.Conv2d):
    """Sees the pixels that come earlier in reading order, and its own if `centre`."""

    mask: Tensor

    def __init__(self, inputs: int, outputs: int, side: int, centre: bool) -> None:
        super().__init__(inputs, outputs, side, padding=side // 2)
        order = torch.arange(side**2).view(side, side)
        middle = side**2 // 2
        mask = order <= middle if centre else order < middle
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight * self.mask, self.bias, padding=self.padding)


class PixelCNN(nn.Module):
    """Predicts each pixel from the latent's features and from earlier pixels up to `reach` away.

    To try another autoregressive decoder, replace this class. VAE makes it, and uses only `forward` and `reach`.
    """

    reach = 4

    def __init__(self, channels: int, width: int, outputs: int) -> None:
        super().__init__()
        self.first = MaskedConv(channels, width, 5, centre=False)
        self.rest = nn.Sequential(
            nn.SiLU(),
            MaskedConv(width, width, 3, centre=True),
            nn.SiLU(),
            MaskedConv(width, width, 3, centre=True),
            nn.SiLU(),
            nn.Conv2d(width, outputs, 1),
        )

    def forward(self, features: Tensor, images: Tensor) -> Tensor:
        return self.rest(self.first(4 * images - 2) + features)


class VAE(nn.Module):
    """Halves the image until its side is at most 8, passes it through a dense layer each way, and doubles it again.

    To try other networks, edit this class alone: only `encode` calls the encoder, and only `features` the decoder.
    The script also uses `predict`, `forward`, `generate`, `likelihood`, whether there is a `pixelcnn`, and the device
    of `log_scale`.
    """

    def __init__(self, shape: tuple[int, ...], width: int, depth: int, latent: int, likelihood: str, pixelcnn: bool):
        super().__init__()
        channels = shape[0]
        self.size = shape[1:]
        self.likelihood = likelihood
        stages = max(1, math.ceil(math.log2(max(self.size) / 8)))
        widths = [width * 2**stage for stage in range(stages)]
        h, w = (math.ceil(side / 2**stages) for side in self.size)
        self.grid = (widths[-1], h, w)  # the shape at the lowest resolution
        flat = math.prod(self.grid)
        hidden = 16 * width
        outputs = 2 * channels if likelihood == "logistic" else channels  # a logistic has a scale for each pixel

        self.encoder = nn.Sequential()  # (B, C, H, W) -> (B, 2D)
        for fine, coarse in itertools.pairwise([channels, *widths]):
            self.encoder.extend([nn.Conv2d(fine, coarse, 3, stride=2, padding=1), nn.SiLU()])
        self.encoder.extend(Residual(widths[-1]) for _ in range(depth))
        self.encoder.extend([nn.Flatten(), nn.Linear(flat, hidden), nn.SiLU(), nn.Linear(hidden, 2 * latent)])

        self.dense = nn.Sequential(nn.Linear(latent, hidden), nn.SiLU(), nn.Linear(hidden, flat))
        self.decoder = nn.Sequential(*[Residual(widths[-1]) for _ in range(depth)])
        feature_width = width if pixelcnn else outputs
        for coarse, fine in itertools.pairwise([*reversed(widths), feature_width]):
            self.decoder.extend([nn.SiLU(), nn.Conv2d(coarse, 4 * fine, 3, padding=1), nn.PixelShuffle(2)])
        self.pixelcnn = PixelCNN(channels, width, outputs) if pixelcnn else None
        learns_scale = likelihood not in ("bernoulli", "mse")
        self.log_scale = nn.Parameter(torch.full([channels], -2.0), requires_grad=learns_scale)

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, D) means and log-variances of q(z|x)."""
        mean, log_var = self.encoder(4 * images - 2).float().chunk(2, 1)  # pixels become -2 to 2, a spread of about 1
        return mean, log_var.clamp(-20, 10)

    def features(self, latents: Tensor) -> Tensor:
        """What `predict` needs of (B, D) latents, as (B, feature_width, H, W)."""
        channels, h, w = self.grid
        height, width = self.size
        grid = self.dense(latents).view(-1, h, w, channels).permute(0, 3, 1, 2)  # channels last in memory
        return self.decoder(grid)[..., :height, :width]  # doubling overshoots a side that was odd

    def predict(self, features: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """The location (for bernoulli, the logit) and the log-scale of p(x|z). Only a PixelCNN looks at the images."""
        if self.pixelcnn:
            features = self.pixelcnn(features, images)
        location = features.float()
        log_scale = self.log_scale[:, None, None]
        if self.likelihood == "mse":  # a Gaussian whose scale would be 1 for pixels from -1 to 1
            log_scale = torch.full_like(log_scale, math.log(0.5))
        if self.likelihood == "logistic":
            location, pixel_log_scale = location.chunk(2, 1)
            log_scale = log_scale + pixel_log_scale
        if self.likelihood != "bernoulli":
            location = location / 4 + 0.5
        return location, log_scale.clamp(*LOG_SCALES)

    def forward(self, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """With (K, B, D) noise: the (K, B) reconstruction losses, the (B,) KL, the latents, and their mean."""
        mean, log_var = self.encode(images)
        latents = mean + (log_var / 2).exp() * noise  # (K, B, D)
        targets = images.repeat(len(noise), 1, 1, 1)  # (K * B, C, H, W)
        location, log_scale = self.predict(self.features(latents.flatten(0, 1)), targets)
        rec = pixel_nats(self.likelihood, location, log_scale, targets).sum((1, 2, 3))
        return rec.view(len(noise), -1), kl_from_prior(mean, log_var), latents, mean

    @torch.no_grad()
    def generate(self, latents: Tensor) -> Tensor:
        """The most typical image of each latent; or with a PixelCNN, a draw, pixel by pixel."""
        height, width = self.size
        features = self.features(latents)
        images = latents.new_zeros(len(latents), len(self.log_scale), height, width)
        if not self.pixelcnn:
            location, _ = self.predict(features, images)
            return typical_pixels(self.likelihood, location)
        reach = self.pixelcnn.reach
        for y in range(height):
            for x in range(width):
                top = max(y - reach, 0)
                left = max(x - reach, 0)
                window = np.s_[..., top : y + 1, left : x + reach + 1]  # all that this pixel depends on
                location, log_scale = self.predict(features[window], images[window])
                drawn = draw_pixels(self.likelihood, location, log_scale)
                images[..., y, x] = drawn[..., -1, x - left]
        return images


# ---- Loss ----


def pixel_nats(likelihood: str, location: Tensor, log_scale: Tensor, images: Tensor) -> Tensor:
    """-log p(x|z) of each value. A new likelihood also needs its place in the next two functions."""
    if likelihood == "bernoulli":
        return F.binary_cross_entropy_with_logits(location, images, reduction="none")
    errors = (images - location) / log_scale.exp()
    if likelihood in ("gaussian", "mse"):
        return errors.square() / 2 + log_scale + math.log(2 * math.pi) / 2
    # A logistic's mass in a bin 1/255 wide is a product of three factors. The end bins are open, and keep one each.
    half_bin = (-log_scale).exp() / 510  # in units of the scale, like the errors
    log_below = F.logsigmoid(errors + half_bin)  # the mass below the bin's upper edge
    log_above = F.logsigmoid(half_bin - errors)  # the mass above its lower edge
    log_between = torch.log(-torch.expm1(-2 * half_bin))
    has_lower = images >= 1 / 510
    has_upper = images <= 509 / 510
    return -(log_below * has_upper + log_above * has_lower + log_between * (has_lower & has_upper))


def typical_pixels(likelihood: str, location: Tensor) -> Tensor:
    return location.sigmoid() if likelihood == "bernoulli" else location.clamp(0, 1)


def draw_pixels(likelihood: str, location: Tensor, log_scale: Tensor) -> Tensor:
    if likelihood == "bernoulli":
        return location.sigmoid().bernoulli()
    noise = torch.rand_like(location).logit(1e-7) if likelihood == "logistic" else torch.randn_like(location)
    pixels = (location + log_scale.exp() * noise).clamp(0, 1)
    return (255 * pixels).round() / 255


def kl_from_prior(mean: Tensor, log_var: Tensor) -> Tensor:
    """(B,) KL divergences of diagonal Gaussians from the standard normal."""
    return (mean.square() + log_var.exp() - 1 - log_var).sum(1) / 2


def kernel_matrix(a: Tensor, b: Tensor, kernel: str) -> Tensor:
    """Distances count in units of 2D, the mean square between two draws of the prior, so any latent size suits."""
    squares = a.square().sum(1)[:, None] + b.square().sum(1) - 2 * a @ b.T  # |a - b|^2 of every pair of rows
    squares = squares.clamp(min=0) / (2 * a.shape[1])
    if kernel == "rbf":
        return (-squares).exp()
    if kernel == "wide-rbf":  # exp(-mean((a - b)^2) / D), as widely copied; it flattens as D grows
        return (-2 * squares / a.shape[1]).exp()
    widths = torch.tensor([0.1, 0.2, 0.5, 1, 2, 5, 10], dtype=a.dtype).view(-1, 1, 1)
    widths = widths.to(a.device, non_blocking=True)
    return (widths / (widths + squares)).sum(0)


def off_diagonal_mean(matrix: Tensor) -> Tensor:
    pairs = matrix.numel() - len(matrix)
    return (matrix.sum() - matrix.diagonal().sum()) / max(pairs, 1)


def squared_mmd(a: Tensor, b: Tensor, kernel: str, biased: bool = False) -> Tensor:
    """From two sets of rows. The unbiased estimate leaves out each row's kernel with itself, and can be negative."""
    average = torch.mean if biased else off_diagonal_mean
    within_a = average(kernel_matrix(a, a, kernel))
    within_b = average(kernel_matrix(b, b, kernel))
    across = kernel_matrix(a, b, kernel).mean()
    return within_a + within_b - 2 * across


def global_mmd(latents: Tensor, prior: Tensor, kernel: str, biased: bool = False) -> Tensor:
    """MMD couples all pairs of the global batch. Every rank computes all of it, with a gradient for its own rows."""
    whole = common.gather(latents, len(prior)).clone()
    whole[RANK::WORLD] = latents  # no gradient flows through the gather
    return squared_mmd(whole, prior, kernel, biased)


def objective(rec: Any, kl: Any, mmd: Any, args: Namespace) -> Any:
    return rec + (1 - args.alpha) * kl + (args.alpha + args.lam - 1) * mmd


def is_variational(args: Namespace) -> bool:
    """False for the plain autoencoder, whose latent is the mean, and which has no KL, ELBO or likelihood."""
    return (args.alpha, args.lam) != (1, 0)


# ---- Evaluation ----


def ms_ssim(a: Tensor, b: Tensor) -> Tensor:
    """(B,) multi-scale structural similarities, over as many of the five scales as hold a window of 11 pixels."""
    side = min(a.shape[2:])
    scales = 1 + sum(side > 10 * shrink for shrink in (2, 4, 8, 16))
    weights = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)[:scales]
    taps = min(side, 11)
    offsets = torch.arange(taps).to(a) - (taps - 1) / 2
    gaussian = torch.softmax(-(offsets**2) / (2 * 1.5**2), 0)
    groups = 5 * a.shape[1]  # five moments of each channel
    window = gaussian.repeat(groups, 1, 1, 1)
    score: Any = 1
    for scale, weight in enumerate(weights, 1):
        moments = torch.cat([a, b, a * a, b * b, a * b], 1)
        moments = F.conv2d(moments, window, groups=groups)  # local means: along the rows, then down the columns
        moments = F.conv2d(moments, window.mT, groups=groups)
        mean_a, mean_b, aa, bb, ab = moments.chunk(5, 1)
        product = 2 * mean_a * mean_b
        squares = mean_a**2 + mean_b**2
        similarity = (2 * ab - product + 0.03**2) / (aa + bb - squares + 0.03**2)  # of contrast and structure
        if scale == scales:  # luminance counts at the coarsest scale alone
            similarity *= (product + 0.01**2) / (squares + 0.01**2)
        score *= similarity.mean((2, 3)).clamp(min=0) ** (weight / sum(weights))  # (B, C)
        padding = (a.shape[2] % 2, a.shape[3] % 2)
        a = F.avg_pool2d(a, 2, padding=padding)
        b = F.avg_pool2d(b, 2, padding=padding)
    return score.mean(1)


def fixed_draws(indices: Tensor, latent: int, device: torch.device) -> Iterator[Tensor]:
    """Endless (B, D) noise that depends on each image's index alone, and so not on batches or processes."""
    generators = [common.generator("draws", index) for index in indices.tolist()]
    while True:
        draws = [torch.randn(16, latent, generator=each) for each in generators]
        yield from torch.stack(draws, 1).to(device)  # (16, B, D)


def importance_weighted(model: VAE, images: Tensor, draws: Iterable[Tensor]) -> Tensor:
    """(B,) estimates of log p(x), which rise to it with more draws (arXiv:1509.00519). One draw is in memory."""
    mean, log_var = model.encode(images)
    log_total = images.new_full([len(images)], -math.inf)
    count = 0
    for noise in draws:
        latents = mean + (log_var / 2).exp() * noise
        location, log_scale = model.predict(model.features(latents), images)
        rec = pixel_nats(model.likelihood, location, log_scale, images).sum((1, 2, 3))
        log_ratio = (latents.square() - noise.square() - log_var).sum(1) / 2  # log q(z|x) - log p(z)
        log_total = log_total.logaddexp(-rec - log_ratio)
        count += 1
    return log_total - math.log(count)


@torch.no_grad()
def posteriors(model: VAE, images: "Images", most: int, args: Namespace) -> tuple[Tensor, Tensor]:
    """The means and variances of up to `most` evenly spaced images, in float64 on the CPU, alike on all ranks."""
    encoded = collect(lambda inputs, _: model.encode(inputs), images, images.spaced(most))
    mean, log_var = torch.stack(encoded).double()
    variance = log_var.exp() if is_variational(args) else torch.zeros_like(log_var)
    return mean, variance


def fit_gaussian(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The centre of the aggregate posterior, and a triangular root of its covariance."""
    covariance = mean.T.cov(correction=0) + torch.diag(variance.mean(0) + 1e-9)
    return mean.mean(0), torch.linalg.cholesky(covariance)


def mutual_information(mean: Tensor, variance: Tensor, latents: Tensor) -> dict[str, float]:
    """E log q(z|x) / q(z), with q(z) as the mixture of the B posteriors (at most log B) or a Gaussian (a bound)."""
    log_var = variance.log()
    # (z - mean)^2 / variance is multiplied out, so that no (B, B, D) tensor is needed.
    squares = latents.square() @ (1 / variance).T - 2 * latents @ (mean / variance).T
    constants = (mean.square() / variance + log_var).sum(1)
    log_q = -(squares + constants) / 2  # (B, B): of latent i under posterior j
    estimate = log_q.log_softmax(1).diagonal().mean() + math.log(len(mean))
    _, root = fit_gaussian(mean, variance)
    bound = root.diagonal().log().sum() - log_var.sum(1).mean() / 2  # its entropy, less that of a posterior
    return {"mutual_information": estimate.item(), "mutual_information_bound": bound.item()}


def add_fidelity(means: common.Means, model: VAE, inputs: Tensor, latents: Tensor, thorough: bool) -> None:
    """How close the images of these latents come to the inputs."""
    outputs = model.generate(latents)
    means.add(len(inputs), mse=F.mse_loss(outputs, inputs))
    if thorough:
        means.add(len(inputs), ms_ssim=ms_ssim(outputs, inputs).mean())


@torch.no_grad()
def evaluate(model: VAE, images: "Images", args: Namespace, thorough: bool = False) -> dict[str, float]:
    """`thorough` adds the costly log-likelihood and MS-SSIM."""
    model.eval()
    device = model.log_scale.device
    variational = is_variational(args)
    means = common.Means()
    moments = torch.zeros(2, args.latent, dtype=torch.float64, device=device)  # first and second, of posterior means
    for indices, inputs, _ in one_pass(images):
        draws = fixed_draws(indices, args.latent, device)
        noise = next(draws) if variational else inputs.new_zeros(len(inputs), args.latent)
        rec, kl, _, mean = model(inputs, noise[None])
        moments += torch.stack([mean, mean.square()]).sum(1) / len(images)
        means.add(len(inputs), rec=rec.mean())
        if variational:
            means.add(len(inputs), kl=kl.mean())
        if not model.pixelcnn:
            add_fidelity(means, model, inputs, mean, thorough)
        if thorough and variational:
            estimates = importance_weighted(model, inputs, itertools.islice(draws, args.importance_samples))
            means.add(len(inputs), log_likelihood=estimates.mean())
    if model.pixelcnn and RANK == 0:  # shown the true pixels, it would copy them; drawing them all is slow, so take 64
        inputs = take(images, images.spaced(64))
        common.seed_step(0, 0)
        mean, _ = model.encode(inputs)
        add_fidelity(means, model, inputs, mean, thorough)
    dist.all_reduce(moments)  # a unit may vary over the whole set, yet not within one rank's images
    row = means.result()

    mean, variance = posteriors(model, images, SUBSET, args)
    noise, prior = torch.randn(2, SUBSET, args.latent, generator=torch.Generator().manual_seed(0)).double()
    latents = mean + variance.sqrt() * noise[: len(mean)]
    row["mmd"] = squared_mmd(latents, prior, args.kernel, args.biased_mmd).item()
    row["psnr"] = -10 * math.log10(max(row["mse"], 1e-10))
    unit_variance = moments[1] - moments[0] ** 2
    row["active_units"] = int((unit_variance > 0.01).sum())
    if variational:
        row["elbo"] = -row["rec"] - row["kl"]
        row |= mutual_information(mean, variance, latents)
        if args.likelihood == "logistic":
            nats = -row.get("log_likelihood", row["elbo"])
            row["bpd"] = nats / (math.prod(image_shape(args)) * math.log(2))
    loss = objective(row["rec"], row.get("kl", 0), row["mmd"], args)
    return {"loss": loss, **row}


@torch.no_grad()
def draw_pictures(model: VAE, images: "Images", fitted: tuple[Tensor, Tensor], run: common.RunFolder) -> None:
    inputs = take(images, torch.linspace(0, len(images) - 1, 10).long())
    common.seed_step(run.args.seed, 0)
    mean, _ = model.encode(inputs)
    noise = torch.randn(50, run.args.latent, dtype=torch.float64)
    centre, root = fitted
    starts, ends = mean[:, None].chunk(2)  # each (5, 1, D)
    paths = starts.lerp(ends, torch.linspace(0, 1, 10).to(mean)[:, None])  # (5, 10, D)
    pairs = torch.cat([inputs, model.generate(mean)])
    run.picture("reconstructions", torchvision.utils.make_grid(pairs, nrow=10))
    grids = {"samples": noise, "samples_fitted": centre + noise @ root.T, "interpolations": paths.flatten(0, 1)}
    for name, latents in grids.items():
        outputs = model.generate(latents.to(mean))
        run.picture(name, torchvision.utils.make_grid(outputs, nrow=10))


def validate(model: VAE, data: "Splits", run: common.RunFolder) -> None:
    """Fit a Gaussian to the training latents, draw pictures, log a val row, and keep the best weights."""
    model.eval()
    mean, variance = posteriors(model, data["train"], 4 * SUBSET, run.args)
    fitted = fit_gaussian(mean, variance)
    run.state["fitted"] = (run.step, *fitted)  # saved with the checkpoint, for --fitted
    draw_pictures(model, data.get("val", data["train"]), fitted, run)
    if "val" in data:
        is_best = run.log_val(evaluate(model, data["val"], run.args))
        if is_best:
            run.save("best.pt")


# ---- Training ----


def build_model(args: Namespace, device: torch.device) -> VAE:
    common.seed_step(args.seed, 0)
    model = VAE(image_shape(args), args.width, args.depth, args.latent, args.likelihood, args.decoder == "pixelcnn")
    return model.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def build_vae_optimizer(live: VAE, args: Namespace) -> torch.optim.Optimizer:
    groups = decay_groups(live.parameters(), args.weight_decay)
    if args.optimizer == "muon":
        return Muon(groups, args.lr)
    return torch.optim.AdamW(groups, args.lr, betas=(0.9, 0.95), fused=True)


def distribute(live: VAE, args: Namespace) -> Any:
    """The module that a training step calls: `live` under DDP."""
    device = live.log_scale.device
    wrapped = DistributedDataParallel(live, gradient_as_bucket_view=True)
    # DDP regroups gradients after its first backward pass. Get that over with, or a resume would round differently.
    blank = torch.zeros(1, *image_shape(args), device=device)
    outputs = wrapped(blank, blank.new_zeros(1, 1, args.latent))
    torch.stack([output.sum() for output in outputs]).sum().backward()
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
    variational = is_variational(args)
    uses_mmd = not math.isclose(args.alpha + args.lam, 1)  # otherwise its weight is zero, and only `evaluate` has it
    live = build_model(args, device)  # the weights that are trained
    model = copy.deepcopy(live) if args.ema else live  # the result: what is evaluated, and saved as `model`
    ddp_model = distribute(live, args)
    optimizer = build_vae_optimizer(live, args)
    # The loss is a sum over pixels. At the usual scale, the steps of the warm-up would overflow and be skipped.
    scaler = torch.GradScaler(device.type, init_scale=4, enabled=args.precision == "fp16")
    autocast = common.autocast(live, args.precision, device)

    run = common.RunFolder(args, fingerprint(data), best="-loss")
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
        if out_of_patience(run):  # here, so that the evaluation before the loop counts too
            break
        run.begin_step(step)  # SIGTERM and Ctrl-C now wait for the end of the step
        inputs, _ = run.next_batch(batches)  # on a bad image, this saves the step before and ends the run
        common.seed_step(args.seed, step)  # after the loader, which seeds each sample
        # Drawn for the global batch, so that the number of processes changes nothing.
        draws = torch.randn(args.batch_size, 1 + args.posterior_samples, args.latent, device=device)
        prior = draws[:, 0]  # what MMD compares the latents with
        noise = common.shard(draws[:, 1:]).transpose(0, 1)  # (K, B, D)
        if not variational:  # a plain autoencoder's latent is the mean
            noise = torch.zeros_like(noise)

        live.train()
        optimizer.zero_grad()
        with autocast:
            rec, kl, latents, _ = ddp_model(inputs, noise)
        rec = rec.mean()
        kl = kl.mean()
        # MMD takes one draw of each image, since further ones would bias it.
        mmd = global_mmd(latents[0], prior, args.kernel, args.biased_mmd) if uses_mmd else 0.0
        share = len(inputs) / args.batch_size  # this rank's part of the global means; MMD is global already
        loss = WORLD * objective(share * rec, share * kl, mmd, args)  # DDP averages over the ranks
        scaler.scale(loss).backward()

        scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(live.parameters(), args.clip or math.inf, foreach=True)
        lr = args.lr * schedule(step, args.steps, args.schedule, args.warmup)
        for group in optimizer.param_groups:
            group["lr"] = lr
        scaler.step(optimizer)
        scaler.update()
        if args.ema:  # a short memory at first, or the random start would linger in the average
            update_average(model, live, min(args.ema, step / (step + 9)))
        run.means.add(len(inputs), grad_norm=grad_norm, loss=objective(rec, kl, mmd, args), rec=rec)
        if uses_mmd:
            run.means.add(len(inputs), mmd=mmd)
        if variational:
            run.means.add(len(inputs), kl=kl)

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
        _, *fitted = best["run"]["fitted"]  # the Gaussian belongs to the weights
        run.state["fitted"] = (run.step, *fitted)
    if "test" in data:
        metrics = evaluate(model, data["test"], args, thorough=True)
        run.log_row("test", metrics)
    run.finish("--sample 64 --to FOLDER")  # saves last.pt as finished


# ---- Muon, weight decay, averaging and early stopping (--optimizer, --ema, --patience) ----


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


def out_of_patience(run: common.RunFolder) -> bool:
    """Whether --patience evaluations have passed since the best one. log_val gives all ranks the same count."""
    return 0 < run.args.patience <= run.state["stale"]


# ---- Use ----


def latents_to_sample(checkpoint: dict[str, Any], args: Namespace) -> Tensor:
    """Draws of the prior, or of the Gaussian that `validate` fitted to the training latents."""
    noise = torch.randn(args.sample, args.latent)
    if is_variational(args) and not args.fitted:  # a plain autoencoder has no prior
        return noise
    step, centre, root = checkpoint["run"].get("fitted", (None, None, None))
    if step != checkpoint["step"]:
        source = Path(args.checkpoint)
        raise UserError(f"no Gaussian was fitted to the weights of {source}: use best.pt, or finish the run")
    return centre + noise.double() @ root.T


@torch.no_grad()
def use(model: VAE, checkpoint: dict[str, Any], args: Namespace) -> None:
    if args.sample:
        folder = args.to or "samples"
        names = sample_names(folder, args.sample)
        latents = latents_to_sample(checkpoint, args)
    else:
        folder = args.to or "reconstructions"
        images = open_inputs(Path(args.embed or args.reconstruct), args)
        names = images.names
        latents, _ = collect(lambda inputs, _: model.encode(inputs), images)
    if args.embed:
        return write_arrays(args.to or "embeddings.npz", args.use, embeddings=latents.numpy(), files=names)

    def generate(start: int) -> Tensor:
        common.seed_step(args.seed, "use", start)  # a PixelCNN's draws must not depend on which rank makes them
        return model.generate(latents[start : start + 64].to(model.log_scale)).cpu()

    starts = range(0, len(latents), 64)
    batches = common.in_turn(map(generate, starts[RANK::WORLD]), len(starts), f"{len(names):,} pictures")
    write_pictures(folder, names, itertools.chain.from_iterable(batches), args.use)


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


# ---- Entry points ----


def load_model(checkpoint: str | Path, device: str | torch.device = "cpu") -> VAE:
    """The trained model, in eval mode. Its `encode` takes pixels from 0 to 1, and `generate` gives them."""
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
            metrics = evaluate(model, data[split], args, thorough=True)
            common.print_row(step=checkpoint["step"], split=split, **metrics)
        else:
            use(model, checkpoint, args)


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
