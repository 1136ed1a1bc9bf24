import numpy as np
import pytest

import raydata_feed as rf
from tests.promises import ids_of, numbers, write_parquet

pytestmark = pytest.mark.slow

ROWS, LABELS, BATCH = 320_000, 10, 256
WINDOW = ROWS * 8 // 100


def sorted_labels(tmp_path, chunks_in_window):
    labels = {"label": np.arange(ROWS) * LABELS // ROWS}
    return rf.read_parquet(write_parquet(tmp_path / "a", labels, ROWS // 100 // chunks_in_window))


def distance(feed):
    """The mean total variation between a batch's labels and the data's."""
    counts = [np.bincount(b["label"], minlength=LABELS) for b in feed.batch(BATCH).loader(0)]
    return np.abs(np.array(counts) / BATCH - 1 / LABELS).sum(axis=1).mean() / 2


def test_sorted_data_of_100_windows_mixes_almost_as_a_uniform_shuffle_does(tmp_path):
    feed = sorted_labels(tmp_path, 32)
    assert distance(feed) > 0.89
    assert distance(feed.shuffle(window_bytes=WINDOW)) < 1.5 * distance(feed.shuffle())


def test_a_window_of_few_chunks_warns_and_its_advice_helps(tmp_path):
    feed = sorted_labels(tmp_path, 2)
    with pytest.warns(rf.FeedWarning, match="only about 2 of the 200 chunks") as caught:
        assert distance(feed.shuffle(window_bytes=WINDOW)) > 0.5
    advised = int(str(caught[0].message).split("window_bytes=")[1].split(")")[0])
    assert distance(feed.shuffle(window_bytes=advised)) < 0.2


def test_one_long_shard_warns():
    feed = rf.from_generator(lambda: ({"n": n} for n in range(1000)))
    with pytest.warns(rf.FeedWarning, match="only 1 shard"):
        list(feed.shuffle(window_bytes=8192).batch(10).loader(0))


def test_many_shards_take_turns():
    feed = rf.from_generator(lambda label: [{"label": label}] * 3000, range(LABELS))
    assert distance(feed.shuffle(window_bytes=40_000)) < 0.1


def test_data_that_fits_the_window_is_shuffled_as_arrays_are(tmp_path):
    parquet = rf.read_parquet(write_parquet(tmp_path / "a", {"n": np.arange(500)}, 30))
    shards = rf.from_generator(lambda n: [{"n": n}], range(500))
    expected = ids_of(numbers(500).shuffle(3).batch(64).loader(0))
    assert ids_of(parquet.shuffle(3, full=True).batch(64).loader(0)) == expected
    (batch,) = shards.shuffle(3).batch(500).loader(0)
    assert abs(np.corrcoef(batch["n"], np.arange(500))[0, 1]) < 0.15


def test_a_loader_refuses_a_full_shuffle_that_it_cannot_give(tmp_path):
    with pytest.raises(rf.ArgumentError, match="full=True"):
        sorted_labels(tmp_path, 8).shuffle(window_bytes=WINDOW, full=True).batch(1).loader(0)
