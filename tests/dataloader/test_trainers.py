"""Trainers that take `rf.DataLoader` for torch's use it rightly, or are refused."""

import json
import os
import re
import runpy
import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils import data

import raydata_feed as rf
from raydata_feed.dataloader.iterator import WorkerSets
from tests.dataloader.data_sets import Augmented, AugmentedStream, plain
from tests.processes import run_python

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:lightning", "ignore::FutureWarning:lightning"
)
EXAMPLE = Path(__file__).parents[2] / "examples" / "trainers" / "plain_torch.py"


class Recorder(lightning.LightningModule):
    def __init__(self, make_loader, log):
        super().__init__()
        self.weight, self.make_loader = torch.nn.Parameter(torch.ones(())), make_loader
        self.folder = log

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch):
        assert type(self.trainer.train_dataloader) is rf.DataLoader
        with open(self.folder / f"rank {self.global_rank}", "a") as file:
            print(json.dumps([x.tolist() for x in batch]), file=file)
        return self.weight * batch[1].mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(make_loader, folder, options, saving=None, checkpoint=None):
    """Return each rank's steps."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = saving and ModelCheckpoint(folder / "saved", "{step}", save_top_k=-1, **saving)
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=saving, enable_checkpointing=bool(saving), **quiet, **options
    )
    trainer.fit(Recorder(make_loader, folder), ckpt_path=checkpoint)
    steps = []
    for path in sorted(folder.glob("rank *")):
        steps.append(list(map(json.loads, path.read_text().splitlines())))
        path.unlink()
    return steps


def shuffled():
    return rf.DataLoader(Augmented(12), 4, True, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "make_loader", [shuffled, lambda: rf.DataLoader(AugmentedStream(12), 4)], ids=["len", "no len"]
)
@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({"every_n_train_steps": 1}, {"max_steps": 7}),
        ({"every_n_train_steps": 1}, {"max_epochs": 2, "limit_train_batches": 2}),
        ({"save_on_train_epoch_end": True}, {"max_epochs": 3}),
        ({"save_on_train_epoch_end": True}, {"max_steps": 9}),
    ],
    ids=str,
)
def test_each_checkpoint_of_lightning_resumes(tmp_path, make_loader, saving, options):
    (unbroken,) = fit(make_loader, tmp_path, options, saving)
    assert len({str(step) for step in unbroken}) == len(unbroken) >= 4
    for path in sorted((tmp_path / "saved").iterdir())[:-1]:
        done = int(path.stem.removeprefix("step="))
        assert fit(make_loader, tmp_path, options, checkpoint=path) == [unbroken[done:]], done


def fit_on_two_ranks(folder):
    def make_loader():
        """Its class is first imported here, inside a hook of Lightning's."""
        return rf.DataLoader(Augmented(12), 2, shuffle=True, seed=3)

    options = {"max_epochs": 2, "devices": 2, "strategy": "ddp_fork"}
    ranks = fit(make_loader, folder, options, {"every_n_train_steps": 4})
    orders = [[r for rank in ranks for rows, _ in rank[n : n + 3] for r in rows] for n in (0, 3)]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(12)) and orders[0] != orders[1]
    resumed = fit(make_loader, folder, options, checkpoint=folder / "saved" / "step=4.ckpt")
    assert resumed == [rank[4:] for rank in ranks]


def test_lightning_shards_it_and_resumes_all_ranks(tmp_path):
    # A process of its own may fork, since it has no threads yet.
    code = f"import pathlib, sys, {__name__} as t; t.fit_on_two_ranks(pathlib.Path(sys.argv[1]))"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    run_python("-c", code, tmp_path, cwd=EXAMPLE.parents[1], env=environment)


@pytest.fixture
def accelerator():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    yield Accelerator(cpu=True, gradient_accumulation_steps=3)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def test_a_prepared_loader_stays_ours_ends_accumulation_and_resumes(accelerator, tmp_path):
    """`tests/huggingface/runs.py` prepares it on two processes."""

    class Rotated:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return ((row + self.epoch) % 9 for row in range(9))

    def prepared():
        loader = rf.DataLoader(Augmented(9), 2, sampler=Rotated())
        assert accelerator.prepare(loader) is loader is accelerator.prepare(loader)
        return loader

    loader, batches, syncs = prepared(), [], []
    for _ in range(3):
        for batch in loader:
            batches.append(plain(batch))
            with accelerator.accumulate():
                syncs.append(accelerator.sync_gradients)
            if len(batches) == 7:
                accelerator.save_state(tmp_path)
    assert syncs == [False, False, True, False, True] * 3
    assert batch[0].tolist() == [1] and not accelerator.gradient_state.in_dataloader
    accelerator.load_state(tmp_path)
    assert loader.state_dict()["epoch"] == 1
    assert [plain(batch) for _ in range(2) for batch in loader] == batches[7:]


def test_accelerate_is_refused_what_would_lose_rows(accelerator):
    from accelerate.data_loader import prepare_data_loader

    sharded = rf.DataLoader(range(12), sampler=data.DistributedSampler(range(12), 2, 0))
    next(iter(restored := rf.DataLoader(range(12))))
    restored.load_state_dict(restored.state_dict())
    for call, loader, message in [
        (accelerator.prepare, sharded, "divide them again"),
        (accelerator.prepare, rf.DataLoader(AugmentedStream(4)), "iterable data set"),
        (accelerator.prepare, restored, "load its state after prepare"),
        (accelerator.skip_first_batches, sharded, "skip_first_batches.*resumes by itself"),
        (prepare_data_loader, sharded, "Pass it to accelerator.prepare"),
    ]:
        with pytest.raises(rf.ArgumentError, match=message):
            call(loader)


def test_hugging_faces_trainer_is_refused(tmp_path):
    from transformers import Trainer, TrainingArguments

    class WithOurLoader(Trainer):
        def get_train_dataloader(self):
            return rf.DataLoader(self.train_dataset)

    arguments = TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = WithOurLoader(torch.nn.Linear(1, 1), arguments, train_dataset=[{"input": [1.0]}])
    with pytest.raises(rf.ArgumentError, match="with_feeds"):
        trainer.train()


@pytest.mark.slow
def test_the_example_changes_only_its_import(tmp_path, monkeypatch, capsys, worker_sets):
    made = iter([worker_sets, WorkerSets()])  # The training loader gets readers that are running.
    monkeypatch.setattr("raydata_feed.dataloader.loader.WorkerSets", lambda device: next(made))

    def run(script, workers):
        monkeypatch.setattr(
            sys, "argv", ["", str(tmp_path / "shapes"), f"--workers={workers}", "--epochs=3"]
        )
        runpy.run_path(str(script), run_name="__main__")
        output = capsys.readouterr().out
        assert float(re.findall(r"accuracy ([\d.]+)%", output)[-1]) >= 90
        return output

    torchs = EXAMPLE.read_text().replace("from raydata_feed import", "from torch.utils.data import")
    assert "raydata_feed" not in torchs
    (tmp_path / "plain.py").write_text(torchs)
    run(tmp_path / "plain.py", 0)
    run(EXAMPLE, 2)
