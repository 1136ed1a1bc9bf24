"""Writing ten times the tokens workload beside pyarrow's Parquet and ArrayRecord.

Contenders take turns, each in a fresh process, with the data in memory and Ray up. Our time
includes starting the writers, and flushing the files to disk. Last, Parquet files of four times
that size are converted to shards, once for the time and once for the memory.
"""

import json
import os
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import workloads
from measuring import IS_SMALL, in_fresh_process, parser_of, print_table, with_spread

import raydata_feed as rf
from raydata_feed.runtime.session import connect

COPIES, WRITERS = 10, 0 if IS_SMALL else 2


def shards(writers: int, folder: Path, ids, offsets, labels) -> float:
    """As the other contenders, it returns when it began."""
    if writers:
        connect()
    feed, began = rf.from_arrays({"x": rf.Ragged(ids, offsets), "y": labels}), time.perf_counter()
    assert feed.write_recordio(folder, num_workers=writers).num_rows == len(labels)
    return began


def parquet(folder: Path, ids, offsets, labels) -> float:
    table = pa.table({"x": pa.LargeListArray.from_arrays(offsets, ids), "y": labels})
    began = time.perf_counter()
    pq.write_table(table, folder / "a.parquet", compression="snappy")
    return began


def array_record(folder: Path, ids, offsets, labels) -> float:
    """A record for each row's ids. It is spared the labels."""
    from array_record.python.array_record_module import ArrayRecordWriter

    began = time.perf_counter()
    writer = ArrayRecordWriter(str(folder / "a"), "group_size:1000,snappy")
    for start, stop in pairwise(offsets.tolist()):
        writer.write(ids[start:stop].tobytes())
    writer.close()
    return began


CONTENDERS = {
    "Shards, `num_workers=0`": partial(shards, 0),
    "Shards, 2 writers": partial(shards, WRITERS),
    "pyarrow's Parquet": parquet,
    "ArrayRecord": array_record,
}


def measure(name: str) -> dict:
    data = workloads.tokens(COPIES * workloads.ROWS["tokens"])
    with tempfile.TemporaryDirectory() as folder:
        os.sync()
        began = CONTENDERS[name](Path(folder), *data)
        return {"rate": data[0].nbytes / 1e6 / (time.perf_counter() - began)}


def convert(source: str, order: str) -> dict:
    if WRITERS:
        connect()
    feed = rf.read_parquet([source] * 4 * COPIES)
    feed = feed.shuffle(window_bytes=64 * 2**20, full=True) if order == "full" else feed
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        assert feed.write_recordio(folder, num_workers=WRITERS).num_rows == feed.num_rows
        return {"seconds": time.perf_counter() - began}


def conversion(source: Path, order: str) -> str:
    seconds = in_fresh_process(__file__, "convert", source, order)["seconds"]
    peak = in_fresh_process(__file__, "convert", source, order, watch_memory=True)["peak_bytes"]
    return f"{seconds:.0f} s and {peak / 1e6:,.0f} MB"


def main() -> None:
    runs = {name: [] for name in CONTENDERS}
    for name in [*runs] * parser_of(__doc__, rounds=5).parse_args().rounds:
        runs[name].append(in_fresh_process(__file__, "measure", name)["rate"])
    print_table(["1.65 GB of tokens", *runs], [["MB/s", *map(with_spread, runs.values())]])
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_parquet("tokens", Path(folder))
        stored, full = (conversion(Path(folder, "parquet"), order) for order in ("stored", "full"))
    print(
        f"\nTwo writers convert 6.6 GB of tokens from Parquet with {stored}, or {full} with "
        "`shuffle(full=True)` and a window of 64 MiB."
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps({"measure": measure, "convert": convert}[sys.argv[2]](*sys.argv[3:])))
    else:
        main()
