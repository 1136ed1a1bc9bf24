import json

import numpy as np
import pyarrow as pa
import pytest

import raydata_feed as rf
from tests.promises import check_promises, epochs, read, record
from tests.samples import lengths_of, random_graphs, sources_of_tokens, tokens
from tests.sources.token_files import write_megatron


def segments_of(row, field="ids"):
    ids = np.array(row["segment_ids"])
    return [[row[field][t] for t in np.flatnonzero(ids == n + 1)] for n in range(ids.max())]


def rows_in(records, epoch=0):
    return [row for at, *_, rows in records if at == epoch for row in rows]


def echo():
    return lambda batch: {"echo": rf.Ragged(-batch["ids"].values, batch["ids"].offsets)}


def echo_packed():
    return lambda batch: {"again": -batch["ids"]}


def add_noise(row, rng):
    return {**row, "noise": rng.random()}


def test_a_packed_row_as_the_manual_shows_it():
    rows = {"ids": [[1, 2], [3, 4, 5], [], [6, 7, 8, 9]], "label": ["a", "b", "c", "d"]}
    batch = rf.from_arrays(rows).pack("ids", 6, pad=-1).batch(9).batch_at(0)
    assert batch["ids"].tolist() == [[3, 4, 5, -1, -1, -1], [1, 2, 6, 7, 8, 9]]
    assert batch["segment_ids"].tolist() == [[1, 1, 1, 0, 0, 0], [1, 1, 2, 2, 2, 2]]
    assert batch["positions"].tolist() == [[0, 1, 2, 0, 0, 0], [0, 1, 0, 1, 2, 3]]
    assert batch["loss_mask"].tolist() == [[1, 1, 0, 0, 0, 0], [1, 0, 1, 1, 1, 0]]
    assert batch["label"].to_list() == [["b"], ["a", "d"]]
    assert batch.row_ids.tolist() == [0, 1]


@pytest.mark.parametrize("source", ["arrays", "shuffled arrays", "shards", "generator"])
def test_packing_keeps_the_promises_and_every_token(source, tmp_path):
    feed = sources_of_tokens(tmp_path)[source]
    records = check_promises(feed.pack("ids", 8).batch(5), (2,) * (source == "shards"))
    sequences = [ids for ids in read(feed)["ids"] if ids]
    expected = sorted(ids[at : at + 8] for ids in sequences for at in range(0, len(ids), 8))
    for epoch in range(2):
        rows = rows_in(records, epoch)
        assert sorted(ids for row in rows for ids in segments_of(row)) == expected
        assert all(row["n"] == [ids[0] // 1000 - 1 for ids in segments_of(row)] for row in rows)


@pytest.fixture
def short_spans(monkeypatch):
    monkeypatch.setattr("raydata_feed.plan.packing._SPAN_ROWS", (3, 3))
    monkeypatch.setattr("raydata_feed.plan.packing.SPAN_FAMILIES", 8)


@pytest.mark.parametrize("source", ["arrays", "shuffled arrays", "shards", "generator"])
def test_joined_sequences_are_cut_evenly_across_spans(source, tmp_path, short_spans):
    feed = sources_of_tokens(tmp_path, 50)[source]
    packed = feed.pack("ids", 8, pad=-1, whole=False, separator=7).batch(7)
    records = check_promises(packed, ())
    for epoch in range(2):
        stream = [t for row in rows_in(epochs(feed.batch(99), 2), epoch) for t in [*row["ids"], 7]]
        stream += [-1] * (-len(stream) % 8)
        rows, wanted = rows_in(records, epoch), np.reshape(stream, (-1, 8)).tolist()
        got = [row["ids"] for row in rows]
        assert sorted(got) == sorted(wanted) and got[-1] == wanted[-1]
        assert (got == wanted) == (source in ("arrays", "generator"))
        for row in rows:
            segments, gap = segments_of(row), row["ids"].count(-1)
            assert all(7 not in ids[:-1] for ids in segments)
            assert all(ids[-1] == 7 for ids in segments[:-1]) and len(row["n"]) == len(segments)
            assert row["positions"] == [t for ids in segments for t in range(len(ids))] + [0] * gap
            assert sum(row["loss_mask"]) == 8 - gap - len(segments)
    if source != "generator":
        assert len(packed.loader(0)) == sum(at == 0 for at, *_ in records)


@pytest.mark.parametrize("seed", range(12))
def test_any_lengths_are_joined_and_resumed_without_loss(seed, short_spans):
    rng = np.random.default_rng(seed)
    length, separator = int(rng.integers(1, 9)), [None, 7][seed % 2]
    lengths, long = rng.choice([0, 1, 3, length, 90], 25), "cut" if seed % 3 == 0 else "split"
    feed = tokens(lengths).pack("ids", length, long=long, whole=False, separator=separator)
    loader = feed.batch(5).loader(0)
    steps = [(batch["ids"].ravel().tolist(), json.dumps(loader.state_dict())) for batch in loader]
    sequences = [ids + [7] * (seed % 2) for ids in read(tokens(lengths))["ids"]]
    stream = [t for ids in sequences for t in (ids[:length] if long == "cut" else ids)]
    assert [t for ids, _ in steps for t in ids] == stream + [0] * (-len(stream) % length)
    for done in rng.integers(len(steps), size=3):
        loader.load_state_dict(json.loads(steps[done][1]))
        assert [b["ids"].ravel().tolist() for b in loader] == [ids for ids, _ in steps[done + 1 :]]


@pytest.mark.parametrize("whole", [True, False])
def test_a_separator_ends_its_segment_in_every_field(whole):
    ids = [[1, 2], [], [3, 4, 5, 6]]
    columns = {"ids": ids, "labels": ids, "other": ids, "words": [list("ab"), [], list("cdef")]}
    separator, pad = {"ids": 9, "labels": 8, "words": "."}, {"labels": -100, "other": -1}
    got = read(rf.from_arrays(columns).pack("ids", 4, pad=pad, whole=whole, separator=separator))
    assert got["ids"] == [[1, 2, 9, 9], [3, 4, 5, 6], [9, 0, 0, 0]]
    assert got["labels"] == [[1, 2, 8, 8], [3, 4, 5, 6], [8, -100, -100, -100]]
    assert got["other"] == [[1, 2, -1, -1], [3, 4, 5, 6], [-1] * 4]
    assert got["words"] == [list("ab.."), list("cdef"), [".", "", "", ""]]
    assert got["segment_ids"] == [[1, 1, 1, 2], [1, 1, 1, 1], [1, 0, 0, 0]]


@pytest.mark.parametrize("whole", [True, False])
def test_a_shuffle_parts_the_rows_of_long_documents_from_any_source(whole, tmp_path):
    documents = [np.arange(1000 * n, 1000 * n + 20 * 16 - n % 3) for n in range(400)]
    files = rf.read_tokens(write_megatron(tmp_path / "a", [[ids] for ids in documents], "int32"))
    arrays = rf.from_arrays({"ids": documents})
    first, *others = (
        [b["ids"] for b in f.shuffle().pack("ids", 16, whole=whole, separator=1).batch(8).loader(0)]
        for f in (arrays, files, arrays.map(dict))
    )
    assert np.mean([len(set(ids[:, 8] // 1000)) for ids in first]) > 7.9
    assert all(np.array_equal(np.concatenate(first), np.concatenate(other)) for other in others)


@pytest.mark.parametrize("kind", ["memmap", "converted", "datasets"])
def test_only_the_pieces_of_mapped_documents_are_copied(kind, tmp_path, monkeypatch):
    offsets, kinds = np.append(0, np.arange(3000, 3100).cumsum()), {"ids": rf.sequence("int64")}
    values = np.arange(offsets[-1], dtype=np.int32)
    values.tofile(tmp_path / "ids")

    def mapped(label_offsets):
        ids, labels = rf.Ragged(values, offsets), rf.Ragged(-values, label_offsets)
        if kind == "datasets":
            datasets = pytest.importorskip("datasets")
            lists = (pa.LargeListArray.from_arrays(c.offsets[0], c.values) for c in (ids, labels))
            table = pa.table([*lists, np.arange(100)], ["ids", "labels", "n"])
            return rf.from_huggingface(datasets.Dataset(table))
        ids = rf.Ragged(np.memmap(tmp_path / "ids", np.int32, "r"), offsets)
        columns = {"ids": ids, "labels": labels, "n": np.arange(100)}
        return rf.from_arrays(columns, schema=kinds if kind == "converted" else None)

    def first_batch(feed):
        with feed.shuffle().pack("ids", 25, whole=False, separator=1).batch(99).loader() as loader:
            return record(next(iter(loader)))

    feed = mapped(offsets)
    columns = {"ids": rf.Ragged(values, offsets), "labels": rf.Ragged(-values, offsets)}
    expected = first_batch(rf.from_arrays({**columns, "n": np.arange(100)}))
    with pytest.raises(rf.SchemaError, match="give them one length"):
        first_batch(mapped(np.append(0, np.arange(3099, 2999, -1).cumsum())))
    source, taken = type(feed._recipe.source), []
    take = source.take

    def counted(own, ids):
        taken.append(len(ids) * ("ids" in own.schema))
        return take(own, ids)

    monkeypatch.setattr(source, "take", counted)
    assert first_batch(feed) == expected and max(taken, default=0) < 50


def test_shares_of_joined_rows_are_shares_of_tokens():
    feeds = [rf.from_arrays({"ids": [[kind] * size] * 300}) for kind, size in ((1, 17), (2, 32))]
    mixed = rf.mix([feed.pack("ids", 32, whole=False) for feed in feeds], [1, 1], 300).shuffle()
    records = check_promises(mixed.batch(100), (1,), 300, repeats=True)
    assert np.bincount(np.ravel([row["ids"] for row in rows_in(records)])).tolist() == [
        0,
        4800,
        4800,
    ]


@pytest.mark.parametrize("whole", [True, False])
def test_a_teachers_output_stays_with_its_token_before_and_after_packing(whole, tmp_path):
    feed = sources_of_tokens(tmp_path)["shards"]
    before = rf.Teacher(echo, ["ids"], version="1", batch_size=4)
    after = rf.Teacher(echo_packed, ["ids"], version="1", batch_size=1)
    packed = feed.distill(before).pack("ids", 10, whole=whole).distill(after)
    records = check_promises(packed.batch(8), (1,) * whole)  # A reader's teachers are replicas.
    for row in rows_in(records) + rows_in(records, 1):
        assert row["echo"] == row["again"] == [-token for token in row["ids"]]


@pytest.mark.parametrize(
    "options", [{"size": 4}, {"budget": 30, "weight": "loss_mask", "bucket": True}], ids=str
)
def test_steps_after_packing_keep_the_promises(options, tmp_path):
    feed = sources_of_tokens(tmp_path)["shards"].pack("ids", 9).random_map(add_noise)
    feed = feed.map_batches(lambda b: {**b, "group": np.full(b.num_rows, b["noise"].sum())}, 7)
    records = check_promises(feed.filter(lambda row: row["noise"] > 0.2).batch(**options), ())
    noise = [row["noise"] for epoch in range(2) for row in rows_in(records, epoch)]
    assert len(set(noise)) == len(noise) > 60


def test_a_long_sequence_is_split_cut_or_refused():
    feed = tokens([2, 9])
    assert read(feed.pack("ids", 4))["ids"] == [
        [1000, 1001, 2008, 0],
        [2000, 2001, 2002, 2003],
        [2004, 2005, 2006, 2007],
    ]
    assert read(feed.pack("ids", 4, long="cut"))["ids"] == [
        [1000, 1001, 0, 0],
        [2000, 2001, 2002, 2003],
    ]
    with pytest.raises(rf.SchemaError, match=r'row 1 weighs 9, .*pack\(ids, 4\).*long="split"'):
        read(feed.pack("ids", 4, long="raise"))


def test_every_kind_of_field_is_packed_alongside():
    columns = {
        "ids": [[1], [2, 3, 4, 5]],
        "labels": [[6], [7, 8, 9, 10]],
        "vectors": [np.ones((1, 2)), np.full((4, 2), 2.0)],
        "words": [["a"], ["b", "c", "d", "e"]],
        "pieces": [[[1, 2]], [[], [3], [4], [5]]],
        "tags": [[[1]], [[2], [], [3, 4], [5]]],
        "topics": [[1, 2], [3]],
    }
    schema = {"tags": rf.sequence(rf.sparse(9)), "topics": rf.sparse(9)}
    feed = rf.from_arrays(columns, schema=schema).pack("ids", 3, pad={"labels": -100})
    assert feed.schema["vectors"] == rf.dense("float64", (3, 2))
    assert {name: rows for name, rows in read(feed).items() if name in columns} == {
        "ids": [[1, 5, 0], [2, 3, 4]],
        "labels": [[6, 10, -100], [7, 8, 9]],
        "vectors": [[[1, 1], [2, 2], [0, 0]], [[2, 2]] * 3],
        "words": [["a", "e", ""], ["b", "c", "d"]],
        "pieces": [[[1, 2], [5], []], [[], [3], [4]]],
        "tags": [[[1], [5], []], [[2], [], [3, 4]]],
        "topics": [[[1, 2], [3]], [[3]]],
    }


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"other": [[1], [2]]}, {}, r"in row 1 'other' has 1 items and 'ids' has 2.*select"),
        ({"ids": np.zeros((2, 3), int)}, {}, r'schema=\{"ids": rf.sequence\("int64"\)\}'),
        ({"ids": ["a", "b"]}, {}, "needs a sequence of tokens"),
        ({"positions": [1, 2]}, {}, "adds 'positions'"),
        ({"graph": random_graphs(2)}, {}, "cannot join 'graph'"),
        ({}, {"pad": 0.5}, "0.5 does not fit field 'ids'"),
        ({}, {"pad": {"idz": 1}}, "did you mean 'ids'"),
        ({}, {"long": "drop"}, "long must be one of"),
        ({}, {"whole": "no"}, "whole must be True or False"),
        ({}, {"separator": [1, 2]}, r"separator \[1, 2\] does not fit field 'ids'"),
        ({}, {"separator": "</s>"}, "separator '</s>' does not fit field 'ids'"),
        ({"n": [1, 2]}, {"separator": {"n": 1}}, "must have a value for 'ids'"),
        ({"n": [1, 2]}, {"separator": {"ids": 1, "n": 1}}, "separator= names 'n'"),
        ({"ids": [[1], [2] * 4]}, {"separator": 1, "long": "raise"}, "beside the separator"),
    ],
)
def test_what_cannot_be_packed_is_named(columns, options, message):
    with pytest.raises(rf.FeedError, match=message):
        read(rf.from_arrays({"ids": [[1], [2, 3]], **columns}).pack("ids", 4, **options))


def test_sets_of_rows_act_on_the_sequences():
    feed = tokens(lengths_of(40))
    assert read(feed.pack("ids", 8).shuffle(3)) == read(feed.shuffle(3).pack("ids", 8))
    assert read(feed.pack("ids", 8).subset([1, 5])) == read(feed.subset([1, 5]).pack("ids", 8))
    assert read(feed.pack("ids", 8).split([0.5, 0.5])[1]) == read(
        feed.split([0.5, 0.5])[1].pack("ids", 8)
    )
    with pytest.raises(rf.ArgumentError, match="put take before pack"):
        feed.pack("ids", 8).take(3)
    with pytest.raises(rf.ArgumentError, match=r"cache\(\) after pack"):
        feed.pack("ids", 8).cache()


def test_feeds_with_no_token_give_no_batch():
    assert epochs(tokens([0, 0]).pack("ids", 4).batch(2), 2) == []
    assert epochs(tokens([3]).filter(lambda row: False).map(dict).pack("ids", 4).batch(2)) == []


@pytest.mark.parametrize("length", [512, 2048])
def test_packing_wastes_under_one_percent_and_does_not_sort_the_rows(length):
    lengths = np.clip(np.random.default_rng(0).lognormal(4.4, 0.65, 30_000), 1, 512).astype(int)
    loader = tokens(lengths).shuffle().pack("ids", length).batch(64).loader(0)
    steps, segments = len(loader), [batch["segment_ids"] for batch in loader]
    assert steps == len(segments)
    assert 0.99 < lengths.sum() / np.concatenate(segments).size < 1
    counts = [ids.max(axis=1).mean() for ids in segments[:-1]]
    assert max(counts) < 1.7 * min(counts)


def test_a_resume_repeats_only_the_work_of_one_span():
    calls = []
    feed = tokens(lengths_of(30_000)).shuffle().map(lambda row: calls.append(1) or row)
    feed = feed.pack("ids", 12).batch(64)
    loader = feed.loader(0)
    steps = [(loader.state_dict(), batch["ids"].tolist()) for batch in loader]
    loader = feed.loader(0)
    calls.clear()
    loader.load_state_dict(steps[-20][0])
    assert [batch["ids"].tolist() for batch in loader] == [ids for _, ids in steps[-19:]]
    assert len(calls) < 19 * 64 * 2 + 8500  # A span is 4,096 rows, of two sequences each.


def test_packed_rows_are_written_and_their_state_names_a_change(tmp_path):
    feed = sources_of_tokens(tmp_path)["shards"]
    feed.pack("ids", 8).write_recordio(tmp_path / "packed", num_workers=0, rows_per_shard=9)
    assert read(rf.read_recordio(tmp_path / "packed")) == read(feed.pack("ids", 8))
    feed.pack("ids", 8).write_parquet(tmp_path / "packed.parquet", num_workers=0)
    assert read(rf.read_parquet(tmp_path / "packed.parquet")) == read(feed.pack("ids", 8))
    for options in ({"framework": "torch"}, {"framework": "arrow"}, {"collate": dict}):
        (batch,) = feed.pack("ids", 8).batch(999).loader(0, **options)
        assert read(rf.from_arrays(batch)) == read(feed.pack("ids", 8).map_batches(dict))
    state = feed.pack("ids", 8).batch(2).loader(0).state_dict()
    with pytest.raises(rf.StateError, match=r"pack is pack\(ids, 9\) .* but was pack\(ids, 8\)"):
        feed.pack("ids", 9).batch(2).loader(0).load_state_dict(state)
