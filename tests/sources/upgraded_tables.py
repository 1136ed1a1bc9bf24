"""Feeds whose states the first release saved in `stored/tables_v1.json`, after five steps."""

from pathlib import Path

import raydata_feed as rf

STORED = Path(__file__).parent / "stored"


def chats(folder, **more):
    return rf.read_parquet(STORED / "chats.parquet", **more).shuffle(3, window_bytes=12_000)


def numbers(folder):
    return rf.read_parquet(STORED / "chats.parquet", "n")


def wide(folder):
    lines = [
        ",".join(f"c{n}" for n in range(400)),
        *(f"{n}" + ",12345678" * 399 for n in range(330)),
    ]
    (folder / "wide.csv").write_bytes("\n".join(lines).encode())
    return rf.read_csv(folder / "wide.csv").shuffle(3).select("c0")


FEEDS = {
    "chats": chats,
    "in order": numbers,
    "shuffled": lambda folder: numbers(folder).shuffle(3, window_bytes=1200),
    "mixed": lambda folder: rf.mix([numbers(folder), numbers(folder).shuffle(3)], [1, 1]),
    "wide": wide,
}
