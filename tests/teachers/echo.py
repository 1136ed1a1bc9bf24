"""Teachers whose output proves which row they saw."""

import os
import re

import numpy as np
import pytest

import raydata_feed as rf
from tests.processes import CallCounter


class Spy:
    """What a teacher was given, across processes."""

    def __init__(self, folder):
        self.rows, self.loads, self.callers = (
            CallCounter(folder / n) for n in ("rows", "loads", "calls")
        )

    def clear(self):
        for counter in (self.rows, self.loads, self.callers):
            counter.clear()

    def teacher(self, before=None, version="v1", **options):
        """It turns `n` into `echo`. `before(batch)` runs first in each call."""

        def echo(batch):
            if before:
                before(batch)
            self.callers.add(os.getpid())
            self.rows.add("\n".join(map(str, batch["n"])))
            return {"echo": np.outer(batch["n"], [1, -1]).astype("float32")}

        def load_echo():
            self.loads.add(os.getpid())
            return echo

        return rf.Teacher(load_echo, ["n"], version=version, **options)


def teacher_of(score, inputs="n", version="v1", **options):
    return rf.Teacher(lambda: score, inputs, version=version, **{"name": "T", **options})


def label_in_refusal(rows, teacher, cache):
    """Return what the error for another model's cache says to pass as `same_as`."""
    with pytest.raises(rf.ArgumentError, match="holds the outputs of the model") as caught:
        _ = rows.distill(teacher, cache).schema
    return re.search(r'same_as="(.+?)"', str(caught.value))[1]


def assert_aligned(records, rows=None):
    seen = [row for *_, batch in records for row in batch]
    assert seen and all(row["echo"] == [row["n"], -row["n"]] for row in seen)
    assert rows is None or sorted(row["n"] for row in seen) == sorted(rows)


def sentences(rows, seed=0, longest=40):
    """Every token of row n is n."""
    lengths = np.random.default_rng(seed).integers(0, longest, rows)
    ids = rf.Ragged(np.repeat(np.arange(rows), lengths), np.cumsum([0, *lengths]))
    return rf.from_arrays({"n": np.arange(rows), "ids": ids})
