"""Teachers beside the bare model, and the warm cache.

Each figure is the second epoch of a fresh process, so that loading the model is left out.
"""

import json
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from measuring import IS_SMALL, in_fresh_process, parser_of, print_table, rounded

import raydata_feed as rf

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
READERS, BATCH = 2, 32
ROWS, CACHED_ROWS = (64, [512]) if IS_SMALL else (16_384, [400_000, 4_000_000])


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
WAYS = "in the loop", "1 replica", "2 replicas", "endpoint"
TITLES = {
    "sleeper": "Sleeps for 10 ms a call",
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
        load, field, rows = MODELS[model], "x", dense(ROWS)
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
    teacher = rf.Teacher(load_instant, "x", version=1, batch_size=512)
    feed = dense(int(rows)).shuffle().distill(teacher, cache)
    return {"rate": second_epoch(feed.batch(256).loader(int(readers), framework="torch"))}


def medians(rounds: int, *cases: tuple) -> list[float]:
    runs = [[in_fresh_process(__file__, *case)["rate"] for case in cases] for _ in range(rounds)]
    return list(map(statistics.median, zip(*runs, strict=True)))


def compare(model: str, rounds: int) -> list[str]:
    """Only the model that sleeps leaves cores for a second replica."""
    ways = WAYS if model == "sleeper" else WAYS[:2]
    alone, *rates = medians(rounds, *(("scoring", model, way) for way in ways))
    ratios = [f"{rate / alone:.2f}" for rate in rates] + [""] * (len(WAYS) - len(ways))
    return [TITLES.get(model) or Path(model).name, rounded(alone), *ratios]


def warm_cache(rows: int, rounds: int) -> str:
    with tempfile.TemporaryDirectory() as cache:
        in_fresh_process(__file__, "caching", rows, 0, cache)
        (rate,) = medians(rounds, ("caching", rows, READERS, cache))
    return f"{rounded(rate)} rows/s if it holds {rows:,}"


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument(
        "--sst2", nargs="*", default=[], type=Path, help="for DistilBERT, TSV files with a `text`"
    )
    args = parser.parse_args()
    models = [str(path.resolve()) for path in args.sst2] or TITLES
    heads = ["Model", "In the loop, rows/s", *(f"Ratio, {way}" for way in WAYS[1:])]
    print_table(heads, (compare(model, args.rounds) for model in models))
    if not args.sst2:
        rates = (warm_cache(rows, args.rounds) for rows in CACHED_ROWS)
        print(f"\nA warm cache serves {', and '.join(rates)}.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps({"scoring": scoring, "caching": caching}[sys.argv[2]](*sys.argv[3:])))
    else:
        main()
