"""Images for the tests: a real photograph from scikit-learn, and files made from arrays."""

import functools
import importlib.util
import io
from pathlib import Path

import numpy as np
from PIL import Image


@functools.cache
def photograph(name="china"):
    folder = Path(importlib.util.find_spec("sklearn").origin).parent / "datasets" / "images"
    return np.asarray(Image.open(folder / f"{name}.jpg"))


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encoded(image, form="PNG", **options):
    file = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file, form, **options)
    return file.getvalue()


def applied(function, value, seed=0):
    return function({"data": value}, np.random.default_rng(seed))["data"]


def write_folder(folder, images):
    """Write PNG files in two classes, which `read_files` lists in the order given."""
    for number, image in enumerate(images):
        path = folder / "ab"[2 * number >= len(images)] / f"{number:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(image))
    return folder
