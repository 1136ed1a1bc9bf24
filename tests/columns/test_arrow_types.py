"""Whatever Arrow, pandas or Polars holds is seen by a `map`, and stored, with no options."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import raydata_feed as rf
from tests.seen import samples_of

TEXTS, LISTS = ["a", None, "a text of over twelve bytes"], [[1, None], None, []]
CHATS = [[{"role": "user"}], None, [{"role": None}, {"role": "bot"}]]
NESTED_TEXTS = [TEXTS, None, []]


def dictionary(values):
    return pa.DictionaryArray.from_arrays(pa.array([0, 1, None], pa.int8()), values)


def tensors(permutation):
    kind = pa.fixed_shape_tensor(pa.int8(), [2, 3], permutation=permutation)
    storage = pa.array([range(6)] * 3, kind.storage_type)
    return pa.ExtensionArray.from_storage(kind, storage)


ARRAYS = {
    "string view": (pa.array(TEXTS, pa.string_view()), TEXTS),
    "binary view": (pa.array([b"a", None, b""], pa.binary_view()), [b"a", None, b""]),
    "list of views": (pa.array(NESTED_TEXTS, pa.list_(pa.string_view())), NESTED_TEXTS),
    "list view": (pa.array(LISTS, pa.list_view(pa.int8())), LISTS),
    "overlapping list views": (
        pa.LargeListViewArray.from_arrays([2, 0, 1], [1, 3, 0], [1, 2, 3]),
        [[3], [1, 2, 3], []],
    ),
    "list view of objects": (
        pa.array(CHATS, pa.list_view(pa.struct({"role": pa.string()}))),
        CHATS,
    ),
    "run ends": (pc.run_end_encode(pa.array(["a", "a", None])), ["a", "a", None]),
    "dictionary of lists": (dictionary(pa.array([[1], None])), [[1], None, None]),
    "dictionary with a null": (dictionary(pa.array(["a", None])), ["a", None, None]),
    "dictionary of views": (dictionary(pa.array(["a", "b"], pa.string_view())), ["a", "b", None]),
    "dictionary of decimals": (dictionary(pa.array([Decimal(1)] * 2)), [1, 1, None]),
    "dictionary of structs": (dictionary(pa.array([{"a": 1}, {"a": 2}])), {"x.a": [1, 2, None]}),
    "map": (
        pa.array([[("k", None), ("l", 1)], None, []], pa.map_(pa.string(), pa.int8())),
        {"x.key": [["k", "l"], None, []], "x.value": [[None, 1], None, []]},
    ),
    "map of structs": (
        pa.array(
            [[], [(1, {"a": "b"}), (2, None)], None], pa.map_(pa.int8(), pa.struct({"a": "string"}))
        ),
        {"x.key": [[], [1, 2], None], "x.value.a": [[], ["b", None], None]},
    ),
    "union": (
        pa.UnionArray.from_sparse(
            pa.array([0, 1, 1], pa.int8()), [pa.array([1, 2, 3]), pa.array(["a", None, "c"])]
        ),
        [1, None, "c"],
    ),
    "union with bytes": (
        pa.UnionArray.from_dense(
            pa.array([0, 1, 1], pa.int8()),
            pa.array([0, 0, 1], pa.int32()),
            [pa.array([1]), pa.array([b"a", None])],
            ["n", "b"],
        ),
        {"x.n": [1, None, None], "x.b": [None, b"a", None]},
    ),
    "interval": (
        pa.array([(1, 2, 3), None, (0, 0, -1)], pa.month_day_nano_interval()),
        {"x.months": [1, None, 0], "x.days": [2, None, 0], "x.nanoseconds": [3, None, -1]},
    ),
    "null items of a fixed size": (
        pa.array([[1, 2], None, [None, 3]], pa.list_(pa.int8(), 2)),
        [[1, 2], None, [None, 3]],
    ),
    "structs of a fixed size": (
        pa.array([[{"a": 1}], None, [None]], pa.list_(pa.struct({"a": "int8"}), 1)),
        {"x.a": [[1], None, [None]]},
    ),
    "permuted tensor": (tensors([1, 0]), [[[0, 3], [1, 4], [2, 5]]] * 3),
    "empty struct": (pa.array([{}, None, {}]), [{}, None, {}]),
    "nulls": (pa.nulls(3), [None] * 3),
    "empty lists": (pa.array([[], None, [None]]), [[], None, [None]]),
    "small decimal": (pa.array([Decimal("-1.5"), None, 0], pa.decimal32(3, 1)), [-1.5, None, 0]),
    "uuid": (pa.array([b"u" * 16, None, None], pa.uuid()), [b"u" * 16, None, None]),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_an_arrow_type_is_seen_and_stored(name, tmp_path):
    array, expected = ARRAYS[name]
    expected = expected if isinstance(expected, dict) else {"x": expected}
    feed = rf.from_arrays(pa.table({"x": pa.chunked_array([array[:1], array[1:1], array[1:]])}))
    assert samples_of(feed) == expected
    assert samples_of(rf.from_arrays({"x": array[1:]})) == {n: v[1:] for n, v in expected.items()}
    assert list(rf.from_arrays({"x": array[:0]}).schema) == list(expected)
    feed.write_recordio(tmp_path, num_workers=0)
    assert samples_of(rf.read_recordio(tmp_path)) == expected


def test_a_polars_frame_and_its_series():
    columns = {
        "kind": (TEXTS, pl.Categorical),
        "enum": (["b", None, "a"], pl.Enum(["a", "b"])),
        "text": (TEXTS, pl.String),
        "data": ([b"a", None, b""], pl.Binary),
        "kinds": (NESTED_TEXTS, pl.List(pl.Categorical)),
        "texts": (NESTED_TEXTS, pl.List(pl.String)),
        "chat": (CHATS, None),
        "pair": ([[1, 2], None, [3, 4]], pl.Array(pl.Int8, 2)),
        "price": ([Decimal("1.25"), None, Decimal("-3.00")], pl.Decimal(5, 2)),
        "count": ([2**60 + 1, None, 3], pl.Int64),
        "vast": ([2**100, None, 3], pl.Int128),
        "day": ([datetime.date(2020, 1, 2), None, None], pl.Date),
        "nothing": ([None] * 3, pl.Null),
        "object": ([{"a": 1}, None, "b"], pl.Object),
    }
    series = {name: pl.Series(values, dtype=kind) for name, (values, kind) in columns.items()}
    expected = {name: values for name, (values, _) in columns.items()}
    assert samples_of(rf.from_arrays(pl.DataFrame(series))) == expected
    assert samples_of(rf.from_arrays(series)) == expected
    struct = pl.DataFrame({"s": [{"a": "b", "c": [1]}, None]})
    assert samples_of(rf.from_arrays(struct)) == {"s.a": ["b", None], "s.c": [[1], None]}


def test_a_pandas_frame_keeps_objects_of_mixed_types():
    columns = {
        "mixed": ([1, "a", None], object),
        "chat": ([[{"role": "user"}, {"calls": [1]}], None, []], object),
        "kind": (TEXTS, "category"),
        "text": (TEXTS, "str"),
        "count": ([2**60 + 1, None, 3], "Int64"),
        "flag": ([True, None, False], "boolean"),
        "price": ([Decimal("1.25"), None, Decimal("10.00")], object),
        "wave": ([1j, 2, 3], complex),
        "vast": ([2**70, 1, None], object),
    }
    frame = pd.DataFrame({n: pd.Series(values, dtype=k) for n, (values, k) in columns.items()})
    expected = {name: values for name, (values, _) in columns.items()}
    assert samples_of(rf.from_arrays(frame)) == expected
    assert list(rf.from_arrays(frame.iloc[[2, 0]]).schema) == list(columns)
    assert samples_of(rf.from_arrays(frame.set_index("text")))["text"] == TEXTS
    flat = rf.from_arrays(frame[["chat"]], schema={"chat.role": rf.sequence(rf.text())})
    assert samples_of(flat)["chat.role"] == [["user", None], None, []]


def test_a_pandas_column_may_turn_mixed_in_its_last_row():
    values = [*range(5000), "a"]
    assert rf.from_arrays(pd.DataFrame({"x": values})).batch(6000).batch_at(0)["x"] == values


def test_pandas_images_stay_arrays_and_text_does_not_become_bytes():
    images = pd.DataFrame({"x": [np.ones((2, 2), "u1"), np.zeros((2, 2), "u1")]})
    assert rf.from_arrays(images).schema == {"x": rf.dense("uint8", (2, 2))}
    with pytest.raises(rf.SchemaError, match=r"'x'.*row 1"):
        rf.from_arrays(pd.DataFrame({"x": ["a", b"b"]}))
