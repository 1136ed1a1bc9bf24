"""How long a trainer with a step of 5 ms waits for its batches.

    python benchmarks/waiting.py [--workloads dense ...] [--rounds 3] [--only TEXT]

The step sleeps, as a host does while its GPU works. All other time counts as waiting, `pad()` too.
The first 100 steps, during which readers start and blocks grow, are counted apart. The clock then
runs for ten seconds, and at least until the second epoch is under way. A sleep may also end late,
when a core or the interpreter is busy, so its length is compared with that in an empty loop.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
import timeit
from pathlib import Path

import workloads
from contenders import CONTENDERS, MEMORY, SHARDS, STORED
from measuring import in_fresh_process, judged

STEP, LEAST_SECONDS, FIRST_STEPS, MOST_SHARE = 0.005, 10, 100, 0.02
PEERS = ("DataLoader, 2 workers, NumPy collate", "PyG, 2 workers")


def measure(workload: str, contender: str, folder: str) -> dict:
    bare_step = timeit.timeit(lambda: time.sleep(STEP), number=100) / 100
    epoch = CONTENDERS[contender][0](workload, Path(folder))()
    least = max(workloads.ROWS[workload] // workloads.BATCH[workload], LEAST_SECONDS / STEP)
    waits, steps, asked = [], [], 0.0
    while True:
        for _ in epoch():
            given = time.perf_counter()
            waits.append(given - (asked or given))
            time.sleep(STEP)
            asked = time.perf_counter()
            steps.append(asked - given)
            if len(steps) > least + FIRST_STEPS:
                waited, trained = waits[FIRST_STEPS:], steps[FIRST_STEPS:]
                return {
                    "share": sum(waited) / sum(waited + trained),
                    "longest": max(waited),
                    "first": sum(waits[:FIRST_STEPS]),
                    "late": statistics.mean(trained) / bare_step - 1,
                }


def report(workload: str, name: str, runs: list[dict]) -> None:
    figures = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    share, shares = figures["share"], [run["share"] for run in runs]
    cells = [workload, name, judged(f"{share:.1%}", name in PEERS or share < MOST_SHARE)]
    cells += [f"{min(shares):.1%}, {max(shares):.1%}"]
    cells += [f"{figures[key] * 1e3:,.0f}" for key in ("longest", "first")]
    print("|", " | ".join(cells), f"| {figures['late']:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=STORED, default=STORED)
    parser.add_argument("--rounds", type=int, default=3, help="but one for each peer")
    parser.add_argument("--only", default="", help="contenders whose name holds this text")
    args = parser.parse_args()
    print("| Workload | Loader | Waits | lowest, highest | Longest, ms |", end="")
    print(" In the first 100 steps, ms | Steps longer by |\n|---|---|" + "--:|" * 5)
    for workload in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            workloads.write_files(workload, Path(folder))
            for name in (MEMORY, SHARDS, *PEERS):
                if workload in CONTENDERS[name][1] and args.only in name:
                    rounds = range(1 if name in PEERS else args.rounds)
                    runs = [in_fresh_process(__file__, workload, name, folder) for _ in rounds]
                    report(workload, name, runs)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main()
