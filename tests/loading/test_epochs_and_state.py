import itertools
import json
import time
import warnings

import numpy as np
import pytest

import raydata_feed as rf
from tests.promises import epochs, ids_of, numbers, record, write_parquet

FEED = numbers(20).shuffle().batch(6)
RUN = epochs(FEED, 4)


def test_two_plain_loops_give_two_orders():
    """Pitfall 2."""
    loader = FEED.loader(0)
    first, second = ids_of(loader), ids_of(loader)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(20))
    assert (loader.epoch, loader.step, len(loader)) == (2, 0, 4)


def test_delays_and_reader_counts_change_nothing():
    """Pitfalls 3, 4 and 5."""

    def dawdle(row):
        time.sleep(time.perf_counter_ns() % 5 / 2000)
        return row

    feed = numbers(203).map(dawdle).filter(lambda row: row["n"] % 9).shuffle().batch(10)
    runs = [epochs(feed, 1, readers, rank=1, world_size=2) for readers in (0, 1, 3, 3)]
    assert len(runs[0]) == 18
    assert runs == [runs[0]] * 4


@pytest.mark.parametrize("readers", [0, 1])
def test_a_for_after_a_break_starts_the_next_epoch_and_ends_the_older_iterator(readers):
    with FEED.loader(readers) as loader:
        older = iter(loader)
        next(older)
        assert (loader.epoch, loader.step) == (0, 1)
        iter(loader)  # One that is never started uses no epoch up.
        assert list(map(record, loader)) == RUN[4:8]
        assert list(older) == []
        loader.set_epoch(3)
        assert list(map(record, loader)) == RUN[12:]
        loader.set_epoch(0)
        assert list(map(record, itertools.islice(loader.cycle(), 14))) == RUN[:14]


def test_stop_on_four_ranks_and_resume_on_two():
    """Pitfall 6."""
    states = []
    for rank in range(4):
        loader = FEED.loader(0, rank=rank, world_size=4)
        list(itertools.islice(loader, 2))
        states.append(loader.state_dict())
    assert states == [states[0]] * 4
    shares = []
    for rank in range(2):
        with FEED.loader(2, rank=rank, world_size=2) as loader:
            loader.load_state_dict(states[0])
            shares.append([record(batch)[3] for batch in itertools.islice(loader.cycle(), 6)])
    assert [a + b for a, b in zip(*shares, strict=True)] == [rows for *_, rows in RUN[2:8]]


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_saving_before_on_and_after_the_last_batch(sets_epoch):
    """Pitfall 10."""
    loader = FEED.loader(0)
    states = [loader.state_dict() for _ in loader]
    for done, state in [(3, states[2]), (4, states[3]), (4, loader.state_dict())]:
        resumed, rest = FEED.loader(0), []
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        for epoch in range(resumed.epoch, 4):
            if sets_epoch:
                resumed.set_epoch(epoch)
            rest += map(record, resumed)
        assert rest == RUN[done:]


@pytest.mark.parametrize("readers", [0, 1])
@pytest.mark.parametrize("taken", [0, 1])
def test_a_late_load_takes_effect(readers, taken):
    """Pitfall 11."""
    saved = FEED.loader(0)
    list(itertools.islice(saved.cycle(), 6))
    with FEED.loader(readers) as loader:
        running = iter(loader)
        list(itertools.islice(running, taken))
        loader.load_state_dict(saved.state_dict())
        assert list(map(record, running)) == RUN[6:8]
        assert list(map(record, loader)) == RUN[8:12]


def test_set_epoch_with_another_epoch_drops_a_restored_position():
    loader = FEED.loader(0)
    loader.load_state_dict({**loader.state_dict(), "step": 1, "place": 6})
    loader.set_epoch(1)
    assert list(map(record, loader)) == RUN[4:8]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (numbers(21).shuffle().batch(6), "data"),
        (numbers(20).shuffle(1).batch(6), "seed=1.*seed=0"),
        (numbers(20).shuffle().batch(5), "size=5.*size=6"),
        (numbers(20).shuffle().map(dict).batch(6), r"map\(dict\)"),
        (numbers(20).take(19).shuffle().batch(6), "take"),
    ],
)
def test_the_state_of_another_feed_is_refused(other, message):
    with pytest.raises(rf.StateError, match=message):
        other.loader(0).load_state_dict(FEED.loader(0).state_dict())


@pytest.mark.parametrize("change", [{"version": 3}, {"step": -1}, {"epoch": "1"}, {"feed": None}])
def test_malformed_state_is_refused(change):
    with pytest.raises(rf.StateError):
        FEED.loader(0).load_state_dict(FEED.loader(0).state_dict() | change)


def test_state_stays_small():
    feed = rf.from_arrays({"文" * 500: np.arange(9)}).select("文" * 500)
    for _ in range(100):
        feed = feed.map(dict)
    assert len(json.dumps(feed.shuffle(2**64 - 1).batch(2).loader(0).state_dict())) < 1000


def test_length_is_a_type_error_when_only_reading_can_tell():
    loader = numbers(9).filter(len).batch(2).loader(0)
    with pytest.raises(TypeError, match="only reading") as caught:
        len(loader)
    assert isinstance(caught.value, rf.FeedError)
    assert loader
    assert len(numbers(9).batch(2, drop_last=True).loader(0)) == 4


@pytest.mark.parametrize("feed", [numbers(9), numbers(9).filter(len)])
def test_batch_at_past_the_end(feed):
    with pytest.raises(IndexError, match="step 5"):
        feed.batch(2).batch_at(5)


def test_a_closed_loader_says_so_and_can_still_be_saved():
    with FEED.loader(0) as loader:
        running = iter(loader)
        next(running)
    assert loader.state_dict()["step"] == 1
    with pytest.raises(rf.ReaderError, match="closed"):
        next(running)


@pytest.mark.parametrize("readers", [0, 1])
def test_a_batch_belongs_to_its_consumer(readers, tmp_path):
    """Pitfall 18."""
    columns = {"x": np.ones(40_000), "ids": [[1]] * 40_000}
    for feed in (rf.from_arrays(columns), rf.read_parquet(write_parquet(tmp_path / "a", columns))):
        loader = feed.cache().batch(20_000).loader(readers, framework="torch")
        with loader, warnings.catch_warnings(action="error"):
            for batch in itertools.islice(loader.cycle(), 6):
                assert batch["x"].sum() == batch["ids"].values.sum() == batch["ids"].offsets[0][-1]
                assert batch["x"].sum() == batch.valid.sum() == 20_000
                for tensor in (
                    batch["x"],
                    batch["ids"].values,
                    *batch["ids"].offsets,
                    batch.row_ids,
                ):
                    tensor.fill_(-1)


def test_set_epoch_moves_a_cycle_without_ending_it():
    loader = FEED.loader(0)
    endless = loader.cycle()
    next(endless)
    loader.set_epoch(2)
    assert list(map(record, itertools.islice(endless, 6))) == RUN[8:14]
