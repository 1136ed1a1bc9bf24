"""A tokenized Hugging Face `Dataset` on disk, shuffled and padded, beside a DataLoader over it.

    python benchmarks/hugging_face.py [--rounds 1] [--rows 100000]

Each way yields padded tensors of `input_ids` and `attention_mask`, and the labels, for 64 rows at a
time. It runs in a fresh process with 0 and with 2 workers. One epoch is checked, and then batches
are timed for two seconds, across the ends of epochs.

The target is set against a DataLoader that collates rows. The last peer makes no row at all: its
sampler yields whole batches, and its collate function pads Arrow arrays.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
import time

import numpy as np
import pyarrow as pa
from measuring import in_fresh_process, judged

os.environ["HF_HUB_OFFLINE"] = "1"

BATCH, WORKERS, SECONDS, LEAST_RATIO = 64, (0, 2), 2, 5
SEQUENCES = "input_ids", "attention_mask"
PEERS = "DataLoader, lists", "DataLoader, torch format", "DataLoader, Arrow batches"
OURS = "from_huggingface", "from_items", "from_items, torch format"


def save(folder: str, rows: int) -> None:
    """The types are those that `datasets` gives a tokenizer's output."""
    import datasets

    rng = np.random.default_rng(0)
    offsets = np.append(0, rng.integers(8, 200, rows).cumsum()).astype(np.int32)
    ids = rng.integers(1, 30_000, offsets[-1], np.int32)
    columns = {
        "input_ids": pa.ListArray.from_arrays(offsets, ids),
        "attention_mask": pa.ListArray.from_arrays(offsets, np.ones(len(ids), np.int8)),
        "label": np.arange(rows),
    }
    datasets.disable_progress_bars()
    datasets.Dataset(pa.table(columns), fingerprint="tokens").save_to_disk(folder, num_shards=4)


def pad_lists(rows):
    import torch

    lengths = np.array([len(row["input_ids"]) for row in rows])
    batch = {"label": torch.tensor([row["label"] for row in rows])}
    for name in SEQUENCES:
        values = itertools.chain.from_iterable(row[name] for row in rows)
        batch[name] = padded(np.fromiter(values, np.int64), lengths)
    return batch


def pad_tensors(rows):
    import torch

    pad = torch.nn.utils.rnn.pad_sequence
    batch = {name: pad([row[name] for row in rows], batch_first=True) for name in SEQUENCES}
    return batch | {"label": torch.stack([row["label"] for row in rows])}


def pad_table(table):
    import torch

    batch = {"label": torch.tensor(table["label"].to_numpy())}
    for name in SEQUENCES:
        lists = table[name].combine_chunks()
        batch[name] = padded(lists.flatten().to_numpy(), np.diff(lists.offsets))
    return batch


def padded(values, lengths):
    import torch

    cells = np.zeros((len(lengths), lengths.max()), values.dtype)
    cells[np.arange(cells.shape[1]) < lengths[:, None]] = values
    return torch.from_numpy(cells)


def epochs_of(way: str, dataset, workers: int):
    """Yield each epoch's batches."""
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    import raydata_feed as rf

    dataset = dataset.with_format("torch") if "torch" in way else dataset
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    if "Arrow" in way:
        # One look-up fetches a whole batch, and no row becomes a Python object.
        sampler = BatchSampler(RandomSampler(dataset), BATCH, drop_last=False)
        tables = dataset.with_format("arrow")
        yield from itertools.repeat(
            DataLoader(tables, None, sampler=sampler, collate_fn=pad_table, **options)
        )
    elif way in PEERS:
        collate = pad_tensors if "torch" in way else pad_lists
        yield from itertools.repeat(DataLoader(dataset, BATCH, True, collate_fn=collate, **options))
    feed = getattr(rf, way.partition(",")[0])(dataset).shuffle().batch(BATCH)
    with feed.loader(workers, framework="torch") as loader:
        while True:
            yield ({"label": b["label"], **{n: b[n].pad()[0] for n in SEQUENCES}} for b in loader)


def measure(way: str, folder: str) -> dict:
    import datasets

    dataset, rates = datasets.load_from_disk(folder), {}
    for workers in WORKERS:
        epochs = epochs_of(way, dataset, workers)
        # A peer's epoch takes long, so only its start is checked.
        first = list(itertools.islice(next(epochs), 50 if way in PEERS else None))
        labels = np.concatenate([batch["label"] for batch in first])
        assert len(set(labels)) == len(labels) and (way in PEERS or len(labels) == len(dataset))
        stored = dataset[int(labels[0])]["input_ids"]
        assert first[0]["input_ids"][0].tolist()[: len(stored)] == stored
        del first
        began, rows = time.perf_counter(), 0
        for batch in itertools.chain.from_iterable(epochs):
            rows += len(batch["label"])
            if (seconds := time.perf_counter() - began) > SECONDS:
                break
        rates[workers] = rows / seconds
        epochs.close()
    return {"rates": list(rates.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--rows", type=int, default=100_000)
    args = parser.parse_args()
    runs = {way: [] for way in (*PEERS, *OURS)}
    with tempfile.TemporaryDirectory() as folder:
        save(folder, args.rows)
        for _ in range(args.rounds):
            for way, results in runs.items():
                results.append(in_fresh_process(__file__, way, folder)["rates"])
    rates = {way: list(map(statistics.median, zip(*own, strict=True))) for way, own in runs.items()}
    *by_rows, by_arrow = (max(rates[way]) for way in PEERS)
    print("| Way | Rows/s, no worker | 2 workers | Of the best by rows | Of Arrow batches |")
    print("|---|--:|--:|--:|--:|")
    for way, own in rates.items():
        ratio = max(own) / max(by_rows)
        cells = [way, *(f"{rate:,.0f}" for rate in own)]
        cells += [judged(f"{ratio:.2f}", way in PEERS or ratio >= LEAST_RATIO)]
        print("|", " | ".join([*cells, f"{max(own) / by_arrow:.2f}"]), "|")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main()
