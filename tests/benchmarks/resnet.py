"""Images a second of ResNet-50 on a GPU: train_classifier.py against a plain ImageFolder loop.

    python tests/benchmarks/resnet.py --photos flowers

Both train on the JPEGs of feeding.py with a random resized crop to 224 pixels, SGD, bf16, channels last and the same
number of workers. The time is that of the clock, over the second half of the steps.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from feeding import train_classifier, write_photos
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets, models, transforms

BATCH, STEPS = 256, 120


def plain(folder, workers):
    normalize = transforms.Normalize(train_classifier.MEAN, train_classifier.STD)
    pipeline = transforms.Compose([transforms.RandomResizedCrop(224, (0.35, 1)), transforms.ToTensor(), normalize])
    photos = datasets.ImageFolder(folder, pipeline)
    sampler = RandomSampler(photos, num_samples=BATCH * STEPS)  # one long epoch, so that the workers never pause
    model = models.resnet50(num_classes=5).to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4, nesterov=True)
    clock = []
    loader = DataLoader(photos, BATCH, sampler=sampler, num_workers=workers, pin_memory=True)
    for step, (images, labels) in enumerate(loader, 1):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(images.to("cuda", non_blocking=True).contiguous(memory_format=torch.channels_last))
            loss = F.cross_entropy(logits, labels.to("cuda", non_blocking=True))
        loss.backward()
        optimizer.step()
        if step % (STEPS // 2) == 0:
            torch.cuda.synchronize()
            clock.append(time.monotonic())
    return BATCH * (STEPS // 2) / (clock[1] - clock[0])


def ours(folder, workers, held_bytes=train_classifier.HELD_BYTES):
    flags = f"--data {folder} --model resnet50 --val-fraction 0 --optimizer sgd --lr 0.01 --precision bf16"
    flags += f" --workers {workers} --batch-size {BATCH} --steps {STEPS} --log-every {STEPS // 2}"
    quiet = contextlib.redirect_stdout(io.StringIO())
    with tempfile.TemporaryDirectory() as out, mock.patch.object(train_classifier, "HELD_BYTES", held_bytes), quiet:
        train_classifier.main(f"{flags} --out {out}".split())
        return json.loads(Path(out, "metrics.jsonl").read_text().splitlines()[-1])["images_per_s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path, required=True, help="a folder with JPEG photographs")
    parser.add_argument("--workers", type=int, default=train_classifier.common.WORKERS)
    args = parser.parse_args()
    torch.set_num_threads(1)  # as torchrun does
    sides = {"ImageFolder": plain, "ours": ours, "ours, too large to keep": lambda *both: ours(*both, 0)}
    with tempfile.TemporaryDirectory() as scratch:
        write_photos(args.photos, Path(scratch))
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {args.workers} workers")
        for name, side in sides.items():
            print(f"{name}: {side(scratch, args.workers):,.0f} images a second", flush=True)


if __name__ == "__main__":
    main()
