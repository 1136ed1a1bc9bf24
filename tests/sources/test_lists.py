"""A list of items as the readers get it."""

import pickle

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed.steps.fetch import Items
from raydata_feed.steps.lists import PlainList
from tests.promises import epochs

PLAIN = {
    "numbers": lambda n: (n, n / 2, n % 2 == 0, np.float32(n), np.uint8(n % 200)),
    "strings": lambda n: {"text": "é" * (n % 3), "data": b"\0" * (n % 4)},
    "arrays": lambda n: (np.full((2, 3), n, "i2"), np.full((n % 4, 2), n, "f4")),
    "lists": lambda n: {"ids": list(range(n % 5)), "pair": [0.5, float(n)]},
}
OTHERS = {
    "ints and floats": lambda n: (n if n % 2 else n / 4,),
    "keys in two orders": lambda n: {"a": n, "b": 1} if n % 2 else {"b": 2, "a": n},
    "huge": lambda n: (2**70 + n,),
    "two dtypes": lambda n: (np.ones(2, "f4" if n % 2 else "f8"),),
    "a lone surrogate": lambda n: ("\ud800",),
    "nested": lambda n: ([[n], []],),
}


@pytest.mark.parametrize("name", PLAIN | OTHERS)
def test_items_arrive_with_their_values_and_types(name):
    items = list(map((PLAIN | OTHERS)[name], range(12)))
    arrived = pickle.loads(pickle.dumps(Items(items))).items
    assert isinstance(arrived, PlainList) == (name in PLAIN)
    assert [repr(arrived[row]) for row in range(len(arrived))] == list(map(repr, items))


def test_readers_make_the_same_batches_of_plain_lists_as_the_driver():
    def item(n):
        numbers, arrays = PLAIN["numbers"](n), PLAIN["arrays"](n)
        named = dict(zip("abcdefg", numbers + arrays, strict=True))
        return named | PLAIN["strings"](n) | PLAIN["lists"](n)

    def doubled(row):
        row["f"] *= 2
        return row

    items = rf.from_items(list(map(item, range(1300))))
    for feed in (items, items.filter(lambda row: row["a"] % 7).map(doubled)):
        feed = feed.shuffle().batch(650)
        assert epochs(feed, 2, 1) == epochs(feed, 2)
