"""Rows per second beside the peers, with the time to the first batch and the memory.

Each loader has a process of its own, and reads shuffled epochs without a pause. After a warm-up the
processes take turns, in each of which the rows of a whole number of epochs are timed. With --keep,
a later run can measure some workloads again, and still print all of them.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
import workloads
from contenders import (
    CONTENDERS,
    DROP_IN_0,
    DROP_IN_2,
    FEED,
    GRAIN,
    LITDATA,
    OURS,
    PARQUET,
    PYG,
    RAY_DATA,
    SHARDS,
    TO_PYG,
    TORCH_0,
    TORCH_2,
    TUNED,
    TUNED_0,
    TUNED_2,
    WITH_MAP,
    Epoch,
)
from measuring import IS_SMALL, README, family, parser_of, print_table, rounded, with_spread
from turns import TurnTaker

LOADERS = {
    "dense": ([TUNED_0, FEED, SHARDS, PARQUET], [WITH_MAP, TUNED_2, TORCH_0, GRAIN, RAY_DATA]),
    "dense 8192": ([TUNED_0, FEED], [TUNED_2]),
    "tokens": (
        [TUNED_0, FEED, DROP_IN_2],
        [SHARDS, TUNED_2, TORCH_0, TORCH_2, DROP_IN_0, GRAIN, RAY_DATA],
    ),
    "hub": ([TUNED_0, FEED], [TUNED_2, TORCH_0]),
    "windows": ([TUNED_0, LITDATA, FEED], [TUNED_2]),
    "graphs": ([TUNED_0, FEED], [TO_PYG, TUNED_2, PYG]),
    "pixels": ([TUNED_0, FEED], [TUNED_2]),
    "made pixels": ([TUNED_0, TORCH_2, FEED], [TUNED_2]),
    "images": ([TUNED_2, TORCH_2, FEED, SHARDS, DROP_IN_2], [GRAIN, RAY_DATA]),
}
"""By workload, the loaders that run in every round, and the slow ones, which run once."""
HEADLINES = [
    ("Dense rows in memory, batches of 256", "dense", FEED, TORCH_0),
    ("The same, batches of 8,192", "dense 8192", FEED, None),
    ("Dense rows from shards", "dense", SHARDS, RAY_DATA),
    ("Dense rows from Parquet", "dense", PARQUET, RAY_DATA),
    ("Dense rows with a cheap `map` of each", "dense", WITH_MAP, TORCH_0),
    ("Tokens, padded by `pad=`", "tokens", FEED, TORCH_0),
    ("The same from a Hugging Face `Dataset`", "hub", FEED, TORCH_0),
    ("Windows of 2,048 tokens from a file", "windows", FEED, LITDATA),
    ("Graphs", "graphs", FEED, PYG),
    ("Pixels in memory", "pixels", FEED, None),
    ("Pixels made by a `map`", "made pixels", FEED, TORCH_2),
    ("JPEGs, cropped and flipped", "images", FEED, TORCH_2),
    ("The same from shards of pixels", "images", SHARDS, TORCH_2),
    ("`rf.DataLoader`, JPEGs with Pillow, 2 workers", "images", DROP_IN_2, TORCH_2),
    ("`rf.DataLoader`, tokens, 2 workers", "tokens", DROP_IN_2, TORCH_2),
    ("`rf.DataLoader`, tokens, 0 workers", "tokens", DROP_IN_0, TORCH_0),
]
"""The README's rows: a title, the workload, our loader, and a peer beside the tuned DataLoader."""
WARM_UP, TURN, LONGEST_TURN, SLOW_TURN = (0.01, 0.01, 1, 1) if IS_SMALL else (1, 1.5, 8, 3)
Runs = dict[str, list[dict]]
"""It holds the turns of each loader of a workload."""


def touched(epoch: Epoch, expected: int) -> Iterator[int]:
    """Yield the number of rows in each batch, without end."""
    while True:
        rows = 0
        for batch in epoch():
            batch[0].view(-1)[0].item()
            rows += (size := batch[1].shape[0])
            yield size
        assert rows == expected, rows


def read_for(least: float, most: float, sizes: Iterator[int], epoch_rows: int) -> float:
    """Return the rows per second of whole epochs, or of `most` seconds if that comes first."""
    began, rows = time.perf_counter(), 0
    for size in sizes:
        rows, seconds = rows + size, time.perf_counter() - began
        if seconds >= most or (seconds >= least and rows % epoch_rows == 0):
            break
    return rows / seconds


def own_memory(pid: int) -> int:
    """Return the process's share of anonymous and shared memory, which leaves out cached files."""
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        kinds = "Pss_Anon", "Pss_Shmem"
        return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(kinds))
    return 0


def take_turns(workload: str, loader: str, folder: str) -> None:
    torch.set_num_threads(1)  # More threads only slow the peers' small copies down.
    rows = workloads.ROWS[workload]
    sizes = touched(CONTENDERS[loader](workload, Path(folder)), rows)
    began = time.perf_counter()
    next(sizes)
    first_batch, is_slow = time.perf_counter() - began, loader in LOADERS[workload][1]
    read_for(WARM_UP, WARM_UP if is_slow else LONGEST_TURN / 2, sizes, rows)
    for _ in sys.stdin:
        memory = sum(own_memory(member.pid) for member in family(os.getpid()))
        read_for(TURN / 10, TURN / 10, sizes, rows)  # This uses up what was prefetched meanwhile.
        rate = read_for(TURN, SLOW_TURN if is_slow else LONGEST_TURN, sizes, rows)
        print(json.dumps({"rate": rate, "first_batch": first_batch, "memory": memory}), flush=True)


def measure(workload: str, folder: Path, rounds: int) -> Runs:
    """A loader that fails is reported, and has no turns in the result."""
    repeated, slow = LOADERS[workload]
    runs: Runs = {name: [] for name in CONTENDERS if name in repeated + slow}
    for names, turns in [(repeated, rounds), *(([name], 1) for name in slow)]:
        with ExitStack() as stack:
            takers = {}
            for number, name in enumerate(names * turns):
                if number < len(names):
                    takers[name] = TurnTaker(__file__, workload, name, folder)
                    stack.callback(takers[name].close)
                elif not runs[name]:
                    continue
                try:
                    runs[name].append(takers[name].turn())
                except (subprocess.CalledProcessError, BrokenPipeError):
                    runs[name].clear()
                print(f"{workload}, {name}:", runs[name][-1:] or "FAILED", file=sys.stderr)
    return runs


def rates_of(runs: Runs) -> dict[str, float]:
    """Return the median rates, with only the faster of the tuned DataLoader's worker counts."""
    rates = {
        name: statistics.median(turn["rate"] for turn in turns)
        for name, turns in runs.items()
        if turns
    }
    if {TUNED_0, TUNED_2} <= rates.keys():
        del rates[min(TUNED_0, TUNED_2, key=rates.get)]
    return rates


def ratio(rates: dict[str, float], name: str, peer: str) -> str:
    theirs = [rate for other, rate in rates.items() if other.startswith(peer)]
    return f"{rates[name] / theirs[0]:.2f}" if theirs else ""


def details(workload: str, runs: Runs) -> Iterator[list[str]]:
    for number, name in enumerate(rates := rates_of(runs)):
        turns = runs[name]
        yield [
            "" if number else workload,
            f"**{name}**" if name in OURS else name,
            with_spread([turn["rate"] for turn in turns]),
            ratio(rates, name, TUNED),
            f"{turns[0]['first_batch']:.1f}",
            f"{max(turn['memory'] for turn in turns) / 1e9:.1f}",
        ]


def headlines(rates: dict[str, dict[str, float]]) -> Iterator[list[str]]:
    for title, workload, name, peer in HEADLINES:
        if name in (own := rates.get(workload, {})):
            label = f"{peer}, Pillow" if workload == "images" else peer
            other = f"{ratio(own, name, peer)} ({label})" if peer in own else ""
            yield [title, rounded(own[name]), ratio(own, name, TUNED), other]


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--workloads", nargs="*", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--keep", type=Path, help="a JSON file for the figures of all workloads")
    parser.add_argument("--chart", type=Path, help="the SVG file to draw the rates in")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or children would stay suspended.
    runs = json.loads(args.keep.read_text()) if args.keep and args.keep.exists() else {}
    for workload in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            workloads.write_files(workload, Path(folder))
            runs[workload] = measure(workload, Path(folder), args.rounds)
        if args.keep:
            args.keep.parent.mkdir(exist_ok=True)
            args.keep.write_text(json.dumps(runs))
    rates = {workload: rates_of(runs[workload]) for workload in LOADERS if workload in runs}
    heads = ["Workload", "Loader", "Rows/s", "Of the tuned DataLoader", "First batch, s", "GB"]
    print_table(heads, (row for name in rates for row in details(name, runs[name])), labels=2)
    print(README)
    heads = ["Shuffled epochs", "Rows a second", "Times the tuned DataLoader", "Times another peer"]
    print_table(heads, headlines(rates))
    if args.chart:
        from chart import draw

        draw(rates, args.chart)
    failed = [f"{w}, {name}" for w, own in runs.items() for name, turns in own.items() if not turns]
    if failed:
        sys.exit(f"These failed, and are left out: {'; '.join(failed)}")


if __name__ == "__main__":
    take_turns(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
