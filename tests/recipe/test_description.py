import numpy as np

import raydata_feed as rf
from tests.teachers.echo import Spy


def rows():
    return rf.from_arrays({"n": np.arange(100)})


def tokenize(row):
    return {"ids": [1] * (int(row["n"]) % 5 + 1), "text": "a"}


def test_a_feed_prints_its_steps_in_the_order_in_which_they_act_and_its_fields():
    assert str(rows().map(tokenize).take(50).shuffle(seed=3).batch(8)).splitlines() == [
        "Feed of 50 rows",
        "  from_arrays",
        "  take(50)",
        "  shuffle(seed=3)",
        "  map(tokenize)",
        "  batch(8)",
        "Fields",
        '  ids   rf.sequence("int64")',
        "  text  rf.text()",
    ]
    assert str(rows().filter(len).take(5).filter(bool).batch(budget=9, weight=len)).startswith(
        "Feed of an unknown number of rows\n  from_arrays\n  filter(len)\n  take(5)\n"
        "  filter(bool)\n  batch(budget=9, weight=len)\n"
    )


def test_a_packed_mix_prints_each_of_its_feeds():
    parts = [part.map(tokenize).select("ids") for part in rows().split([0.8, 0.2])]
    assert str(rf.mix(parts, [1, 3]).pack("ids", 16)).splitlines()[1:11] == [
        "  mix",
        "    25 rows of from_arrays",
        "      subset or split, 80 rows",
        "      map(tokenize)",
        "      select(ids)",
        "    75 rows of from_arrays",
        "      subset or split, 20 rows",
        "      map(tokenize)",
        "      select(ids)",
        "  pack(ids, 16)",
    ]


def test_printing_loads_no_teacher(tmp_path):
    spy = Spy(tmp_path)
    feed = rows().distill(spy.teacher())
    assert 'distill(load_echo)\nFields\n  n  rf.dense("int64")\nFields from distill' in str(feed)
    assert "feed.schema" in str(rf.mix([feed, feed], [1, 1])) and not spy.loads.values()
    assert "echo" in feed.schema and str(feed).endswith('echo  rf.dense("float32", (2,))')


def test_a_notebook_gets_steps_fields_and_errors_escaped():
    def fail(row):
        raise ValueError("<i>")

    feed = rf.from_arrays({"<b>&": [1]}).select("<b>&")
    html = feed._repr_html_()
    assert "select(&lt;b&gt;&amp;)" in html and "<code>&lt;b&gt;&amp;</code>" in html
    assert "rf.dense(&quot;int64&quot;)" in html and "<b>&" not in html
    assert "map(fail)" in str(feed.map(fail)) and "ValueError('<i>')" in str(feed.map(fail))
    assert "&lt;i&gt;" in feed.map(fail)._repr_html_()
