"""Readers, writers and replicas see the globals and the environment that the program has."""

import importlib
import os
import random
import sys
import textwrap
import threading

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.shipping.values import Restorer, Saver
from tests.processes import run_python, write_script
from tests.promises import numbers

MODULES = {
    "project/__init__.py": "",
    "project/config.py": """
        import argparse, dataclasses, os, threading
        import numpy as np

        SCALE, FLAG, DEVICE, NOTHING = 1, False, "cpu", object()
        LOCK, RNG, FD = threading.Lock(), np.random.default_rng(), os.open(__file__, os.O_RDONLY)
        DEFAULTS = OPTIONS = {"a": 1, "gone": 2}
        NAMES, TABLE, HOOK = ["base"], np.zeros(3), None
        GUARDED = {"lock": threading.Lock(), "limit": 1, "gone": 1}
        ARGUMENTS = argparse.Namespace(rate=1)
        STEPS = {"scale": lambda x: x * SCALE}
        _handle, _is_open = None, False

        class Defaults:
            size = 1

        @dataclasses.dataclass
        class Config:
            depth: int = 1
            device: str = "cpu"
            lock: object = dataclasses.field(default_factory=threading.Lock)

        CONFIG = Config()

        def configure(flag):
            global FLAG, _other
            FLAG, _other = flag, threading.Lock()

        def handle():
            global _handle, _is_open
            if not _is_open:
                _handle = threading.Lock()
                _is_open = True
            return _handle
    """,
    "project/plugin.py": """
        from project import config
        config.NAMES.append("plugin")
        OFFSET = 1
    """,
    "project/late.py": "from project.config import UNSEEN",
    "work.py": """
        import importlib, os
        from project import config
        from project.config import SCALE as EARLY

        def seen(early=config.SCALE, nothing=config.NOTHING):
            from project import plugin
            late = importlib.import_module("project." + "late")
            with config.LOCK, config.handle(), config.GUARDED["lock"], config.CONFIG.lock:
                return repr([
                    config.SCALE, EARLY, early, nothing is config.NOTHING, config.FLAG,
                    config.OPTIONS, config.DEFAULTS, config.NAMES, config.TABLE.sum(),
                    sorted(config.GUARDED), config.GUARDED["limit"], config.ARGUMENTS,
                    config.Defaults().size, config.CONFIG.depth, config.HOOK(2),
                    [step(2) for step in config.STEPS.values()], plugin.OFFSET, late.UNSEEN,
                    os.pread(config.FD, 20, 0),
                ])

        def mark(row):
            return {"seen": seen()}

        def load():
            return lambda batch: {"taught": [seen()] * batch.num_rows}

        def devices(batch):
            return config.DEVICE, config.CONFIG.device, config.RNG.random()

        def scale(row):
            return {"n": row["n"] * config.SCALE}

        def hooked(row):
            return {"n": config.HOOK(row["n"]) if config.HOOK else row["n"]}
    """,
}


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A module in a folder that the program has put on `sys.path` itself."""
    (tmp_path / "project").mkdir()
    for name, text in MODULES.items():
        (tmp_path / name).write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path)
    yield (module := importlib.import_module("work"))
    os.close(module.config.FD)
    for name in [name for name in sys.modules if name.partition(".")[0] in ("work", "project")]:
        del sys.modules[name]


def test_globals_of_every_sort_reach_readers_writers_and_replicas(work, tmp_path):
    config, plugin = work.config, importlib.import_module("project.plugin")
    config.SCALE, config.UNSEEN, plugin.OFFSET = 100, "set", 5
    config.configure(True)
    config.OPTIONS = {"a": 2}
    config.NAMES.append("script")
    config.TABLE, config.HOOK = np.ones(100_000), lambda x: x + 40
    config.GUARDED["limit"] = config.ARGUMENTS.rate = config.Defaults.size = config.CONFIG.depth = 9
    config.STEPS["more"] = abs
    del config.GUARDED["gone"]
    config.DEVICE = config.CONFIG.device = "cuda:1"
    expected = work.seen()
    assert expected.startswith("[100, 1, 1, True, True, {'a': 2}, {'a': 1, 'gone': 2}, ['base', 'p")
    del sys.modules["project.late"]

    feed = numbers(2).map(work.mark).distill(rf.Teacher(work.load, "seen", version=1))
    feed.write_recordio(tmp_path / "shards", num_workers=1)
    batch = rf.read_recordio(tmp_path / "shards").batch(2).batch_at(0)
    assert [*batch["seen"], *batch["taught"]] == [expected] * 4
    with numbers(1).batch(1).loader(1, collate=lambda b: (work.seen(), work.devices(b))) as loader:
        ((seen, (*devices, drawn)),) = loader
    assert (seen, devices) == (expected, ["cpu", "cpu"]) and drawn != config.RNG.random()


def test_a_value_that_cannot_travel_is_named_when_it_is_used(work):
    lock = threading.Lock()
    work.config.HOOK = lambda n: lock and n + 1
    with pytest.raises(
        rf.FeedError, match=r"has set project\.config\.HOOK to a .* cannot be pickled"
    ):
        list(numbers(2).map(work.hooked).batch(2).loader(1))


def test_a_rank_whose_collate_needs_other_globals_than_the_shared_readers_is_told(work):
    work.config.SCALE = 2
    with numbers(2).map(work.scale).batch(2).serve("scaled", 1, 1):
        work.config.DEFAULTS = {"a": 3}
        with rf.connect("scaled", collate=lambda b: (b["n"][1], work.config.DEFAULTS)) as loader:
            assert list(loader) == [(2, {"a": 3})]
        work.config.SCALE = 3
        with pytest.raises(rf.ArgumentError, match=r"collate uses project\.config\.SCALE"):
            list(rf.connect("scaled", collate=work.scale))


def variables(row=None):
    names = ("FEED_SET", "FEED_CHANGED", "HOME", "RANK", "CUDA_VISIBLE_DEVICES")
    return {"seen": " ".join(os.environ.get(name) or "-" for name in names)}


def test_variables_reach_the_embedded_cluster_but_not_those_of_a_rank_or_a_device(
    same_cluster, monkeypatch, tmp_path
):
    """The teacher of shared loaders is started by their service, and not by the program."""
    for name, value in {"FEED_SET": "a", "RANK": "3", "CUDA_VISIBLE_DEVICES": "7"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", str(tmp_path))
    monkeypatch.setattr("raydata_feed.loading.config._shared_loaders", {})
    monkeypatch.delenv("HOME")

    def load():
        return lambda batch: {"taught": [variables()["seen"]] * batch.num_rows}

    feed = numbers(2).map(variables).distill(rf.Teacher(load, "seen", version=1)).batch(2)
    with feed.loader(1, shared=True, rank=0, world_size=2) as loader:
        monkeypatch.setenv("FEED_CHANGED", "b")
        (batch,) = loader
    assert [*batch["seen"], *batch["taught"]] == ["a b - - -"] * 2


CURRICULUM = """
    import os
    import numpy as np
    import raydata_feed as rf
    import beside

    def add(row):
        return {"n": beside.scale(row["n"]) + SHIFT + int(os.environ.get("FEED_EXTRA", 0))}

    def run(readers):
        global SHIFT, SIGN
        SHIFT, SIGN, beside.SCALE, epochs = 0, 1, 1, []
        feed = rf.from_arrays({"n": np.arange(4)}).map(add).batch(2)
        with feed.loader(readers, collate=lambda batch: (SIGN * batch["n"]).tolist()) as loader:
            for change in CHANGES:
                exec(change, globals())
                epochs.append([n for batch in loader for n in batch])
        return epochs

    CHANGES = [
        "SHIFT = 5", "pass", "beside.SCALE = 10", "SHIFT = 0", "os.environ['FEED_EXTRA'] = '1'",
        "del os.environ['FEED_EXTRA']", "SIGN = -1",
    ]
    assert (got := run(2)) == run(0), got
    print([epoch[-1] for epoch in got])
"""


def test_each_epoch_sees_what_the_program_has_changed_since_the_last(tmp_path, same_cluster):
    write_script(tmp_path, "SCALE = 1\nscale = lambda n: n * SCALE", "beside.py")
    output = run_python(write_script(tmp_path, CURRICULUM), env=same_cluster).stdout
    assert output.splitlines()[-1] == "[8, 8, 35, 30, 31, 30, -30]"


def test_a_global_generator_that_is_imported_by_name_is_seeded_in_readers_too():
    torch = pytest.importorskip("torch")
    plain, of_numpy, generator = random.random, np.random.rand, torch.default_generator

    def draw(row):
        return {"a": plain(), "b": of_numpy(), "c": torch.rand(1, generator=generator).item()}

    def draws(num_workers):
        (batch,) = numbers(20).map(draw).batch(20).loader(num_workers)
        return [batch[name].tolist() for name in "abc"]

    assert draws(1) == draws(0)


def test_an_object_that_only_claims_to_be_a_module_is_passed_over(monkeypatch):
    class Library:  # The libraries that cffi puts into `sys.modules` are like this.
        __slots__ = ()
        __class__ = type(sys)

    monkeypatch.setitem(sys.modules, "a_library", Library())
    with numbers(4).map(lambda row: row).batch(4).loader(1) as loader:
        assert [batch["n"].tolist() for batch in loader] == [[0, 1, 2, 3]]


def test_any_container_of_a_lock_travels_part_by_part():
    class Slotted:
        __module__, __slots__ = "__main__", ("k", "lock")

        def __init__(self, k):
            self.k, self.lock = k, threading.Lock()

    def containers(k):
        long = dict.fromkeys(range(2000), k) | {"lock": threading.Lock()}
        return [long, (threading.Lock(), {"k": k}, k), Slotted(k)]

    own = containers(1)
    locks = own[0]["lock"], own[1][0], own[2].lock
    long, triple, slotted = Restorer().restored(own, Saver().save("VALUES", containers(2)))
    assert (long[1999], triple[1:], slotted.k) == (2, ({"k": 2}, 2), 2)
    assert (long["lock"], triple[0], slotted.lock) == locks


class Curriculum:
    epoch = 0

    def __len__(self):
        return 4

    def __getitem__(self, row):
        return {"n": self.epoch, "pid": os.getpid()}


def test_readers_start_again_only_when_a_data_set_or_a_closure_has_changed():
    data, scale, seen = Curriculum(), 1, []
    feed = rf.from_items(data).map(lambda row: {**row, "n": row["n"] * scale}).batch(4)
    with feed.loader(1) as loader:
        for data.epoch, scale in ((1, 1), (1, 1), (2, 1), (2, 10)):  # noqa: B007
            seen += [(batch["n"][0], batch["pid"][0]) for batch in loader]
            if len(seen) == 2:
                loader.resize(2)
        assert loader.stats(show=False)["readers"] == 2
    values, pids = zip(*seen, strict=True)
    assert values == (1, 1, 2, 20)
    assert pids[0] == pids[1] and len(set(pids)) == 3


def test_readers_do_not_start_again_if_they_would_cache_other_rows():
    shards, scale = [[1]], 1
    feed = rf.from_generator(lambda shard: [{"n": n} for n in shard], shards).cache()
    with feed.map(lambda row: {"n": row["n"] * scale}).batch(4).loader(1) as loader:
        shards[0].append(2)
        assert [batch["n"].tolist() for batch in loader] == [[1, 2]]
        shards[0].append(3)
        assert [batch["n"].tolist() for batch in loader] == [[1, 2]]
        scale = 2
        with pytest.raises(rf.ArgumentError, match="before and after cache"):
            list(loader)
