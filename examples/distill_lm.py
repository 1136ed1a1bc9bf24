"""Distil DistilGPT2 into a small student in four ways, and compare their loss and storage.

    python examples/distill_lm.py TEXT.txt --cache distill-cache

The first 70% of the text is for training. The next 10% picks each way's learning rate and each
run's best epoch, and the loss is reported on the last 20%. The teacher fills a cache for each form
of targets, which all later epochs, seeds and runs read. Dense targets take 100 kB for each token.
"""

import argparse
import copy
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
import transformers
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import raydata_feed as rf

LENGTH, BATCH, WIDTH = 64, 4, 64
WAYS = {
    "labels": (None, None),
    "dense": ("float16", rf.losses.kl_loss),
    "top-k": (rf.TopK(50, dtype="float16"), rf.losses.topk_kl_loss),
    "sampled": (rf.Sampled(50), rf.losses.sampled_kl_loss),
    "sampled-100": (rf.Sampled(100), rf.losses.sampled_kl_loss),
}
"""Each way has a form of the teacher's logits, and the loss for that form."""
HAS_LABEL = torch.arange(LENGTH) < LENGTH - 1
"""A row's last position has no label, so no way learns from it."""


class Student(torch.nn.Module):
    """One layer of GPT-2, which starts from the frequencies of the training tokens."""

    def __init__(self, counts: torch.Tensor) -> None:
        super().__init__()
        plain = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        plain |= {"bos_token_id": None, "eos_token_id": None}
        sizes = {"n_positions": LENGTH, "n_embd": WIDTH, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(vocab_size=len(counts), **sizes, **plain)
        self.body = transformers.GPT2Model(config)
        self.head = torch.nn.Linear(WIDTH, len(counts))
        self.head.weight = self.body.wte.weight
        self.head.bias.data = (counts + 0.1).log()

    def forward(self, batch: dict, way: str = "labels") -> torch.Tensor:
        """Return the mean loss of the batch's tokens."""
        ids = batch["ids"]
        hidden = self.body(ids, use_cache=False).last_hidden_state
        if way == "labels":
            logits = self.head(hidden[:, HAS_LABEL]).flatten(0, 1)
            return torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten())
        _, loss = WAYS[way]  # Given the output layer, it makes the logits a piece at a time.
        return loss(hidden, batch, "logits", mask=HAS_LABEL.expand_as(ids), output_layer=self.head)


class Run(NamedTuple):
    """A student at its best epoch. Runs are ordered by their validation loss."""

    validation: float
    rate: float
    epoch: int
    student: Student


@torch.no_grad()
def loss_on(rows: torch.Tensor, student: Student) -> float:
    return sum(len(ids) * student({"ids": ids}).item() for ids in rows.split(BATCH)) / len(rows)


class Experiment:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.teacher)
        ids = torch.tensor(tokenizer(args.text.read_text("utf-8"), verbose=False).input_ids)
        rows = ids.unfold(0, LENGTH, LENGTH)
        ends = [int(share * len(rows)) for share in (0.7, 0.8)]
        self.training, self.validation, self.held_out = rows.tensor_split(ends)
        self.counts = self.training.flatten().bincount(minlength=len(tokenizer))

    def feed(self, way: str, seed: int) -> rf.Feed:
        rows = rf.from_arrays({"ids": self.training}).shuffle(seed)
        form, _ = WAYS[way]
        if form is None:
            return rows
        load = rf.huggingface.causal_lm(self.args.teacher)
        teacher = rf.Teacher(load, ["ids"], version=1, outputs={"logits": form}, batch_size=8)
        return rows.distill(teacher, cache=self.args.cache / way)

    def train(self, way: str, seed: int, rate: float) -> Run:
        """With a constant rate and averaged weights, any epoch is a fair place to stop."""
        torch.manual_seed(seed)
        student, runs = Student(self.counts), []
        averaged = AveragedModel(student, multi_avg_fn=get_ema_multi_avg_fn(0.97))
        optimizer = torch.optim.AdamW(
            student.parameters(), rate, (0.9, 0.99), 1e-8, 0.1, fused=True
        )
        schedule = transformers.get_constant_schedule_with_warmup(optimizer, 20)
        feed = self.feed(way, seed).batch(BATCH)
        with feed.loader(self.args.num_workers, framework="torch") as loader:
            for epoch in range(1, self.args.epochs + 1):
                for batch in loader:
                    optimizer.zero_grad()
                    student(batch, way).backward()
                    torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
                    optimizer.step()
                    schedule.step()
                    averaged.update_parameters(student)
                kept = copy.deepcopy(averaged.module)
                runs.append(Run(loss_on(self.validation, kept), rate, epoch, kept))
        curve = ", ".join(f"{run.validation:.3f}" for run in runs)
        print(f"{way}, seed {seed}, rate {rate}: validation loss {curve}", flush=True)
        return min(runs)

    def held_out_losses(self, way: str) -> list[float]:
        """Return the loss of each seed. The first seed picks the rate."""
        first = min(self.train(way, 0, rate) for rate in self.args.rates)
        losses = []
        for seed in range(self.args.seeds):
            run = self.train(way, seed, first.rate) if seed else first
            losses.append(loss_on(self.held_out, run.student))
            print(
                f"{way}, seed {seed}: {losses[-1]:.3f} held out, at epoch {run.epoch}", flush=True
            )
        return losses

    def bytes_per_token(self, way: str) -> float:
        files = (path for path in (self.args.cache / way).rglob("*") if path.is_file())
        return sum(path.stat().st_size for path in files) / self.training.numel()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--cache", type=Path, default="distill-cache", help="one for each text")
    parser.add_argument("--teacher", default="distilbert/distilgpt2")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS)[:4])
    parser.add_argument("--rates", nargs="+", type=float, default=[0.004, 0.012])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--num-workers", type=int, default=0)
    args = parser.parse_args(arguments)

    experiment, means = Experiment(args), {}
    for way in args.ways:
        losses = experiment.held_out_losses(way)
        means[way], size = mean(losses), experiment.bytes_per_token(way)
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        print(
            f"{way}: held-out loss {means[way]:.3f} ({each}), {size:.1f} bytes a token", flush=True
        )
    if {"labels", "dense"} <= means.keys():
        for way in sorted(means.keys() - {"labels", "dense"}):
            share = (means["labels"] - means[way]) / (means["labels"] - means["dense"])
            print(f"{way} targets keep {share:.0%} of the dense gain")


if __name__ == "__main__":
    main()
