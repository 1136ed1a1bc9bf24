"""What buckets and packing save in padding, and what they cost in speed, on the tokens workload.

    python benchmarks/padding.py [--rounds 3] [--only TEXT]

Each way has about 6,400 real tokens in a batch, as plain batches of 64 rows do. They take turns,
each in a fresh process with two readers, and whole shuffled epochs are timed for three seconds.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import workloads
from contenders import READERS, SMALL_WINDOW
from measuring import in_fresh_process, judged

import raydata_feed as rf

WAYS = {
    "plain, 64 rows": (lambda feed: feed.batch(64), None),
    "budget of 6,400": (lambda feed: feed.batch(budget=6400, weight="x"), None),
    "buckets, budget of 6,400": (lambda f: f.batch(budget=6400, weight="x", bucket=True), 0.05),
    "buckets, 64 rows": (lambda feed: feed.batch(64, weight="x", bucket=True), 0.05),
    "packed, 13 rows of 512": (lambda feed: feed.pack("x", 512).batch(13), 0.01),
    "packed, 3 rows of 2,048": (lambda feed: feed.pack("x", 2048).batch(3), 0.01),
}
"""With the most that each may waste."""
LEAST_SPEED = 0.7


def measure(source: str, way: str, folder: str) -> dict:
    ids, offsets, labels = workloads.tokens()
    feed = rf.from_arrays({"x": rf.Ragged(ids, offsets), "y": labels}).shuffle()
    if source == "shards":
        feed = rf.read_recordio(Path(folder) / "tokens shards").shuffle(window_bytes=SMALL_WINDOW)
    with WAYS[way][0](feed).loader(READERS, framework="torch") as loader:

        def padded():
            return (b["x"] if "packed" in way else b["x"].pad()[0] for b in loader)

        # No real token is 0.
        assert sum(int(x.count_nonzero()) for x in padded()) == len(ids)
        began, epochs, cells = time.perf_counter(), 0, 0
        while time.perf_counter() - began < 3:
            for x in padded():
                cells += x.numel()
                x.view(-1)[0].item()
            epochs += 1
        seconds = time.perf_counter() - began
    return {"rate": epochs * len(ids) / seconds, "waste": 1 - epochs * len(ids) / cells}


def report(source: str, runs: dict[str, list[dict]]) -> None:
    print(f"\n| From {source} | Padding | M tokens/s | lowest, highest | Of plain |")
    print("|---|--:|--:|--:|--:|")
    plain = statistics.median(result["rate"] for result in next(iter(runs.values())))
    for way, results in runs.items():
        rates = [result["rate"] for result in results]
        rate, waste, most = statistics.median(rates), results[0]["waste"], WAYS[way][1]
        cells = [way, judged(f"{waste:.2%}", not most or waste < most), f"{rate / 1e6:.0f}"]
        cells += [f"{min(rates) / 1e6:.0f}, {max(rates) / 1e6:.0f}"]
        cells += [judged(f"{rate / plain:.2f}", not most or rate >= LEAST_SPEED * plain)]
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="beside plain batches, ways that hold this text")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_files("tokens", Path(folder))
        for source in ("memory", "shards"):
            runs = {way: [] for way in WAYS if args.only in way or way.startswith("plain")}
            for _ in range(args.rounds):
                for way, results in runs.items():
                    results.append(in_fresh_process(__file__, source, way, folder))
            report(source, runs)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main()
