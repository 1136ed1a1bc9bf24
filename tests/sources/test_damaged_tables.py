"""No damage to a Parquet, CSV or JSON Lines file may end the process, so a child reads them."""

import contextlib
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydata_feed as rf
from raydata_feed.sources import text
from tests.promises import read

pytestmark = pytest.mark.slow

JSON = b'{"a": 1, "x": 0.5, "m": {"k": [{"z": 1}], "s": "t"}}\n' * 9
CSV = b"a,x,t,d\n" + b'1,0.5,"a b",2024-01-01 00:00:00.5\n' * 12
INSERTS = [b"null\n", b"[null]", b"{", b'"', b",,,\n", b"\0", b"\r", b"1e999", b"[" * 100_000]


def parquet_bytes():
    columns = {"x": np.arange(8.0), "l": [[1, 2]] * 8, "s": [{"t": "a"}] * 8}
    pq.write_table(pa.table(columns), stream := io.BytesIO(), 4, store_schema=False)
    return stream.getvalue()


def damaged_footers(rng):
    data = parquet_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    for at in rng.integers(start, len(data) - 8, 250).tolist():
        yield data[:at] + bytes([data[at] ^ 1 << rng.integers(8)]) + data[at + 1 :]
    # The first chunk of doubles claims to hold int64.
    chunk = data.index(b"\x1c\x15\x0a", start)
    yield data[:chunk] + b"\x1c\x15\x04" + data[chunk + 3 :]


def damaged_lines(rng, data):
    for _ in range(100):
        at = int(rng.integers(len(data)))
        at = data.rfind(b"\n", 0, at) + 1 if rng.integers(2) else at
        yield data[:at] + INSERTS[rng.integers(len(INSERTS))] + data[at:]


def read_all(path):
    rng, text.CHUNK_BYTES, count = np.random.default_rng(0), 100, 0
    for files, feed in [
        (damaged_footers(rng), lambda: rf.read_parquet(path, filters=[("x", "!=", 1)])),
        (damaged_lines(rng, JSON), lambda: rf.read_jsonl(path).shuffle()),
        (damaged_lines(rng, CSV), lambda: rf.read_csv(path).shuffle()),
    ]:
        for data in files:
            path.write_bytes(data)
            with contextlib.suppress(rf.FeedError):
                read(feed())
            count += 1
    print(count)


def test_a_damaged_file_gives_rows_or_one_of_our_errors(tmp_path):
    command = [sys.executable, "-m", __name__, str(tmp_path / "a")]
    child = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (child.returncode, child.stdout) == (0, "451\n"), child.stderr


if __name__ == "__main__":
    read_all(Path(sys.argv[1]))
