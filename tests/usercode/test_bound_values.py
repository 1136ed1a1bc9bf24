"""A function's fingerprint has the plain values that it reads, and nothing of a process."""

import argparse
import dataclasses
import functools
import json
import logging
import os
import threading
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

from raydata_feed.usercode.bound_values import bound_values
from tests.processes import run_python


def keep(sample, low, high=9, **more):
    return low <= sample["x"] < high


def load(name, token=None, device="cpu", max_tokens=5):
    return name, token, device, max_tokens


def closing_over(value):
    return lambda sample: sample["x"] in value


@dataclasses.dataclass
class Crop:
    size: int
    calls: int = 0

    def __call__(self, sample):
        self.calls += 1
        return sample[: self.size]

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
        (Crop(3, calls=7), {"self.size": 3}),
        (Crop(3).other, {}),
        (partial(Crop, 4), {"size": 4, "calls": 0}),
        (partial(keep, low=np.dtype("f2"), rank=3), {"low": "float16", "high": 9}),
        (partial(round, ndigits=2), {"ndigits": 2}),
    ],
)
def test_what_a_function_has_bound(fn, expected):
    assert json.loads(json.dumps(bound_values(fn))) == expected


def size_of(sample, config):
    return config.size


def logged(fn):
    return functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))


def by_alias(args):
    def fn(sample):
        own = args
        print(args)
        return own.size

    return fn


class Base:
    def __init__(self, args):
        self._args = args

    @property
    def size(self):
        return self._args.size

    def __call__(self, sample):
        return self.size


class Derived(Base):
    def __call__(self, sample):
        return super().__call__(sample)


class Decorated(Base):
    @torch.no_grad()
    def __call__(self, sample):
        return self.size


class Pair(NamedTuple):
    size: int
    resume: str


@dataclasses.dataclass(slots=True)
class Slotted:
    size: int
    resume: str


READERS = {
    "attribute": lambda args: lambda sample: args.size,
    "getattr": lambda args: lambda sample: getattr(args, "size", 1),
    "helper": lambda args: lambda sample: size_of(sample["x"] + 1, args),
    "keyword": lambda args: lambda sample: size_of(config=args, sample=len(sample)),
    "inner function": lambda args: lambda sample: [args.size for _ in sample],
    "decorated": lambda args: partial(logged(size_of), config=args),
    "alias": by_alias,
    "property": Base,
    "inherited": Derived,
    "decorated method": Decorated,
    "in a list": lambda args: closing_over([partial(size_of, config=args)]),
    "key": lambda args: partial(lambda sample, c: c["size"], c=vars(args)),
    "get": lambda args: partial(lambda sample, c: c["a"].get("size", 1), c={"a": vars(args)}),
    "named tuple": lambda args: partial(size_of, config=Pair(**vars(args))),
    "slots": lambda args: partial(size_of, config=Slotted(**vars(args))),
}


@pytest.mark.parametrize("kind", READERS)
def test_of_a_config_only_what_is_read_counts(kind):
    first, resumed, other = (
        bound_values(READERS[kind](argparse.Namespace(size=size, resume=resume)))
        for size, resume in ((2, None), (2, "ck.pt"), (3, None))
    )
    assert first == resumed != other


@pytest.mark.parametrize(
    "reader",
    [
        lambda args: lambda sample: dict(**vars(args)),
        lambda args: lambda sample: json.dumps(args),
        lambda args: lambda sample: getattr(args, sample["name"]),
        lambda args: lambda sample: (args if sample else sample).size,
        lambda args: lambda sample: size_of(*[sample, args]),
        lambda args: lambda sample: {"info": args},
        lambda args: partial(lambda sample, c: c.setdefault("size", 1), c=vars(args)),
        lambda args: partial(lambda sample, c: "{c}".format(**locals()), c=args),
    ],
)
def test_a_read_that_cannot_be_followed_still_counts(reader):
    first, same, other = (bound_values(reader(argparse.Namespace(size=n))) for n in (2, 2, 3))
    assert first == same != other


@pytest.mark.parametrize(
    "value",
    [
        lambda n: torch.tensor([n], dtype=torch.bfloat16),
        lambda n: torch.full((900, 900), n).T,
        lambda n: {f"w{i}": (i + n) % 50_000 for i in range(50_000)},
        lambda n: {*range(50_000), -n},
        lambda n: {(str(i), "a"): n for i in range(5000)},
        lambda n: [0] * 2500 + [n] + [0] * 2500,
        lambda n: {"a": {"b": {"c": {"d": {"e": [n]}}}}},
        lambda n: {"token": n},
        lambda n: {"lora_rank": n},
        lambda n: f"See http://a.b. Good? Answer {n}",
        lambda n: f"https://host/a.txt?rev={n}",
        lambda n: ("/think", "/no_think")[n - 1],
        lambda n: (Base, Derived)[n - 1],
        lambda n: (Crop(1).other, Crop(1).__call__)[n - 1],
        lambda n: [Crop(n)],
        lambda n: torch.nn.Softmax(n),
    ],
)
def test_values_of_each_kind_count(value):
    first, same, other = (bound_values(closing_over(value(n))) for n in (1, 1, 2))
    assert first == same != other


def test_what_differs_between_ranks_or_with_training_is_left_out():
    def of_rank(n):
        model = torch.nn.Linear(2, 2).train(bool(n))
        log = None if n else logging.getLogger("train")
        args = argparse.Namespace(rank=n, local_rank=n, world_size=n, num_workers=n, log=log)
        whole = [args, model, model.weight, torch.device("cuda", n), threading.Lock()]
        return bound_values(lambda sample: (whole, model(sample.to(n)), f"cuda:{n}"))

    assert of_rank(0) == of_rank(1) != {}


def test_a_file_that_is_only_written_is_left_out(tmp_path):
    path = tmp_path / "seen.txt"

    def note(sample):
        with open(path, "a") as file:
            file.write("x")

    before = bound_values(note)
    note({})
    assert bound_values(note) == before


def test_no_sample_depends_on_hash_randomisation_or_addresses():
    code = """if True:
        from raydata_feed.usercode.bound_values import bound_values
        words = {f"w{n}" for n in range(40_000)}
        values = [words, dict.fromkeys(words, 1), {frozenset("abc"), object()}, {object(): 1}]
        print(bound_values((lambda own: lambda: own)(values)))
    """
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    first, second = (
        run_python("-c", code, env=environment | {"PYTHONHASHSEED": seed}).stdout for seed in "12"
    )
    assert first == second and "own" in first


def test_arrays_count_by_their_values():
    first, same, other = (bound_values(closing_over(np.arange(n, n + 3))) for n in (0, 0, 1))
    assert first == same != other


def test_credentials_and_devices_are_left_out():
    given = partial(load, "https://me:pass@host/m.pt?sig=1&rev=2", "hunter2", "cuda:3")
    assert bound_values(given) == {"name": "m.pt?rev=2", "max_tokens": 5}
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


def test_the_limit_holds_for_nested_and_circular_data():
    def nested(n):
        inner = {str(j): {str(k): [n] * 8 for k in range(8)} for j in range(8)}
        outer = {str(i): inner for i in range(4000)}
        outer["all"] = outer
        return closing_over([outer] * 1000), closing_over(outer)

    functions = nested(0), nested(1)
    began = time.process_time()
    first, other = (list(map(bound_values, each)) for each in functions)
    assert time.process_time() - began < 5
    assert first[0] != other[0] and first[1] != other[1]
