"""Small generated images, in the forms that users have on disk."""

import numpy as np
from PIL import Image

CLASSES = ["ant", "bee", "cat"]


def class_images(count, seed, size=16):
    """(count, size, size, 3) noise, in which image i is brighter in colour channel i % 3, and those labels."""
    labels = np.arange(count) % 3
    noise = np.random.RandomState(seed).randint(0, 120, (count, size, size, 3))
    return (noise + 130 * np.eye(3)[labels][:, None, None]).astype(np.uint8), labels


def write_image(file, pixels, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, **options)


def write_classes(folder, count, seed=0, size=16):
    for index, (pixels, label) in enumerate(zip(*class_images(count, seed, size), strict=True)):
        write_image(folder / CLASSES[label] / f"{index:03d}.png", pixels)
    return folder
