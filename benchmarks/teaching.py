"""Teachers beside the bare model, the warm cache, and the decoding of a Slot.

    python benchmarks/teaching.py [--sst2 TRAIN.tsv DEV.tsv]

Each figure is the second epoch of a fresh process, so that loading the model is left out.
"""

import argparse
import json
import statistics
import struct
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from measuring import in_fresh_process, judged

import raydata_feed as rf
from raydata_feed.formats.slots import decode_slots, encode_slots
from raydata_feed.formats.slots_pb2 import Slots

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
READERS, BATCH = 2, 32


def load_sleeper():
    return lambda batch: time.sleep(0.01) or {"logits": batch["x"][:, :10]}


def load_network(threads=None):
    import torch

    torch.set_num_threads(threads or torch.get_num_threads())
    layers = [torch.nn.Linear(64, 2048), *(torch.nn.Linear(2048, 2048) for _ in range(4))]
    network = torch.nn.Sequential(*layers, torch.nn.Linear(2048, 10)).requires_grad_(False)
    return lambda batch: {"logits": network(torch.from_numpy(batch["x"]))}


def load_instant():
    return lambda batch: {"logits": batch["x"][:, :10]}


MODELS = {"sleeper": load_sleeper, "network": load_network, "one-thread": partial(load_network, 1)}
TITLES = {
    "sleeper": "A model that sleeps for 10 ms a call",
    "one-thread": "A network of fixed cost, on one thread",
    "network": "The same network on all cores",
}


def dense(rows: int) -> rf.Feed:
    return rf.from_arrays({"x": np.random.default_rng(0).random((rows, 64), "float32")})


def second_epoch(loader: rf.Loader, step=len) -> float:
    with loader:
        for _ in range(2):
            began, rows = time.perf_counter(), 0
            for batch in loader:
                step(batch)
                rows += batch.num_rows
        return rows / (time.perf_counter() - began)


def scoring(model: str, way: str) -> dict:
    """`model` is one of those here, or the path of texts for DistilBERT."""
    if model in MODELS:
        load, field, rows = MODELS[model], "x", dense(16_384)
    else:
        load, field = rf.huggingface.classifier(DISTILBERT), "text"
        rows = rf.from_arrays(next(iter(rf.read_csv(model).batch(1536).loader(0)))).select(field)
    rows = rows.shuffle()
    if way == "in the loop":
        import torch

        with torch.no_grad():
            return {"rate": second_epoch(rows.batch(BATCH).loader(0), load())}
    teacher = rf.Teacher(load, field, version=1, replicas=2 if way == "2 replicas" else 1)
    if way == "endpoint":
        address = teacher.listen(0).address
        teacher = rf.Teacher.remote(address, field, "logits", version=1, replicas=3)
    return {"rate": second_epoch(rows.distill(teacher).batch(BATCH).loader(READERS))}


def caching(rows: str, readers: str, cache: str) -> dict:
    feed = dense(int(rows)).shuffle()
    if cache:
        feed = feed.distill(rf.Teacher(load_instant, "x", version=1, batch_size=512), cache)
    loader = feed.batch(256).loader(int(readers), framework="torch")
    peaks = [0]

    def watch(batch: rf.Batch) -> None:
        if batch.step % 1000 == 999:
            family = psutil.Process().children(recursive=True)
            members = [p.memory_info() for p in family if "Reader" in "".join(p.cmdline()[:1])]
            peaks.extend(member.rss - member.shared for member in members)

    return {"rate": second_epoch(loader, watch), "private": max(peaks)}


def medians(rounds: int, cases: dict[str, tuple]) -> dict[str, float]:
    runs = {name: [] for name in cases}
    for _ in range(rounds):
        for name, arguments in cases.items():
            runs[name].append(in_fresh_process(__file__, *arguments))
    rates = {name: [run["rate"] for run in each] for name, each in runs.items()}
    for name, each in rates.items():
        private = max(run.get("private", 0) for run in runs[name])
        memory = f"; a reader's private memory {private / 1e6:.0f} MB" * bool(private)
        spread = f"{min(each):,.0f} to {max(each):,.0f}"
        print(f"  - {name}: {statistics.median(each):,.0f} rows/s ({spread}){memory}", flush=True)
    return {name: statistics.median(each) for name, each in rates.items()}


def judge(what: str, ratio: float, target: float) -> None:
    print(f"  - Beside {what} (aim {target}): {judged(f'{ratio:.2f}', ratio >= target)}")


def compare(model: str, ways: list[str], target: float, rounds: int) -> dict[str, float]:
    print("-", TITLES.get(model) or Path(model).name)
    rates = medians(rounds, {way: ("scoring", model, way) for way in ["in the loop", *ways]})
    judge("the loop", rates["1 replica"] / rates["in the loop"], target)
    return rates


def warm_cache(rows: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as cache:
        in_fresh_process(__file__, "caching", rows, 0, cache)
        size = sum(path.stat().st_size for path in Path(cache).rglob("*.segment"))
        print(f"- A warm cache of {rows:,} rows and {size / 1e6:.0f} MB")
        cases = {
            "no teacher": (READERS, ""),
            "2 readers": (READERS, cache),
            "in process": (0, cache),
        }
        rates = medians(rounds, {name: ("caching", rows, *case) for name, case in cases.items()})
    floor = min(200_000, rates["no teacher"] / 2)
    judge(f"{floor:,.0f} rows/s", rates["2 readers"] / floor, 1)


def slots() -> None:
    data = encode_slots([np.random.default_rng(0).random((512, 512), "float32")])

    def unpack() -> np.ndarray:
        (slot,) = Slots.FromString(data).slots
        values = struct.unpack(f"{len(slot.data) // 4}f", slot.data)
        return np.array(values, "float32").reshape(slot.dims)

    def unpack_alone() -> tuple:
        return struct.unpack(f"{2**18}f", data[-(2**20) :])

    assert np.array_equal(unpack(), decode_slots(data)[0])
    ways = (lambda: decode_slots(data), unpack, unpack_alone)
    ours, theirs, alone = (statistics.median(timeit.repeat(f, number=20)) / 20 for f in ways)
    print(f"- A Slot of 1 MiB: {ours * 1e3:.2f} ms; through struct.unpack {theirs * 1e3:.1f} ms")
    judge("that", theirs / ours, 30)
    judge("the call of struct.unpack alone", alone / ours, 30)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--sst2", nargs="*", default=[], type=Path, help="TSV files with a column `text`"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parts = ["slots", *MODELS, "cache"]
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    args = parser.parse_args()
    if "slots" in args.parts:
        slots()
    if "sleeper" in args.parts:
        rates = compare("sleeper", ["1 replica", "2 replicas", "endpoint"], 0.9, args.rounds)
        judge("one replica, with two", rates["2 replicas"] / rates["1 replica"], 1.8)
    for model in ("one-thread", "network"):
        if model in args.parts:
            compare(model, ["1 replica"], 0.9, args.rounds)
    for rows in (400_000, 4_000_000) if "cache" in args.parts else ():
        warm_cache(rows, args.rounds)
    for path in args.sst2:
        compare(str(path.resolve()), ["1 replica"], 1.3, args.rounds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps({"scoring": scoring, "caching": caching}[sys.argv[2]](*sys.argv[3:])))
    else:
        main()
