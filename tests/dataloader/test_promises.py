"""What `rf.DataLoader` adds to torch's: repeatable draws, saved state and surviving a crash."""

import json
import random
import weakref
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

import raydata_feed as rf
from raydata_feed.dataloader.held import held_generators
from tests.dataloader.data_sets import Augmented, AugmentedStream, KillOnce, Rows, plain


def steps(loader, count=None):
    return [plain(batch) for batch in islice(loader, count)]


def rows_of(loader):
    return [row for rows, _ in loader for row in rows.tolist()]


def seed_everything(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


@pytest.mark.slow
def test_the_draws_do_not_depend_on_the_workers(two_workers):
    def run(make):
        loader = make(Augmented(300), 4, True, generator=torch.Generator().manual_seed(1))
        return steps(loader), steps(loader, 5), steps(loader)

    assert run(two_workers) == run(rf.DataLoader)


MODULE_RNG = np.random.default_rng()


class Flip:
    """Like a transform of Albumentations or MONAI, it holds generators that nobody has seeded."""

    shared = np.random.RandomState()

    def __init__(self):
        self.rng, self.draw = np.random.default_rng(), random.Random().random

    def __call__(self):
        return [self.rng.random(), self.draw(), self.shared.rand(), MODULE_RNG.random()]


class Holding(Rows):
    def __init__(self, rows):
        self.rows, self.transforms, self.rng = rows, {"train": [Flip()]}, torch.Generator()

    def __getitem__(self, index):
        own = torch.rand((), generator=self.rng).item()
        return [own, *self.transforms["train"][0](), random.random()]


def seed_by_worker(worker):
    data.get_worker_info().dataset.datasets[0].rng = torch.Generator().manual_seed(worker)


@pytest.mark.slow
def test_the_generators_that_user_code_holds_do_not_depend_on_the_workers(two_workers):
    def loader_of(make):
        rng = random.Random()

        def collate(rows):
            return [rng.random(), *(number for row in rows for number in row)]

        dataset = data.ConcatDataset([Holding(20), *[Holding(2)] * 300])
        return make(dataset, 8, True, collate_fn=collate, worker_init_fn=seed_by_worker, seed=1)

    loader, before = loader_of(rf.DataLoader), MODULE_RNG.bit_generator.state
    first, state, second = steps(loader, 30), loader.state_dict(), list(loader)
    assert MODULE_RNG.bit_generator.state == before
    numbers = [number for batch in second for number in batch]
    assert len(set(numbers)) == len(numbers)
    other = loader_of(two_workers)
    assert (steps(other, 30), list(other)) == (first, second)
    (resumed := loader_of(rf.DataLoader)).load_state_dict(state)
    assert len(list(resumed)) == len(second) - 30 and list(resumed) == second


def test_looking_for_generators_loads_no_row_and_survives_any_attribute():
    class Lazy(list):
        def __iter__(self):
            pytest.fail("a row was loaded")

    dataset = Holding(1)
    dataset.odd = [Lazy([dataset]), weakref.proxy(Rows(1)), random.random, np.random.rand]
    dataset.odd += [torch.default_generator, [{"rng": None}] * 300 + [random.Random()]]
    assert len(held_generators(dataset=dataset)) == 5


def test_draws_differ_by_sample_epoch_rank_and_seed_and_leave_the_programs_alone():
    def drawn(seed, rank):
        sampler = data.DistributedSampler(range(20), 2, rank)
        loader = rf.DataLoader(Augmented(20), 3, sampler=sampler, seed=seed)
        return [number for _ in range(2) for _, x in loader for number in x.ravel().tolist()]

    seed_everything(0)
    expected = plain(Augmented(1)[0])
    seed_everything(0)
    numbers = drawn(0, 0) + drawn(0, 1) + drawn(1, 0)
    assert len(set(numbers)) == len(numbers) == 180
    assert plain(Augmented(1)[0]) == expected

    def orders(seed):
        loader = rf.DataLoader(Rows(30), shuffle=True, collate_fn=lambda _: random.random())
        torch.manual_seed(seed)
        return list(loader), list(loader)

    assert orders(0) == orders(0) != orders(1) and orders(0)[0] != orders(0)[1]


class Drawing:
    """It draws each index as it is asked for one."""

    def __init__(self, rng=None):
        self.rng = rng

    def __iter__(self):
        return (int((self.rng or np.random).random() * 11) for _ in range(11))


def test_a_samplers_order_follows_the_library_that_the_program_has_seeded():
    def order(numpy_seed, torch_seed):
        np.random.seed(numpy_seed), torch.manual_seed(torch_seed)
        return list(rf.DataLoader(range(11), None, sampler=Drawing()))

    assert order(0, 0) == order(0, 1) != order(1, 0)


def generator(seed):
    return torch.Generator().manual_seed(seed)


ORDERS = {
    "shuffle": lambda seed: {"shuffle": True},
    "generator": lambda seed: {"shuffle": True, "generator": generator(seed)},
    "weights": lambda seed: {"sampler": data.WeightedRandomSampler(range(1, 12), 11)},
    "distributed": lambda seed: {"sampler": data.DistributedSampler(range(11), 1, 0)},
    "global": lambda seed: {"sampler": Drawing()},
    "random": lambda seed: {"sampler": Drawing(random.Random(seed))},
    "numpy": lambda seed: {"sampler": Drawing(np.random.default_rng(seed))},
    "legacy": lambda seed: {"sampler": Drawing(np.random.RandomState(seed))},
    "iterable": lambda seed: {"dataset": AugmentedStream(11)},
}


@pytest.mark.parametrize("order", ORDERS)
def test_the_state_at_each_step_resumes_with_the_rest_of_the_run(make, order):
    def run(seed, state=None):
        seed_everything(seed)
        loader = make(**{"dataset": Augmented(11), "batch_size": 3, **ORDERS[order](seed)})
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        batches, states = [], [(0, loader.state_dict())]
        for epoch in range(states[0][1]["epoch"], 3):
            if order == "distributed":
                loader.sampler.set_epoch(epoch)
            for batch in loader:
                batches.append(plain(batch))
                states.append((len(batches), loader.state_dict()))
            states.append((len(batches), loader.state_dict()))
        return batches, states

    unbroken, states = run(0)
    assert len(set(map(str, unbroken))) == len(unbroken) >= 12
    for done, state in states[:8] if make is rf.DataLoader else states[2:8:3]:
        assert run(1, state)[0] == unbroken[done:], state


def test_state_loaded_in_a_loop_takes_effect_and_looks_up_no_earlier_row():
    looked_up = []
    loader = rf.DataLoader(range(9), None, collate_fn=lambda row: looked_up.append(row) or row)
    batches = iter(loader)
    state = list(islice(batches, 6)) and loader.state_dict()
    assert next(batches) == 6
    loader.load_state_dict(state)
    assert list(batches) == [6, 7, 8] and looked_up == [*range(7), 6, 7, 8]
    loader.load_state_dict(state)
    loader.set_epoch(1)
    assert list(loader) == list(range(9))


def test_one_ranks_state_resumes_other_ranks_and_never_gives_them_its_rows():
    def sharded(rank, ranks):
        sampler = data.DistributedSampler(range(24), ranks, rank)
        return rf.DataLoader(Augmented(24), 6 // ranks, sampler=sampler)

    saving = [sharded(0, 2), sharded(1, 2)]
    for loader in saving:
        loader.set_epoch(4)
    seen, state = (
        rows_of(islice(saving[0], 1)) + rows_of(islice(saving[1], 1)),
        saving[0].state_dict(),
    )
    for rank in range(3):
        (loader := sharded(rank, 3)).load_state_dict(state)
        seen += rows_of(loader)
    assert sorted(seen) == list(range(24))
    torch.seed()
    (alone := sharded(0, 1)).load_state_dict(state)
    assert sorted(rows_of(alone)) == sorted(seen[6:])


def test_ranks_that_differ_only_in_their_seeds_keep_them(monkeypatch):
    def loader_of(rank):
        monkeypatch.setattr("raydata_feed.dataloader.epochs._rank_of", lambda _: f"{rank} of 2")
        torch.manual_seed(rank)
        return rf.DataLoader(Augmented(24), 4, shuffle=True)

    batches = iter(first := loader_of(0))
    state = next(batches) and first.state_dict()
    with pytest.warns(rf.FeedWarning, match="rank 0 of 2"):
        (second := loader_of(1)).load_state_dict(state)
    rest = rows_of(second)
    assert len(rest) == 20 and rest != rows_of(batches)


def test_state_that_would_lead_to_other_rows_is_refused():
    def state_of(loader):
        return steps(loader, 2) and loader.state_dict()

    state = state_of(rf.DataLoader(range(9), 2, seed=1))
    for loader, given, message in [
        (rf.DataLoader(range(8), 2), state, r"len\(dataset\) is 8 here but was 9"),
        (rf.DataLoader(range(9), 3), state, "is 3 here but was 2"),
        (rf.DataLoader(range(9), 2, True), state, "sampler is RandomSampler"),
        (rf.DataLoader(range(9), 2, seed=2), state, "seed=1"),
        (rf.DataLoader(range(9), 2), {**state, "step": 3}, "was changed"),
        (rf.DataLoader(range(9), 2), {**state, "version": 2}, "upgrade"),
        (rf.DataLoader(range(9), 2), {"step": 1}, "not what"),
    ]:
        with pytest.raises(rf.StateError, match=message):
            loader.load_state_dict(given)

    loader = rf.DataLoader(range(9), sampler=[0, 1, 2, 3])
    loader.load_state_dict(state_of(rf.DataLoader(range(9), sampler=[1, 0, 2, 3])))
    with pytest.raises(rf.StateError, match="other indices"):
        list(loader)

    loader = rf.DataLoader(AugmentedStream(9))
    state = state_of(loader)
    loader.dataset.sample = lambda row: row
    loader.load_state_dict(state)
    with pytest.raises(rf.DataError, match="began with another batch"):
        list(loader)


def test_stored_state_still_resumes():
    stored = json.loads((Path(__file__).parent / "state_v1.json").read_text())
    loader = rf.DataLoader(range(12), 2, True, collate_fn=lambda rows: [*rows, random.random()])
    loader.load_state_dict(stored["state"])
    assert [list(loader), list(loader)] == stored["epochs"]


@pytest.mark.slow
@pytest.mark.parametrize("dataset", [Augmented(400), AugmentedStream(400)], ids=["map", "iterable"])
def test_a_killed_worker_changes_no_batch(two_workers, dataset, tmp_path):
    loader = two_workers(dataset, 4, collate_fn=KillOnce(302, tmp_path / "killed"), seed=0)
    deaths = loader.stats(show=False)["reader_deaths"]
    assert steps(loader) == steps(two_workers(dataset, 4, seed=0))
    assert loader.stats(show=False)["reader_deaths"] == deaths + 1
