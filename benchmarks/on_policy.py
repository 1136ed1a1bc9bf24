"""A training loop whose teacher scores each batch, beside the student's step alone.

The teacher and the step each compute on one thread, and the step is sized to take as long as the
teacher does in the calling process. In the last row both only sleep, which leaves the cores as free
as models on GPUs do. The ways take turns in one process, whose replica has loaded.
"""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial

import torch
from measuring import IS_SMALL, parser_of, print_table, rounded, with_spread

import raydata_feed as rf

CLASSES, WIDTH, TOKENS, K = 8192, 512, 128, 50
ROWS = [1] if IS_SMALL else [2, 8, 24]
STEPS = 2 if IS_SMALL else 10
SLEEP_SECONDS = 0.1


def layers(count: int) -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(count)))


def load_teacher():
    model = torch.nn.Sequential(
        torch.nn.Embedding(CLASSES, WIDTH), layers(12), torch.nn.Linear(WIDTH, CLASSES)
    )
    return lambda batch: {"logits": model(batch["ids"])}


def load_sleeper():
    def score(batch):
        time.sleep(SLEEP_SECONDS)
        return {"logits": torch.rand(*batch["ids"].shape, K)}

    return score


def teacher_of(load: Callable) -> rf.Teacher:
    outputs = {"logits": rf.TopK(K)}
    return rf.Teacher(load, "ids", version=1, outputs=outputs, framework="torch", num_cpus=1)


def seconds_of(work: Callable[[], object], repeats: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - began) / repeats


def step_as_long_as(call: Callable[[], object], rows: int) -> tuple[Callable[[], None], float]:
    """Return a step of as many backward passes as take the time of that call, and that time."""
    student, inputs = layers(1), torch.randn(rows * TOKENS // 2, WIDTH)

    def one_pass() -> None:
        student(inputs).square().mean().backward()

    one_pass()
    pairs = [(seconds_of(call), seconds_of(one_pass, 30)) for _ in range(1 if IS_SMALL else 3)]
    seconds, pass_seconds = map(statistics.median, zip(*pairs, strict=True))

    def step() -> None:
        for _ in range(round(seconds / pass_seconds)):
            one_pass()

    return step, seconds


def sleep_as_long_as(call: Callable[[], object], rows: int) -> tuple[Callable[[], None], float]:
    seconds = seconds_of(call, 3)
    return partial(time.sleep, seconds), seconds


def overlapped(step: Callable[[], None], submit: Callable[[], Future], ahead: int) -> float:
    """Return the seconds of a step in a loop that submits each batch `ahead` steps early."""
    futures = deque(submit() for _ in range(ahead))

    def iteration() -> None:
        futures.append(submit())
        futures.popleft().result()
        step()

    iteration()  # The first call has no step to overlap with.
    seconds = seconds_of(iteration, STEPS)
    wait(futures)
    return seconds


def compare(teacher: rf.Teacher, load: Callable, rows: int, rounds: int) -> list[str]:
    local, computes = teacher_of(load), load is load_teacher
    step_for = step_as_long_as if computes else sleep_as_long_as
    batch = {"ids": torch.randint(CLASSES, (rows, TOKENS))}

    def one_round() -> tuple[float, ...]:
        step, call = step_for(partial(local, batch), rows)
        alone, blocking = seconds_of(step, 3), seconds_of(lambda: (teacher(batch), step()))
        submitted = [overlapped(step, partial(teacher.submit, batch), ahead) for ahead in (1, 2)]
        return alone * 1000, call * 1000, *(alone / each for each in (blocking, *submitted))

    teacher(batch), local(batch)
    steps, calls, *ratios = zip(*(one_round() for _ in range(rounds)), strict=True)
    times = (rounded(statistics.median(each)) for each in (steps, calls))
    work = f"{'Computing' if computes else 'Sleeping'}, {rows * TOKENS:,} tokens"
    return [work, *times, *map(with_spread, ratios)]


def table_rows(rounds: int) -> Iterator[list[str]]:
    for load, sizes in ((load_teacher, ROWS), (load_sleeper, ROWS[:1])):
        with teacher_of(load) as teacher:
            yield from (compare(teacher, load, rows, rounds) for rows in sizes)


def main() -> None:
    args = parser_of(__doc__).parse_args()
    torch.set_num_threads(1)
    heads = ["Work", "Step, ms", "Teacher, ms", "Ratio, `teacher(batch)`"]
    heads += ["Ratio, `submit` one step ahead", "Two steps ahead"]
    print_table(heads, table_rows(args.rounds))


if __name__ == "__main__":
    main()
