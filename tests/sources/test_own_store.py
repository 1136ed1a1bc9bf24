"""`ChunkedSource`, and its example for SQLite."""

import runpy
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import raydata_feed as rf
from tests.promises import check_promises, read

pytestmark = pytest.mark.filterwarnings("ignore::raydata_feed.FeedWarning")  # Windows are tiny.
EXAMPLE = Path(__file__).parents[2] / "examples" / "sqlite_source.py"


class Store(rf.ChunkedSource):
    def __init__(self, *parts):
        self.parts = list(parts)

    def chunks(self):
        return range(len(self.parts))

    def read(self, chunk):
        return self.parts[chunk]


class Counted(Store):
    def num_rows(self, chunk):
        return len(self.parts[chunk]["n"])


def parts(*sizes):
    return [{"n": list(range(10 * at, 10 * at + size))} for at, size in enumerate(sizes)]


@pytest.mark.parametrize(("kind", "length"), [(Store, None), (Counted, 17)])
def test_it_keeps_the_promises(kind, length):
    feed = kind(*parts(0, 5, 0, 3, 9, 0)).feed()
    assert feed.num_rows == length
    check_promises(feed.shuffle(2, window_bytes=150).batch(4), (), rows=17)


def test_the_sqlite_example_reads_each_row_and_refuses_the_state_of_other_data(tmp_path):
    example, path = runpy.run_path(str(EXAMPLE)), tmp_path / "a.db"
    example["make_database"](path, 30)

    def feed():
        return example["SqliteTable"](path, "reviews", 4).feed().shuffle(1, window_bytes=400)

    def change(statement):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(statement)

    change("DELETE FROM reviews WHERE stars = 3")
    records = check_promises(feed().batch(6), rows=24)
    texts = {row["text"] for *_, own in records for row in own}
    assert texts == {None, *(f"review {n}" for n in range(30) if n % 10 and n % 5 != 2)}
    earlier = feed()
    state = earlier.batch(6).loader(0).state_dict()
    feed().batch(6).loader(0).load_state_dict(state)
    change("UPDATE reviews SET stars = 0")
    with pytest.raises(rf.StateError, match="content"):
        feed().batch(6).loader(0).load_state_dict(state)
    with pytest.raises(rf.DataError, match="of SqliteTable has other rows than when"):
        read(earlier)


def test_a_chunk_may_be_any_table_and_lack_a_column():
    store = Store(
        pa.table({"n": [0], "text": [None]}),
        pa.table({}),
        {"n": np.array([1])},
        pa.record_batch({"n": [2]}),
        {"text": ["c"], "n": [3]},
    )
    assert read(store.feed()) == {"n": [0, 1, 2, 3], "text": [None, None, None, "c"]}
    assert read(store.feed().select("n")) == {"n": [0, 1, 2, 3]}
    assert read(Store().feed(schema={"n": "int8"})) == {"n": []}


@pytest.mark.parametrize("odd", [{"n": [0.5]}, {"n": [1], "late": ["x"]}])
def test_a_chunk_that_does_not_fit_names_the_declaration_that_reads_it(odd):
    store = Store({"n": [0]}, odd, *parts(1, 1, 1))
    with pytest.raises(rf.SchemaError, match="row 0 of chunk 1 of Store") as error:
        read(store.feed())
    got = read(eval(f"store.feed({str(error.value)[str(error.value).index('schema=') :]})"))
    assert {name: values[1:2] for name, values in got.items()} == odd


def test_faults_of_the_class_are_named():
    def store(**methods):
        return type("Mine", (Counted,), methods)(*parts(2, 2))

    for methods, kind, text in (
        ({"chunks": lambda self: {0, 1}}, rf.ArgumentError, "Mine.chunks must return a list"),
        ({"chunks": [0, 1]}, rf.ArgumentError, "Mine.chunks must be a method"),
        ({"read": lambda self, c: [(1,)]}, rf.ArgumentError, "chunk 0 of Mine must be a dict of"),
        ({"read": lambda self, c: 1 // c}, ZeroDivisionError, "Raised by Mine.read on chunk 0"),
        ({"num_rows": lambda self, c: 3}, rf.DataError, "has 2 rows, but num_rows gave 3"),
        ({"num_rows": lambda self, c: c or None}, rf.ArgumentError, "None for chunk 0"),
        ({"chunks": lambda self: []}, rf.SchemaError, "declare them with schema="),
    ):
        with pytest.raises(kind, match=text):
            store(**methods).feed()
    with pytest.raises(TypeError, match="chunks"):
        rf.ChunkedSource()


def test_a_chunk_in_which_a_struct_is_always_null_has_null_members():
    tables = [pa.table({"m": [None if at == 1 else {"r": "u"}]}) for at in range(7)]
    assert Store(*tables).feed().batch(7).batch_at(0)["m.r"] == ["u", None, *"uuuuu"]
