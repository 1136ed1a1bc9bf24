import itertools
import random

import numpy as np
import pytest

import raydata_feed as rf
from tests.processes import CallCounter
from tests.promises import check_promises, epochs, read


def samples(shard):
    for n in range(shard * 37 % 101):
        yield {"n": 1000 * shard + n, "noise": random.random() + np.random.rand()}


def batches(shard):
    for size in (30, 0, 7, 300 * (shard % 2)):
        yield {"n": np.arange(size) + shard, "text": ["a" * shard] * size}


def test_one_shard():
    check_promises(rf.from_generator(lambda: samples(2)).batch(16), rows=74)


def test_many_shards_come_in_order():
    feed = rf.from_generator(samples, range(5))
    check_promises(feed.batch(40), readers=(3,), rows=168)
    assert read(feed)["n"] == [row["n"] for shard in range(5) for row in samples(shard)]
    assert feed.num_rows is None


def test_shuffled_shards_larger_than_the_window():
    feed = rf.from_generator(samples, range(20)).shuffle(window_bytes=20_000).batch(150)
    check_promises(feed, rows=sum(shard * 37 % 101 for shard in range(20)))


def test_batches():
    feed = rf.from_generator(batches, range(3), batched=True)
    assert feed.schema == {"n": rf.dense("int64"), "text": rf.text()}
    check_promises(feed.shuffle().batch(64), rows=411)


@pytest.mark.parametrize("batched", [False, True])
def test_a_generator_may_reuse_its_buffer(batched):
    def refill():
        buffer = np.zeros(1, np.int64)
        for buffer[0] in range(5):
            yield (buffer,)

    values = read(rf.from_generator(refill, names=["x"], batched=batched))["x"]
    assert np.ravel(values).tolist() == [0, 1, 2, 3, 4]


def test_an_endless_generator():
    feed = rf.from_generator(lambda: ({"n": n} for n in itertools.count()))
    assert feed.batch(10).batch_at(30)["n"][0] == 300
    check_promises(feed.take(45).shuffle().batch(10), readers=(), rows=45)


def test_each_shard_is_opened_once_an_epoch_and_a_resume_skips_the_finished(tmp_path):
    opened = CallCounter(tmp_path / "opened")

    def rows(shard):
        opened.add(shard)
        return ({"n": n} for n in range(1000))

    feed = rf.from_generator(rows, range(10)).batch(100)
    with feed.loader(2) as loader:
        states = [loader.state_dict() for _ in loader]
    assert sorted(opened.values()) == [0, *range(10)]  # The probe opens the first once more.
    opened.clear()
    with feed.loader(0) as loader:
        loader.load_state_dict(states[84])
        assert len(list(loader)) == 15
    assert opened.values() == [0, 8, 9]


def test_an_exception_names_the_shard_and_row():
    def rows(shard):
        yield from [{"n": 1}] * 70
        if shard == "b.txt":
            raise KeyError("oops")

    with pytest.raises(KeyError, match=r"row 70 of shard 'b.txt'"):
        epochs(rf.from_generator(rows, ["a.txt", "b.txt"]).batch(8), num_workers=1)


def test_a_generator_that_cannot_repeat_is_refused():
    once = samples(2)
    with pytest.raises(rf.ArgumentError, match="parentheses"):
        rf.from_generator(once)
    with pytest.raises(rf.ArgumentError, match="same iterator"):
        read(rf.from_generator(lambda: once))
    source = iter(range(100))
    with pytest.raises(rf.DataError, match=r"other values.*make iterators inside the function"):
        epochs(rf.from_generator(lambda: ({"n": n} for n in source)).batch(9))
    declared = {"names": ["n"], "schema": {"n": "int64"}}  # So no probe uses up the first rows.
    loader = rf.from_generator(lambda: ((n,) for n in source), **declared).batch(9).loader(0)
    assert list(loader)
    with pytest.raises(rf.DataError, match="began with no row"):
        list(loader)
    with pytest.raises(rf.ArgumentError, match="fixed order"):
        rf.from_generator(samples, {"a", "b"})


@pytest.mark.parametrize("shard", [str, lambda path: {"path": path, "weight": 1}])
def test_state_knows_the_shards_but_not_their_folder(shard):
    def loader(*paths):
        return rf.from_generator(samples, list(map(shard, paths))).batch(2).loader(0)

    state = loader("/a/en/train", "/a/de/train").state_dict()
    loader("/b/c/en/train", "/b/c/de/train").load_state_dict(state)
    with pytest.raises(rf.StateError, match="data"):
        loader("/a/de/train", "/a/en/train").load_state_dict(state)
