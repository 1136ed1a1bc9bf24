"""Tables as other tools leave them: with descriptions beside them, and with uneven types."""

from decimal import Decimal

import pyarrow as pa
import pytest

import raydata_feed as rf
from tests.promises import write_parquet
from tests.seen import samples_of


def test_descriptions_beside_tables_are_no_rows(tmp_path):
    def folder(name, files):
        (tmp_path / name).mkdir()
        for file, text in files.items():
            (tmp_path / name / file).write_text(text)
        return tmp_path / name

    lines = folder("lines", {"a.jsonl": '{"n": 1}', "stats.json": '{"rows": 1}'})
    assert samples_of(rf.read_jsonl(lines)) == {"n": [1]}
    named = rf.read_jsonl([lines / "a.jsonl", lines / "stats.json"])
    assert samples_of(named) == {"n": [1, None], "rows": [None, 1]}
    files = {"a.json": '[{"n": 1}]', "meta.json": '[{"n": 2}]', "dataset_info.json": '{"x": 0}'}
    assert samples_of(rf.read_json(folder("arrays", files))) == {"n": [1, 2]}
    write_parquet(folder("parquet", {"dataset_info.json": "{}"}) / "a.parquet", {"n": [3]})
    assert samples_of(rf.read_parquet(tmp_path / "parquet")) == {"n": [3]}


def test_numbers_of_several_parquet_files_take_the_type_that_holds_all(tmp_path):
    first = {
        "n": pa.array([1], pa.int8()),
        "x": pa.array([2], pa.float32()),
        "d": [Decimal("1.5")],
        "ids": pa.array([[1]], pa.list_(pa.uint8())),
    }
    second = {"n": [2**40], "x": [0.5], "d": [Decimal("10.25")], "ids": [[-1]]}
    write_parquet(tmp_path / "0.parquet", first)
    write_parquet(tmp_path / "1.parquet", second)
    assert samples_of(rf.read_parquet(tmp_path)) == {
        "n": [1, 2**40],
        "x": [2.0, 0.5],
        "d": [Decimal("1.5"), Decimal("10.25")],
        "ids": [[1], [-1]],
    }
    assert samples_of(rf.read_parquet(tmp_path, "n", filters=[("x", "<", 1)])) == {"n": [2**40]}
    write_parquet(tmp_path / "2.parquet", {"n": pa.array([2**64 - 1], pa.uint64())})
    assert samples_of(rf.read_parquet(tmp_path, "n")) == {"n": [1, 2**40, 2**64 - 1]}


def test_chats_with_json_text_or_maps_inside_are_json_fields(tmp_path):
    texts = pa.array(['{"role": "user"}', "null"], pa.json_())
    maps = pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int64()))
    structs = pa.StructArray.from_arrays([texts, maps], ["content", "meta"])
    columns = {
        name: pa.ListArray.from_arrays([0, 2], items)
        for name, items in {"a": texts, "b": structs}.items()
    }
    write_parquet(path := tmp_path / "a.parquet", columns)
    assert rf.read_parquet(path).batch(1).batch_at(0) == {
        "a": [[{"role": "user"}, None]],
        "b": [[{"content": {"role": "user"}, "meta": {"k": 1}}, {"content": None, "meta": None}]],
    }
    as_text = rf.read_parquet(path, "a", schema={"a": rf.sequence(rf.text())})
    assert samples_of(as_text) == {"a": [['{"role": "user"}', "null"]]}
    as_items = rf.read_parquet(path, "a", schema={"a": rf.sequence(rf.json())})
    assert samples_of(as_items) == {"a": [[{"role": "user"}, None]]}


def test_the_fixes_for_bad_text_and_for_empty_lists_work(tmp_path):
    columns = {"t": pa.array([b"\xff", b""]).view(pa.string()), "tags": [[], None]}
    write_parquet(path := tmp_path / "a.parquet", columns)
    with pytest.raises(rf.SchemaError, match=r'schema={"t": rf.binary\(\)}'):
        samples_of(rf.read_parquet(path))
    feed = rf.read_parquet(path, schema={"t": rf.binary()}, fill_null={"tags": {}})
    assert samples_of(feed) == {"t": [b"\xff", b""], "tags": [[], []]}
