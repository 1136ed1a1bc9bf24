"""Files from the original writers read bit for bit, and ours writes the same bytes."""

import json
from itertools import count, pairwise, takewhile

import numpy as np
import pytest

from raydata_feed import recordio
from tests.files import GOLDEN, write_fluid, write_mxnet

NOTES = {
    path.stem: json.loads(path.read_text()) | {"folder": path.parent}
    for path in sorted(GOLDEN.glob("*/*.json"))
    if path.parent.name in ("mxnet", "paddle")
}


def those(test):
    names = [name for name, note in NOTES.items() if test(note)]
    assert names
    return pytest.mark.parametrize("name", names)


def load(name):
    note = NOTES[name]
    return note["folder"] / note["file"], np.load(note["folder"] / f"{name}.npz")


def pieces(data, offsets):
    return [data[start:stop].tobytes() for start, stop in pairwise(offsets)]


def tensors_of(values):
    def lod(key):
        keys = takewhile(values.__contains__, (f"{key}_lod{level}" for level in count()))
        return [values[key].tolist() for key in keys]

    return [
        [(values[f"r{i}_t{j}"], lod(f"r{i}_t{j}")) for j in range(tensors)]
        for i, tensors in enumerate(values["tensors_per_record"])
    ]


def bits(tensors):
    return [(array.dtype, array.shape, array.tobytes(), lod) for array, lod in tensors]


@those(lambda note: note["kind"] == "tensors")
def test_tensor_records(name):
    path, values = load(name)
    found = [bits(recordio.decode_tensors(record)) for record in recordio.read_records(path)]
    assert found == list(map(bits, tensors_of(values)))


@those(lambda note: note["kind"] != "tensors")
def test_byte_records(name):
    path, values = load(name)
    assert list(recordio.read_records(path)) == pieces(values["data"], values["offsets"])


@those(lambda note: note.get("dialect") == "fluid")
def test_our_writer_makes_the_same_file(name, tmp_path):
    (path, values), note = load(name), NOTES[name]
    if note["kind"] == "tensors":
        records = list(map(recordio.encode_tensors, tensors_of(values)))
    else:
        records = pieces(values["data"], values["offsets"])
    compressor = ["none", "snappy"][note["compressor"]]
    ours = write_fluid(tmp_path / "a", records, compressor, note["max_num_records"])
    assert list(recordio.read_records(ours)) == list(recordio.read_records(path))
    # Compressed bytes depend on the version of snappy.
    if not any(flag for chunk in note["chunks"] for flag, *_ in chunk.get("blocks", ())):
        assert ours.read_bytes() == path.read_bytes()
    else:
        assert ours.stat().st_size == pytest.approx(path.stat().st_size, rel=0.25)


@those(lambda note: note.get("indexed"))
def test_mxnet_records_by_key(name, tmp_path):
    path, values = load(name)
    index = recordio.read_index(path.with_suffix(".idx"))
    assert list(index.items()) == list(zip(values["keys"], values["positions"], strict=True))
    records = [recordio.read_record_at(path, offset) for offset in index.values()]
    assert records == pieces(values["data"], values["offsets"])
    assert write_mxnet(tmp_path / "a.rec", records).read_bytes() == path.read_bytes()


@those(lambda note: note["kind"] == "irheader")
def test_mxnet_image_headers(name):
    path, values = load(name)
    images = list(map(recordio.decode_image_record, recordio.read_records(path)))
    for field in ("flag", "id", "id2"):
        assert [getattr(image, field) for image in images] == values[field].tolist()
    labels = pieces(values["label_data"], values["label_offsets"])
    assert [image.label.tobytes() for image in images] == labels
    assert [i.data for i in images] == pieces(values["payload_data"], values["payload_offsets"])
