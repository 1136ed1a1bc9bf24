"""How long a trainer with a step of 5 ms waits for its batches.

    python benchmarks/waiting.py [--workloads dense ...] [--only TEXT]

The step sleeps, as a host does while its GPU works. All other time counts as waiting, `pad()` too.
The clock starts with the first batch, and stops after ten seconds, but not before the second epoch
is under way.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import workloads
from contenders import CONTENDERS, MEMORY, SHARDS, STORED
from measuring import in_fresh_process, judged

STEP, LEAST_SECONDS, STEPS_PAST_BOUNDARY, MOST_SHARE = 0.005, 10, 200, 0.02
PEERS = ("DataLoader, 2 workers, NumPy collate", "PyG, 2 workers")


def measure(workload: str, contender: str, folder: str) -> dict:
    epoch = CONTENDERS[contender][0](workload, Path(folder))()
    least_steps = workloads.ROWS[workload] // workloads.BATCH[workload] + STEPS_PAST_BOUNDARY
    waits, asked, trained = [], 0.0, 0.0
    while True:
        for _ in epoch():
            given = time.perf_counter()
            if asked:
                waits.append(given - asked)
            time.sleep(STEP)
            asked = time.perf_counter()
            trained += asked - given
            if trained > LEAST_SECONDS and len(waits) > least_steps:
                waited, waits = sum(waits), sorted(waits)
                share = waited / (waited + trained)
                return {"share": share, "median": waits[len(waits) // 2], "longest": waits[-1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=STORED, default=STORED)
    parser.add_argument("--only", default="", help="contenders whose name holds this text")
    args = parser.parse_args()
    print("| Workload | Loader | Waits | Median wait, µs | Longest, ms |\n|---|---|--:|--:|--:|")
    for workload in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            workloads.write_files(workload, Path(folder))
            for name in (MEMORY, SHARDS, *PEERS):
                if workload in CONTENDERS[name][1] and args.only in name:
                    run = in_fresh_process(__file__, workload, name, folder)
                    share = judged(
                        f"{run['share']:.1%}", name in PEERS or run["share"] < MOST_SHARE
                    )
                    times = f"{run['median'] * 1e6:,.0f} | {run['longest'] * 1e3:,.0f}"
                    print(f"| {workload} | {name} | {share} | {times} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main()
