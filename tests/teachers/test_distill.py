"""Knowledge meets its own row, whatever stands around `distill`."""

import pickle
import random
import threading
from itertools import islice

import numpy as np
import pytest
import torch

import raydata_feed as rf
from tests.promises import check_promises, epochs, numbers, read, record, write_parquet
from tests.teachers.echo import assert_aligned, sentences, teacher_of


def odd(row):
    return row["n"] % 3


def grouped(batch):
    return {**batch, "group": np.full(batch.num_rows, batch["n"][0])}


def counted(shard):
    return ({"n": n} for n in range(shard * 35, shard * 35 + 35))


FEEDS = {
    "shuffled": lambda t, _: numbers(70).shuffle().distill(t),
    "filtered before": lambda t, _: numbers(70).shuffle().filter(odd).distill(t),
    "filtered by it": lambda t, _: numbers(70).distill(t).filter(lambda r: r["echo"][0] % 3),
    "among groups": lambda t, _: (
        numbers(70).shuffle().map_batches(grouped, 5).distill(t).map_batches(grouped, 3)
    ),
    "taken after": lambda t, _: numbers(70).distill(t).filter(odd).take(30).shuffle(),
    "kept in memory": lambda t, _: numbers(70).shuffle().distill(t).cache().map(dict),
    "after memory": lambda t, _: numbers(70).shuffle().map(dict).cache().distill(t),
    "generated": lambda t, _: rf.from_generator(counted, [0, 1]).map(dict).distill(t),
    "in windows": lambda t, folder: (
        rf.read_parquet(write_parquet(folder / "a", {"n": np.arange(90)}, 2))
        .shuffle(window_bytes=300)
        .filter(odd)
        .distill(t, cache=folder / "cache")
    ),
}
ON_READERS = ("taken after", "kept in memory", "in windows")


@pytest.mark.parametrize("name", FEEDS)
def test_the_promises_hold(name, spy, tmp_path):
    with_readers = name in ON_READERS
    feed = FEEDS[name](teacher := spy.teacher(batch_size=2), tmp_path).batch(11)
    assert_aligned(expected := check_promises(feed, readers=()))
    if with_readers:
        with teacher:
            assert epochs(feed, 2, num_workers=2) == expected


def whole_call(batch):
    """Its output shows all rows of the call, and a draw."""
    calls = np.full(batch.num_rows, sum(batch["n"] ** 2))
    return {"call": calls, "draw": np.full(batch.num_rows, random.random())}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("world_size", [1, 3])
def test_calls_follow_neither_timing_nor_a_resume(seed, world_size, monkeypatch):
    teacher = teacher_of(whole_call, ["n", "ids"], batch_size=3, budget=70)
    feed = sentences(400, seed).shuffle().filter(odd).distill(teacher).batch(25)
    share = {"rank": seed % world_size, "world_size": world_size}
    expected, rng = epochs(feed, **share), np.random.default_rng(seed)
    monkeypatch.setattr(
        "raydata_feed.scheduler.block_sizer.BlockSizer.record",
        lambda pace, rows, summary: setattr(pace, "rows", int(rng.integers(1, 90))),
    )
    assert epochs(feed, **share) == expected
    with feed.loader(0, **share) as first, feed.loader(0, **share) as second:
        for batch in first:
            second.load_state_dict(first.state_dict())
            following = [b["call"].tolist() for b in second]
            rest = expected[batch.step + 1 :]
            assert following == [[row["call"] for row in rows] for *_, rows in rest]


@pytest.mark.parametrize("order", ["distill first", "cache first"])
def test_calls_beside_cache_are_full_and_the_same_after_a_resume(order):
    teacher, rows = teacher_of(whole_call, batch_size=100), numbers(1500).shuffle()
    feed = (
        rows.distill(teacher).cache() if order == "distill first" else rows.cache().distill(teacher)
    )
    expected = epochs(feed.batch(400), 2)
    assert len({row["call"] for *_, batch in expected[:4] for row in batch}) <= 16
    with feed.batch(400).loader(0) as first:
        for done, _ in enumerate(islice(first.cycle(), 7), 1):
            with feed.batch(400).loader(0) as second:
                second.load_state_dict(first.state_dict())
                assert record(next(second.cycle())) == expected[done]


def test_many_ranks_do_not_hold_many_large_rows_to_sort_them():
    made = []
    rows = numbers(20_000).map(lambda row: made.append(1) or {**row, "x": np.zeros(2**13)})
    feed = rows.filter(odd).distill(teacher_of(whole_call)).batch(256)
    next(iter(feed.loader(0, rank=0, world_size=32)))
    assert len(made) < 2000


def test_calls_are_the_same_on_replicas():
    teacher = teacher_of(whole_call, ["n", "ids"], batch_size=4, replicas=2)
    feed = sentences(900).shuffle().filter(odd).distill(teacher).batch(50)
    expected = epochs(feed, 2)
    assert epochs(feed, 2, num_workers=2) == expected
    assert len({row["draw"] for *_, rows in expected for row in rows}) > 250


@pytest.mark.parametrize("counts", ["known", "unknown"])
def test_ranks_share_the_scoring(counts, spy):
    rows = numbers(1000).shuffle() if counts == "known" else numbers(1500).shuffle().filter(odd)
    feed = rows.distill(spy.teacher(batch_size=4)).batch(90)
    for rank in range(4):
        spy.clear()
        own = [row["n"] for *_, rows in epochs(feed, rank=rank, world_size=4) for row in rows]
        assert sorted(spy.rows.values()[-len(own) :]) == sorted(own)
        assert len(spy.rows.values()) <= len(own) + 32


def test_calls_keep_the_limits_and_waste_little_on_padding():
    calls = []

    def score(batch):
        calls.append(batch["ids"].pad()[1])
        return {"length": batch["ids"].lengths}

    teacher = teacher_of(score, "ids", batch_size=16, budget=300)
    rows = read(sentences(2000).shuffle().distill(teacher))
    assert rows["length"] == list(map(len, rows["ids"]))
    assert max(map(len, calls)) == 16 and max(mask.size for mask in calls) <= 300
    assert sum(mask.sum() for mask in calls) / sum(mask.size for mask in calls) > 0.93
    with pytest.raises(
        rf.SchemaError, match=r"row 0 has 34 tokens, over the budget=30 of teacher T"
    ):
        read(sentences(9).distill(teacher_of(score, "ids", budget=30)))


def test_text_counts_a_token_for_each_byte_and_a_long_one_goes_alone():
    calls = []
    teacher = teacher_of(lambda b: calls.append(b["t"]) or {"u": b["t"]}, "t", budget=8)
    texts = ["ab", "é" * 9, "", "abcd", "abc"]
    assert teacher({"t": texts})["u"] == texts
    assert calls == [["é" * 9], ["abcd", "abc"], ["ab", ""]]


@pytest.mark.parametrize("full", [False, True])
def test_offline_knowledge_is_a_written_feed(full, spy, tmp_path):
    rows = rf.from_generator(counted, [0, 1, 2]).shuffle(full=full, window_bytes=2**20)
    rows.map(dict).distill(spy.teacher()).write_recordio(tmp_path / "out", num_workers=0)
    assert_aligned(epochs(rf.read_recordio(tmp_path / "out").batch(9)), range(105))


def test_state_fits_the_same_version_only(spy):
    def feed(**options):
        return numbers(20).distill(spy.teacher(**options)).batch(4)

    state = feed().loader(0).state_dict()
    feed(batch_size=3, replicas=2, name="other").loader(0).load_state_dict(state)
    with pytest.raises(rf.StateError, match=r"v2.* here but was .*v1"):
        feed(version="v2").loader(0).load_state_dict(state)


def test_an_unstarted_teacher_loads_once_on_the_callers_thread_and_leaves_its_draws(spy):
    threads = set()
    feed = numbers(99).distill(spy.teacher(lambda _: threads.add(threading.get_ident())))
    assert spy.loads.values() == []
    random.seed(1)
    assert list(feed.schema) == ["n", "echo"]
    epochs(feed.batch(9), 2)
    assert (len(spy.loads.values()), threads) == (1, {threading.get_ident()})
    assert random.random() == random.Random(1).random()


def test_a_feed_with_a_teacher_pickles(spy):
    feed = numbers(9).distill(spy.teacher()).batch(4)
    assert epochs(pickle.loads(pickle.dumps(feed))) == epochs(feed)


def test_a_model_runs_without_gradients_and_may_reuse_its_buffer():
    buffer, weight = torch.zeros(2), torch.ones((), requires_grad=True)

    def score(batch):
        assert not (batch["n"] * weight).requires_grad
        return {"twice": buffer[: batch.num_rows].copy_(batch["n"] * 2)}

    teacher = teacher_of(score, batch_size=2, framework="torch")
    assert read(numbers(5).distill(teacher))["twice"] == [0, 2, 4, 6, 8]
    assert torch.equal(teacher({"n": [3, 1, 2], "other": None})["twice"], torch.tensor([6.0, 2, 4]))


def test_an_empty_feed_and_an_empty_batch(spy):
    assert epochs(numbers(5).filter(lambda row: False).distill(spy.teacher()).batch(2)) == []
    assert spy.teacher()({"n": np.zeros(0, int)})["echo"].shape == (0, 2)


def constant(value, name="T", version=None, **options):
    def score(batch):
        return {"logits": np.stack([value] * batch.num_rows)}

    return teacher_of(score, name=name, version=version or name, **options)


@pytest.mark.parametrize(
    ("values", "rule", "expected"),
    [
        (np.float16([60000, 60000, 1]), "sum", np.float32(120001)),
        (np.float32([2**24, 1, 1]), "sum", np.float32(2**24 + 2)),
        (np.int8([100, 101]), "mean", np.float64(100.5)),
        (np.int8([100, 101]), "sum", np.int64(201)),
        (np.float64([0.1, 0.3]), "mean", np.float64(0.2)),
    ],
)
def test_merging_is_in_full_precision(values, rule, expected):
    teachers = [constant(value) for value in values]
    merged = numbers(3).distill(teachers, merge={"logits": rule}).batch(3).batch_at(0)["logits"]
    assert (merged.dtype, merged.tolist()) == (expected.dtype, [expected] * 3)


def test_teachers_with_other_batch_sizes_merge_for_each_token():
    def scaled(factor):
        return lambda b: {
            "y": rf.Ragged(b["ids"].values * factor, b["ids"].offsets),
            f"by{factor}": b["n"],
        }

    teachers = [teacher_of(scaled(k), ["ids", "n"], batch_size=k) for k in (2, 7)]
    feed = sentences(300).shuffle().distill(teachers, merge={"y": "mean"}).batch(50)
    for row in (row for *_, rows in epochs(feed, num_workers=1) for row in rows):
        assert row["y"] == [4.5 * row["n"]] * len(row["ids"])
        assert row["by2"] == row["by7"] == row["n"]


def test_a_dict_keeps_teachers_apart():
    rows = read(numbers(1).distill({"a": constant(np.int8(1)), "b": constant(np.int8(2))}))
    assert rows == {"n": [0], "a_logits": [1], "b_logits": [2]}


def test_teachers_that_disagree_fail_before_training_and_both_are_named():
    """Pitfall 24."""
    big, small = constant(np.zeros(50257), "big"), constant(np.zeros(32000), "small")
    with pytest.raises(rf.SchemaError, match=r"big .* and teacher small .* both emit 'logits'"):
        next(iter(numbers(9).distill([big, small]).batch(1).loader(0)))
    with pytest.raises(rf.SchemaError, match=r"50257.* big .*32000.* small"):
        next(iter(numbers(9).distill([big, small], merge={"logits": "sum"}).batch(1).loader(0)))
    cuts = [teacher_of(lambda b, k=k: {"y": [[1] * k] * b.num_rows}, name=f"by{k}") for k in (2, 3)]
    with pytest.raises(
        rf.SchemaError, match=r"row 0 it has 2 items from teacher by2 .* 3 from .*by3"
    ):
        read(numbers(9).distill(cuts, merge={"y": "sum"}))


def fails_on_row_77(batch):
    if 77 in batch["n"]:
        raise KeyError("planted")
    return {"y": batch["n"]}


@pytest.mark.parametrize(
    ("score", "error", "message"),
    [
        (
            fails_on_row_77,
            KeyError,
            r"Raised by teacher T \(version 'v1'\) on a call with the 32 row\(s\) \[64,",
        ),
        (
            lambda b: {"y": b["n"][1:]},
            rf.SchemaError,
            "teacher T .* returned 31 rows of 'y' for 32",
        ),
        (
            lambda b: b["n"],
            rf.SchemaError,
            "teacher T .* returned a ndarray; it must return a dict",
        ),
        (lambda b: {}, rf.SchemaError, "teacher T .* returned no field"),
        (lambda b: {"y": 1.0}, rf.SchemaError, "'y' of the result of teacher T"),
        (lambda b: {"n": b["n"]}, rf.SchemaError, "teacher T .* emits 'n', which the feed has"),
        (lambda b: {f"y{b['n'][0]}": b["n"]}, rf.SchemaError, r"teacher T .* returned \['y32'\]"),
        (lambda b: {"y": np.ones((32, b["n"][0] + 1))}, rf.SchemaError, "teacher T .*from_padded"),
        (torch.nn.Linear(1, 1), TypeError, "framework='numpy', it got a dict: {'n': 'ndarray'}"),
        (None, rf.ArgumentError, "load of teacher T .* returned None"),
    ],
)
def test_a_model_at_fault_is_named(score, error, message):
    with pytest.raises(error, match=message):
        read(numbers(128).distill(teacher_of(score)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rf.Teacher(fails_on_row_77, "n", version=1), "load takes no argument"),
        (lambda: rf.Teacher(torch.nn.Linear(1, 1), "n", version=1), "load takes no argument"),
        (lambda: rf.Teacher(dict, "n", version=None), "version must be"),
        (lambda: teacher_of(dict, replicas=0), "replicas must be at least 1"),
        (lambda: teacher_of(dict, num_gpus=1.5), "GPU in parts of one or in whole"),
        (lambda: teacher_of(dict, timeout=0), "timeout must be"),
        (lambda: teacher_of(dict, outputs={"y": "half a float"}), "the form of output 'y'"),
        (lambda: rf.TopK(3, temperature=0), "temperature"),
        (lambda: numbers(1).distill(dict), "distill needs an rf.Teacher"),
        (lambda: numbers(1).distill([teacher_of(dict)] * 2), "one teacher twice"),
        (lambda: numbers(1).distill(teacher_of(dict, "m")), "inputs= of teacher T .* names 'm'"),
        (lambda: numbers(1).distill(teacher_of(dict), merge={"y": "max"}), "must be one of"),
        (lambda: numbers(1).distill(constant(1), merge={"logit": "sum"}).schema, "mean 'logits'"),
        (lambda: numbers(1).distill([constant(1, n, outputs="logits") for n in "ab"]), "both emit"),
        (
            lambda: numbers(1).distill([constant(1, n, outputs={"y": rf.TopK(1)}) for n in "ab"]),
            "TopK.*, which cannot be merged",
        ),
        (
            lambda: numbers(1).distill(constant(1), "c").distill({"b": constant(2)}, "c"),
            "cannot tell them apart",
        ),
        (lambda: numbers(1).batch(1).distill(constant(1)), r"batch\(\) comes last"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(rf.FeedError, match=message):
        build()
