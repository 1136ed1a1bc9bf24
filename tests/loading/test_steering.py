"""`allow_changes`, `skip`, `batch_at(state=)` and the figures of a mix's feeds."""

import importlib.util
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest

import raydata_feed as rf
from tests.loading.steered import (
    APART,
    STEERED,
    documents,
    in_pairs,
    run,
    saved,
    source,
    tokens_in,
)
from tests.loading.stored_feeds import STORED
from tests.promises import epochs, numbers, record, write_parquet

A, B, C = map(source, range(3))


def named(weights, rows=60, **feeds):
    feeds = {"a": A, "b": B, "c": C} | feeds
    return rf.mix({name: feeds[name] for name in weights}, weights, rows)


def rows_in(records, number=None):
    rows = [row["ids"] for *_, batch in records for row in batch]
    return [ids for ids in rows if number in (None, ids[0] // APART)]


def changes_of(feed, state, **options):
    return feed.loader(0).load_state_dict(state, allow_changes=True, **options)


def test_another_batch_size_gives_the_same_rows_and_counts_steps_on():
    mixed = named({"a": 2, "b": 1}).shuffle(1)
    for feed in (A.shuffle(1), mixed, mixed.pack("ids", 9), A.flat_map(in_pairs).shuffle(1)):
        first, state = run(feed.batch(3), 5)
        with feed.batch(4).loader(0) as loader:
            assert len(loader.load_state_dict(state, allow_changes=True)) == 1
            steps = None if "flat_map" in str(feed) else len(loader)
            rest = list(map(record, loader))
        assert rows_in(first + rest) == rows_in(epochs(feed.batch(99)))
        assert rest[0][:2] == (0, 5) and steps in (None, 5 + len(rest))


@pytest.mark.parametrize("bucket", [False, True])
def test_ranks_that_make_only_their_own_rows_follow_a_change(bucket, tmp_path):
    table = {"n": np.arange(90), "w": np.arange(90) % 7}
    stored = rf.read_parquet(write_parquet(tmp_path / "a.parquet", table, 5))
    for rows in (stored.shuffle(1, window_bytes=2**20), stored.sample("w", 90), stored.cache()):
        rows = rows.map_batches(dict, 4)
        first, state = run(rows.batch(5, weight="w", bucket=bucket), 7)
        for teacher in (None, rf.Teacher(load_counter, ["n"], version="v1")):
            feed = (rows.distill(teacher) if teacher else rows).batch(6)
            ranks = [run(feed, 12, state, rank=n, world_size=2)[0] for n in range(2)]
            rest = [row for a, b in zip(*ranks, strict=True) if not a[0] for row in a[3] + b[3]]
            given = [row["n"] for row in (*(row for *_, own in first for row in own), *rest)]
            assert sorted(given) == sorted(row["n"] for row in epochs(rows.batch(90))[0][3])
            assert not teacher or all(row["twice"] == 2 * row["n"] for row in rest)


def test_the_length_leaves_out_rows_that_buckets_have_used():
    first, state = run(A.shuffle(1).batch(4, weight="ids", bucket=True), 3)
    with A.shuffle(1).batch(2).loader(0) as loader:
        loader.load_state_dict(state, allow_changes=True)
        assert len(loader) == 3 + 14 == 3 + len(rest := list(map(record, loader)))
        assert len(loader) == 20
    assert sorted(rows_in(first + rest)) == [row["ids"] for row in documents(0, 40)]


def test_a_feed_keeps_its_order_and_draws_when_it_moves_leaves_and_comes_back():
    def noisy(row, rng):
        return {"ids": [*row["ids"], APART * 9 + int(rng.integers(999))]}

    a, b, c = (feed.random_map(noisy) for feed in (A, B, C))
    unbroken = rows_in(run(rf.mix([a, b, c], [1, 1, 1], 60).shuffle(5).batch(6), 60)[0], 2)
    records, state = [], None
    for feeds in ([a, b, c], [a, c], [a], [c, b], [b, a, c]):
        new, state = run(rf.mix(feeds, [1] * len(feeds), 60).shuffle(5).batch(6), 7, state)
        records += new
    assert len(own := rows_in(records, 2)) > 60 and own == unbroken[: len(own)]


def test_what_has_changed_is_returned_and_logged(caplog):
    state = run(named({"a": 1, "b": 1}).batch(4), 3)[1]
    assert changes_of(named({"a": 1, "b": 1}).batch(4), state) == [] and not caplog.text
    feed = named({"a": 3, "c": 1}, 80, a=A.map(dict)).batch(8)
    changes = changes_of(feed, state)
    assert changes == [
        "the batch is size=8 drop_last=False, was size=4 drop_last=False",
        "an epoch of the mix has 80 rows, had 60",
        "feed 'a' has 60 rows an epoch, had 30",
        "the functions or teachers of feed 'a' have changed",
        "feed 'c' is added, with 20 rows an epoch",
        "feed 'b' is removed",
    ]
    assert "at step 3 of epoch 0" in caplog.text and "; ".join(changes) in caplog.text
    with pytest.raises(rf.StateError, match="allow_changes=True"):
        feed.loader(0).load_state_dict(state)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (A.shuffle(1), A.shuffle(2), "shuffle of the feed is seed=2"),
        (A, B, "content of the feed"),
        (A, A.take(9), "set of rows of the feed"),
        (named({"a": 1}).shuffle(1), named({"a": 1}).shuffle(2), "shuffle of feed 'a'"),
        (named({"a": 1}), named({"a": 1}, a=source(0, 41)), "data of feed 'a'"),
        (A.pack("ids", 9), A.pack("ids", 8), "the feed is packed in another way"),
        (rf.mix([A, B], [1, 1]), rf.mix([A, C], [1, 1]), "Give the feeds names"),
        (rf.mix([A, A], [1, 1]), rf.mix([A], [1]), "Give the feeds names"),
        (A, named({"b": 1, "c": 1}), "no feed has the data"),
        (A.filter(len).cache(), A.filter(bool).cache(), "set of rows"),
        (
            named({"a": 1}, a=A.pack("ids", 2)),
            named({"a": 1}).pack("ids", 2),
            "feed 'a' has rows that are partly used",
        ),
    ],
)
def test_a_change_that_cannot_keep_a_feeds_place_is_refused_by_name(old, new, message):
    with pytest.raises(rf.StateError, match=message):
        changes_of(new.batch(2), run(old.batch(1), 1)[1])


def test_damaged_edited_and_early_states_are_refused():
    feed = A.batch(3)
    state = run(feed, 1, run(A.batch(2), 23)[1])[1]
    for edit, message in (({"ledger": state["ledger"][:-8]}, "damaged"), ({"epoch": 2}, "changed")):
        with pytest.raises(rf.StateError, match=message):
            feed.loader(0).load_state_dict(state | edit)
    with pytest.raises(IndexError, match="changed at step 3 of epoch 1"):
        feed.batch_at(2, 1, state=state)
    with feed.loader(0) as loader, pytest.raises(rf.ArgumentError, match="changed at step 3"):
        loader.load_state_dict(state)
        loader.set_epoch(0)
    early = json.loads((STORED / "state_v1.json").read_text())["large arrays"]["state"]
    with pytest.raises(rf.StateError, match="earlier release"):
        changes_of(numbers(100_000).shuffle(2).map(dict).batch(5), early)
    records, state = run(numbers(100_000).shuffle(2).batch(5), 2, early)
    assert changes_of(numbers(100_000).shuffle(2).map(dict).batch(5), state)
    # Another batch size needs no such step.
    doubled = run(feed := numbers(100_000).shuffle(2).batch(10), 1, early)
    assert doubled[0][0][3] == records[0][3] + records[1][3] and not changes_of(feed, doubled[1])


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("packs", [False, True])
def test_a_changed_function_starts_only_the_half_emitted_documents_again(seed, packs):
    def feed_of(fn):
        feed = (A if seed is None else A.shuffle(seed)).map(fn)
        return (feed.pack("ids", 2) if packs else feed.flat_map(in_pairs)).batch(1)

    for steps in (7, 8, 9, 60):
        first, state = run(feed_of(lambda row: row), steps)
        with feed_of(lambda row: {"ids": -row["ids"]}).loader(0) as loader:
            assert len(loader.load_state_dict(state, allow_changes=True)) == 1
            rest = tokens_in(map(record, loader))
        emitted = set(tokens_in(first))
        left = [row["ids"] for row in documents(0, 40) if not emitted >= set(row["ids"])]
        assert sorted(-token for token in rest) == [*itertools.chain(*left)]


def test_state_does_not_grow_with_changes_and_holds_a_large_span_in_64_kb():
    sizes, state = [], None
    for number in range(40):
        feed = named({"a": 1 + number % 3, "bc"[number % 2]: 2}).shuffle(1).pack("ids", 6)
        state = run(feed.batch(2 + number % 2), 1, state)[1]
        sizes.append(len(json.dumps(state)))
    assert max(sizes[20:]) < 1.2 * max(sizes[:20]) < 4000
    rng = np.random.default_rng(0)
    large = [rf.from_arrays({"w": rng.integers(1, 999, 300_000)}) for _ in range(2)]
    state = None
    for weights in ([1, 1], [1, 2], [2, 1]):
        feed = rf.mix(large, weights).shuffle(1).batch(1024, weight="w", bucket=True)
        with feed.loader(0) as loader:
            if state:
                loader.load_state_dict(state, allow_changes=True)
            loader.skip(32 if state else 64)
            state = saved(loader)
        assert 10_000 < len(json.dumps(state)) < 64_000
    offsets = np.append(0, rng.integers(3000, 9000, 1000).cumsum())
    books = rf.from_arrays({"ids": rf.Ragged(np.ones(offsets[-1], np.uint8), offsets)})
    with books.shuffle(1).pack("ids", 67, whole=False).batch(1000).loader(0) as loader:
        for _ in range(5):
            loader.skip(9)
            assert len(json.dumps(saved(loader))) < 32_000  # A change may leave two such spans.


def test_a_skip_in_a_loop_or_before_one_goes_on_as_an_unbroken_run():
    for feed in (A.shuffle(1).batch(7), A.filter(len).batch(7, drop_last=True)):
        expected, each = epochs(feed, 4), len(epochs(feed))
        for steps in (0, 1, each - 2, each - 1, each, each + 1, 2 * each):
            rest = expected[steps + 1 :]
            with feed.loader(0) as loader:
                loader.skip(steps)
                assert record(next(iter(loader))) == expected[steps]
            with feed.loader(0) as loader:
                next(iter(loader))  # That loop is left.
                loader.skip(steps)
                assert record(next(iter(loader))) == rest[0]
            with feed.loader(0) as loader:
                next(batches := loader.cycle())
                loader.skip(steps)
                assert record(next(batches)) == rest[0]
            with feed.loader(0 if "filter" in str(feed) else None) as loader:
                records = []
                while (epoch := loader.epoch) < 4:
                    loader.set_epoch(epoch)
                    for batch in loader:
                        assert batch.epoch == epoch
                        records.append(record(batch))
                        loader.skip(steps * (len(records) == 1))
                assert records[1:] == rest
    with pytest.raises(rf.ArgumentError, match="n must"):
        A.batch(1).loader(0).skip(-1)
    with pytest.raises(rf.ArgumentError, match="no batch"):
        A.batch(99, drop_last=True).loader(0).skip(1)


def test_a_skip_by_weight_passes_over_a_mix_of_a_feed_and_a_mix():
    a, b, c = (feed.pack("ids", 9) for feed in (A, B, C))
    feed = named({"a": 1, "b": 1}, a=a, b=named({"b": 1, "c": 1}, b=b, c=c))
    feed = feed.batch(budget=20, weight="ids")
    with feed.loader(0) as loader:
        loader.skip(7)
        assert record(next(iter(loader))) == run(feed, 8)[0][-1]


def test_a_skip_reads_nothing_where_lengths_are_known(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"n": np.arange(500)}, 50)
    feed = rf.mix([rf.read_parquet(path), numbers(70)], [3, 1], 400).batch(8)
    with feed.loader(0) as loader:
        path.rename(hidden := tmp_path / "hidden")
        loader.skip(10**9 + 3)
        hidden.rename(path)
        assert loader.stats(show=False)["feeds"]["0"]["rows"] == 6 * (10**9 + 3)
        assert record(next(iter(loader))) == record(feed.batch_at(3, 10**9 // 50))


ASKED = []


def load_counter():
    def count(batch):
        ASKED.extend(batch["n"].tolist())
        return {"twice": 2 * batch["n"]}

    return count


@pytest.mark.parametrize("kind", ["plain", "filtered", "mixed", "budget"])
def test_a_skip_asks_no_teacher_about_the_skipped_rows(kind):
    rows = rf.from_arrays({"n": np.arange(4000), "w": np.ones(4000, int)})
    rows = rows if kind in ("plain", "budget") else rows.filter(len)
    feed = rows.distill(rf.Teacher(load_counter, ["n"], version="v1"))
    feed = rf.mix([feed], [1], 4000) if kind == "mixed" else feed
    feed = feed.batch(budget=10, weight="w") if kind == "budget" else feed.batch(10)
    with feed.loader(0) as loader:
        ASKED.clear()
        loader.skip(150)
        assert next(iter(loader))["twice"][0] == 3000
    assert not [n for n in ASKED if 100 <= n < 1500]  # The first rows tell the types.


def test_the_figures_of_each_feed_cover_the_whole_run(capsys):
    for feed_of in (
        lambda weights: named(weights, a=A.pack("ids", 9), b=B.pack("ids", 9)).batch(3),
        lambda weights: named(weights).batch(budget=20, weight="ids", bucket=True),
    ):
        first, state = run(feed_of({"a": 1, "b": 1}), 9)
        second, state = run(feed := feed_of({"a": 5, "b": 1}), 25, state)
        with feed.loader(0, rank=1, world_size=2) as loader:
            loader.load_state_dict(state)
            figures = loader.stats()["feeds"]
        for number, own in enumerate(figures.values()):
            rows = rows_in(first + second, number)
            assert (own["rows"], own["tokens"]) == (len(rows), np.count_nonzero(np.hstack(rows)))
            assert abs(own["passes"] - own["tokens"] / 200) < 0.35
        assert figures["a"]["passes"] > 1 and "passes" in capsys.readouterr().out
    windows = rf.from_arrays({"ids": np.ones((10, 4), int)})
    with rf.mix([windows], [1], 25).batch(5).loader(0) as loader:
        list(loader)
        assert loader.stats()["feeds"] == {"0": {"rows": 25, "tokens": 100, "passes": 2.5}}


def test_tokens_are_unknown_once_some_were_not_counted():
    mixed, state, tokens = named({"a": 1}), None, []
    for weight in ("ids", None, "ids"):
        state = run(feed := mixed.batch(2, weight=weight), 3, state)[1]
        with feed.loader(0) as loader:
            loader.load_state_dict(state)
            tokens.append(loader.stats(show=False)["feeds"]["a"]["tokens"])
    assert tokens == [sum(len(row["ids"]) for row in documents(0, 40)[:6]), None, None]


def test_passes_count_the_used_parts_of_long_documents_and_of_files(tmp_path):
    books = {"ids": list(np.ones((40, 200), int))}
    held = rf.from_arrays(books, schema={"ids": rf.sequence("int64")})
    stored = rf.read_parquet(write_parquet(tmp_path / "a.parquet", books, 1))
    for feed in (
        rf.mix([held.pack("ids", 10, whole=False)], [1], 9000).shuffle(1),
        rf.mix([held], [1], 40).shuffle(1).pack("ids", 10),
        rf.mix([stored.pack("ids", 10)], [1], 9000).shuffle(1),
    ):
        with feed.batch(80).loader(0) as loader:
            for step, _ in zip(range(1, 14), loader.cycle(), strict=False):
                assert abs(loader.stats(show=False)["feeds"]["0"]["passes"] - step / 10) < 0.01


@pytest.mark.parametrize("name", STEERED)
def test_stored_state_of_a_changed_run_resumes_and_can_be_changed_again(name):
    stored = json.loads((STORED / "steered_v2.json").read_text())[name]
    *_, last, following = STEERED[name]
    with last.loader(0) as loader:
        loader.load_state_dict(stored["state"])
        assert rows_in(map(record, itertools.islice(loader.cycle(), 12))) == stored["next"]
    assert rows_in(run(following, 12, stored["state"])[0]) == stored["changed"]


def test_served_and_shared_loaders_take_a_change_and_a_skip(monkeypatch):
    first = named({"a": 1, "b": 1}).shuffle(1).pack("ids", 6).batch(2)
    feed = named({"a": 1, "c": 2}).shuffle(1).filter(len).pack("ids", 6).batch(4)
    state = run(first, 5)[1]
    expected, after = run(feed, 14, state)

    def read(loader):
        with loader:
            loader.load_state_dict(state, allow_changes=True)
            batches = loader.cycle()
            records = [record(next(batches))]
            loader.skip(3)
            records += map(record, itertools.islice(batches, 10))
            assert saved(loader) == after
        return records

    del expected[1:4]
    with feed.serve("steered", 2, 1), rf.connect("steered", 0) as unchanged:
        next(iter(unchanged))  # Its blocks must not serve the changed run.
        ranks = [read(rf.connect("steered", rank)) for rank in (0, 1)]
    assert [a[3] + b[3] for a, b in zip(*ranks, strict=True)] == [own[3] for own in expected]
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "steered")
    # One process plays both ranks, so its second loader must count as a first one.
    monkeypatch.setattr("raydata_feed.loading.config._declare", lambda key, own: [(key, own)])
    assert [read(feed.loader(1, rank=n, world_size=2, shared="both")) for n in (0, 1)] == ranks


@pytest.mark.slow
def test_the_example_repeats_and_loses_no_token_and_keeps_its_shares(tmp_path, capsys):
    path = Path(__file__).parents[2] / "examples" / "steer_pretraining.py"
    spec = importlib.util.spec_from_file_location("steer_pretraining", path)
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    example.write_sources(tmp_path)
    seen = {stage.title: [] for stage in example.STAGES}
    states = example.train(tmp_path, lambda stage, b: seen[stage.title].append(b["ids"].numpy()))
    for stage in example.STAGES:
        sources = np.concatenate(seen[stage.title]) // 10**6
        for name, weight in stage.weights.items():
            assert abs((sources == example.SOURCES.index(name)).mean() - weight / 10) < 0.01
    losses = re.findall(r", loss ([\d.]+)", capsys.readouterr().out)
    assert float(losses[-1]) < float(losses[0]) / 2

    def after(state, stage, steps):
        with example.feed_of(tmp_path, stage).loader(0) as loader:
            loader.load_state_dict(json.loads(state), allow_changes=True)
            return [batch["ids"] for batch in itertools.islice(loader, steps)]

    # With the skipped steps and the rest of its pass, each source has given every token once.
    given = [*itertools.chain(*seen.values()), *after(states[-2], example.STAGES[-1], 10)]
    for number, name in enumerate(example.SOURCES):
        rest = after(states[-1], example.Stage("", {name: 1}, 6000), 1)
        tokens = np.concatenate([*given, *rest]).ravel()
        own = tokens[(tokens > 0) & (tokens // 10**6 == number)] - number * 10**6
        assert np.array_equal(np.sort(own[: own.max()]), np.arange(1, own.max() + 1))
