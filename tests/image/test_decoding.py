"""What `rf.image` makes of each kind of file and array, and of damaged ones."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

import raydata_feed as rf
from tests.image.pictures import applied, encoded, noise, photograph, write_folder

PHOTO = photograph()[100:196, 200:328]
JPEG = encoded(PHOTO, "JPEG")


def decoded(value, **options):
    image = applied(rf.image.decode("data", **options), value)
    assert (image.dtype, image.shape[2:]) == (np.uint8, (3,))
    return image


def by_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGBA"))[..., :3]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("form", "modes", "options"),
    [
        ("JPEG", "RGB L CMYK", {}),
        ("JPEG", "RGB", {"progressive": True, "subsampling": 1}),
        ("PNG", "RGB RGBA L LA P 1", {}),
        ("PNG", "P", {"transparency": bytes(range(200))}),
        ("TIFF", "RGB RGBA CMYK L", {}),
        *((form, "RGB", {}) for form in ("WEBP", "GIF", "BMP", "PPM", "AVIF", "JPEG2000")),
    ],
)
def test_a_file_has_pillows_colours_and_is_an_error_if_cut(form, modes, options, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    for mode in modes.split():
        data = encoded(Image.fromarray(PHOTO).convert(mode), form, **options)
        assert np.array_equal(decoded(data), by_pillow(data))
        assert np.array_equal(decoded(Image.open(io.BytesIO(data))), by_pillow(data))
        for length in (0, 1, 3, 20, len(data) // 2, len(data) - 40):
            with pytest.raises(rf.DataError):
                decoded(data[:length])
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize("form", [".png", ".tiff", ".pnm"])
def test_16_bits_keep_their_upper_8(form):
    deep = PHOTO.astype(np.uint16) * 257
    grey, colour = (cv2.imencode(form, x)[1].tobytes() for x in (deep[..., 0], deep[..., ::-1]))
    assert np.array_equal(decoded(grey), PHOTO[..., [0, 0, 0]])
    assert np.array_equal(decoded(colour), PHOTO)


def test_arrays_of_any_channels_become_rgb_and_others_are_refused():
    grey = PHOTO[..., [0, 0, 0]]
    for given in (PHOTO[..., 0], PHOTO[..., :1], PHOTO[..., :2]):
        assert np.array_equal(decoded(given), grey)
    for given in (PHOTO[..., [0, 1, 2, 0]], PHOTO.astype(">u2") * 256 + 255):
        assert np.array_equal(decoded(given), PHOTO)
    for given in (PHOTO / 255, PHOTO.transpose(2, 0, 1), PHOTO[:0], PHOTO[None], "a.jpg", 3):
        with pytest.raises(rf.SchemaError, match="an image"):
            decoded(given)
    with pytest.raises(rf.DataError, match="range is unknown"):
        decoded(encoded(PHOTO[..., 0].astype(np.float32), "TIFF"))


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_an_image_upright_unless_that_is_switched_off(form):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = encoded(PHOTO, form, exif=exif)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert np.array_equal(decoded(data), upright)
        assert (upright.height > upright.width) == (5 <= orientation <= 8)
        assert np.array_equal(decoded(data, upright=False), by_pillow(data))
    broken = encoded(PHOTO, form, exif=b"Exif\0\0nonsense")
    assert decoded(broken).shape == PHOTO.shape


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_that_pillow_would_fill_with_grey_is_an_error(mode):
    data = encoded(Image.fromarray(PHOTO).convert(mode), "JPEG")
    middle = len(data) // 2
    for damaged in (data[:middle] + data[-2:], data[:middle] + data[middle + 500 :]):
        assert by_pillow(damaged).shape == PHOTO.shape
        with pytest.raises(rf.DataError, match="cut or damaged: Corrupt JPEG data"):
            decoded(damaged)


def test_a_jpeg_with_harmless_spare_bytes_is_read():
    body, end = JPEG[:-2], JPEG[-2:]
    padded = body + bytes(300) + end, body + b"spare" + end, JPEG[:20] + b"spare" + JPEG[20:]
    for data in (*padded, JPEG + b"a trailer", JPEG[:20] + b"\xff\xff" + JPEG[20:]):
        assert np.array_equal(decoded(data), by_pillow(JPEG))
    with pytest.raises(rf.DataError, match="extraneous"):
        decoded(body + b"spare" * 20 + end)


def test_any_changed_byte_of_a_png_is_an_error():
    data = encoded(noise(4, 5))
    for at in range(len(data) - 12):  # The rest is the closing chunk, which holds nothing.
        with pytest.raises(rf.DataError):
            decoded(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])


@pytest.mark.filterwarnings("ignore")
def test_random_damage_gives_an_image_or_a_data_error():
    rng, refused = np.random.default_rng(0), 0
    for form in ("JPEG", "GIF", "BMP", "TIFF", "WEBP"):
        for _ in range(60):
            data = np.frombuffer(encoded(PHOTO[:16, :16], form), np.uint8).copy()
            data[rng.integers(0, min(len(data), 200), 3)] = rng.integers(0, 256, 3)
            try:
                decoded(data.tobytes(), max_pixels=10_000)
            except rf.DataError:
                refused += 1
    assert 50 < refused < 300


def test_the_pixel_limit_is_checked_on_the_header_alone():
    """These files lack the data that they claim, so decoding them would give another error."""
    at = JPEG.index(b"\xff\xc0") + 5
    png = encoded(PHOTO)
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + png[24:29]
    for data in (
        JPEG[:at] + struct.pack(">HH", 9000, 9000) + JPEG[at + 4 :],
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:],
        b"P6 9000 9000 255 ",
    ):
        with pytest.raises(rf.DataError, match=r"9,000 by 9,000 pixels.* 80,000,000"):
            decoded(data)
    with pytest.raises(rf.DataError, match="MAX_IMAGE_PIXELS"):
        decoded(b"P6 60000 60000 255 ")
    assert decoded(JPEG, max_pixels=96 * 128).shape == PHOTO.shape
    with pytest.raises(rf.DataError, match="over the limit"):
        decoded(JPEG, max_pixels=96 * 128 - 1)
    with pytest.raises(rf.DataError, match="resized image would have 256 by 15,360,000"):
        applied(rf.image.resize("data", 256), noise(1, 60_000))


def test_an_error_names_the_file_and_such_rows_can_be_skipped(tmp_path):
    write_folder(tmp_path, [PHOTO] * 4)
    (tmp_path / "b" / "002.png").write_bytes(JPEG[:-100])
    files, crop = rf.read_files(tmp_path), rf.image.center_crop("data", 8)
    with pytest.raises(rf.DataError, match=r"cut or damaged.*row 2 \(.*b/002.png\)"):
        files.map(crop).batch(4).batch_at(0)
    assert files.map(crop, on_error="skip").batch(4).batch_at(0).row_ids.tolist() == [0, 1, 3]
    with pytest.raises(rf.DataError, match=r"null.*row 1"):
        rf.from_arrays({"data": [JPEG, None]}).map(crop).batch(2).batch_at(0)
