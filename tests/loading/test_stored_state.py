"""State that an earlier release saved resumes in this one."""

import itertools
import json
import os
from pathlib import Path

import pytest

import raydata_feed as rf
from tests.loading.long_documents import documents, packed_feeds
from tests.loading.stored_feeds import STORED, checksum_of, later_feeds, mixed_feeds, plain_feeds
from tests.processes import run_python
from tests.promises import numbers, record, rows_of
from tests.samples import random_mix

VERSIONS = {n: json.loads((STORED / f"state_v{n}.json").read_text()) for n in (1, 2)}
MIXES = json.loads((STORED / "mixes_v1.json").read_text())
PACKS = json.loads((STORED / "packs_v1.json").read_text())


@pytest.fixture(scope="module")
def feeds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    return plain_feeds(folder) | later_feeds(folder) | mixed_feeds()


def as_json(value):
    return json.loads(json.dumps(value, default=bytes.hex))


@pytest.mark.parametrize(("version", "name"), [(n, name) for n in VERSIONS for name in VERSIONS[n]])
def test_stored_state_resumes_to_the_same_batches(feeds, version, name):
    loader, stored = feeds[name].loader(0), VERSIONS[version][name]
    loader.load_state_dict(stored["state"])
    batches = itertools.islice(loader.cycle(), len(stored["next"]))
    assert as_json(list(map(rows_of, batches))) == stored["next"]


def test_every_feed_has_a_stored_state_of_this_version(feeds):
    assert feeds.keys() == VERSIONS[numbers(1).batch(1).loader(0).state_dict()["version"]].keys()


@pytest.mark.parametrize("stored", MIXES, ids=lambda stored: str(stored["seed"]))
def test_a_mix_ends_the_epoch_of_a_version_1_state_as_it_began_and_then_is_like_any_other(stored):
    check_rest_of_epoch(random_mix(stored["seed"], stored["scale"]), stored)


@pytest.mark.parametrize("stored", PACKS, ids=lambda stored: stored["name"])
def test_pack_parts_long_sequences_only_after_the_epoch_of_a_version_1_state(stored):
    check_rest_of_epoch(packed_feeds()[stored["name"]], stored)


def test_the_length_of_a_version_1_epoch_is_that_of_its_own_spans():
    state = next(stored["state"] for stored in PACKS if stored["name"] == "packed")
    state = state | {"feed": state["feed"] | {"batch": "size=1 drop_last=False"}}
    with documents(700).shuffle(1).pack("ids", 8).batch(1).loader(0) as loader:
        unbroken = len(loader)
        loader.load_state_dict(state | {"step": state["place"]})
        assert unbroken != len(loader) == loader.step + sum(1 for _ in loader)


def check_rest_of_epoch(feed, stored):
    """The release has recorded a checksum of each batch in the rest of the epoch."""
    loader, epoch, rest, states = feed.loader(0), stored["state"]["epoch"], [], []
    loader.load_state_dict(stored["state"])
    for batch in loader:
        rest.append(checksum_of(batch))
        states.append(loader.state_dict())
    assert rest == stored["rest"]
    following = record(feed.batch_at(0, epoch + 1))
    assert record(next(iter(loader))) == following
    loader = feed.loader(0)
    loader.load_state_dict(as_json(states[len(states) // 2]))
    assert list(map(checksum_of, loader)) == rest[len(states) // 2 + 1 :]
    assert record(next(iter(loader))) == following


def test_state_of_version_1_is_still_refused_for_another_feed(feeds):
    with pytest.raises(rf.StateError, match="seed=2"):
        numbers(100_000).shuffle(3).batch(5).loader(0).load_state_dict(
            VERSIONS[1]["large arrays"]["state"]
        )
    for name, entry in (("mixed", "feed 1"), ("mixed", "mix"), ("tar", "data")):
        state = VERSIONS[1][name]["state"]
        with pytest.raises(rf.StateError, match=f"another feed: {entry}"):
            feeds[name].loader(0).load_state_dict(state | {"feed": state["feed"] | {entry: "x"}})


def test_no_digest_depends_on_the_name_of_a_private_class(tmp_path):
    code = """if True:
        import json, pathlib, sys
        import raydata_feed as rf
        from tests.loading.stored_feeds import later_feeds, mixed_feeds, plain_feeds

        def print_states():
            feeds = plain_feeds(folder := pathlib.Path(sys.argv[1]))
            feeds |= later_feeds(folder) | mixed_feeds()
            print(json.dumps([feed.loader(0).state_dict() for feed in feeds.values()]))

        print_states()
        for name, module in list(sys.modules.items()):
            for kind in vars(module).values() if name.startswith("raydata_feed.") else ():
                if isinstance(kind, type) and kind.__module__ == name:
                    if kind.__name__ not in rf.__all__:
                        kind.__name__ = kind.__qualname__ = "Renamed"
        print_states()
    """
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    before, after = run_python("-c", code, tmp_path, env=environment).stdout.splitlines()
    assert json.loads(before) == json.loads(after)
