"""Rows per second beside the peers, and the ratios that the project aims for.

    python benchmarks/throughput.py [--workloads dense graphs ...] [--rounds 3] [--only TEXT]

Contenders take turns, each in a fresh process. After a first batch, whole shuffled epochs are
timed for at least three seconds. The table has the median of the rounds.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import workloads
from contenders import CONTENDERS, EVERY
from measuring import in_fresh_process

PEERS = ("DataLoader", "Grain", "Ray Data")
TARGETS = [
    ("dense", "raydata_feed, memory", PEERS, 15),
    ("dense", "raydata_feed, shards", PEERS, 8),
    ("dense", "raydata_feed, shards in one window", PEERS, 8),
    ("dense", "raydata_feed, Parquet", PEERS, 5),
    ("tokens", "raydata_feed, memory", PEERS, 1.3),
    ("tokens", "raydata_feed, Parquet", ("Ray Data",), 7),
    ("graphs", "raydata_feed, memory", ("PyG",), 8),
    ("graphs", "raydata_feed, shards in 3 windows", ("PyG",), 5),
    ("graphs", "raydata_feed, shards in one window", ("PyG",), 5),
    ("images", "raydata_feed, memory", ("DataLoader, 2 workers",), 1.0),
]


def measure(workload: str, contender: str, folder: str) -> dict:
    start_up = CONTENDERS[contender][0](workload, Path(folder))
    began = time.perf_counter()
    epoch = start_up()
    next(iter(epoch()))
    first_batch = time.perf_counter() - began
    began, epochs = time.perf_counter(), 0
    while time.perf_counter() - began < 3:
        rows = 0
        for x, y in epoch():
            rows += y.shape[0]
            x.view(-1)[0].item()
        assert rows == workloads.ROWS[workload], rows
        epochs += 1
    return {"rate": epochs * rows / (time.perf_counter() - began), "first_batch": first_batch}


def report(workload: str, runs: dict[str, list[dict]], memory: dict[str, int]) -> None:
    print(f"\n| {workload} | rows/s | lowest, highest | first batch, s | peak MB |")
    print("|---|--:|--:|--:|--:|")
    rates = {}
    for name, results in runs.items():
        each = [result["rate"] for result in results]
        rates[name] = statistics.median(each)
        first = statistics.median(result["first_batch"] for result in results)
        peak = f"{memory[name] / 1e6:,.0f}" if name in memory else ""
        spread = f"{min(each):,.0f}, {max(each):,.0f}"
        print(f"| {name} | {rates[name]:,.0f} | {spread} | {first:.1f} | {peak} |")
    print()
    for target_workload, ours, peers, target in TARGETS:
        theirs = {name: rate for name, rate in rates.items() if name.startswith(peers)}
        if target_workload == workload and ours in rates and theirs:
            best = max(theirs, key=theirs.get)
            ratio = rates[ours] / theirs[best]
            verdict = "met" if ratio >= target else "MISSED"
            print(f"{ours}: {ratio:.2f} times {best} (target {target}: {verdict})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=EVERY, default=EVERY)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="contenders whose name holds this text")
    parser.add_argument("--memory", action="store_true", help="add a round that watches memory")
    args = parser.parse_args()
    for workload in args.workloads:
        names = [n for n, (_, runs) in CONTENDERS.items() if workload in runs and args.only in n]
        runs, memory = {name: [] for name in names}, {}
        with tempfile.TemporaryDirectory() as folder:
            workloads.write_files(workload, Path(folder))
            for _ in range(args.rounds):
                for name in names:
                    runs[name].append(in_fresh_process(__file__, workload, name, folder))
            for name in names if args.memory else ():
                watched = in_fresh_process(__file__, workload, name, folder, watch_memory=True)
                memory[name] = watched["peak_bytes"]
        report(workload, runs, memory)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main()
