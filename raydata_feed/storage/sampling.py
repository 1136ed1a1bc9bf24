"""A cheap sample of some files' bytes, which tells different data from data that has moved."""

import hashlib
from collections.abc import Sequence

from raydata_feed.storage.file import File, each_of

_FILES = 16
_BYTES = 48 * 1024


def content_sample(files: Sequence[File]) -> str:
    """Return a hex digest of at most 48 KiB of the files' bytes, whatever their paths.

    Saved state of version 2 holds this digest, so its definition must not change:

    - Of n files, k = min(n, 16) are sampled: those at `i * (n - 1) // (k - 1)` for i below k.
    - Each has a share of 49,152 // k bytes. A file that fits its share is taken whole. Of a larger
      one, three ranges of `r = share // 3` bytes are taken, at the offsets 0, `(size - r) // 2`
      and `size - r`.
    - The digest is the SHA-256 of each sampled file's size, as a little-endian `u64`, followed by
      the bytes that were taken from it.

    It raises as any read does, if a sampled file is gone or has changed since the feed was built.
    """
    chosen = [files[index] for index in spread(len(files), _FILES)]

    def sample(file: File) -> bytes:
        share = _BYTES // len(chosen)
        if file.size <= share:
            return file.read()
        size = share // 3
        with file.open() as handle:
            offsets = 0, (file.size - size) // 2, file.size - size
            return b"".join(handle.read_at(size, offset) for offset in offsets)

    digest = hashlib.sha256()
    samples = each_of(sample, chosen, any(file.is_remote for file in chosen))
    for file, data in zip(chosen, samples, strict=True):
        digest.update(file.size.to_bytes(8, "little") + data)
    return digest.hexdigest()


def spread(count: int, most: int) -> list[int]:
    """Return up to `most` evenly spaced indices below `count`, with the first and the last."""
    taken = min(count, most)
    return [number * (count - 1) // max(taken - 1, 1) for number in range(taken)]
