import sys

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData

import raydata_feed as rf
from tests.promises import check_promises, epochs, plain_graph, read
from tests.samples import random_graphs

TYPE = rf.graph({"z": "int64", "x": rf.dense("float32", 3)}, {"edge_attr": rf.dense("float64", 2)})


def feed_of(graphs):
    return rf.from_arrays({"graph": graphs, "n": np.arange(len(graphs))})


def as_pyg(graph, n):
    features = {k: torch.tensor(v) for k, v in {**graph.node_feat, **graph.edge_feat}.items()}
    return Data(edge_index=torch.tensor(graph.edges.T), y=torch.tensor([n]), **features)


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_joined_graph(framework):
    graphs = [
        rf.Graph(3, [(0, 2), (2, 1), (1, 1)], {"x": [1, 2, 3]}, {"w": [0.5, 1.5, 2.5]}),
        rf.Graph(0),
        rf.Graph(2, None, {"x": [4, 5]}),
        rf.Graph(2, [(0, 1), (1, 0)], {"x": [6, 7]}, {"w": [3.5, 4.5]}),
    ]
    (batch,) = feed_of(graphs).batch(4).loader(0, framework=framework)
    joined = batch["graph"]
    assert (joined.num_graphs, joined.num_nodes, joined.num_edges) == (4, 7, 5)
    assert joined.edges.tolist() == [[0, 2], [2, 1], [1, 1], [5, 6], [6, 5]]
    assert str(joined.edges.dtype).endswith("int64")
    assert joined.node_offsets.tolist() == [0, 3, 3, 5, 7]
    assert joined.edge_offsets.tolist() == [0, 3, 3, 3, 5]
    assert joined.node_graph.tolist() == [0, 0, 0, 2, 2, 3, 3]
    assert joined.node_feat["x"].tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert joined.in_degree().tolist() == [0, 2, 1, 0, 0, 1, 1]
    assert joined.out_degree().tolist() == [1, 1, 1, 0, 0, 1, 1]
    by_target = joined.sorted_by_target()
    assert by_target.edges.tolist() == [[2, 1], [1, 1], [0, 2], [6, 5], [5, 6]]
    assert by_target.edge_feat["w"].tolist() == [1.5, 2.5, 0.5, 4.5, 3.5]
    assert plain_graph(joined[-1]) == plain_graph(graphs[-1])


def test_batches_with_no_edge_or_no_node_keep_their_types():
    graphs = [rf.Graph(0)] * 40 + [rf.Graph(1, [], {"x": np.ones((1, 3), "f4"), "z": [1]})]
    feed = feed_of(graphs + random_graphs(9))
    assert feed.schema["graph"] == TYPE
    joined = feed.batch(2).batch_at(0)["graph"]
    assert (joined.edges.shape, joined.node_feat["x"].shape) == ((0, 2), (0, 3))
    assert joined.edge_feat["edge_attr"].shape == (0, 2)
    assert joined.to_pyg().num_graphs == 2 and not len(joined.in_degree())


@pytest.mark.parametrize("source", ["ours", "PyG's"])
def test_4096_graphs_equal_pygs_batch(source):
    graphs = random_graphs(4096)
    items = list(map(as_pyg, graphs, range(4096)))
    feed = (
        rf.from_items(items)
        if source == "PyG's"
        else rf.from_arrays({"graph": graphs, "y": range(4096)})
    )
    (batch,) = feed.shuffle().batch(4096).loader(0, framework="torch")
    ours = batch["graph"].to_pyg(y=batch["y"])
    theirs = Batch.from_data_list([items[row] for row in batch.row_ids])
    assert sorted(ours.keys()) == sorted(theirs.keys()) and ours.num_graphs == 4096
    for name, value in theirs.items():
        assert ours[name].dtype == value.dtype and torch.equal(ours[name], value), name
    for row in range(20):
        assert all(torch.equal(ours[row][name], value) for name, value in theirs[row].items())


def test_joining_makes_no_more_calls_for_more_graphs():
    def calls(count):
        feed, events = feed_of(random_graphs(count)).shuffle().batch(count), []
        feed.batch_at(0)
        sys.settrace(lambda *_: (trace := lambda *_: events.append(1) or trace))
        try:
            feed.batch_at(0)
        finally:
            sys.settrace(None)
        return len(events)

    assert 0 < calls(4096) < calls(16) + 100


def test_the_attributes_of_a_data_become_features_and_fields():
    def data(nodes):
        return Data(
            edge_index=torch.zeros(2, nodes, dtype=torch.long),
            edge_weight=torch.ones(nodes),
            node_rank=torch.arange(nodes),
            y=torch.ones(1, 4),
            name="a",
            num_nodes=nodes,
        )

    assert rf.from_items([data(1), data(4)]).schema == {
        "graph": rf.graph({"node_rank": "int64"}, {"edge_weight": "float32"}),
        "y": rf.dense("float32", 4),
        "name": rf.text(),
    }
    for feed in (
        rf.from_items([(data(2), 5)], names=["graph", "label"]),
        rf.from_generator(lambda: [data(2)]),
        rf.from_items([{"n": 2}]).map(lambda row: data(row["n"])),
    ):
        pyg = feed.batch(1).batch_at(0)["graph"].to_pyg()
        assert pyg.num_nodes == pyg[0].num_nodes == 2 and pyg.node_rank.tolist() == [0, 1]
    for odd, message in (
        (HeteroData(), "to_homogeneous"),
        (Data(face=torch.ones(3, 1), num_nodes=3), "'face'"),
    ):
        with pytest.raises(rf.SchemaError, match=message):
            read(rf.from_items([odd]))


def test_graphs_survive_every_step_with_the_promises(tmp_path):
    # These travel by value, so that no actor imports this module, and PyG with it.
    def count_edges():
        def score(batch):
            graphs = batch["graph"]
            return {"degrees": rf.Ragged(graphs.in_degree(), graphs.node_offsets), "copy": graphs}

        return score

    def drop_edges(row, rng):
        graph = row["graph"]
        keep = rng.random(graph.num_edges) < 0.8
        graph.edges, graph.edge_feat["edge_attr"] = (
            graph.edges[keep],
            graph.edge_feat["edge_attr"][keep],
        )
        return row

    graphs = random_graphs(60)
    feed_of(graphs).write_recordio(tmp_path / "shards", num_workers=0, rows_per_shard=7)
    feed = rf.read_recordio(tmp_path / "shards")
    assert feed.schema["graph"] == TYPE and read(feed)["graph"] == list(map(plain_graph, graphs))
    feed = feed.map(dict).cache().shuffle().filter(lambda row: row["n"] % 7).random_map(drop_edges)
    feed = rf.mix([feed.map_batches(dict, 5), feed_of(graphs[:4])], [4, 1], 50)
    with rf.Teacher(count_edges, ["graph"], version="1", budget=12) as teacher:
        feed = feed.distill(teacher, tmp_path / "cache").batch(budget=20, weight="graph")
        for *_, rows in check_promises(feed, repeats=True):
            assert sum(row["graph"][0] for row in rows) <= 20
            for row in rows:
                nodes, edges, *_ = row["graph"]
                assert row["degrees"] == [sum(b == n for _, b in edges) for n in range(nodes)]
                assert row["copy"] == row["graph"]


def test_graphs_survive_parquet_arrow_and_a_spilled_shuffle(tmp_path):
    feed = feed_of(random_graphs(50))
    feed.write_parquet(tmp_path / "a.parquet", num_workers=0)
    assert read(rf.read_parquet(tmp_path / "a.parquet")) == read(feed)
    (batch,) = feed.batch(50).loader(0, framework="arrow")
    assert read(rf.from_arrays(batch)) == read(feed)
    assert (
        read(rf.from_arrays(feed.batch(50).batch_at(0).to_arrow().slice(3, 4)))["graph"]
        == read(feed)["graph"][3:7]
    )
    stream = rf.from_generator(lambda: ({"graph": graph} for graph in random_graphs(50)))
    stream.shuffle(full=True, window_bytes=2000).write_recordio(tmp_path / "b", num_workers=0)
    assert sorted(map(str, read(rf.read_recordio(tmp_path / "b"))["graph"])) == sorted(
        map(str, read(feed)["graph"])
    )


def test_a_batch_of_graphs_belongs_to_its_consumer():
    feed = feed_of(random_graphs(8)).batch(8)
    before = epochs(feed)
    graphs = feed.batch_at(0)["graph"]
    for array in (graphs.edges, graphs.node_offsets, graphs.edge_offsets, graphs.node_feat["x"]):
        array[:] = 0
    assert epochs(feed) == before


GOOD = rf.Graph(2, [(0, 1)], {"x": [1, 2]}, {"w": [0.5]})
FAULTS = [
    (rf.Graph(2, [(0, 2)], {"x": [1, 2]}, {"w": [1]}), r"edge \(0, 2\), but its graph has 2 nodes"),
    (rf.Graph(2, [(-1, 0)], {"x": [1, 2]}, {"w": [1]}), r"edge \(-1, 0\)"),
    (rf.Graph(0, [(0, 0)], None, {"w": [1]}), "its graph has 0 nodes"),
    (rf.Graph(2, [(0, 2**32)], {"x": [1, 2]}, {"w": [1]}), r"edge \(0, 4294967296\)"),
    (rf.Graph(2, [(0, 0.5)], {"x": [1, 2]}, {"w": [1]}), "edges with the value 0.5"),
    (rf.Graph(3, [(0, 1, 2)] * 2, {"x": [1, 2, 3]}), "must be transposed"),
    (rf.Graph(-1, None, {"x": []}), "-1 nodes"),
    (rf.Graph(2, [(0, 1)], {"x": [1]}, {"w": [1]}), "1 rows of the node feature 'x' for 2 nodes"),
    (rf.Graph(2, [(0, 1)], {"x": [1, 2]}, {"w": [1, 2]}), "2 rows of the edge feature 'w' for 1"),
    (rf.Graph(2, [(0, 1)], None, {"w": [1]}), "no node feature 'x'"),
    (rf.Graph(2, [(0, 1)], {"x": [1, 2]}), "no edge feature 'w'"),
    (rf.Graph(1, None, {"x": [[1, 2]]}), r"shape \(2,\) in the node feature 'x'"),
    (rf.Graph(1, None, {"x": ["a"]}), "feature 'x' is not an array of numbers"),
    ("a", "the str value"),
]


@pytest.mark.parametrize(("graph", "message"), FAULTS, ids=range(len(FAULTS)))
@pytest.mark.parametrize("row", [3, 40])
def test_a_faulty_graph_is_named(graph, message, row):
    graphs = [GOOD] * row + [graph, GOOD]
    for make in (feed_of, lambda graphs: rf.from_items([{"graph": each} for each in graphs])):
        with pytest.raises(rf.SchemaError, match=message) as caught:
            read(make(graphs))
        assert "field 'graph'" in str(caught.value) and f"row {row}" in str(caught.value)


def test_a_late_feature_names_the_declaration():
    late = rf.Graph(1, None, {"x": [1], "y": [0.5]})
    with pytest.raises(rf.SchemaError, match=r'feature .y. in row 40.*rf.graph\(node_feat=\{"x"'):
        feed_of([GOOD] * 40 + [late])


def test_a_graph_batch_is_a_column_and_is_checked():
    joined = rf.GraphBatch([(0, 1), (2, 3)], [0, 2, 4], [0, 1, 2], {"x": [1, 2, 3, 4]})
    assert read(rf.from_arrays({"g": joined}))["g"][1] == (2, [[0, 1]], {"x": [3, 4]}, {})
    with pytest.raises(rf.SchemaError, match=r"row 1 has the edge \(-1, 1\)"):
        rf.from_arrays({"g": rf.GraphBatch([(0, 1), (1, 3)], [0, 2, 4], [0, 1, 2])})
    joined.node_feat["x"] = [1]
    with pytest.raises(rf.SchemaError, match=r"feature 'x' of field 'g' .* must be 4 rows"):
        rf.from_arrays({"g": joined})
    with pytest.raises(rf.ArgumentError, match="rise from 0"):
        rf.GraphBatch([], [0, 2, 1], [0, 0, 0])
    with pytest.raises(rf.ArgumentError, match="cannot hold graphs"):
        rf.sequence(rf.graph())


def test_an_attribute_is_of_nodes_or_of_graphs_in_a_whole_data_set():
    sizes = [1, 3, 5, *[4] * 40, 3, 1]
    items = [Data(x=torch.ones(n, 2), y=torch.arange(n), target=torch.ones(3)) for n in sizes]
    batch = rf.from_items(items).batch(50).batch_at(0)
    assert batch["graph"].node_feat["y"].tolist() == Batch.from_data_list(items).y.tolist()
    assert batch["target"].shape == (45, 3)
    with pytest.raises(rf.SchemaError, match="w= has 7 rows, for 45 graphs"):
        batch["graph"].to_pyg(w=np.zeros(7))


def test_graphs_are_joined_outside_a_feed_with_a_feeds_checks():
    pair = rf.Graph(2, [(0, 1)], {"x": [1, 2]})
    joined = rf.GraphBatch.from_graphs([pair, rf.Graph(0), rf.Graph(1, [(0, 0)], {"x": [0.5]})])
    assert joined.edges.tolist() == [[0, 1], [2, 2]]
    assert joined.node_feat["x"].tolist() == [1, 2, 0.5]
    with pytest.raises(rf.SchemaError, match=r"in graph 1 has the edge \(0, 5\)"):
        rf.GraphBatch.from_graphs([pair, rf.Graph(2, [(0, 5)], {"x": [1, 2]})])
    with pytest.raises(rf.ArgumentError, match="one or more Graphs"):
        rf.GraphBatch.from_graphs([])
