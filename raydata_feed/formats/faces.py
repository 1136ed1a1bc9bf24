"""The MXNet files of insightface, in which not every record is an image.

Its tools write the images, under the keys from 1. Then comes a record for each identity, whose two
labels are the range of that identity's keys, and before or after those a header with the id 0,
whose two labels are the range of the identities' keys. Some other writers put the header first.
None of these records has a payload. Their labels are float32, and so are rounded in a set of over
16 million images, which is why they serve only to recognise the layout, and not to find the images.
"""

from typing import Any

import numpy as np

from raydata_feed.columns.types import Array
from raydata_feed.formats.files import MXNET, UNKNOWN, Extent, read_chunk
from raydata_feed.formats.mxnet import MAGIC
from raydata_feed.storage.file import File

_RECORD = np.dtype(
    [
        ("magic", "S4"),
        ("length", "<u4"),
        ("flag", "<u4"),
        ("label", "<f4"),
        ("id", "<u8"),
        ("id2", "<u8"),
        ("keys", "<f4", 2),
    ]
)
_RECORD_BYTES = _RECORD.itemsize
"""The header, and each identity's record, takes this many bytes in the file."""
_MOST_AT_ONCE = 2**17


def find_images(file: File, handle: Any, extents: list[Extent]) -> range | None:
    """Return where the images lie in an MXNet file of insightface, and None for any other."""
    if file.size <= _RECORD_BYTES:
        return None
    first = _ranges_at_end(handle.read_at(_RECORD_BYTES, 0))
    start, stop, found, wanted = len(first) * _RECORD_BYTES, file.size, [first], 1
    while wanted := min(wanted, (stop - start) // _RECORD_BYTES):
        nbytes = wanted * _RECORD_BYTES
        found.append(_ranges_at_end(handle.read_at(nbytes, stop - nbytes)))
        stop -= len(found[-1]) * _RECORD_BYTES
        wanted = min(wanted * 64, _MOST_AT_ONCE) if len(found[-1]) == wanted else 0
    records = np.concatenate(found)
    headers = records["keys"][records["id"] == 0].astype(np.float64)
    if start == stop or not len(headers):
        return None
    identities, rounding = len(records) - 1, np.spacing(headers[:, 1].astype(np.float32))
    if identities and (abs(headers[:, 1] - headers[:, 0] - identities) < 2 * rounding).any():
        return range(start, stop)
    # With no identities to count, the header must at least tell where the images end.
    count = sum(
        len(read_chunk(file, handle, MXNET, each)[0]) if each.records == UNKNOWN else each.records
        for each in extents
    )
    after_images = np.float32(count - len(records) + 1)
    return range(start, stop) if (headers[:, 0] == after_images).any() else None


def _ranges_at_end(data: bytes) -> Array:
    """Return the records at the end of `data` that have two whole labels and nothing else."""
    records = np.frombuffer(data, _RECORD)
    keys = records["keys"]
    is_range = (records["magic"] == MAGIC) & (records["length"] == _RECORD_BYTES - 8)
    is_range &= (records["flag"] == 2) & (keys >= 0).all(axis=1) & np.isfinite(keys).all(axis=1)
    is_range[is_range] = (keys[is_range] % 1 == 0).all(axis=1)
    return records[np.flatnonzero(~is_range).max(initial=-1) + 1 :]


def images_among(
    records: list[memoryview], offset: int, size: int, images: range | None
) -> list[memoryview]:
    """Return the images among the records that fill `size` bytes from `offset`."""
    if images is None:
        return records
    before = max(images.start - offset, 0) // _RECORD_BYTES
    after = max(offset + size - max(images.stop, offset), 0) // _RECORD_BYTES
    return records[before : len(records) - after]
