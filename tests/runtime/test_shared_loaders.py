"""Which loaders of a job share a pool. The ranks take turns in this process, with no Ray."""

from contextlib import ExitStack
from functools import partial
from itertools import islice

import pytest

import raydata_feed as rf
from raydata_feed.loading import config
from raydata_feed.shipping.own_code import body_of
from raydata_feed.worker.compiler import compile_recipe
from tests.promises import epochs, numbers, record

TRAINING, HELD_OUT = numbers(24).shuffle().batch(4), numbers(8).batch(4)


@pytest.fixture
def rank(local_session, monkeypatch, tmp_path):
    """`rank[r](feed)` makes a shared loader, as the process of that rank would."""
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", str(tmp_path))
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)

    def make(number, made, feed, shared=True):
        monkeypatch.setattr("raydata_feed.loading.config._shared_loaders", made)
        options = {"rank": number, "world_size": 2, "shared": shared, "prefetch_bytes": 1}
        if number == 0:  # The ranks call from different lines.
            return loaders.enter_context(feed.loader(1, **options))
        return loaders.enter_context(feed.loader(num_workers=1, **options))

    with ExitStack() as loaders:
        yield [partial(make, number, {}) for number in range(2)]


def assert_reads(loader, feed):
    assert list(map(record, loader)) == epochs(feed, rank=loader.rank, world_size=2)


def times(factor, row):
    return {"n": row["n"] * factor}


def test_loaders_match_by_their_order_from_any_line_and_in_any_wrapper(rank, local_session):
    def wrapper(make, rows):
        return make(numbers(rows).map(lambda row: {"n": -row["n"]}).batch(4))

    feeds = [numbers(rows).map(lambda row: {"n": -row["n"]}).batch(4) for rows in (8, 12)]
    first = [rank[0](feed) for feed in feeds]
    second = [wrapper(rank[1], 8), wrapper(rank[1], 12)]
    for loaders, number in [(first, 0), (second, 1), (first, 1), (second, 0)]:
        assert_reads(loaders[number], feeds[number])
    assert len(local_session.pools) == 2


def test_named_loaders_match_in_any_order_and_disturb_no_others(rank, local_session):
    plan = [(TRAINING, "train"), (HELD_OUT, "validation"), (HELD_OUT, True)]
    assert_reads(rank[0](HELD_OUT, "only on rank 0"), HELD_OUT)
    for make, own in zip(rank, (plan, plan[::-1]), strict=True):
        for feed, shared in own:
            assert_reads(make(feed, shared), feed)
    assert len(local_session.pools) == 4


@pytest.mark.parametrize("shared", [True, "train"])
def test_loaders_that_are_built_anew_for_each_epoch_match_although_one_rank_is_ahead(
    rank, local_session, shared
):
    """Lightning does this with `reload_dataloaders_every_n_epochs`."""
    feeds = [numbers(8).shuffle(epoch).batch(4) for epoch in range(3)]
    for make in rank:
        for feed in feeds:
            with make(feed, shared) as loader:
                assert_reads(loader, feed)
    assert len(local_session.pools) == 3


@pytest.mark.parametrize("shared", [True, "train"])
@pytest.mark.parametrize(
    ("other", "text"),
    [
        (numbers(24).shuffle(1).batch(4), "other shuffle settings: seed=0 .*, not seed=1"),
        (numbers(24).shuffle().batch(6), "other batch settings"),
        (numbers(25).shuffle().batch(4), "other data settings"),
        (rf.from_arrays({"n": range(1, 25)}).shuffle().batch(4), "other content settings"),
    ],
    ids=["seed", "batch size", "length", "values"],
)
def test_ranks_whose_feeds_differ_get_an_error(rank, shared, other, text):
    assert_reads(first := rank[0](TRAINING, shared), TRAINING)
    with pytest.raises(rf.ArgumentError, match=f"rank 0 shares .*{text}.* same feed and seed"):
        next(iter(rank[1](other, shared)))
    assert len(list(first)) == 6


@pytest.mark.parametrize("first", [0, 1])
def test_a_loader_that_only_one_rank_makes_is_an_error_that_names_the_way_out(rank, first):
    rank[0](HELD_OUT)  # It is noticed even though it never starts.
    loaders = [make(TRAINING) for make in rank]
    assert_reads(loaders[first], TRAINING)
    with pytest.raises(rf.ArgumentError, match=r'only some ranks make.* shared="validation"'):
        next(iter(loaders[1 - first]))


def multiplier(factor):
    return lambda row: times(factor, row)


class Doubles:
    def __call__(self, row):
        return {"n": row["n"] * 2}


@pytest.mark.parametrize(
    "functions",
    [
        [partial(times, factor) for factor in (2, 3)],
        [multiplier(2), multiplier(3)],
        [lambda row: {"n": row["n"] * 2}, lambda row: {"n": row["n"] + 2}],
        [Doubles, type("Doubles", (), {"__call__": lambda self, row: row})],
    ],
    ids=["partial", "closure", "lambdas", "classes"],
)
def test_other_functions_give_a_rank_its_own_pool_and_under_a_name_an_error(
    rank, local_session, functions
):
    feeds = [numbers(8).map(function).batch(4) for function in functions]
    for make, feed in zip(rank, feeds, strict=True):
        assert_reads(make(feed), feed)
        assert_reads(make(TRAINING), TRAINING)
    assert len(local_session.pools) == 3
    assert_reads(rank[0](feeds[0], "train"), feeds[0])
    with pytest.raises(rf.ArgumentError, match=r"'train' with other functions.* collate="):
        next(iter(rank[1](feeds[1], "train")))


def test_the_order_of_a_set_of_constants_is_no_part_of_a_function():
    # The two collide in a small set, so their order in it follows that in the source.
    first, second = (eval(f"lambda n: n in {{{items}}}") for items in ("0, 8, 16", "16, 8, 0"))
    assert body_of(first) == body_of(second) != body_of(eval("lambda n: n in {0, 8, 24}"))


@pytest.mark.parametrize("shared", [" ", 2, 1.0, b"train", ["train"]])
def test_shared_must_be_true_or_a_name(rank, shared):
    with pytest.raises(rf.ArgumentError, match="shared must be True, False or a name"):
        rank[0](TRAINING, shared)


def test_the_ranks_start_a_new_service_when_theirs_has_died(rank, local_session):
    steps = zip(*(map(record, make(TRAINING)) for make in rank), strict=True)
    got = list(islice(steps, 1))
    local_session.kill(*local_session.services.values())
    got += steps
    for number in range(2):
        assert [step[number] for step in got] == epochs(TRAINING, rank=number, world_size=2)
    assert len(local_session.pools) == 2


@pytest.mark.parametrize("shared", [True, "train"])
def test_a_rank_with_a_further_step_gets_an_error(rank, shared):
    assert_reads(rank[0](TRAINING, shared), TRAINING)
    with pytest.raises(rf.ArgumentError, match=r"other steps? settings: .*, not filter\(bool\)"):
        next(iter(rank[1](numbers(24).shuffle().filter(bool).batch(4), shared)))


def test_a_teacher_that_only_one_rank_has_made_shifts_no_other_teachers_name(monkeypatch):
    def names(*versions):
        monkeypatch.setattr(config, "_shared_teachers", {})
        feeds = [numbers(4).distill(rf.Teacher(dict, "n", version=v)) for v in versions]
        return [n for f in feeds for n in config._teacher_names(compile_recipe(f._recipe)).values()]

    held_out, training, twin = names("held out", "training", "training")
    assert names("training") == [training] and len({held_out, training, twin}) == 3
