"""State that an earlier release saved resumes in this one."""

import itertools
import json
import os
from pathlib import Path

import pytest

from tests.loading.stored_feeds import STORED, mixed_feeds, plain_feeds
from tests.processes import run_python
from tests.promises import rows_of

VERSION_1 = json.loads((STORED / "state_v1.json").read_text())


@pytest.fixture(scope="module")
def feeds(tmp_path_factory):
    return plain_feeds(tmp_path_factory.mktemp("stored")) | mixed_feeds()


def as_json(value):
    return json.loads(json.dumps(value, default=bytes.hex))


@pytest.mark.parametrize("name", VERSION_1)
def test_state_of_version_1_resumes_to_the_same_batches(feeds, name):
    loader, expected = feeds[name].loader(0), VERSION_1[name]["next"]
    loader.load_state_dict(VERSION_1[name]["state"])
    batches = itertools.islice(loader.cycle(), len(expected))
    assert as_json(list(map(rows_of, batches))) == expected


def test_every_feed_has_a_stored_state(feeds):
    assert feeds.keys() == VERSION_1.keys()


def test_no_digest_depends_on_the_name_of_a_private_class(tmp_path):
    code = """if True:
        import json, pathlib, sys
        import raydata_feed as rf
        from tests.loading.stored_feeds import mixed_feeds, plain_feeds

        def print_states():
            feeds = plain_feeds(pathlib.Path(sys.argv[1])) | mixed_feeds()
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
