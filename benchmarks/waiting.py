"""The share of its time that a trainer with a step of 5 ms loses to its loader.

The step sleeps, as a host does while its GPU works. The loop is compared with one that has no
loader, so a step that ends late, because a core or the interpreter is busy, counts as waiting too.
Each figure is one fresh process, whose first 100 steps are left out.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import chain, count, islice
from pathlib import Path

import torch
import workloads
from contenders import CONTENDERS, FEED, SHARDS, TUNED_0, TUNED_2
from measuring import IS_SMALL, in_fresh_process, parser_of, print_table

STEP = 0.005
FIRST_STEPS, STEPS = (2, 10) if IS_SMALL else (100, 800)
LOADERS = FEED, SHARDS, TUNED_0, TUNED_2


def seconds_a_step(batches: Iterator, steps: int) -> float:
    began = time.perf_counter()
    for _ in islice(batches, steps):
        time.sleep(STEP)
    return (time.perf_counter() - began) / steps


def measure(workload: str, loader: str, folder: str) -> dict:
    torch.set_num_threads(1)
    alone = seconds_a_step(count(), FIRST_STEPS)
    epoch = CONTENDERS[loader](workload, Path(folder))
    batches = chain.from_iterable(epoch() for _ in count())
    seconds_a_step(batches, FIRST_STEPS)
    return {"share": 1 - alone / seconds_a_step(batches, STEPS)}


def row(workload: str, rounds: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_shards(workload, Path(folder))
        runs = [
            [in_fresh_process(__file__, workload, name, folder)["share"] for name in LOADERS]
            for _ in range(rounds)
        ]
    return [workload, *(f"{statistics.median(own):.1%}" for own in zip(*runs, strict=True))]


def main() -> None:
    parser, names = parser_of(__doc__, rounds=1), ["dense", "tokens", "graphs"]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    print_table(["Time lost", *LOADERS], (row(name, args.rounds) for name in args.workloads))


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[2:]))) if sys.argv[1:2] == ["--child"] else main()
