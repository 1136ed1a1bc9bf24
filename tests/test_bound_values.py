import dataclasses
import json
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from raydata_feed.usercode.bound_values import bound_values


def keep(sample, low, high=9, **more):
    return low <= sample["x"] < high


def load(name, token=None, device="cpu", max_tokens=5):
    return name


def closing_over(value):
    return lambda sample: sample["x"] in value


@dataclasses.dataclass
class Crop:
    size: int
    calls: int = 0

    def __call__(self, sample):
        self.calls += 1
        return sample

    def other(self, sample):
        return sample


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (len, {}),
        (partial(keep, low=2), {"low": 2, "high": 9}),
        (partial(partial(keep, low=2, high=3), high=np.int8(4)), {"low": 2, "high": 4}),
        (partial(keep, low=threading.Lock(), p=Path("a/b")), {"high": 9, "p": "a/b"}),
        (closing_over({"b", "a"}), {"value": ["a", "b"]}),
        (closing_over(closing_over((1, 2))), {"value": ["<lambda>", {"value": [1, 2]}]}),
        (Crop(3, calls=7), {"size": 3}),
        (Crop(3).other, {"size": 3, "calls": 0}),
        (partial(Crop, 4), {"size": 4}),
        (partial(keep, low=np.dtype("f2"), rank=3), {"low": "float16", "high": 9}),
    ],
)
def test_what_a_function_has_bound(fn, expected):
    assert json.loads(json.dumps(bound_values(fn))) == expected


def test_arrays_count_by_their_values():
    first, same, other = (bound_values(closing_over(np.arange(n, n + 3))) for n in (0, 0, 1))
    assert first == same != other


def test_credentials_and_devices_are_left_out():
    given = partial(load, "https://me:pass@host/m?sig=1", "hunter2", "cuda:3")
    assert bound_values(given) == {"name": "https://host/m", "max_tokens": 5}
    options = {"api_key": "k", "device_map": "auto", "on": "cuda", "revision": "b"}
    assert bound_values(closing_over(options)) == {"value": {"revision": "b"}}


def test_what_the_function_changes_is_left_out():
    calls, seen, total, allowed = [], {}, 0, [1, 2]

    def count(sample, memo={}):  # noqa: B006
        nonlocal total
        calls.append(sample)
        seen[sample["x"]] = memo.setdefault(sample["x"], total)
        total += 1
        sample["y"] = allowed[0]

    count({"x": 1})
    assert bound_values(count) == {"allowed": [1, 2]}


def test_large_data_is_sampled():
    def rows(first):
        return [{"ids": [first + n] * 500} for n in range(9000)]

    first, same, other = (json.dumps(bound_values(closing_over(rows(n)))) for n in (0, 0, 1))
    assert first == same != other and len(first) < 50_000
