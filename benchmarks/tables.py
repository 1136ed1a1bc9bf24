"""How reading tables grows with their columns, and what a Parquet row group of 1 GB costs.

    python benchmarks/tables.py [--group-mb 1000] [--rounds 3]

Each figure comes from a fresh process that reads in process, with `num_workers=0`. Times are CPU
seconds from building the feed to its last batch, and memory is the growth of the process's peak.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from measuring import in_fresh_process, judged

import raydata_feed as rf

NARROW, WIDE, ROWS, MOST_GROWTH = 200, 2000, 5000, 12
GROUP_ROWS = 10**6
PREFETCH_MB = WINDOW_MB = 256 * 2**20 / 1e6
BLOCKS_MB = 2 * 32 * 2**20 / 1e6
"""This is the reader's current block and the trainer's."""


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
    if kind == "Shards":
        rf.from_arrays(table).write_recordio(path, num_workers=0, progress=False)
        return lambda: rf.read_recordio(path)
    return lambda: rf.from_arrays(table)


def epoch_seconds(make, rows: int) -> float:
    start = time.process_time()
    with make().batch(256).loader(0) as loader:
        assert sum(batch.num_rows for batch in loader) == rows
    return time.process_time() - start


def growth(kind: str, rounds: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        readers = [wide_reader(kind, columns, Path(folder)) for columns in (NARROW, WIDE)]
        times = [
            [epoch_seconds(lambda read=read: read().shuffle(), ROWS) for read in readers]
            for _ in range(int(rounds) + 1)
        ]
    narrow, wide = np.median(times[1:], axis=0)
    return {"narrow": narrow, "wide": wide}


def write_group(kind: str, megabytes: str, path: str) -> dict:
    """Write one row group of a million rows, with pyarrow's defaults."""
    random, row_bytes = np.random.default_rng(0), int(megabytes) * 10**6 // GROUP_ROWS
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
    figures = {"seconds": epoch_seconds(make, GROUP_ROWS), "mb": status_mb("VmHWM") - before}
    if order != "whole":
        start = time.process_time()
        make().batch(256).batch_at(GROUP_ROWS // 256 - 1)
        figures["resume"] = time.process_time() - start
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--group-mb", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"| {ROWS:,} rows, shuffled | {NARROW} columns | {WIDE:,} columns | Times (at most 12) |")
    print("|---|---|---|---|")
    for kind in ("Parquet", "CSV", "`from_arrays`", "Shards"):
        found = in_fresh_process(__file__, "growth", kind, options.rounds)
        ratio = found["wide"] / found["narrow"]
        shown = judged(f"{ratio:.1f}", ratio <= MOST_GROWTH)
        print(f"| {kind} | {found['narrow']:.2f} s | {found['wide']:.2f} s | {shown} |", flush=True)
    title = f"One row group of {options.group_mb:,} MB"
    print(f"\n| {title} | Memory | The loader's bound | Epoch | Resuming at the last step |")
    print("|---|---|---|---|---|")
    for kind in ("Numbers", "Lists", "Strings"):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "group.parquet"
            in_fresh_process(__file__, "write_group", kind, options.group_mb, path)
            for order in ("in order", "shuffled", "whole"):
                found = in_fresh_process(__file__, "read_group", order, path)
                memory, epoch = f"{found['mb']:,.0f} MB", f"{found['seconds']:.1f} s"
                if order == "whole":
                    print(f"| {kind}, `split_row_groups=False` | {memory} | | {epoch} | |")
                    continue
                bound = PREFETCH_MB + BLOCKS_MB + 2 * WINDOW_MB * (order == "shuffled")
                cells = judged(memory, found["mb"] <= bound), f"{bound:,.0f} MB", epoch
                print(f"| {kind}, {order} | {' | '.join(cells)} | {found['resume']:.1f} s |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        tasks = {task.__name__: task for task in (growth, write_group, read_group)}
        print(json.dumps(tasks[sys.argv[2]](*sys.argv[3:])))
    else:
        main()
