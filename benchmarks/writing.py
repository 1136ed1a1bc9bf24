"""Writing the tokens workload beside pyarrow's Parquet and ArrayRecord, and memory as data grows.

    python benchmarks/writing.py [--rounds 5] [--copies 1 10] [--only TEXT]

Contenders take turns, each in a fresh process, with the data in memory and Ray up. None waits for
the disk. Our start-up is starting the actors and putting the data in the object store; no task
runs until it is over.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import workloads
from measuring import in_fresh_process, judged

import raydata_feed as rf

OURS, ALONE = "raydata_feed, 2 writers", "raydata_feed, 1 writer"
PARQUET, ARRAY_RECORD = "Parquet", "ArrayRecord"
TARGETS = {PARQUET: 2, ARRAY_RECORD: 1, ALONE: 1.6}


def shards(writers: int, folder: Path, ids, offsets, labels) -> tuple[float, float]:
    """As the other contenders, it returns when it began and when its start-up was over."""
    from raydata_feed.runtime.readers.pool import ActorPool
    from raydata_feed.runtime.session import connect

    if writers:
        connect()
    idle, ready = ActorPool.idle, []

    def once_all_are_up(pool: ActorPool) -> list[int]:
        if not ready and len(idle(pool)) == writers:
            ready.append(time.perf_counter())
        return idle(pool) if ready else []

    feed = rf.from_arrays({"x": rf.Ragged(ids, offsets), "y": labels})
    with mock.patch.object(ActorPool, "idle", once_all_are_up):
        began = time.perf_counter()
        written = feed.write_recordio(folder, num_workers=writers)
    assert written.num_rows == len(labels)
    return began, ready[0] if writers else began


def parquet(folder: Path, ids, offsets, labels) -> tuple[float, float]:
    table = pa.table({"x": pa.LargeListArray.from_arrays(offsets, ids), "y": labels})
    began = time.perf_counter()
    pq.write_table(table, folder / "a.parquet", compression="snappy")
    return began, began


def array_record(folder: Path, ids, offsets, labels) -> tuple[float, float]:
    """A record for each row's ids. It is spared the labels."""
    from array_record.python.array_record_module import ArrayRecordWriter

    began = time.perf_counter()
    writer = ArrayRecordWriter(str(folder / "a"), "group_size:1000,snappy")
    for start, stop in pairwise(offsets.tolist()):
        writer.write(ids[start:stop].tobytes())
    writer.close()
    return began, began


CONTENDERS = {
    OURS: partial(shards, 2),
    ALONE: partial(shards, 1),
    "raydata_feed, no writer": partial(shards, 0),
    PARQUET: parquet,
    ARRAY_RECORD: array_record,
}


def measure(name: str, copies: str) -> dict:
    data = workloads.tokens(int(copies) * workloads.ROWS["tokens"])
    with tempfile.TemporaryDirectory() as folder:
        os.sync()
        began, ready = CONTENDERS[name](Path(folder), *data)
        ended, megabytes = time.perf_counter(), data[0].nbytes / 1e6
    return {"rate": megabytes / (ended - ready), "whole": megabytes / (ended - began)}


def convert(source: str, copies: str, order: str) -> dict:
    from raydata_feed.runtime.session import connect

    connect()
    feed = rf.read_parquet([source] * int(copies))
    feed = feed.shuffle(window_bytes=64 * 2**20, full=True) if order == "full" else feed
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        assert feed.write_recordio(folder, num_workers=2).num_rows == feed.num_rows
        return {"seconds": time.perf_counter() - began}


def speed(names: list[str], copies: int, rounds: int) -> None:
    runs = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            runs[name].append(in_fresh_process(__file__, "measure", name, copies))
    print(f"\n| tokens, {copies} times 165 MB | MB/s | lowest, highest | MB/s with start-up |")
    print("|---|--:|--:|--:|")
    rates, whole = {}, {}
    for name, results in runs.items():
        each = [result["rate"] for result in results]
        rates[name] = statistics.median(each)
        whole[name] = statistics.median(result["whole"] for result in results)
        spread = f"{min(each):,.0f}, {max(each):,.0f}"
        print(f"| {name} | {rates[name]:,.0f} | {spread} | {whole[name]:,.0f} |")
    print()
    for peer, target in TARGETS.items():
        if {OURS, peer} <= rates.keys():
            ratio = rates[OURS] / rates[peer]
            after = judged(f"{ratio:.2f}", ratio >= target)
            with_start = judged(
                f"{whole[OURS] / whole[peer]:.2f}", whole[OURS] >= target * whole[peer]
            )
            print(
                f"- Beside {peer} (aim {target}): {after}; with start-up {with_start}", flush=True
            )


def growth() -> None:
    print("\n| tokens, Parquet to shards | order | seconds | peak MB |\n|---|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_files("tokens", Path(folder))
        for order in ("stored", "full"):
            for copies in (4, 40):
                arguments = __file__, "convert", Path(folder) / "tokens", copies, order
                seconds = in_fresh_process(*arguments)["seconds"]
                peak = in_fresh_process(*arguments, watch_memory=True)["peak_bytes"] / 1e6
                print(f"| {copies} times | {order} | {seconds:.1f} | {peak:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--copies", type=int, nargs="*", default=[1, 10])
    parser.add_argument("--only", default="", help="contenders whose name holds this text")
    args = parser.parse_args()
    for copies in args.copies:
        speed([name for name in CONTENDERS if args.only in name], copies, args.rounds)
    if not args.only:
        growth()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps({"measure": measure, "convert": convert}[sys.argv[2]](*sys.argv[3:])))
    else:
        main()
