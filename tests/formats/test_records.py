import gzip
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import torch

import raydata_feed as rf
from raydata_feed import recordio
from raydata_feed.formats import damage, files, fluid
from tests.files import MXNET_MAGIC, go_chunk, names_in, write_fluid, write_mxnet
from tests.processes import run_python


def random_records(rng, count, longest):
    words = [MXNET_MAGIC, fluid.MAGIC, b"snappy\0", bytes(50), b"x"]
    return [
        b"".join(words[n] if n < 5 else rng.bytes(n) for n in rng.integers(0, 9, size))
        for size in rng.integers(0, longest, count)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_any_records_come_back_from_any_dialect(seed, tmp_path, monkeypatch):
    rng, path = np.random.default_rng(seed), tmp_path / "a"
    records = random_records(rng, 30, [3, 40, 4000][seed % 3])
    monkeypatch.setattr(files, "RANGE_BYTES", 4 * int(rng.integers(2, 200)) * 20 ** (seed % 3 // 2))
    monkeypatch.setattr(files, "_PEEK", 8)
    write_fluid(path, records, ["none", "snappy"][seed % 2], int(rng.integers(1, 12)))
    assert list(recordio.read_records(path)) == records
    path.write_bytes(b"".join(go_chunk(records[10 * n : 10 * n + 10], n) for n in range(3)))
    assert list(recordio.read_records(path)) == records
    assert list(recordio.read_records(write_mxnet(path, records))) == records


def test_a_file_appears_only_when_its_writer_closes_well(tmp_path):
    path = write_fluid(tmp_path / "a", [b"old"])
    writer = recordio.Writer(path, max_num_records=1)
    with pytest.raises(OSError, match="the user's own") as caught, writer:
        writer.write(b"new")
        raise OSError("the user's own")
    assert not isinstance(caught.value, rf.FeedError)
    assert (names_in(tmp_path), list(recordio.read_records(path))) == (["a"], [b"old"])
    with pytest.raises(rf.ArgumentError, match="closed"):
        writer.write(b"late")


def test_a_writer_copies_a_buffer_that_is_filled_again(tmp_path):
    buffer = bytearray(1)
    write_fluid(tmp_path / "a", (buffer for buffer[0] in range(3)))
    assert list(recordio.read_records(tmp_path / "a")) == [b"\0", b"\1", b"\2"]


def test_a_writer_ends_a_chunk_before_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(fluid, "LARGEST_BODY", 100)
    monkeypatch.setattr(damage, "LARGEST_CHUNK", 100)
    records = [bytes([n]) * 40 for n in range(9)]
    assert list(recordio.read_records(write_fluid(tmp_path / "a", records, "none"))) == records
    with pytest.raises(rf.ArgumentError, match="under 100"):
        write_fluid(tmp_path / "a", [bytes(100)])


def test_tensors_of_any_layout_are_stored_by_value():
    array = np.arange(6, dtype=">i4").reshape(2, 3).T
    record = recordio.encode_tensors([(array, [np.array([0, 1, 3])]), (torch.ones(2), None)])
    (first, lod), (second, none) = recordio.decode_tensors(record)
    assert (first.tolist(), lod, second.tolist(), none) == (array.tolist(), [[0, 1, 3]], [1, 1], [])
    assert first.flags.writeable and first.flags.aligned


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: recordio.encode_tensors([np.zeros(2)]), "pair"),
        (lambda p: recordio.encode_tensors([(np.zeros(2), [0, 2])]), "each level"),
        (lambda p: recordio.encode_tensors([(np.zeros(3), [[1, 2]])]), "rise from 0 to its 3"),
        (lambda p: recordio.encode_tensors([(np.zeros(3, "u2"), [])]), "uint16"),
        (lambda p: recordio.decode_tensors(b"text"), "claims"),
        (lambda p: recordio.decode_image_record(b"short"), "too short"),
        (lambda p: recordio.Writer(p / "a", "gzip"), "'none', 'snappy'"),
        (lambda p: recordio.Writer(p / "none" / "a"), "none/a cannot be written"),
        (lambda p: write_fluid(p / "a", ["text"]), "bytes, not str"),
        (lambda p: recordio.read_records(p / "none"), "does not exist"),
        (lambda p: list(recordio.read_records(__file__)), "no RecordIO file"),
        (lambda p: recordio.read_record_at(write_mxnet(p / "a", [bytes(9)]), 4), "offset 4"),
        (lambda p: recordio.read_index(__file__), "line 1 "),
    ],
)
def test_mistakes_are_named(call, message, tmp_path):
    with pytest.raises(rf.FeedError, match=message):
        call(tmp_path)


def test_an_index_as_windows_saves_it(tmp_path):
    (tmp_path / "a.idx").write_bytes("\ufeff7\t0\r\n\r\nnaïve key\t12\rz\t4".encode())
    assert recordio.read_index(tmp_path / "a.idx") == {"7": 0, "naïve key": 12, "z": 4}


def chunk(body, compressor, records=1, is_go=False):
    words = (zlib.crc32(body), compressor, len(body))
    return (
        fluid.MAGIC
        + struct.pack("<4I", *((*words, records) if is_go else (records, *words)))
        + body
    )


def tensor(dims, levels=b"\0" * 8):
    desc = b"\x08\x05" + b"".join(b"\x10" + dim for dim in dims)
    return struct.pack("<II", 1, 0) + levels + struct.pack("<II", 0, len(desc)) + desc


VAST = b"\xff" * 7 + b"\x7f"


@pytest.mark.parametrize(
    "data",
    [
        fluid.MAGIC + struct.pack("<4I", 1, 0, 0, 2**31),
        chunk(bytes(8), 0, records=2**23),
        chunk(gzip.compress(bytes(2**25 + 4), mtime=0), 2, records=2**23 + 1, is_go=True),
        chunk(b"\xff\xff\xff\x7f", 0),
        chunk(b"snappy\0\x01\x00\x05" + bytes(4) + b"\xff\xff\xff\xff\x07", 1),
        chunk(gzip.compress(bytes(2**25), mtime=0)[:-4] + struct.pack("<I", 4), 2, is_go=True),
        chunk(gzip.compress(bytes(4), mtime=0)[:-4] + b"\xff" * 4, 2, is_go=True),
        chunk(b"\xff\x06\0\0sNaPpY\0\x09\0\0" + bytes(4) + b"\xff\xff\xff\xff\x07", 1, is_go=True),
        MXNET_MAGIC + struct.pack("<I", 2**29 - 1),
        *(
            chunk(struct.pack("<I", len(record)) + record, 0)
            for record in (
                b"\xff" * 4,
                tensor([b"\xff\xff\xff\x7f"]),
                tensor([VAST, b"\0"]),
                tensor([b"\xff\xff\xff\x7f", b"\0"]),
                tensor([b"\xff" * 9 + b"\x01"]),
                tensor([], struct.pack("<Q", 2**60)),
                tensor([], struct.pack("<QQ", 1, 2**60)),
            )
        ),
    ],
    ids=lambda data: f"{zlib.crc32(data):x}",
)
def test_a_vast_claim_is_refused_before_anything_is_allocated(data, tmp_path):
    (tmp_path / "a").write_bytes(data)
    rf.read_recordio(write_fluid(tmp_path / "warm", [b"x"]), names="x").batch(1).batch_at(0)
    tracemalloc.start()
    try:
        with pytest.raises(rf.DataError, match=r"/a is damaged at offset 0"):
            rf.read_recordio(tmp_path / "a", names="x", records="tensors").batch(1).batch_at(0)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_records_need_no_ray(tmp_path):
    code = """if True:
        import sys
        import raydata_feed as rf
        with rf.recordio.Writer("a") as writer:
            writer.write(b"x")
        print(list(rf.recordio.read_records("a")), "ray" in sys.modules)
    """
    assert run_python("-c", code, cwd=tmp_path).stdout.strip() == "[b'x'] False"
