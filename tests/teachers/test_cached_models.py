"""A cache serves a model its own outputs, and never those of another with the same version."""

import argparse
import json
import shutil
import threading
from functools import partial

import numpy as np
import pytest
import torch

import raydata_feed as rf
from raydata_feed.columns.block import Block
from raydata_feed.storage.folder import Folder
from raydata_feed.teachers.cache import KnowledgeCache
from raydata_feed.wire.server import Server
from tests.files import flip
from tests.promises import epochs, numbers, read
from tests.teachers.echo import label_in_refusal
from tests.teachers.test_cache import FORMAT_V1, never_loads, sample_feed


def times(factor, token=None, device=None):
    return lambda batch: {"y": batch["n"] * float(np.sum(factor))}


def doubler():
    return times(2)


def tripler():
    return times(3)


def closing_over(factor):
    return lambda: times(factor)


def closing_over_weights(factor):
    layer = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    layer.weight.fill_(factor)
    return lambda: times(layer.weight.item())


class Loader:
    def __init__(self, factor):
        self._factor, self._lock = factor, threading.Lock()

    def __call__(self):
        return self.build()

    def build(self):
        return times(self._factor)


def in_a_script(text, **names):
    exec(text, scope := {"times": times, **names})
    return scope["load"]


def build(args):
    return times(args.factor)


def passing_on(args):
    return lambda: build(args)


def layer_of(factor):
    return (
        torch.nn.Linear(1, 1, bias=False)
        .requires_grad_(False)
        .apply(lambda layer: layer.weight.fill_(factor))
    )


class Small:
    @staticmethod
    def load():
        return times(2)

    def build(self):
        return self.load()


class Big(Small):
    @staticmethod
    def load():
        return times(3)


def fitted(factor):
    linear = pytest.importorskip("sklearn.linear_model").LinearRegression()
    model = linear.fit([[0], [1]], [0, factor])
    return lambda: times(model.predict([[1]]).round())


MODELS = {
    "passed on": lambda n: passing_on(argparse.Namespace(factor=n)),
    "bound class": lambda n: partial(lambda cls: cls().build(), {2: Small, 3: Big}[n]),
    "static method": lambda n: {2: Small, 3: Big}[n].load,
    "inherited method": lambda n: {2: Small, 3: Big}[n]().build,
    "modules": lambda n: partial(lambda ms: times([m.weight.item() for m in ms]), [layer_of(n)]),
    "state dict": lambda n: partial(
        lambda state: times([w.item() for w in state.values()]), layer_of(n).state_dict()
    ),
    "switch": lambda n: in_a_script("def load(): return times(2 + USE_EMA)", USE_EMA=n == 3),
    "none": lambda n: in_a_script(
        "def load(): return times(3 if args.ckpt else 2)",
        args=argparse.Namespace(ckpt={2: None, 3: "tuned.pt"}[n]),
    ),
    "adapter": lambda n: partial(lambda rank: times(rank), rank=n),
    "url": lambda n: partial(lambda url: times(int(url[-1])), f"http://127.0.0.1/m?rev={n}"),
    "estimator": fitted,
    "functions": lambda n: {2: doubler, 3: tripler}[n],
    "partial": lambda n: partial(times, n),
    "closure": closing_over,
    "array": lambda n: closing_over(np.array([n, 0])),
    "module": closing_over_weights,
    "object": Loader,
    "method": lambda n: Loader(n).build,
    "lambdas": lambda n: in_a_script(f"load = lambda: times({n})"),
    "inner lambdas": lambda n: in_a_script(f"load = lambda: lambda b: dict(y=b['n'] * {n}.0)"),
    "global": lambda n: in_a_script("def load(): return times(FACTOR)", FACTOR=n),
    "helper": lambda n: in_a_script("def f(): return N\ndef load(): return times(f())", N=n),
    "flag": lambda n: in_a_script(
        "def load(): return times(args.factor)", args=argparse.Namespace(factor=n)
    ),
    "class": lambda n: in_a_script(
        "class load:\n def __init__(self): self.n = n\n"
        " def __call__(self, batch): return times(self.n)(batch)",
        n=n,
    ),
    "key": lambda n: in_a_script("def load(): return times(config['n'])", config={"n": n}),
}


def taught(load, cache, rows=4, **options):
    """Return the outputs, and how many rows were scored for them."""
    teacher = rf.Teacher(load, "n", version="v1", **options)
    with numbers(rows).distill(teacher, cache).batch(rows).loader(0) as loader:
        (batch,) = loader
        return batch["y"].tolist(), loader.stats(show=False)["scored_rows"]


@pytest.mark.parametrize("kind", MODELS)
def test_another_model_is_refused_until_the_user_says_that_it_is_the_same(kind, cache):
    model = MODELS[kind]
    assert taught(model(2), cache) == ([0, 2, 4, 6], 4)
    assert taught(model(2), cache, name="other", batch_size=1) == ([0, 2, 4, 6], 0)
    label = label_in_refusal(numbers(4), rf.Teacher(model(3), "n", version="v1"), cache)
    assert taught(model(3), cache, same_as=label) == ([0, 2, 4, 6], 0)
    for wrong in (None, ["tripler@0123456789abcdef"]):
        with pytest.raises(rf.ArgumentError, match="Give each model a version of its own"):
            taught(model(3), cache, same_as=wrong)
    assert read(numbers(2).distill(rf.Teacher(model(3), "n", version="v2"), cache))["y"] == [0, 3]


def test_what_names_no_model_may_change(cache):
    script = """def load():
        global loads
        loads += 1
        seen.append(sys.argv)
        return times(args.factor, args.api_key, DEVICE if VERBOSE else config["gpu"])"""

    def load(n, text=script):
        args = argparse.Namespace(factor=2, rate=n, api_key=f"secret{n}")
        names = {"loads": n, "seen": [n], "DEVICE": n, "VERBOSE": bool(n), "args": args}
        return in_a_script(f"import sys\n{text}", config={"gpu": n, "epochs": n}, MORE=n, **names)

    assert taught(load(0), cache) == ([0, 2, 4, 6], 4)
    assert taught(load(1), cache) == ([0, 2, 4, 6], 0)
    edited = "def load(): return print(MORE) or times(args.factor)"
    assert taught(load(2, edited), cache, rows=5) == ([0, 2, 4, 6, 8], 1)
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize(
    "read", ["os.environ['TEACHER']", "os.environ.get(NAME, 1)", "os.getenv('TEACHER')"]
)
def test_an_environment_variable_that_load_reads_counts(read, cache, monkeypatch):
    text = f"def load():\n import os\n return times(int({read}), device=os.getenv('RANK'))"
    load = in_a_script(text, NAME="TEACHER")
    monkeypatch.setenv("TEACHER", "2")
    assert taught(load, cache) == ([0, 2, 4, 6], 4)
    monkeypatch.setenv("RANK", "0")
    assert taught(load, cache) == ([0, 2, 4, 6], 0)
    monkeypatch.setenv("TEACHER", "3")
    with pytest.raises(rf.ArgumentError, match=r"differs in os.*TEACHER.*same_as="):
        taught(load, cache)


@pytest.mark.parametrize(
    "model",
    [
        lambda n: partial(lambda config: times(config["k"]), {"k": 2, "lr": n}),
        lambda n: passing_on(argparse.Namespace(factor=2, lr=n)),
        lambda n: partial(lambda rank: times(2, device=f"cuda:{rank}"), n),
        lambda n: partial(lambda rank: times(2, device=rank), n),
        lambda n: partial(lambda c: times(len([*c])), {"rank": n, "world_size": 2}),
        lambda n: partial(lambda url: times(len([url, 1])), f"s3://b/m?X-Amz-Signature={n}"),
    ],
)
def test_bound_values_that_choose_no_model_may_change(model, cache):
    assert taught(model(0), cache) == ([0, 2, 4, 6], 4)
    assert taught(model(1), cache) == ([0, 2, 4, 6], 0)


def test_no_credential_or_device_counts_or_is_stored(cache):
    assert taught(partial(times, 2, token="hunter2", device=0), cache)[1] == 4
    assert taught(partial(times, 2, token="swordfish", device="cuda:1"), cache)[1] == 0
    assert not any(b"hunter2" in file.read_bytes() for file in cache.glob("*/*"))


def test_a_model_that_was_declared_the_same_may_come_first(tmp_path, cache):
    taught(doubler, tmp_path / "elsewhere")
    teacher = rf.Teacher(tripler, "n", version="v1")
    label = label_in_refusal(numbers(4), teacher, tmp_path / "elsewhere")
    assert taught(partial(times, 2), cache, same_as=label)[1] == 4
    assert taught(doubler, cache) == ([0, 2, 4, 6], 0)


def test_two_models_that_start_at_once_keep_their_own_outputs(cache):
    rows, schema = {"n": np.arange(4)}, {"n": rf.dense("int64")}
    specs = (rf.Teacher(load, "n", version="v1")._backend.spec for load in (doubler, tripler))
    jobs = [KnowledgeCache(Folder.of(cache, None), spec, schema) for spec in specs]
    assert [job.schema(pytest.fail) for job in jobs] == [None, None]
    for job, factor in zip(jobs, (2.0, 3.0), strict=True):
        job.put(job.keys_of(rows), Block({"y": rows["n"] * factor}, rows["n"]), pytest.fail)
    assert taught(doubler, cache) == ([0, 2, 4, 6], 0)
    assert taught(tripler, cache) == ([0, 3, 6, 9], 0)


def test_a_damaged_record_is_written_again_and_serves_no_other_model(cache):
    taught(doubler, cache)
    (record,) = cache.glob("*/model.json")
    flip(record, 14)
    with pytest.warns(rf.FeedWarning, match=r"model\.json is damaged"):
        assert taught(doubler, cache, rows=5) == ([0, 2, 4, 6, 8], 1)
    assert json.loads(record.read_text())["name"] == "doubler"
    record.unlink()
    assert taught(tripler, cache) == ([0, 3, 6, 9], 4)


def test_a_cache_with_no_record_goes_to_the_first_model_and_is_left_as_it_is(cache):
    shutil.copytree(FORMAT_V1, cache)
    before = {file: file.read_bytes() for file in cache.glob("*/*")}
    assert read(sample_feed(never_loads, cache))["half"] == [1.0, 0.0, 0.5]
    with pytest.raises(rf.ArgumentError, match=r"model never_loads .* this one is doubler"):
        read(sample_feed(doubler, cache))
    assert before == {file: file.read_bytes() for file in before}


def test_new_rows_join_those_of_a_cache_with_no_record(cache):
    taught(doubler, cache)
    (folder,) = cache.iterdir()
    (folder / "model.json").unlink()
    earlier = folder.rename(cache / folder.name.rpartition("-")[0])
    assert taught(doubler, cache, rows=6) == ([0, 2, 4, 6, 8, 10], 2)
    assert taught(doubler, cache, rows=6) == ([0, 2, 4, 6, 8, 10], 0)
    assert len(list(earlier.glob("*.segment"))) == 1


def test_the_stored_sample_with_a_model(cache):
    shutil.copytree(FORMAT_V1, cache)
    assert taught(partial(times, [1.5, 1]), cache) == ([0, 2.5, 5, 7.5], 0)
    with pytest.raises(rf.ArgumentError, match="this one has other arguments"):
        taught(partial(times, [1.5, 2]), cache)


def test_a_served_teacher_brings_its_model_to_the_readers_of_a_student(cache):
    taught(doubler, cache)
    with rf.Teacher(tripler, "n", version="v1").serve("factor"):
        student = rf.Teacher.connect("factor")
        with pytest.raises(rf.ArgumentError, match=r"model doubler .* this one is tripler"):
            epochs(numbers(4).distill(student, cache).batch(4), num_workers=1)
        label = label_in_refusal(numbers(4), student, cache)
        same = rf.Teacher.connect("factor", same_as=label)
        assert read(numbers(4).distill(same, cache))["y"] == [0, 2, 4, 6]
    other = rf.Teacher(doubler, "n", version="v1")
    with other.serve("factor"), pytest.raises(rf.TeacherError, match="with another model"):
        epochs(numbers(4).distill(student).batch(4), num_workers=1)


def test_a_remote_teacher_is_known_by_its_address(cache):
    first, second = (Server("127.0.0.1", 0, lambda s, k=k: [s[0] * k], 2**20) for k in (2, 3))
    try:
        remote = partial(rf.Teacher.remote, inputs="n", outputs="y", version=1)
        assert read(numbers(3).distill(remote(first.address), cache))["y"] == [0, 2, 4]
        read(numbers(3).distill(remote(first.address, timeout=5), cache))
        label = label_in_refusal(numbers(3), remote(second.address), cache)
        moved = remote(second.address, same_as=label)
        assert read(numbers(3).distill(moved, cache))["y"] == [0, 2, 4]
    finally:
        first.close()
        second.close()


@pytest.mark.parametrize("same_as", [True, "doubler", [3]])
def test_same_as_takes_labels(same_as):
    with pytest.raises(rf.ArgumentError, match="same_as must be the label"):
        rf.Teacher(doubler, "n", version=1, same_as=same_as)
