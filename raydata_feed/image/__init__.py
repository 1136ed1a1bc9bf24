"""These ready functions decode, resize, crop and flip images, for `map` and `random_map`.

Each call here returns a function of a sample. That takes a file's bytes, an array or a PIL image
from the named field, and leaves an RGB array of uint8 with the shape (height, width, 3) there.
Sizes and crops mean what torchvision's mean. On reading, a file that is cut, damaged or too large
raises an `rf.DataError` that names its row.

They need the extra `raydata-feed[image]`.
"""

import importlib
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from raydata_feed.errors import ArgumentError, ArgumentTypeError, ResourceError
from raydata_feed.primitives.arguments import whole_number
from raydata_feed.steps.image_function import ImageFunction

__all__ = ["center_crop", "decode", "random_flip", "random_resized_crop", "resize"]

_MAX_PIXELS = 80_000_000


def decode(
    field: str, *, max_side: int | None = None, upright: bool = True, max_pixels: int = _MAX_PIXELS
) -> ImageFunction:
    """Return a function for `map` that decodes an image, and may shrink it for storage.

    The field gets the type `rf.pixels()`, which shards can hold. The other functions decode by
    themselves, so they need no `decode` before them.

    Args:
        field: The name of the field that holds the image.
        max_side: If the image's longer side has more pixels, the image shrinks until it has this
            many. It keeps its proportions, and a smaller image stays as it is.
        upright: Whether to turn the image as its EXIF orientation says, as the other functions do.
        max_pixels: A file with more pixels than this is refused before it is decoded.

    Returns:
        A function that takes a sample and returns the new sample.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        ResourceError: The extra `image` is not installed.

    Example:
        >>> photos = rf.from_arrays({"data": [b"P5 4 2 255 " + bytes(8)]})
        >>> feed = photos.map(rf.image.decode("data", max_side=2))
        >>> feed.schema, feed.batch(1).batch_at(0)["data"][0].shape
        ({'data': rf.pixels()}, (1, 2, 3))
    """
    max_side = None if max_side is None else _side("max_side", max_side)
    return _function("decode", field, max_pixels, True, max_side=max_side, upright=bool(upright))


def resize(
    field: str,
    size: int | Sequence[int],
    *,
    max_size: int | None = None,
    max_pixels: int = _MAX_PIXELS,
) -> ImageFunction:
    """Return a function for `map` that resizes an image, bilinearly and with antialiasing.

    Args:
        field: The name of the field that holds the image.
        size: The (height, width) of the result. One number is the length of the shorter side: the
            image then keeps its proportions, and the field gets the type `rf.pixels()`.
        max_size: With one number as `size`, the most that the longer side may have. The shorter
            side then ends up below `size`.
        max_pixels: A file with more pixels than this is refused before it is decoded, and so is an
            image whose proportions would make the result larger than this.

    Returns:
        A function that takes a sample and returns the new sample.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        ResourceError: The extra `image` is not installed.

    Example:
        >>> rf.image.resize("data", 256)({"data": np.zeros((375, 500), "uint8")})["data"].shape
        (256, 341, 3)
    """
    is_pair = isinstance(size, Sequence) and len(size) != 1
    sides = _size(size)
    if max_size is not None:
        if is_pair:
            raise ArgumentError(f"max_size needs one number as size, not {size!r}")
        max_size = _side("max_size", max_size, sides[0])
    size = sides if is_pair else sides[0]
    return _function("resize", field, max_pixels, not is_pair, size=size, max_size=max_size)


def center_crop(
    field: str, size: int | Sequence[int], *, max_pixels: int = _MAX_PIXELS
) -> ImageFunction:
    """Return a function for `map` that cuts out the middle of an image.

    Args:
        field: The name of the field that holds the image.
        size: The (height, width) of the result, or one number for a square. A smaller image gets a
            black border.
        max_pixels: A file with more pixels than this is refused before it is decoded.

    Returns:
        A function that takes a sample and returns the new sample.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        ResourceError: The extra `image` is not installed.

    Example:
        >>> photos = rf.from_arrays({"data": np.zeros((8, 375, 500, 3), "uint8")})
        >>> photos.map(rf.image.resize("data", 256)).map(rf.image.center_crop("data", 224)).schema
        {'data': rf.dense("uint8", (224, 224, 3))}
    """
    return _function("center_crop", field, max_pixels, False, size=_size(size))


def random_resized_crop(
    field: str,
    size: int | Sequence[int],
    *,
    scale: Sequence[float] = (0.08, 1.0),
    ratio: Sequence[float] = (3 / 4, 4 / 3),
    max_pixels: int = _MAX_PIXELS,
) -> ImageFunction:
    """Return a function for `random_map` that cuts out a random part of an image, and resizes it.

    If ten drawn parts in a row do not fit the image, it takes the largest central part that `ratio`
    allows.

    Args:
        field: The name of the field that holds the image.
        size: The (height, width) of the result, or one number for a square.
        scale: The least and the largest share of the image's area that the part has.
        ratio: The least and the largest ratio of the part's width to its height.
        max_pixels: A file with more pixels than this is refused before it is decoded.

    Returns:
        A function that takes a sample and a NumPy `Generator`, and returns the new sample.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        ResourceError: The extra `image` is not installed.

    Example:
        >>> photos = rf.from_arrays({"data": np.zeros((8, 375, 500, 3), "uint8")})
        >>> feed = photos.random_map(rf.image.random_resized_crop("data", 224))
        >>> feed.batch(4).batch_at(0)["data"].shape
        (4, 224, 224, 3)
    """
    settings = {
        "size": _size(size),
        "scale": _range("scale", scale),
        "ratio": _range("ratio", ratio),
    }
    if not settings["ratio"][0]:
        raise ArgumentError(f"ratio must be above 0, not {ratio!r}")
    return _function("random_resized_crop", field, max_pixels, False, **settings)


def random_flip(field: str, p: float = 0.5, *, max_pixels: int = _MAX_PIXELS) -> ImageFunction:
    """Return a function for `random_map` that mirrors some images from left to right.

    Args:
        field: The name of the field that holds the image.
        p: The probability that an image is mirrored.
        max_pixels: A file with more pixels than this is refused before it is decoded.

    Returns:
        A function that takes a sample and a NumPy `Generator`, and returns the new sample.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        ResourceError: The extra `image` is not installed.

    Example:
        >>> flip = rf.image.random_flip("data", p=1)
        >>> flip({"data": np.array([[1, 2, 3]], "uint8")}, np.random.default_rng(0))["data"][..., 0]
        array([[3, 2, 1]], dtype=uint8)
    """
    if not (isinstance(p, Real) and 0 <= float(p) <= 1):
        raise ArgumentError(f"p must be a number from 0 to 1, not {p!r}")
    return _function("random_flip", field, max_pixels, None, p=float(p))


def _function(
    name: str, field: str, max_pixels: int, size_varies: bool | None, **settings: Any
) -> ImageFunction:
    if not isinstance(field, str):
        raise ArgumentTypeError(
            f'rf.image.{name} takes the name of a field first, as in rf.image.{name}("data", ...), '
            f"not {repr(field)[:60]}"
        )
    settings["max_pixels"] = whole_number("max_pixels", max_pixels, 1)
    try:
        transforms = importlib.import_module("raydata_feed.image._transforms")
    except ImportError as error:
        raise ResourceError(
            f"rf.image needs its extra; run pip install 'raydata-feed[image]' ({error})"
        ) from error
    work, draws = getattr(transforms, name), name.startswith("random_")
    return ImageFunction(name, field, settings, work, draws, size_varies)


def _side(name: str, value: Any, least: int = 1) -> int:
    return whole_number(name, value, least, bits=15)


def _size(size: Any) -> tuple[int, int]:
    sides = list(size) if isinstance(size, Sequence) else [size]
    if len(sides) not in (1, 2):
        raise ArgumentError(f"size must be a number or (height, width), not {size!r}")
    return _side("size", sides[0]), _side("size", sides[-1])


def _range(name: str, given: Any) -> tuple[float, float]:
    match given:
        case (Real() as low, Real() as high) if 0 <= float(low) <= float(high) < math.inf and high:
            return float(low), float(high)
    raise ArgumentError(
        f"{name} must be two numbers from 0 up, the least and then the largest, not {given!r}"
    )
