"""Turning a file's bytes, a PIL image or an array into RGB uint8 of shape (height, width, 3).

JPEG goes through simplejpeg, since Pillow and OpenCV both ignore libjpeg's reports of damage and
fill the missing part with grey. Pillow reads all else, and gives the same pixels for a sound JPEG.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from raydata_feed.columns.types import Array
from raydata_feed.errors import DataError, FeedError, SchemaError

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
"""Pillow knows more, but some of those run other programs on the file."""
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""This is what sets an image upright, for each EXIF orientation."""
_START, _EXIF, _START_OF_SCAN, _END = b"\xff\xd8", b"\xff\xe1", b"\xff\xda", b"\xff\xd9"
_MOST_PADDING = 8
"""Cameras leave up to this many spare bytes before a marker. More are a sign of lost data."""


def as_rgb(value: Any, max_pixels: int, upright: bool = True) -> Array:
    """Return the pixels of a field's value. They may be a view of it."""
    if isinstance(value, bytes | bytearray | memoryview):
        with _as_damage():
            return _of_file(bytes(value), max_pixels, upright)
    if isinstance(value, Image.Image):
        with _as_damage():
            return _of_pillow(value, max_pixels, upright)
    if value is None:
        raise DataError("the image is null; drop such rows with filter")
    return _of_array(value)


def check_size(height: int, width: int, max_pixels: int, what: str = "the image has") -> None:
    if height * width > max_pixels:
        raise DataError(
            f"{what} {height:,} by {width:,} pixels, which is over the limit of {max_pixels:,}; "
            "if that is right, raise max_pixels"
        )


@contextmanager
def _as_damage() -> Iterator[None]:
    """Report a decoder's failure as a `DataError`. Pillow's plugins raise many classes."""
    try:
        yield
    except (FeedError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise DataError(
            f"the bytes are no image, or its header is damaged; the formats are {_FORMATS}"
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise DataError(
            f"the image is over Pillow's own limit, PIL.Image.MAX_IMAGE_PIXELS: {error}"
        ) from None
    except Exception as error:
        raise DataError(f"the image is cut or damaged: {error}") from None


def _of_file(data: bytes, max_pixels: int, upright: bool) -> Array:
    pixels = _of_jpeg(data, max_pixels) if data.startswith(_START) else None
    if pixels is not None and not (upright and _may_have_exif(data)):
        return pixels
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if pixels is not None:
        turn = _turn_of(image)
        return pixels if turn is None else np.array(Image.fromarray(pixels).transpose(turn))
    if image.format == "PNG":  # Loading checks no checksum, and verifying uses the image up.
        check_size(image.height, image.width, max_pixels)
        image.verify()
        image = Image.open(io.BytesIO(data), formats=["PNG"])
    return _of_pillow(image, max_pixels, upright)


def _of_jpeg(data: bytes, max_pixels: int) -> Array | None:
    """Return the pixels, or None for an unusual file that shows no damage, which Pillow reads."""
    try:
        height, width, colors, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # The second is for a subsampling that it has no name for.
        return None
    check_size(height, width, max_pixels)
    try:
        pixels: Array = simplejpeg.decode_jpeg(data, strict=True)
    except ValueError as error:
        if _is_damage(str(error), data):
            raise
        return None
    return None if colors in ("CMYK", "YCCK") else pixels


def _may_have_exif(jpeg: bytes) -> bool:
    """Tell this from the markers of a sound JPEG's header, far sooner than Pillow opens it."""
    at = 2
    while (marker := jpeg[at : at + 2]) != _START_OF_SCAN:
        if marker == _EXIF or not b"\xff\xc0" <= marker < b"\xff\xff":
            return True
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4])
    return False


def _is_damage(report: str, data: bytes) -> bool:
    if spare := re.search(r"(\d+) extraneous bytes", report):
        count = int(spare[1])
        return count > _MOST_PADDING and bytes(count) + _END not in data
    return report.startswith(("Corrupt", "Premature"))


def _of_pillow(image: Image.Image, max_pixels: int, upright: bool) -> Array:
    check_size(image.height, image.width, max_pixels)
    # Many programs and libraries set this global, with which Pillow would fill in a cut file.
    was_lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        image.load()
    finally:
        if was_lenient:
            ImageFile.LOAD_TRUNCATED_IMAGES = True
    # Pillow's own conversion clips 16-bit grey at 255, which leaves it almost white.
    is_16_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    if upright and (turn := _turn_of(image)) is not None:
        image = image.transpose(turn)
    if is_16_bits:
        return _of_array(np.asarray(image).astype(np.uint16))
    if image.mode in ("I", "F"):
        raise DataError(
            "the image has signed, 32-bit or float values, whose range is unknown; scale them to "
            "uint8 in a map"
        )
    if image.mode == "P":  # Going straight to RGB warns if the palette has transparency.
        image = image.convert("RGBA")
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """Return what sets the image upright. EXIF data that cannot be read counts as none."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None


def _of_array(value: Any) -> Array:
    if not hasattr(value, "shape"):
        raise SchemaError(
            f"an image must be a file's bytes, an array or a PIL image, not {repr(value)[:60]}"
        )
    array = np.asarray(value)
    if array.dtype == np.uint8 and array.shape[2:] == (3,) and array.size:
        return array
    is_image = array.size and array.ndim > 1 and array.shape[2:] in ((), (1,), (2,), (3,), (4,))
    if not is_image or array.dtype.kind != "u" or array.itemsize > 2:
        raise SchemaError(
            "an image's array must be uint8 or uint16, of shape (height, width) or with up to 4 "
            f"channels last, not {array.dtype} of shape {array.shape}"
        )
    array = np.atleast_3d(array >> 8 if array.itemsize == 2 else array).astype(np.uint8, copy=False)
    return array[..., :3] if array.shape[2] > 2 else array[..., :1].repeat(3, axis=2)
