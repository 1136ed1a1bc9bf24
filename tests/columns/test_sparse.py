import json

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
import torch

import raydata_feed as rf
from tests.promises import check_promises, read, write_parquet

SCHEMA = {
    "ids": rf.sparse(50),
    "pairs": rf.sparse(2**40, "float32"),
    "steps": rf.sequence(rf.sparse(50, "int16")),
    "parts": rf.sequence(rf.sequence(rf.sparse(50))),
}


def samples(count):
    rng = np.random.default_rng(0)

    def some(make):
        return [make() for _ in range(rng.integers(4))]

    def ids():
        return rng.integers(50, size=rng.integers(4)).tolist()

    return [
        {
            "ids": ids(),
            "pairs": [(n * 2**34 + 1, n / 4) for n in ids()],
            "steps": some(lambda: [(n, -n) for n in ids()]),
            "parts": some(lambda: some(ids)),
        }
        for _ in range(count)
    ]


def by_field(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_the_csr_form_and_its_conversions(framework):
    rows = {"pairs": [[(3, 0.5), (1, 2), (3, 1)], [], {0: 4}], "ids": [[2, 0], np.array([1]), {3}]}
    feed = rf.from_arrays(rows, schema={"pairs": rf.sparse(4, "float32"), "ids": rf.sparse(4)})
    (batch,) = feed.batch(3).loader(0, framework=framework)
    pairs, ids = batch["pairs"], batch["ids"]
    assert pairs.indptr.tolist() == [0, 3, 3, 4] and pairs.indices.tolist() == [3, 1, 3, 0]
    assert pairs.values.tolist() == [0.5, 2, 1, 4] and ids.values is None
    assert (pairs[-1], ids[0], ids[1:].to_list(), ids.shape) == (
        [(0, 4)],
        [2, 0],
        [[1], [3]],
        (3, 4),
    )
    for column, dense in (
        (pairs, [[0, 2, 0, 1.5], [0] * 4, [4, 0, 0, 0]]),
        (ids, [[1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 1]]),
    ):
        assert column.to_dense().tolist() == column.to_scipy().toarray().tolist() == dense
        assert column.to_torch().layout == torch.sparse_csr
        assert (column.to_torch() @ torch.eye(4)).tolist() == dense


def test_sequences_of_sparse_rows_are_ragged_over_a_sparse():
    feed = rf.from_arrays(
        {"parts": [[[[1, 2], []], []], [[[3]]]]}, schema={"parts": SCHEMA["parts"]}
    )
    (batch,) = feed.batch(2).loader(0, framework="torch")
    parts = batch["parts"]
    assert [level.tolist() for level in parts.offsets] == [[0, 2, 3], [0, 2, 2, 3]]
    assert parts.values.indptr.tolist() == [0, 2, 2, 3] and torch.is_tensor(parts.values.indices)
    assert parts[1].to_list() == [[[3]]]
    with pytest.raises(rf.ArgumentError, match="to_dense"):
        parts.pad()


def test_sparse_fields_survive_every_step_undeclared_with_the_promises(tmp_path):
    def echo():  # It travels by value, so that no actor imports this module, and torch with it.
        return lambda batch: {f"{name} again": column for name, column in batch.items()}

    rows = samples(40)
    rf.from_items(rows, schema=SCHEMA).write_recordio(
        tmp_path / "a", num_workers=0, rows_per_shard=9
    )
    feed = rf.read_recordio(tmp_path / "a").map(dict).cache().filter(bool).map_batches(dict, 6)
    assert feed.schema == SCHEMA and read(feed) == by_field(rows)
    with rf.Teacher(echo, list(SCHEMA), version="1") as teacher:
        records = check_promises(feed.shuffle().distill(teacher, tmp_path / "cache").batch(7))
    for row in (row for *_, batch in records for row in batch):
        assert all(row[n] == row[f"{n} again"] == rows[row["id"]][n] for n in SCHEMA)


def test_sparse_fields_survive_parquet_and_arrow(tmp_path):
    feed = rf.from_items(samples(30), schema=SCHEMA)
    feed.write_parquet(tmp_path / "a.parquet", num_workers=0)
    (batch,) = feed.batch(30).loader(0, framework="arrow")
    for again in (rf.read_parquet(tmp_path / "a.parquet"), rf.from_arrays(batch)):
        assert again.schema == SCHEMA and read(again) == read(feed)


def test_lists_in_files_can_be_declared_sparse(tmp_path):
    rows = samples(20)
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read(rf.read_jsonl(tmp_path / "a.jsonl", schema=SCHEMA)) == by_field(rows)
    path = write_parquet(
        tmp_path / "a.parquet", {"ids": pa.array([[1], None], pa.list_(pa.int8()))}
    )
    feed = rf.read_parquet(path, schema={"ids": rf.sparse(2)}, fill_null={"ids": []})
    assert read(feed) == {"ids": [[1], []]}


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
def test_scipys_and_torchs_sparse_arrays_are_columns_and_values():
    dense = np.array([[0, 2, 0], [0, 0, 0], [3, 0, 4]], np.float32)
    tensor = torch.tensor(dense)
    for column in (
        scipy.sparse.csr_matrix(dense),
        scipy.sparse.csc_array(dense),
        tensor.to_sparse(),
        tensor.to_sparse_csr(),
        list(scipy.sparse.csr_matrix(dense)),
    ):
        feed = rf.from_arrays({"x": column})
        assert feed.schema == {"x": rf.sparse(3, "float32")}
        assert feed.batch(3).batch_at(0)["x"].to_dense().tolist() == dense.tolist()
    feed = rf.from_items([{"x": row.to_sparse(), "all": tensor.to_sparse()} for row in tensor])
    assert feed.schema["all"] == rf.sequence(rf.sparse(3, "float32"))
    assert read(feed)["x"] == read(feed)["all"][0] == [[(1, 2)], [], [(0, 3), (2, 4)]]


@pytest.mark.parametrize(
    ("kind", "good", "bad", "message"),
    [
        (rf.sparse(5), [1], [0, 5], "the id 5, but with dim=5 ids run from 0 to 4"),
        (rf.sparse(5), [1], [-1], "the id -1"),
        (rf.sparse(5), [1], [0.5], "the value 0.5"),
        (rf.sparse(5), [1], [(1, 2.0)], r'need rf.sparse\(5, "float32"'),
        (rf.sparse(5), [1], [True, False], "bools"),
        (rf.sparse(5), [1], np.ones(2, bool), "bools"),
        (rf.sparse(5), [1], 3, "the int value 3"),
        (rf.sparse(5, "float32"), [(1, 2)], [(7, 1.0)], "the id 7"),
        (rf.sparse(5, "float32"), [(1, 2)], [1, 2], r"takes \(id, value\) pairs"),
        (rf.sparse(5, "int8"), [(1, 2)], [(1, 300)], "the value 300"),
        (rf.sequence(rf.sparse(5)), [[1], []], [[], [9]], "the id 9"),
        (rf.sequence(rf.sequence(rf.sparse(5))), [[[1]]], [[], [[], [-3]]], "the id -3"),
    ],
)
def test_a_faulty_row_is_named(kind, good, bad, message):
    with pytest.raises(rf.SchemaError, match=message) as caught:
        rf.from_arrays({"x": [good, good, bad, good]}, schema={"x": kind})
    assert "field 'x'" in str(caught.value) and "row 2" in str(caught.value)


def test_whole_columns_are_checked_too():
    rows = rf.Sparse([0, 1, 1, 2], [0, 5], dim=5)
    for column, row in ((rows, 2), (rf.Ragged(rows, [0, 2, 3]), 1)):
        with pytest.raises(rf.SchemaError, match=f"row {row} has the id 5"):
            rf.from_arrays({"x": column})
    with pytest.raises(rf.SchemaError, match="row 1 has the id 7"):
        rf.from_arrays({"x": pa.array([[1], [7]])}, schema={"x": rf.sparse(5)})
    with pytest.raises(rf.ArgumentError, match="indptr must"):
        rf.Sparse([0, 3], [1], dim=5)


def test_a_negative_id_does_not_count_from_the_end():
    with pytest.raises(rf.ArgumentError, match="the id -1"):
        rf.Sparse([0, 1], [-1], dim=3).to_dense()
