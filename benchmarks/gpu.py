"""Seven measures on a GPU, each a ratio to a yardstick that takes turns with it.

It needs no network, since the data is made from seeds and the models have random weights. Each turn
begins with untimed batches, which use up what was prefetched, and ends once the device is idle.
`--device cpu --small` only shows that it runs.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import repeat
from pathlib import Path

import numpy as np
import torch
import workloads
from contenders import loader_of, source
from measuring import IS_SMALL, parser_of, print_table, rounded
from tuned import tuned_loader
from workloads import BATCH, CLASSES

import raydata_feed as rf

WARM_UP, TURN, JPEG_TURN = (0, 0.01, 0.01) if IS_SMALL else (1.5, 1.5, 5)
TUNED_WORKERS, MANY_READERS = ((0,), 2) if IS_SMALL else ((0, 4), 14)
TINY_RESNET = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
TINY_TEACHER = {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 16}
TINY_TEACHER |= {"num_hidden_layers": 1, "num_attention_heads": 2}
HALF_BILLION = {"vocab_size": 151_936, "hidden_size": 896, "intermediate_size": 4864}
HALF_BILLION |= {"num_hidden_layers": 24, "num_attention_heads": 14}
"""These are the sizes of Qwen2.5-0.5B."""
TEACHER_ROWS, TEACHER_TURN, TEACHER_READERS = (32, 0.01, 0) if IS_SMALL else (65_536, 20, None)
"""A turn is long, since a teacher's rows arrive 16 calls' worth at a time."""

Pair = tuple[torch.Tensor, torch.Tensor]
"""It is a batch's x, and a tensor with an item for each row."""
Row = list[str]


class Bench:
    def __init__(self, device: torch.device, folder: Path, rounds: int) -> None:
        self.device, self.folder, self.rounds = device, folder, rounds
        self.is_cuda = device.type == "cuda"

    def pixels(self) -> Row:
        x, y = map(torch.from_numpy, workloads.pixels(BATCH["pixels"]))
        x = x.pin_memory() if self.is_cuda else x
        copies = ((x.to(self.device, non_blocking=True, copy=True), y) for _ in repeat(None))
        with self._loader("pixels", device=self.device) as loader:
            ways = {"Copying one pinned batch": copies}
            return self._compare("Pixels to the device", _pairs(loader), ways)

    def batches(self, workload: str) -> Row:
        ways = {
            f"Tuned DataLoader, pinned, {workers} workers": self._moved(
                tuned_loader(workload, self.folder, workers, pin_memory=self.is_cuda)
            )
            for workers in TUNED_WORKERS
        }
        with self._loader(workload, device=self.device) as loader:
            return self._compare(f"Batches of {workload} to the device", _pairs(loader), ways)

    def mlp(self) -> Row:
        layers = torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
        model = torch.nn.Sequential(*layers).to(self.device)
        return self._train("Training a small MLP", "dense", model, model, TURN)

    def resnet(self) -> Row:
        from transformers import ResNetConfig, ResNetForImageClassification

        config = ResNetConfig(num_labels=CLASSES, **(TINY_RESNET if IS_SMALL else {}))
        model = ResNetForImageClassification(config)  # The default config is ResNet-50's.
        model.to(self.device, memory_format=torch.channels_last)

        def logits(images: torch.Tensor) -> torch.Tensor:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.is_cuda):
                return model(images.permute(0, 3, 1, 2) / 255).logits.float()

        return self._train("Training ResNet-50 from JPEG", "images", model, logits, JPEG_TURN)

    def readers(self) -> Row:
        with ExitStack() as stack:
            many, one = (
                _pairs(stack.enter_context(self._loader("images", num_workers=readers)))
                for readers in (MANY_READERS, 1)
            )
            title = f"Decoding JPEG with {MANY_READERS} readers"
            return self._compare(title, many, {"One reader": one}, JPEG_TURN)

    def language_model(self) -> Row:
        """Both ways take the top 64 of 16 rows of 512 tokens, but only ours leave the device."""
        from transformers import Qwen2Config, Qwen2ForCausalLM

        sizes = TINY_TEACHER if IS_SMALL else HALF_BILLION
        config = Qwen2Config(**sizes, num_key_value_heads=2, tie_word_embeddings=True)
        model = Qwen2ForCausalLM(config).to(self.device, torch.bfloat16).eval()
        model.save_pretrained(folder := self.folder / "language-model")
        teacher = rf.Teacher(
            rf.huggingface.causal_lm(folder, dtype="bfloat16"),
            ["ids"],
            version=1,
            outputs={"logits": rf.TopK(64)},
            batch_size=16,
            num_gpus=int(self.is_cuda),
        )

        def score(ids: torch.Tensor, mask: torch.Tensor) -> object:
            logits = model(ids, use_cache=False).logits
            return logits.log_softmax(-1, dtype=torch.float32).topk(64)

        rows = _token_rows(np.full(TEACHER_ROWS, 8 if IS_SMALL else 512), config.vocab_size)
        return self._teach("Top-64 of a 0.5B teacher", rows, 16, teacher, score)

    def classifier(self) -> Row:
        """The rows have a median of 48 tokens, and the loop pads each 32 to their longest."""
        from transformers import BertConfig, BertForSequenceClassification

        config = BertConfig(**(TINY_TEACHER if IS_SMALL else {}))  # The default is BERT-base's.
        model = BertForSequenceClassification(config).to(self.device).eval()
        model.save_pretrained(folder := self.folder / "classifier")
        load = rf.huggingface.classifier(folder)
        teacher = rf.Teacher(load, ["ids"], version=1, num_gpus=int(self.is_cuda))
        lengths = np.random.default_rng(0).lognormal(np.log(48), 0.6, TEACHER_ROWS)
        rows = _token_rows(lengths.clip(4, 512).astype(int), config.vocab_size)
        return self._teach("BERT-base as a teacher", rows, 32, teacher, model)

    def _teach(
        self, title: str, rows: rf.Feed, size: int, teacher: rf.Teacher, score: Callable
    ) -> Row:
        """Each turn has its own loader, so that no replica works ahead in the yardstick's turn."""

        def rate(feed: rf.Feed, readers: int | None, step: Callable) -> float:
            options = {"framework": "torch", "device": self.device}
            with feed.batch(size).loader(readers, **options) as loader, torch.inference_mode():
                batches = ((step(batch), batch.row_ids) for batch in loader.cycle())
                self._rate(batches, 0)  # It loads the teacher.
                return self._turn(batches, TEACHER_TURN)

        ways = (
            (rows.distill(teacher), TEACHER_READERS, len),
            (rows, 0, lambda batch: score(*batch["ids"].pad())),
        )
        rounds = [[rate(*way) for way in ways] for _ in range(self.rounds)]
        return _row(title, ["The same model in the loop"], rounds)

    def _loader(self, workload: str, **options: object) -> rf.Loader:
        rows = source(workload, self.folder)
        return loader_of(workload, rows.shuffle(), **options)

    def _moved(self, loader: Iterable) -> Iterator[Pair]:
        while True:
            for batch in loader:
                x, y, *_ = (tensor.to(self.device, non_blocking=True) for tensor in batch)
                yield x, y

    def _train(
        self, title: str, workload: str, model: torch.nn.Module, logits: Callable, seconds: float
    ) -> Row:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

        def trained(batches: Iterator[Pair]) -> Iterator[Pair]:
            for x, y in batches:
                torch.nn.functional.cross_entropy(logits(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
                yield x, y

        with self._loader(workload, device=self.device) as loader:
            batches = _pairs(loader)
            ways = {"One batch kept on the device": trained(repeat(next(batches)))}
            return self._compare(title, trained(batches), ways, seconds)

    def _compare(
        self, title: str, ours: Iterator, yardsticks: dict[str, Iterator], seconds: float = TURN
    ) -> Row:
        ways = [ours, *yardsticks.values()]
        for batches in ways:
            self._rate(batches, 0)  # It starts the workers.
        self._rate(ours, 2 * (seconds - TURN))  # A pool of readers takes a while to grow.
        rounds = [[self._turn(batches, seconds) for batches in ways] for _ in range(self.rounds)]
        return _row(title, yardsticks, rounds)

    def _turn(self, batches: Iterator[Pair], seconds: float) -> float:
        self._rate(batches, WARM_UP)
        return self._rate(batches, seconds)

    def _rate(self, batches: Iterator[Pair], seconds: float) -> float:
        began, rows = time.perf_counter(), 0
        for _, y in batches:
            rows += y.shape[0]
            if time.perf_counter() - began >= seconds:
                break
        if self.is_cuda:
            torch.cuda.synchronize(self.device)
        return rows / (time.perf_counter() - began)


def _row(title: str, yardsticks: Iterable[str], rounds: list[list[float]]) -> Row:
    """Compare each round's first rate with that of the fastest yardstick."""
    own, *others = np.array(rounds).T
    name, best = max(zip(yardsticks, others, strict=True), key=lambda way: np.median(way[1]))
    ratios = own / best
    spread = f"{statistics.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
    return [title, name, rounded(np.median(own)), rounded(np.median(best)), spread]


def _token_rows(lengths: np.ndarray, vocabulary: int) -> rf.Feed:
    ids = np.random.default_rng(0).integers(1, vocabulary, lengths.sum(), "int32")
    return rf.from_arrays({"ids": rf.Ragged(ids, np.append(0, lengths.cumsum()))}).shuffle()


def _pairs(loader: rf.Loader) -> Iterator[Pair]:
    for batch in loader.cycle():
        yield (batch["x"], batch["y"]) if "x" in batch else (batch["data"], batch["label"])


def rows_of(bench: Bench) -> Iterator[Row]:
    """The measures that fork come before any that starts Ray."""
    yield bench.pixels()
    yield from map(bench.batches, ("dense", "tokens", "graphs"))
    yield bench.mlp()
    yield bench.resnet()
    yield bench.readers()
    yield bench.language_model()
    yield bench.classifier()


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    args = parser.parse_args()
    if args.device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU; `--device cpu --small` tries the benchmark without one")
    name = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else "no GPU"
    print(f"With {name}, {len(os.sched_getaffinity(0))} cores and torch {torch.__version__}:\n")
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_jpegs("images", Path(folder))
        heads = ["Measure", "Yardstick", "Our rows/s", "Its rows/s", "Ratio"]
        print_table(heads, rows_of(Bench(args.device, Path(folder), args.rounds)), labels=2)


if __name__ == "__main__":
    main()
