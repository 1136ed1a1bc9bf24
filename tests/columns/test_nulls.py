"""Nulls and JSON values: in samples, caches, shards and batches."""

import json
import pickle
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_feed as rf
from raydata_feed.columns.block import Block, gather, join
from raydata_feed.columns.build import build
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.values import values_of
from raydata_feed.formats.columns import decode_columns, encode_columns
from tests.promises import check_promises, read

CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "é?"}]},
    {"role": "assistant", "content": None, "tool_calls": [{"id": 2**70, "args": {"x": 1.5}}]},
]
COLUMNS = {
    "number": [1, None, 3],
    "real": [None, 2.5, 3.5],
    "flag": [True, None, False],
    "text": ["a", None, ""],
    "data": [b"", b"b", None],
    "ids": [[1, None], None, [4, 5]],
    "words": [["a", None], [], None],
    "nested": [[[1], None, [None]], [[]], None],
    "none": [None, None, None],
}


def as_python(value):
    if isinstance(value, list | np.ndarray):
        return [as_python(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def seen(feed):
    """The values that a `map` gets, as a list for each field."""
    shown = feed.map(lambda row: {"row": repr({n: as_python(v) for n, v in row.items()})})
    rows = list(map(eval, read(shown)["row"]))
    return {name: [row[name] for row in rows] for name in rows[0]}


def tables():
    yield rf.from_arrays(COLUMNS)
    yield rf.from_arrays(pa.table(COLUMNS))
    rows = pa.table(COLUMNS).to_pylist()
    yield rf.from_items(
        [{n: v for n, v in row.items() if v is not None or n == "none"} for row in rows]
    )
    yield rf.from_generator(lambda: iter([pa.table(COLUMNS)]), batched=True)


@pytest.mark.parametrize(
    "feed", list(tables()), ids=["lists", "arrow", "missing keys", "generator"]
)
def test_nulls_reach_functions_and_survive_caches_and_files(feed, tmp_path):
    assert seen(feed) == seen(feed.cache()) == seen(feed.map(dict).cache()) == COLUMNS
    feed.write_recordio(tmp_path / "shards", num_workers=0)
    stored = rf.read_recordio(tmp_path / "shards")
    assert seen(stored) == COLUMNS and stored.schema == feed.schema
    stored.write_parquet(tmp_path / "a.parquet", num_workers=0)
    assert pq.read_table(tmp_path / "a.parquet").to_pydict() == COLUMNS
    with stored.batch(3).loader(0, framework="arrow") as loader:
        assert {n: c.to_pylist() for n, c in next(iter(loader)).items()} == COLUMNS


def test_only_shards_with_nulls_need_format_version_2(tmp_path):
    feed = rf.from_arrays({"x": [1, None]})
    for version, written in [(2, feed), (1, feed.filter(lambda row: row["x"] is not None))]:
        written.write_recordio(tmp_path / str(version), num_workers=0)
        manifest = json.loads((tmp_path / str(version) / "manifest.json").read_text())
        assert manifest["version"] == version


def test_a_full_shuffle_keeps_nulls(tmp_path):
    values = [None if n % 3 else n for n in range(300)]
    feed = rf.from_generator(lambda: ({"n": n, "x": x} for n, x in enumerate(values)))
    feed.shuffle(full=True).write_recordio(tmp_path / "s", num_workers=0)
    rows = seen(rf.read_recordio(tmp_path / "s"))
    assert sorted(zip(rows["n"], rows["x"], strict=True)) == list(enumerate(values))
    assert json.loads((tmp_path / "s" / "manifest.json").read_text())["version"] == 2


def test_a_batch_shows_null_text_bytes_and_json_as_none():
    given = {
        "text": ["a", None],
        "data": [None, b"b"],
        "chat": [CHAT, None],
        "words": [[None], ["w"]],
    }
    for framework in ("numpy", "torch"):
        with rf.from_arrays(given).batch(2).loader(0, framework=framework) as loader:
            batch = next(iter(loader))
        assert dict(batch, words=batch["words"].to_list()) == given
    assert read(rf.from_arrays(batch.to_arrow())) == given


def test_a_null_number_fails_only_its_own_batch_and_names_its_row(tmp_path):
    pq.write_table(pa.table({"x": [0, 1, 2, 3, 4, None]}), tmp_path / "a.parquet")
    steps = []
    with pytest.raises(rf.SchemaError, match=r"'x' has a null in row 5 .*a\.parquet"):
        for batch in rf.read_parquet(tmp_path).batch(2).loader(0):
            steps.append(batch["x"].tolist())
    assert steps == [[0, 1], [2, 3]]


def pasted(error):
    """The keyword arguments that an error suggests."""
    found = re.findall(r"(schema|fill_null)=(\{\".*?\})(?= |,|;|$)", str(error.value))
    return {name: eval(source, {"rf": rf}) for name, source in found}


@pytest.mark.parametrize(
    ("values", "filled"),
    [
        ([1, None], [1, 0]),
        ([True, None], [True, False]),
        ([[1, None], None], [[1, 0], []]),
        ([[[1], None, [None]], None], [[[1], [], [0]], []]),
        ([["a", None], None], [["a", ""], []]),
        ([[b"a"], None], [[b"a"], []]),
        ([np.ones(2), None], [[1, 1], [0, 0]]),
    ],
)
@pytest.mark.parametrize("way", ["arrays", "arrow", "items", "map", "shards"])
def test_the_fixes_for_a_null_work_when_pasted(values, filled, way, tmp_path):
    def feed(**fix):
        if way == "map":
            return rf.from_arrays({"n": [0, 1]}).map(lambda row: {"x": values[row["n"]]}, **fix)
        if way == "shards":
            return rf.read_recordio(tmp_path, **fix)
        if way == "items":
            return rf.from_items([{"x": value} for value in values], **fix)
        kind = pa.list_(pa.float64(), 2) if isinstance(values[0], np.ndarray) else None
        return rf.from_arrays({"x": pa.array(values, kind) if way == "arrow" else values}, **fix)

    rf.from_arrays({"x": values}).write_recordio(tmp_path, num_workers=0)
    with pytest.raises(rf.SchemaError, match="has a null in row") as error:
        read(feed())
    assert read(feed(**pasted(error))) == {"x": filled}
    if drop := re.search(r"\.filter\(.*\)", str(error.value)):
        assert len(read(eval("feed()" + drop[0], {"feed": feed}))["x"]) == 1


@pytest.mark.parametrize(
    ("early", "late"),
    [
        ({"x": 1}, {"x": "one"}),
        ({"x": "one"}, {"x": {"a": 1}}),
        ({"x": [1]}, {"x": [{"a": 1}]}),
        ({"x": None}, {"x": b"bytes"}),
        ({"x": 1}, {"x": 1, "y": "late"}),
        ({"x": 1}, {"x": 1, "y": [{"a": None}]}),
    ],
)
def test_the_fixes_for_a_late_value_work_when_pasted(early, late):
    def rows():
        yield from [early] * 5000
        yield late

    with pytest.raises(rf.SchemaError, match="row 5000") as error:
        read(rf.from_generator(rows))
    fixed = read(rf.from_generator(rows, **pasted(error)))
    assert {name: values[-1] for name, values in fixed.items()} == late
    assert {name: values[0] for name, values in fixed.items()} == dict.fromkeys(late) | early


def test_a_null_inside_an_array_needs_a_fill_that_the_declared_type_holds():
    schema = {"x": rf.dense("int16", 2)}
    for values in ([[1, None]], pa.array([[1, None]], pa.list_(pa.uint8()))):
        with pytest.raises(rf.SchemaError, match="inside a value") as error:
            rf.from_arrays({"x": values}, schema=schema)
        assert read(rf.from_arrays({"x": values}, schema=schema, **pasted(error)))["x"] == [[1, 0]]
    small = {"x": pa.array([1, None], pa.uint8())}
    assert read(rf.from_arrays(small, schema={"x": "int16"}, fill_null={"x": -1}))["x"] == [1, -1]


@pytest.mark.parametrize(
    "use",
    [
        lambda feed: feed.pack("ids", 4).batch(1),
        lambda feed: feed.batch(8, weight="ids"),
        lambda feed: feed.map_batches(dict).batch(2),
        lambda feed: feed.distill(rf.Teacher(lambda: dict, inputs=["ids"], version=1)).batch(2),
    ],
    ids=["pack", "weight", "map_batches", "distill"],
)
@pytest.mark.parametrize("null", [None, [None]])
def test_steps_that_take_arrays_refuse_a_null_by_its_row(use, null):
    with pytest.raises(rf.SchemaError, match=r"'ids' has a null in row 1.*fill_null"):
        list(use(rf.from_arrays({"ids": [[1, 2], null]})).loader(0))


def test_a_row_looks_the_same_beside_a_null():
    kinds = rf.from_arrays({"x": [[1, 2], [None]]}).map(lambda row: {"x": type(row["x"]).__name__})
    assert read(kinds)["x"] == ["ndarray", "list"]


def test_a_function_that_passes_a_field_on_keeps_its_type():
    given = {"late": pa.array([None] * 5000 + [1], pa.int8()), "any": ["text"] * 5000 + [CHAT]}
    feed = rf.from_arrays(given, schema={"any": rf.json()})
    assert feed.map(dict).schema == feed.schema == {"late": rf.dense("int8"), "any": rf.json()}


@pytest.mark.parametrize(
    "values",
    [
        [CHAT, []],
        [{"a": {}}, None],
        [1, "one"],
        [[1], ["one"]],
        [[1], 1],
        [2**70, 1],
        [[1, "a"], []],
    ],
)
def test_values_with_no_single_type_are_json(values):
    feed = rf.from_arrays({"x": values})
    assert feed.schema == {"x": rf.json()} and read(feed)["x"] == values


def test_json_keeps_values_that_strict_json_lacks(tmp_path):
    values = [{"x": float("inf"), "half": "\ud83d", "small": np.float32(0.5)}]
    rf.from_arrays({"x": values}).write_recordio(tmp_path, num_workers=0)
    assert read(rf.read_recordio(tmp_path))["x"] == values


@pytest.mark.parametrize(
    ("value", "problem"),
    [({1: "a"}, "the key 1"), ({"a": b"b"}, "bytes"), ({"a": np.zeros(2)}, "ndarray")],
)
def test_a_dict_that_json_would_change_is_refused(value, problem):
    with pytest.raises(rf.SchemaError, match=problem):
        rf.from_arrays({"x": [value]})


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"a": inner}])
@pytest.mark.parametrize("depth", [100, 101, 5000])
def test_json_has_a_limit_on_its_depth(wrap, depth):
    value = {}
    for _ in range(depth - 1):
        value = wrap(value)
    for feed in (
        rf.from_arrays({"n": [0]}).map(lambda _: {"x": value}),
        rf.from_items([{"x": value}]),
    ):
        if depth == 100:
            assert read(feed)["x"] == [value]
        else:
            with pytest.raises(rf.SchemaError, match="more than 100 levels"):
                read(feed)


def test_arrow_lists_of_structs_are_json_unless_flat_fields_suit_them():
    given = {
        "chat": [[{"role": "user", "turn": 1}]],
        "boxes": [[{"x": 1, "y": 2.0}]],
        "images": [[{"bytes": b"", "path": "a"}]],
    }
    table = pa.table(given)
    fields = ["chat", "boxes.x", "boxes.y", "images.bytes", "images.path"]
    assert list(rf.from_arrays(table).schema) == fields
    assert read(rf.from_arrays(table))["chat"] == given["chat"]
    declared = rf.from_arrays(table, schema={"chat.turn": rf.sequence("int8"), "boxes": rf.json()})
    rows = read(declared)
    assert (rows["chat.role"], rows["boxes"]) == ([["user"]], given["boxes"])


def random_value(rng, kind):
    if rng.random() < 0.15:
        return None
    if hasattr(kind, "item"):
        return [random_value(rng, kind.item) for _ in range(rng.randrange(4))]
    return {"dense": rng.randrange(99), "text": "x" * rng.randrange(40), "json": CHAT}[kind.tag]


@pytest.mark.parametrize("seed", range(24))
def test_moving_and_storing_rows_keeps_their_nulls(seed):
    rng = random.Random(seed)
    kind = rng.choice([rf.dense("int64"), rf.text(), rf.json()])
    for _ in range(seed % 3):
        kind = rf.sequence(kind)
    parts = [[random_value(rng, kind) for _ in range(rng.randint(1, 6))] for _ in range(5)]
    blocks = [Block({"x": build(part, kind)}, np.arange(len(part))) for part in parts]
    blocks = pickle.loads(pickle.dumps(blocks))
    values = [value for part in parts for value in part]
    rows = np.array(rng.choices(range(len(values)), k=20))
    taken = gather(blocks, offsets_of(list(map(len, parts))), rows)
    record = memoryview(b"".join(encode_columns(taken.columns)))
    stored = decode_columns(record, {"x": kind}, {"x": kind})["x"]
    assert as_python(values_of(stored)) == [values[row] for row in rows]
    # A shard's bytes must not depend on the blocks from which its rows came.
    assert record == b"".join(encode_columns(join(blocks).take(rows).columns))
    assert as_python(values_of(join(blocks).cut(2, 5).columns["x"])) == values[2:5]


def test_the_sizes_of_blocks_add_up_wherever_they_are_cut():
    block = Block(rf.from_arrays(COLUMNS)._recipe.source.columns, np.arange(3))
    empty = block.cut(0, 0).nbytes
    assert sum(block.cut(n, n + 1).nbytes - empty for n in range(3)) == block.nbytes - empty


@pytest.mark.parametrize(
    ("value", "kind"),
    [([(1, 2.0)], rf.sparse(5, "float32")), (rf.Graph(num_nodes=2, edges=[(0, 1)]), None)],
)
def test_sparse_and_graph_fields_may_be_null(value, kind, tmp_path):
    feed = rf.from_arrays({"x": [value, None]}, schema=kind and {"x": kind})
    feed.write_recordio(tmp_path / "shards", num_workers=0)
    rf.read_recordio(tmp_path / "shards").write_parquet(tmp_path / "a", num_workers=0)
    stored = rf.read_parquet(tmp_path / "a")
    assert read(stored.map(lambda row: {"x": row["x"] is None})) == {"x": [False, True]}
    assert read(stored.take(1)) == read(feed.take(1))


def test_pack_and_buckets_carry_json_and_null_text():
    feed = rf.from_arrays({"ids": [[1, 2], [3]], "text": ["a", None], "json": [None, {"a": 1}]})
    packed = read(feed.pack("ids", 4))
    assert (packed["text"], packed["json"]) == ([["a", None]], [[None, {"a": 1}]])
    batch = feed.batch(budget=20, weight="json", bucket=True).batch_at(0)
    assert dict(zip(batch["text"], batch["json"], strict=True)) == {"a": None, None: {"a": 1}}


@pytest.mark.parametrize("item", [rf.json(), rf.dense("complex64"), rf.sparse(5), rf.decimal(5, 2)])
@pytest.mark.parametrize("values", [[None, None], [None, []], [[None], None], [[], None, []]])
def test_a_block_of_nothing_but_nulls_travels(item, values):
    block = Block({"x": build(values, rf.sequence(item))}, np.arange(len(values)))
    received = pickle.loads(pickle.dumps(block))
    assert as_python(values_of(received.columns["x"])) == values
    assert received.schema == block.schema


def test_feeds_with_nulls_and_json_keep_the_promises():
    columns = {
        "label": [None if n % 4 == 1 else n for n in range(30)],
        "text": [None if n % 3 else str(n) for n in range(30)],
        "chat": [CHAT[: n % 3] or None for n in range(30)],
    }
    feed = rf.from_arrays(columns).shuffle(1).filter(lambda row: row["label"] is not None)
    check_promises(feed.batch(4), rows=22)
