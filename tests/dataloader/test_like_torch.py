"""`rf.DataLoader` does what torch's does, with and without workers."""

import copy
import inspect
import itertools
import os
import pickle
import random
import re
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils import data

import raydata_feed as rf
from raydata_feed.dataloader.workers import Readers
from raydata_feed.scheduler.stats import StatsReport
from tests.dataloader.data_sets import (
    SAMPLES,
    UNSTACKABLE,
    Augmented,
    InBulk,
    Rows,
    Stream,
    plain,
    transposed,
)
from tests.processes import run_python

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
SCALE = 1


def random_case(seed):
    """Return a data set and arguments. Equal seeds give equal ones, with their own generators."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    kind, rows = rng.choice(list(SAMPLES)), rng.randint(1, 40)
    dataset = InBulk(rows) if rng.random() < 0.15 else Rows(rows, kind)
    size = rng.choice([None, 1, 3, 8, 64])
    batching = {"batch_size": size, "drop_last": bool(size) and rng.random() < 0.4}
    uneven = [rng.choices(range(rows), k=rng.randint(1, 5)) for _ in range(rng.randint(0, 9))]
    options = rng.choice(
        [
            batching,
            {**batching, "shuffle": True, "generator": generator},
            {**batching, "sampler": torch.randperm(rows, generator=generator)},
            {**batching, "sampler": data.WeightedRandomSampler([1] * rows, 9, True, generator)},
            {**batching, "sampler": data.RandomSampler(dataset, True, 70, generator)},
            {**batching, "sampler": data.DistributedSampler(dataset, 3, rng.randrange(3))},
            {"batch_sampler": uneven},
        ]
    )
    if kind in UNSTACKABLE and options.get("batch_size", 1):
        options["collate_fn"] = transposed
    return dataset, options


def epochs_of(loader):
    epochs = []
    for epoch in range(2):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        epochs.append(plain(list(loader)))
    return len(loader), epochs


def test_a_map_style_data_set_gives_torchs_batches(make):
    for seed in range(60 if make is rf.DataLoader else 10):
        (dataset, options), (_, same) = random_case(seed), random_case(seed)
        expected = epochs_of(data.DataLoader(dataset, **options))
        assert epochs_of(make(dataset, **same)) == expected, seed


def test_an_iterable_data_set_gives_torchs_batches_in_torchs_turns(make):
    cases = [(50, "nested", 4, False), (50, "tuples", 4, True), (7, "named", None, False)]
    for rows, kind, size, drop_last in [*cases, (1, "large", 2, False), (0, "tuples", 2, False)]:
        ours = make(Stream(rows, kind), size, drop_last=drop_last)
        theirs = data.DataLoader(
            ours.dataset, size, num_workers=ours.num_workers, drop_last=drop_last
        )
        assert plain(list(ours)) == plain(list(ours)) == plain(list(theirs))
    with pytest.raises(TypeError, match="has no len"):
        len(ours)


def test_the_arguments_attributes_and_refusals_are_torchs():
    ours, theirs = (inspect.signature(kind).parameters for kind in (rf.DataLoader, data.DataLoader))
    for mine, torchs in zip(ours.values(), theirs.values(), strict=False):
        assert (mine.name, mine.kind, mine.default) == (torchs.name, torchs.kind, torchs.default)
    assert ours.keys() - theirs.keys() <= {"seed", "device", "in_order"}
    arguments = range(9), 2, False, range(5)
    loader, expected = rf.DataLoader(*arguments), vars(data.DataLoader(*arguments))
    assert all(getattr(loader, n) == v for n, v in expected.items() if n != "batch_sampler")
    assert len(iter(loader)) == len(loader) == 3 and isinstance(loader, data.DataLoader)
    for copied in copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)):
        assert plain(list(copied)) == plain(list(loader))
    for wrong in [
        {"shuffle": True, "sampler": [0]},
        {"batch_size": 0},
        {"num_workers": -1},
        {"seed": -1},
        {"seed": 1, "generator": torch.Generator()},
    ]:
        with pytest.raises(ValueError):
            rf.DataLoader(range(3), **wrong)
    with pytest.raises(rf.ArgumentError, match="a Feed is no data set"):
        rf.DataLoader(rf.from_arrays({"x": [1]}))


def test_it_takes_as_many_draws_from_torchs_generator_as_torchs_does():
    def after(kind, **options):
        torch.manual_seed(0)
        loader = kind(range(9), 2, **options)
        return list(loader) and list(loader) and torch.rand(()).item()

    for options in {}, {"shuffle": True}, {"shuffle": True, "generator": torch.Generator()}:
        assert after(rf.DataLoader, **options) == after(data.DataLoader, **options)


class OddError(Exception):
    def __init__(self, row, why):
        super().__init__(f"row {row} is {why}")


class Faulty(Rows):
    def __getitem__(self, index):
        if index in (21, 22):
            raise OddError(index, "bad") if index == 21 else StopIteration
        return index


def test_an_error_comes_in_place_of_its_batch_and_the_loop_can_go_on(make):
    loader = make(Faulty(26), 2)
    batches = iter(loader)
    assert torch.cat([next(batches) for _ in range(10)]).tolist() == list(range(20))
    with pytest.raises(OddError, match=r"(?s)row 21 is bad.*indices \[20, 21\]"):
        next(batches)
    assert loader.state_dict()["step"] == 10
    with pytest.raises(rf.ReaderError, match="StopIteration"):
        next(batches)
    assert [batch.tolist() for batch in batches] == [[24, 25]]

    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(make(range(9), None, sampler=(6 // n for n in (3, 2, 0))))
    assert seen == [2, 3]


def test_samplers_may_be_endless_give_any_key_or_fill_one_list(make):
    endless = make(range(5), 2, sampler=itertools.cycle(range(5)))
    assert torch.cat(list(itertools.islice(endless, 50))).tolist() == list(range(5)) * 20
    assert list(make({"a": 1, ("b", 2): 3}, None, sampler=[("b", 2), "a"])) == [3, 1]

    def refilled(batch):
        for batch[0] in range(40):
            yield batch

    assert torch.cat(list(make(range(40), batch_sampler=refilled([0])))).tolist() == list(range(40))


def test_loops_that_overlap_do_not_disturb_each_other():
    loader = rf.DataLoader(range(4), None)
    assert [(a, b) for a in loader for b in loader] == list(itertools.product(range(4), repeat=2))


class Changing:
    def __init__(self):
        self.labels = [{"y": 0} for _ in range(1000)]
        self.pixels, self.offset = np.zeros((1000, 2000), np.uint8), 0

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return (self.labels[index]["y"] + int(self.pixels[index, 7]) + self.offset) * SCALE


def test_each_loop_sees_what_the_program_has_changed(make, monkeypatch):
    loader = make(dataset := Changing(), 100)

    def total():
        return int(sum(batch.sum() for batch in loader))

    assert total() == 0
    dataset.labels[617]["y"] = 1
    assert total() == 1
    dataset.pixels[333, 7] = 10
    assert total() == 11
    dataset.offset = 1
    assert total() == 1011
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 2)
    assert total() == 2022
    loader.collate_fn = lambda samples: torch.tensor(len(samples))
    assert total() == 1000


class Writing(Rows):
    def __init__(self):
        self.rows, self.boxes, self.starts = 4, np.ones((4, 2**16)), []

    def __getitem__(self, index):
        self.boxes[index] *= 2
        info = data.get_worker_info()
        assert info.dataset is self and info.num_workers == 2 and set(self.starts) == {info.id}
        return self.boxes[index, 0], len(self.starts), os.getpid(), info.id


def note_start(worker):
    data.get_worker_info().dataset.starts.append(worker)


@pytest.mark.slow
def test_each_worker_has_a_process_and_a_copy_of_its_own(two_workers):
    loader = two_workers(Writing(), None, worker_init_fn=note_start, collate_fn=tuple)
    rows = [*loader, *loader]
    assert {row[:2] for row in rows} == {(2, 1)}
    assert len({row[2:] for row in rows}) == len({row[2] for row in rows})

    class Counting(data.IterableDataset):
        loops = 0

        def __iter__(self):
            self.loops += 1
            info = data.get_worker_info()
            yield self.loops, os.getpid(), info.seed - info.id

    for is_persistent in False, True:
        loader = two_workers(Counting(), None, persistent_workers=is_persistent)
        loops, processes, seeds = zip(*loader, *loader, strict=True)
        assert loops == (1, 1, 1 + is_persistent, 1 + is_persistent)
        assert len(set(processes)) == 2 and seeds[0] == seeds[1] != seeds[2] == seeds[3]


@pytest.mark.slow
def test_workers_own_their_batches_and_report_what_they_cannot_do(two_workers, tmp_path):
    buffer = torch.zeros(2**16)
    batches = list(two_workers(range(30), None, collate_fn=lambda row: buffer.fill_(row)))
    assert [int(batch.add_(1).max()) for batch in batches] == list(range(1, 31))

    with pytest.raises(TypeError, match=r"cannot be pickled for the workers.*lock"):
        list(two_workers([threading.Lock()]))

    def held_up(row):
        while row == 1 and not (tmp_path / "go").exists():
            threading.Event().wait(0.01)
        return row

    batches = iter(two_workers(range(1, 4), None, collate_fn=held_up, timeout=0.2))
    with pytest.raises(TimeoutError, match="making steps 0"):
        next(batches)
    (tmp_path / "go").touch()
    batches._workers._timeout = None
    assert list(batches) == [1, 2, 3]


@pytest.mark.slow
def test_workers_have_the_settings_of_libraries_that_a_fork_would_have(two_workers, monkeypatch):
    def settings(row):
        from PIL import ImageFile

        return ImageFile.LOAD_TRUNCATED_IMAGES, torch.zeros(1).dtype

    loader = two_workers([0], collate_fn=settings)
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    torch.set_default_dtype(torch.float64)
    try:
        assert list(loader) == [(True, torch.float64)]
    finally:
        torch.set_default_dtype(torch.float32)
    assert list(loader) == [(True, torch.float32)]


def test_device_and_stats():
    loader = rf.DataLoader(Augmented(10), 4, sampler=iter(range(10)), device="meta")
    assert [(x.device.type, y.shape[0]) for x, y in loader] == [("meta", n) for n in (4, 4, 2)]
    loader.close()
    figures = loader.stats(show=False)
    assert (figures["steps"], figures["rows"]) == (3, 10)
    assert {"dataset(Augmented)", "collate_fn"} <= figures["reader_seconds"].keys()


@pytest.mark.parametrize("stage", ["transfer", "gathering", "dataset(Rows)", "collate_fn"])
@pytest.mark.parametrize("wait", ["waiting for blocks", "transfer", "device copy", "the rest"])
def test_the_advice_names_only_its_own_arguments(stage, wait):
    workers = Readers(2, {"feed": "Rows", "rank": "0"}, None)
    workers.report = StatsReport(seconds={stage: 1.0}, active_seconds=9.0, readers=2)
    workers.counters.steps, workers.counters.wait_seconds = 9, 9.0
    workers.counters.parts |= {} if wait == "the rest" else {wait: 9.0}
    verdict = workers.figures()["verdict"]
    workers.close()
    known = {*inspect.signature(rf.DataLoader).parameters, "__getitems__"}
    assert verdict.startswith("The limit is") and "select" not in verdict
    assert set(re.findall(r"\w+_\w+", verdict)) <= known


def test_all_names_can_be_imported_without_torch():
    code = "import sys; sys.modules['torch'] = None; from raydata_feed import *; Feed"
    run_python("-c", code)
    assert "DataLoader" in rf.__all__


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA device")
def test_pin_memory(make):
    assert all(x.is_pinned() for x, _ in make(Rows(9), 2, pin_memory=True))


def test_a_feeds_batch_says_that_it_is_no_tuple_and_no_list_of_samples():
    feed = rf.from_arrays({"x": [1, 2], "y": [3, 4]}).batch(2)
    with pytest.raises(TypeError, match=r"take batch\['x'\], batch\['y'\]"):
        for _x, _y in feed.loader(0):
            pass
    with pytest.raises(rf.SchemaError, match="in place of collate=default_collate"):
        list(feed.loader(0, collate=data.default_collate))
    (batch,) = feed.loader(0)
    with pytest.raises(TypeError, match="unpacking"):
        _first, *_rest = batch
    with pytest.raises(KeyError, match=r"^'z'$"):
        batch["z"]
    names = [name for name in batch]  # noqa: C416
    assert names == [*batch] == list(dict(batch)) == list(dict(**batch)) == ["x", "y"]
