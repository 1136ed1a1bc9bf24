"""The feeds whose saved state is kept in `stored/`. None may change, or users' state is void."""

import json
import shutil
import zlib
from functools import partial
from pathlib import Path

import numpy as np

import raydata_feed as rf
from tests.promises import numbers, rows_of
from tests.sources.token_files import write_megatron

STORED = Path(__file__).parent / "stored"


def checksum_of(batch):
    return zlib.crc32(json.dumps(rows_of(batch)).encode())


def noise(row, rng):
    return {**row, "noise": int(rng.integers(2**31)) + np.random.randint(2**31)}


def counting(shard):
    return ({"n": n} for n in range(300))


def sentences(shard):
    return ({"ids": [shard * 1000 + n] * (n * n % 7)} for n in range(900))


def is_kept(row):
    return row["n"] % 3


def is_near(centres, row, by):
    return any(abs(row["n"] - centre) < by for centre in centres)


class Squares:
    def __init__(self):
        self.numbers, self.squares = np.arange(500), [n * n for n in range(500)]

    def __len__(self):
        return 500

    def __getitem__(self, row):
        return self.numbers[row], self.squares[row]


def sums(batch):
    return {"n": batch["n"], "sum": batch["n"].cumsum()}


def picky(row):
    return {"n": row["n"], "share": 60 // int(row["n"] % 5)}


def load_doubler():
    return lambda batch: {"logits": np.stack([batch["n"] * 2.0, batch["n"] * 0.5], 1)}


def write_text_files(folder):
    for part in range(4):
        (folder / f"{part}.csv").write_text("n\n" + "1\n" * 100)
        lines = (f'{{"n": {part * 100 + n}, "a": {{"ids": [{n}, 1]}}}}\n' for n in range(60))
        (folder / f"{part}.jsonl").write_text("".join(lines))
    (folder / "prices.txt").write_text(
        "Prices\n" + "".join(f'{n};"a;{n}";{n},5\n' for n in range(90))
    )
    for n in range(30):
        path = folder / "images" / ("cat", "dog", "eel")[n % 3] / f"{n}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"%d" % (n * n))
    graphs = (f"2 {n % 3}\n{n} 1 1\n{n + 1} 1 0\n" for n in range(24))
    (folder / "graphs.txt").write_text("24\n" + "".join(graphs))


def plain_feeds(folder):
    """Of one source each. The files are copied, since state must not depend on where they lie."""
    shutil.copytree(STORED, folder, dirs_exist_ok=True)
    write_text_files(folder)
    parquet = folder / "a.parquet"
    teacher = rf.Teacher(load_doubler, ["n"], version="v1", outputs={"logits": "float16"})
    prices = {"names": ["n", "text", "price"], "skip_rows": 1, "delimiter": ";", "decimal": ","}
    by_rows = {
        "small arrays": numbers(100).split([0.9, 0.1])[0].random_map(noise).shuffle(1),
        "large arrays": numbers(100_000).shuffle(2),
        "items": rf.from_items([(n, f"t{n}") for n in range(70)], ["n", "text"]).shuffle(10),
        "parquet": rf.read_parquet(parquet).shuffle(3, window_bytes=800).filter(len),
        "parquet with filters": rf.read_parquet(parquet, filters=[("n", ">=", 130)]).shuffle(11),
        "csv": rf.read_csv(folder / "*.csv").split([0.5, 0.5])[0].take(150).shuffle(4),
        "csv with options": rf.read_csv(folder / "prices.txt", schema={"n": "int16"}, **prices),
        "json lines": rf.read_jsonl(folder / "*.jsonl").shuffle(12),
        "compressed json lines": rf.read_jsonl(folder / "a.jsonl.gz", fill_null={"n": -1}),
        "recordio": rf.read_recordio(folder / "shards").shuffle(13),
        "mxnet": rf.read_recordio(folder / "a.rec", names=["label", "data"]).shuffle(14),
        "tar": rf.read_webdataset(folder / "*.tar.gz", rename={"png": "jpg"}).shuffle(15),
        "files": rf.read_files(folder / "images", label=True, extensions=["jpg"]).shuffle(16),
        "graphs": rf.read_graphs(folder / "graphs.txt").shuffle(17),
        "shards in order": rf.from_generator(counting, range(3)),
        "shards in turns": rf.from_generator(counting, range(20)).shuffle(5, window_bytes=4096),
        "subset": numbers(200).subset(range(0, 200, 3)).select("n").shuffle(18),
        "filter": numbers(200).filter(is_kept).take(90).shuffle(19),
        "skipped errors": numbers(90).map(picky, on_error="skip").shuffle(20),
        "map_batches": numbers(90).map_batches(sums, 8).shuffle(21),
        "cache": numbers(90).filter(is_kept).cache().shuffle(22),
        "distill": numbers(90).shuffle(23).distill(teacher),
    }
    stream = rf.from_generator(sentences, range(12))
    arrays = rf.from_arrays({"ids": [[n] * (n * n % 11) for n in range(12_000)]})
    return {name: feed.batch(5) for name, feed in by_rows.items()} | {
        "budget": arrays.shuffle(6).batch(budget=20, weight="ids"),
        "buckets": stream.shuffle(7).batch(budget=20, weight="ids", bucket=True),
        "buckets of a size": arrays.batch(5, weight="ids", bucket=True),
        "packed": arrays.shuffle(8).pack("ids", 8).batch(2),
    }


class Blocks(rf.ChunkedSource):
    def chunks(self):
        return range(0, 90, 9)

    def read(self, chunk):
        return {"n": np.arange(chunk, chunk + 9)}


def copies(row):
    return [{"n": row["n"], "copy": copy} for copy in range(row["n"] % 4)]


def later_feeds(folder):
    """The sources and steps that version 1 lacks. `plain_feeds` has filled the folder."""
    import datasets

    chats = [{"messages": [{"role": "user", "content": n * "a" or None}]} for n in range(40)]
    (folder / "chats.json").write_text(json.dumps(chats))
    np.arange(900, dtype="<u2").tofile(folder / "raw.bin")
    documents = write_megatron(folder / "documents", [[[n] * (n % 5 + 1)] for n in range(90)])
    dataset = datasets.Dataset.from_dict({"n": range(90)}).select(range(89, 0, -2))
    parquet = rf.read_parquet(folder / "a.parquet")
    long = rf.from_arrays({"ids": [[n] * (n * n % 23) for n in range(4000)]})
    by_rows = {
        "json array": rf.read_json(folder / "chats.json").shuffle(25),
        "nulls": rf.from_arrays({"text": ["a", None, "c"] * 20}).shuffle(26),
        "token windows": rf.read_tokens(folder / "raw.bin", 3, "uint16").shuffle(27),
        "token documents": rf.read_tokens(documents).shuffle(28).pack("ids", 5),
        "arrow": rf.read_arrow(folder / "a.arrow").shuffle(29),
        "hugging face": rf.from_huggingface(dataset).shuffle(30),
        "own store": Blocks().feed().shuffle(31),
        "flat_map": numbers(90).flat_map(copies).random_map(noise),
        "parted siblings": numbers(3000).flat_map(copies).shuffle(32),
        "joined": long.pack("ids", 4, whole=False, separator=9),
        "joined and parted": long.shuffle(33).pack("ids", 4, whole=False),
        "sampled": numbers(100_000).sample("n", 7000, 34).random_map(noise),
        "sampled chunks": parquet.shuffle(35, window_bytes=800).sample("n", 200),
    }
    return {name: feed.batch(5) for name, feed in by_rows.items()}


def mixed_feeds():
    stream = rf.from_generator(sentences, range(12))
    arrays = rf.from_arrays({"ids": [[n] * (n * n % 11) for n in range(12_000)]})
    mixed = rf.mix([arrays.take(70).random_map(noise).select("ids"), stream], [1, 3], 5000)
    named = {"web": arrays.pack("ids", 8), "code": stream.pack("ids", 8)}
    # Version 1 has no state of these.
    later = {
        "mixed by names": rf.mix(named, {"web": 3, "code": 1}, 1500).shuffle(24).batch(5),
        "bound values": numbers(90).filter(partial(is_near, [5, 50], by=20.0)).batch(5),
        "data set": rf.from_items(Squares(), ["n", "square"]).batch(5),
    }
    return later | {
        "mixed": mixed.batch(5),
        "mixed and packed": mixed.shuffle(9).pack("ids", 2).batch(2),
    }
