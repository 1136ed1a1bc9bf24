import pickle
import random
import threading

import numpy as np
import torch

from tests.processes import run_python, write_script
from tests.promises import check_promises, epochs, numbers, read


def draw(row, rng=None):
    drawn = {"python": random.random(), "numpy": np.random.rand(), "torch": torch.rand(()).item()}
    return {"n": row["n"], **drawn, "rng": (rng or np.random).random()}


def test_draws_differ_by_row_and_epoch_and_not_by_readers():
    """Pitfall 1."""
    feed = numbers(60).random_map(draw, seed=1).shuffle().batch(16)
    expected = check_promises(feed, readers=(), rows=60)
    assert epochs(feed, 2, 1) == epochs(feed, 2, 4) == expected
    values = [
        r[n] for *_, rows in expected for r in rows for n in ("python", "numpy", "torch", "rng")
    ]
    assert len(set(values)) == len(values) == 480


def test_draws_follow_the_row_the_seed_and_the_place():
    def by_row(feed):
        columns = read(feed)
        return dict(zip(columns["n"], columns["rng"], strict=True))

    feed = numbers(20)
    first = by_row(feed.random_map(draw, seed=1))
    assert by_row(feed.random_map(draw, seed=1).shuffle(9)) == first
    assert by_row(feed.select("n").cache().random_map(draw, seed=1)) == first
    assert by_row(feed.random_map(draw, seed=2)) != first
    assert by_row(feed.map(dict).random_map(draw, seed=1)) != first
    assert by_row(feed.map(draw).shuffle(1)) != by_row(feed.map(draw).shuffle(2))


def test_a_generator_used_by_one_late_row_is_seeded_too():
    feed = numbers(300).map(lambda row: {"x": random.random() if row["n"] == 250 else 0.0})
    check_promises(feed.batch(100), rows=300)


def test_filters_groups_and_spawned_generators():
    feed = numbers(90).filter(lambda row: random.random() < 0.5)
    feed = feed.map_batches(lambda batch: {"x": np.random.rand(batch.num_rows)}, rows=16)
    feed = feed.random_map(lambda row, rng: {**row, "y": rng.spawn(2)[1].random()})
    check_promises(feed.shuffle().batch(16))


def test_the_callers_generators_and_thread_are_its_own():
    def states():
        return (
            random.getstate(),
            pickle.dumps(np.random.get_state()),
            torch.get_rng_state().tolist(),
        )

    threads = set()
    feed = numbers(50).map(lambda row: threads.add(threading.current_thread()) or draw(row))
    before = states()
    list(feed.batch(8).loader(0, collate=lambda batch: np.random.rand()))
    epochs(numbers(50).batch(8), num_workers=1)
    assert states() == before
    assert threads == {threading.current_thread()}


def test_torch_imported_by_the_function_itself_is_seeded(tmp_path, same_cluster):
    script = write_script(
        tmp_path,
        """
        import raydata_feed as rf

        def rows():
            import torch
            yield from ({"x": torch.rand(())} for _ in range(3))

        feed = rf.from_generator(rows).batch(3)
        print(next(iter(feed.loader(1)))["x"].tolist())
        print(feed.batch_at(0)["x"].tolist())
        """,
    )
    lines = run_python(script, env=same_cluster).stdout.splitlines()
    assert len(lines) == 2
    assert len(set(lines)) == 1
