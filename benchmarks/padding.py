"""What buckets and packing save in padding, and what they cost in speed, on the tokens workload.

Each way has about 6,400 real tokens in a batch, as plain batches of 64 rows do. They take turns,
each in a fresh process with two readers, and whole shuffled epochs are timed for three seconds.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import workloads
from contenders import SMALL_WINDOW
from measuring import IS_SMALL, in_fresh_process, parser_of, print_table

import raydata_feed as rf

READERS, SECONDS = (0, 0.01) if IS_SMALL else (2, 3)
WAYS = {
    "64 rows": lambda feed: feed.batch(64),
    "Budget": lambda feed: feed.batch(budget=6400, weight="x"),
    "Budget, buckets": lambda feed: feed.batch(budget=6400, weight="x", bucket=True),
    "64 rows, buckets": lambda feed: feed.batch(64, weight="x", bucket=True),
    "Packed to 512": lambda feed: feed.pack("x", 512).batch(13),
    "Packed to 2,048": lambda feed: feed.pack("x", 2048).batch(3),
}


def measure(source: str, way: str, folder: str) -> dict:
    sequences, labels = workloads.columns("tokens")
    feed, real = rf.from_arrays({"x": sequences, "y": labels}).shuffle(), len(sequences.values)
    if source == "shards":
        feed = rf.read_recordio(Path(folder) / "shards").shuffle(window_bytes=SMALL_WINDOW)
    with WAYS[way](feed).loader(READERS, framework="torch") as loader:

        def padded():
            return (b["x"] if "Packed" in way else b["x"].pad()[0] for b in loader)

        # No real token is 0.
        assert sum(int(x.count_nonzero()) for x in padded()) == real
        began, epochs, cells = time.perf_counter(), 0, 0
        while time.perf_counter() - began < SECONDS:
            for x in padded():
                cells += x.numel()
                x.view(-1)[0].item()
            epochs += 1
        seconds = time.perf_counter() - began
    return {"rate": epochs * real / seconds, "waste": 1 - epochs * real / cells}


def main() -> None:
    rounds, rows = parser_of(__doc__).parse_args().rounds, []
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_shards("tokens", Path(folder))
        for source in ("memory", "shards"):
            runs = [
                [in_fresh_process(__file__, source, way, folder) for way in WAYS]
                for _ in range(rounds)
            ]
            rates = [statistics.median(r["rate"] for r in own) for own in zip(*runs, strict=True)]
            rows.append([f"Rate from {source}", *(f"{rate / rates[0]:.2f}" for rate in rates)])
    padding = ["Padding", *(f"{run['waste']:.1%}" for run in runs[0])]
    print_table(["Batches by", *WAYS], [padding, *rows])


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[2:]))) if sys.argv[1:2] == ["--child"] else main()
