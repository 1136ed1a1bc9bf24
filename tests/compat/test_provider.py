"""The cases of PyDataProvider2's C++ tests, its arguments, and the faults that it had."""

import logging
from itertools import accumulate, islice

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.compat import provider as v1
from raydata_feed.compat.provider import CacheType, provider
from tests.promises import check_promises, epochs


def of(samples, *types, **options):
    """A provider that yields what `samples()` does."""
    return provider(list(types), **options)(lambda settings, name: samples())


def batches(process, size, **options):
    with process.feed(["dummy"], size, **options).loader(0) as loader:
        return list(loader)


def values(process, size=1000, **options):
    return [n for batch in batches(process, size, **options) for n in batch["slot0"].tolist()]


def test_the_star_import_gives_every_name():
    names = {}
    exec("from raydata_feed.compat.provider import *", names)
    kinds = {"dense_vector": 0, "sparse_binary_vector": 1, "sparse_float_vector": 2}
    kinds |= {"sparse_vector": 2, "integer_value": 3}
    for name, kind in kinds.items():
        for levels, ending in enumerate(["", "_sequence", "_sub_sequence"]):
            assert names[name + ending](7) == names["InputType"](7, levels, kind)
    bases = ["dense_slot", "sparse_non_value_slot", "sparse_value_slot", "index_slot"]
    assert [names[base](7, names["SequenceType"].SEQUENCE).type for base in bases] == [0, 1, 2, 3]
    assert names["integer_sequence"](value_range=3) == v1.index_slot(value_range=3, seq_type=1)
    assert names["dense_array"](dim=2).type == names["DataType"].Dense
    assert (names["xrange"], names["CacheType"].CACHE_PASS_IN_MEM) == (range, 1)


def dense_rows():
    return ([(j - 100) * (i + 1) / 200 for j in range(200)] for i in range(200))


def test_dense_no_seq():
    feed = of(dense_rows, v1.dense_vector(200)).feed(["dummy"], 100, shuffle=False)
    with feed.loader(0) as loader:
        for _ in range(2):
            first, second = loader
            assert list(first) == ["slot0"] and first["slot0"].dtype == np.float32
            assert first.num_rows == second.num_rows == 100
            whole = np.concatenate([first["slot0"], second["slot0"]])
            np.testing.assert_allclose(whole, list(dense_rows()), atol=1e-5)


def test_dense_no_seq_on_a_reader_that_is_reset_and_dropped():
    loader = of(dense_rows, v1.dense_vector(200)).feed(["dummy"], 100).loader(1)
    assert [next(iter(loader)).epoch for _ in range(2)] == [0, 1]
    del loader


def test_index_no_seq():
    feed = of(lambda: range(200), v1.integer_value(200)).feed(["dummy"], 10000, shuffle=False)
    with feed.loader(0) as loader:
        for _ in range(2):
            (batch,) = loader
            np.testing.assert_array_equal(batch["slot0"], np.arange(200, dtype="i4"), strict=True)


def test_init_hook():
    calls = []

    def hook(settings, value, **others):
        calls.append(others)
        settings.value, settings.input_types = value, [v1.dense_vector(20)]

    @provider(init_hook=hook)
    def process(settings, name):
        assert settings.file_list == [name] and isinstance(settings.logger, logging.Logger)
        yield from [settings.value] * 200

    (batch,) = batches(process, 100000, shuffle=False, value=list(map(float, range(20))))
    np.testing.assert_allclose(batch["slot0"], np.tile(np.arange(20), (200, 1)), atol=1e-5)
    assert calls == [{"file_list": ["dummy"], "is_train": True, "input_order": []}]


SPARSE_IDS = [[(i + 1) * (j + 1) for j in range(10)] for i in range(200)]


def test_sparse_non_value_no_seq():
    (batch,) = batches(of(lambda: SPARSE_IDS, v1.sparse_binary_vector(30000)), 10000, shuffle=False)
    assert batch["slot0"].to_list() == SPARSE_IDS and batch["slot0"].values is None


def test_sparse_value_no_seq():
    def rows():
        for i, ids in enumerate(SPARSE_IDS):
            yield zip(ids, (j / (i + 1) for j in range(10)), strict=True)

    (batch,) = batches(of(rows, v1.sparse_float_vector(30000)), 65535, shuffle=False)
    expected = (np.arange(10) / np.arange(1, 201)[:, None]).astype(np.float32).ravel()
    np.testing.assert_array_equal(batch["slot0"].values, expected, strict=True)
    assert batch["slot0"].indices.reshape(200, 10).tolist() == SPARSE_IDS


def test_index_seq():
    process = of(lambda: (range(i + 1) for i in range(200)), v1.integer_value_sequence(200))
    (batch,) = batches(process, 65535, shuffle=False)
    assert len(batch["slot0"].values) == 20100
    assert batch["slot0"].to_list() == [list(range(i + 1)) for i in range(200)]
    assert batch["slot0"].offsets[0].tolist() == [k * (k + 1) // 2 for k in range(201)]


def test_index_sub_seq():
    samples = [[range(j + 1) for j in range(i + 1)] for i in range(200)]
    process = of(lambda: map(iter, samples), v1.integer_value_sub_sequence(200))
    (batch,) = batches(process, 65535, shuffle=False)
    (outer, inner), parts = batch["slot0"].offsets, [part for s in samples for part in s]
    np.testing.assert_array_equal(batch["slot0"].values, np.concatenate(parts))
    assert inner.tolist() == list(accumulate(map(len, parts), initial=0)) and inner[-1] == 1353400
    assert inner[outer].tolist() == list(accumulate((sum(map(len, s)) for s in samples), initial=0))


def test_min_pool_size():
    made = set()
    counted = lambda: (made.add(n) or 0 for n in range(16384))  # noqa: E731
    feed, delivered = of(counted, v1.integer_value(10), min_pool_size=1000).feed(["dummy"], 100), 0
    made.clear()
    for batch in feed.loader(0):
        assert len(made) - delivered >= min(16384 - delivered - 100, 1000)
        delivered += batch.num_rows
    assert delivered == 16384


@pytest.mark.parametrize("can_over", [False, True])
def test_can_over_batch_size(can_over):
    lengths = np.random.default_rng(0).integers(100, size=1024).tolist()
    process = of(
        lambda: ([1] * length for length in lengths),
        v1.integer_value_sequence(10),
        can_over_batch_size=can_over,
        calc_batch_size=lambda slots: len(slots[0] + []),
    )
    made = batches(process, 100)
    weights = [len(batch["slot0"].values) for batch in made]
    assert weights == [batch.global_weight for batch in made]
    assert min(weights[:-1]) >= 100 if can_over else max(weights) <= 100
    assert sum(batch.num_rows for batch in made) == 1024


@pytest.mark.parametrize("sample", [{"input1": 0, "input2": 1, "other": 5}, (0, 1)])
def test_input_order(sample):
    types = {"input2": v1.integer_value(10), "input1": v1.integer_value(10)}
    made = batches(
        provider(types)(lambda *_: [sample] * 1000), 100, input_order=["input1", "input2"]
    )
    assert len(made) == 10
    for batch in made:
        assert [(name, set(column)) for name, column in batch.items()] == [
            ("input1", {0}),
            ("input2", {1}),
        ]


def test_check(caplog):
    options = {"check": True, "check_fail_continue": True, "should_shuffle": "123"}
    with pytest.warns(rf.FeedWarning, match="should_shuffle='123'"):
        delivered = values(of(lambda: range(101), v1.integer_value(10), **options), 100)
    assert sorted(delivered) == list(range(10))
    assert "sample 57 of 'dummy' is wrong: its slot 'slot0' has 57" in caplog.text


@pytest.mark.slow
def test_min_pool_size_with_cache():
    calls, rows = [], 2**20
    process = of(
        lambda: calls.append(1) or range(rows),
        v1.integer_value(rows),
        min_pool_size=1000,
        cache=CacheType.CACHE_PASS_IN_MEM,
    )
    with process.feed(["dummy"], 100).loader(0) as loader:
        next(iter(loader))  # Left early, which must not leave a part of the pass in the cache.
        passes = [np.concatenate([batch["slot0"] for batch in loader])]
        calls.clear()
        next(iter(loader))
        passes += [np.concatenate([batch["slot0"] for batch in loader]) for _ in range(9)]
    assert not calls and len({int(one[0]) for one in passes}) == 10
    assert all(np.array_equal(np.sort(one), np.arange(rows)) for one in passes)


@pytest.mark.parametrize(
    ("spellings", "training", "testing"),
    [
        ([True, 1, "t", "True", "ON"], True, True),
        ([False, 0, "F", "false", "off"], False, False),
        ([None], True, False),
    ],
)
def test_the_spellings_of_should_shuffle(spellings, training, testing):
    for spelling in spellings:
        process = of(lambda: range(50), v1.integer_value(50), should_shuffle=spelling)
        for is_train, is_shuffled in [(True, training), (False, testing)]:
            assert (values(process, is_train=is_train) != list(range(50))) == is_shuffled


def test_a_seed_fixes_the_order_and_the_root_logger_is_left_alone():
    level, process = logging.getLogger().level, of(lambda: range(50), v1.integer_value(50))
    assert values(process, seed=1) == values(process, seed=1) != values(process, seed=2)
    assert logging.getLogger().level == level


def test_files_are_shards_and_keep_the_promises():
    types = [v1.dense_vector_sequence(2), v1.sparse_float_vector_sub_sequence(9), v1.index_slot(9)]

    @provider(types, calc_batch_size=lambda slots: len(slots[0]))
    def process(settings, name):
        for n in range(12):
            yield [[name, n]] * (n % 4), [[[(n % 9, 0.5)], []]] * (n % 3), name

    check_promises(process.feed([1, 2, 3], 9))
    ordered = epochs(process.feed([3, 1], 1000, shuffle=False))
    assert [row["slot2"] for row in ordered[0][-1]] == [3] * 12 + [1] * 12


@pytest.mark.parametrize("pool_size", [3, 2000])
def test_the_pool_is_bounded_and_may_be_smaller_than_the_batch(pool_size):
    made = []
    endless = lambda settings, name: (made.append(n) or [n] * 50 for n in range(10**12))  # noqa: E731
    process = provider([v1.dense_vector(50)], pool_size=pool_size)(endless)
    with process.feed(range(8), 100).loader(0) as loader:
        made.clear()
        first, second = islice(loader, 2)
    assert first.num_rows == second.num_rows == 100
    assert 0.9 * pool_size <= len(made) <= 3 * max(pool_size, 200)


def test_the_hook_overrules_the_decorator_and_slots_is_deprecated():
    def hook(settings, **others):
        settings.should_shuffle, settings.check, settings.check_fail_continue = False, True, True

    with pytest.warns(DeprecationWarning, match="input_types"):
        decorate = provider(slots=[v1.integer_value(5)], should_shuffle=True, init_hook=hook)
    assert values(decorate(lambda *_: range(-3, 9))) == [0, 1, 2, 3, 4]


def test_no_weight_ends_a_pass_in_silence():
    options = {"can_over_batch_size": False, "should_shuffle": False}
    weightless = of(lambda: range(5), v1.integer_value(9), calc_batch_size=lambda s: 0, **options)
    assert values(weightless, 2) == [0, 1, 2, 3, 4]
    heavy = of(lambda: range(5), v1.integer_value(9), calc_batch_size=lambda s: s[0], **options)
    with pytest.raises(rf.SchemaError, match="weighs 4, more than the batch size of 3"):
        values(heavy, 3)


@pytest.mark.parametrize(
    ("kind", "sample", "named"),
    [
        (v1.integer_value(5), -1, "-1, where an int from 0 to 4"),
        (v1.integer_value(5), None, "None, where an int"),
        (v1.integer_value_sub_sequence(5), [[1], [2, 7]], "7, where an int"),
        (v1.integer_value_sequence(5), 3, "3, where a list"),
        (v1.dense_vector(2), [1.0], "1 values, not 2"),
        (v1.dense_vector(2), [1.0, "2"], "'2', where a number"),
        (v1.sparse_binary_vector(5), [1, -2], "-2, where an int"),
        (v1.sparse_binary_vector(5), [1, 1], "an id twice"),
        (v1.sparse_float_vector(5), [1], "1, where an .id, value. pair"),
        (v1.sparse_float_vector(5), [(1, None)], "None, where a number"),
    ],
)
def test_check_names_the_wrong_value(kind, sample, named):
    with pytest.raises(AssertionError, match=f"sample 0 of 'dummy' .* has {named}"):
        batches(of(lambda: [sample], kind, check=True), 1)


@pytest.mark.parametrize("check", [False, True])
def test_dense_values_come_in_any_number_type_and_only_at_their_size(check):
    good = [[1, 2, 3, 4], np.arange(1.0, 5), np.arange(1, 5).reshape(2, 2), map(float, "1234")]
    process = of(lambda: [*good[:3], map(float, "1234")], v1.dense_vector(4), check=check)
    assert values(process) == [[1, 2, 3, 4]] * 4
    for long in ([0.0] * 5, np.zeros(5, "f4")):
        with pytest.raises(rf.SchemaError, match="slot0"):
            values(of(lambda long=long: [long], v1.dense_vector(4), check=check))


def test_mistakes_are_named():
    one, rows = [v1.integer_value(5)], lambda *_: [{"a": 1}]
    with pytest.raises(TypeError, match="pool_sise"):
        provider(one, pool_sise=3)
    with pytest.raises(rf.ArgumentError, match="must be a list of files"):
        provider(one)(rows).feed("train.list", 1)
    with pytest.raises(rf.ArgumentError, match="no init_hook is there to take sed"):
        provider(one)(rows).feed(["a"], 1, sed=1)
    with pytest.raises(rf.ArgumentError, match="input_types"):
        provider()(rows).feed(["a"], 1)
    with pytest.raises(rf.SchemaError, match="needs a dict of input_types"):
        batches(provider(one)(rows), 1)
    with pytest.raises(rf.SchemaError, match="no value for 'b'"):
        batches(provider({"a": one[0], "b": one[0]})(rows), 1)
    with pytest.raises(rf.SchemaError, match=r"3 value.s. for the 2 slots"):
        batches(of(lambda: [(1, 2, 3)], *one, *one), 1)
    with pytest.raises(ZeroDivisionError):
        batches(of(lambda: (1 // n for n in (1, 0)), *one), 1)


def test_a_file_is_opened_once_in_a_pass_and_slots_may_be_views_of_a_dict():
    only_once = iter([{n: 0.5}.items() for n in range(100)])
    (batch,) = batches(of(lambda: only_once, v1.sparse_float_vector(100)), 1000, shuffle=False)
    assert batch["slot0"].indices.tolist() == list(range(100))


@pytest.mark.parametrize("least", [1, 4000])
def test_min_pool_size_raises_the_pool_above_its_default(monkeypatch, least):
    monkeypatch.setattr("raydata_feed.compat.provider._provider._DEFAULT_POOL_BYTES", 2**15)
    endless = lambda settings, name: range(10**9)  # noqa: E731
    feed = provider([v1.integer_value(10**9)], min_pool_size=least)(endless).feed(range(8), 100)
    assert (feed.batch_at(0)["slot0"].max() > 400) == (least == 4000)
