import mmap
import os
import pickle
import re
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import raydata_feed as rf
from raydata_feed.shipping import Shipment
from raydata_feed.shipping.values import ABSENT, Restorer, Saver
from raydata_feed.sources.value_sample import sample_of_data_set
from raydata_feed.steps.fetch import Items
from raydata_feed.storage import mounts
from raydata_feed.usercode.function import UserCode
from raydata_feed.usercode.pickling import dumps, dumps_apart
from tests.promises import epochs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what is mapped")

VALUES = np.arange(2**22, dtype="int32").reshape(-1, 64)
VIEWS = {
    "whole": lambda m: m,
    "rows": lambda m: m[100:-7],
    "columns": lambda m: m[:, 3::2],
    "reversed": lambda m: m[::-2],
    "transposed": lambda m: m.T,
    "plain": lambda m: np.asarray(m).reshape(-1)[5:],
    "one column": lambda m: m.reshape(-1, 4)[:, 1],
    "other byte order": lambda m: m.view(">i4"),
    "unaligned": lambda m: m.reshape(-1).view("u1")[1:-255].view("i4").reshape(-1, 64),
    "windows": lambda m: np.lib.stride_tricks.sliding_window_view(m.reshape(-1), 9)[::8],
    "buffer": lambda m: np.frombuffer(m, "int64"),
    "tensor": lambda m: torch.from_numpy(m)[3:, ::2],
}


@pytest.fixture
def path(tmp_path):
    np.save(path := tmp_path / "a.npy", VALUES)
    return path


def sent(value):
    """Return the number of bytes that travel, and a function that receives them."""
    data, buffers = dumps_apart(value, "the value")
    return len(data) + sum(map(len, buffers)), partial(pickle.loads, data, buffers=buffers)


def replace(path):
    np.save(new := path.with_name("new.npy"), VALUES + 1)
    os.replace(new, path)


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_travels_as_its_place_in_the_file(path, name):
    view = VIEWS[name](np.load(path, mmap_mode="c"))
    size, receive = sent(view)
    assert size < 1000 and type(got := receive()) is type(view) and np.array_equal(got, view)


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        *((name, None) for name in ("whole", "columns", "other byte order", "unaligned", "tensor")),
        ("whole", "cast"),
        ("columns", "sequence"),
    ],
)
def test_from_arrays_never_copies_it_and_gives_what_a_copy_gives(path, name, schema):
    view = VIEWS[name](np.load(path, mmap_mode="c"))
    kinds = {"cast": rf.dense("int64", view.shape[1]), "sequence": rf.sequence("int64")}

    def feed_of(array):
        columns = {"x": array, "n": np.arange(len(array), dtype="uint16")}
        return rf.from_arrays(columns, schema=schema and {"x": kinds[schema]})

    def batched(feed):
        return feed.take(200).shuffle().batch(budget=1000, weight="x")

    tracemalloc.start()
    try:
        shipment = Shipment.of((feed := feed_of(view))._recipe, "the feed")
        batches = epochs(batched(feed))
        assert tracemalloc.get_traced_memory()[1] < VALUES.nbytes / 3
    finally:
        tracemalloc.stop()
    assert len(shipment.data) + sum(map(len, shipment.buffers)) < 2**18
    copied = feed_of(np.asarray(view).copy())
    assert batches == epochs(batched(copied))
    received = rf.Feed(pickle.loads(shipment.data, buffers=shipment.buffers))
    assert epochs(batched(received.select("x"))) == epochs(batched(copied.select("x")))
    with batched(feed).loader(0) as ours, batched(copied).loader(0) as theirs:
        assert ours.state_dict() == theirs.state_dict() and len(ours) == len(batches)


def test_sequences_in_a_memmap_are_cast_as_they_are_read(path):
    items, offsets = np.load(path, mmap_mode="r").reshape(-1), [0, 3, 3, 70, VALUES.size]
    schema = {"ids": rf.sequence("uint8")}
    feed = rf.from_arrays({"ids": rf.Ragged(items, offsets)}, schema=schema)
    assert sent(feed._recipe)[0] < 5000
    batch = feed.take(3).batch(budget=70, weight="ids").batch_at(0)["ids"]
    assert batch.to_list() == [[0, 1, 2], [], list(range(3, 70))] and batch.values.dtype == "uint8"
    with pytest.raises(rf.SchemaError, match="row 3"):
        feed.batch(4).batch_at(0)


def test_the_receiver_sees_the_programs_writes_and_keeps_its_own(path):
    for mode, is_copied in ("r+", False), ("c", True):
        mapped = np.load(path, mmap_mode=mode)
        mapped[9000, 0] -= 1
        size, receive = sent(mapped)
        got = receive()
        assert (size > VALUES.nbytes) == is_copied and np.array_equal(got, mapped)
        got[0] = -1
        assert np.array_equal(np.load(path)[0], VALUES[0])
    assert not sent(np.load(path, mmap_mode="r"))[1]().flags.writeable


@pytest.mark.parametrize("change", [os.unlink, replace, lambda p: p.rename(p.with_name("b"))])
def test_the_receiver_sees_the_mapped_file_whatever_becomes_of_its_path(path, change):
    _, before = sent(mapped := np.load(path, mmap_mode="r"))
    change(path)
    assert np.array_equal(before(), VALUES) and np.array_equal(sent(mapped)[1](), VALUES)


def test_a_cut_file_is_an_error_and_no_crash(path):
    _, receive = sent(mapped := np.load(path, mmap_mode="r"))
    feed = rf.from_arrays({"x": mapped}).shuffle().batch(8)
    os.truncate(path, 4096)
    for action in receive, partial(feed.batch_at, 0), partial(sent, mapped):
        with pytest.raises(rf.FeedError, match=r"a\.npy has only 4,096 bytes"):
            action()


def test_another_node_needs_the_same_data_at_the_path(path, monkeypatch):
    readable, writable = (sent(np.load(path, mmap_mode=mode))[1] for mode in ("r", "r+"))
    monkeypatch.setattr(mounts, "this_node", lambda: ("another",))
    assert np.array_equal(writable(), VALUES)
    os.utime(path, (1, 1))
    assert np.array_equal(readable(), VALUES)
    with pytest.raises(rf.DataError, match="another file there"):
        writable()
    _, fixed = sent(np.array(np.load(path, mmap_mode="r")))
    replace(path)
    with pytest.raises(rf.DataError, match="another file there"):
        readable()
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"cannot see it.*np\.array\(\)"):
        readable()
    assert np.array_equal(fixed(), VALUES)


def test_a_function_and_a_global_carry_the_path_but_a_result_carries_values(path):
    mapped = np.load(path, mmap_mode="r+")
    size, receive = sent(UserCode(lambda row: mapped[row], "map"))
    assert size < 5000 and np.array_equal(receive().fn(7), VALUES[7])
    assert len(dumps(mapped[:100], "a result")) > VALUES[:100].nbytes
    saved = Saver(5000).save("TABLE", {"rows": mapped})
    Restorer().restored(ABSENT, saved)["rows"][0, 0] = -5
    assert mapped[0, 0] == -5


class Rows:
    def __init__(self, array):
        self.array = array

    def __len__(self):
        return 6

    def __getitem__(self, row):
        return {"x": self.array[row]}


def maps_of(name, sample):
    return {**sample, "maps": Path("/proc/self/maps").read_text().count(name)}


def test_a_real_reader_maps_the_file(path):
    mapped = np.load(path, mmap_mode="r")
    parts = rf.from_arrays({"x": mapped[:, ::2]}).take(6), rf.from_items(Rows(mapped[6:, ::2]))
    feed = rf.mix(list(parts), [1, 1]).map(partial(maps_of, path.name)).batch(12)
    with feed.loader(1) as loader:
        path.unlink()
        (batch,) = loader
    assert sorted(batch["x"].tolist()) == VALUES[:12, ::2].tolist() and batch["maps"].min() == 2


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_the_sample_of_a_data_set_reads_little_of_its_file(tmp_path, wrap):
    mapped = np.memmap(tmp_path / "large", "int32", "w+", shape=(2**21, 1024))
    mapped.base.madvise(mmap.MADV_RANDOM)  # Otherwise the system reads ahead.
    before = sample_of_data_set(Rows(wrap(mapped)))
    resident = Path("/proc/self/smaps").read_text().partition(f"{tmp_path}/large")[2]
    assert int(re.search(r"Rss: +(\d+) kB", resident)[1]) < 2**18
    mapped[-1, -1] = 1
    assert sample_of_data_set(Rows(wrap(mapped))) != before


@pytest.mark.parametrize(
    "item", [lambda v: v, lambda v: (np.asarray(v), 1), lambda v: {"x": torch.from_numpy(v)}]
)
def test_a_list_of_slices_travels_as_their_places(path, item):
    whole = np.load(path, mmap_mode="c")
    data = dumps(Items([item(part) for part in np.split(whole, 256)]), "the items")
    assert len(data) < 2**16
    np.testing.assert_equal(
        sample_of_data_set([pickle.loads(data)[255]]), sample_of_data_set([item(whole[-256:])])
    )
