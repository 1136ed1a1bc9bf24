"""Nulls in Parquet and CSV files, and the columns that only some of the files have."""

import datetime
import gzip
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_feed as rf
from tests.promises import check_promises, read, write_parquet
from tests.seen import samples_of


def parquet_files(folder, *tables):
    for number, columns in enumerate(tables):
        write_parquet(folder / f"{number}.parquet", columns)
    return folder


def test_a_parquet_column_that_a_file_lacks_is_null(tmp_path):
    parquet_files(tmp_path, {"n": [0], "a": ["x"]}, {"n": [1], "b": [[2]]}, {"s": [{"c": 0.5}]})
    assert samples_of(rf.read_parquet(tmp_path)) == {
        "n": [0, 1, None],
        "a": ["x", None, None],
        "b": [None, [2], None],
        "s.c": [None, None, 0.5],
    }
    assert samples_of(rf.read_parquet(tmp_path, ["s"])) == {"s.c": [None, None, 0.5]}
    filled = rf.read_parquet(tmp_path, ["b", "a"], fill_null={"b": 0})
    assert read(filled) == {"b": [[], [2], []], "a": ["x", None, None]}
    check_promises(filled.shuffle().batch(2), (), rows=3)


def test_a_filter_sees_a_missing_column_as_null(tmp_path):
    tables = {"n": [0]}, {"n": [1], "x": [None]}, {"n": [2, 3], "x": ["a", "b"]}
    parquet_files(tmp_path, *tables)
    assert read(rf.read_parquet(tmp_path, "n", filters=[("x", "==", "b")])) == {"n": [3]}
    assert read(rf.read_parquet(tmp_path, filters=[("x", "not in", ["b"])]))["n"] == [0, 1, 2]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("blank", "typed", "expected"),
    [
        (None, 1.5, {"x": [None, 1.5]}),
        ([], ["a"], {"x": [[], ["a"]]}),
        ([None], [1], {"x": [[None], [1]]}),
        (None, [], {"x": [None, []]}),
        ([], [{"role": "a"}], {"x": [[], [{"role": "a"}]]}),
        ([{"a": None}], [{"a": 1}], {"x": [[{"a": None}], [{"a": 1}]]}),
        (None, {"a": 1}, {"x.a": [None, 1]}),
        ([], [{"a": 1}], {"x.a": [[], [1]]}),
        ({"a": None, "b": b""}, {"a": "p", "b": b""}, {"x.a": [None, "p"], "x.b": [b"", b""]}),
    ],
)
def test_a_column_of_only_nulls_takes_another_files_type(blank, typed, expected, order, tmp_path):
    parquet_files(tmp_path, *[{"x": [blank]}, {"x": [typed]}][::order])
    assert samples_of(rf.read_parquet(tmp_path)) == {n: v[::order] for n, v in expected.items()}


def test_an_image_with_no_path_is_read_into_batches(tmp_path):
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    path = write_parquet(tmp_path / "a", {"image": pa.array([{"bytes": b"a"}, None], kind)})
    assert read(rf.read_parquet(path)) == {"image.bytes": [b"a", None], "image.path": [None] * 2}


def test_lists_of_a_fixed_size_are_dense_unless_an_item_is_null(tmp_path):
    kind = pa.list_(pa.int8(), 3)
    columns = {"whole": [[1, 2, 3], [4, 5, 6]], "item": [[1, None, 3], [4, 5, 6]]}
    feed = rf.read_parquet(
        write_parquet(tmp_path / "a", {n: pa.array(v, kind) for n, v in columns.items()})
    )
    assert feed.schema == {"whole": rf.dense("int8", 3), "item": rf.sequence("int8")}
    assert samples_of(feed) == columns


def test_a_hive_key_may_be_null_missing_or_stored_by_some_files(tmp_path):
    for folder in ("a/k=1", "b/k=__HIVE_DEFAULT_PARTITION__", "c"):
        write_parquet(tmp_path / folder / "0.parquet", {"n": [0]})
    assert samples_of(rf.read_parquet(tmp_path))["k"] == [1, None, None]
    write_parquet(tmp_path / "0.parquet", {"n": [0], "k": [7]})
    assert samples_of(rf.read_parquet(tmp_path))["k"] == [7, 1, None, None]
    assert read(rf.read_parquet(tmp_path, filters=[("k", "==", 1)])) == {"n": [0], "k": [1]}


def test_the_type_that_a_conflict_suggests_holds_both(tmp_path):
    parquet_files(tmp_path, {"x": [2**40]}, {"x": pa.array([1], pa.float32())})
    with pytest.raises(rf.SchemaError) as caught:
        rf.read_parquet(tmp_path)
    schema = eval(re.search(r"schema=(\{.*\})", str(caught.value))[1])
    assert read(rf.read_parquet(tmp_path, schema=schema)) == {"x": [2**40, 1]}


def test_json_text_is_parsed_unless_it_is_declared_as_text(tmp_path):
    path = write_parquet(tmp_path / "a", {"x": pa.array(['{"a": 1}', None], pa.json_())})
    assert read(rf.read_parquet(path)) == {"x": [{"a": 1}, None]}
    assert read(rf.read_parquet(path, schema={"x": rf.text()})) == {"x": ['{"a": 1}', None]}


@pytest.mark.parametrize("unit", ["s", "D", "ns"])
def test_a_null_time_and_nat_each_come_back_from_parquet(unit, tmp_path, monkeypatch):
    monkeypatch.setattr("raydata_feed.writing.parquet._ROW_GROUP_BYTES", 200)
    nat, time = np.datetime64("NaT", unit), np.datetime64(5, unit)
    both = [time, None, nat, nat, None, time] * 3
    columns = {"null": [time, None] * 9, "nat": [nat, time] * 9, "both": both, "n": range(18)}
    feed = rf.from_arrays(columns | {"lists": [None, *(both[:n] for n in range(17))]})
    feed.write_parquet(path := tmp_path / "a", num_workers=0)

    def shown(rows):
        return read(rows.map(lambda row: {"x": repr(row)}, schema={"x": rf.text()}).select("x"))

    assert pq.ParquetFile(path).num_row_groups > 1
    assert pq.read_table(path)["both"].null_count == 12
    assert shown(rf.read_parquet(path)) == shown(feed)
    later = rf.read_parquet(path, filters=[("n", ">", 2)])
    assert shown(later) == shown(feed.filter(lambda row: row["n"] > 2))
    assert samples_of(
        rf.from_arrays(pq.read_table(path, columns=["null"])).filter(
            lambda row: row["null"] is None
        )
    ) == {"null": [None] * 9}


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_csv_column_that_a_file_lacks_is_null(suffix, tmp_path):
    for number, text in enumerate([b"n,a\n0,x\n", b"b,n\n1.5,1\n2.5,2\n", b"n,a\n3,\n"]):
        (tmp_path / f"{number}.csv{suffix}").write_bytes(gzip.compress(text) if suffix else text)
    expected = {"n": [0, 1, 2, 3], "a": ["x", None, None, ""], "b": [None, 1.5, 2.5, None]}
    assert samples_of(rf.read_csv(tmp_path)) == expected
    assert read(rf.read_csv(tmp_path, "b", fill_null={"b": 0})) == {"b": [0, 1.5, 2.5, 0]}


@pytest.mark.parametrize("second", ["1,y\n2,z\n", "n;a\n1;y\n", "n,A\n1,y\n"])
def test_a_csv_file_of_another_form_is_not_read_as_nulls(second, tmp_path):
    (tmp_path / "0.csv").write_text("n,a\n0,x\n")
    (tmp_path / "1.csv").write_text(second)
    with pytest.raises(rf.SchemaError, match=r"0\.csv.*1\.csv"):
        samples_of(rf.read_csv(tmp_path))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("02/01/2024", {"date_format": "%d/%m/%Y"}),
        ("2024-02-01", {"date_format": "%Y-%d-%m"}),
        ("2024-01-02", {"date_format": ["%d.%m.%Y", "%m/%d/%Y"], "schema": {"at": "M8[s]"}}),
        ("20240102", {"date_format": "%Y%m%d", "schema": {"at": "M8[D]"}}),
    ],
)
def test_date_format(text, options, tmp_path):
    (tmp_path / "a.csv").write_text(f"n,at\n1,{text}\n2,\n")
    first, second = samples_of(rf.read_csv(tmp_path, **options))["at"]
    assert (np.datetime64(first), second) == (np.datetime64(datetime.date(2024, 1, 2)), None)


def test_a_day_that_does_not_exist_is_an_error(tmp_path):
    (tmp_path / "a.csv").write_text("n,at\n1,02/03/2024\n2,31/02/2024\n")
    with pytest.raises(rf.SchemaError, match=r"line 3 .*31/02/2024"):
        read(rf.read_csv(tmp_path, date_format="%d/%m/%Y"))
    with pytest.raises(rf.ArgumentError, match="date_format"):
        rf.read_csv(tmp_path, date_format="dd/mm/yyyy")
