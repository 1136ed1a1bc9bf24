"""Shards of 10 GB beside the dense workload's: the rate, the memory, and whether Ray spills.

    python benchmarks/large.py [--copies 38] [--rounds 3]

Both have the same window, and are timed for as many rows after the first batch. The object store
and the processes are watched in a further run, since watching takes time. It needs 11 GB of disk.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import psutil
import workloads
from contenders import READERS, SMALL_WINDOW, start_ray
from measuring import in_fresh_process, judged

import raydata_feed as rf

PREFETCH_BYTES, BATCH, LEAST_RATIO = 256 * 2**20, workloads.BATCH["dense"], 0.8


def store():
    import ray
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    state = get_state_from_address(ray.get_runtime_context().gcs_address)
    return lambda: get_memory_info_reply(state).store_stats


def machine() -> dict:
    return {"disk": psutil.disk_io_counters().read_bytes, "kernel": psutil.cpu_times().system}


def read(folder: str, steps: str, steps_per_look: str) -> dict:
    start_ray()
    look, every, held, rows = store(), int(steps_per_look), 0, 0
    feed = rf.read_recordio(folder).shuffle(window_bytes=SMALL_WINDOW).batch(BATCH)
    with feed.loader(READERS, framework="torch", prefetch_bytes=PREFETCH_BYTES) as loader:
        next(batches := loader.cycle())
        began, before = time.perf_counter(), machine()
        for step, batch in enumerate(islice(batches, int(steps))):
            batch["x"].view(-1)[0].item()
            rows += batch["y"].shape[0]
            if every and step % every == 0:
                held = max(held, look().object_store_bytes_used)
        rate = rows / (time.perf_counter() - began)
        spent = {name: total - before[name] for name, total in machine().items()}
    return {"rate": rate, "held": held, "spilled": look().spilled_bytes_total, **spent}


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
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--copies", type=int, default=38, help="of the dense workload")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    steps = args.copies * workloads.ROWS["dense"] // BATCH
    with tempfile.TemporaryDirectory() as name:
        workloads.write_files("dense", Path(name))
        small, large = Path(name, "dense shards"), Path(name, "large")
        rf.read_parquet([Path(name, "dense")] * args.copies).write_recordio(large, num_workers=0)
        cases = {(small, "page cache"): [], (large, "disk"): [], (large, "page cache"): []}
        for (folder, place), runs in [*cases.items()] * args.rounds:
            put(folder, place)
            runs.append(in_fresh_process(__file__, folder, steps, 0))
        print("| Shards | From | rows/s | lowest, highest | Of the small |", end="")
        print(" Disk reads, GB | Kernel's CPU, s |", end="")
        print(" Object store, MB | All processes, MB | Spilled, MB |\n|--:|---|" + "--:|" * 8)
        first, bound = None, PREFETCH_BYTES + 2 * SMALL_WINDOW
        for (folder, place), runs in cases.items():
            put(folder, place)
            seen = in_fresh_process(__file__, folder, steps, 200, watch_memory=True)
            rates, spilled = [r["rate"] for r in runs], max(r["spilled"] for r in [*runs, seen])
            first = first or statistics.median(rates)
            ratio = statistics.median(rates) / first
            cells = [f"{sum(path.stat().st_size for path in folder.iterdir()) / 1e9:.1f} GB", place]
            cells += [f"{statistics.median(rates):,.0f}", f"{min(rates):,.0f}, {max(rates):,.0f}"]
            cells += [judged(f"{ratio:.2f}", ratio >= LEAST_RATIO)]
            disk, kernel = (statistics.median(r[key] for r in runs) for key in ("disk", "kernel"))
            cells += [f"{disk / 1e9:.1f}", f"{kernel:.1f}"]
            cells += [judged(f"{seen['held'] / 1e6:,.0f}", seen["held"] <= bound)]
            cells += [
                f"{seen['peak_bytes'] / 1e6:,.0f}",
                judged(f"{spilled / 1e6:.0f}", not spilled),
            ]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(read(*sys.argv[2:])))
    else:
        main()
