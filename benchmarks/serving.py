"""How a service scales with its readers and ranks, and what its scheduler costs for each block.

    python benchmarks/serving.py [--rounds 3]

Each rank is a process of its own, except where the scheduler is measured. Timing starts once all
readers and ranks are at work.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from itertools import islice

import numpy as np
import psutil
from measuring import in_fresh_process, judged

import raydata_feed as rf

PAUSE, BATCH, SECONDS = 0.005, 64, 20


def nap(sample: dict) -> dict:
    time.sleep(PAUSE)
    return {**sample, "reader": os.getpid()}


class Rank:
    def __init__(self, rank: int) -> None:
        self.rows, self.readers = 0, set()
        threading.Thread(target=self._read, args=(rank,), daemon=True).start()

    def _read(self, rank: int) -> None:
        for batch in rf.connect("feed", rank).cycle():
            self.rows += batch.num_rows
            self.readers.update(batch["reader"].tolist())

    def seen(self) -> tuple[int, set[int]]:
        return self.rows, set(self.readers)


def rate(readers: int, ranks: int) -> dict:
    import ray

    feed = rf.from_arrays({"x": np.ones((100_000, 64), "float32")}).shuffle().map(nap)
    with feed.batch(BATCH).serve("feed", ranks, readers):
        actors = [ray.remote(num_cpus=0)(Rank).remote(rank) for rank in range(ranks)]

        def seen() -> tuple:
            return tuple(zip(*ray.get([actor.seen.remote() for actor in actors]), strict=True))

        while not all((now := seen())[0]) or len(set().union(*now[1])) < readers:
            time.sleep(0.2)
        time.sleep(3)
        before, began = sum(seen()[0]), time.perf_counter()
        time.sleep(SECONDS)
        return {"figure": (sum(seen()[0]) - before) / (time.perf_counter() - began)}


def cost(ranks: int, shards: str) -> dict:
    """With a budget of one byte, each block is one batch."""
    rows = rf.from_arrays({"x": np.ones((200_000, 64), "float32")})
    if shards:
        rows.write_recordio(shards, num_workers=0, overwrite=True)
        rows = rf.read_recordio(shards)
    with rows.shuffle().batch(2 * ranks).serve("feed", ranks, 2, prefetch_bytes=1):
        steps = zip(*(rf.connect("feed", rank) for rank in range(ranks)), strict=True)
        list(islice(steps, 200 // ranks + 1))
        family = psutil.Process().children(recursive=True)
        (service,) = (p for p in family if "ray::Service" in " ".join(p.cmdline()))
        before = sum(service.cpu_times()[:2])
        blocks = len(list(islice(steps, 2048 // ranks))) * ranks
        return {"figure": 1000 * (sum(service.cpu_times()[:2]) - before) / blocks}


def figures(rounds: int, cases: list[tuple]) -> list[tuple[float, str]]:
    runs = [[in_fresh_process(__file__, *case)["figure"] for case in cases] for _ in range(rounds)]
    by_case = zip(*runs, strict=True)
    return [(statistics.median(own), f"{min(own):.4g}, {max(own):.4g}") for own in by_case]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| Readers | Ranks | rows/s | lowest, highest | Of the line above | Aim |")
    print("|--:|--:|--:|--:|--:|--:|")
    cases, above = [(1, 1), (8, 1), (8, 8)], None
    measured = figures(args.rounds, [("rate", *case) for case in cases])
    for (readers, ranks), (rows, spread), aim in zip(cases, measured, (0, 7, 0.9), strict=True):
        ratio, above = rows / (above or rows), rows
        verdict = f"{judged(f'{ratio:.2f}', ratio >= aim)} | {aim}" if aim else "|"
        print(f"| {readers} | {ranks} | {rows:,.0f} | {spread} | {verdict} |", flush=True)

    print("\n| Rows from | Ranks | the service's CPU, ms a block | lowest, highest |")
    print("|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        cases = [(1, ""), (64, ""), (64, folder)]
        measured = figures(args.rounds, [("cost", *case) for case in cases])
    for (ranks, shards), (milliseconds, spread) in zip(cases, measured, strict=True):
        print(f"| {'shards' if shards else 'memory'} | {ranks} | {milliseconds:.2f} | {spread} |")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--child", "rate", readers, ranks]:
            print(json.dumps(rate(int(readers), int(ranks))))
        case ["--child", "cost", ranks, shards]:
            print(json.dumps(cost(int(ranks), shards)))
        case _:
            main()
