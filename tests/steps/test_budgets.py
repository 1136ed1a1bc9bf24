"""`batch` with `budget=`, `weight=` and `bucket=`."""

import json
import random

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.sources.recordio import RecordIO
from tests.promises import check_promises, epochs, ids_of, numbers
from tests.samples import lengths_of, random_graphs, sources_of_tokens, tokens

SOURCES = ["arrays", "shuffled arrays", "shards", "generator"]


def weights_in(records):
    return [[len(row["ids"]) for row in rows] for *_, rows in records]


def thin_out(row, rng):
    return {**row, "ids": [token for token in row["ids"] if rng.random() < 0.7]}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("bucket", [False, True])
def test_a_budget_keeps_the_promises(source, bucket, tmp_path):
    feed = sources_of_tokens(tmp_path)[source].batch(budget=40, weight="ids", bucket=bucket)
    readers = (2,) if source == ["shards", "shuffled arrays"][bucket] else ()
    for weights in weights_in(check_promises(feed, readers, rows=100)):
        assert (len(weights) * max(weights) if bucket else sum(weights)) <= 40


@pytest.mark.parametrize(
    "options",
    [
        {"budget": 30, "overshoot": True},
        {"budget": 6, "heavy": "skip", "drop_last": True},
        {"budget": 6, "heavy": "alone", "bucket": True},
        {"size": 7},
        {"size": 4, "bucket": True, "drop_last": True},
    ],
    ids=str,
)
def test_a_weight_function_after_other_steps_keeps_the_promises(options, tmp_path):
    feed = sources_of_tokens(tmp_path, 75)["shards"].random_map(thin_out)
    feed = feed.filter(lambda row: row["n"] % 5).map_batches(dict, rows=7)
    feed = feed.batch(weight=lambda row: len(row["ids"]) + random.randrange(2), **options)
    assert len(check_promises(feed, readers=())) > 10


def test_a_batch_takes_rows_while_they_fit_or_until_the_budget_is_reached():
    feed = tokens([3, 4, 3, 0, 1, 9, 2, 12, 1])

    def cut(**options):
        return weights_in(epochs(feed.batch(budget=10, weight="ids", **options)))

    assert cut(heavy="alone") == [[3, 4, 3, 0], [1, 9], [2], [12], [1]]
    assert cut(heavy="skip") == [[3, 4, 3, 0], [1, 9], [2, 1]]
    assert cut(heavy="skip", drop_last=True) == [[3, 4, 3, 0], [1, 9]]
    assert cut(overshoot=True) == [[3, 4, 3], [0, 1, 9], [2, 12], [1]]
    with feed.batch(budget=10, weight="ids", heavy="skip").loader(0) as loader:
        assert 7 not in ids_of(loader)
        assert loader.stats()["skipped_rows"] == 1


@pytest.mark.parametrize("bucket", [False, True])
@pytest.mark.parametrize("weight", ["ids", lambda row: len(row["ids"])], ids=["field", "function"])
def test_a_heavy_row_is_named(bucket, weight):
    feed = tokens([3, 4, 11, 2]).shuffle().batch(budget=10, weight=weight, bucket=bucket)
    with pytest.raises(rf.SchemaError, match=r'row 2 weighs 11, more than budget=10.*heavy="skip"'):
        epochs(feed)


def test_each_kind_of_field_has_a_weight():
    graphs = random_graphs(2, seed=3)
    columns = {
        "nested": [[[1, 2], [3]], [[4]]],
        "words": [["ab", "c"], []],
        "text": ["é", "abc"],
        "number": [5, 6],
        "array": np.zeros((2, 7)),
        "mask": np.array([[True, True], [False, True]]),
        "sparse": rf.Sparse([0, 3, 3], [1, 2, 3], dim=9),
        "graph": graphs,
    }
    feed = rf.from_arrays(columns)
    totals = [feed.batch(2, weight=name).batch_at(0).global_weight for name in columns]
    assert totals == [4, 2, 5, 11, 14, 3, 3, sum(graph.num_nodes for graph in graphs)]


@pytest.mark.parametrize("value", [-1, 0.5, float("nan"), 2**70, None, [1]], ids=str)
def test_a_weight_is_a_whole_number(value):
    feed = numbers(9).batch(budget=5, weight=lambda row: value if row["n"] == 6 else 1)
    with pytest.raises(rf.SchemaError, match=r"weight\(<lambda>\).*row 6"):
        epochs(feed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 2, "budget": 9, "weight": "ids"}, "a size or a budget"),
        ({"budget": 9}, "budget= needs weight="),
        ({"size": 2, "bucket": True}, "bucket=True needs weight="),
        ({"budget": 0, "weight": "ids"}, "budget must be at least 1"),
        ({"budget": 9, "weight": "idz"}, "did you mean 'ids'"),
        ({"budget": 9, "weight": 3}, "a field's name or a function"),
        ({"size": 2, "overshoot": True}, "for batches with budget="),
        ({"budget": 9, "weight": "ids", "heavy": "drop"}, "heavy must be one of"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, message):
    with pytest.raises(rf.FeedError, match=message):
        tokens([1]).batch(**options)


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 3}], ids=str)
def test_ranks_share_by_weight_and_their_scaled_losses_average_to_the_mean_per_token(options):
    lengths = np.tile([40] * 4 + [2] * 80, 3)
    feed = tokens(lengths).batch(budget=320, weight="ids")
    ranks = [list(feed.loader(0, rank=rank, world_size=4, **options)) for rank in range(4)]
    assert len(ranks[0]) == 3
    for whole, *shares in zip(feed.loader(0), *ranks, strict=True):
        shares = [share if options else [share] for share in shares]
        own = [[b for b in share if b.valid.all()] for share in shares]
        assert [sum(len(b["ids"].values) for b in share) for share in own] == [80] * 4
        batches = [batch for share in shares for batch in share]
        assert {batch.global_weight for batch in batches} == {320}
        scaled = sum(batch["ids"].values.mean() * batch.weight_scale for batch in batches) / 4
        assert scaled == pytest.approx(whole["ids"].values.mean())


@pytest.mark.parametrize("options", [{"budget": 4096}, {"size": 32}], ids=str)
def test_buckets_waste_little_and_come_in_a_random_order(options):
    lengths = np.clip(np.random.default_rng(0).lognormal(4.4, 0.65, 20_000), 1, 512).astype(int)
    loader = tokens(lengths).shuffle().batch(weight="ids", bucket=True, **options).loader(0)
    first, second = ([batch["ids"].pad()[1].shape for batch in loader] for _ in range(2))
    assert lengths.sum() / sum(rows * width for rows, width in first) > 0.95
    widths = [width for _, width in first]
    assert abs(np.corrcoef(widths[:-1], widths[1:])[0, 1]) < 0.15
    assert first != second


@pytest.mark.parametrize("source", SOURCES[:3])
@pytest.mark.parametrize("bucket", [False, True])
def test_len_is_known_for_arrays_and_shards(source, bucket, tmp_path):
    feed = sources_of_tokens(tmp_path)[source].split([0.8, 0.2])[0].cache().select("ids")
    for each in (feed, rf.mix([feed, tokens([3, 4]).select("ids")], [5, 1])):
        loader = each.batch(budget=20, weight="ids", bucket=bucket).loader(0, rank=1, world_size=2)
        for _ in range(3):
            assert len(loader) == sum(1 for _ in loader)


def test_len_reads_shards_once_and_runs_no_function(tmp_path, monkeypatch):
    feed, reads, read = sources_of_tokens(tmp_path)["shards"], [], RecordIO.read
    monkeypatch.setattr(RecordIO, "read", lambda *args: reads.append(args[1]) or read(*args))
    loader = feed.batch(budget=20, weight="ids").loader(0)
    for epoch in range(3):
        loader.set_epoch(epoch)
        assert len(loader) > 25
    assert sorted(reads) == list(range(50))
    for unknown in (
        feed.map(dict).batch(budget=20, weight="ids"),
        feed.batch(budget=9, weight=len),
    ):
        with pytest.raises(TypeError, match="only reading can tell"):
            len(unknown.loader(0))
    assert len(feed.map(dict).batch(8, weight=len, bucket=True).loader(0)) == 13


@pytest.mark.parametrize("bucket", [False, True])
def test_a_late_resume_reads_no_more_than_an_early_one(bucket, tmp_path, monkeypatch):
    tokens(lengths_of(20_000)).write_recordio(tmp_path, num_workers=0, rows_per_shard=100)
    feed = rf.read_recordio(tmp_path).shuffle(window_bytes=70_000).map(dict)
    feed = feed.batch(budget=100, weight="ids", bucket=bucket)
    loader = feed.loader(0)
    states = [(json.dumps(loader.state_dict()), ids_of([batch])) for batch in loader]
    reads, read = [], RecordIO.read
    monkeypatch.setattr(RecordIO, "read", lambda *args: reads.append(args[1]) or read(*args))
    for step in (len(states) // 100, len(states) * 9 // 10):
        reads.clear()
        loader = feed.loader(0)
        loader.load_state_dict(json.loads(states[step][0]))
        assert ids_of([next(iter(loader))]) == states[step + 1][1]
        assert len(reads) <= 45  # Of 200, in windows of 10: those of one span, and one ahead.


def test_state_of_another_budget_is_refused():
    feed = tokens([1, 2, 3])
    state = feed.batch(budget=5, weight="ids").loader(0).state_dict()
    with pytest.raises(rf.StateError, match=r"batch is budget=5 .* bucket=True .* but was"):
        feed.batch(budget=5, weight="ids", bucket=True).loader(0).load_state_dict(state)


@pytest.mark.parametrize("limit", [{"budget": 15}, {"size": 3}])
def test_buckets_do_not_always_drop_the_lightest_rows(limit):
    feed = tokens([5] * 6 + [1] * 2).shuffle()
    records = epochs(feed.batch(**limit, weight="ids", bucket=True, drop_last=True), 20)
    ids = [row["id"] for *_, rows in records for row in rows]
    assert set(ids) == set(range(8)) and len(ids) < 20 * 8
