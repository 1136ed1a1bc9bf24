"""The real photographs that come with scikit-learn and scikit-image, for the image benchmarks."""

import importlib.util
from pathlib import Path

from PIL import Image

_FILES = {
    "sklearn": ("datasets/images", "china.jpg flower.jpg"),
    "skimage": (
        "data",
        "astronaut.png camera.png chelsea.png coffee.png coins.png motorcycle_left.png rocket.jpg",
    ),
}


def photographs() -> list[Image.Image]:
    paths = []
    for package, (folder, names) in _FILES.items():
        if (found := importlib.util.find_spec(package)) is None:
            raise SystemExit(
                "the photographs come from scikit-learn and scikit-image; install both"
            )
        paths += [Path(found.origin).parent / folder / name for name in names.split()]
    return [Image.open(path).convert("RGB") for path in paths]
