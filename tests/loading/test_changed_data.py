"""State is refused for other data, accepted for moved data, and never trusted once it is edited."""

import argparse
import dataclasses
import itertools
import shutil
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import raydata_feed as rf
from tests.files import write_tar
from tests.promises import epochs, numbers, record, write_parquet


def state_after(feed, steps=3):
    loader = feed.loader(0)
    list(itertools.islice(loader, steps))
    return loader.state_dict()


def resumed(feed, state, **options):
    loader = feed.loader(0)
    loader.load_state_dict(state, **options)
    return list(map(record, loader))


def keep(row, modulus=1, **others):
    return row["n"] % modulus == 0


def closing_over(allowed):
    return lambda row: row["n"] not in allowed


@dataclasses.dataclass
class Shift:
    by: int

    def __call__(self, row):
        return {"n": row["n"] + self.by}


class Rows:
    def __init__(self, first):
        self.records, self.cache = [{"n": first + n} for n in range(40)], [None] * 40

    def __len__(self):
        return 40

    def __getitem__(self, row):
        self.cache[row] = self.records[row]
        return self.cache[row]


class Multiples:
    def __init__(self, factor, checkpoint=None):
        self._factor, self.checkpoint = factor, checkpoint

    def __len__(self):
        return 40

    def __getitem__(self, row):
        return {"n": row * self._factor}

    def scale(self, row):
        return {"n": row["n"] * self._factor}


def shift_by(args):
    return lambda row: {"n": row["n"] + int(args.by)}


def count_from(first):
    return ({"n": first + n} for n in range(40))


def read_numbers(path):
    with open(path) as lines:
        yield from ({"n": int(line)} for line in lines)


def in_memory(kind, variant):
    values = np.arange(40) + variant
    one_changed = np.arange(40) * (np.arange(40) != 17 * variant)
    return {
        "arrays": lambda: rf.from_arrays({"n": values}),
        "one value": lambda: rf.from_arrays({"n": one_changed}),
        "large arrays": lambda: rf.from_arrays({"x": np.full((40, 2**15), variant)}),
        "text": lambda: rf.from_arrays(pa.table({"t": [f"{n:03}" for n in values]})),
        "items": lambda: rf.from_items([(int(n), "a") for n in values], ["n", "t"]),
        "data set": lambda: rf.from_items(Rows(variant)),
        "tensors": lambda: rf.from_items(
            torch.utils.data.TensorDataset(torch.tensor(values)), ["n"]
        ),
        "torch subset": lambda: rf.from_items(
            torch.utils.data.Subset(Rows(0), list(range(variant, 30 + variant)))
        ),
        "shards": lambda: rf.from_generator(iter, [list(count_from(variant))]),
        "generator": lambda: rf.from_generator(partial(count_from, variant)),
        "partial": lambda: numbers(90).filter(partial(keep, modulus=2 + variant)),
        "closure": lambda: numbers(40).filter(closing_over({variant})),
        "object": lambda: numbers(40).map(Shift(variant)),
        "class": lambda: numbers(40).map(partial(Shift, variant)),
        "namespace": lambda: numbers(40).map(shift_by(argparse.Namespace(by=variant))),
        "tensor": lambda: numbers(40).map(shift_by(Shift(torch.tensor(variant)))),
        "large set": lambda: numbers(40).filter(closing_over(set(range(variant, 10**5, 9)))),
        "method": lambda: numbers(40).map(Multiples(variant).scale),
        "computed": lambda: rf.from_items(Multiples(variant)),
        "wrapped": lambda: rf.from_items(torch.utils.data.Subset(Multiples(variant), range(30))),
        "in a mix": lambda: rf.mix([numbers(9), rf.from_arrays({"n": values})], [1, 1]),
        "bound in a mix": lambda: rf.mix({"a": numbers(40).map(Shift(variant))}, {"a": 1}),
        "packed": lambda: rf.from_arrays({"ids": [[n] * 3 for n in values]}).pack("ids", 4),
    }[kind]().batch(4)


@pytest.mark.parametrize(
    "kind",
    [
        *("arrays", "one value", "large arrays", "text", "items", "data set", "tensors"),
        *("torch subset", "shards", "generator", "partial", "closure", "object", "class"),
        *("namespace", "tensor", "large set", "method", "computed", "wrapped"),
        *("in a mix", "bound in a mix", "packed"),
    ],
)
def test_state_of_other_values_is_refused_unless_the_feed_is_said_to_be_the_same(kind):
    state = state_after(in_memory(kind, 0))
    assert resumed(in_memory(kind, 0), state)[0][1] == 3
    with pytest.raises(rf.StateError, match=r"(content|bound values).*same_feed=True"):
        resumed(in_memory(kind, 1), state)
    assert resumed(in_memory(kind, 1), state, same_feed=True)[0][1] == 3


def test_same_feed_excuses_no_other_setting():
    state = state_after(numbers(40).shuffle().batch(4))
    for other in (numbers(40).shuffle(1).batch(4), numbers(41).shuffle().batch(4)):
        with pytest.raises(rf.StateError) as caught:
            resumed(other, state, same_feed=True)
        assert "same_feed" not in str(caught.value)


def stored(kind, folder, first=None):
    """With `first`, the files are written. They have the same names and sizes for any `first`."""
    if first is not None:
        folder.mkdir()
        lines = [f"{first + n}\n" for n in range(40)]
        if kind == "parquet":
            pq.write_table(pa.table({"n": first + np.arange(40)}), folder / "a", compression="none")
        elif kind == "tar":
            write_tar(folder / "a.tar", [(f"{n}.cls", s.encode()) for n, s in enumerate(lines)])
        elif kind == "files":
            for n, line in enumerate(lines):
                (folder / str(n)).write_text(line)
        else:
            shaped = [f'{{"n": {line.strip()}}}\n' for line in lines] if kind == "jsonl" else lines
            (folder / "a.txt").write_text("n\n" * (kind == "csv") + "".join(shaped))
    return {
        "csv": rf.read_csv,
        "jsonl": rf.read_jsonl,
        "parquet": rf.read_parquet,
        "tar": rf.read_webdataset,
        "files": rf.read_files,
        "generator": lambda folder: rf.from_generator(read_numbers, [folder / "a.txt"]),
    }[kind](folder).batch(4)


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "tar", "files", "generator"])
def test_moved_files_resume_and_others_of_the_same_names_and_sizes_do_not(kind, tmp_path):
    feed = stored(kind, tmp_path / "train", 1100)
    state, run = state_after(feed), epochs(feed)
    shutil.move(tmp_path / "train", tmp_path / "moved")
    assert resumed(stored(kind, tmp_path / "moved"), state) == run[3:]
    with pytest.raises(rf.StateError, match=r"content.*same_feed=True"):
        resumed(stored(kind, tmp_path / "other", 1300), state)


def read_folder(folder):
    yield from read_numbers(f"{folder}/a.txt")


@pytest.mark.parametrize(
    "source",
    [
        lambda folder: rf.from_generator(partial(read_numbers, str(folder / "a.txt"))),
        lambda folder: rf.from_generator(partial(read_folder, folder)),
        lambda folder: rf.from_generator(read_folder, [folder]),
    ],
)
def test_a_bound_path_counts_by_what_it_holds(source, tmp_path):
    for name, first in (("en", 1100), ("copy", 1100), ("de", 1300)):
        (tmp_path / name).mkdir()
        stored("generator", tmp_path / name / "train", first)
    feed, copy, other = (source(tmp_path / n / "train").batch(4) for n in ("en", "copy", "de"))
    assert resumed(copy, state_after(feed)) == epochs(feed)[3:]
    with pytest.raises(rf.StateError, match="same_feed=True"):
        resumed(other, state_after(feed))


@pytest.mark.parametrize(
    "source",
    [
        lambda path: numbers(40).map(Multiples(2, path).scale),
        lambda path: numbers(40).map(shift_by(argparse.Namespace(by=1, resume=path))),
        lambda path: rf.from_items(Multiples(2, path)),
    ],
)
def test_a_checkpoint_that_the_code_never_reads_does_not_count(source):
    first, second = source(None).batch(4), source("ck.pt").batch(4)
    assert resumed(second, state_after(first)) == epochs(first)[3:]


def test_what_differs_between_runs_of_one_feed_does_not_count():
    def feed(**bound):
        calls = []
        logged = numbers(40).filter(lambda row: calls.append(row) or True)
        return logged.filter(partial(keep, **bound)).batch(4)

    state = state_after(feed(root="/data/a", rank=0, device="cuda:0", token="a", log=object()))
    other = feed(root="/mnt/copy", rank=3, device="cuda:3", token="b", log=object())
    assert resumed(other, state) == epochs(other)[3:]
    rows = Rows(0)  # Its cache fills as it is read.
    assert resumed(rf.from_items(rows).batch(4), state_after(rf.from_items(rows).batch(4)))


LENGTH = {}


def as_long_as_set():
    return ({"n": n, "ids": [n] * 3} for n in range(LENGTH["now"]))


@pytest.mark.parametrize("rows", [10, 700, 1000])
@pytest.mark.parametrize("shape", ["plain", "shuffled", "filtered", "buckets", "packed", "mixed"])
def test_a_generator_that_now_ends_before_the_position_is_an_error(shape, rows):
    LENGTH["now"], stream = 3000, rf.from_generator(as_long_as_set)
    feed = {
        "plain": stream.batch(50),
        "shuffled": stream.shuffle().batch(50),
        "filtered": stream.filter(len).batch(50),
        "buckets": stream.batch(budget=150, weight="ids", bucket=True),
        "packed": stream.pack("ids", 3).batch(50),
        "mixed": rf.mix([stream], [1], 2000).batch(50),
    }[shape]
    state = state_after(feed, 30)
    LENGTH["now"] = rows
    with pytest.raises(rf.StateError, match="now ends before the saved position"):
        resumed(feed, state)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("change", [{"step": 2}, {"step": 99}, {"place": 13}, {"window": 7}])
def test_edited_state_is_refused(change, version, tmp_path):
    path = write_parquet(tmp_path / "a", {"n": np.arange(40)}, 5)
    feeds = [numbers(40), rf.read_parquet(path).shuffle()]
    feeds += [numbers(40).filter(len), rf.from_generator(partial(count_from, 0))] * (version == 2)
    for feed in feeds:
        state = state_after(feed.batch(4)) | {"version": version} | change
        with pytest.raises(rf.StateError, match="changed after it was saved"):
            resumed(feed.batch(4), state)


def test_state_is_refused_for_a_teacher_with_other_bound_values():
    def load(factor):
        return lambda batch: {"y": batch["n"] * factor}

    def feed(factor):
        return numbers(20).distill(rf.Teacher(partial(load, factor), "n", version=1)).batch(4)

    state = state_after(feed(2))
    assert resumed(feed(2), state) == epochs(feed(2))[3:]
    with pytest.raises(rf.StateError, match="same_feed=True"):
        resumed(feed(3), state)
