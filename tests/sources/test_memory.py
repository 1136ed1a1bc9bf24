import collections
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch

import raydata_feed as rf
from tests.promises import check_promises, epochs, read

COLUMNS = {
    "x": np.arange(150, dtype="f4").reshape(50, 3),
    "ids": [list(range(n % 4)) for n in range(50)],
    "text": [f"wörd {n}" for n in range(50)],
}
ITEMS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]


def test_arrays_and_items_keep_the_promises_and_agree():
    arrays = check_promises(rf.from_arrays(COLUMNS).shuffle(1).batch(8), rows=50)
    assert check_promises(rf.from_items(ITEMS).shuffle(1).batch(8), rows=50) == arrays


def test_a_feed_pickles():
    feed = rf.from_items(ITEMS).map(lambda row: {"n": len(row["ids"])}).shuffle().batch(7)
    assert epochs(pickle.loads(pickle.dumps(feed))) == epochs(feed)


def test_a_sliced_arrow_table_with_nulls():
    table = pa.table({"a": [0, 1, None, 3], "b": ["x", None, "y", "z"], "c": [[0], [1], None, [3]]})
    table = pa.concat_tables([table, table]).slice(1, 5)
    feed = rf.from_arrays(table, fill_null={"a": -1, "b": "?", "c": []})
    assert read(feed) == {
        "a": [1, -1, 3, 0, 1],
        "b": ["?", "y", "z", "x", "?"],
        "c": [[1], [], [3], [0], [1]],
    }
    with pytest.raises(rf.SchemaError, match="'a' has a null in row 1"):
        read(rf.from_arrays(table))


def test_arrays_of_any_layout():
    base = np.arange(12).reshape(3, 4)
    columns = {
        "strided": base[:, ::2],
        "fortran": np.asfortranarray(base),
        "swapped": base.astype(">i4"),
        "tensor": torch.from_numpy(base),
        "strings": np.array(["a", "bc", ""]),
    }
    assert read(rf.from_arrays(columns)) == {name: c.tolist() for name, c in columns.items()}


@pytest.mark.parametrize("readers", [0, 1])
def test_a_torch_dataset(readers):
    data = torch.utils.data.TensorDataset(
        torch.arange(40_000.0).reshape(-1, 2), torch.arange(20_000)
    )
    feed = rf.from_items(data, names=["x", "y"]).take(3).batch(2)
    assert [row["x"] for *_, rows in epochs(feed, 1, readers) for row in rows] == [
        [0, 1],
        [2, 3],
        [4, 5],
    ]


def test_tuples_need_names_unless_they_have_them():
    with pytest.raises(rf.SchemaError, match="names="):
        read(rf.from_items([(1, 2)]))
    with pytest.raises(rf.SchemaError, match=r"2 values.*row 0"):
        read(rf.from_items([(1, 2)], names=["a", "b", "c"]))
    pair = collections.namedtuple("pair", "a b")
    assert read(rf.from_items([pair(1, "x")])) == {"a": [1], "b": ["x"]}


def test_a_missing_field_is_a_null():
    items = [{"a": 1, "b": 2}] * 50 + [{"a": 1}]
    with pytest.raises(rf.SchemaError, match="'b' has a null in row 50"):
        read(rf.from_items(items))
    assert read(rf.from_items(items, fill_null={"b": 0}))["b"][-2:] == [2, 0]
    assert read(rf.from_items(items[::-1], fill_null={"b": 0}))["b"][:2] == [0, 2]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rf.from_arrays({"a": [1], "b": [1, 2]}), "'a' has 1, 'b' has 2"),
        (lambda: rf.from_arrays({"a": 1}), "'a'"),
        (lambda: rf.from_arrays({}), "one or more fields"),
        (lambda: rf.from_arrays(np.zeros(3)), "dict of columns"),
        (lambda: rf.from_arrays({"label": [1]}, schema={"lable": "i4"}), "did you mean 'label'"),
        (lambda: rf.from_items(iter([1])), "from_generator"),
        (lambda: rf.from_items({"a": [1]}), "from_arrays"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(rf.FeedError, match=message):
        make()


@pytest.mark.parametrize(
    "make",
    [
        lambda: rf.from_arrays({"x": np.zeros((0, 3))}),
        lambda: rf.from_items([]).map(dict).cache(),
        lambda: rf.from_generator(list),
        lambda: rf.from_generator(range, shards=[]).map_batches(dict),
        lambda: rf.from_items(ITEMS).filter(lambda row: False).map(dict),
    ],
)
def test_no_rows_give_an_empty_epoch(make):
    assert check_promises(make().shuffle().batch(4), readers=(1,)) == []
    with pytest.raises(rf.ArgumentError, match="no batch"):
        next(make().batch(4).loader(0).cycle())
