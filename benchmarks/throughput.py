"""Rows per second beside the peers, and the ratios that the project aims for.

    python benchmarks/throughput.py [--workloads dense ...] [--rounds 3] [--only TEXT] [--chart SVG]

Contenders take turns, each in a fresh process, and read shuffled epochs without a pause. After a
warm-up, the rows of a whole number of epochs are timed, for at least three seconds. So whatever a
loader has made ahead when the clock starts, it has also made ahead when the clock stops.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import workloads
from contenders import CONTENDERS, EVERY, LIMIT, MEMORY, PARQUET, SHARDS, TUNED, Epoch
from measuring import PeakMemory, in_fresh_process, judged

PEERS = ("DataLoader", "Grain", "Ray Data", "PyG")
TARGETS = {
    "dense": {MEMORY: 25, SHARDS: 12, PARQUET: 8},
    "tokens": {MEMORY: 2, SHARDS: 2},
    "graphs": {MEMORY: 12, SHARDS: 12},
    "images": {MEMORY: 1.15},
    "map": {MEMORY: 1},
    "items": {MEMORY: 1},
}
WARM_UP, TIMED, WATCHED = 1.5, 3, 1
Runs = dict[str, dict[str, list[dict]]]
"""By workload and contender."""


def touched(epoch: Epoch, expected: int) -> Iterator[int]:
    """The rows of each batch, without end."""
    while True:
        rows = 0
        for x, y in epoch():
            x.view(-1)[0].item()
            rows += (size := y.shape[0])
            yield size
        assert rows == expected, rows


def read_for(seconds: float, sizes: Iterator[int], multiple: int = 1) -> float:
    """Rows per second. It stops only at a `multiple` of rows."""
    began, rows, stop = time.perf_counter(), 0, multiple
    for size in sizes:
        if (rows := rows + size) >= stop:
            if time.perf_counter() - began >= seconds:
                break
            stop += multiple
    return rows / (time.perf_counter() - began)


def measure(workload: str, contender: str, folder: str) -> dict:
    start_up, rows = CONTENDERS[contender][0](workload, Path(folder)), workloads.ROWS[workload]
    began = time.perf_counter()
    next(sizes := touched(start_up(), rows))
    first_batch = time.perf_counter() - began
    read_for(WARM_UP, sizes)
    rate = read_for(TIMED, sizes, rows)
    with PeakMemory(os.getpid()) as memory:
        read_for(WATCHED, sizes)
    return {"rate": rate, "first_batch": first_batch, "memory": memory.peak}


def medians(runs: dict[str, list[dict]], figure: str = "rate") -> dict[str, float]:
    return {name: statistics.median(run[figure] for run in each) for name, each in runs.items()}


def print_targets(runs: Runs) -> None:
    print("| Workload | rows/s | Best peer | Ratio | Aim | To the best stock peer | To NumPy |")
    print("|---|--:|---|--:|--:|--:|--:|")
    for workload, results in runs.items():
        rates = medians(results)
        peers = sorted((name for name in rates if name.startswith(PEERS)), key=rates.get)
        stock = [name for name in peers if name != TUNED or workload == "tokens"]
        for ours, target in TARGETS[workload].items():
            if ours in rates and stock:
                rate, ratio = rates[ours], rates[ours] / rates[peers[-1]]
                place = ours.partition(",")[2] * (len(TARGETS[workload]) > 1)
                cells = [workload + "," * bool(place) + place, f"{rate:,.0f}", peers[-1]]
                cells += [judged(f"{ratio:.2f}", ratio >= target), target]
                cells += [f"{rate / rates[stock[-1]]:.2f}"]
                cells += [f"{rate / rates[LIMIT]:.2f}" if LIMIT in rates else ""]
                print("|", " | ".join(map(str, cells)), "|")


def print_details(workload: str, runs: dict[str, list[dict]]) -> None:
    print(f"\n| {workload} | rows/s | lowest, highest | first batch, s | peak MB |")
    print("|---|--:|--:|--:|--:|")
    rates, firsts, peaks = (medians(runs, figure) for figure in ("rate", "first_batch", "memory"))
    for name, results in runs.items():
        each = [result["rate"] for result in results]
        print(
            f"| {name} | {rates[name]:,.0f} | {min(each):,.0f}, {max(each):,.0f} | "
            f"{firsts[name]:.1f} | {peaks[name] / 1e6:,.0f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=EVERY, default=EVERY)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="contenders whose name holds this text")
    parser.add_argument("--chart", type=Path, help="the SVG file to draw the rates in")
    args = parser.parse_args()
    runs: Runs = {}
    for workload in args.workloads:
        names = [n for n, (_, has) in CONTENDERS.items() if workload in has and args.only in n]
        runs[workload] = {name: [] for name in names}
        with tempfile.TemporaryDirectory() as folder:
            workloads.write_files(workload, Path(folder))
            for name in names * args.rounds:
                runs[workload][name].append(in_fresh_process(__file__, workload, name, folder))
                print(workload, name, runs[workload][name][-1], file=sys.stderr)
    print_targets(runs)
    if args.chart:
        from chart import draw

        draw({workload: medians(results) for workload, results in runs.items()}, args.chart)
        print(f"\n![Rows per second of each loader, as in the tables below]({args.chart.name})")
    for workload, results in runs.items():
        print_details(workload, results)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main()
