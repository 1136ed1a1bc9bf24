"""The work of each function of `rf.image` on one image, with torchvision's sizes and crops."""

import math
import os
import threading
from typing import Any

import cv2
import numpy as np
from cykooz_resizer import FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

from raydata_feed.columns.types import Array
from raydata_feed.image._decoding import as_rgb, check_size

# Ray sets this in each reader, where OpenCV would ignore it and start a thread for each core.
if os.environ.get("OMP_NUM_THREADS") == "1":
    cv2.setNumThreads(1)

Size = tuple[int, int]
"""This is a height and a width."""

_BILINEAR = ResizeOptions(ResizeAlg.convolution(FilterType.bilinear))
_CROP_ATTEMPTS = 10


class _Tools(threading.local):
    """A resizer keeps its working memory for the next image, so each thread has one."""

    def __init__(self) -> None:
        self.resizer = Resizer()


_tools = _Tools()


def decode(value: Any, max_side: int | None, upright: bool, max_pixels: int) -> Array:
    image = as_rgb(value, max_pixels, upright)
    height, width, _ = image.shape
    if max_side is None or (longer := max(height, width)) <= max_side:
        return image
    return _scaled(
        image, (max(round(height * max_side / longer), 1), max(round(width * max_side / longer), 1))
    )


def resize(value: Any, size: int | Size, max_size: int | None, max_pixels: int) -> Array:
    image = as_rgb(value, max_pixels)
    if isinstance(size, int):
        height, width, _ = image.shape
        short, long = size, int(size * max(height, width) / min(height, width))
        if max_size is not None and long > max_size:
            short, long = max(int(max_size * short / long), 1), max_size
        size = (long, short) if width <= height else (short, long)
        check_size(*size, max_pixels, "the resized image would have")
    return _scaled(image, size)


def center_crop(value: Any, size: Size, max_pixels: int) -> Array:
    image = as_rgb(value, max_pixels)
    spare = [have - wanted for have, wanted in zip(image.shape, size, strict=False)]
    top, left = (round(max(each, 0) / 2) for each in spare)
    image = image[top : top + size[0], left : left + size[1]]
    if min(spare) >= 0:
        return image
    lacking = [max(-each, 0) for each in spare]
    return np.pad(image, [*((each // 2, (each + 1) // 2) for each in lacking), (0, 0)])


def random_resized_crop(
    value: Any,
    rng: np.random.Generator,
    size: Size,
    scale: tuple[float, float],
    ratio: tuple[float, float],
    max_pixels: int,
) -> Array:
    image = as_rgb(value, max_pixels)
    top, left, height, width = random_box(image.shape[0], image.shape[1], rng, scale, ratio)
    return _scaled(image[top : top + height, left : left + width], size)


def random_flip(value: Any, rng: np.random.Generator, p: float, max_pixels: int) -> Array:
    image = as_rgb(value, max_pixels)
    return cv2.flip(image, 1) if rng.random() < p else image


def random_box(
    rows: int,
    columns: int,
    rng: np.random.Generator,
    scale: tuple[float, float],
    ratio: tuple[float, float],
) -> tuple[int, int, int, int]:
    """Return the top, left, height and width of a crop, distributed as torchvision's are.

    It draws only with `random`, whose values follow directly from the generator's bits. NumPy may
    change its other methods between releases, which would change the batches of a resumed run.
    """
    for _ in range(_CROP_ATTEMPTS):
        for_area, for_ratio, for_top, for_left = rng.random(4).tolist()
        area = rows * columns * (scale[0] + (scale[1] - scale[0]) * for_area)
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** for_ratio
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= rows and 0 < width <= columns:
            top, left = for_top * (rows - height + 1), for_left * (columns - width + 1)
            return int(top), int(left), height, width
    height = max(min(rows, round(columns / ratio[0])), 1)
    width = max(min(columns, round(rows * ratio[1])), 1)
    return (rows - height) // 2, (columns - width) // 2, height, width


def _scaled(image: Array, size: Size) -> Array:
    """Return a bilinear resize with antialiasing, which is Pillow's but for rounding."""
    height, width, _ = image.shape
    if (height, width) == size:
        return image
    if height <= size[0] and width <= size[1]:
        # OpenCV is twice as fast, but does not antialias, which only shrinking needs.
        return cv2.resize(image, size[::-1], interpolation=cv2.INTER_LINEAR)
    scaled = ImageData(size[1], size[0], PixelType.U8x3)
    _tools.resizer.resize(
        ImageData(width, height, PixelType.U8x3, image.tobytes()), scaled, _BILINEAR
    )
    return np.frombuffer(scaled.get_buffer(), np.uint8).reshape(*size, 3).copy()
