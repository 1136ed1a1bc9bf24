"""`flat_map` turns one row into many, and all that follows it keeps the promises."""

import json
import random
from collections import Counter
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import raydata_feed as rf
from raydata_feed.plan.parting import parted
from tests.promises import check_promises, epochs, numbers, read, record, rows_of, write_parquet


@pytest.fixture
def small_pieces(monkeypatch):
    """A piece ends after three small samples, and a span after three source rows."""
    monkeypatch.setattr("raydata_feed.worker.expansion.PIECE_BYTES", 700)
    monkeypatch.setattr("raydata_feed.plan.parting.SPAN_FAMILIES", 3)
    monkeypatch.setattr("raydata_feed.scheduler.planners.expanded._BOOKMARK_PLACES", 4)


def copies(row):
    return [{"n": row["n"], "copy": copy} for copy in range(int(row["n"]) % 5)]


def pairs(rows):
    return [(n, copy) for n in range(rows) for copy in range(n % 5)]


def rows_in(records, epoch=0):
    return [row for at, *_, rows in records if at == epoch for row in rows]


def pairs_in(feed, epoch=0):
    return [(row["n"], row["copy"]) for row in rows_in(epochs(feed.batch(99), epoch + 1), epoch)]


def twice(row):
    return [{**row, "half": half} for half in range(2)]


def twenty(row):
    return ({"n": row["n"], "copy": copy} for copy in range(20))


def as_tokens(row):
    return {"ids": [row["n"]] * (1 + int(row["copy"]))}


def drawn(row, rng):
    return {**row, "own": rng.random(), "global": random.random()}


def test_rows_come_in_order_with_their_parents_id():
    feed = numbers(20).flat_map(copies)
    assert feed.num_rows is None and "flat_map(copies)" in str(feed)
    assert feed.schema == {"n": rf.dense("int64"), "copy": rf.dense("int64")}
    rows = rows_in(check_promises(feed.batch(7), (), repeats=True))
    assert [(row["id"], row["copy"]) for row in rows] == pairs(20)


def test_real_readers_go_on_within_a_large_row():
    def clips(row):
        for clip in range(int(row["n"]) % 3 * 9):
            yield {"clip": clip, "draw": random.random(), "wave": np.zeros(2**20, "float32")}

    feed = numbers(3).flat_map(clips).shuffle().select(["clip", "draw"]).batch(9)
    expected = epochs(feed)
    with feed.loader(1) as loader:
        assert [record(batch) for batch in loader] == expected
    assert len({row["draw"] for row in rows_in(expected)}) == 27


def load_teacher():
    return lambda batch: {"half": batch["n"] / 2, "draw": np.random.random(batch.num_rows)}


TEACHER = rf.Teacher(load_teacher, inputs=["n"], version=1, batch_size=2)
FOLLOWERS = {
    "another": lambda feed: feed.flat_map(twice).batch(9),
    "draws": lambda feed: feed.filter(lambda row: row["copy"] != 1).random_map(drawn).batch(4),
    "groups": lambda feed: feed.map_batches(lambda b: {"n": b["n"].cumsum()}, rows=4).batch(5),
    "a budget": lambda feed: feed.map(as_tokens).batch(budget=11, weight="ids"),
    "buckets": lambda feed: feed.map(as_tokens).batch(5, weight="ids", bucket=True),
    "pack": lambda feed: feed.map(as_tokens).pack("ids", 6).batch(2),
    "mix": lambda feed: rf.mix([feed, feed.map(dict)], [2, 1], 18).batch(7),
    "distill": lambda feed: feed.distill(TEACHER).select(["copy", "half"]).batch(5),
    "cache": lambda feed: feed.cache().random_map(drawn).batch(5),
}


@pytest.mark.parametrize(
    ("name", "is_shuffled"), [*((name, True) for name in FOLLOWERS), ("cache", False)]
)
def test_what_follows_keeps_the_promises(name, is_shuffled, small_pieces):
    feed = (numbers(8).shuffle() if is_shuffled else numbers(8)).flat_map(copies)
    assert check_promises(FOLLOWERS[name](feed), (), repeats=True)


def test_it_follows_groups_a_mix_and_pack(small_pieces):
    grouped = numbers(6).map_batches(lambda b: {"n": b["n"].cumsum()}, rows=4)
    mixed = rf.mix([numbers(5).filter(lambda row: row["n"]), numbers(7)], [1, 1], 6).shuffle()
    packed = rf.from_arrays({"ids": [[1, 2], [3], [4, 5, 6]]}).pack("ids", 4)
    for feed in grouped.flat_map(copies), mixed.flat_map(copies), packed.flat_map(twice):
        assert check_promises(feed.batch(5), (), repeats=True)


def test_a_mix_goes_on_between_siblings_in_its_next_epoch():
    feed = rf.mix([numbers(20).flat_map(copies)], [1], 8).batch(3)
    assert [(r["n"], r["copy"]) for *_, rows in epochs(feed, 5) for r in rows] == pairs(20)


def test_groups_are_full_whatever_rows_they_came_from():
    feed = (
        numbers(20).flat_map(copies).map_batches(lambda b: {"size": [b.num_rows] * b.num_rows}, 8)
    )
    assert read(feed)["size"] == [8] * 40


def test_each_sibling_has_its_own_draws_in_any_order_and_after_a_cache(small_pieces):
    def draws(feed):
        rows = rows_in(epochs(feed.random_map(drawn).batch(99)))
        return {(row["n"], row["copy"], row["half"]): (row["own"], row["global"]) for row in rows}

    feed = numbers(10).flat_map(copies).flat_map(twice)
    expected = draws(feed)
    assert len({draw for both in expected.values() for draw in both}) == 80
    assert draws(feed.shuffle()) == draws(feed.cache()) == draws(feed.cache().shuffle()) == expected


def test_a_generator_draws_on_across_pieces_also_in_a_reader_that_never_had_it(
    small_pieces, monkeypatch
):
    def noisy(row):
        np.random.seed(row["n"])
        for copy in range(8):  # Only later pieces draw from `random`.
            yield {"numpy": np.random.random(), "late": random.random() if copy > 3 else 0.0}

    made = read(numbers(2).flat_map(noisy))
    assert made["numpy"] == [x for n in (0, 1) for x in np.random.RandomState(n).random(8)]
    assert len(set(made["late"])) == 9
    monkeypatch.setattr("raydata_feed.worker.expand_task._MOST_OPEN", 0)
    assert read(numbers(2).flat_map(noisy)) == made


def test_a_teacher_draws_anew_for_each_call_on_siblings():
    draws = read(numbers(2).flat_map(twenty).shuffle().distill(TEACHER))["draw"]
    assert len(set(draws)) == len(draws) == 40


def test_a_teacher_draws_anew_for_the_segments_of_packed_siblings():
    def load():
        return lambda batch: {"draw": np.random.random(batch.num_rows)}

    teacher = rf.Teacher(load, inputs=["ids"], version=1, batch_size=1)
    packed = rf.from_items([{"ids": [1, 2, 3]}] * 2).pack("ids", 3)
    draws = np.ravel(read(packed.flat_map(twice).distill(teacher, packed=True))["draw"])
    assert len(set(draws)) == len(draws) == 4


def test_a_generator_may_reuse_its_dict_and_buffer():
    def reusing(row):
        sample = {"x": np.zeros(2, "int64")}
        for copy in range(3):
            sample["x"][:] = row["n"], copy
            yield sample

    assert read(numbers(2).flat_map(reusing))["x"] == [[n, c] for n in (0, 1) for c in range(3)]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda row: row, r"returned one sample.*return \[sample\]"),
        (lambda row: None, r"returned None.*return \[\]"),
        (lambda row: "text", "returned 'text'"),
        (lambda row: [1], "gave 1; each new sample must be a dict"),
    ],
)
def test_what_is_no_list_of_samples_is_refused_even_when_skipping(fn, message):
    with pytest.raises(rf.SchemaError, match=message):
        read(numbers(3).flat_map(fn, on_error="skip"))


def test_an_error_names_its_row_or_drops_all_its_siblings():
    def failing(row):
        yield {"n": row["n"]}
        yield {"n": 1 // int(row["n"] - 40)}

    with pytest.raises(ZeroDivisionError) as caught:
        read(numbers(50).flat_map(failing))
    assert "on row 40" in caught.value.__notes__[0]
    with numbers(50).flat_map(failing, on_error="skip").batch(200).loader(0) as loader:
        (batch,) = loader
        assert batch.num_rows == 98 and 40 not in batch.row_ids
        assert loader.stats()["skipped_rows"] == 1
        assert "flat_map(failing)" in str(loader.stats())
    with pytest.raises(rf.DataError, match="skip"):
        read(numbers(5).flat_map(lambda row: [1 / 0], on_error="skip"))


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz"])
def test_broken_lines_before_it_are_counted_by_loaders_and_writers(suffix, tmp_path):
    with pa.output_stream(path := tmp_path / f"a.{suffix}") as file:
        file.write(b'{"n": 1}\n{broken\n{"n": 2}\n' * 3)
    feed = rf.read_jsonl(path, on_error="skip").flat_map(twice).shuffle()
    with feed.batch(5).loader(0) as loader:
        assert sum(batch.num_rows for batch in loader) == 12
        assert loader.stats()["skipped_rows"] == 3
    for write in feed.write_recordio, feed.write_parquet:
        written = write(tmp_path / write.__name__, num_workers=0)
        assert (written.num_rows, written.skipped_rows) == (12, 3)


def test_no_row_at_all_is_an_empty_epoch():
    assert epochs(numbers(5).flat_map(lambda row: []).shuffle().batch(2), 2) == []


def test_schema_and_fill_null_apply_to_the_new_rows():
    feed = numbers(2).flat_map(lambda row: [{"x": 1}, {}], schema={"x": "int8"}, fill_null={"x": 7})
    assert feed.schema == {"x": rf.dense("int8")} and read(feed) == {"x": [1, 7, 1, 7]}


def test_types_allow_for_a_short_last_chunk_and_stay_for_values_passed_on():
    def chunks(row):
        return [{**row, "ids": np.arange(401)[at : at + 4]} for at in range(0, 401, 4)]

    tags = rf.from_arrays({"tags": rf.Ragged(np.arange(8, dtype="int16"), [0, 2, 4, 6, 8])})
    for feed in tags.flat_map(chunks), tags.flat_map(chunks).map(dict):
        assert feed.schema == {"tags": rf.sequence("int16"), "ids": rf.sequence("int64")}


@pytest.mark.parametrize("documents", [40, 1030])
def test_a_shuffle_parts_siblings_wherever_it_stands(documents):
    before, after = numbers(documents).shuffle(), numbers(documents).flat_map(twenty)
    with before.flat_map(twenty).batch(8).loader(0) as loader:
        first, second = ([batch.row_ids.tolist() for batch in loader] for _ in range(2))
    assert np.mean([len(set(ids)) for ids in first]) > 7.9 and first != second
    assert Counter(n for ids in first for n in ids) == dict.fromkeys(range(documents), 20)
    assert after.shuffle().batch(8).batch_at(3).row_ids.tolist() == first[3]


def test_parting_spreads_each_family_and_favours_no_sibling():
    sizes = np.array([1, 50, 7, 20])
    orders = np.array([parted(sizes, key) for key in range(300)])
    assert (np.sort(orders) == np.arange(78)).all()
    assert np.abs(np.argsort(orders).mean(axis=0) - 38.5).max() < 5
    assert set((orders[:, :39] >= 58).sum(axis=1)) <= {9, 10, 11}


def test_split_keeps_siblings_together():
    parts = [pairs_in(part) for part in numbers(30).flat_map(copies).shuffle().split([0.5, 0.5])]
    assert sorted(parts[0] + parts[1]) == pairs(30)
    assert not {n for n, _ in parts[0]} & {n for n, _ in parts[1]}


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_resume_expands_few_rows_again(is_shuffled, monkeypatch):
    monkeypatch.setattr("raydata_feed.plan.parting.SPAN_FAMILIES", 16)
    seen = set()

    def watched(row):
        seen.add(int(row["n"]))
        return twice(row)

    feed = (numbers(600).shuffle() if is_shuffled else numbers(600)).flat_map(watched).batch(50)
    with feed.loader(0) as loader:
        states = [(record(batch), json.dumps(loader.state_dict())) for batch in loader]
    with feed.loader(0) as loader:
        seen.clear()
        loader.load_state_dict(json.loads(states[-2][1]), same_feed=True)
        assert [record(batch) for batch in loader] == [states[-1][0]]
    assert len(seen) <= 32 + 25 + 24


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_row_that_never_ends_is_read_in_bounded_pieces(is_shuffled):
    made = Counter()

    def endless(row):
        while True:
            made["MB"] += 1
            yield {"clip": np.zeros(2**20, "uint8")}

    feed = numbers(1).flat_map(endless)
    feed = feed.shuffle(window_bytes=2**25) if is_shuffled else feed
    with feed.batch(4).loader(0) as loader:
        batches = iter(loader)
        with pytest.warns(rf.FeedWarning, match="window_bytes") if is_shuffled else nullcontext():
            assert next(batches).num_rows == 4
        made.clear()
        assert sum(next(batches).num_rows for _ in range(20)) == 80
    assert made["MB"] <= 80 + 64


def test_stored_state_resumes_to_the_same_rows():
    stored = json.loads(Path(__file__).with_name("flat_map_state_v2.json").read_text())
    feed = numbers(2000).flat_map(copies).take(3997).shuffle(3).random_map(drawn).batch(3)
    with feed.loader(0) as loader:
        loader.load_state_dict(stored["state"])
        assert [rows_of(batch) for batch in islice(loader, 2)] == stored["next"]


def test_take_counts_the_new_rows(small_pieces, tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"n": np.arange(20)}, 3)
    stream = rf.from_generator(lambda: ({"n": n} for n in range(20)))
    for source in numbers(20), rf.read_parquet(path), stream:
        feed = source.flat_map(copies)
        assert pairs_in(feed.take(8)) == pairs_in(feed.cache().take(8)) == pairs(20)[:8]
        assert sorted(pairs_in(feed.take(8).shuffle(), epoch=1)) == pairs(20)[:8]
        assert sorted(pairs_in(feed.take(8).cache().shuffle())) == pairs(20)[:8]
    assert pairs_in(feed.take(0)) == [] and pairs_in(feed.take(99)) == pairs(20)
    assert pairs_in(feed.take(8).take(9)) == pairs_in(feed.take(9).take(8)) == pairs(20)[:8]
    odd = feed.map(dict).filter(lambda row: row["copy"] % 2).take(3).map(dict)
    assert pairs_in(odd) == [(2, 1), (3, 1), (4, 1)]
    assert read(feed.take(2).flat_map(twice).take(3))["half"] == [0, 1, 0]


def test_take_between_siblings_keeps_the_promises(small_pieces):
    feed = numbers(20).flat_map(copies).take(9).flat_map(twice).take(15).shuffle().batch(6)
    assert check_promises(feed, (), rows=15, repeats=True)


def test_take_allows_random_values_but_no_random_count():
    crops = numbers(9).flat_map(lambda row: [{"x": random.random()} for _ in range(3)])
    assert len(read(crops.take(4))["x"]) == 4
    with pytest.raises(rf.ArgumentError, match="makes or drops rows by random draws"):
        read(numbers(9).flat_map(lambda row: [row] * random.randint(1, 3)).take(3))


def test_a_cache_spares_the_function_and_refuses_its_draws():
    calls = []
    feed = numbers(9).flat_map(lambda row: calls.append(1) or twice(row)).cache().shuffle()
    with feed.batch(99).loader(0) as loader:
        (first,), _ = list(loader), calls.clear()
        (second,) = loader
    assert not calls and sorted(first["n"]) == sorted(second["n"]) != second["n"].tolist()
    with pytest.raises(rf.ArgumentError, match="freeze_draws"):
        read(numbers(9).flat_map(lambda row: [{"x": random.random()}]).cache())


def test_shards_may_end_between_siblings(tmp_path):
    numbers(20).flat_map(copies).write_recordio(tmp_path, rows_per_shard=7, num_workers=0)
    assert pairs_in(rf.read_recordio(tmp_path)) == pairs(20)


def test_a_full_shuffle_spills_siblings_apart(tmp_path):
    feed = numbers(3).flat_map(lambda row: [{**row, "copy": copy} for copy in range(200)])
    feed = feed.map_batches(dict, rows=7).random_map(drawn)
    full = feed.shuffle(full=True, window_bytes=4000)
    full.write_recordio(tmp_path, num_workers=0)
    stored = read(rf.read_recordio(tmp_path))
    assert list(stored) == list(feed.schema)
    assert sorted(stored["own"]) == sorted(read(feed)["own"])
    assert 0.6 < np.mean(np.diff(stored["n"]) != 0) < 0.73
    assert abs(np.corrcoef(stored["copy"], np.arange(600))[0, 1]) < 0.15
    with pytest.raises(rf.ArgumentError, match="write them with write_recordio"):
        read(full)
    assert sorted(read(feed.shuffle(full=True))["own"]) == sorted(stored["own"])
