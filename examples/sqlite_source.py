"""Read a table of an SQLite database through a source of your own.

    python examples/sqlite_source.py [DATABASE TABLE]

With no arguments, it makes a small database to read.
"""

import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pyarrow as pa

import raydata_feed as rf


class SqliteTable(rf.ChunkedSource):
    """The rows of a table, in chunks of consecutive row ids."""

    def __init__(self, path, table, rows_per_chunk=4096):
        self.path = Path(path).resolve()
        self.table = '"' + table.replace('"', '""') + '"'
        self.rows_per_chunk = rows_per_chunk

    def chunks(self):
        """Each chunk is its first and last row id, and its number of rows. Ids may have gaps."""
        numbered = f"SELECT rowid AS id, row_number() OVER (ORDER BY rowid) AS n FROM {self.table}"
        query = f"SELECT min(id), max(id), count(*) FROM ({numbered}) GROUP BY (n - 1) / ?"
        return self.run(f"{query} ORDER BY 1", self.rows_per_chunk)[1]

    def num_rows(self, chunk):
        return chunk[2]

    def read(self, chunk):
        query = f"SELECT * FROM {self.table} WHERE rowid BETWEEN ? AND ? ORDER BY rowid"
        names, rows = self.run(query, chunk[0], chunk[1])
        return pa.table({name: [row[at] for row in rows] for at, name in enumerate(names)})

    def run(self, query, *arguments):
        # A connection cannot be sent to the readers, and opening one costs little.
        with closing(sqlite3.connect(f"{self.path.as_uri()}?mode=ro", uri=True)) as database:
            cursor = database.execute(query, arguments)
            return [column[0] for column in cursor.description], cursor.fetchall()


def make_database(path, rows):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE reviews (text TEXT, stars INTEGER)")
        reviews = ((f"review {n}" if n % 10 else None, n % 5 + 1) for n in range(rows))
        database.executemany("INSERT INTO reviews VALUES (?, ?)", reviews)


def main(path, table):
    feed = SqliteTable(path, table).feed().shuffle(seed=0).batch(256)
    with feed.loader(num_workers=2) as loader:
        rows = sum(batch.num_rows for batch in loader)
        print(f"Read {rows:,} rows in {len(loader)} batches, with the fields {feed.schema}")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            make_database(Path(folder) / "reviews.db", 20_000)
            main(Path(folder) / "reviews.db", "reviews")
