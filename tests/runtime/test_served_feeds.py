"""What the ranks of a served feed read. The service runs in this process, with fake readers."""

import json
from itertools import islice

import numpy as np
import pytest

import raydata_feed as rf
from tests.promises import epochs, numbers, record, write_parquet
from tests.runtime.ranks import alone, in_step
from tests.samples import lengths_of, token_shard, tokens
from tests.teachers.echo import sentences

pytestmark = pytest.mark.usefixtures("local_session")


def test_no_rank_is_waited_for_and_memory_stays_bounded(tmp_path, served):
    """One runs ahead alone, one starts late, and one leaves and rejoins."""
    rng = np.random.default_rng(0)
    columns = {"n": np.arange(240), "x": [rng.bytes(2200) for _ in range(240)]}
    path = write_parquet(tmp_path / "a.parquet", columns, 3)
    feed = rf.read_parquet(path).filter(lambda row: row["n"] % 3)
    feed = feed.shuffle(window_bytes=100_000).batch(15)
    expected, held = alone(feed, 3), []
    service, (ahead, late, leaving) = served(feed, 3, prefetch_bytes=100_000)
    assert list(map(record, islice(leaving, 5))) == expected[2][:5]
    state = leaving.state_dict()
    leaving.close()
    for batch, wanted in zip(ahead, expected[0], strict=True):
        assert record(batch) == wanted
        held.append(service.stats(show=False)["bytes_ahead"])
    assert 0 < max(held) < 100_000 * 2 + 2 * 110_000
    with rf.connect("feed", 2) as back:
        back.load_state_dict(state)
        assert list(map(record, back)) == expected[2][5:]
    assert list(map(record, late)) == expected[1]


def generated(shard):
    return ({"n": shard * 100 + n, "ids": [shard] * (n % 9)} for n in range(50))


def test_budgets_packing_mixing_and_generators_give_what_private_loaders_give(served):
    parts = [rf.from_generator(generated, [1, 2, 3]).shuffle(), sentences(200).shuffle()]
    feed = rf.mix(parts, [1, 3], rows=400).select(["ids"]).pack("ids", 32)
    feed = feed.batch(budget=200, weight=lambda row: int((row["segment_ids"] > 0).sum()))
    _, loaders = served(feed, 3)
    assert in_step(loaders, 2) == alone(feed, 3, 2)


def test_ranks_share_the_pieces_of_a_flat_map(served, monkeypatch):
    monkeypatch.setattr("raydata_feed.worker.expansion.PIECE_BYTES", 700)
    feed = numbers(30).flat_map(lambda row: [{**row, "m": m} for m in range(row["n"] % 8)])
    feed = feed.shuffle().filter(lambda row: row["m"] != 2).batch(9)
    _, loaders = served(feed, 3)
    assert in_step(loaders, 2) == alone(feed, 3, 2)


def test_state_moves_between_served_and_private_loaders_of_any_world_size(served):
    feed = numbers(500).shuffle().random_map(lambda row, rng: {"n": rng.integers(99)}).batch(20)
    whole = epochs(feed)
    with feed.loader(0, rank=1, world_size=5) as private:
        list(islice(private, 7))
    _, loaders = served(feed, 2)
    for loader in loaders:
        loader.load_state_dict(json.loads(json.dumps(private.state_dict())))
        assert len(loader) == 25
    for wanted, *shares in zip(whole[7:12], *loaders, strict=False):
        assert [row for share in shares for row in record(share)[3]] == wanted[3]
    assert loaders[0].state_dict() == loaders[1].state_dict()
    with feed.loader(0) as private:
        private.load_state_dict(loaders[0].state_dict())
        assert list(map(record, private)) == whole[12:]
    with pytest.raises(rf.StateError, match="batch"):
        loaders[0].load_state_dict(numbers(500).batch(3).loader(0).state_dict())


@pytest.mark.parametrize("source", ["generator", "mixed and packed"])
def test_readers_that_die_with_open_shards_lose_and_repeat_no_row(served, local_session, source):
    feed = rf.from_generator(lambda _: ({"n": np.random.rand()} for _ in range(40)), range(9))
    if source != "generator":
        feeds = [tokens(lengths_of(50)), rf.from_generator(token_shard, range(9))]
        feed = rf.mix(feeds, [1, 1], 150).pack("ids", 8)
    feed = feed.shuffle(window_bytes=1200).map_batches(dict, rows=10).batch(20)
    expected, local_session.deadly_tasks = alone(feed, 2), range(2, 1000, 4)
    service, loaders = served(feed, 2, prefetch_bytes=1000)
    assert in_step(loaders) == expected
    assert service.stats(show=False)["reader_deaths"] >= 2


def test_a_rank_learns_that_the_service_has_frozen_and_resumes_on_a_new_one(served, local_session):
    feed = numbers(400).shuffle().batch(20)
    service, (loader,) = served(feed, 1, prefetch_bytes=1)
    steps = map(record, loader)
    seen = list(islice(steps, 2))
    watch = loader._epoch_reader.host()._actor._watch
    watch._end("has not answered for 20 s")  # The watchdog does this to a frozen process.
    with pytest.raises(rf.ReaderError, match=r"'feed' was closed, or has died.*not answered"):
        seen += steps
    service.close()
    _, (resumed,) = served(feed, 1)
    resumed.load_state_dict(loader.state_dict())
    assert seen + list(map(record, resumed)) == epochs(feed)


@pytest.mark.parametrize("collate", [None, dict])
def test_json_values_and_null_text_are_served_unchanged(collate, served):
    columns = {"chat": [[{"role": "user", "content": None}], None], "text": [None, "a"]}
    _, ranks = served(rf.from_arrays(columns).batch(2), 2)
    for rank, loader in enumerate(ranks):
        loader.close()
        with rf.connect("feed", rank, collate=collate) as again:
            assert list(again) == [{name: [values[rank]] for name, values in columns.items()}]


def test_a_served_mix_that_cannot_fit_is_refused_on_every_rank(served, tmp_path, monkeypatch):
    monkeypatch.setattr("raydata_feed.primitives.memory._cgroup_limits", lambda: [20_000])
    feed = rf.read_parquet(write_parquet(tmp_path / "a.parquet", {"n": np.arange(4000)}, 100))
    _, ranks = served(rf.mix([feed, feed], [1, 1]).shuffle().batch(2), 2)
    for loader in ranks:
        with pytest.raises(rf.ResourceError, match="window_bytes="):
            next(iter(loader))
