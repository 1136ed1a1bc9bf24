"""Seeded mutations of our own files end in the right records or a `FeedError`.

Where a mutation mends the outer checksum, or the format has none, it may give other records. It
then tests that the inner parsers raise nothing else.
"""

import contextlib
import json
import os
import struct
import zlib

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed import recordio
from raydata_feed.formats import files, manifest
from tests.files import MXNET_MAGIC, go_chunk, image_record, write_fluid, write_mxnet, write_tar
from tests.promises import read

pytestmark = pytest.mark.slow

CASES = int(os.environ.get("FUZZ_CASES", 400))
RECORDS = [b"", b"abc" * 30, MXNET_MAGIC * 2, bytes(range(100)), b"z"]
WORDS = [0, 1, 2, 3, 4, 2**7, 2**16, 2**29, 2**31 - 1, 2**31, 2**32 - 1]


def mutations(data):
    for seed in range(CASES):
        rng, changed = np.random.default_rng(seed), bytearray(data)
        at, size = int(rng.integers(len(data))), int(rng.integers(1, 12))
        match seed % 6:
            case 0 | 1:
                changed[at] ^= 1 << int(rng.integers(8))
            case 2:
                changed[at : at + 4] = struct.pack("<I", int(rng.choice(WORDS)))
            case 3:
                changed[at : at + size] = rng.bytes(int(rng.integers(12)))
            case 4:
                changed[at:at] = data[at - size : at]
            case 5:
                del changed[at:]
        yield bytes(changed)


def outcomes(path, load, variants):
    """Return what `load` gave for the variants it accepted. It must refuse a fair share."""
    results, refused = [], 0
    for data in variants:
        path.write_bytes(data)
        try:
            results.append((data, load()))
        except rf.FeedError as error:
            assert path.parent.name in str(error)
            refused += 1
    assert refused > CASES // 10
    return results


def paddle_file(path, kind, records=RECORDS):
    if isinstance(kind, int):
        path.write_bytes(go_chunk(records, kind))
        return path
    return write_fluid(path, records, kind)


def mended(chunk, is_go=False):
    """Return the chunk with a size and a checksum that match its body, even a damaged one."""
    chunk = bytearray(chunk.ljust(24, b"\0"))
    struct.pack_into("<I", chunk, 4 if is_go else 8, zlib.crc32(chunk[20:]))
    struct.pack_into("<I", chunk, 12 if is_go else 16, len(chunk) - 20)
    return bytes(chunk)


def every_kind():
    rows = range(6)
    return {
        "x": np.arange(12, dtype="u2").reshape(6, 2),
        "text": [f"é{n}" for n in rows],
        "nested": [[[n] * n, []] for n in rows],
    }


@pytest.mark.parametrize("kind", ["none", "snappy", 0, 1, 2])
def test_paddle_chunks(kind, tmp_path):
    path = paddle_file(tmp_path / "a", kind)
    original = path.read_bytes()

    def load():
        return list(recordio.read_records(path))

    for data, records in outcomes(path, load, mutations(original)):
        assert records == (RECORDS if data else [])
    variants = (mended(data, isinstance(kind, int)) for data in mutations(original))
    for _, records in outcomes(path, load, variants):
        assert records == RECORDS or kind in ("none", 0)


def test_tensor_records(tmp_path):
    tensors = [(np.arange(6).reshape(3, 2), [[0, 2], [0, 1, 3]]), (np.ones((1, 1), "f2"), [])]
    record, path = recordio.encode_tensors(tensors), tmp_path / "a"
    for data in mutations(record):
        with contextlib.suppress(rf.FeedError):
            again = recordio.encode_tensors(recordio.decode_tensors(data))
            assert recordio.encode_tensors(recordio.decode_tensors(again)) == again
    variants = (write_fluid(path, [record, data]).read_bytes() for data in mutations(record))
    for _, rows in outcomes(path, lambda: read(rf.read_recordio(path, names=["a", "b"])), variants):
        assert rows["a"][0] == [[[0, 1]], [[2, 3], [4, 5]]]


@pytest.mark.parametrize("beside", ["nothing", "idx", "manifest"])
def test_mxnet(beside, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "RANGE_BYTES", 64)
    records = [image_record([n, 2], payload) for n, payload in enumerate(RECORDS)]
    path = write_mxnet(tmp_path / "a.rec", records, index=beside == "idx")
    original, names = path.read_bytes(), ["label", "data"]
    if beside == "manifest":
        rf.index_recordio(path, names=names)
    for data, rows in outcomes(
        path, lambda: read(rf.read_recordio(path, names=names)), mutations(original)
    ):
        if beside == "manifest":
            assert rows["data"] == RECORDS
        elif beside == "idx" or len(data) >= len(original):
            assert len(rows["data"]) == len(RECORDS)


def test_an_mxnet_index(tmp_path):
    path = write_mxnet(tmp_path / "a.rec", RECORDS, index=True)
    index = path.with_suffix(".idx")
    for _, rows in outcomes(
        index, lambda: read(rf.read_recordio(path, names="x")), mutations(index.read_bytes())
    ):
        assert rows == {"x": RECORDS}


@pytest.mark.parametrize("target", ["shard", "manifest"])
def test_a_data_set(target, tmp_path):
    feed = rf.from_arrays(every_kind())
    (shard,) = feed.write_recordio(tmp_path, num_workers=0).shards
    path = tmp_path / (shard if target == "shard" else "manifest.json")
    for _, rows in outcomes(
        path, lambda: read(rf.read_recordio(tmp_path)), mutations(path.read_bytes())
    ):
        assert rows == read(feed)


def test_a_shard_whose_checksums_were_all_mended(tmp_path):
    (shard,) = (
        rf.from_arrays(every_kind())
        .write_recordio(tmp_path, num_workers=0, compressor="none")
        .shards
    )
    path, document = tmp_path / shard, json.loads((tmp_path / "manifest.json").read_text())
    del document["checksum"]

    def load():
        data = path.read_bytes()
        document["shards"][0]["chunks"][0][:2] = len(data), zlib.crc32(data[20:])
        (tmp_path / "manifest.json").write_bytes(manifest.sealed(document))
        return read(rf.read_recordio(tmp_path))

    for _, rows in outcomes(path, load, map(mended, mutations(path.read_bytes()))):
        assert [len(values) for values in rows.values()] == [6, 6, 6]


def test_a_manifest_whose_checksum_was_mended(tmp_path):
    rf.from_arrays(every_kind()).write_recordio(tmp_path, num_workers=0, rows_per_shard=3)
    path = tmp_path / "manifest.json"
    odd = [None, True, -1, 0, 1.5, 2**31, 2**63, 2**70, "", "O", "bytes", "mxnet", [], [[]], {}]

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key]) if isinstance(value[key], dict | list) else ()

    def variants(text):
        for seed in range(CASES):
            rng, document = np.random.default_rng(seed), json.loads(text)
            del document["checksum"]
            holder, key = (found := list(places(document)))[rng.integers(len(found))]
            holder[key] = odd[rng.integers(len(odd))]
            yield manifest.sealed(document)

    for _, rows in outcomes(
        path, lambda: read(rf.read_recordio(tmp_path)), variants(path.read_text())
    ):
        assert {len(values) for values in rows.values()} == {6}


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_tar(name, tmp_path):
    members = [(f"{'é' * 60 * n}{n}.{end}", b"7" * n) for n in (1, 2) for end in ("jpg", "txt")]
    path = write_tar(tmp_path / name, members, "w:gz" if name.endswith("gz") else "w")
    expected = read(rf.read_webdataset(path))
    original = path.read_bytes()[:9216]
    for _, rows in outcomes(path, lambda: read(rf.read_webdataset(path)), mutations(original)):
        if name.endswith("gz"):
            assert rows == expected
        # A plain archive has no checksum over data or long names, but no member may go missing.
        del rows["__key__"]
        assert sum(value is not None for values in rows.values() for value in values) == 4


def test_tar_headers_whose_checksum_was_mended(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("é" * 60 + ".jpg", b"7"), ("b.jpg", b"8")])
    original = path.read_bytes()

    def variants():
        for seed, header in enumerate(mutations(original[:512])):
            header = bytearray(header.ljust(512, b"\0")[:512])
            header[148:157] = b" " * 8 + b"xgLKSV015"[seed % 9 :][:1]
            header[148:155] = b"%06o\0" % sum(header)
            yield bytes(header) + original[512:]

    for _, rows in outcomes(path, lambda: read(rf.read_webdataset(path, "jpg")), variants()):
        assert rows["jpg"][-1] == b"8"
