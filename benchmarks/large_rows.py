"""Peak memory with rows of 50 MB and with a row that becomes 2 GB, and how well siblings part.

Each figure is the growth of a fresh process's resident memory, with `num_workers=0`.
"""

import json
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import in_fresh_process, judged

ROW_BYTES, ROWS = 50 * 10**6, 36
CLIP_BYTES, CLIPS = 10**6, 2000
MOST_ROWS, MOST_OF_RECORDING = 16, 0.5
"""The targets: half of the 32 rows that decide the types, and half of one row's clips."""


def large(number):
    return {"n": number, "data": np.full(ROW_BYTES, number, "uint8")}


class LargeItems:
    def __len__(self):
        return ROWS

    def __getitem__(self, number):
        return large(number)


def clips(sample):
    for clip in range(CLIPS):
        yield {"data": np.full(CLIP_BYTES, clip % 256, "uint8")}


def feeds(rf, folder):
    numbers = rf.from_arrays({"n": np.arange(ROWS)})
    made = numbers.map(lambda sample: large(sample["n"]))
    return {
        "`from_items`": rf.from_items(LargeItems()),
        "`from_generator`": rf.from_generator(lambda: map(large, range(ROWS))),
        "`read_files`, then `map`": rf.read_files(folder).map(dict),
        "`map`": made,
        "`map`, then `filter`": made.filter(lambda sample: sample["n"] != 3),
        "`map`, then `flat_map`": made.flat_map(lambda sample: [sample]),
        "In order": numbers.take(2).flat_map(clips),
        "Shuffled": numbers.take(2).flat_map(clips).shuffle(),
    }


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def child(name, folder):
    import raydata_feed as rf

    feed, before = feeds(rf, folder)[name], peak_bytes()
    assert "data" in feed.schema
    probe = peak_bytes() - before
    with feed.batch(1 if name.startswith("`") else 8).loader(0) as loader:
        rows = sum(batch.num_rows for batch in loader)
    print(json.dumps({"probe": probe, "epoch": peak_bytes() - before, "rows": rows}))


def documents_in_a_batch(is_shuffled):
    import raydata_feed as rf

    feed = rf.from_arrays({"n": np.arange(5000)}).flat_map(lambda sample: [sample] * 20)
    with (feed.shuffle() if is_shuffled else feed).batch(8).loader(0) as loader:
        return np.mean([len(set(batch.row_ids.tolist())) for batch in loader])


def main():
    import raydata_feed as rf

    with tempfile.TemporaryDirectory() as folder:
        for number in range(ROWS):
            with Path(folder, f"{number}.bin").open("wb") as file:
                file.truncate(ROW_BYTES)
        peaks = {name: in_fresh_process(__file__, name, folder) for name in feeds(rf, folder)}
    print("| Rows of 50 MB from | Peak of `feed.schema`, in rows | Peak of an epoch, in rows |")
    print("|---|--:|--:|")
    for name in (name for name in peaks if name.startswith("`")):
        held = (peaks[name][part] / ROW_BYTES for part in ("probe", "epoch"))
        print(f"| {name} | {' | '.join(judged(f'{n:.1f}', n <= MOST_ROWS) for n in held)} |")
    print("\n| `flat_map` | Peak when a row becomes 2,000 MB | Documents in a batch of 8 |")
    print("|---|--:|--:|")
    for name, is_shuffled in ("In order", False), ("Shuffled", True):
        peak, documents = peaks[name]["epoch"], documents_in_a_batch(is_shuffled)
        memory = judged(f"{peak / 1e6:,.0f} MB", peak <= MOST_OF_RECORDING * CLIPS * CLIP_BYTES)
        mixing = judged(f"{documents:.2f}", documents >= 7.5 or not is_shuffled)
        print(f"| {name} | {memory} | {mixing} |")


if __name__ == "__main__":
    child(*sys.argv[2:]) if "--child" in sys.argv else main()
