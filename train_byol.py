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
"""

import contextlib
import copy
import gzip
import math
import os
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

RECIPES = {"muon": (0.004, 0.1), "lars": (1.0, 1e-5)}  # default --lr and --weight-decay
STEPS = 1000  # the default length, unless EPOCHS are over sooner
EPOCHS = 200
PHOTO_SIZE = 64  # the default --image-size where images are large or of mixed sizes; 224 for torchvision's models
PREDICTOR_BOOST = 10  # of its learning rate under Muon: a predictor that keeps up lets the features spread
PROBE_LR = 0.01
BANK = 50_000  # kNN searches at most this many training images

# ---- Model ----


def head(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    first, last = nn.Linear(inputs, hidden, bias=False), nn.Linear(hidden, outputs, bias=False)
    return nn.Sequential(first, nn.BatchNorm1d(hidden), nn.ReLU(), last)


class BYOL(nn.Module):
    def __init__(self, encoder: nn.Module, features: int, hidden: int, projection: int, classes: int) -> None:
        super().__init__()
        self.encoder, self.projector = encoder, head(features, hidden, projection)
        self.predictor, self.features = head(projection, hidden, projection), features
        self.target = copy.deepcopy(nn.Sequential(self.encoder, self.projector)).requires_grad_(False)
        self.probe = nn.Sequential()
        if classes:
            self.probe = nn.Sequential(nn.BatchNorm1d(features, affine=False), nn.Linear(features, classes))

    def forward(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of two views, and the probe's logits for the first. Each view has its own batch statistics."""
        views = standardize(first), standardize(second)
        features = [self.encoder(view) for view in views]
        predictions = [self.predictor(self.projector(own)) for own in features]
        loss = byol_loss(predictions[0], self.target(views[1])) + byol_loss(predictions[1], self.target(views[0]))
        return loss, self.probe(features[0].detach()).float()  # detached, so that labels never reach the encoder

    @torch.no_grad()
    def update_target(self, tau: float) -> None:
        """Equation 1. Weights alone are averaged: the target normalises with its own batch statistics."""
        online = [*self.encoder.parameters(), *self.projector.parameters()]
        for target, weight in zip(self.target.parameters(), online, strict=True):
            target.lerp_(weight, 1 - tau)


# ---- Loss ----


def byol_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    """Equation 2: the squared distance between unit vectors, each row normalised on its own."""
    return (2 - 2 * F.cosine_similarity(predictions.float(), targets.float())).mean()


def target_momentum(step: int, steps: int, base: float) -> float:
    """tau, which rises from `base` to 1 along a cosine."""
    return 1 - (1 - base) * (1 + math.cos(math.pi * step / steps)) / 2


# ---- Views ----


def uniform(rows: int, count: int, device: torch.device) -> Tensor:
    """(rows, B) uniform numbers, drawn for all `count` images so that the number of processes changes nothing."""
    return common.shard(torch.rand(count, rows, device=device)).T


def random_crop(images: Tensor, count: int, least_area: float, shift: int, flip: bool) -> Tensor:
    """A resized crop, a shift by whole pixels and a flip, each drawn per image, in one resampling."""
    area, aspect = uniform(20, count, images.device).unflatten(0, (2, 10))  # ten tries, of which the first to fit wins
    area, aspect = least_area + (1 - least_area) * area, (4 / 3) ** (2 * aspect - 1)
    first = ((area <= aspect) & (area <= 1 / aspect)).byte().argmax(0, keepdim=True)
    area, aspect = area.gather(0, first)[0], aspect.clamp(area, 1 / area).gather(0, first)[0]
    width, height, zero = (area * aspect).sqrt(), (area / aspect).sqrt(), torch.zeros_like(area)
    x, y, shift_x, shift_y, mirror = uniform(5, count, images.device)
    x = (2 * x - 1) * (1 - width) + ((shift_x * (2 * shift + 1)).floor() - shift) * 2 / images.shape[3]
    y = (2 * y - 1) * (1 - height) + ((shift_y * (2 * shift + 1)).floor() - shift) * 2 / images.shape[2]
    affine = torch.stack([torch.where(mirror < 0.5 * flip, -width, width), zero, x, zero, height, y], 1).view(-1, 2, 3)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def grey(images: Tensor) -> Tensor:
    return images if images.shape[1] == 1 else 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


def rotate_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate colours about the grey axis. A third of a turn takes red to green, as in HSV."""
    angle, across = 2 * math.pi * turns, (images.roll(1, 1) - images.roll(-1, 1)) / math.sqrt(3)
    return images.mean(1, keepdim=True).lerp(images, angle.cos()) + angle.sin() * across


def jitter(images: Tensor, count: int) -> Tensor:
    """Brightness, contrast, saturation and hue for four images in five, in an order that is drawn for the batch."""
    draws = uniform(5, count, images.device)[..., None, None, None]
    brightness, contrast, saturation, hue = (2 * draws[1:] - 1) * (draws[0] < 0.8)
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
    reach, planes = min(images.shape[2:]) // 20, images.flatten(0, 1)[None]  # each channel of each image is a group
    offsets = torch.arange(-reach, reach + 1, device=images.device)
    kernels = (-((offsets / sigma[:, None]) ** 2) / 2).softmax(1).repeat_interleave(images.shape[1], 0)
    planes = F.conv2d(F.pad(planes, [reach] * 4, "reflect"), kernels[:, None, None, :], groups=len(kernels))
    return F.conv2d(planes, kernels[:, None, :, None], groups=len(kernels)).reshape(images.shape)


def two_views(pixels: Tensor, count: int, least_area: float, args: Namespace) -> list[Tensor]:
    """The paper's views of (2, B, C, H, W) uint8 pixels. They differ in their chances of blur and of solarisation."""
    views = []
    for images, blur_chance, solarize_chance in zip(pixels / 255, (1.0, 0.1), (0.0, 0.2), strict=True):
        images = jitter(random_crop(images, count, least_area, 0, args.flip), count)
        greyed, blurred, solarized, sigma = uniform(4, count, images.device)[..., None, None, None]
        images = torch.where(greyed < 0.2, grey(images), images)
        if args.blur:
            images = torch.where(blurred < blur_chance, blur(images, 0.1 + 1.9 * sigma.flatten()), images)
        views.append(torch.where((solarized < solarize_chance) & (images >= 0.5), 1 - images, images))
    return views


# ---- Evaluation ----


def knn_votes(queries: Tensor, bank: Tensor, labels: Tensor, classes: int, temperature: float = 0.07) -> Tensor:
    """The 20 nearest of (N, D) unit vectors vote for their labels with weight exp(cosine / temperature)."""
    cosines, nearest = (queries @ bank.T).topk(min(20, len(bank)))
    return queries.new_zeros(len(queries), classes).scatter_add_(1, labels[nearest], (cosines / temperature).exp())


def collapse_metrics(mean: Tensor, moment: Tensor) -> dict[str, float]:
    """From the (D,) mean and (D, D) second moment of unit features. Collapse takes the spread to 0, the rank to 1."""
    spread = (moment.diag() - mean.square()).clamp(min=0).sqrt().mean() * math.sqrt(len(mean))
    singular = torch.linalg.eigvalsh(moment).clamp(min=1e-30).sqrt()
    rank = torch.special.entr(singular / singular.sum()).sum().exp()
    return {"feature_std": spread.item(), "effective_rank": rank.item()}


@torch.no_grad()
def embed(model: BYOL, images: "Images", batches: list[Tensor], args: Namespace) -> Tensor:
    device = next(model.eval().parameters()).device
    features = [model.encoder(standardize(pixels / 255)) for pixels in load(images, batches, args.workers, device)]
    return torch.cat([torch.zeros(0, model.features, device=device), *features])


@torch.no_grad()
def evaluate(model: BYOL, images: "Images", train: "Images", args: Namespace) -> tuple[dict, Tensor]:
    """The metrics, and a picture of some images with their nearest neighbours among the training images."""
    for buffer in model.eval().buffers():
        dist.broadcast(buffer, 0)  # each rank has its own BatchNorm statistics, and rank 0's are the ones saved
    banked = torch.arange(0, len(train), math.ceil(len(train) / BANK))
    bank = embed(model, train, [b for b in common.shard(banked).split(train.batch_size) if len(b)], args)
    bank, device, means = F.normalize(common.gather(bank, len(banked))), bank.device, common.Means()
    if labelled := is_labelled(images) and is_labelled(train) and images is not train:
        # kNN has no trained part, so it works with any classes. The probe knows only those of the run.
        known = Namespace(data=args.data, classes=class_names({"train": train, "val": images}))
        known.classes = args.classes if (probed := set(known.classes) <= set(args.classes)) else known.classes
        labels, bank_labels = class_numbers(images, known).to(device), class_numbers(train, known)[banked].to(device)
    moments = torch.zeros(1 + bank.shape[1], bank.shape[1], dtype=torch.float64, device=device)
    # Whole batches are seeded by their start and then sharded, so the views do not depend on the processes.
    batches = [batch for batch in torch.arange(len(images)).split(images.batch_size) if len(batch) > RANK]
    for batch, pixels in zip(batches, load(images, map(common.shard, batches), args.workers, device), strict=True):
        common.seed_step("views", int(batch[0]))
        views = two_views(pixels.expand(2, *pixels.shape), len(batch), args.crop, args)
        features = model.encoder(standardize(pixels / 255))
        unit = F.normalize(features)
        moments += F.pad(unit, (1, 0), value=1).double().T @ unit.double()  # the sum, above the sum of outer products
        if labelled:
            truth, votes = labels[common.shard(batch)], knn_votes(unit, bank, bank_labels, len(known.classes))
            means.add(len(unit), knn_top1=(votes.argmax(1) == truth).double().mean())
        if labelled and probed:
            hits = (model.probe(features).topk(min(5, len(args.classes))).indices == truth[:, None]).double()
            means.add(len(unit), probe_top1=hits[:, 0].mean(), probe_top5=hits.sum(1).mean())
        means.add(len(unit), loss=model(*views)[0])
    dist.all_reduce(moments)
    metrics = means.result() | collapse_metrics(moments[0] / len(images), moments[1:] / len(images))
    if len(images) >= 10 and (metrics["feature_std"] < 0.1 or metrics["effective_rank"] < 2):
        common.remark("warning: the features have collapsed, so all images look alike: lower --lr or raise --momentum")
    shown = torch.arange(0, len(images), math.ceil(len(images) / 10))
    nearest = (embed(model, images, [shown], args) @ bank.T).topk(min(8, len(bank))).indices.cpu()
    rows = torch.cat([images[shown][:, None], torch.stack([train[banked[row]] for row in nearest])], 1)
    return metrics, torchvision.utils.make_grid(rows.flatten(0, 1) / 255, nrow=rows.shape[1])


# ---- Training ----


def build_model(args: Namespace, device: torch.device) -> BYOL:
    common.seed_step(args.seed, 0)
    model: Any = BYOL(*build_encoder(args), args.hidden, args.projection, len(args.classes))
    if device.type == "cuda":  # SyncBatchNorm does not run on CPUs, where each rank normalises its own samples
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    return model.to(device, memory_format=torch.channels_last)


def train(args: Namespace, device: torch.device) -> None:
    data = open_experiment(args, device)
    count, labels = len(data["train"]), class_numbers(data["train"], args).to(device) if args.classes else None
    live = build_model(args, device).eval()
    model = copy.deepcopy(live) if args.ema else live  # the result: what is evaluated, and saved as `model`
    trained = {name: weight for name, weight in live.named_parameters() if weight.requires_grad}
    online = [weight for name, weight in trained.items() if not name.startswith(("predictor.", "probe."))]
    predictor = [*live.predictor.parameters()]
    boosted = [group | {"boost": PREDICTOR_BOOST} for group in decay_groups(predictor, args.weight_decay)]
    optimizer = (Muon if args.optimizer == "muon" else LARS)(decay_groups(online, args.weight_decay) + boosted, args.lr)
    probe_optimizer = torch.optim.AdamW([{"params": live.probe.parameters()}], PROBE_LR, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
    autocast = torch.autocast(device.type, common.DTYPES[args.precision], enabled=args.precision != "fp32")
    ddp_model: Any = DistributedDataParallel(live, gradient_as_bucket_view=True)
    # DDP regroups gradients after its first backward pass. Get that over with, or a resume would round differently.
    loss, logits = ddp_model(*torch.zeros(2, 1, *image_shape(args), device=device))
    (loss + logits.sum()).backward()
    ddp_model = torch.compile(ddp_model) if args.compile else ddp_model
    parts = {"model": model, "live": live, "optimizer": optimizer, "probe_optimizer": probe_optimizer, "scaler": scaler}
    run = common.Run(args, fingerprint(data), "knn_top1", **parts)
    if args.init and run.step == 0:
        saved = common.load_checkpoint(args.init)  # of ours, or a torchvision state dict
        weights = saved["model"] if "script" in saved else {f"encoder.{name}": value for name, value in saved.items()}
        fresh = common.take_weights(live, weights, args.init)
        if any(name.startswith("encoder") for name in fresh):
            raise UserError(f"{args.init} does not fit this encoder: give its own --model, --width and --image-size")
        if any(name.startswith("target") for name in fresh):  # as from a classifier, which has none
            live.update_target(0)
        model.load_state_dict(live.state_dict())
    batches, least_area = training_batches(data["train"], args, run.step + 1, 2, device)

    for stretch in run.stretches():
        live.train()
        for step in stretch:
            common.seed_step(args.seed, step)
            first, second = two_views(next(batches), args.batch_size, least_area, args)
            common.seed_step(args.seed, step, RANK)  # dropout must differ between ranks

            live.zero_grad()
            with autocast:
                loss, logits = ddp_model(first, second)
            losses = {"loss": loss}
            if labels is not None:
                indices = common.batch_indices(count, args.batch_size, args.seed, step).to(device, non_blocking=True)
                losses["probe_loss"] = F.cross_entropy(logits, labels[indices])
            # Ranks may differ in size, and DDP averages over them.
            scaler.scale(sum(losses.values()) * (len(first) * WORLD / args.batch_size)).backward()
            scaler.unscale_(optimizer)
            # Clipping the probe with the rest would let labels set the encoder's step size.
            grad_norm = nn.utils.clip_grad_norm_(online + predictor, args.clip or math.inf, foreach=True)
            lr = args.lr * schedule(step, args.steps)
            for group in optimizer.param_groups:
                group["lr"] = lr * group.get("boost", 1)
            scaler.step(optimizer)
            if labels is not None:
                probe_optimizer.param_groups[0]["lr"] = PROBE_LR * schedule(step, args.steps)
                scaler.step(probe_optimizer)
            scaler.update()
            live.update_target(tau := target_momentum(step - 1, args.steps, args.momentum))
            if args.ema:  # a short memory at first, or the random start would linger in the average
                update_average(model, live, min(args.ema, step / (step + 9)))
            if step == 1:
                run.picture("views", torchvision.utils.make_grid(torch.cat([first[:12], second[:12]]), len(first[:12])))
            run.end_step(step, lr, **losses, grad_norm=grad_norm, tau=tau)

        if "val" in data:
            metrics, neighbours = evaluate(model, data["val"], data["train"], args)
            run.picture("neighbours", neighbours)
            run.log("val", metrics)
    if "test" in data:
        run.log("test", evaluate(model, data["test"], data["train"], args)[0])
    run.finish("--embed IMAGES --to embeddings.npz")


# ---- Encoders and optimisers ----


def small_encoder(width: int) -> nn.Sequential:
    """Three stages, each at half the side and twice the width of the one before, and a global average."""
    # The first stage pools, since a stride would lose fine texture there.
    layers: list[nn.Module] = [nn.Conv2d(3, width, 3, padding=1, bias=False), nn.MaxPool2d(2, ceil_mode=True)]
    for inputs, outputs, stride in [(1, 1, 1), (1, 2, 2), (2, 2, 1), (2, 4, 2), (4, 4, 1)]:
        layers += [nn.BatchNorm2d(inputs * width), nn.SiLU()]
        layers += [nn.Conv2d(inputs * width, outputs * width, 3, stride, padding=1, bias=False)]
    return nn.Sequential(*layers, nn.BatchNorm2d(4 * width), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def torchvision_encoder(name: str, side: int, small_stem: bool) -> nn.Module:
    """A torchvision classifier without its last layer. A small stem keeps the detail that small images cannot spare."""
    options = {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}
    model = torchvision.models.get_model(name, **({"image_size": side} if name.startswith("vit") else options))
    layers = [(path, layer) for path, layer in model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    model.set_submodule(layers[-1][0], nn.Identity())
    path, stem = layers[0]
    if small_stem and isinstance(stem, nn.Conv2d) and stem.stride[0] in (2, 4):
        stride, bias = stem.stride[0] // 2, stem.bias is not None
        model.set_submodule(path, nn.Conv2d(3, stem.out_channels, 3, stride, padding=1, bias=bias))
        for pool in {"maxpool", "features.pool0"} & dict(model.named_modules()).keys():
            model.set_submodule(pool, nn.Identity())
    return model


def build_encoder(args: Namespace) -> tuple[nn.Module, int]:
    """The encoder of --model, and the number of features that it gives."""
    if args.model not in (names := ["small", *torchvision.models.list_models(torchvision.models)]):
        raise UserError(f"there is no --model {args.model}: choose from {', '.join(names)}")
    _, height, width = image_shape(args)
    blank = torch.zeros(1, 3, height, width).to(memory_format=torch.channels_last)  # as training inputs are
    if args.model == "small":
        return (small := small_encoder(args.width)), small.eval()(blank).shape[1]
    try:
        return (encoder := torchvision_encoder(args.model, height, args.small_stem)), encoder.eval()(blank).shape[1]
    except (RuntimeError, AssertionError):
        raise UserError(f"--model {args.model} cannot take {height} x {width} images: try --image-size 224") from None


def standardize(images: Tensor) -> Tensor:
    """ImageNet's channel statistics, which pretrained weights expect. Grey is repeated three times."""
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).to(images.device, non_blocking=True)
    return ((images.permute(0, 2, 3, 1) - mean) / std).contiguous().permute(0, 3, 1, 2)  # channels last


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


class LARS(torch.optim.SGD):
    """Momentum SGD in which each matrix's update is scaled to a thousandth of its norm (arXiv:1708.03888)."""

    def __init__(self, groups: Any, lr: float) -> None:
        # SGD's own weight decay would come after the scaling, so it goes by another name. LARS has no boost.
        super().__init__([{"params": g["params"], "decay": g["weight_decay"]} for g in groups], lr, momentum=0.9)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in (w for w in group["params"] if w.ndim > 1 and w.grad is not None):  # no biases or scales
                own, update = weight.norm(), weight.grad.add_(weight, alpha=group["decay"]).norm()
                weight.grad.mul_(torch.where((own > 0) & (update > 0), 0.001 * own / update, 1))
        super().step()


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


# ---- Use ----


def use(model: BYOL, args: Namespace) -> None:
    images = open_inputs(Path(args.embed), args)
    features = embed(model, images, list(torch.arange(len(images)).split(images.batch_size)), args)
    write_arrays(Path(args.to), Path(args.embed), embeddings=features.cpu().numpy(), files=images.keys.astype(str))


def write_arrays(file: Path, source: Path, **arrays: Any) -> None:
    if file.exists() and file.samefile(source):
        raise UserError(f"--to {file} is the input: give another name")
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(file, "wb") as stream:  # given a name, NumPy would add .npz to it
        np.savez(stream, **arrays)
    common.remark(f"wrote {file}: " + ", ".join(f"{name} {np.shape(arrays[name])}" for name in arrays))


# ---- Data ----


@dataclass
class Crops(Dataset):
    """Random resized crops of original photographs. A seed and B indices give (views, B, C, H, W) uint8."""

    images: "Images"
    least_area: float
    views: int

    def __getitem__(self, job: tuple[int, Tensor]) -> Tensor:
        (seed, indices), (channels, *size), crops = job, self.images.shape, []
        crop = torchvision.transforms.RandomResizedCrop(size, (self.least_area, 1))
        with torch.random.fork_rng([]):
            for index in indices.tolist():
                torch.default_generator.manual_seed(common.hash32(seed, index))
                picture = self.images.picture(index, round(max(size) / math.sqrt(self.least_area)))
                picture = picture.convert("L" if channels == 1 else "RGB")
                crops.append([np.atleast_3d(crop(picture)) for _ in range(self.views)])
        return torch.from_numpy(np.array(crops)).permute(1, 0, 4, 2, 3)


def training_batches(
    images: "Images", args: Namespace, first: int, views: int, device: torch.device
) -> tuple[Iterator[Tensor], float]:
    """The (views, B, C, H, W) batches from step `first` on, and the least area of the crop that is left to do."""
    steps = range(first, args.steps + 1)
    order = (common.batch_indices(len(images), args.batch_size, args.seed, step) for step in steps)
    if images.held is None and args.crop < 1 and max(images.shape) >= 64:
        jobs = zip((common.hash32(args.seed, step) for step in steps), order, strict=True)
        return load(Crops(images, args.crop, views), jobs, args.workers, device), 1
    return (pixels.expand(views, *pixels.shape) for pixels in load(images, order, args.workers, device)), args.crop


def class_names(data: "Splits") -> list[str]:
    """The sorted labels of train, and of a val split that was cut from it."""
    source = data["train"].source
    labels = [images.labels for images in data.values() if images.source is source and images.labels is not None]
    return list(map(str, np.unique(np.concatenate(labels)))) if labels else []


def class_numbers(images: "Images", args: Namespace) -> Tensor:
    """Labels go by name, so a split that lacks a class does not shift the others."""
    if images.labels is None:
        raise UserError(f"{args.data} has images without labels: give train_labels, val_labels and test_labels too")
    names = list(map(str, images.labels))
    if "" in names:
        loose = f"{names.count('')} images, such as {images.keys[names.index('')]}, lie loose in {images.source}"
        raise UserError(f"{loose}: put each into a sub-folder that is named after its class")
    numbers = {name: number for number, name in enumerate(args.classes)}
    unknown = sorted(names - numbers.keys())
    if unknown:
        remedy = "remove them, or have them in train and start a new run with another --out"
        raise UserError(f"--data {args.data} has the classes {', '.join(unknown)}, which this model has not: {remedy}")
    return torch.tensor([numbers[name] for name in names])


def is_labelled(images: "Images") -> bool:
    """Loose images, or a single sub-folder, are no labels."""
    return images.labels is not None and "" not in (names := set(images.labels)) and len(names) > 1


def open_experiment(args: Namespace, device: torch.device) -> "Splits":
    """The data. Also chooses each setting that was left as None to suit it."""
    data = open_data(args, device, PHOTO_SIZE if args.model == "small" else 224)
    side, classes = max(image_shape(args)[1:]), class_names(data) if is_labelled(data["train"]) else []
    if not classes:
        common.remark("the images are not all in classes, so there is no kNN, no probe and no best.pt")
    if args.init and "small_stem" not in args:  # weights bring their own stem, which in a stock ResNet is 7 x 7
        saved = common.load_checkpoint(args.init)
        small_resnet = "layer1.0.conv1.weight" in saved and saved["conv1.weight"].shape[-1] == 3
        args.small_stem = saved["args"].get("small_stem") if "script" in saved else small_resnet
    defaults = {
        "steps": run_length(args, len(data["train"])),
        "classes": classes,
        "small_stem": side <= 64,
        "lr": RECIPES[args.optimizer][0],
        "weight_decay": RECIPES[args.optimizer][1],
        "flip": args.data not in ("glyphs", "mnist"),
        "blur": side >= 64,
    }
    vars(args).update({name: value for name, value in defaults.items() if getattr(args, name, None) is None})
    for images in data.values():
        if args.classes and is_labelled(images):
            class_numbers(images, args)  # fail now rather than in the last evaluation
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
    add("--image-size", type=size, help=f"None: the data's own if uniform and at most 128, else {PHOTO_SIZE} or 224")
    add("--batch-size", type=size, default=64, help="samples per update over all processes")
    add("--lr", type=amount, help=f"peak learning rate; None: with --weight-decay, by optimiser from {RECIPES}")
    add("--weight-decay", type=amount, help="of matrices; None: see --lr")
    add("--clip", type=amount, default=0.0, help="largest gradient norm; 0 for no clipping")
    add("--seed", type=whole, default=0, help="of the weights, the order of the data and every random draw")
    add("--init", metavar="FILE", help="start a new run from these weights")
    add("--model", default="small", help="small, or a torchvision name such as resnet18")
    add("--width", type=size, default=32, help="channels of the small model's first stage")
    add("--hidden", type=size, default=512, help="width inside the projector and the predictor")
    add("--projection", type=size, default=128, help="width of their outputs")
    add("--optimizer", choices=RECIPES, default="muon", help="lars is the paper's; scale its --lr with the batch")
    add("--momentum", type=number(float, 0, 1), default=0.7, help="the target's at the start; it rises to 1")
    add("--crop", type=number(float, 0.01, 1), default=0.4, help="least area of a resized crop")
    add("--flip", action=BooleanOptionalAction, help="mirror at random; None: except for glyphs and mnist")
    add("--blur", action=BooleanOptionalAction, help="blur at random; None: from 64 pixels")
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
    add("--log-every", type=whole, default=50, help="steps between train rows; 0: only at the end")
    add("--eval-every", type=whole, default=500, help="steps between evaluations; 0: only at the end")
    add("--save-every", type=whole, default=500, help="steps between saves, besides those at evaluations and stops")
    add("--keep-every", type=whole, default=0, help="steps between numbered checkpoints; 0: none")
    add("--checkpoint", metavar="FILE", help="take model and settings from here, to use it or to go on training")

    uses = parser.add_argument_group("using a trained model")
    add = uses.add_mutually_exclusive_group().add_argument
    add("--eval", action="store_true", help="print the metrics on test, or else on val")
    add("--embed", metavar="PATH", help="write the features of an image, a folder or an array file")
    uses.add_argument("--to", metavar="FILE", default="embeddings.npz", help="where to write them")
    return common.settle(parser, argv, experiment, __file__)


def main(argv: list[str] | None = None) -> None:
    with common.processes() as device:
        args = parse_args(argv)
        args.precision = common.choose_precision(args.precision, device)
        if not (args.eval or args.embed):
            if args.batch_size < 2 * WORLD:
                raise UserError(f"--batch-size must be at least {2 * WORLD}: BatchNorm needs two images a process")
            return train(args, device)
        if not args.checkpoint:
            raise UserError("this needs a trained model: give --checkpoint")
        model, checkpoint = build_model(args, device), common.load_checkpoint(args.checkpoint, args.script)
        model.load_state_dict(checkpoint["model"])
        if args.eval:
            data = open_data(args, device)
            split = next((s for s in ("test", "val") if s in data), "train")
            metrics, _ = evaluate(model, data[split], data["train"], args)
            if RANK == 0:
                print(common.to_json({"step": checkpoint["step"], "split": split, **metrics}))
        elif RANK == 0:
            use(model, args)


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
