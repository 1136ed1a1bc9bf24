"""Files as other programs write them, and ways to damage and compare files."""

import gzip
import io
import struct
import tarfile
import zlib
from pathlib import Path

import cramjam
import numpy as np

from raydata_feed import recordio

GOLDEN = Path(__file__).parent / "formats" / "golden"
MXNET_MAGIC = bytes.fromhex("0a23d7ce")


def write_fluid(path, records, compressor="snappy", max_num_records=1000):
    path.parent.mkdir(parents=True, exist_ok=True)
    with recordio.Writer(path, compressor, max_num_records) as writer:
        for record in records:
            writer.write(record)
    return path


def go_chunk(records, compressor):
    body = b"".join(struct.pack("<I", len(record)) + record for record in records)
    body = bytes(
        [bytes, cramjam.snappy.compress, lambda b: gzip.compress(b, mtime=0)][compressor](body)
    )
    header = struct.pack("<5I", 0x01020304, zlib.crc32(body), compressor, len(body), len(records))
    return header + body


def write_mxnet(path, records, index=False):
    data, lines = bytearray(), []
    for key, record in enumerate(records):
        lines.append(f"{key}\t{len(data)}\n")
        words = np.frombuffer(record, "<u4", len(record) // 4)
        cuts = (np.flatnonzero(words == 0xCED7230A) * 4).tolist()
        parts = [record[a + 4 : b] for a, b in zip([-4, *cuts], [*cuts, None], strict=True)]
        flags = [1, *[2] * (len(parts) - 2), 3] if cuts else [0]
        for flag, part in zip(flags, parts, strict=True):
            data += MXNET_MAGIC + struct.pack("<I", flag << 29 | len(part))
            data += part + bytes(-len(part) % 4)
    path.write_bytes(data)
    if index:
        path.with_suffix(".idx").write_text("".join(lines))
    return path


def image_record(label, payload):
    if np.ndim(label):
        return struct.pack("<IfQQ", len(label), 0, 0, 0) + np.float32(label).tobytes() + payload
    return struct.pack("<IfQQ", 0, label, 0, 0) + payload


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def flip(path, offset, bit=0):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 1 << bit
    Path(path).write_bytes(data)


def contents(written):
    return [Path(path).read_bytes() for path in written.shards]


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())
