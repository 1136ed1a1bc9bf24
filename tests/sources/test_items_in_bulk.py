"""The fast ways of `from_items` give what looking each item up gives."""

import datetime
import itertools
import json
import pickle
import random

import numpy as np
import pyarrow as pa
import pytest
import torch.utils.data
from datasets import Array2D, Dataset, Features, Image, Json, List, Value

import raydata_feed as rf
from tests.loading.stored_feeds import STORED
from tests.promises import check_promises, epochs, rows_of
from tests.sources.hugging_face import jpeg, offline, on_disk, rows, tokenized  # noqa: F401


class OneByOne:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        return self.items[row]


def outcome(feed):
    try:
        return feed.schema, repr(epochs(feed.shuffle(1).batch(40)))
    except rf.SchemaError as error:
        return str(error)


def shown(row):
    return {"shown": repr({n: getattr(v, "mode", v) if n == "x" else v for n, v in row.items()})}


COLUMNS = {
    "tokens": (List(Value("int32")), lambda n: [n] * (n % 3)),
    "equal lengths at first": (List(Value("int8")), lambda n: [n] * (2 + n // 35)),
    "fixed lists": (List(Value("float32"), 2), lambda n: [n / 3, 1]),
    "doubles": (Value("float64"), lambda n: n / 3),
    "bools": (Value("bool"), lambda n: n % 2 == 0),
    "a late huge number": (Value("uint64"), lambda n: np.uint64(2**63 * (n == 39))),
    "a late null": (List(Value("int16")), lambda n: [None if n == 39 else n]),
    "text": (Value("string"), lambda n: None if n == 5 else str(n)),
    "bytes": (Value("binary"), lambda n: b"\0" * n),
    "dates": (Value("date32"), lambda n: datetime.date(2020, 1, 1 + n % 9)),
    "a dict": ({"a": Value("int8"), "b": List(Value("string"))}, lambda n: {"a": n, "b": ["c"]}),
    "json": (Json(), lambda n: {"a": n}),
    "an array": (Array2D((1, 2), "int8"), lambda n: [[n, 1]]),
    "an image": (Image(), lambda n: jpeg(0)),
}
FORMATTED = list(COLUMNS)[:7]


@pytest.mark.parametrize(
    ("column", "form"),
    [(name, None) for name in COLUMNS] + list(itertools.product(FORMATTED, ["torch", "numpy"])),
)
def test_a_hugging_face_data_set_gives_the_same_samples_batches_and_errors(column, form):
    feature, make = COLUMNS[column]
    values = list(map(make, range(40)))
    columns = {"n": range(40), "x": pa.array(values) if "huge" in column else values}
    dataset = Dataset.from_dict(columns, Features({"n": Value("int8"), "x": feature}))
    dataset = dataset.with_format(form)
    ways = [rf.from_items, *[lambda d: rf.from_items(d).map(shown)] * (form is None)]
    if column in ("tokens", "a late null", "text"):
        ways += [lambda d: rf.from_items(d, fill_null={"x": 0}).select("x")]
        ways += [lambda d: rf.from_items(d).select("x")]
        ways += [lambda d: rf.from_items(d, "n", schema={"n": "float32"})]
    for way in ways:
        assert outcome(way(dataset)) == outcome(way(OneByOne(dataset)))


@pytest.mark.parametrize("form", [None, "torch"])
def test_a_plain_data_set_is_not_looked_up_row_by_row(form, tmp_path, monkeypatch):
    dataset = on_disk(tokenized(500).remove_columns("text"), tmp_path).with_format(form).shuffle(0)
    expected, calls, get = rows(rf.from_items(OneByOne(dataset))), [], Dataset._getitem
    monkeypatch.setattr(Dataset, "_getitem", lambda *a, **k: calls.append(1) or get(*a, **k))
    feed = rf.from_items(dataset)
    assert rows(feed) == expected and len(calls) <= (64 if form else 0)
    assert rows(rf.Feed(pickle.loads(pickle.dumps(feed._recipe)))) == expected


def test_a_transform_that_is_set_later_counts():
    feed = rf.from_items(dataset := tokenized(3)).select("n")
    assert rows(feed) == [{"n": 0}, {"n": 1}, {"n": 2}]
    dataset.set_transform(lambda batch: {"n": [len(batch["n"])] * len(batch["n"])})
    assert rows(feed) == [{"n": 1}] * 3
    assert rows(rf.from_items(torch.utils.data.Subset(dataset, [0, 1]))) == [{"n": 1}] * 2


def test_state_of_the_first_release_resumes(tmp_path):
    stored = json.loads((STORED / "dataset_items_v1.json").read_text())
    feed = rf.from_items(on_disk(tokenized(), tmp_path).shuffle(5)).shuffle(6).batch(4)
    loader = feed.loader(0)
    loader.load_state_dict(stored["state"])
    assert list(map(rows_of, loader)) == stored["rest"]
    assert repr(feed.schema) == stored["schema"]


class Bulky(torch.utils.data.Dataset):
    def __init__(self, make=lambda n: n, rows=30):
        self.make, self.rows, self.sizes = make, rows, []

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        self.sizes.append(0)
        return {"n": self.make(row)}

    def __getitems__(self, rows):
        self.sizes.append(len(rows))
        return [{"n": self.make(row)} for row in rows]


def test_getitems_is_used_also_behind_a_subset_and_before_a_function_that_draws():
    items = Bulky(rows=2000)
    subset = torch.utils.data.Subset(items, range(1000, 2000))
    feed = rf.from_items(subset).map(lambda row: {**row, "noise": random.random()})
    assert [row["n"] for row in rows(feed)] == list(range(1000, 2000))
    assert items.sizes.count(0) == 1 and len(items.sizes) < 100


def test_large_items_are_fetched_few_at_a_time():
    items = Bulky(lambda n: np.zeros(2**21, np.uint8), rows=6)
    assert len(rows(rf.from_items(items).map(lambda row: {"size": row["n"].size}))) == 6
    assert max(items.sizes) == 4


@pytest.mark.parametrize(
    "make", [lambda n: random.random(), lambda n: np.random.rand() if n == 13 else 0.5]
)
def test_a_getitems_that_draws_gives_the_draws_of_single_rows(make):
    records = check_promises(rf.from_items(Bulky(make)).shuffle().batch(8), (), rows=30)
    assert records == epochs(rf.from_items(OneByOne(Bulky(make))).shuffle().batch(8), 2)


class Doubled(torch.utils.data.Subset):
    __init__ = lambda self, items: vars(self).update(dataset=items, indices=range(30))  # noqa: E731

    def __getitem__(self, row):
        return {"n": 2 * super().__getitem__(row)["n"]}


class Collating(Bulky):
    def __getitems__(self, rows):
        return [np.array(rows), np.array(rows)]


class Padding(Bulky):
    def __getitems__(self, rows):
        return [{"n": max(rows)} for _ in rows]


class Declining(Bulky):
    __getitems__ = None


@pytest.mark.parametrize("items", [Doubled(Bulky()), Collating(), Padding(), Declining()], ids=type)
def test_a_getitems_that_gives_other_rows_is_not_used(items):
    assert rows(rf.from_items(items)) == [items[row] for row in range(30)]


class OnlyBulk(Bulky):
    __getitem__, __getitems__ = torch.utils.data.Dataset.__getitem__, Bulky.__getitems__


@pytest.mark.parametrize("kind", [Bulky, OnlyBulk])
@pytest.mark.parametrize("bad", [0, 17])
def test_an_error_in_getitems_names_its_row(kind, bad):
    feed = rf.from_items(kind(lambda n: 1 // (n - bad)))
    with pytest.raises(ZeroDivisionError, match=f"on row {bad}"):
        rows(feed)
    assert len(rows(feed.subset([n for n in range(30) if n != bad]))) == 29


def test_a_bulk_method_that_answers_in_stored_order_keeps_the_shuffle():
    class Table:
        def __len__(self):
            return 50

        def __getitem__(self, row):
            return {"n": row}

        def __getitems__(self, rows):
            return [{"n": row} for row in sorted(rows)]

    batch = rf.from_items(Table()).shuffle().batch(50).batch_at(0)
    assert batch["n"].tolist() == batch.row_ids.tolist() != list(range(50))
