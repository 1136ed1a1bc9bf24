"""What a table of 2,000 columns costs, and a Parquet row group of 1 GB.

Each figure comes from a fresh process that reads in process, with `num_workers=0`. Times are CPU
seconds from building the feed to its last batch, and memory is the growth of the process's peak.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from measuring import IS_SMALL, in_fresh_process, parser_of

import raydata_feed as rf

COLUMNS, ROWS = (20, 50) if IS_SMALL else (2000, 5000)
GROUP_ROWS, GROUP_MB = (10**4, 1) if IS_SMALL else (10**6, 1000)


def wide_reader(kind: str, columns: int, folder: Path):
    """Store a table of that many columns, and return the function that builds its feed."""
    numbers = np.random.default_rng(0).integers(1, 1000, (columns, ROWS)).astype("f4")
    table, path = pa.table({f"c{n}": v for n, v in enumerate(numbers)}), folder / str(columns)
    if kind == "Parquet":
        pq.write_table(table, path)
        return lambda: rf.read_parquet(path)
    if kind == "CSV":
        pyarrow.csv.write_csv(table, path)
        return lambda: rf.read_csv(path)
    if kind == "shards":
        rf.from_arrays(table).write_recordio(path, num_workers=0, progress=False)
        return lambda: rf.read_recordio(path)
    return lambda: rf.from_arrays(table)


def epoch_seconds(make, rows: int) -> float:
    start = time.process_time()
    with make().batch(256).loader(0) as loader:
        assert sum(batch.num_rows for batch in loader) == rows
    return time.process_time() - start


def read_wide(kind: str, rounds: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        read = wide_reader(kind, COLUMNS, Path(folder))
        times = [epoch_seconds(lambda: read().shuffle(), ROWS) for _ in range(int(rounds) + 1)]
    return {"seconds": np.median(times[1:])}


def write_group(kind: str, path: str) -> dict:
    """Write one row group of a million rows, with pyarrow's defaults."""
    random, row_bytes = np.random.default_rng(0), GROUP_MB * 10**6 // GROUP_ROWS
    if kind == "Numbers":
        columns = {f"c{n}": random.random(GROUP_ROWS) for n in range(row_bytes // 8)}
    elif kind == "Lists":
        offsets = np.arange(GROUP_ROWS + 1) * (row_bytes // 4)
        ids = random.integers(0, 50_000, offsets[-1], "i4")
        columns = {"ids": pa.ListArray.from_arrays(offsets, ids)}
    else:
        offsets = np.arange(GROUP_ROWS + 1) * row_bytes
        letters = pa.py_buffer(random.integers(97, 123, offsets[-1], "u1"))
        buffers = [None, pa.py_buffer(offsets), letters]
        columns = {"text": pa.Array.from_buffers(pa.large_string(), GROUP_ROWS, buffers)}
    pq.write_table(pa.table(columns), path)
    assert pq.ParquetFile(path).num_row_groups == 1
    return {}


def status_mb(key: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) * 1024 / 1e6


def read_group(order: str, path: str) -> dict:
    def make():
        feed = rf.read_parquet(path, split_row_groups=order != "whole")
        return feed.shuffle() if order == "shuffled" else feed

    before = status_mb("VmRSS")
    epoch_seconds(make, GROUP_ROWS)
    return {"mb": status_mb("VmHWM") - before}


def main() -> None:
    rounds = parser_of(__doc__).parse_args().rounds
    wide = (
        f"{in_fresh_process(__file__, 'read_wide', kind, rounds)['seconds']:.2f} s from {kind}"
        for kind in ("Parquet", "CSV", "arrays", "shards")
    )
    print(f"- {ROWS:,} shuffled rows of {COLUMNS:,} columns take {', '.join(wide)}.")
    peaks = {"in order": [], "shuffled": [], "whole": []}
    for kind in ("Numbers", "Lists", "Strings"):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "group.parquet"
            in_fresh_process(__file__, "write_group", kind, path)
            for order, own in peaks.items():
                own.append(in_fresh_process(__file__, "read_group", order, path)["mb"])
    ordered, shuffled, whole = (f"{min(own):,.0f} to {max(own):,.0f} MB" for own in peaks.values())
    print(
        f"- A Parquet row group of {GROUP_MB:,} MB of numbers, lists or strings takes {ordered} in "
        f"order, {shuffled} shuffled, and {whole} with `split_row_groups=False`."
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        tasks = {task.__name__: task for task in (read_wide, write_group, read_group)}
        print(json.dumps(tasks[sys.argv[2]](*sys.argv[3:])))
    else:
        main()
