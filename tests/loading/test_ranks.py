import json

import numpy as np
import pytest
import torch

import raydata_feed as rf
from tests.processes import run_python, write_script
from tests.promises import ids_of, numbers, write_parquet


def test_one_file_three_ranks_eight_readers(tmp_path):
    """Pitfalls 12 and 14: the ranks run one after another."""
    feed = rf.read_parquet(write_parquet(tmp_path / "a", {"n": np.arange(100)})).batch(9)
    seen = []
    for rank in range(3):
        with feed.loader(8, rank=rank, world_size=3) as loader:
            assert len(loader) == 12
            batches = list(loader)
        assert len(batches) == 12
        seen += ids_of(batches)
    assert sorted(seen) == [-1, -1, *range(100)]


def test_ten_rows_on_four_ranks_count_once():
    """Pitfall 13."""
    ranks = [list(numbers(10).batch(8).loader(0, rank=r, world_size=4)) for r in range(4)]
    assert [ids_of(batches) for batches in ranks] == [[0, 1, 8], [2, 3, 9], [4, 5, -1], [6, 7, -1]]
    padding = ranks[3][1]
    assert (padding.valid.tolist(), padding["n"].tolist()) == ([False], [8])
    assert (padding.loss_scale, padding.global_rows, padding.num_rows) == (0, 2, 1)


@pytest.mark.parametrize(("world", "micro"), [(1, None), (3, None), (4, 2), (7, 1), (1, 4)])
def test_scaled_losses_average_to_the_global_mean(world, micro):
    feed = numbers(25).shuffle().batch(11)
    loaders = [
        feed.loader(0, rank=r, world_size=world, micro_batch_size=micro) for r in range(world)
    ]
    for whole, *shares in zip(feed.loader(0), *loaders, strict=True):
        shares = shares if micro else [[share] for share in shares]
        assert len({len(share) for share in shares}) == 1
        batches = [batch for share in shares for batch in share]
        assert max(batch.num_rows for batch in batches) <= (micro or 11)
        assert [i for i in ids_of(batches) if i >= 0] == whole.row_ids.tolist()
        total = sum(batch["n"].mean() * batch.loss_scale for batch in batches)
        assert total / world == pytest.approx(whole["n"].mean())


@pytest.mark.parametrize("readers", [0, 1])
def test_collate_gets_the_ranks_share_and_may_return_anything(readers):
    def collate(batch):
        return batch["n"] * 2, {"step": batch.step, "noise": np.random.rand(2)}

    feed, options = numbers(5).batch(4), {"framework": "torch", "rank": 1, "world_size": 2}
    with feed.loader(readers, collate=collate, **options) as loader:
        steps = [(made, loader.last) for made in loader]
    assert [(made[0].tolist(), made[1]["step"]) for made, _ in steps] == [([4, 6], 0), ([8], 1)]
    assert [(last.row_ids.tolist(), last.loss_scale) for _, last in steps] == [
        ([2, 3], 1),
        ([-1], 0),
    ]
    assert isinstance(steps[0][0][0], torch.Tensor)
    again = next(iter(feed.loader(0, collate=collate, **options)))
    assert steps[0][0][1]["noise"].tolist() == again[1]["noise"].tolist()
    assert steps[0][0][1]["noise"].flags.writeable


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 2, "world_size": 2}, "rank=2.*world_size=2"),
        ({"rank": 1}, "rank=1.*world_size=1"),
        ({"rank": -1}, "rank"),
        ({"world_size": 0}, "world_size"),
        ({"num_workers": -1}, "num_workers"),
        ({"micro_batch_size": 0}, "micro_batch_size"),
        ({"framework": "jax"}, "framework"),
        ({"group": object()}, "group"),
        ({"timeout": "1"}, "timeout"),
    ],
)
def test_a_wrong_argument_is_named(options, message):
    with pytest.raises(rf.ArgumentError, match=message):
        numbers(4).batch(2).loader(**options)


def test_ranks_come_from_torch_distributed_and_ddp_gets_the_global_gradient(tmp_path):
    script = write_script(
        tmp_path,
        """
        import json, os, sys
        import torch
        import raydata_feed as rf

        def work(rank, store):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
            feed = rf.from_arrays({"x": torch.arange(4.0)[:, None]}).batch(3)
            peeked = feed.loader(0)
            assert next(iter(peeked)).num_rows == 3
            os.environ["WORLD_SIZE"] = "2"
            early = feed.loader(0, framework="torch")
            torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
            assert next(iter(peeked)).num_rows == 2 - rank
            gradients = []
            for batch in early:
                model.zero_grad()
                (model(batch["x"]).mean() * batch.loss_scale).backward()
                gradients.append(round(model.module.weight.grad.item(), 5))
            alone = feed.loader(0, world_size=1)
            if rank == 1:
                print(json.dumps([gradients, feed.loader(0).rank, alone.rank]), flush=True)
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()

        if __name__ == "__main__":
            import torch._dynamo  # DDP imports it, and forks need not each do so.
            how = "fork" if sys.platform == "linux" else "spawn"
            torch.multiprocessing.start_processes(work, (sys.argv[1],), 2, start_method=how)
        """,
    )
    output = run_python(script, tmp_path / "store").stdout
    assert json.loads(output.splitlines()[-1]) == [[1.0, 3.0], 1, 0]


@pytest.mark.parametrize("launcher", ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"])
def test_under_a_launcher_a_loader_with_no_group_is_refused_at_its_first_use(launcher, monkeypatch):
    monkeypatch.setenv(launcher, "2")
    feed = numbers(4).batch(4)
    for options in ({}, {"rank": 1}, {"world_size": 2}, {"shared": True}):
        loader = feed.loader(0, **options)
        assert len(loader) == 1 and loader.state_dict()["step"] == 0
        with pytest.raises(rf.ArgumentError, match=f"{launcher} is 2, but.*init_process_group"):
            next(iter(loader))
    assert ids_of(feed.loader(0, rank=1, world_size=2)) == [2, 3]
    assert ids_of(feed.loader(0, world_size=1)) == [0, 1, 2, 3]
