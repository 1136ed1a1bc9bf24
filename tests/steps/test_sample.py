import json

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.plan.sampling import Line, bounds_of, draws_of
from tests.promises import check_promises, epochs, numbers, read, write_parquet
from tests.samples import lengths_of, tokens

pytestmark = pytest.mark.filterwarnings("ignore::raydata_feed.FeedWarning")  # Windows are tiny.

WEIGHTS = np.array([0, 1, 0.25, 7, 2.5] * 8 + [0] * 16 + [3] * 4)
TABLE = {"n": np.arange(60), "w": WEIGHTS}


def source_of(kind, folder):
    if kind == "arrays":
        return rf.from_arrays(TABLE)
    if kind == "parquet":
        path = write_parquet(folder / "a.parquet", TABLE, 4)
        return rf.read_parquet(path).shuffle(1, window_bytes=150)
    for part in range(3):
        lines = (json.dumps({"n": n, "w": WEIGHTS[n]}) for n in range(20 * part, 20 * part + 20))
        (folder / f"{part}.jsonl").write_text("\n".join(lines))
    return rf.read_jsonl(folder).shuffle(2, window_bytes=400)


def add_noise(row, rng):
    return {**row, "noise": rng.random()}


def is_even(row):
    return row["n"] % 2 == 0


def doubler():
    return lambda batch: {"twice": batch["n"] * 2}


def column(records, name, epoch=None):
    return [row[name] for at, *_, rows in records if epoch in (None, at) for row in rows]


def assert_counts(drawn, weights, rows):
    counts, expected = np.bincount(drawn, minlength=len(weights)), weights / weights.sum() * rows
    assert len(drawn) == rows and (abs(counts - expected) < 1).all()


@pytest.mark.parametrize("kind", ["arrays", "parquet", "json lines"])
@pytest.mark.parametrize("weights", [WEIGHTS, "w"], ids=["array", "field"])
def test_sampling_keeps_the_promises_with_fresh_draws_for_each_copy(kind, weights, tmp_path):
    feed = source_of(kind, tmp_path).sample(weights, 90).select("n").random_map(add_noise)
    assert feed.num_rows == 90
    readers = (1,) * (kind == "parquet" and isinstance(weights, str))
    records = check_promises(feed.batch(16), readers, 90, repeats=True)
    for epoch in range(2):
        assert_counts(column(records, "n", epoch), WEIGHTS, 90)
    assert sorted(column(records, "n", 0)) != sorted(column(records, "n", 1))
    assert len(set(column(records, "noise"))) == 180


@pytest.mark.parametrize("seed", range(8))
def test_counts_are_within_one_of_their_expectation_and_right_on_average(seed, monkeypatch):
    monkeypatch.setattr("raydata_feed.plan.sampling._GROUP_BITS", seed % 4)
    rng = np.random.default_rng(seed)
    weights = rng.lognormal(0, 2, 50 + seed) * (rng.random(50 + seed) < 0.7)
    rows, windows, mean = int(rng.integers(1, 200)), np.split(weights, [0, 9, 30]), 0
    for key in rng.integers(2**63, size=200).tolist():
        draws = draws_of(np.array([own.sum() for own in windows]), rows, key)
        drawn = np.concatenate(
            [
                first + Line(bounds_of(own, each.length), each).rows_at(np.arange(each.count))
                for first, own, each in zip([0, 0, 9, 30], windows, draws, strict=True)
                if each.count
            ]
        )
        assert_counts(drawn, weights, rows)
        mean += np.bincount(drawn, minlength=len(weights)) / 200
    assert abs(mean - weights / weights.sum() * rows).max() < 0.15


@pytest.mark.parametrize("count", [20_000, 300_000])
def test_data_with_a_period_is_not_drawn_in_step_with_it(count):
    feed = numbers(count).sample(np.ones(count), count // 2).batch(count)
    first, second = (feed.batch_at(0, epoch)["n"] for epoch in range(2))
    assert len(set(first.tolist())) == count // 2 and abs((first % 2).mean() - 0.5) < 0.02
    assert abs(np.isin(first, second).mean() - 0.5) < 0.02
    assert abs(np.corrcoef(first, np.arange(len(first)))[0, 1]) < 0.04


def test_an_epoch_of_any_length_needs_no_table_of_its_draws():
    batch = numbers(3).sample([1, 0, 3], 10**11).batch(4000).batch_at(10**7)
    assert abs(np.bincount(batch["n"]) - [1000, 0, 3000]).max() < 120


@pytest.mark.parametrize("kind", ["arrays", "parquet", "json lines"])
def test_earlier_steps_decide_the_rows_and_may_make_the_weights(kind, tmp_path):
    source, n = source_of(kind, tmp_path), np.arange(60)
    part = source.split([0.5, 0.5])[0]
    held = np.isin(n, read(part)["n"])
    cases = [
        (source.filter(is_even).sample("w", 70), WEIGHTS * (n % 2 == 0)),
        (source.filter(is_even).cache().sample(WEIGHTS[::2], 70), WEIGHTS * (n % 2 == 0)),
        (source.map(lambda row: {**row, "w": row["n"] % 3}).sample("w", 70), n % 3),
        (source.map(dict).cache().sample(WEIGHTS, 70), WEIGHTS),
        (source.cache().sample("w", 70).select("n"), WEIGHTS),
        (part.sample("w", 70), WEIGHTS * held),
        (part.sample(WEIGHTS[held], 70), WEIGHTS * held),
    ]
    if kind == "arrays":
        cases.append((part.sample(WEIGHTS, 70), WEIGHTS * held))
        cases.append((source.take(9).sample("w", 70), WEIGHTS * (n < 9)))
        first_even = source.filter(is_even).take(5)
        cases.append((first_even.sample("w", 70), WEIGHTS * (n % 2 == 0) * (n < 9)))
    for feed, weights in cases:
        assert feed.num_rows == 70
        assert_counts(read(feed)["n"], weights, 70)
    assert part.sample("w").num_rows == held.sum()


def test_later_steps_see_each_draw(tmp_path):
    feed = source_of("parquet", tmp_path).sample("w", 90)
    drawn = read(feed)["n"]
    assert read(feed.filter(is_even))["n"] == [n for n in drawn if n % 2 == 0]
    noise = read(feed.flat_map(lambda row: [row, row]).random_map(add_noise))["noise"]
    assert len(set(noise)) == 180
    with rf.Teacher(doubler, ["n"], version=1) as teacher:
        taught = feed.distill(teacher, cache=tmp_path / "cache").random_map(add_noise)
        records = check_promises(taught.batch(32), (), 90, repeats=True)
    assert column(records, "twice", 0) == [2 * n for n in drawn]
    assert len(set(column(records, "noise"))) == 180
    for number, written in enumerate([feed.select("n"), rf.from_arrays(TABLE).sample("w", 900)]):
        written.write_recordio(tmp_path / str(number), num_workers=0, rows_per_shard=400)
        assert read(rf.read_recordio(tmp_path / str(number))) == read(written)


def test_sampled_feeds_are_mixed_packed_and_counted(tmp_path):
    arrays = rf.from_arrays(TABLE).sample(np.ones(60), 25)
    mixed = rf.mix([source_of("parquet", tmp_path).sample("w", 40), arrays], [2, 1], 90)
    records = check_promises(mixed.batch(32), (), 90, repeats=True)
    assert_counts([row for row in column(records, "id") if row < 60][40:80], WEIGHTS, 40)
    table = read(tokens(lengths_of(60))) | {"w": WEIGHTS}
    stored = rf.read_parquet(write_parquet(tmp_path / "b.parquet", table, 8))
    for source in stored, rf.from_arrays(table):
        feed = source.sample("w", 200).select("ids").pack("ids", 8, whole=False).batch(4)
        assert len(feed.loader(0)) == len(epochs(feed))


def test_a_shuffle_is_implied_and_may_stand_on_either_side():
    feed = rf.from_arrays(TABLE)
    assert read(feed.sample("w").shuffle(3)) == read(feed.shuffle(3).sample("w"))
    assert read(feed.sample("w", seed=3)) == read(feed.sample("w", seed=3).shuffle(3))
    assert sorted(read(feed.sample("w"))["n"]) != sorted(read(feed.sample("w", seed=1))["n"])


def test_state_names_other_weights():
    state = numbers(3).sample([1, 2, 3]).batch(2).loader(0).state_dict()
    numbers(3).sample([2.0, 4.0, 6.0]).batch(2).loader(0).load_state_dict(state)
    with pytest.raises(rf.StateError, match="sample is rows=3 seed=0 weights="):
        numbers(3).sample([1, 2, 4]).batch(2).loader(0).load_state_dict(state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda f: f.sample([1, -1, 1]), "weights has -1 for row 1"),
        (lambda f: f.sample([1, 1, np.nan]), "has nan for row 2"),
        (lambda f: f.sample(np.float32([np.inf, 1, 1])), "has inf for row 0"),
        (lambda f: f.sample([0, 0, 0]), "none that weighs above 0"),
        (lambda f: f.take(0).sample("n"), "no row to draw"),
        (lambda f: f.sample([1, 1]), "each of the feed's 3 rows, but weights has 2"),
        (lambda f: f.sample([1, None, 1]), "a number for each row"),
        (lambda f: f.sample({0: 1, 1: 1, 2: 1}), "a number for each row"),
        (lambda f: f.sample(np.ones((3, 1))), "a number for each row"),
        (lambda f: f.sample("nn"), "did you mean 'n'"),
        (lambda f: f.sample("text"), r"field 'text' is rf.text\(\)"),
        (lambda f: f.sample("signed"), "field 'signed' has -2 for row 2"),
        (lambda f: f.sample("null"), "'null'.* row 1"),
        (lambda f: f.sample("n", 0), "rows must be at least 1"),
        (lambda f: f.sample("n").sample("n"), "sampled already"),
        (lambda f: f.sample("n").shuffle().shuffle(), "shuffled already"),
        (lambda f: f.sample("n").shuffle(full=True), "leave full out"),
        (lambda f: f.sample("n").take(1), "put take before sample"),
        (lambda f: f.sample("n").subset([1]), "put subset before sample"),
        (lambda f: f.sample("n").cache(), r"put cache\(\) before sample"),
        (lambda f: rf.mix([f.sample("n"), f], [1, 1]).split([1]), "put split before sample"),
        (lambda f: rf.mix([f, f], [1, 1]).sample("n"), "put it before mix"),
        (lambda f: f.flat_map(lambda row: [row]).sample("n"), "cannot weigh those"),
        (lambda f: f.random_map(add_noise).sample("noise"), "put sample before that step"),
        (lambda f: f.filter(lambda row: np.random.random() < 2).sample("n"), "global generator"),
        (lambda f: rf.from_generator(iter, [[{"n": 1}]]).sample("n"), "only be read in order"),
    ],
)
def test_what_cannot_be_sampled_is_named(make, message):
    table = {"n": [0, 1, 2], "text": ["a", "b", "c"], "signed": [0, 1, -2], "null": [1, None, 1]}
    with pytest.raises(rf.FeedError, match=message):
        make(rf.from_arrays(table))
