"""Start-up, and growth with the data.

python benchmarks/scaling.py
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import workloads
from measuring import in_fresh_process

import raydata_feed as rf

WINDOW = 64 * 2**20
ROUNDS = 3


def import_seconds() -> float:
    code = (
        "import time; t = time.perf_counter(); import raydata_feed; print(time.perf_counter() - t)"
    )
    return statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)
    )


def one_epoch(folder: str, copies: str, readers: str) -> dict:
    from raydata_feed.runtime.session import connect

    connect()
    began, first, rows = time.perf_counter(), 0.0, 0
    feed = rf.read_parquet([folder] * int(copies)).shuffle(window_bytes=WINDOW).batch(256)
    with feed.loader(int(readers)) as loader:
        for batch in loader:
            first = first or time.perf_counter() - began
            rows += batch.num_rows
    assert rows == int(copies) * workloads.ROWS["dense"]
    return {"first_batch": first, "epoch": time.perf_counter() - began - first}


def growth(folder: Path) -> None:
    print("\n| dense from Parquet | readers | first batch, s | rest of the epoch, s | peak MB |")
    print("|---|--:|--:|--:|--:|")
    workloads.write_files("dense", folder)
    for copies, readers in ((2, 2), (20, 2), (2, 8)):
        arguments = (__file__, folder / "dense", copies, readers)
        runs = [in_fresh_process(*arguments) for _ in range(ROUNDS)]
        first, epoch = (statistics.median(r[key] for r in runs) for key in ("first_batch", "epoch"))
        peak = in_fresh_process(*arguments, watch_memory=True)["peak_bytes"] / 1e6
        print(f"| {copies},000,000 rows | {readers} | {first:.1f} | {epoch:.2f} | {peak:,.0f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(one_epoch(*sys.argv[2:])))
    else:
        warnings.simplefilter("ignore", rf.FeedWarning)
        print(f"`import raydata_feed` takes {import_seconds():.2f} s.")
        with tempfile.TemporaryDirectory() as name:
            growth(Path(name))
