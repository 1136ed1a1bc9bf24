"""Shards of 10 GB beside the dense workload's: the rate and the memory. It needs 11 GB of disk.

Both have the same window and two readers, and are timed for as many rows after the first batch.
Memory is watched in a further run, since watching takes time.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import workloads
from contenders import SMALL_WINDOW
from measuring import IS_SMALL, in_fresh_process, parser_of, print_table

import raydata_feed as rf

BATCH = workloads.BATCH["dense"]
COPIES, READERS = (2, 0) if IS_SMALL else (38, 2)


def read(folder: str) -> dict:
    feed, rows = rf.read_recordio(folder).shuffle(window_bytes=SMALL_WINDOW).batch(BATCH), 0
    with feed.loader(READERS, framework="torch") as loader:
        next(batches := loader.cycle())
        began = time.perf_counter()
        for batch in islice(batches, COPIES * workloads.ROWS["dense"] // BATCH):
            batch["x"].view(-1)[0].item()
            rows += batch["y"].shape[0]
        return {"rate": rows / (time.perf_counter() - began)}


def put(folder: Path, place: str) -> None:
    """A kernel may drop pages that were read only once, so the cache is filled in several turns."""
    os.sync()
    for path in [*folder.iterdir()] * 3:
        with path.open("rb") as file:
            if place == "disk":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                file.read()


def main() -> None:
    rounds, rows = parser_of(__doc__).parse_args().rounds, []
    with tempfile.TemporaryDirectory() as name:
        workloads.write_files("dense", Path(name))
        small, large = Path(name, "shards"), Path(name, "large")
        rf.read_parquet([Path(name, "parquet")] * COPIES).write_recordio(large, num_workers=0)
        cases = {(small, "the page cache"): [], (large, "the page cache"): [], (large, "disk"): []}
        for (folder, place), rates in [*cases.items()] * rounds:
            put(folder, place)
            rates.append(in_fresh_process(__file__, folder)["rate"])
        first = statistics.median(next(iter(cases.values())))
        for (folder, place), rates in cases.items():
            put(folder, place)
            peak = in_fresh_process(__file__, folder, watch_memory=True)["peak_bytes"]
            size = sum(path.stat().st_size for path in folder.iterdir())
            title, rate = f"{size / 1e9:.1f} GB from {place}", statistics.median(rates) / first
            rows.append([title, f"{rate:.2f}", f"{peak / 1e6:,.0f}"])
    print_table(["Shards", "Relative rate", "Peak MB of all processes"], rows)


if __name__ == "__main__":
    print(json.dumps(read(*sys.argv[2:]))) if sys.argv[1:2] == ["--child"] else main()
