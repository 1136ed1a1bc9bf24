import gzip
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import raydata_feed as rf
from tests.promises import check_promises, read

GIN = "3\n3 7\n5 2 1 2 0.5\n9 1 0 1.5\n5 1 0 2.5\n0 -1\n1 7\n6 0 3.5\n"
TU = {
    "A": "1, 2\n2, 1\n4, 4\n1, 3\n3, 1\n",
    "graph_indicator": "1\n1\n1\n3\n",
    "graph_labels": "7\n-1\n7\n",
    "node_labels": "5\n9\n5\n6\n",
    "node_attributes": "0.5, 1\n1.5, 2\n2.5, 3\n3.5, 4\n",
    "edge_labels": "1\n1\n3\n2\n2\n",
    "edge_attributes": "1\n2\n3\n4\n5\n",
}


def gin(folder, text=GIN):
    (folder / "a.txt").write_bytes(text.encode())
    return folder / "a.txt"


def tu(folder, change=str, **parts):
    (folder / "tu").mkdir(exist_ok=True)
    for name, text in (TU | parts).items():
        if text is not None:
            (folder / "tu" / f"SET_{name}.txt").write_bytes(change(text).encode())
    (folder / "tu" / "SET_label_readme.txt").write_text("Notes.")
    return folder / "tu"


def test_a_gin_file(tmp_path):
    assert read(rf.read_graphs(gin(tmp_path))) == {
        "graph": [
            (
                3,
                [[0, 1], [0, 2], [1, 0], [2, 0]],
                {"tag": [0, 2, 0], "attr": [[0.5], [1.5], [2.5]]},
                {},
            ),
            (0, [], {"tag": [], "attr": []}, {}),
            (1, [], {"tag": [1], "attr": [[3.5]]}, {}),
        ],
        "label": [1, 0, 1],
    }
    raw = read(rf.read_graphs(gin(tmp_path), renumber=False))
    assert raw["label"] == [7, -1, 7] and raw["graph"][0][2]["tag"] == [5, 9, 5]


def test_a_tu_data_set(tmp_path):
    rows = read(rf.read_graphs(tu(tmp_path)))
    assert rows["label"] == [1, 0, 1] and rows["graph"][1][:2] == (0, [])
    assert rows["graph"][0] == (
        3,
        [[0, 1], [1, 0], [0, 2], [2, 0]],
        {"tag": [0, 2, 0], "attr": [[0.5, 1], [1.5, 2], [2.5, 3]]},
        {"edge_label": [0, 0, 1, 1], "edge_attr": [[1], [2], [4], [5]]},
    )
    assert rows["graph"][2][:2] == (1, [[0, 0]])


def test_a_tu_data_set_for_regression(tmp_path):
    folder = tu(tmp_path, graph_labels=None, graph_attributes="0.5\n1\n2\n")
    assert read(rf.read_graphs(folder))["label"] == [0.5, 1, 2]


def test_self_loops_and_one_hot_features(tmp_path):
    first, _, last = read(rf.read_graphs(tu(tmp_path), self_loops=True, one_hot="degrees"))["graph"]
    assert first[1][4:] == [[0, 0], [1, 1], [2, 2]] and last[1] == [[0, 0]]
    assert (
        first[3]["edge_label"] == [0, 0, 1, 1, 3, 3, 3] and first[3]["edge_attr"][4:] == [[0]] * 3
    )
    assert first[2]["x"] == [[0, 0, 1], [0, 1, 0], [0, 1, 0]]
    first, *_ = read(rf.read_graphs(gin(tmp_path), one_hot="tags", renumber=False))["graph"]
    assert first[2]["x"] == [[1, 0, 0], [0, 0, 1], [1, 0, 0]]


SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n\n"),
    "trailing spaces": lambda text: text.replace("\n", " \t \n"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "no last line end": str.rstrip,
    "byte order mark": lambda text: "\ufeff" + text,
}


@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them_read_like_clean_ones(way, tmp_path):
    clean = [rf.read_graphs(path) for path in (gin(tmp_path), tu(tmp_path))]
    saved = [
        rf.read_graphs(path) for path in (gin(tmp_path, SAVED[way](GIN)), tu(tmp_path, SAVED[way]))
    ]
    assert list(map(read, saved)) == list(map(read, clean))


def test_packed_files_other_encodings_and_several_files(tmp_path):
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(b"1\n1 9\n4 0 1\n"))
    assert read(rf.read_graphs([gin(tmp_path), tmp_path / "b.txt.gz"]))["label"] == [1, 0, 1, 2]
    with pytest.raises(rf.SchemaError, match="read the two apart"):
        rf.read_graphs([gin(tmp_path), tu(tmp_path)])
    (tmp_path / "a.txt").write_text(GIN, "utf-16")
    assert rf.read_graphs(tmp_path / "a.txt", encoding="utf-16").num_rows == 3
    with pytest.raises(rf.DataError, match="pass encoding="):
        rf.read_graphs(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3\n3 7", "4\n3 7", "line 1 .* promises 4 graphs, but the file ends at line 8"),
        ("3\n3 7", "2\n3 7", "line 7 .* comes after the 2 graphs"),
        ("3\n3 7", "3 7", "line 1 .* only the number of graphs"),
        ("3 7\n", "2 7\n", "line 5 .* must start graph 1 .* line 2 may be miscounted"),
        ("1 7\n", "2 7\n", "line 7 .* gives graph 2 2 nodes, but the file ends after 1"),
        ("9 1 0", "9 2 0", "line 4 .* needs 2 neighbour"),
        ("9 1 0", "\n9 1 3", "line 5 .* the neighbour 3, but its graph has 3 nodes"),
        ("9 1 0", "9 1 -1", "line 4 .* the neighbour -1"),
        ("9 1 0", "9 1 0.5", "line 4 .* 0.5 for a neighbour"),
        ("9 1 0", "C 1 0", "line 4 .* 'C', which is not a number"),
        ("0 1.5", "0 1e300", "line 4 .* too large for float32"),
        (GIN, "\n", "is empty"),
    ],
)
def test_a_faulty_gin_file_names_the_line(old, new, message, tmp_path):
    with pytest.raises(rf.DataError, match=message):
        rf.read_graphs(gin(tmp_path, GIN.replace(old, new)))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"A": TU["A"][:-4]}, "line 5 of .*SET_A.txt has 1 number.* may be cut"),
        ({"A": TU["A"][:-5]}, "5 lines for the 4 edges .*SET_A.txt may be cut after line 4"),
        ({"A": "1, 5\n"}, "line 1 of .*SET_A.txt names node 5, .* the nodes 1 to 4"),
        ({"A": "\n0, 1\n"}, "line 2 .* names node 0"),
        ({"A": "1, 2\n3, 4\n"}, "line 2 .* joins a node of graph 1 to one of graph 3"),
        ({"graph_labels": "7\n1\n"}, "line 4 of .*indicator.txt names graph 3"),
        ({"node_labels": "1\n"}, "1 lines for the 4 nodes"),
        ({"node_attributes": "1, 2\n3\n4, 5\n6, 7\n"}, "line 2 of .*attributes.txt has 1 number"),
        ({"graph_indicator": None}, "SET_graph_indicator.txt is missing"),
        ({"graph_labels": None}, "SET_graph_labels.txt is missing"),
    ],
)
def test_a_faulty_tu_file_names_the_line(parts, message, tmp_path):
    with pytest.raises(rf.DataError, match=message):
        rf.read_graphs(tu(tmp_path, **parts))


@pytest.mark.parametrize("is_directed", [False, True])
def test_a_cut_that_no_count_shows_is_noticed_by_the_graphs_before_it(is_directed, tmp_path):
    """Each of the 14 graphs is a path of three nodes."""
    pairs = [(n + k, n + k + 1) for n in range(1, 43, 3) for k in (0, 1)]
    lines = [f"{a}, {b}\n" for pair in pairs for a, b in [pair, pair[::-1]][: 2 - is_directed]]
    parts = dict.fromkeys(TU) | {
        "graph_indicator": "".join(f"{n}\n" * 3 for n in range(1, 15)),
        "graph_labels": "0\n" * 14,
    }
    assert rf.read_graphs(tu(tmp_path, **parts | {"A": "".join(lines)})).num_rows == 14
    for kept in range(len(lines) * 10 // 14, len(lines)):
        folder = tu(tmp_path, **parts | {"A": "".join(lines[:kept])})
        with pytest.raises(rf.DataError, match=r"SET_A.txt seems to be cut.* whole=True"):
            rf.read_graphs(folder)
        assert rf.read_graphs(folder, whole=True).batch(14).batch_at(0)["graph"].num_edges == kept


def test_a_gin_file_that_is_cut_inside_its_last_number(tmp_path):
    star = "12 0\n" + "0 0\n" * 10 + "0 1 11\n0 1 10\n"
    assert rf.read_graphs(gin(tmp_path, ("10\n" + star * 10)[:-1])).num_rows == 10
    with pytest.raises(rf.DataError, match="seems to be cut"):
        rf.read_graphs(gin(tmp_path, ("10\n" + star * 10)[:-2]))


def test_any_damage_gives_graphs_or_our_error(tmp_path):
    rng, refused = random.Random(0), 0

    def damaged(text):
        at = rng.randrange(len(text))
        new = rng.choice(["", "\n", " ", "-", "9", "1e300", "nan", "inf", "\0", "."])
        return text[:at] + new + text[at + rng.choice([0, 1, 2, 99]) :]

    for _ in range(200):
        part = rng.choice(list(TU))
        for path in (gin(tmp_path, damaged(GIN)), tu(tmp_path, **{part: damaged(TU[part])})):
            try:
                assert rf.read_graphs(path, self_loops=True, one_hot="tags").num_rows
            except rf.FeedError:
                refused += 1
    assert 200 < refused < 400


def test_the_public_data_sets_have_their_published_counts(graph_data):
    def outline(name):
        rows = read(rf.read_graphs(graph_data / name))
        return [(*(g[0], len(g[1])), label) for g, label in zip(*rows.values(), strict=True)]

    from_gin, from_tu, proteins = map(
        outline, ["gin/MUTAG", "tu/MUTAG", "gin/PROTEINS/PROTEINS.txt"]
    )
    assert Counter(from_gin) == Counter(from_tu) and (from_gin[0], from_tu[0]) == (
        (23, 54, 1),
        (17, 38, 1),
    )
    assert np.sum(from_gin, axis=0).tolist() == [3371, 7442, 125]
    assert np.sum(proteins, axis=0).tolist() == [43471, 162088, 450] and len(proteins) == 1113
    check_promises(rf.read_graphs(graph_data / "tu/MUTAG").shuffle().batch(64), (), rows=188)


def test_compressed_text_that_expands_past_the_limit_is_refused(tmp_path):
    frame = pa.compress(b"0\n" * 2**23, "zstd", asbytes=True)
    (path := tmp_path / "graphs.txt.zst").write_bytes(frame * 20)
    with pytest.raises(rf.DataError, match="expands to over 500 times"):
        rf.read_graphs(path)


def test_lines_keep_their_numbers_across_the_pieces_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("raydata_feed.sources.graphs._PIECE", 5)
    (path := tmp_path / "graphs.txt").write_bytes(b"1\r\n\r\n2 0\r\n0 1 1\r\n\r\n0 1 0\r\n")
    assert rf.read_graphs(path).batch(1).batch_at(0)["graph"].edges.tolist() == [[0, 1], [1, 0]]
    path.write_bytes(path.read_bytes().replace(b"0 1 0", b"0 x 0"))
    with pytest.raises(rf.DataError, match=r"line 6 of .* has 'x'"):
        rf.read_graphs(path)
