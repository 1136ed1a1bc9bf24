"""Steps that cannot mean what they say are refused, and each error's way out works."""

import copy
import random

import numpy as np
import pytest
import torch

import raydata_feed as rf
from tests.promises import epochs, numbers, read, write_parquet

DRAWS = {"random": random.random, "numpy": np.random.rand, "torch": lambda: torch.rand(1).item()}


def counts(feed, count=3):
    return [sum(b.num_rows for b in loader) for loader in [feed.batch(64).loader(0)] * count]


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_take_after_a_filter_that_draws_is_refused(draw):
    for keeps in (0.5, 0.9999):
        feed = numbers(5000).filter(lambda row, keeps=keeps: draw() < keeps)
        with pytest.raises(rf.ArgumentError, match=r"take\(100\) after filter.*move take before"):
            counts(feed.take(100))
    assert counts(feed.cache(freeze_draws=True).take(100)) == [100] * 3


def test_take_after_a_filter_of_drawn_or_grouped_values_is_refused():
    drawn = numbers(900).map(lambda row: {**row, "x": random.random()})
    grouped = numbers(900).map_batches(lambda b: {**b, "x": b["n"] / (b["n"].max() + 1)}, 16)
    for feed in (drawn, grouped):
        with pytest.raises(rf.ArgumentError, match="random draws or by their map_batches group"):
            counts(feed.filter(lambda row: row["x"] < 0.97).take(100))
        assert counts(feed.filter(lambda row: row["n"] % 2).take(100).shuffle()) == [100] * 3


class Augmented:
    def __len__(self):
        return 50

    def __getitem__(self, row):
        return {"x": random.random()}


def drawing_feeds(draw):
    return {
        "map": numbers(50).map(dict).map(lambda row: {"x": draw()}),
        "a late row": numbers(900).map(lambda row: {"x": draw() if row["n"] == 777 else 0.0}),
        "filter": numbers(50).filter(lambda row: draw() < 0.5),
        "map_batches": numbers(50).map_batches(lambda b: {"x": b["n"] + draw()}),
        "from_items": rf.from_items(Augmented()),
        "from_generator": rf.from_generator(
            lambda: ({"x": n > 200 and draw()} for n in range(300))
        ).map(lambda row: {"x": float(row["x"])}),
    }


@pytest.mark.parametrize("kind", drawing_feeds(None))
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_cache_after_code_that_draws_is_refused_unless_frozen_draws_are_asked_for(kind, draw):
    feed = drawing_feeds(draw)[kind]
    with pytest.raises(rf.ArgumentError, match=r"cache\(\) after .*draws.*freeze_draws=True"):
        epochs(feed.cache().batch(1000))
    first, second = epochs(feed.cache(freeze_draws=True).batch(1000), 2)
    assert first[3] == second[3] == epochs(feed.batch(1000))[0][3]


def test_readers_refuse_that_cache_too():
    with pytest.raises(rf.ArgumentError, match="freeze_draws"):
        epochs(
            drawing_feeds(lambda: random.random())["a late row"].cache().batch(100), num_workers=1
        )


def test_cache_is_allowed_before_draws_and_after_code_that_draws_only_to_set_itself_up():
    built = []

    def lazy(row):
        if not built:
            built.append(torch.nn.Linear(2, 2))
        return row

    feed = numbers(50).map(lazy).cache().map(lambda row: {"x": random.random()})
    first, second = epochs(feed.batch(50), 2)
    assert first[3] != second[3]
    frozen = numbers(9).random_map(lambda row, rng: {"x": rng.random()}).cache(freeze_draws=True)
    first, second = epochs(frozen.map(dict).cache().batch(9), 2)
    assert first[3] == second[3]


def unknown_lengths(folder):
    (folder / "a.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(50)))
    parquet = write_parquet(folder / "a.parquet", {"n": np.arange(1000)}, 25)
    return {
        "csv": rf.read_csv(folder / "a.csv"),
        "generator": rf.from_generator(lambda: ({"n": n} for n in range(50))),
        "parquet": rf.read_parquet(parquet, filters=[("n", "<", 45)]),
        "take": rf.from_generator(lambda: ({"n": n} for n in range(900))).take(50),
    }


@pytest.mark.parametrize("kind", ["csv", "generator", "parquet", "take"])
@pytest.mark.parametrize("absent", [50, 777, 5 << 40])
def test_subset_of_an_id_that_does_not_exist_is_an_error(kind, absent, tmp_path):
    feed = unknown_lengths(tmp_path)[kind]
    assert read(feed.subset([3, 44])) == {"n": [3, 44]}
    assert sum(len(read(part)["n"]) for part in feed.split([0.5, 0.5])) in (45, 50)
    with pytest.raises(IndexError, match=f"subset names row {absent}, which is not in the feed"):
        read(feed.subset([3, absent]).shuffle())


def test_subset_of_a_row_that_filters_leave_out_is_an_error(tmp_path):
    with pytest.raises(IndexError, match="row 47"):
        read(unknown_lengths(tmp_path)["parquet"].subset([3, 47]))


def misspelt(row):
    return {"x": row["nn"]}


@pytest.mark.parametrize("shape", ["plain", "declared", "cached", "filtered", "mixed"])
def test_skipping_every_row_is_an_error_and_commits_nothing(shape, tmp_path):
    skipping = numbers(50).map(misspelt, on_error="skip")
    feed = {
        "plain": skipping,
        "declared": numbers(50).map(misspelt, on_error="skip", schema={"x": "int64"}),
        "cached": skipping.cache(),
        "filtered": skipping.filter(len).map(dict),
        "mixed": rf.mix([skipping], [1], 5),
    }[shape]
    message = r"no row is left.*dropped the 50 .*KeyError\('nn'\)"
    with pytest.raises(rf.DataError, match=message):
        epochs(feed.batch(4))
    numbers(3).write_recordio(tmp_path, num_workers=0)
    with pytest.raises(rf.DataError, match=message):
        feed.write_recordio(tmp_path, num_workers=0, overwrite=True)
    assert read(rf.read_recordio(tmp_path)) == {"n": [0, 1, 2]}


def test_a_later_epoch_in_which_every_row_fails_is_an_error(tmp_path):
    (path := tmp_path / "needed").write_text("1")
    feed = numbers(20).map(lambda row: {"x": int(path.read_text())}, on_error="skip")
    loader = feed.batch(4).loader(0)
    assert len(list(loader)) == 5
    path.unlink()
    with pytest.raises(rf.DataError, match=r"no row is left.*FileNotFoundError"):
        list(loader)


@pytest.mark.parametrize("bucket", [False, True])
def test_skipping_every_row_for_its_weight_is_an_error(bucket):
    feed = rf.from_arrays({"ids": [[1] * 9] * 20})
    with pytest.raises(rf.ArgumentError, match=r"no row is left.*budget=8"):
        epochs(feed.batch(budget=8, weight="ids", heavy="skip", bucket=bucket))


TYPED = rf.from_arrays(
    {
        "ids": [[1] * 5] * 100 + [[1] * 6],
        "empty": [[]] * 100 + [["a"]],
        "nested": [[[1, 2]] * 2] * 100 + [[[1], [2, 3]]],
        "pairs": [np.ones((3, 2), "float16")] * 100 + [np.ones((1, 2), "float16")],
        "sparse": [[1, 2]] * 100 + [[3]],
        "label": np.ones(101, "uint8"),
    },
    schema={
        "ids": rf.sequence("int32"),
        "empty": rf.sequence(rf.text()),
        "nested": rf.sequence(rf.sequence("int16")),
        "pairs": rf.sequence(rf.dense("float16", 2)),
        "sparse": rf.sparse(9),
    },
)


@pytest.mark.parametrize(
    "steps",
    [
        lambda feed: feed.map(lambda row: row),
        lambda feed: feed.map(copy.deepcopy),
        lambda feed: feed.random_map(lambda row, rng: row),
        lambda feed: feed.map(dict).filter(len).map(dict),
        lambda feed: feed.map(dict, on_error="skip").cache().map(dict),
        lambda feed: feed.map_batches(dict, 8).map(dict),
        lambda feed: rf.mix([feed], [1]).map(dict),
    ],
)
def test_an_identity_map_keeps_every_type(steps):
    assert steps(TYPED).schema == TYPED.schema
    assert read(steps(TYPED)) == read(TYPED)


def test_a_field_that_is_passed_on_keeps_its_type_beside_those_that_are_made():
    def tokenize(row):
        return {"labels": row["ids"], "first": row["ids"][:2], "declared": row["ids"]}

    feed = TYPED.take(100).map(tokenize, schema={"declared": rf.dense("int64", 5)})
    assert feed.schema == {
        "labels": rf.sequence("int32"),
        "first": rf.dense("int32", 2),
        "declared": rf.dense("int64", 5),
    }


def test_code_that_seeds_the_generator_itself_may_be_cached_and_taken_from():
    calls = []

    def own_draw(n):
        calls.append(n)
        np.random.seed(int(n))
        return np.random.rand()

    def generate():
        np.random.seed(0)
        return ({"x": np.random.rand()} for _ in range(300))

    for feed in (
        rf.from_generator(generate),
        numbers(300).map_batches(lambda batch: {"x": batch["n"] + own_draw(1)}),
        numbers(300).map(lambda row: {"x": own_draw(row["n"])}),
    ):
        expected = epochs(feed.batch(50), 2)
        calls.clear()
        assert epochs(feed.cache().batch(50), 2) == expected
    assert len(calls) < 2 * 300
    taken = numbers(300).filter(lambda row: own_draw(row["n"]) < 0.5).take(40)
    assert [len(rows) for *_, rows in epochs(taken.batch(50), 2)] == [40, 40]


def test_a_generator_over_a_torch_loader_may_be_cached_unless_that_shuffles():
    from torch.utils.data import DataLoader

    def generate(shuffle):
        return ({"n": n} for n in DataLoader(range(200), 8, shuffle=shuffle))

    plain, shuffled = (rf.from_generator(generate, [s], batched=True) for s in (False, True))
    assert epochs(plain.cache().batch(50), 2) == epochs(numbers(200).batch(50), 2)
    with pytest.raises(rf.ArgumentError, match="freeze_draws"):
        epochs(shuffled.cache().batch(50))
