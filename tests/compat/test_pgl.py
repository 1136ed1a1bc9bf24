import os
import time

import numpy as np
import pytest
from sklearn.model_selection import StratifiedKFold

import raydata_feed as rf
from raydata_feed.compat import pgl
from raydata_feed.compat.pgl import Graph, GraphDataloader, MultiGraph
from tests.processes import CallCounter, is_running, run_python, wait_until, write_script
from tests.promises import plain_graph


def ring(nodes, **features):
    return Graph(nodes, [(n, (n + 1) % nodes) for n in range(nodes)], **features)


def examples(count):
    return [(ring(n % 4, node_feat={"n": np.full((n % 4, 2), n)}), n) for n in range(count)]


def labels_of(loader):
    return [labels.ravel().tolist() for _, labels in loader]


def test_a_joined_graph():
    graphs = [
        Graph(3, [(2, 0), (0, 1), (0, 0)], {"x": np.arange(3.0)}, {"w": np.ones((3, 2), "f4")}),
        Graph(2, node_feat={"x": np.arange(2.0)}),
        Graph(4, [(3, 1)], {"x": np.arange(4.0)}, {"w": np.zeros((1, 2), "f4")}),
    ]
    joined = MultiGraph(graphs)
    assert (joined.num_nodes, joined.num_edges, joined.num_graph) == (9, 4, 3)
    assert joined.edges.tolist() == [[2, 0], [0, 1], [0, 0], [8, 6]] and joined.edges.dtype == "i8"
    np.testing.assert_array_equal(joined.graph_lod, np.array([0, 3, 5, 9], "i4"), strict=True)
    np.testing.assert_array_equal(joined.nodes, np.arange(9), strict=True)
    assert joined.node_feat["x"].tolist() == [0, 1, 2, 0, 1, 0, 1, 2, 3]
    assert joined.node_feat_info() == [("x", [None], np.float64)]
    assert joined.edge_feat_info() == [("w", [None, 2], np.float32)]
    assert joined.indegree().tolist() == [2, 1, 0, 0, 0, 0, 1, 0, 0]
    assert joined.outdegree([0, 8, 4]).tolist() == [2, 1, 0]
    assert np.array(joined.sorted_edges()).tolist() == [[0, 0, 2, 8], [1, 0, 0, 6], [1, 2, 0, 3]]
    assert joined.sorted_edges("dst")[2].tolist() == [0, 2, 1, 3]
    assert [one.tolist() for one in joined.successor([0, 3, 8])] == [[1, 0], [], [6]]
    assert [one[0].tolist() for one in joined.predecessor(return_eids=True)] == [[2, 0], [0, 2]]
    assert plain_graph(joined[2]) == plain_graph(graphs[2]) and joined[2].num_graph == 1
    assert rf.from_items(graphs, "g").batch(3).batch_at(0)["g"].num_nodes == 9


def test_graphs_with_no_edge_get_none_and_wrong_ones_are_named():
    bare = MultiGraph([Graph(2), Graph(0), Graph(1, [])])
    assert bare.edges.shape == (0, 2) and bare.indegree().tolist() == [0, 0, 0]
    with pytest.raises(rf.SchemaError, match="graph 1 has no node feature 'x'"):
        MultiGraph([ring(2, node_feat={"x": np.ones(2)}), ring(3)])
    with pytest.raises(rf.SchemaError, match=r"graph 1 has the edge \(0, 2\)"):
        MultiGraph([ring(2), Graph(2, [(0, 2)])])
    with pytest.raises(rf.SchemaError, match=r"the edge \[0, 2\]"):
        Graph(2, [(0, 2)]).indegree()
    with pytest.raises(ValueError, match="one or more"):
        MultiGraph([])


def test_the_loader_in_order():
    data = examples(7)
    loader = GraphDataloader(data, 3, shuffle=False)
    (graph, labels), *_ = loader
    assert isinstance(graph, MultiGraph) and graph.node_feat["n"][:, 0].tolist() == [1, 2, 2]
    np.testing.assert_array_equal(labels, [[0], [1], [2]], strict=True)
    assert labels_of(loader) == [[0, 1, 2], [3, 4, 5], [6]]
    assert (len(loader), loader[2], loader[(1, 5)]) == (7, data[2], [data[1], data[5]])
    assert list(loader.scan()) == data and not list(GraphDataloader([], 3))


def test_the_seed_and_the_epoch_decide_the_batches_and_the_workers_do_not():
    def two_epochs(**options):
        with GraphDataloader(examples(50), 8, **options) as loader:
            return [[(plain_graph(g), y.tolist()) for g, y in loader] for _ in range(2)]

    first, second = alone = two_epochs(seed=1)
    assert first != second and alone != two_epochs(seed=2)
    assert alone == two_epochs(seed=1, num_workers=2)
    assert sorted(y for _, labels in second for (y,) in labels) == list(range(50))


@pytest.mark.parametrize(("num_workers", "buf_size"), [(1, 1), (1, 7), (2, 4)])
def test_batch_fn_is_overridden_and_runs_at_most_buf_size_ahead(tmp_path, num_workers, buf_size):
    made = CallCounter(tmp_path / "made")

    class Own(GraphDataloader):
        def batch_fn(self, batch_examples):
            made.add(os.getpid())
            return {"count": len(batch_examples), "fault": 1 // (batch_examples[0] - 120)}

    loader = Own(range(1000), 2, num_workers=num_workers, buf_size=buf_size, shuffle=False)
    with pytest.raises(ZeroDivisionError):
        for taken, batch in enumerate(loader, 1):
            time.sleep(0.005)
            assert batch["count"] == 2 and len(made.values()) <= taken + buf_size
    workers = set(made.values()) - {os.getpid()}
    assert taken > 50 and bool(workers) == (num_workers > 1)
    assert next(iter(loader))["count"] == 2
    wait_until(lambda: not any(map(is_running, set(made.values()) - {os.getpid()})))


@pytest.mark.parametrize("workers", [1, 3, 20])
def test_the_workers_of_the_iterators_cover_the_data_once(workers):
    data = list(range(100, 123))

    def each(iterate, **options):
        return [list(iterate(data, 4, fid, workers, **options)) for fid in range(workers)]

    scanned, first, second = each(pgl.scan_batch_iter), each(pgl.batch_iter), each(pgl.batch_iter)
    for shares in (scanned, first, second):
        assert sorted(n for share in shares for batch in share for n in batch) == data
    assert scanned[1 % workers][0] == [100, 101, 102, 103] and scanned != first != second
    assert each(pgl.batch_iter, epoch=5) == each(pgl.batch_iter, epoch=5)
    with pytest.raises(ValueError, match="fid must be from 0"):
        pgl.batch_iter(data, 4, workers, workers)


def test_workers_that_are_started_for_each_pass_do_not_repeat_its_order(tmp_path):
    script = """
        import multiprocessing
        from raydata_feed.compat.pgl import batch_iter

        def work(fid, answers):
            try:
                answers.put(list(batch_iter(range(40), 4, fid, 2)))
            except ValueError as error:
                answers.put(str(error))

        def share(method, fid):
            context = multiprocessing.get_context(method)
            answers = context.SimpleQueue()
            (worker := context.Process(target=work, args=(fid, answers))).start()
            worker.join()
            return answers.get()

        if __name__ == "__main__":
            passes = [[share("fork", fid) for fid in range(2)] for _ in range(3)]
            assert passes[0] != passes[1] != passes[2]
            for epoch, shares in enumerate(passes):
                assert shares == [list(batch_iter(range(40), 4, n, 2, epoch=epoch)) for n in (0, 1)]
            assert "epoch=" in share("spawn", 0)
    """
    run_python(write_script(tmp_path, script))


def test_workers_last_until_the_data_set_changes():
    class Own(GraphDataloader):
        def batch_fn(self, batch_examples):
            return os.getpid(), batch_examples

    with Own(data := [1, 2], 2, num_workers=2, shuffle=False) as loader:
        [(worker, examples)] = loader
        assert [each for _, each in loader] == [examples] == [[1, 2]] and is_running(worker)
        data[0] = 7
        assert [each for _, each in loader] == [[7, 2]]


def gin(folder, text, **options):
    (folder / "TOY").mkdir(exist_ok=True)
    (folder / "TOY" / "TOY.txt").write_text(text)
    return pgl.GINDataset(folder, "TOY", **options)


def test_a_small_gin_file_gets_a_one_hot_for_each_node(tmp_path):
    text = "2\n3 7\n5 1 1\n2 2 0 2\n5 1 1\n1 -1\n0 0\n"
    data = gin(tmp_path, text, self_loop=False)
    (first, label), (second, other) = data[0], data[1]
    assert (len(data), label, other, data.gclasses, data.dim_nfeats) == (2, 0, 1, 2, 3)
    assert first.node_feat["nlabel"].tolist() == [[0], [1], [0]]
    assert first.node_feat["attr"].tolist() == [[1, 0, 0], [0, 1, 0], [1, 0, 0]]
    assert second.node_feat["attr"].tolist() == [[0, 0, 1]] and second.num_edges == 0
    looped, _ = gin(tmp_path, text, self_loop=True, degree_as_nlabel=True)[0]
    assert looped.node_feat["nlabel"].ravel().tolist() == looped.indegree().tolist() == [2, 3, 2]
    assert looped.node_feat["attr"].argmax(axis=1).tolist() == [0, 1, 0]
    floats, _ = gin(tmp_path, "1\n1 0\n4 0 0.5 2.5\n", self_loop=False)[0]
    assert floats.node_feat["attr"].tolist() == [[0.5, 2.5]]


def test_mutag_splits_into_scikit_learns_folds(graph_data):
    data = pgl.GINDataset(graph_data / "gin", "MUTAG", self_loop=False)
    assert (len(data), data.n, data.m, data.dim_nfeats) == (188, 3371, 7442, 7)
    folds = StratifiedKFold(10, shuffle=True, random_state=3).split(range(188), data.glabel_list)
    for number, (train, valid) in enumerate(folds):
        parts = pgl.fold10_split(data, number, seed=3)
        assert [part.indices for part in parts] == [train.tolist(), valid.tolist()]
    assert sum(map(len, labels_of(GraphDataloader(parts[1], 8)))) == len(valid)
    assert pgl.fold10_split(data, shuffle=False)[1].indices[:3] == [0, 1, 2]


def test_random_split_heeds_shuffle_and_leaves_the_global_generator():
    before, data = np.random.get_state()[1].copy(), list(range(10))
    train, valid = pgl.random_split(data, 0.7, seed=1)
    assert (len(train), sorted([*train, *valid])) == (7, data) and list(train) != data[:7]
    assert list(map(list, pgl.random_split(data, shuffle=False))) == [data[:7], data[7:]]
    np.testing.assert_array_equal(np.random.get_state()[1], before)


def test_loops_may_nest_and_see_changes_to_the_loader():
    class Counting(GraphDataloader):
        calls = 0

        def batch_fn(self, batch_examples):
            self.calls += 1
            return batch_examples

    loader = Counting(data := [0, 1, 2, 3], 2, shuffle=False)
    assert [(batch, len(list(loader))) for batch in loader] == [([0, 1], 2), ([2, 3], 2)]
    data.append(4)
    loader.batch_size = 3
    assert list(loader) == [[0, 1, 2], [3, 4]] and loader.calls >= 8
