"""Feeds of JSON Lines whose states the first release has saved in `json_states_v1.json`.

With that release on the path, `python tests/sources/json_feeds.py` writes the file again.
"""

import gzip
import itertools
import json
import tempfile
from pathlib import Path

import raydata_feed as rf

STATES = Path(__file__).with_name("json_states_v1.json")


def chat(n):
    return {"messages": [{"role": "user", "content": "hi " * (n % 9)}] * (n % 3), "n": n}


def blank(n):
    return {"n": n, "tags": [], "none": None}


def late(n):
    return {"n": n, "m": {"a": 1, "b": "x"} if n > 900 else {"a": 1}}


FEEDS = {
    "chat": (chat, "", {}),
    "chat, compressed": (chat, ".gz", {}),
    "chat, picked": (chat, "", {"columns": ["n", "messages"]}),
    "blank, selected": (blank, "", {}),
    "blank, compressed and selected": (blank, ".gz", {}),
    "blank, compressed": (blank, ".gz", {"fill_null": {"none": 0}}),
    "late, selected": (late, "", {"columns": ["n", "m"]}),
}


def feed_of(name, folder, **more):
    row, ending, options = FEEDS[name]
    for part in range(24):
        lines = (json.dumps(row(n)) + "\n" for n in range(40 * part, 40 * part + 40))
        data = "".join(lines).encode()
        # A stored block has the same size with every release of zlib.
        data = gzip.compress(data, 0, mtime=0) if ending else data
        (folder / f"{part:02}.jsonl{ending}").write_bytes(data)
    feed = rf.read_jsonl(folder, **options | more).shuffle(3, window_bytes=10_000)
    return (feed.select("n") if "selected" in name else feed).batch(8)


def sampled(loader):
    """Some rows from all windows."""
    return [int(batch["n"][0]) for batch in itertools.islice(loader, 0, None, 8)]


if __name__ == "__main__":
    saved = {}
    for name in FEEDS:
        with tempfile.TemporaryDirectory() as folder:
            batches = iter(loader := feed_of(name, Path(folder)).loader(0))
            list(itertools.islice(batches, 30))
            saved[name] = {"state": loader.state_dict(), "next": sampled(batches)}
    entries = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in saved.items())
    STATES.write_text("{\n" + ",\n".join(entries) + "\n}\n")
