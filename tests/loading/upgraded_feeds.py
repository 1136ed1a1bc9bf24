"""Feeds that need another argument since the first release, whose state is in `stored/`."""

import shutil

import raydata_feed as rf
from tests.loading.stored_feeds import STORED

FLOATS = {"schema": {"v": "float64"}}


def partitions(folder, **more):
    for key in ("007", "008", "010"):
        (folder / "parts" / f"k={key}").mkdir(parents=True, exist_ok=True)
        shutil.copyfile(STORED / "a.parquet", folder / "parts" / f"k={key}" / "a.parquet")
    return rf.read_parquet(folder / "parts", "k", **more)


def table(values, delimiter=",", **before):
    def make(folder, **more):
        lines = [f"{n}{delimiter}{values[n % len(values)]}\n" for n in range(200)]
        (folder / "a.csv").write_bytes("".join([f"n{delimiter}v\n", *lines]).encode())
        return rf.read_csv(folder / "a.csv", **before | more)

    return make


def lists(folder, **more):
    lines = ['{"v": [0.5]}\n'] * 199 + ['{"v": [9007199254740993.0]}\n']
    (folder / "a.jsonl").write_bytes("".join(lines).encode())
    return rf.read_jsonl(folder / "a.jsonl", **more)


def mixed(folder, **more):
    other = rf.from_arrays({"k": list(range(50))})
    inner = rf.mix([partitions(folder, **more), other], [1, 1], rows=100)
    return rf.mix([inner, partitions(folder, **more), other], [1, 1, 1], rows=200)


ROUNDED = ["0.5", "9007199254740993.0"]
UPGRADES = {
    "partitions": (partitions, {"schema": {"k": "int64"}}),
    "filtered partitions": (
        lambda folder, **more: partitions(folder, filters=[("k", ">", 7)], **more),
        {"schema": {"k": "int64"}},
    ),
    "mixed partitions": (mixed, {"schema": {"k": "int64"}}),
    "rounded": (table(ROUNDED), FLOATS),
    "rounded beside a declared field": (
        table(ROUNDED, schema={"n": "int64"}),
        {"schema": {"n": "int64", "v": "float64"}},
    ),
    "rounded in a list": (lists, {"schema": {"v": rf.sequence("float64")}}),
    "wrapped": (table(["0xFFFFFFFFFFFFFFFF"], schema={"v": "int64"}), {"schema": {"v": "uint64"}}),
    "decimal point": (table(["12.500", "950"], ";"), {"decimal": "."}),
    "decimal comma": (table(["12.500", "950"], ";"), {"decimal": ","}),
}
"""Each has a function that makes the feed, and the arguments that the upgrade gives it."""


def batched(feed):
    return feed.shuffle(3).batch(16)
