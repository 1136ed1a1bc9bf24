"""The loaders that are compared.

A contender takes a workload and the folder of its files, loads what it keeps in memory, and returns
an `Epoch`. Each call of that yields one shuffled epoch of tensors, of which the first is x and the
second has an item for each row.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import count
from pathlib import Path

import numpy as np
import torch
import workloads
from row_by_row import Rows, collated, stacked, tensors
from tuned import padded_table, tuned_loader
from workloads import BATCH, ROWS, WINDOW_TOKENS

import raydata_feed as rf

Epoch = Callable[[], Iterable]
Contender = Callable[[str, Path], Epoch]
SMALL_WINDOW = 64 * 2**20
"""The dense, tokens and graphs workloads are larger, so every epoch decodes their files again."""


def saved_dataset(folder: Path):
    import datasets

    return datasets.load_from_disk(folder / "hub")


def source(workload: str, folder: Path) -> rf.Feed:
    if workload == "hub":
        return rf.from_huggingface(saved_dataset(folder))
    if workload == "windows":
        return rf.read_tokens(folder / "tokens.bin", WINDOW_TOKENS, "uint16")
    if workload == "images":
        return workloads.jpegs(folder)
    if workload == "made pixels":
        return rf.from_arrays({"y": np.arange(ROWS[workload])}).map(workloads.with_made_pixels)
    return rf.from_arrays(dict(zip("xy", workloads.columns(workload), strict=True)))


def loader_of(workload: str, shuffled: rf.Feed, **options: object) -> rf.Loader:
    feed = workloads.augmented(shuffled) if workload == "images" else shuffled
    pad = {"x": 0} if workload in ("tokens", "hub") else None
    return feed.batch(BATCH[workload]).loader(framework="torch", pad=pad, **options)


def _epochs(workload: str, shuffled: rf.Feed) -> Epoch:
    loader = cache(partial(loader_of, workload, shuffled))  # Making it is part of the start-up.
    if workload == "graphs":
        return lambda: ((batch["x"].edges, batch["y"]) for batch in loader())
    x, y = {"windows": ("ids", "ids"), "images": ("data", "label")}.get(workload, "xy")
    return lambda: ((batch[x], batch[y]) for batch in loader())


def feed(workload: str, folder: Path) -> Epoch:
    return _epochs(workload, source(workload, folder).shuffle())


def feed_from_shards(workload: str, folder: Path) -> Epoch:
    window = {} if workload == "images" else {"window_bytes": SMALL_WINDOW}
    return _epochs(workload, rf.read_recordio(folder / "shards").shuffle(**window))


def feed_from_parquet(workload: str, folder: Path) -> Epoch:
    return _epochs(workload, rf.read_parquet(folder / "parquet").shuffle(window_bytes=SMALL_WINDOW))


def feed_with_map(workload: str, folder: Path) -> Epoch:
    return _epochs(workload, source(workload, folder).map(workloads.doubled).shuffle())


def feed_to_pyg(workload: str, folder: Path) -> Epoch:
    import torch_geometric  # noqa: F401, since the import is no part of PyG's start-up either.

    loader = loader_of(workload, source(workload, folder).shuffle())
    return lambda: ((batch["x"].to_pyg().edge_index, batch["y"]) for batch in loader)


def tuned(workload: str, folder: Path, workers: int) -> Epoch:
    return tuned_loader(workload, folder, workers).__iter__


def dataloader(
    workload: str, folder: Path, workers: int, kind: type = torch.utils.data.DataLoader
) -> Epoch:
    """It collates with NumPy, which is faster than torch's default but for large rows."""
    loader = kind(
        saved_dataset(folder) if workload == "hub" else Rows(workload, folder),
        BATCH[workload],
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        collate_fn=None if workload in ("images", "made pixels") else partial(collated, workload),
    )
    return loader.__iter__


def pyg(workload: str, folder: Path) -> Epoch:
    """It reads a list of `Data` with no worker, which is faster than an `InMemoryDataset`."""
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader

    items = [
        Data(torch.tensor(g.node_feat["x"]), torch.tensor(g.edges.T.copy()), y=torch.tensor([y]))
        for g, y in zip(*workloads.columns(workload), strict=True)
    ]
    loader = DataLoader(items, BATCH[workload], shuffle=True)
    return lambda: ((batch.edge_index, batch.y) for batch in loader)


def grain_dataset(workload: str, folder: Path) -> Epoch:
    import grain

    rows, seeds = Rows(workload, folder), count()
    # Threads only help where the work releases the GIL.
    options = grain.ReadOptions(2, 8) if workload == "images" else grain.ReadOptions(0, 0)

    def epoch() -> Iterator:
        shuffled = grain.MapDataset.source(rows).shuffle(next(seeds))
        batches = shuffled.batch(BATCH[workload], batch_fn=partial(stacked, workload))
        return map(tensors, batches.to_iter_dataset(options))

    return epoch


def ray_data(workload: str, folder: Path) -> Epoch:
    import ray.data

    def dense_table(table) -> tuple:
        values = table["x"].combine_chunks().flatten().to_numpy()
        return values.reshape(len(table), -1).copy(), np.array(table["y"])

    @cache
    def dataset() -> ray.data.Dataset:
        ray.init("local", include_dashboard=False, logging_level="ERROR")
        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        if workload != "images":
            return ray.data.read_parquet(str(folder / "parquet"), shuffle="files")
        files = ray.data.read_binary_files(str(folder / "jpegs"), shuffle="files")
        return files.map(lambda row: {"x": workloads.crop_with_pillow(row["bytes"]), "y": 0})

    def epoch() -> Iterator:
        batches = partial(dataset().iter_batches, batch_size=BATCH[workload])
        if workload == "images":  # Each file is a row, so shuffling the files is enough.
            return (tensors((batch["x"].copy(), batch["y"].copy())) for batch in batches())
        tables = batches(batch_format="pyarrow", local_shuffle_buffer_size=65536)
        return map(tensors, map(dense_table if workload == "dense" else padded_table, tables))

    return epoch


def litdata_tokens(workload: str, folder: Path) -> Epoch:
    """It first copies the tokens into chunks of its own format."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    import litdata

    (chunks := folder / "litdata").mkdir()
    writer = litdata.streaming.Cache(
        str(chunks), chunk_bytes="64MB", item_loader=litdata.TokensLoader()
    )
    ids = np.fromfile(folder / "tokens.bin", np.uint16)
    for number, document in enumerate(ids.reshape(-1, BATCH[workload] * WINDOW_TOKENS)):
        writer[number] = document
    writer.done()
    writer.merge()
    windows = litdata.TokensLoader(WINDOW_TOKENS)
    data = litdata.StreamingDataset(str(chunks), item_loader=windows, shuffle=True)
    loader = litdata.StreamingDataLoader(data, batch_size=BATCH[workload])
    return lambda: ((batch.int(), batch) for batch in loader)


FEED, TUNED = "Feed", "Tuned DataLoader"
SHARDS, PARQUET = "Feed from shards", "Feed from Parquet"
WITH_MAP, TO_PYG = "Feed with a `map`", "Feed with `to_pyg()`"
TUNED_0, TUNED_2 = f"{TUNED}, 0 workers", f"{TUNED}, 2 workers"
TORCH_0, TORCH_2 = "DataLoader, 0 workers", "DataLoader, 2 workers"
DROP_IN_0, DROP_IN_2 = "`rf.DataLoader`, 0 workers", "`rf.DataLoader`, 2 workers"
PYG, GRAIN, RAY_DATA, LITDATA = "PyG's DataLoader", "Grain", "Ray Data", "LitData"
OURS: dict[str, Contender] = {
    FEED: feed,
    SHARDS: feed_from_shards,
    PARQUET: feed_from_parquet,
    WITH_MAP: feed_with_map,
    TO_PYG: feed_to_pyg,
    DROP_IN_0: partial(dataloader, workers=0, kind=rf.DataLoader),
    DROP_IN_2: partial(dataloader, workers=2, kind=rf.DataLoader),
}
CONTENDERS: dict[str, Contender] = OURS | {
    TUNED_0: partial(tuned, workers=0),
    TUNED_2: partial(tuned, workers=2),
    TORCH_0: partial(dataloader, workers=0),
    TORCH_2: partial(dataloader, workers=2),
    PYG: pyg,
    GRAIN: grain_dataset,
    RAY_DATA: ray_data,
    LITDATA: litdata_tokens,
}
