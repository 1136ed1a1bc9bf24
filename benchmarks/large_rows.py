"""Peak memory with rows of 50 MB and with a row that becomes 2 GB, and how well siblings part.

Each figure is the growth of a fresh process's resident memory, with `num_workers=0`.
"""

import json
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import IS_SMALL, in_fresh_process, parser_of

ROW_BYTES, CLIPS = (10**5, 4) if IS_SMALL else (50 * 10**6, 2000)
ROWS, CLIP_BYTES = 36, 10**6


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
    with feed.batch(1 if name.startswith("`") else 8).loader(0) as loader:
        rows = sum(batch.num_rows for batch in loader)
    print(json.dumps({"epoch": peak_bytes() - before, "rows": rows}))


def documents_in_a_batch(is_shuffled):
    import raydata_feed as rf

    feed = rf.from_arrays({"n": np.arange(5000)}).flat_map(lambda sample: [sample] * 20)
    with (feed.shuffle() if is_shuffled else feed).batch(8).loader(0) as loader:
        return np.mean([len(set(batch.row_ids.tolist())) for batch in loader])


def main():
    import raydata_feed as rf

    parser_of(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for number in range(ROWS):
            with Path(folder, f"{number}.bin").open("wb") as file:
                file.truncate(ROW_BYTES)
        peaks = {name: in_fresh_process(__file__, name, folder) for name in feeds(rf, folder)}
    held = [peak["epoch"] / ROW_BYTES for name, peak in peaks.items() if name.startswith("`")]
    print(
        f"- With rows of 50 MB, the peak is {min(held):.1f} to {max(held):.1f} rows, from a data "
        "set, a generator, files or a function."
    )
    ordered, shuffled = (peaks[name]["epoch"] / 1e6 for name in ("In order", "Shuffled"))
    print(
        f"- A `flat_map` that makes 2 GB of one row takes {ordered:.0f} MB, or {shuffled:.0f} MB "
        f"shuffled. A batch of 8 then holds {documents_in_a_batch(True):.1f} documents of 20 rows, "
        f"and {documents_in_a_batch(False):.1f} in order."
    )


if __name__ == "__main__":
    child(*sys.argv[2:]) if "--child" in sys.argv else main()
